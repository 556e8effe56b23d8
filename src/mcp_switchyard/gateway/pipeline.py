"""The path of a request that goes to an upstream."""

from collections.abc import Mapping
from time import monotonic

from mcp_switchyard.catalog.catalog import Catalog
from mcp_switchyard.config.settings import Settings
from mcp_switchyard.gateway import checks, rates
from mcp_switchyard.gateway.follow_ups import FollowUps
from mcp_switchyard.gateway.jobs import Job
from mcp_switchyard.gateway.names import Names, bound_paths
from mcp_switchyard.gateway.offers import Offer, Offers
from mcp_switchyard.gateway.targets import Target, Targets
from mcp_switchyard.gateway.validation import Validation
from mcp_switchyard.protocol import methods
from mcp_switchyard.protocol.errors import HEADER_MISMATCH, Failure, Kind
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.protocol.methods import ListKind
from mcp_switchyard.routing.conditions import Paths
from mcp_switchyard.routing.handles import Handle
from mcp_switchyard.routing.rules import Decision
from mcp_switchyard.upstream.calls import Call
from mcp_switchyard.upstream.runtime import Runtime
from mcp_switchyard.upstream.upstream import Upstream

TOOLS = ListKind.TOOLS


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        catalog: Catalog,
        names: Names,
        upstreams: Mapping[str, Upstream],
        validation: Validation,
    ) -> None:
        self.checks = checks.HeaderChecks(settings.headers.mode, runtime.metrics)
        self.offers = Offers(names, catalog)
        self.targets = Targets(names, catalog, upstreams, runtime.metrics)
        self.follow_ups = FollowUps(settings)
        self._validation = validation if settings.schemas.validate_arguments else None
        self._runtime = runtime

    async def forward(self, job: Job) -> Message:
        offer = await self.find_definition(job)
        if not self.check_parameter_headers(job, offer, is_final=False):
            await self.offers.renew(offer, job.context, monotonic(), patient=False)
            offer = await self.find_definition(job)
            self.check_parameter_headers(job, offer, is_final=True)
        paths = bound_paths(offer.standing, job.name, offer.entries)
        target = await self.route(job, offer, paths)
        if offer.standing.plan.limits:
            await self.limit(job, offer, paths)
        headers = self.derive_headers(job, target)
        return await self.send(job, offer, target, headers, may_resend=True)

    async def find_definition(self, job: Job) -> Offer:
        method, context = job.request.method, job.context
        offer = self.offers.known(method, job.kind, job.name, context)
        if not self.offers.is_enough(offer) and job.kind and job.name is not None:
            offer = await self.offers.search(method, job.kind, job.name, context)
        if job.kind is TOOLS and (offer.entries or offer.standing.claims):
            context.tool_label = job.name or ""
        self.targets.require(offer, method, context)
        return offer

    def check_parameter_headers(self, job: Job, offer: Offer, *, is_final: bool) -> bool:
        """Checks against the definition that the client is shown. False if that should be renewed first."""
        if job.kind is not TOOLS or not offer.entries:
            return True
        listed = next(iter(offer.entries.values()))
        job.context.definition = listed.listed
        if listed.bindings and not job.context.is_follow_up:
            verdicts = self.checks.verdicts(listed.bindings, job.arguments, job.context)
            if not is_final and any(map(self.checks.is_refused, verdicts.values())):
                return False
            for header, verdict in verdicts.items():
                self.checks.settle(header, verdict, job.context)
        return True

    async def route(self, job: Job, offer: Offer, paths: Paths) -> Target:
        context = job.context
        decision = offer.course.decide(job.arguments, paths)
        if not decision.weights and decision.rule is None and job.request.method == methods.COMPLETE:
            decision = Decision(weights={offer.course.targets[0]: 1})  # its arguments are still being typed
        weights = self.targets.weights(offer, decision, context)
        if job.resumed is None:
            chosen = self.targets.pick(offer, weights, context)
        elif not weights.get(chosen := job.resumed.handle.upstream):
            message = "The rules no longer give this request to the upstream that began it"
            raise Failure(Kind.EXCHANGE_LOST, message, "Begin again without requestState.")
        context.upstream, context.decision = chosen, context.decision or "default"
        return self.targets.listed(offer, chosen) or await self.targets.unlisted(
            offer, chosen, job.request.method, context
        )

    async def limit(self, job: Job, offer: Offer, paths: Paths) -> None:
        is_paid = job.resumed is not None and await rates.spend_round(self._runtime, job.resumed.handle.nonce)
        if not (is_paid or job.context.is_follow_up):
            await rates.charge(
                self._runtime, offer.standing.plan.limits, job.name, job.arguments, paths, job.context
            )

    def derive_headers(self, job: Job, target: Target) -> dict[str, str]:
        bindings = target.entry.bindings if target.entry else ()
        name = target.name if job.method.name_param else None
        return checks.derive(name, bindings, job.arguments, self._runtime.limits.header)

    async def send(
        self, job: Job, offer: Offer, target: Target, headers: dict[str, str], *, may_resend: bool
    ) -> Message:
        context, upstream = job.context, target.upstream
        if self._validation and target.entry and job.kind is TOOLS:
            refusal = await self._validation.check(upstream.name, target.entry, job.request)
            if refusal:
                return refusal
        lines = checks.as_lines(headers) + checks.passed_on(
            context, headers, (*offer.entries.values(), target.entry)
        )
        replica = job.resumed.handle.replica if job.resumed else None
        call = Call(job.outgoing(target.name), context, upstream.timeout, lines, replica)
        reply = await upstream.send(call)

        if reply.result is None:
            is_mismatch = reply.error_code == HEADER_MISMATCH
            if is_mismatch and job.kind is TOOLS:
                # Only status 400 says that the tool did not run: it may be passing on another server's error.
                may_resend = may_resend and call.status == 400
                await self.offers.renew(offer, context, monotonic(), patient=may_resend)
                if may_resend and (resent := await self._resend(job, headers)):
                    return resent
            context.status = call.status if is_mismatch or call.status > 200 else 0
        elif reply.result.get("resultType", methods.COMPLETE_RESULT) != methods.COMPLETE_RESULT:
            began = Handle(upstream.name, call.replica or "", job.request.method, job.name)
            if (nonce := self.follow_ups.wrap(reply.result, began, context)) and offer.standing.plan.limits:
                await rates.grant_round(self._runtime, nonce)
        return reply

    async def _resend(self, job: Job, refused: dict[str, str]) -> Message | None:
        """Checks and routes the call by the renewed definition. None if its headers would be the same."""
        offer = await self.find_definition(job)
        if offer.entries:
            # A header that was unknown may be bound now. The client could not have known to send one.
            self.checks.refuse_contradictions(
                next(iter(offer.entries.values())).bindings, job.arguments, job.context
            )
        target = await self.route(job, offer, bound_paths(offer.standing, job.name, offer.entries))
        headers = self.derive_headers(job, target)
        if headers == refused:
            return None
        self._runtime.metrics.retries.add(target.upstream.name, "headers")
        return await self.send(job, offer, target, headers, may_resend=False)
