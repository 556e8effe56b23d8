"""A changelog, for a terminal, as JSON, or as Markdown."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from mcp_switchyard.catalog import diff
from mcp_switchyard.catalog.lock import Tools
from mcp_switchyard.cli.common import counted

Changes = list[tuple[str, diff.ToolChange]]
"""Each with its upstream, which is "" where a single server was compared."""

_WORDS = {"wording": "wording only", "unknown": "may be breaking"}


def between(old: Mapping[str, Tools], new: Mapping[str, Tools]) -> Changes:
    names = sorted({*old, *new})
    return [
        (name, change)
        for name in names
        for change in diff.compare_lists(old.get(name, {}), new.get(name, {}))
    ]


def _said(severity: str) -> str:
    return _WORDS.get(severity, severity)


def _what(change: diff.ToolChange) -> str:
    count = len(change.fields)
    action = f"{counted(count, 'fields')} changed" if count else change.action
    return f"{action} ({_said(change.severity)})"


def _summary(changes: Changes) -> str:
    counts = Counter(change.severity for _, change in changes)
    parts = ", ".join(f"{counts[each]} {_said(each)}" for each in reversed(diff.SEVERITIES) if counts[each])
    return f"Tools that differ: {parts}." if changes else "No differences."


def _value(value: Any) -> str:
    return "" if value is UNSET else json.dumps(value, ensure_ascii=False, sort_keys=True)


def as_terminal(changes: Changes) -> Iterator[str]:
    for upstream, change in changes:
        yield f"{upstream}{': ' * bool(upstream)}{change.tool}: {_what(change)}"
        for field in change.fields:
            yield f"  {field.action} {'/'.join(field.path)} ({_said(field.severity)})"
            for sign, value in (("-", field.previous), ("+", field.new)):
                if value is not UNSET:
                    yield f"    {sign} {_value(value)}"
    yield _summary(changes)


def _code(text: str) -> str:
    """Nothing inside a code span is markup, except for a table's bar."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    text = text.replace("|", "\\|")
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`" if text else ""


def as_markdown(changes: Changes) -> Iterator[str]:
    yield _summary(changes)
    for upstream, change in changes:
        of = f" of {_code(upstream)}" if upstream else ""
        yield from ("", f"### {_code(change.tool)}{of}: {_what(change)}")
        if change.fields:
            yield from ("", "| Field | Change | Previous | New |", "|---|---|---|---|")
        for field in change.fields:
            values = " | ".join(_code(_value(value)) for value in (field.previous, field.new))
            yield f"| {_code('/'.join(field.path))} | {field.action}, {_said(field.severity)} | {values} |"


def as_json(changes: Changes) -> str:
    entries = [{"upstream": upstream or None, **msgspec.to_builtins(change)} for upstream, change in changes]
    return json.dumps({"changes": entries}, indent=2)
