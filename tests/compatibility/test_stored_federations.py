"""A federation that an earlier release ran serves its models and records, verifies, and goes on.

Each fixture is a whole folder of a federation of two sites. Never edit one: add another beside it.
"""

import json
import re
import shutil
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support import model, refused, unpacked
from trial import Trial, free_ports, wait_for

from secagg import Identity
from secagg.audit import chain
from secagg.audit.models import read_model
from secagg.errors import BudgetError, MessageError, UsageError
from secagg.federation.file import Federation
from secagg.net.site.routes import AggregatorRoutes
from secagg.protocol.messages.attestation import attestation_of
from secagg.roles import (
    STATE,
    Committee,
    KeyHolderRole,
    Proposal,
    Rosters,
    SumMemory,
    topic_of_sums,
)
from secagg.storage import migrations
from secagg.storage.store import Store
from secagg.sums.entries import Entry
from secagg.sums.summand import Summand
from secagg.wire.identity import sign

pytestmark = pytest.mark.system
PROTOCOL_1 = "protocol-1-study-04e4e68"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpack a federation, and take the upgrade step of two sites. The old file is stored.toml.

    The clock of its key holders is set back to before their deadlines.
    """
    monkeypatch.setattr("secagg.roles.key_holder.time", SimpleNamespace(time=lambda: 0.0))

    def trial_of(fixture, holders=1, **options):
        trial = Trial(tmp_path, [0.0], 2, holders=holders, **options)
        unpacked(fixture, tmp_path)
        if (tmp_path / "key-holder.key").exists():  # its name under protocol 1
            shutil.copy(tmp_path / "key-holder.key", tmp_path / "holder-1.key")
        trial.identities = {n: Identity.load(tmp_path / f"{n}.key") for n in trial.identities}
        ports = iter(free_ports(2))
        text = re.sub(r"1:\d+", lambda _: f"1:{next(ports)}", trial.path.read_text())
        (tmp_path / "stored.toml").write_text(text)
        if "min_clients" not in text:
            text = text.replace("[round]", "[round]\nmin_clients = 2")
        trial.path.write_text(text)
        return trial

    return trial_of


def verdict(run, *keys, options="-i site-1.key", code=0):
    found = run(f"verify federation.toml {options} --json", code)
    return tuple(found[key] for key in keys)


def summed(trial, *values, name):
    with ThreadPoolExecutor() as pool:
        sites = map(trial.connect, trial.sites)
        return next(pool.map(lambda site, own: site.sum(own, name=name), sites, values))


def level(weights):
    return pytest.approx(float(weights["w"].mean()), abs=1e-4)


def test_protocol_1_in_a_store_of_version_1(stored, run):
    """By ddd2d45: round 1 has released a mean of 2, and round 2 is open with one upload."""
    with stored("services-v1") as trial:
        assert level(trial.connect("site-2").fetch()) == 2
        trial.send(10, 20, size=3)
        assert level(trial.result(3)) == 15
        records = trial.connect("site-1").records()
        assert [(r["outcome"], r["signed"]) for r in records] == [
            ("released", False),
            ("failed", True),
            ("released", True),
        ]
        assert verdict(run, "unsigned", "confirmed", "models") == ([1], [3], [1, 3])
        store = trial.services["aggregator"].store
        store.set_part("records", 1, store.get("records")[0].replace(b"selected", b"absent"))
        [found] = verdict(run, "faults", code=3)
        assert {fault["round"] for fault in found} == {1}


def test_protocol_1_in_a_store_of_version_2(stored, run, tmp_path):
    """By 04e4e68: rounds 1 and 2 have released 2 and 5, and round 3 is open with one upload."""
    with stored(PROTOCOL_1) as trial:
        site = trial.connect("site-1")
        assert [level(site.fetch(number)) for number in (0, 1, 2, None)] == [0, 2, 5, 5]
        failed = site.records(3)[0]
        assert (failed["outcome"], failed["model"]) == ("failed", site.records(2)[0]["model"])
        assert "protocol 1" in failed["reason"]
        assert not list((tmp_path / "aggregator.state" / "uploads").glob("*"))
        trial.send(6, 8)
        assert level(trial.result(4)) == 7
        assert verdict(run, "unconfirmed", "confirmed", "models") == ([1, 2], [4], [0, 1, 2, 4])
        run("report federation.toml -i auditor.key -o report.html")
        run("rollback federation.toml -i aggregator.key --to 1")
        assert level(site.fetch()) == 2
        assert verdict(run, "faults") == ([],)
    with trial:  # a second start migrates nothing again
        outcomes = [record["outcome"] for record in trial.connect("site-2").records()]
        assert outcomes == ["released", "released", "failed", "released", "rolled back"]


@pytest.fixture
def moved(stored, tmp_path):
    """The study of protocol 1, whose file has been edited so that the sites hold the keys."""
    trial = stored(PROTOCOL_1, holders="sites")
    shutil.copy(tmp_path / "stored.toml", tmp_path / "earlier.toml")
    text = re.sub(r"\[key_holder\]\n.*\n.*\n", "", trial.path.read_text())
    trial.path.write_text('key_holders = "sites"\n' + text)
    return trial


def test_a_federation_of_protocol_1_moves_its_keys_to_the_sites(moved, run):
    with moved as trial:
        trial.send(6, 8)
        assert level(trial.result(4)) == 7
        options = "-i site-1.key --earlier earlier.toml"
        assert verdict(run, "unconfirmed", "confirmed", options=options) == ([1, 2], [4])
        # Without the earlier file, nothing shows that rounds without attestations were agreed.
        [found] = verdict(run, "faults", code=3)
        assert [fault["round"] for fault in found] == [1, 2]


def rewrite_last_record(trial, **evidence):
    """Have the aggregator sign its last record again, with site 1 absent and this evidence."""
    service, own = trial.services["aggregator"], trial.identities["aggregator"]
    history = service.rounds.history
    record = json.loads(service.store.get("records")[-1]) | evidence.pop("fields", {})
    record["sites"][0] |= {"outcome": "absent", "reason": "it sent nothing"}
    record = chain.signed_record(record, record["seal"]["previous"], own, **evidence)
    service.store.set_part("records", record["round"], json.dumps(record).encode())
    history.checkpoint = replace(history.checkpoint, digest=chain.digest_of(record))
    service.store.put_json("head", history.checkpoint.signed_by(own))


def faults(run, options):
    [found] = verdict(run, "faults", options=options, code=3)
    return " ".join(f"{fault['round']}: {fault['text']}" for fault in found)


def test_a_retired_key_holder_cannot_confirm_a_later_round(moved, run, tmp_path):
    retired, own = Identity.load(tmp_path / "key-holder.key"), moved.identities["aggregator"]
    with moved as trial:
        trial.send(6, 8)
        record = trial.record(4)
        proposal = Proposal.verified(b64decode(record["seal"]["proposal"]), own.public)
        forged = replace(proposal, committee=Committee((retired.public,), 0)).signed_by(own)
        terms = record["terms"] | {"key_holders": [retired.public.hex()], "colluding": 0}
        words = {retired.public.hex(): attestation_of(retired, forged, [1])[:64].hex()}
        evidence = {"proposal": b64encode(forged).decode(), "cohort": "01", "words": words}
        rewrite_last_record(trial, fields={"terms": terms}, **evidence)
        assert faults(run, "-i auditor.key --earlier earlier.toml").startswith("4: too few of this")


def test_a_site_notices_a_new_round_that_is_passed_off_as_protocol_1s(stored, run):
    with stored(PROTOCOL_1) as trial:
        trial.send(6, 8)
        trial.record(4)
        rewrite_last_record(trial)
        assert "4: this site joined it" in faults(run, "-i site-1.key")


def test_a_result_cannot_be_passed_off_as_a_rollback_to_itself(stored, run):
    with stored(PROTOCOL_1) as trial:
        trial.send(6, 8)
        trial.record(4)
        rewrite_last_record(trial, fields={"outcome": "rolled back", "restored": 4})
        assert "4: it does not name an earlier round" in faults(run, "-i auditor.key")


def test_a_retired_key_holder_cannot_replace_its_last_result(moved, tmp_path):
    retired = Identity.load(tmp_path / "key-holder.key")
    with moved as trial:
        store = trial.services["aggregator"].store
        *others, part = store.get("models/2/model")
        header, body = part[:114], bytes(len(part) - 114 - 64)
        forged = header + body + sign(retired, header + sha256(body).digest())
        store.put("models/2/model", [*others, forged])
        with refused("altered", "not the one on record"):
            trial.connect("site-1").fetch()


def test_a_bundle_of_protocol_1_rounds(stored, run):
    stored(PROTOCOL_1)
    found = verdict(run, "unconfirmed", "models", options="--bundle trail.zip")
    assert found == ([1, 2], [0, 1, 2])


def test_a_protocol_1_result_is_read_only_as_it_was_signed(stored, tmp_path):
    aggregator = stored(PROTOCOL_1).identities["aggregator"]
    with closing(Store(tmp_path / "aggregator.state", aggregator)) as store:
        first, messages = store.get("models/1/model"), store.get("models/2/model")
    announcement, head, part = messages
    np.testing.assert_allclose(read_model(messages, aggregator.public, 2)["w"], [5] * 5, atol=1e-4)
    with refused("wrong-round"):
        read_model(messages, aggregator.public, 1)
    with refused("signature"):
        read_model(messages, Identity.generate().public, 2)
    with refused("missing"):
        read_model([announcement, head], aggregator.public, 2)
    spliced = [[announcement, *first[1:]], [announcement, head, first[2]], [*messages, part]]
    for others in ([announcement], [announcement, part, head], *spliced):
        with pytest.raises(MessageError):
            read_model(others, aggregator.public, 2)
    for index, message in enumerate(messages):
        for at in {*range(5, min(len(message), 700)), len(message) - 65, len(message) - 1}:
            changed = message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]
            with pytest.raises(MessageError):
                read_model(
                    [*messages[:index], changed, *messages[index + 1 :]], aggregator.public, 2
                )


def test_the_key_holder_deletes_its_protocol_1_key(stored, tmp_path):
    trial, folder = stored(PROTOCOL_1, start=["aggregator"]), tmp_path / "key-holder.state"
    with closing(Store(folder, trial.identities["holder-1"])) as store:
        secret = store.get_bytes(STATE)[9:200]
    migrations.forget_protocol_1_key(Identity.generate(), folder)
    assert secret in (folder / "state.sqlite").read_bytes()
    with trial:
        trial.spawn("-m", "secagg.cli", "serve", "key-holder", trial.path, "-i", "key-holder.key")
        wait_for(lambda: trial.services["aggregator"].rounds.current)
    assert not any(secret in file.read_bytes() for file in folder.glob("state.sqlite*"))


def test_a_key_holder_section_reads_as_one_separate_key_holder(stored):
    trial = stored(PROTOCOL_1)
    federation, text = trial.federation, trial.path.read_text()
    assert federation.committee.members == (trial.identities["holder-1"].public,)
    assert (federation.committee.colluding, federation.configuration.min_clients) == (0, 2)
    for edited, cause in (
        ('key_holders = "sites"\n' + text, "both"),
        ('key_holder = "sites"\n' + re.sub(r"\[key_holder\]\n.*\n.*\n", "", text), "key_holders"),
    ):
        with pytest.raises(UsageError, match=cause):
            Federation.parse(edited.encode(), trial.folder)


def test_an_open_round_in_a_store_of_version_1(stored, run):
    """The sites hold the keys. Round 1 has released 2, and round 2 has an upload of 10."""
    with stored("federation-state-v1", holders="sites") as trial:
        assert level(trial.connect("site-1").fetch()) == 2
        assert "when the aggregator was upgraded" in trial.record(2)["reason"]
        trial.send(10, 20, size=3)
        assert level(trial.result(3)) == 15
        assert verdict(run, "unsigned", "confirmed", "models") == ([1], [3], [1, 3])


def test_a_study_and_its_bundle(stored, run):
    """With momentum. Round 3 has gone back to round 1, and round 4 has one site's update."""
    with stored("study-v1") as trial:
        found = verdict(run, "confirmed", "models", options="--bundle trail.zip")
        assert found == ([1, 2], [0, 1, 2, 3])
        site = trial.connect("site-2")
        assert site.status()["paused"]
        assert trial.record(4)["outcome"] == "failed"
        run("resume federation.toml -i aggregator.key")
        for loss, name in enumerate(trial.sites, 1):
            current = next(trial.connect(name).rounds())
            assert current.submit(model(2, 5), degree=100, metrics={"loss": loss})
        assert trial.record(5)["metrics"] == {"loss": 1.5}
        assert [level(site.fetch(number)) for number in (2, 5)] == [10.5, 2.5]
        assert verdict(run, "confirmed") == ([1, 2, 5],)


