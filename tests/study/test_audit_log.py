"""The audit log, against edits of a bundle or of the aggregator's state, also by the aggregator."""

import copy
import json
import shutil
from base64 import b64decode, b64encode
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import pytest
from studying import COORDINATOR, Study
from support import model, refused

from secagg import Identity, Payload, Weights
from secagg.audit import bundle, chain
from secagg.audit.models import signed_model
from secagg.errors import StorageError
from secagg.protocol.messages.attestation import AttestedCohort, attestation_of
from secagg.wire.envelope import Message, Subject, signed

pytestmark = pytest.mark.system
EVIDENCE = ("proposal", "cohort", "words")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Rounds 1, 2, 4 and 6 release, 3 fails, and 5 goes back to 2. Site 3 sits round 2 out."""
    options = {"top": "keep_models = 9", "min_clients": 2, "may_reveal": ["site-1"]}
    with Study(tmp_path_factory.mktemp("audit"), rounds=3, holders=3, **options) as study:
        study.play(1, 1, 1, metrics=[{"loss": 1}] * 3)
        study.play(1, 1, 1, metrics=[{"loss": 2}] * 3, degrees=[100, 100, 0])
        study.opened(), study.pass_the_deadline(3), study.ended(3)
        study.play(9, 9, 9)
        study.site("aggregator")._aggregator.link.call("POST", "/v1/orders/rollback/2/x")
        study.ended(5), study.play(1, 1, 1)
        yield study


@pytest.fixture
def study(finished, tmp_path):
    """A test has its own copy of the keys, and so a memory of its own. Its edits are undone."""
    for path in (finished.path, *finished.folder.glob("*.key")):
        shutil.copy(path, tmp_path)
    store, history = finished.store, finished.services["aggregator"].rounds.history
    with store.lock:
        rows, checkpoint = store._db.execute("SELECT * FROM items").fetchall(), history.checkpoint
    yield finished
    with store.transaction():
        store._db.execute("DELETE FROM items")
        store._db.executemany("INSERT INTO items VALUES (?, ?, ?)", rows)
        history.checkpoint = checkpoint


@contextmanager
def editing(study, *, resigned=False):
    """Yield the stored records by number. With `resigned`, the aggregator signs the edits."""
    store, own = study.store, study.identities["aggregator"]
    records = {number: json.loads(data) for number, data in store.by_part("records").items()}
    before = copy.deepcopy(records)
    yield records
    if resigned:
        previous = chain.START
        for number, record in records.items():
            if record != before[number] or record["seal"]["previous"] != previous:
                evidence = {key: record["seal"][key] for key in EVIDENCE if key in record["seal"]}
                records[number] = chain.signed_record(record, previous, own, **evidence)
            previous = chain.digest_of(records[number])
        history = study.services["aggregator"].rounds.history
        history.checkpoint = replace(history.checkpoint, ended=len(records), digest=previous)
        store.put_json("head", history.checkpoint.signed_by(own))
    store.put("records", [])
    for number, record in records.items():
        store.set_part("records", number, json.dumps(record).encode())


def faults(run, line=COORDINATOR):
    verdict = run(f"verify {line} --json", 3)
    assert not verdict["verified"]
    return {fault["round"]: fault["text"] for fault in verdict["faults"]}


def test_each_party_verifies_what_it_may_read(study, run):
    for name, models in (("aggregator", 1), ("site-1", 1), ("auditor", 0), ("holder-1", 0)):
        verdict = run(f"verify federation.toml -i {name}.key --export {name}.zip --json")
        assert (verdict["rounds"], verdict["confirmed"]) == (6, [1, 2, 4, 6])
        assert verdict["models"] == [0, 1, 2, 4, 5, 6] * models
        assert run(f"verify federation.toml --bundle {name}.zip --json") == verdict
        record = ZipFile(f"{name}.zip").read("records/000001.json")
        assert (b'"loss"' in record, b"coefficient" in record) == (name != "holder-1", False)
    assert "then --bundle" in run("verify auditor.zip", 2)
    assert "give -i KEY" in run("verify federation.toml", 2)
    assert "is no bundle" in run("verify federation.toml --bundle federation.toml", 3)


def test_an_auditor_reads_records_and_nothing_else(study, run):
    auditor = study.site("auditor")
    [first, *_] = auditor.records()
    assert (first["metrics"], "coefficient" in first["sites"][0]) == ({"loss": 1}, False)
    assert "6 rounds have ended" in run("status federation.toml -i auditor.key")
    paths = ["/v1/status", "/v1/models/6/0", "/v1/rounds/6/announcement", "/v1/duty/0", "/metrics"]
    for path in [*paths, "/health", "/v1/evaluation", "/v1/orders/pause/1"]:
        with refused("policy", "nothing else"):
            auditor._aggregator.link.call("GET" if path in paths else "POST", path)


def make_absent(records):
    records[2]["sites"][0] |= {"outcome": "absent", "reason": "it sent nothing"}


def swap(records):
    records[2], records[4] = records[4], records[2]


def unsign(records):
    make_absent(records)
    records[2]["signed"] = False


def strip_figures(records):
    records[2] = chain.view(records[2], [chain.DETAILS])


EDITS = {
    "a contributor is absent": (make_absent, {2: "signature"}),
    "a metric": (lambda r: r[2]["metrics"].update(loss=0), {2: "figures have been changed"}),
    "a metric without its salt": (lambda r: r[2]["seal"]["salts"].pop("figures"), {2: "changed"}),
    "no metrics": (strip_figures, {2: "taken out"}),
    "a share": (lambda r: r[4]["sites"][1].update(coefficient=0), {4: "figures"}),
    "dropped": (lambda r: r.pop(3), {3: "missing"}),
    "the last is dropped": (lambda r: r.pop(6), {6: "missing"}),
    "reordered": (swap, {2: "record of round 4", 4: "record of round 2"}),
    "passed off as old": (unsign, {2: "unsigned"}),
    "spoiled": (lambda r: r[1].update(sites=7), {1: "missing"}),
    "a newer format": (lambda r: r[1]["seal"].update(version=5), {1: "upgrade"}),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_record_fails_by_its_number(study, run, name):
    edit, expected = EDITS[name]
    with editing(study) as records:
        edit(records)
    found = run(f"verify {COORDINATOR} --json", 3)["faults"]
    assert {fault["round"] for fault in found} == expected.keys()
    for number, text in expected.items():
        assert any(fault["round"] == number and text in fault["text"] for fault in found)


def test_a_record_from_another_history_fails_by_its_link(study, run):
    own = study.identities["aggregator"]
    for number in (3, 6):  # by the next record, and by the checkpoint
        with editing(study) as records:
            record, seal = records[number], records[number]["seal"]
            evidence = {key: seal[key] for key in EVIDENCE if key in seal}
            records[number] = chain.signed_record(
                record | {"reason": "x"}, seal["previous"], own, **evidence
            )
        assert number in faults(run)


def test_an_edited_model_fails_by_its_number(study, run):
    store, other = study.store, Weights(model(7, 5))
    second, fourth = store.get("models/2/model"), store.get("models/4/model")
    store.put("models/2/model", fourth), store.put("models/4/model", second)
    store.put("models/0/model", Payload(Weights({"w": model(0, 5)["w"][None]})).to_segments())
    store.put("models/1/model", [])
    store.put("models/5/model", [store.get("models/5/model")[0], *Payload(other).to_segments()])
    store.put("models/6/model", signed_model(study.identities["aggregator"], 6, other))
    found = faults(run)
    assert (sorted(found), found[1]) == ([0, 1, 2, 4, 5, 6], "its model is missing")
    assert "not signed as round 5's" in found[5]
    assert "Fault in round 2: its model has been changed" in run(f"verify {COORDINATOR}", 3)


def test_an_edited_bundle_fails_by_round_number(study, run):
    run("verify federation.toml -i site-1.key --export audit.zip")
    with ZipFile("audit.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def rewritten(changes):
        with ZipFile("edited.zip", "w") as archive:
            for name, data in (members | changes).items():
                if data is not None:
                    archive.writestr(name, data)
        return "federation.toml --bundle edited.zip"

    one, two, last = (f"records/00000{n}.json" for n in (1, 2, 6))
    part = "models/000004/000001"
    for changes, numbers in [
        ({two: members[two].replace(b'"selected"', b'"absent"', 1)}, [2]),
        ({two: b"\xff"}, [2]),
        ({two: b'{"metrics": {"loss": 0},' + members[two][1:]}, [2]),
        ({"records/000007.json": members[last]}, [7]),
        ({last: None}, [6]),
        ({one: members[two], two: members[one]}, [1, 2]),
        ({part: members[part][:-70] + b"1234" + members[part][-66:]}, [4]),
        ({name: None for name in members if name.startswith("models/000002")}, [2]),
    ]:
        assert sorted(faults(run, rewritten(changes))) == numbers
    contents = json.loads(members["trail.json"])
    for change, match in [
        ({"head": contents["head"] | {"ended": 5}}, "has been changed"),
        ({"later": None}, "has been changed"),
        ({"version": 5}, "upgrade"),
    ]:
        assert match in run(f"verify {rewritten({'trail.json': json.dumps(contents | change)})}", 3)
    assert "has been added" in run(f"verify {rewritten({'summary.txt': b'All is well.'})}", 3)
    with bundle.writing(Path("forged.zip"), Identity.generate()) as writer:
        writer.audit_log(contents["head"], [], [], None, 0)
    assert "does not name" in run("verify federation.toml --bundle forged.zip", 3)
    with bundle.writing(Path("cut.zip"), study.identities["site-1"]) as writer:
        writer.audit_log(contents["head"] | {"ended": 0}, [], [], None, 0)
    assert "checkpoint is missing or changed" in run("verify federation.toml --bundle cut.zip", 3)


def puppets(study, record):
    """The same round, as if other key holders had agreed to it and left site 1 out."""
    holders, own = [Identity.generate() for _ in range(3)], study.identities["aggregator"]
    message = Message.parse(b64decode(record["seal"]["proposal"]), Subject.PROPOSAL)
    body = bytes(message.body)
    for true, made_up in zip(study.federation.committee.members, holders, strict=True):
        body = body.replace(true, made_up.public)
    proposal = signed(own, message.subject, message.round_id, body)
    said = {holder.public: attestation_of(holder, proposal, [1]) for holder in holders}
    attested = AttestedCohort.gathered(proposal, said)
    record["seal"] |= {
        "proposal": b64encode(proposal).decode(),
        "cohort": attested.digits,
        "words": {holder.hex(): each.hex() for holder, each in attested.signatures.items()},
    }
    record["terms"]["key_holders"] = [holder.public.hex() for holder in holders]


def borrow_evidence(study, records):
    records[2]["seal"] |= {key: records[1]["seal"][key] for key in EVIDENCE}
    records[2] |= {key: records[1][key] for key in ("sites", "terms")}


def rename(study, records):
    records[2]["sites"][0]["name"], records[2]["sites"][2]["name"] = "site-3", "site-1"


def keep_one_attestation(study, records):
    records[2]["seal"]["words"] = dict([records[2]["seal"]["words"].popitem()])


LIES = {
    "a contributor is absent": (
        lambda _, r: make_absent(r),
        2,
        "contradict what it says of 'site-1'",
    ),
    "or outvoted": (lambda _, r: r[2]["sites"][0].update(outcome="outvoted"), 2, "contradict"),
    "one is added": (lambda _, r: r[2]["sites"][2].update(outcome="selected"), 2, "'site-3'"),
    "with a cohort to match": (
        lambda _, r: (make_absent(r), r[2]["seal"].update(cohort="01")),
        2,
        "too few",
    ),
    "one attestation": (keep_one_attestation, 2, "too few key holders"),
    "made-up key holders": (
        lambda s, r: (make_absent(r), puppets(s, r[2])),
        2,
        "this federation file's",
    ),
    "another round's attestations": (borrow_evidence, 2, "parameters"),
    "no evidence": (lambda _, r: r[1]["seal"].pop("proposal"), 1, "confirms it; if the"),
    "none any more": (lambda _, r: r[2]["seal"].pop("proposal"), 2, "confirm earlier"),
    "another rule": (lambda _, r: r[2].update(rule="geometric-median"), 2, "parameters"),
    "spoiled evidence": (lambda _, r: r[2]["seal"].update(proposal="AAAA"), 2, "cannot be read"),
    "names are swapped": (rename, 2, "another site's place"),
    "other parameters": (lambda _, r: r[2]["terms"].update(min_clients=3), 2, "parameters"),
    "a made-up waiver": (lambda _, r: r[2]["terms"].update(allow_dominance=True), 2, "parameters"),
    "a hidden waiver": (lambda _, r: r[2]["terms"].pop("may_reveal"), 2, "parameters"),
    "a model is slipped in": (lambda _, r: r[3].update(model=r[1]["model"]), 3, "no result"),
    "and is trained on": (
        lambda _, r: r[3].update(reference=r[1]["model"], model=r[1]["model"]),
        3,
        "starts from",
    ),
    "another reference": (
        lambda _, r: r[1].update(reference=r[2]["model"]),
        1,
        "another reference",
    ),
    "none is restored": (lambda _, r: r[5].update(restored=None), 5, "an earlier round"),
    "another is restored": (lambda _, r: r[5].update(restored=1), 5, "restores another"),
}


@pytest.mark.parametrize("name", LIES)
def test_the_aggregator_cannot_sign_its_way_round_the_key_holders(study, run, name):
    lie, number, text = LIES[name]
    with editing(study, resigned=True) as records:
        lie(study, records)
    found = run("verify federation.toml -i auditor.key --json", 3)["faults"]
    assert any(fault["round"] == number and text in fault["text"] for fault in found)


def test_earlier_files_vouch_for_earlier_key_holders_and_names(study, run, tmp_path):
    text = study.path.read_text().replace('"site-1"', '"North"')
    for holder in study.federation.committee.members[:2]:
        text = text.replace(holder.hex(), Identity.generate().public.hex())
    (tmp_path / "new.toml").write_text(text)
    assert "--earlier" in faults(run, "new.toml -i auditor.key")[1]
    assert run("verify new.toml -i auditor.key --earlier federation.toml --json")["verified"]


def test_a_party_notices_a_history_that_is_rewritten_or_cut_short(study, run, tmp_path):
    run("status federation.toml -i site-1.key --last 9")
    with editing(study, resigned=True) as records:
        records[3]["reason"] = "a power cut"
    assert run("verify federation.toml -i site-2.key --json")["verified"]  # it has never looked
    assert faults(run, "federation.toml -i site-1.key").keys() == {3}
    assert "has been rewritten at round 3" in run("status federation.toml -i site-1.key")
    with editing(study, resigned=True) as records:
        del records[6]
    assert "which is gone now" in faults(run, "federation.toml -i site-2.key")[6]


def test_a_fault_in_the_evidence_does_not_stop_a_party_from_remembering(study, run):
    with editing(study, resigned=True) as records:
        keep_one_attestation(study, records)
    assert faults(run, "federation.toml -i auditor.key").keys() == {2}
    with editing(study, resigned=True) as records:
        records[3]["reason"] = "a power cut"
    assert faults(run, "federation.toml -i auditor.key").keys() == {2, 3}


def test_a_last_record_that_is_passed_off_as_unsigned_is_not_believed(study, run):
    with editing(study) as records:
        records[6] = chain.signed_record(
            records[6] | {"reason": "x"}, records[6]["seal"]["previous"], None
        )
    status = run("status federation.toml -i auditor.key --last 1 --json")
    assert (status["records"], status["faults"][0]["round"]) == ([], 6)


def test_a_site_that_accepts_a_spoiled_history_goes_on_from_the_next_record(tmp_path):
    with Study(tmp_path, rounds=3) as study:
        study.play(1, 1, 1), study.opened(), study.pass_the_deadline(2), study.ended(2)
        study.pass_the_deadline(3), study.ended(3)
        study.store.set_part("records", 2, b"{}")
        with refused("rewritten", "at round 2"):
            next(study.site(0).rounds())
        next(tmp_path.glob("site-1.state/*/seen")).unlink()
        assert next(study.site(0).rounds()).number == 4


def test_a_site_joins_no_round_whose_last_record_is_withheld(tmp_path, monkeypatch):
    with Study(tmp_path, rounds=3) as study:
        study.play(1, 1, 1)
        monkeypatch.setattr("secagg.net.server.history.History.records", lambda *_: [])
        with refused("rewritten", "withheld"):
            study.opened()


def test_a_site_joins_no_round_of_a_rewritten_history(tmp_path):
    with Study(tmp_path, rounds=3) as study:
        study.play(1, 1, 1), study.opened()
        with editing(study, resigned=True) as records:
            records[1]["model"] = "0" * 64
        with refused("rewritten", r"at round 1.*delete .*seen"):
            next(study.connect("site-1").rounds())
        next(tmp_path.glob("site-1.state/*/seen")).unlink()
        with refused("altered", "another model than the records say"):
            next(study.site(0).rounds())


@pytest.mark.parametrize(
    ("name", "match"),
    [("head", "checkpoint is missing"), ("models/1/model", "round 1's stored model")],
)
def test_the_aggregator_signs_nothing_over_a_state_that_it_cannot_vouch_for(tmp_path, name, match):
    with Study(tmp_path) as study:
        study.play(1, 1, 1)
        study.store.put("model", study.store.get("models/1/model"))  # as if it were an old state
        study.store.put(name, [])
        study.stop("aggregator")
        with pytest.raises(StorageError, match=match):
            study.start("aggregator")


@pytest.mark.parametrize("rule", ["geometric-median", "mixing(f=1) + bulyan(f=1)", "bulyan(f=1)"])
def test_the_key_holders_confirm_a_robust_rounds_cohort(tmp_path, run, rule):
    with Study(tmp_path, sites=7, rule=rule, min_clients=1) as study:
        study.play(1, 1.1, 1.2, 1.3, 1.4, 1.5, -90)
        assert run(f"verify {COORDINATOR} --json")["confirmed"] == [1]


def test_a_lying_key_holders_attestation_is_left_out():
    holders, cohorts = [Identity.generate() for _ in range(4)], ([1], [0, 2], [0, 2])
    said = {h.public: attestation_of(h, b"p", c) for h, c in zip(holders, cohorts, strict=False)}
    said[holders[3].public] = said[holders[1].public]
    attested = AttestedCohort.gathered(b"p", said)
    assert (attested.digits, len(attested.signatures)) == ("101", 2)
