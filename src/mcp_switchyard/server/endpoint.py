"""The edge: it takes an HTTP request to a reply, and records it once, however it ends."""

import asyncio
import contextlib
import itertools

from aiohttp import web
from msgspec import UNSET

from mcp_switchyard.eras import replies, requests
from mcp_switchyard.gateway import checks
from mcp_switchyard.protocol import messages, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import HEADER_MISMATCH, STATUS_OF_CODE, Failure, Kind
from mcp_switchyard.protocol.json import Members
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.server import bodies, origins
from mcp_switchyard.server.auth import METADATA_PATH
from mcp_switchyard.server.front import Front
from mcp_switchyard.server.legacy import LegacyClients
from mcp_switchyard.server.legacy_sessions import ClientSession
from mcp_switchyard.server.legacy_stream import LegacyStream
from mcp_switchyard.server.records import Exchange, Recorder
from mcp_switchyard.server.relay import Relay
from mcp_switchyard.server.watchdog import Watchdog
from mcp_switchyard.telemetry import log
from mcp_switchyard.upstream.runtime import Runtime

PATHS = ("/mcp", "/mcp/")
VERSION_IF_UNSTATED = "2025-03-26"
SMALL_BODY = 64 * 1024

_OWN_NOTIFICATIONS = {
    methods.CANCELLED,
    methods.PROGRESS,
    "notifications/initialized",
    "notifications/roots/list_changed",
}
# A legacy client reads most error statuses as the end of its session.
_STATUSES_FOR_LEGACY = {
    Kind.UNAUTHENTICATED,
    Kind.FORBIDDEN,
    Kind.RATE_LIMITED,
    Kind.OVERLOADED,
    Kind.HEADER_MISMATCH,
}


