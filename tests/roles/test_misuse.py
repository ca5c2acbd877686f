"""A caller's mistakes with the public classes."""

import pytest
from support import Parties

import secagg
from secagg import Cipher, Identity, Weights, rules
from secagg.errors import UsageError

ONES = [[1.0]] * 3


def propose(model=(1.0,), identity=None, **options):
    holder, *roster = (Identity.generate().public for _ in range(4))
    options = {"key_holders": [holder], "roster": roster} | options
    return secagg.Aggregator(identity or Identity.generate(), model, **options)


MISUSES = {
    "list of sample counts": lambda: secagg.aggregate(ONES, degrees=5),
    "pass it decrypted": lambda: secagg.aggregate(
        [Weights([1.0]).encrypted(Cipher.generate())] * 2
    ),
    "a model or a reference": lambda: propose(None),
    "negative variance": lambda: Parties(
        {"w": [1.0], "running_var": [1.0]}, rule=rules.NormClip()
    ).statement(0, {"w": [1.0], "running_var": [-1e-6]}),
    "label must": lambda: propose(label="text"),
    "if clients state them": lambda: propose(degrees=[1, 1, 1], max_degree=5),
    "only the weighted mean": lambda: propose(max_degree=5, rule=rules.NormClip()),
    "its own secagg.Identity": lambda: propose(identity=b"x"),
    "32 bytes of Identity.public": lambda: propose(key_holders=["ab" * 32]),
    "the roster names an identity twice": lambda: propose(roster=[Identity.generate().public] * 3),
    "Plan.digest": lambda: propose(plan=b"short"),
    "fixes the client's degree": lambda: Parties([1.0]).upload(0, [1.0], degree=7),
    "pass all of the messages": lambda: Parties([1.0]).holders[0].answer(b"one"),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()


def test_misuse_of_a_committee_names_the_remedy():
    parties = Parties([1.0], k=4).send(ONES)
    aggregator, proposal = parties.aggregator, parties.aggregator.proposal
    aggregator.close()
    holders = dict(zip(parties.publics, parties.holders, strict=True))
    for call, words in [
        (aggregator.request, "each key holder in `panel`"),
        (lambda: aggregator.finish(parties.holders[0].answer), "in a dict"),
        (lambda: aggregator.settle(parties.holders[0].answer), "in a dict"),
        (lambda: aggregator.settle(holders), "`answer` method"),
        (lambda: aggregator.request(parties.roster[0]), "not in the `panel`"),
        (lambda: aggregator.accept({parties.roster[0]: []}), "not in the `panel`"),
        (lambda: aggregator.finish(holders), "`answer` method"),
        (lambda: aggregator.finish({parties.holder_ids[0]: print}), "Identity.public"),
        (lambda: aggregator.accept({parties.publics[0]: 5}), "as a list"),
        (lambda: parties.client(0).result(None), "as a list"),
        (lambda: parties.holder(0, proposal, roster=6), "roster must be a list"),
        (lambda: parties.holder(0, proposal, lifetime=0), "lifetime must be"),
        (lambda: parties.holder(0, proposal, aggregator=None), "aggregator must be"),
        (lambda: parties.client(0, key_holders=4), "list of public identities"),
        (lambda: parties.client(0, key_holders=parties.publics * 2), "an identity twice"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    parties.holder_ids[0] = parties.publics[0]
    with pytest.raises(UsageError, match=r"its own secagg\.Identity"):
        parties.holder(0, proposal)
