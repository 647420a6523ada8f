"""What the docs point at exists."""

import re

import pytest

from tests.docs.pages import PAGES, README, ROOT, blocks, inline_code, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    """Those within the repository, as (file, anchor)."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `up`'s end\n[a](#the-ups-end) [b](page.md#start) ![c](gone.png)\n")
    assert broken_links(page) == [("page.md", "start"), ("gone.png", "")]


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(README)} == set()


@each_page
def test_the_named_source_files_and_make_targets_exist(page):
    code = "\n".join([*inline_code(page), *(block.text for block in blocks(page, "sh"))])
    paths = re.findall(r"(?<!\S)(?:benchmarks|daskstack|examples|tests)/\S*(?:\.py|/)(?!\S)", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"^make ([\w-]+)", code, re.M)) - set(targets) == set()
