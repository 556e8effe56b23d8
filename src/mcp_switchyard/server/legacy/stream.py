"""A legacy client's GET stream, which is a `subscriptions/listen` that follows the session's record."""

import asyncio
from collections.abc import Callable

import msgspec

from mcp_switchyard.gateway.gateway import Gateway
from mcp_switchyard.protocol import messages, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.runtime.timers import wake
from mcp_switchyard.server.legacy.sessions import ClientSession
from mcp_switchyard.server.relay import Relay


class LegacyStream:
    def __init__(
        self, current: Callable[[], Gateway], session: ClientSession, context: Context, relay: Relay
    ) -> None:
        self._current = current
        self._session = session
        self._context = context
        self._relay = relay
        self._listens: list[asyncio.Task[Message]] = []  # the last is the one that counts
        self._uris: list[str] | None = None
        self._live: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Until the client leaves, the session ends, a newer stream replaces it, or the gateway drains."""
        if self._session.stream:
            self._session.stream.end()
        self._session.stream = self
        try:
            self.follow()
            await self._over
        finally:
            if self._session.stream is self:
                self._session.stream = None
            wake(self._live)
            for listen in self._listens:
                listen.cancel()

    def end(self) -> None:
        wake(self._over)

    def follow(self) -> asyncio.Future[None]:
        """Done when the record's subscriptions are live. Until then, the old ones go on."""
        uris = self._session.record.subscriptions
        if self._session.record.is_deleted:
            self.end()
        elif uris != self._uris:
            self._uris = uris
            if self._live.done():
                self._live = asyncio.get_running_loop().create_future()
            self._listens.append(listen := asyncio.create_task(self._listen(uris)))
            listen.add_done_callback(self._listen_ended)
        return self._live

    def _listen_ended(self, listen: asyncio.Task[Message]) -> None:
        if not listen.cancelled():
            listen.exception()  # the stream ends either way, and the client opens another
            self.end()

    async def _listen(self, uris: list[str]) -> Message:
        async def emit(message: Message) -> None:
            if message.method != methods.ACKNOWLEDGED:
                params = meta.updated(message.params, {meta.SUBSCRIPTION_ID: None})
                await self._relay.emit(messages.replace(message, params=params))
            elif uris is self._uris:
                while len(self._listens) > 1:
                    self._listens.pop(0).cancel()
                self._relay.heartbeat()  # which opens the stream
                wake(self._live)

        wanted = {**{kind.topic: True for kind in ListKind}, "resourceSubscriptions": uris}
        request = messages.request(0, methods.LISTEN, {"notifications": wanted})
        return await self._current().serve(request, msgspec.structs.replace(self._context, emit=emit))
