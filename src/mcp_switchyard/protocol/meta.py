"""Protocol versions, and the `_meta` keys that the modern revision defines."""

from collections.abc import Mapping

from mcp_switchyard import __version__
from mcp_switchyard.protocol import json
from mcp_switchyard.protocol.json import Members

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


def is_logged(level: object, threshold: str | None) -> bool:
    if threshold not in LOG_LEVELS or level not in LOG_LEVELS:
        return False
    return LOG_LEVELS.index(level) >= LOG_LEVELS.index(threshold)
