"""The eager tier's convolutions and batch norms, for images that have their channels last."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import batch_norm, checks, convolutions
from ipukeras.compiler_core.kernels.convolutions import TO_FIRST, TO_LAST, Geometry
from ipukeras.compiler_core.kernels.passes import are_plain, current

aten = torch.ops.aten
_LEAST_IN_TABLE = 2**15  # numbers of an (N, C) input that repay the call of our batch norm


def _is_last(images: Tensor) -> bool:
    if current.is_traced or images.layout is not torch.strided or images.ndim != 4:
        return False
    return images.is_contiguous(memory_format=torch.channels_last) and not images.is_contiguous()


def _geometry(
    images: Tensor, filters: Tensor, bias: Tensor | None, rest: Any, gradient: Tensor | None = None
) -> Geometry | None:
    """Only for images that have their channels last, since the results will."""
    geometry = _is_last(images) and convolutions.geometry_of(
        images, filters, bias, rest[:6], gradient
    )
    if not (geometry and geometry.kernel):
        return None
    given = [each for each in (images, filters, bias, gradient) if each is not None]
    return geometry if are_plain(*given) else None


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    if not (geometry := _geometry(images, filters, bias, rest)):
        return aten.convolution.default(images, filters, bias, *rest)
    return convolutions.convolved(images.permute(TO_LAST), filters, bias, geometry).permute(
        TO_FIRST
    )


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
    given, shape = [each for each in vectors if each is not None], images.shape[1:2]
    is_table = images.ndim == 2 and images.numel() >= _LEAST_IN_TABLE and not current.is_traced
    is_last = are_plain(images) and images.is_contiguous() if is_table else _is_last(images)
    fits = is_last and all(each.shape == shape and each.is_contiguous() for each in given)
    return fits and are_plain(images, *given) and batch_norm.is_available()


def _native_batch_norm(images: Tensor, *rest: Any) -> Any:
    *vectors, is_training, momentum, eps = rest
    theirs = aten.native_batch_norm.default
    is_ours = is_training and _suits_norm(images, *vectors)
    if not (is_ours and checks.result_shape(theirs, images, *vectors, True, 0.0, eps, rows=1)):
        return theirs(images, *rest)
    if results := batch_norm.forward(images, vectors, momentum, eps):
        return results
    found, *statistics = theirs(
        images.contiguous(), *rest
    )  # with channels first, it sums in float64
    return torch.empty_like(images).copy_(found), *statistics


def _native_batch_norm_backward(gradient: Tensor, images: Tensor, weight: Any, *rest: Any) -> Any:
    *_, mean, inverse, is_training, _, wanted = rest
    theirs = aten.native_batch_norm_backward.default
    fits = (
        is_training and mean is not None and inverse is not None and gradient.shape == images.shape
    )
    if not (fits and _suits_norm(images, weight, mean, inverse) and are_plain(gradient)):
        return theirs(gradient, images, weight, *rest)
    if not (results := batch_norm.backward(gradient, images, weight, mean, inverse)):
        return theirs(gradient.contiguous(), images.contiguous(), weight, *rest)
    return tuple(each if wanted[at] else None for at, each in enumerate(results))


KERNELS: dict[str, Any] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _native_batch_norm,
    "native_batch_norm_backward": _native_batch_norm_backward,
}
