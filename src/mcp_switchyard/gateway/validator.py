"""JSON Schema 2020-12 and draft-07, by jsonschema-rs. Run as a program, it is the worker for slow cases."""

import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from typing import Any

from jsonschema_rs import JsonTextValidator, RegexOptions, ValidationError

from mcp_switchyard.protocol import json

MAX_COMPLAINTS = 5


def compile_schema(schema: Any) -> Callable[[bytes], str]:
    """The function says what is wrong with some arguments, or nothing. Raises `ValueError`."""
    try:
        validator = JsonTextValidator(
            schema, offline=True, validate_formats=False, pattern_options=RegexOptions(), mask="the value"
        )
    except Exception as error:  # the library's errors have no common base
        raise ValueError(str(error)) from None

    def complain(arguments: bytes) -> str:
        try:
            if validator.is_valid(arguments):
                return ""
            return "\n".join(map(_complaint, islice(validator.iter_errors(arguments), MAX_COMPLAINTS)))
        except ValueError as error:
            return f"- they cannot be read: {str(error)[:200]}"

    return complain


def _complaint(error: ValidationError) -> str:
    path = ".".join(map(str, error.instance_path))[:200] or "(top level)"
    return f"- {path}: {error.message[:500]}"


@lru_cache(maxsize=256)
def _of_tool(definition: bytes) -> Callable[[bytes], str]:
    return compile_schema(json.parse(definition)["inputSchema"])


def _work() -> None:
    print(flush=True)
    while sizes := sys.stdin.buffer.readline():
        definition, arguments = (sys.stdin.buffer.read(int(size)) for size in sizes.split())
        sys.stdout.buffer.write(json.encode(json.raw(_of_tool(definition)(arguments))) + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _work()
