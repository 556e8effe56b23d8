"""`validate_arguments`."""

import asyncio
import json

from mcp_switchyard.gateway import validation, validator
from tests.support.upstreams import tool
from tests.support.world import until

ON = {"schemas": {"validate_arguments": True}}


def typed(name, **schema):
    return {"name": name, "inputSchema": {"type": "object"} | schema}


_BRANCH = {"type": "array", "items": {"$ref": "#/$defs/n"}}
DOUBLING = typed(
    "doubling",
    properties={"v": {"$ref": "#/$defs/n"}},
    **{"$defs": {"n": {"anyOf": [_BRANCH | {"minItems": n} for n in (0, 1)]}}},
)
NESTED = json.loads("[" * 80 + "1" + "]" * 80)  # each level doubles the work


async def test_the_error_is_a_tool_result_that_names_the_path(pairing):
    rows = {"type": "array", "items": {"$ref": "#/$defs/row"}}
    a = await pairing.upstream(
        "a",
        typed("t", properties={"rows": rows}, required=["rows"], **{"$defs": {"row": {"type": "integer"}}}),
    )
    client = await pairing.connect(a, **ON)
    reply = await client.call("t", {"rows": [1, "hunter2"]})
    assert (reply.result["isError"], reply.text) == (
        True,
        'Invalid arguments for t:\n- rows.1: the value is not of type "integer"',
    )
    assert "required" in (await client.request("tools/call", {"name": "t"})).text
    assert ((await client.call("t", {"rows": [1]})).text, len(a.got())) == ("a:t", 1)


async def test_draft_07_is_read_as_draft_07(world):
    pair = {"items": [{"type": "string"}], "additionalItems": False}
    a = await world.upstream(
        "a", typed("t", properties={"p": pair}, **{"$schema": "http://json-schema.org/draft-07/schema#"})
    )
    client = await world.connect(a, **ON)
    assert [
        (await client.call("t", {"p": value})).result.get("isError") for value in (["x"], ["x", "y"])
    ] == [None, True]


async def test_a_schema_that_does_not_compile_is_reported_and_nothing_is_fetched(world):
    other = await world.upstream("other")
    client = await world.connect(await world.upstream("a", typed("t", **{"$ref": other.url})), **ON)
    assert ((await client.call("t")).text, other.http_requests) == ("a:t", [])
    assert [each["kind"] for each in (await client.gateway.status())["problems"]] == ["bad_schema"]


async def test_no_schema_can_hold_up_the_gateway(world, monkeypatch):
    monkeypatch.setattr(validation, "TIME_LIMIT", 0.5)
    client = await world.connect(
        await world.upstream("a", DOUBLING, typed("regex", properties={"v": {"pattern": "^(a+)+$"}})), **ON
    )
    assert (await client.call("doubling", {"v": NESTED})).result["isError"]
    monkeypatch.setattr(validation, "TIME_LIMIT", 30)
    assert (await client.call("doubling", {"v": [[]]})).text == "a:doubling"
    assert "does not match" in (await client.call("regex", {"v": "a" * 5000 + "b"})).text


async def test_a_definition_is_compiled_once_however_often_it_is_listed(world, monkeypatch):
    compiled, compile_schema = [], validator.Validator
    monkeypatch.setattr(
        validator, "Validator", lambda schema: compiled.append(schema) or compile_schema(schema)
    )
    a = await world.upstream("a", "t")
    client = await world.connect(a, **ON)
    for number in range(3):
        a.lists["tools"].append(tool(f"other{number}"))
        await client.names()
        await client.call("t")
    assert len(compiled) == 1


async def test_a_check_ends_with_its_call(world, monkeypatch):
    monkeypatch.setattr(validation, "TIME_LIMIT", 600)
    client = await world.connect(await world.upstream("a", DOUBLING), **ON)
    assert (await client.call("doubling", {"v": [[]]})).text == "a:doubling"
    checking = client.gateway.switchyard._validation
    worker, calling = checking._worker, asyncio.create_task(client.call("doubling", {"v": NESTED}))
    await until(checking._turn.locked)
    calling.cancel()
    await until(lambda: worker.returncode is not None)
    assert (await client.call("doubling", {"v": [[]]})).text == "a:doubling"


async def test_a_long_complaint_is_made_by_the_worker_even_if_that_has_died(world):
    a = await world.upstream("a", typed("t", properties={"v": {"items": {"type": "string"}}}))
    client = await world.connect(a, **ON)
    checking = client.gateway.switchyard._validation
    assert ((await client.call("t", {"v": ["cut \ud83d"] * 5000})).text, checking._worker) == ("a:t", None)
    for _ in range(2):
        assert "v.0: the value is not of type" in (await client.call("t", {"v": [1] * 5000})).text
        checking._worker.kill()
        await checking._worker.wait()
