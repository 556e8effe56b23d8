"""`check`, `explain`, `import` and `config-schema`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_switchyard.cli.common import (
    FILE,
    as_text,
    config_option,
    counted,
    header_option,
    parse_headers,
    quiet_logs,
    say,
)

if TYPE_CHECKING:
    from mcp_switchyard.config import Config
    from mcp_switchyard.gateway.reports import Explanation
    from mcp_switchyard.protocol.context import Context

_ONLY_ADVICE = ("long_name", "unused_rule")


@click.command()
@config_option()
@click.option(
    "--listen", envvar="SWITCHYARD_LISTEN", show_envvar=True, metavar="HOST:PORT", help="As for `serve`."
)
@click.option("--probe", is_flag=True, help="Also reach each upstream, and report what it offers.")
@header_option
def check(config: Path, listen: str | None, probe: bool, headers: tuple[str, ...]) -> None:
    """Validate a configuration. With --probe, exit 1 if an upstream is down or a name cannot be served."""
    from mcp_switchyard.app import Context, Switchyard
    from mcp_switchyard.app.reloading import listener_context
    from mcp_switchyard.app.run import run
    from mcp_switchyard.config import load

    loaded = load(config, {"listen": listen} if listen else {})
    quiet_logs()
    Switchyard(loaded)  # which reads the lock, the handlers and the upstreams' certificates
    if loaded.settings.tls:
        listener_context(loaded.settings.tls)
    for warning in loaded.warnings:
        say(f"warning: {warning}", fg="yellow")
    upstreams, rules = (
        counted(len(loaded.settings.upstreams), "upstreams"),
        counted(len(loaded.settings.routes), "rules"),
    )
    say(f"{config} is valid: {upstreams}, {rules}")
    if probe and not run(_probe(loaded, Context(parse_headers(headers)))):
        raise SystemExit(1)


async def _probe(config: "Config", context: "Context") -> bool:
    from mcp_switchyard.app import survey
    from mcp_switchyard.gateway import inspection, validation
    from mcp_switchyard.protocol.errors import Failure, Kind
    from mcp_switchyard.protocol.methods import ListKind

    context.capabilities = survey.EVERY_CAPABILITY
    async with survey.surveying(config) as switchyard:
        tools = await survey.fetch(switchyard, ListKind.TOOLS, context)
        failures = {name: outcome for name, outcome in tools.items() if isinstance(outcome, Failure)}
        for kind in (None, ListKind.PROMPTS, ListKind.RESOURCES, ListKind.TEMPLATES):
            await survey.fetch(switchyard, kind, context, skipping=failures)
        for name, listing in tools.items():
            if not isinstance(listing, Failure):
                listing.is_personal = False  # whoever gave the credentials may see what they show
                for entry in listing.contents.entries.values():
                    if config.settings.schemas.validate_arguments and not entry.dropped:
                        validation.compiled(name, entry)
        status = switchyard.status()
        problems = [
            each for each in status.problems if not (each.kind == "list" and each.upstreams[0] in failures)
        ]
        problems += () if failures else inspection.unused_rules(switchyard.gateway)

    for upstream in status.upstreams:
        if failure := failures.get(upstream.name):
            advice = "Give a token with --header." if failure.kind.fault == "client" else failure.hint
            advice = "Check its `url` or `command`." if failure.kind is Kind.UPSTREAM_UNAVAILABLE else advice
            say(f"{upstream.name}: not listed. {failure.message}. {advice}", fg="red")
        else:
            counts = ", ".join(counted(count, member) for member, count in upstream.counts.items())
            say(f"{upstream.name}: {upstream.era}, {upstream.server or 'unnamed'}: {counts}")
    for problem in problems:
        where = f" ({', '.join(problem.upstreams)})" if problem.upstreams else ""
        colour = "yellow" if problem.kind in _ONLY_ADVICE else "red"
        say(
            f"{problem.kind.replace('_', ' ')}: {problem.name}{where}: {problem.reason}. {problem.fix}",
            fg=colour,
        )
    is_down = any(failure.kind.fault != "client" for failure in failures.values())
    return not is_down and all(problem.kind in _ONLY_ADVICE for problem in problems)


@click.command()
@config_option()
@click.argument("tool")
@click.option("--arguments", default="{}", metavar="JSON", help="The call's arguments.")
@click.option("--caller", metavar="C", help="A caller's name, or a token's claims as a JSON object.")
@header_option
def explain(config: Path, tool: str, arguments: str, caller: str | None, headers: tuple[str, ...]) -> None:
    """Show the rule, upstream and headers that a call would get. No tool runs. Exit 1 if it is refused."""
    from mcp_switchyard.app import Context, survey
    from mcp_switchyard.app.run import run
    from mcp_switchyard.config import load
    from mcp_switchyard.config.files import parse_json
    from mcp_switchyard.gateway import inspection

    loaded, parsed = load(config), parse_json(arguments, "--arguments")
    if not isinstance(parsed, dict):
        raise click.BadParameter("it must be a JSON object", param_hint="--arguments")
    try:
        context = Context(
            parse_headers(headers), caller=inspection.described_caller(caller) if caller else None
        )
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--caller") from None
    context.capabilities = survey.EVERY_CAPABILITY
    quiet_logs()

    async def ask() -> "Explanation":
        async with survey.surveying(loaded) as switchyard:
            return await inspection.explain(switchyard.gateway, tool, parsed, context)

    found = run(ask())
    weights = ", ".join(f"{name} {weight}" for name, weight in (found.weights or {}).items())
    rows = [
        ("tool", tool),
        ("rule", found.rule or "none"),
        ("upstream", found.upstream),
        ("weights", weights),
    ]
    rows += [("header", f"{name}: {value}") for name, value in found.headers.items()]
    rows += [*(("limit", limit) for limit in found.limits), ("refused", found.refusal), ("hint", found.hint)]
    for label, value in rows:
        if value:
            say(f"{label:9}{value}")
    if found.refusal:
        raise SystemExit(1)


@click.command("import")
@click.argument("file", type=FILE)
def import_(file: Path) -> None:
    """Print a configuration made from a desktop client's JSON. Secrets become variables."""
    import yaml

    from mcp_switchyard.config.desktop import Imported

    imported = Imported(file)
    notes = [*(f"Set {name} to {what}" for name, what in imported.variables.items()), *imported.notes]
    for note in notes:
        click.echo(f"# {as_text(note)}.")
    text = yaml.safe_dump({"upstreams": imported.upstreams}, sort_keys=False, allow_unicode=True, width=1000)
    click.echo(text.encode(), nl=False)


@click.command("config-schema")
def config_schema() -> None:
    """Print the JSON Schema of the configuration file."""
    from mcp_switchyard.config.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
