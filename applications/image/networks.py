"""A timm or Transformers network as a classifier, from a hub id, a folder or a file of ours."""

from __future__ import annotations

import dataclasses
import inspect
import os
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from ipukeras.applications.common import timm_models, transformers_models, weights
from ipukeras.applications.image.data import preprocessing
from ipukeras.applications.image.data.sources import clean_name
from ipukeras.saving import state_dicts

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_PREPROCESSOR = "preprocessor_config.json"


class Network(nn.Module):
    """`body` is the library's model. `head` follows it only where the library has no classifier."""

    def __init__(self, description: dict[str, Any], classes: int, body: Any = None) -> None:
        super().__init__()
        self.is_timm, self.options = "name" in description, {}
        self.head = nn.Linear(description["width"], classes) if "width" in description else None
        if self.is_timm:
            self.body = body or timm_models.build(description, num_classes=classes)
        else:
            config = _config(description["config"])
            config.num_labels = classes
            self.body = body or _auto_class(config).from_config(config, dtype=torch.float32)
            if "interpolate_pos_encoding" in inspect.signature(self.body.forward).parameters:
                self.options = {"interpolate_pos_encoding": True}
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps its pretrained statistics, so small batches and few updates do."""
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
    config = transformers.AutoConfig.for_model(**transformers_models.safe(stored))
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would see a quarter of the image
        config.mask_ratio = 0.0
    return config


def _auto_class(config: Any) -> Any:
    has_head = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return transformers.AutoModelForImageClassification if has_head else transformers.AutoModel


def head_names(description: dict[str, Any]) -> list[str]:
    """The tensors that have a row for each class."""
    with torch.device("meta"):
        two, three = (Network(description, count).state_dict() for count in (2, 3))
    return [name for name in two if two[name].shape != three[name].shape]


@dataclasses.dataclass
class Pretrained:
    source: str
    description: dict[str, Any]
    state: dict[str, Tensor]
    preprocessing: preprocessing.Preprocessing
    classes: int | None  # None for a backbone without a head
    class_names: list[str] | None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a model that we saved


def read_pretrained(source: weights.Source) -> Pretrained:
    path = weights.local_path(source)
    if path and not (path / "config.json").is_file():
        return _from_our_file(weights.find_weights(path))
    settings = weights.read_settings(source, "config.json")
    if not settings.keys() & {"architecture", "model_type"}:
        raise ValueError(f"{source} has no config.json of a timm or Transformers model.")
    try:
        found = (
            _from_timm(source)
            if "architecture" in settings
            else _from_transformers(source, settings)
        )
    except (LookupError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"Cannot use weights={os.fspath(source)!r}: {error}") from error
    found.class_names = found.class_names and [clean_name(str(n)) for n in found.class_names]
    return found


def _from_our_file(file: Any) -> Pretrained:
    archive = weights.read_archive(file)
    application = archive.get("application") or {}
    if name := application.get("name"):
        if name != "image":
            raise ValueError(f"{file} holds a {name} model; use `ipukeras {name}`.")
        config, state = application["config"], state_dicts.unwrapped(archive, file)
        prepared = preprocessing.Preprocessing(**config["preprocessing"])
        classes = config["classes"], config["class_names"]
        return Pretrained(str(file), config["network"], state, prepared, *classes, config)
    raise ValueError(
        f"{file} does not say what network it is for. Give a hub id, a folder with a config.json, "
        "or a model.pt from `ipukeras image train`."
    )


def _from_timm(source: weights.Source) -> Pretrained:
    from timm import data

    body, description = timm_models.load(source)
    names = body.pretrained_cfg.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(body)):
        described = data.ImageNetInfo(subset).index_to_description
        names = [described(index) for index in range(body.num_classes)]
    description["is_of_one_size"] = bool(body.pretrained_cfg.get("fixed_input_size"))
    prepared = preprocessing.as_timm_does(data.resolve_model_data_config(body))
    state = Network(description, body.num_classes, body).state_dict()
    return Pretrained(str(source), description, state, prepared, body.num_classes or None, names)


def _from_transformers(source: weights.Source, settings: dict[str, Any]) -> Pretrained:
    config, recipe = _config(settings), weights.read_settings(source, _PREPROCESSOR)
    if not recipe:
        raise ValueError(f"it has no {_PREPROCESSOR}, as a model of images has.")
    prepared, named = (
        preprocessing.as_transformers_does(recipe),
        transformers_models.named_classes(config),
    )
    options = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
    with (
        weights.hub_errors(source),
        transformers_models.quiet(),
        transformers_models.damage_named(source),
    ):
        location = os.fspath(weights.local_path(source) or source)
        body, report = _auto_class(config).from_pretrained(location, config=config, **options)
    description: dict[str, Any] = {"config": transformers_models.stored_config(config)}
    if _auto_class(config) is transformers.AutoModel:
        with torch.no_grad():
            image = torch.zeros(1, 3, prepared.image_size, prepared.image_size)
            description["width"] = _pooled(body(pixel_values=image)).shape[1]
    missing = {f"body.{name}" for name in report["missing_keys"]}
    state = Network(description, config.num_labels, body).state_dict()
    if len(missing) > len(state) / 4:
        raise ValueError(f"its weights do not fit its config.json; they lack {min(missing)}.")
    has_head = "width" not in description and missing.isdisjoint(head_names(description))
    classes = (config.num_labels, named or None) if has_head else (None, None)
    return Pretrained(str(source), description, state, prepared, *classes)
