"""One call of a linear head whose result has not been computed, and views of that result."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.logits import pieces
from ipukeras.compiler_core.padding.packed import Packed
from ipukeras.compiler_core.utils import torch_private


class HeadCall:
    """Its methods take `rows`, which number the head's input vectors as if they were flattened."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype is not torch.float64
        self.dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        self.classes, self.count = len(weight), hidden.numel() // weight.shape[1]
        self.is_dense = not isinstance(hidden, Packed)
        self.was_computed = False
        self.is_bypassed = False  # by a loss in pieces, whose gradient does not pass the logits
        self._has_gradients = torch.is_grad_enabled()
        self.hidden = hidden.clone()  # since the caller may go on to change its own in place
        self._weight, self._bias = weight, bias
        self.head = self.hidden, *pieces.viewed(weight, bias)
        self._swept: tuple[Tensor, Tensor, Tensor] | None = None  # rows, normalisers and best

    @staticmethod
    def suits(hidden: Tensor, weight: Tensor) -> bool:
        """Whether the call is a plain product, which autograd would record in the plain way."""
        kinds = [type(each) for each in (hidden, weight) if torch_private.has_values(each)]
        is_plain = set(kinds) <= {Tensor, nn.Parameter, Packed} and hidden.layout is torch.strided
        fits = not hidden.is_nested and hidden.ndim > 1 and hidden.shape[-1] == weight.shape[1]
        is_real = hidden.is_floating_point() and weight.is_floating_point()
        return is_plain and fits and is_real and not torch_private.is_autograd_customised()

    def compute(self) -> Tensor:
        """Returns what the head would have returned."""
        with torch.set_grad_enabled(self._has_gradients):
            return pieces.product(self.hidden.to(self.dtype), *self.head[1:])

    def _inputs(self, rows: Tensor) -> Tensor:
        with torch.set_grad_enabled(self._has_gradients):
            if self.is_dense:
                return self.hidden.reshape(self.count, -1).index_select(0, rows).to(self.dtype)
            return self.hidden[torch.unravel_index(rows, self.hidden.shape[:-1])].to(self.dtype)

    def cross_entropy(
        self, rows: Tensor, labels: Tensor, is_counted: Tensor | None, has_gradients: bool
    ) -> Tensor:
        """Returns each row's loss or, with `is_counted`, the sum over the rows that it marks."""
        inputs = self._inputs(rows)
        if has_gradients:
            given = inputs, self._weight, self._bias, labels, is_counted
            result, normalisers, best = pieces.CrossEntropy.apply(*given)
            self._swept, self.is_bypassed = (rows, normalisers, best), True
            return result
        with torch.no_grad():
            weights = pieces.wide(self._weight[labels].to(self.dtype))
            chosen = (pieces.wide(inputs) * weights).sum(1)
            chosen = chosen if self._bias is None else chosen + self._bias[labels].to(self.dtype)
            losses = self._summary(rows)[0] - chosen.to(self.dtype)
            return losses if is_counted is None else torch.where(is_counted, losses, 0).sum()

    def best_classes(self, rows: Tensor) -> Tensor:
        return self._summary(rows)[1]

    def _summary(self, rows: Tensor) -> list[Tensor]:
        """A loss leaves these behind, so that the metrics need no product of their own."""
        if self._swept is None or not self._covers(self._swept[0], rows):
            head = self._inputs(rows), self._weight, self._bias
            found = pieces.sweep(head, torch.zeros_like(rows))
            self._swept = rows, found.normalisers, found.best
        known, *columns = self._swept
        return [each.new_zeros(self.count).index_copy(0, known, each)[rows] for each in columns]

    def _covers(self, known: Tensor, rows: Tensor) -> bool:
        if known.is_cpu and torch_private.has_values(known):
            return bool(torch.isin(rows, known).all())
        return len(known) == self.count  # a GPU would have to wait for the comparison


class Logits(NamedTuple):
    """A view of a head's result. `rows` has its shape without the class `axis`, and no repeats."""

    call: HeadCall
    rows: Tensor
    axis: int
    dtype: torch.dtype
    requires_grad: bool
    is_normalised: bool = False  # by `log_softmax`

    @classmethod
    def of(cls, call: HeadCall) -> "Logits":
        hidden = call.hidden
        rows = torch.arange(call.count, device=hidden.device).view(hidden.shape[:-1])
        is_trained = any(each is not None and each.requires_grad for each in call.head)
        return cls(call, rows, rows.ndim, call.dtype, is_trained and torch.is_grad_enabled())

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[: self.axis], self.call.classes, *self.rows.shape[self.axis :])

    def has_classes_on(self, dim: object) -> bool:
        return dim in (self.axis, self.axis - len(self.shape))
