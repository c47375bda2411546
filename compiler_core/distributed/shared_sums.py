"""Adds up tensors among the processes of one machine, in memory that they share.

Gloo would send them through a socket, which takes the very cores that compute ten times as long.
"""

import os
import select
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import mapped

_WINDOW_BYTES = 2**23
_LONGEST_POLL = 2**31 - 1  # milliseconds


class SharedSums:
    """Every process must start the same sums in one order, and finish them at the same point.

    Each has a window, and a pipe in which every other one leaves a byte when it arrives. A last
    window is for the result. They have no names, so a killed process leaves nothing behind.
    """

    def __init__(self, place: int, seconds: float) -> None:
        self._place, self._seconds = place, seconds
        self._waiting: dict[torch.dtype, list[Tensor]] = {}

    def connect(self, gather: Callable[[Any], list[Any]]) -> str | None:
        """Returns why memory cannot be shared, or None. Every process gets the same answer."""
        for stage in (self._offer, self._open):
            try:
                outcome: Any = stage()
            except (OSError, RuntimeError) as error:
                outcome = str(error)
            self._offers = gather(outcome)
            if reasons := [each for each in self._offers if isinstance(each, str)]:
                return reasons[0]
        return None

    def _kept(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _offer(self) -> list[str]:
        """Returns the paths by which the others reach this process's pipe and windows."""
        folder = f"{os.path.realpath('/proc/self', strict=True)}/fd"
        self._inbox, spare = os.pipe()
        os.close(spare)
        own = [self._kept(self._inbox)]
        for _ in range(1 if self._place else 2):
            own.append(self._kept(mapped.nameless_file()))
            os.posix_fallocate(own[-1], 0, _WINDOW_BYTES)  # or a lack of room would be a bus error
        return [f"{folder}/{descriptor}" for descriptor in own]

    def _open(self) -> None:
        pipes = [paths[0] for at, paths in enumerate(self._offers) if at != self._place]
        self._others = [self._kept(os.open(path, os.O_WRONLY | os.O_NONBLOCK)) for path in pipes]
        self._windows = [
            torch.from_file(path, True, _WINDOW_BYTES, dtype=torch.uint8, device="cpu")
            for path in [*(paths[1] for paths in self._offers), self._offers[0][2]]
        ]
        self._arrivals = select.poll()
        self._arrivals.register(self._inbox, select.POLLIN)

    def _meet(self) -> None:
        for other in self._others:
            os.write(other, b".")
        for _ in self._others:
            if not self._arrivals.poll(min(1000 * self._seconds, _LONGEST_POLL)):
                raise TimeoutError("timed out")
            if not os.read(self._inbox, 1):
                raise ConnectionError("the other processes have ended")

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
