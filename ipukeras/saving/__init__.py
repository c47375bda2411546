"""`save`, `save_weights` and `load_weights`. docs/files.md describes the formats."""

import warnings
from pathlib import Path

from ipukeras.compiler_core import PathLike, disk
from ipukeras.engine.state import ModelState
from ipukeras.saving import archives, formats, state_dicts


def _destination(filepath: PathLike, overwrite: bool) -> Path:
    path = disk.as_path("filepath", filepath)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists, and overwrite=False.")
    return path


def save(model: ModelState, filepath: PathLike, overwrite: bool) -> None:
    path = _destination(filepath, overwrite)
    disk.require_archive_name(path)
    archives.write(model, path, {})


def save_weights(model: ModelState, filepath: PathLike, overwrite: bool) -> None:
    path = _destination(filepath, overwrite)
    model.synchronise()
    formats.write_tensors(
        path, state_dicts.as_separate_tensors(state_dicts.bare_state(model.module)), model.score
    )


def load_weights(model: ModelState, filepath: PathLike, skip_mismatch: bool) -> None:
    path = disk.as_path("filepath", filepath)
    match = state_dicts.match(model.module, state_dicts.state_in(formats.read(path), path))
    if match.problems and not (skip_mismatch and match.fitting):
        advice = "\nTo load those that fit, pass skip_mismatch=True." if match.fitting else ""
        raise ValueError(f"The weights in {path} do not fit the module.{match.problems}{advice}")
    if match.problems:
        warnings.warn(f"Some weights were not loaded from {path}.{match.problems}", stacklevel=3)
    model.synchronise()
    match.load()
    model.refresh()
