"""Layers that other libraries spell out, as one function each, for packed tensors and plain ones.

Each returns None unless its arguments are usual ones in float32.
"""

from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.kernels.decoder_layers import Gate, Kernel, RMSNorm
from ipukeras.compiler_core.padding import remade
from ipukeras.compiler_core.padding.packed import Packed, vectors_of
from ipukeras.compiler_core.utils import torch_private


def _applied(kernel: Kernel, x: Any, given: list[Tensor] | None) -> Tensor | None:
    if not (given and torch_private.may_save_other_tensors() and kernel.takes(*given)):
        return None
    if type(x) is not Packed:
        return kernel(*given)
    # The rows are made again from a copy of a weight, since the pass may go on to change it.
    sources = [each.detach().clone() if type(each) is nn.Parameter else each for each in given]
    return x.like(remade.note(kernel(*given), kernel.result, *sources))


def rms_norm(x: Any, weight: Any, epsilon: float) -> Tensor | None:
    given = vectors_of(x) if type(weight) is nn.Parameter else None
    return _applied(RMSNorm(epsilon), x, given and [*given, weight])


def gated(activation: str, x: Any, other: Any) -> Tensor | None:
    """Returns `activation(x) * other`, for "silu" or "gelu_tanh"."""
    return _applied(Gate(activation), x, vectors_of(x, other))
