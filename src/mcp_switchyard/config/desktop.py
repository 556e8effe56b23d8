"""From a desktop client's list of servers to a configuration."""

import itertools
import re
import shlex
from pathlib import Path
from typing import Any

import msgspec

from mcp_switchyard.config.files import ConfigError, read_json
from mcp_switchyard.config.secrecy import may_hold_secret, names_secret

_REFERENCE = re.compile(r"\$\{([^}]*)\}")
_COMMAND_LINE = re.compile(r"[^/\\\s]+\s|/.* -")  # not a program whose path has a space in it

Scalar = str | int | float | bool


class _Server(msgspec.Struct, rename="camel"):
    command: str | None = None
    args: list[Scalar] | None = None
    env: dict[str, Scalar | None] | None = None
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = None
    http_url: str | None = None
    headers: dict[str, Scalar | None] | None = None
    disabled: bool = False
    enabled: bool = True


_READ = {*_Server.__struct_encode_fields__, "type", "transport", "transportType"}


class Imported:
    def __init__(self, path: Path) -> None:
        self.upstreams: dict[str, dict[str, Any]] = {}
        self.variables: dict[str, str] = {}  # those to set, and what each was
        self.notes: list[str] = []
        self._path = path
        servers = _servers(path)
        for title, described in servers.items():
            try:
                server = msgspec.convert(described, _Server)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{path}: the server {title!r} cannot be read: {error}") from None
            if server.disabled or not server.enabled:
                self.notes.append(f"{title!r} is disabled, so it was left out")
                continue
            if ignored := sorted(described.keys() - _READ):
                self.notes.append(f"{title!r} has settings that were left out: {', '.join(ignored)}")
            slug = re.sub(r"[^a-z0-9]+", "_", title.lower()).strip("_")[:40]
            name = _unique(slug or "server", self.upstreams)
            prefix = {"prefix": f"{name}_"} if len(servers) > 1 else {}
            self.upstreams[name] = self._upstream(name, server) | prefix | {"sessions": "shared"}
        if not self.upstreams:
            raise ConfigError(f"{path}: it has no server that is enabled.")

    def _upstream(self, name: str, server: _Server) -> dict[str, Any]:
        if url := server.url or server.server_url or server.http_url:
            upstream = {"url": self._value(url.strip(), f"{name}_URL", f"the URL of {name}", False)}
            headers = {
                key: self._header(name, key, _text(value))
                for key, value in (server.headers or {}).items()
                if value is not None
            }
            return upstream | ({"headers": headers} if headers else {})
        if not server.command:
            raise ConfigError(f"{self._path}: the server {name!r} has neither `command` nor `url`.")
        if server.env_file:
            self.notes.append(f"{name} has an envFile: add its variables under `env`")
        words = [server.command.strip(), *map(_text, server.args or ())]
        if len(words) == 1 and _COMMAND_LINE.match(words[0]):
            try:
                words = shlex.split(words[0])
            except ValueError:
                raise ConfigError(f"{self._path}: the command of {name!r} has an open quote.") from None
        command = self._arguments(name, words)
        env = {
            key: self._value(_text(value), f"{name}_{key}", f"{key} of {name}", names_secret(key))
            for key, value in (server.env or {}).items()
            if value is not None
        }
        return {
            "command": command,
            **({"env": env} if env else {}),
            **({"cwd": self._references(server.cwd)} if server.cwd else {}),
        }

    def _arguments(self, name: str, words: list[str]) -> list[str]:
        arguments = [self._value(words[0], f"{name}_COMMAND", f"the command of {name}", False)]
        for position, word in enumerate(words[1:], 1):
            option, equals, value = word.partition("=") if re.match(r"[\w-]+=", word) else ("", "", word)
            label = option or (words[position - 1] if words[position - 1].startswith("-") else "")
            is_secret = names_secret(label) and not value.startswith("-")
            variable = f"{name}_{label.strip('-')}" if is_secret else f"{name}_ARG{position}"
            what = f"argument {position} of {name}"
            arguments.append(option + equals + self._value(value, variable, what, is_secret))
        return arguments

    def _header(self, name: str, header: str, value: str) -> str:
        scheme, _, token = " ".join(value.split()).partition(" ")
        if scheme.lower() in ("bearer", "basic") and token:
            what = f"the token of {name}, without the word {scheme}"
            return f"{scheme} " + self._value(token, f"{name}_TOKEN", what, True)
        return self._value(value, f"{name}_{header}", f"the header {header} of {name}", names_secret(header))

    def _value(self, text: str, variable: str, what: str, is_secret: bool) -> str:
        literal = _REFERENCE.sub(lambda reference: reference[1].partition(":-")[2], text)  # with defaults
        is_given = literal and (":-" in text or not _REFERENCE.search(text))
        if not (may_hold_secret(literal) or (is_secret and is_given)):
            return self._references(text)
        variable = _unique(_variable(variable), self.variables)
        self.variables[variable] = what
        return f"${{{variable}}}"

    def _references(self, text: str) -> str:
        """An editor's own kinds of reference become variables."""

        def translated(reference: re.Match[str]) -> str:
            inside = reference[1]
            if inside == "workspaceFolder" and self._path.absolute().parent.name in (".vscode", ".cursor"):
                return str(self._path.absolute().parent.parent)
            if inside == "userHome":
                return "${HOME}"
            if re.fullmatch(r"\w+:-.*", inside):
                return reference[0]
            name = inside.removeprefix("env:")
            if not name.isidentifier() or name == "workspaceFolder":
                name = _variable(name.removeprefix("input:"))
            self.variables.setdefault(name, f"what the file calls {reference[0]}")
            return f"${{{name}}}"

        return _REFERENCE.sub(translated, text)


def _servers(path: Path) -> dict[str, Any]:
    document = read_json(path)
    for place in (document, document.get("mcp")) if isinstance(document, dict) else ():
        for key in ("mcpServers", "servers"):
            if isinstance(place, dict) and isinstance(servers := place.get(key), dict):
                return servers
    raise ConfigError(f"{path}: it has no object `mcpServers` or `servers`.")


def _text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _variable(text: str) -> str:
    return re.sub(r"^(?=\d)", "_", re.sub(r"[^A-Z0-9]+", "_", text.upper()))


def _unique(name: str, taken: dict[str, Any]) -> str:
    numbered = (f"{name}_{n}" for n in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
