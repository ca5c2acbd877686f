"""A site's commands."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secagg.cli.common import (
    AsJson,
    Clip,
    FederationFile,
    IdentityFile,
    Output,
    Patience,
    State,
    Threads,
    as_text,
    connected,
    print_json,
    progress_bar,
    update_in,
    warn,
)
from secagg.cli.status import print_metrics, summary
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.modelfiles import modelfile, pretrained
from secagg.roles import usable
from secagg.weights import Weights

if TYPE_CHECKING:
    from secagg.net.site.remote_aggregator import RemoteAggregator

Degree = Annotated[int | None, typer.Option(help="The sample count, if the round asks for it.")]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric", metavar="NAME=NUMBER", help="Such as loss=0.3. Give it once for each."
    ),
]


def _metrics(typed: list[str]) -> dict[str, object]:
    """What is no number stays text, and is so left out with a warning."""
    metrics: dict[str, object] = {}
    for entry in typed:
        name, _, value = entry.rpartition("=")
        if (name := name.strip()) in metrics or not name or "=" in name:
            warn("a --metric is left out; give each name once, as in --metric loss=0.3")
            continue
        try:
            metrics[name] = float(value)
        except ValueError:
            metrics[name] = value
    return metrics


def submit(
    federation_file: FederationFile,
    model: Annotated[Path, typer.Argument(help="This site's trained model.")],
    identity: IdentityFile,
    degree: Degree = None,
    round_number: Annotated[
        int | None,
        typer.Option("--round", help="Send only to this round, the one that was trained for."),
    ] = None,
    clip: Clip = False,
    patience: Patience = 60,
    threads: Threads = None,
    as_json: AsJson = False,
    state: State = None,
    metrics: Metrics = None,
) -> None:
    """Encrypt a model and send it to the open round."""
    from secagg.net.site import sending

    update = modelfile.read(model)
    with connected(federation_file, identity, patience, threads, state) as aggregator:
        aggregator.own_name()  # a stranger is told so first
        status = aggregator.settled()
        if round_number in range(1, status["ended"] + 1):
            raise RoundError(f"round {round_number} has closed. {summary(status)}")
        if status["phase"] != "open" or round_number not in (None, status["round"]):
            raise RoundError(f"there is no such round to send to. {summary(status)}")
        if round_number is None and (undone := aggregator.undone_since_joining(status)):
            raise RoundError(
                f"round {undone['round']} has gone back to round {undone['restored']}'s model, and "
                f"{model} may rest on an undone one. Fetch with --next and train again; or, if "
                f"it is trained from the current model, add --round {status['round']}"
            )
        seat = aggregator.join(status)
        update = update_in(
            model, update, seat.client.parameters.layout, seat.federation.configuration
        )
        what = sending.Submission(update, degree, clip, _metrics(metrics) if metrics else None)
        with progress_bar() as bar:
            task = bar.add_task("uploading")

            def show(sent: int, total: int) -> None:
                bar.update(task, completed=sent, total=total)

            accepted = sending.submit(aggregator, seat, what, show, FILE_KEYS)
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
    round_number: Annotated[
        int | None,
        typer.Option("--round", min=0, help="A past model, by its round. The first model is 0."),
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
    if bool(after) + upcoming + final + (round_number is not None) > 1:
        raise UsageError("give only one of --after, --next, --final and --round")
    with connected(federation_file, identity, patience, state=state) as aggregator:
        if round_number is not None:
            number, model = round_number, aggregator.past(round_number)
        elif not upcoming:
            number, model = _result(aggregator, after, final)
        elif seat := aggregator.next_seat(0, in_steps=True):
            number, model = seat.number, seat.model
        else:
            raise RoundError(summary(aggregator.status()))
        status = aggregator.status()
    modelfile.write(output, model, like)
    if as_json:
        return print_json({"round": number, "output": str(output)})
    what = f"the result of round {number}" if number else "the first model"
    more = (
        ""
        if status["phase"] == "finished" or round_number is not None
        else " The federation has not finished."
    )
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
    is_sum = aggregator.federation.configuration.summed and not after
    return aggregator.last_sum() if is_sum else aggregator.latest()


def evaluate(
    federation_file: FederationFile,
    identity: IdentityFile,
    metrics: Metrics = None,
    degree: Degree = None,
    round_number: Annotated[
        int | None, typer.Option("--round", help="The round whose model was measured.")
    ] = None,
    patience: Patience = 60,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Send this site's metrics of the last model, wait for the others', and print the means."""
    from secagg.net.site import site_metrics

    if not metrics and degree != 0:
        raise UsageError("give a metric, as in --metric loss=0.3, or sit out with --degree 0")
    values, faults = usable(_metrics(metrics or []))
    if len(values) < len(metrics or []):  # a model is evaluated once, and no update is at stake
        raise UsageError("; ".join(["nothing is sent", *faults, "write each as --metric loss=0.3"]))
    with connected(federation_file, identity, patience, state=state) as aggregator:
        record = site_metrics.evaluate(aggregator, values, degree, round_number)
    if as_json:
        return print_json(
            {key: record[key] for key in ("round", "metrics", "metric_sites", "metrics_note")}
        )
    print_metrics(record)
