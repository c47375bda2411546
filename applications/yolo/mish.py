"""Mish, x tanh(log(1 + exp x)), from one transcendental function instead of three.

With torch's own CPU kernels the activation takes half of a small network's training step.
"""

from typing import Any

import torch
from torch import Tensor


def gate(sigmoid: Tensor) -> Tensor:
    """tanh(softplus(x)) from sigmoid(x) = p: it is m / (1 - m), where m = p - p² / 2."""
    m = torch.addcmul(sigmoid, sigmoid, sigmoid, value=-0.5)
    return m.div_(1 - m)


class Mish(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return gate(x.sigmoid()).mul_(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        sigmoid = x.sigmoid()
        tanh = gate(sigmoid)
        # tanh_backward(a, t) is a (1 - t²).
        return torch.ops.aten.tanh_backward(sigmoid * x, tanh).add_(tanh).mul_(gradient)


def mish(x: Tensor) -> Tensor:
    # Exported graphs keep the standard operator, and 16 bits would round each of our steps.
    if x.device.type != "cpu" or x.dtype.itemsize < 4 or torch.compiler.is_exporting():
        return torch.nn.functional.mish(x)
    return Mish.apply(x)
