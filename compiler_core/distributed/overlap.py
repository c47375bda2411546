"""Starts the exchange of large gradients while the backward pass is still at work."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from ipukeras.compiler_core.distributed.gradient_sync import GradientSync
from ipukeras.compiler_core.distributed.process_groups import Transfer, wait
from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.precision import widen
from ipukeras.compiler_core.step import summed


class Overlap:
    """Every rank sends `sync.early` in that order, whether it has those gradients or not.

    Sums are linear, so whatever reaches a weight after it has been sent simply goes later.
    """

    def __init__(self, sync: GradientSync, indices: Sequence[int]) -> None:
        self._sync = sync
        self._positions = {index: position for position, index in enumerate(indices)}
        self._waiting = collections.deque(i for i in sync.early if i in self._positions)
        self._ready: dict[int, Tensor] = {}
        self._total: Gradients = []  # of the earlier micro-batches
        self._transfers: list[Transfer] = []
        self.sums: dict[int, Tensor] = {}
        self.own: set[int] = set()  # those to which this rank has added something

    def combine(
        self, total: Gradients | None, gradients: Gradients, done: int, count: int
    ) -> Gradients:
        self._total = summed(total, gradients, done, count)
        return self._total

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Spans the last micro-batch."""
        with contextlib.ExitStack() as hooks:
            for index in self._waiting:
                hook = functools.partial(self._take, index)
                hooks.enter_context(self._sync.held[index].register_post_accumulate_grad_hook(hook))
            yield

    def _take(self, index: int, weight: Tensor) -> None:
        if index in self.own or weight.grad is None or weight.grad.is_sparse:
            return
        gradient, weight.grad, position = widen(weight.grad), None, self._positions[index]
        if self._total and (earlier := self._total[position]) is not None:
            gradient, self._total[position] = gradient.add_(earlier), None
        self._ready[index] = gradient
        self.own.add(index)
        while self._waiting and self._waiting[0] in self._ready:
            self._send()

    def _send(self) -> None:
        index = self._waiting.popleft()
        self.sums[index], transfer = self._sync.start(index, self._ready.pop(index, None))
        self._transfers.append(transfer)

    def finish(self, gradients: dict[int, Tensor]) -> None:
        """Sends the rest, which it takes out of `gradients`."""
        while self._waiting:
            if (index := self._waiting[0]) in gradients and index not in self.own:
                self._ready[index] = gradients.pop(index)
                self.own.add(index)
            self._send()
        wait(*self._transfers)
