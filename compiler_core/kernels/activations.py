"""GELU and Mish of float32 tensors in the eager tier. torch's kernels are slow, but for one."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, native
from ipukeras.compiler_core.kernels.passes import are_plain

_LEAST_VALUES = 2**13
_GELUS, _MISH = {"none": 0, "tanh": 1}, 2


def _run(x: Tensor, gradient: Tensor | None, form: int | None) -> Any:
    """Leaves to torch what is small, has gaps, or gives a result that is not finite."""
    given = [x] if gradient is None else [x, gradient]
    is_usual = form is not None and are_plain(*given) and x.numel() >= _LEAST_VALUES
    if not (is_usual and gemm.is_suited() and native.library("activations")):
        return NotImplemented
    out = torch.empty_like(x)
    if any((each.shape, each.stride()) != (out.shape, out.stride()) for each in given):
        return NotImplemented
    addresses = out.data_ptr(), x.data_ptr(), 0 if gradient is None else gradient.data_ptr()
    numbers = x.numel(), form or 0, torch.get_num_threads()
    return NotImplemented if native.call("activations", "activate", *addresses, *numbers) else out


def gelu(x: Tensor, approximate: str = "none") -> Any:
    """For the exact form, torch has oneDNN's kernel, which is faster than ours."""
    return _run(x, None, _GELUS[approximate]) if approximate == "tanh" else NotImplemented


def gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return _run(x, gradient, _GELUS.get(approximate))


def mish(x: Tensor) -> Any:
    return _run(x, None, _MISH)


def mish_backward(gradient: Tensor, x: Tensor) -> Any:
    return _run(x, gradient, _MISH)
