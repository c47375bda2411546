"""Decides, for each pass, whether it runs eagerly, is captured or is replayed."""

import collections
import contextlib
import dataclasses
import math
import time
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.cuda import comparison
from ipukeras.compiler_core.cuda.graph import Function, Graph
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.pool import GraphPool
from ipukeras.compiler_core.cuda.states import Record, State, Use, signature_of
from ipukeras.compiler_core.jit import cost
from ipukeras.compiler_core.jit.policy import JitPolicy
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.step import TRAINING, Step
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.log import logger, say

_SMALL_POOL = 2**26  # bytes. Such a pool is kept between calls
_MOST_FAILURES = 3  # of shapes, beyond those that have a graph


class Pass(NamedTuple):
    """`function(arguments)` makes a pass of `objective`. It also reads or changes `held`."""

    step: Step
    objective: Objective
    kind: str
    function: Function
    arguments: Any
    seed: int | None
    held: tuple[Tensor, ...] = ()

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return self.step.drawing(self.objective, self.kind, self.seed)


@dataclasses.dataclass
class _Memory:
    """What the runners of one module have in common, such as the two of a GAN."""

    pool: GraphPool | None = None
    lends: bool = True  # until an eager pass has kept a tensor there


_memories: "weakref.WeakKeyDictionary[nn.Module, _Memory]" = weakref.WeakKeyDictionary()


def _is_ordinary_call() -> bool:
    """A graph would skip the caller's modes, and keep the casts that an outer autocast caches."""
    is_special = torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cuda")
    return not (is_special or torch.is_anomaly_enabled() or torch_private.has_dispatch_mode())


class Replayer:
    """Runs the passes of one runner. What a pass returns is valid until the module's next one."""

    def __init__(self, module: nn.Module, policy: JitPolicy) -> None:
        self._policy, self._memory = policy, _memories.setdefault(module, _Memory())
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
        tensors, structure = trees.flatten(given.arguments)
        if not is_wanted or (signature := signature_of(tensors, structure)) is None:
            return self.run_eagerly(given)
        use = self._uses[kind, objective, bool(given.held)]
        use.meet(signature)
        if use.needs_counting:
            with cost.counted(step.tensors.module, kind == TRAINING) as work:
                outcome = self.run_eagerly(given)
            use.learn(work, step)
            return outcome
        ahead = self._policy.calls_left(kind)
        state = use.find(step, signature, given.arguments) or self._read(use, given, ahead)
        if state is None or (record := state.record_of(signature, given.arguments)) is None:
            return self.run_eagerly(given)
        known = [*step.tensors.parameters, *step.tensors.buffers, *given.held]
        known += state.guards.other_tensors()
        if graph := record.graph_for(known):
            use.note_replay()
            with given.drawing():
                return graph(tensors)
        if record.is_due() and use.repays_capture(signature, ahead):
            return self._capture(use, record, given, known)
        return self.run_eagerly(given)

    def run_eagerly(self, given: Pass) -> Outcome:
        pool = self.pool if self._memory.lends else None
        with given.drawing(), pool.lending() if pool else contextlib.nullcontext():
            return given.function(given.arguments)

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

    def _capture(self, use: Use, record: Record, given: Pass, known: list[Tensor]) -> Outcome:
        """Makes the pass eagerly, and keeps a graph whose first replay gives the same."""
        graph, replayed, reason = self._rehearsed(given, known)
        if graph is None and (pool := self.pool) and not (pool.graphs and pool.is_free()):
            pool.close()
        outcome = self.run_eagerly(given)
        if graph is not None:
            eager = comparison.fingerprint(outcome, graph.written)
            if not comparison.agree(replayed, eager, given.step.context.has_halves):
                reason = "its replay differs from the eager pass"
            elif not all(each.isfinite().all() for each in eager.numbers):
                record.put_off()  # two passes that overflow agree, whatever they do
                return outcome
        if reason is None:
            record.graph = graph
            use.captures += 1
            self._say(f"replaying the {given.kind} step as a CUDA graph")
            return outcome
        record.patience, use.failures = math.inf, use.failures + 1
        use.is_hopeless = use.failures >= use.captures + _MOST_FAILURES
        self._say(f"the {given.kind} step goes on eagerly, without a CUDA graph: {reason}")
        return outcome

    def _rehearsed(self, given: Pass, known: list[Tensor]) -> tuple[Graph | None, Any, str | None]:
        """Returns a new graph and what its replay gives, or else why there is none."""
        step, device = given.step, given.step.plan.device
        try:
            # Watching would wait for values. The eager pass that follows does it.
            unwatched = assigned(given.objective, is_watching=False)
            with torch_private.expecting_moved_names(), given.drawing(), unwatched:
                pool = self._memory.pool = self.pool or GraphPool(device)
                graph = Graph(pool, given.function, given.arguments, known, step.tensors)
                # The user's own code, between updates, cannot borrow the pool.
                if pool.nbytes > torch.cuda.mem_get_info(device)[0]:
                    pool.close()
                    return None, None, "it would keep too much of the GPU's memory to itself"
                return graph, graph.rehearse(trees.flatten(given.arguments)[0]), None
        except Exception as error:
            logger.debug("the capture failed", exc_info=True)
            return None, None, _first_cause(error)


def _first_cause(error: BaseException) -> str:
    """CUDA's error at the end of a spoilt capture says only that there was an earlier one."""
    while error.__context__ is not None and not isinstance(error, CompileError):
        error = error.__context__
    return (str(error).strip() or type(error).__name__).splitlines()[0]
