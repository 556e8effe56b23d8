"""The stateful server that speaks 2025-11-25 and earlier only."""

import asyncio

import mcp_types as types
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.server.subscriptions import PromptsListChanged, ToolsListChanged
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from .calls import LegacyCall
from .server import FixtureServer
from .tools import TOOLS, changes, tool

NOTIFICATIONS = {
    ToolsListChanged: types.ToolListChangedNotification(),
    PromptsListChanged: types.PromptListChangedNotification(),
}
LEGACY_TOOLS = {}


@tool("test_reconnection", into=LEGACY_TOOLS)
async def close_the_stream_early(call):
    await call.context.close_sse_stream()
    return "Resumed."


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        seen = int(last_event_id)
        wanted, _ = self.events[seen - 1]
        for number, (stream_id, message) in enumerate(self.events[seen:], start=seen + 1):
            if stream_id == wanted and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return wanted


class Sessions:
    """Tells every session of a changed list, on its GET stream."""

    def __init__(self):
        self.sessions = []
        self.sending = set()

    async def add(self, context, params):
        self.sessions.append(context.session)

    def announce(self, event):
        for session in self.sessions:
            task = asyncio.create_task(session.send_notification(NOTIFICATIONS[type(event)]))
            self.sending.add(task)
            task.add_done_callback(self.sending.discard)


async def acknowledge(context, params):
    """The resources never change, so a subscriber has nothing to hear."""
    return types.EmptyResult()


def application():
    server = FixtureServer(
        LegacyCall,
        TOOLS | LEGACY_TOOLS,
        on_subscribe_resource=acknowledge,
        on_unsubscribe_resource=acknowledge,
    )
    sessions = Sessions()
    server.add_notification_handler("notifications/initialized", types.NotificationParams, sessions.add)
    changes.subscribe(sessions.announce)
    return server.streamable_http_app(event_store=Events(), retry_interval=50)


def refusal(version):
    if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
        return None
    return {"code": -32600, "message": f"Unsupported protocol version: {version}"}
