"""Guesses where a batch's padding is, and which of it a pass can do without."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.utils import trees

# The real tokens alone; with the padding that models tend to read; with padding that is all alike.
NO_GUESS, REAL, WIDENED, UNIFORM = range(4)
_IGNORED = -100


class Padded(NamedTuple):
    """A table of token ids, and which of them are real."""

    ids: Tensor
    kept: Tensor
    are_labels: bool = False  # which a decoder gets one position later

    def axes_in(self, given: Tensor) -> tuple[int, ...] | None:
        """Where `given` has the rows and the positions, if it holds these ids."""
        if self.are_labels:
            is_same = given.shape == self.ids.shape and bool(
                (given[:, 1:] == self.ids[:, :-1])[self.ids[:, :-1] != _IGNORED].all()
            )
            return (0, 1) if is_same else None
        if torch.equal(given, self.ids):
            return 0, 1
        return (1, 0) if torch.equal(given, self.ids.T) else None

    def widened(self) -> "Padded":
        """Adds each row's two ends, where heads pool, and the neighbours of the real tokens."""
        around = functional.pad(self.kept, (1, 1), value=True)
        return self._replace(kept=around[:, :-2] | self.kept | around[:, 2:])


def find_padding(batch: Any, needs_mask: bool = False) -> list[Padded]:
    """Returns the inputs' ids and the labels, as far as the batch has them."""
    tables = [t for t in trees.flatten(batch)[0] if t.ndim == 2 and t.layout is torch.strided]
    integers = [t for t in tables if t.dtype in (torch.int32, torch.int64) and t.numel()]
    ranges = [(t, int(t.min()), int(t.max())) for t in integers]
    ids = [t for t, least, most in ranges if least >= 0 and most > 1]
    labels = [t for t, least, most in ranges if least == _IGNORED and most > 1]
    inputs = [Padded(each, _real_tokens(each, tables, needs_mask)) for each in ids[:1]]
    return inputs + [Padded(each, _up_to_last(each != _IGNORED), True) for each in labels[:1]]


def _real_tokens(ids: Tensor, tables: list[Tensor], needs_mask: bool) -> Tensor:
    """By a mask, or else by how the rows end."""
    for mask in (t for t in tables if t is not ids and t.shape == ids.shape):
        ones, zeros = mask == 1, mask == 0
        for kept in (ones, zeros) if (ones | zeros).all() else ():
            if len(ids[~kept].unique()) == 1:
                return kept
    if needs_mask:
        return torch.ones_like(ids, dtype=torch.bool)
    return _up_to_last(ids != ids[:, -1].mode().values)


def _up_to_last(marks: Tensor) -> Tensor:
    return marks.flip(1).cumsum(1).flip(1) > 0
