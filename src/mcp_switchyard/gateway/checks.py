"""Checking a client's `Mcp-*` headers against its body."""

from multidict import istr

from mcp_switchyard import headers as codec
from mcp_switchyard.catalog.entries import Entry
from mcp_switchyard.config.settings import HeadersMode
from mcp_switchyard.gateway.derived import Mirrored, mirror
from mcp_switchyard.protocol.arguments import Arguments
from mcp_switchyard.protocol.context import Context
from mcp_switchyard.protocol.errors import Failure, Kind
from mcp_switchyard.telemetry.metrics import Metrics

VERSION, METHOD, NAME = istr("MCP-Protocol-Version"), istr("Mcp-Method"), istr("Mcp-Name")
_REFUSED = {"validate": ("missing", "mismatched"), "synthesize": ("mismatched",), "observe": ()}
_NONE: list[str] = []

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
        if "mismatched" in self.refused:
            self.settle([each for each in verdicts if each[1] == "mismatched"], context)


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
