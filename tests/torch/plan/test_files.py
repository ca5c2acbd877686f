"""Stored plans: the format, what loading refuses, and a plan in a real round."""

import json
import random
import struct
from hashlib import sha256

import numpy as np
import plan_training
import pytest
import torch
from support import FIXTURES
from torch import nn

import secagg
from secagg.errors import MessageError, MismatchError, SecAggError, StorageError, UsageError
from secagg.torch import Plan, get_weights
from secagg.torch.plan import formats

# One step of SGD at a rate of 0.1 on the mean squared error of x·w + b, from w = (1, 2) and b = 3.
STORED = FIXTURES / "plan-v1"
DIGEST = "fd8e1ca61d81cb5fee46a05c77f30509b3194892ae549c0e8f520a0350305268"
TEXT, BLOB = (STORED / "plan.json").read_bytes(), (STORED / "tensors.safetensors").read_bytes()
DATA = b"SAPN" + struct.pack("<Q", len(TEXT)) + TEXT + BLOB


def sealed(document):
    """A plan as a careless or hostile writer would make it: with a checksum that is right."""
    document = document | {"checksum": formats._checksum(document, BLOB)}
    return formats.join(formats._text(document), BLOB)


def with_actions(*actions):
    """The stored plan with more actions. In them, the string "last" is the value before."""
    document = json.loads(TEXT)
    for op, args, *options in actions:
        last = {"ref": len(document["inputs"]) + len(document["actions"]) - 1}
        args = [last if arg == "last" else arg for arg in args]
        document["actions"].append({"op": op, "args": args, "kwargs": dict(*options)})
    return sealed(document)


def refusal(data, **options):
    with pytest.raises(MessageError) as caught:
        Plan.from_bytes(data, **options)
    return caught.value.code


def test_a_plan_of_version_1_opens_runs_and_saves_to_the_same_bytes(tmp_path):
    plan = Plan.load(STORED, digest=bytes.fromhex(DIGEST))
    assert plan.digest.hex() == sha256(DATA).hexdigest() == DIGEST
    x, y = np.float32([[1, 0], [0, 2], [1, 1]]), np.float32([1, 2, 3])
    loss, state = plan(x, y)
    errors = x @ [1, 2] + 3 - y
    assert loss.item() == pytest.approx(np.mean(errors**2))
    np.testing.assert_allclose(state["w"], [1, 2] - 0.2 * errors @ x / 3, rtol=1e-6)
    np.testing.assert_allclose(state["b"], 3 - 0.2 * errors.mean(), rtol=1e-6)
    assert "aten.mse_loss(" in plan.translations["listing"]
    plan.save(tmp_path)
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [TEXT, BLOB]
    with pytest.raises(UsageError, match="no function"):
        plan.build(x, y)


ZEROS = "aten.zeros.default"


@pytest.mark.parametrize(
    ("actions", "code"),
    [
        ([("aten.lgamma.default", [{"ref": 0}])], "operation"),
        ([("aten.empty.memory_format", [[4]])], "operation"),
        ([("builtins.print", ["hello"])], "operation"),
        ([(ZEROS, [[2**40]])], "too-large"),
        ([(ZEROS, [[2**30]])] * 3, "too-large"),
        ([(ZEROS, [[1]]), ("aten.expand.default", ["last", [2**40]])], "too-large"),
        ([(ZEROS, [[5000]]), ("aten.unbind.int", ["last"])], "malformed"),
        ([(ZEROS, [[1]], {"device": "cpu"})], "malformed"),
        ([(ZEROS, [[-1]])], "malformed"),
        ([("aten.add.Tensor", [1, 2])], "malformed"),
        ([("mul", [[0], 3])], "malformed"),
        ([("mul", [2**62, 2**62]), ("mul", ["last", "last"])], "malformed"),
        ([("getitem", [{"ref": 0}, 0])], "malformed"),
        ([("aten.neg.default", [{"ref": 999}])], "malformed"),
    ],
)
def test_what_a_plan_may_not_do_is_refused(actions, code):
    Plan.from_bytes(with_actions((ZEROS, [[4]])))
    assert refusal(with_actions(*actions)) == code


def test_an_index_that_torch_would_not_check_is_refused_when_it_runs():
    index = "aten.full.default", [[1], 3], {"dtype": {"dtype": "int64"}}
    first = len(json.loads(TEXT)["inputs"]) + len(json.loads(TEXT)["actions"])
    backward = "aten.embedding_dense_backward.default", [{"ref": first}, "last", 3, -1, False]
    plan = Plan.from_bytes(with_actions((ZEROS, [[1, 2]]), index, backward))
    with pytest.raises(UsageError, match="an index is out of range"):
        plan(torch.ones(1, 2), torch.ones(1))


