"""Reading a GPU's value makes the host wait for it, so an update reads all of its own at once."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.attributes import assigned

Check = tuple[Tensor, Callable[[], Exception]]


class _Pending(threading.local):
    checks: list[Check] | None = None
    work: Callable[[], None] | None = None


_pending = _Pending()


def would_wait(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and torch_private.has_values(value)


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def require(is_right: Tensor, error: Callable[[], Exception]) -> None:
    """Within `deferring`, the caller goes on meanwhile, so it must make the values harmless."""
    if _pending.checks is not None and would_wait(is_right):
        _pending.checks.append((is_right, error))
    elif not is_right:
        raise error()


def deferring(checks: list[Check] | None) -> contextlib.AbstractContextManager[None]:
    return assigned(_pending, checks=checks)


def meanwhile(work: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `work` before the first wait, while the GPU is busy."""
    return assigned(_pending, work=work)


def _before_waiting() -> None:
    if (work := _pending.work) is not None:
        _pending.work = None
        work()


def to_list(tensor: Tensor) -> Any:
    _before_waiting()
    return tensor.tolist()


def read_if_free(scalar: Tensor) -> Any:
    return scalar.item() if scalar.is_cpu else scalar


class Download:
    """Copies a tree of tensors to the host, once the GPU has got that far."""

    def __init__(self, tree: Any) -> None:
        self._tree = trees.map_tensors(lambda each: each.to("cpu", non_blocking=True), tree)
        self._event = None
        if device := next((each.device for each in trees.flatten(tree)[0] if each.is_cuda), None):
            self._event = torch.cuda.current_stream(device).record_event()

    def wait(self) -> None:
        """Work that was started later goes on meanwhile."""
        if self._event is not None and not self._event.query():
            _before_waiting()
            self._event.synchronize()

    def result(self) -> Any:
        self.wait()
        return self._tree


def read(numbers: Sequence[Any], checks: Sequence[Check] = ()) -> list[Any]:
    """With floats in place of the scalars that are on a GPU. Raises for a check that fails."""
    every = [*numbers, *(is_right for is_right, _ in checks)]
    if places := [at for at, each in enumerate(every) if would_wait(each)]:
        device = every[places[0]].device
        wide = [every[at].detach().reshape(()).to(device, widest(device)) for at in places]
        for at, value in zip(places, to_list(torch.stack(wide)), strict=True):
            every[at] = value
    for is_right, (_, error) in zip(every[len(numbers) :], checks, strict=True):
        if not is_right:
            raise error()
    return every[: len(numbers)]
