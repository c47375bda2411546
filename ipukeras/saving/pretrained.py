"""Writes a module's own `save_pretrained` folder safely, with a record of which files are ours."""

import filecmp
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras.compiler_core import disk, listed, say
from ipukeras.engine.state import ModelState

_RECORD = "ipukeras.json"  # in a folder: the files that we wrote, and the score


def _record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {"files": [], "score": None}


def score_in(folder: Path) -> Any:
    return _record(folder)["score"]


def own_files(folder: Path) -> list[str]:
    """Those that the record lists, and then the record."""
    names = _record(folder)["files"]
    files = (folder / name for name in (*names, _RECORD) if names and ".." not in Path(name).parts)
    return [str(f.relative_to(folder)) for f in files if f.is_relative_to(folder) and f.is_file()]


def _delete(folder: Path, names: Any) -> None:
    for name in names:
        if (file := folder / name).resolve().is_relative_to(folder.resolve()):
            disk.permit(file, is_ours=True)
            disk.remove(file)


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
    _require_no_other_model(folder)


def _require_no_other_model(folder: Path) -> None:
    ours = _record(folder)["files"]
    patterns = ("*model*.safetensors", "*model*.bin")
    theirs = [file.name for pattern in patterns for file in folder.glob(pattern)]
    if theirs := [name for name in theirs if name not in ours]:
        raise FileExistsError(
            f"{folder} holds {listed(theirs)}, which ipukeras did not write. Choose another folder."
        )


def _says_more(theirs: Path, ours: Path) -> bool:
    try:
        return not json.loads(theirs.read_bytes()).items() <= json.loads(ours.read_bytes()).items()
    except (ValueError, AttributeError):
        return True


def _make_room(folder: Path, made: dict[str, Path], ours: list[str]) -> None:
    """Scripts often save a configuration there themselves, which must not cost them the weights."""
    present = [name for name in made if name not in ours and (folder / name).is_file()]
    theirs = [name for name in present if not filecmp.cmp(made[name], folder / name, shallow=False)]
    for name in made:
        if name in theirs and name.endswith("config.json"):
            disk.permit(folder / name)  # which a command refuses
        else:
            disk.permit(folder / name, name not in theirs)
    for name in theirs:
        if _says_more(folder / name, made[name]):
            kept = disk.set_aside(folder / name)
            say(f"{folder / name} was not written by ipukeras, and is kept as {kept}")


def save_folder(model: ModelState, folder: Path, write: Callable[[str], Any] | None = None) -> None:
    """Each file is replaced whole. The record comes first, so that a kill leaves none unlisted."""
    if write is None:
        require_savable(model.module, folder)
        write = model.module.save_pretrained  # type: ignore[assignment]
    _require_no_other_model(folder)
    disk.require_writable_folder(folder)
    model.synchronise()
    earlier = _record(folder)

    def note(files: Any, score: Any) -> None:
        disk.write_text(folder / _RECORD, json.dumps({"files": sorted(files), "score": score}))

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside, disk.naming(folder):
        with model.modes.caches.on():
            write(aside)  # type: ignore[misc]
        made = {f.relative_to(aside).as_posix(): f for f in Path(aside).rglob("*") if f.is_file()}
        if (folder / "README.md").exists() and "README.md" not in earlier["files"]:
            made.pop("README.md", None)  # the user's own card
        disk.permit(folder / _RECORD, bool(earlier["files"]))
        _make_room(folder, made, earlier["files"])
        note({*earlier["files"], *made}, earlier["score"])
        for name, file in made.items():
            with disk.replacing(folder / name) as draft:
                file.replace(draft)
    _delete(folder, set(earlier["files"]) - made.keys())
    note(made, model.score)
