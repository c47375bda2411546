"""Loads timm's pretrained networks, or rebuilds them from a stored description."""

import os
from typing import Any

from ipukeras.applications.common import weights

# A stored description may shape a network, but not use timm's arguments that name files to load.
_LOADING_ARGUMENTS = (
    *("pretrained", "pretrained_cfg", "pretrained_cfg_overlay"),
    *("checkpoint_path", "cache_dir"),
)


def load(source: weights.PathOrHubId, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the pretrained network, and the description from which `build` makes another."""
    import timm

    settings = weights.read_settings(source, "config.json")
    if "architecture" not in settings:
        raise ValueError(
            f"{os.fspath(source)!r} is no timm model; give one such as timm/resnet18.a1_in1k."
        )
    description = {"name": settings["architecture"], "options": settings.get("model_args") or {}}
    _check(description)
    folder = weights.local_path(source)
    with weights.hub_errors(source):
        name = f"local-dir:{folder}" if folder else f"hf-hub:{source}"
        return timm.create_model(name, pretrained=True, **options), description


def build(description: dict[str, Any], **options: Any) -> Any:
    import timm

    _check(description)
    return timm.create_model(description["name"], **description["options"] | options)


def _check(description: dict[str, Any]) -> None:
    import timm

    if not timm.is_model(name := description["name"]) or ":" in name:
        raise ValueError(f"This timm has no architecture {name!r}; upgrade timm.")
    for key in description["options"]:
        if key in _LOADING_ARGUMENTS:
            raise ValueError(f"The model's settings hold {key!r}, which would load other files.")
