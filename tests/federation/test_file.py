import codecs
from pathlib import Path

import pytest
from support import FIXTURES

from secagg import rules
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.federation.rulespec import parse

TEXT = (FIXTURES / "federation-v1.toml").read_text("utf-8")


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
    assert federation.settings.rule == rules.GeometricMedian()
    assert federation.settings.degrees == (600, 100, 300)
    assert (federation.deadline, federation.aggregator.address) == (900, ("127.0.0.1", 8470))


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        ("min_clients", "min_client", "did you mean 'min_clients'"),
        ("[key_holder]", "[key-holder]", "did you mean 'key_holder'"),
        ("[[sites]]", "[[site]]", "did you mean 'sites'"),
        ("geometric-median", "geometric-medain", "did you mean 'geometric-median'"),
        ("[round]", "[round]\nrounds = 3", "belongs in the top"),
        ("geometric-median", "multi-krum(f=1)", "at least 5 clients"),
        ("geometric-median", "sum", "choose another rule"),
        ('name = "007"', "name = 7", "text in quotes"),
        ('name = "007"', 'name = "Zürich"', "two parties have the name"),
        ('name = "007"', 'name = "a\\nb"', "one line"),
        ("5" * 64, "1" * 64, "two parties have the identity"),
        ("5" * 64, "5" * 63, "64 hexadecimal"),
        ('name = "007"', "", "site 3 lacks the key 'name'"),
        ("version = 1", 'version = "1"', "a whole number"),
        ("degree = 300", "", "every site a degree"),
        ("deadline = 900", 'deadline = "900"', "a number"),
        ("deadline = 900", "deadline = 0x" + "f" * 4000, "so large a number"),
        ("deadline = 900", "deadline = nan", "deadline must"),
        ("https://127.0.0.1:8470", "http://127.0.0.1:8470", "insecure = true"),
        ("https://127.0.0.1:8470", "127.0.0.1:8470", "https://host:port"),
        ("8470", "99999", "https://host:port"),
        ("version = 1", "version = 3", "upgrade"),
        ("models/first", "models\\first", "write / in place"),
        ('"007"', "“007”", "straight quotes"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(old, new, match):
    assert old in TEXT
    with pytest.raises(UsageError, match=match):
        read(TEXT.replace(old, new))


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
        ("krum(g=1)", "option"),
        ("krum(f=x)", "number"),
        ("krum(f=1) + mean", "in front"),
        ("krum(f=1.5)", "whole"),
    ]:
        with pytest.raises(UsageError, match=match):
            parse(text)
