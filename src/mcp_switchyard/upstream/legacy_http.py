"""The two HTTP transports of legacy servers: Streamable HTTP with sessions, and 2024-11-05's HTTP+SSE."""

import asyncio
import contextlib
import math
from time import monotonic

from yarl import URL

from mcp_switchyard.protocol import messages, meta
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.upstream import calls, replies
from mcp_switchyard.upstream.calls import Call, NotUnderstood
from mcp_switchyard.upstream.channel import Channel, Pending
from mcp_switchyard.upstream.connection import Connection
from mcp_switchyard.upstream.http import Pool
from mcp_switchyard.upstream.replies import Replies
from mcp_switchyard.upstream.runtime import Runtime
from mcp_switchyard.upstream.timing import backoff

STREAM_HEADERS = "Accept: text/event-stream\r\n"
STREAM_PATIENCE = 0.5  # some servers send a stream's headers only with its first event
MAX_EMPTY_RESUMES = 3


class HttpChannel(Channel):
    def __init__(self, runtime: Runtime, pool: Pool, relays_challenge: bool) -> None:
        super().__init__(runtime)
        self.credentials = ""  # of the latest call, for requests that belong to none
        self._pool = pool
        self._relays_challenge = relays_challenge
        self._session_lines = ""
        self._target: URL | None = None
        self._reader: asyncio.Task[None] | None = None

    async def post(self, message: Message, call: Call) -> None:
        (await self._post(message, call)).release(linger=True)

    async def _post(self, message: Message, call: Call) -> Connection:
        self.credentials = call.credentials.lines
        mirrored = f"Mcp-Method: {message.method}\r\n" if message.method else ""
        if message.method == call.request.method:
            mirrored += call.mirrored
        return await self._open(
            "POST", replies.POST_HEADERS + mirrored, messages.encode(message), call.timeout
        )

    async def _open(self, method: str, headers: str, body: bytes, timeout: float) -> Connection:
        headers += self._session_lines + self.credentials
        connection = await self._pool.request(method, headers, body, timeout, self._target)
        if connection.status < 300:
            return connection
        try:
            limit = self.runtime.limits.reply_body
            reply = await replies.refusal(connection, limit, relays_challenge=self._relays_challenge)
            raise replies.not_understood(connection.status, reply)
        finally:
            connection.release()

    async def close(self) -> None:
        self.lost(calls.disconnected("its session was closed"))
        if self._reader:
            self._reader.cancel()


class _Place:
    """What a stream has said about coming back to it. It holds for all its later connections."""

    last_id: bytes | None = None
    retry = 0.0

    def advance(self, stream: Replies) -> bool:
        """Returns whether this connection brought a new event."""
        before = self.last_id
        if stream.events:
            self.last_id, self.retry = stream.events.last_id or before, stream.events.retry or self.retry
        return self.last_id != before


class StreamableChannel(HttpChannel):
    """Each request has a stream of its own. A GET stream carries the rest."""

    session_id = ""

    def join(self, session_id: str, version: str) -> None:
        self.session_id = session_id
        self._session_lines = f"MCP-Protocol-Version: {version}\r\n"
        if session_id:
            self._session_lines += f"Mcp-Session-Id: {session_id}\r\n"

    async def _exchange(self, request: Message, pending: Pending) -> Message:
        deadline = monotonic() + pending.call.timeout
        connection = await self._post(request, pending.call)
        if request.method == "initialize":
            self.join(
                connection.headers.get(b"mcp-session-id", b"").decode("utf-8", "surrogateescape"),
                meta.LEGACY[0],
            )
        place, empty_resumes = _Place(), 0
        while True:
            stream = Replies(connection, self.runtime.limits.reply_body)
            response = None
            try:
                response = await self._read(stream, pending)
                if response is not None:
                    return response
                failure = replies.no_response(connection)
            except Failure as error:
                failure = error
            finally:
                connection.release(linger=response is not None)
            # A server may close a stream early, and expect the client to come back for the rest.
            empty_resumes = 0 if place.advance(stream) else empty_resumes + 1
            is_cut = failure.kind is Kind.UPSTREAM_DISCONNECTED
            if not (place.last_id and is_cut and stream.events) or empty_resumes > MAX_EMPTY_RESUMES:
                raise failure
            await asyncio.sleep(min(place.retry or 0.1, max(0, deadline - monotonic())))
            try:
                connection = await self._get(place.last_id, max(0.01, deadline - monotonic()))
            except Failure:
                raise failure from None

    async def _get(self, last_id: bytes | None, timeout: float) -> Connection:
        resume = f"Last-Event-ID: {last_id.decode('utf-8', 'surrogateescape')}\r\n" if last_id else ""
        return await self._open("GET", STREAM_HEADERS + resume, b"", timeout)

    async def _read(self, stream: Replies, carrier: Pending | None) -> Message | None:
        while (message := await stream.next()) is not None:
            if not message.method:
                if carrier and message.id in (carrier.id, None):
                    return message
            elif pending := self.recipient(message, carrier):
                await pending.hear(message)
        return None

    async def open_stream(self) -> None:
        opened = asyncio.Event()
        self._reader = self.runtime.tasks.spawn(self._keep_stream(opened))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(opened.wait(), STREAM_PATIENCE)

    async def _keep_stream(self, opened: asyncio.Event) -> None:
        place, has_worked, delays = _Place(), False, backoff(0.25, 5)
        while True:
            began = monotonic()
            try:
                connection = await self._get(place.last_id, math.inf)
                opened.set()
                stream = Replies(connection, self.runtime.limits.reply_body)
                try:
                    if not stream.events:
                        return
                    has_worked = True
                    await self._read(stream, None)
                finally:
                    place.advance(stream)
                    connection.release()
            except NotUnderstood as refused:
                if refused.status != 409:  # 409: another gateway process holds the session's one stream
                    if has_worked:
                        self.lost(calls.disconnected("it ended the session"))
                    return
            except Failure:
                pass
            finally:
                opened.set()
            if monotonic() - began > 10:
                delays = backoff(0.25, 5)
            await asyncio.sleep(max(place.retry, next(delays)))

    async def end_session(self) -> None:
        if self.session_id:
            with contextlib.suppress(Failure):
                (await self._open("DELETE", "", b"", self.runtime.limits.connect)).release(linger=True)


class SseChannel(HttpChannel):
    """One GET stream carries every reply, and says where to post."""

    async def connect(self, call: Call) -> None:
        self.credentials = call.credentials.lines
        connection = await self._open("GET", STREAM_HEADERS, b"", math.inf)
        stream = Replies(connection, self.runtime.limits.reply_body)
        try:
            while stream.endpoint is None:
                if not stream.events or not stream.feed(await connection.read()):
                    raise replies.not_understood(connection.status, None)
            self._target = self._pool.same_origin(stream.endpoint)
        except BaseException:
            connection.release()
            raise
        self._reader = self.runtime.tasks.spawn(self._read(stream))
        self._reader.add_done_callback(lambda _: connection.release())

    async def _read(self, stream: Replies) -> None:
        try:
            while (message := await stream.next()) is not None:
                self.receive(message)
        finally:
            self.lost(calls.disconnected())
