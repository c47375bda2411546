"""Defines the YOLOv4-P5 network (Wang, Bochkovskiy and Liao, arXiv:2011.08036)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.applications.yolo import loss
from ipukeras.applications.yolo.anchors import ANCHORS_PER_LEVEL, LEVELS, STRIDES, coco_anchors
from ipukeras.applications.yolo.backbone import Backbone
from ipukeras.applications.yolo.blocks import (
    BackboneCSP,
    Concatenate,
    Conv,
    NeckCSP,
    PyramidPooling,
)


@dataclass(frozen=True)
class Variant:
    stem_width: int
    backbone_depths: tuple[int, ...]
    neck_depth: int
    image_size: int


VARIANTS = {
    "full": Variant(32, (1, 3, 15, 15, 7), 3, 896),
    "small": Variant(16, (1, 2, 4, 4, 2), 1, 320),
    "nano": Variant(8, (1, 1, 2, 2, 1), 1, 224),
}
NORMS = ("batch", "group")

# The layers that read something other than the layer before them.
SOURCES = {
    14: (8,),
    15: (14, 13),
    19: (6,),
    20: (19, 18),
    23: (21,),
    24: (23, 16),
    27: (25,),
    28: (27, 11),
    31: (22, 26, 30),
}
BACKBONE_LAYERS = 11
REUSED = frozenset(source for sources in SOURCES.values() for source in sources)


class Head(nn.Module):
    """Has one convolution per level, giving logits (B, anchors, H, W, 5 + classes)."""

    anchor_sizes: Tensor

    def __init__(self, widths: tuple[int, ...], classes: int, anchors: Tensor):
        super().__init__()
        self.register_buffer("anchor_sizes", anchors)
        self.m = nn.ModuleList()
        for width, stride in zip(widths, STRIDES, strict=True):
            conv = nn.Conv2d(width, ANCHORS_PER_LEVEL * (5 + classes), 1)
            assert conv.bias is not None
            # Start from the priors: about 8 objects in 640 x 640 pixels, and even classes.
            bias = conv.bias.detach().view(ANCHORS_PER_LEVEL, -1)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] += math.log(0.6 / (classes - 0.99))
            self.m.append(conv)

    def forward(self, *maps: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            conv(x).unflatten(1, (ANCHORS_PER_LEVEL, -1)).permute(0, 1, 3, 4, 2).contiguous()
            for conv, x in zip(self.m, maps, strict=True)
        )


def backbone_and_neck(variant: Variant, norm: str) -> list[nn.Module]:
    width, depth = variant.stem_width, variant.neck_depth
    stem = Conv(3, width, norm, 3)
    # With no bias anywhere, a black picture would stay zero in every layer. Each norm would then
    # multiply its gradient by 1 / sqrt(eps), until that overflows.
    nn.init.constant_(stem.bn.get_parameter("bias"), 0.1)
    layers: list[nn.Module] = [stem]
    for blocks in variant.backbone_depths:
        layers += [Conv(width, 2 * width, norm, 3, 2), BackboneCSP(2 * width, blocks, norm)]
        width *= 2
    width //= 2
    layers.append(PyramidPooling(width, norm))
    for _ in range(2):  # Top down, to stride 8.
        width //= 2
        layers += [Conv(2 * width, width, norm), nn.Upsample(scale_factor=2)]
        layers += [Conv(2 * width, width, norm), Concatenate(), NeckCSP(width, depth, norm)]
    layers.append(Conv(width, 2 * width, norm, 3))
    for _ in range(2):  # Bottom up, to stride 32.
        width *= 2
        layers += [Conv(width // 2, width, norm, 3, 2), Concatenate()]
        layers += [NeckCSP(width, depth, norm), Conv(width, 2 * width, norm, 3)]
    return layers


def decode(logits: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Decodes a level's logits to rows (B, anchors x H x W, 5 + classes) of pixels and scores."""
    logits = loss.at_least_float32(logits)
    rows, columns = (torch.arange(cells, device=logits.device) for cells in logits.shape[2:4])
    cell = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    centre, size = loss.decode_boxes(logits, cell, anchors[:, None, None], stride)
    return torch.cat([centre, size, logits[..., 4:].sigmoid()], -1).flatten(1, 3)


