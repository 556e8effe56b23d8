"""JSON Schema 2020-12 and draft-07, by jsonschema-rs. Run as a program, it is the worker for slow cases."""

import sys
from functools import lru_cache
from itertools import islice
from typing import Any

from jsonschema_rs import JsonTextValidator, RegexOptions, ValidationError

from mcp_switchyard.protocol import json

MAX_COMPLAINTS = 5


class Validator:
    """It takes arguments as JSON text. Making one raises `ValueError`."""

    def __init__(self, schema: Any) -> None:
        try:
            self._compiled = JsonTextValidator(
                schema, offline=True, validate_formats=False, pattern_options=RegexOptions(), mask="the value"
            )
        except Exception as error:  # the library's errors have no common base
            raise ValueError(str(error)) from None

    def accepts(self, arguments: bytes) -> bool:
        try:
            return self._compiled.is_valid(arguments)
        except ValueError:
            return False

    def complaint(self, arguments: bytes) -> str:
        """It costs far more than `accepts` does: the library makes every error before it gives the first."""
        try:
            return "\n".join(map(_complaint, islice(self._compiled.iter_errors(arguments), MAX_COMPLAINTS)))
        except ValueError as error:
            return f"- they cannot be read: {str(error)[:200]}"


def _complaint(error: ValidationError) -> str:
    path = ".".join(map(str, error.instance_path))[:200] or "(top level)"
    return f"- {path}: {error.message[:500]}"


@lru_cache(maxsize=256)
def _of_tool(definition: bytes) -> Validator:
    return Validator(json.parse(definition)["inputSchema"])


def _work() -> None:
    print(flush=True)
    while sizes := sys.stdin.buffer.readline():
        definition, arguments = (sys.stdin.buffer.read(int(size)) for size in sizes.split())
        validator = _of_tool(definition)
        complaint = "" if validator.accepts(arguments) else validator.complaint(arguments)
        sys.stdout.buffer.write(json.encode(json.raw(complaint)) + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _work()
