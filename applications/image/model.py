"""`ImageClassifier`: any pretrained timm or Transformers network, fine-tuned on images."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch

from ipukeras.applications.base import Application
from ipukeras.applications.common import rates
from ipukeras.applications.image import classifier, networks

_RATE_PER_WEIGHT_SIZE = 1.25e-3
_HIGHEST_HEAD_RATE = 1e-2


class ImageClassifier(classifier.Classifier):
    """Any pretrained timm or Transformers classifier or backbone, compiled for fine-tuning.

    Args:
        weights: A hub id, a folder with a `config.json`, or a file from `save`.
        classes: A count, or the names. Other classes than those of `weights` replace the head
            alone.
        image_size: The side of the input; by default that of the weights.
        label_smoothing: As in torch's cross-entropy; 0.1 by default.

    Example:
        classes = ImageClassifier.classes_in("flowers")
        model = ImageClassifier("timm/resnet18.a1_in1k", classes)
    """

    name = "image"

    def __init__(
        self,
        weights: classifier.PathLike,
        classes: int | Sequence[str] | None = None,
        *,
        image_size: int | None = None,
        label_smoothing: float | None = None,
    ) -> None:
        found = networks.read_pretrained(weights)
        own_size = found.preprocessing.image_size
        if image_size not in (None, own_size) and found.description.get("is_of_one_size"):
            raise ValueError(f"image_size={image_size}, but {weights} takes only {own_size}.")
        count, names, rows = classifier.choose_classes(classes, found)
        prepared = classifier.choose_preprocessing(image_size, found.preprocessing)
        network, head = (
            networks.Network(found.description, count),
            networks.head_names(found.description),
        )
        state, new = dict(found.state), network.state_dict()
        for name in head:
            state[name] = state[name][rows] if rows else torch.zeros_like(new[name])
        network.load_state_dict(state)
        body = [each for name, each in network.named_parameters() if name not in head]
        rate = rates.rate_for(body, _RATE_PER_WEIGHT_SIZE)
        head_rate = _rate_of_new_head(network, head[0], prepared.image_size)
        config = {
            "network": found.description,
            "classes": count,
            "class_names": names,
            "preprocessing": prepared.as_dict(),
            "head": head,
            "learning_rate": rate,
            "head_rate": rate if rows else head_rate,
            **classifier.inherited_settings(found.config, label_smoothing),
        }
        super().__init__(network, config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model, network = cls.__new__(cls), networks.Network(config["network"], config["classes"])
        Application.__init__(model, network, copy.deepcopy(config))
        return model

    def compile_defaults(self) -> dict[str, Any]:
        named, head = dict(self.module.named_parameters()), self.config["head"]
        body = [each for name, each in named.items() if name not in head]
        # The first of these leads, so the rate that users give is that of the last layers.
        pairs = rates.by_depth(body, self.config["learning_rate"])[::-1]
        pairs += [(named[name], self.config["head_rate"]) for name in head]
        optimizer = rates.adamw(pairs, classifier.WEIGHT_DECAY)
        return super().compile_defaults() | {"optimizer": optimizer}


def _rate_of_new_head(network: networks.Network, weight: str, image_size: int) -> float:
    """The rate at which an update moves a logit by about 1. It also tries the image size."""
    sizes: list[float] = []
    layer = network.get_submodule(weight.rpartition(".")[0])
    image = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    with (
        torch.no_grad(),
        layer.register_forward_pre_hook(lambda _, x: sizes.append(x[0].abs().sum().item())),
    ):
        try:
            network.eval()(image)
        except RuntimeError as error:
            raise ValueError(f"The network cannot take image_size={image_size}: {error}") from error
    network.train()
    return min(_HIGHEST_HEAD_RATE, float(f"{1 / max(*sizes, 1):.0e}"))
