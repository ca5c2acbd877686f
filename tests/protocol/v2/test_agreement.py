"""A party checks a round's terms against its own, never against the aggregator's."""

import pytest
from committee import ROBUST, Committee
from support import MemoryJournal, refused

import secagg
from secagg import rules
from secagg.errors import MismatchError, RoundError, UsageError

STRANGER = secagg.Identity.generate().public


@pytest.mark.parametrize(
    ("theirs", "own", "option"),
    [
        ({"colluding": 0}, {"colluding": None}, "colluding"),
        ({"degrees": [1, 1000, 1]}, {"degrees": None}, "degrees"),
        ({"max_degree": 9}, {"max_degree": None}, "max_degree"),
        ({"max_degree": 99}, {"max_degree": 9}, "max_degree"),
        ({"rule": rules.NormClip()}, {"rule": None}, "rule"),
        ({"rule": rules.Sum()}, {"rule": None}, "rule"),
        ({"rule": rules.GeometricMedian()}, {"rule": rules.NormClip()}, "rule"),
        ({"rule": rules.TrimmedMean(0)}, {"rule": rules.NormClip()}, "rule"),
        ({"rule": rules.FLTrust([1.0])}, {"rule": rules.NormClip()}, "rule"),
        ({"bound": 1.0}, {"bound": None}, "bound"),
        (ROBUST, {"max_norm": None}, "max_norm"),
        ({"min_clients": 1}, {"min_clients": None}, "min_clients"),
    ],
)
def test_a_client_refuses_terms_that_it_did_not_agree_to(theirs, own, option):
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
    with pytest.raises(RoundError, match="needs offers from 2 key holders and has 1"):
        Committee([0.0], absent=[1, 2, 3])


def test_a_client_refuses_a_parameter_that_the_round_calls_a_statistic():
    model = {"w": [1.0], "v": [1.0]}
    parties = Committee(secagg.Weights(model, kinds={"v": "running_mean"}), **ROBUST)
    with pytest.raises(MismatchError, match=r"'v'.*kind"):
        parties.client(0).upload(model)


def test_where_key_holders_are_sites_a_cohort_has_two_more_than_collude():
    server, *sites = (secagg.Identity.generate() for _ in range(5))
    seats = {"roster": (everyone := [site.public for site in sites]), "key_holders": everyone}
    proposal = secagg.Aggregator(server, [0.0], min_clients=2, **seats).proposal
    with refused("policy", "result of 2 clients, and this party asks for 3"):
        secagg.KeyHolder(sites[0], proposal, aggregator=server.public, **seats)
    with pytest.raises(UsageError, match="aggregator is a key holder"):
        secagg.Aggregator(sites[0], [0.0], colluding=0, **seats)


def test_a_client_with_a_journal_joins_one_announcement_of_a_round():
    first, journal = Committee([0.0], label=b"round 1"), MemoryJournal()
    first.client(0, journal=journal)
    first.client(0, journal=journal)
    with refused("wrong-round", "another announcement"):
        Committee([0.0], like=first, label=b"round 1").client(0, journal=journal)
    Committee([0.0], like=first, label=b"round 2").client(0, journal=journal)
    with refused("wrong-round", "label b'round 01', and not b'round 1'"):
        Committee([0.0], like=first, label=b"round 01").client(0, label=b"round 1", journal=journal)
    with pytest.raises(UsageError, match="label="):
        Committee([0.0], like=first).client(0, journal=journal)
