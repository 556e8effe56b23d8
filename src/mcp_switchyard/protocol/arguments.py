"""Reading values out of a request so that no upstream can read them differently."""

from msgspec import Raw, Struct

from mcp_switchyard.protocol import json
from mcp_switchyard.protocol.errors import Failure, Kind, quote

_NULL = Raw(b"null")


def case_variant(key: str) -> Failure:
    message = f"A key differs only in case from {quote(key)}, and servers disagree on which of them counts"
    return Failure(Kind.INVALID_PARAMS, message, f"Send the key once, spelt {quote(key)}.")


class Arguments(Struct, eq=False):
    """An object, opened only along the paths that are read."""

    raw: Raw | None
    _name: str = "arguments"
    _members: json.Members | None = None
    _folded: list[str] | None = None  # its keys
    _values: dict[tuple[str, ...], object] = {}
    _children: dict[str, "Arguments"] = {}

    def at(self, path: tuple[str, ...]) -> object:
        """The value at `path`. None if it is absent or null."""
        if path not in self._values:
            key, rest = path[0], path[1:]
            self._values[path] = self.child(key).at(rest) if rest else json.parse(self._member(key))
        return self._values[path]

    def child(self, key: str) -> "Arguments":
        if key not in self._children:
            self._children[key] = Arguments(self._member(key), key)
        return self._children[key]

    def _member(self, key: str) -> Raw | None:
        members = self.open()
        if members is None:
            if self.raw is None or self.raw == _NULL:
                return None
            # Some servers would parse a string here, and find what no rule saw.
            message = f"{quote(self._name)} is not an object with readable keys"
            raise Failure(Kind.INVALID_PARAMS, message, "Send it as a JSON object.")
        folded = self._folded = self._folded or json.fold("\0".join(members)).split("\0")
        raw = members.get(key)
        if folded.count(json.fold(key)) > (raw is not None):
            raise case_variant(key)
        return raw

    def collapsed(self) -> Raw | None:
        """The object with only the last of any repeated key on a path that was read. None if none was."""
        if self._members is None:
            return None
        for key, child in self._children.items():
            if (raw := child.collapsed()) is not None:
                self._members[key] = raw
        return json.raw(self._members)

    def open(self) -> json.Members | None:
        """None unless it is an object."""
        if self._members is None and self.raw is not None:
            self._members = json.members_or_none(self.raw)
        return self._members
