"""Writes a module as a `.pt2` or `.onnx` file that runs without ipukeras."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import io
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras import data, integrations
from ipukeras.compiler_core import (
    HALF_TYPES,
    disk,
    disposable,
    lazy_layers,
    quantised,
    reach,
    submodules,
    torch_private,
    trees,
)
from ipukeras.engine import training_data
from ipukeras.engine.devices import float_type
from ipukeras.saving import plain

__all__ = ["export_module"]

# torch.export takes a size of 0 or 1 for a constant.
TRACED_ROWS = 2
# Only initializers can move to a data file when a model outgrows one protobuf.
MAX_CONSTANT_BYTES = 2**24
# Named in ONNX files. It tells PopART sessions that even a scalar initializer is a weight.
PRODUCER = "ipukeras"
# The key of an ONNX file's metadata that lists, as JSON, the weights that were frozen.
FROZEN = "ipukeras.frozen"
# They hold source lines, and paths of this machine.
_NOTES_OF_ORIGIN = ("stack_trace", "from_node")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def export_module(
    module: nn.Module,
    path: str | os.PathLike[str],
    x: Any,
    tokeniser: data.Normaliser | None = None,
) -> None:
    """Writes `module` in eval mode, for the CPU, with 16-bit weights widened to float32.

    `x` is example input, in any form that `predict` takes. Axis 0 is free in the file, and so is
    the length of each table of token ids and of the inputs shaped like it. The module is left as
    it was, and so is `path` if anything fails. `tokeniser` reads an `x` that may be text.
    """
    path = disk.as_path("path", path)
    _check_format(path)
    disk.require_writable(path)
    if quantised.are_in(module):
        raise ValueError(
            "Quantised weights cannot be exported. Call save_pretrained(folder, merge=True), and "
            "export the model that is loaded from there."
        )
    arguments = _example_arguments(x, tokeniser or data.Normaliser(float_type(module)))
    if named := integrations.inner_adapter(module).for_export(*arguments):
        arguments = (), named
    arguments = arguments[0], _with_free_lengths(arguments[1])
    module = _portable(module)
    is_onnx = path.suffix.lower() == ".onnx"
    # Not on a copy, since `eval()` may merge weights, which the file must then hold.
    with submodules.in_eval_mode(module), warnings.catch_warnings():
        # torch's recurrent layers set off this warning of torch's, and come to no harm.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        with disposable(module) as copies:
            arguments, output = _try_out(_for_serving(copies.of(module), is_onnx), *arguments)
        with disposable(module, has_values=False) as copies:
            program = _trace(_for_serving(copies.of(module), is_onnx), *arguments)
        with disk.written_aside(path) as aside:
            if is_onnx:
                inputs = _input_names(module, arguments)
                _save_onnx(program, inputs, _token_tables(arguments[1]), output, aside)
            else:
                _save_pt2(program, arguments, aside)


def _save_pt2(program: torch.export.ExportedProgram, arguments: Arguments, path: Path) -> None:
    # The archive stores its example inputs, which would be rows of the user's data.
    program.example_inputs = trees.map_tensors(torch.zeros_like, arguments)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            for note in _NOTES_OF_ORIGIN:
                node.meta.pop(note, None)
    data = io.BytesIO()  # a failed write inside torch's zip writer aborts the interpreter
    torch.export.save(program, data)
    path.write_bytes(data.getbuffer())


def _check_format(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(f"path={str(path)!r} must end in .pt2 or .onnx, which chooses the format.")
    if suffix == ".onnx" and not all(map(importlib.util.find_spec, ["onnx", "onnxscript"])):
        raise ImportError("Writing .onnx files needs the extra: pip install 'ipukeras[onnx]'.")


def _is_portable(tensor: Tensor) -> bool:
    """Not so a view of a larger tensor, which would be stored with all of that."""
    is_sparse = tensor.layout is not torch.strided
    is_whole = is_sparse or (tensor.is_contiguous() and plain.fills_its_storage(tensor))
    return tensor.is_cpu and tensor.dtype not in HALF_TYPES and is_whole


def _converted(tensor: Tensor) -> Tensor:
    if _is_portable(tensor):
        return tensor
    dtype = torch.float32 if tensor.dtype in HALF_TYPES else tensor.dtype
    values = tensor.detach().to("cpu", dtype, copy=True)
    values = values.contiguous() if values.layout is torch.strided else values
    is_weight = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_weight else values


def _portable(module: nn.Module) -> nn.Module:
    """The module itself or, unless all its tensors can be stored as they are, a converted copy."""
    if lazy_layers.is_lazy(module):
        raise ValueError("The module has lazy layers with no weights yet; train or load it first.")
    tensors = reach.Reach(module).tensors
    if all(map(_is_portable, tensors)):
        return module
    # Seeding deepcopy's memo converts each tensor once, keeps ties and uses no device memory.
    return copy.deepcopy(module, {id(tensor): _converted(tensor) for tensor in tensors})


def _named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_leaves(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named_leaves(item, f"{name or 'output'}_{index}")
    elif value is not None:
        yield name or "output", value


def _example_arguments(x: Any, normaliser: data.Normaliser) -> Arguments:
    """The first rows of `x`, read as `predict` reads them."""
    source = data.adapt(
        training_data.prepared(data.Batch(x), normaliser, None, 0), normaliser, keeps_order=True
    )
    with contextlib.closing(data.Feed(source, None)) as feed:
        batch = feed.peek(0)
    assert batch is not None

    def first_rows(leaf: Any) -> Any:
        if isinstance(leaf, trees.Rows):
            raise TypeError(
                "x holds text or rows of different shapes, but a file's inputs are tensors. "
                "Tokenise, pad or resize first, or give the model a processor."
            )
        if isinstance(leaf, Tensor) and leaf.ndim:
            leaf = leaf[[min(row, len(leaf) - 1) for row in range(TRACED_ROWS)]]
        return _converted(leaf) if isinstance(leaf, Tensor) else leaf

    example = trees.map_leaves(first_rows, batch.x)
    if isinstance(example, dict):
        return (), example
    return tuple(example) if type(example) in (list, tuple) else (example,), {}


def _token_tables(kwargs: dict[str, Any]) -> dict[str, str]:
    """For each input with an axis of tokens, the prefix of the ids that it goes with."""
    tensors = {name: each for name, each in _named_leaves(kwargs) if isinstance(each, Tensor)}
    shapes = {
        name.removesuffix("input_ids"): each.shape
        for name, each in tensors.items()
        if name.endswith("input_ids") and each.ndim == 2
    }
    return {  # the longest prefix wins
        name: prefix
        for prefix in sorted(shapes, key=len)
        for name, each in tensors.items()
        if name.startswith(prefix) and each.shape == shapes[prefix]
    }


def _with_free_lengths(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A trace would take one token for a constant, and might take equal lengths for one."""
    tables, lengths, resized = _token_tables(kwargs), dict[str, int](), {}
    for name, prefix in tables.items():
        if (table := kwargs.get(name)) is None:
            continue
        if prefix not in lengths:
            # Shorter ones come first, since the example may fill the model's positions.
            options = (*range(table.shape[1], 1, -1), *range(2, len(tables) + 2))
            lengths[prefix] = next(each for each in options if each not in lengths.values())
        resized[name] = table[:, torch.arange(lengths[prefix]) % table.shape[1]]
    return kwargs | resized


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


