"""The lasting record of a round: who sent, who was rejected or outvoted, and why.

A key is optional if the oldest records lack it, or if some readers may not see it.
docs/reference/federation.md explains each key.
"""

import datetime
import math
from base64 import b64encode
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any, Final, Literal, NotRequired, Required, TypedDict

from secagg.federation.file import Federation
from secagg.roles import (
    NO_SAMPLES,
    AggregatorRole,
    Outcome,
    Progress,
    Proposal,
    Verifiable,
    verifiable,
)
from secagg.roles.limits import Change

RoundOutcome = Literal["released", "failed", "rolled back", "evaluated"]
RELEASED: Final = "released"
FAILED: Final = "failed"
ROLLED_BACK: Final = "rolled back"
EVALUATED: Final = "evaluated"
REFUSED: Final = "it refused the round: "  # begins the reason of a site that did
# Why a round gives way to the next. Sites tell by these texts, so they must stay as they are.
REPLACED: Final = "more key holders came before any upload, so the next round takes its place"
FILE_CHANGED = "the federation file changed before any upload, so the next round takes its place"
UNATTENDED = "no site joined it, so the next round takes its place"


class SiteRecord(TypedDict, total=False):
    name: Required[str]
    outcome: Required[Outcome]
    reason: Required[str | None]
    receipt: str | None
    partial: bool  # only for an absent site that sent a part of its upload
    coefficient: float
    groups: dict[str, dict[str, float]]
    metric_degree: int


class ExcludedHolder(TypedDict):
    name: str
    reason: str


class RecordedParameters(TypedDict):
    label: str
    min_clients: int
    limit: float | None  # None if the round has set its own ranges
    max_degree: int | None
    degrees: list[int] | None
    key_holders: list[str]
    colluding: int
    bits: NotRequired[int]
    privacy: NotRequired[dict[str, float]]
    allow_dominance: NotRequired[bool]
    may_reveal: NotRequired[list[str]]
    verifiable: NotRequired[Verifiable]  # unless the round is from before sites signed hashes


class RecordedMetrics(TypedDict, total=False):
    metrics: dict[str, float]
    metric_sites: dict[str, int]
    metrics_note: str | None


class Draft(RecordedMetrics, total=False):
    """A record that has not been added to the audit log yet."""

    round: Required[int]
    outcome: Required[RoundOutcome]
    reason: Required[str | None]
    ended: Required[str]
    rule: Required[str]
    error_bound: Required[float | None]
    sites: Required[list[SiteRecord]]
    excluded: list[ExcludedHolder]
    seconds: float | None
    terms: RecordedParameters | None
    warning: str | None
    restored: int | None
    change: Change | None
    reference: str
    model: str  # a digest. For a sum, that of its result
    sum: dict[str, Any]  # only in the chain of sums: what the sites have asked for


class Attestations(TypedDict, total=False):
    """The key holders' evidence for a result. A round without one has none of these keys."""

    proposal: str  # in base64
    cohort: str  # a digit for each site
    words: dict[str, str]  # each key holder's signature, by its identity


class RecordSignature(Attestations):
    version: int
    previous: str  # the digest of the record before
    commitments: dict[str, str]  # by section
    salts: dict[str, str]  # of the sections that the reader may see
    signature: str | None


class Record(Draft):
    signed: bool
    seal: RecordSignature


def draft_of(
    federation: Federation, number: int, outcome: RoundOutcome, reason: str | None
) -> Draft:
    """Return the record of a round that never opened, for the caller to fill in."""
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


def parameters_in(proposal: Proposal) -> RecordedParameters:
    """Return what a proposal states, in a form that people can read."""
    parameters, committee, safeguards = proposal.parameters, proposal.committee, proposal.safeguards
    degrees, are_declared = parameters.degrees, parameters.declared
    recorded: RecordedParameters = {
        "label": proposal.label.decode(errors="replace"),
        "min_clients": parameters.min_clients,
        "limit": parameters.limit,
        "max_degree": max(degrees) if are_declared else None,
        "degrees": None if are_declared or max(degrees) == 1 else list(degrees),
        "key_holders": [holder.hex() for holder in committee.members],
        "colluding": committee.colluding,
    }
    if parameters.bits:
        recorded["bits"] = parameters.bits
    if parameters.noise:
        recorded["privacy"] = asdict(parameters.noise)
    if safeguards and safeguards.allow_dominance:
        recorded["allow_dominance"] = True
    if safeguards and safeguards.may_reveal:
        recorded["may_reveal"] = sorted(site.hex() for site in safeguards.may_reveal)
    if proposal.is_current:
        recorded["verifiable"] = verifiable(parameters)
    return recorded


