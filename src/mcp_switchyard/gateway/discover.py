"""`server/discover`: the union of what the upstreams can do."""

from typing import Any

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.gateway.names import Names
from mcp_switchyard.gateway.parts import fetch_missing, merged_result
from mcp_switchyard.protocol import json, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind

_LISTS = {kind.capability for kind in ListKind}


async def discover(names: Names, catalog: Catalog, request: Message, context: Context) -> Message:
    """It is answered even if no upstream is up: some clients take any failure for a sign of the other era."""
    known = {name: shelf.for_call(context) for name, shelf in catalog.shelves[None].items()}
    fetched, _ = await fetch_missing(catalog, None, known, context)
    if names.successor:  # there was a reload meanwhile
        return await names.successor(request, context)
    parts = {name: part if part and part.contents.about else None for name, part in fetched.items()}

    capabilities: dict[str, Any] = {}
    instructions: dict[str, None] = {}
    for name, part in parts.items():
        if part is None:
            # A client asks only once, and must be able to use what this upstream brings when it comes.
            _unite(capabilities, {capability: {} for capability in _LISTS})
            continue
        _unite(capabilities, json.parse(part.contents.about.get("capabilities")))
        text = json.text(part.contents.about.get("instructions"))
        if text and not _is_hidden(names, name, context):
            instructions[text] = None
    for capability in _LISTS & capabilities.keys():  # the gateway itself says when an upstream comes or goes
        declared = capabilities[capability]
        capabilities[capability] = (declared if isinstance(declared, dict) else {}) | {"listChanged": True}
    result: dict[str, object] = {"supportedVersions": [meta.MODERN], "capabilities": capabilities}
    if instructions:
        result["instructions"] = "\n\n".join(instructions)
    is_personal = bool(names.router.personal)
    return merged_result(request, json.raw_members(result), parts.values(), catalog.settings, is_personal)


def _unite(union: dict[str, Any], other: object) -> None:
    for key, value in other.items() if isinstance(other, dict) else ():
        if isinstance(value, dict) and isinstance(union.setdefault(key, {}), dict):
            _unite(union[key], value)
        elif value is not None and not union.get(key):
            union[key] = value


def _is_hidden(names: Names, upstream: str, context: Context) -> bool:
    """Whether a rule keeps this caller from the whole upstream."""
    if not names.router.reads_upstreams:
        return False
    plan = names.router.plan({methods.CALL_TOOL}, None, [upstream], [upstream], ())
    denial = plan.course(context).denial
    return denial is not None and bool(denial.match.upstream or not denial.match.name)
