"""A data set or a list of rows, with the call's `collate_fn`, its workers or its share of rows."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ipukeras import integrations
from ipukeras.compiler_core import require_count
from ipukeras.data.batches import Batch, is_array


class Selection:
    """It has the optional attributes that `DatasetSource` reads."""

    def __init__(self, dataset: Any, rows: range | None = None, **attributes: Any) -> None:
        self.dataset, self._rows, self._length = dataset, rows, len(dataset)
        kept = ["num_workers", *(["group_rows"] if rows is None else [])]
        kept += [] if "collate" in attributes else ["collate", "collate_by_replica"]
        vars(self).update(
            {n: getattr(dataset, n) for n in kept if hasattr(dataset, n)} | attributes
        )

    def __len__(self) -> int:
        if self._rows is None:
            return len(self.dataset)
        if len(self.dataset) != self._length:
            raise ValueError(
                f"validation_split holds out the last of {self._length} rows, but the data set "
                f"now has {len(self.dataset)}. Pass validation_data instead."
            )
        return len(self._rows)

    def _place(self, row: int) -> int:
        return row if self._rows is None else self._rows[row]

    def __getitem__(self, row: int) -> Any:
        return self.dataset[self._place(row)]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        if fetch := getattr(self.dataset, "__getitems__", None):
            return fetch(list(map(self._place, rows)))
        return [self[row] for row in rows]


class _Stream(IterableDataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[..., Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)


class _SizedStream(_Stream):
    def __len__(self) -> int:
        return len(self.dataset)


def is_indexed(x: Any) -> bool:
    is_stream = isinstance(x, (IterableDataset, str, bytes, Mapping, tuple))
    return hasattr(x, "__getitem__") and isinstance(x, Sized) and not is_stream


def _opened(given: Any) -> Any:
    """A dict of columns for a table. Those, and a series, give Python's own numbers."""
    part = integrations.opened(given)
    if isinstance(part, integrations.Table):
        return {column.name: _as_items(column.values) for column in part.columns}
    if isinstance(part, Mapping):
        return {key: _opened(column) for key, column in part.items()}
    return part if is_array(given) else _as_items(part)


def _as_items(column: Any) -> Any:
    is_read = isinstance(column, np.ndarray)
    return integrations.LazyRows(column.__getitem__, len(column)) if is_read else column


def _listed(part: Any, index: np.ndarray) -> list[Any]:
    """Those rows of an opened container or a dict of them."""
    if isinstance(part, dict):
        columns = (_listed(column, index) for column in part.values())
        return [dict(zip(part, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(part, integrations.LazyRows):
        return [part[row] for row in index.tolist()]
    rows = part.take(index)
    return rows.tolist() if isinstance(rows, np.ndarray) and rows.ndim == 1 else list(rows)


class Zipped:
    """A data set of the rows of arrays, tables and lists, which reads them when they are asked."""

    def __init__(self, data: Batch) -> None:
        self._given = [part for part in data if part is not None]
        lengths = [len(leaf) for part in self._parts for leaf in self._columns(part)]
        if len(set(lengths)) > 1:
            raise ValueError(f"x and y differ in length: {lengths}.")
        self._length = lengths[0] if lengths else 0

    @staticmethod
    def _columns(part: Any) -> Iterable[Any]:
        return part.values() if isinstance(part, dict) else [part]

    @functools.cached_property
    def _parts(self) -> list[Any]:
        return list(map(_opened, self._given))

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the containers for itself."""
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        parts = [_listed(part, np.array(rows)) for part in self._parts]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))


def prepared(data: Batch, collate_fn: Any, num_workers: int) -> Batch:
    require_count("num_workers", num_workers, least=0)
    data = data._replace(x=(x := integrations.in_rows(data.x)))
    if collate_fn is None and not num_workers:
        return data
    if not (collate_fn is None or callable(collate_fn)):
        raise TypeError(f"collate_fn={collate_fn!r} must be a function of a list of rows.")
    collate_fn = integrations.as_collator(collate_fn)
    if isinstance(x, IterableDataset) and not num_workers:
        return data._replace(x=(_SizedStream if isinstance(x, Sized) else _Stream)(x, collate_fn))
    is_table = isinstance(x, Mapping) or integrations.is_container(x)
    takes_rows = is_indexed(x) and not hasattr(x, "on_epoch_end")
    if not (collate_fn if is_table else takes_rows):
        way = "Leave it out." if is_table or isinstance(x, DataLoader) else "Use a DataLoader."
        argument = "num_workers" if num_workers else "collate_fn"
        raise ValueError(f"{argument} cannot apply to a {type(x).__name__}. {way}")
    given = {"collate": collate_fn, "num_workers": num_workers}
    rows = x if not is_table and data.y is None and data.weight is None else Zipped(data)
    return Batch(Selection(rows, **{name: v for name, v in given.items() if v}))


def label_in(row: Any) -> Any:
    if isinstance(row, Mapping):
        label = row.get("label", row.get("labels"))
    else:
        label = row[1] if isinstance(row, (tuple, list)) and len(row) > 1 else None
    label = label.item() if is_array(label) and label.ndim == 0 else label
    return label if isinstance(label, (int, str, np.integer)) else None


def require_unsorted(label_of: Callable[[int], Any], rows: int, cut: int) -> None:
    """Refuses rows whose last class fills a tenth of those from `cut` on, and occurs only there.

    Reading a row may be slow, so it reads only as many as it takes to tell.
    """
    tail = range(rows - 1, cut - 1, -1)[: (rows - cut) // 10 + 1]
    label = label_of(tail[0])
    if label is None or rows - cut < 2 or any(label_of(row) != label for row in tail):
        return
    order = np.random.default_rng(0).permutation(cut).tolist()
    if all(label_of(row) != label for row in order):
        raise ValueError(
            f"validation_split takes the last rows, and class {label!r} occurs only there, so it "
            "would never be trained on. Shuffle sorted data first."
        )
