"""Tracks one model's use of a pool: what its ranks have been sent, and what they still need."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipukeras.compiler_core.distributed import namespaces, serialization, settings
from ipukeras.compiler_core.distributed.launcher import Request, WorkerPool
from ipukeras.compiler_core.distributed.messages import Failure, Reply, StepRequest
from ipukeras.compiler_core.distributed.process_groups import WorkerLost, own_environment
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.distributed.split_cache import Entry
from ipukeras.compiler_core.distributed.state_sync import StateSync
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.base import HeldPart, Reader, Reading

_numbers = itertools.count()  # of sessions


class Session:
    def __init__(self, pool: WorkerPool, mesh: Mesh) -> None:
        self.pool, self.mesh = pool, mesh
        self.own = Rank(pool.groups)  # rank 0's
        self.state_sync: StateSync | None = None  # whose tensors the ranks hold
        self._number = next(_numbers)
        self._configured: Any = None
        self._objective: tuple[str, bytes] | None = None
        self._programs: set[int] = set()
        self._readers: dict[str, Reader] = {}  # that the replicas have, by the kind of step
        weakref.finalize(self, pool.ended.append, self._number)

    def call(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Raises the first rank's failure, if any had one."""
        replies = self.pool.call(self._number, requests, self.own)
        for rank, reply in sorted(replies.items()):
            if isinstance(reply, Failure):
                raise reply.raised_by(self.mesh.describe(rank))
        return replies

    def _call_all(self, common: Request, first: int = 0) -> None:
        self.call(dict.fromkeys(range(first, self.mesh.size), common))

    def hand_out(self, state_sync: StateSync, optimizer: tuple[bytes, bytes] | None) -> None:
        """Gives each rank its stage's tensors, and an optimizer for them."""
        self.state_sync = self._configured = self._objective = None
        catalogue = state_sync.catalogue()
        held = [state_sync.held_by(rank) for rank in range(self.mesh.size)]
        self.call({r: Request(Rank.hold, self.mesh, catalogue, own) for r, own in enumerate(held)})
        self.own.optimizer = None if state_sync.is_apart else state_sync.optimizer
        if optimizer is not None:
            first = 0 if state_sync.is_apart else 1
            self._call_all(Request(Rank.adopt_optimizer, *optimizer), first)
        state_sync.note_values_sent()
        self.state_sync = state_sync

    def send_changes(self, plan: Plan) -> None:
        assert self.state_sync is not None
        self.own.refresh()
        if self.pool.sole_session != self._number:  # another may have changed the ranks' globals
            self._configured = self._objective = None
            self.pool.sole_session = self._number
        variables = own_environment() if self.pool.workers else None
        configuration = plan, settings.current(), variables, self.state_sync.trainable()
        if configuration != self._configured:
            self._call_all(Request(Rank.configure, *configuration))
            self._configured = configuration
        for changes in filter(None, self.state_sync.changes()):
            self.call({rank: Request(Rank.take, theirs) for rank, theirs in changes.items()})

    def send_objective(self, kind: str, objective: Objective, pickled: bytes) -> None:
        if (kind, pickled) != self._objective:
            self._objective = None
            assert self.state_sync is not None
            if self.state_sync.cut:
                copier = serialization.copier(objective, self.state_sync.indices)
                own = Request(Rank.adopt_sharded, copier)
                theirs = Request(Rank.adopt_sharded, functools.partial(namespaces.loads, pickled))
            else:
                own = Request(Rank.adopt_objective, kind, objective)
                theirs = Request(Rank.adopt_objective, kind, pickled)
            self.call(dict.fromkeys(range(self.mesh.size), theirs) | {0: own})
            self._objective = kind, pickled

    def send_programs(self, entries: Iterable[Entry], kept: set[int]) -> None:
        new = {
            entry.key: entry.split.programs for entry in entries if entry.key not in self._programs
        }
        if new:
            self._programs &= kept
            requests = [
                Request(Rank.adopt_programs, {key: each[at] for key, each in new.items()}, kept)
                for at in range(self.mesh.stages)
            ]
            self.call({rank: requests[self.mesh.place(rank)[1]] for rank in range(self.mesh.size)})
            self._programs |= new.keys()

    def step(self, requests: Sequence[StepRequest]) -> dict[int, Reply]:
        return self.call({rank: Request(Rank.step, own) for rank, own in enumerate(requests)})

    def _call_replicas(self, common: Request, own: Request | None) -> list[Any]:
        """Asks the first stage of each replica. Rank 0 gets `own`, if that is not None."""
        others = [self.mesh.rank(replica, 0) for replica in range(1, self.mesh.replicas)]
        replies = self.call(dict.fromkeys(others, common) | ({0: own} if own else {}))
        return [replies[rank] for rank in sorted(replies)]

    def split_shares(self, reading: Reading, kind: str) -> list[HeldPart]:
        own, reader, position, describe = reading
        if self._readers.get(kind) is not reader:
            pickled = namespaces.dumps(reader, {}, serialization.MOST_DATA_BYTES)
            self._call_replicas(Request(Rank.adopt_reader, kind, pickled), None)
            self._readers[kind] = reader
        theirs = Request(Rank.split_share, kind, position, describe)
        ours = Request(Rank.split_share, kind, position, describe, own)
        return [part for parts in self._call_replicas(theirs, ours) for part in parts]

    def held_parts(self) -> list[Any]:
        """Fetches the micro-batches that the newest `split_shares` has left on the replicas."""
        asking = Request(Rank.held_parts)
        return [part for parts in self._call_replicas(asking, asking) for part in parts]

    def stop_reading(self) -> None:
        """Ends the loaders, and frees the copies of the data. A launcher's ranks do so unasked."""
        if self._readers and self.pool.workers and self.pool.is_whole:
            with contextlib.suppress(WorkerLost):  # the next call starts new ones
                self._call_replicas(Request(Rank.stop_reading), None)
        self._readers.clear()
        self.own.stop_reading()

    def restore_choices(self, choices: Mapping[int, Any]) -> None:
        ours = {rank: own for rank, own in choices.items() if rank < self.mesh.size}
        self.call({rank: Request(Rank.restore_choices, own) for rank, own in ours.items()})

    def fetch(self) -> None:
        """Brings the weights and state that other ranks update to the caller's objects."""
        assert self.state_sync is not None
        for rank in self.state_sync.givers():
            while (changes := self.call({rank: Request(Rank.give)})[rank]).values:
                self.state_sync.take(changes, rank)
        self.state_sync.note_in_step()
