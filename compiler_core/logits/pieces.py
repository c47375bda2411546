"""A linear head's cross-entropy, with its gradients, a few rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.kernels import activations

MOST_LOGITS = 2**24  # of a piece: enough rows to repay reading the head's weights


class Sweep(NamedTuple):
    """What one pass over the pieces finds. The first three have an entry for each row."""

    losses: Tensor
    normalisers: Tensor  # the logarithm of the summed exponentials
    best: Tensor  # the class with the greatest logit
    gradients: list[Tensor | None]  # of the inputs, the weight and the bias


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns the logits, in the type of `inputs` whatever autocast says."""
    with torch.autocast(inputs.device.type, enabled=False):
        bias = None if bias is None else bias.to(inputs.dtype)
        return functional.linear(inputs, weight.to(inputs.dtype), bias)


@torch.no_grad()
def sweep(
    head: Sequence[Any], labels: Tensor, factors: Tensor | None = None, needs: Sequence[bool] = ()
) -> Sweep:
    """`head` holds the inputs, the weight and the bias, and `needs` says which need gradients.

    The gradients are those of the sum of the losses, each multiplied by its row of `factors`.
    """
    inputs, weight, bias = head
    needs_inputs, needs_weight, needs_bias = needs or (False, False, False)
    matrix, of_inputs, columns = weight.to(inputs.dtype), [], []
    of_weight: Tensor | None = None
    of_bias = wide(torch.zeros_like(bias)) if needs_bias else None
    # The products of a few hundred rows would leave much of a GPU idle.
    size = max(MOST_LOGITS * (4 if inputs.is_cuda else 1) // len(weight), 1)
    with torch.autocast(inputs.device.type, enabled=False):
        for start in range(0, max(len(inputs), 1), size):
            piece = slice(start, start + size)
            logits, places = wide(product(inputs[piece], matrix, bias)), labels[piece, None]
            chosen = logits.gather(1, places)
            greatest, best, sums = activations.exponentiate_rows(logits)
            columns.append((sums.log() - (chosen - greatest), sums.log() + greatest, best))
            if factors is None or not any(needs):
                del logits
                continue
            factor = factors[piece, None].to(logits.dtype)
            slopes = logits.mul_(factor / sums).scatter_add_(1, places, -factor)
            narrow = slopes.to(inputs.dtype)
            if needs_inputs:
                of_inputs.append(narrow @ matrix)
            if needs_weight and of_weight is None:
                of_weight = wide(narrow.T @ inputs[piece])
            elif of_weight is not None and of_weight.dtype is inputs.dtype:
                of_weight.addmm_(narrow.T, inputs[piece])
            elif of_weight is not None:
                of_weight += narrow.T @ inputs[piece]
            if of_bias is not None:
                of_bias += slopes.sum(0)
            del logits, slopes, narrow  # or the next piece would lie beside this one
    losses, normalisers, best = (torch.cat(column)[:, 0] for column in zip(*columns, strict=True))
    gradients = [torch.cat(of_inputs) if of_inputs else None, of_weight, of_bias]
    return Sweep(losses, normalisers, best, gradients)


def viewed(*head: Any) -> list[Any]:
    """Views end `autograd.grad` here. A tied weight would lead it through the whole model."""
    return [t.view_as(t) if t is not None and t.requires_grad else t for t in head]


def gradients_of(output: Tensor, inputs: Sequence[Any], gradient: Tensor) -> list[Tensor | None]:
    """Differentiates within a backward pass. Inputs that need no gradient get None."""
    are_wanted = [each is not None and each.requires_grad for each in inputs]
    wanted = [each for each, is_wanted in zip(inputs, are_wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(output, wanted, gradient, True, torch.is_grad_enabled()))
    return [next(found) if is_wanted else None for is_wanted in are_wanted]


class CrossEntropy(torch.autograd.Function):
    """Gives each row's loss or, with `is_counted`, the sum over the rows that it marks.

    A sum's gradients are worked out at once, which spares computing the logits again.
    """

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *head, labels, is_counted = arguments
        context.save_for_backward(*head, labels, is_counted)
        found = sweep(head, labels, is_counted, context.needs_input_grad[:3])
        context.gradients = None if is_counted is None else found.gradients
        context.mark_non_differentiable(found.normalisers, found.best)
        losses = found.losses
        result = losses if is_counted is None else torch.where(is_counted, losses, 0).sum()
        return result, found.normalisers, found.best

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        *head, labels, is_counted = context.saved_tensors
        factors = gradient if is_counted is None else gradient * is_counted
        found, context.gradients = context.gradients, None
        if torch.is_grad_enabled():  # for a second derivative
            head = viewed(*head)
            losses = functional.cross_entropy(wide(product(*head)), labels, reduction="none")
            found = gradients_of(losses, head, factors)
        elif found is None:
            found = sweep(head, labels, factors, context.needs_input_grad[:3]).gradients
        else:
            found = [each if each is None else wide(each).mul_(gradient) for each in found]
        return *found, None, None
