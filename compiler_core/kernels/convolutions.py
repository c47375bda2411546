"""2-D convolutions with channels last, each by a kernel that suits it.

The two operators here take and return contiguous (N, H, W, C) tensors. Their layout is thus
beyond doubt, and Inductor lays out everything between them to match.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import (
    checks,
    depthwise,
    gemm,
    native,
    pointwise,
    unfolded,
    winograd,
)
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.utils import torch_private

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_LEAST_PRODUCTS = 2**24  # below this, the cost of the calls decides
_MOST_FILTER_BYTES = 2**23  # for tiles of 4, which hold them at four times their size
_MOST_FRAME, _SMALL_FRAME = 8, 2**12  # a padded copy of an image: times its pixels, plus these
_FILTERS_IN_TILES = 50  # what it costs to transform the filters
_TORCH, _DEPTHWISE, _UNFOLDED, _POINTWISE = 0, 1, 3, 5
_BY_PAIRS: dict[int, Any] = {_DEPTHWISE: depthwise, _UNFOLDED: unfolded, _POINTWISE: pointwise}


class Geometry(NamedTuple):
    """Plain numbers: lists in an operator's signature would add seconds to every build."""

    stride_down: int
    stride_across: int
    padding_down: int
    padding_across: int
    dilation_down: int
    dilation_across: int
    groups: int
    kernel: int = _TORCH  # or a key of `_BY_PAIRS`, or the side of Winograd's tile

    @classmethod
    def of(cls, groups: int, *pairs: list[int]) -> "Geometry":
        return cls._make([*(n for pair in pairs for n in (pair[0], pair[-1])), groups, _TORCH])

    @property
    def pairs(self) -> tuple[Any, ...]:
        return self[0:2], self[2:4], self[4:6]


def _kernel_now(chosen: int, images: Tensor, filters: Tensor) -> int:
    """Returns the kernel that the shapes chose, unless the values rule it out."""
    if not torch_private.has_values(images):
        return _TORCH
    return _TORCH if chosen in winograd.TILES and winograd.has_exact_filter(filters) else chosen


def forward(images: Tensor, filters: Tensor, *numbers: int) -> Tensor:
    geometry = Geometry(*numbers)
    kernel, result = _kernel_now(geometry.kernel, images, filters), None
    if kernel in _BY_PAIRS:
        result = _BY_PAIRS[kernel].forward(images.contiguous(), filters, geometry.pairs)
    elif kernel in winograd.TILES:
        result = winograd.forward(images.contiguous(), filters, geometry.padding_down, kernel)
    if result is not None:
        return result
    stride, padding, dilation = geometry.pairs
    first = images.permute(TO_FIRST)
    result = torch.conv2d(first, filters, None, stride, padding, dilation, geometry.groups)
    return result.permute(TO_LAST).contiguous()


