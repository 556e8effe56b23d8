"""The feeds of one upstream: which subscribers share one, and the catalog's own."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mcp_switchyard.protocol.context import NO_CAPABILITIES, Context, discard
from mcp_switchyard.upstream.feeds import Feed, Member

if TYPE_CHECKING:
    from mcp_switchyard.upstream.upstream import Upstream

WATCH_PATIENCE = 0.5


class Subscriptions:
    def __init__(self, upstream: "Upstream") -> None:
        self._upstream = upstream
        self._feeds: dict[object, Feed] = {}
        self._watching = contextlib.ExitStack()
        self._watch: Feed | None = None

    @contextlib.contextmanager
    def join(self, member: Member, replica: str | None = None) -> Iterator[Feed]:
        """Changes to lists are announced by the upstream; the rest goes to the member."""
        upstream, context = self._upstream, member.context
        credentials = upstream.credentials.of(context).key
        # An owner's session tells of its own lists unasked, so only subscribing to a resource needs it.
        owner = context.owner if member.uris and upstream.keeps_owners_apart else None
        capabilities = context.capabilities if owner or member.task_ids else NO_CAPABILITIES
        member.context = replace(context, owner=owner, capabilities=capabilities, emit=discard)
        key = credentials, owner, capabilities.key, replica, member.task_ids
        if key not in self._feeds:
            announce = None if member.task_ids else partial(upstream.announce, credentials, owner)
            self._feeds[key] = Feed(upstream.runtime, upstream.deliver, announce, replica)
        feed = self._feeds[key]
        feed.join(member)
        try:
            yield feed
        finally:
            feed.leave(member)
            if not feed.members:
                del self._feeds[key]

    async def watch(self) -> None:
        """Subscribes for the catalog's sake. Sessions need no subscription, and one would keep them open."""
        if self._watch is None and any(each.link is each.modern for each in self._upstream.replicas.all):
            self._watch = self._watching.enter_context(self.join(Member(Context(), lambda _: None)))
            await self._watch.settled(WATCH_PATIENCE)

    def reconnect(self) -> None:
        for feed in self._feeds.values():
            feed.reconnect()

    def close(self) -> None:
        self._watching.close()
        for feed in self._feeds.values():
            feed.close()
