"""Calls the native convolutions: the direct one, and Winograd's with its fewer multiplications.

Images are float32 tensors of any shape whose memory is a dense (N, H, W, C). Where a kernel cannot
give what torch would, it says so, and the work is left to torch.
"""

import array
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.activation_kinds import NO_ACTIVATION, Activation
from ipukeras.compiler_core.kernels.operators import Pairs, Shape

WINOGRAD, DIRECT = 4, 5
SOURCES = {WINOGRAD: "winograd", DIRECT: "direct"}
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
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
        self.pairs, groups = pairs, inputs[3] // filters[1]
        channels, outputs = filters[1], filters[0] // groups
        # Narrow groups are joined to fill a vector, with zeros between their filters.
        is_narrow = 1 < channels == outputs < _LANES
        joined = self._joined = math.gcd(groups, _LANES // channels) if is_narrow else 1
        self._wide = filters[0], channels * joined, *filters[2:]
        counts = groups // joined, channels * joined, outputs * joined
        sizes = inputs[0], *counts, *inputs[1:3], *results[1:3]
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
        filters = filters.contiguous() if self._joined == 1 else self._widened(filters)
        addresses = [0 if each is None else each.data_ptr() for each in (*epilogue[:2], residual)]
        packed = array.array("b", _EPILOGUE.pack(*addresses, *epilogue.activation, epilogue.eps))
        tensors = source.data_ptr(), filters.data_ptr(), result.data_ptr()
        rest = packed.buffer_info()[0], is_backward, torch.get_num_threads()
        return bool(native.call(*self._sweep, self._address, *tensors, *rest))

    def correlate(self, images: Tensor, gradient: Tensor) -> Tensor | None:
        """Returns the gradient of the filters."""
        result = images.new_empty(self._wide)
        given = self._address, images.data_ptr(), gradient.data_ptr(), result.data_ptr()
        if not native.call(*self._correlate, *given, torch.get_num_threads()):
            return None
        return result if self._joined == 1 else self._diagonal(result).reshape(self.filters)

    def _diagonal(self, wide: Tensor) -> Tensor:
        """The part of joined groups' filters that stays within the original groups."""
        joined, channels, each = self._joined, self.filters[1], math.prod(self.filters[1:])
        blocks = wide.view(-1, joined, channels, joined, each)
        return blocks.diagonal(0, 1, 3).movedim(-1, 1)

    def _widened(self, filters: Tensor) -> Tensor:
        diagonal = self._diagonal(wide := filters.new_zeros(self._wide))
        diagonal.copy_(filters.detach().reshape(diagonal.shape))
        return wide
