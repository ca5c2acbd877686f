"""How much ε a private federation has spent and will spend, as figures and as text."""

from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple, TypedDict

from secagg._util.files import PathLike
from secagg.audit.records import FAILED, Record, ranges
from secagg.audit.sums import SumsVerdict
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.roles import Privacy, accounting, multiplier_for
from secagg.storage import migrations
from secagg.storage.ledger import FileLedger
from secagg.wire.identity import Identity


def ledger_of(identity: Identity, state: PathLike | None, *files: Federation) -> FileLedger:
    """Return a site's ledger, which enforces the budget in each version of the federation file."""
    budgets = filter(None, (file.budget_of(identity.public) for file in files))
    return FileLedger(identity, state, files[0].aggregator.identity, *budgets)


def _senders(record: Record) -> list[str]:
    """Return the sites that have sent anything, since a site pays before its first segment."""
    return [
        site["name"]
        for site in record["sites"]
        if site["outcome"] != "absent" or site.get("partial") or migrations.was_partial(site)
    ]


def _noise(record: Record) -> dict[str, float]:
    return parameters.get("privacy", {}) if (parameters := record.get("terms")) else {}


def _without_noise(records: list[Record]) -> list[int]:
    return [record["round"] for record in records if _senders(record) and not _noise(record)]


def costs_by_round(records: list[Record], ended: int, privacy: Privacy) -> dict[int, float]:
    """Return the cost up to each round, for a site that has sent whenever any site did.

    A failed or undone round counts too. One without a valid record is charged by `privacy`, and so
    is one that an upgrade has ended, whose record lists no sites.
    """
    records = [record for record in records if record["sites"] or record["outcome"] != FAILED]
    sent = {r["round"]: _noise(r).get("noise_multiplier") if _senders(r) else None for r in records}
    each = (sent.get(number, privacy.noise_multiplier) for number in range(1, ended + 1))
    return dict(enumerate(accumulate(accounting.cost_of([z] if z else []) for z in each), 1))


class Past(NamedTuple):
    records: list[Record]  # those that have been verified
    ended: int
    released: int
    sums: SumsVerdict


def cost_of_sums(sums: SumsVerdict, privacy: Privacy) -> float:
    ended = sums.checkpoint.ended
    return costs_by_round(list(sums.chain.sound.values()), ended, privacy).get(ended, 0.0)


class PrivacyFigures(TypedDict):
    source: Literal["ledger", "records"] | None  # None for a federation that has not begun
    delta: float
    budget: float
    epsilon_of_a_round: float
    epsilon_so_far: float
    rounds_to_come: int | None
    epsilon_in_the_end: float | None
    rounds_in_budget: int
    rounds_without_privacy: list[int]
    sums_without_privacy: list[int]
    rounds_not_in_ledger: int


def figures(
    federation: Federation,
    past: Past | None = None,
    identity: Identity | None = None,
    state: PathLike | None = None,
) -> PrivacyFigures | None:
    """Return the figures, or None if the federation is not private.

    A site's come from its ledger, and anyone else's from the `past`, or else from a new start.
    """
    reader = identity.public if identity else b""
    privacy, budget = federation.configuration.privacy, federation.budget_of(reader)
    if not (privacy and budget):
        return None
    records, ended, released = past[:3] if past else ([], 0, 0)
    sums = list(past.sums.chain.sound.values()) if past else []
    source: Literal["ledger", "records"] | None = None
    cost, forgotten, planned = 0.0, 0, federation.rounds
    if identity and reader in federation.roster:
        ledger = ledger_of(identity, state, federation)
        source, charges = "ledger", ledger.charges()
        cost = accounting.cost_of(charge.noise_multiplier for charge in charges)
        labels = [charge.label for charge in charges if ledger.is_ours(charge)]
        name = federation.sites[federation.roster.index(reader)].name
        recorded = sum(name in _senders(record) for record in records + sums if _noise(record))
        forgotten = max(recorded - len(labels), 0)
        if past is None and labels:
            planned = None  # only the records tell which of those have failed
        if federation.label(ended + 1).to_bytes().decode() in labels:
            released += 1  # the site has paid for the open round already
    elif past is not None:
        source, cost = "records", costs_by_round(records, ended, privacy).get(ended, 0.0)
        cost += cost_of_sums(past.sums, privacy)
    to_come = None if planned is None else max(planned - released, 0)
    each = accounting.cost_of([privacy.noise_multiplier])
    last = None if to_come is None else accounting.epsilon_of(cost + to_come * each, privacy.delta)
    return {
        "source": source,
        "delta": privacy.delta,
        "budget": budget.epsilon,
        "epsilon_of_a_round": privacy.epsilon(),
        "epsilon_so_far": accounting.epsilon_of(cost, privacy.delta),
        "rounds_to_come": to_come,
        "epsilon_in_the_end": last,
        "rounds_in_budget": max(budget.rounds_left(cost, privacy.noise_multiplier), 0),
        "rounds_without_privacy": _without_noise(records),
        "sums_without_privacy": _without_noise(sums),
        "rounds_not_in_ledger": forgotten,
    }


def of_delta(federation: Federation) -> str | None:
    """Return a warning if δ is large for this number of sites."""
    privacy, sites = federation.configuration.privacy, len(federation.sites)
    if not privacy or privacy.delta * sites < 0.1:
        return None
    return (
        f"a delta of {privacy.delta:g} allows that chance of exposing each site, which is much "
        f"among {sites} sites; lower it"
    )


def _rounds(count: int) -> str:
    return f"{count:,} round{'s' * (count != 1)}"


def in_words(known: PrivacyFigures) -> list[str]:
    source, to_come, left = known["source"], known["rounds_to_come"], known["rounds_in_budget"]
    shown = accounting.shown
    line = f"Privacy, at delta {known['delta']:g}: epsilon is "
    if source is None:
        line += f"{shown(known['epsilon_of_a_round'])} after one round from a new start"
    else:
        by = "this site's ledger" if source == "ledger" else "the records"
        line += f"{shown(known['epsilon_so_far'])} so far, by {by}"
    if to_come and (last := known["epsilon_in_the_end"]) is not None:
        line += f", and will be {shown(last)} after the {_rounds(to_come)} to come, if none fails"
    lines = [f"{line}. The budget of {known['budget']:g} has room for {_rounds(left)}."]
    if to_come and left < to_come:
        lines.append("So the budget runs out first, and a site then refuses to send.")
        if not known["epsilon_so_far"]:
            with suppress(UsageError):  # no multiplier is large enough
                least = multiplier_for(known["budget"], rounds=to_come, delta=known["delta"])
                lines[-1] += f" A noise_multiplier of {least:g} would make it last."
        elif not left:
            lines[-1] += " To end the study there, lower rounds in the aggregator's file."
    if bare := known["rounds_without_privacy"]:
        lines.append(f"No epsilon covers {ranges(bare)}, which had no noise.")
    if bare := known["sums_without_privacy"]:
        lines.append(f"No epsilon covers {ranges(bare, 'sum')}, which had no noise.")
    if forgotten := known["rounds_not_in_ledger"]:
        lines.append(
            f"The records have this site in {_rounds(forgotten)} more than its ledger does, so it "
            "has spent more than that. Send only with the state folder that has the whole ledger."
        )
    return lines
