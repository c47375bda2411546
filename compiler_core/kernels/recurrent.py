"""GRU and LSTM layers in float32: each direction's steps run in one native loop, in both passes."""

import array
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipukeras.compiler_core.kernels import gemm, native
from ipukeras.compiler_core.kernels.passes import are_plain
from ipukeras.compiler_core.utils import torch_private

_LEAST_STEPS = 4  # which repay packing the weights
_LEAST_PRODUCTS = 2**14  # of the recurrence, which repay building the kernel
# Every step reads the inputs' weights again, where torch multiplies all the steps' inputs at once.
_MOST_WEIGHTS_A_SEQUENCE = 2**18
_PRODUCTS_A_THREAD = 2**15  # in one step


def is_available() -> bool:
    return gemm.is_suited() and native.library("recurrent") is not None


def _recur(sizes: list[int], *job: Any, is_backward: bool = False) -> None:
    """`job` is the rest of `Recurrence` in recurrent.cpp: two flags, and tensors."""
    is_reversed, keeps, *tensors = job
    (rows, features), (gates, units) = tensors[0].shape, tensors[2].shape
    starts = array.array("q", (0, *itertools.accumulate(sizes)))
    numbers = gates // units, features, units, len(sizes), is_reversed, keeps
    addresses = [0 if each is None else each.data_ptr() for each in tensors]
    packed = array.array("q", (*numbers, starts.buffer_info()[0], *addresses))
    products = rows * gates * (features + units) // len(sizes)
    threads = min(torch.get_num_threads(), 1 + products // _PRODUCTS_A_THREAD)
    if native.call("recurrent", "recur", packed.buffer_info()[0], is_backward, threads):
        raise MemoryError("There is no memory for the weights of a recurrent layer.")


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _spelled_out(sizes: list[int], is_reversed: bool, *tensors: Any) -> tuple[Tensor, ...]:
    """`_Direction` in torch's operators, whose gradients have gradients."""
    rows, hidden, cells, *weights = tensors
    states, outs = [hidden] if cells is None else [hidden, cells], []
    for step in rows.split(sizes)[:: -1 if is_reversed else 1]:
        given = [state[: len(step)] for state in states]
        if cells is None:
            new = [torch.gru_cell(step, given[0], *weights)]
        else:
            new = list(torch.lstm_cell(step, given, *weights))
        states = [torch.cat([a, b[len(step) :]]) for a, b in zip(new, states, strict=True)]
        outs.append(new[0])
    return torch.cat(outs[:: -1 if is_reversed else 1]), *states


class _Direction(torch.autograd.Function):
    """One direction of one layer, on packed rows. It returns their outputs and the last states."""

    @staticmethod
    def forward(context: Any, sizes: list[int], is_reversed: bool, keeps: bool, *given: Any) -> Any:
        rows, hidden, cells, *weights = given
        count, units = len(rows), hidden.shape[1]
        weights = [rows.new_zeros(4 * units) if w is None else w.contiguous() for w in weights]
        gates, out = rows.new_empty(count * keeps, 4 * units), rows.new_empty(count, units)
        last = [_dense_copy(each) for each in (hidden, cells) if each is not None]
        before = rows.new_empty(len(last), count if keeps else 2 * sizes[0], units)
        tensors = rows.contiguous(), *weights, gates, before[0], before[-1], out, last[0], last[-1]
        _recur(sizes, is_reversed, keeps, *tensors, None, None)
        context.save_for_backward(gates, before, *given)
        context.steps = sizes, is_reversed
        return out, *last

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gates, before, *given), wanted = context.saved_tensors, context.needs_input_grad[3:]
        if torch.is_grad_enabled() or not are_plain(*gradients):
            return (
                None,
                None,
                None,
                *_through_autograd(context.steps, given, wanted, gradients),
            )
        (sizes, is_reversed), (rows, _, cells, input_weights, weights, *_) = context.steps, given
        (width, units), of_states = weights.shape, list(map(_dense_copy, gradients[1:]))
        of_gates, sums = torch.empty_like(gates), rows.new_zeros(sizes[0], 4 * units)
        tensors: Any = rows, None, weights.contiguous(), None, None, gates, before[0], before[-1]
        tensors += gradients[0].contiguous(), of_states[0], of_states[-1], of_gates, sums
        _recur(sizes, is_reversed, True, *tensors, is_backward=True)
        # A GRU's candidate comes first for the inputs' product, and last for the state's.
        first, last, sums = of_gates[:, :width], of_gates[:, -width:], sums.sum(0)
        shift = units if cells is None else 0
        formulas = (
            lambda: first @ input_weights.roll(shift, 0),
            lambda: of_states[0],
            lambda: of_states[1],
            lambda: (first.T @ rows).roll(-shift, 0),
            lambda: last.T @ before[0],
            lambda: sums[:width].roll(-shift),
            lambda: sums[-width:].clone(),
        )
        found = (formula() if wanted[at] else None for at, formula in enumerate(formulas))
        return None, None, None, *found


