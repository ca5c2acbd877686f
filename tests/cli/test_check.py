"""What `init` makes, and what `check` says of it."""

import re
import sys
from pathlib import Path
from subprocess import Popen

import numpy as np
import pytest
from safetensors.numpy import load_file
from trial import free_ports, kill

from secagg.federation.file import Federation

FILE = "trial/federation.toml"
CHECK = f"check {FILE}"


@pytest.mark.parametrize(
    ("options", "separate", "min_clients", "note"),
    [
        ("", 0, 3, None),
        ("--key-holders 2", 2, 3, None),
        ("--sites 32", 0, 17, None),
        ("--sites 2", 0, 2, "min_clients is 2 and not the usual 3"),
        ("--sites 2 --key-holders sites", 0, 2, "min_clients is 2 and not the usual 3"),
        ("--sites 2 --rule norm-clip", 3, 2, "A robust rule needs 3 key holders"),
        ("--rule geometric-median", 0, 3, "the rule cannot drop one"),
        ("--sites 5 --rule multi-krum(f=1)", 0, 3, None),
        ("--sites 5 --rule multi-krum(f=1,m=2)", 0, 2, "min_clients is 2"),
        ("--sites 10 --rule trimmed-mean(f=1)", 0, 3, "min_clients is 3 and not the usual 5"),
        ("--sites 33", 4, 17, "At most 32 parties can hold keys"),
        ("--sites 33 --colluding 2 --rule norm-clip", 7, 17, "7 separate parties"),
    ],
)
def test_init_makes_a_federation_that_can_run(run, options, separate, min_clients, note):
    printed = run(f"init trial {options}")
    federation, text = Federation.load("trial/federation.toml"), Path(FILE).read_text()
    sites = [site.name for site in federation.sites]
    holders = [f"key-holder-{number + 1}" for number in range(separate)]
    assert {path.stem for path in Path().glob("*/*.key")} == {"aggregator", *holders, *sites}
    assert [member.hex() for member in federation.committee.members] == [
        run(f"identity trial/{name}.key").strip() for name in holders or sites
    ]
    pattern = r"for key in (\S+); do secagg serve key-holder"
    [served] = re.findall(pattern, printed) or re.findall(
        r'glob\("(.*)"\)', Path("trial/sites.py").read_text()
    )
    assert {path.stem for path in Path("trial").glob(served)} == set(holders or sites)
    assert federation.configuration.min_clients == min_clients
    assert "\nversion = 7\n" in text
    assert ("\nmin_clients" in text) == (min_clients == 2 or "usual" in (note or ""))
    assert note in printed if note else "Note" not in printed
    if note and "min_clients" in note:
        assert note in text


@pytest.mark.system
def test_the_commands_that_init_prints_run_a_round_when_pasted(run):
    printed = run(f"init trial --sites 2 --port {free_ports(1)[0]}")
    script = f'set -e; secagg() {{ command "{sys.executable}" -m secagg.cli "$@"; }}\n'
    script += printed.partition("\n\n")[2]
    with Path("log").open("w") as log:
        shell = Popen(["bash", "-c", script], stdout=log, stderr=log, process_group=0)
    try:
        assert shell.wait(240) == 0, Path("log").read_text()
    finally:
        kill(shell)
    assert "Round 1 released" in Path("log").read_text()
    first, result = (load_file(f"trial/{name}.safetensors") for name in ("model", "result"))
    np.testing.assert_allclose(result["weight"], first["weight"], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "sentences"),
    [
        ("", ["and 2 of the 3 key holders", "all 3 key holders are online", "2 sites that pool"]),
        ("--sites 2", ["and both key holders must collude", "subtract its own"]),
        ("--sites 5", ["Rounds complete as long as 4 of the 5 key holders are online."]),
        ("--sites 7", ["and 3 of the 7 key holders", "5 of the 7", "With min_clients = 4"]),
        (
            "--key-holders 4 --rule norm-clip",
            ["as 3 of the 4 key holders", "cannot drop a bad one"],
        ),
        ("--sites 5 --rule geometric-median", ["at most 2 bad sites", "A metric gets no mean"]),
        ("--sites 9 --rule trimmed-mean(f=1)", ["buckets of 3 sites"]),
        ("--sites 5", ["A round fails if", "and the next, the rest", "unless may_reveal names"]),
        ("--sites 7", ["After a rollback", "by leaving out 2 more"]),
        ("--key-holders 1", ["the key holder is online", "no key holder's organisation may run"]),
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
    path.write_text(path.read_text().replace("# min_clients = 3", "min_clients = 2"))
    assert "set it to 3 or more" in (text := run(CHECK))
    assert "is not checked" in text
    report = run(f"{CHECK} --json")
    assert (report["key_holders"], report["key_holders_needed"]) == (5, 4)


def test_check_names_each_waiver(run):
    run("init trial")
    assert "waives" not in run(CHECK)
    Path(FILE).write_text(re.sub("# (allow_dominance|may_reveal)", r"\1", Path(FILE).read_text()))
    text = run(CHECK)
    assert "allow_dominance waives" in text
    assert "A round fails if" not in text
    assert "may_reveal waives the rule on repeats for 'site-1'." in text


def test_check_gives_the_size_and_the_error_with_and_without_a_bound(run, rng):
    first = rng.normal(0, 1, 200_000).astype(np.float32)
    np.savez("first.npz", w=first), np.savez("trained.npz", w=first + np.float32(2e-5))
    run("init trial --sites 20 --model first.npz")
    assert "bound" not in Path(FILE).read_text()
    most, tuned = run(f"{CHECK} --json"), run(f"{CHECK} trained.npz --json")
    assert most["error_bound"] is None
    assert tuned["upload_bytes"] < most["upload_bytes"] - first.size  # a byte a value less
    assert tuned["error_bound"] < 2 * np.spacing(np.abs(first).max())
    assert "a site waits for the others" in run(CHECK)
    Path(FILE).write_text(Path(FILE).read_text().replace("[round]", "[round]\nbound = 64"))
    assert "if the sites state sample counts of 100." in run(CHECK)
    assert run(f"{CHECK} trained.npz --degree 1 --json")["error_bound"] > tuned["error_bound"]
    Path(FILE).write_text(Path(FILE).read_text().replace("bound = 64", "bound = 1e4"))
    assert "leave out bound" in run(f"{CHECK} trained.npz --degree 1", 2)
