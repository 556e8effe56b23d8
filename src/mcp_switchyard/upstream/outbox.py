"""Writes to sockets, gathered until the event loop's next turn.

A system call in the middle of each request evicts the interpreter from the processor's caches. Made
together, the same calls leave the requests of one turn to run warm, and a burst of events to share a packet.
"""

import asyncio

LONG = 16 * 1024


class Outbox:
    def __init__(self) -> None:
        self._queued: dict[asyncio.WriteTransport, tuple[bytes, ...]] = {}

    def write(self, transport: asyncio.WriteTransport, *parts: bytes) -> None:
        queued = self._queued
        if not queued:
            asyncio.get_running_loop().call_soon(self.flush)
        elif transport in queued:
            parts = queued[transport] + parts
        queued[transport] = parts
        if len(parts) > 64 or len(parts[-1]) > LONG:  # so that back-pressure is felt at once
            self.flush()

    def flush(self) -> None:
        queued, self._queued = self._queued, {}
        for transport, parts in queued.items():
            if transport.is_closing():
                continue
            if len(parts[-1]) > LONG:
                transport.writelines(parts)
            else:
                transport.write(b"".join(parts))
