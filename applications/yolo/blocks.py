"""Defines the building blocks of YOLOv4-P5.

Attributes are named, and created in the order, of the published checkpoint's keys, because that
file is loaded by position.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval


def gate(sigmoid: Tensor) -> Tensor:
    """Computes tanh(softplus(x)) from p = sigmoid(x). It is m / (1 - m), where m = p - p² / 2."""
    m = torch.addcmul(sigmoid, sigmoid, sigmoid, value=-0.5)
    return m.div_(1 - m)


class Mish(torch.autograd.Function):
    """Computes x tanh(log(1 + exp x)), from one transcendental function instead of three.

    With torch's own CPU kernels the activation takes half of a small network's training step.
    """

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
    # Within a step of ours it has a kernel of its own, or is done together with the convolution.
    if torch.overrides.has_torch_function_unary(x):
        return functional.mish(x)
    # Exported graphs keep the standard operator, and 16 bits would round each of our steps.
    if x.device.type != "cpu" or x.dtype.itemsize < 4 or torch.compiler.is_exporting():
        return functional.mish(x)
    return Mish.apply(x)


def make_norm(norm: str, channels: int) -> nn.Module:
    if norm == "batch":
        return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)
    return nn.GroupNorm(max(1, min(32, channels // 8)), channels, eps=1e-3)


def bare_conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)


class Conv(nn.Module):
    """Applies a convolution, a norm and Mish."""

    def __init__(self, inputs: int, outputs: int, norm: str, kernel: int = 1, stride: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = make_norm(norm, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return mish(self.bn(self.conv(x)))

    def fuse(self) -> None:
        """Folds a batch norm's running statistics into the convolution."""
        if isinstance(self.bn, nn.BatchNorm2d):
            training = self.training
            self.eval()
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()
            self.train(training)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, norm: str, residual: bool):
        super().__init__()
        self.cv1 = Conv(channels, channels, norm)
        self.cv2 = Conv(channels, channels, norm, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.residual else y


def join(norm: nn.Module, main: Tensor, shortcut: Tensor) -> Tensor:
    return mish(norm(torch.cat([main, shortcut], 1)))


class BackboneCSP(nn.Module):
    """In this cross-stage partial block, half of the channels bypass the residual bottlenecks."""

    def __init__(self, channels: int, depth: int, norm: str):
        super().__init__()
        inner = channels // 2
        self.cv1 = Conv(channels, inner, norm)
        self.cv2 = bare_conv(channels, inner)
        self.cv3 = bare_conv(inner, inner)
        self.cv4 = Conv(channels, channels, norm)
        self.bn = make_norm(norm, channels)
        self.m = nn.Sequential(*(Bottleneck(inner, norm, residual=True) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(join(self.bn, self.cv3(self.m(self.cv1(x))), self.cv2(x)))


class NeckCSP(nn.Module):
    """Merges two concatenated feature maps of `channels` each into one."""

    def __init__(self, channels: int, depth: int, norm: str):
        super().__init__()
        self.cv1 = Conv(2 * channels, channels, norm)
        self.cv2 = bare_conv(channels, channels)
        self.cv3 = Conv(2 * channels, channels, norm)
        self.bn = make_norm(norm, 2 * channels)
        self.m = nn.Sequential(*(Bottleneck(channels, norm, residual=False) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv3(join(self.bn, self.m(x), self.cv2(x)))


class PyramidPooling(nn.Module):
    """Pools over windows of 5, 9 and 13, and takes 2 x `channels` to `channels`."""

    def __init__(self, channels: int, norm: str):
        super().__init__()
        self.cv1 = Conv(2 * channels, channels, norm)
        self.cv2 = bare_conv(2 * channels, channels)
        self.cv3 = Conv(channels, channels, norm, 3)
        self.cv4 = Conv(channels, channels, norm)
        self.cv5 = Conv(4 * channels, channels, norm)
        self.cv6 = Conv(channels, channels, norm, 3)
        self.bn = make_norm(norm, 2 * channels)
        self.cv7 = Conv(2 * channels, channels, norm)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv4(self.cv3(self.cv1(x)))]
        for _ in range(3):  # Pooling by 5 twice is pooling by 9, and three times by 13.
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, stride=1, padding=2))
        return self.cv7(join(self.bn, self.cv6(self.cv5(torch.cat(pyramid, 1))), self.cv2(x)))


class Concatenate(nn.Module):
    def forward(self, *maps: Tensor) -> Tensor:
        return torch.cat(maps, 1)
