"""Tries a forward pass without its padding.

A wrong guess costs only time. The first tries are made on a copy of the module. If a later pass
gives up, it starts again in the plain way.
"""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.introspection.copies import Copies, disposable
from ipukeras.compiler_core.introspection.libraries import faster_forward
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.padding import attention, spread_arithmetic, spread_layout  # noqa: F401
from ipukeras.compiler_core.padding.embeddings import Packer
from ipukeras.compiler_core.padding.guesses import (
    NO_GUESS,
    REAL,
    UNIFORM,
    WIDENED,
    Padded,
    find_padding,
)
from ipukeras.compiler_core.padding.packed import Packed
from ipukeras.compiler_core.padding.tokens import Packing
from ipukeras.compiler_core.utils import log, trees

# Below this share of the positions, or this many multiplications, packing costs what it saves.
_LEAST_SHARE, _LEAST_PRODUCTS = 0.1, 2**28
_LEAST_TO_SPARE = 2**35  # multiplications, from which a training pass's memory matters
_SPREAD_CALLS = 128  # so many calls on the whole shape cost as much again
Forward = Callable[[Any, Any], Any]  # of an objective and a batch


class Unpadded:
    """`kernels` keeps, for a backup, the guess that works in each kind of pass."""

    def __init__(self, tensors: ModuleTensors, kernels: Kernels) -> None:
        self._kernels = kernels
        layers = tensors.module.modules()
        self._embeddings = [layer for layer in layers if isinstance(layer, nn.Embedding)]
        tables = {id(layer.weight) for layer in self._embeddings}
        self._products = sum(w.numel() for w in tensors.parameters if id(w) not in tables)
        self._reaches: dict[Any, Reach] = {}
        self._doubted: set[Any] = set()
        self._spares_memory = False  # in the newest pass
        self.left_out = 0.0  # the share of the newest pass's positions that it did no work on

    def run(self, kind: str, forward: Forward, objective: Any, batch: Any) -> Any:
        """Returns `forward(objective, batch)`, without the padding where that pays."""
        names = f"packed in {kind}", f"packed with little padding in {kind}"
        name, choices, self.left_out = names[0], self._kernels.choices, 0.0
        may_pay = self._embeddings and choices.get(name, REAL) and self._is_large(batch)
        found = find_padding(batch) if may_pay else []
        size = found[0].kept.numel() * self._products if found else -1
        self._spares_memory = torch.is_grad_enabled() and size >= _LEAST_TO_SPARE
        guesses: tuple[int, ...] = REAL, WIDENED, UNIFORM
        if found and self._pays(found[0]):
            found[1:] = filter(self._pays, found[1:])
        elif self._spares_memory:  # a packed pass keeps less, even if it leaves nothing out
            found, guesses = find_padding(batch, needs_mask=True)[:1], (REAL,)
            name = names[1]
        else:
            return forward(objective, batch)
        if name not in choices:
            self._reaches[objective] = Reach(objective)
            self._doubted.discard(objective)
            works = functools.partial(self._works_on_copy, forward, objective, batch, found)
            choices[name] = next(filter(works, guesses), NO_GUESS)
        if choices[name]:
            snapshot = self._snapshot(objective)
            given = batch, found, choices[name], self._embeddings
            if (outcome := self._attempt(forward, objective, *given)) is not None:
                self.left_out = float((~found[0].kept).float().mean()) if outcome[1].spared else 0.0
                if choices[name] == REAL and outcome[1].spared and outcome[1].attends_by_row:
                    for each in names:  # this pass has shown more than the other's trial would
                        choices.setdefault(each, REAL)
                return outcome[0]
            snapshot.restore()
            choices[name] = NO_GUESS
        return forward(objective, batch)

    def doubt_reaches(self) -> None:
        """Call it when the user's code may have run since the last pass."""
        self._doubted = set(self._reaches)

    def _snapshot(self, objective: Any) -> Snapshot:
        if (found := self._reaches.get(objective)) is not None:
            snapshot = Snapshot(found, objective.module)
            if objective not in self._doubted or found.covers(snapshot.values()):
                self._doubted.discard(objective)
                return snapshot
        self._doubted.discard(objective)
        found = self._reaches[objective] = Reach(objective)
        return Snapshot(found, objective.module)

    def _is_large(self, batch: Any) -> bool:
        """Whether it would pay if it were all padding. Looking for that takes longer."""
        sizes = (each.numel() for each in trees.flatten(batch)[0])
        return max(sizes, default=0) * self._products >= _LEAST_PRODUCTS

    def _pays(self, table: Padded) -> bool:
        padded, positions = int((~table.kept).sum()), table.kept.numel()
        is_enough = padded * self._products >= _LEAST_PRODUCTS
        return is_enough and _LEAST_SHARE * positions <= padded < positions

    def _works_on_copy(
        self, forward: Forward, objective: Any, batch: Any, found: list[Padded], guess: int
    ) -> bool:
        """Tries the row with the most padding and a neighbour, if the batch can be cut."""
        start = max(int(found[0].kept.sum(1).argmin()) - 1, 0)
        all_padding, pays = int((~found[0].kept).sum()), self._pays(found[0])
        with contextlib.suppress(ValueError):
            tables = [(each.ids, each.kept) for each in found]
            batch, tables = trees.take_rows((batch, tables), start, start + 2)
            pairs = zip(tables, found, strict=True)
            found = [Padded(ids, kept, each.are_labels) for (ids, kept), each in pairs]
        with disposable(self._reaches[objective]) as copies:
            twin, embeddings = copies.of(objective), list(map(copies.of, self._embeddings))
            _give_own_forwards(twin.module, copies)
            outcome = self._attempt(forward, twin, batch, found, guess, embeddings)
        if outcome is None:
            return False
        if not pays:  # any other attention would copy the rows to and fro
            return outcome[1].attends_by_row
        spared, kept = outcome[1].spared, found[0].kept
        # Most models soon make their padding differ by position, and then nothing more is spared.
        least = _LEAST_SHARE * kept.numel() * self._products if guess == UNIFORM else 0
        # A loop over the positions makes more calls than the products can repay.
        cost = outcome[1].spread_calls * _LEAST_PRODUCTS / _SPREAD_CALLS
        return spared > least and spared * all_padding / int((~kept).sum()) >= cost

    def _attempt(
        self,
        forward: Forward,
        objective: Any,
        batch: Any,
        found: list[Padded],
        guess: int,
        embeddings: list[nn.Embedding],
    ) -> tuple[Any, Packing] | None:
        """Returns the result, and the counts of the pass. None: the pass gave up."""
        packing, result = Packing(guess == UNIFORM, self._spares_memory), None
        if guess == WIDENED:  # a decoder's padding may be what the first guess failed on
            found = [found[0].widened()]
        packer = Packer(embeddings, found, packing)
        # The plain pass will raise any error that is the module's own.
        with log.tolerating("the pass needs its padding"), packer.at_work():
            result = forward(objective, trees.map_tensors(torch.clone, batch))
        packing.is_over = True
        if result is None or packing.has_failed or packing.has_lost_a_write():
            return None
        return None if _has_leaked(packing, objective, result) else (result, packing)


def _give_own_forwards(module: nn.Module, copies: Copies) -> None:
    """A copy shares the step's stand-ins for `forward`, which would call the original's layers."""

    def is_own(forward: Any) -> bool:
        return type(forward) is functools.partial or not isinstance(forward, functools.partial)

    for layer in module.modules():
        stand_in: Any = vars(layer).get("forward")
        if not is_own(stand_in):
            vars(layer)["forward"] = copies.of(inspect.unwrap(stand_in, stop=is_own))
            vars(layer)["forward"] = faster_forward(layer) or layer.forward


def _has_leaked(packing: Packing, objective: Any, result: Any) -> bool:
    """Whether the module keeps a packed tensor. A checkpoint may, until the backward pass."""
    if not packing.survivors():
        return False
    if any(Packed in map(type, Reach(root).tensors) for root in (result, objective)):
        return True
    if not all(each.is_checkpointed for each in packing.survivors()):
        gc.collect()
    return not all(each.is_checkpointed for each in packing.survivors())
