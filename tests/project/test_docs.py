"""Every code block of the README and docs/ runs."""

import os
import re
import signal
import subprocess
import sysconfig
from contextlib import suppress

import pytest
from support import ROOT, run_python
from trial import free_ports

import secagg

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def having(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name
    )


@having("python")
@pytest.mark.system
def test_python_blocks(page, tmp_path):
    printed = run_python(
        "-W",
        "error::UserWarning",
        "-c",
        "\n".join(blocks(page, "python")),
        cwd=tmp_path,
        env={"PYTHONPATH": str(ROOT / "examples")},
    )
    for promised in re.findall(
        r"^print\(.*\)  # prints (.*)$", "".join(blocks(page, "python")), re.MULTILINE
    ):
        assert promised in printed.stdout.splitlines()


@having("sh")
@pytest.mark.system
def test_shell_blocks(page, tmp_path):
    """Make only says what it would do here, since `make test` is what is running."""
    script = "\n".join(blocks(page, "sh"))
    for documented, free in zip((8470, 8471), free_ports(2), strict=True):
        script = script.replace(str(documented), str(free))
    for name in ("examples", "Makefile", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    with (log := tmp_path / "log").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "MAKEFLAGS": "n"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait(240) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    for promised in re.findall(r"  # prints (.*)$", script, re.MULTILINE):
        assert promised in log.read_text()


@having("diff")
def test_both_sides_of_a_diff(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secagg.Identity.generate().save("aggregator.key")
    for side in "-+":
        lines = [
            line[1:]
            for line in "".join(blocks(page, "diff")).splitlines()
            if line[:1] in (side, " ")
        ]
        names = {"KEY_HOLDERS": [secagg.Identity.generate().public for _ in range(3)]}
        exec("\n".join(lines), names)
        assert isinstance(names["strategy"], names["FedAdam"])
        assert isinstance(names["strategy"], names.get("Secure", ())) == (side == "+")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_of_a_kind_that_nothing_runs_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert set(re.findall(r"^```(.*)$", text, re.MULTILINE)[::2]) <= {
        "python",
        "sh",
        "diff",
        "text",
        "nginx",  # by tests/net/test_proxies.py
        "ini",  # by tests/cli/test_manual.py
    }
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tests_that_a_page_cites_exist(page):
    cited = re.findall(r"`(tests/[\w/.]*)", page.read_text("utf-8"))
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_the_readme_claims_only_the_pythons_that_are_tested():
    [tested] = re.findall(r"^PYTHONS \?= (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    [claim] = re.findall(
        r"^- It is tested on .*\n(?:  .*\n)*", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert set(re.findall(r"3\.\d+", claim)) == set(re.findall(r"3\.\d+", tested))
