"""The list of commands."""

import typer

from secagg.cli import local, serve, setup, site
from secagg.cli.common import reported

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

for command in (
    local.aggregate,
    setup.init,
    setup.identity,
    local.check,
    site.submit,
    site.fetch,
    site.status,
):
    app.command()(reported(command))
for service in (serve.aggregator, serve.key_holder):
    services.command()(reported(service))
app.add_typer(services, name="serve")
