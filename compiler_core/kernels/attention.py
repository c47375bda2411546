"""Scaled dot-product attention in float32, by a kernel that holds only a block of its scores.

Here it stands in for torch's fused kernel. A call with a result that is not finite is left to that.
"""

import array
import struct

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, hashing, native
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private

_LEAST_PRODUCTS = 2**18  # of the scores. With fewer, the cost of the call decides
_JOB = struct.Struct("11q2d60q")  # `Attention` in attention.cpp
_ABSENT = (0,) * 5
Site = tuple[Tensor, int]  # the key and the salt of a dropout mask


def is_available() -> bool:
    return gemm.is_suited() and native.library("attention") is not None


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Whatever torch would refuse does not fit, nor does much that is rare."""
    if not (query.ndim == key.ndim == 4 and key.shape == value.shape and key.numel()):
        return False
    (batches, heads, queries, depth), (_, key_heads, keys, _) = query.shape, key.shape
    if key.shape != (batches, key_heads, keys, depth) or heads % key_heads:
        return False
    if mask is not None:
        sizes = zip(mask.shape[::-1], (keys, queries, heads, batches), strict=False)
        if mask.ndim not in (2, 4) or any(size not in (1, whole) for size, whole in sizes):
            return False
    are_dense = all(t.dtype is torch.float32 and t.stride(3) == 1 for t in (query, key, value))
    is_large = min(queries, depth) >= 8 and query.numel() * keys >= max(_LEAST_PRODUCTS, 1)
    has_unseen_keys = is_causal and keys > queries  # whose NaN would reach torch's result
    return are_dense and is_large and not has_unseen_keys and is_available()


def has_run(
    function: str,
    tensors: tuple[Tensor | None, ...],
    is_causal: bool,
    scale: float | None,
    dropout: float = 0.0,
    site: Site | None = None,
) -> bool:
    """`tensors` are in the order of the job, and may end early."""
    query, key, value, mask, *rest = tensors
    assert query is not None and key is not None
    (batches, heads, queries, depth), (_, key_heads, keys, _) = query.shape, key.shape
    mask = None if mask is None else mask.expand(batches, heads, queries, keys)
    numbers = [batches, heads, key_heads, queries, keys, depth, is_causal, site is not None]
    numbers += (0, 0, 0) if site is None else (*hashing.words(*site), hashing.limit(1 - dropout))
    factors = depth**-0.5 if scale is None else scale, 1 / (1 - dropout)
    layouts: list[int] = []
    for each in (query, key, value, mask, *rest, *[None] * (12 - len(tensors))):
        layouts += _ABSENT if each is None else (each.data_ptr(), *each.stride(), 0)[:5]
    job = array.array("q", _JOB.pack(*numbers, *factors, *layouts))
    return not native.call("attention", function, job.buffer_info()[0], torch.get_num_threads())


def by_position(like: Tensor, *sizes: int) -> Tensor:
    """Has `like`'s batches, heads and positions, and keeps the heads of a position together."""
    batches, heads, positions, _ = like.shape
    return like.new_empty(batches, positions, heads, *sizes).transpose(1, 2)


def replaces_fused(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> bool:
    """torch's fused kernel is behind only by its products."""
    is_usual = not dropout_p and (attn_mask is None or attn_mask.dtype is torch.float32)
    is_usual = is_usual and query.is_cpu and kernels.has("slow BLAS")
    return is_usual and fits(query, key, value, attn_mask, is_causal)


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result and the log-sum-exps, laid out as torch's are."""
    inputs, results = (query, key, value), (torch.empty_like(query), by_position(query))
    is_ours = torch_private.has_values(query) and results[0].stride(3) == 1
    if is_ours and has_run("attend", (*inputs, attn_mask, *results), is_causal, scale):
        return results
    return torch_private.fused_attention(*inputs, 0.0, is_causal, attn_mask=attn_mask, scale=scale)


def fused_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    shifts: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    inputs = query, key, value
    results = tuple(by_position(each, query.shape[3]) for each in inputs)
    is_whole = gradient.shape == out.shape == query.shape and shifts.shape == query.shape[:3]
    tensors = (*inputs, attn_mask, out, shifts, None, gradient, *results)
    is_ours = is_whole and torch_private.has_values(query)
    if is_ours and has_run("attend_backward", tensors, is_causal, scale):
        return results
    return torch_private.fused_attention_backward(
        gradient, *inputs, out, shifts, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )


_INPUTS = "Tensor query, Tensor key, Tensor value"
_OPTIONS = "float dropout_p=0.0, bool is_causal=False, Tensor? attn_mask=None, float? scale=None"
OPERATORS = {
    torch_private.fused_attention: define(
        "fused_attention", f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)", fused
    ),
    torch_private.fused_attention_backward: define(
        "fused_attention_backward",
        f"(Tensor gradient, {_INPUTS}, Tensor out, Tensor shifts, {_OPTIONS})"
        " -> (Tensor, Tensor, Tensor)",
        fused_backward,
    ),
}
