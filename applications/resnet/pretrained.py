"""Reads pretrained ResNets of timm, Transformers and torchvision, under torchvision's names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torchvision
from torch import Tensor

from ipukeras.applications.common import weights
from ipukeras.applications.image.data.preprocessing import Preprocessing
from ipukeras.applications.image.pretrained import Pretrained, read_pretrained
from ipukeras.applications.resnet.network import BLOCK_COUNTS, FIRST_BOTTLENECK_DEPTH, check_depth

_TORCHVISION = re.compile(r"torchvision(?:[/:]resnet(\d+))?(?:[.:/](\w+))?", re.IGNORECASE)
_PLAIN_TIMM = re.compile(r"([a-z]+_)?resnet\d+(_v1b|_gn)?")
_HARMLESS_TIMM_ARGUMENTS = {
    *("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
}
_PLAIN_TIMM_ARGUMENTS = (("global_pool", "avg"), ("in_chans", 3), ("output_stride", 32))
_PLAIN_TRANSFORMERS = {
    "hidden_act": "relu",
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
}


def read_resnet(source: weights.PathOrHubId, depth: int | None) -> Pretrained:
    """Reads a pretrained ResNet. `depth` chooses among torchvision's; the others have their own."""
    match = _TORCHVISION.fullmatch(source) if isinstance(source, str) else None
    if match and not Path(source).exists():
        return _from_torchvision(match[0], int(match[1] or depth or 18), match[2] or "DEFAULT")
    found = read_pretrained(source, "resnet")
    _require_plain(found.source, found.settings)
    if not found.state and found.settings.get("model_type") == "resnet":
        found.state = _loaded_by_transformers(source)
    state = found.state or weights.read_checkpoint(source, "resnet").state
    found.state = {_torchvision_name(name): tensor for name, tensor in state.items()}
    imagenet = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    timm_tag = found.settings.get("pretrained_cfg", {}).get("tag", "")
    if timm_tag.endswith("in1k") and found.class_count() == len(imagenet):
        found.class_names = found.class_names or imagenet
    return found


def depth_of(found: Pretrained) -> int:
    blocks = {tuple(name.split(".")[:2]) for name in found.state}
    counts = tuple(sum(block[0] == f"layer{n}" for block in blocks) for n in range(1, 5))
    has_bottlenecks = "layer1.0.conv3.weight" in found.state
    for depth, expected in BLOCK_COUNTS.items():
        if counts == expected and has_bottlenecks == (depth >= FIRST_BOTTLENECK_DEPTH):
            return depth
    raise ValueError(
        f"weights={found.source!r} is no ResNet of depth {', '.join(map(str, BLOCK_COUNTS))}; "
        f"its first tensors are {list(found.state)[:3]}."
    )


def norm_of(found: Pretrained) -> str:
    if "bn1.running_mean" in found.state:
        return "batch"
    return "group" if "bn1.weight" in found.state else "none"


def _require_plain(source: str, settings: Mapping[str, Any]) -> None:
    """Refuses the variants that have a plain ResNet's tensors, but compute something else."""
    if not _PLAIN_TIMM.fullmatch(name := settings.get("architecture", "resnet18")):
        raise ValueError(f"{source} is a {name}, which is no plain ResNet; use `ipukeras image`.")
    for key, value in dict(settings.get("model_args") or {}).items():
        if key not in _HARMLESS_TIMM_ARGUMENTS and (key, value) not in _PLAIN_TIMM_ARGUMENTS:
            raise ValueError(f"{source} has {key}={value!r}; use `ipukeras image`.")
    for key, plain in _PLAIN_TRANSFORMERS.items():
        if settings.get(key, plain) != plain:
            raise ValueError(f"{source} has {key}={settings[key]!r}; use `ipukeras image`.")


def _loaded_by_transformers(source: weights.PathOrHubId) -> dict[str, Tensor]:
    from transformers import ResNetForImageClassification

    from ipukeras.applications.common.transformers_models import from_pretrained

    try:
        model, missing = from_pretrained(ResNetForImageClassification, source)
    except RuntimeError as error:
        raise ValueError(f"The weights of {source} do not fit its config.json: {error}") from error
    return {name: tensor for name, tensor in model.state_dict().items() if name not in missing}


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
