"""Protocol versions, and the `_meta` keys that the modern revision defines."""

from collections.abc import Mapping

from mcp_switchyard import __version__
from mcp_switchyard.protocol import json, methods
from mcp_switchyard.protocol.json import Members
from mcp_switchyard.protocol.messages import Message

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")

PREFIX = "io.modelcontextprotocol/"
VERSION = PREFIX + "protocolVersion"
CAPABILITIES = PREFIX + "clientCapabilities"
CLIENT_INFO = PREFIX + "clientInfo"
SERVER_INFO = PREFIX + "serverInfo"
LOG_LEVEL = PREFIX + "logLevel"
SUBSCRIPTION_ID = PREFIX + "subscriptionId"
TASKS = PREFIX + "tasks"

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
GATEWAY_INFO = {"name": "mcp-switchyard", "version": __version__}


def of(members: Members) -> Members:
    """The `_meta` of these params, or of this result."""
    return json.members(members.get("_meta"))


def updated(members: Members, changes: Mapping[str, object]) -> Members:
    """A copy of `members` whose `_meta` has these changes. None removes a key."""
    meta = {key: value for key, value in {**of(members), **changes}.items() if value is not None}
    copy = members | {"_meta": json.raw(meta)}
    if not meta:
        del copy["_meta"]
    return copy


def is_wanted(notification: Message, request: Message) -> bool:
    """A request gets log messages only from the level that it names."""
    if notification.method != methods.LOG:
        return True
    level, least = json.text(notification.params.get("level")), json.text(of(request.params).get(LOG_LEVEL))
    return least in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(least) :]
