"""The calls of layers that treat each row alone, after which a loss may compare the rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import forwards_replaced


class Call(NamedTuple):
    """`folds` has a number for each tensor of the output.

    It is 1 for plain rows, 2 for two views joined end to end, and 0 if the tensor has no rows.
    """

    layer: str
    folds: Sequence[int]


Seam = Sequence[Call]
Handler = Callable[[str, Callable[[], Any]], Any]  # of a layer's name, and its call


@contextlib.contextmanager
def intercepted(layers: Mapping[str, nn.Module], handle: Handler) -> Iterator[None]:
    """Of these layers' calls, `handle` gets those that are not within another."""
    running: list[str] = []

    def call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if running:
            return forward(*args, **kwargs)
        running.append(name)
        try:
            return handle(name, lambda: forward(*args, **kwargs))
        finally:
            running.pop()

    forwards = {
        layer: functools.partial(call, name, layer.forward) for name, layer in layers.items()
    }
    with forwards_replaced(forwards):
        yield


def joined(pieces: Sequence[Tensor], folds: int) -> Tensor:
    if not folds:
        return pieces[0]
    return torch.cat([piece.unflatten(0, (folds, -1)) for piece in pieces], 1).flatten(0, 1)


def divided(gradient: Tensor, pieces: Sequence[Tensor], folds: int) -> list[Tensor]:
    """The gradient of each piece, given that of `joined`."""
    if not folds:
        return [gradient / len(pieces)] * len(pieces)
    sizes = [len(piece) // folds for piece in pieces]
    return [part.flatten(0, 1) for part in gradient.unflatten(0, (folds, -1)).split(sizes, 1)]
