"""Inputs that stay on the replica that read them, while rank 0 handles the batch as a whole."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import trees

_DESCRIPTIVE = {
    *("shape", "ndim", "dtype", "device", "layout", "nbytes", "requires_grad"),
    *("is_cpu", "is_nested", "is_quantized", "is_floating_point", "__len__", "size", "numel"),
}


class Reader(Protocol):
    """One replica's rows of each batch of a pass. It is pickled and sent to that replica."""

    def __next__(self) -> tuple[Sequence[Tensor], Any]:
        """The tensors that stay on the replica, and what rank 0 is told of the batch."""


class Source(Protocol):
    """The batch that a `Remote` is part of."""

    reading: int  # its number among the session's readings
    spans: Sequence[tuple[int, int]]  # each replica's rows
    is_held: bool  # False once the replicas have read on

    def values(self, leaf: int) -> Tensor:
        """Reads the batch again, in this process."""


class Held:
    """In an order, rows of a tensor that the rank has kept from its last read."""

    def __init__(self, reading: int, leaf: int, start: int, stop: int) -> None:
        self.reading, self.leaf, self.rows = reading, leaf, slice(start, stop)


class Remote(Tensor):
    """Has a shape, and can be cut into rows. Any other use reads the values on this rank."""

    source: Source
    leaf: int
    start: int

    @classmethod
    def of(cls, source: Source, leaf: int, like: Tensor, rows: range, device: Any) -> "Remote":
        hollow = torch.empty((), dtype=like.dtype, device=device).expand(len(rows), *like.shape[1:])
        remote = hollow.as_subclass(cls)
        remote.source, remote.leaf, remote.start = source, leaf, rows.start
        return remote

    @property
    def rows(self) -> range:
        return range(self.start, self.start + len(self))

    def on(self, device: torch.device) -> "Remote":
        return Remote.of(self.source, self.leaf, self, self.rows, device)

    def read_here(self) -> Tensor:
        return self.source.values(self.leaf)[self.rows.start : self.rows.stop].to(self.device)

    def for_replica(self, replica: int) -> Held | Tensor:
        source, rows = self.source, self.rows
        start, stop = source.spans[replica]
        if source.is_held and start <= rows.start and rows.stop <= stop:
            return Held(source.reading, self.leaf, rows.start - start, rows.stop - start)
        return self.read_here()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        if name in _DESCRIPTIVE:
            return super().__torch_function__(function, types, args, kwargs)
        if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None:
            whole = args[0]
            return cls.of(whole.source, whole.leaf, whole, whole.rows[args[1]], whole.device)
        args, kwargs = made_real((args, kwargs or {}))
        return function(*args, **kwargs)


def made_real(tree: Any) -> Any:
    return trees.map_tensors(lambda t: t.read_here() if isinstance(t, Remote) else t, tree)


def for_replica(tree: Any, replica: int) -> Any:
    return trees.map_tensors(lambda t: t.for_replica(replica) if isinstance(t, Remote) else t, tree)
