"""Checking a client's `Mcp-*` headers against its body, and deriving the upstream's."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import filterfalse

from multidict import istr

from mcp_switchyard import headers as codec
from mcp_switchyard.catalog.entries import Entry
from mcp_switchyard.config.settings import HeadersMode
from mcp_switchyard.headers import PARAM_PREFIX
from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind, quote
from mcp_switchyard.routing.conditions import no_header_form
from mcp_switchyard.telemetry.metrics import Metrics

VERSION, METHOD, NAME = istr("MCP-Protocol-Version"), istr("Mcp-Method"), istr("Mcp-Name")
_PASSED = re.compile(f"{PARAM_PREFIX}|(traceparent|tracestate|baggage)$", re.IGNORECASE)
_encode_short = lru_cache(maxsize=4096)(codec.encode)
_REFUSED = {"validate": ("missing", "mismatched"), "synthesize": ("mismatched",), "observe": ()}
_NONE: list[str] = []
_never_passed: set[str] = set()  # header names seen so far, as a shortcut past the expression

Mirrored = Mapping[str, str]
"""`Mcp-Param-*` headers, with the values that the body gives them."""
Verdicts = list[tuple[str, str]]
"""Headers, each with `valid`, `synthesized`, `missing` or `mismatched`."""


class HeaderChecks:
    def __init__(self, mode: HeadersMode, metrics: Metrics) -> None:
        self._absent = "synthesized" if mode == "synthesize" else "missing"
        self.refused = _REFUSED[mode]
        self._counter = metrics.header_checks
        self._counts = self._counter.values
        for header in (VERSION, METHOD, NAME):
            metrics.expect_header(header)

    def check(self, header: str, expected: str | None, value: object, context: Context) -> None:
        """`expected` is the usual spelling of `value`."""
        sent = context.headers.getall(header, _NONE)
        if sent == [expected]:
            self._counts[header, "valid"] += 1
        elif not sent and not context.headers_required:
            self._counts[header, "synthesized"] += expected is not None
        elif sent or expected is not None:
            self.settle([(header, self._verdict(header, sent, value, context))], context)

    def _verdict(self, header: str, sent: list[str], value: object, context: Context) -> str:
        if not sent:
            return self._absent if context.headers_required else "synthesized"
        text = sent[0].strip(" \t")
        has_base64_form = header is not METHOD and header is not VERSION
        is_same = codec.compare(text, value) if has_base64_form else text == value
        return "valid" if is_same and len(sent) == 1 else "mismatched"

    def verdicts(self, entry: Entry, mirrored: Mirrored, arguments: Arguments, context: Context) -> Verdicts:
        found: Verdicts = []
        for header, binding in entry.headers.items():
            sent = context.headers.getall(header, _NONE)
            if sent == [mirrored.get(header)]:
                found.append((header, "valid"))
            elif sent:
                found.append((header, self._verdict(header, sent, arguments.at(binding.path), context)))
            elif header in mirrored:
                # Clients are not shown an annotation whose type is disputed.
                is_required = context.headers_required and binding.type
                found.append((header, self._absent if is_required else "synthesized"))
        return found

    def settle(self, verdicts: Verdicts, context: Context) -> None:
        """Counts the verdicts, up to the first that the mode refuses."""
        for verdict in verdicts:
            if verdict in self._counts:
                self._counts[verdict] += 1
            else:
                self._counter.add(*verdict)  # which caps the series
            if verdict[1] in ("missing", "mismatched"):
                context.bad_header = " ".join(verdict)
                if verdict[1] in self.refused:
                    raise _refusal(*verdict, context)

    def refuse_contradictions(self, entry: Entry, arguments: Arguments, context: Context) -> None:
        verdicts = self.verdicts(entry, mirror(entry, arguments), arguments, context)
        self.settle(
            [each for each in verdicts if each[1] == "mismatched" and each[1] in self.refused], context
        )


def _refusal(header: str, verdict: str, context: Context) -> Failure:
    if verdict == "missing":
        hint = "Send it, or set the gateway's `headers.mode` to `synthesize`."
        return Failure(Kind.HEADER_MISSING, f"The header {header} is missing", hint)
    sent = context.headers.getall(header)
    cause = "is repeated" if len(sent) > 1 else "does not match the body"
    if len(sent) == 1 and codec.decode(sent[0]) is None:
        cause = "is malformed"
    hint = "List the tools again, and derive the header from the body."
    return Failure(Kind.HEADER_MISMATCH, f"The header {header} {cause}", hint)


def encode_name(name: str) -> str | None:
    return _encode_short(name) if len(name) < 200 else codec.encode(name)


def mirror(entry: Entry, arguments: Arguments) -> Mirrored:
    mirrored: dict[str, str] = {}
    for header, binding in entry.headers.items():
        if (value := arguments.at(binding.path)) is not None:
            if (encoded := codec.encode(value)) is None:
                raise no_header_form(binding.path)
            mirrored[header] = encoded
    return mirrored


def derive(name: str | None, mirrored: Mirrored, limit: int) -> str:
    """The `Mcp-Name` and `Mcp-Param-*` headers for an upstream, as they are sent."""
    lines = "" if name is None else f"Mcp-Name: {encode_name(name)}\r\n"
    for header, value in mirrored.items():
        lines += header + f": {value}\r\n"
    for line in lines.splitlines() if len(lines) > limit else ():
        if len(line) > limit:
            message = f"The header {quote(line.partition(':')[0])} would be over limits.header"
            raise Failure(Kind.INVALID_PARAMS, message, "Send a shorter value.")
    return lines


def passed_on(context: Context, target: Entry | None, others: Iterable[Entry] = ()) -> str:
    """The client's trace context, and each of its `Mcp-Param-*` that none of these definitions binds."""
    lines = ""
    for header in filterfalse(_never_passed.__contains__, context.headers):
        if target and header.lower() in target.header_keys:
            continue
        if not _PASSED.match(header):
            if len(_never_passed) < 1000 and len(header) < 100:
                _never_passed.add(header)
        elif f"\n{header}:".lower() not in f"\n{lines}".lower() and _is_passed(
            header.lower(), context, [target, *others]
        ):
            lines += "".join(f"{header}: {value}\r\n" for value in context.headers.getall(header))
    return lines


def _is_passed(header: str, context: Context, entries: Collection[Entry | None]) -> bool:
    if header.startswith("trace"):
        return context.span is None  # else the gateway's own span is the parent
    # CGI-style servers read an underscore as a hyphen.
    bound = {key.replace("_", "-") for entry in entries if entry for key in entry.header_keys}
    return header.replace("_", "-") not in bound
