"""Writes a large file and hashes it in one pass, so that it is never read back."""

import contextlib
import hashlib
import os
from concurrent.futures import Executor, Future
from typing import IO, Any

_PIECE = 2**21


class HashingWriter:
    """Hashes each piece in `helper` while it is written. The last `held` bytes stay in `tail`."""

    def __init__(self, file: IO[bytes], helper: Executor, held: int) -> None:
        self._file, self._helper, self._held = file, helper, held
        self._digest = hashlib.sha256()
        self._hashing: Future[None] | None = None
        self.tail = bytearray()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for at in range(0, len(view), _PIECE):
            self.tail += view[at : at + _PIECE]
            if len(self.tail) >= _PIECE:
                piece, self.tail = self.tail, self.tail[-self._held :]
                self._pass_on(memoryview(piece)[: -self._held])
        return len(view)

    def flush(self) -> None:
        """`torch.save` calls it, but the caller may still change `tail`."""

    def _wait(self) -> None:
        if self._hashing:
            self._hashing.result()

    def _pass_on(self, piece: memoryview) -> None:
        self._wait()
        try:
            self._hashing = self._helper.submit(self._digest.update, piece)
        except RuntimeError:  # no thread starts while Python exits
            self._helper.shutdown(cancel_futures=True)  # or the piece would stay in its queue
            self._digest.update(piece)
        self._file.write(piece)
        # The disk starts at once, and the system reuses the pages that it has finished with.
        with contextlib.suppress(AttributeError, OSError):  # not every system can
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> bytes:
        """Writes `tail`, and returns the digits of the SHA-256 of all that was written."""
        self._wait()
        self._digest.update(self.tail)
        self._file.write(self.tail)
        return self._digest.hexdigest().encode()
