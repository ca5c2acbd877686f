"""The list of commands."""

import re
from importlib import metadata
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from secagg._util.checks import DIGITS, shown
from secagg.cli import audit, changes, check, local, orders, roster, serve, setup, site, status
from secagg.cli.common import reported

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


class _Command(TyperCommand):
    """Refuses a whole number that is too long to be a count, whichever option it is given to."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for word in args:
            if re.fullmatch(rf"(--[\w-]+=)?[-+]?\d{{{DIGITS + 1},}}", word):
                ctx.fail(f"{shown(word)} has more than {DIGITS} digits, which is the limit")
        return super().parse_args(ctx, args)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"secagg {metadata.version('secagg')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """The options that come before a command."""


for command in (
    *(local.aggregate, setup.init, setup.identity, check.check),
    *(roster.create, roster.add, roster.remove, changes.accept, changes.force),
    *(site.submit, site.fetch, site.evaluate, status.status),
    *(orders.pause, orders.resume, orders.rollback, audit.verify, audit.report),
):
    app.command(cls=_Command)(reported(command))
for service in (serve.aggregator, serve.key_holder):
    services.command(cls=_Command)(reported(service))
app.add_typer(services, name="serve")
