"""3x3 convolutions with a quarter of the multiplications, by Winograd's method.

Images are contiguous float32 (N, H, W, C). `tile` is the side of a tile of outputs, 2 or 4.
A result is None where the method cannot give what the direct sums would, and is left to torch.
"""

import array
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, native

TILES = (2, 4)
_CHUNK_BYTES = 4 * 2**20  # of planes: they should stay in the cache until they are used
_CHANNELS_SEEN = 8
_LEAST_TILES = 256  # for the products to be efficient
_FROM_INPUTS, _FROM_OUTPUTS, _FROM_FILTERS, _TO_INPUTS, _TO_OUTPUTS, _TO_FILTERS = range(6)


def is_available() -> bool:
    return gemm.is_available() and native.library("winograd") is not None


def applies(images: Tensor, filters: Tensor, padding: int) -> bool:
    """To a convolution with no stride, dilation or groups."""
    outputs, channels, *taps = filters.shape
    fits = taps == [3, 3] and padding <= 1 and min(images.shape[1:3]) + 2 * padding >= 6
    fills_vectors = channels % 16 == 0 and outputs % 16 == 0
    return fits and fills_vectors and images.dtype is torch.float32


def has_exact_filter(filters: Tensor) -> bool:
    """Whether some filter may count or sum: all its taps have one sign, or are whole numbers.

    A module may compare such results for equality, and this method would round them.
    """
    # A filter whose first channels are neither needs no further look.
    taps = filters[:, :_CHANNELS_SEEN].flatten(1)
    least, most = taps.aminmax(dim=1)
    return bool(((least >= 0) | (most <= 0) | ((least % 1 == 0) & (most % 1 == 0))).any())


@dataclasses.dataclass
class _Job:
    """One convolution, on contiguous tensors. In the backward pass they may hold gradients."""

    inputs: Tensor
    filters: Tensor
    outputs: Tensor
    padding: int
    tile: int

    @property
    def _tiles(self) -> list[int]:
        return [-(-side // self.tile) for side in self.outputs.shape[1:3]]

    def chunks(self) -> Iterator[tuple[slice, "_Job"]]:
        tiles = _CHUNK_BYTES // (4 * (self.tile + 2) ** 2 * max(self.filters.shape))
        size = max(max(tiles, _LEAST_TILES) // math.prod(self._tiles), 1)
        for rows in (slice(at, at + size) for at in range(0, len(self.inputs), size)):
            yield (
                rows,
                dataclasses.replace(self, inputs=self.inputs[rows], outputs=self.outputs[rows]),
            )

    def move(self, way: int, planes: Tensor) -> bool:
        """Transforms to or from `planes`, and returns whether the result can be trusted."""
        addresses = map(Tensor.data_ptr, (self.inputs, self.filters, self.outputs))
        sizes = *self.inputs.shape, *self.outputs.shape[1:], self.padding, self.tile, *self._tiles
        job = array.array("q", (*addresses, *sizes))
        given = job.buffer_info()[0], planes.data_ptr(), *planes.stride()[:2]
        return bool(native.call("winograd", "move_tiles", way, *given, torch.get_num_threads()))

    def planes(self, way: int) -> Tensor:
        rows = len(self.inputs) * math.prod(self._tiles)
        rows = len(self.filters) if way == _FROM_FILTERS else rows
        channels = (self.outputs if way == _FROM_OUTPUTS else self.inputs).shape[3]
        # Planes a power of two apart would compete for the same lines of the cache.
        strides = (rows * channels + 16, channels, 1)
        planes = self.inputs.new_empty_strided(((self.tile + 2) ** 2, rows, channels), strides)
        self.move(way, planes)
        return planes


def forward(images: Tensor, filters: Tensor, padding: int, tile: int) -> Tensor | None:
    size = [side + 2 * padding - 2 for side in images.shape[1:3]]
    outputs = images.new_empty(len(images), *size, len(filters))
    job = _Job(images, filters.contiguous(), outputs, padding, tile)
    weights = job.planes(_FROM_FILTERS).mT
    for _, chunk in job.chunks():
        if not chunk.move(_TO_OUTPUTS, gemm.multiply(chunk.planes(_FROM_INPUTS), weights)):
            return None
    return outputs


def backward(
    gradient: Tensor, images: Tensor, filters: Tensor, padding: int, tile: int, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the images and of the filters, where they are `wanted`."""
    job = _Job(images, filters.contiguous(), gradient, padding, tile)
    of_images = torch.empty_like(images) if wanted[0] else None
    weights = job.planes(_FROM_FILTERS) if wanted[0] else None
    total = None
    for rows, chunk in job.chunks():
        planes = chunk.planes(_FROM_OUTPUTS)
        if of_images is not None and weights is not None:
            back = dataclasses.replace(chunk, inputs=of_images[rows].zero_())
            of_images = of_images if back.move(_TO_INPUTS, gemm.multiply(planes, weights)) else None
        if wanted[1]:
            factors = planes.mT, chunk.planes(_FROM_INPUTS)
            total = gemm.multiply(*factors, out=total, adds=total is not None)
    if total is None:
        return of_images, None
    job.filters = filters.new_empty(filters.shape)
    return of_images, job.filters if job.move(_TO_FILTERS, total) else None
