"""The README's examples, and the links of the whole manual."""

import re

import pytest
import yaml

from tests.support.project import ROOT
from tests.support.specs import fixed
from tpu_pools.spec.stack import parse_stack_config

README = (ROOT / "README.md").read_text()
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def example(language):
    [text] = re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)
    return text


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_stack_file_is_valid():
    config = yaml.safe_load(example("yaml"))["config"]
    spec, _ = parse_stack_config({k.removeprefix("tpu-pools:"): v for k, v in config.items()})
    assert sorted(spec.sets) == ["pretrain", "sweeps"]


def test_the_scheduler_leases_two_slices(fleet, capsys):
    fleet.up({"sweeps": fixed(2)}, fleet="prod")
    exec(example("python"), {"cluster": fleet.sandbox.cluster})
    assert capsys.readouterr().out.startswith(str(sorted(fleet.pools())))


def test_every_page_is_listed():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