def _through_autograd(
    steps: Any, given: list[Any], wanted: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    has_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, or a tensor that another was made from would get that one's gradient too.
        views = [each.view_as(each) if wanted[at] else each for at, each in enumerate(given)]
        results, leaves = _spelled_out(*steps, *views), list(itertools.compress(views, wanted))
        found = iter(torch.autograd.grad(results, leaves, gradients, create_graph=has_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _fits(rows: Tensor, sizes: list[int], states: list[Tensor], *options: Any) -> bool:
    """Whatever torch would refuse does not fit, nor does an LSTM with a projection."""
    weights, has_biases, layers, directions = options
    units, gates = states[0].shape[-1], 2 + len(states)
    shapes: list[tuple[int, ...]] = [(sum(sizes), rows.shape[-1])]
    shapes += [(layers * directions, sizes[0], units)] * len(states)
    for layer in range(layers):
        width = directions * units if layer else rows.shape[-1]
        own = [(gates * units, width), (gates * units, units), *[(gates * units,)] * 2 * has_biases]
        shapes += own * directions
    tensors = rows, *states, *weights
    return (
        gates * units**2 * len(rows) >= max(_LEAST_PRODUCTS, 1)
        and [each.shape for each in tensors] == shapes
        and 0 < weights[0].numel() * len(sizes) <= _MOST_WEIGHTS_A_SEQUENCE * len(rows)
        and sizes == sorted(sizes, reverse=True)
        and sizes[-1] > 0
        and are_plain(*tensors)
        and torch_private.has_plain_autograd()
        and is_available()
    )


def _run(*args: Any) -> Any:
    """Takes the arguments of `torch.gru` or `torch.lstm`. Returns None if they are left to that."""
    is_packed = isinstance(args[3], list | tuple)
    if is_packed:
        sequences, batch_sizes, state, weights, *options = args
        sizes, is_batch_first = batch_sizes.tolist(), False
    else:
        sequences, state, weights, *options, is_batch_first = args
        sequences = sequences.transpose(0, 1) if is_batch_first else sequences
        sizes = [sequences.shape[1]] * len(sequences)
    has_biases, layers, dropout, is_training, is_bidirectional = options
    states, directions = [state] if isinstance(state, Tensor) else list(state), 1 + is_bidirectional
    rows, count, lasts = sequences.flatten(0, -2), 4 if has_biases else 2, []
    is_long = len(sizes) >= _LEAST_STEPS
    if not (is_long and _fits(rows, sizes, states, weights, has_biases, layers, directions)):
        return None
    for layer in range(layers):
        rows, outs = torch.dropout(rows, dropout, is_training) if layer else rows, []
        for at in range(layer * directions, (layer + 1) * directions):
            first, own = [each[at] for each in states], weights[at * count : (at + 1) * count]
            given = rows, *[*first, None][:2], *[*own, None, None][:4]
            learns = any(each is not None and each.requires_grad for each in given)
            keeps = learns and torch.is_grad_enabled()
            out, *last = _Direction.apply(sizes, bool(at % directions), keeps, *given)
            outs.append(out)
            lasts.append(last)
        rows = torch.cat(outs, 1) if is_bidirectional else outs[0]
    out = rows.view(*sequences.shape[:-1], -1)
    # torch gives no view, so its result can be detached or changed in place.
    out = out.clone() if out.requires_grad else torch_private.untracked_view(rows, out.shape)
    last_states = (torch.stack(each) for each in zip(*lasts, strict=True))
    return out.transpose(0, 1) if is_batch_first else out, *last_states


class _Recurrences(TorchFunctionMode):
    """These two functions are composed of other operators, so no kernel can stand in for them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_recurrence = func in (torch.gru, torch.lstm) and not (types or kwargs)
        return (is_recurrence and _run(*args)) or func(*args, **kwargs or {})


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Recurrences():
        return type(layer).forward(layer, *args, **kwargs)


def forwards(module: nn.Module) -> dict[nn.Module, Any]:
    """Returns a `forward` for each GRU and LSTM, which calls its own with our recurrence."""
    return {
        layer: functools.partial(_forward, layer)
        for layer in module.modules()
        if isinstance(layer, nn.GRU | nn.LSTM) and "forward" not in vars(layer)
    }
