"""Every relative link in a Markdown file leads to a file, and to a heading if it names one."""

import collections
import functools
import re
from urllib.parse import unquote, urlsplit

import pytest

from support.harness import ROOT
from support.manual import tokens

FOLDERS = [path for path in ROOT.iterdir() if path.name != "target" and path.name[0] != "."]
FILES = sorted([*ROOT.glob("*.md"), *(file for path in FOLDERS for file in path.glob("**/*.md"))])


@functools.cache
def anchors(page):
    """The names that GitHub gives to the page's headings."""
    found, seen, parsed = set(), collections.Counter(), tokens(page)
    for opening, inline in zip(parsed, parsed[1:], strict=False):
        if opening.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def broken_links(page):
    children = [child for token in tokens(page) for child in token.children or []]
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in children)):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        if not target.exists() or url.fragment and unquote(url.fragment) not in anchors(target):
            yield link


@pytest.mark.parametrize("page", FILES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    good = "[a](#the---x-option) [b](a.md#the---x-option-1) [c](https://example.org/#x)"
    table = "| x |\n|---|\n| [d](b.md) ![e](c.png) [f](a.md#x) |"
    page.write_text(f"# The `--x` option\n## The --x option?\n{good}\n\n{table}\n")
    assert list(broken_links(page)) == ["b.md", "c.png", "a.md#x"]
