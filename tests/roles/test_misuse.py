"""A caller's mistakes with the roles."""

import pytest
from support import Parties

import secagg
from secagg import Cipher, Identity, Weights, rules
from secagg.errors import UsageError

ONES = [[1.0]] * 2


def propose(model=(1.0,), identity=None, **options):
    holder, *roster = (Identity.generate().public for _ in range(3))
    options = {"key_holder": holder, "roster": roster} | options
    return secagg.Aggregator(identity or Identity.generate(), model, **options)


MISUSES = {
    "list of sample counts": lambda: secagg.aggregate(ONES, degrees=5),
    "pass it decrypted": lambda: secagg.aggregate(
        [Weights([1.0]).encrypted(Cipher.generate())] * 2
    ),
    "a model or a reference": lambda: propose(None),
    "has no reference": lambda: Parties([1.0]).client(0, reference=[1.0]),
    "negative variance": lambda: Parties(
        {"w": [1.0], "running_var": [1.0]}, rule=rules.NormClip()
    ).upload(0, {"w": [1.0], "running_var": [-1e-6]}),
    "label must": lambda: propose(label="text"),
    "if clients state them": lambda: propose(degrees=[1, 1], max_degree=5),
    "its own secagg.Identity": lambda: propose(identity=b"x"),
    "32 bytes of Identity.public": lambda: propose(key_holder="ab" * 32),
    "Plan.digest": lambda: propose(plan=b"short"),
    "fixes the client's degree": lambda: Parties([1.0]).upload(0, [1.0], degree=7),
    "pass all of the messages": lambda: Parties([1.0]).holder.answer(b"one"),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()
