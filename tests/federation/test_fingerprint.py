"""The fingerprint of a federation file, and the words for a change to one."""

import hashlib
import json
from pathlib import Path

import pytest
from support import refused

from secagg import Identity
from secagg.errors import UsageError
from secagg.federation import keys, signed
from secagg.federation.difference import changes
from secagg.federation.file import Federation
from secagg.federation.fingerprint import settings, typed_fingerprint

A, N, E, S, W, X = (digit * 64 for digit in "a12345")
NORTH, EAST, SOUTH, WEST = (
    f'[[sites]]\nname = "{name}"\nidentity = "{identity}"\n'
    for name, identity in (("North", N), ("East", E), ("Süd", S), ("West", W))
)
BOARD = f'[[auditors]]\nname = "Board"\nidentity = "{X}"\n'
TEXT = f"""version = 6
key_holders = "sites"
[round]
[aggregator]
url = "https://127.0.0.1:8470"
identity = "{A}"
{NORTH}{EAST}{SOUTH}{WEST}"""
PRIVATE = TEXT + "[privacy]\nclip_norm = 1\nnoise_multiplier = 4\nbudget = 8\n"


def parsed(text, old="", new=""):
    assert old in text
    return Federation.parse(text.replace(old, new, 1).encode(), Path())


def in_round(line):
    return "[round]", f"[round]\n{line}"


def test_the_fingerprint_is_the_documented_digest_and_never_changes():
    sites = [["North", N], ["East", E], ["Süd", S], ["West", W]]
    agreed = {"aggregator": A, "sites": [[*site, None] for site in sites], "key_holders": sites}
    agreed |= {"auditors": [], "rule": "mean", "min_clients": 3, "colluding": 1}
    agreed |= {"allow_dominance": False, "may_reveal": [], "max_degree": 1000000}
    digest = hashlib.sha256(b"secagg federation 1" + json.dumps(agreed, sort_keys=True).encode())
    assert parsed(TEXT).fingerprint == typed_fingerprint(digest.hexdigest()[:32])


@pytest.mark.parametrize(
    "edit",
    [
        ("[round]", "# a comment\n\n  [ round ]"),
        (NORTH, f"[[sites]]\nidentity = ' {N}'\nname = 'North '\n"),
        ("Süd", "Su\u0308d"),
        (A, A.upper()),
        ("version = 6", 'model = "other.npz"\nrounds = 3\nkeep_models = 1'),
        ("127.0.0.1:8470", 'proxy.example"\ncertificate = "own.pem'),
        in_round('deadline = 5\ngrace = 1\nengine = "native"'),
        in_round('rule = " Mean() "\nmin_clients = 3\ncolluding = 1\nmax_degree = 1_000_000'),
        in_round("allow_dominance = false\nmay_reveal = []\nmay_reveal_sums = []\nkinds = {}"),
    ],
)
def test_spelling_defaults_and_local_keys_leave_the_fingerprint_alone(edit):
    assert parsed(TEXT, *edit).fingerprint == parsed(TEXT).fingerprint


def test_equal_numbers_and_lists_have_one_fingerprint():
    one = 'bound = {a.b = 3, c = 1}\nmay_reveal = ["North", "East"]'
    other = f'bound = {{c = 1.0, "a.b" = 3e0}}\nmay_reveal = ["East", "{N}"]'
    assert parsed(TEXT, *in_round(one)).fingerprint == parsed(TEXT, *in_round(other)).fingerprint
    assert parsed(PRIVATE, "= 8", "= 8.0").fingerprint == parsed(PRIVATE).fingerprint


# A file, an edit of it, what the edit is called, and whether it and its reverse can weaken.
CHANGES = [
    (TEXT, (A, X), "aggregator has a new identity", True, True),
    (TEXT, (N, N[:-1] + "0"), "site 'North' has a new identity", True, True),
    (TEXT, ("North", "Nord"), "site 'North' is renamed to 'Nord'", False, False),
    (TEXT, (NORTH + EAST, EAST + NORTH), "sites are in another order", False, False),
    (TEXT, (WEST, ""), "site 'West' is removed", False, True),
    (TEXT, (WEST, WEST + BOARD), f"auditor 'Board' is added, with the identity {X}", True, False),
    (TEXT, ("[round]", f'model_digest = "{X}"\n[round]'), "take that model unverified", True, True),
    (TEXT, in_round("min_clients = 2"), "min_clients goes from 3 to 2", True, False),
    (TEXT, in_round("colluding = 0"), "colluding goes from 1 to 0", True, False),
    (TEXT, in_round("allow_dominance = true"), "allow_dominance is turned on", True, False),
    (TEXT, in_round('may_reveal = ["East"]'), "may_reveal now names 'East'", True, False),
    (TEXT, in_round('may_reveal_sums = ["East"]'), "can work out its own totals", True, False),
    (TEXT, in_round('rule = "geometric-median"'), "The aggregator learns how", True, False),
    (
        TEXT,
        in_round('server_optimiser = "yogi"'),
        'server_optimiser is set to "yogi"',
        False,
        False,
    ),
    (TEXT, in_round("bound = 3"), "bound is set to 3.0", False, False),
    (TEXT, in_round("max_norm = 3"), "max_norm is set to 3.0", False, False),
    (TEXT, in_round("bits = 8"), "bits is set to 8", False, False),
    (TEXT, in_round("max_degree = 9"), "max_degree goes from 1000000 to 9", False, False),
    (TEXT, in_round('kinds = {2 = "running_var"}'), "kinds is set", False, False),
    (PRIVATE, (PRIVATE, TEXT), "[privacy] is removed", True, False),
    (PRIVATE, ("multiplier = 4", "multiplier = 3"), "less noise", True, False),
    (PRIVATE, ("budget = 8", "budget = 9"), "spend more epsilon", True, False),
    (PRIVATE, ("budget = 8", "budget = 8\ndelta = 0.01"), "delta goes from 1e-05", True, False),
    (PRIVATE, ("= 8", "= 8\ncolluding_clients = 2"), "colluding_clients goes", False, True),
    (PRIVATE, ("clip_norm = 1", "clip_norm = 2"), "clip_norm goes from 1.0 to 2.0", False, False),
    (
        TEXT.replace("[[sites]]", "[[sites]]\ndegree = 5"),
        ("degree = 5", "degree = 6"),
        "sample count of 'North' goes from 5 to 6",
        False,
        False,
    ),
    (
        TEXT.replace('"sites"', f'[{{name = "Notary", identity = "{X}"}}]'),
        (X, "6" * 64),
        "key holder 'Notary' has a new identity",
        True,
        True,
    ),
]


