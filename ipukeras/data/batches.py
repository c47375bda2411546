"""One batch: what is input, target and weight, which lists hold rows, and each tensor's type."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ipukeras import integrations
from ipukeras.compiler_core import Rows, listed, trees, uploaded
from ipukeras.data.categories import LABELS, Categories
from ipukeras.data.tokens import Padding
from ipukeras.integrations import LazyRows, Table

Columns = dict[str, list[str]]  # of each frame among the arguments
MOST_NESTING = 16
_MOST_INPUTS = 100
_NARROW_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)


class Batch(NamedTuple):
    x: Any
    y: Any = None
    weight: Any = None

    @property
    def target(self) -> Any:
        if self.y is None and isinstance(self.x, dict):
            return self.x.get("labels", self.x.get("label"))
        return self.y

    @property
    def rows(self) -> int:
        is_plain = isinstance(self.x, Tensor) and self.x.ndim > 0
        return (self.x.shape[0] if is_plain else trees.count_rows(self)) or 1


def unpack(item: Any) -> Batch:
    """A loader's tuple or list is (x,), (x, y) or (x, y, sample_weight). Anything else is x."""
    if not isinstance(item, (tuple, list)) or isinstance(item, Rows):
        return Batch(item)
    if not 1 <= len(item) <= 3:
        raise ValueError(
            f"A batch has {len(item)} parts, but must be (x,), (x, y) or (x, y, sample_weight). "
            "Nest several inputs, as in ((a, b, c), y)."
        )
    return Batch(*item)


def require_weights(third: Any) -> None:
    """Many data sets give each row's number after its label."""
    is_whole = isinstance(third, Tensor) and third.ndim == 1 and not third.is_floating_point()
    if is_whole and (third > 1).any():
        raise ValueError(
            "The third part of a batch is its sample_weight, but it holds whole numbers, as row "
            "numbers would. Leave it out, or make the weights floats."
        )


def is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray))


def _is_dense(value: Any) -> bool:
    """Whether it is an array of numbers that needs no opening."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided
    return type(value) is np.ndarray and value.dtype.kind in "biuf"


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, (Rows, LazyRows)) or (is_array(leaf) and leaf.ndim > 0)


def take(leaf: Any, index: np.ndarray) -> Any:
    """Always a copy, so that a module which works in place cannot change the user's data."""
    if isinstance(leaf, Tensor) and leaf.ndim:
        rows = torch.from_numpy(index)
        return leaf.index_select(0, rows if leaf.is_cpu else uploaded(rows, leaf.device))
    if isinstance(leaf, np.ndarray) and leaf.ndim:
        return np.asarray(leaf[index])
    if isinstance(leaf, LazyRows):
        return leaf.take(index)
    return Rows(leaf[row] for row in index) if isinstance(leaf, Rows) else leaf


def _as_numbers(values: Any) -> np.ndarray | None:
    if not isinstance(values, np.ndarray) or values.dtype.kind in "mM":
        return None
    if values.dtype.kind in "biufc":
        return values
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        return found if is_array(found := _from_objects(values)) else None


def _from_table(table: Table, name: str) -> Any:
    """Puts its columns side by side."""
    if table.matrix is not None:
        return table.matrix

    def read(index: np.ndarray) -> np.ndarray:
        found = [_as_numbers(take(column.values, index)) for column in table.columns]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            text = [
                str(c.name) for c, part in zip(table.columns, found, strict=True) if part is None
            ]
            raise ValueError(
                f"{name} has columns that are not numbers: {', '.join(text[:5])}. "
                "Encode or drop them. For text, give Model a tokenizer as processor=, and "
                "name the columns text, or prompt and completion, or messages."
            )
        matrix = np.column_stack(parts)
        has_flags = matrix.dtype.kind in "iu" and any(part.dtype.kind == "b" for part in parts)
        return matrix.astype(np.float64) if has_flags else matrix  # since those are no ids

    rows = LazyRows(read, len(table.columns[0].values) if table.columns else 0)
    if table.is_resident:
        return rows.whole()
    rows[:1].whole()  # so that a column of text is refused at once
    return rows