def test_a_private_study_and_its_ledgers(stored, run):
    """Round 1 has released, and site 1 has sent to round 2, which uses up its budget."""
    with stored("private-study-v1") as trial:
        assert trial.record(2)["outcome"] == "failed"
        spent = [
            run(f"status federation.toml -i {name}.key --json")["privacy"]["epsilon_so_far"]
            for name in ("auditor", "site-1", "site-2")
        ]
        assert spent[0] == spent[1] > spent[2]
        with pytest.raises(BudgetError, match="has 2 rounds"):
            next(trial.connect("site-1").rounds())
        assert trial.submit("site-2", model(0, 5)) == 3
        assert verdict(run, "confirmed") == ([1],)


def test_sums_under_the_earlier_defaults(stored, run, tmp_path):
    """By 02f7519: round 1 has the sum 4 and 7, with no salt. Round 2 is open with one upload."""
    trial = stored("sums-02f7519")
    assert "write min_clients = 2" in run("serve aggregator stored.toml -i aggregator.key", 2)
    assert run("verify stored.toml --bundle audit.zip --json")["models"] == [0, 1]
    with trial:
        assert trial.connect("site-2").fetch()["counts"].tolist() == [4, 7]
        assert "when the aggregator was upgraded" in trial.record(2)["reason"]
        assert not list((tmp_path / "aggregator.state" / "uploads").glob("*"))
        assert "has no model" in run("rollback federation.toml -i aggregator.key --to 0", 4)
        options = "-i site-1.key --earlier stored.toml"
        assert verdict(run, "confirmed", "models", options=options) == ([1], [0, 1])


