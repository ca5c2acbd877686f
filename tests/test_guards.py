"""Refusals that no larger story passes through, one line each."""

import pickle
import struct
from hashlib import sha256

import ml_dtypes
import numpy as np
import pytest
import tenseal as ts
import test_flower
import torch
from federation import Trial
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from support import Parties, refused
from test_flower import HOLDER, START, Setting, arrays

import secagg
from secagg import Cipher, Identity, Payload, Weights, rules, segments
from secagg.ckks import gram, ring, seal
from secagg.ckks.compact import Compact
from secagg.ckks.weighted import weighted_sum
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation import modelfile
from secagg.flower import records, secagg_mod
from secagg.net import frames, link, models
from secagg.roles import spool
from secagg.torch import TorchModel, get_weights, set_weights

_task = test_flower._task
ONES = [[1.0]] * 2
LINEAR = torch.nn.Linear(1, 1)
RECIPE = TorchModel(lambda: LINEAR, torch.nn.MSELoss, torch.optim.SGD)


def propose(model=(1.0,), identity=None, **options):
    holder, *roster = (Identity.generate().public for _ in range(3))
    options = {"key_holder": holder, "roster": roster} | options
    return secagg.Aggregator(identity or Identity.generate(), model, **options)


MISUSES = {
    "must be bytes": lambda: Payload.from_bytes("text"),
    "not empty": lambda: Cipher.generate().to_bytes(""),
    "list of sample counts": lambda: secagg.aggregate(ONES, degrees=5),
    "pass it plain": lambda: secagg.aggregate([Weights([1.0]).encrypted(Cipher.generate())] * 2),
    "a model or a reference": lambda: propose(None),
    "state_dict": lambda: Weights(LINEAR),
    "to add a number": lambda: Weights([1.0]) + 1,
    "has no reference": lambda: Parties([1.0]).client(0, reference=[1.0]),
    "negative variance": lambda: Parties(
        {"w": [1.0], "running_var": [1.0]}, rule=rules.NormClip()
    ).upload(0, {"w": [1.0], "running_var": [-1e-6]}),
    "label must": lambda: propose(label="text"),
    "if clients state them": lambda: propose(degrees=[1, 1], max_degree=5),
    "its own secagg.Identity": lambda: propose(identity=b"x"),
    "32 bytes of Identity.public": lambda: propose(key_holder="ab" * 32),
    "Plan.digest": lambda: propose(plan=b"short"),
    "fixes the client's degree": lambda: Parties([1.0]).upload(0, [1.0], degree=7),
    "pass all of the messages": lambda: Parties([1.0]).holder.answer(b"one"),
    "must define __call__": lambda: rules.Rule()(rules.Gram.of(ONES)),
    "one coefficient for each": lambda: secagg.aggregate(ONES, rule=len, plaintext=True),
    "needs a root update": lambda: rules.FLTrust(None),
    "Gram matrix with a root": lambda: rules.FLTrust([1.0])(rules.Gram.of(ONES)),
    "not as one byte string": lambda: segments.join(b"one"),
    "expected a torch.nn.Module": lambda: get_weights({}),
    "not supported": lambda: set_weights(torch.nn.Linear(1, 1, False, dtype=torch.cfloat), [[[1]]]),
    "of a Result": lambda: set_weights(LINEAR, secagg.aggregate(ONES, plaintext=True)),
    "batches of": lambda: RECIPE.evaluate(LINEAR, [torch.ones(1)]),
    "is empty": lambda: RECIPE.evaluate(LINEAR, []),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()


WORDS, RESIDUES = np.zeros(8, np.uint64), np.zeros((3, 4096), np.uint32)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Compact.for_job(2).add([np.zeros(10**5, np.uint64)], 1),
        lambda: weighted_sum([np.zeros(10**5, np.uint64)], [1], 1),
        lambda: ring.combine(RESIDUES, np.array([RESIDUES] * 2)),
        lambda: gram.add_segment(WORDS[None], np.zeros((0, 2), int), *[gram.Products(0, 1)] * 2, 1),
    ],
)
def test_no_kernel_gets_a_wrong_shape(call):
    with pytest.raises(ValueError, match=r"wrong|differ"):
        call()


def test_segments_with_sound_checksums_and_other_content():
    first, second = segments.split(b"0123456789", 98)
    other = second[:61] + sha256(second[:61] + sha256(b"xxxxx").digest()).digest() + b"xxxxx"
    for code, words, parts in [
        ("missing", "every", []),
        ("altered", "two copies", [first, second, other]),
        ("altered", "do not add up", [first, other]),
    ]:
        with refused(code, words):
            segments.join(parts)


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def test_stored_fields_out_of_range(cipher, monkeypatch):
    key = cipher._wrapped(None)
    with refused("malformed", "bound"):
        Cipher.from_bytes(patched(key, 6, bytes(8)))
    with refused("malformed", "below its prime"):
        Cipher.from_bytes(key[:-4] + b"\xff" * 4)
    with refused("malformed", "wider dtypes"):
        Payload.from_bytes(patched(Weights([1.0]).for_remote().to_bytes(), 5, b"\1"))
    flag = Weights([True]).for_remote().to_bytes()
    for words, data in [
        ("neither 0 nor 1", flag[:-1] + b"\2"),
        ("degree is zero", patched(flag, 6, b"\0")),
    ]:
        with refused("malformed", words):
            Payload.from_bytes(data)
    monkeypatch.setattr(seal, "HAS_MEMFD", False)
    with pytest.raises(StorageError, match="cannot remake"):
        Cipher.from_bytes(patched(key, len(key) - 65536 - 64, bytes(64)))
    with pytest.raises(RuntimeError, match="temporary file"):
        seal.secret_from_residues(cipher._secret.residues())


