"""Wrapping a tool's output in an object. A legacy client refuses a whole list over one that is not."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from mcp_switchyard.protocol import json


class _Output(msgspec.Struct):
    type: Raw = Raw()


class _Tool(msgspec.Struct, rename="camel"):
    output_schema: _Output | bool | None = None

    @property
    def needs_wrapping(self) -> bool:
        schema = self.output_schema
        return schema is not None and (isinstance(schema, bool) or schema.type != _OBJECT)


_OBJECT = Raw(b'"object"')
_decode_tools = msgspec.json.Decoder(list[_Tool]).decode


@lru_cache(maxsize=1024)
def _needs_wrapping(tool: bytes) -> bool:
    try:
        return msgspec.json.decode(tool, type=_Tool).needs_wrapping
    except ValueError:
        return True


def is_wrapped(structured: Raw, definition: bytes | None) -> bool:
    if memoryview(structured)[0] == ord("{") or structured == json.raw(None):
        return definition is not None and _needs_wrapping(definition)
    return True


def with_object_outputs(tools: Raw) -> Raw:
    try:
        if not any(tool.needs_wrapping for tool in _decode_tools(tools)):
            return tools
    except ValueError:
        pass
    listed = json.items(tools) or []
    return json.raw([_wrap_output(tool) if _needs_wrapping(bytes(tool)) else tool for tool in listed])


def _wrap_output(tool: Raw) -> Raw:
    fields = json.members(tool)
    inner = json.parse(fields.get("outputSchema"))
    wrapper: dict[str, Any] = {"type": "object", "required": ["result"]}
    if isinstance(inner, dict) and "$schema" in inner:
        wrapper["$schema"] = inner.pop("$schema")
    wrapper["properties"] = {"result": _moved(inner) if isinstance(inner, dict) else {}}
    return json.raw(fields | {"outputSchema": json.raw(wrapper)})


def _moved(node: Any) -> Any:
    """The schema, with its pointers to itself following it under `result`."""
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict) or isinstance(node.get("$id"), str):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if isinstance(pointer := node.get("$ref"), str) and (pointer == "#" or pointer.startswith("#/")):
        moved["$ref"] = "#/properties/result" + pointer[1:]
    return moved
