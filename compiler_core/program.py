"""Compiles a captured graph with Inductor, through a disk cache, and calls the result."""

import functools
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import machine, passes, randomness, torch_private, trees
from ipukeras.compiler_core.capture import Captured
from ipukeras.compiler_core.errors import CompileError
from ipukeras.compiler_core.plan import HALF_TYPES, Plan

Code = Callable[[list[Tensor]], Any]
_loaded: dict[Path, Code] = {}


class IndexOutOfRange(Exception):
    """The program met a bad index, and changed no weight. An eager run gives the real error."""


@functools.cache
def _compiler_version() -> bytes:
    sources = [*sorted(Path(passes.__file__).parent.glob("*.py")), Path(__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


class Build:
    """A captured graph on its way to machine code."""

    def __init__(self, captured: Captured, plan: Plan, kernels: machine.Kernels) -> None:
        self.captured, self.device = captured, plan.device
        self.size = len(captured.graph.graph.nodes)
        self._onednn = plan.device.type == "cpu" and kernels.uses_onednn_products()
        values = [node.meta.get("val") for node in captured.graph.graph.nodes]
        self._options = {
            # Random operators that we have not keyed draw from torch's generator, as when eager.
            "fallback_random": True,
            # Fusion would otherwise skip the rounding to 16 bits between operators.
            "emulate_precision_casts": any(getattr(v, "dtype", None) in HALF_TYPES for v in values),
            **passes.inductor_options(captured.graph),
        }
        self._path = machine.cache_folder(plan.cache_dir) / f"{self._digest()}.program"

    def _digest(self) -> str:
        details = (
            self.captured.graph.code,
            [(t.shape, t.stride(), t.dtype, t.device) for t in self.captured.examples],
            (self._options, self._onednn, machine.identity(), torch.get_num_threads()),
            (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
            torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None,
        )
        return hashlib.sha256(_compiler_version() + repr(details).encode()).hexdigest()[:32]

    @property
    def is_cached(self) -> bool:
        return self._path in _loaded or self._path.is_file()

    def finish(self) -> "Program":
        if self._path not in _loaded:
            if self.device.type == "cpu" and not torch_private.has_cpp_compiler():
                raise CompileError("no C++ compiler was found; install g++ or set CXX")
            _loaded[self._path] = self._from_disk() or self._from_graph()
        return Program(_loaded[self._path], self.captured, self.device)

    def _from_disk(self) -> Code | None:
        try:
            stored = self._path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() != stored[:32]:
                return None
            return torch_private.load_code(*torch.load(io.BytesIO(stored[32:]), weights_only=True))
        except Exception:  # absent or unusable: it is simply built again
            return None

    def _from_graph(self) -> Code:
        try:
            generated = torch_private.generate_code(
                self.captured.graph,
                self.captured.examples,
                functools.partial(passes.run, onednn_products=self._onednn),
                self._options,
                passes.kept_whole(self.device),
            )
            code = torch_private.load_code(*generated)
        except Exception as error:
            first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise CompileError(f"Inductor failed: {first_line}") from error
        data = io.BytesIO()
        torch.save(generated, data)
        machine.write_to_cache(
            self._path, hashlib.sha256(data.getvalue()).digest() + data.getvalue()
        )
        return code


class Program:
    """Compiled code, with what turns its flat results back into trees."""

    def __init__(self, code: Code, captured: Captured, device: torch.device) -> None:
        self._code, self._device = code, device
        self._constants = captured.constants
        self._scalars, self._tensors = captured.scalars, captured.tensors
        self._idle_key = torch.zeros(2, dtype=torch.int32, device=device)
        self.draws = captured.draws
        self.notes: Any = None  # whatever the caller learned during the capture

    def __call__(self, state: list[Tensor], arguments: list[Tensor], seed: int | None) -> Any:
        """`state` holds no gradient history. Returns the tree of floats and that of tensors."""
        if self._device.type == "cpu":
            inputs = state + [tensor.contiguous() for tensor in arguments]
        else:  # Triton's kernels assume aligned inputs, which a micro-batch need not be
            inputs = state + [t.clone(memory_format=torch.contiguous_format) for t in arguments]
        if self.draws:
            with randomness.seeded(seed, self._device):
                results = self._code([*inputs, randomness.draw_key(self._device), *self._constants])
        else:
            results = self._code([*inputs, self._idle_key, *self._constants])
        in_range, scalars = trees.unflatten(iter(results[0].tolist()), self._scalars)
        if not in_range:
            raise IndexOutOfRange
        return scalars, trees.unflatten(_distinct(results[1:]), self._tensors)


def _distinct(results: Sequence[Tensor]) -> Iterator[Tensor]:
    """Inductor returns equal results as one tensor, and callers add to gradients in place."""
    seen = set()
    for result in results:
        address = result.untyped_storage().data_ptr()
        yield result.clone() if address in seen else result
        seen.add(address)
