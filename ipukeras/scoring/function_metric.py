"""A metric that is a function of (output, target), and is shown all rows of an epoch at once."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ipukeras.compiler_core import disposable, log, trees
from ipukeras.scoring.kept_rows import KeptRows, Piece, cut_to, without_rows
from ipukeras.scoring.observer import Observer

_PIECES_TRIED = 6
Values = dict[str, float]  # "" names a value that is no dict
Way = Callable[["Function", list[Piece]], Values]  # to score rows whose lengths differ


def _mean(parts: list[tuple[Values, int]]) -> Values:
    """Weighs each part's values by its count of rows."""
    rows = sum(count for _, count in parts)
    return {name: sum(v[name] * n for v, n in parts if n) / rows for name in parts[0][0]}


def _agree(first: Values, second: Values) -> bool:
    these, those = torch.tensor([list(first.values()), list(second.values())])
    return torch.allclose(these, those, rtol=1e-4, atol=1e-7, equal_nan=True)


class Function(Observer):
    def __init__(self, function: Callable[[Any, Any], Any], ignored: int) -> None:
        super().__init__(function)
        self._ignored = ignored
        self.reset()

    def for_training(self) -> Observer:
        twin = Function(self.metric, self._ignored)
        twin._shapes = self._shapes
        return twin

    def reset(self) -> None:
        self._kept = KeptRows(self._ignored, self.batches)
        self._device = torch.device("cpu")  # of the outputs
        self._earlier: tuple[Values, int] = {}, 0  # sums over rows that an old backup did not keep

    def update(self, output: Any, target: Any, rows: int) -> None:
        if tensors := trees.flatten(output)[0]:
            self._device = tensors[0].device
        target = self.target_for(self._call, output, target)
        self._kept.add(output, target, trees.count_rows(target) or rows)

    def _call(self, *pair: Any) -> Any:
        """NumPy cannot read a GPU's tensors, and a function may hold tensors on the GPU."""
        are_on_cpu = any(tensor.is_cpu for tensor in trees.flatten(pair)[0])
        first, second = ("cpu", self._device) if are_on_cpu else (self._device, "cpu")
        try:
            return self.metric(*trees.map_tensors(lambda tensor: tensor.to(first), pair))
        except (TypeError, RuntimeError):
            if self._device.type == "cpu":
                raise
        return self.metric(*trees.map_tensors(lambda tensor: tensor.to(second), pair))

    def _values(self, pair: tuple[Any, Any]) -> Values:
        value = self._call(*pair)
        items = value.items() if isinstance(value, Mapping) else [("", value)]
        return {name: float(torch.as_tensor(v, dtype=torch.float64).mean()) for name, v in items}

    def _of_padded(self, pieces: list[Piece]) -> Values:
        return self._values(self._kept.joined(pieces))

    def _of_one_row(self, pieces: list[Piece]) -> Values:
        return self._values(self._kept.joined(pieces, pads=False))

    def _of_each(self, pieces: list[Piece]) -> Values:
        return _mean([(self._of_padded([piece]), piece.rows) for piece in pieces if piece.rows])

    def _try(self, way: Way, pieces: list[Piece]) -> Values | None:
        """Returns the values of a copy of the function, or None if that fails."""
        with log.tolerating("a copy of a metric function fails"), disposable(self.metric) as copies:
            twin = copy.copy(self)
            twin.metric = copies.of(self.metric)
            return way(twin, pieces)
        return None

    def _way_to_join(self) -> Way:
        """Returns the first way that leaves alone the value of rows that have equal lengths."""
        if (pair := self._kept.unequal_pair()) is None:
            return Function._of_padded
        sample = [*pair, *self._kept.pieces[:_PIECES_TRIED]]
        pieces = [functools.reduce(lambda p, other: cut_to(other, p), sample, s) for s in sample]
        if (plain := self._try(Function._of_padded, pieces)) is None:
            return Function._of_padded
        pieces += [without_rows(*pair), without_rows(*pair[::-1])]  # these lend their lengths
        for way in (Function._of_padded, Function._of_one_row, Function._of_each):
            if (found := self._try(way, pieces)) is not None and _agree(plain, found):
                return way
        raise ValueError(
            "A metric function gets all of the epoch's rows at once. Their lengths differ, so they "
            f"are padded, but that changes its value. Leave out where target == {self._ignored}."
        )

    def result(self) -> Any:
        pieces, (totals, earlier) = self._kept.pieces, self._earlier
        values = self._way_to_join()(self, pieces) if pieces else {}
        if earlier:
            rows = sum(piece.rows for piece in pieces)
            values = _mean([({n: t / earlier for n, t in totals.items()}, earlier), (values, rows)])
        return values.get("", values or math.nan)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept.state_dict(), "earlier": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._kept.load_state_dict(state["kept"])
        self._earlier = state["earlier"]