class Endpoint:
    front: Front

    def __init__(self, runtime: Runtime, recorder: Recorder) -> None:
        self.watchdog = Watchdog(runtime)
        self.legacy = LegacyClients(runtime, lambda: self.front.gateway)
        self.is_draining = False
        self._runtime = runtime
        self._recorder = recorder
        self._numbers = itertools.count(1)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = f"{self._runtime.process_id}-{next(self._numbers)}"
        relay = Relay(request, request_id)
        exchange = Exchange(relay, Context(request.headers, relay.emit, request_id, version=""))
        self.watchdog.watch(relay)
        try:
            try:
                await self._serve(request, exchange)
            except (Exception, asyncio.CancelledError) as error:
                self._fail(exchange, error)
            relay.is_closing |= self.is_draining
            written = relay.finish(exchange.status, exchange.reply)
            if relay.is_backed_up:
                await self._wait_for_reader(exchange)
            return written
        finally:
            self._runtime.body_bytes -= exchange.held
            self.watchdog.relays.discard(relay)
            self._recorder.record(exchange)

    async def _serve(self, request: web.BaseRequest, exchange: Exchange) -> None:
        front, context, relay = self.front, exchange.context, exchange.relay
        relay.headers += front.origins.check(request.headers)
        if request.method != "POST" or not _is_mcp(request):
            return await self._serve_other(front, request, exchange)
        if front.authenticator:
            context.caller = front.authenticator.cached(request.headers)
            if context.caller is None:
                await self._authenticate(front, request, exchange)
        message = await self._read(request, exchange, self._runtime.limits.request_body)
        if self.front.authenticator is front.authenticator:
            front = self.front  # there may have been a reload meanwhile

        own_meta = meta.of(message.params)
        version = request.headers.get(checks.VERSION)
        accepted = request.headers.get("Accept", "*/*")
        relay.may_stream = message.is_request and ("text/event-stream" in accepted or "/*" in accepted)
        if self._runtime.tracing and message.method:
            context.span = self._runtime.tracing.begin(message, own_meta, context)
        if requests.is_modern(version, own_meta):
            reply = await self._serve_modern(front, message, own_meta, exchange)
        else:
            reply = await self._serve_legacy(front, message, own_meta, exchange)
        if reply is None or not message.is_request:
            exchange.status = 202
        else:
            exchange.reply = reply
            if reply.error is not None:
                exchange.status = _status_of(reply, context)
        return None

    async def _read(self, request: web.BaseRequest, exchange: Exchange, limit: int) -> Message:
        bodies.check_head(request, limit)
        body = await bodies.read(request, exchange.relay, self._runtime, limit)
        exchange.held += len(body)
        message = exchange.request = bodies.parse(body, self._runtime.limits.json_depth)
        if message.method and message.id is None:
            raise Failure(
                Kind.INVALID_REQUEST, "A request's id cannot be null", "Send a string or an integer."
            )
        return message

    async def _authenticate(self, front: Front, request: web.BaseRequest, exchange: Exchange) -> None:
        """It comes before the body, so that a stranger cannot make the gateway hold large ones."""
        try:
            if front.authenticator:
                exchange.context.caller = await front.authenticator.authenticate(request.headers)
        except Failure:
            with contextlib.suppress(Failure):
                await self._read(request, exchange, SMALL_BODY)  # for its id
            raise

    async def _serve_modern(
        self, front: Front, message: Message, own_meta: Members, exchange: Exchange
    ) -> Message | None:
        gateway, context = front.gateway, exchange.context
        context.version = meta.MODERN
        if not message.method:
            raise Failure(
                Kind.INVALID_REQUEST, "A modern client sends no responses", "Send inputResponses in a retry."
            )
        version = meta.MODERN
        if message.id is not UNSET:
            context.headers_required = True
            version, context.capabilities = requests.read_meta(own_meta)
            gateway.pipeline.checks.check(checks.VERSION, version, context)
        gateway.check_standard_headers(message, context)
        if version != meta.MODERN:
            raise requests.unsupported_version(version)
        if message.id is UNSET and message.method in _OWN_NOTIFICATIONS:
            context.method_label = message.method
            return None
        if message.method == methods.LISTEN and not exchange.relay.may_stream:
            raise _needs_stream()
        context.owner = front.owner(context)
        return replies.for_modern(await gateway.serve(message, context), message, context)

    async def _serve_legacy(
        self, front: Front, message: Message, own_meta: Members, exchange: Exchange
    ) -> Message | None:
        gateway, context = front.gateway, exchange.context
        session_id = None if message.method == "initialize" else context.headers.get("Mcp-Session-Id")
        session = self.legacy.sessions.cached(session_id, context.caller) if session_id else None
        session = self._enter(front, context, session or await self._find_session(session_id, context))
        if not message.method:
            await self.legacy.questions.answer(message, session.key)
            return None
        gateway.check_standard_headers(message, context)
        if message.id is UNSET and message.method in _OWN_NOTIFICATIONS:
            context.method_label = message.method
            if message.method == methods.CANCELLED:
                await self.legacy.cancel(message, session)
            return None
        exchange.is_lenient = message.id is not UNSET
        return await self.legacy.serve(gateway, message, own_meta, session, context, exchange.relay)

    async def _find_session(self, session_id: str | None, context: Context) -> ClientSession:
        context.version = meta.LEGACY[0]
        if session_id:
            return await self.legacy.sessions.find(session_id, context.caller)
        version = context.headers.get(checks.VERSION, VERSION_IF_UNSTATED)
        return self.legacy.sessions.one_off(version if version in meta.LEGACY else VERSION_IF_UNSTATED)

    def _enter(self, front: Front, context: Context, session: ClientSession) -> ClientSession:
        context.version, context.capabilities = session.greeting.version, session.greeting.capabilities
        for version in context.headers.getall(checks.VERSION, ()):
            if version not in meta.LEGACY:
                raise requests.unsupported_version(version)
        context.session = session.key
        context.owner = front.owner(context)
        return session

    async def _serve_other(self, front: Front, request: web.BaseRequest, exchange: Exchange) -> None:
        context, relay = exchange.context, exchange.relay
        context.method_label = request.method if request.method in ("GET", "DELETE", "OPTIONS") else "_OTHER"
        if request.method == "OPTIONS":
            exchange.status = 204
            return relay.add_headers(
                origins.preflight(request.headers) if "Allow-Origin" in relay.headers else {}
            )
        if request.method == "GET" and request.path.startswith(METADATA_PATH):
            exchange.reply = await front.resource_metadata(request.headers)
            if exchange.reply:
                return None
        if request.path.startswith(METADATA_PATH) or not _is_mcp(request):
            raise Failure(Kind.NOT_FOUND, "Not found", "MCP is served at /mcp.")
        await self._authenticate(front, request, exchange)
        session_id = request.headers.get("Mcp-Session-Id")
        is_modern = requests.is_modern(request.headers.get(checks.VERSION), {})
        if request.method not in ("GET", "DELETE") or not session_id or is_modern:
            hint = "POST a JSON-RPC message. GET and DELETE need the Mcp-Session-Id of a legacy session."
            raise Failure(Kind.HTTP_METHOD, "Method not allowed", hint, headers={"Allow": "POST"})
        session = self._enter(front, context, await self._find_session(session_id, context))
        if request.method == "DELETE":
            return await self.legacy.delete(session)
        relay.may_stream = True
        await LegacyStream(lambda: self.front.gateway, session, context, relay).run()
        return relay.open_stream()

    def _fail(self, exchange: Exchange, error: BaseException) -> None:
        relay = exchange.relay
        if isinstance(error, asyncio.CancelledError):
            exchange.outcome = "cancelled"
            if relay.ended_by is None or relay.task is None or relay.task.uncancel():
                raise error
            if relay.ended_by in ("hang_up", "cancelled"):
                exchange.status = 202
                return relay.open_stream() if relay.may_stream else None
            relay.is_closing = True
            error = _ENDINGS[relay.ended_by]
        if not isinstance(error, Failure):
            log.error(
                "a request failed inside the gateway", error=error, request_id=exchange.context.request_id
            )
            error = Failure(
                Kind.INTERNAL, "Internal error", "The gateway's log has it, under this X-Request-Id."
            )
        exchange.outcome, exchange.error = error.kind.label, error.message
        id = exchange.request.id if exchange.request and exchange.request.method else None
        exchange.reply = messages.error_response(id, error)
        exchange.status = error.kind.status
        if exchange.is_lenient and exchange.request:
            exchange.reply = replies.for_legacy(exchange.reply, exchange.request, exchange.context)
            exchange.status = exchange.status if error.kind in _STATUSES_FOR_LEGACY else 200
        elif exchange.status == 200 and not (exchange.request and exchange.request.is_request):
            exchange.status = 400
        return relay.add_headers(error.headers)

    async def _wait_for_reader(self, exchange: Exchange) -> None:
        relay = exchange.relay
        if exchange.outcome == "stalled":
            return relay.abort()
        self._runtime.body_bytes += (unsent := relay.unsent)
        exchange.held += unsent
        exchange.reply, exchange.outcome = None, exchange.outcome_so_far
        try:
            await relay.drain()
        except asyncio.CancelledError:
            exchange.outcome = "stalled" if relay.ended_by == "stalled" else "cancelled"
            relay.abort()
            if relay.ended_by is None or relay.task is None or relay.task.uncancel():
                raise
        return None


_ENDINGS = {
    "stalled": Failure(
        Kind.STALLED, "The client neither sent nor read for too long", "See limits.stalled_client."
    ),
    "drain": Failure(Kind.OVERLOADED, "The gateway is stopping", "The request may have run.", sent=True),
}


def _is_mcp(request: web.BaseRequest) -> bool:
    """In an Application, the router has decided already."""
    return request.raw_path in PATHS or isinstance(request, web.Request) or request.path in PATHS


def _needs_stream() -> Failure:
    hint = "Send Accept: application/json, text/event-stream."
    return Failure(Kind.NOT_ACCEPTABLE, "This request is answered with an event stream", hint)


def _status_of(reply: Message, context: Context) -> int:
    if context.version != meta.MODERN:
        return 400 if reply.error_code == HEADER_MISMATCH and context.status == 400 else 200
    return context.status or STATUS_OF_CODE.get(reply.error_code or 0, 200)
