"""Our two kinds of file, each sealed with a SHA-256 of all its other bytes.

An archive is an ordinary `torch.save` zip, with the seal as the zip's comment. A weights file is
ordinary safetensors, with the seal in its metadata.
"""

import contextlib
import hashlib
import io
import json
import os
import pickle
import re
import struct
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ipukeras.compiler_core import DamagedFileError, disk, mapped
from ipukeras.saving import migrations
from ipukeras.saving.streaming import HashingWriter

WEIGHTS_VERSION = 1
_MARK = b"ipukeras sha256 "
_DIGITS = 64
_SEAL_BYTES = len(_MARK) + _DIGITS
_VERSION_KEY, _SEAL_KEY = "ipukeras_format_version", "ipukeras_seal"
_SCORE_KEY, _BASE_KEY = "ipukeras_score", "ipukeras_base"
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_MOST_EXPANSION = 100  # of a compressed zip; torch writes none
_CHUNK = 2**20


def _digest(file: IO[bytes], place: int) -> bytes:
    """Of the whole file but the digits at `place`."""
    digest, size = hashlib.sha256(), file.seek(0, os.SEEK_END)
    for start, stop in ((0, place), (place + _DIGITS, size)):
        file.seek(start)
        for at in range(start, stop, _CHUNK):
            digest.update(file.read(min(_CHUNK, stop - at)))
    return digest.hexdigest().encode()


def _seal(file: IO[bytes], place: int) -> None:
    digits = _digest(file, place)
    file.seek(place)
    file.write(digits)


def _damaged(path: Path, cause: str) -> DamagedFileError:
    return DamagedFileError(f"{path} is damaged: {cause}.")


def _verify_seal(path: Path, file: IO[bytes], place: int) -> None:
    file.seek(place)
    if file.read(_DIGITS) != _digest(file, place):
        raise _damaged(path, "its checksum does not match its contents")


def _require_known_version(path: Path, version: Any, newest: int) -> None:
    if not str(version).isdecimal() or not 1 <= int(version) <= newest:
        raise ValueError(
            f"{path} has format version {version}, and this release reads versions up to "
            f"{newest}. Upgrade ipukeras to open files from a newer release."
        )


def write_archive(path: Path, content: dict[str, Any], keep_earlier_as: Path | None = None) -> None:
    with (
        disk.replacing(path, keep_earlier_as) as draft,
        draft.open("wb") as file,
        ThreadPoolExecutor(1) as helper,
    ):
        writer: Any = HashingWriter(file, helper, held=2)  # the length of the zip's comment
        try:
            torch.save(content, writer)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes the zip, and hides the cause.
            raise (error.__context__ or error) from None
        writer.tail[-2:] = struct.pack("<H", _SEAL_BYTES) + _MARK
        file.write(writer.finish())


def write_tensors(
    path: Path, tensors: dict[str, Tensor], score: Any = None, base: Any = None
) -> None:
    from safetensors.torch import save_file

    blank = (_MARK + b"0" * _DIGITS).decode()
    with disk.replacing(path) as draft:
        metadata = {"format": "pt", _VERSION_KEY: str(WEIGHTS_VERSION), _SEAL_KEY: blank}
        notes = {_SCORE_KEY: score, _BASE_KEY: base}
        save_file(tensors, draft, metadata | {k: json.dumps(v) for k, v in notes.items() if v})
        with draft.open("rb+") as file:
            header = _in_order(_header(path, file))
            file.seek(8)
            file.write(header)
            _seal(file, 8 + header.index(_MARK) + len(_MARK))


def _in_order(header: bytes) -> bytes:
    """safetensors shuffles the metadata, but the same model should give the same bytes."""
    entries = json.loads(header)
    entries["__metadata__"] = dict(sorted(entries["__metadata__"].items()))
    ordered = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    return ordered.ljust(len(header)) if len(ordered) <= len(header) else header


def _header(path: Path, file: IO[bytes]) -> bytes:
    file.seek(0)
    (length,) = struct.unpack("<Q", file.read(8))
    if length > min(_LONGEST_HEADER, os.fstat(file.fileno()).st_size - 8):
        raise _damaged(path, "it is truncated, or its header's length is wrong")
    return file.read(length)


def _read_tensors(path: Path, file: IO[bytes], on_disk: bool) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    header = _header(path, file)
    try:
        metadata = json.loads(header).get("__metadata__") or {}
        is_ours = _VERSION_KEY in metadata or _SEAL_KEY in metadata
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path, "its header cannot be read") from None
    try:
        tensors = load_file(path)
        for name in tensors if on_disk else ():  # opened anew, or the pages read would add up
            with safe_open(path, "pt") as opened:
                tensors[name] = mapped.copy(opened.get_tensor(name))
    except (SafetensorError, KeyError) as error:
        raise _damaged(path, f"it is truncated, or its header is wrong ({error})") from None
    if is_ours:
        _verify_seal(path, file, 8 + header.find(_MARK) + len(_MARK))
        _require_known_version(path, metadata.get(_VERSION_KEY), WEIGHTS_VERSION)
    return tensors


