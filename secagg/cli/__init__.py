"""The `secagg` command."""

import io
import sys

from secagg._util import extras
from secagg.cli import signals
from secagg.errors import SecAggError


def main() -> None:
    try:
        extras.require("cli", "rich", "typer", "httpx", "prometheus_client", "starlette", "uvicorn")
    except SecAggError as error:
        sys.exit(f"secagg: {error}")
    from secagg.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not cover a site's name
        sys.stdout.reconfigure(errors="backslashreplace")
    signals.install()
    app(prog_name="secagg")
