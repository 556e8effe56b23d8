"""From the rules and who offers a name, to the upstreams that may get a request."""

import math
import random
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import astuple

from mcp_switchyard.config.settings import RateLimit, Route, Settings
from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context, digest
from mcp_switchyard.protocol.methods import CALL_TOOL
from mcp_switchyard.routing.conditions import Condition, Index, Paths, text_at
from mcp_switchyard.routing.patterns import normal_uri

_short_digest = lru_cache(maxsize=4096)(digest)


class Rule(Condition):
    def __init__(self, position: int, route: Route) -> None:
        super().__init__(route.id or f"routes[{position}]", route.match)
        self.action = "deny" if route.deny else "allow" if route.allow else "to"
        weights = {route.to: 1} if isinstance(route.to, str) else route.to or {}
        self.weights = dict(sorted(weights.items(), key=lambda item: -item[1]))  # heaviest first


class Limit(Condition):
    def __init__(self, position: int, settings: RateLimit) -> None:
        super().__init__(settings.id or f"rate_limits[{position}]", settings.match)
        self.rate = settings.limit
        self._per, _, self._key = (settings.per or "").partition(".")
        # A limit keeps its counts through a reload, even if it moves in the file.
        self._identity = digest(settings.id, settings.per, astuple(settings.match))[:16]

    @property
    def bucket_binding(self) -> str | None:
        return self._key.lower() if self._per == "params" else None

    def matches(self, context: Context, arguments: Arguments, paths: Paths) -> bool:
        is_admitted = not self.is_personal or self.admits(context)
        return is_admitted and (not self.reads_arguments or self.holds(arguments, paths))

    def bucket(self, context: Context, name: str | None, arguments: Arguments, paths: Paths) -> str:
        value = None
        if self._per == "caller":
            return self._identity + context.caller.id if context.caller else self._identity
        if self._per == "name":
            value = name
        elif self._per == "arguments":
            value = text_at(arguments, tuple(self._key.split(".")))
        elif self._per == "params" and self._key.lower() in paths:
            value = text_at(arguments, paths[self._key.lower()])
        if value is None:
            return self._identity
        return self._identity + (_short_digest if len(value) < 200 else digest)(value)


class Decision(Struct, frozen=True, gc=False):
    rule: Rule | None = None  # the `to` or `deny` that decided
    allowed_by: Rule | None = None
    weights: Mapping[str, int] = {}  # empty if the request has nowhere to go


class Course:
    """What is left of a plan for one caller: only conditions on arguments."""

    def __init__(self, rules: Sequence[Rule], defaults: Sequence[str]) -> None:
        self._rules = rules
        self._fallback = {defaults[0]: 1} if len(defaults) == 1 else {}
        self.is_ruled = False  # a rule decides every call, so it does not matter who else offers the name
        self.is_heard = False  # no upstream that could offer the name is still to be asked
        self.is_denied: Rule | None = None  # the rule that refuses every call not routed before it
        reachable: list[Mapping[str, int]] = []
        may_be_allowed = False
        for rule in rules:
            may_be_allowed |= rule.action == "allow"
            reachable.append(rule.weights)
            if not rule.reads_arguments and rule.action == "deny" and not may_be_allowed:
                self.is_denied = rule
            if not rule.reads_arguments and (rule.action == "to" or self.is_denied):
                self.is_ruled = True
                break
        else:
            reachable.append(self._fallback)
        self.is_clash = len(defaults) > 1 and not self.is_ruled
        # The upstreams that some call could reach, in the order in which their definitions are preferred.
        self.targets = tuple(dict.fromkeys(name for group in reachable for name in group if group[name]))
        self.permitted = frozenset(name for group in reachable for name in group)  # with weights of 0
        self._settled: Decision | None = None
        if not any(rule.reads_arguments for rule in rules):
            self._settled = self.decide(Arguments(None), {})

    def decide(self, arguments: Arguments, paths: Paths) -> Decision:
        if self._settled:
            return self._settled
        allowed_by = None
        for rule in self._rules:
            if (allowed_by is None or rule.action == "to") and rule.holds(arguments, paths):
                if rule.action != "allow":
                    return Decision(rule, allowed_by, rule.weights)
                allowed_by = rule
        return Decision(None, allowed_by, self._fallback)


