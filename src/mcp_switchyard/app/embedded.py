"""The gateway as an aiohttp application."""

from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from mcp_switchyard.app.switchyard import Configuration, Switchyard
from mcp_switchyard.gateway.handlers import Handler
from mcp_switchyard.server.auth import METADATA_PATH
from mcp_switchyard.server.endpoint import PATHS

SWITCHYARD = web.AppKey("switchyard", Switchyard)


def make_app(configuration: Configuration, handlers: Mapping[str, Handler] | None = None) -> web.Application:
    """It serves `/mcp`. Run it, mount it with `add_subapp`, or give it to `aiohttp_client`."""
    switchyard = Switchyard(configuration, handlers)

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        async with switchyard:
            yield

    async def drain(app: web.Application) -> None:
        await switchyard.drain()

    app = web.Application()
    app[SWITCHYARD] = switchyard
    for path in (*PATHS, METADATA_PATH + "{resource:.*}"):
        app.router.add_route("*", path, switchyard.endpoint.handle)
    app.cleanup_ctx.append(lifetime)
    app.on_shutdown.append(drain)
    return app
