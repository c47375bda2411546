"""The manual's examples run, its API page is current, and its links lead somewhere."""

import re
import runpy
import types
from pathlib import Path

import pytest

import ipukeras as ik
from tests.support.manual import run_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, hub_model):
    run_examples(page.read_text(), str(page), tmp_path, monkeypatch, hub_model)


def test_no_page_holds_an_unfinished_merge():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    assert not [p.name for p in pages if re.search(r"^(<{7}|>{7}) ", p.read_text(), re.MULTILINE)]


def test_the_api_page_is_current_and_explains_every_argument():
    api = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/site/api.py")))
    for name in api.public_names():
        assert list(api.sections(name)["Args"]) == [each.name for each in api.parameters(name)], (
            name
        )
    methods = {
        name for name in dir(ik.Model) if name[0] != "_" and callable(getattr(ik.Model, name))
    }
    assert methods == set(api.METHODS["Model"].split())
    assert api.PAGE.read_text() == api.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
