"""Compiles a captured graph with Inductor, through a disk cache, and calls the result."""

import contextlib
import functools
import hashlib
import io
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.jit import passes
from ipukeras.compiler_core.jit.capture import Captured
from ipukeras.compiler_core.jit.executables import Code, CudaGraph, Library, Script
from ipukeras.compiler_core.jit.passes.aliases import relax_views
from ipukeras.compiler_core.kernels import builds, cache
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.utils import log, openmp, torch_private, trees, waits
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.indices import bad_index

_loaded: dict[Path, Code] = {}
_LEAST_NORMAL = torch.finfo(torch.float32).tiny
_OPTIONS = {
    # Random operators that we have not keyed draw from torch's generator, as when eager.
    "fallback_random": True,
    # Its patterns take seconds to set up, and our passes have chosen the kernels.
    "pattern_matcher": False,
    # It would put off the weights' gradients until the update, and so keep every activation.
    "reorder_for_locality": False,
    # Waking a thread costs more than a short loop does.
    "cpp.min_chunk_size": 8192,
}
# One source file builds many times faster than one for each kernel, and needs no Python to run.
_AS_LIBRARY = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": True}
_AS_LIBRARY["aot_inductor.enable_line_tables"] = False
# g++ would spend most of a large build on optimising the calls between the kernels.
_LARGE = 1000
_CALLS_APART = {
    "cpp_wrapper_build_separate": True,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}

# These operators become many, and count accordingly towards a graph's size.
_COMPOSITE = re.compile("_norm|softmax|convolution|_backward|gelu|silu|mish")


