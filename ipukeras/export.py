"""Writes a module as a `.pt2` or `.onnx` file that runs without ipukeras."""

import contextlib
import copy
import dataclasses
import importlib.util
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

__all__ = ["export_module"]

# torch.export takes a size of 0 or 1 for a constant.
TRACED_ROWS = 2
# Only initializers can move to a data file when a model outgrows one protobuf.
MAX_CONSTANT_BYTES = 2**24
HALF_TYPES = (torch.float16, torch.bfloat16)


def export_module(module: nn.Module, path: str | os.PathLike[str], x: Any) -> None:
    """Writes `module` in eval mode, for the CPU, with 16-bit weights widened to float32.

    `x` is an example input: an array or tensor, a tuple of positional arguments or a mapping of
    keywords. Axis 0 is free in the file, and so is the length of `input_ids` and of the inputs
    shaped like it. The module is left as it was, and so is `path` if anything fails.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    _check_destination(path, suffix)
    module = _on_cpu_in_full_precision(module)
    args, kwargs = _example_arguments(x, _float_type(module))
    with _for_serving(module):
        program, output = _trace(module, args, kwargs)
    with written_aside(path) as aside:
        if suffix == ".onnx":
            _save_onnx(program, output, aside)
        else:
            # The archive stores its example inputs, which would be rows of the user's data.
            program.example_inputs = _map_leaves(_blank, (args, kwargs))
            with aside.open("wb") as file:
                torch.export.save(program, file)


@contextlib.contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a path to write to; on success it, and any file beside it, moves into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        aside = Path(folder, path.name)
        yield aside
        # The model moves last, so that it never names a data file that is not there yet.
        for written in sorted(Path(folder).iterdir(), key=lambda file: file == aside):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
            written.replace(path.with_name(written.name))


def _check_destination(path: Path, suffix: str) -> None:
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(f"path={str(path)!r} must end in .pt2 or .onnx, which chooses the format.")
    if path.is_dir():
        raise IsADirectoryError(f"path={str(path)!r} is a folder; give the name of a file.")
    if suffix == ".onnx" and not all(map(importlib.util.find_spec, ["onnx", "onnxscript"])):
        raise ImportError("Writing .onnx files needs the extra: pip install 'ipukeras[onnx]'.")


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype
    return tensor.detach().to("cpu", dtype)


def _on_cpu_in_full_precision(module: nn.Module) -> nn.Module:
    """Returns the module itself if it is so already, and otherwise a converted copy."""
    state = [*module.parameters(), *module.buffers()]
    if all(tensor.is_cpu and tensor.dtype not in HALF_TYPES for tensor in state):
        return module
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    # Seeding deepcopy's memo converts each tensor once, keeps ties and uses no device memory.
    memo: dict[int, Any] = {}
    for value in itertools.chain(state, attributes):
        if isinstance(value, nn.Parameter):
            memo[id(value)] = nn.Parameter(_widened(value), value.requires_grad)
        elif isinstance(value, Tensor):
            memo[id(value)] = _widened(value)
    return copy.deepcopy(module, memo)


def _float_type(module: nn.Module) -> torch.dtype:
    state = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in state if tensor.is_floating_point()), torch.float32)


def _map_leaves(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_leaves(function, item) for item in value)
    return function(value)


def _named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_leaves(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named_leaves(item, f"{name or 'output'}_{index}")
    elif value is not None:
        yield name or "output", value


def _blank(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, Tensor) else value


def _example_arguments(x: Any, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
    row_counts = set()

    def first_rows(value: Any) -> Any:
        if hasattr(value, "to_numpy"):
            value = value.to_numpy()
        if not isinstance(value, Tensor | np.ndarray):
            return value
        if value.ndim:
            row_counts.add(len(value))
            if len(value) == 0:
                raise ValueError("x has no rows; pass at least one example row.")
            value = value[[min(row, len(value) - 1) for row in range(TRACED_ROWS)]]
        tensor = torch.as_tensor(value).detach().cpu().contiguous()
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    example = _map_leaves(first_rows, x)
    if not row_counts:
        raise TypeError(
            f"x is a {type(x).__name__} that holds no array with a batch axis; pass one batch as "
            "an array, a tensor, or a tuple or mapping of them."
        )
    if len(row_counts) > 1:
        raise ValueError(f"The arrays in x have {sorted(row_counts)} rows; give all the same rows.")
    if isinstance(example, dict):
        return (), example
    return tuple(example) if isinstance(example, list | tuple) else (example,), {}


def _plain(output: Any) -> Any:
    """Rebuilds an output from built-in containers, whose classes any reader of the file has."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        items = ((key, _plain(value)) for key, value in output.items())
        return {key: value for key, value in items if value is not None}
    if isinstance(output, list):
        return [_plain(value) for value in output]
    if isinstance(output, tuple):
        return tuple(_plain(value) for value in output)
    # Other objects, such as a language model's attention cache, have no form in a file.
    return output if isinstance(output, Tensor | int | float | torch.SymInt) else None


