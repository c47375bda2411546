"""One model's use of a team: what its ranks have been sent, and what they still need."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipukeras.compiler_core.distributed.launcher import WorkerPool
from ipukeras.compiler_core.distributed.messages import Failure, Reply, Settings, StepRequest
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.distributed.split_cache import Entry
from ipukeras.compiler_core.distributed.state_sync import StateSync
from ipukeras.compiler_core.distributed.topology import Grid
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.plan import Plan


class Session:
    def __init__(self, team: WorkerPool, grid: Grid) -> None:
        self.team, self.grid = team, grid
        self.member = Rank(team.groups)  # rank 0's
        self.state_sync: StateSync | None = None  # whose tensors the ranks hold
        self._number = team.new_number()
        self._configured: Any = None
        self._objective: tuple[str, bytes] | None = None
        self._programs: set[int] = set()
        self.finished_readings: list[int] = []  # finalizers add to it, since they must not send
        weakref.finalize(self, team.ended.append, self._number)

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Raises the first rank's failure, if any had one."""
        replies = self.team.call(self._number, method, arguments, self.member)
        for rank, reply in sorted(replies.items()):
            failure = reply.failure if isinstance(reply, Reply) else reply
            if isinstance(failure, Failure):
                raise failure.raised_by(self.grid.describe(rank))
        return replies

    def _call_all(self, method: str, *arguments: Any, first: int = 0) -> None:
        self.call(method, dict.fromkeys(range(first, self.grid.size), arguments))

    def _stage(self, rank: int) -> int:
        return self.grid.place(rank)[1]

    def hand_out(self, state_sync: StateSync, optimizer: tuple[bytes, bytes] | None) -> None:
        """Gives each rank its stage's tensors, and an optimizer for them."""
        self.state_sync = self._configured = self._objective = None
        catalogue = state_sync.catalogue()
        ranks = range(self.grid.size)
        self.call(
            "hold", {r: (self.grid, catalogue, state_sync.held_by(self._stage(r))) for r in ranks}
        )
        self.member.optimizer = state_sync.optimizer
        if optimizer is not None:
            self._call_all("adopt_optimizer", *optimizer, first=1)
        state_sync.note_values_sent()
        self.state_sync = state_sync

    def send_changes(self, plan: Plan) -> None:
        assert self.state_sync is not None
        self.member.refresh()
        configuration = plan, Settings.current(), self.state_sync.trainable()
        if configuration != self._configured:
            self._call_all("configure", *configuration)
            self._configured = configuration
        if changes := self.state_sync.changes():
            self.call("take", {rank: (theirs,) for rank, theirs in changes.items()})

    def send_objective(self, kind: str, objective: Objective, frozen: bytes) -> None:
        if (kind, frozen) != self._objective:
            self._objective = None
            others = dict.fromkeys(range(1, self.grid.size), (kind, frozen))
            self.call("adopt_objective", {0: (kind, objective), **others})
            self._objective = kind, frozen

    def send_programs(self, entries: Iterable[Entry], kept: set[int]) -> None:
        new = {
            entry.key: entry.split.programs for entry in entries if entry.key not in self._programs
        }
        if new:
            self._programs &= kept
            self.call(
                "adopt_programs",
                {
                    rank: ({key: all_[self._stage(rank)] for key, all_ in new.items()}, kept)
                    for rank in range(self.grid.size)
                },
            )
            self._programs |= new.keys()

    def step(self, orders: Sequence[StepRequest]) -> dict[int, Reply]:
        if finished := list(self.finished_readings):
            self._call_all("drop_readers", finished)
            del self.finished_readings[: len(finished)]
        return self.call("step", {rank: (order,) for rank, order in enumerate(orders)})

    def fetch(self) -> None:
        """Brings the later stages' weights and state to rank 0, from the first replica."""
        assert self.state_sync is not None
        for rank in range(1, self.grid.stages):  # in turn, which needs the least memory
            self.state_sync.take(self.call("give", {rank: ()})[rank])
        self.state_sync.note_in_step()