def _verify_zip(path: Path, file: IO[bytes]) -> None:
    """Falls back on the zip's own checksums, which `torch.load` never looks at."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _SEAL_BYTES, 0))
    if file.read(len(_MARK)) == _MARK:
        _verify_seal(path, file, size - _DIGITS)
        return
    try:
        with zipfile.ZipFile(file) as archive:
            file.seek(size - len(archive.comment) - 2)
            if struct.unpack("<H", file.read(2))[0] == _SEAL_BYTES:
                raise zipfile.BadZipFile("its checksum is not whole")
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_EXPANSION * size:
                raise zipfile.BadZipFile(f"it expands more than {_MOST_EXPANSION} times")
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to leave them out
                    with archive.open(entry) as record:
                        while record.read(_CHUNK):
                            pass
    except Exception as error:  # a bad zip fails in many ways
        is_cut = "not a zip file" in str(error)
        raise _damaged(path, "it is truncated" if is_cut else str(error)) from None


def _protocol(file: IO[bytes]) -> int:
    if zipfile.is_zipfile(file):
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if name.endswith("data.pkl")]
        file = archive.open(names[0]) if names else io.BytesIO()
    file.seek(0)
    start = file.read(2)
    return start[1] if len(start) == 2 and start[1] <= pickle.HIGHEST_PROTOCOL else 0


def _unpickle(path: Path, file: IO[bytes], on_disk: bool) -> Any:
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # of what the errors below say better
            place: Any = mapped.copied if on_disk and zipfile.is_zipfile(path) else "cpu"
            return torch.load(file, map_location=place, weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        code = re.search(r"GLOBAL (\S+)", str(error))
        if code and isinstance(error, pickle.UnpicklingError):
            raise ValueError(
                f"{path} is refused: it holds a pickled {code[1]}, and loading that could run "
                "code. If you trust the file, open it with torch.load(weights_only=False) and save "
                "only its state dict."
            ) from None
        if "TorchScript" in str(error):
            raise ValueError(
                f"{path} is TorchScript, which holds code. If you trust it, save "
                "torch.jit.load(path).state_dict()."
            ) from None
        if (protocol := _protocol(file)) > 3:
            raise ValueError(
                f"{path} has pickle protocol {protocol}, which torch reads only by running code. "
                "If you trust it, open it with torch.load(weights_only=False) and save it again."
            ) from None
        raise _damaged(
            path, f"it is truncated, or torch.save did not write it ({type(error).__name__})"
        ) from error


def read(path: Path, on_disk: bool = False) -> Any:
    """The contents of a safetensors or `torch.save` file, whatever its name. No code is run."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the file itself.")
    with path.open("rb") as file:
        start = file.read(9)
        if start.startswith(b"PK\x03\x04"):
            _verify_zip(path, file)
        elif start[8:] == b"{":
            return _read_tensors(path, file, on_disk)
        elif start.startswith(b"\x89HDF"):
            raise ValueError(f"{path} is an HDF5 file, as Keras writes. Only PyTorch's are read.")
        elif start.startswith(b"version h"):
            raise ValueError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
        elif not start.startswith(b"\x80"):  # the pickle that torch wrote before 1.6
            cause = "it is neither a torch.save file nor safetensors" if start else "it is empty"
            raise _damaged(path, cause)
        content = _unpickle(path, file, on_disk)
    if _is_archive(content):
        _require_known_version(path, content["format_version"], migrations.VERSION)
        migrations.migrate(content)
        _add_base(content, path, on_disk)
    return content


def _add_base(content: dict[str, Any], path: Path, on_disk: bool) -> None:
    """A backup's frozen weights are beside it. Without that file, the module must have them."""
    if name := content.get("base_file"):
        with contextlib.suppress(OSError, DamagedFileError):
            content["model_state_dict"].update(read(path.with_name(name), on_disk)["frozen"])
            content["base"] = {}


def _note(path: Path, key: str) -> Any:
    """From the metadata of a weights file."""
    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":
            return None
        return json.loads(
            (json.loads(_header(path, file)).get("__metadata__") or {}).get(key, "null")
        )


def base_in(path: Path, content: Any) -> dict[str, str]:
    """The digests of the weights that the file leaves out."""
    return content["base"] if _is_archive(content) else _note(path, _BASE_KEY) or {}


def score_in(path: Path, on_disk: bool = False) -> Any:
    """What `ModelCheckpoint` saved the file for. None for any other file, and a changed one."""
    try:
        content = read(path, on_disk)
        # One that the user has saved again with torch still has the score, but no seal.
        is_ours = _is_archive(content) and is_sealed_archive(path)
        return content["score"] if is_ours else _note(path, _SCORE_KEY)
    except (ValueError, KeyError):
        return None


def seal_of(path: Path) -> str | None:
    """Returns the checksum that an archive of ours ends with, without verifying it."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _SEAL_BYTES, 0))
        return file.read().decode("latin-1") if file.read(len(_MARK)) == _MARK else None


def is_sealed_archive(path: Path) -> bool:
    """Whether we wrote the file, by its last bytes alone."""
    return seal_of(path) is not None


def _is_archive(content: Any) -> bool:
    return isinstance(content, dict) and content.keys() >= {"format_version", "ipukeras_version"}


def read_archive(path: Path, on_disk: bool = False) -> dict[str, Any]:
    """A file that `save` wrote."""
    content = read(path, on_disk)
    if not _is_archive(content):
        raise ValueError(
            f"{path} was not written by model.save. To read weights alone, use "
            "Model(module).load_weights(path)."
        )
    return content
