"""What a loss may be a mean over: the hypotheses that a trial chooses among."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import Number, trees

_IGNORED = (-100, -1, 0, 255)  # labels that commonly stand for padding. 0 also covers masks


class Reduction(NamedTuple):
    """A mean over "rows", a "sum", or a mean over something in one tensor of the batch.

    That is its "labels" other than `ignored`, its "numbers" other than NaN, or its "weights".
    """

    kind: str = "rows"
    leaf: int = -1  # among those of the target and then the inputs
    ignored: int = 0
    is_shifted: bool = False  # the first label of each row is left out

    def of_rows(self, x: Any, target: Any) -> Tensor:
        """What each row adds to the denominator."""
        if self.leaf < 0:
            return torch.ones(rows_in(x, target), dtype=torch.int64)
        values = trees.leaves((target, x))[self.leaf]
        values = values[..., 1:] if self.is_shifted else values
        if self.kind != "weights":
            values = values != self.ignored if self.kind == "labels" else ~values.isnan()
        return values.flatten(1).sum(1) if values.ndim > 1 else values * 1

    def denominator(self, x: Any, target: Any) -> Number:
        return rows_in(x, target) if self.leaf < 0 else self.of_rows(x, target).sum()


ROWS, SUM = Reduction(), Reduction("sum")


def rows_in(x: Any, target: Any) -> int:
    # The target comes first, since the rows of `x` may be the nodes of its graphs.
    return trees.count_rows((target, x)) or 1


def candidates(x: Any, target: Any, ignored: int) -> list[Reduction]:
    """`ignored` is the label that the loss is known to pass over."""
    found, rows = [ROWS, SUM], (rows_in(x, target),)
    for at, leaf in enumerate(trees.leaves((target, x))):
        if not (
            isinstance(leaf, Tensor) and leaf.shape[:1] == rows and leaf.layout is torch.strided
        ):
            continue
        if leaf.is_floating_point():
            found += [Reduction("numbers", at), Reduction("weights", at)]
        elif not leaf.is_complex():
            labels = [n for n in (ignored, *_IGNORED) if leaf.dtype.is_signed or n >= 0]
            shifts = (False, True) if leaf.ndim == 2 else (False,)
            found += [Reduction("labels", at, n, shift) for n in labels for shift in shifts]
    return list(dict.fromkeys(found))