class Plan:
    """The rules and limits that bear on one name."""

    __slots__ = ("_admitted", "_courses", "defaults", "for_all", "limits", "relies_on", "rules")

    def __init__(
        self,
        rules: list[Rule],
        limits: list[Limit],
        owners: Sequence[str],
        needs: set[str],
        admitted: Callable[[Context], frozenset[Rule]],
    ) -> None:
        self.rules = rules
        self.limits = limits
        self.relies_on = needs  # the bindings without which a call is refused
        named = {name for rule in rules for name in rule.weights}
        self.defaults = [name for name in owners if name not in named]
        self._admitted = admitted
        self._courses: dict[frozenset[Rule], Course] = {}
        self.for_all = None if any(rule.is_personal for rule in rules) else Course(rules, self.defaults)

    def course(self, context: Context) -> Course:
        if self.for_all:
            return self.for_all
        admitted = self._admitted(context)
        course = self._courses.get(admitted)
        if course is None:
            if len(self._courses) > 64:
                self._courses.clear()
            rules = [rule for rule in self.rules if not rule.is_personal or rule in admitted]
            course = self._courses[admitted] = Course(rules, self.defaults)
        return course


class Router:
    def __init__(self, settings: Settings) -> None:
        self.rules = Index(Rule(*numbered) for numbered in enumerate(settings.routes))
        self.limits = Index(Limit(*numbered) for numbered in enumerate(settings.rate_limits))
        self.personal = [rule for rule in self.rules.all if rule.is_personal]
        self._by_headers = [rule for rule in self.personal if rule.match.headers]
        self._by_caller = [rule for rule in self.personal if not rule.match.headers]
        self._identity = object()  # callers outlast a reload, and must not keep its router alive
        self._anonymous: dict[object, Any] = {}
        self.reads_upstreams = any(each.match.upstream for each in (*self.rules.all, *self.limits.all))

    def admitted(self, context: Context) -> frozenset[Rule]:
        """The rules whose conditions on the caller and the headers hold."""
        memo = context.caller.memo if context.caller else self._anonymous
        if self._identity not in memo:
            memo.clear()
            memo[self._identity] = frozenset(rule for rule in self._by_caller if rule.admits(context))
        admitted: frozenset[Rule] = memo[self._identity]
        return (
            admitted.union(rule for rule in self._by_headers if rule.admits(context))
            if self._by_headers
            else admitted
        )

    def named(self, methods: Collection[str], name: str | None, owners: Collection[str]) -> set[str]:
        """The upstreams that a rule may give this name to."""
        rules = self.rules.covering(methods, name)
        return {target for rule in rules if rule.covers_upstreams(owners) for target in rule.weights}

    def is_evasive(self, methods: Collection[str], uri: str) -> bool:
        """Whether this spelling of a URI escapes a rule that its normal form meets, or climbs out of one."""
        normal = normal_uri(uri) if self.rules.all else uri
        if normal == uri:
            return False
        met, due = (set(self.rules.covering(methods, each)) for each in (uri, normal))
        return not due <= met or (met != due and ".." in re.split(r"[/\\]", unquote(uri)))

    def reads_bindings(self, name: str) -> bool:
        """Whether a rule or limit would look at a binding, if this tool had it."""
        limits = self.limits.covering((CALL_TOOL,), name)
        conditions = (*self.rules.covering((CALL_TOOL,), name), *limits)
        return any(each.bindings for each in conditions) or any(each.bucket_binding for each in limits)

    def plan(
        self,
        methods: Collection[str],
        name: str | None,
        owners: Sequence[str],
        offering: Collection[str],
        bindings: Collection[str],
    ) -> Plan:
        """`owners` get the name if no rule decides. `bindings` are all that the tool is known to have had."""

        def applies(condition: Condition) -> bool:
            if condition.bindings and not (
                CALL_TOOL in methods and condition.expects_bindings(name, bindings)
            ):
                return False
            return condition.covers_upstreams(offering)

        rules = list(filter(applies, self.rules.covering(methods, name)))
        limits = list(filter(applies, self.limits.covering(methods, name)))
        needs = {binding for condition in (*rules, *limits) for binding in condition.bindings}
        for limit in limits if CALL_TOOL in methods else ():
            if (binding := limit.bucket_binding) and (binding in bindings or name in limit.match.name):
                needs.add(binding)
        return Plan(rules, limits, owners, needs, self.admitted)


def pick(weights: Mapping[str, float], owner: str | None) -> str:
    """Weighted rendezvous hashing: an owner moves only towards a target that gains weight."""

    def score(target: str) -> float:
        if owner is None:
            return random.expovariate(weights[target])
        hashed = int.from_bytes(
            blake2b(f"{target}\0{owner}".encode(errors="replace"), digest_size=6).digest()
        )
        return -math.log((hashed + 0.5) / 2**48) / weights[target]

    return min(weights, key=score)