def test_tenseal_vectors_are_checked_and_not_pickled():
    context = ts.context(ts.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49])
    context.global_scale = 2**30
    stock = secagg.TenSEALCipher(context)
    weights = Weights(np.zeros(3000)).encrypted(stock)
    data, scale = weights.for_remote().to_bytes(), struct.pack("<d", 2**30)
    for at, value in [(data.index(scale), 2.0**70), (data.rindex(scale), 2.0**31)]:
        with refused("malformed", "scale"):
            Payload.from_bytes(patched(data, at, struct.pack("<d", value)), cipher=stock)
    with pytest.raises(UsageError, match="use for_remote"):
        pickle.dumps(weights)


def test_files_that_cannot_serve(tmp_path):
    with pytest.raises(UsageError, match="cannot hold bfloat16"):
        modelfile.write(tmp_path / "x.npz", Weights(np.ones(1, ml_dtypes.bfloat16)))
    (tmp_path / "short").write_bytes(bytes(8))
    with pytest.raises(StorageError, match="too short"):
        spool.load(spool.Extent(tmp_path / "short", 0, 2))


def test_a_service_cannot_send_without_end():
    with refused("too-large"):
        list(frames.unframed([b"\xff" * 4]))
    with refused("too-large"):
        link._limited(iter([bytes(2**24), b"x"]))


def test_a_site_takes_no_older_or_mislabelled_model(tmp_path):
    with Trial(tmp_path, {"w": np.zeros(1)}, 2, rounds=2) as trial, trial.connect("site-1") as site:
        with pytest.raises(UsageError, match="a torch module"):
            next(site.rounds("model"))
        for name in trial.sites:
            trial.submit(name, {"w": np.ones(1)})
        trial.record(1)
        assert site.fetch()["w"] == pytest.approx([1], abs=1e-3)
        with refused("wrong-round", "older"):
            site._fetch(0)
        with pytest.raises(RoundError, match="not the current one"):
            site._link.call("GET", "/v1/models/0/0")
        with refused("wrong-round", "not round 2's"):
            models.read_model(trial.services["aggregator"].store.get("model"), trial.federation, 2)


def altering(change):
    """A mod, outside or inside ours, that changes the reply's content."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        change(reply.content)
        return reply

    return mod


def test_flower_nodes_that_misbehave_are_left_out(tmp_path):
    setting = Setting(tmp_path, 7)

    def claim(content):
        if "secagg" in content:
            content["secagg"]["identity"] = setting.trial.identities["site-1"].public

    def plaintext(content):
        if records.MESSAGES in content:
            content[records.MESSAGES] = arrays(START)

    setting.grid.mods |= {
        3: [altering(claim), secagg_mod],
        4: [altering(plaintext), secagg_mod],
        5: [secagg_mod, altering(lambda content: content.update(more=arrays(START)))],
        6: [secagg_mod, altering(lambda content: content.update(metrics=MetricRecord()))],
    }
    result = setting.run(fraction_evaluate=0)
    assert sorted(result.train_metrics_clientapp[1]["secagg-selected"]) == [1, 2, 7]
    assert result.train_metrics_clientapp[1]["secagg-rejected"] == [4]
    reasons = {
        r.metadata.src_node_id: r.error.reason for r in setting.grid.replies if r.has_error()
    }
    assert "exactly one ArrayRecord" in reasons[5]
    assert "num-examples" in reasons[6]
    with refused("plaintext"):
        records.carried(RecordDict({records.MESSAGES: arrays(START)}))


@pytest.mark.parametrize(
    ("node", "control", "words"),
    [
        (HOLDER, {"step": "train"}, "does not train"),
        (1, {"step": "announce"}, "no other node holds"),
        (HOLDER, {"step": "answer"}, "holds no round's key"),
        (1, {"step": "train"}, "has no announcement"),
        (1, {"step": "train", "announcement": b"x"}, "has no model"),
    ],
)
def test_a_flower_node_keeps_to_its_role(tmp_path, node, control, words):
    content = RecordDict(
        {"secagg": ConfigRecord(control), records.MESSAGES: records.carrying([b"x"])}
    )
    assert words in Setting(tmp_path).grid.call(Message(content, node, "train")).error.reason


def test_flower_options_that_cannot_work(tmp_path):
    setting = Setting(tmp_path)
    with pytest.raises(UsageError, match="a sum cannot"):
        setting.run(rule=rules.Sum())
    with pytest.raises(UsageError, match="lacks the identity"):
        setting.run(degrees={bytes(32): 1})
