"""The sums in the audit log, in a bundle and in the report."""

import json
from dataclasses import replace
from zipfile import ZipFile

import pytest
from studying import COORDINATOR, Study
from support import refused

from secagg.audit import chain
from secagg.audit.models import new_salt
from secagg.audit.sums import SumsCheckpoint
from secagg.errors import StorageError
from secagg.net.server.sum_history import SumHistory

pytestmark = pytest.mark.system
NAME = "<script>größe</script>"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Study(tmp_path_factory.mktemp("sums")) as study:
        study.sum(123_456, 0, 654_321, name=NAME), study.sum(1, 2, 3, name="second")
        study.play(1, 1, 1)
        yield study


@pytest.fixture
def study(running, run, monkeypatch):
    """Two sums and a round. Whatever a test changes of the sums is put back."""
    monkeypatch.chdir(running.folder)
    store, history = running.store, running.services["aggregator"].sums.history
    names = "sums/records", "sums/results/1", "sums/head"
    kept, checkpoint = {name: store.by_part(name) for name in names}, history.checkpoint
    yield running
    history.checkpoint = checkpoint
    for name, parts in kept.items():
        store.put(name, [])
        for part, data in parts.items():
            store.set_part(name, part, data)


def rewrite(study, change):
    """Change the last record, and sign it and the checkpoint again, as the aggregator could."""
    first, record = (json.loads(x) for x in study.store.get("sums/records"))
    change(record, first)
    seal = {key: record["seal"][key] for key in ("proposal", "cohort", "words")}
    own = None if record["signed"] is False else study.identities["aggregator"]
    record = chain.signed_record(record, chain.digest_of(first), own, **seal)
    study.store.set_part("sums/records", 2, json.dumps(record).encode())
    study.services["aggregator"].sums.history.checkpoint = SumsCheckpoint(
        2, chain.digest_of(record)
    )


def faults(run, tmp_path):
    found = run(f"verify federation.toml -i auditor.key --state {tmp_path} --json", 3)["faults"]
    return "; ".join(f"{fault['sum']}: {fault['text']}" for fault in found)


def test_each_sum_is_in_the_log_the_bundle_and_the_report_and_no_result_is(study, run, tmp_path):
    assert "verifies up to sum 2" in run(f"verify {COORDINATOR} --export {tmp_path}/a.zip")
    assert run(f"verify federation.toml --bundle {tmp_path}/a.zip --json")["confirmed_sums"] == [
        1,
        2,
    ]
    run(f"report federation.toml -i auditor.key -o {tmp_path}/r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;größe" in page
    assert "<script" not in page
    assert "They also confirm who was in sums 1, 2" in page
    with ZipFile(tmp_path / "a.zip", "a") as archive:
        told = b"".join(archive.read(name) for name in archive.namelist() if "sums/" in name)
        archive.writestr("sums/000003.json", "{}")
    assert study.store.get("sums/results/1")[0][-32:].hex().encode() not in told  # the salt
    assert json.loads(study.store.get("sums/records")[0])["error_bound"] is None
    [fault] = run(f"verify federation.toml --bundle {tmp_path}/a.zip --json", 3)["faults"]
    assert fault["sum"] == 3


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda r, _: r["sum"].update(name="other"), "its name, shapes or parameters are not"),
        (lambda r, _: r["terms"].update(min_clients=2), "its name, shapes or parameters are not"),
        (lambda r, first: r.update(sum=first["sum"]), "a second result under the name of sum 1"),
        (lambda r, _: r["seal"].update(words={}), "too few key holders confirm"),
        (lambda r, _: r["sites"][0].update(outcome="absent"), "contradict what it says of"),
        (lambda r, _: r["sites"].reverse(), "in another site's place"),
        (lambda r, _: r.update(signed=False), "its record is unsigned;"),
        (lambda r, _: r.update(sum={}), "cannot be read"),
    ],
)
def test_the_aggregator_cannot_misstate_a_sum(study, run, tmp_path, change, fault):
    rewrite(study, change)
    assert fault in faults(run, tmp_path)
    run(f"report federation.toml -i auditor.key --state {tmp_path} -o {tmp_path}/r.html", 3)


def test_a_record_cannot_be_dropped_or_swapped_for_a_rounds(study, run, tmp_path):
    history = study.services["aggregator"].sums.history
    history.checkpoint = replace(history.checkpoint, digest="1" * 64)
    assert faults(run, tmp_path).startswith(
        "2: its record, or an earlier one, is not what the check"
    )
    study.store.put("sums/records", [b"", *study.store.get("records")])
    assert faults(run, tmp_path) == (
        "1: its place has the record of round 1; 2: its record is missing"
    )


def test_a_site_notices_a_history_of_sums_that_is_rewritten(study, run):
    rewrite(study, lambda record, _: record.update(seconds=9))
    with refused("rewritten", "at sum 2: its record, or an earlier one, is not what this party"):
        study.site(0).sum(1, name="second")
    [fault] = run("verify federation.toml -i site-1.key --json", 3)["faults"]
    assert fault["sum"] == 2


def test_a_site_takes_only_the_result_on_record(study):
    (_, *own), other = (study.store.get(f"sums/results/{number}") for number in (1, 2))
    assert study.site(0).sum(123_456, name=NAME) == 777_777
    for messages in (other, [new_salt(), *own]):
        study.store.put("sums/results/1", messages)
        with refused("altered", "not the one on record"):
            study.site(0).sum(123_456, name=NAME)


@pytest.mark.parametrize("head", [[], [b"{"], [b'{"ended": 0}']])
def test_the_aggregator_does_not_start_on_a_damaged_log_of_sums(study, head):
    study.store.put("sums/head", head)
    with pytest.raises(StorageError, match="log of the sums is damaged; restore"):
        SumHistory(study.store, study.identities["aggregator"])
