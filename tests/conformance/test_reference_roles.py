"""The reference implementation's roles take part in real rounds, beside ours."""

from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from adapters import arrays
from comparing import as_model, assert_mean, private_key
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import metrics, ranges
from reference.aggregator import Aggregator
from reference.client import CONFIGURED, Client
from reference.fields import ZERO, Refusal, blob, identity
from reference.holder import KeyHolder
from reference.layout import numbers
from reference.messages import ANNOUNCEMENT, PROPOSAL, sign
from reference.parameters import announced, offers_field, proposed
from support import batchnorm_like, mean64, perturbed

import secagg
from secagg import rules

pytestmark = pytest.mark.slow


class Mixed:
    """A round in which client 0 and every other key holder are the reference's."""

    def __init__(self, model, k, c, n=3, **options):
        self.server, *ids = (secagg.Identity.generate() for _ in range(1 + n + k))
        self.members, self.model = ids[:n], model
        roster, self.committee = [x.public for x in ids[:n]], [x.public for x in ids[n:]]
        shared = {"key_holders": self.committee, "colluding": c}
        shared["min_clients"] = options.pop("min_clients", 2)
        self.options = shared | {"reference": model} | options
        self.aggregator = secagg.Aggregator(self.server, model, roster=roster, **self.options)
        self.p = proposed(proposal := self.aggregator.proposal)
        self.own = {name: getattr(self.p, name) for name in (*CONFIGURED, "quorum", "aggregator")}
        self.own |= {"committee": self.committee, "c": c, "known": roster, "min_clients": 2}
        self.ids, self.shared = (
            ids[n:],
            shared | {"aggregator": self.server.public, "roster": roster},
        )
        self.start_holders(proposal)

    def start_holders(self, proposal):
        self.holders = {
            x.public: secagg.KeyHolder(x, proposal, **self.shared)
            if j % 2
            else KeyHolder(private_key(x), X25519PrivateKey.generate(), proposal, self.own, {})
            for j, x in enumerate(self.ids)
        }
        self.offers = [holder.offer for holder in self.holders.values()]
        self.client = Client(private_key(self.members[0]), self.own, self.server.public)

    def our_client(self, index, announcement):
        own = self.options | {"aggregator": self.server.public}
        return secagg.Client(self.members[index], announcement, **own)

    def play(self, announcement, updates, degrees, receive, settle):
        """Send each client's statement, if there are any, and then its upload."""
        self.announcement, degrees = announcement, degrees or [None] * len(updates)
        reference = self.options["reference"] and as_model(self.model)
        theirs = announcement, as_model(updates[0]), reference, degrees[0]
        self.ours = {i: self.our_client(i, announcement) for i in range(1, len(updates))}
        sent = self.client.statement(*theirs)
        for i, client in self.ours.items():
            sent += client.statement(updates[i], degree=degrees[i])
        list(map(receive, sent))
        signed, self.params = settle() if sent else b"", announced(announcement)
        if signed:
            self.params = self.params.under(ranges.read(self.params, signed))
        sent = self.client.upload(*theirs, signed=signed)
        for i, client in self.ours.items():
            sent += client.upload(updates[i], degree=degrees[i], ranges=signed)
        list(map(receive, sent))

    def run(self, updates, degrees=None):
        """Return our aggregator's result, and the one that the reference client verifies."""
        aggregator, asks = self.aggregator, {h: each.answer for h, each in self.holders.items()}
        aggregator.open(self.offers)
        settle = partial(aggregator.settle, asks)
        self.play(aggregator.announcement, updates, degrees, aggregator.receive, settle)
        aggregator.close()
        while not aggregator.result:
            self.asked = {h: list(aggregator.request(h)) for h in aggregator.panel}
            aggregator.accept({h: asks[h](x) for h, x in self.asked.items()})
        assert not aggregator.rejected
        return aggregator.result, self.verified(aggregator.release())

    def verified(self, release):
        """Return the result of the reference client, which one of ours must get too."""
        reference = self.options["reference"] and as_model(self.model)
        result = self.client.result(self.announcement, release, reference)
        ours = as_model(dict(self.ours[1].result(release).items()))
        assert ours.keys() == result.keys()
        for name, values in arrays(ours).items():
            assert ours[name][0] == result[name][0]
            peak = max(abs(values).max(), abs(self.model[name]).max())
            place = np.spacing(peak) if values.dtype.kind == "f" else 0
            np.testing.assert_allclose(numbers(result, name), values, rtol=0, atol=8 * place)
        return result

    def run_by_the_reference(self, updates, degrees):
        """Return the reference's aggregator, once it has run the round in place of ours."""
        key, sealing = private_key(self.server), X25519PrivateKey.generate()
        proposal = sign(key, PROPOSAL, identity(sealing) + self.p.body[32:])
        self.start_holders(proposal)
        description = secagg.Weights(self.model).layout.to_bytes() + b"\0"
        reference = self.options["reference"] and as_model(self.model)
        aggregator = Aggregator(key, sealing, proposal, description, reference)

        def close():
            aggregator.close()
            while aggregator.requests:
                asked = {self.committee[j]: x for j, x in aggregator.requests.items()}
                aggregator.accept({h: self.holders[h].answer(x) for h, x in asked.items()})
            return aggregator.ranges

        self.play(aggregator.open(self.offers), updates, degrees, aggregator.upload, close)
        close()
        assert not aggregator.rejected
        return aggregator


