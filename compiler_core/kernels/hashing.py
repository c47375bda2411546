"""Random bits as a hash of a key, a salt and each element's position.

A trace holds one operator for it. Inductor gets its arithmetic, which fuses with whatever uses the
bits. A stage of a pipeline that is not compiled runs it as one native loop.
"""

import array
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.utils import torch_private


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def spelled_out(key: Tensor, salt: int, shape: Sequence[int]) -> Tensor:
    """Uniform int32 values. The shifts are masked because torch's are arithmetic."""
    bits = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).view(shape)
    bits = (bits ^ (key[0] ^ _signed(salt))) * _signed(0x9E3779B1)
    bits = bits ^ ((bits >> 16) & 0xFFFF)
    bits = (bits + (key[1] ^ _signed(salt >> 31))) * _signed(0x85EBCA6B)
    return (bits ^ ((bits >> 13) & 0x7FFFF)) * _signed(0xC2B2AE35)


def words(key: Tensor, salt: int) -> tuple[int, int]:
    """What a native routine needs of the key and the salt."""
    first, second = key.tolist()
    return _signed(first ^ salt), _signed(second ^ (salt >> 31))


def limit(probability: float) -> int:
    """The bits are below it with that probability."""
    if not 0 <= probability <= 1:
        raise ValueError(f"A probability must be from 0 to 1, but is {probability}.")
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def can_fill(mask: Tensor) -> bool:
    is_dense = mask.dtype is torch.float32 and mask.is_contiguous() and 0 < mask.numel() < 2**31
    return is_dense and not torch_private.has_dispatch_mode() and bool(native.library("hashing"))


def of_rows(
    key: Tensor,
    salt: int,
    shape: Sequence[int],
    rows: Tensor | None = None,
    mask: tuple[Tensor, int] | None = None,
) -> Tensor:
    """The bits of `shape`, or of those `rows` of a longer tensor.

    `mask` is a tensor that `can_fill`, and a limit. It gets ones where the bits are below that.
    """
    if mask is None and not (key.is_cpu and native.library("hashing")):
        longer = shape if rows is None else (int(rows[-1]) + 1, *shape[1:])
        return spelled_out(key, salt, longer)[... if rows is None else rows]
    result, below = mask or (key.new_empty(shape), 0)
    listed = (0, 1) if rows is None else (rows.data_ptr(), len(rows))
    native.call(
        *("hashing", "hash_positions", result.data_ptr(), result.numel(), *listed),
        *(*words(key, salt), mask is not None, below),
    )
    return result


class Dropout(NamedTuple):
    """Dropout of those `rows` of a longer tensor. The backward pass hashes the mask again."""

    key: Tensor
    salt: int
    rows: Tensor
    probability: float

    def result(self, x: Tensor) -> Tensor:
        below, factor = limit(1 - self.probability), array.array("f", [1 / (1 - self.probability)])
        if not torch_private.are_ordinary_floats(x):
            return x * (of_rows(self.key, self.salt, x.shape, self.rows) < below) * factor[0]
        x, out = x.contiguous(), x.new_empty(x.shape)
        addresses = (each.data_ptr() for each in (out, x, self.rows))
        numbers = len(x), x[0].numel(), *words(self.key, self.salt), below
        native.call("hashing", "drop", *addresses, *numbers, factor.buffer_info()[0])
        return out

    def __call__(self, x: Tensor) -> Tensor:
        return _Dropped.apply(self, x)


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dropout: Dropout, x: Tensor) -> Tensor:
        context.dropout = dropout
        return dropout.result(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.dropout(gradient)


def _at_once(key: Tensor, salt: int, shape: Sequence[int]) -> Tensor:
    return of_rows(key, salt, shape) if torch_private.has_values(key) else key.new_empty(shape)


hashed_bits = define("hashed_bits", "(Tensor key, int salt, int[] shape) -> Tensor", _at_once)
