"""Runs the Python examples of each page, in one namespace and in a folder of their own."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs: [^\n]*-->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    """Code objects, and whether each can run here. Tracebacks give the page's own lines."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(2))
        yield compile(padding + match[2], str(page), "exec"), match[1] is None


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", namespace)
    found = list(examples(page))
    assert len(found) == page.read_text().count("```python")
    for code, can_run in found:
        if can_run:
            exec(code, vars(namespace))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
