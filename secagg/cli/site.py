"""Commands that call the aggregator."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from secagg.cli.common import (
    AsJson,
    Clip,
    FederationFile,
    IdentityFile,
    Output,
    State,
    Threads,
    as_text,
    load_identity,
    print_json,
    print_table,
    progress_bar,
    update_in,
)
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation import modelfile, pretrained
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.weights import Weights

if TYPE_CHECKING:
    from secagg.net.remote_aggregator import RemoteAggregator

Patience = Annotated[float, typer.Option(help="Seconds to keep trying a silent aggregator.")]


def _connect(
    federation_file: Path,
    identity: Path,
    patience: float,
    threads: int | None = None,
    state: Path | None = None,
) -> "closing[RemoteAggregator]":
    from secagg.net.remote_aggregator import RemoteAggregator  # the other commands need no HTTP

    party, file = load_identity(identity), Watched(Federation.load(federation_file))
    return closing(RemoteAggregator(file, party, patience, threads, state))


def submit(
    federation_file: FederationFile,
    model: Annotated[Path, typer.Argument(help="This site's trained model.")],
    identity: IdentityFile,
    degree: Annotated[
        int | None, typer.Option(help="The sample count, if the round asks for it.")
    ] = None,
    round_number: Annotated[
        int | None,
        typer.Option("--round", help="Send only to this round, the one that was trained for."),
    ] = None,
    clip: Clip = False,
    patience: Patience = 60,
    threads: Threads = None,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Encrypt a model and send it to the open round."""
    from secagg.net import sending

    update = modelfile.read(model)
    with _connect(federation_file, identity, patience, threads, state) as aggregator:
        aggregator.own_name()  # a stranger is told so first
        status = aggregator.settled()
        if round_number in range(1, status["ended"] + 1):
            raise RoundError(f"round {round_number} has closed. {_summary(status)}")
        if status["phase"] != "open" or round_number not in (None, status["round"]):
            raise RoundError(f"there is no such round to send to. {_summary(status)}")
        seat = aggregator.join(status)
        update = update_in(model, update, seat.client.layout)
        with progress_bar() as bar:
            task = bar.add_task("uploading")

            def show(sent: int, total: int) -> None:
                bar.update(task, completed=sent, total=total)

            accepted = sending.submit(aggregator, seat, update, degree, clip, show, FILE_KEYS)
    if not accepted:
        raise RoundError(f"round {seat.number} closed first; fetch its result and train again")
    if as_json:
        return print_json({"round": seat.number, "accepted": True})
    if seat.sits_out(degree):
        return print(f"This site's degree is 0, so round {seat.number} goes on without it.")
    print(f"Round {seat.number} has this site's update.")


def fetch(
    federation_file: FederationFile,
    identity: IdentityFile,
    output: Output,
    after: Annotated[
        int,
        typer.Option(
            help="First wait for the result of this round. Failed rounds have numbers too."
        ),
    ] = 0,
    patience: Patience = 60,
    as_json: AsJson = False,
    upcoming: Annotated[
        bool,
        typer.Option(
            "--next",
            help="Wait for a round that this site has not sent to, write its model, and print only "
            "its number. The exit code is 4 once the federation has finished.",
        ),
    ] = False,
    final: Annotated[
        bool, typer.Option("--final", help="First wait until the federation has finished.")
    ] = False,
    state: State = None,
    like: Annotated[
        Path | None,
        typer.Option(
            help="A model whose metadata, nesting, or shards and config the output takes.",
            show_default="for a folder, its own model or the first model",
        ),
    ] = None,
) -> None:
    """Write the latest model, once it is verified as a signed result, or else as announced."""
    if like is None:
        first = Federation.load(federation_file).model
        like = next(filter(pretrained.holds_model, (output, first)), None)
        if output.suffix == first.suffix == ".ckpt" and first.exists():
            like = first
        elif output.suffix == ".ckpt":
            warnings.warn(f"{output} will be a bare state; for Lightning, add --like", stacklevel=1)
    elif not like.exists():
        raise StorageError(f"{like} does not exist")
    modelfile.require_writable(output, like)  # now, and not after the wait
    if bool(after) + upcoming + final > 1:
        raise UsageError("give only one of --after, --next and --final")
    with _connect(federation_file, identity, patience, state=state) as aggregator:
        if not upcoming:
            number, model = _result(aggregator, after, final)
        elif seat := aggregator.next_seat(0, in_steps=True):
            number, model = seat.number, seat.model
        else:
            raise RoundError(_summary(aggregator.status()))
        status = aggregator.status()
    modelfile.write(output, model, like)
    if as_json:
        return print_json({"round": number, "output": str(output)})
    what = f"the result of round {number}" if number else "the first model"
    more = "" if status["phase"] == "finished" else " The federation has not finished."
    print(number if upcoming else f"Wrote {what} to {output}.{more}")


def _result(aggregator: "RemoteAggregator", after: int, final: bool) -> tuple[int, Weights]:
    status = aggregator.wait(
        lambda now: (now["ended"] >= after and not final) or now["phase"] == "finished"
    )
    if status["model"] < after:
        records = aggregator.records(after)
        reason = records[0]["reason"] if records else "it never opened"
        raise RoundError(
            f"round {after} has no result: {as_text(reason)}. To go on whatever becomes of a "
            "round, use --next and --final"
        )
    return aggregator.latest()


def _summary(status: dict[str, Any]) -> str:
    if status["phase"] == "finished":
        return f"The federation has finished, with {status['released']} results."
    if status["round"] is None:
        return as_text(f"Round {status['ended'] + 1} has not opened yet. {status['problem'] or ''}")
    left = f" for {status['seconds_left']:,} more seconds" if status["phase"] == "open" else ""
    sent = ", ".join(status["sent"]) or "nobody yet"
    return as_text(f"Round {status['round']} is {status['phase']}{left}. Sent: {sent}.")


def status(
    federation_file: FederationFile,
    identity: IdentityFile,
    last: Annotated[int, typer.Option(min=0, help="How many ended rounds to show.")] = 5,
    patience: Patience = 5,
    as_json: AsJson = False,
) -> None:
    """Show the open round, and what became of each site's update in the last ones."""
    with _connect(federation_file, identity, patience) as aggregator:
        now = aggregator.status()
        records = aggregator.records(now["ended"] - last + 1)
    if as_json:
        return print_json(now | {"records": records})
    for record in records:
        title = f"Round {record['round']} {record['outcome']} at {record['ended']}."
        warning = f"Warning: {record['warning']}" if record.get("warning") else ""
        print(as_text(f"{title} {record['reason'] or warning}"))
        sites, keys = record["sites"], ["outcome", "coefficient", "reason"]
        if not any("coefficient" in site for site in sites):  # only the servers are told these
            keys.remove("coefficient")
        print_table(["site", *keys], ([site[key] for key in ("name", *keys)] for site in sites))
        print()
    for problem in now.get("health", ()):
        print(as_text(f"Unhealthy: {problem}"))
    print(_summary(now))
