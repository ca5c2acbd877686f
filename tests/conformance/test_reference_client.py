"""The reference client takes part in real rounds, beside two of our clients."""

import numpy as np
import pytest
from adapters import arrays
from comparing import as_model, assert_mean, private_key
from cryptography.exceptions import InvalidSignature
from reference import checker, ring, wire
from reference.client import Client
from reference.site import Site
from support import Parties, batchnorm_like, perturbed
from trial import Trial

import secagg


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (131_073, {}),
        (5000, {"degrees": [7, 2, 300]}),
        (5000, {"max_degree": 2**40}),
        (5000, {"rule": secagg.rules.MultiKrum(f=0)}),
    ],
    ids=["two segments", "weighted", "declared", "robust"],
)
@pytest.mark.slow
def test_in_process(rng, size, options):
    reference, robust = batchnorm_like(rng, size), "rule" in options
    updates = [perturbed(reference, rng) for _ in range(3)]
    degrees = [2**38, 2**39, 2**40] if "max_degree" in options else options.get("degrees", [1] * 3)
    parties = Parties(reference, reference=reference, **options)
    announcement, holder = parties.holder.announcement, parties.holder_id.public
    client = Client(private_key(parties.members[0]), holder, 2)
    upload = client.upload(announcement, as_model(updates[0]), as_model(reference), degrees[0])
    assert parties.deliver(upload)[-1]
    for index in (1, 2):
        parties.deliver(parties.upload(index, updates[index], degree=degrees[index]))

    secret = ring.untransform(parties.holder_state.key.residues()[:2].astype(np.int64))
    twin = checker.KeyHolder(wire.announced(announcement, holder), ring.centre(secret, ring.Q2))

    def ask(request):
        subject, answer = twin.request(request := list(request))
        assert subject == wire.SUM or answer == [0, 0, 0]
        return parties.holder.answer(request)

    ours = parties.aggregator.finish(ask)
    bound, result = client.result(announcement, parties.aggregator.release())
    assert (bound, result.keys()) == (ours.error_bound, reference.keys())
    assert_mean(result, updates, reference, robust, degrees)
    decoded = reference["conv.weight"] + np.array(list(twin.answers.values())[-1][0])
    assert abs(decoded - arrays(result)["conv.weight"]).max() <= bound


@pytest.mark.parametrize("rule", ["mean", "multi-krum(f=0)"])
@pytest.mark.system
def test_over_http(tmp_path, rng, rule):
    reference = batchnorm_like(rng)
    updates = [perturbed(reference, rng) for _ in range(3)]
    with Trial(tmp_path, reference, rule=rule) as trial:
        holder, address = trial.identities["key-holder"].public, trial.server("aggregator").address
        client = Client(private_key(trial.identities["site-1"]), holder, 2)
        for index in (1, 2):
            trial.submit(f"site-{index + 1}", updates[index])
        with pytest.raises(InvalidSignature):
            Site(client, *address, holder)
        site = Site(client, *address, trial.identities["aggregator"].public)
        site.epoch = "00" * 16  # as after a restart: the client must sign again
        status = site.status()
        assert (model := site.model(status["model"])) == as_model(reference)
        assert site.upload(status["round"], as_model(updates[0]), model, degree=1)
        assert trial.record(1)["outcome"] == "released"
        assert_mean(site.model(site.status()["model"]), updates, reference, rule != "mean")
