"""Turns a picture into the network's input, with or without augmentation."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from ipukeras.applications.common.images import read_image, to_rgb
from ipukeras.compiler_core import require_one_of

AUGMENTATIONS = ("none", "shift", "crop", "strong")
MAX_IMAGE_SIZE = 4096
_MAX_ASPECT_RATIO = 16
_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_WARPED_FROM = 384  # pixels, in ConvNeXt's processor, which ResNets use
# A photograph is decoded at no less than this many times the input's size, for the small crops.
_DECODING_MARGIN = 3

Transform = Callable[[Any], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Scales the shorter side to `image_size / crop_fraction`, crops the centre and normalises.

    With `warp`, both sides are scaled to that length. With `floor_crop`, an odd margin always
    leaves the smaller part on the left and at the top.
    """

    image_size: int = 224
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    warp: bool = False
    floor_crop: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.image_size, int) or not 8 <= self.image_size <= MAX_IMAGE_SIZE:
            raise ValueError(
                f"image_size={self.image_size!r} must be a whole number from 8 to {MAX_IMAGE_SIZE}."
            )
        if not isinstance(self.crop_fraction, int | float) or not 0.25 <= self.crop_fraction <= 4:
            raise ValueError(f"crop_fraction={self.crop_fraction!r} must be from 0.25 to 4.")
        require_one_of("interpolation", self.interpolation, _PIL_FILTERS.values())
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(float(value) for value in getattr(self, name)))
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError(f"mean={self.mean} and std={self.std} need three values, std above 0.")

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"mean": list(self.mean), "std": list(self.std)}

    def transform(self, augmentation: str = "none") -> Transform:
        """Returns what turns a file, a PIL image or an array into floats (3, size, size)."""
        require_one_of("augmentation", augmentation, AUGMENTATIONS)
        size, method = self.image_size, transforms.InterpolationMode(self.interpolation)
        steps: list[Any] = [functools.partial(_opened, _DECODING_MARGIN * size)]
        if augmentation in ("crop", "strong"):
            smallest_area = 0.08 if augmentation == "strong" else 0.35
            steps += [transforms.RandomResizedCrop(size, (smallest_area, 1), interpolation=method)]
        else:
            # The margin keeps 224 / (224 / 232) from rounding down to 231.
            shorter_side = int(size / self.crop_fraction + 1e-6)
            resize = transforms.Resize([shorter_side] * (2 if self.warp else 1), method)
            steps += [resize] if self.warp else [_trim, resize]
            floor_crop = functools.partial(_centre, size)
            steps.append(floor_crop if self.floor_crop else transforms.CenterCrop(size))
        if augmentation == "shift":
            steps.append(transforms.RandomCrop(size, max(size // 16, 1), padding_mode="edge"))
        if augmentation != "none":
            steps.append(transforms.RandomHorizontalFlip())
        if augmentation == "strong":
            steps.append(transforms.TrivialAugmentWide())
        steps += [transforms.ToTensor(), transforms.Normalize(self.mean, self.std)]
        if augmentation == "strong":
            steps.append(transforms.RandomErasing(p=0.1))
        return transforms.Compose(steps)


def _opened(min_side: int, given: Any) -> Image.Image:
    if isinstance(given, str | os.PathLike):
        return read_image(given, min_side)
    return to_rgb(given if isinstance(given, Image.Image) else Image.fromarray(np.asarray(given)))


def _centre(size: int, image: Image.Image) -> Image.Image:
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def _trim(image: Image.Image) -> Image.Image:
    """Cuts the ends off a thin strip, which scaling by its shorter side would make enormous."""
    longest = min(image.size) * _MAX_ASPECT_RATIO
    if max(image.size) <= longest:
        return image
    return transforms.CenterCrop((min(image.height, longest), min(image.width, longest)))(image)


def as_transformers_does(recipe: dict[str, Any]) -> Preprocessing:
    """Follows a preprocessor_config.json. Its class fills in the settings that it leaves out."""
    import transformers

    name = recipe.get("image_processor_type") or recipe.get("feature_extractor_type") or "ConvNext"
    family = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", name)
    processor = getattr(transformers, f"{family}ImageProcessor").from_dict(dict(recipe))

    def side(size: Any) -> tuple[int, bool]:
        sides = {key: value for key, value in dict(size).items() if value}
        if len(set(sides.values())) != 1 or "longest_edge" in sides:
            raise ValueError(f"the size {sides} is no square.")
        return next(iter(sides.values())), "shortest_edge" not in sides

    if not processor.do_resize:
        raise ValueError("do_resize is false, but the images of a batch need one size.")
    size, warp = side(processor.size)
    fraction = 1.0
    if isinstance(processor, transformers.ConvNextImageProcessor):
        warp = size >= _WARPED_FROM
        fraction = 1.0 if warp else processor.crop_pct
    if getattr(processor, "do_center_crop", False):
        cropped = side(processor.crop_size)[0]
        size, fraction = cropped, fraction * cropped / size
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = np.broadcast_to(mean, 3) / scale, np.broadcast_to(std, 3) / scale
    return Preprocessing(size, fraction, _PIL_FILTERS[processor.resample], mean, std, warp, True)


def as_timm_does(stated: dict[str, Any]) -> Preprocessing:
    """Follows timm's `pretrained_cfg`. timm fills in the settings that the file leaves out."""
    from timm.data import resolve_data_config

    recipe = resolve_data_config(pretrained_cfg=stated)
    channels, height, width = recipe["input_size"]
    mode = recipe["crop_mode"]
    if (channels, height) != (3, width) or mode not in ("center", "squash"):
        raise ValueError(
            f"it takes images of {recipe['input_size']} with crop_mode={mode!r}; only square RGB "
            "images are prepared, by 'center' or 'squash'."
        )
    return Preprocessing(
        width,
        recipe["crop_pct"],
        recipe["interpolation"],
        recipe["mean"],
        recipe["std"],
        warp=mode == "squash",
    )
