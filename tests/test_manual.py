"""The manual's figures are those of the raw results, and its links and paths lead somewhere."""

import re

import pytest
import report
from stored import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_no_figure_was_changed_by_hand(page):
    assert "<!-- results" in page.read_text()
    assert page.read_text() == report.filled(page), "run benchmarks/report.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:autotp|passes|triton_kernels|tests|benchmarks)/[\w/.-]+)`", page.read_text()):
        assert (ROOT / path).exists(), path
