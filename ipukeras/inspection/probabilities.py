"""Watches a pass, to tell which of its results are probabilities.

A probability comes from a sigmoid or a softmax, through functions that keep it from 0 to 1.
"""

import contextlib
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipukeras.compiler_core import log, rng, tensor_version, torch_private, trees

Range = tuple[float, float]
_UNIT = 0.0, 1.0  # this very tuple marks values that no arithmetic has touched
_SLACK = 1e-3  # for the small number that people add before a logarithm
_ORIGINS = {"sigmoid", "expit", "special_expit", "softmax", "special_softmax", "softmin"}
_BEGINNINGS = _ORIGINS | {"cond", "map_impl"}
_SAME_RANGE = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "movedim", "t", "T", "mT", "expand", "expand_as", "repeat", "flip"),
    *("getitem", "select", "narrow", "index_select", "gather", "split", "chunk", "unbind"),
    *("contiguous", "clone", "detach", "float", "double", "half", "bfloat16", "to", "type_as"),
    *(
        "ravel",
        "swapaxes",
        "swapdims",
        "moveaxis",
        "tensor_split",
        "roll",
        "tile",
        "take_along_dim",
    ),
    *("type", "cpu", "cuda", "nan_to_num", "mean", "amax", "amin", "median", "interpolate"),
    *(f"{kind}_pool{n}d" for kind in ("avg", "max", "adaptive_avg", "adaptive_max") for n in "123"),
}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ARITHMETIC |= {"div": operator.truediv, "truediv": operator.truediv}


def can_be_watched(module: nn.Module) -> bool:
    """A watcher would turn off the fused attention of eval mode, and compiled layers."""
    return not any(
        (isinstance(layer, nn.MultiheadAttention) and not layer.training)
        or torch_private.is_compiled(layer)
        for layer in torch_private.layers_in(module)
    )


def _version(tensor: Tensor) -> int:
    plainly = torch_private.without_overrides
    return 0 if plainly(Tensor.is_inference, tensor) else plainly(tensor_version, tensor)


class ProbabilityWatcher(TorchFunctionMode):
    """Follows the range of each tensor that descends from a sigmoid or a softmax."""

    def __init__(self) -> None:
        super().__init__()
        self._ranges = WeakIdKeyDictionary()  # each with the version that it holds for
        self._has_begun = False  # until it has, most calls need no look

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch_private.without_compiling(), self:
            yield

    def is_probability(self, value: Any, without_arithmetic: bool) -> bool:
        found = self._range_of(value) if isinstance(value, Tensor) else None
        if without_arithmetic:
            return found is _UNIT
        return found is not None and found[0] >= -_SLACK and found[1] <= 1 + _SLACK

    def _range_of(self, value: Any) -> Range | None:
        if isinstance(value, numbers.Real):
            return float(value), float(value)
        known = self._ranges.get(value) if isinstance(value, Tensor) else None
        return known[0] if known and known[1] == _version(value) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._has_begun and getattr(func, "__name__", "").strip("_") not in _BEGINNINGS:
            return func(*args, **kwargs or {})
        if torch.compiler.is_compiling():  # the branches of a `torch.cond`, say
            return func(*args, **kwargs or {})
        self._has_begun = True
        if func in (torch.ops.higher_order.cond, torch.ops.higher_order.map_impl):
            return self._control_flow(func, args)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
        given = args or tuple(kwargs.values())[:1]
        found = _UNIT if name in _ORIGINS else None
        if found is None and given and self._ranges:
            found = self._range_after(name, given, kwargs)
        result = func(*args, **kwargs)
        if found is None:
            return result
        if name == "sum":
            terms = given[0].numel() / max(result.numel(), 1)
            found = found[0] * terms, found[1] * terms
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, Tensor) and each.is_floating_point():
                self._ranges[each] = found, _version(each)
        return result

    def _control_flow(self, func: Any, args: Sequence[Any]) -> Any:
        """The operator hides its branch, so torch's trace of that is run once more, in view."""
        result = func(*args)
        tensors = trees.flatten(result)[0]
        with (
            log.tolerating("a branch of torch's control flow cannot be watched"),
            rng.preserved({tensor.device for tensor in tensors}),
            torch.no_grad(),
            self,
        ):
            if func is torch.ops.higher_order.cond:
                predicate, if_true, if_false, operands = args
                seen = (if_true if predicate else if_false)(*operands)
            else:
                body, mapped, operands = args
                seen = body(*(each[0] for each in mapped), *operands)
            for tensor, twin in zip(tensors, trees.flatten(seen)[0], strict=True):
                self._ranges[tensor] = self._range_of(twin), _version(tensor)
        return result

    def _range_after(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Range | None:
        if name in ("cat", "concat", "stack"):
            parts = list(map(self._range_of, args[0]))
            ends = [end for part in parts for end in part or ()]
            return (min(ends), max(ends)) if all(parts) and ends else None
        if (first := self._range_of(args[0])) is None or name in _SAME_RANGE:
            return first
        if name in ("max", "min", "sum"):  # of one tensor, along axes
            return None if any(isinstance(each, Tensor) for each in args[1:]) else first
        if name in ("clamp", "clip", "clamp_min", "clamp_max"):
            limits = [each for each in (*args[1:], *kwargs.values()) if each is not None]
            are_within = all(isinstance(n, numbers.Real) and 0 <= float(n) <= 1 for n in limits)
            return (min(first[0], 0), max(first[1], 1)) if are_within else None
        if len(args) != 2 or kwargs or (second := self._range_of(args[1])) is None:
            return None
        if name not in _ARITHMETIC and name[1:] in _ARITHMETIC:  # reflected, or in place
            first, second = (second, first) if name[0] == "r" else (first, second)
            name = name[1:]
        if name not in _ARITHMETIC or ("div" in name and second[0] <= 0 <= second[1]):
            return None
        ends = [_ARITHMETIC[name](a, b) for a in first for b in second]
        return min(ends), max(ends)
