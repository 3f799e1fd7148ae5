"""The manual's links and paths lead somewhere. tests/manual runs what it shows."""

import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


ARCHITECTURE = (PROJECT / "docs/architecture.md").read_text()
FOLDER_ROWS = re.findall(r"(?m)^\| `((?:broker|adapters|gateway)[\w/]*)` \| (.*) \|$", ARCHITECTURE)


def test_the_architecture_has_a_line_for_each_folder():
    packages = [each for root in ("broker", "adapters", "gateway") for each in (PROJECT / root).rglob("__init__.py")]
    assert sorted(folder for folder, _ in FOLDER_ROWS) == sorted(str(p.parent.relative_to(PROJECT)) for p in packages)


def test_the_files_in_a_folders_line_are_in_that_folder():
    named = [f"{folder}/{name}" for folder, job in FOLDER_ROWS for name in re.findall(r"`([\w/]+\.(?:py|js))`", job)]
    assert named and [path for path in named if not (PROJECT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_in_the_source_exist(page):
    paths = re.findall(r"(?<![\w/$.])(?:broker|adapters|gateway|tests)/[\w/]+(?:\.py)?", page.read_text())
    assert [path for path in paths if not re.search("[A-Z]", path) and not (PROJECT / path).exists()] == []
