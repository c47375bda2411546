"""Decides, for each pass, whether it runs eagerly, is captured or is replayed."""

import collections
import contextlib
import dataclasses
import math
import time
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.cuda import recording
from ipukeras.compiler_core.cuda.graph import Pass
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.pool import GraphPool, has_room_for_pool
from ipukeras.compiler_core.cuda.states import Record, State, Use, signature_of
from ipukeras.compiler_core.jit import cost
from ipukeras.compiler_core.jit.guards import Guards
from ipukeras.compiler_core.jit.policy import JitPolicy
from ipukeras.compiler_core.step import TRAINING
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.log import say

_SMALL_POOL = 2**26  # bytes. Such a pool is kept between calls
_MOST_FAILURES = 3  # of shapes, beyond those that have a graph


@dataclasses.dataclass
class _Memory:
    """What the runners of one module have in common, such as the two of a GAN."""

    pool: GraphPool | None = None
    lends: bool = True  # until an eager pass has kept a tensor there
    has_run_out: bool = False


_memories: "weakref.WeakValueDictionary[Any, _Memory]" = weakref.WeakValueDictionary()


def _is_ordinary_call() -> bool:
    """A graph would skip the caller's modes, and keep the casts that an outer autocast caches."""
    is_special = torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cuda")
    return not (is_special or torch.is_anomaly_enabled() or torch_private.has_dispatch_mode())


class Replayer:
    """Runs the passes of one runner. What a pass returns is valid until the module's next one."""

    def __init__(self, module: nn.Module, device: torch.device, policy: JitPolicy) -> None:
        self._policy, self._memory = policy, _memories.setdefault((id(module), device), _Memory())
        self._uses: dict[Any, Use] = collections.defaultdict(Use)
        self._said: set[str] = set()

    @property
    def pool(self) -> GraphPool | None:
        pool = self._memory.pool
        return pool if pool and pool.is_open else None

    @property
    def needs_buffers_in_place(self) -> bool:
        return self.pool is not None or any(use.states for use in self._uses.values())

    def reconsider(self, kind: str) -> None:
        """Gives passes that were refused another chance, since new work is beginning."""
        for (its_kind, *_), use in self._uses.items():
            use.is_refused &= its_kind != kind

    def release(self, even_if_small: bool = False) -> None:
        """Gives the graphs' memory back."""
        if (pool := self.pool) and (even_if_small or pool.nbytes > _SMALL_POOL):
            pool.close()

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def run(self, given: Pass) -> Outcome:
        step, objective, kind = given[:3]
        self._policy.calls[kind] = self._policy.calls.get(kind, 0) + 1
        if (pool := self.pool) and not pool.is_free():
            self._memory.lends = False
            pool.close()
        is_wanted = step.plan.jit_compile and not objective.is_rehearsed and _is_ordinary_call()
        is_wanted = is_wanted and not self._memory.has_run_out
        tensors, structure = trees.flatten(given.arguments)
        if not is_wanted or (signature := signature_of(tensors, structure)) is None:
            return self.run_eagerly(given)
        use = self._uses[kind, objective, bool(given.held)]
        has_recurred = use.meet(signature)
        if use.needs_counting:
            with cost.counted(step.tensors.module, kind == TRAINING) as work:
                outcome = self.run_eagerly(given, has_recurred)
            use.learn(work, step)
            return outcome
        ahead = self._policy.calls_left(kind)
        state = use.find(step, signature, given.arguments) or self._read(use, given, ahead)
        if state is None or (record := state.record_of(signature, given.arguments)) is None:
            return self.run_eagerly(given, has_recurred)
        known = [*step.tensors.parameters, *step.tensors.buffers, *given.held]
        known += state.guards.other_tensors()
        if graph := record.graph_for(known):
            use.note_replay()
            with given.drawing():
                return graph(tensors)
        if record.is_due() and has_recurred and use.repays_capture(signature, ahead):
            return self._capture(use, record, given, known, state.guards)
        return self.run_eagerly(given, has_recurred)

    def run_eagerly(self, given: Pass, has_recurred: bool | None = None) -> Outcome:
        """`has_recurred` says whether the shape has been met before, if that is known."""
        # cuDNN's search for a new shape's kernels takes much memory, which the pool would keep.
        may_search = torch.backends.cudnn.benchmark and not has_recurred
        pool = self.pool if self._memory.lends and not may_search else None
        if pool is not None and has_recurred is False:
            if outcome := self._try_in_pool(pool, given):
                return outcome
            pool = None
        with given.drawing(), pool.lending() if pool else contextlib.nullcontext():
            return given.function(given.arguments)

    def _try_in_pool(self, pool: GraphPool, given: Pass) -> Outcome | None:
        """The allocator frees nothing for a pass in the pool, so that may fail needlessly."""
        rewind, inputs = given.bookmark(given.step.tensors.parameters), given.inputs()
        versions = list(map(torch_private.tensor_version, inputs))
        try:
            with given.drawing(), pool.lending():
                return given.function(given.arguments)
        except torch.OutOfMemoryError:
            if versions != list(map(torch_private.tensor_version, inputs)):
                raise
        rewind()
        self._memory.has_run_out = True
        pool.close()
        self._say("the steps go on eagerly, without CUDA graphs: the GPU has run out of memory")
        return None

    def _read(self, use: Use, given: Pass, ahead: int) -> State | None:
        if not use.repays_reading(ahead):
            return None
        began = time.perf_counter()
        try:
            state = use.read(given.step, given.objective, given.kind == TRAINING, given.arguments)
        except CompileError as error:
            self._say(f"the {given.kind} step stays eager: {error}")
            return None
        finally:
            self._policy.seconds_compiling += time.perf_counter() - began
        given.step.keeps_buffers = True
        return state

    def _capture(
        self, use: Use, record: Record, given: Pass, known: list[Tensor], guards: Guards
    ) -> Outcome:
        if self.pool is None and not has_room_for_pool(given.step.plan.device):
            record.put_off()
            return self.run_eagerly(given)
        pool = self._memory.pool = self.pool or GraphPool(given.step.plan.device)
        outcome, record.graph, refusal = recording.record(pool, given, known, guards)
        if record.graph is not None:
            use.captures += 1
            self._say(f"replaying the {given.kind} step as a CUDA graph")
            return outcome
        if refusal is None:
            record.put_off()
        else:
            record.patience, use.failures = math.inf, use.failures + 1
            use.is_hopeless = use.failures >= use.captures + _MOST_FAILURES
            self._say(f"the {given.kind} step goes on eagerly, without a CUDA graph: {refusal}")
        if not pool.graphs:
            pool.close()
        return outcome
