"""Guesses where a batch's padding is, and tries a forward pass without it.

A wrong guess costs only time: that pass fails, is undone, and the plain one takes its place.
"""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection.probe import Rollback
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.padding import arithmetic, attention, layout  # noqa: F401
from ipukeras.compiler_core.padding.packed import Packed, Packing, Tokens, rows_of
from ipukeras.compiler_core.utils import trees

# Below this share of the positions, or this many multiplications, packing costs what it saves.
_LEAST_SHARE, _LEAST_PRODUCTS = 0.1, 2**28


def find_padding(batch: Any) -> tuple[Tensor, Tensor] | None:
    """The token ids, and which of them are real: by a mask, or else by how the rows end."""
    tables = [t for t in trees.flatten(batch)[0] if t.ndim == 2 and t.layout is torch.strided]
    integers = (t for t in tables if t.dtype in (torch.int32, torch.int64) and t.numel())
    ids = next((t for t in integers if t.min() >= 0 and t.max() > 1), None)
    if ids is None:
        return None
    for mask in (t for t in tables if t.shape == ids.shape and ((t == 0) | (t == 1)).all()):
        for kept in (mask == 1, mask == 0):
            if len(ids[~kept].unique()) == 1:
                return ids, kept
    return ids, (ids != ids[:, -1].mode().values).flip(1).cumsum(1).flip(1) > 0


class Unpadded:
    """`kernels` keeps, for a backup, which kinds of pass can be packed."""

    def __init__(self, tensors: ModuleTensors, kernels: Kernels) -> None:
        self._tensors, self._kernels = tensors, kernels
        layers = tensors.module.modules()
        self._embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
        tables = {id(layer.weight) for layer in self._embeddings}
        self._products = sum(w.numel() for w in tensors.parameters if id(w) not in tables)
        self.saved = 0.0  # the share of the newest pass's positions that it left out

    def run(self, kind: str, forward: Callable[[Any], Any], batch: Any, watched: list[Any]) -> Any:
        """`forward(batch)`, which may change the module and what is `watched`."""
        name, choices, self.saved = f"packed in {kind}", self._kernels.choices, 0.0
        if self._embeddings and choices.get(name, 1) and (found := find_padding(batch)):
            padded, positions = int((~found[1]).sum()), found[1].numel()
            pays = padded * self._products >= _LEAST_PRODUCTS
            if pays and _LEAST_SHARE * positions <= padded < positions:
                rollback = Rollback(self._tensors, watched)
                # It is the first that is likely to fail.
                with contextlib.nullcontext() if name in choices else rollback.watching():
                    result = self._attempt(forward, trees.map_tensors(torch.clone, batch), *found)
                choices[name] = int(result is not None)
                if result is not None:
                    self.saved = padded / positions
                    return result
                rollback()
        return forward(batch)

    def _attempt(self, forward: Callable[[Any], Any], batch: Any, ids: Tensor, kept: Tensor) -> Any:
        packing, result = Packing(), None
        tokens = Tokens(kept, packing)

        def pack(layer: nn.Module, args: Any, output: Any) -> Tensor | None:
            has_ids = args and type(args[0]) is Tensor and torch.equal(args[0], ids)
            if has_ids and type(output) is Tensor and output.shape[:-1] == ids.shape:
                return Packed(rows_of(output, tokens, (0, 1)), tokens, (0, 1))
            return None

        # The plain pass will raise any error that is the module's own.
        with contextlib.suppress(Exception), contextlib.ExitStack() as hooks:
            for layer in self._embeddings:
                hooks.enter_context(layer.register_forward_hook(pack))
            result = forward(batch)
        if packing.has_failed:
            return None
        if packing.has_leaked():
            gc.collect()
        return None if packing.has_leaked() else result
