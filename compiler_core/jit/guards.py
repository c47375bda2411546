"""Whether the user's Python would still do what it did when the step was traced.

TorchDynamo interprets the forward pass and the loss, and gives a condition for all that they read.
"""

import copy
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.introspection import reach, rng
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.capture import Captured, Function, capture, refuse_hooks
from ipukeras.compiler_core.micro_batch import StepContext
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.utils import dynamo, torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError, FirstStepDiffers, Unreadable

_PLACE = re.compile(r"[LG]\['\w+'\](?:\.\w+|\[[^\]]*\])*")
_SPELLINGS = (
    (r"\.(?:_modules|_parameters|_buffers|__dict__)\['([^']*)'\]", r".\1"),
    (r"^L\['objective'\]\.(?:module\.?)?", ""),
    (r"^heads\[\d+\](?:\[1\]|\.loss)(?:\.function|\.module)?", "loss"),
    (r"^G\['__import_\w+'\]\.", ""),
    (r"\.__closure__\[\d+\](?:\.cell_contents)?", "'s closure"),
)


def _forward(objective: Objective, plan: Plan, trains: bool, batch: Any, denominators: Any) -> Any:
    is_half = plan.compute_dtype in HALF_TYPES
    casting = torch.autocast(plan.device.type, plan.compute_dtype if is_half else None, is_half)
    with torch.set_grad_enabled(trains), casting:
        return objective.users_code(batch, denominators), torch.zeros(())


def _readable(python: str) -> str:
    found = _PLACE.search(python)
    name = found[0] if found else "a setting of torch"
    for pattern, replacement in _SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name or "the module"


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return type(value), value


def _is_same(first: Any, second: Any) -> bool:
    ours, theirs = trees.flatten(first)[0], trees.flatten(second)[0]
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _stored(owner: Any, write: dynamo.Write) -> Any:
    if write.name is not None:
        return getattr(owner, write.name, dynamo.UNKNOWN)
    return reach.members_of(owner) if isinstance(owner, reach.CONTAINERS) else dynamo.UNKNOWN


def _is_data(tree: Any) -> bool:
    """Whether it holds only values, which mean the same to a module as to its copy."""
    leaves: list[Any] = []
    trees.map_leaves(leaves.append, tree)
    kinds = (str, int, float, type(None), torch.dtype, torch.device)
    return all(isinstance(v, kinds) or (type(v) is Tensor and not v.requires_grad) for v in leaves)


