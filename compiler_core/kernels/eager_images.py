"""The eager tier's convolutions and batch norms, for images that have their channels last."""

import functools
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import batch_norm, checks, convolutions, sweeps
from ipukeras.compiler_core.kernels.layouts import is_usual
from ipukeras.compiler_core.kernels.passes import are_plain, current

aten = torch.ops.aten
_LEAST_IN_TABLE = 2**15  # numbers of an (N, C) input that repay the call of our batch norm


def _is_last(images: Tensor) -> bool:
    if current.is_traced or images.ndim != 4:
        return False
    if not images.is_contiguous():
        return images.is_contiguous(memory_format=torch.channels_last)
    channels = images.shape[1]  # torch tells the layout of a single pixel by its strides
    return channels > 1 and images.stride() == (channels, 1, channels, channels)


def _layout(images: Tensor, filters: Tensor, bias: Any, rest: Any) -> convolutions.Layout | None:
    """Only for images that have their channels last, since the results will, or for one pixel."""
    is_last = _is_last(images)
    if not (is_last or (images.shape[2:] == (1, 1) and is_usual(images) and is_usual(filters))):
        return None
    stride, padding, dilation, is_transposed, extra, groups = rest
    settings = tuple(stride), tuple(padding), tuple(dilation), is_transposed, tuple(extra), groups
    layout = convolutions.native_layout(images.shape, filters.shape, bias, *settings)
    if layout and not is_last:
        is_pixel = layout.shape[2:] == (1, 1) and not current.is_traced
        layout = layout._replace(strides=(layout.shape[1], 1, 1, 1)) if is_pixel else None
    return layout if layout and sweeps.is_built(layout.job.kernel) else None


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    given = (images, filters) if bias is None else (images, filters, bias)
    if are_plain(*given) and (
        layout := _layout(images, filters, bias if bias is None else bias.shape, rest)
    ):
        job, is_transposed, shape, strides = layout
        result = images.new_empty_strided(shape, strides)
        epilogue = sweeps.NOTHING if bias is None else sweeps.Epilogue(bias.contiguous())
        if job.sweep(images, filters, result, is_transposed, epilogue):
            return result
    return aten.convolution.default(images, filters, bias, *rest)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, bias_sizes: Any, *rest: Any
) -> Any:
    theirs, settings, wanted = aten.convolution_backward.default, rest[:-1], rest[-1]
    layout = are_plain(gradient, images, filters) and _layout(images, filters, None, settings)
    if not layout or gradient.shape != layout.shape:
        return theirs(gradient, images, filters, bias_sizes, *rest)
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    tensors = gradient, images, filters
    of_images, of_filters = convolutions.native_gradients(*layout[:2], tensors, wanted)
    missing = wanted[0] and of_images is None, wanted[1] and of_filters is None, False
    if any(missing):
        found = theirs(*tensors, None, *settings, missing)
        of_images = found[0] if missing[0] else of_images
        of_filters = found[1] if missing[1] else of_filters
    return of_images, of_filters, gradient.sum((0, 2, 3)) if wanted[2] else None


def _suits_norm(images: Tensor, *vectors: Any) -> bool:
    given, shape = [each for each in vectors if each is not None], images.shape[1:2]
    if not (are_plain(images, *given) and (size := images.numel())):
        return False
    is_table = images.ndim == 2 and size >= _LEAST_IN_TABLE and not current.is_traced
    is_last = images.is_contiguous() if is_table else size > shape.numel() and _is_last(images)
    fits = is_last and all(each.shape == shape and each.is_contiguous() for each in given)
    return fits and batch_norm.is_available()


@functools.lru_cache(maxsize=4096)
def _is_accepted(shape: torch.Size, has_mean: bool, has_variance: bool, eps: float) -> bool:
    """Whether torch would take such a call in training."""
    images, vector = checks.Blank(shape, torch.float32), checks.Blank(shape[1:2], torch.float32)
    running = vector if has_mean else None, vector if has_variance else None
    rest = None, None, *running, True, 0.0, eps
    return bool(checks.result_shape(aten.native_batch_norm.default, images, *rest, rows=1))


def _native_batch_norm(images: Tensor, *rest: Any) -> Any:
    *vectors, is_training, momentum, eps = rest
    theirs = aten.native_batch_norm.default
    is_ours = is_training and _suits_norm(images, *vectors)
    running = vectors[2] is not None, vectors[3] is not None
    if not (is_ours and _is_accepted(images.shape, *running, eps)):
        return theirs(images, *rest)
    if results := batch_norm.forward(images, vectors, momentum, eps):
        return results
    # With channels first, it sums in float64.
    found, *statistics = theirs(images.contiguous(), *rest)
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
