"""Checking a client's `Mcp-*` headers against its body, and deriving the upstream's."""

import re
from collections.abc import Iterable

from mcp_switchyard import headers as codec
from mcp_switchyard.catalog.entries import Entry
from mcp_switchyard.config.settings import HeadersMode
from mcp_switchyard.headers import PARAM_PREFIX, Binding
from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind, quote
from mcp_switchyard.routing.conditions import no_header_form
from mcp_switchyard.telemetry.metrics import Metrics

VERSION, METHOD, NAME = "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"
_PASSED = re.compile(f"{PARAM_PREFIX}|(traceparent|tracestate|baggage)$", re.IGNORECASE)
_NONE: list[str] = []


class HeaderChecks:
    def __init__(self, mode: HeadersMode, metrics: Metrics) -> None:
        self._mode = mode
        self._count = metrics.header_checks.add

    def verdict(self, header: str, value: object, context: Context) -> str | None:
        """None if there is nothing to say: no value and no header."""
        sent = context.headers.getall(header, _NONE)
        if not sent:
            if value is None:
                return None
            return "missing" if context.headers_required and self._mode != "synthesize" else "synthesized"
        if len(sent) > 1:
            return "mismatched"
        if header is METHOD or header is VERSION:  # these have no base64 form
            return "valid" if sent[0].strip(" \t") == value else "mismatched"
        return "valid" if codec.compare(sent[0].strip(" \t"), value) else "mismatched"

    def is_refused(self, verdict: str | None) -> bool:
        return (verdict == "missing" and self._mode == "validate") or (
            verdict == "mismatched" and self._mode != "observe"
        )

    def check(self, header: str, value: object, context: Context) -> None:
        self.settle(header, self.verdict(header, value, context), context)

    def settle(self, header: str, verdict: str | None, context: Context) -> None:
        """Counts the verdict, and raises if the mode refuses it."""
        if verdict is not None:
            self._count(header, verdict)
            if verdict != "valid" and self.is_refused(verdict):
                raise _refusal(header, verdict, context)

    def verdicts(
        self, bindings: Iterable[Binding], arguments: Arguments, context: Context
    ) -> dict[str, str | None]:
        found = {}
        for binding in bindings:
            value = arguments.at(binding.path)
            verdict = self.verdict(binding.header, value, context)
            if verdict == "missing" and binding.type is None:
                verdict = "synthesized"  # the client was not shown this annotation
            found[binding.header] = verdict
            is_settled = verdict in ("valid", None) or (verdict == "mismatched" and self.is_refused(verdict))
            if not is_settled and value is not None and codec.to_text(value) is None:
                raise no_header_form(binding.path)
        return found

    def refuse_contradictions(
        self, bindings: Iterable[Binding], arguments: Arguments, context: Context
    ) -> None:
        for header, verdict in self.verdicts(bindings, arguments, context).items():
            if verdict == "mismatched" and self.is_refused(verdict):
                self.settle(header, verdict, context)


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


def derive(name: str | None, bindings: Iterable[Binding], arguments: Arguments, limit: int) -> dict[str, str]:
    """The `Mcp-Name` and `Mcp-Param-*` headers for an upstream that knows the tool by these."""
    derived = {} if name is None else {NAME: codec.encode(name) or ""}
    for binding in bindings:
        if (value := arguments.at(binding.path)) is not None:
            if (encoded := codec.encode(value)) is None:
                raise no_header_form(binding.path)
            derived[binding.header] = encoded
    for header, value in derived.items():
        if len(value) > limit:
            message = f"The value for the header {quote(header)} is longer than limits.header, {limit} bytes"
            raise Failure(Kind.INVALID_PARAMS, message, "Send a shorter value.")
    return derived


def as_lines(headers: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])


def passed_on(context: Context, derived: dict[str, str], entries: Iterable[Entry | None]) -> str:
    """The client's trace context, and each of its `Mcp-Param-*` that none of these definitions binds."""
    lines = ""
    for header, value in context.headers.items():
        if header not in derived and _PASSED.match(header):
            lowered = header.lower()
            if lowered == "baggage" or not (
                context.span if lowered[0] == "t" else _is_bound(lowered, entries)
            ):
                lines += f"{header}: {value}\r\n"
    return lines


def _is_bound(header: str, entries: Iterable[Entry | None]) -> bool:
    bound = (binding.header.lower() for entry in entries if entry for binding in entry.bindings)
    # CGI-style servers read an underscore as a hyphen.
    return any(each.replace("_", "-") == header.replace("_", "-") for each in bound)