class IndexOutOfRange(Exception):
    """The program met a bad index, and changed no weight. An eager run gives the real error."""


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled here."""
    place = "Windows" if sys.platform == "win32" else device.type
    return None if place in ("cpu", "cuda") else f"there is no compiled tier on {place}"


@functools.cache
def _compiler_version() -> bytes:
    folders = (Path(__file__).parent, Path(cache.__file__).parent, Path(trees.__file__).parent)
    sources = sorted(p for f in folders for p in f.rglob("*") if p.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _load(artefact: bytes | str, constants: dict[str, Tensor]) -> Code:
    if isinstance(artefact, bytes):
        return Library(artefact, constants)
    return Script(artefact, constants)


class Build:
    """A captured graph on its way to machine code."""

    def __init__(self, captured: Captured, plan: Plan, kernels: Kernels) -> None:
        self.captured, self.device, self._kernels = captured, plan.device, kernels
        operators = [str(node.target) for node in captured.graph.graph.nodes]
        self.size = sum(20 if _COMPOSITE.search(name) else 1 for name in operators)
        self._entry = cache.Entry(self._key(), plan.cache_dir)
        self.digest, self._tries = self._entry.name, 0

    def _key(self) -> bytes:
        backends: Any = torch.backends
        details = (
            self.captured.graph.code,
            [(t.shape, t.stride(), t.dtype, t.device) for t in self.captured.examples],
            (self._kernels.traits(), torch.get_num_threads(), backends.mkldnn.enabled),
            (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
            bool(backends.cudnn.enabled),
            (backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision),
            torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None,
        )
        return _compiler_version() + repr(details).encode()

    @property
    def is_cached(self) -> bool:
        if self._entry.path not in _loaded and (stored := self._entry.read()):
            with log.tolerating("a cached program cannot be loaded, so it is built again"):
                built = torch.load(io.BytesIO(stored), weights_only=True)
                _loaded[self._entry.path] = _load(*built)
        return self._entry.path in _loaded

    def finish(self) -> "Program":
        if not self.is_cached:
            self._build()
        return Program(_loaded[self._entry.path], self.captured, self.device)

    def _build(self) -> None:
        values = [node.meta.get("val") for node in self.captured.graph.graph.nodes]
        # Fusion would otherwise skip the rounding to 16 bits between operators.
        has_halves = any(getattr(value, "dtype", None) in HALF_TYPES for value in values)
        options: dict[str, Any] = {**_OPTIONS, "emulate_precision_casts": has_halves}
        if self.device.type == "cpu":
            options |= _AS_LIBRARY | (_CALLS_APART if self.size > _LARGE else {})
        else:  # channels last only serves cuDNN
            options["layout_optimization"] = bool(torch.backends.cudnn.enabled)
        relax_views(self.captured.graph)
        try:
            built = builds.in_scratch_folder(functools.partial(self._generate, options))
            _loaded[self._entry.path] = _load(*built)
        except Exception as error:
            first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise CompileError(f"the build failed: {first_line}") from error
        # Inductor remembers its probes of the compiler, and an accident may have spoilt one.
        if self._tries == 1:
            data = io.BytesIO()
            torch.save(built, data)
            self._entry.write(data.getvalue())

    def _generate(self, options: dict[str, Any], folder: Path) -> tuple[Any, dict[str, Tensor]]:
        self._tries += 1
        is_library = self.device.type == "cpu"
        if is_library and not torch_private.has_cpp_compiler():
            raise FileNotFoundError("no C++ compiler was found; install g++ or set CXX")
        with torch_private.building_in(folder) if is_library else contextlib.nullcontext():
            return torch_private.generate_code(
                self.captured.graph,
                self.captured.examples,
                functools.partial(passes.run, kernels=self._kernels),
                options,
                passes.decompositions(self.device),
            )


class Program:
    """Compiled code, with what turns its flat results back into trees."""

    def __init__(self, code: Code, captured: Captured, device: torch.device) -> None:
        self._code, self._device = code, device
        self.constants: Callable[[], list[Tensor]] = captured.constants.copy
        self._scalars, self._tensors = captured.scalars, captured.tensors
        self._idle_key = torch.zeros(2, dtype=torch.int32, device=device)
        self._draws, self._uses_generator = captured.draws, captured.uses_generator
        self._width = captured.width
        self.can_repeat = not (captured.returns_tensors or captured.uses_generator)
        graph = captured.graph.graph
        inputs = graph.find_nodes(op="placeholder")
        self._read = [at for at, node in enumerate(inputs) if node.users]
        values = [n.meta.get("val") for n in graph.nodes if n.users or n.op != "placeholder"]
        # A CUDA graph would leave out any work on the host.
        self._uses_host = any(value.is_cpu for value in trees.flatten(values)[0])
        given = (
            each for node in graph.nodes for each in trees.leaves((node.args, dict(node.kwargs)))
        )
        self.needs_denormals = any(type(n) is float and 0 < abs(n) < _LEAST_NORMAL for n in given)
        self.notes: Any = None  # whatever the caller learned during the capture

    def record(self, state: list[Tensor], arguments: int) -> None:
        """On CUDA, makes later calls replay a graph. That keeps its memory between calls."""
        is_recorded = isinstance(self._code, CudaGraph)
        if self._device.type == "cuda" and not (is_recorded or self._uses_host):
            changing = range(len(state), len(state) + arguments + 1)
            fixed = [at for at in self._read if at not in changing]
            self._code = CudaGraph(self._code, changing, fixed, self._device)

    def __call__(
        self, state: list[Tensor], arguments: list[Tensor], seed: int | None, may_wait: bool = True
    ) -> Any:
        """`state` holds no gradient history. Returns the tree of floats and that of tensors.

        Without `may_wait`, a GPU's floats stay tensors.
        """
        if self._device.type == "cpu":
            inputs = state + [tensor.contiguous() for tensor in arguments]
        else:  # Triton's kernels assume aligned inputs, which a micro-batch need not be
            inputs = state + [t.clone(memory_format=torch.contiguous_format) for t in arguments]
        key = rng.keys([seed], self._device)[0] if self._draws else self._idle_key
        with (
            rng.seeded(seed and seed & rng.KEY_MASK, self._device)
            if self._uses_generator
            else NO_CONTEXT,
            openmp.keeping_denormals() if self.needs_denormals else NO_CONTEXT,
        ):
            results = self._code([*inputs, key, *self.constants()])
        is_lazy = not (may_wait or results[0].is_cpu)
        numbers = results[0].unbind() if is_lazy else waits.to_list(results[0])
        in_range, scalars = trees.unflatten(iter(numbers), self._scalars)
        if isinstance(in_range, Tensor):
            waits.require(in_range, bad_index)
        elif not in_range:
            raise IndexOutOfRange
        return scalars, trees.unflatten(_distinct(results[1:]), self._tensors)

    def repeat(
        self, state: list[Tensor], stacks: list[Tensor], seeds: list[int | None]
    ) -> Iterator[Any]:
        """Makes one update for each row of `stacks`, and gives the floats of those applied.

        The last float must be the flag "applied". The last argument must be a vector whose first
        number, when zero, cancels the update.
        """
        by_position = dict(enumerate((stack.contiguous() for stack in stacks), len(state)))
        arguments = [torch.empty_like(stack[0]) for stack in by_position.values()]
        if self._draws:
            by_position[len(state) + len(stacks)] = rng.keys(seeds, self._device)
        inputs = [*state, *arguments, self._idle_key, *self.constants()]
        rows = self._code.repeat(inputs, by_position, self._width, arguments[-1][0])
        return (trees.unflatten(iter(row), self._scalars)[1] for row in rows)


def _distinct(results: Sequence[Tensor]) -> Iterator[Tensor]:
    """Inductor returns equal results as one tensor, and callers add to gradients in place."""
    seen = set()
    for result in results:
        address = result.untyped_storage().data_ptr()
        yield result.clone() if address in seen else result
        seen.add(address)
