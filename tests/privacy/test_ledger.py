"""A site's ledger, with no service."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from committee import Committee
from gaussian import analytic

import secagg
from secagg.audit.spending import costs_by_round
from secagg.errors import BudgetError, MismatchError, StorageError
from secagg.roles import Noise, accounting
from secagg.storage.ledger import Budget, FileLedger

NOISE, SITE, MODEL = Noise(1.0, 2.0, 1), secagg.Identity.generate(), {"w": np.zeros(3)}


def ledger(folder, rounds=3, aggregator=b"a"):
    """Return a ledger whose budget is exactly the ε of this many rounds."""
    return FileLedger(SITE, folder, aggregator, Budget(analytic(2, rounds), 1e-5))


def spend(account, *announcements, noise=NOISE):
    for announcement in announcements:
        account.charge(str(announcement).encode(), noise, b"round")
    return account


@pytest.mark.parametrize("rounds", [1, 3, 7])
def test_a_budget_allows_exactly_its_rounds(tmp_path, rounds):
    spend(ledger(tmp_path, rounds), *range(rounds))
    again = ledger(tmp_path, rounds)
    for step in (lambda: again.admit(b"next", NOISE), lambda: spend(again, "next")):
        with pytest.raises(BudgetError, match=f"past its budget.*has {rounds} round"):
            step()
    assert len(again.charges()) == rounds


def test_an_announcement_is_charged_once_even_the_last_that_fits(tmp_path):
    assert len(spend(ledger(tmp_path, 2), 0, 0, 1, 1, 0).charges()) == 2


def test_a_round_with_less_noise_costs_more(tmp_path):
    account = spend(ledger(tmp_path, 5), 0, noise=Noise(1.0, 1.0, 1))
    spend(account, 1)
    with pytest.raises(BudgetError):
        spend(account, 2)


def test_every_aggregator_draws_on_one_budget(tmp_path):
    spend(ledger(tmp_path), 0, 1, 2)
    with pytest.raises(BudgetError):
        spend(ledger(tmp_path, aggregator=b"b"), 3)


def test_a_round_without_noise_is_refused_from_the_same_aggregator(tmp_path):
    spend(ledger(tmp_path), 0)
    FileLedger(SITE, tmp_path, b"b").admit(b"", None)
    with pytest.raises(BudgetError, match="would void their epsilon"):
        FileLedger(SITE, tmp_path, b"a").admit(b"", None)


def test_charges_at_one_time_neither_overdraw_nor_hide_each_other(tmp_path):
    def attempt(number):
        with suppress(BudgetError):
            return spend(ledger(tmp_path, 10), number)

    ledger(tmp_path).admit(b"", NOISE)  # which imports the accountant
    with ThreadPoolExecutor(16) as pool:
        allowed = list(filter(None, pool.map(attempt, range(32))))
    assert len(allowed) == len({c.announcement for c in ledger(tmp_path).charges()}) == 10


@pytest.mark.parametrize(
    "damage", [None, "", "[]", {"noise_multiplier": 0}, {"noise_multiplier": 1e999}, {"version": 2}]
)
def test_a_damaged_ledger_stops_the_site(tmp_path, damage):
    account = spend(ledger(tmp_path), 0, 1)
    entry = json.loads((path := account.folder / "1").read_text())
    path.unlink()
    if damage is not None:
        path.write_text(damage if isinstance(damage, str) else json.dumps(entry | damage))
    with pytest.raises(StorageError, match="later release" if damage == {"version": 2} else "/1"):
        spend(account, 2)


def test_the_remedy_for_a_lost_entry_works(tmp_path):
    account = spend(ledger(tmp_path), 0, 1)
    (account.folder / "1").write_bytes((account.folder / "2").read_bytes())
    spend(account, 2)
    with pytest.raises(BudgetError):
        spend(account, 3)


def test_a_client_is_charged_before_its_first_segment_and_not_for_a_mistake(tmp_path):
    parties = Committee(MODEL, 3, 1, privacy=secagg.Privacy(clip_norm=1, noise_multiplier=2))
    client = parties.client_role(0, ledger=(account := ledger(tmp_path, 1)))
    with pytest.raises(MismatchError):
        client.upload({"w": np.zeros(4)})
    assert account.charges() == []
    client.upload(MODEL)
    assert len(account.charges()) == 1


def test_a_client_sends_nothing_if_its_budget_has_gone_since_it_joined(tmp_path):
    parties = Committee(MODEL, 3, 1, privacy=secagg.Privacy(clip_norm=1, noise_multiplier=2))
    client = parties.client_role(0, ledger=ledger(tmp_path, 1))
    spend(ledger(tmp_path, 1), "elsewhere")
    with pytest.raises(BudgetError):
        client.upload(MODEL)
    with pytest.raises(BudgetError):
        parties.client_role(0, ledger=ledger(tmp_path, 1))


@pytest.mark.parametrize(
    ("site", "rounds"),
    [
        ({"reason": "it sent nothing"}, 0),
        ({"reason": "in any words", "partial": True}, 1),
        ({"reason": "its upload was incomplete"}, 1),  # as stored before the key `partial`
    ],
)
def test_the_records_charge_a_round_to_which_a_site_sent_only_a_part(site, rounds):
    record = {"round": 1, "terms": {"privacy": {"noise_multiplier": 2}}}
    record["sites"] = [{"name": "North", "outcome": "absent", **site}]
    [cost] = costs_by_round([record], 1, secagg.Privacy(clip_norm=1, noise_multiplier=2)).values()
    assert cost == accounting.cost_of([2] * rounds)
