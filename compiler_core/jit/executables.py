"""Machine code for a graph: a native library on the CPU, or Triton kernels in a CUDA graph."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.utils import torch_private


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
        return [row for row in torch.stack(vectors).tolist() if row[-1]]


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
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.so"
            path.write_bytes(binary)
            self._call, self._functions = torch_private.load_library(name, str(path))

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


class CudaGraph(Code):
    """Replays a recording of `code`. Inputs at the `changing` positions are copied in each time."""

    def __init__(self, code: Code, changing: range) -> None:
        self._code, self._changing = code, changing
        self._graph: torch.cuda.CUDAGraph | None = None
        self._addresses: list[int] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        addresses = [t.data_ptr() for at, t in enumerate(inputs) if at not in self._changing]
        if addresses != self._addresses:  # a plain call first: kernels are tuned on their first run
            self._addresses, self._graph = addresses, None
            return self._code(inputs)
        with torch.cuda.device(inputs[self._changing[-1]].device):
            if self._graph is None:
                self._inputs = [
                    t.clone() if at in self._changing else t for at, t in enumerate(inputs)
                ]
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._outputs = self._code(list(self._inputs))
                self._graph = graph
            for position in self._changing:
                self._inputs[position].copy_(inputs[position])
            self._graph.replay()
        return [output.clone() for output in self._outputs]
