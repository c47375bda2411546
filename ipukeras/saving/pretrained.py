"""Writes a module's own `save_pretrained` folder safely, with a record of which files are ours."""

import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras.compiler_core import disk, listed
from ipukeras.engine.state import ModelState

_RECORD = "ipukeras.json"  # in a folder: the files that we wrote, and the score


def _record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {"files": [], "score": None}


def score_in(folder: Path) -> Any:
    return _record(folder)["score"]


def _delete(folder: Path, names: Any) -> None:
    for name in names:
        if (file := folder / name).resolve().is_relative_to(folder.resolve()):
            file.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    _delete(folder, [*_record(folder)["files"], _RECORD])
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def require_savable(module: nn.Module, folder: Path) -> None:
    if not hasattr(module, "save_pretrained"):
        raise TypeError(
            f"A {type(module).__name__} has no save_pretrained, as Transformers' and PEFT's "
            "models do. Use save or save_weights."
        )
    ours = _record(folder)["files"]
    theirs = [
        f.name for pattern in ("*model*.safetensors", "*model*.bin") for f in folder.glob(pattern)
    ]
    if theirs := [name for name in theirs if name not in ours]:
        raise FileExistsError(
            f"{folder} holds {listed(theirs)}, which ipukeras did not write. Choose another folder."
        )


def save_folder(model: ModelState, folder: Path) -> None:
    """Each file is replaced whole. The record comes first, so that a kill leaves none unlisted."""
    require_savable(model.module, folder)
    disk.require_writable_folder(folder)
    model.synchronise()
    earlier = _record(folder)

    def note(files: Any, score: Any) -> None:
        disk.write_text(folder / _RECORD, json.dumps({"files": sorted(files), "score": score}))

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside, disk.naming(folder):
        with model.modes.caches.on():
            model.module.save_pretrained(aside)  # type: ignore[operator]
        made = {f.relative_to(aside).as_posix(): f for f in Path(aside).rglob("*") if f.is_file()}
        if (folder / "README.md").exists() and "README.md" not in earlier["files"]:
            made.pop("README.md", None)  # the user's own card
        note({*earlier["files"], *made}, earlier["score"])
        for name, file in made.items():
            with disk.replacing(folder / name) as draft:
                file.replace(draft)
    _delete(folder, set(earlier["files"]) - made.keys())
    note(made, model.score)
