"""Keeps a replica's place in a pass over data, of which it reads its share of each batch."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ipukeras.compiler_core.distributed import namespaces
from ipukeras.compiler_core.runners.base import Reader


class Cursor:
    """Gives the share at each position. `own_data` is what this rank's script has passed."""

    def __init__(self, reader: Reader, own_data: Any, replica: int) -> None:
        self._reader, self._own_data, self._replica = reader, own_data, replica
        self._shares: Iterator[Any] | None = None
        self._share: Any = None  # the newest, or the error that has ended the reading
        self._position = self._asked = -1
        self._undo = contextlib.ExitStack()

    def at(self, position: int) -> Any:
        if self._shares is None or position < self._position:
            self._shares = self._reader.shares(self._own_data, self._replica, position)
            self._position, self._share = position - 1, None
        self._asked = position
        self._read_up_to(position)
        if isinstance(self._share, Exception):
            raise self._share
        return self._share

    def read_ahead(self) -> None:
        """Reads the next share now, while rank 0 reads its own."""
        self._read_up_to(self._asked + 1)

    def _read_up_to(self, position: int) -> None:
        as_script = namespaces.swapped if self._reader.uses_own_data else contextlib.nullcontext
        while self._shares and self._position < position and not isinstance(self._share, Exception):
            self._position += 1
            try:
                with as_script():
                    self._share = next(self._shares, None)
            except Exception as error:  # it is raised when that share is asked for
                self._share = error
        # Schedulers signal a loader's workers too, and torch's handler would raise in mid-update.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(handler := signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._undo.callback(signal.signal, signal.SIGCHLD, handler)

    def close(self) -> None:
        self._shares = None
        self._undo.close()
