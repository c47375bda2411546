"""Writes docs/api.md from the docstrings: `python docs/site/api.py`."""

import inspect
import operator
import re
import textwrap
from pathlib import Path
from typing import Any

import ipukeras as ik

PAGE = Path(__file__).parents[1] / "api.md"
INTRODUCTION = """# API reference

The names on this page are public, and so are the [PopTorch](poptorch.md) and [PopART](popart.md)
interfaces and [the command](reference/command.md). Everything else may change between releases.
The page is made from the docstrings, so `help(model.fit)` says the same. The examples start from:

```python
import torch
import transformers
from torch import nn

import ipukeras as ik
from ipukeras.applications import Bert, ImageClassifier, ResNet, YOLOv4P5

x, y = torch.randn(64, 4), torch.randint(3, (64,))
```
"""
# Each class, with the methods that are described under it.
METHODS = {
    "Model": """compile fit evaluate predict generate train_on_batch test_on_batch predict_on_batch
        freeze unfreeze summary plan save save_weights load_weights save_pretrained export
        train_step test_step predict_step compute_loss compute_metrics minimize""",
    "callbacks.History": "plot",
    "schedules.CosineDecay": "over",
    "applications.ImageClassifier": "classes_in load_data classify",
    "applications.Bert": """read load_data classify tag answer fill_masks fit_targets schedule
        configure""",
    "applications.YOLOv4P5": """classes_in load_data fit_anchors detect preview_callback
        optimize_for_inference non_max_suppression""",
}


def public_names() -> list[str]:
    names = ["Model", "load_model", "log", "set_random_seed"]
    for module in ("callbacks", "schedules", "optimizers", "applications"):
        names += [f"{module}.{name}" for name in getattr(ik, module).__all__]
    return [
        each
        for name in names
        for each in (name, *(f"{name}.{method}" for method in METHODS.get(name, "").split()))
    ]


def parameters(name: str) -> list[inspect.Parameter]:
    found = inspect.signature(operator.attrgetter(name)(ik)).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def sections(name: str) -> dict[str, Any]:
    """The text, and what stands under Args, Returns and Example."""
    docstring = inspect.getdoc(operator.attrgetter(name)(ik)) or ""
    text, *parts = re.split(r"(?m)^(Args|Returns|Example):\n", docstring)
    found: dict[str, Any] = {"text": text.strip()}
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        found[title] = textwrap.dedent(body).strip()
    arguments = re.sub(r"\n +", " ", found.get("Args", "")).splitlines()
    return found | {"Args": dict(line.split(": ", 1) for line in arguments)}


def entry(name: str) -> str:
    found, is_method = sections(name), name.rpartition(".")[0] in METHODS
    title = name.split(".", name.count(".") - 1)[-1] if is_method else f"ik.{name}"
    signature = f"{title}{inspect.Signature(parameters(name))}"
    parts = [
        f"{'###' if is_method else '##'} {title}",
        f"```text\n{textwrap.fill(signature, 96, subsequent_indent='    ')}\n```",
        found["text"],
        "\n".join(f"- `{key}`: {meaning}" for key, meaning in found["Args"].items()),
        f"Returns: {found['Returns']}" if "Returns" in found else "",
        "<!-- needs: the model hub -->" if name.startswith("applications") else "",
        f"```python\n{found['Example']}\n```",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def page() -> str:
    return "\n".join([INTRODUCTION, *map(entry, public_names())])


if __name__ == "__main__":
    PAGE.write_text(page())
