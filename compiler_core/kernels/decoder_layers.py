"""An RMS norm and a gated activation, each in one pass that keeps only its two arguments."""

import dataclasses
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.kernels import activations, native

_GATES: dict[str, tuple[int, Any]] = {
    "silu": (3, functional.silu),  # with the numbers of activations.cpp
    "gelu_tanh": (1, functools.partial(functional.gelu, approximate="tanh")),
}


class Kernel:
    """A function of two dense tensors. What is not finite is left to torch."""

    def by_torch(self, x: Tensor, other: Tensor) -> Tensor:
        raise NotImplementedError

    def fits(self, x: Tensor, other: Tensor) -> bool:
        raise NotImplementedError

    def run(self, x: Tensor, other: Tensor, gradient: Tensor | None, needs_both: bool) -> Any:
        """Returns a list of the result or, given its gradient, of those of the arguments."""
        raise NotImplementedError

    def takes(self, x: Tensor, other: Tensor) -> bool:
        """If only `other` has a gradient, torch keeps no `x`, which may then be changed."""
        is_dense = activations.is_ours(x, other) and x.is_contiguous() and other.is_contiguous()
        is_kept = x.requires_grad or not (other.requires_grad and torch.is_grad_enabled())
        return is_dense and is_kept and self.fits(x, other)

    def result(self, x: Tensor, other: Tensor) -> Tensor:
        return (self.run(x, other, None, False) or [self.by_torch(x, other)])[0]

    def __call__(self, x: Tensor, other: Tensor) -> Tensor:
        return _Function.apply(self, x, other)


def _has_run(routine: str, tensors: Sequence[Tensor | None], *numbers: int) -> bool:
    addresses = (0 if each is None else each.data_ptr() for each in tensors)
    return not native.call("activations", routine, *addresses, *numbers, torch.get_num_threads())


@dataclasses.dataclass
class Gate(Kernel):
    activation: str

    def by_torch(self, x: Tensor, other: Tensor) -> Tensor:
        return _GATES[self.activation][1](x) * other

    def fits(self, x: Tensor, other: Tensor) -> bool:
        return x.shape == other.shape

    def run(self, x: Tensor, other: Tensor, gradient: Tensor | None, needs_both: bool) -> Any:
        found = [torch.empty_like(x), None if gradient is None else torch.empty_like(x)]
        numbers = x.numel(), _GATES[self.activation][0]
        return _has_run("gate", (*found, x, other, gradient), *numbers) and found


@dataclasses.dataclass
class RMSNorm(Kernel):
    epsilon: float

    def by_torch(self, x: Tensor, other: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * other

    def fits(self, x: Tensor, other: Tensor) -> bool:
        return other.shape == x.shape[-1:] and type(self.epsilon) is float

    def run(self, x: Tensor, other: Tensor, gradient: Tensor | None, needs_both: bool) -> Any:
        out, terms = torch.empty_like(x), torch.empty_like(x) if needs_both else None
        (bits,), width = struct.unpack("q", struct.pack("d", self.epsilon)), len(other)
        tensors = out, terms, x, other, gradient
        has_run = _has_run("normalise", tensors, x.numel() // width, width, bits)
        return has_run and [out, None if terms is None else terms.sum_to_size(width)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, x: Tensor, other: Tensor) -> Tensor:
        context.kernel = kernel
        context.save_for_backward(x, other)
        return kernel.result(x, other)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernel, given, needs = context.kernel, context.saved_tensors, context.needs_input_grad
        is_ours = not torch.is_grad_enabled() and activations.is_ours(gradient)
        if is_ours and (found := kernel.run(*given, gradient.contiguous(), needs[2])):
            return None, *found
        has_graph = torch.is_grad_enabled()
        with torch.enable_grad():  # the views end `grad` here, even if one leads to the other
            given = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in given
            ]
            result = kernel.by_torch(*given)
        return None, *torch.autograd.grad(result, given, gradient, create_graph=has_graph)
