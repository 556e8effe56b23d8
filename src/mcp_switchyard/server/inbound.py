"""One HTTP request, and what becomes of it."""

from aiohttp import StreamReader
from msgspec import Struct

from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.server.relay import Relay


class Inbound(Struct):
    relay: Relay
    context: Context
    body: StreamReader
    is_embedded: bool  # in an aiohttp application, whose router has matched the path
    request: Message | None = None
    reply: Message | bytes | None = None
    status: int = 200
    held: int = 0  # bytes that count against the cap on bodies
    is_lenient: bool = False  # JSON-RPC errors go with status 200
    outcome: str | None = None  # where the reply does not tell it
    error: str | None = None
