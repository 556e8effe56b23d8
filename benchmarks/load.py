"""Repeats one request against one server, at full speed or at a fixed rate, and checks every reply."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from statistics import quantiles

from benchmarks.client import Client, Connection, Reply, connections, exchange
from benchmarks.lab import BenchmarkError, Json, Proxy
from benchmarks.upstream import tools

CONNECTIONS = 32
PATIENCE = 60
WARM_UP_SECONDS = 0.3
# Stands for the request's number in its id and its marker. Real numbers have as many digits.
SERIAL = 9_876_543_210
_serials = itertools.count(1_000_000_000)
_LENGTH_SLACK = 64


@dataclass(frozen=True)
class Run:
    cpu_us: float  # the proxy's, for each request
    per_second: float


class Load:
    """The first reply is parsed and checked whole. Later ones must be as long, and hold their own number."""

    def __init__(self, client: Client, method: str, params: Json) -> None:
        self.port = client.port
        self.method = method
        self.params = params
        proof = str(SERIAL)
        if method == "tools/call":
            self.params = params | {"arguments": params["arguments"] | {"marker": proof}}
            proof = tools.receipt("a", self.params["arguments"])
        self._template = client.request(method, self.params, SERIAL)
        self._request_parts = self._template.split(b"%d" % SERIAL)
        self._proof_parts = proof.encode().split(b"%d" % SERIAL)
        self._length = 0

    async def verify(self) -> "Load":
        async with asyncio.timeout(PATIENCE):
            reply = await exchange(self.port, self._template)
        if not self._is_right(reply):
            raise BenchmarkError(f"a wrong answer to {self.method}: {reply}")
        self._length = len(reply.body)
        return self

    def _is_right(self, reply: Reply) -> bool:
        result = reply.result()
        *notifications, answer = reply.messages()
        if answer["id"] != SERIAL:
            return False
        if self.method == "tools/list":
            return len({tool["name"] for tool in result["tools"]}) == 100
        if self.method == "resources/read":
            return result["contents"][0]["text"] == tools.readme("a")
        name = self.params["name"]
        expected = [
            tools.receipt("a", self.params["arguments"]),
            *[tools.LARGE_TEXT] * name.endswith("export"),
        ]
        progress = tools.PROGRESS_EVENTS if name.endswith("progress") else 0
        return [part["text"] for part in result["content"]] == expected and len(notifications) == progress

    async def once(self, connection: Connection) -> None:
        serial = b"%d" % next(_serials)
        reply = await connection.send(serial.join(self._request_parts))
        as_long = abs(len(reply.body) - self._length) <= _LENGTH_SLACK
        if not (reply.status == 200 and as_long and serial.join(self._proof_parts) in reply.body):
            raise BenchmarkError(f"a wrong answer to request {serial.decode()}: {reply}")

    async def saturate(self, proxy: Proxy, seconds: float) -> Run:
        """Keeps every connection busy."""

        async def repeat(connection: Connection) -> int:
            count = 0
            while time.perf_counter() < start + seconds or not count:
                await self.once(connection)
                count += 1
            return count

        async with asyncio.timeout(seconds + PATIENCE), connections(self.port, CONNECTIONS) as pool:
            # Unmeasured, so that the proxy has its upstream connections open.
            await asyncio.gather(*map(self.once, pool))
            start, cpu_before = time.perf_counter(), proxy.cpu_seconds()
            count = sum(await asyncio.gather(*map(repeat, pool)))
            return Run(
                (proxy.cpu_seconds() - cpu_before) / count * 1e6, count / (time.perf_counter() - start)
            )

    async def latencies(self, rate: float, seconds: float) -> list[float]:
        """In milliseconds. Requests leave on schedule whether or not earlier ones have been answered."""

        async def timed() -> float:
            sent = time.perf_counter()
            if not idle:
                async with connections(self.port) as [extra]:
                    await self.once(extra)
            else:
                await self.once(connection := idle.pop())
                idle.append(connection)
            return (time.perf_counter() - sent) * 1e3

        async with asyncio.timeout(seconds + PATIENCE), connections(self.port, CONNECTIONS) as pool:
            idle, tasks = pool.copy(), []
            await timed()
            start = time.perf_counter()
            for number in range(max(2, round(rate * seconds))):
                # The loop's timers count whole milliseconds, and a shorter sleep would spin.
                if (wait := start + number / rate - time.perf_counter()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                tasks.append(asyncio.create_task(timed()))
            return await asyncio.gather(*tasks)


def percentile(values: list[float], rank: int) -> float:
    return quantiles(values, n=100, method="inclusive")[rank - 1]
