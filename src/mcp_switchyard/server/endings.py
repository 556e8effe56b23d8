"""How a request ends, when it is not with a response that its client reads at once."""

import asyncio

from mcp_switchyard.eras import replies
from mcp_switchyard.protocol import messages
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.runtime import Runtime
from mcp_switchyard.server.records import Exchange
from mcp_switchyard.server.relay import Relay
from mcp_switchyard.telemetry import log
from mcp_switchyard.telemetry.outcomes import outcome_of

# A legacy client reads most other error statuses as the end of its session.
_STATUSES_FOR_LEGACY = {
    Kind.UNAUTHENTICATED,
    Kind.FORBIDDEN,
    Kind.RATE_LIMITED,
    Kind.OVERLOADED,
    Kind.HEADER_MISMATCH,
}
# Their messages stay out of the log, where a whole URI does not belong.
_QUOTING_THE_NAME = {Kind.UNKNOWN_NAME, Kind.DENIED, Kind.NO_ROUTE, Kind.NAME_CLASH}
_CUT_OFF = {
    "stalled": Failure(
        Kind.STALLED, "The client neither sent nor read in time", "See limits.stalled_client."
    ),
    "drain": Failure(Kind.OVERLOADED, "The gateway is stopping", "The request may have run.", sent=True),
}


def _was_ended_here(relay: Relay) -> bool:
    """Takes back the gateway's own cancellation, since the task goes on to the connection's next request."""
    return relay.ended_by is not None and relay.task is not None and not relay.task.uncancel()


def fail(exchange: Exchange, error: BaseException) -> None:
    """Makes the reply for an error. A cancellation from outside the gateway is raised again."""
    relay, request = exchange.relay, exchange.request
    if isinstance(error, asyncio.CancelledError):
        exchange.outcome, exchange.status = "cancelled", 202
        if not _was_ended_here(relay):
            raise error
        if relay.ended_by not in _CUT_OFF:
            return relay.open_stream() if relay.may_stream else None
        relay.is_closing, error = True, _CUT_OFF[relay.ended_by]
    if not isinstance(error, Failure):
        log.error("a request failed inside the gateway", error=error, request_id=relay.request_id)
        error = Failure(Kind.INTERNAL, "Internal error", "The gateway's log has it, under this X-Request-Id.")
    exchange.outcome, exchange.status = error.kind.label, error.kind.status
    exchange.error = None if error.kind in _QUOTING_THE_NAME else error.message
    exchange.reply = messages.error_response(request.id if request and request.method else None, error)
    if exchange.is_lenient and request:
        exchange.reply = replies.for_legacy(exchange.reply, request, exchange.context)
        exchange.status = exchange.status if error.kind in _STATUSES_FOR_LEGACY else 200
    elif exchange.status == 200 and not (request and request.is_request):
        exchange.status = 400
    return relay.add_headers(error.headers)


async def wait_for_reader(exchange: Exchange, runtime: Runtime) -> None:
    """What the client has not read counts against the cap on bodies."""
    relay = exchange.relay
    if exchange.outcome == "stalled":
        return relay.abort()
    if exchange.outcome is None and isinstance(exchange.reply, messages.Message):
        exchange.outcome = outcome_of(exchange.reply)
    runtime.body_bytes += (unsent := relay.unsent)
    exchange.held += unsent
    exchange.reply, relay.ended_by = None, None
    try:
        await relay.drain()
    except asyncio.CancelledError:
        exchange.outcome = "stalled" if relay.ended_by == "stalled" else "cancelled"
        relay.abort()
        if not _was_ended_here(relay):
            raise
    return None
