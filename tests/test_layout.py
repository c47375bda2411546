"""The rules that hold the package's shape."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["compiler_core", "callbacks", "ipukeras", "applications"]


def sources(layer):
    return sorted((ROOT / layer).rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    second = [*name.split("."), ""][1]
    return LAYERS.index(second if second in LAYERS else "ipukeras")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_down(layer):
    upward = [
        (path.name, name)
        for path in sources(layer)
        if path != ROOT / "ipukeras/__init__.py"
        for name in imports(path)
        if name.startswith("ipukeras") and layer_of(name) > LAYERS.index(layer)
    ]
    assert upward == []


def test_private_torch_names_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = {
        path.name
        for layer in LAYERS
        for path in sources(layer)
        if private.search(path.read_text()) or any(map(private.search, imports(path)))
    }
    assert users == {"torch_private.py"}


def test_importing_loads_no_heavy_library_but_torch():
    heavy = {"torchvision", "transformers", "tensorboard", "torchmetrics", "pycocotools", "onnx"}
    script = (
        "import sys, ipukeras as ik; ik.Model, ik.callbacks, ik.load_model; print(*sys.modules)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert heavy & set(run.stdout.split()) == set()
    assert "torch" in run.stdout.split()


def test_the_quickstart_learns_the_digits(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert float(capsys.readouterr().out.split()[-1]) >= 0.97
