"""Estimates of time, from counts alone: a clock would move the update at which the tier changes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core.utils import threads, trees

# Fitted to the benchmark's workloads. A CPU's rates are for each thread.
_FLOPS = {"cpu": 100e9, "cuda": 5e13}
_BYTES = {"cpu": 4e9, "cuda": 2e12}
_SECONDS_PER_STEP = {"cpu": 0, "cuda": 2e-3}
_SECONDS_PER_CALL = {"cpu": 16e-6, "cuda": 40e-6}
_SECONDS_PER_PROGRAM = 45e-6  # to check its guards, and to hand over its inputs
_HALF_SPEED_UP = 8  # of a GPU's products in 16 bits


@dataclasses.dataclass
class Work:
    calls: float = 0
    flops: float = 0
    traffic: float = 0  # bytes
    has_tokens: bool = False

    def seconds(self, device: torch.device) -> float:
        """Of an eager step."""
        cores = torch.get_num_threads() ** 0.9 if device.type == "cpu" else 1
        arithmetic = self.flops / _FLOPS[device.type] + self.traffic / _BYTES[device.type]
        return self.on_host(device.type) + arithmetic / cores

    def leave_out_kernels(self, trains: bool) -> None:
        """With shortcuts, an eager step has a program's kernels, and in inference its fusions."""
        self.flops, self.traffic = 0, self.traffic * trains

    def on_host(self, device_type: str = "cuda") -> float:
        """Returns the seconds that Python and the dispatcher take."""
        return _SECONDS_PER_STEP[device_type] + self.calls * _SECONDS_PER_CALL[device_type]

    def saved_by_replay(self, has_halves: bool) -> float:
        """A GPU works beside the host, so a replay saves the time for which it would be idle.

        It also closes the gaps between kernels. But a captured text model may attend more slowly,
        since it cannot look at its mask to see that it needs none.
        """
        flops = _FLOPS["cuda"] * (_HALF_SPEED_UP if has_halves else 1)
        busy = self.flops / flops + self.traffic / _BYTES["cuda"]
        return max(0.8 * self.on_host() - busy, 0 if self.has_tokens else 0.1 * self.on_host())


@contextlib.contextmanager
def counted(module: nn.Module, trains: bool) -> Iterator[Work]:
    """Counts each layer's weights and outputs. A dispatch mode would change torch's formulas."""
    work, passes = Work(), 3 if trains else 1

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs = [each for each in trees.flatten(output)[0] if not each.is_nested]
        work.calls += passes
        work.has_tokens |= isinstance(layer, nn.Embedding)
        work.traffic += 2 * passes * sum(each.numel() * each.element_size() for each in outputs)
        for weight in layer.parameters(recurse=False):
            work.traffic += 3 * passes * weight.nbytes * weight.requires_grad * trains
            if outputs and weight.ndim > 1 and not isinstance(layer, nn.Embedding):
                # A transposed convolution uses each weight once for each pixel that it reads.
                rows = (
                    inputs[0]
                    if inputs and getattr(layer, "transposed", None) is True
                    else outputs[0]
                )
                width = len(weight) if len(weight) in rows.shape else weight.shape[-1]
                work.flops += 2 * passes * weight.numel() * rows.numel() / max(width, 1)

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            is_leaf = next(layer.children(), None) is None
            has_weights = next(layer.parameters(recurse=False), None) is not None
            if (is_leaf or has_weights) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(threads.in_this_thread(count)))
        yield work


def gain(seconds: float, on_host: float, device: torch.device) -> float:
    """Returns the time that compiling saves of a step, of which Python takes `on_host`.

    It saves little of the rest, and least in a long step on the CPU.
    """
    share = 0.1 if seconds > 0.05 and device.type == "cpu" else 0.25
    return 0.8 * max(on_host - _SECONDS_PER_PROGRAM, 0) + share * (seconds - on_host)


def seconds_to_capture(layers: int) -> float:
    return 1.5 + 0.06 * layers


def seconds_to_guard(layers: int) -> float:
    return 0.8 + 0.01 * layers


def seconds_to_record(host_seconds: float) -> float:
    """A capture runs each operator through Python, and its first replay is compared."""
    return 6 * host_seconds


def seconds_to_build(size: int) -> float:
    """Inductor compares pairs of nodes, hence the square."""
    return 8 + 0.013 * size + (size / 1000) ** 2
