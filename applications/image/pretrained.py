"""Reads what is known of a pretrained image network, for `ImageClassifier` and `ResNet`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.applications.common import weights
from ipukeras.applications.common.labels import named_classes
from ipukeras.applications.image.data.preprocessing import (
    Preprocessing,
    as_timm_does,
    as_transformers_does,
)
from ipukeras.saving import state_dicts

TIMM_KEYS = {"architecture", "pretrained_cfg"}  # of a config.json


@dataclasses.dataclass
class Pretrained:
    """Holds a network's tensors, and what its files say of its inputs and its classes."""

    source: str
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    # The configuration of a model that we saved.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The config.json of a model that timm or Transformers saved.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The names of the tensors that have a row for each class.
    head: Sequence[str] = ("fc.weight", "fc.bias")

    def class_count(self) -> int | None:
        """Counts the rows of the head. Returns None for a backbone without one."""
        if not all(name in self.state for name in self.head):
            return None
        count = len(self.state[self.head[0]])
        if self.class_names and len(self.class_names) != count:
            raise ValueError(
                f"The config.json of {self.source} names {len(self.class_names)} classes, but "
                f"the weights have {count}."
            )
        return count

    def load_into(self, network: nn.Module, head_rows: list[int] | None) -> None:
        """Loads the body and the given rows of the head. Without any, the head starts at zero."""
        wanted, state = network.state_dict(), dict(self.state)
        for name in self.head:
            state[name] = state[name][head_rows] if head_rows else torch.zeros_like(wanted[name])
        match = state_dicts.match(network, state)
        if match.problems:
            raise ValueError(f"weights={self.source!r} does not fit the network.{match.problems}")
        match.load()


def read_pretrained(source: weights.PathOrHubId, application: str) -> Pretrained:
    """Reads a hub id, a folder or a file.

    The tensors of a timm or Transformers model are left to the caller, whose network decides how
    they are read.
    """
    if published := _read_published(source):
        return published
    file, state, config = weights.read_checkpoint(source, application)
    found = Pretrained(os.fspath(source), config=config)
    if config:
        found.preprocessing = Preprocessing(**config["preprocessing"])
        found.class_names = config["class_names"]
    elif file.name in weights.WEIGHT_FILES:
        found = _read_published(file.parent) or found
    found.state = state
    return found


def _read_published(source: weights.PathOrHubId) -> Pretrained | None:
    """Reads the preprocessing and class names in timm's or Transformers' files, if it has them."""
    settings = weights.read_settings(source, "config.json")
    found = Pretrained(os.fspath(source), settings=settings)
    try:
        if settings.keys() & TIMM_KEYS:
            recipe = settings.get("pretrained_cfg", settings)  # older files are flat
            found.preprocessing = as_timm_does(recipe)
            found.class_names = settings.get("label_names") or recipe.get("label_names")
        elif "model_type" in settings:
            recipe = weights.read_settings(source, "preprocessor_config.json")
            found.preprocessing = as_transformers_does(recipe) if recipe else None
            found.class_names = named_classes(settings.get("id2label") or {})
        else:
            return None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot use the config.json or preprocessor_config.json of {source}: {reason}"
        ) from error
    return found
