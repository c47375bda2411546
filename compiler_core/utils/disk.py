"""The one way to write, replace and delete files.

`permit` decides whether a file may be changed. A kill, a full disk or another run leaves the
earlier file whole.
"""

import contextlib
import contextvars
import dataclasses
import filecmp
import hashlib
import itertools
import numbers
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ipukeras.compiler_core.utils.log import say

PathLike = str | os.PathLike[str]


_SECONDS_FOR_CLAIM = 0.5  # a run that was just killed or is just ending may still hold it


class InUseError(OSError):
    """Another run is writing to the same place."""


class DamagedFileError(ValueError):
    """A file is truncated, or its contents have changed since it was written."""


@dataclasses.dataclass
class _Call:
    inputs: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    own: set[str] = dataclasses.field(default_factory=set)
    checksums: dict[Path, str | None] = dataclasses.field(default_factory=dict)


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


@contextlib.contextmanager
def guarded() -> Iterator[dict[Path, str | None]]:
    """Within it, a file is taken for the user's until `permit` is told otherwise.

    It yields the checksums that `expect` is given, each brought up to date as its file is written.
    """
    token = _call.set(call := _Call())
    try:
        yield call.checksums
    finally:
        _call.reset(token)


def _inode(path: Path) -> tuple[int, int]:
    """It is the same by any link, and by any spelling of the name."""
    details = path.stat()
    return details.st_dev, details.st_ino


def protect(*inputs: Path) -> None:
    """Names files that the guarded call reads."""
    if call := _call.get():
        call.inputs.update(_inode(path) for path in inputs if os.path.isfile(path))


def permit(path: Path, is_ours: bool | None = None) -> None:
    """Raises if changing `path` would cost an input, or a file that is not this run's.

    `is_ours` is what the caller has found out about the file. Without it, a guarded call goes by
    what it was told before, and elsewhere the user has named the file to have it replaced.
    """
    call, name = _call.get(), os.path.realpath(path)
    if is_ours is None:
        is_ours = call is None or name in call.own
    if os.path.isfile(path) and path.stat().st_size:
        if call and _inode(path) in call.inputs:
            raise FileExistsError(
                f"Cannot write {path}: this command reads it, as a model or as the data itself. "
                "Choose another place for the output."
            )
        if not is_ours:
            raise FileExistsError(
                f"Cannot write {path}: ipukeras did not write it as such a result, or it has "
                "changed since. Choose another place for the output, or delete that file."
            )
    if call:
        call.own.add(name)


