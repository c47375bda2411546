"""Builds a timm or Transformers network as a classifier, and has its library load the tensors."""

import inspect
import warnings
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.applications.common import timm_models, transformers_models
from ipukeras.applications.image.pretrained import TIMM_KEYS, Pretrained
from ipukeras.compiler_core import listed

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


class Network(nn.Module):
    """`body` is the library's model. `head` follows it only where the library has no classifier."""

    def __init__(self, description: dict[str, Any], classes: int) -> None:
        super().__init__()
        self.is_timm = "name" in description
        self.options = {}
        self.head = nn.Linear(description["width"], classes) if "width" in description else None
        if self.is_timm:
            self.body = timm_models.build(description, num_classes=classes)
        else:
            config = _config(description["config"])
            config.num_labels = classes
            self.body = _auto_class(config).from_config(config, dtype=torch.float32)
            if "interpolate_pos_encoding" in inspect.signature(self.body.forward).parameters:
                self.options = {"interpolate_pos_encoding": True}
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Leaves batch norm with its pretrained statistics, which suits small batches."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, _BATCH_NORMS):
                module.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        if self.is_timm:
            return self.body(images)
        output = self.body(pixel_values=images, **self.options)
        return self.head(_pooled(output)) if self.head else output.logits


def _pooled(output: Any) -> Tensor:
    if (pooled := output.get("pooler_output")) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state
    return states.mean(1 if states.ndim == 3 else (2, 3))


def _config(stored: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**integrations.safe_settings(stored))
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would see a quarter of the image
        config.mask_ratio = 0.0
    return config


def _auto_class(config: Any) -> Any:
    has_head = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return transformers.AutoModelForImageClassification if has_head else transformers.AutoModel


def head_names(description: dict[str, Any]) -> list[str]:
    """Names the tensors that have a row for each class."""
    with torch.device("meta"):
        two, three = (Network(description, count).state_dict() for count in (2, 3))
    return [name for name in two if two[name].shape != three[name].shape]


def load_tensors(found: Pretrained) -> dict[str, Any]:
    """Gives `found` the tensors of a `Network`, and returns that network's description."""
    if found.config:
        description = found.config["network"]
    elif found.state:
        raise ValueError(
            f"{found.source} does not say what network it is for. Give a hub id, a folder with a "
            "config.json, or a model.pt from `ipukeras image train`."
        )
    else:
        load = _load_timm if found.settings.keys() & TIMM_KEYS else _load_transformers
        try:
            description = load(found)
        except (LookupError, AttributeError, RuntimeError, ValueError) as error:
            raise ValueError(f"Cannot use weights={found.source!r}: {error}") from error
    found.head = head_names(description)
    return description


def _load_timm(found: Pretrained) -> dict[str, Any]:
    from timm import data

    body, description = timm_models.load(found.source)
    found.state = body.state_dict(prefix="body.")
    found.class_names = body.pretrained_cfg.get("label_names")
    if not found.class_names and (subset := data.infer_imagenet_subset(body)):
        described = data.ImageNetInfo(subset).index_to_description
        found.class_names = [described(index) for index in range(body.num_classes)]
    return description


def _load_transformers(found: Pretrained) -> dict[str, Any]:
    if found.preprocessing is None:
        raise ValueError("it has no preprocessor_config.json, as a model of images has.")
    config = _config(found.settings)
    body, missing = transformers_models.from_pretrained(
        _auto_class(config), found.source, config=config
    )
    description: dict[str, Any] = {"config": transformers_models.stored_config(config)}
    if _auto_class(config) is transformers.AutoModel:
        size = found.preprocessing.image_size
        image = torch.zeros(1, 3, size, size)
        with torch.no_grad():  # `body` is thrown away; only its tensors are kept
            description["width"] = _pooled(body(pixel_values=image)).shape[1]
    found.state = body.state_dict(prefix="body.")
    head = [name.removeprefix("body.") for name in head_names(description)]
    lacking = [name for name in missing if name not in head]
    if {name for name, _ in body.named_parameters()} <= {*lacking, *head}:
        raise ValueError(f"its weights do not fit its config.json; they lack {lacking[0]}.")
    if lacking:
        warnings.warn(f"{found.source} lacks {listed(lacking, 3)}, which start anew.", stacklevel=4)
    for name in set(head).intersection(missing):
        del found.state[f"body.{name}"]
    return description
