"""Reading values out of a request so that no upstream can read them differently."""

from msgspec import Raw

from mcp_switchyard.protocol import json
from mcp_switchyard.protocol.errors import Failure, Kind, quote

_NULL = Raw(b"null")


def case_variant(key: str) -> Failure:
    message = f"A key differs only in case from {quote(key)}, and servers disagree on which of them counts"
    return Failure(Kind.INVALID_PARAMS, message, f"Send the key once, spelt {quote(key)}.")


class Arguments:
    """An object, opened only along the paths that are read."""

    __slots__ = ("_children", "_folded", "_members", "_name", "_raw")

    def __init__(self, raw: Raw | None, name: str = "arguments") -> None:
        self._raw = None if raw == _NULL else raw
        self._name = name
        self._members: json.Members | None = None
        self._children: dict[str, Arguments] = {}

    def at(self, path: tuple[str, ...]) -> object:
        """The value at `path`. None if it is absent or null."""
        if self._raw is None:
            return None
        members = self._members
        if members is None:
            members = self._open(self._raw)
        key = path[0]
        raw = members.get(key)
        if self._folded.count(json.fold(key)) > (raw is not None):
            raise case_variant(key)
        if len(path) == 1:
            return json.parse(raw)
        if key not in self._children:
            self._children[key] = Arguments(raw, key)
        return self._children[key].at(path[1:])

    def collapsed(self) -> Raw | None:
        """The object with only the last of any repeated key on a path that was read. None if none was."""
        if self._members is None:
            return None
        for key, child in self._children.items():
            if (raw := child.collapsed()) is not None:
                self._members[key] = raw
        return json.raw(self._members)

    def _open(self, raw: Raw) -> json.Members:
        members = self._members = json.members_or_none(raw)
        if members is None:  # some servers would parse a string here, and find what no rule saw
            message = f"{quote(self._name)} is not an object with readable keys"
            raise Failure(Kind.INVALID_PARAMS, message, "Send it as a JSON object.")
        self._folded = json.fold("\0".join(members)).split("\0")
        return members
