"""The list of commands."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from secagg._util.remedies import Spelling
from secagg.cli import audit, check, local, orders, serve, setup, site, status
from secagg.cli.common import flags, reported
from secagg.federation.keys import FILE_KEYS

app = typer.Typer(
    help="Secure and robust aggregation for federated learning. Start with: secagg init trial",
    epilog="Exit codes: 0 done, 2 wrong usage or configuration, 3 a message or file was refused, "
    "4 the round failed or closed, 5 a file cannot be read or written, "
    "6 the aggregator is unreachable, 7 the privacy budget does not allow the round.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks print local variables, such as keys
    rich_markup_mode="markdown",  # with None, some releases print backslashes before brackets
)
services = typer.Typer(help="Run the aggregator or a key holder.", no_args_is_help=True)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"secagg {metadata.version('secagg')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """The options that come before a command."""


# Each command, and how its user sets the options that an error may name.
_COMMANDS: dict[Callable[..., None], Spelling] = {
    local.aggregate: local.AGGREGATE_FLAGS,
    setup.init: flags("rule", "key_holders", "colluding"),
    setup.identity: {},
    check.check: FILE_KEYS | flags("reference", "state"),
    site.submit: FILE_KEYS | flags("clip", "degree", "state", "threads"),
    site.fetch: FILE_KEYS | flags("like", "state"),
    site.evaluate: FILE_KEYS | flags("degree", "state"),
    status.status: FILE_KEYS | flags("state"),
    orders.pause: FILE_KEYS,
    orders.resume: FILE_KEYS,
    orders.rollback: FILE_KEYS,
    audit.verify: FILE_KEYS | flags("state"),
    audit.report: FILE_KEYS | flags("state"),
}
for command, spelling in _COMMANDS.items():
    app.command()(reported(command, spelling))
for service in (serve.aggregator, serve.key_holder):
    services.command()(reported(service, FILE_KEYS | flags("state", "threads")))
app.add_typer(services, name="serve")
