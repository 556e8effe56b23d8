"""One of the demo's servers by itself, for Compose: `python -m mcp_switchyard.demo NAME`."""

import click
from aiohttp import web

from mcp_switchyard.config.addresses import split_address
from mcp_switchyard.demo.server import make_server
from mcp_switchyard.demo.tour import SERVERS


@click.command()
@click.argument("name", type=click.Choice(list(SERVERS)))
@click.option("--listen", default="127.0.0.1:8000", metavar="HOST:PORT")
def main(name: str, listen: str) -> None:
    host, port = split_address(listen)
    web.run_app(make_server(name, SERVERS[name]), host=host, port=port)


main()
