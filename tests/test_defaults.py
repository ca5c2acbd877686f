"""Every entrance has the same defaults, and encrypts with the native engine unless told not to."""

from dataclasses import replace

import numpy as np
import pytest
from flower_grid import Setting, flower_task
from support import Parties
from trial import Trial
from typer.testing import CliRunner

import secagg
from secagg.ckks import seal
from secagg.cli.app import app
from secagg.federation.file import Federation
from secagg.roles import Configuration, KeyHolderRole, Proposal

MODEL = {"w": np.zeros(3, np.float32)}


def in_one_process(folder, **engine):
    secagg.aggregate([MODEL] * 2, **engine)


def as_a_client(folder, **engine):
    list(Parties(MODEL).client(0, **engine).upload(MODEL))


def as_the_aggregator(folder, **engine):
    parties = Parties(MODEL, **engine)
    for index in range(3):
        parties.deliver(parties.client(index, engine="native").upload(MODEL))
    parties.finish()


def with_a_cipher(folder, **engine):
    secagg.Weights(MODEL).encrypted(secagg.Cipher.generate(**engine))


def by_command(folder, **engine):
    np.savez(path := folder / "model.npz", **MODEL)
    flags = [f"--engine={name}" for name in engine.values()]
    line = ["aggregate", str(path), str(path), "-o", str(path), *flags]
    assert CliRunner().invoke(app, line).exit_code == 0


def on_a_flower_node(folder, **engine):
    setting = Setting(folder)
    setting.configs[1] |= {f"secagg-{key}": value for key, value in engine.items()}
    with flower_task():
        assert setting.run().arrays


def at_a_site(folder, **engine):
    with Trial(folder, MODEL, **engine) as trial:
        trial.submit("site-1", MODEL)


@pytest.mark.parametrize("engine", [{}, {"engine": "seal"}], ids=["default", "seal"])
@pytest.mark.parametrize(
    "encrypt",
    [
        in_one_process,
        as_a_client,
        as_the_aggregator,
        with_a_cipher,
        by_command,
        on_a_flower_node,
        pytest.param(at_a_site, marks=pytest.mark.system),
    ],
)
def test_seal_is_used_only_on_request(tmp_path, monkeypatch, encrypt, engine):
    # A round has SEAL multiply by a key, which is its decryption. A Cipher has it encrypt zeros.
    name = "encrypt_zeros" if encrypt is with_a_cipher else "decrypt"
    calls, real = [], getattr(seal, name)
    monkeypatch.setattr(seal, name, lambda *a: calls.append(a) or real(*a))
    encrypt(tmp_path, **engine)
    assert bool(calls) == bool(engine)


def test_a_new_federation_file_states_the_defaults(tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    stated = Federation.load(tmp_path / "federation.toml").configuration
    # The three sites are also the key holders, so a cohort is two more than the one that colludes.
    committee = {"key_holders": 3, "colluding": 1, "min_clients": 3}
    assert replace(stated, max_degree=None) == Configuration(engine="native", **committee)


@pytest.mark.parametrize("rule", [None, secagg.rules.NormClip(9)], ids=repr)
@pytest.mark.parametrize("options", [{}, {"key_holders": None}], ids=["default", "None"])
def test_aggregate_takes_two_updates_and_has_three_key_holders(monkeypatch, options, rule):
    committees, real = [], KeyHolderRole.accept

    def accept(identity, proposal, own, *others, **options):
        committees.append(Proposal.verified(proposal, own.aggregator).committee)
        return real(identity, proposal, own, *others, **options)

    monkeypatch.setattr(KeyHolderRole, "accept", accept)
    result = secagg.aggregate([[1.0], [4.0]], rule=rule, **options)
    assert result.weights.unboxed() == pytest.approx([2.5], abs=result.error_bound)
    assert [(len(each.members), each.colluding) for each in committees] == [(3, 1)] * 3
