import os
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import torch
from support import verifying_bytes
from trial import Trial


def state(value):
    return {
        "w": torch.full((2, 2), float(value)),
        "h": torch.tensor([1.5]).half(),
        "n": torch.tensor(value),
    }


@pytest.mark.parametrize("output", ["out.safetensors", "out.npz", "out.pt"])
def test_aggregate_reads_and_writes_every_format(run, output):
    safetensors.torch.save_file(state(1), "a.safetensors")
    np.savez("b.npz", **{name: tensor.numpy() for name, tensor in state(2).items()})
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state(9).items()}}, "c.pth")
    report = run(f"aggregate a.safetensors b.npz c.pth -o {output} --degrees 600,100,300 --json")
    load = {"npz": lambda p: dict(np.load(p)), "pt": torch.load}.get(
        output[4:], safetensors.torch.load_file
    )
    result = {name: torch.as_tensor(value) for name, value in load(output).items()}
    torch.testing.assert_close(
        result, state(3.5) | {"n": torch.tensor(4)}, atol=report["error_bound"], rtol=0
    )
    assert [row["coefficient"] for row in report["updates"]] == pytest.approx([0.6, 0.1, 0.3])


def test_aggregate_takes_the_number_of_key_holders(run):
    for k, value in enumerate([1, 1.1, 1.2, 1.3, 50]):
        np.savez(f"{k}.npz", w=np.full(100_000, value / 100, "f4"))
    line = "aggregate 0.npz 1.npz 2.npz 3.npz 4.npz -o out.npz --key-holders"
    report = run(f"{line} 4 --json")
    assert report["upload_bytes"] < 6 * 100_000 + 2 * verifying_bytes(5)
    assert np.abs(np.load("out.npz")["w"] - 0.1092).max() <= report["error_bound"]
    coarse = run(f"{line} 4 --bits 8 --json")
    assert coarse["upload_bytes"] < report["upload_bytes"] - 2 * 100_000
    assert np.abs(np.load("out.npz")["w"] - 0.1092).max() <= coarse["error_bound"]
    report = run(f"{line} 5 --colluding 2 --rule multi-krum(f=1) --json")
    assert np.abs(np.load("out.npz")["w"] - 0.0115).max() <= report["error_bound"]
    refusal = " ".join(run(f"{line} 2 --rule multi-krum(f=1)", code=2).split())
    assert "raise --key-holders, or lower --colluding" in refusal


def test_a_robust_rule_names_the_bad_files(run):
    for k, value in enumerate([0, 1, 1.1, 1.2, 1.3, 50, np.nan]):
        np.savez(f"[{k}].npz", w=np.full(3, value, float))
    files = " ".join(f"[{k}].npz" for k in range(1, 7))
    lines = run(
        f"aggregate {files} -o out.npz --rule multi-krum(f=1) --reference [0].npz --engine seal"
    ).splitlines()
    assert lines[5].split()[::3] == ["[5].npz", "outvoted"]
    assert "rejected: tensor 'w' holds NaN" in lines[6]
    assert np.load("out.npz")["w"] == pytest.approx([1.15] * 3, abs=2e-5)


class Boobytrap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("a.npz absent.npz", 5, "absent.npz does not exist"),
        ("a.npz a.csv", 2, "no known format"),
        ("a.npz big.npz --bound 64", 2, "in big.npz, tensor 'w' has a value beyond"),
        ("a.npz a.npz --bits 3", 2, "6 to 32"),
        ("a.npz a.npz --degrees 1", 2, "1 degrees for 2 files"),
        ("a.npz a.npz --degrees x,y", 2, "whole numbers"),
        ("a.npz a.npz --rule krun", 2, "did you mean 'krum'"),
        ("a.npz trap.pt", 3, "more than tensors"),
        ("a.npz trap.npz", 3, "more than tensors"),
        ("a.npz cut.safetensors", 3, "damaged"),
        ("a.npz big.npz --rule geometric-median --max-norm 9", 4, "needs 2 valid"),
    ],
)
def test_a_failure_has_its_exit_code_and_keeps_the_old_output(run, tmp_path, line, code, text):
    np.savez("a.npz", w=[1.0])
    np.savez("big.npz", w=[1e3])
    np.savez("trap.npz", w=np.array([Boobytrap()]))
    torch.save({"w": Boobytrap()}, "trap.pt")
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save(state(1))[:-3])
    (tmp_path / "out.npz").write_text("old")
    assert text in run(f"aggregate {line} -o out.npz --json", code)["error"]
    assert (tmp_path / "out.npz").read_text() == "old"
    assert not (tmp_path / "sprung").exists()


