"""The eager tier's convolutions and batch norms, for images that have their channels last."""

import math
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import batch_norm, checks, convolutions
from ipukeras.compiler_core.kernels.convolutions import TO_FIRST, TO_LAST, Geometry
from ipukeras.compiler_core.kernels.passes import are_plain, current

aten = torch.ops.aten


def _is_last(images: Tensor) -> bool:
    if current.is_traced or not (images.ndim == 4 and are_plain(images)) or images.is_contiguous():
        return False
    return images.is_contiguous(memory_format=torch.channels_last)


def _geometry(
    images: Tensor, filters: Tensor, bias: Tensor | None, rest: Any, gradient: Tensor | None = None
) -> Geometry | None:
    """Only for images that have their channels last, since the results will."""
    others = (each for each in (filters, bias, gradient) if each is not None)
    if not (_is_last(images) and are_plain(*others)):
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
    return fits and are_plain(*given) and batch_norm.is_available()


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
    if not (fits and _suits_norm(images, weight, mean, inverse) and are_plain(gradient)):
        return theirs(gradient, images, weight, *rest)
    results = batch_norm.backward(gradient, images, weight, mean, inverse)
    if not math.isfinite(results[1].sum()):
        return theirs(gradient.contiguous(), images.contiguous(), weight, *rest)
    return tuple(each if wanted[at] else None for at, each in enumerate(results))


KERNELS: dict[str, Any] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _native_batch_norm,
    "native_batch_norm_backward": _native_batch_norm_backward,
}
