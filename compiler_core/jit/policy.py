"""Decides, for each shape of batch, whether it runs eagerly or compiled.

Only counts decide, and a backup holds them all, so a run changes tier at the same update each time.
"""

import copy
import dataclasses
import hashlib
import re
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.jit import cost
from ipukeras.compiler_core.jit.build import Build, Program, obstacle
from ipukeras.compiler_core.kernels import builds, native
from ipukeras.compiler_core.step import TRAINING
from ipukeras.compiler_core.utils import allocator, openmp, torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError, FirstStepDiffers
from ipukeras.compiler_core.utils.log import say

MOST_SHAPES = 4  # compiled, for each kind of step
MOST_STATES = 8  # of the user's Python, for each shape
_FREE_CHANGES = 2  # after more, a state is taken to last only as long as the one before it did
_MOST_CAPTURES = 64  # for each shape, in one process
_MOST_RECORDS = 256
_TRIAL_CALLS = 4


@dataclasses.dataclass
class ShapeRecord:
    """One kind of step on one shape of batch. All but the last four fields go into a backup."""

    kind: str
    calls: int = 0
    tier: str = "open"  # "open", "compiled", "eager" (for the work at hand) or "never"
    rows: int = 0
    seconds: float = 0.0  # that an eager step is estimated to take; 0 until one has been counted
    states: list[str] = dataclasses.field(default_factory=list)  # digests of those captured
    graphs: list[str] = dataclasses.field(default_factory=list)  # of those built
    changed_at: int = 0  # the call that brought the newest state
    on_host: float = 0.0  # the part of `seconds` that Python and the dispatcher take
    description: str = ""
    captures: int = 0
    is_put_off: bool = False  # an accident stopped its build, so it is eager for the work at hand
    programs: list[Any] = dataclasses.field(default_factory=list)

    @property
    def needs_counting(self) -> bool:
        return not self.seconds and self.tier == "open" and self.calls >= _TRIAL_CALLS

    def gain(self, device: torch.device) -> float:
        return cost.gain(self.seconds, self.on_host, device)


_STORED = [field.name for field in dataclasses.fields(ShapeRecord)[:-4]]


