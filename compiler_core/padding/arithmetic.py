"""Functions that treat each token by itself, and those that mask the padding away."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.forwards import Forward
from ipukeras.compiler_core.padding import remade
from ipukeras.compiler_core.padding.packed import Packed, applied, packed_among, rule
from ipukeras.compiler_core.padding.tokens import require

POINTWISE = (
    "add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv itruediv idiv neg pow "
    "abs exp log sqrt rsqrt square erf sin cos tanh sigmoid relu gelu silu mish elu softplus "
    "leaky_relu clamp clamp_min clamp_max clip masked_fill where maximum minimum eq ne lt le gt ge "
    "and iand or ior invert logical_and isnan isinf"
)
CONVERSIONS = "to type type_as float double half bfloat16 long bool contiguous clone detach"
PRODUCTS = ("mul", "rmul", "imul", "and", "iand", "logical_and")


def _overrides(name: str, args: Any, plain: Tensor) -> Tensor | None:
    """Where a plain argument decides the result, whatever the packed one holds."""
    if name in PRODUCTS:
        return None if plain.requires_grad else plain == 0
    if name == "masked_fill" and plain is args[1]:
        return plain
    if name == "where" and plain is args[0]:
        return plain if isinstance(args[2], Packed) else ~plain
    return None


def _rows_alike(x: Packed, args: Any) -> list[Any] | None:
    """Returns the arguments for rows, if they are numbers, vectors and tensors laid out as `x`."""
    found, features = [], len(x.dims) - max(x.axes)
    for each in args:
        if type(each) is Packed:
            if each is not x and each.arrangement() != x.arrangement():
                return None
            each = each.rows
        elif isinstance(each, Tensor) and each.ndim >= features:
            return None
        found.append(each)
    return found


@rule(POINTWISE)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    given, name = packed_among(args), func.__name__.strip("_")
    require(not any(isinstance(each, Tensor) for each in kwargs.values()))
    require(name != "where" or (len(args) == 3 and func is torch.where))
    if (alike := _rows_alike(x := given[0], args)) is not None:  # as nearly all calls are
        return Packed(func(*alike, **kwargs), x.tokens, x.axes)
    plain = [each for each in args if isinstance(each, Tensor) and type(each) is not Packed]
    require(all(each.ndim <= len(x.dims) for each in plain))
    is_uniform = x.tokens.is_uniform
    for other in given[1:]:
        is_alike = other.axes == x.axes and len(other.dims) == len(x.dims)
        require(is_alike and other.tokens.equals(x.tokens))
        is_uniform = is_uniform and other.tokens.is_uniform
    if by_position := [each for each in plain if not x.is_same_for_all(each)]:
        may_fill = len(given) == 1 and len(x.rows) < x.tokens.kept.numel()
        decided = _overrides(name, args, by_position[0]) if may_fill else None
        is_uniform = decided is not None and bool((decided | x.kept()).all())
        if decided is not None and is_uniform:
            # Only zeros that the spare row has too can stay packed. Otherwise all is known.
            require(name in PRODUCTS and x.tokens.spare is not None)
            require(x.rows_of(decided)[x.tokens.spare].all())
    tokens = x.tokens.uniform_if(is_uniform)

    def on_rows(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        if type(each) is Packed:
            return each.rows
        is_of_features = each.ndim < len(x.dims) - max(x.axes)
        gathered = x.factor_rows if func.__name__ == "mul" else x.rows_of
        return each if is_of_features else gathered(each)

    return Packed(func(*map(on_rows, args), **kwargs), tokens, x.axes)


@rule(CONVERSIONS)
def _convert(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(each.rows if isinstance(each, Packed) else each for each in args)
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    result = x.like(rows := func(x.rows, *args, **kwargs))
    is_copy = rows.dtype is not x.rows.dtype or func.__name__ == "clone"
    return result if is_copy else x.viewed_as(result)


def _reduced(x: Packed, dim: int, rows: Any) -> Any:
    """Packs what a function along `dim` has made of the rows of `x`."""
    if not isinstance(rows, Tensor):
        return type(rows)([_reduced(x, dim, each) for each in rows])
    is_dropped = rows.ndim < x.rows.ndim
    return Packed(rows, x.tokens, [a - (is_dropped and a > dim % len(x.dims)) for a in x.axes])


@rule("softmax log_softmax sum mean amax amin argmax logsumexp var std cumsum max min")
def _along(func: Any, x: Packed, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dim, Tensor):
        return pointwise(func, x, dim, *args, **kwargs)
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    require(type(dim) is int)
    return _reduced(x, dim, func(x.rows, x.row_dim(dim), *args, **kwargs))


@rule("topk")
def _topk(func: Any, x: Packed, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    return _reduced(x, dim, func(x.rows, k, x.row_dim(dim), *args, **kwargs))


@rule("norm normalize")
def _by_length(func: Any, x: Packed, p: Any = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    require(type(dim) is int)
    return _reduced(x, dim, func(x.rows, p, x.row_dim(dim), *args, **kwargs))


def _require_alone(x: Any, dims: int, others: Any) -> None:
    """That `x` is the one packed argument, and that its last `dims` count no tokens."""
    require(isinstance(x, Packed) and max(x.axes) < len(x.dims) - dims)
    require(not packed_among(others))


@rule("linear")
def _linear(func: Any, x: Packed, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_alone(x, 1, (weight, bias))
    require(weight.ndim == 2 and (bias is None or bias.ndim < 2))
    x.note_product(weight.numel())
    with remade.sparing(x.rows, weight):
        return x.like(func(x.rows, weight, bias))


@rule("addmm")
def _addmm(func: Any, bias: Tensor, x: Packed, weight: Tensor) -> Tensor:
    _require_alone(x, 1, (weight, bias))
    require(bias.ndim < 2)
    x.note_product(weight.numel())
    return x.like(func(bias, x.rows, weight))


@rule("matmul mm")
def by_weight(func: Any, x: Packed, weight: Tensor) -> Tensor:
    _require_alone(x, 1, [weight])
    require(weight.ndim == 2 and (func.__name__ != "mm" or len(x.dims) == 2))
    x.note_product(weight.numel())
    return x.like(x.rows @ weight)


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
    tokens = x.tokens.uniform_if(False)
    if not x.leads:
        return Packed(x.rows_of(func(x.unpacked(), p)), tokens, x.axes)
    if dropout := rng.dropout_of(x.rows, tokens.positions, p):
        return Packed(remade.note(dropout(x.rows), dropout.result, x.rows), tokens, x.axes)
    with rng.rows_at(tokens.positions):
        return Packed(func(x.rows, p), tokens, x.axes)


@rule("cross_entropy nll_loss")
def _class_loss(func: Any, x: Packed, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The padding's labels must be ignored."""
    require(isinstance(x, Packed) and not (args or isinstance(target, Packed)))
    require(x.axes == (0, *range(2, len(x.dims))) and target.shape == x.tokens.kept.shape)
    require((x.tokens.kept | (target == kwargs.get("ignore_index", -100))).all())
    axes = tuple(range(target.ndim))
    loss = func(x.rows, x.tokens.rows_of(target, axes), **kwargs)
    return Packed(loss, x.tokens.uniform_if(False), axes).unpacked() if loss.ndim else loss


def by_token(forward: Forward) -> Forward:
    """Returns a function that gives `forward` only the real tokens.

    It is for a layer whose arguments and result have a row for each token, and whose rows are known
    not to affect each other, though it may sort them as a mixture of experts does.
    """

    def on_real_tokens(*args: Any, **kwargs: Any) -> Any:
        if packed_among(args):
            return applied("by_token", forward, args, kwargs)
        return forward(*args, **kwargs)

    return on_real_tokens


def by_vector(forward: Forward, x: Tensor, weight: Tensor) -> Tensor:
    """Calls a linear layer that multiplies by `weight` in its own way, on the real tokens alone."""
    if type(x) is not Packed:
        return forward(x)
    return applied("linear", lambda rows, *_: forward(rows), (x, weight), {})


@rule("by_token")
def _by_token(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = packed_among(args)[0]
    require(not kwargs and all(isinstance(each, Packed) and each.axes == (0,) for each in args))
    require(all(each.tokens.equals(x.tokens) for each in args))
    return x.varied(func(*(each.rows for each in args)))
