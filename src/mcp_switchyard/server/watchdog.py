"""One timer for all open requests: hang-ups, heartbeats and stalled clients. A request starts none itself."""

import asyncio
from time import monotonic

from mcp_switchyard.runtime import Runtime
from mcp_switchyard.server.relay import Relay

TICK = 0.2


class Watchdog:
    def __init__(self, runtime: Runtime) -> None:
        self.relays: set[Relay] = set()
        self._runtime = runtime
        self._unsent: dict[Relay, int] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, relay: Relay) -> None:
        self.relays.add(relay)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def _tick(self) -> None:
        limits, now = self._runtime.limits, monotonic()
        unsent, self._unsent = self._unsent, {}
        for relay in self.relays:
            if relay.is_gone:
                if relay.cancels_on_hang_up:
                    relay.end("hang_up")
            elif relay.stalled_since is not None:
                self._unsent[relay] = relay.unsent
                if relay.unsent < unsent.get(relay, 0):
                    relay.stalled_since = now  # slow, but reading
                elif now - relay.stalled_since > limits.stalled_client:
                    relay.end("stalled")
            elif relay.may_stream and now - (relay.last_event_at or relay.began) > limits.heartbeat:
                relay.heartbeat()
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick) if self.relays else None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
