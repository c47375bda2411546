"""Defines the ResNet application."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from ipukeras.applications.common import rates
from ipukeras.applications.image import classifier
from ipukeras.applications.image.pretrained import Pretrained
from ipukeras.applications.resnet import pretrained
from ipukeras.applications.resnet.network import build_network
from ipukeras.applications.resnet.optimizers import make_optimizer

_RATE_FROM_SCRATCH = 1e-3
_STAGES = (["conv1", "bn1"], ["layer1"], ["layer2"], ["layer3"], ["layer4"])
_NORM_TENSOR = re.compile(r"(layer\d\.\d+\.)?(bn\d|downsample\.1)\.\w+")


class ResNet(classifier.Classifier):
    """ResNet with torchvision's layer names. Arguments left at None follow the weights.

    It has the methods of `ImageClassifier`.

    Args:
        depth: 18, 34, 50, 101 or 152.
        weights: A hub id, "torchvision", a folder or a file. None starts from random weights.
        classes: A count, or the names. Other classes than those of `weights` replace the head
            alone.
        norm: "batch", "group" or "none".
        groups: Of group norm; 32 by default.
        image_size: The side of the input; 224 by default.
        fixed_statistics: Train with batch norm's stored statistics, as pretrained weights do by
            default.
        label_smoothing: As in torch's cross-entropy; 0.1 by default.

    Example:
        model = ResNet(18, classes=10, image_size=32)
    """

    name = "resnet"

    def __init__(
        self,
        depth: int | None = None,
        *,
        weights: classifier.PathLike | None = None,
        classes: int | Sequence[str] | None = None,
        norm: str | None = None,
        groups: int | None = None,
        image_size: int | None = None,
        fixed_statistics: bool | None = None,
        label_smoothing: float | None = None,
    ) -> None:
        found = None if weights is None else pretrained.read_resnet(weights, depth)
        stored = found.config if found else {}
        if found:
            own_depth = pretrained.depth_of(found)
            if depth not in (None, own_depth):
                raise ValueError(
                    f"depth={depth}, but weights={found.source!r} is a ResNet-{own_depth}; "
                    "leave the depth out."
                )
            depth, norm = own_depth, norm or pretrained.norm_of(found)
            if fixed_statistics is None:
                fixed_statistics = norm == "batch" and stored.get("fixed_statistics", True)
        norm = norm or "batch"
        if groups is not None and norm != "group":
            raise ValueError(f"groups={groups} is for group norm, but norm={norm!r}.")
        config, head_rows = classifier.new_config(found, classes, image_size, label_smoothing)
        config |= {
            "depth": 18 if depth is None else depth,
            "norm": norm,
            "groups": stored.get("groups", 32) if groups is None else groups,
            "fixed_statistics": bool(fixed_statistics),
            "learning_rate": _RATE_FROM_SCRATCH,
            "rate_factors": {},
        }
        network = self._build_module(config)
        if found:
            if norm != pretrained.norm_of(found):
                _drop_batch_norm(found, network, norm)
            found.load_into(network, head_rows)
            config |= _fine_tuning_rates(network, has_new_head=head_rows is None)
        super().__init__(network, config)

    @staticmethod
    def _build_module(config: dict[str, Any]) -> nn.Module:
        keys = ("depth", "classes", "norm", "groups", "fixed_statistics")
        return build_network(**{key: config[key] for key in keys})

    def compile_defaults(self) -> dict[str, Any]:
        rate, factors = self.config["learning_rate"], self.config["rate_factors"]
        decay = classifier.WEIGHT_DECAY
        optimizer = make_optimizer("adamw", self.module, rate, decay, 0.0, factors)
        return super().compile_defaults() | {"optimizer": optimizer}


def _fine_tuning_rates(network: nn.Module, has_new_head: bool) -> dict[str, Any]:
    body = [each for name, each in network.named_parameters() if not name.startswith("fc.")]
    rate = rates.rate_for(body, classifier.RATE_PER_WEIGHT_SIZE) or _RATE_FROM_SCRATCH
    factors = dict(rates.by_depth(_STAGES, 1.0))
    factors["fc"] = classifier.HIGHEST_HEAD_RATE / rate if has_new_head else 1.0
    return {"learning_rate": rate, "rate_factors": factors}


def _drop_batch_norm(found: Pretrained, network: nn.Module, norm: str) -> None:
    """Removes from `found` the tensors of batch norm that a network with another `norm` lacks."""
    if (own := pretrained.norm_of(found)) != "batch":
        raise ValueError(f"norm={norm!r}, but weights={found.source!r} has {own!r} norm.")
    warnings.warn(
        f"weights={found.source!r} was trained with batch norm. With norm={norm!r} its statistics "
        "are dropped, and it predicts well only after long training.",
        stacklevel=3,
    )
    for name in found.state.keys() - network.state_dict().keys():
        if _NORM_TENSOR.fullmatch(name):
            del found.state[name]
