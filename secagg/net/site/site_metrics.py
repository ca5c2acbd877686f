"""A site's metrics, which it sends beside an update or to evaluate the last model."""

import time
from contextlib import suppress

from secagg._util.checks import whole
from secagg._util.logs import log
from secagg.audit.records import Record
from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.net.http.status import Status
from secagg.net.site.joining import Participation, join, require_model
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.roles import MAX_DEGREE, no_metrics, usable
from secagg.weights.names import some


def _weight(joined: Participation, degree: int | None) -> int:
    """Return the sample count, which weighs metrics even under a rule that ignores it."""
    if fixed := joined.federation.configuration.degrees:
        return fixed[joined.client.index]
    return 1 if degree is None else whole("degree", degree, 0, MAX_DEGREE)


def send(joined: Participation, metrics: object, degree: int | None) -> bool:
    """Send the usable metrics, and return whether there were any. A failure is only logged."""
    values, faults = usable(metrics)
    for fault in faults:
        log.warning("in round %d, %s", joined.number, fault)
    try:
        if not (values and (weight := _weight(joined, degree))):
            return False
        message = joined.client.metrics_message(values, weight)
        joined.aggregator.routes.send_metrics(joined.number, message)
    except (MessageError, RoundError, UsageError) as error:
        log.warning("round %d goes without this site's metrics: %s", joined.number, error)
        return False
    return True


def evaluate(
    models: VerifiedModels, metrics: object, degree: int | None, measured: int | None
) -> Record:
    """Take part in the last model's evaluation, and return its record.

    `measured` is the number of the model that the metrics are about, if the caller knows it.
    """
    aggregator = models.aggregator
    own, configuration = aggregator.own_name(), aggregator.federation.configuration
    if configuration.privacy:
        raise no_metrics()
    if degree is not None:
        degree = whole("degree", degree, 0, configuration.max_degree or MAX_DEGREE)
    elif configuration.max_degree:  # refuse before a round has opened for this call
        cause = "this federation weighs sites by their sample counts"
        raise UsageError(cause, option="degree", remedies=["pass {degree}"])
    number, status, give_up = None, aggregator.status(), time.monotonic() + aggregator.patience
    require_model(status)
    while (evaluated := status["evaluated"]) is None:
        if number and status["ended"] >= number:
            [record, *_] = aggregator.records(number)
            why = record["metrics_note"] or record["reason"]
            raise RoundError(f"the evaluation has failed: {why}. All sites may evaluate again")
        if not (number and status["phase"] == "waiting"):  # or else its record is about to follow
            _require_last(aggregator, status, measured)
        if status["evaluation"] is None:
            if status["problem"] and time.monotonic() > give_up:
                raise UnreachableError(f"the aggregator cannot evaluate: {status['problem']}")
            aggregator.routes.request_evaluation()
        elif not number:
            with suppress(RoundError):  # the evaluation has ended meanwhile
                joined = join(models, status, is_evaluation=True)
                if joined.sits_out(degree) or not send(joined, metrics, degree):
                    joined.abstain()
                number = joined.number
        status = aggregator.status(status["serial"])
    _require_last(aggregator, status, measured)
    [record, *_] = aggregator.records(evaluated)
    is_among = any(site["name"] == own and site["outcome"] == "sent" for site in record["sites"])
    if not (is_among and number == evaluated):
        log.warning("round %d has evaluated the model without these numbers", evaluated)
    if missing := usable(metrics)[0].keys() - record["metrics"].keys():
        why = record["metrics_note"] or "a model is evaluated once"
        log.warning("there is no mean of %s: %s", some(sorted(missing)), why)
    return record


def _require_last(aggregator: RemoteAggregator, status: Status, measured: int | None) -> None:
    """Raise unless the federation has finished, and the measured model is its last."""
    if not (status["phase"] == "finished" or status["evaluation"] or status["evaluated"]):
        raise RoundError(
            "the last model is evaluated once the federation has finished; until then, send "
            "metrics with an update"
        )
    last = status["model"]
    if measured not in (None, last) and measured != aggregator.records(last)[0].get("restored"):
        raise RoundError(
            f"the last model is round {last}'s, not {measured}'s; fetch and measure it"
        )
