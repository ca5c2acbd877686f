"""The roles with a journal: they go on from it, and let nothing out that it has not kept."""

from types import SimpleNamespace

import numpy as np
import pytest
from committee import Committee
from support import MemoryJournal, refused

from secagg import Identity, rules
from secagg.errors import RoundError, StorageError
from secagg.roles import KeyHolderRole, Receipt, SumMemory

UPDATES = [[float(value)] for value in range(6)]


def test_a_replayed_round_draws_the_same_buckets():
    """Other buckets would be another sum, which the key holders would refuse."""
    parties = Committee([0.0], 6, 1, rule=rules.TrimmedMean(1), min_clients=2)
    parties.send(UPDATES).handed_over().exchange()
    [holder], sums = parties.publics, set()
    for _ in range(4):
        sums.add(b"".join(parties.aggregator.request(holder)))
        parties.restart_aggregator()
        parties.aggregator.close()
    assert len(sums) == 1
    assert 0.49 < parties.finish().weights[0][0] < 4.51


@pytest.mark.parametrize("is_statement", [False, True])
def test_a_segment_that_the_journal_cannot_keep_is_not_accepted(is_statement):
    parties = Committee(update := np.zeros(300 if is_statement else 3))
    journal, make = parties.journal, parties.statement if is_statement else parties.upload
    first, second = (make(1, update, attempt=attempt) for attempt in (0, 1))
    journal.full = True
    with pytest.raises(StorageError):
        parties.deliver(first)
    assert not parties.aggregator.uploads | parties.aggregator.statements
    journal.full = False
    parties.deliver([first[1], *second])
    assert journal.segments == [
        (Receipt(1, 0, 1, False, is_statement), first[1]),
        (Receipt(1, 1, 0, True, is_statement), second[0]),
        (Receipt(1, 1, 1, False, is_statement), second[1]),
    ]


def test_a_key_holder_makes_no_offer_before_its_key_is_stored():
    parties = Committee([0.0], k=1)
    parties.journals[0].full = True
    with pytest.raises(StorageError):
        parties.holder(0, parties.aggregator.proposal)


def test_a_pin_that_could_not_be_stored_is_stored_before_a_repeat_is_answered():
    parties = Committee([0.0], k=1, min_clients=2).send(UPDATES[:3]).handed_over()
    request, [journal] = parties.sum_request([0], [0, 1, 2]), parties.journals
    journal.full = True
    with pytest.raises(StorageError):
        parties.heard(0, request)
    with pytest.raises(StorageError):
        parties.holders[0].attest(request.messages)
    journal.full = False
    parties.heard(0, request)
    parties.restart_holders()
    with pytest.raises(RoundError, match="serves only that one"):
        parties.heard(0, parties.sum_request([0], [0, 1]))


def test_an_expired_key_leaves_the_journal_as_soon_as_the_round_is_resumed(monkeypatch):
    parties = Committee([0.0], k=1)
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 2.0**40)
        parties.restart_holders()
    assert parties.holder(0).phase == "failed"


def test_an_empty_journal_has_no_round_to_resume():
    assert KeyHolderRole.resume(Identity.generate(), MemoryJournal(), SumMemory(None)) is None


@pytest.mark.parametrize("rule", [None, rules.NormClip()], ids=["uploads", "statements"])
def test_an_aggregator_refuses_a_journal_that_holds_another_round(rule):
    parties = Committee([0.0], rule=rule).send(UPDATES[:3]).handed_over()
    parties.holders = [parties.holder(h, parties.aggregator.proposal) for h in range(4)]
    parties.aggregator = parties.proposed()
    parties.aggregator.open(holder.offer for holder in parties.holders)
    with pytest.raises(StorageError, match="holds another round"):
        parties.send(UPDATES[:3]).aggregator.close()


@pytest.mark.parametrize(
    ("name", "damaged", "words"),
    [
        ("open/closed", lambda entry: entry[:-3] + b"\1\0\0", "too few senders"),
        ("open/closed", lambda entry: entry + b"\0", None),
        ("open/answers/0", lambda entry: entry[:5] + b"\2" + entry[6:] * 2, "a key holder twice"),
        ("open/answers/0", lambda entry: entry + b"\0", None),
    ],
    ids=["senders", "long close", "holder twice", "long answers"],
)
def test_an_aggregator_refuses_a_damaged_entry(name, damaged, words):
    parties = Committee([0.0], k=1).send(UPDATES[:3]).handed_over()
    parties.journal.entries[name] = damaged(parties.journal.entries[name])
    parties.restart_aggregator()
    with refused("malformed", words):
        parties.aggregator.close()


def test_an_aggregator_reopens_only_its_own_announcement():
    parties = Committee([0.0])
    others = SimpleNamespace(ids=[Identity.generate(), *parties.ids[1:]])
    with refused("stranger"):
        parties.proposed().reopen(Committee([0.0], like=others).aggregator.announcement)
    with refused("wrong-round"):
        parties.proposed().reopen(Committee([0.0], like=parties).aggregator.announcement)