def test_a_write_that_fails_half_way_leaves_the_old_file(run, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    np.savez("a.npz", w=[1.0])
    (tmp_path / "out.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in run("aggregate a.npz a.npz -o out.npz", 5)
    assert sorted(os.listdir()) == ["a.npz", "out.npz"]
    assert (tmp_path / "out.npz").read_text() == "old"


def test_identity_is_made_once_and_can_have_a_passphrase(run, monkeypatch):
    monkeypatch.setenv("SECAGG_PASSPHRASE", "secret")
    made = run("identity site.key --json")
    assert made["created"]
    assert run("identity site.key").strip() == made["identity"]
    monkeypatch.delenv("SECAGG_PASSPHRASE")
    assert "SECAGG_PASSPHRASE" in run("identity site.key", 2)


def test_init_refuses_to_overwrite_or_to_make_what_cannot_run(run):
    refusal = "at least 5 clients, not 3; add clients, or lower the rule's f"
    assert refusal in run("init trial --rule multi-krum(f=1)", 2)
    assert "sum" in run("init trial --rule norm-clip+sum", 2).lower()
    assert "1 to 32" in run("init trial --key-holders all", 2)
    assert "raise --key-holders" in run("init trial --key-holders 2 --rule norm-clip", 2)
    assert "no honest one" in run("init trial --colluding 3", 2)
    assert "at most 32 sites" in run("init trial --sites 33 --key-holders sites", 2)
    two = "init trial --sites 2 --rule norm-clip --key-holders sites"
    assert "needs 3 key holders, not 2" in run(two, 2)
    assert not os.listdir()
    run("init trial")
    assert "not an empty folder" in run("init trial", 5)
    assert "not the aggregator" in run(
        "serve aggregator trial/federation.toml -i trial/site-1.key", 2
    )


@pytest.mark.parametrize("rule", ["mean", "geometric-median"])
@pytest.mark.system
def test_check_foretells_a_round_and_the_site_commands_run_it(run, tmp_path, rule):
    start = {"w": np.zeros(5000, np.float32)}
    with Trial(tmp_path, start, 2, names=["[bold]Zürich[/]", "1e3"], rule=rule) as trial:
        for name, value in {"one": 0.17, "two": 0.23, "bad": np.nan}.items():
            np.savez(f"{name}.npz", w=start["w"] + value)
        assert "'w'" in run("check federation.toml bad.npz", 2)
        forecast = run("check federation.toml two.npz --json")
        assert "first model" in run("fetch federation.toml -i site-1.key -o first.npz")
        assert "no such round" in run("submit federation.toml one.npz -i site-1.key --round 2", 4)
        if rule == "mean":
            assert "--degree" in run("submit federation.toml one.npz -i site-1.key", 2)
        role = trial.services["aggregator"].rounds.current.aggregator
        trial.submit("site-2", dict(np.load("two.npz")), degree=100)
        assert "Waiting for: [bold]Zürich[/]." in run("status federation.toml -i site-2.key")
        assert run("submit federation.toml one.npz -i site-1.key --degree 100 --json")["round"] == 1
        run("fetch federation.toml -i site-1.key -o result.npz --after 1")
        np.testing.assert_allclose(np.load("result.npz")["w"], 0.2, atol=1e-4)
        assert forecast["upload_bytes"] == role.result.upload_bytes
        [record] = run("status federation.toml -i aggregator.key --json")["records"]
        assert forecast["error_bound"] == pytest.approx(record["error_bound"], rel=0.1)
        table = run("status federation.toml -i aggregator.key").splitlines()
        assert [line.split()[0] for line in table[2:4]] == ["[bold]Zürich[/]", "1e3"]
        assert "finished" in run("submit federation.toml one.npz -i site-1.key", 4)
    assert "does not answer" in run("status federation.toml -i site-1.key --patience 0", 6)


@pytest.mark.parametrize(
    "command", ["", "aggregate", "init", "check", "submit", "serve key-holder"]
)
def test_help_describes_the_command(run, command):
    text = run(f"{command} --help")
    assert "Usage:" in text
    assert "\\" not in text
    assert ("[default: 3]" in text) == (command in ("init", "aggregate"))
    assert "secagg_" not in text
    assert ("Exit codes" in text) == (not command)


def test_the_version(run):
    assert run("--version") == f"secagg {metadata.version('secagg')}\n"


def test_remedies_name_the_commands_own_flags_and_leave_names_alone(run):
    name = "bound= clip=True {bound}"
    for file, value in {"tiny": 1e-7, "small": 1.0, "in-update-0": 1e3}.items():
        np.savez(f"{file}.npz", **{name: [value]})
    assert run("aggregate small.npz in-update-0.npz -o out.npz --bound 64 --json", 2)["error"] == (
        f"in in-update-0.npz, tensor '{name}' has a value beyond ±64; leave out --bound, raise "
        "--bound, pass --reference so that only differences count, or accept --clip"
    )
    robust = "in-update-0.npz -o out.npz --rule norm-clip --max-norm 256 --json"
    remedies = "pass --reference, leave out --max-norm, raise --max-norm, or accept --clip"
    assert run(f"aggregate small.npz small.npz {robust}")["rejected"]["2"].endswith(remedies)
    failure = run(f"aggregate small.npz {robust}", 4)["error"]
    assert "clients, or lower --min-clients. Client 1" in failure
    assert failure.endswith(remedies)
    assert "check --max-norm" in run("aggregate small.npz small.npz -o out.npz --max-norm 0", 2)
    assert "set --bound to 1e-06" in run("aggregate tiny.npz tiny.npz -o out.npz --bound 64", 2)


@pytest.mark.system
def test_a_site_is_told_what_it_can_do_with_the_command(run, tmp_path):
    np.savez("large.npz", w=[100.0])
    in_the_file = "raise bound in every party's federation file"
    with Trial(tmp_path, {"w": [0.0]}, bound=64):
        submit = "submit federation.toml large.npz -i site-1.key --degree 1"
        assert run(submit, 2).endswith(f"{in_the_file}, or accept --clip\n")
        assert run("check federation.toml large.npz", 2).endswith(
            f"{in_the_file}, or pass a nearer --reference\n"
        )
        run(f"{submit} --clip")


@pytest.mark.system
def test_a_site_that_works_with_files_sends_to_its_round_after_an_edit(run, tmp_path):
    with Trial(tmp_path, {"w": [0.0]}, 2, rounds=2) as trial:
        for name in trial.sites:
            assert "1" in run(f"fetch federation.toml -i {name}.key --next -o w.npz").splitlines()
        trial.edit("[round]", "[round]\nbound = 3")
        np.savez("w.npz", w=[9.0])
        for name in trial.sites:
            run(f"submit federation.toml w.npz -i {name}.key --degree 9 --round 1")
        assert trial.mean() == 9
        assert "2" in run("fetch federation.toml -i site-1.key --next -o w.npz").splitlines()
        assert len(list(tmp_path.glob("site-1.state/*/agreed/*.toml"))) == 1
        assert "1 has closed" in run("submit federation.toml w.npz -i site-1.key --round 1", 4)
        assert "no such folder" in run("fetch federation.toml -i site-1.key --final -o a/w.npz", 5)
