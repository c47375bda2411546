"""`save`, `save_weights` and `load_weights`. docs/files.md describes the formats."""

import contextlib
from pathlib import Path

from ipukeras import integrations
from ipukeras.compiler_core import PathLike, disk, say
from ipukeras.engine.state import ModelState
from ipukeras.saving import archives, formats, state_dicts, weights


def _destination(filepath: PathLike, overwrite: bool) -> Path:
    path = disk.as_path("filepath", filepath)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists, and overwrite=False.")
    return path


def _left_out(model: ModelState, path: Path, trainable_only: bool) -> dict[str, str]:
    """Returns the digests of the base, and keeps the file at `path` if that may hold it."""
    model.synchronise()
    base = model.base() if trainable_only else {}
    if base and path.is_file() and path.stat().st_size:
        needed = set(state_dicts.bare_digests(model.module, base))
        with contextlib.suppress(ValueError):
            needed -= formats.base_in(path, formats.read(path, model.is_on_disk)).keys()
        if needed:
            kept = disk.set_aside(path)
            say(f"the new {path} leaves out frozen weights, so the earlier one is kept as {kept}")
    return base


def save(
    model: ModelState, filepath: PathLike, overwrite: bool, with_moments: bool, trainable_only: bool
) -> None:
    path = _destination(filepath, overwrite)
    disk.require_archive_name(path)
    # A tokenizer has megabytes, which is more than many an adapter.
    processor = None if trainable_only else model.processor
    extra = {} if processor is None else {"processor": integrations.stored_processor(processor)}
    archives.write(model, path, extra, None, _left_out(model, path, trainable_only), with_moments)


def save_weights(
    model: ModelState, filepath: PathLike, overwrite: bool, trainable_only: bool
) -> None:
    path = _destination(filepath, overwrite)
    base = _left_out(model, path, trainable_only)
    tensors = state_dicts.as_separate_tensors(state_dicts.bare_state(model.module, base))
    formats.write_tensors(path, tensors, model.score, state_dicts.bare_digests(model.module, base))


def load_weights(model: ModelState, filepath: PathLike, skip_mismatch: bool) -> None:
    weights.load(model, disk.as_path("filepath", filepath), skip_mismatch)
