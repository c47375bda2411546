"""Machine code on disk: checked, bounded, and only in a folder that no one else can write to."""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import sysconfig
import tempfile
from pathlib import Path

import torch

from ipukeras.compiler_core.utils import disk
from ipukeras.compiler_core.utils.log import say_once

MOST_BYTES = 2**31
_SUFFIX = ".code"


@functools.cache
def machine() -> str:
    """Tells apart the machines, and the installations, that share a home folder."""
    capabilities = sorted(torch.cpu.get_capabilities().items())
    python = sysconfig.get_config_var("SOABI")
    return repr((platform.machine(), platform.libc_ver(), capabilities, python, torch.__version__))


def _is_private(details: os.stat_result) -> bool:
    if not hasattr(os, "getuid"):  # Windows has no such modes
        return True
    return details.st_uid == os.getuid() and not details.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder(given: str | None = None) -> Path:
    return disk.cache_folder(given or os.environ.get("IPUKERAS_CACHE_DIR"))


def _require_private(folder: Path) -> None:
    if not _is_private(folder.stat()):
        message = f"the cache is not used: others can write to {folder}; chmod go-w it"
        say_once(message, message)
        raise PermissionError(message)


def private_folder(given: str | None = None) -> Path:
    """Makes the cache's folder. Raises `OSError` if that fails, or if others can write to it."""
    folder = _folder(given)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    _require_private(folder)
    return folder


class Entry:
    """`key` is all that the code depends on, besides the machine."""

    def __init__(self, key: bytes, folder: str | None = None) -> None:
        self._folder = _folder(folder)
        self.name = hashlib.sha256(key + machine().encode()).hexdigest()[:32]
        self.path = self._folder / f"{self.name}{_SUFFIX}"

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.name.encode() + data).digest()

    def read(self) -> bytes | None:
        """None if it is absent, damaged or not to be trusted. It is then simply built again."""
        with contextlib.suppress(OSError):
            _require_private(self._folder)
            with self.path.open("rb") as file:
                stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
            if stored[:32] == self._checksum(stored[32:]):
                with contextlib.suppress(OSError):
                    self.path.touch()  # the longest unused go first
                return stored[32:]
        return None

    def write(self, data: bytes) -> None:
        """All or nothing, and never an error: a cache that cannot be written only costs time."""
        with contextlib.suppress(OSError):
            private_folder(str(self._folder))
            # A draft that a kill leaves behind has our suffix too, and is pruned in its turn.
            descriptor, draft = tempfile.mkstemp(_SUFFIX, self.name, self._folder)
            with open(descriptor, "wb") as file:
                file.writelines([self._checksum(data), data])
            os.replace(draft, self.path)
            self._prune()

    def _prune(self) -> None:
        ours = self._folder.glob(f"{'[0-9a-f]' * 32}*{_SUFFIX}")
        files, size = sorted(((f.stat(), f) for f in ours), key=lambda e: -e[0].st_mtime_ns), 0
        for details, file in files:
            if (size := size + details.st_size) > MOST_BYTES:
                file.unlink()
