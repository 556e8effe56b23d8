"""Routing by parameter, in front of two SDK servers that check `Mcp-Param-*` themselves."""

import json
import subprocess

import mcp
import pytest

from tests.interop.peers import python_server, together
from tests.support.processes import gateway_process, require

pytestmark = pytest.mark.xdist_group("parameter_headers")

# The last has no plain header form, so it crosses in Base64.
REGIONS = [("us-east", "us"), ("eu-west", "eu"), ("eu-zürich", "eu")]


@pytest.fixture(scope="module")
def servers():
    with together({name: python_server(2, name) for name in ("us", "eu")}) as urls:
        yield urls


@pytest.fixture(scope="module")
def gateway(servers, tmp_path_factory):
    config = {
        "upstreams": {name: {"url": url} for name, url in servers.items()},
        "routes": [
            *(
                {"match": {"name": "locate", "params": {"Region": f"{name}-*"}}, "to": name}
                for name in servers
            ),
            {"match": {"name": ["echo", "greet", "work_until_cancelled"]}, "to": "us"},
        ],
    }
    with gateway_process(config, tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


def curl(url, params, *headers):
    body = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}, ensure_ascii=False
    )
    argv = [require("curl"), "--silent", "--show-error", "--noproxy", "*", url, "--data", body]
    for header in ("Content-Type: application/json", *headers):
        argv += ["--header", header]
    return json.loads(subprocess.check_output(argv))


@pytest.mark.parametrize("sent", [[], ["Mcp-Param-Region: us-east"]], ids=["missing", "wrong"])
def test_the_servers_refuse_a_call_without_the_right_header(servers, sent):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    standard = ["MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call", "Mcp-Name: locate"]
    params = {"name": "locate", "arguments": {"region": "eu-west"}, "_meta": meta}
    for url in servers.values():
        error = curl(url, params, *standard, *sent)["error"]
        assert error["code"] == -32020
        assert "Mcp-Param-Region" in error["message"]


async def test_the_sdk_client_lists_the_binding_and_reaches_both_servers(gateway):
    async with mcp.Client(gateway.url) as client:
        assert client.protocol_version == "2026-07-28"
        [locate] = [tool for tool in (await client.list_tools()).tools if tool.name == "locate"]
        assert locate.input_schema["properties"]["region"]["x-mcp-header"] == "Region"
        for region, server in REGIONS:
            result = await client.call_tool("locate", {"region": region})
            assert result.content[0].text == f"{server} serves {region}"


@pytest.mark.parametrize(("region", "server"), REGIONS)
def test_curl_needs_no_mcp_header(gateway, region, server):
    result = curl(gateway.url, {"name": "locate", "arguments": {"region": region}})["result"]
    assert result["content"][0]["text"] == f"{server} serves {region}"
