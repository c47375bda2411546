"""PopTorch's stage and recomputation marks in a module, as options of `compile`."""

import glob
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from ipukeras.compiler_core import Objective, Runner, marks, trees
from ipukeras.inspection.trial import on_copy

_FRONT_END = "ipukeras.poptorch"


def _is_poptorchs(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.startswith(_FRONT_END)
    owner = value if isinstance(value, (type, types.FunctionType)) else type(value)
    return str(owner.__module__).startswith(_FRONT_END)


def _functions(module: nn.Module) -> Iterator[types.FunctionType]:
    """The methods of its classes, and the functions in its attributes, such as hooks."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    values = [value for kind in kinds for value in vars(kind).values()]
    for layer in module.modules():
        for value in vars(layer).values():
            values += value.values() if isinstance(value, dict) else [value]
    return (value for value in values if isinstance(value, types.FunctionType))


def may_have_marks(module: nn.Module) -> bool:
    """Marks inside `forward` show only in an extra pass, which other modules are spared."""
    if _FRONT_END not in sys.modules:
        return False
    if any(marks.stage_mark(layer) or _is_poptorchs(layer) for layer in module.modules()):
        return True
    scopes = {id(function.__globals__): function.__globals__ for function in _functions(module)}
    return any(_is_poptorchs(value) for scope in scopes.values() for value in list(scope.values()))


def observe(runner: Runner, objective: Objective, batch: Any) -> dict[str, Any]:
    """Returns `pipeline` and `recompute` as the marks in a copy's forward pass give them."""

    def marks_of(copy: Objective, rows: Any) -> marks.ObservedMarks:
        return marks.observe_marks(copy.module, lambda: copy(rows, copy.denominators(rows)))

    two_rows = trees.take_rows(batch, 0, 2)  # batch norm refuses one
    found = on_copy(runner, objective, two_rows, marks_of)
    return {"pipeline": found.stages, "recompute": tuple(map(glob.escape, found.recompute))}
