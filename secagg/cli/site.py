"""A site's commands."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from secagg.audit.records import is_replaced
from secagg.cli.common import as_text, connected, print_json, progress_bar, update_in, warn
from secagg.cli.options import (
    AsJson,
    Clip,
    FederationFile,
    IdentityFile,
    Output,
    Patience,
    State,
    Threads,
)
from secagg.cli.status import print_metrics, summary
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.modelfiles import modelfile, pretrained
from secagg.modelfiles.meaning import START_ALIKE, meaning_of, require_like_first
from secagg.net.http.status import UNCLOSED
from secagg.net.site import fingerprints, joining, sending, site_metrics
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.roles import usable
from secagg.storage.journals import JoinedRound
from secagg.weights import Weights

Degree = Annotated[int | None, Option(help="The sample count, if the round asks for it.")]
Metrics = Annotated[
    list[str] | None,
    Option("--metric", metavar="NAME=NUMBER", help="A metric, such as loss=0.3. Repeat for more."),
]


def _metrics(typed: list[str]) -> dict[str, object]:
    """Parse the --metric options. A value that is no number stays text, which `usable` reports."""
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


def _say(text: str) -> None:
    print(f"secagg: {text}", file=sys.stderr)


@contextmanager
def _holding_keys(
    aggregator: RemoteAggregator, threads: int | None
) -> Iterator[KeyHolderWorker | None]:
    """Serve as a key holder if this site is one, since the ranges that it waits for need it.

    The worker leaves that to any `secagg serve key-holder` of this site.
    """
    federation, own, files = aggregator.federation, aggregator.identity, aggregator.files
    sets_ranges = any(version.configuration.sets_ranges for version in files.versions())
    if not (sets_ranges and files.holds_keys(own.public)):
        yield None
        return
    file, folder = Watched(federation), aggregator.folder()
    worker = KeyHolderWorker(file, own, folder, threads, is_reserve=True).start()
    try:
        yield worker
    finally:
        if worker.close():
            warn(
                "this site is a key holder, and a round may need it; run `secagg serve key-holder`"
            )


def submit(
    federation_file: FederationFile,
    model: Annotated[Path, Argument(help="This site's trained model.")],
    identity: IdentityFile,
    degree: Degree = None,
    round_number: Annotated[
        int | None, Option("--round", help="Send only to this round, the one that was trained for.")
    ] = None,
    clip: Clip = False,
    patience: Patience = 60,
    threads: Threads = None,
    as_json: AsJson = False,
    state: State = None,
    metrics: Metrics = None,
) -> None:
    """Encrypt a model and send it to the open round.

    Unless the federation file sets a limit or privacy, this waits until the other sites submit too.
    """
    require_like_first(model, Federation.load(federation_file).model)
    update, meaning = modelfile.read(model), meaning_of(model)
    with connected(federation_file, identity, patience, state) as aggregator, ExitStack() as stack:
        aggregator.own_name()  # raises unless the key is a site's
        worker = stack.enter_context(_holding_keys(aggregator, threads))
        current = (status := aggregator.settled())["round"]
        if round_number and round_number <= status["ended"]:
            if not (successor := joining.successor_of(aggregator, round_number)):
                raise RoundError(f"round {round_number} has closed. {summary(status)}")
            current = round_number = (status := successor)["round"]
        if status["phase"] not in UNCLOSED or round_number not in (None, current):
            raise RoundError(f"there is no such round to send to. {summary(status)}")
        if round_number is None:  # a rollback may have come since this site fetched its model
            since = JoinedRound.last(aggregator.folder()) or status["model"]
            if rollbacks := [r for r in aggregator.records(since) if r.get("restored") is not None]:
                last = rollbacks[-1]
                raise RoundError(
                    f"round {last['round']} has gone back to round {last['restored']}'s model, and "
                    f"{model} may rest on an undone one. Fetch with --next and train again; or, if "
                    f"it is trained from the current model, add --round {current}"
                )
        joined = joining.join(VerifiedModels(aggregator, threads, stores=True), status, threads)
        update = update_in(model, update, joined.client.parameters, joined.model)
        numbers = _metrics(metrics) if metrics else None
        what = sending.Submission(update, degree, clip, numbers, meaning, [START_ALIKE])
        with progress_bar() as bar:
            task = bar.add_task("uploading")

            def show(sent: int, total: int) -> None:
                bar.update(task, completed=sent, total=total)

            accepted = sending.submit(joined, what, show, FILE_KEYS, _say)
        has_failed = not accepted and joined.failure()
        if worker and worker.is_needed and joined.client.has_statements:
            _say(f"this site is a key holder, and stays until round {joined.number} has ended")
            aggregator.wait(lambda now: now["ended"] >= joined.number)
    if aggregator.spoiled:
        raise aggregator.spoiled
    if has_failed:
        raise RoundError(f"round {joined.number} has no result; submit {model} to the next round")
    if not accepted:
        raise RoundError(
            f"round {joined.number} does not have this update; fetch its result and train again"
        )
    if as_json:
        return print_json({"round": joined.number, "accepted": True})
    if joined.sits_out(degree):
        return print(f"This site has no samples, so round {joined.number} goes on without it.")
    print(f"Round {joined.number} has this site's update.")


def fetch(
    federation_file: FederationFile,
    identity: IdentityFile,
    output: Output,
    after: Annotated[
        int, Option(help="First wait for the result of this round. Failed rounds have numbers too.")
    ] = 0,
    patience: Patience = 60,
    as_json: AsJson = False,
    upcoming: Annotated[
        bool,
        Option(
            "--next",
            help="Wait for a round that this site has not sent to, write its model, and print only "
            "its number. The exit code is 4 once the federation has finished.",
        ),
    ] = False,
    final: Annotated[
        bool, Option("--final", help="First wait until the federation has finished.")
    ] = False,
    state: State = None,
    like: Annotated[
        Path | None,
        Option(
            help="A model whose metadata, nesting, or shards and config the output takes. Without "
            "--next, the output also has 16-bit floats where that model has.",
            show_default="for a folder, its own model or the first model",
        ),
    ] = None,
    round_number: Annotated[
        int | None,
        Option("--round", min=0, help="A past model, by its round. The first model is 0."),
    ] = None,
) -> None:
    """Fetch the latest model, verify it, and write it to a file."""
    first = Federation.load(federation_file).model
    if like is None:
        like = next(filter(pretrained.holds_model, filter(None, (output, first))), None)
        if first and output.suffix == first.suffix == ".ckpt" and first.exists():
            like = first
        elif output.suffix == ".ckpt":
            warnings.warn(f"{output} will be a bare state; for Lightning, add --like", stacklevel=1)
    elif not like.exists():
        raise StorageError(f"{like} does not exist")
    modelfile.require_writable(output, like)  # fail before the wait, and not after it
    if like and like != first:
        require_like_first(like, first)
    if bool(after) + upcoming + final + (round_number is not None) > 1:
        raise UsageError("give only one of --after, --next, --final and --round")
    with connected(federation_file, identity, patience, state) as aggregator:
        models = VerifiedModels(aggregator, stores=True)
        if like and like != first:
            _warn_if_outvoted(aggregator, like)
        if round_number is not None:
            number, model = round_number, models.past(round_number)
        elif not upcoming:
            number, model = _result(models, after, final)
        elif joined := joining.join_next(models, 0, is_running=True):
            number, model = joined.number, joined.model
            _say(f"this site has {joined.seconds_left:,.0f} seconds to submit to round {number}")
        else:
            raise RoundError(summary(aggregator.status()))
        status = aggregator.status()
    # A site that goes on to train in float32 needs every digit.
    modelfile.write(output, model, like, narrow=not upcoming)
    if as_json:
        return print_json({"round": number, "output": str(output)})
    what = f"the result of round {number}" if number else "the first model"
    is_interim = status["phase"] != "finished" and round_number is None
    more = " The federation has not finished." if is_interim else ""
    print(number if upcoming else f"Wrote {what} to {output}.{more}")


def _warn_if_outvoted(aggregator: RemoteAggregator, like: Path) -> None:
    """Without the first model, a site knows only from a rejection that its settings are wrong."""
    last = 0
    with suppress(UsageError):  # the party has no folder
        last = JoinedRound.last(aggregator.folder())
    has_joined = last and aggregator.federation.site_of(aggregator.identity.public)
    if has_joined and (cause := fingerprints.rejection(aggregator, last)) and meaning_of(like):
        warn(f"{cause}. The output takes its settings from {like}, so correct them there")


def _result(models: VerifiedModels, after: int, final: bool) -> tuple[int, Weights]:
    """Wait as --after and --final ask, and then return the latest model with its number."""
    aggregator = models.aggregator
    status = aggregator.wait(
        lambda now: (now["ended"] >= after and not final) or now["phase"] == "finished"
    )
    if status["model"] < after:
        records = aggregator.records(after)
        if records and is_replaced(records[0]):
            return _result(models, after + 1, final)
        reason = records[0]["reason"] if records else "it never opened"
        raise RoundError(
            f"round {after} has no result: {as_text(reason)}. To go on whatever becomes of a "
            "round, use --next and --final"
        )
    return models.latest()


def evaluate(
    federation_file: FederationFile,
    identity: IdentityFile,
    metrics: Metrics = None,
    degree: Degree = None,
    round_number: Annotated[
        int | None, Option("--round", help="The round whose model was measured.")
    ] = None,
    patience: Patience = 60,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Send this site's metrics of the last model, wait for the others', and print the means."""
    if not metrics and degree != 0:
        raise UsageError("give a metric, as in --metric loss=0.3, or sit out with --degree 0")
    values, faults = usable(_metrics(metrics or []))
    if len(values) < len(metrics or []):  # a model is evaluated only once, so mend a typo first
        raise UsageError("; ".join(["nothing is sent", *faults, "write each as --metric loss=0.3"]))
    with connected(federation_file, identity, patience, state) as aggregator:
        record = site_metrics.evaluate(
            VerifiedModels(aggregator, stores=True), values, degree, round_number
        )
    if as_json:
        keys = "round", "metrics", "metric_sites", "metrics_note"
        return print_json({key: record.get(key) for key in keys})
    print_metrics(record)
