"""A private federation's ε so far and to come, in figures and in plain words."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from secagg._util.files import PathLike
from secagg.federation.file import Federation
from secagg.federation.ledger import FileLedger
from secagg.federation.records import INCOMPLETE, Record, ranges
from secagg.roles import Privacy, accounting
from secagg.wire.identity import Identity


def ledger_of(identity: Identity, state: PathLike | None, *files: Federation) -> FileLedger:
    """`files` are versions of one federation's."""
    budgets = filter(None, (file.budget_of(identity.public) for file in files))
    return FileLedger(identity, state, files[0].aggregator.identity, *budgets)


def _senders(record: Record) -> list[str]:
    sites = record["sites"]
    return [s["name"] for s in sites if s["outcome"] != "absent" or s["reason"] == INCOMPLETE]


def costs_by_round(records: Iterable[Record]) -> dict[int, float]:
    """After each round, the most that any site has spent. A failed or undone round counts."""
    spent, costs = defaultdict[str, float](float), {}
    for record in records:
        if noise := (record.get("terms") or {}).get("privacy"):
            for name in _senders(record):
                spent[name] += accounting.cost_of([noise["noise_multiplier"]])
        costs[record["round"]] = max(spent.values(), default=0.0)
    return costs


def figures(
    federation: Federation,
    records: list[Record] | None = None,
    released: int = 0,
    identity: Identity | None = None,
    state: PathLike | None = None,
) -> dict[str, Any] | None:
    """A site's are by its own ledger. Without that or the records, they are for a new start."""
    reader = identity.public if identity else b""
    if not ((privacy := federation.settings.privacy) and (budget := federation.budget_of(reader))):
        return None
    source, cost = None, 0.0
    if identity and reader in federation.roster:
        ledger = ledger_of(identity, state, federation)
        source, charges = "ledger", ledger.charges()
        cost = accounting.cost_of(charge.noise_multiplier for charge in charges)
        labels = [charge.label for charge in charges if ledger.is_ours(charge)]
        if records is None:
            released = len(labels)
        else:  # the open round may be paid for
            released += federation.label(len(records) + 1).decode() in labels
    elif records is not None:
        source, cost = "records", max(costs_by_round(records).values(), default=0.0)
    to_come = None if federation.rounds is None else max(federation.rounds - released, 0)
    each = accounting.cost_of([privacy.noise_multiplier])
    last = None if to_come is None else accounting.epsilon_of(cost + to_come * each, privacy.delta)
    bare = (r for r in records or () if _senders(r) and not (r.get("terms") or {}).get("privacy"))
    return {
        "source": source,
        "delta": privacy.delta,
        "budget": budget.epsilon,
        "epsilon_of_a_round": privacy.epsilon(),
        "epsilon_so_far": accounting.epsilon_of(cost, privacy.delta),
        "rounds_to_come": to_come,
        "epsilon_in_the_end": last,
        "rounds_in_budget": max(budget.rounds_left(cost, privacy.noise_multiplier), 0),
        "rounds_without_privacy": [record["round"] for record in bare],
    }


def _shown(epsilon: float) -> str:
    return f"{accounting.rounded_up(epsilon):g}"


def _rounds(count: int) -> str:
    return f"{count:,} round{'s' * (count != 1)}"


def in_words(known: dict[str, Any]) -> list[str]:
    source, to_come, left = known["source"], known["rounds_to_come"], known["rounds_in_budget"]
    line = f"Privacy, at delta {known['delta']:g}: epsilon is "
    if source is None:
        line += f"{_shown(known['epsilon_of_a_round'])} after one round"
    else:
        by = "this site's ledger" if source == "ledger" else "the records"
        line += f"{_shown(known['epsilon_so_far'])} so far, by {by}"
    if to_come:
        line += (
            f", and will be {_shown(known['epsilon_in_the_end'])} after the {_rounds(to_come)} to "
            "come, if none fails"
        )
    lines = [f"{line}. The budget of {known['budget']:g} has room for {_rounds(left)}."]
    if to_come and left < to_come:
        lines.append("So the budget runs out first, and a site then refuses to send.")
        if not known["epsilon_so_far"]:
            least = Privacy.multiplier_for(known["budget"], rounds=to_come, delta=known["delta"])
            lines[-1] += f" A noise_multiplier of {least:g} would make it last."
    if bare := known["rounds_without_privacy"]:
        lines.append(f"No epsilon covers {ranges(bare)}, which had no noise.")
    return lines
