"""`save`, `save_weights` and `load_weights`. docs/files.md describes the formats."""

import warnings
from pathlib import Path
from typing import Any

from ipukeras import integrations
from ipukeras.compiler_core import PathLike, disk, meta
from ipukeras.engine.state import ModelState
from ipukeras.saving import archives, attributes, formats, state_dicts


def _destination(filepath: PathLike, overwrite: bool) -> Path:
    path = disk.as_path("filepath", filepath)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists, and overwrite=False.")
    return path


def _base(model: ModelState, trainable_only: bool) -> dict[str, str]:
    model.synchronise()
    return model.base() if trainable_only else {}


def save(
    model: ModelState, filepath: PathLike, overwrite: bool, with_moments: bool, trainable_only: bool
) -> None:
    path = _destination(filepath, overwrite)
    disk.require_archive_name(path)
    archives.write(model, path, {}, None, _base(model, trainable_only), with_moments)


def save_weights(
    model: ModelState, filepath: PathLike, overwrite: bool, trainable_only: bool
) -> None:
    path, base = _destination(filepath, overwrite), _base(model, trainable_only)
    tensors = state_dicts.as_separate_tensors(state_dicts.bare_state(model.module, base))
    formats.write_tensors(path, tensors, model.score, state_dicts.bare_digests(model.module, base))


def load_weights(model: ModelState, filepath: PathLike, skip_mismatch: bool) -> None:
    files = integrations.weights_files(disk.as_path("filepath", filepath))
    path = files[0] if len(files) == 1 else files[0].parent
    content: Any = {}
    for file in files:
        found = formats.read(file, model.is_on_disk)
        content = found if len(files) == 1 else content | found
    stored = state_dicts.state_in(content, path)
    meta.fill(model.module, on_disk=True)
    model.synchronise()
    if integrations.adapter_for(model.module).load_own_weights(stored, path):
        model.refresh()
        return
    match = state_dicts.match(model.module, stored, formats.base_in(files[0], content))
    if match.problems and not (skip_mismatch and match.fitting):
        advice = "\nTo load those that fit, pass skip_mismatch=True." if match.fitting else ""
        raise ValueError(f"The weights in {path} do not fit the module.{match.problems}{advice}")
    if match.problems:
        warnings.warn(f"Some weights were not loaded from {path}.{match.problems}", stacklevel=3)
    match.load()
    if "loss_state_dicts" in content:
        attributes.load_learning_parts(model.parts, content)
    model.refresh()
