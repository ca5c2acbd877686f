"""What an earlier release stored must open. Never edit these fixtures: add new ones beside them."""

import re
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import tenseal as ts
from committee import Committee
from make_fixtures import PASSPHRASE, nested_sample, sample
from support import FIXTURES, MemoryJournal, refused
from trial import Trial, free_ports

from secagg import Cipher, Identity, KeyHolder, Payload, TenSEALCipher, connect, rules
from secagg.audit import bundle
from secagg.errors import BudgetError, RoundError, StorageError
from secagg.net.http.frames import unframed
from secagg.roles import STATE


def unpacked(name, folder):
    with tarfile.open(FIXTURES / f"{name}-v1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def messages(path):
    return list(unframed([path.read_bytes()]))


def test_keys_and_payloads(tmp_path):
    folder = unpacked("keys-and-payloads", tmp_path)
    public = (folder / "identity.public").read_bytes()
    assert Identity.load(folder / "identity.key").public == public
    assert Identity.load(folder / "identity-sealed.key", PASSPHRASE).public == public
    plain, halved, sealed = (
        Payload.from_segments(messages(folder / f"{name}.segments"))
        for name in ("plain", "halved", "cipher")
    )
    assert plain.get_degree() == 600
    assert plain.weights == halved.weights * 2 == sample()
    decrypted = (sealed.weights * 2).decrypted(Cipher.load(folder / "cipher.key", PASSPHRASE))
    for name, values in sample().items():
        assert decrypted[name].dtype == values.dtype
        np.testing.assert_allclose(decrypted[name].astype(float), values.astype(float), atol=1e-7)


def test_a_nested_payload():
    payload = Payload.from_bytes((FIXTURES / "nested-payload-v2.bin").read_bytes())
    assert payload.get_degree() == 600
    assert repr(payload.weights.unboxed()) == repr(nested_sample())


def test_a_payload_of_tenseal_vectors(tmp_path):
    folder = unpacked("keys-and-payloads", tmp_path)
    try:
        context = ts.context_from((folder / "tenseal.context").read_bytes())
    except (RuntimeError, ValueError):
        pytest.skip("this TenSEAL cannot read the context that TenSEAL 0.3.18 saved")
    cipher = TenSEALCipher(context)
    weights = Payload.from_segments(messages(folder / "tenseal.segments"), cipher=cipher).weights
    np.testing.assert_allclose(weights.decrypted(cipher)["weight"], sample()["weight"], atol=1e-5)


def test_a_key_holders_states(tmp_path):
    folder = unpacked("key-holder-states", tmp_path)
    aggregator, *roster = re.findall(b".{32}", (folder / "parties").read_bytes(), re.DOTALL)

    def resumed(state, identity=None):
        identity = identity or Identity.load(folder / "holder.key")
        journal = MemoryJournal({STATE: state})
        return KeyHolder(identity, None, aggregator=aggregator, roster=roster, journal=journal)

    selected, released = (
        (folder / f"{name}.state").read_bytes() for name in ("selected", "released")
    )
    request = messages(folder / "request")
    (holder := resumed(selected)).answer(request)
    assert holder.result["0"] == pytest.approx([2], abs=2e-5)
    assert list(resumed(released).answer(request)) == messages(folder / "answer")
    (holder := resumed(selected)).abort()
    with pytest.raises(RoundError, match="deleted"):
        holder.answer(request)
    for state, identity in [(released[:-1] + b"x", None), (released, Identity.generate())]:
        with pytest.raises(StorageError, match="damaged, or belongs to another"):
            resumed(state, identity)


def test_a_round_of_protocol_2_goes_on_from_its_journals(tmp_path, monkeypatch):
    """With the clock set back to before the key holders' deadlines."""
    monkeypatch.setattr("secagg.protocol.v2.key_holder.time", SimpleNamespace(time=lambda: 0.0))
    folder = unpacked("committee-journals", tmp_path)

    def journal(number):
        parts = messages(folder / f"{number}.journal")
        return MemoryJournal(
            zip((bytes(name).decode() for name in parts[::2]), parts[1::2], strict=True)
        )

    like = SimpleNamespace(ids=[Identity.load(folder / f"{number}.key") for number in range(6)])
    parties = Committee([0.0], 2, 3, like=like, rule=rules.NormClip(9), label=b"round 1")
    parties.journal, site, *parties.journals = map(journal, range(5))
    with refused("wrong-round", "another announcement"):
        parties.client(0, journal=site)
    announcement, *segments = messages(folder / "messages")
    parties.restart_holders()
    parties.restart_aggregator(announcement)
    parties.client(0, journal=site)
    parties.deliver(segments)
    parties.aggregator.close()
    assert {party.phase for party in (parties.aggregator, *parties.holders)} == {"selected"}
    assert parties.finish().weights.unboxed() == pytest.approx([2], abs=3e-5)


def stored_trial(folder, monkeypatch, name, holders):
    monkeypatch.setattr("secagg.protocol.v2.key_holder.time", SimpleNamespace(time=lambda: 0.0))
    trial = Trial(folder, [0.0], 2, holders=holders)
    unpacked(name, folder)
    trial.identities = {name: Identity.load(folder / f"{name}.key") for name in trial.identities}
    ports = iter(free_ports(2))
    trial.path.write_text(re.sub(r"1:\d+", lambda _: f"1:{next(ports)}", trial.path.read_text()))
    return trial


@pytest.mark.system
@pytest.mark.parametrize(("name", "holders"), [("services", None), ("federation-state", "sites")])
def test_the_services_state_folders(tmp_path, monkeypatch, name, holders):
    with stored_trial(tmp_path, monkeypatch, name, holders) as trial:
        # Its record of the round must match, and protocol 2's stored file outlasts an edit.
        (own := tmp_path / "own.toml").write_text(
            trial.path.read_text().replace("[round]", "[round]" + "\nbound = 3" * bool(holders))
        )
        with connect(own, identity=trial.identities["site-1"]) as site:
            assert site._aggregator.join(site._aggregator.settled()).federation.settings.bound == 64
        assert trial.connect("site-2").fetch()["w"] == pytest.approx([2] * 3, abs=1e-4)
        assert trial.submit("site-2", {"w": np.full(3, 20, np.float32)}) == 2
        assert trial.result(2)["w"] == pytest.approx([15] * 3, abs=1e-4)
        old, new = trial.connect("site-1").records()
        assert (old["outcome"], old["signed"], new["signed"]) == ("released", False, True)
        verdict = verdict_of(trial)
        assert (verdict.faults, verdict.unsigned, verdict.models) == ([], [1], [1, 2])
        assert (verdict.confirmed if holders else verdict.unconfirmed) == [2]
        store = trial.services["aggregator"].store
        store.set_part("records", 1, store.get("records")[0].replace(b"selected", b"absent"))
        assert {fault.round for fault in verdict_of(trial).faults} == {1}


def verdict_of(trial):
    own, trail = trial.identities["site-1"].public, trial.connect("site-1")._aggregator.trail()
    return trail.verdict([trial.federation], own, with_models=True)


@pytest.mark.system
def test_a_studys_state_and_bundle(tmp_path, monkeypatch):
    with stored_trial(tmp_path, monkeypatch, "study", 1) as trial:
        stored = bundle.verified(tmp_path / "trail.zip", [trial.federation])
        assert (stored.faults, stored.confirmed, stored.models) == ([], [1, 2], [0, 1, 2, 3])
        site = trial.connect("site-2")
        assert (site._aggregator.trail().seen.recall(), site.status()["paused"]) == (3, True)
        assert next(site.rounds()).submit({"w": np.full(5, 2.0)}, degree=100, metrics={"loss": 2})
        assert trial.record(4)["metrics"] == {"loss": 1.5}
        assert [site.fetch(number)["w"][0] for number in (2, 4)] == pytest.approx(
            [10.5, 2.5], abs=1e-4
        )
        assert verdict_of(trial).faults == []


@pytest.mark.system
def test_a_private_studys_state_and_ledgers(tmp_path, monkeypatch):
    with stored_trial(tmp_path, monkeypatch, "private-study", 1) as trial:
        assert trial.submit("site-2", {"w": np.zeros(5, np.float32)}) == 2
        assert trial.record(2)["terms"]["privacy"]["noise_multiplier"] == 2
        assert verdict_of(trial).faults == []
        for name in trial.sites:
            with pytest.raises(BudgetError, match="has 2 rounds"):
                next(trial.connect(name).rounds())
