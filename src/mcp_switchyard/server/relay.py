"""The reply to one HTTP request: JSON, or an event stream once something must be sent before the response."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from time import monotonic

from aiohttp import web
from aiohttp.helpers import rfc822_formatted_time

from mcp_switchyard.protocol import messages, sse
from mcp_switchyard.protocol.messages import Message

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_STREAM = (
    "Content-Type: text/event-stream\r\nCache-Control: no-cache, no-transform\r\nX-Accel-Buffering: no\r\n"
)


class Written(web.StreamResponse):
    """Tells aiohttp that the reply is on the wire already. Its own writer costs as much as routing does."""

    def __init__(self, status: int, keep_alive: bool) -> None:
        super().__init__(status=status)
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_WRITTEN = {
    (status, keep): Written(status, keep)
    for status in range(200, 600)
    for keep in (True, False)
    if status in _STATUS_LINES
}


class Relay:
    __slots__ = (
        *("_is_chunked", "_request", "began", "cancels_on_hang_up", "ended_by", "headers", "is_closing"),
        *("is_streaming", "may_stream", "quiet_since", "stalled_since", "status", "task"),
    )

    def __init__(self, request: web.BaseRequest, request_id: str) -> None:
        self.headers = f"X-Request-Id: {request_id}\r\n"  # of the reply, whatever it turns out to be
        self.task = asyncio.current_task()
        self.began = self.quiet_since = monotonic()
        self.stalled_since: float | None = None  # while the client is awaited
        self.status = 0
        self.may_stream = self.is_streaming = self.is_closing = False
        self.cancels_on_hang_up = True
        self.ended_by: str | None = None  # why the gateway cancelled the task
        self._request = request

    @property
    def is_gone(self) -> bool:
        transport = self._request.transport
        return transport is None or transport.is_closing()

    def add_headers(self, headers: Mapping[str, str]) -> None:
        self.headers += "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def end(self, cause: str) -> None:
        if self.ended_by is None and self.task:
            self.ended_by = cause
            self.task.cancel()

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    def _head(self, status: int, framing: str) -> bytes:
        request, self.status = self._request, status
        if self.is_closing or not request.keep_alive:
            self.is_closing = True
            framing += "Connection: close\r\n"
        elif request.version < (1, 1):
            framing += "Connection: keep-alive\r\n"
        head = f"{_STATUS_LINES[status]}Date: {rfc822_formatted_time()}\r\n{self.headers}{framing}\r\n"
        return head.encode("utf-8", "replace")

    def _write(self, *parts: bytes) -> None:
        transport = self._request.transport
        if transport is not None and not transport.is_closing():
            transport.writelines(parts)

    def open_stream(self) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            self._is_chunked = self._request.version >= (1, 1)  # nginx speaks 1.0 unless told otherwise
            self.is_closing |= not self._is_chunked
            self._write(self._head(200, _STREAM + "Transfer-Encoding: chunked\r\n" * self._is_chunked))

    def _write_event(self, event: bytes) -> None:
        self.open_stream()
        self.quiet_since = monotonic()
        self._write(b"%x\r\n" % len(event), event, b"\r\n") if self._is_chunked else self._write(event)

    def heartbeat(self) -> None:
        self._write_event(sse.HEARTBEAT)

    async def emit(self, message: Message) -> None:
        """Returns when the client can take more. A client that takes no stream gets only the response."""
        if self.may_stream:
            self._write_event(sse.frame(messages.encode_line(message)))
            if self.is_backed_up:
                await self.drain()

    @property
    def is_backed_up(self) -> bool:
        return self._request.protocol.writing_paused

    @property
    def unsent(self) -> int:
        transport = self._request.transport
        return transport.get_write_buffer_size() if transport else 0

    async def drain(self) -> None:
        self.stalled_since = monotonic()
        try:
            await self._request.writer.drain()
        except ConnectionError:
            pass
        finally:
            self.stalled_since = None

    def finish(self, status: int, reply: Message | bytes | None) -> web.StreamResponse:
        if self.is_streaming:
            if isinstance(reply, Message):
                self._write_event(sse.frame(messages.encode_line(reply)))
            self._write(b"0\r\n\r\n" * self._is_chunked)
        else:
            status = status if status in _STATUS_LINES else 502
            body = messages.encode(reply) if isinstance(reply, Message) else reply or b""
            framing = "Content-Type: application/json\r\n" if body else ""
            framing += "" if status == 204 else f"Content-Length: {len(body)}\r\n"
            self._write(self._head(status, framing), b"" if self._request.method == "HEAD" else body)
        return _WRITTEN[self.status, not self.is_closing]
