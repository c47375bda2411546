"""A padded tensor of which only the real tokens have values.

The padding is not there to be read. So a pass that gets to its end has not depended on it.

The tensor has two forms. As rows, one for each token, it does no work on padding. A function that
no rule in `RULES` can apply to rows goes to `SPREAD_RULES`, which work on the whole shape and
follow the entries that have no value. The next product by a weight makes rows again.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.padding.spread import KNOWN, Spread, states_of, tightened
from ipukeras.compiler_core.padding.tokens import NeedsPadding, Packing, Tokens, require
from ipukeras.compiler_core.utils import torch_private

Rule = Callable[..., Any]  # (the function, *its arguments)
RULES: dict[str, Rule] = {}  # by name, for every spelling in torch
SPREAD_RULES: dict[str, Rule] = {}
METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "requires_grad"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex"),
    *("element_size", "__len__", "is_inference", "_version"),
}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__iand__", "__ior__"}
_IN_PLACE |= {"__setitem__"}
_whole_of = operator.attrgetter("whole")
_HALVES = torch.float16, torch.bfloat16


def rule(names: str, rules: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        rules.update(dict.fromkeys(names.split(), function))
        return function

    return register


def spread_rule(names: str) -> Callable[[Rule], Rule]:
    return rule(names, SPREAD_RULES)


@functools.lru_cache(maxsize=256)
def _whole_shape(of_rows: torch.Size, of_tokens: torch.Size, axes: tuple[int, ...]) -> torch.Size:
    dims = list(of_rows[1:])
    for axis, size in sorted(zip(axes, of_tokens, strict=True)):
        dims.insert(axis, size)
    return torch.Size(dims)


class Packed(Tensor):
    """It has either `whole`, or else `rows`, `tokens` and `axes`."""

    rows: Tensor  # (tokens, *the other dimensions)
    tokens: Tokens
    axes: tuple[int, ...]  # those that count tokens
    whole: Spread | None = None
    dims: torch.Size
    packing: Packing
    aliases: list[Any]  # references to what would share its memory
    is_checkpointed = False  # so autograd may hold it until the backward pass
    shape: Any = property(operator.attrgetter("dims"))  # without `__torch_function__`

    @staticmethod
    def __new__(cls, rows: Tensor, tokens: Tokens, axes: Sequence[int]) -> "Packed":
        axes = tuple(axes)
        packed = cls._blank(_whole_shape(rows.shape, tokens.kept.shape, axes), rows, tokens.packing)
        packed.rows, packed.tokens, packed.axes = rows, tokens, axes
        return packed

    @classmethod
    def _blank(cls, dims: torch.Size, like: Tensor, packing: Packing) -> "Packed":
        packed = torch_private.without_memory(cls, dims, like)
        packed.dims, packed.packing, packed.aliases = dims, packing, [weakref.ref(packed)]
        packing.alive += packed.aliases
        return packed

    @classmethod
    def holding(cls, whole: Spread, packing: Packing) -> "Packed":
        packed = cls._blank(whole.values.shape, whole.values, packing)
        packed.whole = whole
        return packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        if name in METADATA:
            return torch_private.without_overrides(func, *args, **kwargs)
        if name == "detach" and args[0].packing.is_over and not torch.is_grad_enabled():
            return args[0]  # to a checkpoint that keeps the input of another inside it
        return applied(name, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default and (x := args[0]).packing.is_over:
            return x.like(x.rows) if x.whole is None else cls.holding(x.whole, x.packing)
        for each in packed_among((*args, *(kwargs or {}).values())):
            each.packing.has_failed = True
        raise NeedsPadding(str(func))

    def like(self, rows: Tensor) -> "Packed":
        """`rows` must come from this tensor's by a function that is the same for each token."""
        return Packed(rows, self.tokens, self.axes)

    def varied(self, rows: Tensor) -> "Packed":
        """`rows` may depend on the position."""
        return Packed(rows, self.tokens.uniform_if(False), self.axes)

    def result(self, values: Tensor, states: Tensor) -> Tensor:
        """Returns what a spread rule has found, as a plain tensor if all of it is known."""
        whole = Spread(values, states[(None,) * (values.ndim - states.ndim)])
        return values if whole.is_known or not values.numel() else self.holding(whole, self.packing)

    def viewed_as(self, result: Tensor) -> Any:
        """Notes a tensor that would have been a view of this one."""
        if isinstance(result, Packed):
            self.aliases += result.aliases
            result.aliases = self.aliases
        else:
            self.aliases.append(lambda: True)  # for views of it may outlive it
            self.packing.lend(result)
        return result

    @property
    def leads(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))

    def arrangement(self) -> Any:
        """Tensors of rows for which this is equal have values at the same entries."""
        return self.tokens.identity, self.axes, len(self.dims)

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
        """With a stand-in for each entry that has no value."""
        if self.whole is not None:
            return self.whole.values
        tokens, others = self.tokens, self.rows.shape[1:]
        if len(self.rows) == tokens.kept.numel() and self.rows.is_contiguous():
            flat = self.rows
        elif tokens.is_uniform:
            numbers = torch.where(tokens.kept, tokens.numbers, tokens.spare or 0)
            # The spare row's gradient is a long sum, for which 16 bits are too few.
            rows = self.rows.float() if self.rows.dtype in _HALVES else self.rows
            flat = rows.index_select(0, numbers.flatten()).to(self.rows.dtype)
        else:
            flat = self.rows.new_zeros(tokens.kept.numel(), *others)
            flat.index_put_((tokens.positions,), self.rows)  # for `index_copy_` autograd keeps rows
        whole = flat.view(*tokens.kept.shape, *others)
        return whole.movedim(tuple(range(len(self.axes))), self.axes)

    def states(self) -> Tensor:
        if self.whole is not None:
            return self.whole.states
        return Spread.known(self).states if self.tokens.is_uniform else states_of(~self.kept())

    def as_rows(self) -> "Packed":
        """The first dimension counts tokens, as do others along which the states differ.

        The last does not: a vector that is known in part is dropped.
        """
        if self.whole is None:
            return self
        states = self.whole.states
        is_known = tightened(states.amax(-1, keepdim=True) if states.ndim > 1 else states) == KNOWN
        require(self.dims and is_known.any())
        axes = tuple(dim for dim, size in enumerate(is_known.shape) if size > 1 or dim == 0)
        kept = is_known.reshape([is_known.shape[axis] for axis in axes])
        tokens = Tokens(kept.expand([self.dims[axis] for axis in axes]).contiguous(), self.packing)
        return Packed(tokens.rows_of(self.whole.values, axes), tokens, axes)

    def rows_of(self, whole: Tensor) -> Tensor:
        """What a plain tensor that broadcasts against this one holds at the real tokens."""
        return self.tokens.rows_of(whole[(None,) * (len(self.dims) - whole.ndim)], self.axes)

    def factor_rows(self, whole: Tensor) -> Tensor:
        """`rows_of`, for reading only. Each layer would keep its own copy of the rotary angles."""
        if whole.requires_grad or whole.numel() >= self.rows.numel():
            return self.rows_of(whole)
        case, known = (self.arrangement(), whole.dtype), self.packing.factors
        for theirs, values, rows in known:
            if theirs == case and torch.equal(values, whole):
                return rows
        values = whole.clone()
        known[:] = *known[-3:], (case, values, self.rows_of(values))
        return known[-1][2]

    def is_same_for_all(self, whole: Tensor) -> bool:
        """Whether a plain tensor that broadcasts against this one has no axis of tokens."""
        missing = len(self.dims) - whole.ndim
        return all(axis < missing or whole.shape[axis - missing] == 1 for axis in self.axes)

    def note_product(self, weights: int) -> None:
        """Counts what is spared where each vector meets so many weights."""
        count, *vectors, _ = self.rows.shape
        self.packing.spared += (self.tokens.kept.numel() - count) * math.prod(vectors) * weights