def checksum(path: Path) -> str:
    """A name or a mark outlives an edit, so only this shows that a file is as we left it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def expect(path: Path, last_written: str | None) -> None:
    """Has the guarded call keep the file as it replaces it, unless it has this checksum."""
    if call := _call.get():
        call.checksums[path.resolve()] = last_written


def _keep_if_unexpected(target: Path, draft: Path) -> None:
    if (call := _call.get()) is None or target not in call.checksums:
        return
    is_lost = target.exists() and target.stat().st_size and not filecmp.cmp(target, draft, False)
    if is_lost and checksum(target) != call.checksums[target]:
        keep(target)
    call.checksums[target] = checksum(draft)


def remove(*paths: Path) -> None:
    """Deletes all of them, or none."""
    for path in paths:
        permit(path)
    for path in paths:
        path.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Renames a file of ours, within one file system."""
    permit(source)
    permit(target, is_ours=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def set_aside(path: Path, members: Sequence[str] = ()) -> Path:
    """Moves a file, or these members of a folder, to a free name such as best.earlier-1.pt."""
    for file in (path, *(path / member for member in members)):
        permit(file, is_ours=True)  # nothing is lost
    path = path.resolve() if path.is_symlink() or members else path
    if not members:
        names = (path.with_stem(f"{path.stem}.earlier-{n}") for n in itertools.count(1))
    elif os.access(path.parent, os.W_OK) and not (path.is_mount() or path == Path.cwd()):
        names = (path.with_name(f"{path.name}.earlier-{n}") for n in itertools.count(1))
    else:  # there is no place for us beside it
        names = (path / f"earlier-{n}" for n in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    for member in members:
        (kept / member).parent.mkdir(parents=True, exist_ok=True)
        (path / member).rename(kept / member)
    return kept if members else path.rename(kept)


def say_kept(path: Path, kept: Path) -> None:
    say(f"the earlier {path} was not written by this run, and is kept as {kept}")


def keep(path: Path, members: Sequence[str] = ()) -> None:
    """Sets it aside, and says so."""
    say_kept(path, set_aside(path, members))


def cache_folder(chosen: str | None = None) -> Path:
    """Returns `chosen`, or else the user's cache for ipukeras.

    No shell has expanded a variable that comes from an env file, a Dockerfile or a service.
    """
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ipukeras")
    expanded = os.path.expanduser(os.path.expandvars(chosen or usual))
    has_no_home = expanded.startswith("~")
    return Path(tempfile.gettempdir(), "ipukeras") if has_no_home else Path(expanded).absolute()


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
        if "Cannot write" in str(error):
            raise
        message = f"Cannot write {path}: {error.strerror or error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
    except Exception as error:  # libraries in Rust give the system's error only as text
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            number = int(found[1])
            raise OSError(number, f"Cannot write {path}: {os.strerror(number)}") from error
        raise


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


def _hidden_name(kind: str, path: Path) -> str:
    return f".{kind}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}"


@contextlib.contextmanager
def _locked(kind: str, path: Path, seconds: float) -> Iterator[None]:
    """The system frees a killed process's lock, so the file that it leaves is in no one's way."""
    import filelock

    target = path.resolve()
    file = target.with_name(_hidden_name(kind, target))
    lock = filelock.FileLock(file, thread_local=False)
    with naming(path), contextlib.suppress(filelock.Timeout):
        lock.acquire(seconds)
    if not lock.is_locked:
        raise InUseError(
            f"{path} is in use by another run. Wait for that to end, or give each run a path of "
            "its own."
        )
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()  # while it is held: filelock makes a waiter start again on a new file
        lock.release()


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Makes `path` one run's alone, or raises `InUseError`. For a folder, claim a file in it."""
    require_writable(path)
    with _locked("claim", path, _SECONDS_FOR_CLAIM):
        yield


def remove_drafts(path: Path) -> None:
    """Clears away what killed writers of `path` left. No other may be at work on it."""
    for folder in path.parent.glob(f"{_hidden_name('partial', path)}-*"):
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
    permit(path)
    target = path.resolve()  # a link stays a link
    prefix = f"{_hidden_name('partial', target)}-"
    # Writers of one path take turns, each in a hidden folder beside it.
    with _locked("lock", path, -1), naming(path), contextlib.ExitStack() as stack:
        remove_drafts(target)
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix=prefix))
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no modes
            draft.chmod(mode)
        if keep_earlier_as is not None and target.exists():
            permit(keep_earlier_as)
            target.replace(keep_earlier_as)
        _keep_if_unexpected(target, draft)
        draft.replace(target)
        _sync_folder(target.parent)


@contextlib.contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """As `replacing`, but the draft has its final name, and files written beside it move too."""
    with replacing(path) as draft:
        aside = draft.with_name("files") / path.name
        aside.parent.mkdir()
        yield aside
        aside.replace(draft)
        # These arrive first, so that `path` never names a file that is not there yet.
        for companion in list(aside.parent.iterdir()):
            with replacing(path.with_name(companion.name)) as destination:
                companion.replace(destination)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def append(path: Path, data: bytes) -> None:
    """Adds all of `data`, or none of it."""
    permit(path)
    with naming(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(path, size)
            raise


def write_text(path: Path, text: str) -> None:
    """In UTF-8, with line ends as they are. Bytes of a file name that are no text are escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def csv_cell(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = str(value)
    is_formula = not isinstance(value, numbers.Number) and text.startswith(tuple("=+-@\t\r"))
    return f"'{text}" if is_formula else text


def require_archive_name(path: Path) -> None:
    """Other programs go by these endings, and could not open what `save` writes."""
    writers = {".safetensors": "save_weights", ".onnx": "export", ".pt2": "export"}
    if writer := writers.get(path.suffix.lower()):
        also = " (save_weights_only=True in ModelCheckpoint)" if writer == "save_weights" else ""
        raise ValueError(
            f"{path}: a {path.suffix} file is written by {writer}{also}. For the whole model, "
            "end the name in .pt."
        )
