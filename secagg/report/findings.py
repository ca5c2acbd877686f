"""The notes at the top of a report, about what a reader should not miss."""

from collections import defaultdict
from collections.abc import Iterator
from operator import mul
from statistics import median

from secagg.audit.records import FAILED, REFUSED, RELEASED, Record, is_replaced, ranges
from secagg.audit.sums import SumsVerdict

_JUMP = 4  # a change is a jump if it is this many times the usual one
_RECENT = 5  # only this many rounds say what is usual, since changes shrink as a model converges
_UNCHECKED = " Nothing checks a stated sample count; the federation file can fix the counts."


def undone(records: list[Record]) -> set[int]:
    """Return the rounds whose results a rollback has removed from the current model's history."""
    numbers, goes_on_at = set(), None
    for record in reversed(records):
        if goes_on_at is not None and record["round"] > goes_on_at:
            numbers |= {record["round"]} if record["outcome"] == RELEASED else set()
        elif record.get("restored") is not None:
            goes_on_at = record["restored"]
    return numbers


def jumps(records: list[Record]) -> dict[int, float]:
    """Return the rounds whose change has a far larger norm than usual, each with the factor."""
    found, usual = {}, list[float]()
    for record in records:
        if (change := record.get("change")) is None:
            continue
        if usual and change["norm"] > _JUMP * (recent := median(usual[-_RECENT:])) > 0:
            found[record["round"]] = change["norm"] / recent
        usual.append(change["norm"])
    return found


def _sample_counts(record: Record) -> tuple[str, str, list[float]]:
    """Return a note's start and end, and each site's count in any unit, if the reader has those."""
    terms, sites = record.get("terms"), record["sites"]
    if terms and (fixed := terms["degrees"]):
        counted = (site["outcome"] == "selected" for site in sites)
        return "The fixed sample count of {} dominates", "", list(map(mul, fixed, counted))
    weighs_updates = terms and terms["max_degree"]
    if weighs_updates and record["outcome"] == RELEASED:
        counts = [site.get("coefficient", 0) for site in sites]
    else:
        counts = [site.get("metric_degree", 0) for site in sites]
    what = "" if weighs_updates else " the metrics"
    return "The stated sample count of {} dominates" + what, _UNCHECKED, counts


def _dominance(records: list[Record]) -> Iterator[str]:
    """Name each site that has over half of a round's weight, and twice that of any other site."""
    found = defaultdict[tuple[str, str], dict[int, float]](dict)
    for record in records:
        claim, advice, counts = _sample_counts(record)
        *_, second, first = sorted([0, 0, *counts])
        if second and first > max(sum(counts) / 2, 2 * second):
            name = record["sites"][counts.index(first)]["name"]
            found[claim.format(name), advice][record["round"]] = first / sum(counts)
    for (claim, advice), shares in found.items():
        most = max(shares.values())
        yield f"{claim}: it has up to {most:.0%} of the weight in {ranges(shares)}.{advice}"


def _outsiders(records: list[Record]) -> Iterator[str]:
    """Name each site that is left out of most results."""
    counts = defaultdict[str, list[bool]](list)
    for site in (s for record in records if record["outcome"] == RELEASED for s in record["sites"]):
        counts[site["name"]].append(site["outcome"] != "selected")
    for name, missed in counts.items():
        if sum(missed) > max(len(missed) / 2, 2):
            yield f"{name} has no part in {sum(missed)} of {len(missed)} results."


def notes(records: list[Record], undone: set[int], jumps: dict[int, float]) -> list[str]:
    found = [
        f"Round {number} changed the model {factor:,.0f} times as much as the rounds before it."
        for number, factor in jumps.items()
    ]
    found += [*_dominance(records), *_outsiders(records)]
    if undone:
        found.append(f"A rollback has undone {ranges(undone)}.")
    troubles = defaultdict[str, list[int]](list)
    for record in records:
        is_failure = record["outcome"] == FAILED and not is_replaced(record)
        failure = record["reason"] if is_failure else None
        for kind, text in (
            ("failed", failure),
            ("had a warning", record.get("warning")),
            ("lacked some metrics", record.get("metrics_note")),
            *(
                (f"had nothing from {site['name']}", site["reason"])
                for site in record["sites"]
                if (site.get("reason") or "").startswith(REFUSED)
            ),
            *(
                (f"went on without key holder {holder['name']}", holder["reason"])
                for holder in record.get("excluded", ())
            ),
        ):
            if text:
                troubles[f"{kind}: {text}."].append(record["round"])
    return found + [f"{ranges(numbers).capitalize()} {text}" for text, numbers in troubles.items()]


def of_sums(sums: SumsVerdict) -> list[str]:
    """Name each sum that has been tried and has no result, with the reason of its last try."""
    last = {each.name: sums.chain.sound[number] for number, each in sums.descriptions.items()}
    failed = {name: record for name, record in last.items() if record["outcome"] == FAILED}
    return [f"The sum {name!r} has failed: {record['reason']}." for name, record in failed.items()]
