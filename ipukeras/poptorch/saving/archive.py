"""The file that `save` writes and `load` reads: a pickle, so only trusted ones may be loaded."""

import os
import pickle
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import replacing
from ipukeras.poptorch._errors import require

VERSION = "3.3.0+ipukeras"
FORMAT_VERSION = 1
_HEADER = b"ipukeras.poptorch\n"


def _resolve(filename: str | os.PathLike[str]) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: str | os.PathLike[str], contents: dict[str, Any]) -> None:
    """Writes aside and renames, so that a failure leaves an earlier file whole."""
    contents = {"version": VERSION, "format_version": FORMAT_VERSION, **contents}
    try:
        data = pickle.dumps(contents)
    except (pickle.PicklingError, AttributeError):  # local classes and lambdas
        import cloudpickle

        data = cloudpickle.dumps(contents)
    path = _resolve(filename)
    require(not path.parent.is_file(), f"Cannot save to {path}: {path.parent} is not a directory.")
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines([_HEADER, data])


def read(filename: str | os.PathLike[str]) -> dict[str, Any]:
    with open(_resolve(filename), "rb") as file:
        require(
            file.read(len(_HEADER)) == _HEADER,
            f"Invalid file {filename}: it was not saved by ipukeras's poptorch. Executables built "
            "for an IPU cannot run here: wrap the model again.",
        )
        try:
            contents = pickle.load(file)
        except (pickle.UnpicklingError, EOFError) as error:
            raise AssertionError(f"Invalid file {filename}: it is damaged ({error}).") from error
    require(
        contents["version"] == VERSION and contents["format_version"] <= FORMAT_VERSION,
        f"PopTorch version mismatch: {filename} was created with version {contents['version']} "
        f"(format {contents['format_version']}), and this is {VERSION} (format {FORMAT_VERSION}).",
    )
    return contents
