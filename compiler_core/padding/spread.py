"""A tensor in its whole shape, of which some entries have no value."""

from typing import NamedTuple

import torch
from torch import Tensor

# An entry is sunk if it is unknown but for the huge negative number that a mask has added to it.
KNOWN, SUNK, UNKNOWN = 0, 1, 2
MASKED = -1e9  # adding this leaves nothing of a score in float32

# In autograd's graph, these give a zero only where one of their inputs has one, or a constant.
_KEEP_ZEROS = {
    *("View", "UnsafeView", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Expand", "Clone"),
    *("ToCopy", "Slice", "Select", "Split", "SplitWithSizes", "Cat", "ConstantPadNd", "Mul"),
    *("MaskedFill", "IndexSelect", "IndexCopy"),
}
_MOST_STEPS = 16


class Spread(NamedTuple):
    """`states` broadcasts against `values`, which has a stand-in wherever it is not `KNOWN`.

    No known entry depends on a stand-in, so the gradient of each stand-in is zero.
    """

    values: Tensor
    states: Tensor

    @classmethod
    def known(cls, values: Tensor) -> "Spread":
        return cls(values, torch.zeros([1] * values.ndim, dtype=torch.uint8))

    @property
    def is_known(self) -> bool:
        return not self.states.any()

    def all_states(self) -> Tensor:
        return self.states.expand(self.values.shape)

    def firm_zeros(self) -> Tensor | None:
        """Where it has zeros that pass no gradient on, so a product ignores the other factor."""
        if self.values.requires_grad and not _comes_from_softmax(self.values.grad_fn, _MOST_STEPS):
            return None
        zeros = (self.values == 0) & (self.states == KNOWN)
        return zeros if zeros.any() else None


def _comes_from_softmax(node: torch.autograd.graph.Node | None, steps: int) -> bool:
    kind = node.name().partition("Backward")[0] if node and steps else None
    if node is None or kind not in _KEEP_ZEROS:
        return kind == "Softmax"
    inputs = (each for each, _ in node.next_functions if each is not None)
    return all(_comes_from_softmax(each, steps - 1) for each in inputs)


def states_of(is_unknown: Tensor) -> Tensor:
    return is_unknown.to(torch.uint8) * UNKNOWN


def unexpanded(states: Tensor) -> Tensor:
    sizes = zip(states.shape, states.stride(), strict=True)
    return states.as_strided(
        [size if step else min(size, 1) for size, step in sizes], states.stride()
    )


def tightened(states: Tensor) -> Tensor:
    """Gives a size of 1 to each dimension along which nothing changes."""
    states = unexpanded(states)
    for dim in reversed(range(states.ndim)):
        if states.shape[dim] > 1:
            first = states.narrow(dim, 0, 1)
            states = first if torch.equal(states, first.expand_as(states)) else states
    return states
