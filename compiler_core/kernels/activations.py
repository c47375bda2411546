"""GELU, Mish and the exponentials of a softmax, for float32 tensors in the eager tier."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, native
from ipukeras.compiler_core.kernels.passes import are_plain, current

_LEAST_VALUES = 2**13
_GELUS, _MISH = {"none": 0, "tanh": 1}, 2


def is_ours(*tensors: Tensor) -> bool:
    is_usual = are_plain(*tensors) and tensors[0].numel() >= _LEAST_VALUES
    return is_usual and gemm.is_suited() and native.library("activations") is not None


def _run(x: Tensor, gradient: Tensor | None, form: int | None) -> Any:
    """Leaves to torch what is small, has gaps, or gives a result that is not finite."""
    given = [x] if gradient is None else [x, gradient]
    if form is None or not is_ours(*given):
        return NotImplemented
    out = torch.empty_like(x)
    if any((each.shape, each.stride()) != (out.shape, out.stride()) for each in given):
        return NotImplemented
    addresses = out.data_ptr(), x.data_ptr(), 0 if gradient is None else gradient.data_ptr()
    numbers = x.numel(), form, torch.get_num_threads()
    return NotImplemented if native.call("activations", "activate", *addresses, *numbers) else out


def gelu(x: Tensor, approximate: str = "none") -> Any:
    return _run(x, None, _GELUS.get(approximate))


def gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return _run(x, gradient, _GELUS.get(approximate))


def mish(x: Tensor) -> Any:
    return _run(x, None, _MISH)


def mish_backward(gradient: Tensor, x: Tensor) -> Any:
    return _run(x, gradient, _MISH)


def exponentiate_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns a matrix into the exponentials of its entries less the greatest of their row.

    Returns three columns: each row's greatest entry, the place of that, and the new row's sum.
    """
    if not (current.kernels and x.is_contiguous() and is_ours(x)):
        greatest, places = x.max(1, keepdim=True)
        return greatest, places, x.sub_(greatest).exp_().sum(1, keepdim=True)
    rows = len(x)
    found = x.new_empty(rows, 1), x.new_empty(rows, 1, dtype=torch.int64), x.new_empty(rows, 1)
    addresses = (each.data_ptr() for each in (x, *found))
    native.call("activations", "exponentiate_rows", *addresses, *x.shape, torch.get_num_threads())
    return found