def sites_of(
    federation: Federation,
    aggregator: AggregatorRole,
    excused: Collection[bytes],
    absences: Mapping[int, str],
    fate: str,
) -> list[SiteRecord]:
    """Return what became of each site's update.

    `absences` says why the round lacks sites, by index. `fate` is the round's own outcome.
    """
    result, rejected, uploads = aggregator.result, aggregator.rejected, aggregator.uploads
    statements, sites = aggregator.statements, []
    ending = "the round failed" if fate == FAILED else f"the round was {fate}"
    for index, outcome in enumerate(aggregator.outcomes):
        has_stated = bool(receipt_of(statements.get(index)))
        is_excused = federation.roster[index] in excused
        if outcome == "absent" and is_excused and not has_stated:
            outcome, rejected[index] = "rejected", NO_SAMPLES
        elif outcome == "absent" and has_stated and not (is_excused or aggregator.ranges):
            outcome = "sent"  # it has sent all that the round asked for
        absence = absences.get(index, "it sent nothing")
        if index in statements:
            absence = "its statement was incomplete"
        if has_stated:
            absence = f"it sent its statement, and {'then withdrew' if is_excused else 'no upload'}"
        reasons: dict[Outcome, str | None] = {
            "selected": None,
            "outvoted": f"{federation.rule} gave it no share",
            "rejected": federation.named(rejected[index]) if index in rejected else None,
            "absent": "its upload was incomplete" if index in uploads else absence,
            "sent": absences.get(index, ending),
        }
        site: SiteRecord = {
            "name": federation.sites[index].name,
            "outcome": outcome,
            "reason": reasons[outcome],
            "receipt": receipt_of(uploads.get(index)),
            "coefficient": float(result.coefficients[index]) if result else 0.0,
        }
        if outcome == "absent" and index in uploads:
            site["partial"] = True
        for name, group in result.groups.items() if result else ():
            columns = {
                "norm": group.norms,
                "score": group.scores,
                "coefficient": group.coefficients,
            }
            site.setdefault("groups", {})[name] = {
                key: float(each[index])
                for key, each in columns.items()
                if math.isfinite(each[index])
            }
        sites.append(site)
    return sites


def excluded_of(federation: Federation, aggregator: AggregatorRole) -> list[ExcludedHolder]:
    """Return the key holders that the round left out, since the others contradict them."""
    return [
        {"name": holder.name, "reason": federation.named(reason)}
        for holder in federation.holders
        if (reason := aggregator.excluded.get(holder.identity))
    ]


def attestations_of(aggregator: AggregatorRole, signed: Mapping[bytes, bytes]) -> Attestations:
    """Return the proposal that the key holders accepted, and what they say of the cohort."""
    if not aggregator.result:
        return {}
    attested = aggregator.attested(signed)
    return {
        "proposal": b64encode(aggregator.proposal).decode(),
        "cohort": attested.digits,
        "words": {holder.hex(): each.hex() for holder, each in attested.signatures.items()},
    }


def evaluators_of(
    federation: Federation, senders: Collection[int], absences: Mapping[int, str]
) -> list[SiteRecord]:
    """Return the sites of an evaluation. `senders` has the indices of those that sent metrics."""
    reasons = {**absences, **dict.fromkeys(senders, "it evaluated the model")}
    return [
        {
            "name": site.name,
            "outcome": "sent" if index in senders else "absent",
            "reason": reasons.get(index, "it sent no metrics"),
            "receipt": None,
            "coefficient": 0.0,
        }
        for index, site in enumerate(federation.sites)
    ]


def is_replaced(record: Record) -> bool:
    """Return whether the next round takes the updates that were trained for this one."""
    return record["outcome"] == FAILED and record["reason"] in (REPLACED, FILE_CHANGED, UNATTENDED)


def receipt_of(upload: Progress | None) -> str | None:
    """Return the name of a complete upload, so that a site can tell which of its own counts."""
    return upload.series.hex() if upload and upload.complete else None


def ranges(numbers: Iterable[int], noun: str = "round") -> str:
    """Return round numbers as text for a message, such as "rounds 1 to 3, 5"."""
    ordered = sorted(set(numbers))
    runs = ([n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    text = ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
    return text and f"{noun}{'s' * (len(ordered) > 1)} {text}"
