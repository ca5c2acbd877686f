"""A party checks a round's parameters against its own configuration, and takes none on trust."""

import numpy as np
import pytest
from committee import ROBUST, Committee
from support import MemoryJournal, Parties, refused

import secagg
from secagg import rules
from secagg.errors import MismatchError, RoundError, UsageError

STRANGER = secagg.Identity.generate().public


@pytest.mark.parametrize(
    ("theirs", "own", "option"),
    [
        ({"colluding": 0}, {"colluding": None}, "colluding"),
        ({"degrees": [1, 10, 1]}, {"degrees": None}, "degrees"),
        ({"max_degree": 9}, {"max_degree": None}, "max_degree"),
        ({"max_degree": 99}, {"max_degree": 9}, "max_degree"),
        ({"rule": rules.NormClip()}, {"rule": None}, "rule"),
        ({"rule": rules.Sum()}, {"rule": None}, "rule"),
        ({"rule": rules.GeometricMedian()}, {"rule": rules.NormClip()}, "rule"),
        ({"rule": rules.TrimmedMean(0)}, {"rule": rules.NormClip()}, "rule"),
        ({"rule": rules.FLTrust([1.0])}, {"rule": rules.NormClip()}, "rule"),
        ({"bound": 1.0}, {"bound": None}, "bound"),
        ({}, {"bound": 64}, "bound"),
        (ROBUST, {"max_norm": None}, "max_norm"),
        ({"rule": rules.NormClip()}, {"max_norm": 8}, "max_norm"),
        ({"bits": 8}, {"bits": None}, "bits"),
        ({"bits": 8}, {"bits": 16}, "bits"),
        ({"min_clients": 1}, {"min_clients": None}, "min_clients"),
    ],
)
def test_a_client_refuses_parameters_that_it_did_not_agree_to(theirs, own, option):
    parties = Committee([0.0], **theirs)
    parties.client(0)
    with refused("policy", f"agree on {option}="):
        parties.client(0, **own)


def test_everyone_refuses_a_committee_that_it_did_not_agree_to():
    parties = Committee([0.0])
    for own in (
        [*parties.publics, STRANGER],
        [*parties.publics[:3], STRANGER],
        parties.publics[:3],
    ):
        with refused("policy", "agree on key_holders="):
            parties.client(0, key_holders=own)
        with refused("policy", "agree on key_holders="):
            parties.holder(0, parties.aggregator.proposal, key_holders=own)
    parties.client(0, key_holders=parties.publics[::-1])
    with pytest.raises(RoundError, match="needs offers from 3 key holders and has 1"):
        Committee([0.0], absent=[1, 2, 3])


def test_a_client_refuses_a_parameter_that_the_round_calls_a_statistic():
    model = {"w": [1.0], "v": [1.0]}
    parties = Committee(secagg.Weights(model, kinds={"v": "running_mean"}), **ROBUST)
    with pytest.raises(MismatchError, match=r"'v'.*kind"):
        parties.client(0).upload(model)


def test_where_key_holders_are_sites_a_cohort_has_two_more_than_collude():
    server, *sites = (secagg.Identity.generate() for _ in range(5))
    known = {"roster": (everyone := [site.public for site in sites]), "key_holders": everyone}
    proposal = secagg.Aggregator(server, [0.0], min_clients=2, **known).proposal
    with refused("policy", "result of 2 clients, and this party asks for 3"):
        secagg.KeyHolder(sites[0], proposal, aggregator=server.public, **known)
    with pytest.raises(UsageError, match="aggregator is a key holder"):
        secagg.Aggregator(sites[0], [0.0], colluding=0, **known)


def test_a_client_with_a_journal_joins_one_announcement_of_a_round():
    first, journal = Committee([0.0], label=b"round 1"), MemoryJournal()
    first.client_role(0, journal=journal)
    first.client_role(0, journal=journal)
    with refused("wrong-round", "another announcement"):
        Committee([0.0], like=first, label=b"round 1").client_role(0, journal=journal)
    Committee([0.0], like=first, label=b"round 2").client_role(0, journal=journal)
    with refused("wrong-round", "label b'round 01', and not b'round 1'"):
        Committee([0.0], like=first, label=b"round 01").client_role(
            0, label=b"round 1", journal=journal
        )
    with pytest.raises(UsageError, match="label="):
        Committee([0.0], like=first).client_role(0, journal=journal)


@pytest.mark.parametrize(
    ("theirs", "own", "words"),
    [
        ({"rule": rules.NormClip()}, {"rule": None}, "is robust, .* it is linear"),
        ({"max_degree": 1}, {"max_degree": None}, "lets clients state .* it has fixed"),
        ({"rule": rules.MultiKrum(1)}, {"rule": rules.MultiKrum(2)}, "quorum 5, .* quorum 7"),
        ({"rule": rules.TrimmedMean(0)}, {"rule": rules.NormClip()}, "opens buckets .* one sum"),
    ],
    ids=["mode", "declared", "quorum", "reducer"],
)
def test_a_refusal_says_what_the_round_does_and_what_the_client_wants(theirs, own, words):
    with refused("policy", words):
        Parties([0.0], 7, min_clients=3, **theirs).client(0, **own)


def test_a_client_joins_a_round_that_needs_more_updates_than_it_asks_for():
    parties = Parties([0.0], 7, rule=rules.MultiKrum(2))
    assert parties.client(0, rule=rules.MultiKrum(1), min_clients=1).segment_count == 2


def test_a_client_checks_the_parties_the_reference_and_the_plan():
    plan, other = bytes([1] * 32), secagg.Identity.generate()
    parties = Parties([0.0], reference=[1.0], plan=plan, label=b"round 7")
    assert parties.client(0, aggregator=parties.server.public, label=None).label == b"round 7"
    with refused("stranger"):
        parties.client(0, aggregator=other.public)
    for options, words in [
        ({"reference": None}, "the round has a reference"),
        ({"reference": [2.0]}, "the reference differs"),
        ({"plan": bytes([2] * 32)}, "another plan"),
        ({"plan": None}, "another plan"),
    ]:
        with pytest.raises(MismatchError, match=words):
            parties.client(0, **options)
    with pytest.raises(MismatchError, match="has no reference"):
        Parties([1.0]).client(0, reference=[1.0])
    with pytest.raises(UsageError, match="label must be bytes"):
        parties.client(0, label="round 7")
    with pytest.raises(MismatchError, match="dtype"):
        parties.client(0).upload(np.int64([0]))
    parties.members[0] = other
    with refused("stranger", "roster"):
        parties.client(0)


def test_a_key_holder_checks_the_proposal():
    parties = Parties([0.0], min_clients=1)
    proposal = parties.aggregator.proposal
    for code, words, own in [
        ("stranger", None, {"aggregator": parties.roster[0]}),
        ("policy", "not on the roster", {"roster": parties.roster[1:]}),
        ("policy", "agree on min_clients=", {"min_clients": 2}),
    ]:
        with refused(code, words):
            parties.holder(0, proposal, **own)
    parties.holder(0, proposal, roster=[STRANGER, *parties.roster])
    parties.holder_ids[0] = secagg.Identity.generate()
    with refused("stranger", "for other key holders"):
        parties.holder(0, proposal)