class Network(nn.Module):
    """Takes RGB images (B, 3, H, W), as uint8 or as floats from 0 to 1.

    In training mode it returns three levels of logits (B, 4, H / stride, W / stride, 5 + classes).
    In evaluation mode each level is decoded to rows of centre x, centre y, width, height,
    objectness and class probabilities. Given targets, it returns a dict of the loss's sums under
    "loss" and, in evaluation mode, all levels' rows under "predictions".
    """

    def __init__(
        self,
        classes: int = 80,
        variant: str = "full",
        norm: str = "batch",
        backbone: dict[str, Any] | None = None,
    ):
        super().__init__()
        if variant not in VARIANTS:
            raise ValueError(f"variant={variant!r} is unknown; use one of {', '.join(VARIANTS)}.")
        if norm not in NORMS:
            raise ValueError(f"norm={norm!r} is unknown; use one of {', '.join(NORMS)}.")
        self.classes = classes
        scale = VARIANTS[variant]
        widths = tuple(scale.stem_width * stride for stride in STRIDES)
        head = Head(widths, classes, coco_anchors(scale.image_size))
        layers = [*backbone_and_neck(scale, norm), head]
        self.backbone = Backbone(backbone, widths, norm) if backbone else None
        if backbone:  # The neck and the head keep their names.
            layers[:BACKBONE_LAYERS] = [nn.Identity() for _ in range(BACKBONE_LAYERS)]
        self.model = nn.ModuleList(layers)

    @property
    def anchors(self) -> Tensor:
        """Returns the anchors' widths and heights in pixels, of shape (levels, anchors, 2)."""
        head = self.model[-1]
        assert isinstance(head, Head)
        return head.anchor_sizes

    def forward(self, images: Tensor, targets: loss.Targets | None = None) -> Any:
        levels = self._logits(images)
        if self.training:
            if targets is None:
                return levels
            return {"loss": loss.loss_sums(levels, targets, self.anchors)}
        rows = tuple(decode(x, self.anchors[i], STRIDES[i]) for i, x in enumerate(levels))
        if targets is None:
            # Only on request: 16 bits hold a coordinate beyond 512 to half a pixel.
            return tuple(x.half() for x in rows) if images.dtype == torch.float16 else rows
        sums = loss.loss_sums(levels, targets, self.anchors)
        return {"loss": sums, "predictions": torch.cat(rows, 1)}

    def _logits(self, images: Tensor) -> tuple[Tensor, ...]:
        shape = tuple(images.shape)
        if len(shape) != 4 or shape[1] != 3 or any(side % STRIDES[-1] for side in shape[2:]):
            raise ValueError(
                f"YOLOv4-P5 got images of shape {shape}; it needs (batch, 3, height, width), "
                f"with height and width multiples of {STRIDES[-1]}."
            )
        x: Any = images if images.is_floating_point() else images / 255
        # On a CPU, torch's norms lose digits when the channels come last.
        layout = torch.channels_last if x.is_cuda else torch.contiguous_format
        neck: Any = self.model[12]
        x = x.to(neck.conv.weight.dtype).contiguous(memory_format=layout)
        kept: dict[int, Tensor] = {}
        first = 0
        if backbone := getattr(self, "backbone", None):  # version 1's files have no such attribute
            kept[6], kept[8], x = backbone(x)
            first = BACKBONE_LAYERS
        for index in range(first, len(self.model)):
            inputs = [kept[source] for source in SOURCES[index]] if index in SOURCES else [x]
            x = self.model[index](*inputs)
            if index in REUSED:
                kept[index] = x
        return x

    def loss_denominators(self, images: Tensor, targets: loss.Targets) -> dict[str, Tensor]:
        return loss.loss_denominators(images, targets, self.anchors)

    def mean_loss(self, images: Tensor, targets: loss.Targets) -> Tensor:
        """Returns a batch's loss as a scalar, for your own loop or PopTorch's `trainingModel`."""
        sums, counts = self(images, targets)["loss"], self.loss_denominators(images, targets)
        return torch.stack([sums[term] / counts[term].clamp(min=1) for term in sums]).sum()

    def output_shape(
        self, image_size: tuple[int, int], batch_size: int = 1
    ) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the logits "p3", "p4" and "p5" for images of (height, width)."""
        height, width = image_size
        return {
            name: (batch_size, ANCHORS_PER_LEVEL, height // step, width // step, 5 + self.classes)
            for name, step in zip(LEVELS, STRIDES, strict=True)
        }

    @property
    def fused(self) -> bool:
        return isinstance(self.get_submodule("model.12.bn"), nn.Identity)

    def optimize_for_inference(self) -> "Network":
        """Folds batch norms into their convolutions, in place. Group norms cannot be folded."""
        for block in list(self.modules()):
            if isinstance(block, Conv):
                block.fuse()
        return self
