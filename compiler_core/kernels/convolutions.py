"""Convolutions with channels last, each by a kernel that suits it. A 1-D one has a height of 1.

The two operators here take and return contiguous (N, H, W, C) tensors. Their layout is thus
beyond doubt, and Inductor lays out everything between them to match.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import (
    checks,
    depthwise,
    direct,
    gemm,
    native,
    unfolded,
    winograd,
)
from ipukeras.compiler_core.kernels.operators import Shape, define
from ipukeras.compiler_core.utils import torch_private

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_LEAST_PRODUCTS = 2**24  # below this, the cost of the calls decides
_MOST_FRAME, _SMALL_FRAME = 8, 2**12  # a padded copy of an image: times its pixels, plus these
_FILTERS_IN_TILES = 16  # what it costs to transform the filters
_FEW_POSITIONS = 4  # for each channel
_TORCH, _DEPTHWISE, _UNFOLDED, _DIRECT = 0, 1, 3, 5
_BY_PAIRS: dict[int, Any] = {_DEPTHWISE: depthwise, _UNFOLDED: unfolded}
_SOURCES = {_DEPTHWISE: "depthwise", _DIRECT: "direct"} | dict.fromkeys(winograd.TILES, "winograd")


class Geometry(NamedTuple):
    """Plain numbers: lists in an operator's signature would add seconds to every build."""

    stride_down: int
    stride_across: int
    padding_down: int
    padding_across: int
    dilation_down: int
    dilation_across: int
    groups: int
    is_transposed: int = 0
    output_padding_down: int = 0
    output_padding_across: int = 0
    kernel: int = _TORCH  # or `_DIRECT`, a key of `_BY_PAIRS`, or the side of Winograd's tile

    @property
    def pairs(self) -> tuple[Any, ...]:
        return self[0:2], self[2:4], self[4:6]

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments of `aten.convolution` that follow the bias."""
        return *self.pairs, bool(self.is_transposed), self[8:10], self.groups

    def result_shape(self, images: Tensor, filters: Tensor) -> tuple[int, ...]:
        sides = []
        for axis, (stride, padding, dilation) in enumerate(zip(*self.pairs, strict=True)):
            side, lost = images.shape[1 + axis] - 1, (filters.shape[2 + axis] - 1) * dilation
            grown = side * stride + lost - 2 * padding + self[8 + axis]
            sides.append(
                1 + (grown if self.is_transposed else (side + 2 * padding - lost) // stride)
            )
        channels = filters.shape[1] * self.groups if self.is_transposed else len(filters)
        return len(images), *sides, channels


def convolved(images: Tensor, filters: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    kernel, result = geometry.kernel, None
    if kernel != _TORCH and torch_private.has_values(images):
        tensors = images.contiguous(), filters, bias if bias is None else bias.contiguous()
        if kernel == _DIRECT:
            shape = geometry.result_shape(images, filters)
            result = direct.sweep(*tensors, shape, geometry.pairs, bool(geometry.is_transposed))
        elif kernel in winograd.TILES:
            result = winograd.forward(*tensors, geometry.padding_down, kernel)
        else:
            result = _BY_PAIRS[kernel].forward(*tensors[:2], geometry.pairs)
            result = result if result is None or bias is None else result.add_(bias)
    if result is None:
        first = aten.convolution.default(
            images.permute(TO_FIRST), filters, bias, *geometry.settings
        )
        return first.permute(TO_LAST).contiguous()
    return result


def forward(images: Tensor, filters: Tensor, *numbers: int) -> Tensor:
    return convolved(images, filters, None, Geometry(*numbers))


def _our_gradients(
    gradient: Tensor, images: Tensor, filters: Tensor, geometry: Geometry, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    kernel, pairs, padding = geometry.kernel, geometry.pairs, geometry.padding_down
    if kernel in _BY_PAIRS:
        return _BY_PAIRS[kernel].backward(gradient, images, filters, pairs, wanted)
    if kernel in winograd.TILES:
        return (
            winograd.image_gradient(gradient, filters, padding, kernel) if wanted[0] else None,
            winograd.filter_gradient(gradient, images, padding, kernel) if wanted[1] else None,
        )
    is_plain = not geometry.is_transposed
    factors = (gradient, images) if is_plain else (images, gradient)
    return (
        direct.sweep(gradient, filters, None, images.shape, pairs, is_plain) if wanted[0] else None,
        direct.filter_gradient(*factors, filters, pairs) if wanted[1] else None,
    )


def backward(gradient: Tensor, images: Tensor, filters: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """torch computes each gradient that is wanted, and that our kernel does not give."""
    geometry, wanted = Geometry(*rest[:-2]), list(rest[-2:])
    of_images = of_filters = None
    if geometry.kernel != _TORCH and torch_private.has_values(images):
        tensors = gradient.contiguous(), images.contiguous(), filters
        of_images, of_filters = _our_gradients(*tensors, geometry, wanted)
    missing = [wanted[0] and of_images is None, wanted[1] and of_filters is None]
    if any(missing):
        theirs = aten.convolution_backward.default(
            *(gradient.permute(TO_FIRST), images.permute(TO_FIRST), filters, None),
            *(*geometry.settings, [*missing, False]),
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
    """Chooses the kernel, in both tiers. Returns None for a call that torch refuses.

    The tensors are (N, C, H, W) or (N, C, W), and `settings` are the other arguments of
    `aten.convolution`.
    """
    given = images.shape, filters.shape, bias if bias is None else bias.shape
    dtype, is_backward = images.dtype, gradient is not None
    if any(each is not None and each.dtype is not dtype for each in (filters, bias, gradient)):
        return None
    found = _checked(*given, dtype, *[tuple(s) if isinstance(s, list) else s for s in settings])
    if found is None or (gradient is not None and gradient.shape != found[1]):
        return None
    geometry, _, shapes = found
    kernel = choose(geometry, *shapes, dtype, is_backward) if shapes else _TORCH
    if kernel == _TORCH or (kernel in _SOURCES and not native.library(_SOURCES[kernel])):
        return geometry
    return Geometry(*geometry[:-1], kernel)


@functools.lru_cache(maxsize=4096)
def _checked(
    images: Shape, filters: Shape, bias: Shape | None, dtype: torch.dtype, *settings: Any
) -> tuple[Geometry, Shape, tuple[Shape, ...]] | None:
    """Also returns the result's shape and, if our kernels may serve, the shapes for `choose`."""
    *lists, is_transposed, extra, groups = settings
    blanks = (
        each if each is None else checks.Blank(each, dtype) for each in (images, filters, bias)
    )
    shape = checks.result_shape(aten.convolution.default, *blanks, *settings)
    # torch notices these only when there are rows.
    if shape is None or min(lists[2]) < 1 or min(*shape[1:], *filters) < 1:
        return None
    stride, padding, dilation, extra = (
        (each[0] if len(images) == 4 else idle, each[-1])
        for each, idle in zip((*lists, extra), (1, 0, 1, 0), strict=True)
    )
    geometry = Geometry(*stride, *padding, *dilation, groups, int(is_transposed), *extra)
    images, filters = (
        each if len(each) == 4 else (*each[:2], 1, each[2]) for each in (images, filters)
    )
    # Our kernels frame an image in zeros, as wide as the padding or as a filter's reach.
    steps = zip(images[2:], filters[2:], padding, dilation, strict=True)
    frame = math.prod(side + 2 * max(pad, (taps - 1) * gap) for side, taps, pad, gap in steps)
    is_framed = min(images) and frame <= _MOST_FRAME * math.prod(images[2:]) + _SMALL_FRAME
    if not is_framed or any(map(operator.ge, extra, stride)):
        return geometry, shape, ()
    return geometry, shape, (tuple(images[axis] for axis in TO_LAST), tuple(filters))


