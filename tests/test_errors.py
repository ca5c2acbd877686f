"""Errors' fields, and the messages that are made of them."""

import pickle

import numpy as np
import pytest
from support import Parties

from secagg import Identity, SecAggError, Weights, aggregate, errors, rules
from secagg._util.wording import located, worded, wording

ROBUST = {"rule": rules.NormClip()}
LIMITED = ROBUST | {"max_norm": 256}
GOOD, LARGE = {"a": [0.0], "{bound}": [0.0]}, {"a": [0.0], "{bound}": [1e3]}


def raised(call):
    with pytest.raises(SecAggError) as caught:
        call()
    return caught.value


def repeat_a_segment():
    parties = Parties([0.0])
    parties.deliver(parties.upload(2, [0.0])[:1] * 2)


@pytest.mark.parametrize(
    ("call", "fields"),
    [
        (lambda: aggregate([GOOD, LARGE], bound=64), ("bound", "{bound}", 1)),
        (lambda: Parties(GOOD, **LIMITED).upload(0, LARGE), ("max_norm", "{bound}", None)),
        (lambda: Parties(GOOD, **ROBUST).upload(0, LARGE), ("ranges", None, None)),
        (lambda: aggregate([GOOD, LARGE], bound=1e12), ("bound", "{bound}", 1)),
        (lambda: aggregate([{"a": [np.nan]}, {"a": [0.0]}]), (None, "a", 0)),
        (lambda: aggregate([{"a": [0.0]}, {"a": [0.0, 0.0]}]), (None, "a", 1)),
        (lambda: aggregate([{"a": [0.0]}, GOOD]), (None, "{bound}", 1)),
        (lambda: aggregate([{"a": [0.0], "n": [1]}] * 2, **ROBUST), ("reference", "n", None)),
        (lambda: aggregate([GOOD] * 2, min_clients=3), ("min_clients", None, None)),
        (lambda: Parties(GOOD, degrees=[1, 5000, 1]), ("degrees", None, 1)),
        (lambda: aggregate([GOOD] * 2, threads=0), ("threads", None, None)),
        (lambda: Weights({"a": "text"}), (None, "a", None)),
        (repeat_a_segment, (None, None, 2)),
    ],
)
def test_an_error_has_its_option_tensor_and_party_in_any_process(call, fields):
    error = raised(call)
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert (copy.option, copy.tensor, copy.party) == fields
        assert (type(copy), str(copy)) == (type(error), str(error))


def test_a_stranger_is_known_by_its_identity():
    parties = Parties([0.0])
    parties.members[0] = stranger = Identity.generate()
    assert raised(lambda: parties.client(0)).party == stranger.public


def test_a_front_end_offers_only_its_own_options_and_leaves_names_alone():
    error = raised(lambda: aggregate([GOOD, LARGE], bound=64))
    cause = "in update 1, tensor '{bound}' has a value beyond ±64"
    recentre = "pass reference= so that only differences count"
    assert str(error) == f"{cause}; leave out bound=, raise bound=, {recentre}, or accept clip=True"
    flags = {"bound": "-b", "clip": "-c"}
    assert worded(error, flags) == f"{cause}; leave out -b, raise -b, or accept -c"
    assert worded(error, {}) == cause
    moved = located(error, "in b.npz, ")
    assert str(moved) == str(error).replace("update 1", "b.npz")
    assert (type(moved), moved.party) == (errors.RangeError, 1)


def test_a_remedy_that_would_do_nothing_is_not_offered():
    error = raised(lambda: aggregate([GOOD, LARGE], reference=GOOD, bound=64))
    assert "a nearer reference=" in str(error)
    assert " f" not in str(raised(Parties(GOOD).finish))
    options = {"rule": rules.FLTrust(LARGE), "max_norm": 256, "clip": True}
    message = str(raised(lambda: aggregate([GOOD] * 2, **options)))
    assert message.startswith("in the root update, the norm")
    assert "clip" not in message


def test_a_reworded_error_keeps_its_class_and_code():
    parties = Parties([0.0], min_clients=1)

    def join():
        with wording({"min_clients": "a minimum"}):
            parties.client(0, min_clients=2)

    error = raised(join)
    assert (type(error), error.code) == (errors.MessageError, "policy")
    assert str(error).endswith("asks for 2; agree on a minimum")


def test_errors_can_be_made_as_exceptions_are():
    assert errors.RoundError("a", 1).args == ("a", 1)
    assert str(errors.UsageError()) == worded(errors.UsageError(), {}) == ""
    assert errors.MessageError("code", "text").args == ("code", "text")
