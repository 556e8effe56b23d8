"""The Python SDK's client, in whichever major version runs this file. See `RemoteClient` for the commands.

python client.py URL [MODE]
"""

import asyncio
import contextlib
import json
import sys
from importlib.metadata import version

import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

IS_SDK_1 = version("mcp").startswith("1.")


async def answer(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


@contextlib.asynccontextmanager
async def connect(url, mode="auto"):
    if IS_SDK_1:
        async with (
            streamable_http_client(url) as (read, write, _),
            mcp.ClientSession(read, write, elicitation_callback=answer) as session,
        ):
            yield session, (await session.initialize()).protocolVersion
    else:
        async with mcp.Client(url, mode=mode, elicitation_callback=answer) as client:
            yield client, client.protocol_version


async def list_tools(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def call(client, name, arguments):
    return (await client.call_tool(name, arguments)).model_dump(mode="json", by_alias=True, exclude_none=True)


async def cancel_after_progress(client, name, arguments, steps):
    progress = []
    # Version 1 has no way to cancel, so its users send the notification themselves, with the next id.
    request_id = client._request_id if IS_SDK_1 else None

    async def note(done, total, message):
        progress.append([done, total])
        if len(progress) == steps:
            calling.cancel()

    calling = asyncio.create_task(client.call_tool(name, arguments, progress_callback=note))
    with contextlib.suppress(asyncio.CancelledError):
        raise AssertionError(f"the call ended by itself: {await calling}")
    if IS_SDK_1:
        params = types.CancelledNotificationParams(requestId=request_id)
        await client.send_notification(types.ClientNotification(types.CancelledNotification(params=params)))
    return progress[:steps]


async def main():
    commands = {command.__name__: command for command in (list_tools, call, cancel_after_progress)}
    async with connect(*sys.argv[1:]) as (client, protocol_version):
        print(json.dumps({"value": protocol_version}), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            command, *arguments = json.loads(line)
            try:
                reply = {"value": await asyncio.wait_for(commands[command](client, *arguments), 30)}
            except Exception as error:
                reply = {"error": repr(error)}
            print(json.dumps(reply), flush=True)


asyncio.run(main())
