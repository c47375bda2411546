"""Our kernels in the eager tier. They stand in for torch's below autograd, in both passes."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import batch_norm, checks, convolutions, gemm, products
from ipukeras.compiler_core.kernels.convolutions import TO_FIRST, TO_LAST, Geometry
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.attributes import assigned

aten = torch.ops.aten


class _Pass(threading.local):
    kernels: Kernels | None = None  # none in torch's own threads, which inherit only the overrides
    is_traced = True


_pass = _Pass()


def _are_plain(*tensors: Tensor) -> bool:
    are_floats = all(t.dtype is torch.float32 and torch_private.is_ordinary(t) for t in tensors)
    return are_floats and not torch_private.has_dispatch_mode()


def _product_kernel(left: Tensor, right: Tensor) -> Any:
    is_plain = left.ndim == right.ndim == 2 and _are_plain(left, right)
    return products.choose(_pass.kernels, left, right) if is_plain and _pass.kernels else None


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
    is_plain = left.ndim == right.ndim == 3 and _are_plain(left, right)
    is_ours = is_plain and _pass.kernels and products.suits_batch(_pass.kernels, left, right)
    return gemm.multiply(left, right) if is_ours else torch.bmm(left, right)


def _is_last(images: Tensor) -> bool:
    if _pass.is_traced or not (images.ndim == 4 and _are_plain(images)) or images.is_contiguous():
        return False
    return images.is_contiguous(memory_format=torch.channels_last)


def _geometry(
    images: Tensor, filters: Tensor, bias: Tensor | None, rest: Any, gradient: Tensor | None = None
) -> Geometry | None:
    """Only for images that have their channels last, since the results will."""
    others = (each for each in (filters, bias, gradient) if each is not None)
    if not (_is_last(images) and _are_plain(*others)):
        return None
    geometry = convolutions.geometry_of(images, filters, bias, rest[:6], gradient)
    return geometry if geometry and geometry.kernel else None


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    if not (geometry := _geometry(images, filters, bias, rest)):
        return aten.convolution.default(images, filters, bias, *rest)
    result = convolutions.forward(images.permute(TO_LAST), filters, *geometry)
    return (result if bias is None else result.add_(bias)).permute(TO_FIRST)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, bias_sizes: Any, *rest: Any
) -> Any:
    if not (geometry := _geometry(images, filters, None, rest, gradient)):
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


def _suits_norm(images: Tensor, *vectors: Any) -> bool:
    given = [each for each in vectors if each is not None]
    fits = _is_last(images) and all(each.shape == images.shape[1:2] for each in given)
    return fits and _are_plain(*given) and batch_norm.is_available()


def _native_batch_norm(images: Tensor, *rest: Any) -> Any:
    *vectors, is_training, momentum, eps = rest
    theirs = aten.native_batch_norm.default
    is_ours = is_training and _suits_norm(images, *vectors)
    if not (is_ours and checks.result_shape(theirs, images, *vectors, True, 0.0, eps, rows=1)):
        return theirs(images, *rest)
    result, mean, inverse, variance = batch_norm.forward(images, vectors[0], vectors[1], eps)
    if not math.isfinite(variance.sum()):  # with channels first, torch sums in float64
        found, *statistics = theirs(images.contiguous(), *rest)
        return result.copy_(found), *statistics
    for running, newest in zip(vectors[2:], (mean, variance), strict=True):
        if running is not None:
            running.data.lerp_(newest, momentum)  # as torch's does, it leaves the version alone
    return result, mean, inverse


def _native_batch_norm_backward(gradient: Tensor, images: Tensor, weight: Any, *rest: Any) -> Any:
    *_, mean, inverse, is_training, _, wanted = rest
    theirs = aten.native_batch_norm_backward.default
    fits = is_training and None not in (mean, inverse) and gradient.shape == images.shape
    if not (fits and _suits_norm(images, weight, mean, inverse) and _are_plain(gradient)):
        return theirs(gradient, images, weight, *rest)
    results = batch_norm.backward(gradient, images, weight, mean, inverse)
    if not math.isfinite(results[1].sum()):
        return theirs(gradient.contiguous(), images.contiguous(), weight, *rest)
    return tuple(each if wanted[at] else None for at, each in enumerate(results))


_KERNELS: dict[str, Any] = {
    "mm": _mm,
    "addmm": _addmm,
    "bmm": _bmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _native_batch_norm,
    "native_batch_norm_backward": _native_batch_norm_backward,
}


@contextlib.contextmanager
def using(kernels: Kernels, is_traced: bool = False) -> Iterator[None]:
    """A traced graph's views rely on the layouts of torch's results, so it gets only products."""
    overriding = torch_private.override_operators(_KERNELS, "kernels")[0]
    with assigned(_pass, kernels=kernels, is_traced=is_traced), overriding():
        yield
