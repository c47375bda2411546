"""Builds torchvision's ResNet, with a choice of norm."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet

BLOCK_COUNTS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
FIRST_BOTTLENECK_DEPTH = 50
_NARROWEST = 64


class BatchNorm(nn.BatchNorm2d):
    """This batch norm can train on its stored statistics.

    It always does where a batch has none: on one row of a 1x1 feature map. Small images reach that
    size, and an epoch's last batch can be a single row.
    """

    def __init__(self, channels: int, fixed_statistics: bool = False) -> None:
        super().__init__(channels)
        self.fixed_statistics = fixed_statistics

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training and (self.fixed_statistics or x.numel() == self.num_features):
            return functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)


def check_depth(depth: int) -> None:
    if depth not in BLOCK_COUNTS:
        raise ValueError(f"depth={depth!r} is no ResNet; choose from {list(BLOCK_COUNTS)}.")


def build_network(
    depth: int, classes: int, norm: str, groups: int, fixed_statistics: bool = False
) -> resnet.ResNet:
    """Builds a new network, in which every residual block starts as the identity."""
    check_depth(depth)
    block = resnet.Bottleneck if depth >= FIRST_BOTTLENECK_DEPTH else resnet.BasicBlock
    network = resnet.ResNet(
        block,
        list(BLOCK_COUNTS[depth]),
        classes,
        norm_layer=_norm_layer(norm, groups, fixed_statistics),
    )
    last = ("conv" if norm == "none" else "bn") + ("3" if block is resnet.Bottleneck else "2")
    for module in network.modules():
        if isinstance(module, block):
            nn.init.zeros_(getattr(module, last).weight)
    return network


def _norm_layer(norm: str, groups: int, fixed_statistics: bool) -> Callable[[int], nn.Module]:
    if norm == "batch":
        return functools.partial(BatchNorm, fixed_statistics=fixed_statistics)
    if fixed_statistics:
        raise ValueError(f"Only batch norm has statistics to fix, and norm={norm!r}.")
    if norm == "none":
        return nn.Identity
    if norm != "group":
        raise ValueError(f"norm={norm!r} is not known; choose 'batch', 'group' or 'none'.")
    if groups < 1 or _NARROWEST % groups:
        raise ValueError(f"groups={groups} must divide {_NARROWEST}, the narrowest layer's width.")
    return functools.partial(nn.GroupNorm, groups)


def layers_before(network: nn.Module, first: str) -> list[str]:
    """Names the layers with weights that run before the module `first`."""
    first = first.replace("/", ".")
    names: list[str] = []
    for name, module in network.named_modules():
        if name == first:
            return names
        if any(True for _ in module.parameters(recurse=False)):
            names.append(name)
    raise ValueError(
        f"The network has no layer {first!r}; name one such as layer3, layer4.1 or fc."
    )
