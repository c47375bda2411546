"""Machine code for a graph: a native library on the CPU, or Triton kernels in a CUDA graph."""

import hashlib
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import builds, native
from ipukeras.compiler_core.utils import cuda_private, torch_private, waits
from ipukeras.compiler_core.utils.log import say


class Code:
    """Takes a flat list of tensors, changes some of them in place, and returns others."""

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError

    def repeat(
        self, inputs: list[Tensor], stacks: dict[int, Tensor], width: int, alive: Tensor
    ) -> list[list[float]]:
        """Calls an update that returns one vector, for as long as that ends in a true flag.

        Call k finds `stacks[i][k]` in `inputs[i]`. `alive` is the part of an input that cancels an
        update when it is zero: with it, the host need not wait for any flag.
        """
        vectors: list[Tensor] = []
        for turn in range(len(next(iter(stacks.values())))):
            for position, stack in stacks.items():
                inputs[position].copy_(stack[turn])
            if vectors:
                alive.copy_(vectors[-1][-1])
            vectors.append(self(list(inputs))[0])
        return [row for row in waits.to_list(torch.stack(vectors)) if row[-1]]


class Script(Code):
    """Inductor's kernels, called from Python."""

    def __init__(self, source: str, constants: dict[str, Tensor]) -> None:
        self._call = torch_private.load_script(source, constants).call

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._call(inputs)


class Library(Code):
    """The whole graph as one native function. Loading it needs neither Inductor nor a compiler."""

    def __init__(self, binary: bytes, constants: dict[str, Tensor]) -> None:
        self._constants = list(constants.values())
        name = f"program_{hashlib.sha256(binary).hexdigest()[:32]}"

        def load(folder: Path) -> tuple[Any, list[int]]:
            path = folder / f"{name}.so"
            path.write_bytes(binary)
            return torch_private.load_library(name, str(path))

        self._call, self._functions = builds.in_scratch_folder(load)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._call(inputs + self._constants)

    def repeat(
        self, inputs: list[Tensor], stacks: dict[int, Tensor], width: int, alive: Tensor
    ) -> list[list[float]]:
        if not (self._functions and native.library("repeat")):
            return super().repeat(inputs, stacks, width, alive)
        functions = np.array(self._functions, np.uint64)
        refills = [
            (inputs[at].data_ptr(), s.data_ptr(), inputs[at].nbytes) for at, s in stacks.items()
        ]
        table = np.array(refills, np.uint64)
        rows = np.empty((len(next(iter(stacks.values()))), width))
        with torch_private.handles(inputs + self._constants) as addresses:
            handles = np.array(addresses, np.uint64)
            done = native.call(
                *("repeat", "repeat", functions.ctypes.data, handles.ctypes.data, len(handles)),
                *(table.ctypes.data, len(table), rows.ctypes.data, width, len(rows)),
            )
        return rows[:done].tolist()


_recorded: "weakref.WeakSet[CudaGraph]" = weakref.WeakSet()
_graphs_lock = threading.RLock()  # a call in one thread may drop the graph of another
_LEAST_POOL_BYTES, _LEAST_REPLAYS = 2**22, 16


def make_room(device: torch.device, runner: "CudaGraph | None" = None) -> None:
    """A graph keeps its memory to itself, so a step that ran beside it would need as much again."""
    with _graphs_lock:
        if large := [g for g in _recorded if g is not runner and g.device == device and g.is_large]:
            for graph in large:
                graph.forget()
            torch.cuda.empty_cache()


class CudaGraph(Code):
    """Replays a recording of `code`. Inputs at the `changing` positions are copied in each time.

    Those at the `fixed` positions must stay where they are. `code` reads no others.
    """

    def __init__(
        self, code: Code, changing: range, fixed: Sequence[int], device: torch.device
    ) -> None:
        self._code, self._changing, self._fixed, self.device = code, changing, fixed, device
        self._graph: torch.cuda.CUDAGraph | None = None
        # cuBLAS has a workspace for each stream. torch 2.11 may keep it for good, and later
        # releases free it with any graph of that stream, so each program stays on one stream.
        self._stream = torch.cuda.Stream(device)
        self._addresses: list[int] | None = None
        self._inputs: Sequence[Tensor] = []
        self._outputs: Sequence[Tensor] = []
        self._calls, self.is_large = 0, False
        self._patience: float = 1  # plain calls before a recording; the first tunes the kernels

    def forget(self) -> None:
        """A recording that was hardly used makes the next one wait longer."""
        if self._graph is not None:
            was_worth_it = self._calls > self._patience + _LEAST_REPLAYS
            self._patience = 1 if was_worth_it else 4 * self._patience
        self._graph, self._calls, self._inputs, self._outputs = None, 0, [], []
        _recorded.discard(self)

    def _record(self, inputs: list[Tensor]) -> None:
        self._inputs = [t.clone() if at in self._changing else t for at, t in enumerate(inputs)]
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
                reserved = torch.cuda.memory_reserved()
                self._outputs = self._code(list(self._inputs))
        except RuntimeError as error:
            torch.cuda.set_stream(before)
            cuda_private.abandon(graph, pool, self._stream)
            self._patience = float("inf")
            say(f"the compiled step runs without a CUDA graph: {str(error).splitlines()[0]}")
            return
        self._graph = graph
        self.is_large = torch.cuda.memory_reserved() - reserved > _LEAST_POOL_BYTES
        _recorded.add(self)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        with _graphs_lock:
            return self._run(inputs)

    def _run(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        make_room(self.device, self)
        if (addresses := [inputs[at].data_ptr() for at in self._fixed]) != self._addresses:
            self.forget()
            self._addresses = addresses
        self._calls += 1
        with torch.cuda.device(self.device):
            if self._graph is None and self._calls > self._patience:
                self._record(inputs)
            if self._graph is None:
                return self._code(inputs)
            for position in self._changing:
                self._inputs[position].copy_(inputs[position])
            self._graph.replay()
        return [output.clone() for output in self._outputs]
