"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import re
import runpy

import pytest

from lowerdeck import registry
from lowerdeck.suite import support_tables
from toolkit import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A backend's page needs that backend, so its own tests run it.
GENERAL = [page for page in PAGES if page.parent.name not in ("backends", "support")]


@pytest.mark.parametrize(
    "page",
    # The tutorial downloads its model.
    [pytest.param(x, marks=[pytest.mark.slow] * (x.stem == "tutorial")) for x in GENERAL],
    ids=lambda page: page.name,
)
@pytest.mark.defaults
def test_examples_run(page, run_page):
    run_page(page)


def test_generated_pages_are_current(capsys):
    runpy.run_path(str(ROOT / "scripts" / "api_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert support_tables.canonical_ops() == (ROOT / "docs/support/canonical.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


def test_readme_names_every_target_and_page():
    readme = PAGES[0].read_text("utf-8")
    assert all(f"`{name}`" in readme for each in registry.backends() for name in each.targets)
    pages = (page for page in PAGES[1:] if page.parent.name != "support")
    assert all(f"({page.relative_to(ROOT)})" in readme for page in pages)
