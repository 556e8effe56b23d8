"""A server as users write one, on whichever major version of the Python SDK runs this file.

python server.py NAME stdio|sse|streamable-http [PORT]
"""

import asyncio
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

name, transport, *port = sys.argv[1:]
address = {"host": "127.0.0.1", "port": int(port[0])} if port else {}


class Person(BaseModel):
    name: str


if version("mcp").startswith("1."):
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP(name, log_level="WARNING", **address)
    run_options = {}

    @server.tool()
    async def greet(context: Context) -> str:
        answer = await context.elicit("Who are you?", Person)
        return f"Hello, {answer.data.name}!"

else:
    from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve

    server = MCPServer(name, log_level="WARNING")
    run_options = address

    def ask_who() -> Elicit[Person]:
        return Elicit("Who are you?", Person)

    @server.tool()
    async def greet(person: Annotated[Person, Resolve(ask_who)]) -> str:
        return f"Hello, {person.name}!"


@server.tool()
async def echo(message: str) -> str:
    return f"Echo: {message}"


@server.tool()
async def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return f"{name} serves {region}"


@server.tool()
async def work_until_cancelled(receipt: str, context: Context) -> str:
    """Reports two steps, then waits. Creates the file `receipt` when it is cancelled."""
    try:
        await context.report_progress(1, 200)
        await context.report_progress(2, 200)
        return await asyncio.Future()
    except asyncio.CancelledError:
        Path(receipt).touch()
        raise


server.run(transport, **run_options)
