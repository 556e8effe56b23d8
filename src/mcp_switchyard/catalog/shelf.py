"""One list of one upstream, cached for each scope in which it may differ."""

import asyncio
from time import monotonic
from typing import NamedTuple, Protocol

from msgspec import Struct

from mcp_switchyard.catalog import contents as reading
from mcp_switchyard.catalog.contents import Contents
from mcp_switchyard.config.settings import Cache
from mcp_switchyard.protocol.context import NO_CAPABILITIES, Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.upstream import Change, Upstream

COOLING = 1.0  # between the refreshes that calls cause

PUBLIC = "public"  # in place of the credentials


class Scope(Struct, frozen=True, gc=False):
    """All that a list may depend on."""

    capabilities: bytes  # the client's
    credentials: str  # a key of those that are sent
    owner: str | None  # of the session

    @property
    def is_personal(self) -> bool:
        return self.credentials not in ("", PUBLIC) or self.owner is not None

    @property
    def shared(self) -> "Scope":
        return Scope(self.capabilities, PUBLIC, None)


class Listing(Struct, eq=False):
    contents: Contents
    asked_at: float
    ttl: float  # as the upstream gave it
    is_public: bool
    is_personal: bool  # it may show what only one client may see
    replica: str | None
    server: str | None
    grace: float = 0  # it came too late for those who asked, so it is kept for their next try
    is_outdated: bool = False

    def time_left(self, cache: Cache, now: float) -> float:
        ttl = max(min(max(self.ttl, cache.min_ttl), cache.max_ttl), self.grace)
        return -1 if self.is_outdated else ttl - (now - self.asked_at)


class Fetch(NamedTuple):
    task: asyncio.Task[Listing]
    began: float


class Keeper(Protocol):
    settings: Cache

    def next_round(self) -> int: ...
    def stored(self, shelf: "Shelf", scope: Scope, old: Listing | None, new: Listing, round: int) -> None: ...
    def evict(self, shelf: "Shelf", scope: Scope) -> None: ...
    def failed(self, shelf: "Shelf", failure: Failure) -> None: ...


