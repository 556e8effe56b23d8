"""Streams pass unbuffered, errors pass unchanged, and faults become errors with the caller's id."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.upstreams import Error, event, text
from tests.support.world import forever, until

TOKEN = {"progressToken": 5}


async def test_an_event_arrives_before_the_result_exists(pairing):
    seen = asyncio.Event()

    async def work(received):
        await received.progress(1)
        await seen.wait()
        return text("done")

    client = await pairing.connect(await pairing.upstream("a", "t", on={"t": work}))
    reply = await client.call("t", meta=TOKEN, on_message=lambda message: seen.set())
    assert (reply.messages[0]["params"], reply.text) == ({"progressToken": 5, "progress": 1}, "done")
    assert reply.headers["X-Accel-Buffering"] == "no"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
async def test_any_legal_framing_gives_the_same_messages(pairing, end):
    async def work(received):
        token = json.dumps(received.params["_meta"]["progressToken"])
        lines = [
            ": hello",
            "",
            "id: 1",
            "data:",
            "",
            'data: {"jsonrpc":"2.0","method":"notifications/progress",',
        ]
        lines += [f'data: "params":{{"progressToken":{token},"progress":1,"message":"🚂"}}}}', ""]
        lines += ["data:" + json.dumps(received.response(text("done")), ensure_ascii=False), "", ""]
        for byte in end.join(lines).encode():
            await received.write(bytes([byte]))
            await asyncio.sleep(0)
        return received.stream

    client = await pairing.connect(await pairing.upstream("a", "t", on={"t": work}))
    reply = await client.call("t", meta=TOKEN)
    assert (len(reply.messages), reply.messages[0]["params"]["message"], reply.text) == (2, "🚂", "done")


async def test_an_event_of_8_mib_passes_and_one_past_the_limit_does_not(pairing):
    async def work(received):
        await received.write(b"")
        return text("x" * received.arguments["size"])

    client = await pairing.connect(
        await pairing.upstream("a", "t", on={"t": work}), limits={"reply_body": "9MiB"}
    )
    assert len((await client.call("t", {"size": 8 * 2**20})).text) == 8 * 2**20
    assert "limits.reply_body" in (await client.call("t", {"size": 10 * 2**20})).error["message"]
    assert await client.gateway.metric("switchyard_body_bytes") == 0


async def test_json_lines_are_read_as_a_stream(pairing):
    seen = asyncio.Event()

    async def work(received):
        params = {"progressToken": received.params["_meta"]["progressToken"], "progress": 1}
        for message in (
            {"jsonrpc": "2.0", "method": "notifications/progress", "params": params},
            received.response(text("done")),
        ):
            await received.write(json.dumps(message).encode() + b"\n", "application/json")
            await seen.wait()
        return received.stream

    client = await pairing.connect(await pairing.upstream("a", "t", on={"t": work}))
    assert (await client.call("t", meta=TOKEN, on_message=lambda message: seen.set())).text == "done"


async def test_a_silent_stream_gets_heartbeats_but_never_inside_an_event(pairing):
    async def work(received):
        whole = event(received.response(text("done")))
        await received.write(whole[:30])
        await asyncio.sleep(0.7)
        await received.write(whole[30:])
        return received.stream

    client = await pairing.connect(
        await pairing.upstream("a", "t", on={"t": work}), limits={"heartbeat": "50ms"}
    )
    reply = await client.call("t")
    assert (reply.raw.startswith(b":\n\n"), reply.text) == (True, "done")


async def test_an_upstreams_errors_pass_and_its_faults_become_errors(pairing):
    async def custom(received):
        raise Error(-1234, "its own", data={"k": [1]})

    async def tool_error(received):
        return text("no") | {"isError": True}

    async def html(received):
        return web.Response(text="<h1>Hello</h1>", content_type="text/html")

    async def bad_gateway(received):
        return web.Response(status=502, text="<h1>nginx</h1>")

    async def dies(received):
        await received.progress(1)
        await asyncio.sleep(0.05)
        received.http.transport.abort()
        await forever()

    faults = {each.__name__: each for each in (custom, tool_error, html, bad_gateway, dies)}
    client = await pairing.connect(await pairing.upstream("a", *faults, "ok", on=faults))
    assert (await client.call("custom")).error == {"code": -1234, "message": "its own", "data": {"k": [1]}}
    assert (await client.call("tool_error")).result["isError"] is True
    for name, reason in {
        "html": "upstream_bad_reply",
        "bad_gateway": "upstream_bad_reply",
        "dies": "upstream_disconnected",
    }.items():
        reply = await client.call(name, id="mine", meta=TOKEN)
        assert (reply.body["id"], reply.reason, reply.error["data"]["retryable"]) == ("mine", reason, False)
        assert len(reply.messages) == 1 + (name == "dies")
        assert (await client.call("ok")).text == "a:ok"


async def test_a_hang_up_cancels_a_modern_call_and_only_a_notification_cancels_a_legacy_one(pairing):
    a = await pairing.upstream("a", "t", on={"t": forever})
    client = await pairing.connect(a)
    calling = asyncio.create_task(client.call("t", id=9))
    await until(lambda: a.open_requests)
    calling.cancel()
    if client.era == "legacy":
        await asyncio.sleep(0.5)
        assert a.open_requests == 1
        await client.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 9}})
    await until(lambda: not a.open_requests)
    if a.era == "legacy":
        [cancellation] = await until(lambda: a.got("notifications/cancelled"))
        assert cancellation.params["requestId"] == a.got()[0].body["id"]
    for gauge in ("requests_in_flight", "upstream_calls_in_flight", "streams_open", "body_bytes"):
        await client.gateway.reaches(0, f"switchyard_{gauge}")
    assert await client.gateway.metric("switchyard_upstream_up") == 1


async def test_a_client_that_stops_reading_holds_the_upstream_back_and_is_dropped(pairing):
    written = 0

    async def flood(received):
        nonlocal written
        while True:
            await received.progress(written, message="x" * 2**16)
            written += 2**16

    a = await pairing.upstream("a", "t", on={"t": flood})
    client = await pairing.connect(a, limits={"stalled_client": "500ms"})
    async with client.send(*client.build("tools/call", {"name": "t", "_meta": TOKEN})):
        await until(lambda: written and not a.open_requests)
    assert written < 32 * 2**20  # what the sockets' own buffers hold
    await client.gateway.reaches(1, "mcp_server_operation_duration_seconds_count", error_type="stalled")


async def test_a_call_that_may_have_run_is_not_repeated_but_a_list_is(pairing):
    async def drop(received):
        del a.on[received.body["method"]]
        received.http.transport.abort()
        await forever()

    a = await pairing.upstream("a", "t", on={"tools/call": drop, "tools/list": drop})
    client = await pairing.connect(a)
    assert await client.names() == ["t"]
    assert (await client.call("t")).reason == "upstream_disconnected"
    assert len(a.got()) == 1


async def test_a_call_has_its_upstreams_timeout(pairing):
    a = await pairing.upstream("a", "t", on={"t": forever})
    client = await pairing.connect(a, a={"timeout": "200ms"})
    reply = await client.call("t")
    assert (reply.reason, reply.status) == ("upstream_timeout", 504 if client.era == "modern" else 200)
    await until(lambda: not a.open_requests)


async def test_calls_with_one_id_each_get_their_own_result(pairing):
    async def echo(received):
        await asyncio.sleep(0.05)
        return text(received.arguments["n"])

    a = await pairing.upstream("a", "t", on={"t": echo})
    client = await pairing.connect(a, a={"sessions": "shared"})
    replies = await asyncio.gather(*(client.call("t", {"n": str(n)}, id=1) for n in range(20)))
    assert [(reply.body["id"], reply.text) for reply in replies] == [(1, str(n)) for n in range(20)]
    assert len({each.body["id"] for each in a.got()}) == (20 if a.era == "legacy" else 1)


async def test_open_streams_do_not_hold_up_a_short_call(pairing):
    a = await pairing.upstream("a", "long", "short", on={"long": forever})
    client = await pairing.connect(a, a={"sessions": "shared"})
    streams = [asyncio.create_task(client.call("long", id=n)) for n in range(150)]
    await until(lambda: a.open_requests == 150)
    assert (await client.call("short", id="s")).text == "a:short"
    for stream in streams:
        stream.cancel()
