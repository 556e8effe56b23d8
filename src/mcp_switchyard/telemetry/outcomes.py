"""How a reply is counted: the value of the `error_type` label."""

from msgspec import Raw

from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.telemetry.series import OVERFLOW

_TRUE = Raw(b"true")
_KNOWN_CODES = {-32700, *range(-32603, -32599), *range(-32002, -31999), *range(-32022, -32019), -32042}


def outcome_of(reply: Message) -> str:
    if reply.result is not None:
        return "tool_error" if reply.result.get("isError") == _TRUE else ""
    return str(reply.error_code) if reply.error_code in _KNOWN_CODES else OVERFLOW
