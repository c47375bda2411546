"""The ResNet application."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ipukeras.applications.base import Application
from ipukeras.applications.common import splits
from ipukeras.applications.resnet.data import datasets
from ipukeras.applications.resnet.data.folders import ImageFolders
from ipukeras.applications.resnet.data.locate import open_source
from ipukeras.applications.resnet.data.mixing import Mixing
from ipukeras.applications.resnet.data.preprocessing import Preprocessing
from ipukeras.applications.resnet.data.sources import Holdout, Source, clean_name, split_part
from ipukeras.applications.resnet.network import build_network
from ipukeras.applications.resnet.optimizers import make_optimizer
from ipukeras.applications.resnet.pretrained import Pretrained, read_pretrained

PathLike = str | os.PathLike[str]

SMALL_IMAGE_SIZE = 64
WEIGHT_DECAY = 0.01
_KEYS_KEPT = 16  # hashes of training images, by which a folder is known again
_FRESH_LEARNING_RATE = 1e-3
# AdamW moves a weight by about the rate, so fine-tuning scales the rate to the weights.
_RATE_PER_WEIGHT_SCALE = 1.25e-3
_FRESH_HEAD_RATE = 1e-2
# The earlier a layer, the more general its features and the more a change disturbs the rest.
_FINE_TUNING_FACTORS = {"conv1": 0.01, "bn1": 0.01, "layer1": 0.03, "layer2": 0.1, "layer3": 0.3}


class ResNet(Application):
    """ResNet 18, 34, 50, 101 or 152, with torchvision's layer names.

        model = ResNet(18, weights="timm/resnet18.a1_in1k", classes=ResNet.classes_in("flowers"))
        model.fit(model.load_data("flowers", "train"), epochs=5)
        model.classify("rose.jpg")

    `weights` is a hub id, "torchvision", a folder or a file. `classes` is a count or names; other
    classes than the weights' replace the head alone. Arguments left at None follow the weights.
    With `fixed_statistics`, the default for pretrained weights, batch norm trains on the
    statistics that it has. The module takes normalised floats (rows, 3, size, size) to logits.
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
        if label_smoothing is not None and not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing={label_smoothing!r} must be from 0 to 1.")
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
        count, names, head_rows = _choose_classes(classes, found)
        config = {
            "depth": found.depth if found else 18 if depth is None else depth,
            "classes": count,
            "class_names": names,
            "norm": norm,
            "groups": stored.get("groups", 32) if groups is None else groups,
            "fixed_statistics": fixed_statistics,
            "preprocessing": _choose_preprocessing(image_size, found).as_dict(),
            "label_smoothing": stored.get("label_smoothing", 0.1)
            if label_smoothing is None
            else label_smoothing,
            **_choose_rates(found, new_head=head_rows is None),
            "validation_fraction": stored.get("validation_fraction", 0.2),
            "split_version": stored.get("split_version", 1 if stored else splits.VERSION),
            "trained_on": stored.get("trained_on", []),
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
        return {
            "optimizer": make_optimizer("adamw", self.module, rate, WEIGHT_DECAY, 0.0, factors),
            "loss": torch.nn.CrossEntropyLoss(label_smoothing=self.config["label_smoothing"]),
            "metrics": ["accuracy", *(["top_5_accuracy"] if self.config["classes"] > 5 else [])],
        }

    @property  # type: ignore[misc]
    def class_names(self) -> list[str]:
        """In the order of the outputs. A model that was given a count alone has their numbers."""
        return list(self.config["class_names"] or map(str, range(self.config["classes"])))

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.config["preprocessing"])

    @property
    def holdout(self) -> Holdout:
        return Holdout(self.config["validation_fraction"], self.config.get("split_version", 1))

    def scoring_split(self, source: Source) -> str:
        """The source's val or test, or all of it; but of the training data, the held-out part."""
        if isinstance(source, ImageFolders) and source.evaluation_split == "all":
            keys = map(source.key, source.read("all", self.holdout).pictures)
            if not set(self.config.get("trained_on", ())).isdisjoint(keys):
                return "val"
        return source.evaluation_split

    @staticmethod
    def classes_in(data: PathLike) -> list[str]:
        """The names of the training classes of `data`."""
        return open_source(data).class_names()

    def load_data(
        self,
        data: PathLike | Source,
        split: str = "train",
        *,
        augmentation: str | None = None,
        mixup_alpha: float = 0.0,
        cutmix: tuple[float, float] = (0.0, 0.0),
        validation_fraction: float | None = None,
        skip_broken: bool = False,
        num_workers: int | None = None,
    ) -> datasets.LabelledImages:
        """Image folders, "cifar10", "fashion-mnist" or their files, for `fit` and `evaluate`.

        `split` is train, val, test or all; only train is augmented by default. Data with no val or
        test of their own hold out about `validation_fraction`, which the model remembers.
        """
        part = split_part(split)
        if validation_fraction is not None:
            if not 0 <= validation_fraction < 1:
                raise ValueError(
                    f"validation_fraction={validation_fraction} must be from 0 to below 1."
                )
            self.config["validation_fraction"] = validation_fraction
        if augmentation is None:
            augmentation = self.default_augmentation if part == "train" else "none"
        transform, mixing = self.preprocessing.transform(augmentation), Mixing(mixup_alpha, cutmix)
        source = data if isinstance(data, Source) else open_source(data)
        rows = source.read(part, self.holdout)
        rows = datasets.without_broken(rows, skip_broken)
        if not rows.labels:
            raise ValueError(f"{rows.place} has no images for the split {part}.")
        self._adopt_names(source, rows.labels)
        if part == "train" and isinstance(source, ImageFolders) and not source.splits:
            self.config["trained_on"] = sorted(map(source.key, rows.pictures))[:_KEYS_KEPT]
        labels = datasets.label_indices(rows, self.class_names)
        return datasets.LabelledImages(
            rows.pictures, labels, self.config["classes"], transform, mixing, num_workers
        )

    @property
    def default_augmentation(self) -> str:
        return "shift" if self.preprocessing.image_size <= SMALL_IMAGE_SIZE else "crop"

    def classify(
        self, images: Any, top_k: int = 1, *, batch_size: int | None = None, verbose: Any = 0
    ) -> list[list[tuple[str, float]]]:
        """For each image, its `top_k` classes and their probabilities, likeliest first.

        `images` is one file or PIL image, or a sequence of files, PIL images or uint8 arrays.
        """
        if top_k < 1:
            raise ValueError(f"top_k={top_k} must be at least 1.")
        if isinstance(images, str | os.PathLike | Image.Image):
            images = [images]
        if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[-1] in (3, 4):
            images = images[None]
        if not len(images):
            return []
        rows = datasets.Images(images, self.preprocessing.transform())
        logits = torch.from_numpy(self.predict(rows, batch_size=batch_size, verbose=verbose))
        names = self.class_names
        shares, indices = logits.float().softmax(1).topk(min(top_k, len(names)))
        return [
            [(names[index], share) for index, share in zip(*row, strict=True)]
            for row in zip(indices.tolist(), shares.tolist(), strict=True)
        ]

    def _adopt_names(self, source: Source, labels: list[str]) -> None:
        """A model that has only a count of classes takes their names from its first data."""
        if self.config["class_names"]:
            return
        names = source.class_names()
        if len(names) == self.config["classes"]:
            self.config["class_names"] = names
        elif not set(labels) <= set(self.class_names):
            raise ValueError(
                f"{source.location} has {len(names)} classes, but the model has "
                f"{self.config['classes']} without names. In Python, make the model with "
                f"classes=ResNet.classes_in({os.fspath(source.location)!r})."
            )


