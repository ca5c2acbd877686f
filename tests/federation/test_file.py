import codecs
from pathlib import Path

import pytest
from support import FIXTURES

from secagg import rules
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.federation.rulespec import canonical, parse

TEXT = (FIXTURES / "federation-v1.toml").read_text("utf-8")

SECOND = (FIXTURES / "federation-v2.toml").read_text("utf-8")
HOLDERS = SECOND[SECOND.index("[[key_holders]]") : SECOND.index("[[sites]]")]
SITES = 'key_holders = "sites"\n' + SECOND.replace(HOLDERS, "")
MEAN = SITES.replace("geometric-median", "mean")


def read(text):
    return Federation.parse(text.encode(), Path("/consortium"))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("ü", "u\u0308")
        .replace('"models/first.safetensors"', r"'models\first.safetensors'")
        .encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "federation.toml").write_bytes(data)
    federation = Federation.load(tmp_path / "federation.toml")
    assert [site.name for site in federation.sites] == ["Zürich", "東京病院", "007"]
    assert federation.model == tmp_path / "models" / "first.safetensors"
    assert federation.configuration.rule == rules.GeometricMedian()
    assert federation.configuration.degrees == (600, 100, 300)
    assert (federation.deadline, federation.aggregator.address) == (900, ("127.0.0.1", 8470))


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ("min_clients", "min_client", "did you mean 'min_clients'"),
        ("[key_holder]", "[key-holder]", "did you mean 'key_holders'"),
        ("[[sites]]", "[[site]]", "did you mean 'sites'"),
        ("geometric-median", "geometric-medain", "did you mean 'geometric-median'"),
        ("[round]", "[round]\nrounds = 3", "belongs in the top"),
        ("geometric-median", "multi-krum(f=1)", "at least 5 clients"),
        ("geometric-median", "norm-clip + sum", "(?i)sum"),
        ("min_clients = 2", "colluding = 1", "leave no honest one"),
        ('name = "007"', "name = 7", "text in quotes"),
        ('name = "007"', 'name = "Zürich"', "two parties have the name"),
        ('name = "007"', 'name = "a\\nb"', "one line"),
        ("5" * 64, "4" * 64, "two parties have the identity"),
        ("5" * 64, "5" * 63, "64 hexadecimal"),
        ('name = "007"', "", "site 3 lacks the key 'name'"),
        ("version = 1", 'version = "1"', "a whole number"),
        ("degree = 300", "", "every site a degree"),
        ("[round]", '[round]\nmay_reveal = ["Zurich"]', "did you mean 'Zürich'.*64 digits"),
        ("[round]", f'[round]\nmay_reveal = ["{"5" * 63}"]', "unknown site in may_reveal"),
        ("[round]", "[round]\nmay_reveal = [7]", "names in quotes"),
        ("[round]", '[round]\nmay_reveal = "007"', "a list of names"),
        ("[round]", '[round]\nallow_dominance = "false"', "true or false"),
        ("deadline = 900", 'deadline = "900"', "a number"),
        ("deadline = 900", "deadline = 0x" + "f" * 4000, "so large a number"),
        ("deadline = 900", "deadline = nan", "deadline must"),
        ("https://127.0.0.1:8470", "http://127.0.0.1:8470", "insecure = true"),
        ("https://127.0.0.1:8470", "127.0.0.1:8470", "https://host:port"),
        ("8470", "99999", "https://host:port"),
        ("version = 1", "version = 8", "upgrade"),
        ("models/first", "models\\first", "write / in place"),
        ('"007"', "“007”", "straight quotes"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(old, new, match):
    assert old in TEXT
    with pytest.raises(UsageError, match=match):
        read(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("text", "digits"),
    [(SECOND, "234"), (SITES, "345"), (SITES.replace('"sites"', '" Sites"'), "345")],
)
def test_key_holders_are_named_or_are_the_sites(text, digits):
    federation = read(text)
    assert [member.hex()[0] for member in federation.committee.members] == list(digits)
    assert (federation.grace, federation.committee.colluding) == (45, 1)
    assert federation.configuration.min_clients == 3
    assert federation.label(7).to_bytes() == b"round 7: geometric-median"


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (SECOND.replace(HOLDERS, ""), "needs key_holders"),
        ('key_holders = "sites"\n' + TEXT, "has both"),
        (SITES.replace('"sites"', "4"), r"\[\[key_holders\]\] sections"),
        (SITES.replace('"sites"', '"all"'), r"\[\[key_holders\]\] sections"),
        (SITES.replace('"sites"', "[]"), "1 to 32 key holders"),
        (SECOND.replace(HOLDERS, 'key_holders = "sites"\n'), "at its top"),
        (SECOND.replace("2" * 64, "3" * 64), "two parties have the identity"),
        (SECOND.replace("Auditor", "007"), "two parties have the name"),
        (SECOND.replace("colluding = 1", "colluding = 2\nmin_clients = 3"), "needs 5 key holders"),
        (MEAN.replace("colluding = 1", "colluding = 2"), "3 sites; add sites, lower colluding"),
        (MEAN[: MEAN.rindex("[[sites]]")], "has 2 sites; write min_clients = 2"),
        (MEAN.replace("degree = 600", "degree = 6000"), "site 'Zürich' has so many more"),
        (SECOND.replace("2" * 64, "1" * 64).replace("ding = 1", "ding = 0"), "aggregator"),
        (SECOND.replace("grace = 45", "grace = 0"), "grace must"),
    ],
    ids=lambda value: value[-20:] if len(value) < 50 else "",
)
def test_a_mistake_in_the_key_holders_is_named(text, match):
    with pytest.raises(UsageError, match=match):
        read(text)


def test_a_legacy_encoding_is_not_guessed():
    with pytest.raises(UsageError, match="UTF-8"):
        Federation.parse(TEXT.encode("cp1252", "replace"), Path())


