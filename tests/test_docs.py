"""Runs the Python examples of each page, in one namespace and in a folder of their own."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

import ipukeras as ik
from tests.applications.bert import samples as texts
from tests.applications.resnet import samples as pictures
from tests.applications.yolo.datasets import random_photos, write_voc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- needs: [^\n]*-->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    """Code objects, and whether each runs without the hub. Tracebacks give the page's own lines."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(2))
        yield compile(padding + match[2], str(page), "exec"), match[1] is None


def write_users_files(folder):
    """What the examples read."""
    pictures.write_classes(folder / "flowers", 3)
    pictures.picture(pictures.COLOURS["red"]).save(folder / "rose.jpg")
    texts.write_table(folder / "train.csv", 30)
    write_voc(folder / "bccd", train=random_photos(4, 0), val=random_photos(1, 1))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, hub_model):
    monkeypatch.chdir(tmp_path)
    write_users_files(tmp_path)
    namespace = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", namespace)
    found = list(examples(page))
    assert len(found) == page.read_text().count("```python")
    for code, is_offline in found:
        if not is_offline:
            hub_model("timm/resnet18.a1_in1k")
        exec(code, vars(namespace))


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


def test_the_guides_stay_short():
    apart = {"api.md", "poptorch.md", "popart.md", "migrating.md"}
    guides = [page for page in (ROOT / "docs").glob("*.md") if page.name not in apart]
    assert sum(len(re.findall(r"\S*\w\S*", page.read_text())) for page in guides) < 15_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
