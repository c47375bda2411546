"""Random bits as a hash of a key, a salt and each element's position.

A trace holds one operator for it. Inductor gets its arithmetic, which fuses with whatever uses the
bits. A stage of a pipeline that is not compiled runs it as one native loop.
"""

import math
from collections.abc import Sequence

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


def _at_once(key: Tensor, salt: int, shape: Sequence[int]) -> Tensor:
    if not torch_private.has_values(key):
        return key.new_empty(shape)
    if not (key.is_cpu and native.library("hashing")):
        return spelled_out(key, salt, shape)
    bits, (first, second) = key.new_empty(shape), key.tolist()
    salted = first ^ salt, second ^ (salt >> 31)
    native.call("hashing", "hash_positions", bits.data_ptr(), bits.numel(), *salted)
    return bits


hashed_bits = define("hashed_bits", "(Tensor key, int salt, int[] shape) -> Tensor", _at_once)
