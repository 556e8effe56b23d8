"""Writes to sockets, gathered until the event loop's next turn.

A system call in the middle of each request evicts the interpreter from the processor's caches. Made
together, the same calls leave the requests of one turn to run warm, and a burst of events to share a packet.
"""

import asyncio

LONG = 16 * 1024


class Outbox:
    def __init__(self) -> None:
        self._queued: dict[asyncio.WriteTransport, bytes] = {}

    def write(self, transport: asyncio.WriteTransport, head: bytes, body: bytes = b"") -> None:
        queued = self._queued
        if not queued:
            asyncio.get_running_loop().call_soon(self.flush)
        elif transport in queued:
            head = queued.pop(transport) + head
        if len(head) + len(body) <= LONG:
            queued[transport] = head + body
        elif not transport.is_closing():  # at once, so that back-pressure is felt
            transport.write(head)  # not writelines, which never pauses on early Python 3.12 and 3.13
            transport.write(body)

    def flush(self) -> None:
        queued, self._queued = self._queued, {}
        for transport, data in queued.items():
            if not transport.is_closing():
                transport.write(data)
