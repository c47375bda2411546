"""Convolutions with channels last, each by a kernel that suits it. A 1-D one has a height of 1.

The two operators here take and return contiguous (N, H, W, C) tensors. Their layout is thus
beyond doubt, and Inductor lays out everything between them to match.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import (
    checks,
    gemm,
    sweeps,
    unfolded,
)
from ipukeras.compiler_core.kernels.operators import Shape, define
from ipukeras.compiler_core.utils import torch_private

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_LEAST_PRODUCTS = 2**24  # that repay the transforms of Winograd, or unfolding
_FILTERS_IN_TILES = 16  # what it costs to transform the filters
_TILES_SLOWER = 1.3  # for each multiplication, with the transforms of the images
_LEAST_CHANNELS = 16
_MOST_NARROW = 2**17  # numbers of the images times taps, which take as long as a call of oneDNN
_MOST_REACH = 2**20  # of padding, strides and dilation, with which no offset overflows
_TORCH, _UNFOLDED, _DIRECT = 0, 3, sweeps.DIRECT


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
    kernel: int = _TORCH  # or `_UNFOLDED`, or one of `sweeps`

    @property
    def pairs(self) -> tuple[Any, ...]:
        return self[0:2], self[2:4], self[4:6]

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments of `aten.convolution` that follow the bias."""
        return *self.pairs, bool(self.is_transposed), self[8:10], self.groups

    def result_shape(self, images: Shape, filters: Shape) -> tuple[int, ...]:
        sides = []
        for axis, (stride, padding, dilation) in enumerate(zip(*self.pairs, strict=True)):
            side, lost = images[1 + axis] - 1, (filters[2 + axis] - 1) * dilation
            grown = side * stride + lost - 2 * padding + self[8 + axis]
            sides.append(
                1 + (grown if self.is_transposed else (side + 2 * padding - lost) // stride)
            )
        channels = filters[1] * self.groups if self.is_transposed else filters[0]
        return images[0], *sides, channels


@functools.lru_cache(maxsize=4096)
def job_of(geometry: Geometry, images: Shape, filters: Shape) -> sweeps.Job:
    """For `images` of the shape (N, H, W, C)."""
    shapes = images, geometry.result_shape(images, filters)
    inputs, results = shapes[::-1] if geometry.is_transposed else shapes
    return sweeps.Job(inputs, results, filters, geometry.pairs, geometry.kernel)


def forward(images: Tensor, filters: Tensor, *numbers: int) -> Tensor:
    geometry = Geometry(*numbers)
    kernel = geometry.kernel if torch_private.has_values(images) else _TORCH
    if kernel == _UNFOLDED:
        return unfolded.forward(images.contiguous(), filters, geometry.pairs)
    if kernel != _TORCH:
        job = job_of(geometry, images.shape, filters.shape)
        result = images.new_empty(job.inputs if geometry.is_transposed else job.results)
        if job.sweep(images.contiguous(), filters, result, bool(geometry.is_transposed)):
            return result
    first = aten.convolution.default(images.permute(TO_FIRST), filters, None, *geometry.settings)
    return first.permute(TO_LAST).contiguous()


def native_gradients(
    job: sweeps.Job, is_transposed: bool, tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Takes the gradient, the images and the filters. What is None is left to torch."""
    gradient, images, filters = tensors
    of_images = torch.empty_like(images) if wanted[0] else None
    if of_images is not None and not job.sweep(gradient, filters, of_images, not is_transposed):
        of_images = None
    if not (wanted[1] and _correlates_sooner(job)):
        return of_images, None
    factors = (gradient, images) if is_transposed else (images, gradient)
    is_product = _is_wide_product(job)
    return of_images, _as_product(job, *factors) if is_product else job.correlate(*factors)


def _is_wide_product(job: sweeps.Job) -> bool:
    """Whether the filters are one matrix, and too large for their transposition to go unnoticed."""
    is_matrix = job.filters[1:] == (job.inputs[3], 1, 1) and job.pairs[:2] == ((1, 1), (0, 0))
    is_wide = 64 <= math.prod(job.inputs[:3]) <= 4 * min(job.filters[:2])
    return is_matrix and is_wide and gemm.is_available()


def _as_product(job: sweeps.Job, inputs: Tensor, gradient: Tensor) -> Tensor:
    positions, (outputs, channels) = math.prod(job.inputs[:3]), job.filters[:2]
    left = gradient.as_strided((outputs, positions), (1, outputs))
    right = inputs.as_strided((positions, channels), (channels, 1))
    gemm.multiply(left, right, out=(result := left.new_empty(job.filters)).view(outputs, channels))
    return result


def _correlates_sooner(job: sweeps.Job) -> bool:
    """Filters with few channels leave our tiles half empty, unless they are depthwise."""
    outputs, channels, down, across = job.filters
    outputs //= job.inputs[3] // channels
    if min(outputs, channels) >= _LEAST_CHANNELS or outputs == channels == 1 or down * across == 1:
        return True
    return math.prod(job.inputs) * down * across <= _MOST_NARROW


def backward(gradient: Tensor, images: Tensor, filters: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """torch computes each gradient that is wanted, and that our kernel does not give."""
    geometry, wanted = Geometry(*rest[:-2]), list(rest[-2:])
    of_images = of_filters = None
    if geometry.kernel != _TORCH and torch_private.has_values(images):
        tensors = gradient.contiguous(), images.contiguous(), filters
        if geometry.kernel == _UNFOLDED:
            of_images, of_filters = unfolded.backward(*tensors, geometry.pairs, wanted)
        else:
            job, is_transposed = (
                job_of(geometry, images.shape, filters.shape),
                geometry.is_transposed,
            )
            of_images, of_filters = native_gradients(job, bool(is_transposed), tensors, wanted)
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
    """Chooses the compiled tier's kernel. Returns None for a call that torch refuses.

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
    if kernel == _TORCH or (kernel != _UNFOLDED and not sweeps.is_built(kernel)):
        return geometry
    return Geometry(*geometry[:-1], kernel)


class Layout(NamedTuple):
    """What the shapes of a convolution decide. The result has its channels last."""

    job: sweeps.Job
    is_transposed: bool
    shape: Shape
    strides: Shape


@functools.lru_cache(maxsize=4096)
def native_layout(
    images: Shape, filters: Shape, bias: Shape | None, *settings: Any
) -> Layout | None:
    """For the eager tier's float32 calls, however small, that a native kernel can do."""
    found = _checked(images, filters, bias, torch.float32, *settings)
    if not (found and found[2] and gemm.is_suited()):
        return None
    geometry, shape, shapes = found
    kernel = choose(geometry, *shapes, torch.float32, False) or _DIRECT
    channels, across = shape[1], shape[-1]
    strides = math.prod(shape[1:]), 1, *[across * channels] * (len(shape) - 3), channels
    job = job_of(geometry._replace(kernel=kernel), *shapes)
    return Layout(job, bool(geometry.is_transposed), shape, strides)


@functools.lru_cache(maxsize=4096)
def _checked(
    images: Shape, filters: Shape, bias: Shape | None, dtype: torch.dtype, *settings: Any
) -> tuple[Geometry, Shape, tuple[Shape, ...]] | None:
    """Also returns the result's shape and, if our kernels may serve, the shapes for `choose`."""
    *lists, is_transposed, extra, groups = settings
    blanks: Any = (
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
    if not min(images) or max(geometry) > _MOST_REACH or any(map(operator.ge, extra, stride)):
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
    if products < _LEAST_PRODUCTS / 256 or not gemm.is_suited():
        return _TORCH
    if products >= _LEAST_PRODUCTS and suits_tiles(geometry, filters):
        # In multiplications for each pair of channels.
        _, down, across, _ = geometry.result_shape(images, filters)
        rows, planes = (down, 6 * -(-filters[3] // 3)) if filters[2] == 1 else (-(-down // 4), 36)
        work = planes * (images[0] * rows * -(-across // 4) + _FILTERS_IN_TILES)
        if _TILES_SLOWER * work < images[0] * down * across * math.prod(filters[2:]):
            return sweeps.WINOGRAD
    return _DIRECT


def suits_tiles(geometry: Geometry, filters: Shape) -> bool:
    """Whether Winograd's method can serve."""
    outputs, channels, down, across = filters
    is_plain = geometry[:2] + geometry[4:8] == (1, 1, 1, 1, 1, 0)
    fits = (down, across) == (3, 3) or (down == 1 and 3 <= across <= 12)
    is_inside = geometry.padding_down < down and geometry.padding_across < across
    return is_plain and fits and is_inside and outputs % 16 == channels % 16 == 0
