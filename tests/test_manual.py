"""The manual's figures are those of the raw results, its reference is current, and its links lead somewhere."""

import re
import runpy
import tomllib

import pytest
import report
from stored import ROOT

import autotp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_no_figure_was_changed_by_hand(page):
    assert "<!-- results" in page.read_text()
    assert page.read_text() == report.filled(page), "run benchmarks/report.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    named = re.findall(r'<a id="([^"]+)">', page.read_text())
    return set(named) | {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:autotp|passes|triton_kernels|tests|benchmarks)/[\w/.-]+)`", page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text() == script["text"](), "run make reference"


def test_the_version_is_written_once():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "autotp.__version__"}
    assert re.match(r"\d+\.\d+\.\d+", autotp.__version__)
