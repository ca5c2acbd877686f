"""The rule on repeats for sums, as a site and a key holder apply it, with no service."""

from dataclasses import replace
from pathlib import Path

import pytest
from support import refused

from secagg import Identity
from secagg.errors import RoundError
from secagg.federation.file import Federation
from secagg.roles import AggregatorRole, HolderConfiguration, Rosters, SumMemory
from secagg.sums.summand import Summand
from secagg.weights import Weights

HUB, HOLDER = Identity.generate(), Identity.generate().public
SITES = {name: Identity.generate().public for name in "abcdefg"}
ASKED = Summand(1, "total", None).description


def federation_of(sites, options=""):
    members = [("key_holders", "holder", HOLDER), *(("sites", n, SITES[n]) for n in sites)]
    text = f'[round]\n{options}\n[aggregator]\nurl = "https://127.0.0.1:8470"\n'
    text += f'identity = "{HUB.public.hex()}"\n'
    text += "".join(f'[[{s}]]\nname = "{n}"\nidentity = "{i.hex()}"\n' for s, n, i in members)
    return Federation.parse(text.encode(), Path())


def sum_in(federation):
    own = ASKED.configuration(federation), ASKED.scheme(federation)
    return AggregatorRole(HUB, *own, federation.committee, federation.roster)


@pytest.mark.parametrize(
    ("earlier", "sites", "options", "exposed"),
    [
        (["abc"], "cba", "", ""),
        (["abc"], "abcd", "", "d"),
        (["abc"], "abcde", "", "de"),
        (["abc"], "abcdef", "", ""),
        (["abc", "abcdef"], "abcde", "", "def"),
        (["abcd"], "abce", "", "de"),
        (["abc"], "abcde", 'may_reveal_sums = ["d"]', "e"),
        (["abc"], "abcde", 'may_reveal_sums = ["d"]\nmay_reveal = ["e"]', ""),
    ],
)
def test_a_site_refuses_a_roster_that_is_near_any_earlier_one(
    tmp_path, earlier, sites, options, exposed
):
    def enter(federation):
        role = sum_in(federation)
        Rosters(SumMemory(tmp_path)).enter(role.proposed, role.configuration.may_reveal)

    for roster in earlier:
        enter(federation_of(roster))
    told = ""
    try:
        enter(federation_of(sites, options))
    except RoundError as error:
        told = str(error)
        enter(federation_of(earlier[-1]))  # a roster that was refused does not count
    assert "".join(name for name, site in SITES.items() if site.hex()[:8] in told) == exposed


def test_a_key_holder_takes_a_waiver_for_sums_in_no_round_of_training():
    federation = federation_of("abcd", 'may_reveal_sums = ["d"]')
    parties = {"roster": federation.roster, "committee": federation.committee}
    own = HolderConfiguration(aggregator=HUB.public, may_reveal_sums=[SITES["d"]], **parties)
    assert own.check(HOLDER, sum_in(federation).proposal).safeguards.may_reveal == {SITES["d"]}
    waived = replace(federation.configuration, may_reveal=[SITES["d"]])
    training = AggregatorRole(HUB, waived, federation.scheme(Weights([0.0])), **parties)
    with refused("policy", "may reveal the update"):
        own.check(HOLDER, training.proposal)
