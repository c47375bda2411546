"""timm's networks: pretrained, or rebuilt from a stored description. timm is an optional package."""

from __future__ import annotations

import json
import os
from typing import Any

from ipukeras.applications.common import weights

# A stored description may shape a network, but not name files or models to load.
_LOADING_WORDS = ("pretrained", "checkpoint", "cache", "path", "file")


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ImportError("These weights need timm; run `pip install timm`.") from error
    return timm


def settings_of(source: weights.Source) -> dict[str, Any]:
    """The config.json of a folder or a hub model."""
    file = weights.find_file(source, ["config.json"])
    if file is None:
        raise FileNotFoundError(
            f"{os.fspath(source)!r} has no config.json; give the hub id or the folder of a timm or "
            "Transformers model, such as timm/resnet18.a1_in1k."
        )
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}.") from error


def load(source: weights.Source, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The pretrained network, and the description from which `build` makes its like."""
    settings = settings_of(source)
    if "architecture" not in settings:
        raise ValueError(f"{os.fspath(source)!r} is no timm model, as timm/resnet18.a1_in1k is.")
    description = {"name": settings["architecture"], "options": settings.get("model_args") or {}}
    _check(description)
    folder = weights.local_path(source)
    with weights.hub_errors(source):
        name = f"local-dir:{folder}" if folder else f"hf-hub:{source}"
        return _timm().create_model(name, pretrained=True, **options), description


def build(description: dict[str, Any], **options: Any) -> Any:
    _check(description)
    return _timm().create_model(description["name"], **description["options"] | options)


def _check(description: dict[str, Any]) -> None:
    if not _timm().is_model(name := description["name"]) or ":" in name:
        raise ValueError(f"This timm has no architecture {name!r}; upgrade timm.")
    for key in description["options"]:
        if any(word in key for word in _LOADING_WORDS):
            raise ValueError(f"The model's settings hold {key!r}, which would load other files.")
