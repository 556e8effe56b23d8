"""The sessions and processes of one legacy upstream: whose each is, how many there may be, when they end."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, NamedTuple

from mcp_switchyard.config.settings import UpstreamSettings
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.runtime import Runtime
from mcp_switchyard.upstream.calls import Call
from mcp_switchyard.upstream.legacy.session import Session

Ending = Callable[[bool], Coroutine[Any, Any, None]]
"""Closes a session. Its argument says whether it is over for other gateway processes too."""


class Key(NamedTuple):
    replica: str
    owner: str | None
    credentials: str
    capabilities: bytes


class Sessions:
    def __init__(self, runtime: Runtime, settings: UpstreamSettings) -> None:
        self.by_key: dict[Key, Session] = {}
        self.all: dict[Session, tuple[Key | None, Ending]] = {}
        self._runtime = runtime
        self._settings = settings
        self._ending: set[asyncio.Task[None]] = set()

    def key(self, replica: str, call: Call) -> Key | None:
        """None for a request that gets a session of its own."""
        context = call.context
        if self._settings.sessions == "shared":
            return Key(replica, None, call.credentials.key, b"")
        if context.owner is not None:
            return Key(replica, context.owner, "", context.capabilities.key)
        return Key(replica, None, call.credentials.key, context.capabilities.key) if call.is_own else None

    def add(self, key: Key | None, session: Session, ending: Ending) -> set[asyncio.Task[None]]:
        """Returns the endings to wait for, so that no more processes run than the cap allows."""
        setting = "processes" if self._settings.command else "sessions"
        cap = getattr(self._runtime.limits, setting)
        if len(self.all) >= cap:
            idle = [each for each in self.all if not each.busy and each.opening.done()]
            if not idle:
                message = f"All {cap} {setting} of the upstream are in use"
                hint = f"Try again shortly, raise limits.{setting}, or set `sessions: shared`."
                raise Failure(Kind.OVERLOADED, message, hint)
            self.end(min(idle, key=lambda each: each.last_used), for_all=False)
        self.all[session] = key, ending
        if key:
            self.by_key[key] = session
        return set(self._ending) if len(self.all) + len(self._ending) > cap else set()

    def end(self, session: Session, *, for_all: bool = True) -> None:
        if session in self.all:
            key, ending = self.all.pop(session)
            if key:
                del self.by_key[key]
            task = self._runtime.background.spawn(ending(for_all))
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)

    def end_where(self, test: Callable[[Session, Key | None], bool], *, for_all: bool = True) -> None:
        for session, (key, _) in list(self.all.items()):
            if test(session, key):
                self.end(session, for_all=for_all)

    def end_idle(self) -> None:
        oldest = monotonic() - self._runtime.limits.idle_session
        self.end_where(lambda each, _: not each.busy and each.last_used < oldest, for_all=False)
        self.end_where(lambda each, _: each.closed.is_set())

    async def close(self) -> None:
        self.end_where(lambda each, _: True, for_all=False)
        if self._ending:
            await asyncio.wait(self._ending)
