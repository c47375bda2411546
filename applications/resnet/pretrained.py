"""Pretrained ResNets from timm, Transformers, torchvision and files, in torchvision's names."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
import torchvision

from ipukeras.applications.common import weights
from ipukeras.applications.image.data.preprocessing import (
    Preprocessing,
    as_timm_does,
    as_transformers_does,
)
from ipukeras.applications.image.data.sources import clean_name
from ipukeras.applications.resnet.network import BLOCK_COUNTS, FIRST_BOTTLENECK_DEPTH, check_depth
from ipukeras.saving import state_dicts

_TORCHVISION = re.compile(r"torchvision(?:[/:]resnet(\d+))?(?:[.:/](\w+))?", re.IGNORECASE)
_NORM_TENSOR = re.compile(r"^(layer\d\.\d+\.)?(bn\d|downsample\.1)\.\w+$")
_IMAGENET_CLASSES = 1000
_PLAIN_TIMM = re.compile(r"([a-z]+_)?resnet\d+(_v1b|_gn)?")


@dataclasses.dataclass
class Pretrained:
    """Weights, and what is known of the network that they belong to."""

    source: str
    state: dict[str, torch.Tensor]
    preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    class_names: list[str] | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The configuration of a model that this package saved."""

    @property
    def depth(self) -> int:
        blocks = {tuple(key.split(".")[:2]) for key in self.state}
        counts = tuple(sum(layer[0] == f"layer{n}" for layer in blocks) for n in range(1, 5))
        bottleneck = "layer1.0.conv3.weight" in self.state
        for depth, expected in BLOCK_COUNTS.items():
            if counts == expected and bottleneck == (depth >= FIRST_BOTTLENECK_DEPTH):
                return depth
        raise ValueError(
            f"weights={self.source!r} is no ResNet of depth {', '.join(map(str, BLOCK_COUNTS))}; "
            f"its first tensors are {list(self.state)[:3]}."
        )

    @property
    def norm(self) -> str:
        if "bn1.running_mean" in self.state:
            return "batch"
        return "group" if "bn1.weight" in self.state else "none"

    @property
    def classes(self) -> int | None:
        """None for a backbone saved without its head."""
        has_head = {"fc.weight", "fc.bias"} <= self.state.keys()
        return len(self.state["fc.weight"]) if has_head else None

    @property
    def weight_scale(self) -> float:
        """The size of a typical convolution weight; it differs tenfold between publishers."""
        sizes = [value.float().square().mean() for value in self.state.values() if value.ndim == 4]
        return torch.stack(sizes).median().sqrt().item()

    def load_into(self, network: torch.nn.Module, head_rows: list[int] | None) -> None:
        """Loads the body and the given rows of the head; without any, the head starts at zero."""
        wanted = network.state_dict()
        state = {key: value for key, value in self.state.items() if not key.startswith("fc.")}
        for key in ("fc.weight", "fc.bias"):
            state[key] = self.state[key][head_rows] if head_rows else torch.zeros_like(wanted[key])
        for key, tensor in wanted.items():
            if key.endswith("num_batches_tracked"):  # Old files lack it.
                state.setdefault(key, tensor)
            if key not in state or state[key].shape != tensor.shape:
                held = f"shape {tuple(state[key].shape)}" if key in state else "nothing"
                raise ValueError(
                    f"weights={self.source!r} has {held} for {key}, where a plain "
                    f"ResNet-{self.depth} has shape {tuple(tensor.shape)}."
                )
        # A network with another norm has no use for some of the norm's tensors.
        if extra := [k for k in state if k not in wanted and not _NORM_TENSOR.search(k)]:
            raise ValueError(f"weights={self.source!r} has {extra[0]}, which no plain ResNet has.")
        network.load_state_dict({key: state[key] for key in wanted})


