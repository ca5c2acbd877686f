"""A site's metrics: beside its update, or for the last model. Bad ones are only warned of."""

import time
from contextlib import suppress

from secagg._util.checks import whole
from secagg._util.logs import log
from secagg.audit.records import Record
from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.net.site.remote_aggregator import RemoteAggregator, Seat
from secagg.roles import MAX_DEGREE, no_metrics, usable
from secagg.weights.names import some


def _degree(seat: Seat, own: bytes, degree: int | None) -> int:
    """Metrics go by the sample count also where the rule weighs all updates alike."""
    if fixed := seat.federation.configuration.degrees:
        return fixed[seat.federation.roster.index(own)]
    return 1 if degree is None else whole("degree", degree, 0, MAX_DEGREE)


def send(aggregator: RemoteAggregator, seat: Seat, metrics: object, degree: int | None) -> bool:
    """Whether the round has any of them."""
    values, faults = usable(metrics)
    for fault in faults:
        log.warning("in round %d, %s", seat.number, fault)
    try:
        if not (values and (weight := _degree(seat, aggregator.own, degree))):
            return False
        slip = seat.client.metrics_message(values, weight)
        aggregator.link.call("POST", f"/v1/rounds/{seat.number}/slip", slip)
    except (MessageError, RoundError, UsageError) as error:
        is_unknown = isinstance(error, MessageError) and error.code == "http"
        why = f"{error}. An aggregator of an earlier release takes none" if is_unknown else error
        log.warning("round %d goes without this site's metrics: %s", seat.number, why)
        return False
    return True


def sit_out(aggregator: RemoteAggregator, number: int) -> bool:
    """False if the round closed first."""
    try:
        aggregator.link.call("POST", f"/v1/rounds/{number}/abstention")
    except RoundError:
        return False
    return True


def evaluate(
    aggregator: RemoteAggregator, metrics: object, degree: int | None, model: int | None
) -> Record:
    """The record of the last model's evaluation. `model` is the round whose model was measured."""
    own, configuration = aggregator.own_name(), aggregator.federation.configuration
    if configuration.privacy:
        raise no_metrics()
    if degree is None and configuration.max_degree:  # now, and not once a round has opened for it
        cause = "this federation weighs sites by their sample counts"
        raise UsageError(cause, option="degree", remedies=["pass {degree}"])
    degree = (
        degree
        if degree is None
        else whole("degree", degree, 0, configuration.max_degree or MAX_DEGREE)
    )
    joined, status, give_up = None, aggregator.status(), time.monotonic() + aggregator.patience
    while not status.get("evaluated"):
        if joined and status["ended"] >= joined:
            [record, *_] = aggregator.records(joined)
            raise RoundError(
                f"the evaluation has failed: {record['metrics_note'] or record['reason']}. All "
                "sites may evaluate again"
            )
        _require_last(aggregator, status, model)
        if status["evaluation"] is None:
            if status["problem"] and time.monotonic() > give_up:
                raise UnreachableError(f"the aggregator cannot evaluate: {status['problem']}")
            aggregator.link.call("POST", "/v1/evaluation")
        elif not joined:
            with suppress(RoundError):  # it ended meanwhile
                seat = aggregator.join(status | status["evaluation"], is_evaluation=True)
                if seat.sits_out(degree) or not send(aggregator, seat, metrics, degree):
                    sit_out(aggregator, seat.number)
                joined = seat.number
        status = aggregator.status(status["serial"])
    _require_last(aggregator, status, model)
    [record, *_] = aggregator.records(status["evaluated"])
    is_among = any(site["name"] == own and site["outcome"] == "sent" for site in record["sites"])
    if not (is_among and joined == record["round"]):
        log.warning("round %d has evaluated the model without these numbers", record["round"])
    if missing := usable(metrics)[0].keys() - record["metrics"].keys():
        why = record["metrics_note"] or "a model is evaluated once"
        log.warning("there is no mean of %s: %s", some(sorted(missing)), why)
    return record


def _require_last(aggregator: RemoteAggregator, status: Record, model: int | None) -> None:
    if "evaluated" not in status:
        raise RoundError(
            "the aggregator runs an earlier release, which cannot evaluate; upgrade it"
        )
    if not (status["phase"] == "finished" or status["evaluation"] or status["evaluated"]):
        raise RoundError(
            "the last model is evaluated once the federation has finished; until then, send "
            "metrics with an update"
        )
    last = status["model"]
    if model not in (None, last) and model != aggregator.records(last)[0].get("restored"):
        raise RoundError(f"the last model is round {last}'s, not {model}'s; fetch and measure it")
