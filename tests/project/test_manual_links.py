"""Every link in the manual, and every page that the code or a config names, leads somewhere."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MARKDOWN = MarkdownIt().enable("table")


def links(page: Path) -> Iterator[str]:
    for block in MARKDOWN.parse(page.read_text("utf-8")):
        for token in block.children or ():
            if target := token.attrGet("href") or token.attrGet("src"):
                yield str(target)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to the page's headings."""
    tokens = MARKDOWN.parse(page.read_text("utf-8"))
    headings = [tokens[k + 1].content for k, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


def test_a_link_resolves_only_to_a_file_and_a_heading_that_exist(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `map`'s rows\n\n```sh\n# comment\n```\n\n"
        "[a](#the-maps-rows) [b](page.md) [c](#comment) [d](page.md#other) ![e](gone.png)"
    )
    assert [resolves(link, page) for link in links(page)] == [True, True, False, False, False]


def test_the_links_in_the_manual_resolve():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
    found = [(page, link) for page in pages for link in links(page)]
    assert found
    assert [f"{page.name}: {link}" for page, link in found if not resolves(link, page)] == []


def test_the_pages_that_the_code_and_the_configs_name_exist():
    files = [ROOT / "config.yaml", *ROOT.glob("profiles/**/*.yaml")]
    files += [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.j2")]
    named = re.compile(r"docs/[\w/-]+\.md(?:#[\w-]+)?")
    found = [(file, link) for file in files for link in named.findall(file.read_text("utf-8"))]
    assert found
    readme = ROOT / "README.md"
    assert [f"{file}: {link}" for file, link in found if not resolves(link, readme)] == []
