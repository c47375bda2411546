"""Counts what the host asks of a GPU, and runs a GPU's way of updating on the CPU."""

import collections
import contextlib
import gc
import warnings

import pytest
import torch

from ipukeras.compiler_core.runners.cuda import CudaRunner
from ipukeras.engine import trainer

# These only describe or allocate memory, or work on the host.
_NO_LAUNCHES = (
    *("empty", "view", "detach", "as_strided", "select", "slice", "unbind", "reshape", "alias"),
    *("pin_memory", "item"),  # a wait for a GPU's item is counted as one
    *("is_pinned", "record_stream", "resolve_", "lift_fresh", "set_", "split", "expand"),
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def running_ahead(request, monkeypatch):
    """Gives the device. The CPU has no graphs, but can run ahead of its own results."""
    if request.param == "cpu":
        monkeypatch.setattr(trainer, "make_runner", lambda o, *rest: CudaRunner(o.module, o, *rest))
    return request.param


@contextlib.contextmanager
def counted_waits():
    """Lists the waits for a stream and for an event, as if the GPU finished nothing unasked."""
    found, recorded, reached = [], [], set()
    kind = torch.cuda.Event
    record, synchronize = kind.record, kind.synchronize

    def note_record(event, *given):
        recorded.append(event)
        record(event, *given)

    def note_wait(event):
        found.append("an event")
        reached.update(map(id, recorded[: list(map(id, recorded)).index(id(event)) + 1]))
        synchronize(event)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as raised:
        patch.setattr(kind, "record", note_record)
        patch.setattr(kind, "synchronize", note_wait)
        patch.setattr(kind, "query", lambda event: id(event) in reached)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in raised if "called a synchron" in str(w.message)]


@contextlib.contextmanager
def counted_graphs():
    """Counts the "replays", and the "captures" with the empty one that holds each pool."""
    counts, kind = collections.Counter(), torch.cuda.CUDAGraph
    begin, replay = kind.capture_begin, kind.replay

    def note_capture(*given, **options):
        counts["captures"] += 1
        begin(*given, **options)

    def note_replay(graph):
        counts["replays"] += 1
        with torch.profiler.record_function("replay"):
            replay(graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "capture_begin", note_capture)
        patch.setattr(kind, "replay", note_replay)
        yield counts


@contextlib.contextmanager
def counted_launches():
    """Lists the operators and the replays that Python calls, those on the host's tensors too."""
    found = []
    activities = [torch.profiler.ProfilerActivity.CPU]
    with counted_graphs(), torch.profiler.profile(activities=activities) as profile:
        yield found

    def is_call(event):
        """`to` may do nothing, and else calls `_to_copy`."""
        return event.name.startswith(("aten::", "replay")) and event.name != "aten::to"

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (not is_call(parent) and is_outermost(parent))

    names = [event.name for event in profile.events() if is_call(event) and is_outermost(event)]
    found += [name for name in names if not name.removeprefix("aten::").startswith(_NO_LAUNCHES)]


def assert_no_capture_is_under_way():
    """During one, torch frees no memory and draws no numbers."""
    gc.collect()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    assert torch.rand(2**24, device="cuda").std() > 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved + 2**21
