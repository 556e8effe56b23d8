"""Rate limits counted in this process, in fixed windows that begin with a bucket's first request."""

import time
from functools import cache

from limits import RateLimitItemPerSecond, parse
from limits.storage import Storage
from limits.strategies import FixedWindowRateLimiter

MAX_BUCKETS = 100_000
parse_rate = cache(parse)


class LocalRate(RateLimitItemPerSecond):
    """Its bucket is its key. The library's own keys cost more to make than the count does."""

    def key_for(self, *identifiers: str) -> str:  # type: ignore[override]
        return identifiers[0]


@cache
def _local_rate(limit: str) -> LocalRate:
    return LocalRate(parse_rate(limit).amount, parse_rate(limit).get_expiry())


class Buckets(Storage):
    """The library's own memory store has no bound, and sweeps from a thread every 10 ms."""

    STORAGE_SCHEME = None
    base_exceptions = ValueError

    def __init__(self) -> None:
        super().__init__()
        self.windows: dict[str, list[float]] = {}  # the count, and when it ends
        self._swept_at = 0.0

    def has_room(self) -> bool:
        if len(self.windows) >= MAX_BUCKETS and (now := time.time()) - self._swept_at > 1:
            self._swept_at = now
            self.windows = {key: window for key, window in self.windows.items() if window[1] > now}
        return len(self.windows) < MAX_BUCKETS

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        window, now = self.windows.get(key), time.time()
        if window is None or window[1] <= now:
            window = self.windows[key] = [0, now + expiry]
        window[0] += amount
        return int(window[0])

    def get(self, key: str) -> int:
        return int(self.windows[key][0]) if self.get_expiry(key) > time.time() else 0

    def get_expiry(self, key: str) -> float:
        return self.windows[key][1] if key in self.windows else 0

    def check(self) -> bool:
        return True

    def reset(self) -> None:
        self.windows.clear()

    def clear(self, key: str) -> None:
        self.windows.pop(key, None)


class LocalRates:
    def __init__(self) -> None:
        self._buckets = Buckets()
        self._limiter = FixedWindowRateLimiter(self._buckets)

    def hit(self, limit: str, bucket: str) -> float:
        rate, bucket = _local_rate(limit), f"{limit} {bucket}"
        # Evicting a live bucket would let a flood of new values reset it. Newcomers share one instead.
        if bucket not in self._buckets.windows and not self._buckets.has_room():
            bucket = limit
        if self._limiter.hit(rate, bucket):
            return 0
        return max(0.001, self._limiter.get_window_stats(rate, bucket).reset_time - time.time())
