"""torch judges a call before any kernel of ours sees it, since those trust their arguments.

It is asked on the CPU, with the rows left out. Its meta device would let negative padding, a bias
of the wrong size and mixed types pass.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Blank(NamedTuple):
    """All that matters of a tensor here."""

    shape: Sequence[int]
    dtype: torch.dtype


def _described(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return Blank(argument.shape, argument.dtype)
    return tuple(argument) if isinstance(argument, list) else argument


@functools.lru_cache(maxsize=4096)
def _shape(operator: Any, *arguments: Any) -> torch.Size | None:
    if len({each.dtype for each in arguments if isinstance(each, Blank)}) > 1:
        return None
    blanks = [
        torch.empty(each.shape, dtype=each.dtype, device="cpu") if isinstance(each, Blank) else each
        for each in arguments
    ]
    try:
        result = operator(*blanks)
    except (RuntimeError, ValueError, IndexError) as error:
        if "allocate memory" in str(error):
            raise
        return None
    return (result if isinstance(result, Tensor) else result[0]).shape


def result_shape(
    operator: Any, first: Tensor | Blank, *rest: Any, axis: int = 0, rows: int = 0
) -> tuple[int, ...] | None:
    """Returns None if torch refuses the call, or if its tensors differ in type.

    The rows lie along `axis` of `first` and of the result, and torch gets only `rows` of them.
    """
    sizes = list(first.shape)
    count, sizes[axis] = sizes[axis], rows
    shape = _shape(operator, Blank(tuple(sizes), first.dtype), *map(_described, rest))
    return None if shape is None else (*shape[:axis], count, *shape[axis + 1 :])
