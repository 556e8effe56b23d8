"""The messages in an HTTP reply, and what a reply with an error status means."""

import contextlib

from msgspec import Struct

from mcp_switchyard.protocol import messages, sse
from mcp_switchyard.protocol.errors import Failure, Kind, quote
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.http.connection import Connection

POST_HEADERS = "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"


def decode(data: bytes) -> Message:
    try:
        return messages.decode(data)
    except Failure:
        raise calls.bad_reply("it is not a JSON-RPC message") from None


class Replies(Struct):
    """Reads an event stream, one JSON document, or JSON lines, which some servers stream."""

    _connection: Connection
    _limit: int
    events: sse.Parser | None = None
    endpoint: str | None = None  # where the 2024-11-05 transport takes messages
    _ready: list[bytes | Message] = []  # the next one last
    _parts: list[bytes] = []
    _size: int = 0

    def __post_init__(self) -> None:
        if self._connection.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            self.events = sse.Parser(self._limit)

    async def next(self) -> Message | None:
        """None at the end."""
        while not self._ready:
            connection = self._connection
            if not self.feed(connection.take() if connection.is_complete else await connection.read()):
                return None
        message = self._ready.pop()
        return decode(message) if isinstance(message, bytes) else message

    def feed(self, chunk: bytes) -> bool:
        """Returns whether there is, or may be, more to read."""
        if self.events:
            self._feed_events(self.events, chunk)
        else:
            self._feed_json(chunk)
        return bool(chunk or self._ready)

    def _feed_events(self, parser: sse.Parser, chunk: bytes) -> None:
        try:
            events = parser.feed(chunk)
        except sse.EventTooLarge:
            raise calls.reply_too_large(self._limit) from None
        for event in reversed(events):
            if event.type == b"message":
                self._ready.append(event.data)
            elif event.type == b"endpoint":
                self.endpoint = event.data.decode(errors="replace").strip()
        if not self._connection.is_complete and (events or chunk.endswith((b"\n", b"\r"))):
            self._connection.consumed()

    def _feed_json(self, chunk: bytes) -> None:
        self._parts.append(chunk)
        self._size += len(chunk)
        if self._size > self._limit:
            raise calls.reply_too_large(self._limit)
        if self._connection.is_complete:
            try:
                self._ready.append(messages.decode(b"".join(self._parts)))
                self._parts.clear()
            except Failure:
                self._split_lines()
        elif chunk.endswith(b"}\n") and not self._parts[0].startswith((b"{\n", b"{\r")):
            self._split_lines()
            self._connection.consumed()

    def _split_lines(self) -> None:
        lines = b"".join(self._parts).split(b"\n")
        self._ready.extend(line for line in reversed(lines) if line.strip())
        self._parts, self._size = [], 0


async def refusal(connection: Connection, limit: int, *, relays_challenge: bool) -> Message | None:
    """The JSON-RPC error that came with an error status. Raises if the status says all there is to say."""
    status = connection.status
    if status in (401, 403):
        raise _challenge(connection, relays_challenge)
    if status == 429:
        message = "The upstream is limiting requests"
        raise Failure(Kind.RATE_LIMITED, message, "Try again later.", headers=_passed(connection))
    with contextlib.suppress(Failure):
        reply = await Replies(connection, limit).next()
        if reply and reply.error is not None:
            return reply
    if status >= 500 or status == 408:
        raise calls.bad_reply(f"HTTP {status}")
    if status in (413, 431):
        message = f"The upstream finds the request too large: HTTP {status}"
        raise Failure(Kind.TOO_LARGE, message, "Send less.")
    return None


class Rejected(Failure):
    """The upstream does not take the gateway's own credential."""


def _challenge(connection: Connection, is_relayed: bool) -> Failure:
    status = connection.status
    if is_relayed:
        kind = Kind.UNAUTHENTICATED if status == 401 else Kind.FORBIDDEN
        hint = "Log in as the WWW-Authenticate header says."
        return Failure(kind, f"The upstream answered HTTP {status}", hint, headers=_passed(connection))
    hint = "Check the upstream's `headers`, `oauth` or `forward_headers`."
    message = f"The upstream refused the gateway's credentials: HTTP {status}"
    return (Rejected if status == 401 else Failure)(Kind.UPSTREAM_REFUSED, message, hint)


def _passed(connection: Connection) -> dict[str, str]:
    names = "WWW-Authenticate", "Retry-After"
    values = {name: connection.headers.get(name.lower().encode()) for name in names}
    return {name: value.decode(errors="replace") for name, value in values.items() if value}


def not_understood(status: int, reply: Message | None) -> calls.NotUnderstood:
    said = f"HTTP {status}, error {reply.error_code}" if reply else f"HTTP {status}"
    return calls.NotUnderstood(said, reply, status)


def no_response(connection: Connection) -> Failure:
    media_type = connection.headers.get(b"content-type", b"").decode(errors="replace")
    if "event-stream" in media_type:
        return calls.disconnected("its stream ended without a response")
    return calls.bad_reply(f"HTTP {connection.status} of type {quote(media_type)} holds no response")
