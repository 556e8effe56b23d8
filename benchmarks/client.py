"""An MCP client of either era that costs far less than the proxies it loads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import cast

import httptools
import msgspec

from benchmarks import wire
from benchmarks.lab import BenchmarkError, Json

_CLIENT_INFO = {"name": "benchmark", "version": "1"}
_MODERN_META = {
    wire.VERSION_KEY: wire.MODERN,
    wire.CAPABILITIES_KEY: {},
    "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
}


@dataclass
class Reply:
    status: int
    headers: dict[bytes, bytes]
    body: bytes

    def messages(self) -> list[Json]:
        media_type = self.headers.get(b"content-type", b"")
        if media_type.startswith(b"text/event-stream"):
            data = [line[5:].strip() for line in self.body.splitlines() if line.startswith(b"data:")]
            return [msgspec.json.decode(text) for text in data if text]
        return [msgspec.json.decode(self.body)] if media_type.startswith(b"application/json") else []

    def result(self) -> Json:
        messages = self.messages()
        if not messages or "result" not in messages[-1] or messages[-1]["result"].get("isError"):
            raise BenchmarkError(f"expected a result, got {self}")
        return messages[-1]["result"]

    def __str__(self) -> str:
        return f"HTTP {self.status} with {len(self.body)} bytes: {self.body[:500]!r}"


class Connection(asyncio.Protocol):
    """One HTTP/1.1 connection, with one request at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Reply] | None = None
        self._arrival = asyncio.Event()

    def send(self, request: bytes) -> asyncio.Future[Reply]:
        if self.transport.is_closing():
            raise ConnectionResetError("the server closed the connection")
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._reply = self._loop.create_future()
        self.transport.write(request)
        return self._reply

    async def until(self, text: bytes) -> None:
        """Waits for `text` on an open stream."""
        while text not in (seen := b"".join(self._body)):
            if not self.is_waiting():
                raise BenchmarkError(f"a stream ended before {text!r}: {seen[:500]!r}")
            self._arrival.clear()
            await self._arrival.wait()

    def forget(self) -> None:
        """Drops what an open stream has brought so far."""
        self._body.clear()

    def is_waiting(self) -> bool:
        return self._reply is not None and not self._reply.done()

    def close(self) -> None:
        if self._reply:
            self._reply.cancel()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._arrival.set()
        if self.is_waiting():
            self._reply.set_exception(ConnectionResetError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._arrival.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        if self.is_waiting():
            self._reply.set_result(Reply(self._parser.get_status_code(), self._headers, b"".join(self._body)))


@contextlib.asynccontextmanager
async def connections(port: int, count: int = 1) -> AsyncIterator[list[Connection]]:
    opened: list[Connection] = []
    try:
        for _ in range(count):
            opened.append(
                (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]
            )
        yield opened
    finally:
        for connection in opened:
            connection.close()


async def exchange(port: int, request: bytes) -> Reply:
    async with connections(port) as [connection]:
        return await connection.send(request)


def get(port: int, path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode()


@dataclass
class Client:
    """Writes requests as an SDK would. It is modern until `initialize` makes it legacy."""

    port: int
    headers: dict[str, str] = field(default_factory=dict)
    legacy: bool = False

    def request(self, method: str, params: Json, id: int = 1) -> bytes:
        mirrored = {}
        if not self.legacy:
            params = params | {"_meta": _MODERN_META | params.get("_meta", {})}
            mirrored = {k: wire.encode_header(v) for k, v in wire.mirrored(method, params).items()}
        return self._post({"id": id, "method": method, "params": params}, mirrored)

    async def ask(self, method: str, params: Json) -> Json:
        return (await exchange(self.port, self.request(method, params))).result()

    async def initialize(self, connection: Connection) -> None:
        self.legacy = True
        params = {"protocolVersion": wire.LEGACY, "capabilities": {}, "clientInfo": _CLIENT_INFO}
        reply = await connection.send(self.request("initialize", params))
        self.headers = self.headers | {"mcp-protocol-version": reply.result()["protocolVersion"]}
        if session := reply.headers.get(b"mcp-session-id"):
            self.headers["mcp-session-id"] = session.decode()
        await connection.send(self._post({"method": "notifications/initialized"}, {}))

    def _post(self, message: Json, mirrored: Mapping[str, str]) -> bytes:
        body = msgspec.json.encode({"jsonrpc": "2.0"} | message)
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "accept": "application/json, text/event-stream",
            "content-type": "application/json",
            "content-length": len(body),
            **self.headers,
            **mirrored,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body


def call(tool: str, **arguments: object) -> Json:
    """The `params` of a small call."""
    small = {"region": "eu-west-1", "statement": "SELECT city, visits FROM places", "limit": 10}
    params: Json = {"name": tool, "arguments": small | arguments}
    return params | {"_meta": {"progressToken": 1}} if tool.endswith(("progress", "hold")) else params