@functools.lru_cache(maxsize=4096)
def choose(
    geometry: Geometry, images: Shape, filters: Shape, dtype: torch.dtype, is_backward: bool
) -> int:
    """Ours where `benchmarks/kernels.py` shows it ahead of oneDNN's."""
    products, pairs = math.prod(images[:3]) * math.prod(filters), geometry.pairs
    if dtype is not torch.float32:
        # oneDNN lays out 16-bit filters afresh at each call, which few positions do not repay.
        suits = (
            products >= _LEAST_PRODUCTS and dtype is torch.bfloat16 and not geometry.is_transposed
        )
        return _UNFOLDED if suits and unfolded.applies(images, filters, pairs) else _TORCH
    # Its arithmetic is little beside its traffic, so it is slow at a smaller count.
    if products >= _LEAST_PRODUCTS / 16 and depthwise.applies(images, filters, pairs):
        is_ahead = filters[-1] >= 5 and (is_backward or min(images[1:3]) >= 14)
        return _DEPTHWISE if is_ahead and not geometry.is_transposed else _TORCH
    if products < _LEAST_PRODUCTS:
        return _TORCH
    padding = geometry.padding_down
    is_plain = geometry == Geometry(1, 1, padding, padding, 1, 1, 1)
    if is_plain and winograd.applies(images, filters, padding):

        def work(tile: int) -> int:
            tiles = images[0] * math.prod(-(-side // tile) for side in images[1:3])
            return (tile + 2) ** 2 * (tiles + _FILTERS_IN_TILES)

        tile = min(winograd.TILES, key=work)
        if work(tile) < 9 * math.prod(images[:3]) and gemm.is_suited():
            return tile
    # oneDNN lays out the filters afresh at each call, which only many positions repay.
    narrowest, strides = min(filters[0] // geometry.groups, filters[1]), math.prod(pairs[0])
    positions = math.prod(images[:3]) / (1 if geometry.is_transposed else strides)
    is_ahead = positions <= _FEW_POSITIONS * max(filters[:2]) or (is_backward and strides > 1)
    is_suited = narrowest >= 64 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _DIRECT if is_ahead and is_suited else _TORCH
