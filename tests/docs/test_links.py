"""Checks that whatever the manual points to exists, and that whatever points to the manual finds it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = ("runtime", "devices", "actors", "learners", "deploy", "midstride", "examples", "benchmarks")


def name(page):
    return str(page.relative_to(ROOT))


def prose(page):
    """The page without its code blocks, in which `#` begins a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Each relative link, as the file that it names and its anchor."""
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)" ]+)', prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_named_source_paths_exist(page):
    folders = "|".join([*SOURCES, "tests", "docs"])
    named = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.-]*[\w/]", page.read_text(encoding="utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_pages_cited_in_the_source_exist():
    files = [file for folder in SOURCES for file in (ROOT / folder).rglob("*.*") if file.suffix in (".py", ".toml")]
    cited = {path for file in files for path in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert cited
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_every_page_is_listed_in_a_readme():
    listed = {file for index in (ROOT / "README.md", ROOT / "docs/results/README.md") for file, _ in links(index)}
    assert [page for page in (ROOT / "docs").rglob("*.md") if page.resolve() not in listed] == []
