"""Commands that call the aggregator."""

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
    Threads,
    as_text,
    load_identity,
    print_json,
    print_table,
    progress_bar,
)
from secagg.errors import RoundError
from secagg.federation import modelfile
from secagg.federation.file import Federation

if TYPE_CHECKING:
    from secagg.net.remote_aggregator import RemoteAggregator

Patience = Annotated[float, typer.Option(help="Seconds to keep trying a silent aggregator.")]


def _connect(
    federation_file: Path, identity: Path, patience: float, threads: int | None = None
) -> "closing[RemoteAggregator]":
    from secagg.net.remote_aggregator import RemoteAggregator  # the other commands need no HTTP

    party = load_identity(identity)
    return closing(RemoteAggregator(Federation.load(federation_file), party, patience, threads))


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
) -> None:
    """Encrypt a model and send it to the open round."""
    update = modelfile.read(model)
    with _connect(federation_file, identity, patience, threads) as aggregator:
        aggregator.own_name()  # a stranger is told so first
        status = aggregator.settled()
        if status["phase"] != "open" or round_number not in (None, status["round"]):
            raise RoundError(f"there is no such round to send to. {_summary(status)}")
        seat = aggregator.join(status)
        with progress_bar() as bar:
            task = bar.add_task("uploading")

            def show(sent: int, total: int) -> None:
                bar.update(task, completed=sent, total=total)

            accepted = aggregator.submit(seat, update, degree, clip, show)
    if not accepted:
        raise RoundError(f"round {seat.number} closed first; fetch its result and train again")
    if as_json:
        return print_json({"round": seat.number, "accepted": True})
    print(f"Round {seat.number} has this site's update.")


def fetch(
    federation_file: FederationFile,
    identity: IdentityFile,
    output: Output,
    after: Annotated[int, typer.Option(help="First wait until this round has released.")] = 0,
    patience: Patience = 60,
    as_json: AsJson = False,
) -> None:
    """Write the latest model, once the key holder's signature on it is verified."""
    modelfile.format_of(output)
    with _connect(federation_file, identity, patience) as aggregator:
        status = aggregator.wait(lambda now: now["ended"] >= after or now["phase"] == "finished")
        if status["model"] < after:
            records = aggregator.records(after)
            reason = records[0]["reason"] if records else "it never opened"
            raise RoundError(f"round {after} has no result: {as_text(reason)}")
        number, model = aggregator.latest()
    modelfile.write(output, model)
    if as_json:
        return print_json({"round": number, "output": str(output)})
    print(f"Wrote {f'the result of round {number}' if number else 'the first model'} to {output}.")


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
        print(as_text(f"{title} {record['reason'] or ''}"))
        sites, keys = record["sites"], ["outcome", "coefficient", "reason"]
        if not any("coefficient" in site for site in sites):  # only the servers are told these
            keys.remove("coefficient")
        print_table(["site", *keys], ([site[key] for key in ("name", *keys)] for site in sites))
        print()
    print(_summary(now))