class Guards:
    """Raises `CompileError` for Python that has effects of its own, or that cannot be followed."""

    def __init__(
        self,
        objective: Objective,
        context: StepContext,
        trains: bool,
        arguments: Any,
        axes: Sequence[set[int]] | None = None,
    ) -> None:
        """`axes` are, for each tensor of `arguments`, those whose sizes `hold_for` may vary."""
        self._context, self._axes = context, axes
        plan = context.plan
        if context.widens_weights:  # Dynamo reads without that, and autocast makes the types agree
            plan = dataclasses.replace(plan, precision="mixed_bfloat16")
        self._given = (objective, plan, trains, arguments[0], arguments[1])
        self._read()
        if self._changes():
            self._fill_caches()
        if self._reading.draws:
            raise CompileError("it draws random numbers from Python or NumPy")
        del self._given
        reading = self._reading
        # Storing the constant that is there is no change, for as long as it is there.
        stored = [f"{each.place}.{each.name}" for each in reading.writes if self._is_idle(each)]
        self._places = [*reading.arrays, *stored]
        self._values = self._fetcher(self._places)
        self._expected = list(map(_comparable, self._values()))
        self._others = self._fetcher(reading.tensors)
        self._were = self._others()
        contents = sorted(reading.constants), self._expected
        self.digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def _fetcher(self, places: Iterable[str]) -> Callable[[], list[Any]]:
        return eval(f"lambda: [{', '.join(places)}]", self._reading.scope)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A compiled program is given contiguous tensors, and a CUDA graph the batch's own."""
        layout = torch.contiguous_format if self._axes is None else torch.preserve_format
        return (torch.empty_like if tensor.ndim else torch.zeros_like)(tensor, memory_format=layout)

    def _read(self) -> None:
        *fixed, batch, denominators = self._given
        inputs, structure = trees.flatten((batch, denominators))
        stand_ins, tensors = list(map(self._stand_in, inputs)), self._context.tensors
        varying = list(zip(stand_ins, self._axes or (), strict=False))
        pinned = set(map(id, [*tensors.parameters, *tensors.buffers, *stand_ins[len(varying) :]]))
        arguments = (*fixed, *trees.unflatten(iter(stand_ins), structure))
        with rng.preserved([]):
            self._reading = dynamo.read(_forward, arguments, pinned, varying)
        for tensor in stand_ins:  # the guards keep them, and read the values only of scalars
            if tensor.ndim:
                tensor.untyped_storage().resize_(0)

    def _owner(self, write: dynamo.Write) -> Any:
        try:
            return eval(write.place, self._reading.scope)
        except Exception:
            raise CompileError(f"the forward pass changes {_readable(write.place)}") from None

    def _is_idle(self, write: dynamo.Write) -> bool:
        if write.name is None or write.constant is dynamo.UNKNOWN:
            return False
        present = getattr(self._owner(write), write.name, dynamo.UNKNOWN)
        return type(present) is type(write.constant) and present == write.constant

    def _changes(self) -> list[dynamo.Write]:
        """A trace turns `self.buffer = value` into a change in place, so that is none."""
        slots = self._context.tensors.buffer_slots
        tables = {id(slot.table) for slot in slots}
        tables.update(id(torch_private.unsaved_buffer_names(slot.owner)) for slot in slots)
        writes = (each for each in self._reading.writes if not self._is_idle(each))
        return [each for each in writes if id(self._owner(each)) not in tables]

    def _fill_caches(self) -> None:
        """Gives the module what it stores in its first pass only, as a copy of it shows.

        An eager step would serve, but a resumed run must not have one where the first run had none.
        """
        changes = self._changes()
        name = _readable(".".join(filter(None, changes[0][:2])))
        owners = list(map(self._owner, changes))
        with disposable(self._given[0], self._context) as copies:
            twin = copy.copy(self)
            twin._context, twin._given = copies.of(self._context), copies.of(self._given)
            first = twin._pass()
            twin._read()
            if twin._changes():
                raise CompileError(f"the forward pass changes {name}")
            stored = list(map(_stored, map(copies.of, owners), changes))
            if not (_is_same(first, twin._pass()) and _is_data(stored)):
                raise FirstStepDiffers(f"its first forward pass changes {name}")
        for owner, change, value in zip(owners, changes, stored, strict=True):
            if change.name is None:
                reach.set_members(owner, value)
            else:
                setattr(owner, change.name, value)
        self._read()
        if self._changes():
            raise FirstStepDiffers(f"its first forward pass changes {name}")

    def _pass(self) -> Any:
        """Returns the results and the buffers of a pass, of which only Python's effects remain."""
        tensors, given = self._context.tensors, self._given
        buffers = tensors.copy_buffers()
        try:
            with rng.preserved([]), rng.seeded(0, given[1].device), self._context.around(given[0]):
                result = _forward(*given[:3], *trees.map_tensors(torch.clone, given[3:]))
            after = [buffer.clone() for buffer in tensors.module.buffers()]
            return trees.map_tensors(Tensor.detach, result), after
        finally:
            tensors.set_buffers(buffers)

    def hold(self) -> bool:
        if not self._reading.holds() or torch_private.has_global_hooks():
            return False
        return not self._places or list(map(_comparable, self._values())) == self._expected

    def hold_for(self, arguments: Any) -> bool:
        """Returns whether the Python would take the same path for arguments of these sizes."""
        batch, denominators = trees.map_tensors(self._stand_in, arguments[:2])
        return self._reading.holds(batch=batch, denominators=denominators)

    def other_tensors(self) -> list[Tensor]:
        """Returns those that the pass reads, besides the module's own and its arguments."""
        return self._others()

    def failure(self) -> str:
        """What has changed."""
        conditions = [] if self._reading.holds() else self._reading.failures()
        return _readable((conditions or self._places or [""])[0])

    def follower(self, constants: list[Tensor]) -> Callable[[], list[Tensor]]:
        """A function that gives, for each tensor that a trace met, the one now in its place."""
        places = {id(tensor): at for at, tensor in enumerate(self._were)}
        if not any(id(constant) in places for constant in constants):
            return lambda: constants

        def current() -> list[Tensor]:
            others = self._others()
            return [others[places[id(c)]] if id(c) in places else c for c in constants]

        return current


def guarded(
    function: Function,
    objective: Objective,
    context: StepContext,
    held: list[Tensor],
    arguments: Any,
    trains: bool,
    moves: bool = False,
) -> tuple[Captured, Guards]:
    """A capture with its guards. `arguments` begin with the batch and its denominators.

    Where both fail, the capture's reason is the plainer one.
    """
    refuse_hooks(context.tensors)
    trace = functools.partial(capture, function, objective, context, held, arguments, moves)
    with torch_private.tracing_alone():  # another thread's trace would upset the guards
        try:
            guards = Guards(objective, context, trains, arguments)
        except Unreadable:
            trace()
            raise
        captured = trace()
        if not guards.hold():  # they would ask for a new trace at every step
            raise Unreadable(f"{guards.failure()} is never the same twice")
    return captured, guards


def describe(tensors: ModuleTensors) -> list[Any]:
    """What a program assumes of the module's tensors, read by the forward pass or not."""
    return [
        (id(t), t.shape, t.dtype, t.device, t.requires_grad, torch_private.has_hooks(t))
        + (t.stride() if t.layout is torch.strided else ())
        for t in (*tensors.parameters, *tensors.buffers)
    ]
