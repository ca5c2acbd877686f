"""The manual's code blocks run and print what they promise, and its links lead somewhere."""

import os
import re
import signal
import subprocess
import sysconfig
import tomllib
from contextlib import suppress

import pytest
from support import ROOT, run_python
from trial import free_ports

import secagg

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# A Python block that begins with a file's name is for the reader to save, and not to run.
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def each_of(pages, long=()):
    cases = (pytest.param(x, marks=[pytest.mark.long] * (x.name in long)) for x in pages)
    return pytest.mark.parametrize("page", list(cases), ids=lambda x: str(x.relative_to(ROOT)))


def having(language, long=()):
    return each_of([page for page in PAGES if blocks(page, language)], long)


def save_files(page, folder):
    for block in blocks(page, "python"):
        if named := FILE_NAME.match(block):
            (folder / named[1]).write_text(block, "utf-8")


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@having("python")
@pytest.mark.system
def test_python_blocks(page, tmp_path):
    save_files(page, tmp_path)
    program = "\n".join(block for block in blocks(page, "python") if not FILE_NAME.match(block))
    printed = run_python(
        "-W",
        "error::UserWarning",
        "-c",
        program,
        cwd=tmp_path,
        env={"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples")])},
    )
    lines = iter(printed.stdout.splitlines())
    for promised in re.findall(r"^ *print\(.*\)  # prints (.*)$", program, re.MULTILINE):
        assert promised in lines, printed.stdout  # the iterator checks their order too


@having("sh", long=["deployment.md", "nngp.md", "plans.md", "study.md"])
@pytest.mark.system
def test_shell_blocks(page, tmp_path):
    """Make only says what it would do, and pip is left to test_install.py."""
    script = re.sub(r"(?m)^pip install .*$", "", "\n".join(blocks(page, "sh")))
    script = script.replace("8470", str(*free_ports(1)))
    save_files(page, tmp_path)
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
        assert isinstance(names["strategy"], names["FedAvg"])
        assert isinstance(names["strategy"], names.get("Secure", ())) == (side == "+")


@each_of(PAGES)
def test_every_block_is_of_a_kind_that_a_test_runs_or_is_text(page):
    assert set(re.findall(r"^```(.*)$", page.read_text("utf-8"), re.MULTILINE)[::2]) <= {
        "python",
        "sh",
        "diff",
        "text",
        "nginx",  # by the tests of proxies
        "ini",  # by tests/cli/test_manual.py
    }


@each_of(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_of(PAGES)
def test_the_files_that_a_page_cites_exist(page):
    folders = "tests|examples|benchmarks|protocols|secagg|docs"
    cited = re.findall(rf"`(?:python )?((?:{folders})/[\w/.-]*)", page.read_text("utf-8"))
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_extras_that_the_manual_installs_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    named = ",".join(re.findall(r'pip install "\.\[(.*?)\]"', manual)).split(",")
    assert set(named) <= set(project["optional-dependencies"])


def test_the_readme_claims_only_the_pythons_that_are_tested():
    [tested] = re.findall(r"^PYTHONS \?= (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    [claim] = re.findall(
        r"^- It is tested on .*\n(?:  .*\n)*", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert set(re.findall(r"3\.\d+", claim)) == set(re.findall(r"3\.\d+", tested))