def read_pretrained(source: weights.Source, depth: int | None) -> Pretrained:
    """`depth` chooses among torchvision's models; other sources have their own."""
    match = _TORCHVISION.fullmatch(source) if isinstance(source, str) else None
    if match and not Path(source).exists():
        return _from_torchvision(match[0], int(match[1] or depth or 18), match[2] or "DEFAULT")
    file = weights.find_weights(source)
    archive = weights.read_archive(file)
    state = state_dicts.unwrapped(archive, file)
    found = Pretrained(str(source), {_torchvision_name(key): state[key] for key in state})
    application = archive.get("application")
    if isinstance(application, dict):
        if (name := application.get("name")) != "resnet":
            raise ValueError(f"{file} holds a {name} model, not a ResNet; use `ipukeras {name}`.")
        config = application["config"]
        found.preprocessing = Preprocessing(**config["preprocessing"])
        found.class_names, found.config = config["class_names"], config
        return found
    if file.name in weights.WEIGHT_FILES:
        _apply_settings(found, file.parent if weights.local_path(source) else source)
    return found


def _from_torchvision(source: str, depth: int, version: str) -> Pretrained:
    check_depth(depth)
    versions = torchvision.models.get_model_weights(f"resnet{depth}").__members__
    if version.upper() not in versions:
        raise ValueError(
            f"weights={source!r}: torchvision's resnet{depth} has {', '.join(versions)}."
        )
    chosen = versions[version.upper()]
    try:
        state = chosen.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not get torchvision's weights ({error}). Download {chosen.url} elsewhere and "
            "give that local file as the weights (--weights FILE)."
        ) from error
    recipe = chosen.transforms()
    size = recipe.crop_size[0]
    preprocessing = Preprocessing(
        size, size / recipe.resize_size[0], recipe.interpolation.value, recipe.mean, recipe.std
    )
    return Pretrained(source, dict(state), preprocessing, list(chosen.meta["categories"]))


def _apply_settings(found: Pretrained, source: weights.Source) -> None:
    """Takes the preprocessing and class names from timm's or Transformers' files."""
    config = weights.read_settings(source, "config.json")
    try:
        if "pretrained_cfg" in config:
            _apply_timm(found, config)
        elif config.keys() & {"model_type", "id2label"}:
            _apply_transformers(
                found, config, weights.read_settings(source, "preprocessor_config.json")
            )
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot use the config.json or preprocessor_config.json of {found.source}: {reason}"
        ) from error
    if found.class_names:
        found.class_names = [clean_name(str(name)) for name in found.class_names]
        if found.classes not in (None, len(found.class_names)):
            raise ValueError(
                f"The config.json of {found.source} names {len(found.class_names)} classes, but "
                f"the weights have {found.classes}."
            )


def _apply_timm(found: Pretrained, config: dict[str, Any]) -> None:
    recipe = config["pretrained_cfg"]
    # Some, such as resnetblur18, have a plain ResNet's tensors and compute something else.
    if not _PLAIN_TIMM.fullmatch(name := config.get("architecture", "resnet18")):
        raise ValueError(f"{name} is no plain ResNet.")
    found.preprocessing = as_timm_does(recipe)
    if names := config.get("label_names"):
        found.class_names = names
    elif found.classes == _IMAGENET_CLASSES and recipe.get("tag", "").endswith("in1k"):
        found.class_names = list(torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"])


def _apply_transformers(found: Pretrained, config: dict[str, Any], recipe: dict[str, Any]) -> None:
    # These change what the network computes without changing any tensor's shape.
    plain = {"hidden_act": "relu", "downsample_in_bottleneck": False}
    for key, usual in (plain | {"downsample_in_first_stage": False}).items():
        if config.get(key, usual) != usual:
            raise ValueError(f"{key}={config[key]!r}, and only {usual!r} is built.")
    if recipe:
        found.preprocessing = as_transformers_does(recipe)
    if (labels := config.get("id2label")) and len(labels) == found.classes:
        found.class_names = [labels[str(index)] for index in range(len(labels))]


def _torchvision_name(key: str) -> str:
    """Renames a tensor of Transformers' ResNet; any other name is returned as it is."""
    key = re.sub(r"^classifier\.1\.", "fc.", key)
    parts = re.fullmatch(
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\."
        r"(?:shortcut|layer\.(\d+)))\.(convolution|normalization)\.(\w+)",
        key,
    )
    if not parts:
        return key
    stage, block, position, kind, tensor = parts.groups()
    layer = "conv" if kind == "convolution" else "bn"
    if stage is None:
        return f"{layer}1.{tensor}"
    inner = f"{layer}{int(position) + 1}" if position else f"downsample.{int(layer == 'bn')}"
    return f"layer{int(stage) + 1}.{block}.{inner}.{tensor}"
