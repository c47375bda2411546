"""Skips the rows that nobody reads.

A transformer that classifies reads one position of its last layer, so most of that layer is
wasted, and so is the matching part of the backward pass, whose gradients are zero. Two rewrites
remove both: one follows the zeros forward through the graph, and one follows the reads back.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes.editing import add, aten, replace

_LEAST_PERIOD = 4
_CAST = torch.ops.prims.convert_element_type.default
_LIKE_POINTWISE = (_CAST, aten.clone.default, aten.copy.default, aten.expand.default)
_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_PRODUCTS = (aten.mm.default, aten.bmm.default)
_REDUCTIONS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.any.dim),
    aten.var_mean.correction,
)
# Zero wherever their first argument is.
_LINEAR = (
    *(_CAST, aten.clone.default, aten.expand.default, aten.reshape.default, aten.permute.default),
    *(aten.neg.default, aten.div.Tensor, aten.mul.Scalar, aten.sum.dim_IntList),
)


class Pick(NamedTuple):
    """The entries `start::period` along `axis`, which counts from the end."""

    axis: int
    period: int
    start: int


Picks = dict[int, Pick]  # by the position of an argument; the other arguments are used whole


def _shape(node: Any) -> tuple[int, ...]:
    result = node.meta.get("val") if isinstance(node, fx.Node) else None
    result = result[0] if isinstance(result, (tuple, list)) and result else result
    return tuple(result.shape) if isinstance(result, Tensor) else ()


def _broadcast(node: fx.Node, pick: Pick, positions: range) -> Picks:
    shapes = {at: _shape(node.args[at]) for at in positions}
    return {at: pick for at, s in shapes.items() if len(s) >= -pick.axis and s[pick.axis] > 1}


def _through_reshape(node: fx.Node, pick: Pick) -> Picks | None:
    inner, before = math.prod(_shape(node)[pick.axis :][1:]), _shape(node.args[0])
    for axis in range(-len(before), 0):
        if math.prod(before[axis:][1:]) == inner and before[axis] % pick.period == 0:
            return {0: pick._replace(axis=axis)}
    return None


def _reduced_axes(node: Any) -> set[int]:
    rank = len(_shape(node.args[0]))
    axes = node.args[1] if len(node.args) > 1 else None
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    return {axis % rank - rank for axis in listed}


def _inputs_for(node: Any, pick: Pick) -> Picks | None:
    """What the node needs to compute `pick` of its result, or None if it works across that axis."""
    target, rank = node.target, len(_shape(node))
    if any(isinstance(keyword, fx.Node) for keyword in node.kwargs.values()):
        return None
    if str(target) == _ATTENTION:  # each query stands alone, unless a causal mask numbers them
        is_causal = any(node.args[4:]) or node.kwargs.get("is_causal")
        return {0: pick} if pick.axis == -2 and not is_causal else None
    if target is operator.getitem:
        source, index = node.args
        is_attended = str(source.target) == _ATTENTION and index == 0
        return {0: pick} if is_attended or source.target in _REDUCTIONS else None
    is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ()) and not node.is_impure()
    if is_pointwise or target in _LIKE_POINTWISE or str(target) == "prims.fma.default":
        return _broadcast(node, pick, range(len(node.args)))
    if target is aten.reshape.default:
        return _through_reshape(node, pick)
    if target is aten.permute.default:
        return {0: pick._replace(axis=node.args[1][pick.axis] % rank - rank)}
    if target in _REDUCTIONS:
        keeps_axes = len(_shape(node.args[0])) == rank
        return {0: pick} if keeps_axes and pick.axis not in _reduced_axes(node) else None
    if target in (*_PRODUCTS, aten.addmm.default) and pick.axis in (-2, -1):
        left = len(node.args) - 2
        return {**_broadcast(node, pick, range(left)), left + (pick.axis == -1): pick}
    return None


def _sliced(node: Any, pick: Pick) -> fx.Node:
    size = _shape(node)[pick.axis]
    return add(node.graph, aten.slice.Tensor, node, pick.axis, pick.start, size, pick.period)


class _Narrowed:
    """The nodes of which a pick is at hand."""

    def __init__(self) -> None:
        self.picks: dict[Any, Pick] = {}
        self.nodes: dict[fx.Node, fx.Node] = {}

    def has(self, argument: Any, pick: Pick | None) -> bool:
        return (
            pick is not None and isinstance(argument, fx.Node) and self.picks.get(argument) == pick
        )

    def redo(self, node: Any, inputs: Picks, pick: Pick | None) -> fx.Node:
        """`node` again, on picks of its inputs, which gives `pick` of its result."""
        args = list(node.args)
        for at, wanted in inputs.items():
            args[at] = (
                self.nodes[args[at]] if self.has(args[at], wanted) else _sliced(args[at], wanted)
            )
        if pick and node.target in (aten.reshape.default, aten.expand.default):
            args[1] = list(_shape(node))
            args[1][pick.axis] //= pick.period
        new = add(node.graph, node.target, *args, **node.kwargs)
        new.meta = {**{k: v for k, v in node.meta.items() if k != "tensor_meta"}, **new.meta}
        if pick:
            self.picks[node], self.nodes[node] = pick, new
        return new


def _is_zero(node: Any) -> bool:
    makers = {aten.full.default: 1, aten.scalar_tensor.default: 0}
    return getattr(node, "target", None) in makers and node.args[makers[node.target]] == 0


def _stays_zero(node: Any, zero: list[bool]) -> bool:
    """Whether the result is zero where the arguments marked in `zero` are."""
    if node.target in (aten.mul.Tensor, *_PRODUCTS):
        return any(zero)
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return all(zero)
    if node.target is aten.where.self:
        return all(zero[at] or _is_zero(node.args[at]) for at in (1, 2))
    if str(node.target) == "prims.fma.default":
        return any(zero[:2]) and zero[2]
    return node.target in _LINEAR and zero[0]


def _summed_over(node: Any, sparse: _Narrowed) -> Picks | None:
    """The inputs of a sum or a product that adds up along an axis which is mostly zeros."""
    first, last = (
        sparse.picks.get(arg) for arg in (node.all_input_nodes[0], node.all_input_nodes[-1])
    )
    if node.target is aten.sum.dim_IntList and first and first.axis in _reduced_axes(node):
        return {0: first}
    for pick, axis in ((first, -1), (last, -2)):
        if node.target in _PRODUCTS and pick and pick.axis == axis:
            return {0: pick._replace(axis=-1), 1: pick._replace(axis=-2)}
    return None


def _follow_zeros(node: Any, sparse: _Narrowed) -> None:
    graph, shape = node.graph, _shape(node)
    if node.target is aten.select_scatter.default and _is_zero(node.args[0]):
        _, rows, axis, index = node.args
        if (period := shape[axis]) >= _LEAST_PERIOD:
            pick = sparse.picks[node] = Pick(axis % len(shape) - len(shape), period, index % period)
            sparse.nodes[node] = add(graph, aten.unsqueeze.default, rows, pick.axis)
        return
    known = [sparse.picks[each] for each in node.all_input_nodes if each in sparse.picks]
    if not known:
        return
    if inputs := _summed_over(node, sparse):
        replace(node, sparse.redo(node, inputs, None))
        return
    for axis in range(-len(shape), 0):
        pick = known[0]._replace(axis=axis)
        inputs = (shape[axis] % pick.period == 0 and _inputs_for(node, pick)) or {}
        zero = [sparse.has(argument, inputs.get(at)) for at, argument in enumerate(node.args)]
        if any(zero) and _stays_zero(node, zero):
            rows, like = sparse.redo(node, inputs, pick), node.meta["val"]
            zeros = add(graph, aten.full.default, shape, 0, dtype=like.dtype, device=like.device)
            whole = add(
                graph,
                aten.slice_scatter.default,
                zeros,
                rows,
                axis,
                pick.start,
                shape[axis],
                pick.period,
            )
            sparse.picks[whole], sparse.nodes[whole] = pick, rows
            replace(node, whole)
            return


def _read_by(node: Any) -> Pick | None:
    """The pick that `node` takes of its input, if that is all it does."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or len(node.args) < 3:
        return None
    shape, axis, start = _shape(node.args[0]), node.args[1], node.args[2] or 0
    size, axis = shape[axis], axis % len(shape) - len(shape)
    if node.target is aten.select.int:
        return Pick(axis, size, start % size) if size >= _LEAST_PERIOD else None
    period = node.args[4] if len(node.args) == 5 else 1
    is_regular = 0 <= start < period and _shape(node)[axis] * period == size
    return Pick(axis, period, start) if is_regular and period >= _LEAST_PERIOD else None


