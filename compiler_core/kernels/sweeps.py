"""Calls the native convolutions: the direct one, and Winograd's with its fewer multiplications.

Images are float32 tensors of any shape whose memory is a dense (N, H, W, C). Where a kernel cannot
give what torch would, it says so, and the work is left to torch.
"""

import array
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.activation_kinds import NO_ACTIVATION, Activation
from ipukeras.compiler_core.kernels.operators import Pairs, Shape

WINOGRAD, DIRECT = 4, 5
SOURCES = {WINOGRAD: "winograd", DIRECT: "direct"}
_EPILOGUE = struct.Struct("3Pi3f")


class Epilogue(NamedTuple):
    """What follows the sums. Any residual is added before the activation."""

    bias: Tensor | None = None
    statistics: Tensor | None = None  # a batch norm's mean, variance, weight and bias, joined
    eps: float = 0.0
    activation: Activation = NO_ACTIVATION


NOTHING = Epilogue()


def is_built(kernel: int) -> bool:
    return native.library(SOURCES[kernel]) is not None


class Job:
    """The sizes of one convolution. `inputs` and `results` are (N, H, W, C)."""

    def __init__(
        self, inputs: Shape, results: Shape, filters: Shape, pairs: Pairs, kernel: int
    ) -> None:
        self.inputs, self.results, self.filters, self.kernel = inputs, results, filters, kernel
        groups = inputs[3] // filters[1]
        sizes = inputs[0], groups, filters[1], filters[0] // groups, *inputs[1:3], *results[1:3]
        self._numbers = array.array("q", (*sizes, *filters[2:], *pairs[0], *pairs[1], *pairs[2]))
        self._address = self._numbers.buffer_info()[0]
        source, unit = SOURCES[kernel], "pixels" if kernel == DIRECT else "tiles"
        self._sweep, self._correlate = (source, f"sweep_{unit}"), (source, f"correlate_{unit}")

    def sweep(
        self,
        source: Tensor,
        filters: Tensor,
        result: Tensor,
        is_backward: bool,
        epilogue: Epilogue = NOTHING,
        residual: Tensor | None = None,
    ) -> bool:
        """Returns whether it has filled `result`. Going backward is a transposed convolution."""
        filters = filters.contiguous()
        addresses = [0 if each is None else each.data_ptr() for each in (*epilogue[:2], residual)]
        packed = array.array("b", _EPILOGUE.pack(*addresses, *epilogue.activation, epilogue.eps))
        tensors = source.data_ptr(), filters.data_ptr(), result.data_ptr()
        rest = packed.buffer_info()[0], is_backward, torch.get_num_threads()
        return bool(native.call(*self._sweep, self._address, *tensors, *rest))

    def correlate(self, images: Tensor, gradient: Tensor) -> Tensor | None:
        """Returns the gradient of the filters."""
        result = images.new_empty(self.filters)
        given = self._address, images.data_ptr(), gradient.data_ptr(), result.data_ptr()
        return result if native.call(*self._correlate, *given, torch.get_num_threads()) else None