def backward(gradient: Tensor, images: Tensor, filters: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """torch computes each gradient that is wanted, and that our kernel does not give."""
    geometry, wanted = Geometry(*rest[:-2]), list(rest[-2:])
    kernel, of_images, of_filters = _kernel_now(geometry.kernel, images, filters), None, None
    if kernel != _TORCH:
        tensors = gradient.contiguous(), images.contiguous(), filters
        if kernel in _BY_PAIRS:
            of_images, of_filters = _BY_PAIRS[kernel].backward(*tensors, geometry.pairs, wanted)
        else:
            padding = geometry.padding_down
            of_images, of_filters = winograd.backward(*tensors, padding, kernel, wanted)
    missing = [wanted[0] and of_images is None, wanted[1] and of_filters is None]
    if any(missing):
        theirs = aten.convolution_backward.default(
            *(gradient.permute(TO_FIRST), images.permute(TO_FIRST), filters, None),
            *(*geometry.pairs, False, [0, 0], geometry.groups, [*missing, False]),
        )
        of_images = theirs[0].permute(TO_LAST) if missing[0] else of_images
        of_filters = theirs[1] if missing[1] else of_filters
    results = of_images, of_filters
    return tuple(images.new_empty(0) if each is None else each.contiguous() for each in results)


_DENSE = torch.Tag.needs_contiguous_strides
_GEOMETRY = ", ".join(f"int {name}" for name in Geometry._fields)
convolve = define(
    "convolve", f"(Tensor images, Tensor filters, {_GEOMETRY}) -> Tensor", forward, _DENSE
)
convolve_backward = define(
    "convolve_backward",
    f"(Tensor gradient, Tensor images, Tensor filters, {_GEOMETRY}, bool of_images, "
    "bool of_filters) -> (Tensor, Tensor)",
    backward,
    _DENSE,
)


def geometry_of(
    images: Tensor, filters: Tensor, bias: Tensor | None, settings: Any, gradient: Tensor | None
) -> Geometry | None:
    """Chooses the kernel, in both tiers. Returns None for a call that torch refuses or transposes.

    The tensors are (N, C, H, W), and `settings` are the other arguments of `aten.convolution`.
    """
    stride, padding, dilation, is_transposed, _, groups = settings
    if is_transposed:
        return None
    shape = checks.result_shape(aten.convolution.default, images, filters, bias, *settings)
    if shape is None or min(dilation) < 1:  # which torch notices only when there are rows
        return None
    if gradient is not None and (gradient.shape, gradient.dtype) != (shape, images.dtype):
        return None
    geometry, sides = Geometry.of(groups, stride, padding, dilation), images.shape[2:]
    # Our kernels frame an image in zeros, as wide as the padding or as a filter's reach.
    steps = zip(sides, filters.shape[2:], *geometry.pairs[1:], strict=True)
    frame = math.prod(side + 2 * max(pad, (taps - 1) * gap) for side, taps, pad, gap in steps)
    if not (images.numel() and frame <= _MOST_FRAME * math.prod(sides) + _SMALL_FRAME):
        return geometry
    last = images.permute(TO_LAST)
    return geometry._replace(kernel=choose(geometry, last, filters, gradient is not None))


def choose(geometry: Geometry, images: Tensor, filters: Tensor, is_backward: bool) -> int:
    """Ours where `benchmarks/kernels.py` shows it ahead of oneDNN's."""
    padding, products = geometry.padding_down, math.prod(images.shape[:3]) * filters.numel()
    # Its arithmetic is little beside its traffic, so it is slow at a smaller count.
    if products >= _LEAST_PRODUCTS / 16 and depthwise.applies(images, filters, geometry.pairs):
        is_ahead = filters.shape[-1] >= 5 and (is_backward or min(images.shape[1:3]) >= 14)
        return _DEPTHWISE if is_ahead and native.library("depthwise") else _TORCH
    if products < _LEAST_PRODUCTS:
        return _TORCH
    if pointwise.applies(images, filters, geometry.pairs):
        is_wide = min(filters.shape[:2]) >= (64 if is_backward else 128)
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return _POINTWISE if is_wide and has_avx512 and gemm.is_available() else _TORCH
    is_plain = geometry == Geometry.of(1, [1], [padding], [1])
    # Transforming the images must be repaid by many channels.
    is_wide = math.prod(filters.shape[:2]) >= (32 if is_backward else 64) * 64
    if is_plain and is_wide and winograd.applies(images, filters, padding):

        def work(tile: int) -> int:
            tiles = len(images) * math.prod(-(-side // tile) for side in images.shape[1:3])
            return (tile + 2) ** 2 * (tiles + _FILTERS_IN_TILES)

        tile = 2 if filters.nbytes > _MOST_FILTER_BYTES else min(winograd.TILES, key=work)
        is_ahead = work(tile) < 9 * math.prod(images.shape[:3]) * (2 if is_backward else 1)
        return tile if is_ahead and winograd.is_available() else _TORCH
    # oneDNN lays out 16-bit filters afresh at each call, which few positions do not repay.
    is_half = images.dtype is not torch.float32
    return _UNFOLDED if is_half and unfolded.applies(images, filters, geometry.pairs) else _TORCH