def _network(config: dict[str, Any]) -> torch.nn.Module:
    keys = ("depth", "classes", "norm", "groups", "fixed_statistics")
    return build_network(**{key: config[key] for key in keys})


def _choose_classes(
    classes: int | Sequence[str] | None, found: Pretrained | None
) -> tuple[int, list[str] | None, list[int] | None]:
    """The count, the names if known, and the rows of the pretrained head that serve them."""
    known_count, known_names = (found.classes, found.class_names) if found else (None, None)
    if classes is None and found and known_count is None:
        raise ValueError(f"weights={found.source!r} has no head; give classes, or train it first.")
    if classes is None:
        classes = known_count or datasets.GENERATED_CLASSES
    if isinstance(classes, str | Path | float):
        raise ValueError(f"classes={classes!r} must be a count, or a list of names.")
    names = None
    if isinstance(classes, int | numbers.Integral):
        count = int(classes)
    else:
        names = [clean_name(str(name)) for name in classes]
        count = len(names)
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise ValueError(f"classes names {repeated[0]!r} more than once.")
    if count < 2:
        raise ValueError(f"A classifier needs at least 2 classes, and has {names or count}.")
    if count != known_count:
        return count, names, None
    if not (names and known_names) or datasets.are_wordnet_ids(names):
        return count, names or known_names, list(range(count))
    if set(names) == set(known_names):
        rows = {name: row for row, name in enumerate(known_names)}
        return count, names, [rows[name] for name in names]
    return count, names, None


def _choose_preprocessing(image_size: int | None, found: Pretrained | None) -> Preprocessing:
    preprocessing = found.preprocessing if found else Preprocessing()
    if image_size is None:
        return preprocessing
    preprocessing = dataclasses.replace(preprocessing, image_size=image_size)
    # A small image has no border to spare.
    small = image_size <= SMALL_IMAGE_SIZE
    return dataclasses.replace(preprocessing, crop_fraction=1.0) if small else preprocessing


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
