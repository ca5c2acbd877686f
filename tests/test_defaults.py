"""Every entrance has the same defaults, and encrypts with the native engine unless told not to."""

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
from secagg.roles import Settings

MODEL = {"w": np.zeros(3, np.float32)}


def in_one_process(folder, **engine):
    secagg.aggregate([MODEL] * 2, **engine)


def as_a_client(folder, **engine):
    list(Parties(MODEL).client(0, **engine).upload(MODEL))


def as_the_aggregator(folder, **engine):
    """It encrypts zeros, to blind a robust round's query."""
    Parties(MODEL, 2, rule=secagg.rules.NormClip(), **engine).send([MODEL] * 2).finish()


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
def test_seal_encrypts_only_on_request(tmp_path, monkeypatch, encrypt, engine):
    calls, real = [], seal.encrypt_zeros
    monkeypatch.setattr(seal, "encrypt_zeros", lambda *a: calls.append(a) or real(*a))
    encrypt(tmp_path, **engine)
    assert bool(calls) == bool(engine)


def test_a_new_federation_file_states_the_defaults(tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    stated = Federation.load(tmp_path / "federation.toml").settings
    assert stated == Settings(bound=64, max_norm=256, max_degree=10**6, engine="native")
