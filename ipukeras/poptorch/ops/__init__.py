"""These are PopTorch's operations and hints for `forward`. All of them also work on the host."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from ipukeras.compiler_core import marks, trees, widen
from ipukeras.poptorch._errors import (
    Error,
    require,
    require_bool,
    require_int,
    require_proportion,
    require_type,
)
from ipukeras.poptorch.enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode
from ipukeras.poptorch.forward.casting import tensors_in
from ipukeras.poptorch.forward.forward_pass import current_pass, mark_loss, on_host

Tensor = torch.Tensor

# They would name operations in an IPU's profile. Modules' hooks call them, on the host too.
_scopes = torch.library.Library("poptorch", "FRAGMENT")
for _schema in ("push_name_scope(str name) -> ()", "pop_name_scope() -> ()"):
    _scopes.impl(_scopes.define(_schema), lambda *_: None, "CompositeImplicitAutograd")


def stay_eager(reason: str) -> None:
    """Tells the executor that a compiled step would leave out what Python does here."""
    if forward_pass := current_pass():
        forward_pass.eager_reason = reason


def _require_tensor(operation: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise Error(f"You may only pass tensors to poptorch.{operation}, got {type(value)}.")
    return value


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Marks `x` as the loss to train on, after reducing it by "sum", "mean" or "none"."""
    require(
        reduction in ("sum", "mean", "none"),
        f'Unsupported reduction type {reduction!r}: use "sum", "mean" or "none".',
    )
    _require_tensor("identity_loss", x)
    if reduction == "mean":
        return mark_loss((x if x.is_floating_point() else x.float()).mean())
    return mark_loss(x.sum() if reduction == "sum" else x)


def nop(tensor: Tensor) -> Tensor:
    return _require_tensor("nop", tensor)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    require_proportion("available_memory_proportion", available_memory_proportion)
    return _require_tensor("set_available_memory", tensor)


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    require_type("mode", mode, OverlapMode)
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    require_type("mode", mode, OverlapMode)
    return output_tensors


def recomputationCheckpoint(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Marks tensors to be stored for the backward pass, with what lies between recomputed."""

    def keep(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(keep, item))
        marks.checkpoint()
        return _require_tensor("recomputationCheckpoint", item)

    return keep(tensors[0] if len(tensors) == 1 else tensors)


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """Returns the tensor. An executor also prints it, and its gradient, to standard error."""
    formats = {"auto": "g", "fixed": "f", "scientific": "e", "none": "g"}
    require(float_format in formats, f"float_format must be one of {list(formats)}.")
    _require_tensor("ipu_print_tensor", tensor)
    stay_eager("it calls ipu_print_tensor")
    forward_pass = current_pass()
    if forward_pass is None:
        return tensor

    def number(value: Any) -> str:
        style = formats[float_format]
        shortest = float(str(value))  # as few digits as tell it from its neighbours
        return f"{shortest if style == 'g' else value:.{digits}{style}}"

    def written(values: np.ndarray, is_long: bool, indent: str) -> str:
        if values.ndim < 2:
            return np.array2string(
                values,
                max_line_width=max_line_width or sys.maxsize,
                separator=separator,
                threshold=0 if is_long else sys.maxsize,
                edgeitems=edge_items,
                formatter={"float_kind": number},
            )
        is_cut, inner = is_long and len(values) > 2 * edge_items, f"{indent} "
        rows = [*values[:edge_items], None, *values[-edge_items:]] if is_cut else list(values)
        lines = ["..." if row is None else written(row, is_long, inner) for row in rows]
        return "".join(["[", *(f"\n{inner}{line}" for line in lines), f"\n{indent}]"])

    def show(label: str, value: Tensor) -> None:
        values = widen(value.detach().cpu()).numpy()
        text = written(values, values.size > (summarise_threshold or sys.maxsize), "")
        text = text.translate({ord("["): open_bracket, ord("]"): close_bracket})
        print(f"{label}: {text}" if label else text, file=sys.stderr, flush=True)

    result = tensor.clone()
    if not (forward_pass.is_compiling or forward_pass.is_finished):
        show(title, tensor)
        if print_gradient and result.requires_grad:
            result.register_hook(lambda gradient: show(f"{title}_gradient", gradient))
    return result


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """Returns the product. Splitting it saves memory only on an IPU, so the rest are hints."""
    require_type("mode", mode, MatMulSerializationMode)
    require_int("factor", factor, minimum=0)
    require_bool("keep_precision", keep_precision)
    return torch.matmul(lhs, rhs)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _loop_inputs(inputs: Any) -> list[Tensor]:
    expectation = "poptorch.for_loop expects input tensors (inputs) to be a list of tensors."
    if not isinstance(inputs, list):
        raise ValueError(f"{expectation} (Object is not list)")
    for index, item in enumerate(inputs):
        if not isinstance(item, Tensor):
            raise ValueError(
                f"{expectation} (Object contained in list at index {index} is not torch.tensor)"
            )
    # The body gets copies, as it would on an IPU, so it may change them in place.
    return [item.clone() for item in inputs]


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Calls `body` `count` times, each time on its last outputs."""
    values = _loop_inputs(inputs)
    for _ in range(require_int("count", count, minimum=0)):
        values = _as_list(body(*values))
        if len(values) != len(inputs):
            raise Error(
                f"The body of poptorch.for_loop takes {len(inputs)} tensors but returned "
                f"{len(values)}: its outputs are its next inputs."
            )
    return values


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: list[Tensor],
    else_body: Callable[..., Any],
    else_inps: list[Tensor],
) -> list[Tensor]:
    """Returns the results of one of two branches, as a list."""
    stay_eager("poptorch.cond branches on data")
    body, inputs = (then_body, then_inps) if condition else (else_body, else_inps)
    return _as_list(body(*trees.map_tensors(torch.clone, _as_list(inputs))))


