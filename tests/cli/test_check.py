"""What `init` makes, and what `check` says of it."""

from pathlib import Path

import numpy as np
import pytest

from secagg.federation.file import Federation

CHECK = "check trial/federation.toml"


@pytest.mark.parametrize(
    ("option", "version", "keys"),
    [
        ("", 1, ["key-holder"]),
        ("--key-holders sites", 2, []),
        ("--key-holders 2", 2, ["key-holder-1", "key-holder-2"]),
    ],
)
def test_init_makes_the_parties_that_it_is_asked_for(run, option, version, keys):
    printed = run(f"init trial {option}")
    sites = ["site-1", "site-2", "site-3"]
    assert sorted(path.stem for path in Path().glob("*/*.key")) == ["aggregator", *keys, *sites]
    assert f"version = {version}\n" in Path("trial/federation.toml").read_text()
    members = Federation.load("trial/federation.toml").committee.members
    assert [member.hex() for member in members] == [
        run(f"identity trial/{name}.key").strip() for name in keys or sites
    ]
    assert printed.count("serve key-holder") == len(members)


@pytest.mark.parametrize(
    ("options", "sentences"),
    [
        ("", ["the aggregator and the key holder must collude", "subtract its own"]),
        (
            "--key-holders sites",
            ["and 2 of the 3 key holders", "none may fail", "2 sites that pool their own"],
        ),
        (
            "--key-holders sites --sites 7",
            ["and 3 of the 7 key holders", "2 may fail", "With min_clients = 4"],
        ),
        ("--key-holders 4 --rule norm-clip", ["up to 1 key holder missing", "an update alone"]),
        ("--key-holders 1", ["no key holder's organisation may run the aggregator"]),
    ],
)
def test_check_says_whom_a_federation_trusts(run, options, sentences):
    run(f"init trial {options}")
    text = run(CHECK)
    assert [sentence for sentence in sentences if sentence not in text] == []


def test_a_site_checks_its_file_without_the_first_model(run):
    run("init trial --key-holders sites --sites 5")
    Path("trial/model.safetensors").unlink()
    path = Path("trial/federation.toml")
    path.write_text(path.read_text().replace("min_clients = 3", "min_clients = 2"))
    assert "set it to 3 or more" in (text := run(CHECK))
    assert "is not checked" in text
    assert run(f"{CHECK} --json")["may_fail_during"] == 1


def test_check_gives_the_true_error_of_small_degrees(run):
    np.savez("first.npz", w=np.zeros(9, np.float32))
    np.savez("trained.npz", w=np.full(9, 2e-4, np.float32))
    run("init trial --sites 20 --model first.npz")
    assert "state true sample counts" in run(CHECK)
    report = run(f"{CHECK} trained.npz --degree 1 --json")
    assert report["error_bound"] > 2e-4
    assert "lower max_degree" in report["warning"]
    path = Path("trial/federation.toml")
    path.write_text(path.read_text().replace("bound = 64", "max_degree = 1\nbound = 1"))
    assert run(f"{CHECK} trained.npz --degree 1 --json")["warning"] is None