class Shelf:
    def __init__(
        self, upstream: Upstream, kind: ListKind | None, keeper: Keeper, *, is_founding: bool
    ) -> None:
        self.is_founding = is_founding  # of the first configuration
        self.upstream = upstream
        self.kind = kind
        self.listings: dict[Scope, Listing] = {}
        self.contents: dict[bytes, Contents] = {}  # by digest
        self.newest: Listing | None = None
        self.failure: Failure | None = None  # of the latest fetch
        self.is_missed = False  # a client got a merged list without this part
        self.first_asked: float | None = None
        self._keeper = keeper
        self._fetches: dict[Scope, Fetch] = {}
        self._cooling: dict[Scope, tuple[float, Failure | None]] = {}
        self._impersonal: Context | None = None
        self._renewal: asyncio.Task[None] | None = None

    def scope(self, context: Context) -> Scope:
        upstream = self.upstream
        credentials = upstream.credentials.of(context).key if upstream.credentials.is_personal else ""
        if self.kind is None:
            return Scope(b"", credentials, None)
        owner = context.owner if context.owner and upstream.keeps_owners_apart else None
        return Scope(context.capabilities.key, credentials, owner)

    def peek(self, context: Context) -> Listing | None:
        scope = self.scope(context)
        return self.listings.get(scope) or self.listings.get(scope.shared)

    def is_spare(self, scope: Scope) -> bool:
        return self.listings[scope] is not self.newest

    def for_call(self, context: Context) -> Listing | None:
        """The last known list, whatever its TTL. An old one is renewed behind the traffic."""
        listing = self.peek(context)
        if listing and monotonic() - listing.asked_at > self._keeper.settings.schema_ttl:
            self._fetch_unless_cooling(context)
        return listing

    def same_for_all_until(self, context: Context) -> float:
        """How long `for_call` will give this to every client with these capabilities. 0 if it may not."""
        listing, upstream = self.peek(context), self.upstream
        if listing is None or upstream.credentials.is_personal or upstream.keeps_owners_apart:
            return 0
        return listing.asked_at + self._keeper.settings.schema_ttl

    async def known(self, context: Context) -> Listing:
        """The last known list, or else the first, however long the upstream takes to start."""
        while (listing := self.peek(context)) is None:
            scope = self.scope(context)
            if scope not in self._fetches and (failure := self._cooling.get(scope, (0, None))[1]):
                raise failure
            await asyncio.wait([task := self.fetch(context).task])
            if task.cancelled():
                raise calls.unavailable("a reload has replaced it")
            listing = task.result()
            if scope == self.scope(context):  # else the upstream has turned out to keep sessions
                break
        return listing

    async def renew(self, context: Context, since: float, *, patient: bool, round: int | None = None) -> None:
        """Tries for a list that was asked for after `since`. Only the patient wait out the cooling."""
        scope = self.scope(context)
        for _ in range(2):
            listing = self.peek(context)
            if listing and listing.asked_at >= since and not listing.is_outdated:
                return
            if scope not in self._fetches and scope in self._cooling and patient:
                await asyncio.sleep(self._cooling[scope][0] - monotonic() + 0.005)
            fetch = self._fetch_unless_cooling(context, round)
            if fetch:
                await self.wait(fetch)
            if not (patient and fetch and fetch.began < since):
                return

    async def wait(self, fetch: Fetch) -> None:
        """No longer than a client waits for a list."""
        left = fetch.began + self.upstream.runtime.limits.list - monotonic()
        if left > 0 and not fetch.task.done():
            await asyncio.wait([fetch.task], timeout=left)

    def _fetch_unless_cooling(self, context: Context, round: int | None = None) -> Fetch | None:
        scope = self.scope(context)
        if scope not in self._fetches:
            if scope in self._cooling:
                return None
            if self.peek(context):
                self._cool(scope, None)
        return self.fetch(context, round)

    def _cool(self, scope: Scope, failure: Failure | None) -> None:
        cooling = self._cooling[scope] = monotonic() + COOLING, failure

        def end() -> None:
            if self._cooling.get(scope) is cooling:
                del self._cooling[scope]

        asyncio.get_running_loop().call_later(COOLING, end)

    def fetch(self, context: Context, round: int | None = None) -> Fetch:
        """Shared by all who need it, and finished even if they leave."""
        scope = self.scope(context)
        if scope not in self._fetches:
            own = Context(context.headers, caller=context.caller, owner=scope.owner, session=context.session)
            own.capabilities = context.capabilities if self.kind else NO_CAPABILITIES
            if not scope.is_personal:
                own = self._impersonal = Context(capabilities=own.capabilities)
            began = monotonic()
            # Even if it is first needed long after the others, it has offered its names from the start.
            is_opening = self.is_founding and self.first_asked is None
            self.first_asked = self.first_asked or began
            work = self._fetch(scope, own, began, 0 if is_opening else round or self._keeper.next_round())
            self._fetches[scope] = Fetch(self.upstream.runtime.background.spawn(work), began)
        return self._fetches[scope]

    async def _fetch(self, scope: Scope, context: Context, began: float, round: int) -> Listing:
        limits = self.upstream.runtime.limits
        try:
            async with asyncio.timeout(1.5 * limits.start):
                if self.kind:
                    await self.upstream.subscriptions.watch()
                read = await reading.read(self.upstream, self.kind, context)
                if self.kind:
                    await self.upstream.subscriptions.watch()  # its era may not have been known before
            digest = reading.fingerprint(read)
            previous = self.listings.get(scope) or self.newest
            contents = self.contents.get(digest) or await reading.examine(
                self.upstream, self.kind, read, digest, previous.contents if previous else None
            )
        except (Failure, TimeoutError) as error:
            failure = error if isinstance(error, Failure) else calls.timed_out(1.5 * limits.start)
            if failure.kind is not Kind.UPSTREAM_UNAVAILABLE:  # which fails fast anyway
                self._cool(scope, failure)
            self._keeper.failed(self, failure)
            raise failure from None
        finally:
            is_current = scope in self._fetches and self._fetches[scope].began == began
            if is_current:
                del self._fetches[scope]

        key = scope.shared if read.is_public and read.ttl > 0 and read.pages else scope
        is_public = read.is_public and not key.is_personal
        listing = Listing(contents, began, read.ttl, is_public, key.is_personal, read.replica, read.server)
        listing.is_outdated = not is_current
        if (took := monotonic() - began) > limits.list:
            listing.grace, round = 2 * took + limits.list, self._keeper.next_round()
        old = self.listings.get(scope) or self.listings.get(key)
        if old is None or old.asked_at <= began:
            self._keeper.stored(self, key, old, listing, round)
            if key != scope:
                self._keeper.evict(self, scope)
        return listing

    def outdate(self, change: Change) -> None:
        for scope, listing in self.listings.items():
            if scope.credentials == PUBLIC or change.concerns(scope.credentials, scope.owner):
                listing.is_outdated = True
        # What is on its way may have been listed before the change. A first list is still worth waiting for.
        for scope in list(self._fetches):
            if self.newest and change.concerns(scope.credentials, scope.owner):
                del self._fetches[scope]
        self._cooling = {scope: cooling for scope, cooling in self._cooling.items() if cooling[1] is None}
        is_idle = self._renewal is None or self._renewal.done()
        if self._impersonal and change.concerns("", None) and self.upstream.is_up and is_idle:
            self._renewal = self.upstream.runtime.background.spawn(self._catch_up(self._impersonal))

    async def _catch_up(self, context: Context) -> None:
        while (listing := self.peek(context)) is None or listing.is_outdated:
            await self.renew(context, 0, patient=True)
            if self.failure or self.scope(context) in self._fetches:
                return

    def close(self) -> None:
        for task in filter(None, (self._renewal, *(fetch.task for fetch in self._fetches.values()))):
            task.cancel()
