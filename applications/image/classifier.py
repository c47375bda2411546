"""Defines what the image classifiers share: their data, their class names and their predictions."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ipukeras.applications.base import Application
from ipukeras.applications.common import splits
from ipukeras.applications.common.labels import clean_name, order_in, parse_classes
from ipukeras.applications.image.data import datasets
from ipukeras.applications.image.data.folders import ImageFiles
from ipukeras.applications.image.data.locate import open_source
from ipukeras.applications.image.data.mixing import Mixing
from ipukeras.applications.image.data.preprocessing import Preprocessing
from ipukeras.applications.image.data.sources import Holdout, Source, split_part
from ipukeras.applications.image.pretrained import Pretrained
from ipukeras.compiler_core import require_count

PathLike = str | os.PathLike[str]

SMALL_IMAGE_SIZE = 64
WEIGHT_DECAY = 0.01
RATE_PER_WEIGHT_SIZE = 1.25e-3
HIGHEST_HEAD_RATE = 1e-2
_KEYS_KEPT = 16  # hashes of training images, by which a folder is known again


class Classifier(Application):
    """The module takes normalised floats (rows, 3, size, size) to logits."""

    def compile_defaults(self) -> dict[str, Any]:
        return {
            "loss": torch.nn.CrossEntropyLoss(label_smoothing=self.config["label_smoothing"]),
            "metrics": ["accuracy", *(["top_5_accuracy"] if self.config["classes"] > 5 else [])],
        }

    @property  # type: ignore[misc]
    def class_names(self) -> list[str]:
        """Lists the names in the order of the outputs. Numbers stand in where there are none."""
        return list(self.config["class_names"] or map(str, range(self.config["classes"])))

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.config["preprocessing"])

    @property
    def holdout(self) -> Holdout:
        return Holdout(self.config["validation_fraction"], splits.Record.stored_in(self.config))

    def scoring_split(self, source: Source) -> str:
        """Chooses val or test, or else all rows. Of the training data, it is the held-out part."""
        if isinstance(source, ImageFiles) and source.evaluation_split == "all":
            keys = map(source.key, source.read("all", self.holdout).pictures)
            if not set(self.config.get("trained_on", ())).isdisjoint(keys):
                return "val"
        return source.evaluation_split

    @staticmethod
    def classes_in(data: PathLike) -> list[str]:
        """Lists the names of the training classes.

        Args:
            data: Image folders, a table of file names, "cifar10", "fashion-mnist" or their files.

        Example:
            classes = ImageClassifier.classes_in("flowers")
        """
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
        """Makes a data set for `fit` and `evaluate`.

        Args:
            data: Image folders, a table of file names, "cifar10", "fashion-mnist" or their files.
            split: "train", "val", "test" or "all".
            augmentation: "none", "shift", "crop" or "strong". By default only "train" is augmented.
            mixup_alpha: Above 0, images are blended with their neighbours.
            cutmix: The lowest and the highest share of an image that stays when a box is pasted in.
            validation_fraction: The share to hold out of data with no val or test. The model
                remembers it.
            skip_broken: Leave out unreadable images and rows, with a warning.
            num_workers: Processes that decode images; by default it follows the cores.

        Example:
            model.fit(model.load_data("flowers", "train"), batch_size=16)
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
        source = data if isinstance(data, Source) else open_source(data, skip_unusable=skip_broken)
        holdout = self.holdout
        rows = datasets.without_broken(source.read(part, holdout), skip_broken)
        if not rows.labels:
            raise ValueError(f"{rows.place} has no images for the split {part}.")
        self._adopt_names(source, rows.labels)
        if part == "train" and isinstance(source, ImageFiles) and source.evaluation_split == "all":
            self.config["trained_on"] = sorted(map(source.key, rows.pictures))[:_KEYS_KEPT]
            self.config.update(dataclasses.asdict(holdout.record))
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
        """Gives each image's likeliest classes, as a list of `(name, probability)`.

        Args:
            images: One file or PIL image, or a sequence of files, PIL images or uint8 arrays.
            top_k: The classes for each image.
            batch_size: The rows in one step; 32 by default.
            verbose: 1 shows a progress bar.

        Example:
            print(model.classify("rose.jpg", top_k=2))
        """
        require_count("top_k", top_k)
        if isinstance(images, str | os.PathLike | Image.Image):
            images = [images]
        if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[-1] in (3, 4):
            images = images[None]
        if not len(images):
            return []
        rows = datasets.Images(images, self.preprocessing.transform())
        logits = torch.from_numpy(self.predict(rows, batch_size=batch_size, verbose=verbose))
        names = self.class_names
        probabilities, indices = logits.float().softmax(1).topk(min(top_k, len(names)))
        return [
            [(names[index], value) for index, value in zip(*row, strict=True)]
            for row in zip(indices.tolist(), probabilities.tolist(), strict=True)
        ]

    def _adopt_names(self, source: Source, labels: list[str]) -> None:
        """Gives a model that has only a count of classes their names, from its first data."""
        if self.config["class_names"]:
            return
        names = source.class_names()
        if len(names) == self.config["classes"]:
            self.config["class_names"] = names
        elif not set(labels) <= set(self.class_names):
            raise ValueError(
                f"{source.location} has {len(names)} classes, but the model has "
                f"{self.config['classes']} without names. In Python, make the model with "
                f"classes={type(self).__name__}.classes_in({os.fspath(source.location)!r})."
            )


def new_config(
    found: Pretrained | None,
    classes: int | Sequence[str] | None,
    image_size: int | None,
    label_smoothing: float | None,
) -> tuple[dict[str, Any], list[int] | None]:
    """Returns the settings that all classifiers have, and the rows to keep of the pretrained head.

    An argument that is None follows the pretrained weights.
    """
    stored = found.config if found else {}
    if label_smoothing is None:
        label_smoothing = stored.get("label_smoothing", 0.1)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} must be from 0 to 1.")
    preprocessing = (found and found.preprocessing) or Preprocessing()
    if image_size is not None:
        preprocessing = dataclasses.replace(preprocessing, image_size=image_size)
        if image_size <= SMALL_IMAGE_SIZE:  # A small image has no border to spare.
            preprocessing = dataclasses.replace(preprocessing, crop_fraction=1.0)
    count, names, head_rows = _choose_classes(classes, found)
    config = {
        "classes": count,
        "class_names": names,
        "preprocessing": preprocessing.as_dict(),
        "label_smoothing": label_smoothing,
        "validation_fraction": stored.get("validation_fraction", 0.2),
        "trained_on": stored.get("trained_on", []),
        "label_column": stored.get("label_column"),
        **dataclasses.asdict(splits.Record.stored_in(stored) if stored else splits.Record()),
    }
    return config, head_rows


def _choose_classes(
    classes: int | Sequence[str] | None, found: Pretrained | None
) -> tuple[int, list[str] | None, list[int] | None]:
    """Returns the count, the names if known, and the rows of the pretrained head that fit them."""
    known_count = found.class_count() if found else None
    if classes is None:
        if found and known_count is None:
            raise ValueError(
                f"weights={found.source!r} has no head; give classes, or train it first."
            )
        classes = known_count or datasets.GENERATED_CLASSES
    count, names = parse_classes(classes)
    if found is None or count != known_count:
        return count, names, None
    known_names = [clean_name(str(name)) for name in found.class_names or ()]
    if rows := order_in(known_names, names or ()):
        return count, names, rows
    if not (names and known_names) or datasets.are_wordnet_ids_of(names, known_names):
        return count, names or known_names or None, list(range(count))
    return count, names, None