def test_limits_and_damage():
    assert refusal(DATA, max_bytes=len(DATA) - 1) == "too-large"
    assert refusal(DATA, digest=bytes(32)) == "wrong-plan"
    assert refusal(DATA[:100]) == "truncated"
    assert refusal(DATA.replace(b"-0.1", b"-0.9")) == "checksum"
    assert refusal(DATA[:-1] + b"\x01") == "checksum"
    assert refusal(formats.join(TEXT + b" ", BLOB)) == "checksum"
    assert refusal(formats.join(b"[" * 100_000, BLOB)) == "malformed"
    assert refusal(sealed(json.loads(TEXT) | {"version": 2})) == "version"
    document = json.loads(TEXT)
    document["inputs"][2]["dtype"] = "float64"
    with pytest.raises(MessageError, match="not as described"):
        Plan.from_bytes(sealed(document))
    plan = Plan.from_bytes(DATA, max_memory=2000)
    with pytest.raises(UsageError, match="batch of 500 allocates"):
        plan(torch.ones(500, 2), torch.ones(500))


def test_files_that_cannot_be_read_or_written(tmp_path):
    with pytest.raises(StorageError, match=r"plan\.json"):
        Plan.load(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot save"):
        Plan.load(STORED).save(tmp_path / "file")


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def test_any_edit_gives_a_plan_or_an_error_of_ours():
    rng, loaded = random.Random(0), 0
    junk = [None, True, -1, 0, 3, 2**39, 2**70, 0.5, "", "batch", "state", "moment", "w", [], {}]
    junk += [[[]], {"ref": 1}, {"ref": 6}, {"ref": True}, {"dict": [[[], 1]]}, {"dtype": []}]
    for _ in range(600):
        document = json.loads(TEXT)
        node, key = rng.choice(list(places(document)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(junk)
        try:
            data = sealed(document)
        except TypeError:  # too broken for our own writer
            data = formats.join(json.dumps(document).encode(), BLOB)
        try:
            plan = Plan.from_bytes(data)
            assert plan.to_bytes() == data
            plan(torch.ones(3, 2), torch.ones(3))
            loaded += 1
        except SecAggError:
            pass
        damaged = bytearray(DATA)
        damaged[rng.randrange(len(DATA))] ^= 1 << rng.randrange(8)
        refusal(damaged)
    assert 0 < loaded < 300


def test_a_round_pins_the_plan():
    plan, other = Plan.load(STORED), Plan.from_bytes(with_actions((ZEROS, [[4]])))
    server, holder, *sites = (secagg.Identity.generate() for _ in range(5))
    roster = [site.public for site in sites]
    parties = {"key_holders": [holder.public], "roster": roster}
    aggregator = secagg.Aggregator(server, plan.state, plan=plan.digest, **parties)
    key_holder = secagg.KeyHolder(holder, aggregator.proposal, aggregator=server.public, **parties)
    aggregator.open([key_holder.offer])
    known = {"aggregator": server.public, "key_holders": [holder.public]}
    secagg.Client(sites[0], aggregator.announcement, **known, plan=plan.digest)
    with pytest.raises(MismatchError, match="another plan"):
        secagg.Client(sites[0], aggregator.announcement, **known, plan=other.digest)


@pytest.mark.system
@pytest.mark.long
def test_site_processes_without_the_model_train_as_eager_torch_does():
    torch.manual_seed(0)
    shards = [(torch.randn(n, 784), torch.randint(10, (n,))) for n in (40, 70)]
    model = plan_training.Net()
    plan = Plan(plan_training.loss, model, optimizer=plan_training.optimizer)
    plan.build(*shards[0], trace_autograd=True)
    result, updates = plan_training.one_round(plan, shards), []
    for x, y in shards:
        secagg.torch.set_weights(model, plan.state)
        optimizer = plan_training.optimizer(model.parameters())
        for batch in zip(x.split(32), y.split(32), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
        updates.append(get_weights(model))
    for name, expected in ((updates[0] * 40 + updates[1] * 70) / 110).items():
        slack = 1 if name.endswith("num_batches_tracked") else 1e-5  # integers are blurred
        np.testing.assert_allclose(result.weights[name], expected, rtol=0, atol=slack)
