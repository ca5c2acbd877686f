"""What a report points out."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from secagg.federation.records import FAILED, RELEASED, Record, ranges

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


def _shares(record: Record) -> dict[str, float]:
    """By the degrees, if they weigh this round's updates and the reader may know them."""
    terms, sites = record.get("terms") or {}, record["sites"]
    if terms.get("max_degree"):
        degrees = [site.get("coefficient", 0) for site in sites]
    else:
        degrees = terms.get("degrees") or [0] * len(sites)
    counted = {
        s["name"]: d
        for s, d in zip(sites, degrees, strict=True)
        if s["outcome"] == "selected" and d
    }
    total = sum(counted.values())
    return {name: degree / total for name, degree in counted.items()}


def _dominance(records: list[Record]) -> Iterator[str]:
    """A site dominates with over half of the weight, and twice that of any other."""
    found = defaultdict[tuple[str, str], dict[int, float]](dict)
    for record in records:
        shares = sorted((share, name) for name, share in _shares(record).items())
        if len(shares) > 1 and shares[-1][0] > max(0.5, 2 * shares[-2][0]):
            kind = "stated" if record["terms"]["max_degree"] else "fixed"
            found[shares[-1][1], kind][record["round"]] = shares[-1][0]
    for (name, kind), by_round in found.items():
        check = " Nothing checks a stated degree; the federation file can fix or cap them."
        yield (
            f"The {kind} degree of {name} dominates: it has up to {max(by_round.values()):.0%} of "
            f"the weight in {ranges(by_round)}." + check * (kind == "stated")
        )


def notes(records: list[Record], undone: set[int], jumps: dict[int, float]) -> list[str]:
    found = [
        f"Round {number} changed the model {factor:,.0f} times as much as the rounds before it."
        for number, factor in jumps.items()
    ]
    found += _dominance(records)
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
