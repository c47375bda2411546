"""The ResNet application."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch

from ipukeras.applications.base import Application
from ipukeras.applications.image.classifier import (
    WEIGHT_DECAY,
    Classifier,
    PathLike,
    choose_classes,
    choose_preprocessing,
    inherited_settings,
)
from ipukeras.applications.image.data.preprocessing import Preprocessing
from ipukeras.applications.resnet.network import build_network
from ipukeras.applications.resnet.optimizers import make_optimizer
from ipukeras.applications.resnet.pretrained import Pretrained, read_pretrained

_FRESH_LEARNING_RATE = 1e-3
# AdamW moves a weight by about the rate, so fine-tuning scales the rate to the weights.
_RATE_PER_WEIGHT_SCALE = 1.25e-3
_FRESH_HEAD_RATE = 1e-2
# The earlier a layer, the more general its features and the more a change disturbs the rest.
_FINE_TUNING_FACTORS = {"conv1": 0.01, "bn1": 0.01, "layer1": 0.03, "layer2": 0.1, "layer3": 0.3}


class ResNet(Classifier):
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
        weights: PathLike | None = None,
        classes: int | Sequence[str] | None = None,
        norm: str | None = None,
        groups: int | None = None,
        image_size: int | None = None,
        fixed_statistics: bool | None = None,
        label_smoothing: float | None = None,
    ) -> None:
        found = None if weights is None else read_pretrained(weights, depth)
        if found and depth not in (None, found.depth):
            raise ValueError(
                f"depth={depth}, but weights={found.source!r} is a ResNet-{found.depth}; "
                "leave the depth out."
            )
        norm = norm or (found.norm if found else "batch")
        if groups is not None and norm != "group":
            raise ValueError(f"groups={groups} is for group norm, but norm={norm!r}.")
        stored = found.config if found else {}
        if fixed_statistics is None:
            fixed_statistics = (
                bool(found) and norm == "batch" and stored.get("fixed_statistics", True)
            )
        count, names, head_rows = choose_classes(classes, found)
        config = {
            "depth": found.depth if found else 18 if depth is None else depth,
            "classes": count,
            "class_names": names,
            "norm": norm,
            "groups": stored.get("groups", 32) if groups is None else groups,
            "fixed_statistics": fixed_statistics,
            "preprocessing": choose_preprocessing(
                image_size, found.preprocessing if found else Preprocessing()
            ).as_dict(),
            **_choose_rates(found, new_head=head_rows is None),
            **inherited_settings(stored, label_smoothing),
        }
        network = _network(config)
        if found:
            _warn_of_other_norm(found, norm)
            found.load_into(network, head_rows)
        super().__init__(network, config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = cls.__new__(cls)
        Application.__init__(model, _network(config), copy.deepcopy(config))
        return model

    def compile_defaults(self) -> dict[str, Any]:
        rate, factors = self.config["learning_rate"], self.config["rate_factors"]
        optimizer = make_optimizer("adamw", self.module, rate, WEIGHT_DECAY, 0.0, factors)
        return super().compile_defaults() | {"optimizer": optimizer}


def _network(config: dict[str, Any]) -> torch.nn.Module:
    keys = ("depth", "classes", "norm", "groups", "fixed_statistics")
    return build_network(**{key: config[key] for key in keys})


def _choose_rates(found: Pretrained | None, new_head: bool) -> dict[str, Any]:
    if not found:
        return {"learning_rate": _FRESH_LEARNING_RATE, "rate_factors": {}}
    rate = float(f"{_RATE_PER_WEIGHT_SCALE * found.weight_scale:.1e}") or _FRESH_LEARNING_RATE
    head = _FRESH_HEAD_RATE / rate if new_head else 1.0
    return {"learning_rate": rate, "rate_factors": _FINE_TUNING_FACTORS | {"fc": head}}


def _warn_of_other_norm(found: Pretrained, norm: str) -> None:
    if norm == found.norm:
        return
    if found.norm != "batch":
        raise ValueError(f"norm={norm!r}, but weights={found.source!r} has {found.norm!r} norm.")
    warnings.warn(
        f"weights={found.source!r} was trained with batch norm. With norm={norm!r} its statistics "
        "are dropped, and it predicts well only after long training.",
        stacklevel=3,
    )
