"""3x3 convolutions with a quarter of the multiplications, by Winograd's method.

Images are contiguous float32 (N, H, W, C). `tile` is the side of a tile of outputs, 2 or 4.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm, native

TILES = (2, 4)
_CHUNK_BYTES = 4 * 2**20  # of planes: they should stay in the cache until they are used
_CHANNELS_SEEN = 8
_LEAST_TILES = 256  # for the products to be efficient


def is_available() -> bool:
    return gemm.is_available() and native.library("winograd") is not None


def applies(images: Tensor, filters: Tensor, padding: int) -> bool:
    """To a convolution with no stride, dilation or groups."""
    outputs, channels, *taps = filters.shape
    fits = taps == [3, 3] and padding <= 1 and min(images.shape[1:3]) + 2 * padding >= 6
    fills_vectors = channels % 16 == 0 and outputs % 16 == 0
    return fits and fills_vectors and images.dtype is torch.float32


def has_summing_filter(filters: Tensor) -> bool:
    """Whether all the taps of some filter may have one sign, so that it counts or sums.

    Its results have exact zeros and signs, which the subtractions of this method would lose.
    """
    # A filter whose first channels have both signs needs no further look.
    least, most = filters[:, :_CHANNELS_SEEN].flatten(1).aminmax(dim=1)
    return bool(((least >= 0) | (most <= 0)).any())


class _Tiling:
    def __init__(self, images: Tensor, filters: Tensor, padding: int, tile: int) -> None:
        self.padding, self.tile, self.planes = padding, tile, (tile + 2) ** 2
        self.output_size = [side + 2 * padding - 2 for side in images.shape[1:3]]
        self.down, self.across = (-(-side // tile) for side in self.output_size)
        tiles = max(_CHUNK_BYTES // (4 * self.planes * max(filters.shape)), _LEAST_TILES)
        self._chunk, self._images = max(tiles // (self.down * self.across), 1), len(images)

    def chunks(self) -> Iterator[slice]:
        return (slice(at, at + self._chunk) for at in range(0, self._images, self._chunk))

    def _empty(self, rows: int, channels: int) -> Tensor:
        # Planes a power of two apart would compete for the same lines of the cache.
        strides = (rows * channels + 16, channels, 1)
        return torch.empty_strided((self.planes, rows, channels), strides, dtype=torch.float32)

    def _move(self, images: Tensor, planes: Tensor, are_inputs: bool, to_planes: bool) -> None:
        native.call(
            *("winograd", "transform_images", self.tile, are_inputs, to_planes),
            *(images.data_ptr(), planes.data_ptr(), *images.shape),
            *(self.padding if are_inputs else 0, self.down, self.across),
            *(*planes.stride()[:2], torch.get_num_threads()),
        )

    def from_images(self, images: Tensor, are_inputs: bool) -> Tensor:
        planes = self._empty(len(images) * self.down * self.across, images.shape[3])
        self._move(images, planes, are_inputs, to_planes=True)
        return planes

    def to_images(self, planes: Tensor, images: Tensor, are_inputs: bool) -> None:
        self._move(images.zero_() if are_inputs else images, planes, are_inputs, to_planes=False)

    def _move_filters(self, filters: Tensor, planes: Tensor, to_planes: bool) -> None:
        native.call(
            *("winograd", "transform_filters", self.tile, to_planes),
            *(filters.data_ptr(), planes.data_ptr(), *filters.shape[:2]),
            *(*planes.stride()[:2], torch.get_num_threads()),
        )

    def from_filters(self, filters: Tensor) -> Tensor:
        planes = self._empty(*filters.shape[:2])
        self._move_filters(filters.contiguous(), planes, to_planes=True)
        return planes

    def to_filters(self, planes: Tensor) -> Tensor:
        filters = planes.new_empty(*planes.shape[1:], 3, 3)
        self._move_filters(filters, planes, to_planes=False)
        return filters


def forward(images: Tensor, filters: Tensor, padding: int, tile: int) -> Tensor:
    tiling = _Tiling(images, filters, padding, tile)
    outputs = images.new_empty(len(images), *tiling.output_size, len(filters))
    weights = tiling.from_filters(filters).mT
    for chunk in tiling.chunks():
        products = gemm.multiply(tiling.from_images(images[chunk], are_inputs=True), weights)
        tiling.to_images(products, outputs[chunk], are_inputs=False)
    return outputs


def backward(
    gradient: Tensor, images: Tensor, filters: Tensor, padding: int, tile: int, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the images and of the filters, where they are `wanted`."""
    tiling = _Tiling(images, filters, padding, tile)
    of_images = torch.empty_like(images) if wanted[0] else None
    weights = tiling.from_filters(filters) if wanted[0] else None
    total = None
    for chunk in tiling.chunks():
        planes = tiling.from_images(gradient[chunk], are_inputs=False)
        if of_images is not None and weights is not None:
            tiling.to_images(gemm.multiply(planes, weights), of_images[chunk], are_inputs=True)
        if wanted[1]:
            factors = planes.mT, tiling.from_images(images[chunk], are_inputs=True)
            total = gemm.multiply(*factors, out=total, adds=total is not None)
    return of_images, None if total is None else tiling.to_filters(total)
