"""What an earlier release stored must open. Never edit these fixtures: add new ones beside them."""

import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tenseal as ts
from committee import Committee
from support import FIXTURES, MemoryJournal, refused, unpacked

from secagg import Cipher, Identity, Payload, Privacy, TenSEALCipher, Weights, rules
from secagg.net.http.frames import unframed

PASSPHRASE = "fixture"


def sample():
    """Return the model that the payloads hold."""
    return Weights(
        {
            "weight": np.float32([[1.5, -2], [0.25, 8]]),
            "é": np.array([3], ml_dtypes.bfloat16),
            "bn.running_var": np.float64([5000, 0.5]),
            "count": np.array(375_273),
            "mask": np.array([True, False]),
        }
    )


def messages(path):
    return list(unframed([path.read_bytes()]))


def test_keys_and_payloads(tmp_path):
    folder = unpacked("keys-and-payloads-v1", tmp_path)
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
    stored = {"dense": {"kernel": np.float32([[1.5, -2]]), 7: None}, "rest": [(np.int8([3]), 0.25)]}
    assert repr(payload.weights.unboxed()) == repr(stored)


def test_a_payload_of_tenseal_vectors(tmp_path):
    folder = unpacked("keys-and-payloads-v1", tmp_path)
    try:
        context = ts.context_from((folder / "tenseal.context").read_bytes())
    except (RuntimeError, ValueError):
        pytest.skip("this TenSEAL cannot read the context that TenSEAL 0.3.18 saved")
    cipher = TenSEALCipher(context)
    weights = Payload.from_segments(messages(folder / "tenseal.segments"), cipher=cipher).weights
    np.testing.assert_allclose(weights.decrypted(cipher)["weight"], sample()["weight"], atol=1e-5)


def test_the_journals_of_a_round_without_safeguards_open_and_it_ends(tmp_path, monkeypatch):
    """The round is robust, and waits for its sum. The clock is set back to before its deadline."""
    monkeypatch.setattr("secagg.roles.key_holder.time", SimpleNamespace(time=lambda: 0.0))
    folder = unpacked("committee-journals-v1", tmp_path)

    def journal(number):
        parts = messages(folder / f"{number}.journal")
        return MemoryJournal(
            zip((bytes(name).decode() for name in parts[::2]), parts[1::2], strict=True)
        )

    like = SimpleNamespace(ids=[Identity.load(folder / f"{number}.key") for number in range(6)])
    parties = Committee(
        [0.0], 2, 3, like=like, rule=rules.NormClip(9), label=b"round 1", min_clients=2
    )
    parties.journal, site, *parties.journals = map(journal, range(5))
    with refused("wrong-round", "another announcement"):
        parties.client_role(0, journal=site)
    announcement, *_ = messages(folder / "messages")
    parties.restart_holders()
    assert [(holder.phase, holder._state.key) for holder in parties.holders] == [
        ("failed", b"")
    ] * 3
    with refused("version", "earlier release"):
        parties.restart_aggregator(announcement)


@pytest.mark.parametrize("release", ["ddd2d45", "04e4e68"])
def test_pickles(tmp_path, release):
    folder = unpacked(f"pickles-{release}", tmp_path)
    things = pickle.loads((folder / "things.pickle").read_bytes())
    weights, secret = Weights({"w": [1.5, -2.0], "n": [7]}), Cipher.load(folder / "cipher.key")
    assert things["weights"] == things["payload"].weights == weights
    assert (things["layout"], things["payload"].get_degree()) == (weights.layout, 5)
    doubled = (things["encrypted"] + weights.encrypted(things["cipher"])).decrypted(secret)
    assert [*doubled["w"], *doubled["n"]] == pytest.approx([3, -4, 14], abs=1e-6)
    assert repr(things["cipher"]).endswith("seal>" if release == "ddd2d45" else "native>")
    linear, robust = things["plain result"], things["robust result"]
    assert [*linear.weights[0], *robust.weights[0]] == pytest.approx([2, 1.15], abs=1e-6)
    assert linear.outcomes == ["selected"] * 2
    assert robust.outcomes == ["selected"] * 4 + ["outvoted", "rejected"]
    assert robust.groups["parameters"].norms[4] == 50
    assert "rejected: tensor '0' holds NaN" in str(robust)
    assert things["rule"] == rules.NormClip(2.0, then=rules.TrimmedMean(1))
    assert things["phase"] == "proposed"
    error = things["error"]
    assert (error.code, str(error), error.tensor) == ("version", "upgrade", None)
    if release == "04e4e68":
        assert isinstance(things["privacy"], Privacy)
        assert things["private result"].epsilon == pytest.approx(things["privacy"].epsilon())
