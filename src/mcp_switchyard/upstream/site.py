"""What the replicas of one upstream share."""

from collections.abc import Callable

from mcp_switchyard.config.settings import UpstreamSettings
from mcp_switchyard.runtime import Runtime
from mcp_switchyard.upstream.legacy.records import Records
from mcp_switchyard.upstream.legacy.sessions import Sessions
from mcp_switchyard.upstream.legacy.waiting import WaitingCalls

Announce = Callable[[str, str | None, str], None]
"""Takes whose list changed, as a key of credentials and an owner, and the `list_changed` method."""


class Commons:
    """The runtime, and what the adapter for legacy upstreams keeps through reloads."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.waiting = WaitingCalls(runtime)
        self.records = Records(runtime)


class Site:
    def __init__(self, name: str, settings: UpstreamSettings, commons: Commons, announce: Announce) -> None:
        self.name = name
        self.settings = settings
        self.runtime = commons.runtime
        self.waiting = commons.waiting
        self.records = commons.records
        self.announce = announce
        self.sessions = Sessions(self.runtime, settings)
