"""Writing files so that a kill or a full disk leaves the earlier one whole."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


class DamagedFileError(ValueError):
    """A file is truncated, or its contents have changed since it was written."""


def as_path(argument: str, given: PathLike) -> Path:
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"{argument}={given!r} must be a path.")
    if not os.fspath(given):
        raise ValueError(f"{argument} is empty; it must be a path.")
    if "://" in os.fspath(given):
        raise ValueError(f"{argument}={given!r} must be a local path. Mount remote storage.")
    return Path(given).expanduser()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes an `OSError` name `path`, and not a temporary file or nothing."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def require_writable_folder(folder: Path) -> None:
    """Makes the folder if need be."""
    if blocker := next((p for p in (folder, *folder.parents) if os.path.isfile(p)), None):
        raise NotADirectoryError(f"Cannot write in {folder}: {blocker} is a file, not a folder.")
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")


def require_writable(path: Path) -> None:
    with naming(path):
        exists = path.exists()
    if exists and path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if exists and not path.is_file():
        raise OSError(f"Cannot write {path}: it is not an ordinary file.")
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")
    require_writable_folder(path.resolve().parent if path.is_symlink() else path.parent)


def _draft_prefix(path: Path) -> str:
    return f".partial-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


def remove_drafts(path: Path) -> None:
    """Clears away what killed writers of `path` left."""
    for folder in path.parent.glob(f"{_draft_prefix(path)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, keep_earlier_as: Path | None = None) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is whole and on disk."""
    require_writable(path)
    target = path.resolve()  # a link stays a link
    remove_drafts(target)
    with (
        naming(path),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=_draft_prefix(target)) as folder,
    ):
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no modes
            draft.chmod(mode)
        if keep_earlier_as is not None and target.exists():
            target.replace(keep_earlier_as)
        draft.replace(target)
        _sync_folder(target.parent)


def require_archive_name(path: Path) -> None:
    """Other programs go by these endings, and could not open what `save` writes."""
    writers = {".safetensors": "save_weights", ".onnx": "export", ".pt2": "export"}
    if writer := writers.get(path.suffix.lower()):
        also = " (save_weights_only=True in ModelCheckpoint)" if writer == "save_weights" else ""
        raise ValueError(
            f"{path}: a {path.suffix} file is written by {writer}{also}. For the whole model, "
            "end the name in .pt."
        )
