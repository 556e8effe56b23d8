"""A reply as a client of each era expects it, whatever the era of the upstream that made it."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from mcp_switchyard.eras import inputs
from mcp_switchyard.eras.sessions import without_tasks
from mcp_switchyard.protocol import json, messages, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import INVALID_PARAMS, Failure, Kind, quote
from mcp_switchyard.protocol.messages import Message

RESOURCE_NOT_FOUND = -32002
URL_ELICITATION_REQUIRED = -32042
_UNCACHED = json.raw_members({"ttlMs": 0, "cacheScope": "private"})


def for_modern(reply: Message, request: Message, context: Context) -> Message:
    result = reply.result
    method = methods.METHODS.get(request.method, methods.UNKNOWN)
    if result is None:
        return _modern_error(reply, request, method, context)
    result_type = result.setdefault("resultType", methods.COMPLETE_RESULT)
    if result_type == methods.INPUT_REQUIRED:
        if asked := json.members(result.get("inputRequests")):
            result["inputRequests"] = json.raw({key: _without_id(raw) for key, raw in asked.items()})
    elif method.cacheable and result_type == methods.COMPLETE_RESULT:
        reply.result = _UNCACHED | result
    return reply


def _without_id(request: Raw) -> Raw:
    members = json.members(request)
    params = json.members(members.get("params"))
    return json.raw(members | {"params": params}) if params.pop("elicitationId", None) else request


def _modern_error(reply: Message, request: Message, method: methods.Method, context: Context) -> Message:
    error = reply.error or {}
    if reply.error_code == RESOURCE_NOT_FOUND:
        error["code"] = json.raw(INVALID_PARAMS)
        if "uri" in request.params:
            error.setdefault("data", json.raw({"uri": request.params["uri"]}))
    elif reply.error_code == URL_ELICITATION_REQUIRED:
        if required := inputs.lacking(inputs.ELICIT, {"mode": json.raw("url")}, context.capabilities):
            raise inputs.missing_capability(required)
        wanted = json.items(json.members(error.get("data")).get("elicitations"))
        if not wanted or not method.takes_input:
            message = "The upstream wants a page opened first"
            raise Failure(Kind.UPSTREAM_REFUSED, message, "Call one of its tools, which can ask for that.")
        asked = [_without_id(json.raw({"method": inputs.ELICIT, "params": params})) for params in wanted]
        keyed = {f"url-{n}": request for n, request in enumerate(asked)}
        return messages.response(reply.id, {"resultType": methods.INPUT_REQUIRED, "inputRequests": keyed})
    return reply


def for_legacy(reply: Message, request: Message, context: Context) -> Message:
    result = reply.result
    if result is None:
        is_read = request.method == methods.READ_RESOURCE and reply.error_code == INVALID_PARAMS
        if is_read and reply.error and "uri" in json.members(reply.error.get("data")):
            reply.error["code"] = json.raw(RESOURCE_NOT_FOUND)
        return reply
    if result.get("resultType", methods.COMPLETE_RESULT) == methods.COMPLETE_RESULT:
        result.pop("resultType", None)
    elif request.method in methods.METHODS:
        message = (
            f"A legacy client cannot be given a result of type {quote(json.parse(result['resultType']))}"
        )
        raise Failure(
            Kind.UPSTREAM_BAD_REPLY, message, "The request may have run. Use a modern client.", sent=True
        )
    if request.method == methods.CALL_TOOL:
        structured = result.get("structuredContent")
        if structured is not None and _is_wrapped(structured, context.definition):
            result["structuredContent"] = json.raw({"result": structured})
    elif methods.METHODS.get(request.method, methods.UNKNOWN).cacheable:
        for key in _UNCACHED:
            result.pop(key, None)
        if "tools" in result:
            result["tools"] = _with_object_outputs(result["tools"])
    return reply


def initialize_result(discovered: json.Members, version: str) -> dict[str, object]:
    capabilities = without_tasks(json.parse(discovered["capabilities"]))
    result = {"protocolVersion": version, "capabilities": capabilities, "serverInfo": meta.GATEWAY_INFO}
    return result | {key: discovered[key] for key in ("instructions",) if key in discovered}


# Legacy clients refuse a whole list over one outputSchema that is not an object's.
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


def _is_wrapped(structured: Raw, definition: bytes | None) -> bool:
    if memoryview(structured)[0] == ord("{") or structured == json.raw(None):
        return definition is not None and _needs_wrapping(definition)
    return True


def _with_object_outputs(tools: Raw) -> Raw:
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
