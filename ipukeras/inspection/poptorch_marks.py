"""PopTorch's stage and recomputation marks in a module, as options of `compile`."""

import glob
import sys
import types
from typing import Any

from torch import nn

from ipukeras.compiler_core import Objective, Runner, WideReach, marks, trees
from ipukeras.inspection.trial import on_copy

_FRONT_END = "ipukeras.poptorch"


def _home(value: Any) -> str:
    """Returns the name of the Python module whose code it is."""
    if isinstance(value, types.FunctionType):  # a decorator takes on its function's `__module__`
        return str(value.__globals__.get("__name__"))
    owner = value if isinstance(value, type) else type(value)
    return value.__name__ if isinstance(value, types.ModuleType) else str(owner.__module__)


def may_have_marks(module: nn.Module) -> bool:
    """Marks inside `forward` show only in an extra pass, which other modules are spared."""
    if _FRONT_END not in sys.modules:
        return False
    found = WideReach(module)
    met = *found.code, *found.instances, *(binding.get() for binding in found.bindings)
    has_stages = any(map(marks.stage_mark, module.modules()))
    return has_stages or any(_home(each).startswith(_FRONT_END) for each in met)


def observe(runner: Runner, objective: Objective, batch: Any) -> dict[str, Any]:
    """Returns `pipeline` and `recompute` as the marks in a copy's forward pass give them."""

    def marks_of(copy: Objective, rows: Any) -> marks.ObservedMarks:
        return marks.observe_marks(copy.module, lambda: copy(rows, copy.denominators(rows)))

    two_rows = trees.take_rows(batch, 0, 2)  # batch norm refuses one
    found = on_copy(runner, objective, two_rows, marks_of)
    return {"pipeline": found.stages, "recompute": tuple(map(glob.escape, found.recompute))}