def _from_objects(array: np.ndarray) -> Any:
    if array.dtype.kind in "biufc":
        return array
    items = array.tolist()
    if items and all(isinstance(item, np.ndarray) for item in items):  # a column of vectors
        is_regular = len({item.shape for item in items}) == 1
        return _from_objects(np.stack(items)) if is_regular else Rows(items)
    return _numbers_to_array(items) if _is_numeric(items) else Rows(items)


def _is_numeric(items: Any) -> bool:
    if type(items) is list and items and type(items[0]) is tuple:  # as a database gives its rows
        return bool(items[0]) and all(isinstance(item, numbers.Number) for item in items[0])
    for _ in range(MOST_NESTING):
        if not (isinstance(items, list) and items):
            break
        items = items[0]
    return isinstance(items, (numbers.Number, np.bool_))


def _numbers_to_array(items: list[Any]) -> Any:
    try:
        array = np.asarray(items)
    except ValueError:  # ragged
        return Rows(_numbers_to_array(item) if isinstance(item, list) else item for item in items)
    return array if array.dtype.kind in "biufc" else Rows(items)


def _settled(name: str, is_ragged: bool, rows: Any) -> Any:
    """What `LazyRows` have given, as one array or as `Rows`."""
    if isinstance(rows, Tensor) and rows.layout is not torch.strided:
        return rows if name.startswith("x") else rows.to_dense()  # losses take no sparse targets
    rows = plain(rows, name)
    rows = rows.whole() if isinstance(rows, LazyRows) else rows
    return Rows(rows) if is_ragged or type(rows) is list else rows


def plain(tree: Any, name: str, depth: int = 0) -> Any:
    """Arrays for tables and lists of numbers, and dicts for mappings. Large arrays are not read."""
    tree = integrations.opened(tree)
    tree = _from_table(tree, name) if isinstance(tree, Table) else tree
    if isinstance(tree, LazyRows):
        return tree.then(functools.partial(_settled, name, tree.is_ragged))
    if tree is None or is_array(tree):
        return _from_objects(tree) if isinstance(tree, np.ndarray) and tree.ndim else tree
    if depth > MOST_NESTING:
        raise ValueError(f"{name} is nested more than {MOST_NESTING} levels deep.")
    if isinstance(tree, Sequence) and not isinstance(tree, (str, bytes, list)):
        # Among the inputs, a tuple of numbers may be a setting such as a size.
        is_column = not name.startswith("x") and tree and isinstance(tree[0], numbers.Number)
        tree = list(tree) if is_column else tree
    if isinstance(tree, Mapping):
        return {key: plain(value, f"{name}[{key!r}]", depth + 1) for key, value in tree.items()}
    if type(tree) is list and _is_numeric(tree):
        return _numbers_to_array(tree)
    if isinstance(tree, (tuple, list)):
        items = [plain(item, name, depth + 1) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def _leading(tree: Any) -> set[int | None]:
    """The lengths of the arrays in `tree`, with None for any other leaf."""
    if has_rows(tree):
        return {len(tree)}
    if isinstance(tree, (tuple, list, dict)):
        children = tree.values() if isinstance(tree, dict) else tree
        return {size for child in children for size in _leading(child)}
    return {None}


def _rows_outside_lists(tree: Any) -> int | None:
    if has_rows(tree):
        return len(tree)
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple) else ()
    return next((n for child in children if (n := _rows_outside_lists(child)) is not None), None)


def _guess_rows(batch: Batch) -> int | None:
    if (rows := _rows_outside_lists(batch)) is not None:
        return rows
    lists = [part for part in batch if isinstance(part, list)]
    if isinstance(batch.x, dict):
        lists += [value for value in batch.x.values() if isinstance(value, list)]
    sizes = _leading(lists)
    if len(sizes) == 1 and None not in sizes:
        return sizes.pop()
    return len(lists[0]) if lists else None


