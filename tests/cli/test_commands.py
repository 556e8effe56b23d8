import json
import re

import pytest
import yaml
from click.testing import CliRunner

from mcp_switchyard.cli import main
from mcp_switchyard.config import load
from tests.support.clients import Client
from tests.support.processes import free_port, running
from tests.support.upstreams import tool
from tests.support.world import GATEWAY, command, configuration


def invoke(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def test_header():
    assert invoke("header", "encode", "Zürich") == (0, "=?base64?WsO8cmljaA==?=\n")
    assert invoke("header", "encode", "-5width") == (0, "-5width\n")
    assert invoke("header", "decode", "=?base64?WsO8cmljaA==?=") == (0, "Zürich\n")
    assert invoke("header", "decode", "=?base64?!?=")[0] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve"],
        ["serve", "--upstream", "localhost:8000"],
        ["check", "-c", "absent.yaml"],
        ["import", "."],
        ["schemas", "diff"],
    ],
    ids=" ".join,
)
async def test_bad_input_ends_with_a_message_and_status_2(arguments):
    status, output = await command(*arguments)
    assert (status, "rror: " in output) == (2, True)


async def test_serve_takes_variables_and_says_when_its_port_is_taken(world):
    a, port = await world.upstream("a", tool("t", region="Region")), free_port()
    variables = {
        "UPSTREAM": a.url,
        "LISTEN": f"127.0.0.1:{port}",
        "ADMIN_LISTEN": "127.0.0.1:0",
        "HEADERS_MODE": "synthesize",
        "ALLOWED_ORIGIN": "https://a.example,https://b.example",
    }
    env = {f"SWITCHYARD_{name}": value for name, value in variables.items()}
    await world.run(running([*GATEWAY, "serve"], port=port, env=env))
    client = Client(
        world.http,
        f"http://127.0.0.1:{port}/mcp",
        "modern",
        headers={"Authorization": "Bearer x", "Origin": "https://b.example"},
    )
    assert (await client.call("t", {"region": "eu"}, headers={"Mcp-Param-Region": None})).text == "a:t"
    assert a.got()[0].headers["Authorization"] == "Bearer x"
    status, output = await command("serve", env=env)
    assert (status, f"listen: cannot listen on 127.0.0.1:{port}" in output) == (2, True)


async def test_check_probe_reports_eras_counts_clashes_dropped_tools_and_idle_rules(world, tmp_path):
    a = await world.upstream("a", "search", {"name": "bad\x1b[2J", "inputSchema": 1})
    b = await world.upstream("b", "search", era="legacy", prompts=[{"name": "p"}])
    path = tmp_path / "g.yaml"
    path.write_text(yaml.safe_dump(configuration(a, b, routes=[{"match": {"name": "serch"}, "deny": True}])))
    status, output = await command("check", "-c", path)
    assert (status, "served by neither" in output, a.received) == (0, True, [])
    status, output = await command("check", "-c", path, "--probe")
    assert status == 1
    for said in (
        "a: modern, a 1: 2 tools",
        "b: legacy, b 1: 1 tool, 1 prompt,",
        "clash: search (a, b)",
        "`prefix: x_`",
        "dropped: bad\\x1b[2J (a)",
        "unused rule: routes[0]",
    ):
        assert said in output
    await a.stop()
    assert (
        "a: not listed. The upstream is unavailable: connection refused"
        in (await command("check", "-c", path, "--probe"))[1]
    )
    path.write_text(yaml.safe_dump(configuration(b)))
    assert (await command("check", "-c", path, "--probe"))[0] == 0


async def test_explain_shows_the_route_and_runs_nothing(world, tmp_path):
    a = await world.upstream("a", tool("sql", region="Region"))
    routes = [
        {
            "id": "eu",
            "match": {"params": {"Region": "eu-*"}, "caller": {"groups": "x"}, "headers": {"X-T": "1"}},
            "to": "a",
        }
    ]
    path = tmp_path / "g.yaml"
    path.write_text(
        yaml.safe_dump(
            configuration(
                a,
                a={"prefix": "a_"},
                routes=routes,
                auth={"api_keys": {"k": "k"}},
                rate_limits=[{"limit": "1/hour"}],
            )
        )
    )
    asked = [
        "explain",
        "-c",
        path,
        "a_sql",
        "--arguments",
        '{"region": "eu-é"}',
        "--header",
        "X-T: 1",
        "--caller",
    ]
    status, output = await command(*asked, '{"sub": "ada", "groups": ["x"]}')
    assert (status, [line.split(maxsplit=1)[1] for line in output.splitlines()]) == (
        0,
        [
            "a_sql",
            "eu",
            "a",
            "Mcp-Method: tools/call",
            "Mcp-Name: sql",
            "Mcp-Param-Region: =?base64?ZXUtw6k=?=",
            "rate_limits[0]: 1/hour",
        ],
    )
    status, output = await command(*asked, "bob")
    assert (status, "refused" in output, a.got()) == (1, True, [])


