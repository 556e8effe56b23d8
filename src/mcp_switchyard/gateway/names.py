"""Who owns a name, and the plan for it. Worked out once for each name, until the catalog changes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import lru_cache

from msgspec import Struct

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.catalog.claims import Claim, earliest
from mcp_switchyard.catalog.entries import Entry, original_name, public_name
from mcp_switchyard.catalog.lock import Lock
from mcp_switchyard.config.settings import Settings
from mcp_switchyard.protocol import methods
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.protocol.patterns import compile_template, specificity
from mcp_switchyard.routing.conditions import Paths
from mcp_switchyard.routing.handles import Handle
from mcp_switchyard.routing.plans import Course, Plan
from mcp_switchyard.routing.router import Router
from mcp_switchyard.telemetry import log

MAX_CACHED = 50_000
MAX_CACHED_NAME = 256
GUARDED_AS = {
    ListKind.TOOLS: methods.CALL_TOOL,
    ListKind.PROMPTS: methods.GET_PROMPT,
    ListKind.RESOURCES: methods.READ_RESOURCE,
    ListKind.TEMPLATES: methods.READ_RESOURCE,
}
CLASH_FIX = (
    "Give one upstream `prefix: x_` or `rename: {name: new_name}`, or add a rule with `to` for the name."
)

_LOCKED = Claim(-1, is_gained=False)
_template = lru_cache(maxsize=20_000)(compile_template)


class Standing(Struct, eq=False):
    plan: Plan
    claims: dict[str, Claim]
    owners: list[str]
    had: dict[str, frozenset[str]]  # the bindings that each upstream's tool was seen or locked with
    paths: tuple[Mapping[str, Entry] | None, Paths] = (None, {})  # as last worked out, and from what


class Names:
    def __init__(self, settings: Settings, catalog: Catalog, lock: Lock | None) -> None:
        self.router = Router(settings)
        self.lock = lock
        self.successor: Callable[[Message, Context], Awaitable[Message]] | None = None  # set by a reload
        self.blocks_drift = lock is not None and settings.schemas.on_drift == "block"
        self.only = list(settings.upstreams) if len(settings.upstreams) == 1 else []
        self._upstreams = settings.upstreams
        self._catalog = catalog
        self._version = -1
        self._cache: dict[tuple[str, ListKind | None, str | None], Standing] = {}
        self._reported: set[object] = set()
        self._locked: dict[str, dict[str, Claim]] = {}
        for upstream, tools in lock.upstreams.items() if lock else ():
            for original in tools if upstream in self._upstreams else ():
                name = public_name(original, self._upstreams[upstream])
                self._locked.setdefault(name, {})[upstream] = _LOCKED

    def standing(self, method: str, kind: ListKind | None, name: str | None) -> Standing:
        """The rules for `method` apply, and those that guard names of this kind."""
        if self._version != self._catalog.version or len(self._cache) > MAX_CACHED:
            self._version = self._catalog.version
            self._cache.clear()
        standing = self._cache.get((method, kind, name))
        if standing is None:
            standing = self._work_out({method, GUARDED_AS[kind]} if kind else {method}, kind, name)
            if len(name or "") + len(method) <= MAX_CACHED_NAME:
                self._cache[method, kind, name] = standing
        return standing

    def _work_out(self, guarded: set[str], kind: ListKind | None, name: str | None) -> Standing:
        if kind and kind.key != "name" and name and self.router.is_evasive(guarded, name):
            return Standing(Plan([], [], [], set(), self.router.admitted), {}, [], {})
        claims = self._claims(kind, name) if kind and name else {}
        claims = {each: claim for each, claim in claims.items() if each in self._upstreams}
        owners = earliest(claims) or self.only
        named = self.router.named(guarded, name, owners)
        if named and named.issuperset(owners) and _LOCKED not in claims.values():
            # An upstream that was down at the start is no latecomer, if rules place all the earlier ones.
            rest = {
                each: claim for each, claim in claims.items() if each not in named and not claim.is_gained
            }
            owners = owners + earliest(rest)
        offering = {*owners, *(named & claims.keys() if claims else named)}
        had = {}
        if kind is ListKind.TOOLS and name and (self.router.rules.all or self.router.limits.all):
            had = {upstream: self._bindings_had(upstream, name) for upstream in {*owners, *named}}
        plan = self.router.plan(guarded, name, owners, offering, frozenset().union(*had.values()))
        standing = Standing(plan, claims, owners, had)
        # A URI that only fits a template is a client's, and does not belong in the log.
        if kind and name in self._catalog.claims[kind].by_name:
            self._report_clash(name, self.rivals(standing))
        return standing

    def _report_clash(self, name: str | None, rivals: list[str]) -> None:
        if rivals and (name, *rivals) not in self._reported:
            self._reported.add((name, *rivals))
            log.warning("several upstreams offer one name", name=name, upstreams=rivals, fix=CLASH_FIX)

    def plan_of_follow_up(self, method: str, handle: Handle) -> Plan:
        """It needs no list: the handle says who had the name."""
        owners = [handle.upstream]
        bindings = self._bindings_had(handle.upstream, handle.name or "")
        return self.router.plan({method, handle.method}, handle.name, owners, owners, bindings)

    def _claims(self, kind: ListKind, name: str) -> dict[str, Claim]:
        claims = self._catalog.claims
        if kind.key == "name":
            locked = self._locked.get(name, {}) if kind is ListKind.TOOLS else {}
            return claims[kind].by_name.get(name, {}) | locked
        templates = claims[ListKind.TEMPLATES].by_name
        if found := claims[ListKind.RESOURCES].by_name.get(name) or templates.get(name):
            return dict(found)
        matching = [template for template in templates if _template(template)(name)]
        best = max(map(specificity, matching), default=0)
        found = {}
        for template in matching:
            found |= templates[template] if specificity(template) == best else {}
        return found or dict(self._catalog.links.by_name.get(name, {}))

    def _bindings_had(self, upstream: str, name: str) -> frozenset[str]:
        seen = self._catalog.bindings_seen.get((upstream, name), frozenset())
        original = original_name(name, self._upstreams[upstream])
        return seen | self.lock.bindings(upstream, original) if self.lock and original else seen

    def rivals(self, standing: Standing) -> list[str]:
        """The upstreams that offer a name, if nothing in the configuration says which of them serves it."""
        if len(standing.claims) < 2 or standing.plan.is_ruled:
            return []
        named = {target for rule in standing.plan.rules for target in rule.weights}
        unplaced = standing.claims.keys() - named
        is_settled = len(unplaced) <= 1 and unplaced <= set(standing.owners)
        is_locked = _LOCKED in standing.claims.values() and len(standing.plan.defaults) <= 1
        return [] if is_settled or is_locked else sorted(standing.claims)

    def could_offer(self, kind: ListKind, name: str, course: Course) -> Iterable[str]:
        """The upstreams whose lists bear on where a name goes."""
        is_locked = kind is ListKind.TOOLS and name in self._locked
        if is_locked or (course.is_ruled and course.targets and not self.router.reads_upstreams):
            return course.permitted
        if kind.key != "name":
            return self._upstreams
        return [upstream for upstream, settings in self._upstreams.items() if original_name(name, settings)]

    def withheld(self, upstream: str, entry: Entry, kind: ListKind) -> str | None:
        """Why an entry is neither listed nor callable, if it is not."""
        if self.blocks_drift and self.lock and kind is ListKind.TOOLS:
            return entry.dropped or self.lock.drift(upstream, entry)
        return entry.dropped
