"""Calls that each carry their own marker, and the verdict on each."""

import asyncio
import itertools
import re
import time
from collections import defaultdict

from benchmarks.client import Client, Connection, Reply, call, connections
from benchmarks.upstream import tools

HANG_SECONDS = 20
# JSON, SSE, a long stream, and a call that is still running when its gateway is told to stop.
TOOL_MIX = [*["query"] * 12, *["stream"] * 6, "progress", "slow"]
_MARKER = re.compile(rb"\[(call-\d+)\]")


class Traffic:
    def __init__(self, port: int, total: int, least_seconds: float) -> None:
        self.port = port
        self.total = total
        self.sent = 0
        self.answered: set[str] = set()
        self.crossed: list[str] = []
        self.hung: list[str] = []
        self.failed: dict[str, list[str]] = defaultdict(list)  # by upstream
        self._start = time.monotonic()
        self._interval = least_seconds / total

    async def run_client(self, upstream: str, legacy: bool) -> None:
        """Every client counts its ids from 1, so that they collide wherever the gateway lets them."""
        client, ids = Client(self.port), itertools.count(1)
        while self.sent < self.total:
            async with connections(self.port) as [connection]:
                if legacy and not client.legacy:
                    await client.initialize(connection)
                while self.sent < self.total and await self._call(client, connection, upstream, next(ids)):
                    pass

    async def _call(self, client: Client, connection: Connection, upstream: str, id: int) -> bool:
        """Whether the connection can be used again."""
        self.sent += 1
        marker = f"call-{self.sent}"
        params = call(f"{upstream}__{TOOL_MIX[id % len(TOOL_MIX)]}", marker=marker)
        await asyncio.sleep(self._start + self.sent * self._interval - time.monotonic())
        label = f"{time.strftime('%T')} {marker}, {'legacy' if client.legacy else 'modern'} {params['name']}"
        try:
            async with asyncio.timeout(HANG_SECONDS):
                reply = await connection.send(client.request("tools/call", params, id))
        except TimeoutError:
            self.hung.append(label)
            return False
        except ConnectionError as error:
            self.failed[upstream].append(f"{label}: {error}")
            return False

        if is_crossed(reply, marker, id):
            self.crossed.append(f"{label}: {reply}")
        elif tools.receipt(upstream, params["arguments"]).encode() in reply.body:
            self.answered.add(marker)
        else:
            self.failed[upstream].append(f"{label}: {reply}")
        return reply.headers.get(b"connection") != b"close"


def is_crossed(reply: Reply, marker: str, id: int) -> bool:
    """Whether any part of the reply belongs to another call."""
    foreign_markers = set(_MARKER.findall(reply.body)) - {marker.encode()}
    return bool(foreign_markers) or any(message.get("id") not in (id, None) for message in reply.messages())
