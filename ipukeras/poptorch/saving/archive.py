"""These functions write the file of `save`, and read it for `load`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import replacing
from ipukeras.poptorch._errors import require
from ipukeras.poptorch.saving import pickling

VERSION = "3.3.0+ipukeras"
FORMAT_VERSION = 2
_HEADER = b"ipukeras.poptorch\n"


def _resolve(filename: str | os.PathLike[str]) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: str | os.PathLike[str], contents: dict[str, Any]) -> None:
    """Writes aside and renames, so that a failure leaves an earlier file whole."""
    contents = {"version": VERSION, "format_version": FORMAT_VERSION, **contents}
    path = _resolve(filename)
    require(not path.parent.is_file(), f"Cannot save to {path}: {path.parent} is not a directory.")
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(_HEADER)
        pickling.Writer(file, protocol=4).dump(contents)


def read(filename: str | os.PathLike[str]) -> dict[str, Any]:
    with open(_resolve(filename), "rb") as file:
        require(
            file.read(len(_HEADER)) == _HEADER,
            f"Invalid file {filename}: it was not saved by ipukeras's poptorch. Executables built "
            "for an IPU cannot run here: wrap the model again.",
        )
        try:
            contents = pickling.Reader(file).load()
            version, format_version = contents["version"], contents["format_version"]
        except MemoryError:
            raise
        except Exception as error:  # a bad pickle fails in many ways
            raise AssertionError(f"Invalid file {filename}: it is damaged ({error}).") from error
    require(
        version == VERSION and format_version <= FORMAT_VERSION,
        f"PopTorch version mismatch: {filename} was created with version {version} "
        f"(format {format_version}), and this is {VERSION} (format {FORMAT_VERSION}).",
    )
    require_known(
        filename,
        {key: value for key, value in contents.items() if key != "model"},
        "Import it before loading. If it is a function or a local class, compile the model afresh.",
    )
    return contents


def require_known(filename: str | os.PathLike[str], part: Any, advice: str) -> None:
    names = pickling.unknown_names(part)
    require(
        not names,
        f"{filename} needs {', '.join(names[:5])}, and no code is run from a file. {advice}",
    )


def move_weights(
    stored: nn.Module, module: nn.Module, optimizer: torch.optim.Optimizer | None
) -> None:
    """Gives `module` the stored weights, and points the stored optimizer at it."""

    def tensors(owner: nn.Module) -> dict[str, torch.Tensor]:
        every = {"remove_duplicate": False}
        return dict((*owner.named_parameters(**every), *owner.named_buffers(**every)))  # type: ignore[arg-type]

    theirs, ours = tensors(stored), tensors(module)
    shapes = [{(name, each.shape) for name, each in found.items()} for found in (theirs, ours)]
    misfits = sorted({name for name, _ in shapes[0] ^ shapes[1]})
    require(
        not misfits, f"The model does not fit the file's weights: see {', '.join(misfits[:5])}."
    )
    for name, tensor in ours.items():
        tensor.data = theirs[name].data
        tensor.requires_grad_(theirs[name].requires_grad)
    if optimizer is not None:
        twins = {theirs[name]: tensor for name, tensor in ours.items()}
        for group in optimizer.param_groups:
            group["params"] = [twins[weight] for weight in group["params"]]
        for weight in list(optimizer.state):
            optimizer.state[twins[weight]] = optimizer.state.pop(weight)
