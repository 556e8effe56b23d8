"""FastMCP's proxy, run in its own virtual environment: `PORT NAME=URL...`.

Each choice here measured faster than the default: kept clients (given only a URL, it connects anew for each
request), providers in place of mounted servers, JSON replies, schemas left as they are, and cached lists.
"""

import contextlib
import sys

import uvicorn
import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server.middleware.caching import ResponseCachingMiddleware
from fastmcp.server.providers.proxy import ProxyProvider


async def main(port: str, *upstreams: str) -> None:
    proxy = FastMCP("proxy", dereference_schemas=False)
    proxy.add_middleware(ResponseCachingMiddleware(call_tool_settings={"enabled": False}))
    async with contextlib.AsyncExitStack() as stack:
        for upstream in upstreams:
            name, _, url = upstream.partition("=")
            client = await stack.enter_async_context(Client(url))
            proxy.add_provider(ProxyProvider(lambda client=client: client), namespace=name)
        app = proxy.http_app(json_response=True)
        await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", int(port), log_level="error")).serve()


uvloop.run(main(*sys.argv[1:]))
