"""Disposable copies of data sets and samplers, which can be read without leaving a trace."""

import contextlib
import io
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ipukeras.compiler_core import disposable, reach, trees
from ipukeras.data import sources

_PROTOCOL = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "set_epoch")
_CHANNELS = (
    *(types.GeneratorType, queue.Queue, queue.SimpleQueue, socket.socket),
    *(multiprocessing.queues.Queue, multiprocessing.connection.Connection),
)


def _with_its_code(data: Any) -> list[Any]:
    """Python calls these methods by itself, so no walk finds the globals that they change."""
    owners = [*sources.wrapped_in(data), *reach.Reach(data).instances]
    kinds = dict.fromkeys(base for each in owners for base in type(each).__mro__)
    return [data, *(vars(kind).get(name) for kind in kinds for name in _PROTOCOL)]


class _CopiedRows(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        def copied(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.clone()
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return trees.map_leaves(copied, super().__getitem__(index))


def _protect_rows(attributes: dict[str, Any]) -> None:
    """Large arrays and the members of long lists are shared, and a row may be changed in place."""
    for name, value in attributes.items():
        if type(value) is list and len(value) > reach.MOST_MEMBERS:
            attributes[name] = _CopiedRows(value)
        if isinstance(value, np.ndarray) and value.nbytes > 2**20:
            attributes[name] = value.view()
            attributes[name].flags.writeable = False


@contextlib.contextmanager
def copy_of(data: Any) -> Iterator[tuple[Any, bool]]:
    """Yields it with whether it may be read: what is taken from a queue cannot be put back."""
    roots, is_readable = _with_its_code(data), True
    with contextlib.ExitStack() as stack:
        for shared in reach.Reach(*roots).others:
            if isinstance(shared, _CHANNELS):
                is_readable = False
            elif isinstance(shared, io.IOBase) and not shared.closed and shared.readable():
                is_readable &= shared.seekable()
                if shared.seekable():
                    stack.callback(shared.seek, shared.tell())
            elif isinstance(shared, threading.local):
                stack.callback(vars(shared).update, dict(vars(shared)))
                stack.callback(vars(shared).clear)
            elif type(shared) is reach.CachedFunction:  # it may hold a file for each worker
                stack.callback(reach.forget_if_grown, shared, shared.cache_info().misses)
        copies = stack.enter_context(disposable(*roots))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for each in sources.wrapped_in(copies.of(data)):
            if hasattr(each, "__dict__") and copies.original_of(vars(each)) is not vars(each):
                _protect_rows(vars(each))
        yield copies.of(data), is_readable
