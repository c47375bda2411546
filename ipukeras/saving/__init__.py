"""`save`, `save_weights` and `load_weights`. docs/files.md describes the formats."""

from pathlib import Path

from ipukeras.compiler_core import PathLike, disk
from ipukeras.engine.state import ModelState
from ipukeras.saving import archives, formats, state_dicts, weights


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
    weights.load(model, disk.as_path("filepath", filepath), skip_mismatch)
