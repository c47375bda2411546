"""Tells whether a user's function needs other arguments than a plain loop would give it.

A target of shape (N,) against an output of shape (N, 1) silently makes an (N, N) table.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipukeras.compiler_core import disposable, log, trees, widen

_MOST_ENTRIES = 2**22  # of the table that a trial may make
_BROADCASTING_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "broadcast_tensors")


class _BroadcastWatcher(TorchFunctionMode):
    """Notes whether rows of the output meet rows of the target, each in its own shape."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary({output: "output", target: "target"})
        self._rows = {"output": output.shape[1:], "target": target.shape[1:]}  # the shape of one
        self.has_seen_it = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each for each in trees.flatten((args, kwargs))[0] if each in self._origins]
        origins = {self._origins[each] for each in given}
        made = trees.flatten(result)[0] if given else []
        # A mask may have left any number of rows.
        rows = [t for t in given if t.ndim and t.shape[1:] == self._rows[self._origins[t]]]
        if len({self._origins[each] for each in rows}) == 2 and len(set(map(len, rows))) == 1:
            is_table = any(t.ndim > 1 and t.shape[:2] == (len(rows[0]),) * 2 for t in made)
            has_grown = any(each.numel() > rows[0].numel() for each in made)
            is_loss = func.__name__ in _BROADCASTING_LOSSES
            self.has_seen_it |= has_grown or is_loss or (is_table and not len(rows[0]))
        is_cast = func.__name__ in ("to", "type_as") and made and args[0] in self._origins
        for each in made:
            own = self._origins[args[0]] if is_cast else min(origins)  # "output" comes first
            self._origins[each] = own
        return result


def runs_on(function: Callable[..., Any], output: Any, target: Any) -> bool:
    """Returns whether a copy of `function` gives numbers for these arguments."""
    return _value(function, output, target)[0] is not None


def _value(function: Callable[..., Any], *pair: Any) -> tuple[Tensor | None, bool]:
    """Returns the function's numbers, or None if it fails, and whether it was seen to broadcast."""
    output, target = trees.map_tensors(lambda tensor: tensor.detach().clone(), pair)
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    watcher, value = _BroadcastWatcher(output, target) if are_tensors else None, None
    with (
        log.tolerating("a copy of the function fails on a trial's output and target"),
        warnings.catch_warnings(action="ignore"),
        disposable(function) as copies,
    ):
        with watcher or contextlib.nullcontext():
            found = copies.of(function)(output, target)
        values = [each for each in trees.leaves(found) if each is not None]
        means = [torch.as_tensor(each).double().mean() for each in values]
        value = torch.tensor(list(map(float, means)))
    return value, watcher is not None and watcher.has_seen_it


def _follows_order(function: Callable[..., Any], output: Tensor, target: Tensor) -> bool:
    for scores in (output, 4 * output - 2):  # as probabilities, and as logits
        first, second = (_value(function, scores, each)[0] for each in (target, target.flip(0)))
        if first is not None and second is not None and not torch.allclose(first, second):
            return True
    return False


def _made_up(values: Tensor, like: Tensor) -> Tensor:
    """Returns rows like those of `like`, each filled with one of `values`."""
    return values.view(-1, *[1] * (like.ndim - 1)).expand(-1, *like.shape[1:]).to(like.dtype)


class TargetShapes:
    """Tries a copy of a function on made-up rows, once for each pair of shapes."""

    def __init__(self) -> None:
        self._answers: dict[Any, bool] = {}

    def need_matching(self, function: Callable[..., Any], output: Any, target: Any) -> bool:
        """Returns whether it broadcasts rows against rows, or runs only on a matched target."""
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return False
        if (shapes := (output.ndim, output.shape[1:], target.shape[1:])) not in self._answers:
            self._answers[shapes] = _needs_matching(function, output, target)
        return self._answers[shapes]


def _needs_matching(function: Callable[..., Any], output: Tensor, target: Tensor) -> bool:
    sizes = [[size for size in each.shape[1:] if size != 1] for each in (output, target)]
    if output.ndim == target.ndim or output.shape[:1] != target.shape[:1] or sizes[0] != sizes[1]:
        return False
    rows = len(output) if 1 < len(output) <= _MOST_ENTRIES / max(output.numel(), 1) else 4
    steps = torch.linspace(0.1, 0.9, rows, device=output.device)
    output, target = widen(_made_up(steps, output)), _made_up(steps > 0.5, target)
    matched = target.reshape(output.shape)
    value, has_broadcast = _value(function, output, target)
    if value is None or has_broadcast:
        return runs_on(function, output, matched)
    # NumPy's broadcasts cannot be watched. They show in a value that no order of the rows changes.
    as_given, as_matched = (_follows_order(function, output, each) for each in (target, matched))
    return as_matched and not as_given
