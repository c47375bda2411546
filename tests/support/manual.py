"""Runs the Python examples of a page, in one namespace and in a folder of their own."""

import re
import sys
import types

from tests.applications.bert import samples as texts
from tests.applications.resnet import samples as pictures
from tests.applications.yolo.datasets import random_photos, write_voc

BLOCK = re.compile(r"(<!-- needs: [^\n]*-->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(text, name):
    """Code objects, and whether each runs without the hub. Tracebacks give the page's own lines."""
    for match in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(2))
        yield compile(padding + match[2], name, "exec"), match[1] is None


def write_users_files(folder):
    """What the examples read, those of released manuals too."""
    pictures.write_classes(folder / "flowers", 3)
    pictures.picture(pictures.COLOURS["red"]).save(folder / "rose.jpg")
    texts.write_table(folder / "train.csv", 30)
    write_voc(folder / "bccd", train=random_photos(4, 0), val=random_photos(1, 1))


def run_examples(text, name, folder, monkeypatch, hub_model):
    monkeypatch.chdir(folder)
    write_users_files(folder)
    namespace = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", namespace)
    found = list(examples(text, name))
    assert len(found) == text.count("```python")
    for code, is_offline in found:
        if not is_offline:
            hub_model("timm/resnet18.a1_in1k")
        exec(code, vars(namespace))
