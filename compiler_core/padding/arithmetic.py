"""Functions that treat each token by itself, and those that mask the padding away."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.padding.packed import Packed, packed_among, require, rows_of, rule

# Adding this leaves nothing of a score in float32.
MASKED = -1e9


def _overrides(name: str, args: Any) -> Tensor | None:
    """Where a plain argument decides the result, whatever the packed one holds."""
    plain = [a for a in args if isinstance(a, Tensor) and not isinstance(a, Packed) and a.ndim]
    if not plain:
        return None
    if name in ("mul", "rmul", "imul", "and", "iand", "logical_and"):
        return None if plain[0].requires_grad else plain[0] == 0
    if name == "masked_fill" and plain[0] is args[1]:
        return args[1]
    if name == "where" and plain[0] is args[0] and len(packed_among(args)) == 1:
        return args[0] if isinstance(args[2], Packed) else ~args[0]
    return None


@rule(
    "add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv itruediv idiv neg pow "
    "abs exp log sqrt rsqrt square erf sin cos tanh sigmoid relu gelu silu mish elu softplus "
    "leaky_relu clamp clamp_min clamp_max clip masked_fill where clone detach eq ne lt le gt ge "
    "and iand or ior invert logical_and isnan isinf"
)
def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    given, name = packed_among(args), func.__name__.strip("_")
    x, tensors = given[0], [each for each in args if isinstance(each, Tensor)]
    require(not any(isinstance(each, Tensor) for each in kwargs.values()))
    require(name != "where" or (len(args) == 3 and func is torch.where))
    require(all(each.ndim <= len(x.dims) for each in tensors))
    for other in given[1:]:
        is_alike = other.axes == x.axes and len(other.dims) == len(x.dims)
        require(is_alike and other.tokens.equals(x.tokens))

    def on_rows(each: Any) -> Any:
        if isinstance(each, Packed):
            return each.rows
        return x.rows_of(each) if isinstance(each, Tensor) and each.ndim else each

    parts = list(map(on_rows, args))
    result = x.like(func(*parts, **kwargs))
    decided = _overrides(name, args)
    require(all(each.unknown is None for each in given) or len(given) == 1)
    if x.unknown is not None:
        if name in ("add", "radd", "iadd") and not kwargs and len(tensors) == 2:
            decided = next(each for each in tensors if each is not x) <= MASKED
        unknown = x.unknown if decided is None else x.unknown & ~x.rows_of(decided)
        result.unknown = unknown if unknown.any() else None
    elif decided is not None and len(given) == 1 and (decided | x.kept()).all():
        return func(*(each.unpacked() if each is x else each for each in args), **kwargs)
    return x.viewed_as(result) if name == "detach" else result


@rule("to type type_as float double half bfloat16 long bool contiguous")
def _convert(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(each.rows if isinstance(each, Packed) else each for each in args)
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    rows = func(x.rows, *args, **kwargs)
    result = x.like(rows)
    result.unknown, result.has_firm_zeros = x.unknown, x.has_firm_zeros
    return x.viewed_as(result) if rows.dtype is x.rows.dtype else result


_pointwise.takes_unknown = _convert.takes_unknown = True  # type: ignore[attr-defined]


@rule("softmax log_softmax sum mean amax amin argmax logsumexp var std")
def _along(func: Any, x: Packed, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    (dim,) = dim if isinstance(dim, list | tuple) else [dim]
    require(type(dim) is int)
    rows = func(x.rows, x.row_dim(dim), *args, **kwargs)
    is_dropped = rows.ndim < x.rows.ndim
    result = Packed(rows, x.tokens, [a - (is_dropped and a > dim % len(x.dims)) for a in x.axes])
    result.has_firm_zeros = func.__name__ == "softmax"
    return result


def _require_alone(x: Any, dims: int, others: Any) -> None:
    """That `x` is the one packed argument, and that its last `dims` count no tokens."""
    require(isinstance(x, Packed) and max(x.axes) < len(x.dims) - dims)
    require(not packed_among(others))


@rule("linear")
def _linear(func: Any, x: Packed, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_alone(x, 1, (weight, bias))
    require(weight.ndim == 2 and (bias is None or bias.ndim < 2))
    return x.like(func(x.rows, weight, bias))


@rule("addmm")
def _addmm(func: Any, bias: Tensor, x: Packed, weight: Tensor) -> Tensor:
    _require_alone(x, 1, (weight, bias))
    require(bias.ndim < 2)
    return x.like(func(bias, x.rows, weight))


@rule("layer_norm rms_norm")
def _norm(func: Any, x: Packed, shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    _require_alone(x, len(shape), (*args, *kwargs.values()))
    return x.like(func(x.rows, shape, *args, **kwargs))


@rule("dropout")
def _dropout(func: Any, x: Packed, p: float, training: bool, inplace: bool = False) -> Tensor:
    """Draws the masks that the whole tensor would get."""
    require(func is functional.dropout)
    if not (training and p):
        return x
    if x.leads:
        with rng.rows_at(x.tokens.positions):
            result = x.like(func(x.rows, p))
    else:
        result = x.like(x.rows_of(func(x.unpacked(), p)))
    result.has_firm_zeros = x.has_firm_zeros
    return result


@rule("cross_entropy nll_loss")
def _class_loss(func: Any, x: Packed, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The padding's labels must be ignored."""
    require(isinstance(x, Packed) and not (args or isinstance(target, Packed)))
    require(x.axes == (0, *range(2, len(x.dims))) and target.shape == x.tokens.kept.shape)
    require((x.tokens.kept | (target == kwargs.get("ignore_index", -100))).all())
    axes = tuple(range(target.ndim))
    loss = func(x.rows, rows_of(target, x.tokens, axes), **kwargs)
    return Packed(loss, x.tokens, axes).unpacked() if loss.ndim else loss
