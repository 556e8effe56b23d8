"""Choosing among weighted targets."""

import math
import random
from collections.abc import Mapping
from hashlib import blake2b


def pick(weights: Mapping[str, float], owner: str | None) -> str:
    """Weighted rendezvous hashing: an owner moves only towards a target that gains weight."""

    def score(target: str) -> float:
        if owner is None:
            return random.expovariate(weights[target])
        pair = f"{target}\0{owner}".encode(errors="replace")
        hashed = int.from_bytes(blake2b(pair, digest_size=6).digest())
        return -math.log((hashed + 0.5) / 2**48) / weights[target]

    return min(weights, key=score)
