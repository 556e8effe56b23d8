"""The reply to one HTTP request: JSON, or an event stream once something must be sent before the response."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus
from time import monotonic
from typing import Any

from aiohttp import web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import HttpVersion11, RawRequestMessage
from msgspec import Struct

from mcp_switchyard.protocol import messages, sse
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.runtime.outbox import Outbox

# A TLS transport hands a whole write to the one beneath it, and then reports that nothing is waiting.
TLS_SLICE = 64 * 1024
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}
_STREAM = (
    "Content-Type: text/event-stream\r\nCache-Control: no-cache, no-transform\r\nX-Accel-Buffering: no\r\n"
)


def needs_stream(what: str) -> Failure:
    hint = "Send Accept: application/json, text/event-stream."
    return Failure(Kind.NOT_ACCEPTABLE, f"{what}, which needs an event stream", hint)


class Relay(Struct, eq=False):
    connection: web.RequestHandler
    request: RawRequestMessage
    outbox: Outbox
    task: asyncio.Task[Any] | None
    request_id: str
    began: float
    is_closing: bool  # the connection ends with this reply
    headers: str = ""  # of the reply, whatever it turns out to be
    status: int = 0  # once it is sent
    may_stream: bool = False
    is_streaming: bool = False
    last_event_at: float = 0
    stalled_since: float | None = None  # while the client is awaited
    cancels_on_hang_up: bool = True
    ended_by: str | None = None  # why the gateway cancelled the task
    backlog: deque[bytes] | None = None  # what the transport has not been given yet

    @property
    def is_gone(self) -> bool:
        transport = self.connection.transport
        return transport is None or transport.is_closing()

    @property
    def unsent(self) -> int:
        transport = self.connection.transport
        return transport.get_write_buffer_size() + TLS_SLICE * len(self.backlog or ()) if transport else 0

    def add_headers(self, headers: Mapping[str, str]) -> None:
        self.headers += "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def end(self, cause: str) -> None:
        if self.ended_by is None and self.task:
            self.ended_by = cause
            self.task.cancel()

    def abort(self) -> None:
        self.is_closing = True
        if transport := self.connection.transport:
            transport.abort()

    def write(self, head: bytes, body: bytes = b"") -> None:
        """If it leaves a `backlog`, or pauses the connection, `drain` must follow."""
        if transport := self.connection.transport:
            if self.backlog or (len(head) + len(body) > TLS_SLICE and transport.get_extra_info("sslcontext")):
                self.backlog = self.backlog or deque()
                for data in (head, body):
                    self.backlog.extend(data[at : at + TLS_SLICE] for at in range(0, len(data), TLS_SLICE))
            else:
                self.outbox.write(transport, head, body)

    def _head(self, status: int, framing: str) -> bytes:
        self.status = status
        if self.is_closing:
            framing += "Connection: close\r\n"
        elif self.request.version is not HttpVersion11:
            framing += "Connection: keep-alive\r\n"
        return (
            f"{_STATUS_LINES.get(status) or _STATUS_LINES[502]}\r\nDate: {rfc822_formatted_time()}\r\n"
            f"X-Request-Id: {self.request_id}\r\n{self.headers}{framing}\r\n"
        ).encode("utf-8", "replace")

    def open_stream(self) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            self.is_closing |= not self._is_chunked
            self.write(self._head(200, _STREAM + "Transfer-Encoding: chunked\r\n" * self._is_chunked))

    @property
    def _is_chunked(self) -> bool:
        return self.request.version >= HttpVersion11  # nginx speaks 1.0 unless told otherwise

    def _write_event(self, event: bytes) -> None:
        self.open_stream()
        self.last_event_at = monotonic()
        self.write(b"%x\r\n%b\r\n" % (len(event), event) if self._is_chunked else event)

    def heartbeat(self) -> None:
        self._write_event(sse.HEARTBEAT)

    async def emit(self, message: Message) -> None:
        """Returns when the client can take more. A client that takes no stream gets only the response."""
        if self.may_stream:
            self._write_event(sse.frame(messages.encode_line(message)))
            if self.connection.writing_paused or self.backlog:
                await self.drain()

    async def drain(self) -> None:
        self.stalled_since = monotonic()
        try:
            with contextlib.suppress(ConnectionError):
                await self._until_writable()
                while self.backlog and not self.is_gone and (transport := self.connection.transport):
                    self.outbox.write(transport, self.backlog.popleft())
                    await self._until_writable()
        finally:
            self.stalled_since = None

    async def _until_writable(self) -> None:
        if self.connection.writing_paused:
            # All waiters share one future, so cancelling one must not reach it.
            await asyncio.shield(self.connection._drain_helper())

    def finish(self, status: int, reply: Message | bytes | None) -> None:
        if self.is_streaming:
            if isinstance(reply, Message):
                self._write_event(sse.frame(messages.encode_line(reply)))
            self.write(b"0\r\n\r\n" * self._is_chunked)
        elif reply is None:
            self.write(self._head(status, "" if status == 204 else "Content-Length: 0\r\n"))
        else:
            body = reply if isinstance(reply, bytes) else messages.encode(reply)
            head = self._head(status, f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n")
            self.write(head, b"" if self.request.method == "HEAD" else body)
