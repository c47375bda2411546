"""Carries out one call such as `fit`: rank 0 leads it, and the other ranks answer its requests."""

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed import namespaces, serialization, settings
from ipukeras.compiler_core.distributed.launcher import Return, WorkerPool
from ipukeras.compiler_core.distributed.messages import Failure, Reply
from ipukeras.compiler_core.distributed.process_groups import Group, ProcessGroups, wait
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.distributed.state_sync import fingerprint
from ipukeras.compiler_core.runners.base import ScriptCall
from ipukeras.compiler_core.utils import log
from ipukeras.compiler_core.utils.allocator import keeping_memory
from ipukeras.compiler_core.utils.tensor_layout import as_bytes


@keeping_memory()
def serve(groups: ProcessGroups, ranks: dict[int, Rank], own_data: Any = None) -> Return:
    """Answers rank 0 until it sends the outcome of the script's call. `ranks` are by session."""
    level, group = log.logger.level, groups.everyone
    own, newest = settings.current(), None
    if level == logging.INFO:  # rank 0 says the same
        log.logger.setLevel(logging.WARNING)
    try:
        while True:
            sent = serialization.unpack(group.collect(0, is_idle=groups.is_local))
            if isinstance(sent, Return):
                return sent
            if sent.paths is not None:
                os.chdir(sent.paths[0])
                sys.path[:] = sent.paths[1]
            for session in ranks.keys() & set(sent.ended):
                ranks.pop(session).stop_reading()
            if sent.ended:  # their tensors are in cycles, which might otherwise last for long
                gc.collect()
            if sent.session not in ranks:
                ranks[sent.session] = Rank(groups)
            if sent.session != newest:  # each of rank 0's threads has settings of its own
                newest = sent.session
                settings.apply(ranks[newest].settings)
            ranks[sent.session].own_data = own_data
            reply = sent.request.answer(ranks[sent.session])
            wait(*group.post(serialization.pack(reply), 0))
            if isinstance(reply, Reply):
                ranks[sent.session].read_ahead()
            del sent, reply  # either may hold a copy of the weights
    finally:
        log.logger.setLevel(level)
        settings.apply(own)
        for rank in ranks.values():
            rank.stop_reading()


def lead(pool: WorkerPool, work: Callable[[], Any], call: ScriptCall) -> Any:
    """Does the work on rank 0 of torchrun, and hands its outcome and its tensors to the others."""

    def end(outcome: Any) -> None:
        tolerant = log.tolerating("the other ranks have ended without making this call")
        with tolerant if call.is_optional else contextlib.nullcontext(), pool.ending_on_failure():
            pool.let_return(Return(outcome, call.is_optional))
            _copy_from_rank_0(pool.groups.everyone, call.tensors(), is_source=True)

    if not pool.in_call.acquire(blocking=False):  # a callback's call, which no other rank makes
        return work()
    try:
        result = work()
    except BaseException as error:
        if pool.is_whole:
            end(Failure(error))
        raise
    finally:
        pool.in_call.release()
    end(call.for_others(result))
    return result


def follow(pool: WorkerPool, call: ScriptCall) -> Any:
    """Serves rank 0 of torchrun for one call, and then returns or raises what rank 0 has."""
    if not pool.in_call.acquire(blocking=False):
        raise RuntimeError(
            "Under a launcher, all ranks must make their calls in one order, but two threads are "
            "making calls at once. Use one thread, or give these models replicas=1."
        )
    groups = pool.groups
    with contextlib.ExitStack() as stack:
        stack.callback(pool.in_call.release)
        # torchrun passes signals to every rank, and rank 0 needs the others to make its backup.
        for number in (signal.SIGINT, signal.SIGTERM):
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        stack.enter_context(namespaces.swapped())
        answer = functools.partial(serve, groups, pool.ranks, call.own_data)
        while (end := answer()).is_optional and not call.is_optional:
            _copy_from_rank_0(groups.everyone, {}, is_source=False)  # it made that call alone
        _copy_from_rank_0(groups.everyone, call.tensors(), is_source=False)
    if isinstance(end.outcome, Failure):
        raise end.outcome.raised_by("rank 0")
    return end.outcome


def _contents(tensor: Tensor) -> tuple[torch.Size, torch.dtype, int] | None:
    is_lazy = nn.parameter.is_lazy(tensor)
    return None if is_lazy else (tensor.shape, tensor.dtype, fingerprint(tensor))


@torch.no_grad()
def _copy_from_rank_0(group: Group, tensors: Mapping[str, Tensor], is_source: bool) -> None:
    """Broadcasts each of rank 0's tensors that some rank holds with other contents."""
    held = {name: t for name, t in tensors.items() if t.layout is torch.strided and not t.is_meta}
    own = {name: _contents(tensor) for name, tensor in held.items()}
    wanted, *others = group.gather_objects(own)
    for name, contents in wanted.items():
        if contents is None or all(each.get(name, contents) == contents for each in others):
            continue
        shape, dtype, _ = contents
        values = torch.empty(shape, dtype=dtype, device="cpu")
        wait(group.broadcast(as_bytes(values.copy_(held[name]) if is_source else values)))
        if own.get(name, contents) != contents:
            _assign(held[name], values)


def _assign(tensor: Tensor, values: Tensor) -> None:
    """Leaves `tensor` the same object, on the same device."""
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        tensor.materialize(values.shape, dtype=values.dtype)
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        tensor.copy_(values)
    elif type(tensor) in (Tensor, nn.Parameter):  # a quantised weight needs more than its values
        tensor.data = values.to(tensor.device)
