"""Guesses where a batch's padding is, and tries a forward pass without it.

A wrong guess costs only time. The first try is made on a copy of the module. If a later pass gives
up, it starts again in the plain way.
"""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.padding import arithmetic, attention, layout  # noqa: F401
from ipukeras.compiler_core.padding.packed import Packed, Packing, Tokens, rows_of
from ipukeras.compiler_core.utils import log, threads, trees

# Below this share of the positions, or this many multiplications, packing costs what it saves.
_LEAST_SHARE, _LEAST_PRODUCTS = 0.1, 2**28
Forward = Callable[[Any, Any], Any]  # of an objective and a batch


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

    def __init__(self, tensors: ModuleTensors, kernels: Kernels, recomputed: Any) -> None:
        self._kernels, self._recomputed = kernels, recomputed
        layers = tensors.module.modules()
        self._embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
        tables = {id(layer.weight) for layer in self._embeddings}
        self._products = sum(w.numel() for w in tensors.parameters if id(w) not in tables)
        self._reaches: dict[Any, Reach] = {}
        self.left_out = 0.0  # the share of the newest pass's positions that it did no work on

    def run(self, kind: str, forward: Forward, objective: Any, batch: Any) -> Any:
        """Returns `forward(objective, batch)`, without the padding where that pays."""
        name, choices, self.left_out = f"packed in {kind}", self._kernels.choices, 0.0
        found = find_padding(batch) if self._embeddings and choices.get(name, 1) else None
        if found is None or self._recomputed or not self._pays(found[1]):
            return forward(objective, batch)
        if name not in choices:
            choices[name] = int(self._works_on_copy(forward, objective, (batch, *found)))
        if choices[name]:
            if objective not in self._reaches:
                self._reaches[objective] = Reach(objective)
            snapshot = Snapshot(self._reaches[objective], objective.module)
            result = self._attempt(forward, objective, (batch, *found), self._embeddings)
            if result is not None:
                self.left_out = float((~found[1]).float().mean())
                return result
            snapshot.restore()
            choices[name] = 0
        return forward(objective, batch)

    def _pays(self, kept: Tensor) -> bool:
        padded, positions = int((~kept).sum()), kept.numel()
        is_enough = padded * self._products >= _LEAST_PRODUCTS
        return is_enough and _LEAST_SHARE * positions <= padded < positions

    def _works_on_copy(self, forward: Forward, objective: Any, padded: Any) -> bool:
        """Tries the row with the most padding and a neighbour, if the batch can be cut."""
        start = max(int(padded[2].sum(1).argmin()) - 1, 0)
        with contextlib.suppress(ValueError):
            padded = trees.take_rows(padded, start, start + 2)
        with disposable(objective) as copies:
            embeddings = list(map(copies.of, self._embeddings))
            return self._attempt(forward, copies.of(objective), padded, embeddings) is not None

    def _attempt(self, forward: Forward, objective: Any, padded: Any, embeddings: list[Any]) -> Any:
        """`padded` holds the batch, its ids, and which of those are real. None: it gave up."""
        batch, ids, kept = padded
        packing, result = Packing(), None
        tokens = Tokens(kept, packing)

        def pack(layer: nn.Module, args: Any, output: Any) -> Tensor | None:
            has_ids = args and type(args[0]) is Tensor and torch.equal(args[0], ids)
            if has_ids and type(output) is Tensor and output.shape[:-1] == ids.shape:
                return Packed(rows_of(output, tokens, (0, 1)), tokens, (0, 1))
            return None

        # The plain pass will raise any error that is the module's own.
        with log.tolerating("the pass needs its padding"), contextlib.ExitStack() as hooks:
            for layer in embeddings:
                hooks.enter_context(layer.register_forward_hook(threads.in_this_thread(pack)))
            result = forward(objective, trees.map_tensors(torch.clone, batch))
        if packing.has_failed:
            return None
        if packing.has_leaked():
            gc.collect()
        return None if packing.has_leaked() else result
