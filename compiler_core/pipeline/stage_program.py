"""A stage's share of a traced step, as plain data that a worker runs without the module."""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.utils.tensor_layout import TensorLayout

Values = dict[str, Any]


class Name(str):
    """Stands for a value among an instruction's arguments."""


class Instruction(NamedTuple):
    name: str
    operator: str  # such as "aten.add.Tensor", or "getitem"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spent: tuple[str, ...]  # values that nothing needs afterwards


# Half of a trace is views, and as methods they cost less than the operators do.
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "aten.reshape.default": Tensor.reshape,
    "aten.t.default": Tensor.t,
    "aten.transpose.int": Tensor.transpose,
    "aten.permute.default": Tensor.permute,
    "aten.expand.default": Tensor.expand,
}


@functools.cache
def find_operator(name: str) -> Callable[..., Any]:
    if name in _SHORTCUTS:
        return _SHORTCUTS[name]
    library, function, overload = name.split(".")
    if not hasattr(getattr(torch.ops, library), function):
        try:
            importlib.import_module(library)  # as torchvision does, it may register them
        except ImportError:
            raise ValueError(
                f"pipeline: a worker cannot find the operator {library}::{function}. Define it in "
                f"a module named {library}, or keep it in the first stage of a single replica."
            ) from None
    return getattr(getattr(getattr(torch.ops, library), function), overload)


def as_function(instructions: list[Instruction]) -> Callable[[Values], None]:
    """Returns a function that adds the outputs to the values, and removes those that are spent.

    It is written out as Python, which spares a walk through the arguments at every call.
    """
    objects: dict[str, Any] = {}

    def text(item: Any) -> str:
        if type(item) is Name:
            return f"values[{item!r}]"
        if type(item) is list:
            return f"[{', '.join(map(text, item))}]"
        objects[name := f"object_{len(objects)}"] = item
        return name

    lines = ["def run(values):", "pass"]
    for name, operator_name, args, kwargs, spent in instructions:
        given = [*map(text, args), *(f"**{{{key!r}: {text(kwargs[key])}}}" for key in kwargs)]
        lines.append(f"values[{name!r}] = {text(find_operator(operator_name))}({', '.join(given)})")
        lines += [f"del values[{each!r}]" for each in spent]
    exec(compile("\n    ".join(lines), "<stage>", "exec"), objects)
    return objects["run"]


@dataclasses.dataclass
class Piece:
    """One pass of one stage. It receives values, computes others, and sends some on."""

    inputs: dict[str, TensorLayout]  # what the instructions read
    instructions: list[Instruction]
    outputs: list[str]  # what they leave
    lasting: set[str]  # all that is needed afterwards, whether made here or passed through
    receives: dict[str, TensorLayout] = dataclasses.field(default_factory=dict)
    sends: dict[str, TensorLayout] = dataclasses.field(default_factory=dict)


class Term(NamedTuple):
    """Part of the gradient of a weight. With `rows`, it is for those rows of a table."""

    weight: int
    value: str
    rows: str | None = None
    ignored_row: int = -1


@dataclasses.dataclass
class StageProgram:
    """Where the values of a stage come from, and what becomes of them."""

    # Forward and, to train, backward. A third holds what can wait until the second has sent.
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    held: dict[str, int] = dataclasses.field(default_factory=dict)  # weights and buffers, by index
    constants: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    batch: dict[str, int] = dataclasses.field(default_factory=dict)  # by position; first stage only
    numbers: dict[str, int] = dataclasses.field(default_factory=dict)  # denominators, loss scale
    key: str | None = None  # of the random numbers
    in_range: str | None = None
    loss: str | None = None
    sums: dict[str, str | float] = dataclasses.field(default_factory=dict)
    outputs: dict[int, str] = dataclasses.field(default_factory=dict)  # by position
    terms: list[Term] = dataclasses.field(default_factory=list)