def _for_serving(module: nn.Module, copies_outputs: bool) -> nn.Module:
    """ONNX has one name for each value, so an input that is handed back must be a copy."""

    def simplify(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        output = _plain(output)
        return trees.map_tensors(torch.clone, output) if copies_outputs else output

    # A hook, unlike a wrapper, keeps the names of the arguments and of the weights.
    module.register_forward_hook(simplify)
    return module


def _free_axes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.export.ShapesCollection:
    batch = torch.export.Dim("batch")
    tables = _token_tables(kwargs)
    axes = torch.export.ShapesCollection()
    for name, value in (*_named_leaves(args), *_named_leaves(kwargs)):
        if not isinstance(value, Tensor) or value.ndim == 0:
            continue
        if name in tables:
            axes[value] = {0: batch, 1: torch.export.Dim.AUTO}
        else:
            axes[value] = {0: batch}
    return axes


def _try_out(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Arguments, Any]:
    """Calls the module eagerly, so that an input that does not fit fails with its own error.

    Returns the arguments to export with, which lack labels that only a loss needs, and the output.
    """

    def call(keywords: dict[str, Any]) -> tuple[Arguments, Any]:
        # On copies, which the module may overwrite.
        positional, named = trees.map_tensors(torch.clone, (args, keywords))
        with torch.no_grad():
            return (args, keywords), module(*positional, **named)

    labels = inspect.signature(module.forward).parameters.get("labels")
    unlabelled = {name: value for name, value in kwargs.items() if name != "labels"}
    arguments, output = call(kwargs if labels else unlabelled)
    has_loss = isinstance(output, dict) and "loss" in output
    if has_loss and "labels" in kwargs and labels and labels.default is not labels.empty:
        arguments, output = call(unlabelled)
    if not any(isinstance(leaf, Tensor) for _, leaf in _named_leaves(output)):
        raise ValueError(
            f"{type(module).__name__} returns no tensor to export; return a tensor, or a tuple, "
            "list, mapping or dataclass of tensors."
        )
    return arguments, output


def _name_keywords(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """torch cannot run its checks of sizes on what went into `**kwargs`, as under PEFT."""
    signature = inspect.signature(module.forward)
    if not args and not kwargs.keys() <= signature.parameters.keys():
        named = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in kwargs]
        module.forward = functools.partial(module.forward)
        vars(module.forward)["__signature__"] = inspect.Signature(named)


def _trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.export.ExportedProgram:
    try:
        axes = _free_axes(args, kwargs)
        _name_keywords(module, args, kwargs)
        # Without gradients, attention layers take a fused path that only this torch can run.
        with torch.enable_grad(), torch_private.leaving_no_buffer_hook():
            return torch.export.export(module, args, kwargs, dynamic_shapes=axes, strict=False)
    except Exception as error:
        reason = _first_line(error)
        raise RuntimeError(
            f"{type(module).__name__} cannot be exported with a free batch axis: {reason}\n"
            "Its forward must not branch on tensor values or on the number of rows; write "
            "x.shape[0] for len(x), and torch.where or torch.cond for an if."
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _input_names(module: nn.Module, arguments: Arguments) -> list[str]:
    """As the user spelt them: torch makes them lower-case."""
    args, kwargs = arguments
    positional = inspect.signature(module.forward).bind_partial(*args).arguments
    named = _named_leaves({**positional, **kwargs})
    return [name for name, value in named if isinstance(value, Tensor)]


def _save_onnx(
    program: torch.export.ExportedProgram,
    inputs: list[str],
    tables: dict[str, str],
    output: Any,
    path: Path,
) -> None:
    from onnxscript import ir

    names = [f"{name}_output" if name in inputs else name for name, _ in _named_leaves(output)]
    # With a bias that needs a gradient, as T5's does, the strides of attention's result would
    # differ from one of the exporter's passes to the next.
    for node in program.graph.find_nodes(op="placeholder"):
        node.meta["val"] = trees.map_tensors(Tensor.detach, node.meta["val"])
    try:
        exported = torch.onnx.export(
            program, input_names=inputs, output_names=names, optimize=False, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise RuntimeError(
            f"The module cannot be written as ONNX: {_first_line(cause)}\n"
            "Export it as .pt2, or replace that operator."
        ) from error
    assert exported is not None
    with _weights_hidden(exported.model.graph, set(program.graph_signature.parameters)):
        exported.optimize()
        _store_as_constants(exported.model.graph)
    axis_names: dict[Any, str] = {}
    for value in exported.model.graph.inputs:
        free = "batch", f"{tables.get(str(value.name), '')}sequence"
        for size, name in zip(value.shape or (), free, strict=False):
            if not isinstance(size, int):
                axis_names[size.value] = name
    exported.rename_axes(axis_names)
    # The exporter notes a stack trace, with this machine's paths, on every node.
    ir.passes.common.ClearMetadataAndDocStringPass()(exported.model)
    exported.model.producer_name, exported.model.producer_version = PRODUCER, None
    weights = exported.model.graph.initializers
    frozen = [
        n for n, each in program.named_parameters() if n in weights and not each.requires_grad
    ]
    if frozen:
        exported.model.metadata_props[FROZEN] = json.dumps(sorted(frozen))
    exported.save(path)


@contextlib.contextmanager
def _weights_hidden(graph: Any, parameters: set[str]) -> Iterator[None]:
    """Makes inputs of the weights for a while, so that the file can be trained as the module can.

    The optimiser would fold, transpose and rename them, drop a zero bias, and tie equal ones.
    """
    norms = [node for node in graph if node.op_type == "BatchNormalization"]
    kept = parameters | {statistic.name for node in norms for statistic in node.inputs[3:]}
    weights = [graph.initializers.pop(name) for name in list(graph.initializers) if name in kept]
    tensors = [weight.const_value for weight in weights]
    for weight in weights:
        weight.const_value = None
        graph.inputs.append(weight)
    yield
    for weight, tensor in zip(weights, tensors, strict=True):
        graph.inputs.remove(weight)
        if weight.uses() or weight.is_graph_output():
            weight.const_value = tensor
            graph.register_initializer(weight)


def _store_as_constants(graph: Any) -> None:
    """Trainers of ONNX update float initializers, so fixed tensors must not be among them."""
    from onnxscript import ir

    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor.dtype.is_floating_point() and tensor.nbytes <= MAX_CONSTANT_BYTES:
            del graph.initializers[name]
            graph.append(ir.node("Constant", [], {"value": tensor}, outputs=[value]))
    graph.sort()
