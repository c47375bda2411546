"""GELU of float32 tensors in the eager tier. torch's kernels of it are slow, but for one."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, native
from ipukeras.compiler_core.kernels.passes import are_plain

_LEAST_VALUES = 2**15


def _run(x: Tensor, gradient: Tensor | None, approximate: str) -> Any:
    """Leaves to torch what is small, has gaps, or gives a result that is not finite."""
    given = [x] if gradient is None else [x, gradient]
    is_usual = approximate in ("none", "tanh") and are_plain(*given) and x.numel() >= _LEAST_VALUES
    if not (is_usual and gemm.is_suited() and native.library("gelu")):
        return NotImplemented
    out = torch.empty_like(x)
    if any((each.shape, each.stride()) != (out.shape, out.stride()) for each in given):
        return NotImplemented
    addresses = out.data_ptr(), x.data_ptr(), 0 if gradient is None else gradient.data_ptr()
    numbers = x.numel(), approximate == "tanh", torch.get_num_threads()
    return NotImplemented if native.call("gelu", "gelu", *addresses, *numbers) else out


def forward(x: Tensor, approximate: str = "none") -> Any:
    """For the exact form, torch has oneDNN's kernel, which is faster than ours."""
    return _run(x, None, approximate) if approximate == "tanh" else NotImplemented


def backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return _run(x, gradient, approximate)
