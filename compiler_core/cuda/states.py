"""The states of the user's Python that graphs are true to, and whether a new one would pay."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ipukeras.compiler_core.cuda.graph import Graph
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit import cost
from ipukeras.compiler_core.jit.capture import refuse_hooks
from ipukeras.compiler_core.jit.guards import Guards, describe
from ipukeras.compiler_core.jit.policy import MOST_STATES
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.step import Step
from ipukeras.compiler_core.utils import cuda_private, torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError, FirstStepDiffers, Unreadable

MOST_GRAPHS = 256  # for one state
_MOST_COUNTED = 4096  # shapes
_LEAST_REPLAYS = 16  # that make a capture worth its time
_FREE_READINGS = 2  # that need not have been repaid before the next
_TRIAL_CALLS = 2
_VALUES = (type(None), int, float, str, torch.dtype, torch.device)

Signature = tuple[Any, ...]


def _settings() -> tuple[Any, ...]:
    """Those that choose a kernel, and that TorchDynamo does not guard."""
    cudnn: Any = torch.backends.cudnn
    cuda = torch.backends.cuda
    return (
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        *(cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cuda.matmul.fp32_precision),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        cuda.math_sdp_enabled(),
    )


def _is_plain(tensor: Tensor) -> bool:
    """Returns whether it is one block of memory, which has an address and can be written to."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_inference()
    return torch_private.is_plain(tensor) and tensor.layout is torch.strided and not is_special


def _require_plain(tensors: Sequence[Tensor]) -> None:
    if not all(map(_is_plain, tensors)):
        raise CompileError("it has a tensor that is sparse, quantised, or from inference mode")


def _holds_only_values(structure: trees.Structure) -> bool:
    kind, _, children = structure
    if kind is None:
        return isinstance(children, _VALUES)
    return kind is Tensor or all(map(_holds_only_values, children))


def signature_of(tensors: Sequence[Tensor], structure: trees.Structure) -> Signature | None:
    """Returns what a graph assumes of its arguments, or None if none could take them."""
    if any(each.requires_grad or not _is_plain(each) for each in tensors):
        return None
    if not _holds_only_values(structure):  # an object may change, or keep a whole batch alive
        return None
    shapes = tuple([each.shape for each in tensors])
    return shapes, structure, *[(each.stride(), each.dtype) for each in tensors], _settings()


def _refuse_kept_history(tensors: ModuleTensors) -> None:
    """Autograd would lead a capture to another stream, or to hooks that a replay would skip."""
    for name, weight in zip(tensors.parameter_names, tensors.parameters, strict=True):
        if weight.requires_grad:
            # A weight's node lives only while something else holds it.
            get_gradient_edge(weight).node.metadata["ipukeras"] = True  # type: ignore[index]
            if get_gradient_edge(weight).node.metadata.pop("ipukeras", False):  # type: ignore[attr-defined]
                raise CompileError(
                    f"a tensor that was computed from {name} is still alive. Delete it, or "
                    "compute it under torch.no_grad()"
                )


@dataclasses.dataclass
class Record:
    """One shape of batch, in one state."""

    graph: Graph | None = None
    patience: float = 0  # eager passes before a capture
    passes: int = 0

    def put_off(self) -> None:
        self.graph, self.passes, self.patience = None, 0, 4 * self.patience + 2

    def graph_for(self, known: Sequence[Tensor]) -> Graph | None:
        """Returns the graph if it is still good. One that was hardly used puts off the next."""
        graph = self.graph
        if graph and (graph.is_released or graph.addresses != list(map(Tensor.data_ptr, known))):
            self.put_off()
            self.patience = self.patience if graph.replays < _LEAST_REPLAYS else 0
        return self.graph

    def is_due(self) -> bool:
        """Counts a pass that has no graph, and returns whether to capture it."""
        self.passes += 1
        return self.passes > self.patience


class State:
    """One reading of the user's Python, which may hold for many shapes."""

    def __init__(self, guards: Guards, details: Any) -> None:
        self.guards, self.details = guards, details
        # None stands for a shape that takes another path.
        self._records: dict[Signature, Record | None] = {}

    def record_of(self, signature: Signature, arguments: Any) -> Record | None:
        """Call it only while the guards hold."""
        if signature not in self._records and len(self._records) < MOST_GRAPHS:
            self._records[signature] = Record() if self.guards.hold_for(arguments) else None
        return self._records.get(signature)

    @property
    def is_full(self) -> bool:
        return len(self._records) >= MOST_GRAPHS


