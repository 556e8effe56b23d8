"""The few protocol facts that the benchmark's clients and upstreams share.

Nothing here comes from the gateway's own code, so that a mistake there cannot cancel itself out.
"""

from base64 import b64decode, b64encode
from typing import Any

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

# Header name by argument, for each tool that has bindings. `search` is the only one with many.
REGION_BINDING = {"region": "Region"}
MANY_BINDINGS = REGION_BINDING | {f"filter{n}": f"Filter{n}" for n in range(15)}


def bindings_of(tool: str) -> dict[str, str]:
    return MANY_BINDINGS if tool.endswith("search") else REGION_BINDING


def mirrored(method: str, params: dict[str, Any]) -> dict[str, str]:
    """The headers that a modern request must carry, by lower-case name and not yet encoded."""
    headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
    if method == "resources/read":
        headers["mcp-name"] = params["uri"]
    elif method == "tools/call":
        headers["mcp-name"] = params["name"]
        for argument, header in bindings_of(params["name"]).items():
            headers[f"mcp-param-{header.lower()}"] = params["arguments"][argument]
    return headers


def encode_header(value: str) -> str:
    if value and value.isascii() and value.isprintable() and value == value.strip():
        return value
    return f"=?base64?{b64encode(value.encode()).decode()}?="


def decode_header(value: str | None) -> str | None:
    if value and value.startswith("=?base64?"):
        return b64decode(value[9:-2]).decode()
    return value
