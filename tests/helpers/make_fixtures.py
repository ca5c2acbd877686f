"""Write the fixtures of the current stored formats. Those that exist are never written again."""

import lzma
import subprocess
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import tenseal as ts
from committee import Committee
from studying import Study
from support import FIXTURES, ROOT, MemoryJournal, Parties, model, run_python
from trial import Trial

import secagg
from secagg.net.http.frames import framed

PASSPHRASE = "fixture"
RELEASE = "ddd2d45"  # the commit that released version 1 of every format


def sample():
    return secagg.Weights(
        {
            "weight": np.float32([[1.5, -2], [0.25, 8]]),
            "é": np.array([3], ml_dtypes.bfloat16),
            "bn.running_var": np.float64([5000, 0.5]),
            "count": np.array(375_273),
            "mask": np.array([True, False]),
        }
    )


def nested_sample():
    return {"dense": {"kernel": np.float32([[1.5, -2]]), 7: None}, "rest": [(np.int8([3]), 0.25)]}


def keys_and_payloads(folder):
    cipher, identity = secagg.Cipher.generate(), secagg.Identity.generate()
    cipher.save(folder / "cipher.key", PASSPHRASE)
    identity.save(folder / "identity.key")
    identity.save(folder / "identity-sealed.key", PASSPHRASE)
    (folder / "identity.public").write_bytes(identity.public)
    context = ts.context(ts.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49])
    context.global_scale = 2**38
    (folder / "tenseal.context").write_bytes(
        context.serialize(save_secret_key=True, save_relin_keys=False)
    )
    stock = secagg.TenSEALCipher(context, bound=4e5)
    forms = {
        "plain": sample(),
        "halved": sample() / 2,
        "cipher": sample().encrypted(cipher) / 2,
        "tenseal": sample().encrypted(stock),
    }
    for name, weights in forms.items():
        segments = weights.for_remote().with_degree(600).to_segments(50_000)
        (folder / f"{name}.segments").write_bytes(b"".join(framed(segments)))


def key_holder_states(folder):
    updates = [[1.0], [3.0]]
    journal = MemoryJournal()
    parties = Parties(updates[0], 2, rule=secagg.rules.NormClip(9), holder_journal=journal)
    aggregator, holder, states = parties.aggregator, parties.holder, journal.writes
    parties.send(updates).aggregator.close()
    aggregator.accept(holder.answer(aggregator.request()))
    (folder / "selected.state").write_bytes(states[-1])
    (folder / "request").write_bytes(b"".join(framed(aggregator.request())))
    (folder / "answer").write_bytes(b"".join(framed(holder.answer(aggregator.request()))))
    (folder / "released.state").write_bytes(states[-1])
    (folder / "parties").write_bytes(b"".join([parties.server.public, *parties.roster]))
    parties.holder_id.save(folder / "holder.key")


def committee_journals(folder):
    """Protocol 2: every party's journal, in a robust round that waits for its sum."""
    terms = {"rule": secagg.rules.NormClip(9), "label": b"round 1"}
    parties, site = Committee([0.0], 2, 3, **terms), MemoryJournal()
    parties.client(0, journal=site)
    parties.send([[1.0], [3.0]]).handed_over().exchange()
    for number, journal in enumerate([parties.journal, site, *parties.journals]):
        entries = (part for name, data in journal.entries.items() for part in (name.encode(), data))
        (folder / f"{number}.journal").write_bytes(b"".join(framed(entries)))
    for number, identity in enumerate(parties.ids):
        identity.save(folder / f"{number}.key")
    messages = [parties.aggregator.announcement, *(data for _, data in parties.journal.segments)]
    (folder / "messages").write_bytes(b"".join(framed(messages)))


def services(folder):
    """One round released, and a second open with one upload."""
    with Trial(folder, {"w": np.zeros(3, np.float32)}, 2, rounds=2) as trial:
        for name, value in [("site-1", 1), ("site-2", 3), ("site-1", 10)]:
            trial.submit(name, {"w": np.full(3, value, np.float32)})


def federation_state(folder):
    """The same in protocol 2, where the sites hold the keys."""
    with Trial(
        folder, {"w": np.zeros(3, np.float32)}, 2, rounds=2, holders="sites", min_clients=2
    ) as trial:
        for name, value in [("site-1", 1), ("site-2", 3), ("site-1", 10)]:
            trial.submit(name, {"w": np.full(3, value, np.float32)})


def study(folder):
    """With momentum: round 3 has gone back to 1, and round 4 has one site's update and metrics."""
    with Study(folder, sites=2, rounds=2, server_optimiser="momentum(beta=0.5)") as trial:
        order = trial.site("aggregator")._aggregator.link.call
        trial.play(1, 1, metrics=[{"loss": 2}] * 2), trial.play(9, 9)
        order("POST", "/v1/orders/rollback/1/x")
        trial.ended(3)
        assert trial.opened()[0].submit(model(2, 5), degree=100, metrics={"loss": 1})
        order("POST", "/v1/orders/pause/1")
        line = "verify federation.toml -i site-1.key --export trail.zip"
        run_python("-m", "secagg.cli", *line.split(), cwd=folder)


def private_study(folder):
    """Round 1 has released, and site 1 has sent to round 2, which uses up its budget."""
    privacy = {"clip_norm": 1, "noise_multiplier": 2, "budget": 3}
    with Study(folder, sites=2, rounds=3, privacy=privacy) as trial:
        trial.play(0.1, 0.1)
        assert trial.opened()[0].submit(model(0, 5))


if __name__ == "__main__":
    if not (path := FIXTURES / f"release-{RELEASE}.tar.xz").exists():
        # The package as released, so that the tests need no git history.
        source = subprocess.check_output(["git", "archive", RELEASE, "secagg"], cwd=ROOT)
        path.write_bytes(lzma.compress(source))
    if not (path := FIXTURES / "nested-payload-v2.bin").exists():
        path.write_bytes(secagg.Weights(nested_sample()).for_remote().with_degree(600).to_bytes())
    for make in (
        keys_and_payloads,
        key_holder_states,
        committee_journals,
        services,
        federation_state,
        study,
        private_study,
    ):
        path = FIXTURES / f"{make.__name__.replace('_', '-')}-v1.tar.xz"
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder, lzma.open(path, "wb") as file:
                make(Path(folder))
                with tarfile.open(fileobj=file, mode="w") as archive:
                    for item in sorted(Path(folder).iterdir()):
                        archive.add(item, item.name)
