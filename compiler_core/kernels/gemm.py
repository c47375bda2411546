"""Large float32 matrix products, or batches of them, by a kernel of our own."""

import array

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native


def is_suited() -> bool:
    """Its tiles suit the registers of AVX2 and AVX-512."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_available() -> bool:
    return is_suited() and native.library("gemm") is not None


def _described(matrices: Tensor) -> tuple[int, ...]:
    return matrices.data_ptr(), *(0, *matrices.stride())[-3:]


def multiply(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """No size may be zero. `bias` is a dense row, and `out`, to which it `adds`, has dense rows."""
    *batches, rows, inner = left.shape
    columns = right.shape[-1]
    result = left.new_empty(*batches, rows, columns) if out is None else out
    sizes = *(batches or [1]), rows, inner, columns, adds
    addresses = *_described(left), *_described(right), *_described(result)
    job = array.array("q", (*sizes, *addresses, 0 if bias is None else bias.data_ptr()))
    native.call("gemm", "multiply_all", job.buffer_info()[0], torch.get_num_threads())
    return result
