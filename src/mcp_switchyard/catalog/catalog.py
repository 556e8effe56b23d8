"""The cached lists of all upstreams. It outlasts reloads, and with it who owns each name."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping
from time import monotonic

from mcp_switchyard.catalog.changelog import Changelog
from mcp_switchyard.catalog.claims import Claim, Claims
from mcp_switchyard.catalog.contents import Contents
from mcp_switchyard.catalog.entries import MAX_NAME, original_name
from mcp_switchyard.catalog.shelf import Listing, Scope, Shelf
from mcp_switchyard.config.settings import Cache
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure
from mcp_switchyard.protocol.methods import KINDS_CHANGED, ListKind
from mcp_switchyard.telemetry import log
from mcp_switchyard.telemetry.metrics import Metrics
from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.upstream import Change, Upstream

LISTING_SIZE = 1024  # what a listing costs besides its contents, which it may share
MAX_REMEMBERED = 200_000


class Catalog:
    def __init__(self, metrics: Metrics, on_change: Callable[[Change], None]) -> None:
        self.settings = Cache()
        self.shelves: dict[ListKind | None, dict[str, Shelf]] = {kind: {} for kind in (*ListKind, None)}
        self.claims = {kind: Claims() for kind in ListKind}
        self.links = Claims()  # the ui:// resources that tools point to
        self.bindings_seen: dict[tuple[str, str], frozenset[str]] = {}  # by upstream and public name
        self.changelog = Changelog(metrics)
        self.version = 0  # of all that routing depends on
        self.listings_version = 0  # of that, and of each listing and whether it is outdated
        self.size = 0
        self._metrics = metrics
        self._on_change = on_change
        self._rounds = itertools.count(1)
        self._by_age: dict[tuple[Shelf, Scope], None] = {}
        self._inherited: dict[Shelf, list[str]] = {}

    def configure(self, settings: Cache, upstreams: Mapping[str, Upstream]) -> None:
        self.settings = settings
        for kind, old in self.shelves.items():
            self.shelves[kind] = new = {}
            for name, upstream in upstreams.items():
                is_kept = name in old and old[name].upstream is upstream
                new[name] = old[name] if is_kept else Shelf(upstream, kind, self, is_founding=not old)
                if kind and name in old and not is_kept:
                    self._inherit(new[name], kind)
            for name, shelf in old.items():
                if new.get(name) is not shelf:
                    self._remove(shelf)
        self.version += 1
        self.listings_version += 1

    def _inherit(self, shelf: Shelf, kind: ListKind) -> None:
        """An upstream whose settings have changed keeps its names until it has listed again."""
        upstream = shelf.upstream
        names = self.claims[kind].names_of(upstream.name)
        if kind.key == "name":
            names = [name for name in names if original_name(name, upstream.settings)]
        self.claims[kind].add(upstream.name, names, Claim(0, is_gained=False))
        self._inherited[shelf] = names

    def _disinherit(self, shelf: Shelf) -> None:
        if shelf.kind and shelf in self._inherited:
            self.claims[shelf.kind].remove(shelf.upstream.name, self._inherited.pop(shelf))

    def _remove(self, shelf: Shelf) -> None:
        shelf.close()
        self._disinherit(shelf)
        for scope in list(shelf.listings):
            self.evict(shelf, scope)

    def changed(self, change: Change) -> None:
        """The cache is outdated before any client hears, so that the client's next list is fresh."""
        self.listings_version += 1
        for kind in KINDS_CHANGED[change.notification]:
            shelf = self.shelves[kind].get(change.upstream.name)
            if shelf and shelf.upstream is change.upstream:
                shelf.outdate(change)
        self._on_change(change)

    async def collect(self, shelves: Iterable[Shelf], context: Context) -> list[Listing | Failure]:
        """Fetches these together, and waits no longer than a client waits for a list."""
        shelves, round, began = list(shelves), self.next_round(), monotonic()
        scopes = [shelf.scope(context) for shelf in shelves]
        fetches = [shelf.fetch(context, round) for shelf in shelves]

        async def outcome(number: int) -> Listing | Failure:
            shelf, fetch = shelves[number], fetches[number]
            await shelf.wait(fetch)
            # The scope changes if the upstream has turned out to keep a session for each owner.
            if fetch.task.done() and shelf.scope(context) != scopes[number]:
                await shelf.wait((fetch := shelf.fetch(context, round))._replace(began=began))
            if not fetch.task.done() or fetch.task.cancelled():
                return calls.unavailable(f"it sent no list within {shelf.upstream.runtime.limits.list:g} s")
            error = fetch.task.exception()
            return error if isinstance(error, Failure) else fetch.task.result()

        if len(shelves) == 1:
            return [await outcome(0)]
        return await asyncio.gather(*map(outcome, range(len(shelves))))

    # What shelves call

    def next_round(self) -> int:
        return next(self._rounds)

    def stored(self, shelf: Shelf, scope: Scope, old: Listing | None, new: Listing, round: int) -> None:
        if self.shelves[shelf.kind].get(shelf.upstream.name) is not shelf:
            return
        contents = new.contents = shelf.contents.setdefault(new.contents.digest, new.contents)
        contents.users += 1
        if contents.users == 1:
            self._admit(shelf, contents, round, new.is_personal)
        if shelf.kind is ListKind.TOOLS and old and old.contents is not contents:
            about = next(iter(self.shelves[None][shelf.upstream.name].listings.values()), None)
            server = new.server or (about.server if about else None)
            self.changelog.observe(shelf.upstream.name, old, new, server)
        self.listings_version += 1
        self.evict(shelf, scope)
        self._disinherit(shelf)
        shelf.listings[scope], shelf.newest, shelf.failure = new, new, None
        self._by_age[shelf, scope] = None
        self.size += LISTING_SIZE + len(scope.capabilities)
        self._trim()
        if scope.owner and not scope.credentials and contents.users == 1 and shelf.kind is ListKind.TOOLS:
            shelf.fetch(Context())  # one owner's session may show more than the operator may be told
        if shelf.is_missed and shelf.kind:
            shelf.is_missed = False
            self._on_change(Change(shelf.upstream, shelf.kind.changed))

    def _admit(self, shelf: Shelf, contents: Contents, round: int, is_personal: bool) -> None:
        self.size += contents.size
        if shelf.kind is None:
            return
        upstream, claims = shelf.upstream.name, self.claims[shelf.kind]
        claim = Claim(round, is_gained=shelf.newest is not None)
        claims.add(upstream, contents.entries, claim)
        self.links.add(upstream, _links(contents), claim)
        self.version += 1
        if contents.flaw:
            log.warning(
                "a list may be incomplete", upstream=upstream, method=shelf.kind.method, cause=contents.flaw
            )
        known = shelf.newest.contents.entries if shelf.newest else {}
        for name, entry in contents.entries.items() if shelf.kind is ListKind.TOOLS else ():
            if known.get(name) is entry:
                continue
            for header in entry.headers:
                self._metrics.expect_header(header)
            if entry.bindings and len(self.bindings_seen) < MAX_REMEMBERED:
                seen = self.bindings_seen.get((upstream, name), frozenset())
                self.bindings_seen[upstream, name] = seen | {each.name.lower() for each in entry.bindings}
            if entry.dropped:
                log.warning("a tool is dropped", upstream=upstream, tool=name, cause=entry.dropped)
            elif len(name) > MAX_NAME and not is_personal:
                log.warning("a tool's name is too long for some models", upstream=upstream, tool=name)

    def evict(self, shelf: Shelf, scope: Scope) -> None:
        listing = shelf.listings.pop(scope, None)
        if listing is None:
            return
        del self._by_age[shelf, scope]
        self.size -= LISTING_SIZE + len(scope.capabilities)
        contents = listing.contents
        contents.users -= 1
        if not contents.users:
            del shelf.contents[contents.digest]
            self.size -= contents.size
            if shelf.kind:
                self.claims[shelf.kind].remove(shelf.upstream.name, contents.entries)
                self.links.remove(shelf.upstream.name, _links(contents))
                self.version += 1

    def _trim(self) -> None:
        """Each shelf keeps its newest listing, which holds the upstream's names for it."""
        while self.size > self.settings.max_size:
            spare = ((shelf, scope) for shelf, scope in self._by_age if shelf.is_spare(scope))
            if (oldest := next(spare, None)) is None:
                return
            self.evict(*oldest)

    def failed(self, shelf: Shelf, failure: Failure) -> None:
        is_news = shelf.failure is None or shelf.failure.kind is not failure.kind
        if is_news and shelf.kind and failure.kind.fault != "client" and shelf.upstream.is_up is not False:
            log.warning(
                "a list failed", upstream=shelf.upstream.name, method=shelf.kind.method, cause=failure.message
            )
        shelf.failure = failure


def _links(contents: Contents) -> set[str]:
    return {entry.ui_uri for entry in contents.entries.values() if entry.ui_uri}
