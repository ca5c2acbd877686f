"""TOML, JSON, zip files and numbers that are small, and would take much time or memory."""

import json
import tomllib
from pathlib import Path
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZipFile

import httpx
import pytest
from support import FIXTURES, refused

from secagg._util import jsontext
from secagg.audit import archive, bundle
from secagg.audit.checkpoint import Checkpoint
from secagg.errors import MessageError, UsageError
from secagg.federation import tomltext
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.net.http.refusals import refusal
from secagg.wire.identity import Identity

OWN, HUGE = Identity.generate(), "9" * 5000
TEXT = (FIXTURES / "federation-v5.toml").read_text("utf-8")
FEDERATION = Federation.parse(TEXT.encode(), Path())
FEDERATION = Federation.parse(
    TEXT.replace(FEDERATION.aggregator.identity.hex(), OWN.public.hex()).encode(), Path()
)
MISTAKES = {
    "dots": ("a." * 20_000 + "a = 1", "line 1 has a key of more than 32 parts"),
    "quoted dots": ("\n[" + "\"a\" . 'b' . " * 10_000 + "a]", "line 2 has a key of more than 32"),
    "after texts": (
        'a = """\n\\""""" # \'\nb = \'\\\'\n' + "a." * 40 + "a = 1",
        "line 4 has a key",
    ),
    "lists": ("a = " + "[" * 5000, "line 1 nests more than 32 brackets"),
    "tables": ("a = " + "{a = " * 5000, "line 1 nests more than 32 brackets"),
    "values": ("a = [" + "1," * 250_000 + "]", "past 250,000 texts"),
    "digits": (f"keep_models = {HUGE}", "line 1 has a number of more than 64 bits"),
    "65 bits": (f"keep_models = {2**64}", "keep_models must .* to 9,223,372,036,854,775,807"),
    "hexadecimal": (f"keep_models = 0x{HUGE}", "keep_models must .* so large a number"),
    "long key": ("a" * 100_000 + " = 1", "unknown key"),
}


@pytest.mark.parametrize(("line", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_federation_file_past_a_limit(line, words):
    with pytest.raises(UsageError, match=words) as caught:
        Federation.parse(f"{line}\n{TEXT}".encode(), Path())
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    "line", [f'rule = "krum(f={HUGE})"', f'server_optimiser = "adam{" " * 5000}("'], ids=len
)
def test_a_rule_past_its_limit(line):
    text = TEXT[: TEXT.index("[round]")] + f"[round]\n{line}\n" + TEXT[TEXT.index("[aggregator]") :]
    with pytest.raises(UsageError, match="longer than 200 characters"):
        Federation.parse(text.encode(), Path())


def test_dots_and_brackets_count_only_in_the_structure():
    busy = "a.[{" * 50 + HUGE
    bounds = ", ".join(f'"layers.{n}.weight" = 0.5' for n in range(100))
    lines = [f"# {busy}", f'a = "\\"{busy}"', f"b = '{busy}'", f'c = """"\n{busy}""""']
    text = "\n".join([*lines, f"d = '''\n'{busy}'''", f"e = {{{bounds}}}", f"f = {[0.5] * 50}"])
    assert tomltext.parse(text.encode()) == tomllib.loads(text)


@pytest.mark.parametrize(
    "line",
    ["submit f m -i k --round ", "fetch f -i k -o m --after=", "serve aggregator f --drop-round "],
)
@pytest.mark.parametrize("digits", [19, 5000])
def test_a_flag_past_its_limit(run, line, digits):
    printed = run(line + "9" * digits, 2)
    assert "more than 18 digits" in " ".join(printed.replace("│", "").split())
    assert len(printed) < 1000


def test_a_label_past_its_limit():
    with refused("wrong-round"):
        Label.parse(f"round {HUGE}: mean".encode())


@pytest.mark.parametrize(
    ("text", "words"),
    [("[" * 10**5, "nested"), ("[" + "[]," * 10**6 + "1]", "1,000,000"), (HUGE, "18 digits")],
    ids=["deep", "wide", "digits"],
)
def test_json_past_a_limit(text, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        jsontext.parse(text.encode())
    assert isinstance(refusal(httpx.Response(400), text.encode(), "it"), MessageError)
    with refused("too-large"):
        verify(tmp_path, {"trail.json": text})


def verify(folder, members, compression=ZIP_DEFLATED, ended=0):
    """Verify a signed bundle with no records, in which these members are added or replaced."""
    with bundle.writing(path := folder / "audit.zip", OWN) as writer:
        writer.audit_log(Checkpoint(ended).signed_by(OWN), [], [], None, 0)
    with ZipFile(path) as file:
        members = {"trail.json": file.read("trail.json")} | members
    with ZipFile(path, "w", compression) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return bundle.verified(path, [FEDERATION])


@pytest.mark.parametrize("compression", [ZIP_BZIP2, ZIP_LZMA])
def test_a_bundle_is_stored_or_deflated(tmp_path, compression):
    assert verify(tmp_path, {}).faults == []
    with refused("too-large", "another compression than Deflate"):
        verify(tmp_path, {}, compression)


def test_a_bundle_that_inflates_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "LARGEST", 2**20)
    monkeypatch.setattr(archive.Archive, "member", None)
    with refused("too-large", "more than 1,048,576 bytes"):
        verify(tmp_path, {"models/000000/000000": bytes(2**20 + 1)})
    with refused("too-large", "more than 200 times its size"):
        verify(tmp_path, {f"models/000000/00000{n}": bytes(2**20) for n in range(3)})


def test_the_limit_on_values_holds_for_all_records_together(tmp_path, monkeypatch):
    monkeypatch.setattr(jsontext, "MOST_VALUES", 30_000)
    records = {f"records/00000{n}.json": json.dumps([[]] * 10_000) for n in range(1, 10)}
    with refused("too-large", "values for each byte"):
        verify(tmp_path, records, ended=9)


def test_a_bundle_of_a_billion_rounds(tmp_path):
    assert len(verify(tmp_path, {}, ended=3).faults) == 3
    with refused("too-large", "1,000,000,000 records"):
        verify(tmp_path, {}, ended=10**9)
