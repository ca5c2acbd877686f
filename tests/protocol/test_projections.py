"""The key holders' check of a robust query. test_leaks.py has the queries that it refuses."""

from dataclasses import replace

import numpy as np
import pytest
from committee import ROBUST, Committee
from support import P, refused

from secagg import roles
from secagg.protocol.messages.announcement import Announcement, Opening
from secagg.protocol.messages.framing import VerifiedBody, read_flags
from secagg.protocol.messages.requests import Query
from secagg.protocol.projections import checked_squares
from secagg.wire.envelope import Subject


def states(n, size):
    rng = np.random.default_rng(0)
    return [
        {"w": rng.normal(0, 1e-3, size), "bn.running_mean": rng.normal(0, 0.1, 9)} for _ in range(n)
    ]


@pytest.mark.parametrize(("clients", "size"), [(3, 65 * 4096 + 1), (33, 100)])
def test_a_key_holder_finds_the_true_squares_and_any_one_false_value(clients, size):
    sent = states(clients, size)
    parties = Committee(sent[0], clients, 3, **ROBUST).send(sent).handed_over()
    request = parties.aggregator.request(parties.publics[0])
    reader = VerifiedBody.of(request, parties.server.public, None, Subject.QUERY).reader()
    read_flags(reader, 3)
    query, rng = Query.read(reader, parties.opening.proposal), np.random.default_rng(1)
    for key in range(2):
        a = np.concatenate([parties.public(b) for b in parties.scheme.blocks_of(key)])
        expected = (a[:, :, None, :, ::-1].astype(np.int64) * a[:, None] % P).sum(axis=0) % P
        assert np.array_equal(checked_squares(query, key, parties.opening, 2), expected)
        for probe in (0, 39):
            w = [each.copy() for each in query.polynomials]
            w[key][-1, clients + probe, rng.integers(3), rng.integers(4096)] ^= 1
            assert checked_squares(replace(query, polynomials=w), key, parties.opening, 1) is None


@pytest.mark.parametrize("row", [0, 1], ids=["u", "last row"])
def test_a_client_that_signs_another_hash_is_rejected_and_the_round_goes_on(monkeypatch, row):
    sent = states(4, 100)
    parties = Committee(sent[0], 4, 3, **ROBUST).send([None, *sent[1:]])
    keys, dealt = parties.deal()
    own, other = (list(parties.honest(keys, update)) for update in sent[:2])
    hashed = parties.hashed(own, b"")
    hashed[1, row] = parties.hashed(other, b"")[1, row]
    monkeypatch.setattr(parties, "hashed", lambda *_: hashed)
    parties.deliver(parties.forged(0, own, dealt))
    result = parties.finish()
    assert list(result.rejected) == [0]
    assert "not those that it has signed" in result.rejected[0]
    expected = result.coefficients @ [update["w"] for update in sent]
    assert np.abs(result.weights["w"] - expected).max() <= result.error_bound


def reannounced(parties, **changes):
    """Return the round's announcement with another proposal, which all key holders have taken."""
    proposal = replace(parties.opening.proposal, **changes)
    offers = (
        replace(offer, message=offer.signed_by(identity, proposal, offer.key))
        for offer, identity in zip(parties.opening.offers, parties.holder_ids, strict=True)
    )
    opening = Opening(proposal, tuple(offers))
    return Announcement.signed_by(parties.server, opening, parties.scheme.parameters)


def test_a_client_checks_the_number_of_ciphertexts_that_key_holders_are_told():
    parties = Committee(states(1, 13_000)[0], 3, 3, **ROBUST)
    stated = parties.opening.proposal.safeguards
    assert stated.ciphertexts == (4, 3)
    false = reannounced(parties, safeguards=replace(stated, ciphertexts=(3, 3)))
    with refused("malformed", "numbers of ciphertexts"):
        Announcement.verified(false, parties.server.public)


def test_a_client_checks_the_topic():
    model = states(1, 10)[0]
    parties = Committee(model, 3, 3, reference=model)
    stated = replace(parties.opening.proposal.safeguards, topic=bytes(32))
    false = Announcement.verified(reannounced(parties, safeguards=stated), parties.server.public)
    own = parties.configuration, parties.committee
    with refused("malformed", "topic"):
        roles.ClientRole(parties.members[0], false, *own, reference=model)


@pytest.mark.parametrize("lack", [{"safeguards": None}, {"is_hashed": False}], ids=str)
def test_no_party_joins_a_round_of_an_earlier_release(lack):
    parties = Committee(states(1, 10)[0], 3, 3)
    earlier = Announcement.verified(reannounced(parties, **lack), parties.server.public)
    with refused("version", "earlier release.*upgrade secagg"):
        roles.ClientRole(parties.members[0], earlier, parties.configuration, parties.committee)
    with refused("version", "earlier release.*upgrade secagg"):
        parties.holder(0, earlier.proposal.signed_by(parties.server))
