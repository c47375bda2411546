"""A metric that is a function of (output, target), and is shown all rows of an epoch at once."""

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ipukeras.compiler_core import disposable, log, trees
from ipukeras.inspection.language_models import field
from ipukeras.scoring.joins import Join
from ipukeras.scoring.kept_rows import KeptRows, Piece
from ipukeras.scoring.observer import Observer

Values = dict[str, float]  # "" names a value that is no dict
Way = Callable[[Join, Sequence[Any]], Any]  # to join a leaf
_PIECES_JOINED = 4  # in a trial, besides those of the lowest and the highest value
_MOST_TRIED = 16  # choices of axes
_MISTAKES = (AttributeError, NameError, TypeError)  # which no count of rows explains


def _mean(parts: list[tuple[Values, int]]) -> Values:
    """Weighs each part's values by its count of rows."""
    rows = sum(count for _, count in parts)
    return {name: sum(v[name] * n for v, n in parts if n) / rows for name in parts[0][0]}


def _agree(first: Values | None, second: Values | None) -> bool:
    """Nothing is learned from a trial on which the function fails in any case."""
    if first is None or second is None or first.keys() != second.keys():
        return first is None
    these, those = torch.tensor([list(first.values()), list(second.values())])
    return torch.allclose(these, those, rtol=1e-4, atol=1e-7, equal_nan=True)


def _joined(pieces: Sequence[Piece], joins: list[Join], way: Way) -> Piece:
    columns = zip(*(piece.leaves for piece in pieces), strict=True)
    return Piece(list(map(way, joins, columns)), sum(piece.rows for piece in pieces))


class Function(Observer):
    def __init__(self, function: Callable[[Any, Any], Any], ignored: int) -> None:
        super().__init__(function)
        self._ignored, self._was_tried = ignored, False
        self._takes_logits: bool | None = None  # in place of an output that has them
        self.reset()

    def for_training(self) -> Observer:
        twin = Function(self.metric, self._ignored)
        twin._shapes = self._shapes
        return twin

    def reset(self) -> None:
        self._kept = KeptRows(self.batches)
        self._device = torch.device("cpu")  # of the outputs
        self._earlier: tuple[Values, int] = {}, 0  # sums over rows that an old backup did not keep

    def update(self, output: Any, target: Any, rows: int) -> None:
        if tensors := trees.flatten(output)[0]:
            self._device = tensors[0].device
        if (logits := field(output, "logits")) is not None:
            if self._takes_logits is None:
                self._takes_logits = self._prefers_logits(output, logits, target)
            output = logits if self._takes_logits else output
        target = self.target_for(self._call, output, target)
        self._kept.add(output, target, trees.count_rows(target) or rows)
        if not self._was_tried:  # so that a mistake in it shows before the epoch's end
            with self._copy() as twin:
                twin._try(self._kept.pieces[-1], _MISTAKES)
            self._was_tried = True

    def _prefers_logits(self, output: Any, logits: Any, target: Any) -> bool:
        """Whether it fails on the whole. Where it fails on both, the kind of error decides."""

        def fitness(given: Any) -> int:
            try:
                with self._copy() as twin:
                    twin._call(*trees.map_tensors(Tensor.clone, (given, target)))
            except Exception as error:
                return int(not isinstance(error, (*_MISTAKES, LookupError)))
            return 2

        return (whole := fitness(output)) < 2 and whole <= fitness(logits)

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

    def _values(self, piece: Piece) -> Values:
        value = self._call(*self._kept.nested(piece))
        items = value.items() if isinstance(value, Mapping) else [("", value)]
        return {name: float(torch.as_tensor(v, dtype=torch.float64).mean()) for name, v in items}

    @contextlib.contextmanager
    def _copy(self) -> Iterator["Function"]:
        with disposable(self.metric) as copies, warnings.catch_warnings(action="ignore"):
            twin = copy.copy(self)
            twin.metric = copies.of(self.metric)
            yield twin

    def _try(self, piece: Piece, raised: tuple[type[Exception], ...] = ()) -> Values | None:
        try:
            return self._values(trees.map_tensors(Tensor.clone, piece))
        except raised:
            raise
        except Exception:
            log.logger.debug("a copy of a metric function fails", exc_info=True)
        return None

    def _settle_row_axes(self, joins: list[Join]) -> bool:
        """Where several axes are as long as the batch, finds those whose order does not count.

        There are none for a table of all pairs, where a row's place tells its partner.
        """
        if not (square := [each for each in joins if each.is_square]):
            return True
        pieces = self._kept.pieces[:: len(self._kept.pieces) // _PIECES_JOINED + 1]
        alone = list(map(self._try, pieces))
        for axes in itertools.islice(itertools.product(*(j.row_axes for j in square)), _MOST_TRIED):
            for join, axis in zip(square, axes, strict=True):
                join.choose(axis)
            together = self._try(whole := _joined(pieces, joins, Join.cut))
            rolled = (self._try(_joined([each], joins, Join.rolled)) for each in (whole, *pieces))
            if (together or not any(alone)) and all(map(_agree, [together, *alone], rolled)):
                return True
        return False

    def _way_to_join(self, joins: list[Join]) -> Way | None:
        """Returns the first that changes no batch's value, or None to score each by itself."""
        pieces, join = self._kept.pieces, functools.partial(_joined, joins=joins)
        if not self._settle_row_axes(joins):
            return None
        alone = list(map(self._try, pieces))

        def changes_none(way: Way) -> bool:
            return all(map(_agree, alone, (self._try(join([each], way=way)) for each in pieces)))

        ranked = sorted(range(len(pieces)), key=lambda at: sum((alone[at] or {}).values()))
        places = {ranked[0], ranked[-1], *ranked[:: len(ranked) // _PIECES_JOINED + 1]}
        sample = [join([pieces[at]], way=Join.cut) for at in sorted(places)]
        together = self._try(whole := join(sample, way=Join.cut))
        if changes_none(Join.padded):
            return Join.padded
        as_one_row = self._try(join([whole], way=Join.as_one_row))
        if _agree(together, as_one_row) and changes_none(Join.as_one_row):
            return Join.as_one_row
        apart = [(found, each.rows) for each in sample if (found := self._try(each))]
        if any(each.loses_values for each in joins) or (apart and _agree(together, _mean(apart))):
            return None
        raise ValueError(
            "A metric function gets all of the epoch's rows at once. Their lengths differ, so they "
            "are padded, but that changes its value. Leave out the positions where target == "
            f"{self._ignored}, or use a torchmetrics object, which gets one batch at a time."
        )

    def _score(self, pieces: list[Piece]) -> Values:
        joins, way = self._kept.joins(self._ignored), cast(Way | None, Join.padded)
        is_open = any(each.is_ragged or each.loses_values or each.is_square for each in joins)
        if is_open and len(pieces) > 1:
            with self._copy() as twin:
                way = twin._way_to_join(joins)
        if way is None:
            copies = (trees.map_tensors(Tensor.clone, piece) for piece in pieces)
            return _mean([(self._values(piece), piece.rows) for piece in copies])
        return self._values(_joined(pieces, joins, way))

    def result(self) -> Any:
        pieces, (totals, earlier) = self._kept.pieces, self._earlier
        values = self._score(pieces) if pieces else {}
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
        if self._kept.pieces:
            self._takes_logits = isinstance(self._kept.nested(self._kept.pieces[0])[0], Tensor)
