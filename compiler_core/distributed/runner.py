"""Runs steps on a mesh of processes, for the front end on rank 0."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.distributed import calls, dispatch, launcher
from ipukeras.compiler_core.distributed.launch import Launch
from ipukeras.compiler_core.distributed.messages import StepRequest
from ipukeras.compiler_core.distributed.rpc import Session
from ipukeras.compiler_core.distributed.split_cache import Entry, SplitCache
from ipukeras.compiler_core.distributed.state_sync import StateSync
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.introspection import quantised
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.jit.build import IndexOutOfRange
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.memory.estimator import Estimator
from ipukeras.compiler_core.memory.stage_balance import balance
from ipukeras.compiler_core.objective import Objective, Report, add_numbers
from ipukeras.compiler_core.pipeline.tracing import Unsplittable
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.base import HeldPart, Reading, ReadingError, Runner, ScriptCall
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.step import TRAINING, Step
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.indices import bad_index


def _share_out(threads: int, processes: int) -> None:
    """Lowers torch's count in this thread alone. A new thread starts from the last that was set."""
    torch.set_num_threads(max(threads // processes, 1))
    other = threading.Thread(target=torch.set_num_threads, args=(threads,))
    other.start()
    other.join()


class MeshRunner(Runner):
    """Spreads each step over `plan.replicas` x `plan.stages` processes, of which this is one.

    The others start with the first step or, given `launch`, are those of torchrun. The caller's
    module holds the later stages' weights only after `synchronise`, and changes made to it reach
    the other ranks after `refresh`.
    """

    is_mesh = True

    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        optimizer: torch.optim.Optimizer | None,
        plan: Plan,
        scale: LossScale | None = None,
        launch: Launch | None = None,
    ) -> None:
        super().__init__(module, objective, optimizer, plan, scale)
        self.launch, self.is_launched = launch, launch is not None
        self.is_follower = launch is not None and launch.rank > 0
        self._whole: Step | None = None  # for the whole module, as if there were no mesh
        self._session: Session | None = None
        self._state_sync: StateSync | None = None
        self._splits = SplitCache()
        self._pickled: dict[int, bytes] = {}  # the objectives, since the last refresh
        self._has_sent = False  # the changes, since the last refresh
        self._is_ahead = False  # of what `synchronise` last made sure of
        self._synchronised_at = 0
        self._expected: dict[str, int | None] = {}
        self._choices: dict[int, Any] = {}  # the other ranks' tiers and kernels
        self._must_restore_choices = False
        self._threads: int | None = None  # the caller's count, while it is shared out
        self._is_leading = False

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.plan.replicas, self.plan.stages)

    @property
    def _device(self) -> torch.device:
        return self.plan.sharded_on or self.plan.device

    @property
    def process_ids(self) -> list[int]:
        """Lists the workers that we started, by rank."""
        workers = self._session.pool.workers if self._session else None
        return [process.pid for process in workers.processes] if workers else []

    def refresh(self) -> None:
        self._whole = None
        self._has_sent = False

    def start_again(self) -> None:
        """Sends the ranks everything anew, the optimizer included."""
        self.synchronise()
        if self._session is not None:
            self._session.state_sync = None
        self.refresh()

    def expect(self, kind: str, micro_batches: int | None) -> None:
        self._expected[kind] = micro_batches and -(-micro_batches // self.plan.replicas)

    def train(self, parts: Sequence[Any]) -> Report:
        report = self._step(parts, self.objective, TRAINING)
        self.progress.advance(report)
        return report

    def split_shares(self, reading: Reading, objective: Objective, kind: str) -> list[HeldPart]:
        # Rank 0's own rows show whether the step is refused, before any worker starts.
        parts = dataclasses.replace(self.plan, replicas=1).split(reading.own)
        state_sync, _ = self._prepare(parts, objective, kind)
        with self._minding_the_pool():
            session = self._up_to_date(state_sync)
            try:
                session.send_objective(kind, objective, self._pickled_objective(objective))
                return session.split_shares(reading, kind)
            except Exception as error:
                if session.pool.is_whole:
                    raise ReadingError(error) from None
                raise

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        report = self._step(parts, objective or self.objective, kind)
        self.progress.batches_inferred += 1
        return report

    def synchronise(self) -> None:
        if self._is_ahead and self._session is not None:
            with self._minding_the_pool():
                self._session.fetch()
        self._is_ahead, self._synchronised_at = False, self.progress.batches_trained

    def close(self) -> None:
        self.synchronise()
        self._session = None
        self.give_back_threads()

    def state_dict(self) -> dict[str, Any]:
        ranks = {"shape": list(self.mesh), "choices": dict(self._choices)}
        return {**super().state_dict(), "grid": ranks}  # the key that stored files have

    def load_state_dict(self, state: dict[str, Any], exact: bool = True) -> None:
        super().load_state_dict(state, exact)
        self._synchronised_at = self.progress.batches_trained
        if exact and state.get("grid", {}).get("shape") == list(self.mesh):
            self._choices, self._must_restore_choices = dict(state["grid"]["choices"]), True

    def lead(self, work: Callable[[], Any], call: ScriptCall) -> Any:
        if self._is_leading:  # from a callback
            return work()
        if self.launch is None:
            return self._lead(work)
        pool = launcher.joined(self.launch, self._device)
        if self.is_follower:
            return calls.follow(pool, call)
        return calls.lead(pool, lambda: self._lead(work), call)

    def _lead(self, work: Callable[[], Any]) -> Any:
        if self._session and not (self._session.pool.is_whole or self._is_ahead):
            self._session = None  # nothing was lost with it
        self._is_leading = True
        try:
            result = work()
            self.synchronise()
            return result
        finally:
            self._is_leading = False
            self.give_back_threads()
            if self._session is not None:
                self._session.stop_reading()

    def give_back_threads(self) -> None:
        if self._threads is not None:
            torch.set_num_threads(self._threads)
            self._threads = None

    @contextlib.contextmanager
    def _minding_the_pool(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._session is not None and not self._session.pool.is_whole:
                if self._is_ahead and self.plan.is_divided:
                    error.add_note(
                        f"The run had reached step {self.progress.batches_trained}, but the "
                        "weights and optimizer state that other ranks held are those of step "
                        f"{self._synchronised_at}. Load a backup."
                    )
                self._session, self._is_ahead = None, False
            raise

    def _prepare(
        self, parts: Sequence[Any], objective: Objective, kind: str
    ) -> tuple[StateSync, list[Entry]]:
        """Does all that may refuse a step, before any rank is asked."""
        if isinstance(self.plan.pipeline, int):  # `fit` has not yet had the stages balanced
            rows = trees.count_rows(parts[0])
            alone = dataclasses.replace(self.plan, replicas=1, micro_batch_size=rows)
            names = balance(Estimator(objective, alone, parts[0], self.kernels), alone)
            self.plan = dataclasses.replace(self.plan, pipeline=names)
            self.refresh()
        state_sync, entries = self._look_for_changes(), []
        if self.plan.stages > 1:
            entries = self._find_splits(parts, objective, kind, state_sync)
        elif id(objective) not in self._pickled:
            if kind == TRAINING:
                state_sync.refuse_tensor_hooks()
            self._pickled_objective(objective)
        self._place(state_sync, entries)
        return state_sync, entries

    def _pickled_objective(self, objective: Objective) -> bytes:
        if id(objective) not in self._pickled:
            pickled = self._look_for_changes().dumps(objective, "The module or its loss")
            self._pickled[id(objective)] = pickled
        return self._pickled[id(objective)]

    def _step(self, parts: Sequence[Any], objective: Objective, kind: str) -> Report:
        request = self._common_request(parts, objective, kind)
        state_sync, entries = self._prepare(parts, objective, kind)
        try:
            with self._minding_the_pool():
                session = self._up_to_date(state_sync)
                if entries:
                    session.send_programs(entries, self._splits.keys() | {e.key for e in entries})
                else:
                    session.send_objective(kind, objective, self._pickled_objective(objective))
                if request.trains and self.optimizer is not None:
                    self._is_ahead = True
                    torch_private.note_optimizer_step(self.optimizer)  # a copy may make the step
                at_hand = session.own.held_parts() if isinstance(parts[0], HeldPart) else parts
                filler = at_hand[-1] if self.plan.shard == "weights" else None
                self._expected = {}
                replies = session.step(dispatch.divide(request, parts, entries, self.mesh, filler))
        except IndexOutOfRange:
            self._look_for_error(parts, objective)
            raise bad_index() from None
        self._choices = {rank: reply.choices for rank, reply in replies.items() if rank}
        if not request.trains and any(entry.split.changed for entry in entries):
            self._is_ahead = True
            self.synchronise()
        return dispatch.join(replies, request, entries)

    def _denominators(self, parts: Sequence[Any], objective: Objective) -> dict[str, float]:
        if not isinstance(parts[0], HeldPart):
            return objective.count(parts, self.plan.device)
        totals: dict[str, float] = {}
        for part in parts:
            add_numbers(totals, part.denominators)
        return totals

    def _common_request(self, parts: Sequence[Any], objective: Objective, kind: str) -> StepRequest:
        groups = self.optimizer.param_groups if self.optimizer and kind == TRAINING else []
        settings = [{k: g[k] for k in g if k not in ("params", "param_names")} for g in groups]
        return StepRequest(
            kind,
            len(parts),
            self._denominators(parts, objective),
            self.scale.value if kind == TRAINING and self.scale.is_used else None,
            (self.progress.batches_trained, self.progress.batches_inferred),
            settings,
            self._expected,
            self.kernels.choices,
        )

    def _look_for_changes(self) -> StateSync:
        """Looks only once after each refresh."""
        if self._state_sync is None or self._whole is None:
            whole = Step(self.module, self.optimizer, self.plan, self.kernels, self.progress)
            state_sync = StateSync(whole.tensors, self.optimizer, self.plan)
            if self._state_sync is None or state_sync.signature != self._state_sync.signature:
                self.synchronise()
                self._state_sync = state_sync
                self._splits.clear()
            self._pickled, self._whole = {}, whole
        return self._state_sync

    def _find_splits(
        self, parts: Sequence[Any], objective: Objective, kind: str, state_sync: StateSync
    ) -> list[Entry]:
        whole, trained = self._whole, None
        assert whole is not None
        if kind == TRAINING and whole.updater is not None:
            trained = [state_sync.indices[id(weight)] for weight in whole.updater.weights]
            if max(trained, default=0) >= len(whole.tensors.parameters):
                raise ValueError(
                    "pipeline: the optimizer holds a tensor that is not a parameter of the module, "
                    "so it belongs to no stage. Make it an attribute of the module."
                )
        number = torch.zeros((), dtype=torch.float64, device=self.plan.device)
        denominators = dict.fromkeys(self._denominators(parts[:1], objective), number)
        scale = number if kind == TRAINING and self.scale.is_used else None
        find = self._splits.finder(objective, whole, trained)
        batches = [part.outline if isinstance(part, HeldPart) else part for part in parts]
        try:
            return [find((batch, denominators, scale)) for batch in batches]
        except Unsplittable:
            self._look_for_error(parts, objective)
            raise

    def _place(self, state_sync: StateSync, entries: list[Entry]) -> None:
        holders = state_sync.holders_for({entry.key: entry.split for entry in entries}.values())
        if holders != state_sync.holders:
            self.synchronise()
            state_sync.holders = holders
            if self._session is not None:
                self._session.state_sync = None

    def _up_to_date(self, state_sync: StateSync) -> Session:
        """Starts the other ranks if need be, and tells them what has changed."""
        mesh, session = self.mesh, self._session
        must_start = session is None or session.mesh != mesh
        must_hand_out = must_start or session is None or session.state_sync is not state_sync
        optimizer = state_sync.pickled_optimizer() if must_hand_out and self.optimizer else None
        if must_start or session is None:
            device = self._device
            self.give_back_threads()
            ranks = (
                launcher.joined(self.launch, device)
                if self.launch
                else launcher.started(mesh.size, device)
            )
            session = self._session = Session(ranks, mesh)
            session.own.jit, session.own.kernels = self.jit, self.kernels
            self._must_restore_choices = True
        if self._threads is None and self.launch is None:
            self._threads, self._has_sent = torch.get_num_threads(), False
            _share_out(self._threads, mesh.size)
        if must_hand_out:
            quantised.settle(self.module)
            self._pickled = {}
            session.hand_out(state_sync, optimizer)
        if must_hand_out or not self._has_sent:
            session.send_changes(self.plan)
            self._has_sent = True
        if self._must_restore_choices:
            session.restore_choices(self._choices)
            self._must_restore_choices = False
        return session

    def _look_for_error(self, parts: Sequence[Any], objective: Objective) -> None:
        """Runs a copy of the module, since a trace hides or garbles the errors of a bad batch."""
        self.synchronise()
        if self._session is not None and isinstance(parts[0], HeldPart):
            parts = self._session.held_parts()
        plan = dataclasses.replace(self.plan, replicas=1, jit_compile=False)
        try:
            with disposable(objective) as copies:
                alone = LocalRunner(copies.of(self.module), copies.of(objective), None, plan)
                alone.infer(parts)
        except Exception as error:
            raise error from None
