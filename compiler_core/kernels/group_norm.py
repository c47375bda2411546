"""Group norm in the eager tier, for images that have their channels last.

In that layout torch's kernel loses most of its digits to a large mean. So where ours does not
apply, torch gets the channels first.
"""

import array
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.batch_norm import each_channel
from ipukeras.compiler_core.kernels.layouts import is_last
from ipukeras.compiler_core.kernels.passes import are_plain, current
from ipukeras.compiler_core.utils import torch_private

aten = torch.ops.aten


def _is_last(images: Tensor) -> bool:
    is_dense = images.ndim == 4 and images.layout is torch.strided and not current.is_traced
    return is_dense and is_last(images) and not images.is_contiguous()


def _suits(images: Tensor, sizes: list[int], *vectors: Tensor | None) -> bool:
    """`sizes` are the counts of images, channels, positions and groups that the caller states."""
    count, channels, height, width = images.shape
    given = [each for each in vectors if each is not None]
    fits = sizes[:3] == [count, channels, height * width] and sizes[3] > 0
    fits = fits and channels % sizes[3] == 0 and all(each.shape == (channels,) for each in given)
    return fits and are_plain(images, *given) and native.library("group_norm") is not None


def _call(function: str, sizes: list[int], tensors: Any, *addresses: int) -> None:
    given = [*(each.data_ptr() for each in tensors), *addresses]
    native.call("group_norm", function, *given, *sizes, torch.get_num_threads())


def of_instances(
    images: Tensor, use_input_stats: bool = True, eps: float = 1e-5, **rest: Any
) -> Tensor | None:
    """Takes the keywords of `functional.instance_norm`, which has a group for each channel."""
    if rest.get("running_mean") is not None or rest.get("running_var") is not None:
        return None
    vectors = rest.get("weight"), rest.get("bias")
    is_usual = use_input_stats and _is_last(images) and torch_private.may_save_other_tensors()
    if not (is_usual and are_plain(images, *(each for each in vectors if each is not None))):
        return None
    return torch.group_norm(images, images.shape[1], *vectors, eps)


def _forward(images: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *sizes, eps = rest
    if not _is_last(images):
        return aten.native_group_norm.default(images, weight, bias, *rest)
    result = torch.empty_like(images)
    if not _suits(images, sizes, weight, bias):
        found, *statistics = aten.native_group_norm(images.contiguous(), weight, bias, *rest)
        return result.copy_(found), *statistics
    results = result, images.new_empty(sizes[::3]), images.new_empty(sizes[::3])
    affine = each_channel(weight, images, 1), each_channel(bias, images, 0)
    number = array.array("d", [eps])
    _call("normalise_groups", sizes, (images, *affine, *results), number.buffer_info()[0])
    return results


def _backward(
    gradient: Tensor, images: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *rest: Any
) -> Any:
    *sizes, wanted = rest
    theirs = aten.native_group_norm_backward.default
    if not _is_last(images):
        return theirs(gradient, images, mean, inverse, weight, *rest)
    fits = gradient.shape == images.shape and list(mean.shape) == list(inverse.shape) == sizes[::3]
    if not (fits and are_plain(gradient, mean, inverse) and _suits(images, sizes, weight)):
        return theirs(gradient.contiguous(), images.contiguous(), mean, inverse, weight, *rest)
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    vectors = each_channel(weight, images, 1), mean.contiguous(), inverse.contiguous()
    of_images, by_image = torch.empty_like(images), images.new_empty(2, *sizes[:2])
    _call("groups_backward", sizes, (gradient, images, *vectors, of_images, *by_image))
    results = of_images, by_image[0].sum(0), by_image[1].sum(0)
    return tuple(each if wanted[at] else None for at, each in enumerate(results))


KERNELS: dict[str, Any] = {"native_group_norm": _forward, "native_group_norm_backward": _backward}