def unpacked(value: Any) -> Any:
    return value.unpacked() if isinstance(value, Packed) else value


def spread(x: Tensor) -> Spread:
    return Spread(x.unpacked(), x.states()) if isinstance(x, Packed) else Spread.known(x)


def packed_among(values: Sequence[Any]) -> list[Packed]:
    found = []
    for value in values:
        if type(value) is Packed:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [each for each in value if type(each) is Packed]
    return found


def vectors_of(*given: Any) -> list[Tensor] | None:
    """Returns plain tensors as they are, or the rows of packed ones that are laid out alike.

    They are for a function of each vector along the last dimension.
    """
    x, kinds = given[0], set(map(type, given))
    if kinds != {Packed}:
        return list(given) if kinds == {Tensor} and x.ndim > 1 else None
    if any(each.whole is not None or each.arrangement() != x.arrangement() for each in given):
        return None
    suits = max(x.axes) < len(x.dims) - 1 and torch.is_grad_enabled() == x.packing.has_gradients
    return [each.rows for each in given] if suits else None


def each_packed(function: Callable[[Packed], Any], values: Sequence[Any]) -> list[Any]:
    """Applies `function` to those that `packed_among` finds."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple) and packed_among(value):
            return type(value)(map(changed, value))
        return function(value) if isinstance(value, Packed) else value

    return list(map(changed, values))


def applied(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func`, which has a packed argument, by the rules for `name`."""
    given = packed_among((*args, *kwargs.values()) if kwargs else args)
    packing = given[0].packing
    try:
        # A custom autograd function turns gradients off, and would know nothing of `rows`.
        require(kwargs.get("out") is None and torch.is_grad_enabled() == packing.has_gradients)
        if packing.has_gradients and torch_private.is_autograd_customised():
            for each in given:
                each.is_checkpointed = True
        writes = name[-1] == "_" and (name[-2] != "_" or name in _IN_PLACE)
        if writes or kwargs.get("inplace"):
            return _in_place(name.strip("_"), func, args, kwargs)
        return _by_rule(name.strip("_"), func, args, kwargs, given)
    except Exception:
        packing.has_failed = True
        raise


