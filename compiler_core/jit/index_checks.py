"""Keeps a bad index from killing the process.

Inductor checks indices inside its parallel loops, where a failure aborts. A trace therefore clamps
them and reports whether it had to; the caller then runs the batch eagerly, to get torch's error.
"""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils.torch_private import TorchDispatchMode

# Their arguments begin (tensor, axis, index).
_ALONG_AXIS = {
    *("gather", "index_select", "index_add", "index_copy", "index_fill"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
# name: positions of (scores, target, ignored label)
_CLASS_LOSSES = {
    "nll_loss_forward": (0, 1, 4),
    "nll_loss2d_forward": (0, 1, 4),
    "nll_loss_backward": (1, 2, 5),
    "nll_loss2d_backward": (1, 2, 5),
}


class ClampedIndices(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.checks: list[Tensor] = []

    def all_in_range(self) -> Tensor | None:
        return torch.stack(self.checks).all() if self.checks else None

    def _clamped(self, index: Tensor, low: int, size: int, ignored: int | None = None) -> Tensor:
        clamped = index.clamp(low, size - 1)
        if ignored is not None:
            clamped = torch.where(index == ignored, index, clamped)
        self.checks.append((clamped == index).all())
        return clamped

    def _clamped_list(self, tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
        if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices):
            return indices
        pairs = zip(indices, tensor.shape, strict=False)
        return [None if i is None else self._clamped(i, -size, size) for i, size in pairs]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.name().removeprefix("aten::").partition(".")[0].rstrip("_")
        args = list(args)
        if name == "embedding":
            args[1] = self._clamped(args[1], 0, args[0].shape[0])
        elif name == "embedding_dense_backward":
            args[1] = args[1].clamp(0, args[2] - 1)
        elif name in _ALONG_AXIS and args[0].ndim:
            low = -args[0].shape[args[1]] if name == "index_fill" else 0
            args[2] = self._clamped(args[2], low, args[0].shape[args[1]])
        elif name in ("take", "put"):
            args[1] = self._clamped(args[1], -args[0].numel(), args[0].numel())
        elif name in ("index", "index_put"):
            args[1] = self._clamped_list(args[0], args[1])
        elif name in _CLASS_LOSSES:
            scores, target, ignored = _CLASS_LOSSES[name]
            classes = args[scores].shape[min(1, args[scores].ndim - 1)]
            args[target] = self._clamped(args[target], 0, classes, args[ignored])
        return op(*args, **(kwargs or {}))
