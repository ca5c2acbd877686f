"""Commands that call the aggregator."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secagg import connect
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
from secagg.errors import RoundError, UsageError
from secagg.federation import modelfile

Patience = Annotated[float, typer.Option(help="Seconds to keep trying a silent aggregator.")]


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
    update, party = modelfile.read(model), load_identity(identity)
    with connect(federation_file, identity=party, patience=patience, threads=threads) as site:
        site._name()
        status = site._settled()
        if status["phase"] != "open" or round_number not in (None, status["round"]):
            raise RoundError(f"there is no such round to send to. {_summary(status)}")
        current = site._join(status)
        if degree is None and current._client._scheme.terms.declared:
            raise UsageError("this round weighs sites by their sample counts; pass --degree")
        with progress_bar() as bar:
            task = bar.add_task("uploading")
            accepted = current.submit(
                update,
                degree=degree,
                clip=clip,
                progress=lambda sent, total: bar.update(task, completed=sent, total=total),
            )
    if not accepted:
        raise RoundError(f"round {current.number} closed first; fetch its result and train again")
    if as_json:
        return print_json({"round": current.number, "accepted": True})
    print(f"Round {current.number} has this site's update.")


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
    with connect(federation_file, identity=load_identity(identity), patience=patience) as site:
        status = site._wait(
            lambda status: status["ended"] >= after or status["phase"] == "finished"
        )
        if status["model"] < after:
            reasons = [record["reason"] for record in site.records(after)] or ["it never opened"]
            raise RoundError(f"round {after} has no result: {as_text(reasons[0])}")
        modelfile.write(output, site.fetch())
        number = site._model[0] if site._model else 0
    if as_json:
        return print_json({"round": number, "output": str(output)})
    print(f"Wrote {f'the result of round {number}' if number else 'the first model'} to {output}.")


def _summary(status: dict[str, Any]) -> str:
    if status["phase"] == "finished":
        return f"The federation has finished, with {status['released']} results."
    if status["round"] is None:
        return as_text(f"Round {status['ended'] + 1} has not opened yet. {status['problem'] or ''}")
    left = f" for {status['seconds_left']:,} more seconds" * (status["phase"] == "open")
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
    with connect(federation_file, identity=load_identity(identity), patience=patience) as site:
        now = site.status()
        records = site.records(now["ended"] - last + 1)
    if as_json:
        return print_json(now | {"records": records})
    for record in records:
        print(
            as_text(
                f"Round {record['round']} {record['outcome']} at {record['ended']}. "
                f"{record['reason'] or ''}"
            )
        )
        figures = any("coefficient" in entry for entry in record["sites"])
        keys = ["name", "outcome", *["coefficient"] * figures, "reason"]
        print_table(
            ["site", *keys[1:]], ([entry[key] for key in keys] for entry in record["sites"])
        )
        print()
    print(_summary(now))
