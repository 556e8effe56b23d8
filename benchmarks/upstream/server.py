"""The upstream's MCP behaviour, apart from any transport."""

import asyncio
import uuid
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import msgspec

from benchmarks import wire
from benchmarks.upstream import tools

Json = dict[str, Any]
encode = msgspec.json.encode

SLOW_SECONDS = 0.05
CAPABILITIES = {"tools": {"listChanged": True}, "resources": {}}
_LARGE_TEXT = msgspec.Raw(encode(tools.LARGE_TEXT))


class Channel(Protocol):
    """Where the answer to one request goes."""

    def reply(self, message: bytes, status: int = 200, session: str | None = None) -> None: ...
    def event(self, message: bytes, last: bool = False) -> None: ...


@dataclass
class Refusal(Exception):
    status: int
    code: int
    message: str


class Server:
    def __init__(self, name: str, options: Namespace) -> None:
        self.name = name
        self.era: str = options.era
        self.checks_headers = not options.unchecked
        # Unbuffered, so that the record of a call survives SIGKILL.
        self.journal: BinaryIO | None = options.journal and options.journal.open("ab", buffering=0)
        self.tool_lists_served = 0
        self.sessions: set[str] = set()
        self.listeners: dict[Channel, object] = {}
        self.info = {"name": name, "version": "1"}
        self.caching = {"ttlMs": options.ttl_ms, "cacheScope": "public"}
        self.uri = tools.RESOURCE_URI.format(name=name)
        self.lists: dict[str, Json] = {
            "tools/list": {"tools": msgspec.Raw(encode(tools.definitions(name, options.tools)))},
            "prompts/list": {"prompts": []},
            "resources/list": {"resources": [{"uri": self.uri, "name": f"{name} readme"}]},
            "resources/templates/list": {"resourceTemplates": []},
        }

    def handle(self, body: bytes, headers: Mapping[str, str] | None, channel: Channel) -> None:
        """Answer one message. `headers` has lower-case names, and is None on stdio."""
        request = msgspec.json.decode(body)
        if "id" not in request or "method" not in request:
            return channel.reply(b"", 202)
        params = request.get("params") or {}
        modern = wire.VERSION_KEY in params.get("_meta", ())
        try:
            if self.era not in ("both", "modern" if modern else "legacy"):
                raise Refusal(400, -32600, f"this server is {self.era} only")
            if headers is not None and self.checks_headers:
                (_check_headers if modern else self._check_session)(request["method"], params, headers)
            self._dispatch(request["id"], request["method"], params, modern, channel)
        except Refusal as refusal:
            error = {"code": refusal.code, "message": refusal.message}
            status = refusal.status if modern or refusal.code != -32601 else 200
            channel.reply(encode({"jsonrpc": "2.0", "id": request["id"], "error": error}), status)
        return None

    def _check_session(self, method: str, params: Json, headers: Mapping[str, str]) -> None:
        if method != "initialize" and headers.get("mcp-session-id") not in self.sessions:
            raise Refusal(404 if "mcp-session-id" in headers else 400, -32600, "no such session")

    def _dispatch(self, id: object, method: str, params: Json, modern: bool, channel: Channel) -> None:
        def result(fields: Json, cached: bool = False) -> bytes:
            if modern:
                fields = {"resultType": "complete"} | fields | (self.caching if cached else {})
            return encode({"jsonrpc": "2.0", "id": id, "result": fields})

        if method == "tools/call":
            self._call(params, result(self._run(params)), channel)
        elif method in self.lists:
            self.tool_lists_served += method == "tools/list"
            channel.reply(result(self.lists[method], cached=True))
        elif method == "bench/counts":
            channel.reply(result({"lists": self.tool_lists_served, "listeners": len(self.listeners)}))
        elif method == "resources/read" and params["uri"] == self.uri:
            contents = [{"uri": self.uri, "mimeType": "text/plain", "text": tools.readme(self.name)}]
            channel.reply(result({"contents": contents}, cached=True))
        elif method == "server/discover" and modern:
            about = {"supportedVersions": [wire.MODERN], "capabilities": CAPABILITIES}
            channel.reply(result(about | {"_meta": {"io.modelcontextprotocol/serverInfo": self.info}}, True))
        elif method == "subscriptions/listen" and modern:
            self.listeners[channel] = id
            honoured = {"toolsListChanged": True} if params["notifications"].get("toolsListChanged") else {}
            fields = {"_meta": {wire.SUBSCRIPTION_KEY: id}, "notifications": honoured}
            channel.event(_notification("subscriptions/acknowledged", fields))
        elif method == "initialize" and not modern:
            self.sessions.add(session := uuid.uuid4().hex)
            about = {"protocolVersion": wire.LEGACY, "capabilities": CAPABILITIES, "serverInfo": self.info}
            channel.reply(result(about), session=session)
        elif method == "ping" and not modern:
            channel.reply(result({}))
        else:
            raise Refusal(404, -32601, f"cannot serve {method}")

    def _run(self, params: Json) -> Json:
        name, arguments = params["name"], params["arguments"]
        if name.rstrip("0123456789") not in tools.TOOLS:
            raise Refusal(200, -32602, f"no tool named {name}")
        if self.journal:
            self.journal.write(f"{arguments['marker']}\n".encode())
        content = [{"type": "text", "text": tools.receipt(self.name, arguments)}]
        return {"content": [*content, {"type": "text", "text": _LARGE_TEXT}] if name == "export" else content}

    def _call(self, params: Json, answer: bytes, channel: Channel) -> None:
        match params["name"]:
            case "stream":
                channel.event(answer, last=True)
            case "progress":
                for step in range(tools.PROGRESS_EVENTS):
                    channel.event(_progress(params, step))
                channel.event(answer, last=True)
            case "hold":
                channel.event(_progress(params, 0))
            case "slow":
                asyncio.get_running_loop().call_later(SLOW_SECONDS, channel.reply, answer)
            case "announce":
                for listener, id in self.listeners.items():
                    listener.event(
                        _notification("tools/list_changed", {"_meta": {wire.SUBSCRIPTION_KEY: id}})
                    )
                channel.reply(answer)
            case _:
                channel.reply(answer)


def _check_headers(method: str, params: Json, headers: Mapping[str, str]) -> None:
    for header, value in wire.mirrored(method, params).items():
        if wire.decode_header(headers.get(header)) != value:
            raise Refusal(400, -32020, f"{header} is {headers.get(header)!r}, but the body says {value!r}")


def _progress(params: Json, step: int) -> bytes:
    return _notification("progress", {"progressToken": params["_meta"]["progressToken"], "progress": step})


def _notification(name: str, params: Json) -> bytes:
    return encode({"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params})
