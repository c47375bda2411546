"""Offers ready-made models. Each is an ordinary `Model`, compiled with sound defaults."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipukeras.applications.base import Application
    from ipukeras.applications.bert.model import Bert
    from ipukeras.applications.image.model import ImageClassifier
    from ipukeras.applications.resnet.model import ResNet
    from ipukeras.applications.yolo.model import YOLOv4P5

__all__ = ["Bert", "ImageClassifier", "ResNet", "YOLOv4P5"]

# The command imports this package for `--help`, so models load only when they are named.
_CLASS_NAMES = {"image": "ImageClassifier", "resnet": "ResNet", "bert": "Bert", "yolo": "YOLOv4P5"}


def __getattr__(name: str) -> Any:
    for package, class_name in _CLASS_NAMES.items():
        if name == class_name:
            return getattr(importlib.import_module(f"{__name__}.{package}.model"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def rebuild(application: dict[str, Any]) -> "Application":
    """Builds the untrained model that a saved `Model.application` describes, with no download."""
    name = application.get("name")
    if name not in _CLASS_NAMES:
        raise ValueError(
            f"The file holds the application {name!r}, and this release knows only "
            f"{', '.join(_CLASS_NAMES)}; upgrade ipukeras."
        )
    return __getattr__(_CLASS_NAMES[name]).from_config(application["config"])
