"""What the gateway asks of the operating system and the C library. Each does nothing where it cannot."""

import contextlib
import ctypes
import resource
import socket
import struct
import sys

from mcp_switchyard.config.settings import MiB

_SO_ATTACH_FILTER = 26
# Classic BPF on the TCP header: load the flags, and drop the segment if SYN is among them.
_DROP_SYN = ((0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF))


def raise_open_files_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 < most < 2**20 else 2**20, most))


def keep_freed_memory() -> None:
    """glibc would return each large body's pages to the kernel, and fault them in again for the next."""
    with contextlib.suppress(AttributeError):
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 64 * MiB)
        mallopt(mmap_threshold, 4 * MiB)


def ignore_new_connections(listening: int) -> None:
    """Closing a listener resets the connections in its queue, whose requests no proxy dares to repeat.

    With this the queue can be emptied first. A client that was ignored tries again, and is then refused.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
        with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(listening)) as twin:
            header = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            twin.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)