def _positions(tensor: Tensor, start: Tensor | int, size: int, step: int) -> Tensor:
    offsets = torch.arange(0, size, step, device=tensor.device)
    return offsets + (start.reshape(()).long() if isinstance(start, Tensor) else start)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Returns `tensor[start : start + size : step]` along `dim`, where `start` is a tensor."""
    require_int("size", size)
    require_int("step", abs(step))
    positions = _positions(tensor, start, size if step > 0 else -size, step)
    return tensor.index_select(dim, positions % tensor.shape[dim])  # an IPU's slices wrap round


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """Returns a copy of `input` with `src` in place of `[start : start + size]` along `dim`."""
    if input.dim() != src.dim():
        raise Error(
            f"input and src tensors must have same dimensionality. ({input.dim()}) vs ({src.dim()})"
        )
    if input.dtype != src.dtype:
        raise Error(f"input and src tensor must have same dtype. ({input.dtype} vs {src.dtype})")
    if src.shape[dim] != size:
        raise Error(f"dynamic_update was given size={size}, but src has {src.shape[dim]} there.")
    return input.index_copy(dim, _positions(input, start, size, 1) % input.shape[dim], src)


class CPU:
    """Calling it runs `layer_to_call` on the host, in the middle of a forward pass."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function = layer_to_call
        self._id = require_type("ID", ID, str)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        stay_eager(f"it calls the host through poptorch.CPU {self._id!r}")
        devices = [tensor.device for tensor in tensors_in(inputs)]
        with on_host():
            result = self._function(*trees.map_tensors(Tensor.cpu, inputs), **kwargs)
        return trees.map_tensors(lambda each: each.to(devices[0]), result) if devices else result


class MultiConv:
    """An IPU would plan the convolutions inside this context together. Its settings are hints."""

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        for item in _as_list(value):
            require_proportion("availableMemoryProportions", item)
        return self

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        if any(item not in (torch.float32, torch.float16) for item in _as_list(value)):
            raise ValueError(f"Invalid partials types {value!r}: use torch.float or torch.half.")
        return self

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        for item in _as_list(value):
            require_bool("enableConvDithering", item)
        return self

    def planType(self, value: MultiConvPlanType) -> Self:
        is_known = value is None or isinstance(value, MultiConvPlanType)
        require(is_known, f"Invalid plan type! Give a poptorch.MultiConvPlanType, not {value!r}.")
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        require_int("perConvReservedTiles", value, minimum=0)
        return self

    def cycleBackOff(self, value: float) -> Self:
        require_proportion("cycleBackOff", value)
        return self

    def __enter__(self) -> Self:
        if forward_pass := current_pass():
            if forward_pass.is_in_multi_conv:
                raise Error("Nested poptorch.MultiConv is not supported.")
            forward_pass.is_in_multi_conv = True
            self._convolutions_before = forward_pass.convolution_count
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if forward_pass := current_pass():
            forward_pass.is_in_multi_conv = False
            if forward_pass.convolution_count == self._convolutions_before and not error_type:
                raise Error("Unexpected end_multi_conv: the MultiConv holds no convolution.")


class NameScope(contextlib.nullcontext):
    """On an IPU, this context would name its operations in the profile."""

    def __init__(self, name: str) -> None:
        super().__init__(self)
        self.name = require_type("name", name, str)


class Attribute(contextlib.nullcontext):
    """On an IPU, this context would attach PopART attributes, each a dict, to its operations."""

    def __init__(self, **kwargs: dict[str, Any]) -> None:
        super().__init__(self)
        self.attributes = {name: require_type(name, value, dict) for name, value in kwargs.items()}