def test_a_salted_sum_and_a_key_holders_memory_of_it(stored, run):
    """With allow_dominance. Round 1 has the sum 4 and 7, and round 2 is open with 10 and 20."""
    with stored("sums-v2") as trial:
        assert verdict(run, "confirmed", "models", options="--bundle audit.zip") == ([1], [0, 1])
        assert trial.connect("site-2").fetch()["counts"].tolist() == [4, 7]
        [memory] = trial.folder.glob("holder-1.state/*-sums")
        [[served]] = SumMemory(memory).recall(bytes.fromhex(next(memory.iterdir()).name))
        assert served.weights == dict.fromkeys(trial.federation.roster, 1)
        assert "when the aggregator was upgraded" in trial.record(2)["reason"]
        assert summed(trial, [5, 9], [1, 2], name="counts").tolist() == [6, 11]
        run("fetch federation.toml -i site-1.key --round 1 -o sum.npz")
        assert np.load("sum.npz")["counts"].tolist() == [4, 7]
        with pytest.raises(UsageError, match=r"no model to train; .*site\.sum"):
            next(trial.connect("site-1").rounds())
        trial.edit('rule = "sum"', 'rule = "mean"')
        wait_for(lambda: "a sum is no model" in trial.problems())


def test_named_sums_in_a_federation_without_a_model(stored, run):
    """One sum is done, with a number and a Series from each site."""
    import pandas as pd

    def values(number):
        return {"n": number, "x": pd.Series([1e30 * number, 0.5], ["b", "a"])}

    with stored("named-sums-v1") as trial:
        assert verdict(run, "confirmed_sums", options="--bundle audit.zip") == ([1],)
        site = trial.connect("site-1")
        total = site.sum(values(1), name="größe")
        assert (total["n"], total["x"].to_dict()) == (3, pytest.approx({"a": 1, "b": 3e30}))
        with pytest.raises(UsageError, match="other values"):
            site.sum(values(5), name="größe")
        with mock.patch.object(Rosters, "enter"), mock.patch.object(KeyHolderRole, "_remember"):
            assert summed(trial, values(1), values(2), name="again")["n"] == 3
        assert verdict(run, "confirmed_sums") == ([1, 2],)
    # The second sum has left no trace, so these are the stored sites, under the topic of all sums.
    for pattern in ("site-1.state/*/sums/rosters", "holder-1.state/*-sums"):
        memory = SumMemory(next(trial.folder.glob(pattern)))
        [[served]] = memory.recall(topic_of_sums(trial.federation.aggregator.identity))
        assert served.weights == dict.fromkeys(trial.federation.roster, 1)