DESKTOP = """{
  // as an editor allows
  "servers": {
    "My Files": {"command": "npx", "args": ["-y", "files", "/data//x", "--api-key", "hunter2", 8,], "env": {"LEVEL": "warn", "DB": "pg://u:hunter2@h/d"}},
    "remote": {"type": "http", "disabledTools": ["wipe"], "url": "https://x.example/mcp", "headers": {"Authorization": "Bearer hunter2", "X-Id": "${input:my-id}"}},
    "off": {"command": "x", "disabled": true}, /* no more */
  },
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_import_gives_a_working_configuration_with_no_secret_in_it(tmp_path, monkeypatch, encoding):
    (tmp_path / "mcp.json").write_text(DESKTOP, encoding)
    status, output = invoke("import", tmp_path / "mcp.json")
    assert (status, "hunter2" in output, "'off' is disabled" in output) == (0, False, True)
    assert "'remote' has settings that were left out: disabledTools." in output
    variables = [line.split()[2] for line in output.splitlines() if line.startswith("# Set")]
    for variable in variables:
        monkeypatch.setenv(variable, f"<{variable}>")
    (tmp_path / "g.yaml").write_text(output)
    files, remote = load(tmp_path / "g.yaml").settings.upstreams.values()
    assert (files.prefix, files.sessions) == ("my_files_", "shared")
    assert files.command == ("npx", "-y", "files", "/data//x", "--api-key", "<MY_FILES_API_KEY>", "8")
    assert (files.env, remote.headers) == (
        {"LEVEL": "warn", "DB": "<MY_FILES_DB>"},
        {"Authorization": "Bearer <REMOTE_TOKEN>", "X-Id": "<MY_ID>"},
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty"),
        ('{"mcpServers": {\n"a": {“command”: "x"}}}', ":2: not valid JSON at column 7: there is a curly"),
        ("{}", "no object `mcpServers`"),
        (json.dumps({"mcpServers": {"a": {"command": "x", "args": "y"}}}), "'a' cannot be read"),
        ('{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "appears twice"),
    ],
)
def test_import_names_what_is_wrong(tmp_path, text, said):
    (tmp_path / "mcp.json").write_text(text)
    status, output = invoke("import", tmp_path / "mcp.json")
    assert (status, said in output) == (2, True), output


PLAIN = [
    "warn",
    "mcp-neo4j-cypher@0.2.1",
    "1password-mcp",
    "1280x720",
    "512MB",
    "quay.io/x/keycloak-mcp:latest",
    "git+ssh://git@github.com/x/y",
    "Authorization:${AUTH}",
    "${LEVEL:-warn}",
    "8080",
    "true",
    "eu-west-1",
    "/Users/ada/My Files",
    "@scope/server-x@1.2.3",
    "mcp/s3:latest",
    "https://x.example/v1/mcp",
    "America/New_York",
    "--read-only",
    "C:\\Users\\Ada",
    "~/Документы",
]
OPAQUE = [
    "Tr0ub4dor&3",
    "/usr/bin/server --token swordfish",
    "./run.sh postgres://me:swordfish@db/app",
    "A1B2-C3D4-E5F6-G7H8",
    "root:swordfish@tcp(localhost:3306)/db",
    "${TOKEN:-ghp_swordfish}",
    "/kQ9x2LmZp+7Rw==",
    "a3f9c2e81b7d4a06",
    "https://x.example/s/Zm9vYmFyMTIz/mcp",
    "postgres://ada:swordfish@db/app",
    "https://x.example/mcp?k=swordfish",
    "Server=db;Password=swordfish",
    "84930172648",
    "X-Api-Key: swordfish",
    "qwhdkslfhgnbmvzxcoiuytrewasd",
    '{"password": "swordfish"}',
]


@pytest.mark.parametrize("value", PLAIN + OPAQUE)
def test_import_keeps_only_plain_words_whatever_a_value_is_called(tmp_path, value):
    servers = {
        "a": {"command": "x", "args": [value], "env": {"V": value}},
        "b": {"url": "https://b.example", "headers": {"X-V": value}},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    a, b = yaml.safe_load(invoke("import", tmp_path / "mcp.json")[1])["upstreams"].values()
    for shown in (a["command"][1], a["env"]["V"], b["headers"]["X-V"]):
        assert shown == value if value in PLAIN else re.fullmatch(r"(\w+=)?\$\{\w+\}", shown)


@pytest.mark.parametrize("program", ["npx", "/usr/bin/npx"])
def test_import_finds_a_secret_in_a_whole_command_line_or_a_default(tmp_path, program):
    server = {
        "command": f"{program} -y 'my server' --api-key swordfish",
        "env": {"API_TOKEN": "${T:-swordfish}"},
    }
    (tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"a": server, "b": {"command": "/opt/My App/run"}}})
    )
    a, b = yaml.safe_load(invoke("import", tmp_path / "mcp.json")[1])["upstreams"].values()
    assert (a["command"], b["command"]) == (
        [program, "-y", "my server", "--api-key", "${A_API_KEY}"],
        ["/opt/My App/run"],
    )
    assert a["env"] == {"API_TOKEN": "${A_API_TOKEN}"}
