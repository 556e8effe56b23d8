"""Which of a desktop client's values may be a secret. A value is trusted only if it reads as plain words."""

import re

_NAME = r"token|secret|passw|pwd|key|credential|auth|cookie|dsn|(?<![a-z])(?:pat|pass|pw|pin)(?![a-z])"
_NAMES_SECRET = re.compile(_NAME, re.IGNORECASE)
_HOLDS_SECRET = re.compile(
    rf"""(?:{_NAME})[\w"'-]{{0,30}}\s*[:=]  # a setting or a header of its own
    | ://[^/\s]{{0,500}}@ | ://\S{{0,2000}}\?  # a URL with a login or a query
    | \bbearer\s | \b(?:sk|gh[pousr]|xox\w|glpat)[_-]\w""",
    re.IGNORECASE | re.VERBOSE,
)
_PATH = re.compile(r"(?:~|\.\.?|[A-Z]:|/[A-Z]?[a-z]+)[/\\][^=]*")
_RUN = re.compile(r"[A-Za-z0-9]{5,}")
_WORD = re.compile(r"[a-z]{0,22}(?:[A-Z]{1,5}[a-z]{2,16}){0,4}[A-Z]{0,16}\d{0,4}|\d{1,8}")


def names_secret(name: str) -> bool:
    return bool(_NAMES_SECRET.search(name))


def may_hold_secret(value: str) -> bool:
    if _PATH.fullmatch(value):
        return False
    return bool(_HOLDS_SECRET.search(value)) or not all(map(_WORD.fullmatch, _RUN.findall(value)))