@pytest.mark.parametrize(
    ("size", "k", "c", "options", "form"),
    [
        (262_145, 1, 0, {}, (19, 1)),
        (300, 5, 1, {"degrees": [17, 2, 300]}, (23, 2)),
        (300, 3, 2, {"bound": 64, "max_degree": 2**16}, (45, 2)),
        (300, 3, 1, {"bound": 64, "max_degree": 2**27}, (56, 3)),
        (300, 1, 0, {"bound": 64, "max_degree": 2**28}, (57, 3)),
        (300, 1, 0, {"bound": 64, "max_degree": 2**40}, (69, 3)),
        pytest.param(262_145, 5, 1, {"rule": rules.MultiKrum(f=0)}, (0, 3), marks=pytest.mark.long),
        (100, 5, 2, {"rule": rules.NormBound(), "max_norm": 256}, (0, 3)),
    ],
    ids=["two segments", "weighted", "45 bits", "56 bits", "57 bits", "69 bits", "robust", "norms"],
)
def test_the_mean(rng, size, k, c, options, form):
    model, robust = batchnorm_like(rng, size), "rule" in options
    updates = [perturbed(model, rng) for _ in range(3)]
    most = options.get("max_degree")
    degrees = [most, most // 3, most // 7] if most else options.get("degrees", [1] * 3)
    mixed = Mixed(model, k, c, **options)
    ours, result = mixed.run(updates, degrees)
    assert mixed.params.segments[0][-2:] == form
    assert_mean(result, updates, model, robust, degrees)
    error = arrays(result)["conv.weight"] - mean64(updates, "conv.weight", degrees)
    assert abs(error).max() <= ours.error_bound


@pytest.mark.parametrize("aggregator", ["ours", "the reference"])
@pytest.mark.parametrize("bits", [None, 8])
def test_ranges_of_every_kind(rng, aggregator, bits):
    """Only the reference's client changes "sole", and only one of ours changes "counts"."""
    sizes = {"fine": 4200, "frozen": 300, "large": 5000, "small": 5, "sole": 300}
    model = {name: rng.normal(size=size).astype(np.float32) for name, size in sizes.items()}
    model |= {"double": rng.normal(size=300) * 1e-20, "counts": np.arange(300) * 1000}
    moves = {"fine": 1e-4, "large": 1e6, "small": 1, "double": 1e-20}
    updates, degrees = [], [3, 5, 4]
    for _ in degrees:
        noise = {k: (x * rng.uniform(-1, 1, model[k].shape)) for k, x in moves.items()}
        updates.append(model | {k: (model[k] + x).astype(model[k].dtype) for k, x in noise.items()})
    updates[0]["sole"], updates[2]["counts"] = model["sole"] * 3, model["counts"] + 300
    mixed = Mixed(model, 2, 1, max_degree=1000, bits=bits)
    if aggregator == "ours":
        result = arrays(mixed.run(updates, degrees)[1])
    else:
        result = arrays(mixed.verified(mixed.run_by_the_reference(updates, degrees).release()))
    runs = [x.r for x in mixed.params.segments if x.group == 0]
    assert runs == ([1] if bits else [3, 2, 1])
    assert (result["frozen"] == model["frozen"]).all()
    assert result["counts"] == pytest.approx(model["counts"] + 100, abs=0.5)
    for name in [*moves, "sole"]:
        peak = max(abs(x[name] - (model[name] if bits else 0)).max() for x in updates)
        share = 2**-5 if bits else 2**-48 if name == "double" else 2**-22
        assert abs(result[name] - mean64(updates, name, degrees)).max() <= share * peak


@pytest.mark.parametrize("misfit", [0, 1], ids=["the reference", "ours"])
def test_ranges_that_are_too_small_fail_the_round(rng, misfit):
    updates = [{"w": rng.uniform(-1, 1, 300) * (1 + 3 * (i == misfit))} for i in range(2)]
    mixed, choose = Mixed(updates[0], 1, 0, reference=None), ranges.for_linear
    lowered = mock.patch.object(ranges, "for_linear", lambda p, d, _, x: choose(p, d, [128], x))
    with lowered, pytest.raises(Refusal, match="D5"):
        mixed.run_by_the_reference(updates, None)
    assert [mixed.client.has_spoiled, bool(mixed.ours[1]._role.spoiled)] == [not misfit, misfit]


@pytest.mark.parametrize(
    ("n", "rank", "size"), [(33, 2, 13_000), pytest.param(199, 3, 5000, marks=pytest.mark.long)]
)
def test_a_higher_rank(rng, n, rank, size):
    """Three clients send. Each implementation has a holder with a seed, and one without."""
    model = batchnorm_like(rng, size)
    updates = [perturbed(model, rng) for _ in range(3)]
    mixed = Mixed(model, 4, 1, n, rule=rules.MultiKrum(f=0))
    ours, result = mixed.run(updates)
    params = mixed.params
    assert (params.R, [segment.ciphertexts for segment in params.segments]) == (
        rank,
        [max(4, rank + 2), rank + 2],
    )
    assert_mean(result, updates, model, True)
    error = arrays(result)["conv.weight"] - mean64(updates, "conv.weight")
    assert abs(error).max() <= ours.error_bound


def test_a_sum_of_wide_values_in_two_segments(rng):
    updates = [{"counts": rng.integers(-(2**40), 2**40, 87_382)} for _ in range(3)]
    updates[0]["counts"][:2] = 2**40, -(2**40)
    _, result = Mixed(updates[0], 1, 0, rule=rules.Sum(), reference=None).run(updates)
    assert (arrays(result)["counts"] == sum(update["counts"] for update in updates)).all()


def test_a_bound_for_each_tensor(rng):
    bounds = {"large": 1e6, "small": 1e-6, "usual": 64.0}
    updates = [{name: rng.uniform(-b, b, 50) for name, b in bounds.items()} for _ in range(3)]
    mixed = Mixed(updates[0], 3, 1, bound={"large": 1e6, "small": 1e-6}, reference=None)
    mixed.own["bounds"] = bounds
    _, result = mixed.run(updates)
    for name, bound in bounds.items():
        assert abs(arrays(result)[name] - mean64(updates, name)).max() <= 1.02 * bound * 2**-26


@pytest.mark.filterwarnings("ignore:the update is over 10 times")
@pytest.mark.parametrize(("rule", "z"), [(rules.Mean(), 0.01), (rules.Sum(), 3.0)], ids=repr)
def test_a_private_round(rng, rule, z):
    """Either implementation's share of the noise is a third of the variance."""
    model, is_summed = batchnorm_like(rng, 5000), isinstance(rule, rules.Sum)
    updates = [perturbed(model, rng, size) for size in (1, 0.001, 0.001)]
    privacy = secagg.Privacy(clip_norm=2.0, noise_multiplier=z)
    own = {"rule": rule, "reference": None} if is_summed else {}
    mixed = Mixed(model, 3, 1, min_clients=3, privacy=privacy, **own)
    mixed.own["noise"] = [z, 1]
    _, result = mixed.run(updates)

    names = [name for name in model if is_summed or model[name].dtype.kind == "f"]
    *rows, start = (np.concatenate([x[k].ravel() for k in names]) for x in (*updates, model))
    start, senders = (0, 1) if is_summed else (start, 3)
    clipped = sum((x - start) * min(1, 2 / np.linalg.norm(x - start)) for x in rows)
    errors = senders * (np.concatenate([arrays(result)[k] for k in names]) - start) - clipped
    floats = np.concatenate([[model[k].dtype.kind == "f"] * model[k].size for k in names])
    assert np.sqrt(np.mean(errors[floats] ** 2)) == pytest.approx(2 * z * 1.5**0.5, rel=0.055)
    assert abs(errors).max() < 0.5 + 16 * z


def test_a_public_update(rng):
    root = rng.normal(size=50)
    updates = root + rng.normal(size=(3, 50))
    mixed = Mixed({"w": np.zeros(50)}, 3, 1, rule=rules.FLTrust({"w": root}))
    _, result = mixed.run([{"w": x} for x in updates])
    units = updates / np.linalg.norm(updates, axis=1, keepdims=True)
    expected = np.average(units, axis=0, weights=units @ root) * np.linalg.norm(root)
    assert arrays(result)["w"] == pytest.approx(expected, abs=0.05)  # weights have eight bits


def test_buckets(rng):
    """Whichever way six updates are paired, the one that stands out is in one pair of three."""
    common = rng.normal(size=50)
    mixed = Mixed({"w": np.zeros(50)}, 3, 1, n=6, rule=rules.CoordinateMedian(f=1))
    _, result = mixed.run([{"w": common + 5 * (i == 3)} for i in range(6)])
    assert arrays(result)["w"] == pytest.approx(common, abs=1e-4)


def test_both_attest_to_a_cohort_without_the_outliers(rng):
    updates = [{"w": rng.normal(size=50) + 9 * (i in (2, 6))} for i in range(7)]
    mixed = Mixed({"w": np.zeros(50)}, 3, 1, n=7, rule=rules.MultiKrum(f=2))
    mixed.run(updates)
    first, ours, _ = mixed.committee
    attestations = {
        first: mixed.holders[first].attest(),
        ours: mixed.holders[ours]._role.attest(mixed.asked[ours]),
    }
    cohort = mixed.aggregator._role.attested(attestations)
    assert (cohort.digits, cohort.signatures.keys()) == ("110111", attestations.keys())


@pytest.mark.parametrize(
    "options",
    [
        {"bound": 64, "max_degree": 2**40},
        {"rule": rules.MultiKrum(f=0)},
        pytest.param({"rule": rules.MultiKrum(f=0), "n": 33}, marks=pytest.mark.long),
    ],
    ids=["linear", "robust", "rank 2"],
)
def test_the_reference_aggregator(rng, options):
    model = batchnorm_like(rng, 100)
    updates, mixed = [perturbed(model, rng) for _ in range(3)], Mixed(model, 4, 1, **options)
    degrees = [1] * 3 if "rule" in options else [2**38, 2**39, 2**40]
    result = mixed.verified(mixed.run_by_the_reference(updates, degrees).release())
    assert_mean(result, updates, model, "rule" in options, degrees)


@pytest.mark.parametrize("degrees", [[2, 3, 4], [3, 3, 3]], ids=["unequal", "equal"])
@pytest.mark.parametrize(
    ("dtype", "start", "value", "place"),
    [
        (np.float16, 1.5, 2, 2**-10),
        (ml_dtypes.bfloat16, -1, -3.5, 2**-6),
        (np.int32, 5, 7, 1),
        (np.float32, 3, 3 + 2**-18, 2**-22),
    ],
    ids=["float16", "bfloat16", "int32", "float32"],
)
def test_the_blur_of_values(dtype, start, value, place, degrees):
    """Client i alone changes row i, and nobody the last. Client 0 is the reference's."""
    model, changed = {"w": np.full((4, 1000), start, dtype)}, np.eye(3, 4, dtype=bool)
    updates = [{"w": np.where(row[:, None], dtype(value), model["w"])} for row in changed]
    aggregator = Mixed(model, 1, 0, degrees=degrees).run_by_the_reference(updates, degrees)
    rows = aggregator.values["w"].reshape(4, -1) - start
    noise = (rows[:3] * sum(degrees) / np.c_[degrees] - (value - start)) / place
    reach = 0.5 if len(set(degrees)) > 1 else 0
    assert noise.min(axis=1) == pytest.approx([-reach] * 3, abs=0.02)
    assert noise.max(axis=1) == pytest.approx([reach] * 3, abs=0.02)
    assert not rows[3].any()


def test_the_blur_of_values_that_share_a_ciphertext_with_wider_ones(rng):
    """By itself "b" would get 18 bits, which could not show its last place. Row i is client i's."""
    model = {"a": np.zeros(300), "b": np.ones((2, 1000), np.float32)}
    moved = np.eye(2, dtype=np.float32)[..., None] * 2**-9
    updates = [{"a": rng.normal(size=300), "b": model["b"] + each} for each in moved]
    aggregator = Mixed(model, 1, 0, n=2, degrees=[2, 3]).run_by_the_reference(updates, [2, 3])
    noise = ((aggregator.values["b"].reshape(2, -1) - 1) * 5 / np.c_[[2, 3]] - 2**-9) * 2**23
    assert abs(noise).max(axis=1) == pytest.approx([0.5, 0.5], abs=0.02)


def test_the_error_bound_of_a_change_far_larger_than_the_result(rng):
    updates = [{"w": rng.random(10) / 1000} for _ in range(3)]
    ours, result = Mixed({"w": 1e6 + rng.random(10)}, 1, 0).run(updates)
    assert 0 < abs(arrays(result)["w"] - mean64(updates, "w")).max() <= ours.error_bound < 1e-8


def test_the_blur_of_metrics():
    """Each client in turn sends 3 under 32 names, and the other 0, which has no blur."""
    mixed, names = Mixed({"w": np.zeros(2)}, 1, 0), list(map(str, range(32)))
    aggregator = mixed.run_by_the_reference([mixed.model] * 2, [1, 1])
    params, holder = aggregator.round, mixed.holders[mixed.committee[0]]
    for theirs, ours in (3, 0), (0, 3):
        sent = [
            metrics.write(params, mixed.client.key, dict.fromkeys(names, theirs), 1),
            mixed.ours[1]._role.metrics_message(dict.fromkeys(names, ours), 1),
        ]
        collector = metrics.Collector(params, aggregator.key, aggregator.sealing, sent)
        holder.evaluated = None
        means = collector.unrounded({mixed.committee[0]: holder.answer_metrics(collector.request)})
        assert 2**-12 < max(abs(mean / 1.5 - 1) for mean in means.values()) <= 2**-11


def test_a_client_refuses_a_zero_secret():
    """[K1] as a client meets it, which is when it uploads."""
    mixed = Mixed({"w": np.zeros(2)}, 1, 0)
    body = ZERO + mixed.p.body[32:]
    mixed.start_holders(sign(key := private_key(mixed.server), PROPOSAL, body))
    description = secagg.Weights(mixed.model).layout.to_bytes() + b"\0"
    announcement = sign(key, ANNOUNCEMENT, body + offers_field(mixed.offers) + blob(description))
    with pytest.raises(Refusal, match="K1"):
        mixed.client.upload(announcement, as_model(mixed.model), as_model(mixed.model))
    ours = mixed.our_client(1, announcement)
    with pytest.raises(secagg.errors.MessageError) as refusal:
        next(ours.upload(mixed.model))
    assert refusal.value.code == "malformed"
