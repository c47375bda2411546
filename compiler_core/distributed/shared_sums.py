"""Adds up tensors among the processes of one machine, in memory that they share.

Gloo would send them through a socket, which takes the very cores that compute ten times as long.
"""

import os
import selectors
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

_WINDOW_BYTES = 2**23


class _Barrier:
    """Each process has a named pipe, in which every other one leaves a byte when it arrives."""

    def __init__(
        self, paths: Sequence[Path], place: int, seconds: float, meet: Callable[[], None]
    ) -> None:
        os.mkfifo(paths[place])
        self._inbox = os.open(paths[place], os.O_RDONLY | os.O_NONBLOCK)
        meet()
        flags = os.O_WRONLY | os.O_NONBLOCK
        self._others = [os.open(path, flags) for path in paths if path != paths[place]]
        for descriptor in (self._inbox, *self._others):
            weakref.finalize(self, os.close, descriptor)
        meet()
        self._seconds, self._selector = seconds, selectors.DefaultSelector()
        self._selector.register(self._inbox, selectors.EVENT_READ)

    def __call__(self) -> None:
        for other in self._others:
            os.write(other, b".")
        for _ in self._others:
            if not self._selector.select(self._seconds):
                raise TimeoutError("timed out")
            if not os.read(self._inbox, 1):
                raise ConnectionError("the other processes have ended")


class SharedSums:
    """Every process must start the same sums in one order, and finish them at the same point.

    Each has a window, a mapped file in `folder`, and the last window is for the result.
    `meet` is a slower barrier, for the start. Later none waits longer than `seconds`.
    """

    def __init__(
        self, folder: Path, place: int, size: int, seconds: float, meet: Callable[[], None]
    ) -> None:
        self._place = place
        self._waiting: dict[torch.dtype, list[Tensor]] = {}
        folder.mkdir(exist_ok=True)
        paths = [folder / f"window {number}" for number in range(size + 1)]
        # Written out, since a full disk would otherwise show as a bus error on first use.
        for path in [paths[place]] if place else [paths[0], paths[-1]]:
            path.write_bytes(bytes(_WINDOW_BYTES))
        pipes = [folder / f"pipe {number}" for number in range(size)]
        self._meet = _Barrier(pipes, place, seconds, meet)
        self._windows = [
            torch.from_file(str(path), True, _WINDOW_BYTES, dtype=torch.uint8, device="cpu")
            for path in paths
        ]

    def start(self, tensor: Tensor) -> Callable[[], None]:
        self._waiting.setdefault(tensor.dtype, []).append(tensor.detach().view(-1))
        return self._finish

    def _finish(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for dtype, flats in waiting.items():
            for pieces in _windowfuls(flats, _WINDOW_BYTES // dtype.itemsize):
                self._add_up(pieces)

    def _add_up(self, pieces: Sequence[Tensor]) -> None:
        """Has each process add its stretch of all the windows, in the order of the ranks."""
        sizes = [len(piece) for piece in pieces]
        *windows, result = (each.view(pieces[0].dtype)[: sum(sizes)] for each in self._windows)
        torch.cat(list(pieces), out=windows[self._place])
        self._meet()
        first, second, *rest, total = (
            each.tensor_split(len(windows))[self._place] for each in (*windows, result)
        )
        torch.add(first, second, out=total)
        for each in rest:
            total += each
        self._meet()
        for piece, summed in zip(pieces, result.split(sizes), strict=True):
            piece.copy_(summed)


def _windowfuls(flats: Sequence[Tensor], most: int) -> Iterator[list[Tensor]]:
    pieces: list[Tensor] = []
    room = most
    for flat in flats:
        while len(flat):
            pieces.append(flat[:room])
            flat, room = flat[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], most
    if pieces:
        yield pieces
