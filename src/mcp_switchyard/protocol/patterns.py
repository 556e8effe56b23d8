"""Text with `*` and `?`, and URI templates."""

import fnmatch
import posixpath
import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

Matcher = Callable[[str], object]

_WILDCARD = re.compile(r"[*?]")
_URI = re.compile(r"((?:[^:/]*:(?://[^/]*)?)?)(.*)", re.DOTALL)
_EXPRESSION = re.compile(r"\{[^{}]*\}")


def is_exact(pattern: str) -> bool:
    return not _WILDCARD.search(pattern)


def literal_prefix(pattern: str) -> str:
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def compile_patterns(patterns: Iterable[str]) -> Matcher:
    """Whether text matches any of the patterns. fnmatch's expressions do not backtrack."""
    patterns = tuple(patterns)
    if all(map(is_exact, patterns)):
        return frozenset(patterns).__contains__
    return re.compile("|".join(fnmatch.translate(pattern.replace("[", "[[]")) for pattern in patterns)).match


def compile_template(template: str) -> Matcher:
    """Whether a URI could be an expansion of the template. Its server decides what the variables may hold."""
    literals = (re.sub(r"[*?[]", r"[\g<0>]", literal) for literal in _EXPRESSION.split(template))
    return re.compile(fnmatch.translate("*".join(literals))).match


def normal_uri(uri: str) -> str:
    """What a lenient server would take a URI for."""
    start, path = _URI.fullmatch(unquote(uri).replace("\\", "/")).groups()  # type: ignore[union-attr]
    ending = "/" if path.endswith("/") else ""
    return start.lower() + (posixpath.normpath(re.sub("/+", "/", path)).rstrip("/") + ending if path else "")


def specificity(template: str) -> int:
    return len(_EXPRESSION.sub("", template))
