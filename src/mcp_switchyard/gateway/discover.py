"""`server/discover`: the union of what the upstreams can do."""

from time import monotonic
from typing import Any

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.catalog.shelf import Listing
from mcp_switchyard.gateway.lists import challenge_among, own_result
from mcp_switchyard.gateway.names import Names
from mcp_switchyard.protocol import json, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind

_LISTS = {kind.capability for kind in ListKind}


async def discover(names: Names, catalog: Catalog, request: Message, context: Context) -> Message:
    """It is answered even if no upstream is up: some clients take any failure for a sign of the other era."""
    shelves = catalog.shelves[None]
    outcomes: dict[str, Listing | Failure] = {}
    for name, shelf in shelves.items():
        if known := shelf.for_call(context):
            outcomes[name] = known
    unknown = [name for name in shelves if name not in outcomes]
    outcomes.update(
        zip(unknown, await catalog.collect(map(shelves.__getitem__, unknown), context), strict=True)
    )
    if names.successor:  # there was a reload meanwhile
        return await names.successor(request, context)
    if challenge := challenge_among(outcomes):
        raise challenge

    capabilities: dict[str, Any] = {}
    instructions: dict[str, None] = {}
    ttl, is_public, now = catalog.settings.max_ttl, not names.router.personal, monotonic()
    for name in shelves:
        listing = outcomes[name]
        if isinstance(listing, Failure) or not listing.contents.about:
            # A client asks only once, and must be able to use what this upstream brings when it comes.
            _unite(capabilities, {capability: {} for capability in _LISTS})
            ttl, is_public = 0, False
            continue
        _unite(capabilities, json.parse(listing.contents.about.get("capabilities")))
        if (text := json.text(listing.contents.about.get("instructions"))) and not _is_hidden(
            names, name, context
        ):
            instructions[text] = None
        ttl, is_public = min(ttl, listing.time_left(catalog.settings, now)), is_public and listing.is_public
    for capability in _LISTS & capabilities.keys():  # the gateway itself says when an upstream comes or goes
        declared = capabilities[capability]
        capabilities[capability] = (declared if isinstance(declared, dict) else {}) | {"listChanged": True}
    result: dict[str, object] = {"supportedVersions": [meta.MODERN], "capabilities": capabilities}
    if instructions:
        result["instructions"] = "\n\n".join(instructions)
    return own_result(request, json.raw_members(result), ttl, is_public)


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
    denial = (
        names.router.plan({methods.CALL_TOOL}, None, [upstream], [upstream], ()).course(context).is_denied
    )
    return denial is not None and bool(denial.match.upstream or not denial.match.name)