def test_an_unverified_sum_is_taken_only_by_a_site_that_sent_to_it_then(stored):
    """Otherwise an aggregator could pass any new sum off as one of an earlier release."""
    import pandas as pd

    own = {"n": 1, "x": pd.Series([1e30, 0.5], ["b", "a"])}
    with stored("named-sums-v1") as trial:
        [path] = trial.folder.glob("site-1.state/*/sums/values/[0-9a-f]*")
        Entry(path.parents[1], trial.identities["site-1"], Summand(own, "größe", None)).enter()
        for _ in ("has sent again", "has never sent"):
            with refused("false-result", "from an earlier release"):
                trial.connect("site-1").sum(own, name="größe")
            path.unlink(missing_ok=True)


def test_a_bfloat16_study_with_the_limits_that_init_wrote(stored, run):
    """By ff174e0: round 1 has released 2, and round 2 is open with one upload."""

    def halves(value):
        bfloat16 = np.full(300, value, ml_dtypes.bfloat16)
        return {"w": bfloat16, "b": np.float32([value] * 2), "h": np.float16([value] * 2)}

    with stored("bfloat16-study-ff174e0") as trial:
        assert verdict(run, "confirmed", "models", options="--bundle audit.zip") == ([1], [0, 1])
        assert trial.connect("site-2").fetch()["w"].dtype == ml_dtypes.bfloat16
        assert "when the aggregator was upgraded" in trial.record(2)["reason"]
        assert not list((trial.folder / "aggregator.state" / "uploads").glob("*"))
        for name, value in zip(trial.sites, (2, 2 + 2**-6), strict=True):  # one step apart
            assert trial.submit(name, halves(value), degree=10**6) == 3
        result = trial.result(3)
        assert {tensor.dtype.name for tensor in result.layout.values()} == {"float32"}
        assert result["w"].mean() == pytest.approx(2 + 2**-7, abs=1e-3)  # the blur's mean is small
        assert [trial.record(n)["terms"]["limit"] for n in (1, 3)] == [64, 64]
        # The key holder must still know the sum that it served on the bfloat16 first model.
        run("pause federation.toml -i aggregator.key"), trial.edit("bound = 64.0", "")
        for order in ("force", "rollback --to 0", "resume"):
            run(f"{order} federation.toml -i aggregator.key")
        for name, degree in zip(trial.sites, (1, 2), strict=True):
            trial.submit(name, halves(1), degree=degree)
        assert "may_reveal" in trial.record(5)["reason"]
        assert verdict(run, "confirmed") == ([1, 3],)
        run("report federation.toml -i site-1.key -o report.html")


