"""The manual as a whole: its length, its links, its commands and its names."""

import re

import sweeps
import trainables
from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "results" / "README.md", *sorted(DOCS.rglob("*.md"))]
USERS_PAGES = [
    ROOT / "README.md",
    *(
        page
        for page in DOCS.rglob("*.md")
        if page.parent != DOCS / "tasks" and page.name not in ("architecture.md", "figures.md")
    ),
]


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the repository, as the file that it leads to and its anchor."""
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_the_users_pages_have_at_most_twenty_thousand_words():
    assert sum(len(read(page).split()) for page in USERS_PAGES) <= 20_000


def test_every_link_leads_to_its_file_and_heading():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    reached = {target for index in (ROOT / "README.md", DOCS / "tasks" / "README.md") for target, _ in links(index)}
    assert set(DOCS.rglob("*.md")) - reached == set()


def test_every_page_that_the_code_names_exists():
    sources = [file for package in ("sweeps", "trainables", "benchmarks") for file in (ROOT / package).rglob("*.py")]
    named = {name for file in sources for name in re.findall(r"\bdocs/[\w/]+\.md", read(file))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_commands_have_one_spelling():
    pages = [*USERS_PAGES, *(DOCS / "tasks").glob("*.md")]
    assert [page.name for page in pages if re.search(r"-m sweeps\.|\bspace=", read(page))] == []


def test_every_public_name_is_documented():
    words = {word for page in USERS_PAGES for word in re.findall(r"\w+", read(page))}
    assert {*sweeps.__all__, *trainables.__all__} - words == set()
