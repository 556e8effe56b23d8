"""The server that speaks 2026-07-28 only."""

from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.server.subscriptions import ListenHandler
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from .calls import ModernCall
from .server import FixtureServer
from .tasks import TASK_TOOLS, add_tasks
from .tools import TOOLS, changes


def application():
    server = FixtureServer(ModernCall, TOOLS | TASK_TOOLS, on_subscriptions_listen=ListenHandler(changes))
    server.middleware.append(
        RequestStateBoundary(RequestStateSecurity.ephemeral(), default_audience="fixture")
    )
    add_tasks(server)
    return server.streamable_http_app()


def refusal(version):
    if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
        data = {"supported": list(MODERN_PROTOCOL_VERSIONS), "requested": version or ""}
        return {"code": -32022, "message": "This server has no handshake", "data": data}
    return None
