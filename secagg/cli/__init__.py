"""The `secagg` command."""

import sys

from secagg import _extras
from secagg.errors import SecAggError


def main() -> None:
    try:
        _extras.require("cli", "rich", "typer", "httpx", "starlette", "uvicorn")
    except SecAggError as error:
        sys.exit(f"secagg: {error}")
    from secagg.cli.app import app

    app(prog_name="secagg")
