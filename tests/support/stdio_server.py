"""A stdio server for faults. Its arguments: an era, then any of silent-probe, slow-start and stubborn."""

import json
import os
import signal
import sys
import time

era, *quirks = sys.argv[1:]
TOOLS = ("pid", "env", "crash", "hang", "ask", "chatter", "seen", "update", "log")
asking, seen, listens = None, [], []

if "stubborn" in quirks:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "slow-start" in quirks:
    time.sleep(0.6)
print("starting with", os.environ.get("API_TOKEN"), file=sys.stderr, flush=True)


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def say(id, value):
    send(id=id, result={"content": [{"type": "text", "text": json.dumps(value)}]})


for line in sys.stdin:
    seen.append(message := json.loads(line))
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    name = params.get("name")
    if method is None:
        say(asking, message.get("result") or message["error"])
    elif id is None or name == "hang" or (method == "server/discover" and "silent-probe" in quirks):
        pass
    elif (method, era) == ("server/discover", "modern"):
        send(id=id, result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
    elif (method, era) == ("initialize", "legacy"):
        send(
            id=id,
            result={
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "s"},
            },
        )
    elif method == "tools/list":
        send(id=id, result={"tools": [{"name": each, "inputSchema": {"type": "object"}} for each in TOOLS]})
    elif (method, era) == ("subscriptions/listen", "modern"):
        listens.append({"io.modelcontextprotocol/subscriptionId": id})
        send(method="notifications/subscriptions/acknowledged", params=params | {"_meta": listens[-1]})
    elif name == "seen":
        say(id, seen)
    elif name == "update":
        for stamp in ({"io.modelcontextprotocol/subscriptionId": "another"}, *listens[-1:]):
            send(
                method="notifications/resources/updated",
                params={"uri": "r://1", "by": [*stamp.values()], "_meta": stamp},
            )
        say(id, listens)
    elif name == "log":
        send(method="notifications/message", params={"level": "info", "data": "x"})
        send(method="notifications/acme/done")
        say(id, None)
    elif name == "crash":
        sys.exit(3)
    elif name == "malformed":
        send(id=id, result=None)
    elif name == "ask":
        asking = id
        send(id=0, method="elicitation/create", params={"message": "Who?"})
    elif name in TOOLS:
        if name == "chatter":
            print("this is not JSON", flush=True)
        say(id, {"env": dict(os.environ), "cwd": os.getcwd()} if name == "env" else os.getpid())  # noqa: PTH109
    else:
        send(id=id, error={"code": -32601, "message": "Method not found"})

if "stubborn" in quirks:
    time.sleep(600)
