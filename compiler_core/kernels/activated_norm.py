"""A batch norm in training and the activation that follows it share their backward pass.

That saves two sweeps through memory, and the activation need not keep its input. The norm's own
node stays in the graph, for any other use of its result.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.kernels import batch_norm
from ipukeras.compiler_core.kernels.activation_kinds import Activation
from ipukeras.compiler_core.kernels.layouts import is_last
from ipukeras.compiler_core.kernels.passes import are_plain
from ipukeras.compiler_core.utils import torch_private


class Origin:
    """How a batch norm has made `result`."""

    def __init__(self, result: Tensor, inputs: tuple[Tensor, ...], eps: float) -> None:
        self.result, self.version = weakref.ref(result), torch_private.tensor_version(result)
        # The images, the weight, the bias and the statistics, until the result is first used.
        self.inputs, self.eps = inputs, eps
        self.is_exposed = False  # to a function that may have asked for its gradient


def _is_recorded_plainly() -> bool:
    return torch.is_grad_enabled() and torch_private.may_save_other_tensors()


def normalised(
    images: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Tensor, Origin] | None:
    """Takes the arguments of `functional.batch_norm`, and declines what is unusual."""
    vectors, shape = (weight, bias, running_mean, running_var), images.shape[1:2]
    is_usual = training is True and type(eps) is float and eps > 0
    if not (is_usual and all(each is not None and each.shape == shape for each in vectors)):
        return None
    if not (weight.requires_grad and _is_recorded_plainly() and are_plain(images, *vectors)):
        return None
    if images.is_contiguous() or not (is_last(images) and batch_norm.is_available()):
        return None
    planar = images if images.ndim == 4 else images.unsqueeze(2)
    result, *found = torch.native_batch_norm(planar, *vectors, True, momentum, eps)
    result = result if planar is images else torch_private.untracked_view(result, images.shape)
    statistics = torch.cat((*found, weight.detach(), bias.detach()))
    return result, Origin(result, (images, weight, bias, statistics), eps)


def activated(
    x: Tensor, origin: Origin, activation: Activation | None, call: Callable[[], Tensor]
) -> Tensor | None:
    """`call` is the module's own call of the activation on `x`, which has that origin."""
    is_fresh = origin.inputs and torch_private.tensor_version(x) == origin.version
    if not (activation and is_fresh and _is_recorded_plainly()):
        return None
    return _Activated.apply(call, activation, origin, x, *origin.inputs)


class _Activated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *given: Any) -> Tensor:
        call, context.activation, context.origin, x, *inputs = given
        context.save_for_backward(*inputs)
        result = call()
        context.is_in_place = result is x
        if context.is_in_place:
            context.mark_dirty(x)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = torch_private.without_overrides(_gradients, context, gradient)
        return None, None, None, *found, None


def _gradients(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Returns that of the norm's result, or else those of its images, its weight and its bias."""
    images, weight, bias, statistics = context.saved_tensors
    origin, activation, is_recorded = context.origin, context.activation, torch.is_grad_enabled()
    is_watched = not context.is_in_place and (origin.is_exposed or origin.result() is not None)
    if not (is_watched or is_recorded) and is_last(images) and are_plain(gradient, weight):
        (mean, inverse, *_), then = statistics.chunk(4), (activation, statistics)
        if found := batch_norm.backward(gradient, images, weight.contiguous(), mean, inverse, then):
            return None, *found
    with torch.enable_grad():
        x = functional.batch_norm(images, None, None, weight, bias, True, 0.0, origin.eps)
        (of_x,) = torch.autograd.grad(activation.by_torch(x), x, gradient, create_graph=is_recorded)
    return of_x, None, None, None