def test_rules_as_people_type_them():
    assert parse(" Multi_Krum (f=2, m = 3) ") == rules.MultiKrum(2, 3)
    assert parse("norm-clip(radius=1e+2) + mixing(f=1)+geometric median") == rules.NormClip(
        100, then=rules.NearestNeighbourMixing(1, then=rules.GeometricMedian())
    )
    for text, match in [
        ("krum", r"krum\(f=1\)"),
        ("median", "'geometric-median' or 'coordinate-median'"),
        ("krum(g=1)", "option"),
        ("krum(f=x)", "number"),
        ("krum(f=1) + mean", "in front"),
        ("krum(f=1.5)", "whole"),
    ]:
        with pytest.raises(UsageError, match=match):
            parse(text)


@pytest.mark.parametrize(
    ("typed", "on_the_wire"),
    [
        ("Mean()", "mean"),
        ("multi_krum(m=3, f=2.0)", "multi-krum(f=2, m=3)"),
        ("norm-clip(radius=2.5) + mean", "norm-clip(radius=2.5)"),
        ("mixing(f=1)+geometric median", "mixing(f=1) + geometric-median"),
    ],
)
def test_a_rule_has_one_name_on_the_wire(typed, on_the_wire):
    assert canonical(parse(typed)) == on_the_wire


THIRD = (FIXTURES / "federation-v3.toml").read_text("utf-8")
SIXTH = (FIXTURES / "federation-v6.toml").read_text("utf-8")


def test_waivers_name_sites_by_name_or_by_identity():
    configuration = (federation := Federation.load(FIXTURES / "federation-v4.toml")).configuration
    assert configuration.may_reveal == {federation.roster[0], bytes.fromhex("9" * 64)}
    assert configuration.allow_dominance
    assert not read(THIRD).configuration.allow_dominance


def test_a_waiver_for_sums_does_not_cover_the_updates():
    federation = Federation.load(FIXTURES / "federation-v7.toml")
    assert federation.may_reveal_sums == {federation.roster[0], bytes.fromhex("9" * 64)}
    assert not federation.configuration.may_reveal
    with pytest.raises(UsageError, match="site in may_reveal_sums: 'Zurich'"):
        read(SIXTH.replace("[round]", '[round]\nmay_reveal_sums = ["Zurich"]'))


def test_a_roles_text_gets_the_files_names():
    text = "client 1's tensor 'client 2', client 7, key holder 22222222, 55555555 and 99999999"
    assert read(SECOND).named(text) == (
        "site '東京病院''s tensor 'client 2', client 7, key holder 'Auditor', '007' and 99999999"
    )
    assert read(SECOND).named(path := "in state/22222222-55555555") == path


def test_a_study_names_its_optimiser_its_past_and_its_auditors():
    federation = read(THIRD.replace("adam(lr=0.01)", " Adam (tau=1e-3, lr = 1e-2)"))
    assert federation == read(THIRD)
    assert federation.label(7).to_bytes() == b"round 7: geometric-median; adam(lr=0.01)"
    assert (federation.keep_models, federation.auditors[0].name) == (7, "Comité d’éthique")
    assert federation.auditors[0].identity not in federation.parties


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (THIRD.replace("optimiser", "optimizer"), "did you mean 'server_optimiser'"),
        (THIRD.replace("keep_models = 7", "keep_models = -1"), "keep_models must"),
        (THIRD.replace("[[auditors]]", "[auditors]"), r"a list of \[\[sections"),
        (THIRD + THIRD[THIRD.index("[[auditors]]") :], "two parties have the identity"),
        (SIXTH.replace("[round]", '[round]\nrule = "sum"'), "site.sum makes them"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_mistake_in_a_study_is_named(text, match):
    with pytest.raises(UsageError, match=match):
        read(text)


FIFTH = (FIXTURES / "federation-v5.toml").read_text("utf-8")


def test_a_file_has_no_limits_unless_it_states_them():
    configuration = read(FIFTH).configuration
    assert (configuration.bound, configuration.max_norm, configuration.bits) == (None, None, 8)
    assert read(THIRD).configuration.max_norm is None
    for line, match in (("bits = 3", "6 to 32"), ('bits = 8\nrule = "norm-clip"', "leave out")):
        with pytest.raises(UsageError, match=match):
            read(FIFTH.replace("bits = 8", line))


def test_a_federation_needs_no_model():
    assert (federation := read(SIXTH)).model is None
    assert [site.name for site in federation.sites] == ["Zürich", "東京病院", "007"]


@pytest.mark.parametrize("version", ["", "version = 5"])
@pytest.mark.parametrize("rule", ["sum", " Sum ( ) "])
def test_a_federation_of_sums_reads_as_one_without_a_model(version, rule):
    text = FIFTH.replace("bits = 8", f'bits = 8\nbound = 5\nrule = "{rule}"')
    assert read(text.replace("version = 5", f"{version}\nrounds = 3")) == read(SIXTH)


PRIVATE = "[privacy]\nclip_norm = 1\nnoise_multiplier = 5\nbudget = 8"


@pytest.mark.parametrize(
    ("version", "line", "limits"),
    [
        ("version = 4", "", (64, None)),
        ("version = 4", 'rule = "norm-clip"', (None, 256)),
        ("version = 4", PRIVATE, (None, None)),
        ("version = 5", "", (64, 256)),
    ],
)
def test_the_limits_that_init_once_wrote_keep_their_meaning(version, line, limits):
    text = FIFTH.replace("bits = 8", f"bound = 64.0\nmax_norm = 256.0\n{line}")
    configuration = read(text.replace("version = 5", version)).configuration
    assert (configuration.bound, configuration.max_norm) == limits
