"""One way for a tool to ask its client for input, whichever era carries the question."""

import asyncio
import json
from dataclasses import dataclass

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata

# For each request: the capability that it needs, and the type of its answer.
INPUT_METHODS = {
    "elicitation/create": ("elicitation", types.ElicitResult),
    "sampling/createMessage": ("sampling", types.CreateMessageResult),
    "roots/list": ("roots", types.ListRootsResult),
}
ROOTS = types.ListRootsRequest()


def form(message, **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=schema))


def sample(prompt):
    message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
    return types.CreateMessageRequest(
        params=types.CreateMessageRequestParams(messages=[message], max_tokens=100)
    )


def missing_capability(required):
    return MCPError(-32021, "The client lacks a capability", {"requiredCapabilities": required})


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


@dataclass
class InputRequired(Exception):
    result: types.InputRequiredResult


class Call:
    def __init__(self, context, params):
        self.context = context
        self.arguments = params.arguments or {}
        self.capabilities = wire(context.session.client_capabilities)

    def can_answer(self, request):
        return INPUT_METHODS[request.method][0] in self.capabilities


class ModernCall(Call):
    """Asks by ending the call with `input_required`. The retry runs the tool again, with the answers."""

    def __init__(self, context, params):
        super().__init__(context, params)
        self.state = params.request_state
        self.fresh = {key: wire(answer) for key, answer in (params.input_responses or {}).items()}
        self.answers = json.loads(self.state or "{}")

    async def ask(self, *, with_state=False, **requests):
        for request in requests.values():
            if not self.can_answer(request):
                raise missing_capability({INPUT_METHODS[request.method][0]: {}})
        if self.state or not with_state:
            self.answers |= {key: self.fresh[key] for key in requests if key in self.fresh}
        if unanswered := {key: request for key, request in requests.items() if key not in self.answers}:
            state = json.dumps(self.answers) if with_state or self.answers else None
            raise InputRequired(types.InputRequiredResult(input_requests=unanswered, request_state=state))
        return {key: self.answers[key] for key in requests}


class LegacyCall(Call):
    """Asks on the call's own stream. Like many real servers, it does not look at capabilities first."""

    async def ask(self, *, with_state=False, **requests):
        answers = await asyncio.gather(*map(self._send, requests.values()))
        return dict(zip(requests, answers, strict=True))

    async def _send(self, request):
        on_this_stream = ServerMessageMetadata(related_request_id=self.context.request_id)
        answer_type = INPUT_METHODS[request.method][1]
        return wire(await self.context.session.send_request(request, answer_type, metadata=on_this_stream))
