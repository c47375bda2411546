"""`RNN`, `GRU` and `LSTM` run step by step, which also lets them be compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Callable[[Tensor], Tensor]
# (the input's part of the gates, the state, the direction's number) -> the next state
Cell = Callable[[Tensor, list[Tensor], int], list[Tensor]]

# name: (a function of x, alpha and beta; the defaults of those that it has)
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "elu": (F.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: x * (x > alpha), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}


def _activations(
    names: Sequence[Any], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    remaining = iter(alphas), iter(betas)

    def made(name: Any) -> Activation:
        key = (name.decode() if isinstance(name, bytes) else name).lower()
        if key not in _ACTIVATIONS:
            raise ValueError(f"the activation {key!r} is not one of ONNX's")
        function, defaults = _ACTIVATIONS[key]
        numbers = [
            next(given, default) for given, default in zip(remaining, defaults, strict=False)
        ]
        return lambda x: function(x if clip is None else x.clamp(-clip, clip), *numbers)

    return list(map(made, names))


def _layer(
    make: Callable[..., Cell],
    defaults: list[str],
    states: int,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    *rest: Tensor | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[Any] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,  # The weights tell.
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    """Returns all the steps' outputs and each last state. A row's state stops at its length."""
    *starts, peepholes = [*rest, None, None, None][: states + 1]
    names = list(activations) or defaults * len(w)
    functions = _activations(names, activation_alpha, activation_beta, clip)
    by_way = [functions[at : at + len(defaults)] for at in range(0, len(names), len(defaults))]
    of_input, of_state = (None, r.new_zeros(r.shape[:2])) if b is None else b.chunk(2, 1)
    cell = make(r, of_state, by_way, peepholes, input_forget or linear_before_reset)
    x = x.transpose(0, 1) if layout else x
    outputs, ends = [], []
    for way in range(len(w)):
        zeros = x.new_zeros(x.shape[1], r.shape[2])
        state = [zeros if each is None else each.select(layout, way) for each in starts]
        gates = F.linear(x, w[way], None if of_input is None else of_input[way]).unbind()
        found = list(gates)
        is_reversed = way == 1 or direction == "reverse"
        for at in reversed(range(len(x))) if is_reversed else range(len(x)):
            new = cell(gates[at], state, way)
            found[at] = new[0]
            if lengths is not None:
                is_live = (lengths > at)[:, None]
                found[at] = new[0] * is_live
                new = [torch.where(is_live, *pair) for pair in zip(new, state, strict=True)]
            state = new
        outputs.append(torch.stack(found))
        ends.append(state)
    y = torch.stack(outputs, 1)
    lasts = (torch.stack(each, layout) for each in zip(*ends, strict=True))
    return y.permute(2, 0, 1, 3) if layout else y, *lasts


def _plain(r: Tensor, bias: Tensor, functions: Any, *_: Any) -> Cell:
    return lambda gates, state, way: [
        functions[way][0](gates + F.linear(state[0], r[way], bias[way]))
    ]


def _gated(r: Tensor, bias: Tensor, functions: Any, _: Any, resets_last: int) -> Cell:
    def cell(gates: Tensor, state: list[Tensor], way: int) -> list[Tensor]:
        (f, g), (hidden,), cut = functions[way], state, 2 * r.shape[2]
        first = gates[:, :cut] + F.linear(hidden, r[way, :cut], bias[way, :cut])
        update, reset = f(first).chunk(2, 1)
        last = r[way, cut:], bias[way, cut:]
        past = reset * F.linear(hidden, *last) if resets_last else F.linear(reset * hidden, *last)
        return [(1 - update) * g(gates[:, cut:] + past) + update * hidden]

    return cell


def _long_short(r: Tensor, bias: Tensor, functions: Any, peepholes: Any, is_coupled: int) -> Cell:
    def cell(gates: Tensor, state: list[Tensor], way: int) -> list[Tensor]:
        (f, g, h), (hidden, memory) = functions[way], state
        inward, outward, forget, new = (gates + F.linear(hidden, r[way], bias[way])).chunk(4, 1)
        if peepholes is not None:
            to_inward, to_outward, to_forget = peepholes[way].chunk(3)
            inward, forget = inward + to_inward * memory, forget + to_forget * memory
        inward = f(inward)
        memory = (1 - inward if is_coupled else f(forget)) * memory + inward * g(new)
        outward = outward if peepholes is None else outward + to_outward * memory
        return [f(outward) * h(memory), memory]

    return cell


OPERATORS = {
    "RNN": functools.partial(_layer, _plain, ["Tanh"], 1),
    "GRU": functools.partial(_layer, _gated, ["Sigmoid", "Tanh"], 1),
    "LSTM": functools.partial(_layer, _long_short, ["Sigmoid", "Tanh", "Tanh"], 2),
}
