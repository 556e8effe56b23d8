"""aiohttp's low-level server, with a shorter path from its parser to the endpoint.

aiohttp's own loop makes a task, a request and a writer for each message, which together cost as much as the
gateway's whole pipeline. This one relies on its protocol's private fields, so its version is bounded.
"""

import asyncio
import contextlib
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong

from mcp_switchyard.protocol import messages
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.server.endpoint import Endpoint

IDLE_KEEP_ALIVE = 3630.0  # longer than that of any proxy in front, so that the proxy is the one to close
LINGER = 5.0


class Listener(web.Server):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(cast(Any, None))  # only the loop that is replaced would call a handler
        self._endpoint = endpoint

    def __call__(self) -> web.RequestHandler:
        options: dict[str, Any] = {"auto_decompress": False, "access_log": None, "keepalive_timeout": 0}
        most = self._endpoint.runtime.limits.header
        connection = _Connection(self, loop=self._loop, max_field_size=most, **options)
        connection.endpoint = self._endpoint
        return connection


class _Connection(web.RequestHandler):
    endpoint: Endpoint

    async def start(self) -> None:
        task, serve, waiting = asyncio.current_task(), self.endpoint.serve, self._messages
        self._close_later(self.endpoint.runtime.limits.stalled_client)
        try:
            while not self._force_close:
                if not waiting:
                    self._waiter = self._loop.create_future()
                    await self._waiter
                    self._waiter = None
                head, body = waiting.popleft()
                if self._parser is None:
                    return None
                self._parser.message_consumed()
                if self._buffer_paused and len(waiting) <= self._msg_queue_resume_size:
                    self._resume_reading_if_drained()
                if not isinstance(head, RawRequestMessage):
                    return self._refuse(head.exc)
                if (await serve(self, head, body, task)).is_closing or self._close or self._upgraded:
                    return await self._linger(body)
                self.resume_reading()  # in case a body that was not read to its end has paused it
        finally:
            self.endpoint.runtime.outbox.flush()
            self.force_close()
        return None

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._reading_paused:
            super().resume_reading(resume_parser)

    def _close_later(self, seconds: float) -> None:
        """Unless a request comes meanwhile."""
        count = self._request_count

        def check() -> None:
            if self._waiter and self._request_count == count:
                self.force_close()
            else:
                self._close_later(IDLE_KEEP_ALIVE)

        if self.transport:
            self._keepalive_handle = self._loop.call_later(seconds, check)

    async def _linger(self, body: StreamReader) -> None:
        """Closing on a client that is still sending would reset the connection, and lose the reply."""
        if not body.is_eof() and self.transport:
            with contextlib.suppress(TimeoutError, OSError, HttpProcessingError, web.RequestPayloadError):
                async with asyncio.timeout(LINGER):
                    while await body.readany():
                        pass

    def _refuse(self, error: BaseException) -> None:
        """The parser's own message quotes the request, which may hold a token."""
        if isinstance(error, LineTooLong):
            status = b"431 Request Header Fields Too Large"
            failure = Failure(Kind.TOO_LARGE, "A header is longer than limits.header", "Send less.")
        else:
            status = b"400 Bad Request"
            failure = Failure(Kind.INVALID_REQUEST, "This is not well-formed HTTP/1", "Check the scheme.")
        body = messages.encode(messages.error_response(None, failure))
        fields = b"Content-Type: application/json\r\nContent-Length: %d\r\nConnection: close" % len(body)
        head = b"HTTP/1.1 %b\r\n%b\r\n\r\n" % (status, fields)
        if self.transport:
            self.endpoint.runtime.outbox.write(self.transport, head, body)
