"""The objective of `minimize`: a function of the user's own, which returns a loss."""

import functools
import hashlib
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ipukeras.compiler_core import reach
from ipukeras.data import Batch
from ipukeras.scoring import losses
from ipukeras.scoring.heads import Head
from ipukeras.scoring.objectives import Scoring


def _itself(loss: Any, target: Any) -> Any:
    return loss


def name_of(function: Any) -> str:
    """It goes into files, so it is a digest."""
    return hashlib.sha256(_described(function, 4).encode()).hexdigest()[:16]


def _described(function: Any, depth: int) -> str:
    """The same for a lambda that is made at each step, unless it is given another job to do.

    Such a job is told by the strings, flags and functions that it holds, but not by its numbers.
    """
    if function is None or isinstance(function, (str, bool)):
        return repr(function)
    if not (callable(function) and depth):
        return ""
    function, held = getattr(function, "__func__", function), []
    name = getattr(function, "__qualname__", type(function).__name__)
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.FunctionType):
        code, held = function.__code__, reach.closure_of(function)
        held += function.__defaults__ or ()
        name += repr((code.co_names, code.co_code))
        held += code.co_consts[1:]
    return f"{name}({','.join(filter(None, (_described(each, depth - 1) for each in held)))})"


class FunctionLoss(Scoring):
    """Its batches hold the function's data as `x`."""

    def __init__(self, model: Any, function: Callable[[Any], Any], name: str) -> None:
        super().__init__(model.module, [Head(None, losses.Mean(_itself), 1.0)], [], owns_loss=True)
        self.owner, self.function, self.name = model, function, name
        self._extra_term = None  # the function adds any regularizers itself

    def forward(self, batch: Batch) -> Any:
        loss = self.function(batch.x)
        if not isinstance(loss, (Tensor, dict)):
            raise TypeError(
                f"The function given to minimize must return its loss as a tensor, but returned a "
                f"{type(loss).__name__}. Report other values with ipukeras.log(name, value)."
            )
        return loss
