"""Measures tensor memory at the CPU allocator, which knows nothing of the planner."""

import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ipukeras as ik
from ipukeras.compiler_core.utils import trees


def allocations(run: Callable[[], Any]) -> list[dict[str, Any]]:
    """The profiler's events while `run` runs, in order, each with the bytes then `alive`."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
    events = sorted((event for event in events if "ts" in event), key=lambda event: event["ts"])
    blocks: dict[int, int] = {}
    alive = 0
    for event in events:
        if event["name"] == "[memory]":
            size, address = event["args"]["Bytes"], event["args"]["Addr"]
            alive += size if size > 0 else -blocks.pop(address, 0)
            if size > 0:
                blocks[address] = size
        event["alive"] = alive
    return events


def resident(model: ik.Model, *batch: Any) -> int:
    """The bytes of the weights, buffers, optimizer state and batch."""
    held = [model.module.state_dict(), list(model.optimizer.state.values()), batch]
    tensors: list[Tensor] = trees.flatten(held)[0]
    return sum({t.data_ptr(): t.numel() * t.element_size() for t in tensors}.values())


def measure(model: ik.Model, x: Any, y: Any, warm_up_rows: int = 0) -> tuple[int, int]:
    """One update's peak of all tensors, and what is kept when its first backward pass begins.

    An update on `warm_up_rows` comes first, to make the optimizer's state where the profiler sees
    it. A compiled step shows no backward pass, which gives 0.
    """

    def run() -> None:
        if warm_up_rows:
            model.train_on_batch(x[:warm_up_rows], y[:warm_up_rows])
        with torch.profiler.record_function("update"):
            model.train_on_batch(x, y)

    before = resident(model, x, y)
    events = list(itertools.dropwhile(lambda event: event["name"] != "update", allocations(run)))
    start = events[0]["alive"]
    backward = (e["alive"] - start for e in events if e["name"].startswith("autograd::engine"))
    return before + max(event["alive"] for event in events), next(backward, 0)
