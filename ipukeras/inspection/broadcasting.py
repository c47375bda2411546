"""Tells whether a user's function needs its target in the shape of the output.

A target of shape (N,) against an output of shape (N, 1) silently makes an (N, N) table.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipukeras.compiler_core import disposable, log, trees

_MOST_ENTRIES = 2**22  # of the table that a trial may make
_BROADCASTING_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "broadcast_tensors")


class _BroadcastWatcher(TorchFunctionMode):
    """Notes whether something of the output meets something of the target, each in its shape."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary({output: "output", target: "target"})
        self._entries = output.numel()
        self._clash, self.has_seen_it = {("output", output.shape), ("target", target.shape)}, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each for each in trees.flatten((args, kwargs))[0] if each in self._origins]
        origins = {self._origins[each] for each in given}
        made = trees.flatten(result)[0] if given else []
        if self._clash <= {(self._origins[each], each.shape) for each in given}:
            has_grown = any(each.numel() > self._entries for each in made)
            self.has_seen_it |= has_grown or func.__name__ in _BROADCASTING_LOSSES
        is_cast = func.__name__ in ("to", "type_as") and made and args[0] in self._origins
        for each in made:
            own = self._origins[args[0]] if is_cast else min(origins)  # "output" comes first
            self._origins[each] = own
        return result


def _value(function: Callable[..., Any], *pair: Tensor) -> tuple[Tensor | None, bool]:
    """Returns the function's numbers, or None if it fails, and whether it was seen to broadcast."""
    output, target = (each.clone() for each in pair)
    watcher, value = _BroadcastWatcher(output, target), None
    with (
        log.tolerating(f"the function fails on a target of shape {tuple(target.shape)}"),
        warnings.catch_warnings(action="ignore"),
        disposable(function) as copies,
    ):
        with watcher:
            found = copies.of(function)(output, target)
        values = [each for each in trees.leaves(found) if each is not None]
        means = [torch.as_tensor(each).double().mean() for each in values]
        value = torch.tensor(list(map(float, means)))
    return value, watcher.has_seen_it


def _follows_order(function: Callable[..., Any], output: Tensor, target: Tensor) -> bool:
    first, second = (_value(function, output, each)[0] for each in (target, target.flip(0)))
    return first is not None and second is not None and not torch.allclose(first, second)


def needs_matched_target(function: Callable[..., Any], output: Any, target: Any) -> bool:
    """Tries a copy of `function` on made-up rows, if only axes of length 1 part the two shapes.

    The answer is yes if it broadcasts rows against rows, or runs only on the matched target.
    """
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    sizes = [[size for size in each.shape[1:] if size != 1] for each in (output, target)]
    if output.ndim == target.ndim or output.shape[:1] != target.shape[:1] or sizes[0] != sizes[1]:
        return False
    rows = len(output) if 1 < len(output) <= _MOST_ENTRIES / max(output.numel(), 1) else 3
    steps = torch.linspace(0.1, 0.9, rows, device=output.device)
    output, target = (
        values.view(-1, *[1] * (like.ndim - 1)).expand(-1, *like.shape[1:]).to(like.dtype)
        for values, like in ((steps, output), (steps > 0.5, target))
    )
    matched = target.reshape(output.shape)
    value, has_broadcast = _value(function, output, target)
    if value is None or has_broadcast:
        return _value(function, output, matched)[0] is not None
    # NumPy's broadcasts cannot be watched. They show in a value that no order of the rows changes.
    as_given, as_matched = (_follows_order(function, output, each) for each in (target, matched))
    return as_matched and not as_given
