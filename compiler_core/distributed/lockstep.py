"""Updates for which every rank of torchrun reads its own data, and none waits for a request.

Before each, the ranks pool what the loss is divided by. Rank 0's rates and loss scale travel with
its counts, since the schedule and the callbacks are there.
"""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ipukeras.compiler_core.distributed import namespaces, serialization
from ipukeras.compiler_core.distributed.messages import Failure, Reply, StepRequest
from ipukeras.compiler_core.distributed.process_groups import WorkerLost, wait
from ipukeras.compiler_core.objective import Objective, add_numbers
from ipukeras.compiler_core.runners.base import OwnData, SplitCheck
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.allocator import uploaded

if TYPE_CHECKING:
    from ipukeras.compiler_core.distributed.rank import Rank


class Census(NamedTuple):
    """What a rank tells all others before an update."""

    denominators: dict[str, float]
    counts: list[Any]  # for the `SplitCheck`, one for each micro-batch
    failure: Failure | None = None
    settings: StepRequest | None = None  # rank 0's, unless it ends the loop


def _census(
    objective: Objective, parts: Sequence[Any], check: SplitCheck, device: torch.device
) -> Census:
    census = Census({}, [])
    for part in parts:
        moved = objective.for_counting(part, lambda tensor: uploaded(tensor, device))
        add_numbers(census.denominators, objective.denominators(moved))
        census.counts.append(check.counts(objective, part))
    return census


class Ended(Exception):
    """Rank 0 has other work for the ranks."""


def update(
    rank: "Rank", batch: Any, check: SplitCheck, settings: StepRequest | None = None
) -> Reply | None:
    """Every rank calls this with its batch, or with what its loader has raised.

    None means that nothing was done, as these batches do not add up without being seen together.
    """
    parts: list[Any] = []
    try:
        objective = rank.current_objective()  # first, since making it may involve the others
        if isinstance(batch, Exception):
            raise batch
        if batch is not None:
            spans = rank.plan.micro_batches(trees.count_rows(batch) or 1)
            parts = [trees.take_rows(batch, *s) for s in spans] if len(spans) > 1 else [batch]
        own = _census(objective, parts, check, rank.plan.device)
    except WorkerLost:
        raise
    except Exception as error:
        own = Census({}, [], Failure(error))
    everyone: list[Census] = rank.groups.everyone.gather_objects(own._replace(settings=settings))
    if (settings := everyone[0].settings) is None:
        raise Ended
    if any(each.failure for each in everyone):
        return Reply({}, failure=own.failure)
    counts = [count for each in everyone for count in each.counts]
    if any(len(each.counts) != len(parts) for each in everyone) or not check.holds(counts):
        return None
    denominators: dict[str, float] = {}
    for each in everyone:
        add_numbers(denominators, dict(each.denominators))
    numbers = range(rank.groups.rank * len(parts), (rank.groups.rank + 1) * len(parts))
    reply = rank.step(
        dataclasses.replace(
            settings, count=len(counts), denominators=denominators, numbers=numbers, parts=parts
        )
    )
    if reply.report is not None:
        reply.report.denominators = denominators
    reply.targets = [check.kept(part) for part in parts]
    return reply


def end(rank: "Rank") -> None:
    rank.groups.everyone.gather_objects(Census({}, []))


class _Cursor:
    """A rank's place in a pass. It outlasts the loop, so a backup costs no reading."""

    def __init__(self, data: OwnData, loader: Any, rank: int) -> None:
        self.data = data
        self._batches = enumerate(data.batches(loader, rank))
        self._position = -1
        self._batch: Any = None

    def at(self, position: int) -> Any:
        try:
            with namespaces.swapped():
                while self._position < position:
                    self._position, self._batch = next(self._batches, (position, None))
        except Exception as error:
            self._position, self._batch = position, error
        return self._batch


class _Script:
    """What this rank's own call of `fit` was given, and its reading of that."""

    loader: Any = None
    cursor: _Cursor | None = None
    _undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def offering(self, loader: Any) -> Iterator[None]:
        self.loader = loader
        try:
            with self._undo:
                yield
        finally:
            self.loader = self.cursor = None

    def batch(self, data: OwnData, position: int, rank: int) -> Any:
        if self.cursor is None or self.cursor.data.key != data.key:
            self.cursor = _Cursor(data, self.loader, rank)
        batch = self.cursor.at(position)
        # Schedulers signal a loader's workers too, and torch's handler would raise in mid-update.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(handler := signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._undo.callback(signal.signal, signal.SIGCHLD, handler)
        return batch


script = _Script()


def follow(rank: "Rank", data: OwnData, position: int, check: SplitCheck) -> None:
    """The loop of every rank but 0, from that batch of the pass on."""
    while True:
        try:
            reply = update(rank, script.batch(data, position, rank.groups.rank), check)
        except Ended:
            return
        wait(*rank.groups.everyone.post(serialization.pack(reply), 0))
        position += 1
