"""The manual's links and the tests that it cites exist."""

import re

import pytest

from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_each_fault_cites_a_real_test():
    cited = []
    for row in (ROOT / "docs" / "faults.md").read_text().splitlines():
        for job, cell in zip(("decode", "serve", "generate"), row.split("|")[3:], strict=False):
            for file, words in re.findall(r"`(test_\w+)`: ([^;]*)", cell):
                cited += [(job, file, word) for word in re.findall(r"`(\w+)`", words)]
    assert len(cited) > 30
    for job, file, word in cited:
        (path,) = (ROOT / "tests" / "runner" / job).rglob(f"{file}.py")
        source = path.read_text()
        assert re.search(rf"^def test\w*{word}", source, re.M), f"{job}/{file}: {word}"
