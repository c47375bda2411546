"""Puts a pretrained timm network in place of YOLO's own backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.applications.common import rates, timm_models
from ipukeras.applications.common.weights import PathOrHubId
from ipukeras.applications.yolo.anchors import STRIDES
from ipukeras.applications.yolo.blocks import Conv

_RATE_PER_WEIGHT_SIZE = 2e-3


def read_backbone(source: PathOrHubId) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a backbone's description, for the model's configuration, and its weights."""
    try:
        body, description = timm_models.load(source, features_only=True)
    except RuntimeError as error:
        raise ValueError(f"backbone={source!r} gives no feature maps: {error}") from error
    strides = body.feature_info.reduction()
    if not set(STRIDES) <= set(strides):
        raise ValueError(
            f"backbone={source!r} has feature maps of the strides {strides}, and the detector "
            f"needs {list(STRIDES)}. Choose a convolutional network, such as timm/resnet18.a1_in1k."
        )
    description |= {name: list(body.pretrained_cfg[name]) for name in ("mean", "std")}
    description["rate"] = rates.rate_for(body.parameters(), _RATE_PER_WEIGHT_SIZE)
    return description, _with_fixed_norms(body).state_dict()


def _with_fixed_norms(body: nn.Module) -> nn.Module:
    """Freezes the batch norms, since a detector's batches are too small for their statistics."""
    from timm.layers import freeze_batch_norm_2d

    return freeze_batch_norm_2d(body)


class Backbone(nn.Module):
    """Takes images of 0 to 1 to feature maps of the strides 8, 16 and 32, and of `widths`."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: dict[str, Any], widths: Sequence[int], norm: str):
        super().__init__()
        body = timm_models.build(description, features_only=True)
        strides, channels = body.feature_info.reduction(), body.feature_info.channels()
        self.levels = [max(i for i, s in enumerate(strides) if s == stride) for stride in STRIDES]
        self.has_channels_last = getattr(body, "output_fmt", "NCHW") == "NHWC"
        self.body = _with_fixed_norms(body)
        self.adapters = nn.ModuleList(
            Conv(channels[level], width, norm)
            for level, width in zip(self.levels, widths, strict=True)
        )
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(((images - self.mean) / self.std).to(images.dtype))
        return [
            adapt(maps[level].movedim(-1, 1) if self.has_channels_last else maps[level])
            for level, adapt in zip(self.levels, self.adapters, strict=True)
        ]
