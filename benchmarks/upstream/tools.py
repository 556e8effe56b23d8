"""What the upstream offers: a few tools that shape a reply, padded with copies of the plainest."""

import json
from typing import Any

from benchmarks.wire import bindings_of

RESOURCE_URI = "bench://{name}/readme"
_ROW = '{"city": "Zurich", "visits": 1042, "note": "nothing unusual in this row of the table"}\n'


def text_of(size: int) -> str:
    """Rows with quotes and line ends, as real results have, that take about `size` bytes as JSON."""
    return _ROW * (size // (len(json.dumps(_ROW)) - 2))


LARGE_TEXT = text_of(1 << 20)
PROGRESS_EVENTS = 50

TOOLS = {
    "query": "answers with JSON",
    "search": "has many bindings",
    "stream": "answers with one server-sent event",
    "progress": "reports progress before it answers",
    "export": "answers with 1 MiB",
    "slow": "answers after a short wait",
    "hold": "reports progress once and never answers",
    "announce": "tells every listener that the tools have changed",
}


def definitions(server: str, count: int) -> list[dict[str, Any]]:
    padding = {f"query{n}": TOOLS["query"] for n in range(len(TOOLS), count)}
    return [_definition(server, name, behaviour) for name, behaviour in (TOOLS | padding).items()]


def _definition(server: str, name: str, behaviour: str) -> dict[str, Any]:
    # Each schema differs, so that no proxy gains by keeping one copy for all.
    bound = {
        argument: {"type": "string", "description": f"The {argument} to use.", "x-mcp-header": header}
        for argument, header in bindings_of(name).items()
    }
    return {
        "name": name,
        "description": f"Runs a read-only statement against the warehouse of one region, and {behaviour}.",
        "inputSchema": {
            "type": "object",
            "properties": bound
            | {
                "statement": {"type": "string", "description": f"What {name} runs on {server}."},
                "limit": {"type": "integer", "minimum": 1, "description": "The most rows to return."},
                "options": {"type": "object", "description": "Settings for this statement."},
                "marker": {"type": "string", "description": "Returned with the result."},
            },
            "required": ["region", "statement"],
        },
    }


def readme(server: str) -> str:
    return f"the readme of {server}"


def receipt(server: str, arguments: dict[str, Any]) -> str:
    """Text that only this upstream, given these arguments whole, would put in a result."""
    return f"ran on {server} with {len(arguments['statement'])} characters [{arguments.get('marker', '')}]"
