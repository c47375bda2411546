"""The rules that hold the package's shape."""

import ast
import collections
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["compiler_core", "callbacks", "ipukeras", "applications"]
# From the bottom up. "the step" is the loose files, and "" is the exported interface.
CORE = ["utils", "kernels", "introspection", "padding", "logits", "the step", "jit", "cuda"]
CORE += ["memory", "pipeline", "runners", "distributed", ""]
LIBRARIES = {"transformers", "peft", "timm", "keras", "torchvision", "torchmetrics", "datasets"}
LIBRARIES |= {"diffusers", "bitsandbytes", "accelerate", "huggingface", "hf", "pandas"}


def sources(layer):
    return sorted((ROOT / layer).rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["ipukeras", *parts[parts[0] == "ipukeras" :]]).removesuffix(".__init__")


def handed_on(package):
    """The names that the `__init__.py` in that folder imports and does not use itself."""
    path = ROOT / package / "__init__.py"
    nodes = ast.walk(ast.parse(path.read_text()))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return {name.rpartition(".")[2] for name in imports(path)} - used


@pytest.fixture(scope="module")
def graph():
    """Our modules, each with those that it imports: in functions and for annotations too."""
    paths = {module_name(path): path for layer in LAYERS for path in sources(layer)}
    del paths["ipukeras"]  # it only hands out the public names, lazily
    exported = {f"ipukeras.compiler_core.{name}" for name in handed_on("compiler_core")}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for imported in imports(path):
            is_module = imported in paths and not (height(name)[0] and imported in exported)
            found[name].add(imported if is_module else imported.rpartition(".")[0])
    return {name: others & paths.keys() - {name} for name, others in found.items()}


def height(name):
    """The layer, and within the core the folder."""
    _, layer, folder, *_ = [*name.split("."), "", ""]
    if layer != "compiler_core":
        return LAYERS.index(layer if layer in LAYERS else "ipukeras"), 0
    return 0, CORE.index(folder if folder in CORE else "the step")


def upward_imports(graph):
    return [(a, b) for a, others in graph.items() for b in others if height(b) > height(a)]


def imports_of_the_cores_insides(graph):
    return [
        (name, other)
        for name, others in graph.items()
        for other in others
        if height(name)[0] > 0 and other.startswith("ipukeras.compiler_core.")
    ]


def circles(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def circles_of_folders(graph):
    """In any one folder, each subfolder counts as a whole, and each loose file alone."""
    edges = collections.defaultdict(set)
    for name, others in graph.items():
        for other in others:
            ours, theirs = [*name.split("."), "__init__"], [*other.split("."), "__init__"]
            at = [a == b for a, b in zip(ours, theirs, strict=False)].index(False) + 1
            edges[".".join(ours[:at])].add(".".join(theirs[:at]))
    return circles(edges)


@pytest.mark.parametrize(
    ("faults", "importer", "imported"),
    [
        (upward_imports, "compiler_core.step", "compiler_core.jit.policy"),
        (upward_imports, "callbacks.history", "model"),
        (imports_of_the_cores_insides, "model", "compiler_core.step"),
        (circles, "saving.archives", "model"),
        (circles_of_folders, "splitting.seam", "engine.interrupts"),
        (circles_of_folders, "inspection.facts", "scoring.statistics"),
    ],
)
def test_the_imports_keep_a_rule_that_one_more_would_break(graph, faults, importer, imported):
    assert faults(graph) == []
    importer = f"ipukeras.{importer}"
    assert faults({**graph, importer: graph[importer] | {f"ipukeras.{imported}"}})


def test_the_front_ends_use_all_that_the_core_exports_and_no_more():
    prefix = "ipukeras.compiler_core."
    used = {
        name.removeprefix(prefix)
        for layer in LAYERS[1:]
        for path in sources(layer)
        for name in imports(path)
        if name.startswith(prefix)
    }
    assert used == handed_on("compiler_core")


def libraries_named(source):
    """In imports, identifiers and strings that are no prose. Comments may name any."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        texts = [getattr(node, name, None) for name in ("id", "attr", "name", "module", "arg")]
        texts += [node.value] if isinstance(node, ast.Constant) else []
        for text in (each for each in texts if isinstance(each, str) and " " not in each):
            spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
            found.update(re.findall(r"[a-z]+", spaced))
    return found & LIBRARIES


def test_only_integrations_and_applications_name_other_libraries():
    general = [
        path for layer in LAYERS[:3] for path in sources(layer) if "integrations" not in path.parts
    ]
    found = {path.name: libraries_named(path.read_text()) for path in general}
    # torch's own `ConcatDataset` has an attribute of that name.
    assert {name: each for name, each in found.items() if each} == {"sources.py": {"datasets"}}


@pytest.mark.parametrize(
    "source",
    [
        "import timm",
        "is_keras = 1",
        "x.startswith('transformers.')",
        "class PeftLike: ...",
        "a._hf",
    ],
)
def test_a_librarys_name_is_noticed(source):
    assert libraries_named(source)
    assert not libraries_named(f"print('As in a sentence, timm.')  # {source}")


def test_the_adapters_hand_on_only_what_is_used():
    texts = [path.read_text() for layer in LAYERS[1:] for path in sources(layer)]
    used = set(re.findall(r"integrations(?:\.| import )(\w+)", "".join(texts)))
    assert handed_on("ipukeras/integrations") <= used


def test_no_error_is_swallowed_without_a_trace():
    """A handler for every error must raise, log, or hand the error to something else."""
    silent = []
    for path in (path for layer in LAYERS for path in sources(layer)):
        silent += [path.name] * bool(re.search(r"suppress\((Base)?Exception", path.read_text()))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ExceptHandler) and not node.name:
                is_broad = node.type is None or ast.unparse(node.type).endswith("Exception")
                if is_broad and not re.search(r"\braise\b|exc_info|format_exc", ast.unparse(node)):
                    silent.append(f"{path.name}:{node.lineno}")
    assert silent == []


@pytest.mark.parametrize("folder", ["compiler_core", "ipukeras", "ipukeras/poptorch"])
def test_a_folder_has_few_loose_files(folder):
    assert 0 < len(list((ROOT / folder).glob("*.py"))) <= 14


def test_private_torch_names_stay_in_their_modules():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = {
        path.name
        for layer in LAYERS
        for path in sources(layer)
        if private.search(path.read_text()) or any(map(private.search, imports(path)))
    }
    # The last reads them in files.
    assert users == {"torch_private.py", "cuda_private.py", "dynamo.py", "pickling.py"}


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
