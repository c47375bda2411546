"""A language model's head and cross-entropy in pieces, so that its logits are never all there."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core import forwards_replaced, has_hooks, has_values, precision
from ipukeras.engine import language_models
from ipukeras.target_checks import IGNORED, checked

_MOST_LOGITS = 2**24  # of a piece: enough rows to repay reading the head's weights
Watcher = Callable[[Tensor, Tensor], None]  # is shown each piece's logits and labels


class _AtTheHead(BaseException):
    """Ends the module's pass."""


def _pieces(hidden: Tensor, labels: Tensor, classes: int) -> Any:
    # The products of a few hundred rows would leave much of a GPU idle.
    rows = max(_MOST_LOGITS * (4 if hidden.is_cuda else 1) // classes, 1)
    return zip(hidden.split(rows), labels.split(rows), strict=True)


class _SummedLoss(torch.autograd.Function):
    """Each piece's gradients are worked out at once, which spares computing its logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        labels: Tensor,
        watch: Watcher,
        trains: bool,
    ) -> Tensor:
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        )
        needs = [trains and each for each in context.needs_input_grad[:3]]
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        total, of_hidden = precision.widen(hidden.new_zeros(())), []
        of_weight, of_bias = (
            precision.widen(torch.zeros_like(each)) if is_needed else None
            for each, is_needed in zip((weight, bias), needs[1:], strict=True)
        )
        for rows, wanted in _pieces(hidden.to(dtype), labels, len(weight)):
            logits = precision.widen(functional.linear(rows, matrix, offset))
            watch(logits, wanted)
            counts, places = (
                (wanted != IGNORED)[:, None],
                wanted.where(wanted != IGNORED, 0)[:, None],
            )
            logits -= logits.amax(1, keepdim=True)
            chosen, sums = logits.gather(1, places), logits.exp_().sum(1, keepdim=True)
            total = total + ((sums.log() - chosen) * counts).sum()
            if not any(needs):
                continue
            slopes = logits.mul_(counts / sums).scatter_add_(1, places, -counts.to(logits.dtype))
            narrow = slopes.to(dtype)
            of_hidden += [narrow @ matrix] if needs[0] else []
            if of_weight is not None and of_weight.dtype is dtype:
                of_weight.addmm_(narrow.T, rows)
            elif of_weight is not None:
                of_weight += narrow.T @ rows
            if of_bias is not None:
                of_bias += slopes.sum(0)
        context.gradients = torch.cat(of_hidden) if of_hidden else None, of_weight, of_bias
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = (
            each if each is None else precision.widen(each).mul_(gradient)
            for each in context.gradients
        )
        results = (*found, None, None, None)
        del context.gradients
        return results


class TokenLoss(NamedTuple):
    """The module's loss is the mean cross-entropy of `head`'s outputs, `shift` labels on."""

    head: nn.Linear
    shift: int

    def aligned(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if self.shift else labels

    def pays(self, labels: Any) -> bool:
        is_table = isinstance(labels, Tensor) and labels.ndim == 2 and labels.dtype is torch.int64
        return is_table and labels.numel() * self.head.out_features > _MOST_LOGITS // 2

    def total(self, forward: Callable[[], Any], labels: Tensor, watch: Watcher) -> Tensor:
        """The sum over the labels that count."""
        found: list[Tensor] = []

        def stop(hidden: Tensor) -> Tensor:
            found.append(hidden)
            raise _AtTheHead

        with contextlib.suppress(_AtTheHead), forwards_replaced({self.head: stop}):
            forward()
        hidden, labels = found.pop(), self.aligned(labels)
        labels = checked(labels, labels, self.head.out_features, IGNORED)
        if has_values(labels) and labels.is_cpu:  # a GPU would have to wait for their count
            hidden, labels = hidden[labels != IGNORED], labels[labels != IGNORED]
        given = (
            hidden.reshape(-1, hidden.shape[-1]),
            self.head.weight,
            self.head.bias,
            labels.flatten(),
        )
        return _SummedLoss.apply(*given, watch, torch.is_grad_enabled())


def head_of(module: nn.Module) -> nn.Linear | None:
    published = language_models.as_published(module)
    head = published and published.get_output_embeddings()
    is_plain = type(head) is nn.Linear and not any(map(has_hooks, (head, published, module)))
    return head if is_plain else None


def prove(
    head: nn.Linear, forward: Callable[[Tensor], Any], shape: Sequence[int]
) -> TokenLoss | None:
    """`forward` takes labels. Made-up logits, too large for a cap to spare, must give its loss."""
    device = head.weight.device
    labels = torch.randint(head.out_features, tuple(shape), device=device)
    labels[0, -1] = IGNORED
    made: list[Tensor] = []

    def invent(hidden: Tensor) -> Tensor:
        made.append(torch.randn(*hidden.shape[:-1], head.out_features, device=device) * 8)
        return made[-1].clone()

    with forwards_replaced({head: invent}):
        loss = language_models.field(forward(labels), "loss")
    if len(made) != 1 or made[0].shape[:-1] != labels.shape or not isinstance(loss, Tensor):
        return None
    for candidate in (TokenLoss(head, 1), TokenLoss(head, 0)):
        ours = functional.cross_entropy(made[0].flatten(0, 1), candidate.aligned(labels).flatten())
        if torch.allclose(ours, loss.to(ours.dtype), rtol=3e-7, atol=0):
            return candidate
    return None
