"""What a report points out."""

from collections import defaultdict
from collections.abc import Iterator
from operator import mul
from statistics import median

from secagg.audit.records import FAILED, RELEASED, Record, ranges

_JUMP = 4  # times the usual change
_RECENT = 5  # rounds that say what is usual. Changes shrink as a model converges


def undone(records: list[Record]) -> set[int]:
    """The results that the current model does not rest on."""
    numbers, goes_on_at = set(), None
    for record in reversed(records):
        if goes_on_at is not None and record["round"] > goes_on_at:
            numbers |= {record["round"]} if record["outcome"] == RELEASED else set()
        elif record.get("restored") is not None:
            goes_on_at = record["restored"]
    return numbers


def jumps(records: list[Record]) -> dict[int, float]:
    """The rounds whose change has a far larger norm than is usual, and by what factor."""
    found, usual = {}, list[float]()
    for record in records:
        if (change := record.get("change")) is None:
            continue
        if usual and change["norm"] > _JUMP * (recent := median(usual[-_RECENT:])) > 0:
            found[record["round"]] = change["norm"] / recent
        usual.append(change["norm"])
    return found


def _degrees(record: Record) -> tuple[str, list[float]]:
    """What they weigh, and each site's as far as the reader may know it, in any unit."""
    terms, sites = record.get("terms") or {}, record["sites"]
    if fixed := terms.get("degrees"):
        counted = (site["outcome"] == "selected" for site in sites)
        return "The fixed degree of {} dominates", list(map(mul, fixed, counted))
    is_stated = terms.get("max_degree")
    key = "coefficient" if is_stated and record["outcome"] == RELEASED else "metric_degree"
    claim = "The stated degree of {} dominates" + ("" if is_stated else " the metrics")
    return claim, [site.get(key, 0) for site in sites]


def _dominance(records: list[Record]) -> Iterator[str]:
    """A site dominates with over half of the weight, and twice that of any other."""
    found = defaultdict[tuple[str, str], dict[int, float]](dict)
    for record in records:
        claim, degrees = _degrees(record)
        *_, second, first = sorted([0, 0, *degrees])
        if second and first > max(sum(degrees) / 2, 2 * second):
            name = record["sites"][degrees.index(first)]["name"]
            found[claim, name][record["round"]] = first / sum(degrees)
    for (claim, name), shares in found.items():
        check = " Nothing checks a stated degree; the federation file can fix them."
        yield (
            f"{claim.format(name)}: it has up to {max(shares.values()):.0%} of the weight in "
            f"{ranges(shares)}." + check * ("stated" in claim)
        )


def _outsiders(records: list[Record]) -> Iterator[str]:
    """The sites that have no part in most results."""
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
        failure = record["reason"] if record["outcome"] == FAILED else None
        for kind, text in (
            ("failed", failure),
            ("had a warning", record.get("warning")),
            ("lacked some metrics", record.get("metrics_note")),
        ):
            if text:
                troubles[f"{kind}: {text}."].append(record["round"])
    return found + [f"{ranges(numbers).capitalize()} {text}" for text, numbers in troubles.items()]
