"""aiohttp's low-level server, with what it refuses by itself put in the gateway's own words."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from mcp_switchyard.config.settings import Limits
from mcp_switchyard.protocol import messages
from mcp_switchyard.protocol.errors import Failure, Kind

Handle = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Listener(web.Server):
    def __init__(self, handle: Handle, limits: Callable[[], Limits]) -> None:
        super().__init__(handle)
        self.limits = limits

    def __call__(self) -> web.RequestHandler:
        limits = self.limits()
        options: dict[str, Any] = {
            "max_field_size": limits.header,
            "auto_decompress": False,
            "access_log": None,
        }
        connection = _Connection(self, loop=self._loop, **options)
        connection.first_request = self._loop.call_later(limits.stalled_client, connection.close_if_silent)
        return connection


class _Connection(web.RequestHandler):
    first_request: asyncio.TimerHandle

    def close_if_silent(self) -> None:
        if not self._request_count:
            self.force_close()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.first_request.cancel()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own would log a traceback, and quote a header that may be a token."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong):
            status, failure = (
                431,
                Failure(Kind.TOO_LARGE, "A header is longer than limits.header", "Send less."),
            )
        else:
            failure = Failure(
                Kind.INVALID_REQUEST, "The request is not well-formed HTTP/1", "Check the URL's scheme."
            )
        body = messages.encode(messages.error_response(None, failure))
        response = web.Response(status=status, body=body, content_type="application/json")
        response.force_close()
        return response