class RowLists:
    """Tells lists with one element a row from lists of several inputs or outputs.

    Two tensors of two rows each could be either, so earlier batches decide such cases.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], bool] = {}

    def mark(self, tree: Any, rows: int | None, path: tuple[Any, ...], ties: bool = False) -> Any:
        """`ties` is whether a list counts as rows when nothing tells."""
        if isinstance(tree, dict) and type(tree) is dict:
            return {key: self.mark(item, rows, (*path, key), ties) for key, item in tree.items()}
        if type(tree) not in (tuple, list):
            return tree
        fits = len(tree) == rows
        if fits and all(isinstance(item, str) for item in tree):
            return Rows(tree)
        if isinstance(tree, list):
            if not (fits and _leading(tree) == {rows}):
                self._known[path] = fits
            if self._known.get(path, ties) and fits:
                return Rows(tree)
        return type(tree)(self.mark(item, rows, (*path, n), ties) for n, item in enumerate(tree))


def to_tensor(array: np.ndarray) -> Tensor:
    if not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _as_classes(labels: Any) -> Any:
    """Pretrained heads take labels of any other type as several yes-or-no targets."""
    is_column = isinstance(labels, Tensor) and labels.ndim == 1
    return labels.long() if is_column and labels.dtype in (torch.bool, torch.uint8) else labels


class ClassWeights(NamedTuple):
    """Both readings of a target with several columns. Only the output's shape tells them apart."""

    of_labels: Tensor
    of_one_hot: Tensor

    def choose(self, output: Any, target: Tensor, is_binary: bool) -> Tensor:
        if not isinstance(output, Tensor):
            return self.of_one_hot if target.is_floating_point() else self.of_labels
        if output.shape == target.shape and is_binary:
            raise ValueError(
                "class_weight is ambiguous for several yes-or-no outputs. Pass sample_weight, or "
                "nn.BCEWithLogitsLoss(pos_weight=...)."
            )
        return self.of_one_hot if output.shape == target.shape else self.of_labels


def _class_weights(target: Any, table: dict[int, float], axis: int, dtype: torch.dtype) -> Any:
    if not isinstance(target, Tensor):
        raise ValueError("class_weight needs a single target of class numbers.")

    def look_up(labels: Tensor) -> Tensor:
        weights = torch.ones(labels.shape, dtype=dtype, device=labels.device)
        for label, weight in table.items():
            weights[labels == label] = weight
        return weights

    if target.ndim < 2 or not -target.ndim < axis < target.ndim or target.shape[axis] == 1:
        return look_up(target)
    return ClassWeights(look_up(target), look_up(target.float().argmax(axis)))


