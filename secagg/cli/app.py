"""The list of commands."""

from collections.abc import Callable

import typer

from secagg._util.remedies import Spelling
from secagg.cli import local, serve, setup, site
from secagg.cli.common import flags, reported
from secagg.federation.file import FILE_KEYS

app = typer.Typer(
    help="Secure and robust aggregation for federated learning. Start with: secagg init trial",
    epilog="Exit codes: 0 done, 2 wrong usage or settings, 3 a message or file was refused, "
    "4 the round failed or closed, 5 a file cannot be read or written, 6 a service is unreachable.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks print local variables, such as keys
    rich_markup_mode=None,
)
services = typer.Typer(
    help="Run one of the two services.", no_args_is_help=True, rich_markup_mode=None
)


# Each command, and how its user sets the options that an error may name.
_COMMANDS: dict[Callable[..., None], Spelling] = {
    local.aggregate: local.AGGREGATE_FLAGS,
    setup.init: flags("rule"),
    setup.identity: {},
    local.check: FILE_KEYS | flags("reference"),
    site.submit: FILE_KEYS | flags("clip", "degree", "threads"),
    site.fetch: FILE_KEYS,
    site.status: FILE_KEYS,
}
for command, spelling in _COMMANDS.items():
    app.command()(reported(command, spelling))
for service in (serve.aggregator, serve.key_holder):
    services.command()(reported(service, FILE_KEYS | flags("threads")))
app.add_typer(services, name="serve")
