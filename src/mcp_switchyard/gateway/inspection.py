"""What an operator is told: upstreams, tools, problems and rules, and where a call would go."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mcp_switchyard.catalog.contents import Contents
from mcp_switchyard.catalog.entries import MAX_NAME, Entry
from mcp_switchyard.catalog.shelf import Shelf
from mcp_switchyard.gateway import jobs
from mcp_switchyard.gateway.gateway import Gateway
from mcp_switchyard.gateway.names import CLASH_FIX, GUARDED_AS
from mcp_switchyard.gateway.reports import (
    Explanation,
    Problem,
    ReplicaReport,
    RuleReport,
    ToolReport,
    UpstreamReport,
)
from mcp_switchyard.protocol import json, messages, methods
from mcp_switchyard.protocol.context import Caller, Context
from mcp_switchyard.protocol.errors import Failure
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.telemetry.metrics import Metrics
from mcp_switchyard.upstream.upstream import Upstream

MAX_DESCRIPTION = 500


def impersonal(shelf: Shelf) -> Contents | None:
    """The longest list that anyone could be shown. The admin listener has no authentication."""
    lists = (listing.contents for listing in shelf.listings.values() if not listing.is_personal)
    return max(lists, key=lambda contents: len(contents.entries), default=None)


def upstream_report(gateway: Gateway, upstream: Upstream) -> UpstreamReport:
    shelves = {kind: by_name[upstream.name] for kind, by_name in gateway.catalog.shelves.items()}
    newest = {kind: shelf.newest for kind, shelf in shelves.items() if shelf.newest}
    replicas = [
        ReplicaReport(each.label, bool(each.health.is_up), each.era, each.health.last_error)
        for each in upstream.replicas.all
    ]
    return UpstreamReport(
        name=upstream.name,
        transport="stdio" if upstream.settings.command else "http",
        up=bool(upstream.is_up),
        era=next((replica.era for replica in replicas if replica.era), None),
        server=next((listing.server for listing in newest.values() if listing.server), None),
        last_error=upstream.last_error,
        replicas=replicas,
        counts={kind.member: len(listing.contents.entries) for kind, listing in newest.items() if kind},
        sessions=len(upstream.site.sessions.all),
        calls_in_flight=upstream.in_flight,
    )


def _tools(gateway: Gateway) -> Iterator[tuple[str, Entry]]:
    for upstream, shelf in gateway.catalog.shelves[ListKind.TOOLS].items():
        contents = impersonal(shelf)
        for entry in contents.with_nameless if contents else ():
            yield upstream, entry


def tool_reports(gateway: Gateway) -> list[ToolReport]:
    return [
        ToolReport(
            entry.name,
            upstream,
            entry.original,
            (json.text(json.members(entry.raw).get("description")) or "")[:MAX_DESCRIPTION],
            {binding.header: ".".join(binding.path) for binding in entry.bindings},
        )
        for upstream, entry in _tools(gateway)
        if not gateway.names.withheld(upstream, entry, ListKind.TOOLS)
    ]


def clashes(gateway: Gateway) -> Iterator[tuple[ListKind, str, list[str], list[str]]]:
    """Each unsettled name, the upstreams that offer it, and those that it would go to."""
    for kind, claims in gateway.catalog.claims.items():
        for name in [name for name, offering in claims.by_name.items() if len(offering) > 1]:
            standing = gateway.names.standing(GUARDED_AS[kind], kind, name)
            if rivals := gateway.names.rivals(standing):
                yield kind, name, rivals, standing.plan.defaults


def problems(gateway: Gateway) -> Iterator[Problem]:
    for kind, name, rivals, defaults in clashes(gateway):
        lists = (impersonal(gateway.catalog.shelves[kind][each]) for each in rivals)
        is_shown = any(contents and name in contents.entries for contents in lists)
        outcome = "neither serves it" if len(defaults) > 1 else "it stays where it was"
        reason = f"{' and '.join(rivals)} both offer it, so {outcome}"
        yield Problem("clash", rivals, name if is_shown else "(private to a caller)", reason, CLASH_FIX)
    for upstream, entry in _tools(gateway):
        yield from _problems_of_tool(gateway, upstream, entry)
    for kind in ListKind:
        for upstream, shelf in gateway.catalog.shelves[kind].items():
            failure = shelf.failure if shelf.upstream.is_up else None
            if failure and failure.kind.fault != "client":
                yield Problem("list", [upstream], kind.method, failure.message, failure.hint)
            elif shelf.newest and (flaw := shelf.newest.contents.flaw):
                yield Problem(
                    "list", [upstream], kind.method, f"it may be incomplete: {flaw}", "Fix its paging."
                )


def _problems_of_tool(gateway: Gateway, upstream: str, entry: Entry) -> Iterator[Problem]:
    lock, at = gateway.names.lock, ([upstream], entry.name)
    if entry.dropped:
        yield Problem("dropped", *at, entry.dropped, "Correct the tool's definition in the server.")
        return
    if lock and (drift := lock.drift(upstream, entry)):
        yield Problem(
            "drift", *at, drift, "Review it with `schemas diff`, then accept it with `schemas lock`."
        )
    if len(entry.name) > MAX_NAME:
        reason = f"some models refuse names of more than {MAX_NAME} characters"
        yield Problem("long_name", *at, reason, "Shorten the `prefix`, or add a `rename`.")
    if entry.validator and entry.validator.problem:
        reason = f"its calls are not validated: {entry.validator.problem}"
        yield Problem("bad_schema", *at, reason, "Correct the tool's inputSchema in the server.")
    if gateway.names.router.reads_bindings(entry.name):
        standing = gateway.names.standing(methods.CALL_TOOL, ListKind.TOOLS, entry.name)
        if lost := (standing.plan.relies_on - {each.name.lower() for each in entry.bindings}) & (
            standing.had.get(upstream) or standing.plan.relies_on.difference(*standing.had.values())
        ):
            reason = (
                f"its calls are refused: a rule or limit relies on the binding {min(lost)!r}, which it lacks"
            )
            yield Problem("binding", *at, reason, "Restore the annotation, or match on `arguments`.")


def unused_rules(gateway: Gateway) -> Iterator[Problem]:
    """Those that cover no name listed so far."""
    used: set[object] = set()
    for kind, claims in gateway.catalog.claims.items():
        for name in list(claims.by_name):
            plan = gateway.names.standing(GUARDED_AS[kind], kind, name).plan
            used.update(plan.rules, plan.limits)
    router, others = gateway.names.router, gateway.methods.keys() - GUARDED_AS.values()
    for rule in (*router.rules.all, *router.limits.all):
        is_for_other = rule.match.method and rule.covers(
            others, rule.match.name[0] if rule.match.name else None
        )
        is_for_uris = (
            any("://" in name for name in rule.match.name)
            and gateway.catalog.claims[ListKind.TEMPLATES].by_name
        )
        if not (rule in used or is_for_other or is_for_uris):
            fix = "Check its names against the list, prefixes included."
            yield Problem("unused_rule", [], rule.id, "it matches nothing that is listed", fix)


def rule_reports(gateway: Gateway, metrics: Metrics) -> list[RuleReport]:
    def match(condition: Any) -> dict[str, Any]:
        shown = {key: value for key, value in msgspec.to_builtins(condition.match).items() if value}
        return shown | {"headers": dict.fromkeys(shown["headers"], "…")} if "headers" in shown else shown

    reports = []
    for rule in gateway.names.router.rules.all:
        targets = (
            name if len(rule.weights) == 1 else f"{name} ({weight})" for name, weight in rule.weights.items()
        )
        hits = metrics.rule_hits.values.get((rule.id, rule.action), 0)
        reports.append(RuleReport(rule.id, match(rule), f"{rule.action} {', '.join(targets)}".strip(), hits))
    for limit in gateway.names.router.limits.all:
        refused = metrics.rate_limited.values.get((limit.id,), 0)
        reports.append(RuleReport(limit.id, match(limit), f"limit {limit.rate}", refused))
    return reports


def described_caller(text: str) -> Caller:
    """From a name, or from claims as a JSON object. Raises `ValueError`."""
    claims = (
        msgspec.json.decode(text, type=dict[str, Any]) if text.lstrip().startswith("{") else {"sub": text}
    )
    name = str(claims.get("sub") or claims.get("name") or "someone")
    return Caller(name, f"described:{name}", claims)


async def explain(gateway: Gateway, tool: str, arguments: object, context: Context) -> Explanation:
    """Takes the pipeline's own steps, short of limiting and sending."""
    pipeline, explanation = gateway.pipeline, Explanation(tool)
    request = messages.request(0, methods.CALL_TOOL, {"name": tool, "arguments": arguments})
    context.is_follow_up = True  # so that no rule counts a hit
    try:
        context.name = tool
        job = jobs.read(request, gateway.methods[methods.CALL_TOOL], context, pipeline.follow_ups)
        offer = await pipeline.fetch_definition(job)
        if offer.listed:
            pipeline.checks.refuse_contradictions(offer.listed, job.arguments, context)
        target = pipeline.route(job, offer) or await pipeline.targets.unlisted(offer, request.method, context)
        derived = dict(line.split(": ", 1) for line in pipeline.derive_headers(job, target).splitlines())
    except Failure as failure:
        explanation.refusal, explanation.hint = failure.message, failure.hint
        if context.decision == "deny":
            explanation.refusal, explanation.hint = (
                f"The rule denies it. The client is told: {failure.message}",
                None,
            )
    else:
        weights = offer.course.decide(job.arguments, job.paths).weights
        explanation.upstream, explanation.original = target.upstream.name, target.name
        explanation.weights = dict(weights) if len(weights) > 1 else None
        explanation.headers = {"Mcp-Method": methods.CALL_TOOL, **derived}
        limits = [
            each for each in offer.standing.plan.limits if each.matches(context, job.arguments, job.paths)
        ]
        explanation.limits = [f"{limit.id}: {limit.rate}" for limit in limits]
    explanation.rule = context.rule
    return explanation
