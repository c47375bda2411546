"""Defines `ImageClassifier`, which fine-tunes any pretrained timm or Transformers network."""

from collections.abc import Sequence
from typing import Any

import torch

from ipukeras.applications.common import rates
from ipukeras.applications.image import classifier, networks
from ipukeras.applications.image.pretrained import read_pretrained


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
        found = read_pretrained(weights, self.name)
        description = networks.load_tensors(found)
        config, head_rows = classifier.new_config(found, classes, image_size, label_smoothing)
        config |= {"network": description, "head": found.head}
        network = self._build_module(config)
        found.load_into(network, head_rows)
        body = [each for name, each in network.named_parameters() if name not in found.head]
        rate = rates.rate_for(body, classifier.RATE_PER_WEIGHT_SIZE)
        config |= {"learning_rate": rate, "head_rate": rate}
        if head_rows is None or image_size is not None:
            size = _size_of_features(network, found.head[0], config["preprocessing"]["image_size"])
            if head_rows is None:  # At this rate, an update moves a logit by about 1.
                config["head_rate"] = min(classifier.HIGHEST_HEAD_RATE, float(f"{1 / size:.0e}"))
        super().__init__(network, config)

    @staticmethod
    def _build_module(config: dict[str, Any]) -> networks.Network:
        return networks.Network(config["network"], config["classes"])

    def compile_defaults(self) -> dict[str, Any]:
        named, head = dict(self.module.named_parameters()), self.config["head"]
        body = [each for name, each in named.items() if name not in head]
        # The first of these leads, so the rate that users give is that of the last layers.
        pairs = rates.by_depth(rates.quarters(body), self.config["learning_rate"])[::-1]
        pairs += [(named[name], self.config["head_rate"]) for name in head]
        optimizer = rates.adamw(pairs, classifier.WEIGHT_DECAY)
        return super().compile_defaults() | {"optimizer": optimizer}


def _size_of_features(network: networks.Network, weight: str, image_size: int) -> float:
    """Returns the L1 norm, at least 1, of the head's input for noise. It also tries `image_size`.

    The pass is in eval mode, and on a network that no user holds yet.
    """
    sizes: list[float] = []
    layer = network.get_submodule(weight.rpartition(".")[0])
    image = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    with (
        torch.no_grad(),
        layer.register_forward_pre_hook(lambda _, x: sizes.append(x[0].abs().sum().item())),
    ):
        try:
            network.eval()(image)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"The network cannot take image_size={image_size}: {error}") from error
    network.train()
    return max(*sizes, 1)
