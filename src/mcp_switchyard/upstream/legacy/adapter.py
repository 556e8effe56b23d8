"""The adapter for a legacy upstream: it finds or opens the session that a modern request belongs in."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from mcp_switchyard.eras import inputs, requests
from mcp_switchyard.protocol import messages, meta, methods
from mcp_switchyard.protocol.context import digest
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.calls import Call, NotUnderstood
from mcp_switchyard.upstream.channel import Channel
from mcp_switchyard.upstream.legacy.records import Record
from mcp_switchyard.upstream.legacy.session import Ask, Session
from mcp_switchyard.upstream.legacy.sessions import Key
from mcp_switchyard.upstream.legacy.sse import SseChannel
from mcp_switchyard.upstream.legacy.streamable import StreamableChannel
from mcp_switchyard.upstream.site import Site

OpenChannel = Callable[[], Awaitable[Channel]]


class Legacy:
    def __init__(self, site: Site, replica: str, channel: OpenChannel, old: Callable[[], SseChannel] | None):
        self._site = site
        self._runtime = site.runtime
        self._replica = replica
        self._open_channel = channel
        self._old_transport = old

    def holds(self, call: Call) -> bool:
        return self._site.sessions.key(self._replica, call) in self._site.sessions.by_key

    async def send(self, call: Call) -> Message:
        if methods.METHODS.get(call.request.method, methods.UNKNOWN).takes_input:
            if "requestState" in call.request.params:
                return await self._site.waiting.resume(call)
            if inputs.takes_input(call.context.capabilities):
                return await self._site.waiting.begin(call, self._send)
        return await self._send(call, None)

    async def _send(self, call: Call, ask: Ask | None, *, may_reopen: bool = True) -> Message:
        sessions = self._site.sessions
        key = sessions.key(self._replica, call)
        session = sessions.by_key.get(key) if key else None
        if session is None or session.closed.is_set():
            if session:
                sessions.end(session)
            session = self._begin(key, call)
        session.busy += 1
        try:
            await self._opened(session)
            self._site.records.renew(session)
            try:
                return await session.send(call, ask)
            except NotUnderstood as refused:
                if not (may_reopen and await session.is_forgotten(refused)):
                    if refused.reply is None:
                        raise
                    return refused.reply
            await self._site.records.leave(session, for_all=True)
            sessions.end(session)
        finally:
            session.busy -= 1
            session.last_used = monotonic()
            if key is None:
                sessions.end(session)
        self._runtime.metrics.retries.add(self._site.name, "session")
        return await self._send(call, ask, may_reopen=False)

    async def _opened(self, session: Session) -> None:
        if not session.opening.done():
            await asyncio.wait([session.opening])
        if session.opening.cancelled():
            raise calls.unavailable("its session was closed while it opened")
        session.opening.result()

    def _begin(self, key: Key | None, call: Call) -> Session:
        # What changes in a session that serves one request is nobody else's news.
        announce = partial(self._site.announce, key.credentials, key.owner) if key else lambda changed: None
        session = Session(self._runtime, call, announce)
        if key is None or key.owner is None:
            session.client_session = None
        endings = self._site.sessions.add(key, session, partial(self._end, session))
        session.opening = self._runtime.background.spawn(self._open(session, key, call, endings))
        return session

    async def _open(
        self, session: Session, key: Key | None, call: Call, endings: set[asyncio.Task[None]]
    ) -> None:
        seconds = self._runtime.limits.start
        try:
            async with asyncio.timeout(seconds):
                if endings:
                    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                await self._connect(session, key, call)
        except (Failure, TimeoutError) as error:
            self._site.sessions.end(session)
            if isinstance(error, TimeoutError):
                raise calls.NotOpened(f"it did not start within {seconds:g} s") from None
            raise calls.NotOpened(f"initialize failed. {error.message}") if error.sent else error from None

    async def _connect(self, session: Session, key: Key | None, call: Call) -> None:
        is_shared = self._site.settings.sessions == "shared"
        declared = inputs.EVERY_INPUT if is_shared else call.context.capabilities.declared
        session.attach(channel := await self._open_channel())
        if not isinstance(channel, StreamableChannel):
            await self._initialize(session, declared, call)
        else:
            try:
                await self._connect_streamable(session, channel, key, declared, call)
            except NotUnderstood as refused:
                if refused.status not in (400, 404, 405) or self._old_transport is None:
                    raise
                session.attach(older := self._old_transport())
                try:
                    await asyncio.wait_for(older.connect(call), self._runtime.limits.connect)
                except (NotUnderstood, TimeoutError):
                    raise refused from None
                await self._initialize(session, declared, call)
        session.channel.is_private = key is None or key.owner is not None

    async def _connect_streamable(
        self,
        session: Session,
        channel: StreamableChannel,
        key: Key | None,
        declared: dict[str, object],
        call: Call,
    ) -> None:
        records, is_shared = self._site.records, self._site.settings.sessions == "shared"
        channel.credentials = call.credentials.lines
        is_recorded = self._runtime.state.is_shared and key and (key.owner or is_shared)
        name = f"upstream-session:{digest(self._site.name, key)}"
        record = await records.find(name) if is_recorded else None
        if record is None:
            await self._initialize(session, declared, call)
            if is_recorded and channel.session_id:
                record = await records.offer(name, Record(channel.session_id, session.about))
        if record is not None:
            if record.session_id != channel.session_id:
                await channel.end_session()
                channel.join(record.session_id, session.adopt(record.about))
            records.use(session, name, record)
        wants_logs = meta.LOG_LEVEL in meta.of(call.request.params)
        if key or wants_logs or inputs.takes_input(call.context.capabilities):  # else nothing would come
            await channel.open_stream()

    async def _initialize(self, session: Session, declared: dict[str, object], call: Call) -> None:
        reply = await session.ask_upstream("initialize", requests.initialize_params(declared))
        if reply.result is None:
            raise NotUnderstood(f"initialize got the error {reply.error_code}")
        version = session.adopt(reply.result)
        if isinstance(session.channel, StreamableChannel):
            session.channel.join(session.channel.session_id, version)
        await session.channel.post(messages.notification("notifications/initialized"), call)

    async def _end(self, session: Session, for_all: bool) -> None:
        session.opening.cancel()
        await asyncio.wait([session.opening])
        session.closed.set()
        channel = getattr(session, "channel", None)
        is_over = await self._site.records.leave(session, for_all=for_all)
        if is_over and isinstance(channel, StreamableChannel):
            await channel.end_session()
        if channel:
            await channel.close()

    async def probe(self, call: Call) -> None:
        """Raises unless the server answers at all. It opens no session."""
        channel = await self._open_channel()
        try:
            await channel.post(messages.request("switchyard", "ping"), call)
        except Failure as failure:
            if failure.kind is not Kind.UPSTREAM_REFUSED or getattr(failure, "status", 0) >= 500:
                raise
        finally:
            await channel.close()
