"""The lasting record of a round: who sent, who was rejected or outvoted, and why."""

import datetime
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from secagg.federation.file import Federation
from secagg.roles import (
    NO_SAMPLES,
    AggregatorRole,
    Committee,
    Outcome,
    Parameters,
    Progress,
    Result,
)

Record = dict[str, Any]
# What becomes of a round.
RELEASED, FAILED, ROLLED_BACK, EVALUATED = "released", "failed", "rolled back", "evaluated"
INCOMPLETE = "its upload was incomplete"


def record_of(federation: Federation, number: int, outcome: str, reason: str | None) -> Record:
    """With every field, as for a round that never opened."""
    return {
        "round": number,
        "outcome": outcome,
        "reason": reason,
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seconds": None,
        "rule": federation.rule,
        "terms": None,
        "error_bound": None,
        "warning": None,
        "restored": None,
        "change": None,
        "metrics": {},
        "metric_sites": {},
        "metrics_note": None,
        "sites": [],
    }


def terms_in(label: bytes, policy: Parameters, committee: Committee) -> Record:
    """The terms that a proposal states, for people to read."""
    return {
        "label": label.decode(errors="replace"),
        "min_clients": policy.min_clients,
        "limit": policy.limit,
        "max_degree": max(policy.degrees) if policy.declared else None,
        "degrees": None if policy.declared or max(policy.degrees) == 1 else list(policy.degrees),
        "key_holders": [holder.hex() for holder in committee.members],
        "colluding": committee.colluding,
    } | ({"privacy": asdict(policy.noise)} if policy.noise else {})


def sites_of(
    federation: Federation, aggregator: AggregatorRole, excused: Collection[bytes], fate: str
) -> list[Record]:
    """`fate` is that of a round without a result."""
    result, rejected, uploads = aggregator.result, aggregator.rejected, aggregator.uploads
    sites = []
    for index, outcome in enumerate(aggregator.outcomes):
        if outcome == "absent" and federation.roster[index] in excused:
            outcome, rejected[index] = "rejected", NO_SAMPLES
        reasons: dict[Outcome, str | None] = {
            "selected": None,
            "outvoted": f"{federation.rule} gave it no share",
            "rejected": rejected.get(index),
            "absent": INCOMPLETE if index in uploads else "it sent nothing",
            "sent": "the round failed" if fate == FAILED else f"the round was {fate}",
        }
        entry = {
            "name": federation.sites[index].name,
            "outcome": outcome,
            "reason": reasons[outcome],
        }
        sites.append(entry | {"receipt": receipt_of(uploads.get(index))} | _figures(result, index))
    return sites


def evaluators_of(federation: Federation, seats: Sequence[int]) -> list[Record]:
    """The sites of an evaluation, where those in `seats` have sent metrics."""
    sent = {"outcome": "sent", "reason": "it evaluated the model"}
    absent = {"outcome": "absent", "reason": "it sent no metrics"}
    return [
        {
            "name": site.name,
            **(sent if seat in seats else absent),
            "receipt": None,
            "coefficient": 0.0,
        }
        for seat, site in enumerate(federation.sites)
    ]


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


def ranges(numbers: Iterable[int]) -> str:
    """Rounds for a message, as in "rounds 1 to 3, 5"."""
    ordered = sorted(set(numbers))
    runs = ([n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    text = ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
    return text and f"round{'s' * (len(ordered) > 1)} {text}"
