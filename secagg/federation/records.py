"""The lasting record of a round: who sent, who was rejected or outvoted, and why."""

import datetime
import math
from typing import Any

from secagg.federation.file import Federation
from secagg.roles import Aggregator

Record = dict[str, Any]


def record_of(
    federation: Federation, number: int, aggregator: Aggregator, failure: str | None
) -> Record:
    uploads, senders, result, sites = (
        aggregator._intake.uploads,
        aggregator.senders,
        aggregator.result,
        [],
    )
    for index, site in enumerate(federation.sites):
        entry: Record = {"name": site.name, "outcome": "absent", "reason": "it sent nothing"}
        if index in aggregator._rejected:
            entry |= {"outcome": "rejected", "reason": aggregator._rejected[index]}
        elif index not in senders:
            entry |= {"reason": "its upload was incomplete"} if index in uploads else {}
        elif result is None:
            entry |= {"outcome": "sent", "reason": "the round failed"}
        elif result.coefficients[index]:
            entry |= {"outcome": "selected", "reason": None}
        else:
            entry |= {"outcome": "outvoted", "reason": f"{federation.rule} gave it no share"}
        entry["coefficient"] = float(result.coefficients[index]) if result else 0.0
        for name, group in result.groups.items() if result else ():
            figures = {
                "norm": group.norms[index],
                "score": group.scores[index],
                "coefficient": group.coefficients[index],
            }
            entry.setdefault("groups", {})[name] = {
                k: float(v) for k, v in figures.items() if math.isfinite(v)
            }
        sites.append(entry)
    return {
        "round": number,
        "outcome": "failed" if failure else "released",
        "reason": failure,
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "rule": federation.rule,
        "error_bound": result and result.error_bound,
        "sites": sites,
    }


def for_sites(record: Record) -> Record:
    """Norms and scores are the servers' knowledge, and no site's."""
    hidden = ("groups", "coefficient")
    sites = [{k: v for k, v in site.items() if k not in hidden} for site in record["sites"]]
    return record | {"sites": sites}
