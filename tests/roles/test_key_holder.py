"""Which requests a key holder takes. tests/protocol/test_secrecy.py has those that would leak."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from committee import ROBUST, Committee
from support import overtaking, refused

from secagg.errors import RoundError
from secagg.protocol.messages.framing import SignedBody, VerifiedBody, flags
from secagg.protocol.messages.requests import Query, ShareRequest
from secagg.ring.params import N
from secagg.roles import key_holder
from secagg.wire.envelope import Subject

UPDATES = [[1.0], [2.0], [3.0]]


def closed(**options):
    return Committee([0.0], **options).send(UPDATES).handed_over()


def query(parties, panel, listing):
    polynomials = np.zeros((40 + len(listing.clients), 3, N), np.uint32)
    query = Query(listing, bytes(32), [bytes(32)], [polynomials])
    chunks = query.chunks(parties.opening.proposal.parameters)
    return parties.request(Subject.QUERY, flags(panel, len(parties.publics)), *chunks).messages


def test_only_the_aggregator_may_ask():
    parties = closed()
    parties.server = parties.members[0]
    with refused("stranger"):
        parties.heard(0, parties.sum_request([0, 1, 2], [0, 1]))


def test_the_shares_come_first():
    parties = Committee([0.0]).send(UPDATES)
    with pytest.raises(RoundError, match="no shares yet"):
        parties.heard(0, parties.sum_request([0, 1, 2], [0, 1]))


def test_a_request_must_be_for_this_announcement_and_this_key_holder():
    parties = closed()
    holder, shares = parties.holders[0], ShareRequest.chunks(parties.opening, 0, [])
    request = parties.sum_request([0, 1, 2], [0, 1]).messages
    body = VerifiedBody.of(request, parties.server.public, None, Subject.SUM).body
    for subject, chunks in [(Subject.SHARES, shares), (Subject.SUM, [body])]:
        with refused("wrong-round", "another announcement"):
            holder.answer(SignedBody.of(parties.server, subject, bytes([1] * 32), *chunks).messages)
    with refused("wrong-round", "another key holder"):
        parties.holders[1].answer(parties.request(Subject.SHARES, *shares).messages)
    assert parties.finish().selected == [0, 1, 2]


def test_a_query_needs_a_quorum_of_held_shares_and_a_panel_of_2c_plus_1():
    parties = closed(k=5, colluding=2, **ROBUST)
    holder, everyone = parties.holders[0], parties.listing(range(3))
    with pytest.raises(RoundError, match="names 4 key holders, and a panel needs 5"):
        holder.answer(query(parties, range(4), everyone))
    with pytest.raises(RoundError, match="needs 3 valid updates"):
        holder.answer(query(parties, range(5), parties.listing([0])))
    parties.hand(0, [])
    with pytest.raises(RoundError, match="has not opened"):
        holder.answer(query(parties, range(5), everyone))


def test_the_shares_cannot_be_replaced_after_the_query():
    parties = closed(**ROBUST)
    parties.exchange()
    with pytest.raises(RoundError, match="serves only that one"):
        parties.hand(0, [])


def test_a_request_that_has_not_shown_its_head_holds_up_nothing():
    holder = Committee([0.0]).holders[0]

    def stalling():
        aborted = pool.submit(holder.abort)
        wait([aborted], timeout=20)
        yield b"SAMG" if aborted.done() else b"the lock is held"

    with ThreadPoolExecutor(1) as pool, refused("truncated"):
        holder.answer(stalling())


def test_of_two_sums_that_arrive_at_once_one_is_answered():
    """The second arrives after the first has passed the checks, but before it is pinned."""
    parties = closed(min_clients=2)
    first, second = (parties.sum_request([0, 1, 2], range(count)) for count in (3, 2))
    with overtaking(key_holder, "masked_answer", lambda: parties.heard(0, second)) as rivals:
        parties.heard(0, first)
    with pytest.raises(RoundError, match="serves only that one"):
        rivals[0].result()


def test_an_abort_during_an_answer_leaves_nothing_behind():
    parties = closed()
    with overtaking(key_holder, "masked_answer", parties.holders[0].abort):
        parties.heard(0, parties.sum_request([0, 1, 2], range(3)))
    state = parties.holder(0)._state
    assert (state.key, state.shares, state.answers) == (b"", {}, {})
