"""Reads pretrained weights: our own files by name, and `yolov4-p5-sd.pt` by position."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ipukeras.applications.common.labels import order_in
from ipukeras.applications.common.weights import Checkpoint, PathOrHubId, read_checkpoint
from ipukeras.applications.yolo.anchors import ANCHORS_PER_LEVEL, LEVELS, STRIDES, coco_anchors
from ipukeras.applications.yolo.network import VARIANTS, Network

ANCHORS = "model.31.anchor_sizes"
HEAD = "model.31.m."
COCO_CLASSES = 80


def build_network(config: Mapping[str, Any]) -> Network:
    network = Network(
        config["class_count"], config["variant"], config["norm"], config.get("backbone")
    )
    return network.optimize_for_inference() if config["fused"] else network


def coco_classes() -> dict[str, Any]:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    # Names by category id, with fillers for the unused ids. Nothing is downloaded.
    by_id = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    ids = [category for category, name in enumerate(by_id) if category and name != "N/A"]
    return {"class_names": [by_id[category] for category in ids], "category_ids": ids}


def _learned(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the anchors, and batch norm's counters, which some files lack."""
    return {key: value for key, value in state.items() if "anchor" not in key and value.ndim}


def _stored_anchors(state: Mapping[str, Tensor]) -> Tensor | None:
    """Finds the anchors, which the original keeps in cells and in pixels, if the two agree."""
    shape = (len(LEVELS), ANCHORS_PER_LEVEL, 2)
    stored = [
        value.float().reshape(shape)
        for key, value in state.items()
        if "anchor" in key and value.numel() == torch.Size(shape).numel()
    ]
    if len(stored) == 2:
        cells, pixels = sorted(stored, key=torch.sum)
        scaled = cells * torch.tensor(STRIDES).view(-1, 1, 1)
        if pixels.min() >= 1 and torch.allclose(scaled, pixels, rtol=0.01):
            return pixels.round().long()
    return None


def _match_layout(
    tensors: dict[str, Tensor], file: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Finds the network that `tensors` belong to, and the tensors under our names."""
    values = list(tensors.values()) or [torch.empty(0)]
    stem = tensors.get("model.0.conv.weight", values[0])
    last = tensors.get(f"{HEAD}2.bias", values[-1])
    variant = next((k for k, v in VARIANTS.items() if v.stem_width == len(stem)), "full")
    classes = max(1, len(last) // ANCHORS_PER_LEVEL - 5)
    for norm, fused in [("batch", False), ("batch", True), ("group", False)]:
        config = {"class_count": classes, "variant": variant, "norm": norm, "fused": fused}
        with torch.device("meta"):
            wanted = _learned(build_network(config).state_dict())
        if len(wanted) != len(tensors):
            continue
        keys = wanted if wanted.keys() == tensors.keys() else tensors
        for key, expected in zip(keys, wanted.values(), strict=True):
            if tensors[key].shape != expected.shape:
                raise ValueError(
                    f"{file} does not hold YOLOv4-P5 weights in a known order: {key} has shape "
                    f"{tuple(tensors[key].shape)}, where {tuple(expected.shape)} is needed."
                )
        return config, {ours: tensors[key] for ours, key in zip(wanted, keys, strict=True)}
    raise ValueError(
        f"{file} does not hold YOLOv4-P5 weights: its {len(tensors)} tensors fit no layout. Give "
        "yolov4-p5-sd.pt, or a file saved by `ipukeras yolo train`, `save` or `save_weights`."
    )


def read_pretrained(source: PathOrHubId) -> Checkpoint:
    """Reads a file's tensors under our names, with the configuration of the network they fit."""
    file, stored, saved_config = read_checkpoint(source, "yolo")
    if saved_config:
        return Checkpoint(file, stored, saved_config)
    config, state = _match_layout(_learned(stored), file)
    image_size = VARIANTS[config["variant"]].image_size
    config |= {"image_size": image_size, "class_names": None, "category_ids": None}
    if ANCHORS in stored:
        state = stored
    else:
        anchors = _stored_anchors(stored)
        state[ANCHORS] = coco_anchors(image_size) if anchors is None else anchors
        if config["class_count"] == COCO_CLASSES:
            config |= coco_classes()
    return Checkpoint(file, state, config)


def load_pretrained(network: Network, pretrained: Checkpoint, names: list[str] | None) -> None:
    """Loads everything, but for the head where the number of classes is new."""
    state, old_names = dict(pretrained.state), pretrained.config["class_names"]
    places = order_in(old_names or (), names or ())
    for key in [key for key in state if key.startswith(HEAD)]:
        if network.classes != pretrained.config["class_count"]:
            del state[key]
        elif places:
            order = [*range(5), *(5 + place for place in places)]
            state[key] = state[key].unflatten(0, (ANCHORS_PER_LEVEL, -1))[:, order].flatten(0, 1)
    network.load_state_dict(network.state_dict() | state)
