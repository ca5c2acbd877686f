"""The lasting record of a round: who sent, who was rejected or outvoted, and why."""

import datetime
import math
from collections.abc import Collection
from typing import Any

from secagg.federation.file import Federation
from secagg.roles import NO_SAMPLES, Aggregator, Outcome, Progress, Result

Record = dict[str, Any]


def record_of(
    federation: Federation,
    number: int,
    aggregator: Aggregator,
    failure: str | None,
    warning: str | None = None,
    excused: Collection[bytes] = (),
) -> Record:
    result, rejected, uploads = aggregator.result, aggregator.rejected, aggregator.uploads
    sites = []
    for index, outcome in enumerate(aggregator.outcomes):
        if outcome == "absent" and federation.roster[index] in excused:
            outcome, rejected[index] = "rejected", NO_SAMPLES
        reasons: dict[Outcome, str | None] = {
            "selected": None,
            "outvoted": f"{federation.rule} gave it no share",
            "rejected": rejected.get(index),
            "absent": "its upload was incomplete" if index in uploads else "it sent nothing",
            "sent": "the round failed",
        }
        entry = {
            "name": federation.sites[index].name,
            "outcome": outcome,
            "reason": reasons[outcome],
        }
        sites.append(entry | {"receipt": receipt_of(uploads.get(index))} | _figures(result, index))
    return {
        "round": number,
        "outcome": "failed" if failure else "released",
        "reason": failure,
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "rule": federation.rule,
        "error_bound": result and result.error_bound,
        "warning": warning,
        "sites": sites,
    }


def receipt_of(upload: Progress | None) -> str | None:
    """Which of a site's uploads is the one that counts."""
    return upload.series.hex() if upload and upload.complete else None


def _figures(result: Result | None, index: int) -> Record:
    if result is None:
        return {"coefficient": 0.0}
    figures: Record = {"coefficient": float(result.coefficients[index])}
    for name, group in result.groups.items():
        columns = {"norm": group.norms, "score": group.scores, "coefficient": group.coefficients}
        cells = {key: float(column[index]) for key, column in columns.items()}
        figures.setdefault("groups", {})[name] = {
            k: v for k, v in cells.items() if math.isfinite(v)
        }
    return figures


def for_sites(record: Record) -> Record:
    """Norms and scores are for the aggregator and protocol 1's key holder alone."""
    hidden = ("groups", "coefficient")
    sites = [{k: v for k, v in site.items() if k not in hidden} for site in record["sites"]]
    return record | {"sites": sites}