@pytest.mark.parametrize(
    ("text", "edit", "words", "weakens", "reverse_weakens"), CHANGES, ids=[c[2] for c in CHANGES]
)
def test_each_agreed_setting_changes_the_fingerprint_and_is_named(
    text, edit, words, weakens, reverse_weakens
):
    old, new = parsed(text), parsed(text, *edit)
    assert old.fingerprint != new.fingerprint
    assert [change.weakens for change in changes(old, new) if words in change.text] == [weakens]
    assert changes(new, old)[0].weakens == reverse_weakens


def test_every_key_of_the_file_is_known_to_be_agreed_or_local():
    """A new key must go into `fingerprint.settings`, or into `keys.UNAGREED`."""
    agreed, own = settings(parsed(PRIVATE)), {key[-1] for key in keys.UNAGREED}
    parties = {"aggregator", "identity", "sites", "key_holders", "auditors"}
    known = {*agreed, *agreed["privacy"], *own, *parties, "version", "round"}
    assert {*keys.TOP, *keys.ROUND, *keys.PRIVACY, *keys.SERVER} == known


def test_a_fingerprint_is_read_as_people_type_it_but_only_whole():
    own = parsed(TEXT).fingerprint
    assert typed_fingerprint(f" {own.upper().replace('-', ' ')}.\n") == own
    for wrong in (own[:-5], own + "0", "", "yes"):
        with pytest.raises(UsageError, match="all 32 digits"):
            typed_fingerprint(wrong)


def test_only_a_fresh_file_from_the_own_aggregator_is_taken():
    aggregator, nonce = Identity.generate(), bytes(16)
    own = parsed(TEXT, A, aggregator.public.hex())
    sent = signed.signed_file(aggregator, nonce, own.text)
    assert signed.verified_file(own, nonce, sent).fingerprint == own.fingerprint
    for message in (
        sent.replace(b"North", b"Nurth"),
        sent[:20],
        b"",
        signed.signed_file(Identity.generate(), nonce, own.text),
        signed.signed_file(aggregator, b"\1" * 16, own.text),
    ):
        with refused("signature", "has not signed"):
            signed.verified_file(own, nonce, message)
    with refused("policy", "another aggregator"):
        signed.verified_file(own, nonce, signed.signed_file(aggregator, nonce, TEXT.encode()))


@pytest.mark.parametrize(
    "line", ['"\\u001b[2J" = 1', 'rule = "\\u001b[2J"', 'bound = {"\\u009b" = 0}']
)
def test_a_file_that_is_refused_puts_no_control_character_on_the_terminal(line):
    aggregator, nonce = Identity.generate(), bytes(16)
    own = parsed(TEXT, A, aggregator.public.hex())
    text = own.text.replace(b"[round]", f"[round]\n{line}".encode())
    with pytest.raises(UsageError, match="the coordinator's file cannot be used") as caught:
        signed.verified_file(own, nonce, signed.signed_file(aggregator, nonce, text))
    assert str(caught.value).isprintable()


def test_what_is_local_survives_a_new_file():
    theirs = 'model = "/srv/first.npz"\nrounds = 7\n' + TEXT.replace(WEST, "")
    theirs = parsed(theirs, '8470"', '8470"  # the office\ncertificate = "theirs.pem"')
    own = parsed('model = "base/model"\n' + TEXT, "127.0.0.1:8470", "localhost:9")
    new = signed.localised(theirs, own, bytes.fromhex(N))
    assert (new.model, new.aggregator, new.rounds) == (own.model, own.aggregator, 7)
    assert (new.roster, b"# the office" in new.text) == (theirs.roster, True)


@pytest.mark.parametrize(
    ("own", "theirs", "kept"), [(2, None, 2), (2, 99, 2), (None, 99, 8), (None, 3, 3), (2, 1, 1)]
)
def test_a_new_file_never_raises_a_sites_own_budget(own, theirs, kept):
    old, new = (
        parsed(PRIVATE, EAST, EAST + (f"budget = {budget}\n" if budget else ""))
        for budget in (own, theirs)
    )
    east = bytes.fromhex(E)
    assert signed.localised(new, old, east).budget_of(east).epsilon == kept