class Normaliser:
    """Gives batches the nesting and types that the module and the losses expect."""

    def __init__(
        self,
        float_type: torch.dtype,
        has_several_targets: bool = False,
        class_weight: Mapping[int, float] | None = None,
        class_axis: int = 1,
        columns: Columns | None = None,
        categories: Categories | None = None,
        padding: Padding | None = None,
    ) -> None:
        self._columns = {} if columns is None else columns
        self.categories = categories or Categories(self._columns, takes_classes=False)
        self._pad = padding or Padding()
        self.float_type, self.class_axis = float_type, class_axis
        self.has_several_targets = has_several_targets
        self.class_weight = None if class_weight is None else _checked_weights(class_weight)
        self._lists = RowLists()

    def start_afresh(self) -> None:
        """Forgets what earlier batches have shown of their lists."""
        self._lists = RowLists()

    def learn_classes(self, data: Batch) -> None:
        """Takes the classes' names from all the training data."""
        self.categories.learn_classes(data.x, data.y)
        if type(data.x) is not Tensor:
            self.categories.name_numbers(integrations.class_label_names(data.x, LABELS))

    def end_reading(self) -> None:
        """Is told that an epoch, or a call, has read its last batch."""

    def arrange(self, batch: Batch) -> Batch:
        """Decides the nesting. It works on a whole data set as on a batch."""
        x, y, weight = batch
        if weight is None and _is_dense(x) and (y is None or _is_dense(y)):
            return batch
        names, number = ("x", "y", "sample_weight"), self.categories.of_labels
        x = integrations.opened(x)
        if isinstance(x, Mapping):
            x = {key: number(value) if key in LABELS else value for key, value in x.items()}
        batch = Batch(x, number(y), weight)
        batch = Batch(*map(plain, map(self._in_known_order, batch, names), names))
        rows = _guess_rows(batch)
        ties = (False, not self.has_several_targets, False)
        parts = zip(batch, Batch._fields, ties, strict=True)
        return Batch(*(self._lists.mark(part, rows, (name,), tie) for part, name, tie in parts))

    def _in_known_order(self, table: Any, name: str) -> Any:
        """A frame's named columns go in the order in which the model first met them."""
        if type(table) in (tuple, dict) and len(table) <= _MOST_INPUTS and "[" not in name:
            keys = table if isinstance(table, dict) else range(len(table))
            parts = {key: self._in_known_order(table[key], f"{name}[{key!r}]") for key in keys}
            return parts if isinstance(table, dict) else tuple(parts.values())
        if not isinstance(table := integrations.opened(table), Table):
            return table
        table = self.categories.of_frame(table, name)
        given = [column.name for column in table.columns]
        if not given or {type(column) for column in given} != {str} or len(set(given)) < len(given):
            return table
        known = self._columns.setdefault(name, given)
        if given == known or set(given).isdisjoint(known):
            return table
        if odd := set(given) ^ set(known):
            raise ValueError(
                f"{name} has other columns than the model has been given before: "
                f"{listed(sorted(odd))}. Select the same ones, or pass {name}.to_numpy()."
            )
        columns = dict(zip(given, table.columns, strict=True))
        return Table(map(columns.__getitem__, known), table.is_resident)

    def convert(self, batch: Batch) -> Batch:
        """Makes tensors of the right types."""
        x, y, weight = batch
        if type(x) is Tensor and x.dtype is self.float_type and weight is self.class_weight is None:
            has_type = type(y) is Tensor and y.dtype in (torch.int64, self.float_type)
            if not x.requires_grad and (y is None or (has_type and not y.requires_grad)):
                return batch
        # Keywords hold labels as well as inputs, and torch's losses want those as int64.
        x = self._convert(batch.x, widens=isinstance(batch.x, dict))
        if isinstance(x, dict):
            x |= {key: _as_classes(x[key]) for key in ("labels", "label") if key in x}
        y = self._convert(batch.y, widens=True)
        x, y = self._pad(x, y) if isinstance(x, dict) else (x, y)
        batch = Batch(x, y, None if batch.weight is None else self._convert(batch.weight, False))
        if self.class_weight is None:
            return batch
        if batch.weight is not None:
            raise ValueError("class_weight and sample_weight exclude each other. Pass only one.")
        weights = _class_weights(batch.target, self.class_weight, self.class_axis, self.float_type)
        return batch._replace(weight=weights)

    def __call__(self, item: Any) -> Batch:
        batch = self.convert(self.arrange(item if type(item) is Batch else unpack(item)))
        if batch.weight is not None and self.class_weight is None and not isinstance(item, Batch):
            require_weights(batch.weight)
        is_plain = isinstance(batch.x, Tensor) and batch.x.ndim > 0
        if (batch.x.shape[0] if is_plain else trees.count_rows(batch)) == 0:
            raise ValueError("A batch is empty: it has no rows.")
        return batch

    def _convert(self, tree: Any, widens: bool) -> Any:
        if isinstance(tree, np.ndarray):
            tree = to_tensor(tree)
        if isinstance(tree, Tensor):
            if tree.dtype is not self.float_type and tree.is_floating_point():
                tree = tree.to(self.float_type)
            elif widens and tree.dtype in _NARROW_INTEGERS:
                tree = tree.long()
            return tree.detach() if tree.requires_grad else tree
        if isinstance(tree, dict):
            return {key: self._convert(item, widens) for key, item in tree.items()}
        if isinstance(tree, (tuple, list)):
            items = [self._convert(item, widens) for item in tree]
            return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
        return self._convert(tree.whole(), widens) if isinstance(tree, LazyRows) else tree


def _checked_weights(class_weight: Any) -> dict[int, float]:
    items = class_weight.items() if isinstance(class_weight, Mapping) else None
    if items is None or not all(isinstance(key, numbers.Real) and w >= 0 for key, w in items):
        raise ValueError(
            f"class_weight={class_weight!r} must map class numbers to weights, as {{0: 1, 1: 5}}."
        )
    return {int(label): float(weight) for label, weight in items}
