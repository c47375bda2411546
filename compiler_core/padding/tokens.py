"""Which positions of a batch have values, and what the packed tensors of one pass share."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import torch_private


class NeedsPadding(Exception):
    """The pass does something of which we cannot show that it ignores the padding."""


def require(condition: Any) -> None:
    if not condition:
        raise NeedsPadding


class Packing:
    """With `keeps_all`, a tensor stays packed only for as long as all its padding is alike."""

    def __init__(self, keeps_all: bool = False, spares_memory: bool = False) -> None:
        self.keeps_all = keeps_all
        self.spares_memory = spares_memory  # even where that takes a little longer
        self.alive: list[weakref.ref[Any]] = []
        self.has_failed = False  # remembered, since the module may catch the error
        self.has_gradients = torch.is_grad_enabled()
        self.is_over = False  # the forward pass. From then on only checkpoints use its tensors
        self.spared = 0  # multiplications by weights
        self.spread_calls = 0
        self.attends_by_row = False
        self.seen: dict[Any, tuple[Tensor | None, Any]] = {}  # by attention, for the next layer
        self.factors: list[tuple[Any, Tensor, Tensor]] = []  # the newest of `Packed.factor_rows`
        self._lent: list[tuple[Tensor, int]] = []

    def lend(self, copied: Tensor) -> None:
        """Notes a copy that stands for a view, and so must not be written to."""
        witness = copied.detach()  # which shares the version, but must not hold the memory
        witness.data = witness.new_empty(0)
        self._lent.append((witness, torch_private.tensor_version(witness)))

    def has_lost_a_write(self) -> bool:
        return any(torch_private.tensor_version(each) != version for each, version in self._lent)

    def survivors(self) -> list[Any]:
        return [tensor for each in self.alive if (tensor := each()) is not None]


class Tokens:
    """`kept` marks the positions that have rows, with a dimension for each axis that counts tokens.

    The row `spare` is of a padded position. If `is_uniform`, it is also the value of all that have
    no row, and gets the sum of their gradients.
    """

    def __init__(
        self,
        kept: Tensor,
        packing: Packing,
        spare: int | None = None,
        is_uniform: bool = False,
        source: "Tokens | None" = None,
    ) -> None:
        """`source` has the same positions, though perhaps in another shape."""
        self.kept, self.packing, self.spare, self.is_uniform = kept, packing, spare, is_uniform
        self.positions: Tensor = source.positions if source else kept.flatten().nonzero()[:, 0]
        self._origin: object = source._origin if source else object()
        self.identity = self._origin, kept.shape, is_uniform

    @functools.cached_property
    def places(self) -> tuple[Tensor, ...]:
        return self.kept.nonzero(as_tuple=True)

    @functools.cached_property
    def numbers(self) -> Tensor:
        """The row of each position: -1 where there is none."""
        return self.kept.flatten().cumsum(0).view(self.kept.shape) * self.kept - 1

    def equals(self, other: "Tokens") -> bool:
        is_same = self.kept is other.kept or torch.equal(self.kept, other.kept)
        return is_same and self.spare == other.spare

    def uniform_if(self, is_uniform: bool) -> "Tokens":
        if is_uniform == self.is_uniform:
            return self
        require(is_uniform or not self.packing.keeps_all)
        return Tokens(self.kept, self.packing, self.spare, is_uniform, self)

    def reshaped(self, shape: Any) -> "Tokens":
        return Tokens(self.kept.reshape(shape), self.packing, self.spare, self.is_uniform, self)

    def rows_of(self, whole: Tensor, axes: tuple[int, ...]) -> Tensor:
        """What `whole` holds at these positions. It is one row if `whole` is the same at all."""
        first, count = whole.movedim(axes, tuple(range(len(axes)))), len(axes)
        if all(size == 1 for size in first.shape[:count]):
            return first.flatten(0, count - 1)
        first = first.expand(*self.kept.shape, *first.shape[count:])
        if first.is_contiguous() or first.requires_grad:  # the gradient of an index is slow
            return first.flatten(0, count - 1).index_select(0, self.positions)
        return first[self.places]
