"""`load_weights`. What another library wrote is put in place by that library."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras import integrations
from ipukeras.compiler_core import meta
from ipukeras.engine.state import ModelState
from ipukeras.saving import archives, attributes, formats, state_dicts


def _unwrapped(module: Any) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _read(path: Path, on_disk: bool) -> tuple[Any, dict[str, str]]:
    """Returns the contents, and the digests of the weights that they leave out."""
    first, *shards = integrations.weights_files(path)
    content = formats.read(first, on_disk)
    for shard in shards:
        content |= formats.read(shard, on_disk)
    return content, formats.base_in(first, content)


def _match(
    module: nn.Module, stored: Mapping[str, Any], base: dict[str, str], path: Path
) -> state_dicts.Match:
    """A folder is in its library's layout even if all names fit. A lone file may be in either."""
    library = integrations.adapter_for(_unwrapped(module))
    if integrations.is_in_folder(path) and not base:
        return state_dicts.match(module, library.converted(stored))
    match = state_dicts.match(module, stored, base)
    if base or not match.problems:
        return match
    other = state_dicts.match(module, library.converted(stored))
    return other if not other.problems or len(other.fitting) > len(match.fitting) else match


def _load_adapters(model: ModelState, files: Mapping[str, Path]) -> None:
    """All are checked before any is loaded."""
    module, states = _unwrapped(model.module), {}
    for name, file in files.items():
        states[name] = state_dicts.state_in(formats.read(file), file)
        integrations.require_same_adapter(module, name, states[name], file)
    meta.fill(model.module, on_disk=True)
    model.synchronise()
    for name, state in states.items():
        integrations.load_adapter(module, name, state)
    model.refresh()


def load(model: ModelState, path: Path, skip_mismatch: bool) -> None:
    if files := integrations.adapter_files(_unwrapped(model.module), path):
        _load_adapters(model, files)
        return
    content, base = _read(path, model.is_on_disk)
    stored = state_dicts.state_in(content, path)
    if name := integrations.lone_adapter(_unwrapped(model.module), stored):
        _load_adapters(model, {name: path})
        return
    meta.fill(model.module, on_disk=True)
    model.synchronise()
    is_archive = "loss_state_dicts" in content
    match = (
        archives.match(model, content) if is_archive else _match(model.module, stored, base, path)
    )
    if match.problems and not (skip_mismatch and match.fitting):
        advice = "\nTo load those that fit, pass skip_mismatch=True." if match.fitting else ""
        raise ValueError(f"The weights in {path} do not fit the module.{match.problems}{advice}")
    if match.problems:
        warnings.warn(f"Some weights were not loaded from {path}.{match.problems}", stacklevel=4)
    match.load()
    if is_archive:
        attributes.load_learning_parts(model.parts, content)
    model.refresh()
