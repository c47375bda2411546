"""Our attention where torch would write all the weights out: under dropout, or for a learned mask.

The dropout mask is the one that the written-out form would draw, and is never stored.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import attention, hashing
from ipukeras.compiler_core.kernels.attention import Site
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.utils import torch_private


class _WrittenOut:
    """The same sums in torch's operators, for infinities, NaN and second derivatives."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
    ) -> None:
        is_causal, self._scale, dropout, random_key, salt = options
        self._query, self._group = query, query.shape[1] // key.shape[1]
        self._key, self._value = (each.repeat_interleave(self._group, 1) for each in (key, value))
        scores = query * self._scale @ self._key.mT
        if is_causal:
            mask = scores.new_full(scores.shape[2:], -torch.inf).triu(1)
        self._weights = torch_private.safe_softmax(scores if mask is None else scores + mask, 3)
        self._kept: Tensor | float = 1.0
        if random_key is not None:
            bits = hashing.hashed_bits(random_key, salt, scores.shape)
            self._kept = (bits < hashing.limit(1 - dropout)).to(scores.dtype) / (1 - dropout)

    def result(self) -> Tensor:
        return self._weights * self._kept @ self._value

    def gradients(self, gradient: Tensor) -> list[Tensor]:
        """Of the query, the key, the value and the scores."""
        weights, of_weights = self._weights, gradient @ self._value.mT * self._kept
        of_scores = weights * (of_weights - (weights * of_weights).sum(3, True))
        shared = of_scores.mT @ self._query * self._scale, (weights * self._kept).mT @ gradient
        summed = (x.reshape(len(x), -1, self._group, *x.shape[2:]).sum(2) for x in shared)
        return [of_scores @ self._key * self._scale, *summed, of_scores]


def _has_run(function: str, tensors: tuple[Tensor | None, ...], *options: Any) -> bool:
    is_causal, scale, dropout, random_key, salt = options
    site = None if random_key is None else (random_key, salt)
    return attention.has_run(function, tensors, is_causal, scale, dropout, site)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, query = arguments[:4], arguments[4:], arguments[0]
    out, statistics = query.new_empty(query.shape), query.new_empty(2, *query.shape[:3])
    tensors = (*inputs, out, *statistics.unbind())
    if torch_private.has_values(query) and not _has_run("attend", tensors, *options):
        out.copy_(_WrittenOut(*arguments).result())
        statistics.fill_(torch.nan)  # so that the backward pass is written out too
    return out, statistics


def _backward(
    gradient: Tensor, out: Tensor, statistics: Tensor, learns_mask: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    inputs, options = arguments[:4], arguments[4:]
    results = [attention.by_position(each, out.shape[3]) for each in inputs[:3]]
    of_scores = out.new_empty(*out.shape[:3], inputs[1].shape[2] * learns_mask)
    results += [of_scores] * learns_mask
    if torch_private.has_values(out):
        tensors = (*inputs, out, *statistics.unbind(), gradient, *results)
        if not _has_run("attend_backward", tensors, *options):
            written = _WrittenOut(*arguments).gradients(gradient)
            torch_private.copy_each(results, written[: len(results)])
    return *results[:3], of_scores


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float scale, "
    "float dropout, Tensor? random_key, int salt"
)
_attend = define("attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward)
_attend_backward = define(
    "attention_backward",
    f"(Tensor gradient, Tensor out, Tensor statistics, bool learns_mask, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        out, statistics = _attend(*arguments)
        context.save_for_backward(out, statistics, *arguments[:4])
        context.options = arguments[4:]
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, statistics, *inputs = context.saved_tensors
        arguments, learns_mask = (*inputs, *context.options), context.needs_input_grad[3]
        if torch.is_grad_enabled() or not _is_real(gradient):
            *found, of_scores = _WrittenOut(*arguments).gradients(gradient)
        else:
            *found, of_scores = _attend_backward(gradient, out, statistics, learns_mask, *arguments)
        of_mask = of_scores.sum_to_size(inputs[3].shape) if learns_mask else None
        return *found, of_mask, *[None] * len(context.options)


def _is_real(tensor: Tensor) -> bool:
    """Whether it is plain memory of the CPU, or stands for such in a trace."""
    is_traced = not torch_private.has_values(tensor)
    return torch_private.is_ordinary(tensor) or (is_traced and tensor.is_cpu)


def attend(
    next_site: Callable[[], Site],
    is_traced: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Stands in for `scaled_dot_product_attention` above autograd, or returns `NotImplemented`.

    Only our own trace takes the key as an input. In any other, the mask would never change.
    """
    masks = [] if attn_mask is None else [attn_mask]
    is_written_out = 0 < dropout_p < 1 or (not dropout_p and any(m.requires_grad for m in masks))
    is_real = _is_real if is_traced else torch_private.is_ordinary
    if not (is_written_out and all(map(is_real, (query, key, value, *masks)))):
        return NotImplemented
    is_ours = (
        torch_private.has_plain_autograd()
        and all(mask.dtype in (torch.bool, torch.float32) and not is_causal for mask in masks)
        and attention.fits(query, key, value, attn_mask, is_causal)
        and (enable_gqa or key.shape[1] == query.shape[1])
        and query.numel() // query.shape[3] * key.shape[2] < 2**31  # as the hash numbers them
    )
    if not is_ours:
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        masks = [query.new_zeros(()).where(attn_mask, -torch.inf)]
    inputs = query, key, value, *masks
    # The written-out form keeps only tensors of its own, so the caller may go on to change theirs.
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    kept = [each.clone() if learns else each for each in inputs]
    scale = query.shape[3] ** -0.5 if scale is None else scale
    site = next_site() if dropout_p else (None, 0)
    return _Attention.apply(*[*kept, None][:4], is_causal, scale, dropout_p, *site).clone()
