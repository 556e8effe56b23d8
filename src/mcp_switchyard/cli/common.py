"""What the commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from multidict import CIMultiDict

Command = TypeVar("Command", bound=Callable[..., Any])
FILE = click.Path(path_type=Path)


def config_option(*, required: bool = True) -> Callable[[Command], Command]:
    help = "The YAML configuration."
    return click.option(
        "-c",
        "--config",
        type=FILE,
        required=required,
        envvar="SWITCHYARD_CONFIG",
        show_envvar=True,
        help=help,
    )


header_option = click.option(
    "-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="A client's header."
)


class Commands(click.Group):
    """Bad input ends with status 2. Status 1 is for a finding, such as a difference."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            from mcp_switchyard.config import ConfigError

            if not isinstance(error, ConfigError):
                raise
            for line in str(error).splitlines():
                say(f"error: {line}", err=True)
            ctx.exit(2)


def as_text(text: str) -> str:
    """An upstream's words must not steer the terminal, nor hide anything from their reader."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def counted(count: int, plural: str) -> str:
    return f"{count} {plural.removesuffix('s') if count == 1 else plural}"


def say(line: str = "", *, err: bool = False, **style: Any) -> None:
    click.secho(as_text(line), err=err, **style)


def parse_headers(lines: Iterable[str]) -> "CIMultiDict[str]":
    from multidict import CIMultiDict

    from mcp_switchyard.headers.bindings import TOKEN

    headers: CIMultiDict[str] = CIMultiDict()
    for line in lines:
        name, colon, value = (part.strip() for part in line.partition(":"))
        if not (colon and TOKEN.fullmatch(name) and value.isprintable()):
            raise click.BadParameter("write it as 'Name: value'", param_hint="--header")
        headers.add(name, value)
    return headers


def quiet_logs() -> None:
    """What a command finds goes in its own output."""
    from mcp_switchyard.config.settings import Log
    from mcp_switchyard.telemetry import log

    log.configure(Log(level="error", format="text"))
