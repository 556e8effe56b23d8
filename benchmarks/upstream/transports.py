"""Streamable HTTP and stdio for the upstream, as bare asyncio protocols."""

import asyncio
import sys
from http import HTTPStatus
from typing import cast

import httptools

from benchmarks.upstream.server import Server

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class HttpConnection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.server = server
        self.parser = httptools.HttpRequestParser(self)
        self.streaming = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.listeners.pop(self, None)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.headers: dict[str, str] = {}
        self.body: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, part: bytes) -> None:
        self.body.append(part)

    def on_message_complete(self) -> None:
        match self.parser.get_method():
            case b"POST":
                self.server.handle(b"".join(self.body), self.headers, self)
            case b"DELETE":
                self.server.sessions.discard(self.headers.get("mcp-session-id", ""))
                self.reply(b"")
            case _:
                self.reply(b"", 405)

    def reply(self, message: bytes, status: int = 200, session: str | None = None) -> None:
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: {len(message)}\r\n"
        if message:
            head += "Content-Type: application/json\r\n"
        if session:
            head += f"Mcp-Session-Id: {session}\r\n"
        self._write(head.encode(), b"\r\n", message)

    def event(self, message: bytes, last: bool = False) -> None:
        event = b"event: message\ndata: %b\n\n" % message
        head = b"" if self.streaming else _STREAM_HEAD
        self.streaming = not last
        self._write(head, b"%x\r\n%b\r\n" % (len(event), event), b"0\r\n\r\n" if last else b"")

    def _write(self, *parts: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(parts)


class Stdio:
    def reply(self, message: bytes, status: int = 200, session: str | None = None) -> None:
        if message:
            self.event(message)

    def event(self, message: bytes, last: bool = False) -> None:
        sys.stdout.buffer.write(message + b"\n")
        sys.stdout.buffer.flush()


async def serve_stdio(server: Server) -> None:
    lines, channel = asyncio.StreamReader(limit=1 << 24), Stdio()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    async for line in lines:
        server.handle(line, None, channel)
