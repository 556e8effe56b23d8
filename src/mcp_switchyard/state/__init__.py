"""What gateway processes share: in memory, or in Redis."""

from mcp_switchyard.state.base import State
from mcp_switchyard.state.memory import Memory


def open_state(url: str | None) -> State:
    if url is None:
        return Memory()
    from mcp_switchyard.state.redis import Shared  # needs the extra `redis`

    return Shared(url)
