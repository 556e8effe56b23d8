"""A result that the gateway puts together from a part of each upstream's."""

from collections.abc import Iterable
from time import monotonic

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.catalog.shelf import Listing
from mcp_switchyard.config.settings import Cache
from mcp_switchyard.protocol import json, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind

_OWN_META = json.raw({meta.SERVER_INFO: meta.GATEWAY_INFO})


async def fetch_missing(
    catalog: Catalog, kind: ListKind | None, known: dict[str, Listing | None], context: Context
) -> tuple[dict[str, Listing | None], dict[str, Failure]]:
    """Each upstream's part, which is None where it has a failure."""
    missing = [name for name, listing in known.items() if listing is None]
    fetched = await catalog.collect([catalog.shelves[kind][name] for name in missing], context)
    outcomes = dict(zip(missing, fetched, strict=True))
    failures = {name: each for name, each in outcomes.items() if isinstance(each, Failure)}
    for failure in failures.values():
        if failure.kind is Kind.UNAUTHENTICATED or failure.headers.get("WWW-Authenticate"):
            raise failure  # a client that must log in is told so, rather than shown less
    return known | {name: each for name, each in outcomes.items() if isinstance(each, Listing)}, failures


def merged_result(
    request: Message, members: json.Members, parts: Iterable[Listing | None], cache: Cache, is_personal: bool
) -> Message:
    """It has the least TTL left, and is private if any part is. One that lacks a part is not to be cached."""
    ttl, is_public, now = cache.max_ttl, not is_personal, monotonic()
    for part in parts:
        ttl = min(ttl, part.time_left(cache, now)) if part else 0
        is_public &= part is not None and part.is_public
    scope = methods.PUBLIC if is_public else methods.PRIVATE
    caching = {"ttlMs": json.raw(int(max(0, ttl) * 1000)), "cacheScope": scope}
    result = {"resultType": methods.COMPLETE_RESULT, **members, **caching, "_meta": _OWN_META}
    return Message("2.0", request.id, result=result)
