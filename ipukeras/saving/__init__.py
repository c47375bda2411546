"""`save`, `save_weights`, `load_weights` and `load_model`. docs/files.md describes the formats."""

import importlib
import warnings
from pathlib import Path

from torch import nn

from ipukeras.compiler_core import PathLike, disk
from ipukeras.model import Model
from ipukeras.saving import archives, formats, plain, state_dicts

__all__ = ["load_model"]


def _destination(filepath: PathLike, overwrite: bool) -> Path:
    path = disk.as_path("filepath", filepath)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists, and overwrite=False.")
    return path


def save(model: Model, filepath: PathLike, overwrite: bool) -> None:
    path = _destination(filepath, overwrite)
    disk.require_archive_name(path)
    archives.write(model, path, {})


def save_weights(model: Model, filepath: PathLike, overwrite: bool) -> None:
    path = _destination(filepath, overwrite)
    archives.synchronise(model)
    formats.write_tensors(
        path, state_dicts.as_separate_tensors(state_dicts.bare_state(model.module))
    )


def load_weights(model: Model, filepath: PathLike, skip_mismatch: bool) -> None:
    path = disk.as_path("filepath", filepath)
    match = state_dicts.match(model.module, state_dicts.state_in(formats.read(path), path))
    if match.problems and not (skip_mismatch and match.fitting):
        advice = "\nTo load those that fit, pass skip_mismatch=True." if match.fitting else ""
        raise ValueError(f"The weights in {path} do not fit the module.{match.problems}{advice}")
    if match.problems:
        warnings.warn(f"Some weights were not loaded from {path}.{match.problems}", stacklevel=3)
    archives.synchronise(model)
    match.load()
    archives.refresh(model)


def load_model(path: PathLike, module: nn.Module | None = None) -> Model:
    """The model that `save` wrote, compiled as it was and with its optimizer's state.

    Files hold no code. An application is rebuilt from its stored configuration; for any other
    model pass a `module` of the same shape. Settings that were functions need a new `compile`.
    """
    file = disk.as_path("path", path)
    content = formats.read_archive(file)
    if module is not None:
        model = Model(module)
    elif content.get("application"):
        # Applications build on this package, so they are reached by name.
        applications = importlib.import_module("ipukeras.applications")
        model = applications.rebuild(plain.restored(content["application"]))
    else:
        raise ValueError(
            f"{file} holds weights but not the module's code. Build the module, and call "
            "load_model(path, module)."
        )
    try:
        archives.load_into(model, content, file)
    except KeyError as error:
        raise ValueError(
            f"{file} lacks {error}, or names it though this release does not know it. "
            "load_weights reads the weights alone."
        ) from error
    return model
