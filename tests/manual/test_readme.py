"""The README's examples, and the links of the whole manual."""

import re

import pytest

from tests.manual.pages import PAGES, fenced, stack_keys
from tests.support.project import ROOT
from tpu_pools.spec.stack import parse_stack_config

README = (ROOT / "README.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_stack_file_is_valid():
    [example] = (text for language, text in fenced(ROOT / "README.md") if language == "yaml")
    spec, _ = parse_stack_config(stack_keys(example))
    assert sorted(spec.sets) == ["pretrain", "sweeps"]


def test_every_page_is_listed():
    pages = (page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md"))
    assert [page for page in pages if f"({page})" not in README] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
