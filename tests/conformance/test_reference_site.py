"""The reference implementation joins a real federation over HTTP, as a site and a key holder."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from adapters import arrays
from comparing import as_model, assert_mean, private_key
from cryptography.exceptions import InvalidSignature
from reference.client import Client
from reference.fields import Refusal, blobs
from reference.lineage import Lineage
from reference.models import read_model
from reference.parameters import MEAN, ROBUST
from reference.site import Connection, KeyHolderWorker, Site
from support import batchnorm_like, perturbed
from trial import Trial

import secagg
from secagg.audit.checkpoint import KeptModel
from secagg.audit.models import new_salt, signed_model
from secagg.modelfiles import modelfile
from secagg.roles import Endorsement

# The round parameters of each rule, as a site would write them down from the federation file.
LINEAR = {"mode": MEAN, "declared": 1, "degrees": [1000] * 3, "all_pairs": 0, "limit": 0.0}
KRUM = {"mode": ROBUST, "declared": 0, "degrees": [1] * 3, "all_pairs": 1, "limit": 32.0}
COMMON = {"c": 1, "min_clients": 3, "quorum": 3, "bits": 0, "rooted": 0, "reducer": 0, "f": 0}


@contextmanager
def serving(worker):
    done = threading.Event()

    def serve():
        while not done.is_set():
            worker.serve_once()

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            yield
        finally:
            done.set()
            served.result()


def submit(ours, update, degree, loss):
    return next(ours.rounds()).submit(update, degree=degree, metrics={"loss": loss})


def endorsers(site, number):
    """Return who has endorsed a model, as this package reads it. All must say the same."""
    stored = blobs(site.call("GET", f"/v1/endorsements/{number}"))
    read = [Endorsement.verified(data, site.aggregator) for data in stored]
    assert len({(x.first, x.number, x.model, x.context) for x in read}) == 1
    return {x.signer for x in read}


@pytest.mark.system
@pytest.mark.parametrize(
    ("rule", "own", "limits"),
    [
        ("mean", LINEAR, {"max_degree": 1000}),
        ("multi-krum(f=0)", KRUM, {"max_norm": 32.0}),
    ],
    ids=["linear, with statements", "robust, with a limit"],
)
def test_two_rounds_of_a_federation(tmp_path, rng, rule, own, limits):
    """Each panel needs all three sites, so no round ends without the reference's key holder."""
    model, robust, counts = batchnorm_like(rng, 300), own is KRUM, [5, 8, 15]
    start = ["aggregator", "site-2", "site-3"]
    with Trial(
        tmp_path, model, rounds=2, holders="sites", start=start, rule=rule, **limits
    ) as trial:
        key, address = private_key(trial.identities["site-1"]), trial.federation.aggregator.address
        sites = [trial.identities[name].public for name in trial.sites]
        aggregator = trial.identities["aggregator"].public
        own = COMMON | own | {"aggregator": aggregator, "committee": sites, "known": sites}
        with pytest.raises(InvalidSignature):
            Connection(key, address, sites[1])
        site = Site(Client(key, own, aggregator), address, rule)
        site.epoch = "00" * 16  # as after a restart, so the site must sign again
        first = KeptModel.of(modelfile.read(tmp_path / "model.safetensors"), [], [], 0).whole
        in_step, late, misled = (Lineage(site, own, x) for x in (first, first, bytes(32)))
        with pytest.raises(Refusal, match="V11"):
            misled.accept(0)
        assert (served := in_step.accept(0)) == as_model(model)

        others = list(map(trial.connect, trial.sites[1:]))
        with serving(KeyHolderWorker(key, address, own)):
            for number in (1, 2):
                status = site.open_round()
                assert (status["round"], status["model"]) == (number, number - 1)
                updates = [perturbed(model, rng) for _ in range(3)]
                degree = None if robust else counts[0]
                metrics = {"loss": -2.0, "é": 1.0}  # the second has no cohort
                with ThreadPoolExecutor(2) as pool:
                    sent = zip(others, updates[1:], counts[1:], (1, 2), strict=True)
                    ours = [pool.submit(submit, *each) for each in sent]
                    assert site.upload(status, as_model(updates[0]), served, degree, metrics)
                assert all(each.result() for each in ours)

                record = trial.record(number)
                with pytest.raises(Refusal, match="V11"):
                    late.download(number)
                fetched = [as_model(dict(each.fetch().items())) for each in others]
                if number == 2:
                    assert late.accept(number) == fetched[0]
                served = in_step.accept(number)
                assert fetched == [served] * 2
                assert endorsers(site, number) == set(sites)
                assert_mean(in_step.computed, updates, model, robust, None if robust else counts)
                count = degree or 1
                loss = (-2 * count + 8 + 2 * 15) / (count + 23)
                assert record["metrics"] == {"loss": pytest.approx(loss, abs=0.007)}
                # The aggregator records only the attestations that it has verified.
                assert record["seal"]["cohort"] == "111"
                assert record["seal"]["words"].keys() == {each.hex() for each in sites}
                model = {name: x.reshape(model[name].shape) for name, x in arrays(served).items()}
            assert site.open_round() is None


def test_a_signed_model_with_a_nesting(rng):
    server = secagg.Identity.generate()
    weights = secagg.Weights({"a": {"w": rng.normal(size=3), 2: None}, "b": (rng.normal(size=2),)})
    messages = list(signed_model(server, 7, weights))
    for each in messages, [new_salt(), *messages]:
        assert read_model(server.public, 7, each)[0] == as_model(dict(weights.items()))
    with pytest.raises(Refusal, match="signature"):
        read_model(server.public, 8, messages)
