import pytest
from support import refused

from secagg.federation.label import Label


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (b"round 1: mean", Label(1, "mean")),
        (b"round 12: evaluation", Label(12, "evaluation")),
        (b"round 3: krum(f=1); adam(lr=0.01)", Label(3, "krum(f=1)", "adam(lr=0.01)")),
        (b"flower round 0.30: mixing(f=1) + mean", Label(30, "mixing(f=1) + mean", series=0)),
    ],
)
def test_a_label_has_one_text(text, label):
    assert Label.parse(text) == label
    assert label.to_bytes() == text


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"round 1",
        b"round 1: ",
        b"round 01: mean",
        b"round -1: mean",
        b"round 1.1: mean",
        b"flower round 1: mean",
        b"round 1: mean\n",
        b"round 1: mean; adam; yogi",
        b"round 1: me\x1b[0man",
        b"round 1: m\xc3\xa9an",
        "round ١: mean".encode(),
        b"round 1: " + b"x" * 251,
        b"round " + b"9" * 19 + b": mean",
    ],
    ids=lambda text: repr(text[:30]),
)
def test_any_other_text_is_refused(text):
    with refused("wrong-round", "label"):
        Label.parse(text)


def test_a_federations_round_is_not_another_number_or_one_of_flowers():
    assert Label.parse(b"round 3: mean").require_round(3).rule == "mean"
    for text in (b"round 30: mean", b"flower round 3.3: mean"):
        with refused("wrong-round", "not round 3's"):
            Label.parse(text).require_round(3)
