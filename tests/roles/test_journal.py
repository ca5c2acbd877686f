"""The roles with a journal: they go on from it, and let nothing out that it has not kept."""

import numpy as np
import pytest
from support import MemoryJournal, Parties, journaled

from secagg import KeyHolder, rules
from secagg.errors import RoundError, StorageError, UsageError
from secagg.protocol.journal import Vault
from secagg.roles import STATE, Receipt, request_id

UPDATES = [[float(value)] for value in range(6)]
RULES = [None, rules.TrimmedMean(1)]  # the second draws its buckets at random


def resumed_holder(parties, journal):
    policy = {"aggregator": parties.server.public, "roster": parties.roster}
    return KeyHolder(parties.holder_id, None, journal=journal, **policy)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_both_servers_go_on_from_their_journals_before_each_exchange(rule):
    own, holders = MemoryJournal(), MemoryJournal()
    parties = Parties([0.0], 6, rule=rule, journal=own, holder_journal=holders).send(UPDATES)
    sums, last = set(), []

    def ask(request):
        last[:] = request
        return resumed_holder(parties, holders).answer(last)

    for _ in range(3):
        aggregator = journaled(
            parties.server,
            [0.0],
            key_holder=parties.holder_id.public,
            roster=parties.roster,
            rule=rule,
            journal=(replaying := MemoryJournal(own.entries)),
        )
        assert aggregator.proposal == parties.aggregator.proposal
        aggregator.open(parties.aggregator.announcement)
        for _, segment in own.segments:
            aggregator.receive(segment)
        result = aggregator.finish(ask)
        sums.add(b"".join(last))
        own.entries = replaying.entries
    assert len(sums) == 1  # the same buckets and the same noise, so a replay shows nothing new
    assert 1.49 < result.weights[0][0] < 3.51


def test_a_segment_that_the_journal_cannot_keep_is_not_accepted():
    journal, update = MemoryJournal(), np.zeros(140_000)
    parties = Parties(update, journal=journal)
    first, second = (parties.upload(1, update, attempt=attempt) for attempt in (0, 1))
    journal.full = True
    with pytest.raises(StorageError):
        parties.deliver(first)
    assert not parties.aggregator.uploads
    journal.full = False
    parties.deliver([first[1], *second])
    assert journal.segments == [
        (Receipt(1, 0, 1, replaces=False), first[1]),
        (Receipt(1, 1, 0, replaces=True), second[0]),
        (Receipt(1, 1, 1, replaces=False), second[1]),
    ]


class FailsAtWrite(MemoryJournal):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def write(self, name, data):
        self.full = len(self.writes) + 1 == self.number
        super().write(name, data)


@pytest.mark.parametrize(("write", "phase"), [(2, "open"), (3, "released")], ids=["pin", "answer"])
def test_nothing_is_decrypted_before_the_pin_or_answered_before_the_record(write, phase):
    journal = FailsAtWrite(write)
    parties = Parties([0.0], 2, holder_journal=journal).send(UPDATES[:2])
    parties.aggregator.close()
    request = list(parties.aggregator.request())
    for _ in range(2):
        with pytest.raises(StorageError):
            parties.holder.answer(request)
        with pytest.raises(StorageError):
            parties.holder.stored_answer(request_id(request[0]))
    assert parties.holder.phase == phase
    journal.number = 0
    assert parties.finish().weights[0] == pytest.approx([0.5], abs=1e-6)
    assert resumed_holder(parties, journal).phase == "released"


def test_a_pin_and_an_abort_outlast_a_restart():
    parties = Parties([0.0], holder_journal=(journal := MemoryJournal())).send(UPDATES[:3])
    parties.aggregator.close()
    head, part = parties.aggregator.request()
    parties.holder.answer([head, part])
    pinned = MemoryJournal({STATE: journal.writes[1]})  # as if it had died while decrypting
    with pytest.raises(RoundError, match="another request"):
        resumed_holder(parties, pinned).answer(parties.sum_request([1, 1, 0]))
    resumed_holder(parties, pinned).abort()
    with pytest.raises(RoundError, match="key is deleted"):
        resumed_holder(parties, pinned).answer([head, part])


def test_a_journal_sees_no_secret():
    own, holders = MemoryJournal(), MemoryJournal()
    parties = Parties([0.0], journal=own, holder_journal=holders)
    seed, key = Vault(parties.server, own).seed("sealing"), parties.holder_state.key.to_bytes()
    assert len(own.writes) == len(holders.writes) == 1
    assert seed not in own.writes[0]
    assert not any(key[at : at + 32] in holders.writes[0] for at in range(0, len(key) - 32, 999))


@pytest.mark.parametrize("journal", [None, MemoryJournal()])
def test_there_is_no_going_on_without_a_stored_round(journal):
    with pytest.raises(UsageError, match="no round to go on with"):
        resumed_holder(Parties([0.0]), journal)
