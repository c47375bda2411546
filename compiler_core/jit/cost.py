"""Estimates of time, from counts alone: a clock would move the update at which the tier changes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.utils import threads, trees

# Fitted to the benchmark's workloads. A CPU's rates are for each thread.
_FLOPS = {"cpu": 100e9, "cuda": 1e13}
_BYTES = {"cpu": 4e9, "cuda": 4e11}
_SECONDS_PER_STEP = {"cpu": 200e-6, "cuda": 2e-3}
_SECONDS_PER_CALL = 40e-6


@dataclasses.dataclass
class Work:
    calls: float = 0
    flops: float = 0
    traffic: float = 0  # bytes

    def seconds(self, device: torch.device) -> float:
        """Of an eager step."""
        cores = torch.get_num_threads() ** 0.9 if device.type == "cpu" else 1
        arithmetic = self.flops / _FLOPS[device.type] + self.traffic / _BYTES[device.type]
        overhead = _SECONDS_PER_STEP[device.type] + self.calls * _SECONDS_PER_CALL
        return overhead + arithmetic / cores


@contextlib.contextmanager
def counted(module: nn.Module, trains: bool) -> Iterator[Work]:
    """Counts each layer's weights and outputs. A dispatch mode would change torch's formulas."""
    work, passes = Work(), 3 if trains else 1

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        outputs = [each for each in trees.flatten(output)[0] if not each.is_nested]
        work.calls += passes
        work.traffic += 2 * passes * sum(each.numel() * each.element_size() for each in outputs)
        for weight in layer.parameters(recurse=False):
            work.traffic += 3 * passes * weight.nbytes * weight.requires_grad * trains
            if outputs and weight.ndim > 1 and not isinstance(layer, nn.Embedding):
                width = len(weight) if len(weight) in outputs[0].shape else weight.shape[-1]
                work.flops += 2 * passes * weight.numel() * outputs[0].numel() / max(width, 1)

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            is_leaf = next(layer.children(), None) is None
            has_weights = next(layer.parameters(recurse=False), None) is not None
            if (is_leaf or has_weights) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(threads.in_this_thread(count)))
        yield work


def gain(seconds: float, device: torch.device) -> float:
    """The time that compiling saves of such a step.

    Tiny steps are mostly overhead. Long ones on the CPU already have our kernels when eager.
    """
    if seconds < 0.003:
        return seconds * 0.6
    return seconds * (0.1 if seconds > 0.05 and device.type == "cpu" else 0.25)


def seconds_to_capture(layers: int) -> float:
    return 1.5 + 0.06 * layers


def seconds_to_build(size: int) -> float:
    """Inductor compares pairs of nodes, hence the square."""
    return 8 + 0.013 * size + (size / 1000) ** 2
