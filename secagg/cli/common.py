"""What the commands share: connecting, output and exit codes."""

import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from secagg import errors
from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg._util.remedies import Spelling
from secagg._util.wording import worded
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.site.agreement import FileVersions
from secagg.net.site.consent import consent_of
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.roles import Parameters
from secagg.weights import Weights, parts, spare
from secagg.weights.names import counterparts, some
from secagg.wire.identity import Identity

_EXIT_CODES = {
    errors.MessageError: 3,
    errors.RoundError: 4,
    errors.StorageError: 5,
    errors.UnreachableError: 6,
    errors.BudgetError: 7,
}


def load_identity(path: Path) -> Identity:
    return Identity.load(path, environment_passphrase())


def connected(
    federation_file: Path, identity: Path, patience: float, state: Path | None = None
) -> closing[RemoteAggregator]:
    """Its `status` accepts a proposed file, so a command that only looks uses `routes.status`."""
    party, file = load_identity(identity), Watched(Federation.load(federation_file))
    files = FileVersions(file, consent_of(file, party, state))
    return closing(RemoteAggregator(files, party, patience, state))


def warn(text: object, *where: object) -> None:
    print(f"secagg: warning: {text}", file=sys.stderr)


def update_in(path: Path, model: Weights, parameters: Parameters, reference: Weights) -> Any:
    """Return the federation's tensors from a model file, and warn of any others in it.

    The round's `reference` stands in for the tied and untrained tensors that the file leaves out.
    """
    layout = parameters.layout
    update = parts.part_of(model, layout, reference=reference, spoils=bool(parameters.noise))
    if rest := sorted(spare.essential(model, set(counterparts(layout, model).values()))):
        warn(as_text(f"the federation's model lacks {some(rest)} of {path}"))
    return update


def spelling_of(command: Callable[..., None]) -> Spelling:
    """Return how a command's user sets each option that an error may name as a remedy."""
    flags = {name: f"--{name.replace('_', '-')}" for name in inspect.signature(command).parameters}
    # `aggregate` has no federation file, and takes its output's form from --reference.
    others = FILE_KEYS if "federation_file" in flags else {"like": flags.get("reference")}
    return {name: text for name, text in {**ENVIRONMENT, **others, **flags}.items() if text}


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the library's errors and warnings into one line each, and an exit code."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            try:
                command(**options)
            except errors.SecAggError as error:
                code = next((c for kind, c in _EXIT_CODES.items() if isinstance(error, kind)), 2)
                message = worded(error, spelling_of(command))
                if options.get("as_json"):
                    print_json({"error": message, "exit_code": code})
                print(f"secagg: {message}", file=sys.stderr)
                raise typer.Exit(code) from None

    return run


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def as_text(value: object) -> str:
    """Format a value for the terminal. Control characters, which a peer may send, are escaped."""
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(as_text(cell)) for cell in row))  # a name is never markup
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