def test_a_round_that_has_set_its_ranges(stored, run):
    """Round 1 has released 2. In round 2 the sites have stated 10 and 20, and one has uploaded."""
    with stored("ranges-v3") as trial:
        assert verdict(run, "confirmed", "models", options="--bundle audit.zip") == ([1], [0, 1])
        assert trial.record(1)["terms"]["limit"] is None
        assert "when the aggregator was upgraded" in trial.record(2)["reason"]
        trial.send(10, 20, size=300)
        assert level(trial.result(3)) == 15
        assert "In round 1, no site can verify" in run("verify federation.toml -i site-1.key")


def test_verified_results(stored, run, tmp_path):
    """With momentum. Site 1 has verified round 1, and has uploaded 10 to round 2.

    Site 2 has stated 20 there. It now verifies the stored release, and must reach the stored bits.
    """
    with stored("verified-v4") as trial:
        found = verdict(run, "verified_by", options="--bundle audit.zip")
        assert found == ({"1": ["site-1"]},)
        with mock.patch.object(AggregatorRoutes, "model", side_effect=AssertionError("downloads")):
            run("fetch federation.toml -i site-1.key -o kept.npz")
        trial.services["aggregator"].store.delete("endorsements/1")
        site = trial.connect("site-2")
        assert site.fetch()["w"].tobytes() == np.load(tmp_path / "kept.npz")["w"].tobytes()
        assert site.sum(2, name="rows") == 3
        assert trial.submit("site-2", model(20, 300)) == 2
        assert level(trial.result(2)) == 15 + 0.9 * 2
