"""Charging a request to the rate limits that match it."""

import math
import secrets
from collections.abc import Iterable

from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.routing.conditions import Paths
from mcp_switchyard.routing.rules import Limit
from mcp_switchyard.upstream.runtime import Runtime

_GRANTED = b"granted"


async def charge(
    runtime: Runtime,
    limits: Iterable[Limit],
    name: str | None,
    arguments: Arguments,
    paths: Paths,
    context: Context,
) -> None:
    for limit in limits:
        if not limit.matches(context, arguments, paths):
            continue
        if wait := await runtime.state.hit(limit.rate, limit.bucket(context, name, arguments, paths)):
            runtime.metrics.rate_limited.add(limit.id)
            context.rule, context.decision = limit.id, "limit"
            seconds = math.ceil(wait)
            hint, headers = f"Try again in {seconds} s.", {"Retry-After": str(seconds)}
            raise Failure(Kind.RATE_LIMITED, f"Over the rate limit of {limit.rate}", hint, headers=headers)


async def grant_round(runtime: Runtime, nonce: str) -> None:
    """An exchange is charged once, so its next round is free. Only once: a client could replay it."""
    await runtime.state.put(f"round:{nonce}", _GRANTED, runtime.limits.input)


async def spend_round(runtime: Runtime, nonce: str) -> bool:
    state, mark = runtime.state, secrets.token_bytes(8)
    is_granted = await state.get(f"round:{nonce}") == _GRANTED
    return is_granted and await state.add(f"round-spent:{nonce}", mark, runtime.limits.input) == mark
