"""Without gradients, a convolution waits to see what follows it, and then does it all at once.

A batch norm, a sum and an activation, in that order, only add to its recipe. Further convolutions
wait too, since Python that runs between two kernels finds nothing of its own in the cache.
"""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.kernels import convolutions, sweeps
from ipukeras.compiler_core.kernels.activation_kinds import Activation
from ipukeras.compiler_core.kernels.convolutions import Layout
from ipukeras.compiler_core.kernels.layouts import is_last
from ipukeras.compiler_core.kernels.operators import Shape
from ipukeras.compiler_core.kernels.passes import are_plain, current
from ipukeras.compiler_core.utils import torch_private

Step = Callable[..., Tensor]  # torch's own way to do one part
_CONVOLVED, _NORMALISED, _SUMMED, _ACTIVATED = range(4)
CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv_transpose1d, torch.conv_transpose2d}
_LARGE_FILTERS = 2**19  # numbers, whose copy costs as much as a recipe of its own for the norm

_calls = itertools.count()


@dataclasses.dataclass(slots=True, eq=False)
class Work:
    """One call of a kernel. It has copies of the weights, which the module may change unseen."""

    layout: Layout
    filters: Tensor
    epilogue: sweeps.Epilogue
    inputs: tuple["Recipe", ...]  # the images, and any residual
    step: Step  # of the parent's result and the residual, or without a parent, of the images
    parent: "Recipe | None" = None
    stage: int = _CONVOLVED


class Recipe:
    """A tensor, or the work that will make it. Recipes are numbered in the order of their calls."""

    __slots__ = ("number", "result", "version", "work")

    def __init__(self, work: Any, result: Any = None) -> None:
        self.work, self.result, self.number = work, result, next(_calls)
        self.version = None if result is None else torch_private.tensor_version(result)

    def then(self, step: Step, stage: int, epilogue: Any, *residual: "Recipe") -> "Recipe":
        work = self.work
        inputs = work.inputs + residual
        return Recipe(Work(work.layout, work.filters, epilogue, inputs, step, self, stage))

    def value(self) -> Tensor:
        if self.version is not None and torch_private.tensor_version(self.result) != self.version:
            raise RuntimeError(
                "TorchScript or an extension has changed a convolution's input in place, before "
                "its result was used. Give that code a clone of the input."
            )
        return self.result

    def carry_out(self) -> None:
        """Its inputs must have been made. If an ancestor has been too, torch goes on from that."""
        work, made = self.work, self.work.parent
        while made is not None and made.result is None:
            made = made.work.parent
        job, is_transposed, shape, strides = work.layout
        result = work.filters.new_empty_strided(shape, strides)
        if made is None:
            images, *residual = [each.value() for each in work.inputs]
            given = images, work.filters, result, is_transposed, work.epilogue, *residual
        if made is not None or not job.sweep(*given):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                result.copy_(self._by_torch())
        self.result, self.work = result, None

    def _by_torch(self) -> Tensor:
        if (work := self.work) is None:
            return self.result
        first = work.parent._by_torch() if work.parent else work.inputs[0].value()
        residual = [work.inputs[1].value()] if work.stage == _SUMMED else []
        return work.step(first, *residual)


def _are_constant(*tensors: Tensor) -> bool:
    """Whether they are plain, and no gradient would be taken through them."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    return are_plain(*tensors)


@functools.lru_cache(maxsize=4096)
def layout_of(
    func: Any, images: Shape, filters: Shape, bias: Shape | None, *rest: Any
) -> Layout | None:
    """`rest` are all the other arguments of `func`, as torch's layers give them."""
    is_transposed = func in (torch.conv_transpose1d, torch.conv_transpose2d)
    dims = 4 if func in (torch.conv2d, torch.conv_transpose2d) else 3
    if len(rest) != 4 + is_transposed or len(images) != dims:
        return None
    stride, padding, *others = [each if isinstance(each, tuple) else (each,) for each in rest]
    if not all(isinstance(n, numbers.Integral) for n in itertools.chain(stride, padding, *others)):
        return None
    extra, (groups,), dilation = others if is_transposed else ((0,), others[1], others[0])
    settings = stride, padding, dilation, is_transposed, extra, groups
    return convolutions.native_layout(images, filters, bias, *settings)


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Takes a tensor whose every use we get to see."""
    suits = is_last(tensor) and _are_constant(tensor) and not tensor.is_inference()
    return Recipe(None, tensor) if suits else None


def convolution(
    func: Any, source: Recipe, shape: Shape, filters: Tensor, bias: Any = None, *rest: Any
) -> Recipe | None:
    """Takes the recipe and the shape of the images in place of them."""
    if not (_are_constant(filters) if bias is None else _are_constant(filters, bias)):
        return None
    if (
        current.is_traced
        or torch.is_inference_mode_enabled()
        or not torch_private.has_plain_autograd()
    ):
        return None
    layout = layout_of(func, shape, filters.shape, bias if bias is None else bias.shape, *rest)
    if not (layout and sweeps.is_built(layout.job.kernel)):
        return None
    if filters.numel() > _LARGE_FILTERS + math.prod(layout.shape):
        return None
    filters, bias = filters.clone(), bias if bias is None else bias.clone()

    def step(images: Tensor) -> Tensor:
        return func(images, filters, bias, *rest)

    return Recipe(Work(layout, filters, sweeps.Epilogue(bias), (source,), step))


def unchanged(source: Recipe, shape: Shape) -> Recipe | None:
    """A convolution that only copies, so that a batch norm can begin a recipe."""
    func = torch.conv2d if len(shape) == 4 else torch.conv1d
    ones = torch.ones(shape[1], *[1] * (len(shape) - 1), dtype=torch.float32, device="cpu")
    return convolution(func, source, shape, ones, None, 1, 0, 1, shape[1])


def normalised(
    recipe: Recipe,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Recipe | None:
    vectors, shape = (running_mean, running_var, weight, bias), recipe.work.layout.shape[1:2]
    if training or recipe.work.stage >= _NORMALISED or type(eps) is not float or eps <= 0:
        return None
    fit = all(each is not None and each.shape == shape for each in vectors)
    if not (fit and _are_constant(*vectors)):
        return None
    statistics = torch.cat(vectors)

    def step(x: Tensor) -> Tensor:
        mean, variance, scale, shift = statistics.chunk(4)
        return functional.batch_norm(x, mean, variance, scale, shift, False, 0.0, eps)

    return recipe.then(
        step, _NORMALISED, sweeps.Epilogue(recipe.work.epilogue.bias, statistics, eps)
    )


def summed(recipe: Recipe, other: Recipe) -> Recipe | None:
    """The two must have the same shape."""
    if recipe.work.stage >= _SUMMED:
        return None
    return recipe.then(torch.add, _SUMMED, recipe.work.epilogue, other)


def activated(recipe: Recipe, activation: Activation | None) -> Recipe | None:
    if activation is None or recipe.work.stage >= _ACTIVATED:
        return None
    epilogue = recipe.work.epilogue._replace(activation=activation)
    return recipe.then(activation.by_torch, _ACTIVATED, epilogue)
