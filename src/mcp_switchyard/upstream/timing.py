"""Timers and background tasks."""

import asyncio
import math
import random
from collections.abc import Callable, Coroutine, Iterator
from time import monotonic
from typing import Any, TypeVar

from mcp_switchyard.protocol.errors import Failure
from mcp_switchyard.telemetry import log

T = TypeVar("T")


class Alarm:
    """A deadline that is cheap to move: postponing it touches no timer."""

    __slots__ = ("_deadline", "_ring", "_rings_at", "_timer")

    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._rings_at = math.inf

    def set(self, seconds: float) -> None:
        self._deadline = deadline = monotonic() + seconds
        if deadline < self._rings_at:
            self.clear()
            self._rings_at = deadline
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, math.inf

    def _check(self) -> None:
        self.clear()
        if (left := self._deadline - monotonic()) > 0.002:
            self.set(left)
        else:
            self._ring()


class Tasks:
    """Work that outlives the request that began it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, Failure):  # a failure is for whoever waits, if anyone still does
            log.error("background work failed", error=error)

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


def backoff(first: float, most: float) -> Iterator[float]:
    while True:
        yield first * random.uniform(0.75, 1)
        first = min(2 * first, most)


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
