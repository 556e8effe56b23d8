"""Structured logs on standard error: events through `logging`, and one line a request."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial

import msgspec

from mcp_switchyard.config.settings import Log
from mcp_switchyard.protocol import json

_logger = logging.getLogger("mcp_switchyard")
FLUSH_DELAY = 0.05


def event(level: int, message: str, *, error: BaseException | None = None, **fields: object) -> None:
    """Keep `message` constant, and put what varies in `fields`. `error` adds a traceback."""
    _logger.log(level, message, extra={"fields": fields}, exc_info=error)


info = partial(event, logging.INFO)
warning = partial(event, logging.WARNING)
error = partial(event, logging.ERROR)


def configure(settings: Log) -> None:
    """Takes over the process's logging. A program that embeds the gateway keeps its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(_wants_text(settings)))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(settings.level.upper())


def _wants_text(settings: Log) -> bool:
    return sys.stderr.isatty() if settings.format == "auto" else settings.format == "text"


def _as_text(line: Mapping[str, object]) -> str:
    def shown(value: object) -> str:
        text = str(value)
        return text if text.isprintable() and " " not in text else repr(text)

    when, level, message, *_ = line.values()
    fields = " ".join(f"{key}={shown(value)}" for key, value in list(line.items())[3:])
    return f"{str(when)[11:19]} {str(level).upper():7} {message} {fields}".rstrip()


class _Formatter(logging.Formatter):
    def __init__(self, as_text: bool) -> None:
        super().__init__()
        self._as_text = as_text

    def format(self, record: logging.LogRecord) -> str:
        fields = {key: value for key, value in getattr(record, "fields", {}).items() if value is not None}
        when = datetime.fromtimestamp(record.created, UTC)
        line = {"time": when, "level": record.levelname.lower(), "message": record.getMessage(), **fields}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_text:
            return _as_text(line) + (f"\n{trace}" if trace else "")
        line["time"] = when.isoformat().replace("+00:00", "Z")
        return json.encode(json.raw(line | {"traceback": trace} if trace else line)).decode()


class RequestLine(msgspec.Struct, omit_defaults=True, gc=False):
    """Holds no argument and no credential."""

    time: datetime
    level: str
    message: str
    request_id: str
    method: str
    version: str
    status: int
    outcome: str
    duration_ms: float
    name: str | None = None
    caller: str | None = None
    upstream: str = ""
    rule: str | None = None
    decision: str | None = None
    error: str | None = None
    bad_header: str | None = None
    user_agent: str | None = None  # only with a bad header, to find the client that sends it


class RequestLog:
    """Writes lines in batches: a system call for each would cost more than routing the request does."""

    def __init__(self, settings: Log) -> None:
        self._lines: list[RequestLine] = []
        self._encoder = msgspec.json.Encoder()
        self.configure(settings)

    def configure(self, settings: Log) -> None:
        self._is_on = settings.level in ("debug", "info")
        self._as_text = _wants_text(settings)

    def write(self, line: RequestLine) -> None:
        if self._is_on:
            if not self._lines:
                asyncio.get_running_loop().call_later(FLUSH_DELAY, self.flush)
            self._lines.append(line)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if self._as_text:
            text = "".join(_as_text(msgspec.to_builtins(line)) + "\n" for line in lines)
        else:
            text = self._encoder.encode_lines(lines).decode()
        with contextlib.suppress(OSError, ValueError):  # a closed log must not stop the gateway
            sys.stderr.write(text)
            sys.stderr.flush()
