"""Reading a request's body, within the limits."""

from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mcp_switchyard.protocol import json, messages
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.server.relay import Relay
from mcp_switchyard.upstream.runtime import Runtime, too_many_bytes


def check_head(request: web.BaseRequest, limit: int) -> None:
    headers = request.headers
    media_type = headers.get("Content-Type", "")
    if media_type != "application/json":
        name, *parameters = (part.strip(' "') for part in media_type.lower().replace('"', "").split(";"))
        is_utf8 = all(
            each in ("charset=utf-8", "charset=utf8") for each in parameters if each.startswith("charset")
        )
        if name != "application/json" or not is_utf8:
            hint = "Send the header Content-Type: application/json."
            raise Failure(Kind.MEDIA_TYPE, "The body must be declared as JSON in UTF-8", hint)
    if headers.get("Content-Encoding", "identity") != "identity":
        raise Failure(
            Kind.MEDIA_TYPE, "A compressed body is not supported", "Send it with no Content-Encoding."
        )
    if int(headers.get("Content-Length", 0)) > limit:
        raise _too_large(limit)


async def read(request: web.BaseRequest, relay: Relay, runtime: Runtime, limit: int) -> bytes:
    """What is returned counts against the cap on bodies, until the caller takes it off."""
    chunks, size = [], 0
    if request.headers.get("Expect", "").lower() == "100-continue" and not isinstance(request, web.Request):
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # an Application has sent it itself
    try:
        while not request.content.at_eof():
            relay.stalled_since = monotonic()
            chunks.append(chunk := await request.content.readany())
            size += len(chunk)
            runtime.body_bytes += len(chunk)
            if size > limit:
                raise _too_large(limit)
            if runtime.body_bytes > runtime.limits.bodies_in_flight:
                raise too_many_bytes()
    except BaseException as error:
        runtime.body_bytes -= size
        if isinstance(error, OSError | HttpProcessingError | web.RequestPayloadError):
            raise Failure(
                Kind.INVALID_REQUEST, "The body ended early, or its chunks are broken", "Send it again."
            ) from None
        raise
    finally:
        relay.stalled_since = None
    return b"".join(chunks)


def parse(body: bytes, depth: int) -> Message:
    if not body.isascii():
        body = body.removeprefix(b"\xef\xbb\xbf")
        try:
            body.decode()
        except UnicodeDecodeError:
            raise Failure(Kind.PARSE_ERROR, "The body is not UTF-8", "Encode it as UTF-8.") from None
    if json.is_deeper(body, depth):
        message = f"The body is nested more than limits.json_depth, {depth} deep"
        raise Failure(Kind.INVALID_REQUEST, message, "Flatten it.")
    return messages.decode(body)


def _too_large(limit: int) -> Failure:
    return Failure(
        Kind.TOO_LARGE, f"The body is larger than limits.request_body, {limit} bytes", "Send less."
    )