def _by_rule(name: str, func: Any, args: Any, kwargs: Any, given: list[Packed]) -> Any:
    on_rows = RULES.get(name)
    if on_rows and not any(map(_whole_of, given)):
        try:
            return on_rows(func, *args, **kwargs)
        except NeedsPadding:
            pass
    if on_whole := SPREAD_RULES.get(name):
        given[0].packing.spread_calls += 1
        return on_whole(func, *args, **kwargs)
    if on_rows and any(each.states().any() for each in given):
        return on_rows(func, *each_packed(Packed.as_rows, args), **kwargs)
    # Methods alone, such as `stride` and `register_hook`, are about more than the values.
    is_function = callable(getattr(torch, name, None) or getattr(functional, name, None))
    if name == "as_strided" or not is_function:
        raise NeedsPadding(name)
    return on_known(func, *args, **kwargs)


def on_known(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls any function whose arguments have values for their padding too."""
    require(not packed_among(list(kwargs.values())))
    if any(each.states().any() for each in packed_among(args)):
        raise NeedsPadding(func.__name__)
    return func(*each_packed(lambda x: x.viewed_as(x.unpacked()), args), **kwargs)


def _in_place(name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
    """Works on a copy, and only where nothing else would see the change."""
    target, *others = args
    require(name in RULES or name in SPREAD_RULES)
    if not isinstance(target, Packed):
        copy = target.clone()
    elif target.whole is not None:
        copy = Packed.holding(
            target.whole._replace(values=target.unpacked().clone()), target.packing
        )
    else:
        copy = target.like(target.rows.clone())
    given = packed_among((copy, *others, *kwargs.values()))
    result = _by_rule(name, func, (copy, *others), kwargs, given)
    if not isinstance(target, Packed):
        require(not isinstance(result, Packed))
        return target.copy_(result)
    require(sum(each() is not None for each in target.aliases) == 1)
    if not isinstance(result, Packed):
        result = Packed.holding(Spread.known(result), target.packing)
    require((result.dims, result.dtype) == (target.dims, target.dtype))
    target.whole = result.whole
    for field in ("rows", "tokens", "axes"):
        setattr(target, field, getattr(result, field, None))
    torch_private.without_overrides(Tensor.requires_grad_, target, result.requires_grad)
    torch_private.without_overrides(torch.autograd.graph.increment_version, target)
    return target
