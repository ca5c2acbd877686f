"""The commands that make and edit a real federation's file, and what `check` lists of it."""

import json
import os
import stat
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from secagg import Identity
from secagg.cli.app import app
from secagg.errors import StorageError
from secagg.federation.editing import replace_file
from secagg.federation.file import Federation

FILE = Path("federation.toml")
IDS = {name: Identity.generate() for name in ("hub", "a", "b", "c", "d", "e")}
HEX = {name: identity.public.hex() for name, identity in IDS.items()}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def secagg(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


def create(*options, sites="abc", code=0, path=FILE):
    members = [f"--site={name}={HEX[name]}" for name in sites]
    at = "--url", "127.0.0.1:8470", "--aggregator", HEX["hub"]
    return secagg("create", path, *at, *members, *options, code=code)


def refusal(*words):
    """Return the message of a command that must leave the folder as it was."""
    before = {path: path.read_bytes() for path in Path().iterdir()}
    told = secagg(*words, code=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return told


def entry(section, name):
    return f'[[{section}]]\nname = "{name}"\nidentity = "{HEX[name]}"\n'


def test_create_makes_a_file_that_check_lists():
    made = create("--auditor", f"Board={HEX['e']}", "--json")
    assert tomllib.loads(FILE.read_text())["sites"] == [
        {"name": name, "identity": HEX[name]} for name in "abc"
    ]
    federation = Federation.load(FILE)
    assert (federation.model, federation.committee.members) == (None, federation.roster)
    assert federation.aggregator.url == "https://127.0.0.1:8470"
    assert secagg("check", FILE).splitlines()[:10] == [
        "Aggregator:",
        f"  {HEX['hub']}  https://127.0.0.1:8470",
        "Sites:",
        *(f"  {HEX[name]}  {name}" for name in "abc"),
        "Key holders: the sites",
        "Auditors:",
        f"  {HEX['e']}  Board",
        f"Fingerprint: {made['fingerprint']}",
    ]
    assert secagg("check", FILE, "--json")["roster"] == made["roster"]
    assert "exists" in create(sites="abcd", code=5)
    assert Federation.load(FILE) == federation


def test_check_says_who_a_key_is_and_fails_for_a_stranger():
    create("--auditor", f"Board={HEX['e']}")
    for name, identity in IDS.items():
        identity.save(f"{name}.key")
    for name, who in (("b", "the site and key holder 'b'"), ("e", "the auditor 'Board'")):
        assert f"{name}.key is {who}." in secagg("check", FILE, "-i", f"{name}.key")
    assert secagg("check", FILE, "-i", "hub.key", "--json")["member"]["roles"] == ["aggregator"]
    assert f"no member has the identity of d.key, {HEX['d']}" in refusal(
        "check", FILE, "-i", "d.key"
    )


def test_create_names_the_model_from_the_files_folder_and_checks_it():
    Path("consortium").mkdir(), np.savez("first.npz", w=np.zeros(3))
    path = Path("consortium") / FILE
    create("--model", "missing.npz", code=5, path=path)
    create("--model", "first.npz", "--rounds", 2, "--key-holder", f"N={HEX['d']}", path=path)
    federation = Federation.load(path)
    assert (federation.model.resolve(), federation.rounds) == (Path("first.npz").resolve(), 2)
    assert federation.committee.members == (IDS["d"].public,)
    assert secagg("check", path, "--json")["model_digest"] == federation.model_digest.hex()
    assert "is the one that model_digest names" in secagg("check", path)
    np.savez("first.npz", w=np.ones(3))
    assert "model_digest does not name" in secagg("check", path)


def test_two_sites_must_ask_for_a_cohort_of_two():
    assert "pass --min-clients 2" in create(sites="ab", code=2)
    assert not FILE.exists()
    create()
    assert "pass --min-clients 2" in refusal("remove", FILE, "c")
    told = secagg("remove", FILE, "c", "--min-clients", 2)
    assert "weaken a site's protection:\n  - min_clients goes from 3 to 2." in told


@pytest.mark.parametrize(
    "name",
    ['St. "Mary\'s" = #1 \\n', '"]\u00a0[[sites]] {x}', "Hôpital 北 🏥", "a\u202eb", "007", "true"],
)
def test_a_name_stays_text(name):
    create("--site", f"{name}={HEX['d']}")
    assert tomllib.loads(FILE.read_text("utf-8"))["sites"][3]["name"] == name
    told = (
        secagg("check", FILE) + secagg("remove", FILE, name) + secagg("add", FILE, name, HEX["e"])
    )
    assert tomllib.loads(FILE.read_text("utf-8"))["sites"][3:] == [
        {"name": name, "identity": HEX["e"]}
    ]
    assert told.replace("\n", "").isprintable()


def test_an_identity_is_taken_as_people_paste_it():
    own = HEX["d"]
    Path("d.txt").write_text(own + "\r\n", "utf-16")
    for text in (
        f" {own.upper()}\n",
        f"“{own}”.",
        f"0x{own}",
        f'identity = "{own}"',
        f"{own[:40]}\r\n> {own[40:]}",
        f"{own[:9]}\u200b{own[9:]}",
        " ".join(own[at : at + 8] for at in range(0, 64, 8)),
        "d.txt",
    ):
        assert create("--site", f"d={text}", "--json")["roster"]["sites"][3]["identity"] == own
        FILE.unlink()


def test_a_wrong_entry_is_refused_and_nothing_is_written():
    create(), IDS["d"].save("d.key")
    for words, cause in (
        (("d", "d.key"), "d.key is a private key"),
        (("d", HEX["d"][:-1]), "64 hexadecimal digits"),
        (("d", HEX["d"] + "0"), "64 hexadecimal digits"),
        (("d", f"{HEX['d']} {HEX['e']}"), "one public identity"),
        (("d", "ff" * 32), "has a wrong digit"),
        (("d\x1b[2J", HEX["d"]), "one line"),
        (("\udcff", HEX["d"]), "not Unicode"),
        (("a", HEX["d"]), "'a' has this name already"),
        (("d", HEX["a"]), "'a' has this identity already"),
        (("d", HEX["d"], "--degree", 5), "takes --degree"),
        (("d", HEX["d"], "--role", "key-holder"), "no [[key_holders]] sections"),
    ):
        assert cause in refusal("add", FILE, *words)
    assert "unknown party 'z'" in refusal("remove", FILE, "z")
    assert "NAME=IDENTITY" in create("--site", HEX["d"], code=2, path="other.toml")


HEAD = f"""# Our study
key_holders = 'sites'   # as agreed

[aggregator]
  url      = "https://127.0.0.1:8470"
  identity = "{HEX["hub"]}"

{entry("sites", "a")}
# The second one
{entry("sites", "b")}
{entry("sites", "c")}"""
TAIL = "\n# Our options\n[round]\ndeadline = 60  # seconds\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_edits_keep_every_other_byte_and_each_replaced_version(encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    FILE.write_bytes(saved(HEAD + TAIL)), FILE.chmod(0o640)
    secagg("add", FILE, "d", HEX["d"])
    assert FILE.read_bytes() == saved(added := f"{HEAD}\n{entry('sites', 'd')}{TAIL}")
    secagg("add", FILE, "e", HEX["e"], "--role", "auditor")
    assert FILE.read_bytes() == saved(f"{added}\n{entry('auditors', 'e')}")
    secagg("remove", FILE, "e"), secagg("remove", FILE, "d")
    assert FILE.read_bytes() == Path("federation.1.toml").read_bytes() == saved(HEAD + TAIL)
    assert Path("federation.2.toml").read_bytes() == saved(added)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()} == {0o640}


def test_sites_in_an_inline_list_and_a_linked_file():
    rows = "".join(f'  {{name = "{name}", identity = "{HEX[name]}"}},\n' for name in "abc")
    rest = HEAD[: HEAD.index("[[sites]]")].rstrip()
    Path("real.toml").write_text(f"round.grace = 5\nsites = [\n{rows}]\n{rest}")
    os.symlink("real.toml", FILE)
    secagg("add", FILE, "d", HEX["d"], "--colluding", 0), secagg("remove", FILE, "a")
    federation = Federation.load("real.toml")
    assert [site.name for site in federation.sites] == ["b", "c", "d"]
    assert (federation.grace, federation.committee.colluding, FILE.is_symlink()) == (5, 0, True)


def test_a_leaver_takes_its_keys_along_and_leaves_its_waiver():
    create("--min-clients", 4, *(f"--key-holder={n}={HEX[n]}" for n in "de"), sites="abcd")
    FILE.write_text(FILE.read_text().replace("[round]", '[round]\nmay_reveal = ["a", "d"]'))
    assert "lower --min-clients" in refusal("remove", FILE, "d")
    told = secagg("remove", FILE, "d", "--min-clients", 3, "--json")
    assert {"text": "The key holder 'd' is removed.", "weakens": False} in told["changes"]
    assert tomllib.loads(FILE.read_text())["round"]["may_reveal"] == ["a", HEX["d"]]
    assert Federation.load(FILE).parties == {IDS[name].public for name in ("hub", *"abce")}
    assert "only key holder" in refusal("remove", FILE, "e")


def test_sums_go_on_after_a_change_only_by_an_option():
    create()
    FILE.write_text(FILE.read_text().replace("version = 7", "version = 6"))
    assert "only a site" in refusal(
        "add", FILE, "e", HEX["e"], "--role=auditor", "--may-reveal-sums"
    )
    assert "refused" not in secagg("add", FILE, "e", HEX["e"], "--role=auditor")
    told = secagg("add", FILE, "e", HEX["e"])
    assert "further sums and statistics will be refused" in told
    assert 'add "e" to may_reveal_sums' in told
    assert not Federation.load(FILE).may_reveal_sums
    assert "may_reveal_sums now names 'd'" in secagg(
        "add", FILE, "d", HEX["d"], "--may-reveal-sums"
    )
    assert "may_reveal_sums names 'd'" in secagg("check", FILE)
    assert "refused" not in secagg("remove", FILE, "d")
    assert "may_reveal_sums now names 'a'" in secagg("remove", FILE, "a", "--may-reveal-sums")
    written = tomllib.loads(FILE.read_text())
    assert (written["version"], written["round"]["may_reveal_sums"]) == (7, [HEX["d"], HEX["a"]])
    assert not Federation.load(FILE).configuration.may_reveal
    assert f'add "{HEX["b"]}" to' in secagg("remove", FILE, "b", "--min-clients", 2)


def test_fixed_sample_counts_need_one_for_a_newcomer_and_must_hide_the_largest():
    create()
    FILE.write_text(FILE.read_text().replace("[[sites]]", "[[sites]]\ndegree = 100"))
    assert "--degree" in refusal("add", FILE, "d", HEX["d"])
    assert "'d' has so many more" in refusal("add", FILE, "d", HEX["d"], "--degree", 9000)
    secagg("add", FILE, "d", HEX["d"], "--degree", 3000)
    assert Federation.load(FILE).configuration.degrees == (100, 100, 100, 3000)
    assert "'d' has so many more" in refusal("remove", FILE, "a")


def test_a_file_that_was_changed_meanwhile_is_not_overwritten():
    create()
    old = Federation.load(FILE)
    FILE.write_bytes(old.text + b"# mine\n")
    with pytest.raises(StorageError, match="has just changed"):
        replace_file(old, old)
    assert FILE.read_bytes().endswith(b"# mine\n")
