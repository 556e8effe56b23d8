"""The HTTP+SSE transport of 2024-11-05."""

import math

from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.calls import Call
from mcp_switchyard.upstream.http import replies
from mcp_switchyard.upstream.http.replies import Replies
from mcp_switchyard.upstream.legacy.http_channel import STREAM_HEADERS, HttpChannel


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
        self._reader = self.runtime.background.spawn(self._read(stream))
        self._reader.add_done_callback(lambda _: connection.release())

    async def _read(self, stream: Replies) -> None:
        try:
            while (message := await stream.next()) is not None:
                self.receive(message)
        finally:
            self.lost(calls.disconnected())
