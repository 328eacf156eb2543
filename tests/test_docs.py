"""The manual's links resolve, and the source files that it names exist."""

import re

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", read_prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(link)
    assert not broken_links


@each_page
def test_named_source_files_exist(page):
    """A page may leave out the start of a path, as in `prediction/segment.py` or `step.py`."""
    directories = ("cpn", "benchmarks", "tests", "environments", "slurm")
    files = [*ROOT.glob("*.py"), *(path for directory in directories for path in (ROOT / directory).rglob("*.*"))]
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for path in files]
    mentioned_paths = set(re.findall(r"[\w/]+\.(?:py|sh|sbatch)\b", page.read_text()))
    assert not [name for name in sorted(mentioned_paths) if not any(path.endswith(f"/{name}") for path in paths)]
