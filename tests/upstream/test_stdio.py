"""Upstreams that are child processes."""

import asyncio
import json
import os
import shlex
from pathlib import Path

import pytest

from mcp_switchyard.upstream import replica, stdio
from tests.support.clients import ACCEPT
from tests.support.world import stdio_command, until


async def value(client, name, **options):
    return json.loads((await client.call(name, **options)).text)


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] if marker.encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize(
    "quirks",
    [["modern"], ["legacy"], ["legacy", "silent-probe"], ["modern", "slow-start"], ["legacy", "slow-start"]],
    ids="+".join,
)
async def test_the_era_of_a_process_is_found(any_client, quirks, monkeypatch):
    monkeypatch.setattr(replica, "PATIENCE", 0.3)
    client = await any_client.connect(
        upstreams={"s": {"command": stdio_command(*quirks), "sessions": "shared"}}
    )
    assert await value(client, "chatter") == await value(client, "pid")
    assert (await client.gateway.status())["upstreams"][0]["era"] == quirks[0]


async def test_a_process_gets_only_its_own_environment_and_its_errors_are_logged(
    world, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("GATEWAY_SECRET", "x")
    upstream = {"command": stdio_command("legacy"), "env": {"API_TOKEN": "hunter2-hunter2"}, "cwd": tmp_path}
    client = await world.connect(upstreams={"s": upstream})
    await until(client.gateway.is_ready)
    assert await client.gateway.metric("switchyard_upstream_sessions") == 0
    seen = await value(client, "env")
    assert (seen["cwd"], seen["env"]["API_TOKEN"], seen["env"]["PATH"]) == (
        str(tmp_path),
        "hunter2-hunter2",
        os.environ["PATH"],
    )
    assert "GATEWAY_SECRET" not in seen["env"]
    assert "starting with …" in [getattr(record, "fields", {}).get("line") for record in caplog.records]


async def test_isolated_processes_serve_one_owner(world):
    client = await world.connect(
        upstreams={"s": {"command": stdio_command("legacy")}}, capabilities={"elicitation": {}}
    )
    pids = [await value(client, "pid", headers={"Authorization": owner}) for owner in "aba"]
    assert pids[0] == pids[2] != pids[1]
    assert await value(client, "ask") == ACCEPT


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_a_process_that_crashes_is_started_again(world, era):
    client = await world.connect(upstreams={"s": {"command": stdio_command(era), "sessions": "shared"}})
    before = await value(client, "pid")
    assert (await client.call("malformed")).reason == "upstream_bad_reply"
    assert (await client.call("crash")).reason == "upstream_disconnected"
    assert await value(client, "pid") != before


async def test_a_command_that_cannot_start_is_retried_with_backoff(world, tmp_path):
    starts = tmp_path / "starts"
    upstreams = {
        "dies": {"command": ["sh", "-c", f"echo >> {starts}"]},
        "missing": {"command": ["no-such-program"]},
    }
    client = await world.connect(upstreams=upstreams)
    for _ in range(30):
        message = (await client.request("tools/list")).error["message"]
    assert "dies" in message and "missing" in message
    assert len(starts.read_text()) <= 10
    assert not await client.gateway.is_ready()


async def test_no_process_of_a_wrapped_command_is_left(world, tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "GRACE", 0.1)
    marker = str(tmp_path)
    wrapped = ["sh", "-c", shlex.join(stdio_command("legacy", "stubborn", marker)) + "; true"]
    client = await world.connect(upstreams={"s": {"command": wrapped}}, limits={"processes": 12})
    await client.names()
    baseline = len(processes_with(marker))
    for _ in range(5):
        abandoned = [asyncio.create_task(client.call("hang")) for _ in range(10)]
        await client.gateway.reaches(11, "switchyard_upstream_sessions")
        for call in abandoned:
            call.cancel()
        await client.gateway.reaches(1, "switchyard_upstream_sessions")
    await until(lambda: len(processes_with(marker)) == baseline)
    await client.gateway.stop()
    await until(lambda: not processes_with(marker))
