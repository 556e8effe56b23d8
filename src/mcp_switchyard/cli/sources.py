"""Where the `schemas` commands get tool definitions from: upstreams, a lock, or a saved list."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace
from multidict import CIMultiDict

from mcp_switchyard.catalog.entries import MAX_DEPTH
from mcp_switchyard.catalog.lock import Lock, Tools
from mcp_switchyard.config import ConfigError, Settings, from_mapping
from mcp_switchyard.config.files import decode, parse_json, read_bytes
from mcp_switchyard.config.settings import Schemas
from mcp_switchyard.protocol import json, sse
from mcp_switchyard.protocol.context import Context

Definitions = dict[str, Tools]
"""By upstream. A source that is one server's list has the name ""."""


def list_all(settings: Settings, headers: CIMultiDict[str]) -> Definitions:
    """A header goes only to the upstreams that forward it: one server must not see another's token."""
    from mcp_switchyard.app import survey
    from mcp_switchyard.app.run import run

    async def ask() -> tuple[Definitions, dict[str, str]]:
        async with survey.surveying(replace(settings, schemas=Schemas())) as switchyard:
            return await survey.definitions(switchyard, Context(headers))

    if len(settings.upstreams) == 1:
        [(name, only)] = settings.upstreams.items()
        taken = {each.lower() for each in (*only.headers, *only.forward_headers)}
        added = tuple(header for header in headers if header.lower() not in taken)
        oauth = None if "Authorization" in headers else only.oauth
        only = replace(only, forward_headers=only.forward_headers + added, oauth=oauth)
        settings = replace(settings, upstreams={name: only})
    found, failures = run(ask())
    if failures:
        raise ConfigError(
            *(f"{name}: its tools could not be listed. {cause}." for name, cause in failures.items())
        )
    return found


def read_source(source: str, headers: CIMultiDict[str]) -> Definitions:
    if source.startswith(("http://", "https://")):
        return {"": list_all(from_mapping({"upstreams": {"URL": {"url": source}}}).settings, headers)["URL"]}
    text = decode(read_bytes(Path(source)), source)
    if text.lstrip().startswith(("event:", "data:", "id:", ":")):  # what curl saves of a streamed reply
        events = sse.Parser(len(text) * 4).feed(text.encode(errors="replace") + b"\n\n")
        text = events[-1].data.decode() if events else ""
    if json.is_deeper(text.encode(errors="replace"), MAX_DEPTH):
        raise ConfigError(f"{source}: it is nested more than {MAX_DEPTH} deep.")
    document = parse_json(text, source)
    if isinstance(document, dict) and "upstreams" in document:
        return Lock.from_json(document, source).upstreams
    return {"": _listed(document, source)}


def _listed(document: Any, source: str) -> Tools:
    result = document.get("result", document) if isinstance(document, dict) else {"tools": document}
    tools = result.get("tools") if isinstance(result, dict) else None
    if not isinstance(tools, list) or not all(map(_is_named, tools)):
        raise ConfigError(f"{source}: it is neither a lock nor a list of named tools.")
    if result.get("nextCursor"):
        raise ConfigError(f"{source}: it is one page of a longer list. Give the server's URL instead.")
    named = {tool["name"]: tool for tool in tools}
    for tool in tools:
        if named[tool["name"]] != tool:
            raise ConfigError(f"{source}: two different tools are named {tool['name']!r}.")
    return named


def _is_named(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)


def pair(old: Definitions, new: Definitions) -> tuple[Definitions, Definitions]:
    """One server's list is compared with the one upstream of a lock."""
    if ("" in old) == ("" in new):
        return old, new
    lock = new if "" in old else old
    if len(lock) != 1:
        cause = f"The lock has {len(lock)} upstreams and the other side has one"
        raise ConfigError(f"{cause}. Use `schemas diff -c FILE`.")
    return {"": next(iter(old.values()))}, {"": next(iter(new.values()))}