class Use:
    """One objective in one kind of step. Only counts decide, as in the compiled tier."""

    def __init__(self) -> None:
        self.states: list[State] = []  # the newest first
        self.captures = self.failures = 0
        self.is_refused = False  # for the work at hand
        self.is_hopeless = False  # too many of its captures have failed
        self._calls = 0
        self._shapes: collections.Counter[Signature] = collections.Counter()
        # In seconds: an eager pass on the host, what a replay saves, and a reading of the guards.
        self._host = self._gain = self._price = 0.0
        self._debt = 0.0  # of the readings that replays have yet to repay
        self._described: tuple[Any, Any] = None, None

    def meet(self, signature: Signature) -> bool:
        """Counts a pass, and returns whether its shape has been met before."""
        self._calls += 1
        self._debt = max(self._debt - self._gain / 20, 0)  # so that a long run may try again
        if len(self._shapes) >= _MOST_COUNTED:
            self._shapes.clear()
        self._shapes[signature] += 1
        return self._shapes[signature] > 1

    def note_replay(self) -> None:
        self._debt -= self._gain

    @property
    def needs_counting(self) -> bool:
        return not self._host and self._calls >= _TRIAL_CALLS

    def learn(self, work: cost.Work, step: Step) -> None:
        self._host, self._gain = work.on_host(), work.saved_by_replay(step.context.has_halves)
        self._price = cost.seconds_to_guard(sum(1 for _ in step.tensors.module.modules()))

    def _ahead(self, announced: int) -> int:
        """Many short calls add up, so at least as many are expected as there have been."""
        return max(announced, self._calls)

    def repays_reading(self, announced: int) -> bool:
        if self.is_refused or self.is_hopeless or self._debt > _FREE_READINGS * self._price:
            return False
        return self._ahead(announced) * self._gain > self._price + self._debt

    def repays_capture(self, signature: Signature, announced: int) -> bool:
        replays = self._ahead(announced) * self._shapes[signature] / self._calls
        price = cost.seconds_to_record(self._host)
        return not self.is_hopeless and replays * self._gain > price

    def _details(self, step: Step) -> Any:
        if self._described[0] is not step.tensors:
            weights = list(map(id, step.updater.weights if step.updater else ()))
            plan = dataclasses.replace(step.plan, seed=None)
            self._described = step.tensors, (plan, weights, describe(step.tensors))
        return self._described[1]

    def find(self, step: Step, signature: Signature, arguments: Any) -> State | None:
        for state in self.states:
            holds = state.details == self._details(step) and state.guards.hold()
            if holds and (state.record_of(signature, arguments) or state.is_full):
                return state
        return None

    def _varying_axes(self, arguments: Any) -> list[set[int]]:
        """Returns, for each tensor, its rows' axis and any other that has had several sizes."""
        tensors, structure = trees.flatten(arguments)
        axes = [{0} if each.ndim else set() for each in tensors]
        for shapes, its_structure, *_ in self._shapes:
            pairs = zip(tensors, shapes, axes, strict=True) if its_structure == structure else ()
            for tensor, shape, found in pairs:
                sizes = enumerate(zip(tensor.shape, shape, strict=False))
                found.update(axis for axis, (ours, theirs) in sizes if ours != theirs)
        return axes

    def read(self, step: Step, objective: Objective, trains: bool, arguments: Any) -> State | None:
        """Raises `CompileError` if no graph could be true to the pass."""
        self.is_refused = True
        if reason := cuda_private.obstacle():
            raise CompileError(reason)
        refuse_hooks(step.tensors)
        if any(map(torch_private.is_compiled, step.tensors.module.modules())):
            raise CompileError("it is compiled already")
        _require_plain([*step.tensors.parameters, *step.tensors.buffers])
        if trains:
            _refuse_kept_history(step.tensors)
        self._debt += self._price
        given = objective, step.context, trains, arguments
        try:
            with torch_private.expecting_moved_names(), torch_private.tracing_alone():
                try:
                    guards = Guards(*given, self._varying_axes(arguments))
                except Unreadable:  # some code can be followed only with its sizes known
                    guards = Guards(*given, [set() for _ in trees.flatten(arguments)[0]])
                _require_plain(guards.other_tensors())
                if not guards.hold():
                    raise Unreadable(f"{guards.failure()} is never the same twice")
        except FirstStepDiffers:
            self.is_refused = False
            return None
        self.is_refused = False
        self.states = [State(guards, self._details(step)), *self.states[: MOST_STATES - 1]]
        return self.states[0]
