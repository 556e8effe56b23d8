"""Text with `*` and `?`, and URI templates."""

import fnmatch
import re
from collections.abc import Callable, Iterable

Matcher = Callable[[str], object]

_WILDCARD = re.compile(r"[*?]")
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


def specificity(template: str) -> int:
    return len(_EXPRESSION.sub("", template))
