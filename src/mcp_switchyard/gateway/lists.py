"""The four lists, merged over the upstreams, as one caller may see them."""

import asyncio
from collections.abc import Mapping
from time import monotonic

from msgspec import Raw

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.catalog.contents import SLICE, Contents
from mcp_switchyard.catalog.entries import Entry
from mcp_switchyard.catalog.shelf import Listing
from mcp_switchyard.gateway.names import GUARDED_AS, Names, bound_paths
from mcp_switchyard.protocol import json, meta, methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.telemetry.metrics import Metrics

MAX_MERGED = 16 * 2**20
OWN_META = json.raw({meta.SERVER_INFO: meta.GATEWAY_INFO})
_SCOPES = {True: json.raw("public"), False: json.raw("private")}


def own_result(request: Message, members: json.Members, ttl: float, is_public: bool) -> Message:
    caching = {"ttlMs": json.raw(int(max(0, ttl) * 1000)), "cacheScope": _SCOPES[is_public]}
    result = {"resultType": methods.COMPLETE_RESULT, **members, **caching, "_meta": OWN_META}
    return Message("2.0", request.id, result=result)


def challenge_among(outcomes: Mapping[str, Listing | Failure]) -> Failure | None:
    """A client that must log in is told so, rather than shown less."""
    failures = (outcome for outcome in outcomes.values() if isinstance(outcome, Failure))
    return next(
        (
            each
            for each in failures
            if each.kind is Kind.UNAUTHENTICATED or each.headers.get("WWW-Authenticate")
        ),
        None,
    )


class Lists:
    def __init__(self, names: Names, catalog: Catalog, metrics: Metrics) -> None:
        self._names = names
        self._catalog = catalog
        self._count = metrics.cache_requests.add
        self._merged: dict[object, Raw] = {}
        self._size = 0

    async def serve(self, kind: ListKind, request: Message, context: Context) -> Message:
        if "cursor" in request.params and json.parse(request.params["cursor"]):
            raise Failure(Kind.INVALID_PARAMS, "Invalid cursor", "The whole list is on its first page.")
        catalog, now = self._catalog, monotonic()
        shelves = catalog.shelves[kind]
        outcomes: dict[str, Listing | Failure] = {}
        for name, shelf in shelves.items():
            if (cached := shelf.peek(context)) and cached.time_left(catalog.settings, now) > 0:
                outcomes[name] = cached
        stale = [name for name in shelves if name not in outcomes]
        self._count(kind.method, "miss" if stale else "hit")
        if stale:
            fetched = await catalog.collect(map(shelves.__getitem__, stale), context)
            outcomes.update(zip(stale, fetched, strict=True))
            if self._names.successor:  # there was a reload meanwhile
                return await self._names.successor(request, context)
            now = monotonic()

        parts: dict[str, Contents] = {}
        ttl, is_public = catalog.settings.max_ttl, not self._names.router.personal
        for name, shelf in shelves.items():
            if isinstance(listing := outcomes[name], Listing):
                parts[name] = listing.contents
                ttl = min(ttl, listing.time_left(catalog.settings, now))
                is_public &= listing.is_public
            else:
                ttl, is_public, shelf.is_missed = 0, False, shelf.is_missed or listing.kind.fault != "client"
        if len(parts) < len(shelves):
            _raise_if_useless(outcomes, bool(parts))
        return own_result(request, {kind.member: await self._merge(kind, parts, context)}, ttl, is_public)

    async def _merge(self, kind: ListKind, parts: dict[str, Contents], context: Context) -> Raw:
        admitted = self._names.router.admitted(context)
        key = (kind, self._catalog.version, *[contents.serial for contents in parts.values()], admitted)
        merged = self._merged.get(key)
        if merged is None:
            shown: dict[str, Entry | None] = {}
            for contents in parts.values():
                for name in contents.entries:
                    if name not in shown:
                        shown[name] = self.shown(kind, name, parts, context)
                        if len(shown) % SLICE == 0:
                            await asyncio.sleep(0)
            merged = Raw(b"[%b]" % b",".join([entry.listed for entry in shown.values() if entry]))
            self._keep(key, merged)
        return merged

    def shown(
        self, kind: ListKind, name: str, parts: Mapping[str, Contents], context: Context
    ) -> Entry | None:
        """The definition of the first upstream that some call of this caller's could reach."""
        standing = self._names.standing(GUARDED_AS[kind], kind, name)
        entries = {}
        for upstream in standing.plan.course(context).targets:
            entry = parts[upstream].entries.get(name) if upstream in parts else None
            if entry and not self._names.withheld(upstream, entry, kind):
                entries[upstream] = entry
        try:
            if standing.plan.relies_on:
                bound_paths(standing, name, entries)
        except Failure:
            return None
        return next(iter(entries.values()), None)

    def _keep(self, key: object, merged: Raw) -> None:
        if key not in self._merged:
            self._merged[key] = merged
            self._size += len(merged) + 1024
        while self._size > MAX_MERGED and len(self._merged) > 1:
            self._size -= len(self._merged.pop(next(iter(self._merged)))) + 1024


def _raise_if_useless(outcomes: Mapping[str, Listing | Failure], has_parts: bool) -> None:
    if challenge := challenge_among(outcomes):
        raise challenge
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Failure)}
    if has_parts:
        return
    if len(failures) == 1:
        raise next(iter(failures.values()))
    causes = "; ".join(f"{name}: {failure.message}" for name, failure in list(failures.items())[:5])
    raise Failure(Kind.UPSTREAM_UNAVAILABLE, f"No upstream gave its list. {causes}", "Try again shortly.")
