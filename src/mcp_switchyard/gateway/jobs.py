"""A request on its way through the pipeline: what is read from it, and what is written for the upstream."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from mcp_switchyard.catalog.entries import Entry
from mcp_switchyard.gateway.follow_ups import FollowUps, Resumed
from mcp_switchyard.protocol import json, methods
from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.protocol.messages import Message, replace
from mcp_switchyard.protocol.methods import ListKind, Method
from mcp_switchyard.routing.conditions import Paths
from mcp_switchyard.routing.handles import is_handle

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_REFERENCES = {"ref/prompt": (ListKind.PROMPTS, "name"), "ref/resource": (ListKind.TEMPLATES, "uri")}


class Job(Struct):
    request: Message
    context: Context
    method: Method
    kind: ListKind | None
    name: str | None  # as the client sees it
    arguments: Arguments
    resumed: Resumed | None = None
    paid: set[str] | None = None  # the buckets of rate limits that its exchange has been charged to
    paths: Paths = _NOTHING  # of the bindings that rules and limits rely on
    checked: Entry | None = None  # the definition that the client's headers were checked against
    mirrored: Mapping[str, str] = _NOTHING  # the headers that it gives

    def outgoing(self, name: str | None) -> Message:
        """The request for an upstream that knows the name so. Repeated keys that were read are collapsed."""
        params = self.request.params.copy()
        if self.request.method == methods.COMPLETE:
            key = "name" if self.kind is ListKind.PROMPTS else "uri"
            params["ref"] = json.raw(json.members(params["ref"]) | {key: name})
            if (arguments := self.arguments.collapsed()) is not None:
                params["context"] = json.raw(json.members(params["context"]) | {"arguments": arguments})
        else:
            if name != self.name and self.method.name_param:
                params[self.method.name_param] = json.raw(name)
            if (arguments := self.arguments.collapsed()) is not None:
                params["arguments"] = arguments
        if self.resumed:
            params["requestState"] = json.raw(self.resumed.value)
            if self.resumed.value is None:
                del params["requestState"]
        return replace(self.request, params=params)


def read(request: Message, method: Method, context: Context, follow_ups: FollowUps) -> Job:
    params, kind, name = request.params, method.listed_in, context.name
    arguments = context.arguments or Arguments(params.get("arguments"))
    if request.method == methods.COMPLETE:
        kind, name = _reference(params)
        context.name, holder = name, Arguments(params.get("context"), "context")
        arguments = holder.child("arguments")
    elif method.name_param and name is None:
        message = f"{request.method} needs a string in params.{method.name_param}"
        raise Failure(Kind.INVALID_PARAMS, message, "Send one.")
    job = Job(request, context, method, kind, name, arguments)
    if "requestState" in params:
        state = json.parse(params["requestState"])
        if method.takes_input and state is None:
            del params["requestState"]
        elif method.takes_input or is_handle(state):  # a custom method may have its own use for the key
            job.resumed = follow_ups.state(params["requestState"], request.method, name, context)
    return job


def _reference(params: json.Members) -> tuple[ListKind, str]:
    reference = Arguments(params.get("ref"), "ref")
    kind, key = _REFERENCES.get(str(reference.at(("type",))), (None, "name"))
    name = json.text(json.raw(reference.at((key,))))
    if kind is None or name is None:
        hint = 'Send {"type": "ref/prompt", "name": …} or {"type": "ref/resource", "uri": …}.'
        raise Failure(Kind.INVALID_PARAMS, "completion/complete needs a valid params.ref", hint)
    return kind, name