def _name(signature: Any) -> str:
    """Without the modules of classes, which may move between releases."""
    text = re.sub(r"<class '[\w.]*\.", "", repr(signature))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class JitPolicy:
    def __init__(self, jit_compile: bool | str) -> None:
        self.jit_compile = jit_compile
        self.compilations: list[str] = []  # the cause of each
        self.seconds_compiling = 0.0
        self._by_signature: dict[Any, ShapeRecord] = {}
        self._by_name: dict[str, ShapeRecord] = {}
        self.calls: dict[str, int] = {}  # of each kind
        self._met: dict[str, int] = {}  # those of them whose shapes have been looked at
        self.eager_until: dict[str, int] = {}  # the call up to which no compilation could pay
        self._horizon: dict[str, int] = {}
        self._said: set[str] = set()

    def is_on(self, device: torch.device) -> bool:
        if self.jit_compile is not False and (reason := obstacle(device)):
            self._refuse("training", CompileError(reason))
            return False
        return self.jit_compile is not False

    def expect(self, kind: str, calls: int | None) -> None:
        """Announces how many more steps of `kind` are to come."""
        self._horizon.pop(kind, None)
        self.eager_until.pop(kind, None)
        if calls is not None:
            self._horizon[kind] = self.calls.get(kind, 0) + calls
        for shape in self._by_name.values():
            if shape.kind == kind:
                shape.tier = "open" if shape.tier == "eager" else shape.tier
                shape.is_put_off = False
        if kind == TRAINING:  # not for each prediction, which a failing build would hold up
            native.forget_accidents()

    def meet(
        self, kind: str, tensors: list[Tensor], structure: trees.Structure
    ) -> ShapeRecord | None:
        """Counts a call. None means that it runs eagerly, with no record kept."""
        self.calls[kind] = self.calls.get(kind, 0) + 1
        self._met[kind] = self._met.get(kind, 0) + 1
        signature = (kind, structure, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        try:
            shape = self._by_signature.get(signature)
        except TypeError:
            self._refuse(kind, CompileError("the batch holds objects that are not tensors"))
            return None
        if shape is None:
            if len(self._by_signature) >= _MOST_RECORDS:
                return None
            shape = self._by_name.setdefault(_name(signature), ShapeRecord(kind))
            self._by_signature[signature] = shape
            shape.rows = trees.count_rows(tensors) or 0
            sizes = ["x".join(map(str, tensor.shape)) for tensor in tensors if tensor.ndim]
            shape.description = ", ".join(sizes[:3])
        shape.calls += 1
        return shape

    def pass_over(self, kind: str) -> None:
        """Under "auto", leaves the next step of `kind` eager."""
        if self.jit_compile == "auto":
            self.eager_until[kind] = max(self.eager_until.get(kind, 0), self.calls.get(kind, 0) + 1)

    def count_more(self, shape: ShapeRecord, calls: int) -> None:
        self.calls[shape.kind] += calls
        self._met[shape.kind] += calls
        shape.calls += calls

    def calls_left(self, kind: str) -> int:
        """Returns how many of the announced calls are still to come."""
        return max(self._horizon.get(kind, 0) - self.calls.get(kind, 0), 0)

    def _calls_ahead(self, shape: ShapeRecord) -> float:
        """Where no one has said, as many as there have been."""
        done = self.calls[shape.kind]
        ahead = self._horizon.get(shape.kind, 0) - done
        return (ahead if ahead >= 0 else done) * shape.calls / self._met[shape.kind]

    def is_candidate(self, shape: ShapeRecord, layers: int, device: torch.device) -> bool:
        """Whether to capture. This is called at every step, so it must be quick."""
        if shape.is_put_off:
            return False
        is_open_ended = self.calls[shape.kind] > self._horizon.get(shape.kind, 0)
        if shape.tier == "eager" and is_open_ended and shape.calls.bit_count() == 1:
            shape.tier = "open"  # think again whenever the work has doubled
        if shape.tier != "open":
            return shape.tier == "compiled"
        if self.jit_compile is not True and shape.calls <= _TRIAL_CALLS:
            return False
        peers = [s for s in self._by_name.values() if (s.kind, s.tier) == (shape.kind, "compiled")]
        if len(peers) >= MOST_SHAPES:
            shape.tier = "never"
            return False
        if self.jit_compile is True:  # a short last batch is not worth a build of its own
            return all(shape.rows >= peer.rows or shape.calls > peer.calls for peer in peers)
        # A capture is wasted unless the build, which takes several times as long, is repaid too.
        gain, price = shape.gain(device), 6 * cost.seconds_to_capture(layers)
        done, horizon = self.calls[shape.kind], self._horizon.get(shape.kind, 0)
        is_usual = shape.seconds > 0 and 2 * shape.calls > self._met[shape.kind]
        ahead = done if is_open_ended else horizon - done
        if is_usual and not peers and ahead * gain <= price:
            self.eager_until[shape.kind] = done + ahead
        return self._calls_ahead(shape) * gain > price

    def _pays(self, shape: ShapeRecord, build: Build, state: str) -> bool:
        """Whether a build is in the cache must not matter."""
        calls = self._calls_ahead(shape)
        if state not in shape.states:
            if len(shape.states) > _FREE_CHANGES:
                calls = min(calls, shape.calls - shape.changed_at)
            shape.states.append(state)
            shape.changed_at = shape.calls
        if self.jit_compile is True or build.digest in shape.graphs:
            return True
        return calls * shape.gain(build.device) > cost.seconds_to_build(build.size)

    @openmp.keeping_denormals()  # the compiler's threads would inherit the mode, and keep it
    @torch_private.tracing_alone()
    @allocator.collecting_rarely()
    def compile(
        self, shape: ShapeRecord, cause: str, start: Callable[[], tuple[Build, str]]
    ) -> Program | None:
        """Captures, and builds if that pays. Raises only under `jit_compile=True`.

        `start` makes the capture, and gives a digest of the Python state that it holds for.
        """
        began = time.perf_counter()
        try:
            with torch_private.expecting_moved_names():
                build, state = start()
            pays, shape.captures = self._pays(shape, build, state), shape.captures + 1
            is_restless = len(shape.states) > MOST_STATES or shape.captures > _MOST_CAPTURES
            if is_restless or not pays:
                if shape.tier == "compiled":
                    say(f"the {shape.kind} step goes on eagerly: {cause}, too often or too late")
                shape.tier = "never" if is_restless else "eager"
                return None
            was_cached = build.is_cached
            if not was_cached:
                say(f"compiling the {shape.kind} step for {shape.description} ({cause}) ...")
            with torch_private.expecting_moved_names():
                program = build.finish()
        except FirstStepDiffers:
            return None
        except CompileError as error:
            self._refuse(shape.kind, error)
            shape.is_put_off = builds.is_accident(error)
            shape.tier = shape.tier if shape.is_put_off else "never"
            return None
        finally:
            seconds = time.perf_counter() - began
            self.seconds_compiling += seconds
        shape.tier = "compiled"
        shape.graphs += [] if build.digest in shape.graphs else [build.digest]
        self.compilations.append(cause)
        done = f"loaded the compiled {shape.kind} step ({cause})" if was_cached else "compiled"
        say(f"{done} in {seconds:.1f} s")
        return program

    def _refuse(self, kind: str, error: CompileError) -> None:
        if self.jit_compile is True:
            raise CompileError(
                f"jit_compile=True, but the {kind} step cannot be compiled: {error}. "
                "With jit_compile='auto' or False it runs eagerly."
            ) from error
        if str(error) not in self._said:
            self._said.add(str(error))
            say(f"the {kind} step stays eager: {error}")

    def state_dict(self) -> dict[str, Any]:
        shapes = {
            name: {field: copy.copy(getattr(shape, field)) for field in _STORED}
            for name, shape in self._by_name.items()
        }
        counts = {"calls": self.calls, "horizon": self._horizon, "eager_until": self.eager_until}
        return {"shapes": shapes, "met": dict(self._met), **copy.deepcopy(counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._by_signature = {}
        shapes = copy.deepcopy(state["shapes"])
        self._by_name = {name: ShapeRecord(**fields) for name, fields in shapes.items()}
        self.calls, self._horizon = dict(state["calls"]), dict(state["horizon"])
        self._met = dict(state.get("met", self.calls))
        self.eager_until = dict(state.get("eager_until", {}))
