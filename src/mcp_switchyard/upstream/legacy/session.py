"""One session with a legacy upstream."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from msgspec import UNSET

from mcp_switchyard.eras import inputs, requests
from mcp_switchyard.protocol import errors, json, messages, meta, methods
from mcp_switchyard.protocol.context import Context, Emit
from mcp_switchyard.protocol.errors import Failure, RpcError
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.runtime import Runtime
from mcp_switchyard.upstream import calls
from mcp_switchyard.upstream.calls import Call, NotUnderstood
from mcp_switchyard.upstream.channel import Channel

Ask = Callable[[Message, Callable[[Message], None]], None]
"""Takes a server's request or its withdrawal, and the function that sends the answer."""

_CAPABILITY_OF_LIST = {kind.method: kind.capability for kind in methods.ListKind}


class Session:
    channel: Channel
    opening: asyncio.Task[None]

    def __init__(self, runtime: Runtime, call: Call, on_change: Callable[[str], None]) -> None:
        self.about: json.Members = {}  # the result of initialize
        self.client_session = call.context.session
        self.busy = 0
        self.last_used = monotonic()
        self.closed = asyncio.Event()
        self._runtime = runtime
        self._latest = _stand_in(call)
        self._on_change = on_change
        self._capabilities: json.Members = {}
        self._listeners: set[Emit] = set()
        self._subscribed: Counter[str] = Counter()
        self._is_verbose = False

    def attach(self, channel: Channel) -> None:
        self.channel = channel
        channel.on_news = self.hear_news
        channel.on_closed = self.closed.set

    def adopt(self, about: json.Members) -> str:
        """Returns the protocol version."""
        self.about = about
        self._capabilities = json.members(about.get("capabilities"))
        version = json.text(about.get("protocolVersion"))
        if version is None or version not in meta.LEGACY:
            raise NotUnderstood(f"it answered initialize with the version {errors.quote(version)}")
        return version

    async def ask_upstream(self, method: str, params: Any = None, timeout: float | None = None) -> Message:
        request = messages.request(0, method, params)
        seconds = timeout or self._runtime.limits.start
        call = Call(request, Context(), seconds, credentials=self._latest.credentials, is_own=True)

        async def hear(message: Message) -> None:
            self.hear_news(message)

        return await self.channel.request(request, call, hear)

    async def is_forgotten(self, refused: NotUnderstood) -> bool:
        """Servers refuse a bad request and an unknown session alike. A ping tells them apart."""
        code = refused.reply and refused.reply.error_code
        if refused.status not in (400, 404) or code == errors.METHOD_NOT_FOUND:
            return False
        try:
            await self.ask_upstream("ping", timeout=self._runtime.limits.connect)
        except Failure as failure:
            return failure.message == refused.message  # which has the status and the code
        return False

    async def send(self, call: Call, ask: Ask | None) -> Message:
        if call.credentials != self._latest.credentials:
            self._latest = _stand_in(call)
        method = call.request.method
        if method == methods.DISCOVER:
            return Message("2.0", call.request.id, result=requests.discover_result(self.about))
        if method == methods.LISTEN:
            return await self._listen(call)
        lacks_list = method in _CAPABILITY_OF_LIST and _CAPABILITY_OF_LIST[method] not in self._capabilities
        if lacks_list or method in methods.TASK_METHODS:
            unknown = RpcError(errors.METHOD_NOT_FOUND, "Method not found")
            return messages.error_response(call.request.id, unknown)
        request, wants_logs = requests.to_legacy(call.request)
        if request.id is UNSET:
            await self.channel.post(request, call)
            return messages.response(None)
        if wants_logs and not self._is_verbose and "logging" in self._capabilities:
            self._is_verbose = True  # each request has a level of its own, so the gateway filters
            with contextlib.suppress(Failure):
                await self.ask_upstream("logging/setLevel", {"level": "debug"}, self._runtime.limits.connect)
        reply = await self._converse(request, call, ask)
        if reply.result and method in _CAPABILITY_OF_LIST:  # as a modern server would say
            reply.result = meta.updated(reply.result, {meta.SERVER_INFO: self.about.get("serverInfo")})
        return reply

    async def _converse(self, request: Message, call: Call, ask: Ask | None) -> Message:
        lacking: dict[str, Any] = {}

        async def hear(message: Message) -> None:
            if message.id is UNSET and message.method != methods.CANCELLED:
                if meta.is_wanted(message, call.request):
                    await call.context.emit(message)
                return
            required = None
            if message.method in inputs.CAPABILITY_OF:
                required = inputs.lacking(message.method, message.params, call.context.capabilities)
                lacking.update(required or {})
            if ask and not required and message.method in (*inputs.CAPABILITY_OF, methods.CANCELLED):
                ask(message, lambda answer: self.channel.post_soon(answer, self._latest))
            elif message.is_request:
                self._refuse(message, errors.METHOD_NOT_FOUND, "The client does not support this request")

        reply = await self.channel.request(request, call, hear)
        if lacking and (reply.result is None or json.parse(reply.result.get("isError")) is True):
            raise inputs.missing_capability(lacking)
        return reply

    def _refuse(self, request: Message, code: int, text: str) -> None:
        self.channel.post_soon(messages.error_response(request.id, RpcError(code, text)), self._latest)

    def hear_news(self, message: Message) -> None:
        if message.method in methods.KINDS_CHANGED:
            self._on_change(message.method)
        elif message.method == methods.RESOURCE_UPDATED:
            for emit in self._listeners:
                self._runtime.background.spawn(_awaited(emit(message)))
        elif message.method == "ping" and message.is_request:
            self.channel.post_soon(messages.response(message.id), self._latest)
        elif message.is_request:
            cause = "another has a call on this shared session, or has lately cancelled one"
            text = f"The gateway cannot tell which client this is for: {cause}"
            self._refuse(message, errors.INVALID_REQUEST, text)

    async def _subscribe(self, uri: str) -> bool:
        return (await self.ask_upstream("resources/subscribe", {"uri": uri})).error is None

    async def _listen(self, call: Call) -> Message:
        wanted = json.parse(call.request.params.get("notifications"))
        uris: list[str] = wanted.get("resourceSubscriptions", [])
        emit = call.context.emit
        subscribed = []
        try:
            for uri in uris:
                if self._subscribed[uri] or await self._subscribe(uri):
                    self._subscribed[uri] += 1
                    subscribed.append(uri)
            self._listeners.add(emit)
            agreed = {"notifications": {"resourceSubscriptions": subscribed}}
            await emit(messages.notification(methods.ACKNOWLEDGED, agreed))
            await self.closed.wait()
            raise calls.disconnected("its session ended")
        finally:
            self._listeners.discard(emit)
            self._subscribed -= Counter(subscribed)
            for uri in subscribed:
                if uri not in self._subscribed and self.channel.is_open:
                    self._runtime.background.spawn(self.ask_upstream("resources/unsubscribe", {"uri": uri}))


def _stand_in(call: Call) -> Call:
    """Keeps a call's credentials, and lets go of its body and its client."""
    return Call(messages.notification("ping"), Context(), 0, credentials=call.credentials)


async def _awaited(work: Awaitable[None]) -> None:
    await work
