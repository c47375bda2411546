"""Our kernels in the eager tier. They stand in for torch's below autograd, in both passes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import batch_norm, convolutions, gemm, products
from ipukeras.compiler_core.kernels.convolutions import TO_FIRST, TO_LAST, Geometry
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private

aten = torch.ops.aten
_in_use: list[Kernels] = []
_is_traced: list[bool] = []


def _are_plain(*tensors: Tensor) -> bool:
    are_floats = all(t.dtype is torch.float32 and torch_private.is_ordinary(t) for t in tensors)
    return are_floats and not torch_private.has_dispatch_mode()


def _product_kernel(left: Tensor, right: Tensor) -> Any:
    fits = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]
    return products.choose(_in_use[-1], left, right) if fits and _are_plain(left, right) else None


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return (_product_kernel(left, right) or torch.mm)(left, right)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    is_row = bias.shape == right.shape[1:] and bias.stride() == (1,) and _are_plain(bias)
    if factors or not is_row or not (kernel := _product_kernel(left, right)):
        return torch.addmm(bias, left, right, **factors)
    if kernel is products.multiply_large:
        return gemm.multiply(left, right, bias)
    return kernel(left, right).add_(bias)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    fits = left.ndim == right.ndim == 3 and left.shape[::2] == right.shape[:2]
    is_ours = fits and _are_plain(left, right) and products.suits_batch(_in_use[-1], left, right)
    return gemm.multiply(left, right) if is_ours else torch.bmm(left, right)


def _is_last(images: Tensor) -> bool:
    if _is_traced[-1] or not (images.ndim == 4 and _are_plain(images)) or images.is_contiguous():
        return False
    return images.is_contiguous(memory_format=torch.channels_last)


def _geometry(images: Tensor, filters: Tensor, rest: Any, is_backward: bool) -> Geometry | None:
    """Only for images that have their channels last, since the results will."""
    stride, padding, dilation, is_transposed, _, groups = rest[:6]
    if is_transposed or not (_is_last(images) and filters.ndim == 4 and _are_plain(filters)):
        return None
    if images.shape[1] != filters.shape[1] * groups:
        return None
    geometry = Geometry.of(groups, stride, padding, dilation)
    kernel = convolutions.choose(geometry, images.permute(TO_LAST), filters, is_backward)
    return geometry._replace(kernel=kernel) if kernel else None


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    if not (geometry := _geometry(images, filters, rest, False)):
        return aten.convolution.default(images, filters, bias, *rest)
    result = convolutions.forward(images.permute(TO_LAST), filters, *geometry)
    return (result if bias is None else result.add_(bias)).permute(TO_FIRST)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, bias_sizes: Any, *rest: Any
) -> Any:
    if not (_are_plain(gradient) and (geometry := _geometry(images, filters, rest, True))):
        return aten.convolution_backward.default(gradient, images, filters, bias_sizes, *rest)
    wanted, gradient = rest[-1], gradient.permute(TO_LAST).contiguous()
    of_images, of_filters = convolutions.backward(
        gradient, images.permute(TO_LAST), filters, *geometry, *wanted[:2]
    )
    return (
        of_images.permute(TO_FIRST) if wanted[0] else None,
        of_filters if wanted[1] else None,
        gradient.sum((0, 1, 2)) if wanted[2] else None,
    )


def _suits_norm(images: Tensor, vectors: Any) -> bool:
    given = [each for each in vectors if each is not None]
    fits = _is_last(images) and all(each.shape == images.shape[1:2] for each in given)
    return fits and _are_plain(*given) and batch_norm.is_available()


def _native_batch_norm(images: Tensor, *rest: Any) -> Any:
    *vectors, is_training, momentum, eps = rest
    if not (is_training and _suits_norm(images, vectors)):
        return aten.native_batch_norm.default(images, *rest)
    result, mean, inverse, variance = batch_norm.forward(images, vectors[0], vectors[1], eps)
    for running, newest in zip(vectors[2:], (mean, variance), strict=True):
        if running is not None:
            running.data.lerp_(newest, momentum)  # as torch's does, it leaves the version alone
    return result, mean, inverse


def _native_batch_norm_backward(gradient: Tensor, images: Tensor, weight: Any, *rest: Any) -> Any:
    *_, mean, inverse, is_training, _, wanted = rest
    if not (is_training and _suits_norm(images, [weight]) and _are_plain(gradient)):
        return aten.native_batch_norm_backward.default(gradient, images, weight, *rest)
    results = batch_norm.backward(gradient, images, weight, mean, inverse)
    return tuple(each if wanted[at] else None for at, each in enumerate(results))


@functools.cache
def _overrides() -> Any:
    kernels = (
        _mm,
        _addmm,
        _bmm,
        _convolution,
        _convolution_backward,
        _native_batch_norm,
        _native_batch_norm_backward,
    )
    return torch_private.override_operators({k.__name__[1:]: k for k in kernels}, True)


@contextlib.contextmanager
def using(kernels: Kernels, is_traced: bool = False) -> Iterator[None]:
    """A traced graph's views rely on the layouts of torch's results, so it gets only products."""
    _in_use.append(kernels)
    _is_traced.append(is_traced)
    try:
        with _overrides()[0]():
            yield
    finally:
        _in_use.pop()
        _is_traced.pop()
