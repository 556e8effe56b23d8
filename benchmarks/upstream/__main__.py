import argparse
import asyncio
import ssl
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.upstream.server import Server
from benchmarks.upstream.transports import HttpConnection, serve_stdio


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upstream")
    parser.add_argument("servers", nargs="+", metavar="NAME:PORT", help="a single NAME serves on stdio")
    parser.add_argument("--era", choices=["modern", "legacy", "both"], default="both")
    parser.add_argument("--tools", type=int, default=50)
    parser.add_argument("--ttl-ms", type=int, default=300_000)
    parser.add_argument("--unchecked", action="store_true", help="accept any headers and any session")
    parser.add_argument("--certificate", help="serve TLS with this PEM file of key and chain")
    parser.add_argument("--journal", type=Path, help="append each call's marker here before answering")
    options = parser.parse_args()

    tls = None
    if options.certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(options.certificate)

    for address in options.servers:
        name, _, port = address.partition(":")
        server = Server(name, options)
        if not port:
            return await serve_stdio(server)
        await asyncio.get_running_loop().create_server(
            partial(HttpConnection, server), "127.0.0.1", int(port), ssl=tls, backlog=4096
        )
    await asyncio.Event().wait()
    return None


uvloop.run(main())
