"""The specification and the source cite each other, and the pages beside it have sound links."""

import re

import pytest
from replaying import SPECIFICATION, checks

PROTOCOLS = SPECIFICATION.parent
SOURCES = sorted((PROTOCOLS.parent / "secagg").rglob("*.py"))
PAGES = sorted(PROTOCOLS.glob("*.md"))
LABEL = r"(?<![\w\])])\[([A-Z]\d{1,2})\]"  # and not a subscript


def cited(pattern, paths):
    return {found for path in paths for found in re.findall(pattern, path.read_text("utf-8"))}


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_source_cites_every_check():
    assert sorted(checks().keys() - cited(LABEL, SOURCES)) == []


def test_every_label_that_is_cited_exists():
    paths = [*SOURCES, *PAGES, *PROTOCOLS.rglob("*.py")]
    assert sorted(cited(LABEL, paths) - checks().keys()) == []


def test_every_section_that_the_source_cites_exists():
    sections = set(re.findall(r"^## (\d+)\.", SPECIFICATION.read_text("utf-8"), re.MULTILINE))
    assert set() < cited(r"§(\d+)", SOURCES) <= sections


def test_every_page_that_the_source_cites_exists():
    assert cited(r"protocols/([\w-]+\.md)", SOURCES) <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in cited(r"\]\((?!http)([^)#]*)#?([^)]*)\)", [page]):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
