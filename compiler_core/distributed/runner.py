"""The runner of a mesh, as the front end sees it on rank 0."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import lazy_layers
from ipukeras.compiler_core.distributed import (
    dispatch,
    launcher,
    lockstep,
    namespaces,
    remote_batches,
)
from ipukeras.compiler_core.distributed.messages import Failure, StepRequest
from ipukeras.compiler_core.distributed.process_groups import Launch
from ipukeras.compiler_core.distributed.remote_reading import Reading
from ipukeras.compiler_core.distributed.rpc import Session
from ipukeras.compiler_core.distributed.split_cache import Entry, SplitCache
from ipukeras.compiler_core.distributed.state_sync import StateSync
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.jit.build import IndexOutOfRange, bad_index
from ipukeras.compiler_core.jit.index_checks import ClampedIndices
from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.memory.stage_balance import balanced_stages
from ipukeras.compiler_core.objective import Objective, Report, add_numbers
from ipukeras.compiler_core.pipeline.tracing import Unsplittable
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.base import OwnData, RemoteReplicas, Runner, SplitCheck
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.step import TRAINING, Step
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.allocator import uploaded


class MeshRunner(Runner):
    """Spreads each step over `plan.replicas` x `plan.stages` processes, of which this is one.

    The others start with the first step or, given `launch`, are those of torchrun. The caller's
    module holds the later stages' weights only after `synchronise`, and changes made to it reach
    the other ranks after `refresh`.
    """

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
        self.launch = launch
        self._whole: Step | None = None  # for the whole module, as if there were no mesh
        self._session: Session | None = None
        self._state_sync: StateSync | None = None
        self._splits = SplitCache(self.kernels)
        self._pickled: dict[int, bytes] = {}  # the objectives, since the last refresh
        self._has_looked = self._has_sent = False  # for changes, since the last refresh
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
    def is_launched(self) -> bool:
        return self.launch is not None

    @property
    def process_ids(self) -> list[int]:
        """Of the workers that we started, by rank."""
        return self._session.pool.process_ids if self._session else []

    @property
    def is_follower(self) -> bool:
        return self.launch is not None and self.launch.rank > 0

    @property
    def is_running(self) -> bool:
        return self._session is not None

    @property
    def share_this_machine(self) -> bool:
        return self.launch is None

    @property
    def remote_replicas(self) -> RemoteReplicas | None:
        return self if self.plan.replicas > 1 else None

    def rows_of_replicas(self, rows: int) -> list[tuple[int, int]]:
        edges = [*(start for start, _ in self.plan.micro_batches(rows)), rows]
        shares = [self.mesh.share(n, len(edges) - 1) for n in range(self.plan.replicas)]
        return [(edges[share.start], edges[share.stop]) for share in shares]

    def start_reading(self, readers: Sequence[remote_batches.Reader], data: Any) -> Reading:
        assert self._session is not None
        return Reading(self._session, readers, data)

    def refresh(self) -> None:
        self._whole = None
        self._has_looked = self._has_sent = False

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

    def train_in_lockstep(
        self, own: Any, data: OwnData, position: int, check: SplitCheck
    ) -> tuple[Report, list[Any]] | None:
        settings = self._common_request([], self.objective, TRAINING)
        state_sync, _ = self._prepare(settings, [own], self.objective)
        try:
            with self._minding_the_pool():
                session = self._ready_for(settings, self.objective, state_sync, [])
                replies = session.step_in_lockstep(own, data, position, check, settings)
        except IndexOutOfRange:  # which the whole batch will name
            return None
        if replies[0] is None:
            return None
        self._expected = {}
        self._choices = {rank: reply.choices for rank, reply in replies.items() if rank}
        targets = [each for _, reply in sorted(replies.items()) for each in reply.targets]
        settings.count, settings.denominators = len(targets), replies[0].report.denominators
        report = dispatch.join(replies, settings, [])
        self.progress.advance(report)
        return report, targets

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
        return {**super().state_dict(), "grid": ranks}

    def load_state_dict(self, state: dict[str, Any], exact: bool = True) -> None:
        super().load_state_dict(state, exact)
        self._synchronised_at = self.progress.batches_trained
        if exact and state.get("grid", {}).get("shape") == list(self.mesh):
            self._choices, self._must_restore_choices = dict(state["grid"]["choices"]), True

    def lead(self, call: Callable[[], Any], shared: Callable[[Any], Any], data: Any = None) -> Any:
        if self._is_leading:  # from a callback
            return call()
        joined = launcher.joined(self.launch, self._device) if self.launch else None
        if joined and self.is_follower:
            return _follow(joined, data)
        if self._session and not (self._session.pool.is_whole or self._is_ahead):
            self._session = None  # nothing was lost with it
        self._is_leading = True
        try:
            result = call()
            self.synchronise()
        except BaseException as error:
            if joined and joined.is_whole:
                joined.let_return(Failure(error))
            raise
        finally:
            self._is_leading = False
            self.give_back_threads()
        if joined:
            joined.let_return(shared(result))
        return result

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
        self, request: StepRequest, parts: Sequence[Any], objective: Objective
    ) -> tuple[StateSync, list[Entry]]:
        """All that may refuse a step before any rank is asked."""
        if self._state_sync is None or isinstance(self.plan.pipeline, int):
            self._settle(objective, remote_batches.made_real(parts[0]))
        state_sync = self._look_for_changes()
        entries = (
            self._find_splits(request, parts, objective, state_sync) if self.plan.stages > 1 else []
        )
        if not entries and id(objective) not in self._pickled:
            if request.trains:
                state_sync.refuse_tensor_hooks()
            self._pickled[id(objective)] = state_sync.pickled_objective(objective)
        self._place(state_sync, entries)
        return state_sync, entries

    def _ready_for(
        self,
        request: StepRequest,
        objective: Objective,
        state_sync: StateSync,
        entries: list[Entry],
    ) -> Session:
        session = self._up_to_date(state_sync)
        if entries:
            session.send_programs(entries, self._splits.keys() | {e.key for e in entries})
        else:
            session.send_objective(request.kind, objective, self._pickled[id(objective)])
        if request.trains and self.optimizer is not None:
            self._is_ahead = True
            torch_private.note_optimizer_step(self.optimizer)  # a copy of it may make the step
        return session

    def _step(self, parts: Sequence[Any], objective: Objective, kind: str) -> Report:
        request = self._common_request(parts, objective, kind)
        state_sync, entries = self._prepare(request, parts, objective)
        theirs = dispatch.divide(request, parts, entries, self.mesh, self.plan)
        try:
            with self._minding_the_pool():
                session = self._ready_for(request, objective, state_sync, entries)
                self._expected = {}
                replies = session.step(theirs)
        except IndexOutOfRange:
            self._look_for_error(parts, objective)
            raise bad_index() from None
        self._choices = {rank: reply.choices for rank, reply in replies.items() if rank}
        if not request.trains and any(entry.split.changed for entry in entries):
            self._is_ahead = True
            self.synchronise()
        return dispatch.join(replies, request, entries)

    def _common_request(self, parts: Sequence[Any], objective: Objective, kind: str) -> StepRequest:
        denominators: dict[str, float] = {}
        for part in parts:
            add_numbers(
                denominators, objective.denominators(objective.for_counting(part, self._moved))
            )
        groups = self.optimizer.param_groups if self.optimizer and kind == TRAINING else []
        return StepRequest(
            kind,
            len(parts),
            denominators,
            self.scale.value if kind == TRAINING and self.scale.is_used else None,
            (self.progress.batches_trained, self.progress.batches_inferred),
            [
                {k: v for k, v in group.items() if k not in ("params", "param_names")}
                for group in groups
            ],
            self._expected,
            self.kernels.choices,
        )

    def _whole_step(self) -> Step:
        if self._whole is None:
            self._whole = Step(self.module, self.optimizer, self.plan, self.kernels, self.progress)
        return self._whole

    def _moved(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, remote_batches.Remote):
            return tensor.on(self.plan.device)
        return uploaded(tensor, self.plan.device)

    def _on_device(self, batch: Any) -> Any:
        return batch if self.plan.device.type == "cpu" else trees.map_tensors(self._moved, batch)

    def _look_for_changes(self) -> StateSync:
        if self._state_sync is None or not self._has_looked:
            state_sync = StateSync(self._whole_step().tensors, self.optimizer, self.plan)
            if self._state_sync is None or state_sync.signature != self._state_sync.signature:
                self.synchronise()
                self._state_sync = state_sync
                self._splits.clear()
            self._pickled, self._has_looked = {}, True
        return self._state_sync

    def _find_splits(
        self,
        request: StepRequest,
        parts: Sequence[Any],
        objective: Objective,
        state_sync: StateSync,
    ) -> list[Entry]:
        whole, trained = self._whole_step(), None
        if request.trains and whole.updater is not None:
            trained = [state_sync.indices[id(weight)] for weight in whole.updater.weights]
            if max(trained, default=0) >= len(whole.tensors.parameters):
                raise ValueError(
                    "pipeline: the optimizer holds a tensor that is not a parameter of the module, "
                    "so it belongs to no stage. Make it an attribute of the module."
                )
        number = torch.zeros((), dtype=torch.float64, device=self.plan.device)
        numbers = (
            dict.fromkeys(request.denominators, number),
            None if request.scale is None else number,
        )
        entries, find = [], self._splits.finder(objective, whole.tensors, self.plan, trained)
        for part in parts:
            try:
                entries.append(find((part, *numbers), self._on_device))
            except Unsplittable:
                self._look_for_error([part], objective)
                raise
        return entries

    def _settle(self, objective: Objective, part: Any) -> None:
        """Makes lazy layers and balances the stages, for a model that `fit` has not prepared."""
        alone = dataclasses.replace(self.plan, replicas=1, micro_batch_size=trees.count_rows(part))
        lazy_layers.materialise(objective, lambda each: each.score(self._on_device(part)))
        if isinstance(self.plan.pipeline, int):
            names = balanced_stages(objective, alone, part, self.kernels)
            self.plan = dataclasses.replace(self.plan, pipeline=names)
        self.refresh()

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
            torch.set_num_threads(max(self._threads // mesh.size, 1))
        if must_hand_out:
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
        plan = dataclasses.replace(self.plan, replicas=1, jit_compile=False)
        safely = contextlib.nullcontext() if plan.device.type == "cpu" else ClampedIndices()
        try:
            with disposable(objective) as copies, safely:
                alone = LocalRunner(copies.of(self.module), copies.of(objective), None, plan)
                alone.infer(remote_batches.made_real(parts))
        except Exception as error:
            raise error from None


def _follow(ranks: launcher.WorkerPool, data: Any) -> Any:
    from ipukeras.compiler_core.distributed.worker import serve

    with contextlib.ExitStack() as stack:
        # torchrun passes signals to every rank, and rank 0 needs the others to make its backup.
        for number in (signal.SIGINT, signal.SIGTERM):
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        stack.enter_context(namespaces.swapped())
        stack.enter_context(lockstep.script.offering(data))
        outcome = serve(ranks.groups)
    if isinstance(outcome, Failure):
        raise outcome.raised_by("rank 0")
    return outcome
