"""What the replicas of one upstream share."""

from collections.abc import Callable

from mcp_switchyard.config.settings import UpstreamSettings
from mcp_switchyard.upstream.runtime import Runtime
from mcp_switchyard.upstream.sessions import Sessions
from mcp_switchyard.upstream.waiting import WaitingCalls

Announce = Callable[[str, str | None, str], None]
"""Takes whose list changed, as a key of credentials and an owner, and the `list_changed` method."""


class Site:
    def __init__(
        self, name: str, settings: UpstreamSettings, waiting: WaitingCalls, announce: Announce
    ) -> None:
        self.name = name
        self.settings = settings
        self.runtime: Runtime = waiting.runtime
        self.waiting = waiting
        self.announce = announce
        self.sessions = Sessions(self.runtime, settings)
