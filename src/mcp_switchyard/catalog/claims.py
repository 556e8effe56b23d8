"""Which upstreams offer each name, and since when. It is what keeps one server from taking another's tool."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Claim(NamedTuple):
    round: int  # lists that were asked for together, and came in time, share one
    is_gained: bool  # the upstream's first list did not have it


class Claims:
    def __init__(self) -> None:
        self.by_name: dict[str, dict[str, Claim]] = {}
        self._lists: dict[str, Counter[str]] = {}  # for each upstream, how many cached lists have each name

    def add(self, upstream: str, names: Iterable[str], claim: Claim) -> None:
        lists = self._lists.setdefault(upstream, Counter())
        for name in names:
            lists[name] += 1
            if lists[name] == 1:
                self.by_name.setdefault(name, {})[upstream] = claim

    def remove(self, upstream: str, names: Iterable[str]) -> None:
        lists = self._lists[upstream]
        for name in names:
            lists[name] -= 1
            if not lists[name]:
                del lists[name], self.by_name[name][upstream]
                if not self.by_name[name]:
                    del self.by_name[name]

    def names_of(self, upstream: str) -> list[str]:
        return list(self._lists.get(upstream, ()))


def earliest(claims: dict[str, Claim]) -> list[str]:
    first = min((claim.round for claim in claims.values()), default=0)
    return sorted(upstream for upstream, claim in claims.items() if claim.round == first)
