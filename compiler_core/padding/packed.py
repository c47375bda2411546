"""A padded tensor of which only the real tokens have values.

The padding is not there to be read. So a pass that gets to its end has not depended on it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import torch_private

Rule = Callable[..., Any]  # (the function, *its arguments)
RULES: dict[Any, Rule] = {}  # by function, or by name for every spelling in torch
METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "requires_grad"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex"),
    *("element_size", "__len__"),
}


class NeedsPadding(Exception):
    """The pass does something of which we cannot show that it ignores the padding."""


def require(condition: Any) -> None:
    if not condition:
        raise NeedsPadding


def rule(names: str, rules: dict[Any, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        rules.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Packing:
    """What the packed tensors of one pass share."""

    def __init__(self) -> None:
        self.alive: list[weakref.ref[Packed]] = []
        self.lent: list[tuple[Tensor, int]] = []  # copies that stand for views, with their versions
        self.has_failed = False  # remembered, since the module may catch the error
        self.has_gradients = torch.is_grad_enabled()

    def has_leaked(self) -> bool:
        """Whether the module keeps a packed tensor, or has written through what is no view."""
        is_written = any(
            torch_private.tensor_version(copy) != version for copy, version in self.lent
        )
        return is_written or any(each() is not None for each in self.alive)


class Tokens:
    """Which positions are real. `kept` has a dimension for each axis that counts tokens."""

    def __init__(self, kept: Tensor, packing: Packing) -> None:
        self.kept, self.packing = kept, packing

    @functools.cached_property
    def places(self) -> tuple[Tensor, ...]:
        return self.kept.nonzero(as_tuple=True)

    @functools.cached_property
    def positions(self) -> Tensor:
        return self.kept.flatten().nonzero()[:, 0]

    def equals(self, other: "Tokens") -> bool:
        return self is other or torch.equal(self.kept, other.kept)


class Packed(Tensor):
    """`rows` is (real tokens, *the other dimensions), and `axes` are those that count tokens."""

    rows: Tensor
    tokens: Tokens
    axes: tuple[int, ...]
    dims: tuple[int, ...]  # the shape, without a call through `__torch_function__`
    unknown: Tensor | None  # entries of `rows` without a value: the scores of padded keys
    has_firm_zeros = False  # which pass no gradient on, as those of a softmax
    aliases: list[Any]  # references to what would share its memory

    @staticmethod
    def __new__(cls, rows: Tensor, tokens: Tokens, axes: Sequence[int]) -> "Packed":
        dims = list(rows.shape[1:])
        for axis, size in sorted(zip(axes, tokens.kept.shape, strict=True)):
            dims.insert(axis, size)
        packed = torch_private.without_memory(cls, dims, rows)
        packed.rows, packed.tokens, packed.axes = rows, tokens, tuple(axes)
        packed.dims, packed.unknown = tuple(dims), None
        packed.aliases = [weakref.ref(packed)]
        tokens.packing.alive += packed.aliases
        return packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        if name in METADATA:
            return torch_private.without_overrides(func, *args, **kwargs)
        given = packed_among((*args, *kwargs.values()))
        packing = given[0].tokens.packing
        try:
            apply = RULES.get(name.strip("_"))
            # A custom autograd function turns gradients off, and would know nothing of `rows`.
            if apply is None or "out" in kwargs or torch.is_grad_enabled() != packing.has_gradients:
                raise NeedsPadding(name)
            require(hasattr(apply, "takes_unknown") or all(x.unknown is None for x in given))
            writes = name.endswith("_") and not name.endswith("__")
            if writes or name in _IN_PLACE or kwargs.get("inplace"):
                return _in_place(apply, func, args, kwargs)
            return apply(func, *args, **kwargs)
        except Exception:
            packing.has_failed = True
            raise

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in packed_among((*args, *(kwargs or {}).values())):
            each.tokens.packing.has_failed = True
        raise NeedsPadding(str(func))

    def like(self, rows: Tensor) -> "Packed":
        return Packed(rows, self.tokens, self.axes)

    def viewed_as(self, result: "Packed") -> "Packed":
        self.aliases += result.aliases
        result.aliases, result.has_firm_zeros = self.aliases, self.has_firm_zeros
        return result

    def lend(self, copy: Tensor) -> Tensor:
        """Notes a plain tensor that would have been a view of this one."""
        self.aliases.append(lambda: copy)
        self.tokens.packing.lent.append((copy, torch_private.tensor_version(copy)))
        return copy

    @property
    def leads(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))

    def row_dim(self, dim: int) -> int:
        """Where `rows` has a dimension that does not count tokens."""
        dim = range(len(self.dims))[dim]
        require(dim not in self.axes)
        return 1 + dim - sum(axis < dim for axis in self.axes)

    def kept(self) -> Tensor:
        """`tokens.kept`, with all the dimensions of this tensor."""
        kept = self.tokens.kept
        spread = kept.view(*kept.shape, *[1] * (self.rows.ndim - 1))
        return spread.movedim(tuple(range(kept.ndim)), self.axes)

    def unpacked(self) -> Tensor:
        """With zeros for padding."""
        kept, others = self.tokens.kept, self.rows.shape[1:]
        flat = self.rows.new_zeros(kept.numel(), *others)
        whole = flat.index_copy_(0, self.tokens.positions, self.rows).view(*kept.shape, *others)
        return whole.movedim(tuple(range(kept.ndim)), self.axes)

    def rows_of(self, whole: Tensor) -> Tensor:
        """What a plain tensor that broadcasts against this one holds at the real tokens."""
        return rows_of(whole[(None,) * (len(self.dims) - whole.ndim)], self.tokens, self.axes)


def rows_of(whole: Tensor, tokens: Tokens, axes: tuple[int, ...]) -> Tensor:
    first, count = whole.movedim(axes, tuple(range(len(axes)))), len(axes)
    if all(size == 1 for size in first.shape[:count]):
        return first.flatten(0, count - 1)
    first = first.expand(*tokens.kept.shape, *first.shape[count:])
    if first.is_contiguous() or first.requires_grad:  # the gradient of an index is slow
        return first.flatten(0, count - 1).index_select(0, tokens.positions)
    return first[tokens.places]


def unpacked(value: Any) -> Any:
    return value.unpacked() if isinstance(value, Packed) else value


def packed_among(values: Sequence[Any]) -> list[Packed]:
    inner = (each for value in values if isinstance(value, list | tuple) for each in value)
    return [each for each in (*values, *inner) if isinstance(each, Packed)]


_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__iand__", "__ior__"}


def _in_place(apply: Rule, func: Any, args: Any, kwargs: Any) -> Packed:
    """Only where nothing else would see the change."""
    target = args[0]
    require(isinstance(target, Packed) and sum(each() is not None for each in target.aliases) == 1)
    copy = target.like(target.rows.clone())
    copy.unknown = target.unknown
    result = apply(func, copy, *args[1:], **kwargs)
    if not isinstance(result, Packed):
        result = target.like(target.rows_of(result))
    require((result.dims, result.axes) == (target.dims, target.axes))
    target.rows, target.unknown = result.rows, result.unknown
    target.has_firm_zeros = result.has_firm_zeros
    torch_private.without_overrides(Tensor.requires_grad_, target, result.rows.requires_grad)
    return target