@contextlib.contextmanager
def _for_serving(module: nn.Module) -> Iterator[None]:
    flags = [(layer, layer.training) for layer in module.modules()]
    # A hook, unlike a wrapper, keeps the names of the arguments and of the weights.
    hook = module.register_forward_hook(lambda _module, _inputs, output: _plain(output))
    try:
        module.eval()
        yield
    finally:
        hook.remove()
        for layer, training in flags:
            layer.training = training


def _free_axes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.export.ShapesCollection:
    batch = torch.export.Dim("batch")
    tokens = kwargs.get("input_ids")
    axes = torch.export.ShapesCollection()
    for _, value in _named_leaves((args, kwargs)):
        if not isinstance(value, Tensor) or value.ndim == 0:
            continue
        if isinstance(tokens, Tensor) and tokens.ndim == 2 and value.shape == tokens.shape:
            axes[value] = {0: batch, 1: torch.export.Dim.AUTO}
        else:
            axes[value] = {0: batch}
    return axes


def _trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[torch.export.ExportedProgram, Any]:
    # An eager call first, so that an input that does not fit fails with the module's own error.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        output = module(*args, **kwargs)
    if not any(isinstance(leaf, Tensor) for _, leaf in _named_leaves(output)):
        raise ValueError(
            f"{type(module).__name__} returns no tensor to export; return a tensor, or a tuple, "
            "list, mapping or dataclass of tensors."
        )
    try:
        axes = _free_axes(args, kwargs)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=axes, strict=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RuntimeError(
            f"{type(module).__name__} cannot be exported with a free batch axis: {reason}\n"
            "Its forward must not branch on tensor values or on the number of rows; write "
            "x.shape[0] for len(x), and torch.where or torch.cond for an if."
        ) from error
    return program, output


def _save_onnx(program: torch.export.ExportedProgram, output: Any, path: Path) -> None:
    from onnxscript import ir

    inputs = set(program.graph_signature.user_inputs)
    names = [f"{name}_output" if name in inputs else name for name, _ in _named_leaves(output)]
    exported = torch.onnx.export(program, output_names=names, optimize=False, verbose=False)
    assert exported is not None
    fixed = _values_without_weights(exported.model.graph, set(program.graph_signature.parameters))
    exported.optimize()
    _store_as_constants(exported.model.graph, fixed)
    axis_names: dict[Any, str] = {}
    for value in exported.model.graph.inputs:
        for size, name in zip(value.shape or (), ["batch", "sequence"], strict=False):
            if not isinstance(size, int):
                axis_names[size.value] = name
    exported.rename_axes(axis_names)
    # The exporter notes a stack trace, with this machine's paths, on every node.
    ir.passes.common.ClearMetadataAndDocStringPass()(exported.model)
    exported.save(path)


def _values_without_weights(graph: Any, parameters: set[str]) -> set[str]:
    fixed = set(graph.initializers) - parameters
    for node in graph:
        if node.op_type == "Shape" or all(v is None or v.name in fixed for v in node.inputs):
            fixed.update(value.name for value in node.outputs)
    return fixed


def _store_as_constants(graph: Any, fixed: set[str]) -> None:
    """Leaves only weights as float initializers, since that is what trainers of ONNX update."""
    from onnxscript import ir

    # Running statistics stay initializers: trainers know them by their place.
    statistics = {
        value for node in graph if node.op_type == "BatchNormalization" for value in node.inputs
    }
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if name not in fixed or value in statistics or not tensor.dtype.is_floating_point():
            continue
        if tensor.nbytes <= MAX_CONSTANT_BYTES:
            del graph.initializers[name]
            node = ir.node("Constant", [], {"value": tensor}, outputs=[value])
            graph.append(node)
    graph.sort()
