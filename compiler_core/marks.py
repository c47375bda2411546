"""Stage and recomputation marks that a front end leaves in a module, and how to read them.

A mark on a submodule is a plain attribute, so it survives copying and pickling and adds no hook.
Marks made inside `forward` exist only while it runs, and reach whoever is in `listen`.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ipukeras.compiler_core.introspection.submodules import is_layer, outermost

_ATTRIBUTE = "_ipukeras_stage_mark"


@dataclasses.dataclass(frozen=True)
class StageMark:
    """The start of a block of the forward pass. Either field may be left open."""

    name: str | None = None
    device: int | None = None

    def begins_stage_after(self, last: "StageMark") -> bool:
        """Whether it names another device or, naming none, another block."""
        if self.device is not None:
            return self.device != last.device
        return self.name is None or self.name != last.name


class Listener:
    """Receives the marks of a forward pass, in order. Override what you need."""

    def enter_block(self, mark: StageMark) -> None:
        """A block begins: at a marked submodule, or inside a `forward`."""

    def leave_block(self) -> None:
        """A `with` block ends. Other blocks last until the next one begins."""

    def restart_numbering(self) -> None:
        """The next unnamed block is the first again."""

    def checkpoint(self) -> None:
        """A tensor is to be stored here, not recomputed."""


class _Current(threading.local):
    listeners: tuple[Listener, ...] = ()


_current = _Current()


def stage_mark(module: nn.Module) -> StageMark | None:
    return module.__dict__.get(_ATTRIBUTE)


def set_stage_mark(module: nn.Module, mark: StageMark | None) -> None:
    if mark is None:
        module.__dict__.pop(_ATTRIBUTE, None)
    else:
        module.__dict__[_ATTRIBUTE] = mark


def enter_block(mark: StageMark) -> None:
    for listener in _current.listeners:
        listener.enter_block(mark)


def leave_block() -> None:
    for listener in _current.listeners:
        listener.leave_block()


def restart_numbering() -> None:
    for listener in _current.listeners:
        listener.restart_numbering()


def checkpoint() -> None:
    for listener in _current.listeners:
        listener.checkpoint()


@contextlib.contextmanager
def listen(module: nn.Module, listener: Listener) -> Iterator[None]:
    """Sends `listener` the marks that this thread's calls of `module` meet, of both kinds."""
    with contextlib.ExitStack() as stack:
        for submodule in module.modules():
            if mark := stage_mark(submodule):
                hook = submodule.register_forward_pre_hook(
                    lambda *_, mark=mark: listener.enter_block(mark), prepend=True
                )
                stack.enter_context(hook)
        stack.callback(setattr, _current, "listeners", _current.listeners)
        _current.listeners += (listener,)
        yield


@dataclasses.dataclass(frozen=True)
class ObservedMarks:
    """The marks of one forward pass, as names of submodules.

    `stages` begin stages 2, 3, ...: a block opened inside `forward` counts from the first
    submodule called in it. `recompute` holds the outermost submodules, single layers apart, with
    no checkpoint inside; it is empty if the pass made no checkpoint.
    """

    stages: tuple[str, ...]
    recompute: tuple[str, ...]


class _Observer(Listener):
    def __init__(self, stores_stage_inputs: bool) -> None:
        self._stores_stage_inputs = stores_stage_inputs
        self.stages: list[str] = []
        self.called: dict[str, None] = {}
        self.holding_checkpoints: set[str] = set()
        self.has_checkpoints = False
        self._running: list[str] = []
        self._last = StageMark(device=0)  # where a pass starts
        self._stage_is_due = False
        self._has_layers = False  # a mark on the very first layer names stage 1

    def enter_block(self, mark: StageMark) -> None:
        if mark.begins_stage_after(self._last) and self._has_layers:
            self._stage_is_due = True
            if self._stores_stage_inputs:
                self.checkpoint()
        self._last = mark

    def checkpoint(self) -> None:
        self.has_checkpoints = True
        self.holding_checkpoints.update(self._running)

    def enter_module(self, name: str, *_: Any) -> None:
        if self._stage_is_due and name not in self.stages:
            self.stages.append(name)
        self._stage_is_due = False
        self.called[name] = None
        self._running.append(name)

    def leave_module(self, *_: Any) -> None:
        self._running.pop()
        self._has_layers = True


def marked_stages(module: nn.Module) -> list[str]:
    """Names of the marked submodules that begin stages 2, 3, ..., in order of definition."""
    observer = _Observer(stores_stage_inputs=False)
    for name, submodule in module.named_modules():
        if mark := stage_mark(submodule):
            observer.enter_block(mark)
        observer.enter_module(name)
        if is_layer(submodule):
            observer.leave_module()
    return observer.stages


def observe_marks(
    module: nn.Module, forward: Callable[[], Any], stores_stage_inputs: bool = False
) -> ObservedMarks:
    """Calls `forward`, which runs `module` once, and reports the marks that it met.

    The caller shields buffers and random generators from that call. With `stores_stage_inputs`,
    the start of each stage counts as a checkpoint.
    """
    observer = _Observer(stores_stage_inputs)
    submodules = {name: submodule for name, submodule in module.named_modules() if name}
    with contextlib.ExitStack() as stack:
        for name, submodule in submodules.items():
            enter, leave = functools.partial(observer.enter_module, name), observer.leave_module
            stack.enter_context(submodule.register_forward_pre_hook(enter))
            # Ahead of the user's hooks: a checkpoint made by one lies outside the submodule.
            stack.enter_context(submodule.register_forward_hook(leave, prepend=True))
        with listen(module, observer):
            forward()
    called = observer.called if observer.has_checkpoints else ()
    blocks = [name for name in called if not is_layer(submodules[name])]
    recompute = outermost(name for name in blocks if name not in observer.holding_checkpoints)
    return ObservedMarks(tuple(observer.stages), tuple(recompute))
