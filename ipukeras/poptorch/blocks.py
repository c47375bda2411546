"""These marks divide a model into blocks. They do nothing outside an executor or `Model`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ipukeras.compiler_core import marks
from ipukeras.poptorch._errors import Error, require, require_int
from ipukeras.poptorch.forward.forward_pass import isRunningOnIpu

F = TypeVar("F", bound=Callable[..., Any])


def _mark(user_id: Any, ipu_id: int | None) -> marks.StageMark:
    return marks.StageMark(
        None if user_id is None else str(user_id),
        None if ipu_id is None else require_int("ipu_id", ipu_id, minimum=0),
    )


class Block(nn.Module):
    """The operations inside this context form the block `user_id`, placed on IPU `ipu_id`."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._mark = _mark(user_id, ipu_id)

    def __enter__(self) -> None:
        marks.enter_block(self._mark)

    def __exit__(self, *exception: object) -> None:
        marks.leave_block()

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Begins a block that lasts until the next one."""
        marks.enter_block(_mark(user_id, ipu_id))

    @staticmethod
    def useAutoId() -> None:
        """Numbers the following unnamed blocks from "0" again."""
        marks.restart_numbering()


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[F], F]:
    """Returns a decorator that runs a function inside a `Block`."""
    block = Block(user_id, ipu_id)

    def decorate(function: F) -> Any:
        @functools.wraps(function)
        def inside_block(*args: Any, **kwargs: Any) -> Any:
            with block:
                return function(*args, **kwargs)

        return inside_block

    return decorate


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class _Label:
    """Serves as a marked module's `extra_repr`, so that printing a model shows its blocks."""

    module: nn.Module

    @property
    def text(self) -> str:
        mark = marks.stage_mark(self.module) or marks.StageMark()
        return f"BeginBlock(user_id={mark.name}, ipu_id={mark.device})"

    def __call__(self) -> str:
        own = type(self.module).extra_repr(self.module)
        return f"{own}, {self.text}" if own else self.text


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None
) -> nn.Module:
    """Marks a module as the start of a block that lasts until the next, and returns it."""
    require(callable(layer_to_call), f"BeginBlock needs a module, got {layer_to_call!r}.")
    module = layer_to_call if isinstance(layer_to_call, nn.Module) else _Function(layer_to_call)
    mark = _mark(user_id, ipu_id)
    if isRunningOnIpu():  # forward runs again and again, so a mark made there must not stay
        marks.enter_block(mark)
        return module
    if marks.stage_mark(module):
        raise Error(
            "module has already been assigned to a block: call poptorch.removeBlocks on it first."
        )
    marks.set_stage_mark(module, mark)
    vars(module).setdefault("extra_repr", _Label(module))
    return module


def removeBlocks(module: nn.Module) -> None:
    """Undoes `BeginBlock` on the module and everything inside it."""
    for submodule in module.modules():
        marks.set_stage_mark(submodule, None)
        if isinstance(vars(submodule).get("extra_repr"), _Label):
            del vars(submodule)["extra_repr"]


def module_repr(module: nn.Module) -> str:
    """Returns `repr(module)`, with each marked layer preceded by its mark."""
    with contextlib.ExitStack() as undo:
        for layer in (each for each in module.modules() if marks.stage_mark(each)):
            own, title = vars(layer), f"{_Label(layer).text} {type(layer).__name__}"
            own["_get_name"] = functools.partial(str, title)
            undo.callback(own.pop, "_get_name")
            if isinstance(own.get("extra_repr"), _Label):
                undo.callback(own.__setitem__, "extra_repr", own.pop("extra_repr"))
        return repr(module)