def _follow_reads(graph: fx.Graph) -> None:
    wishes: dict[fx.Node, set[Pick | None]] = {node: set() for node in graph.nodes}
    plans: dict[fx.Node, tuple[Picks, Pick]] = {}
    for node in reversed(graph.nodes):
        pick = next(iter(wishes[node])) if len(wishes[node]) == 1 else None
        inputs = _inputs_for(node, pick) if pick else None
        if pick and inputs is not None:
            plans[node] = inputs, pick
        elif read := _read_by(node):
            inputs = {0: read}
        for at, argument in enumerate((*node.args, node.kwargs)):
            wish = (inputs or {}).get(at)
            fx.node.map_arg(argument, lambda source, wish=wish: wishes[source].add(wish))  # type: ignore[misc]
    narrowed = _Narrowed()
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            # A tuple cannot be sliced, so its items stay whole unless it was narrowed itself.
            if node in plans and (node.target is not operator.getitem or node.args[0] in plans):
                narrowed.redo(node, *plans[node])
            elif (read := _read_by(node)) and narrowed.has(node.args[0], read):
                rows = narrowed.nodes[node.args[0]]
                is_select = node.target is aten.select.int
                replace(
                    node, add(graph, aten.select.int, rows, read.axis, 0) if is_select else rows
                )
    for node in reversed(narrowed.nodes):  # attention counts as random, so would not go by itself
        if not node.users:
            graph.erase_node(node)


def run(graph: fx.Graph) -> None:
    sparse = _Narrowed()
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            _follow_zeros(node, sparse)
    graph.eliminate_dead_code()
    _follow_reads(graph)
    graph.eliminate_dead_code()
