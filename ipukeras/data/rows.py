"""A data set or a list of rows, with the call's `collate_fn`, its workers or its share of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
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


def _as_rows(data: Batch) -> Any:
    def listed(part: Any) -> Any:
        if hasattr(part, "iloc"):
            return part.to_dict("records") if part.ndim == 2 else part.tolist()
        if isinstance(part, Mapping):
            return [dict(zip(part, row, strict=True)) for row in zip(*part.values(), strict=True)]
        return part

    parts = [listed(part) for part in data if part is not None]
    if len({len(part) for part in parts}) > 1:
        raise ValueError(f"x and y differ in length: {[len(part) for part in parts]}.")
    return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))


def prepared(data: Batch, collate_fn: Any, num_workers: int) -> Batch:
    require_count("num_workers", num_workers, least=0)
    x = data.x
    if collate_fn is None and not num_workers:
        return data
    if not (collate_fn is None or callable(collate_fn)):
        raise TypeError(f"collate_fn={collate_fn!r} must be a function of a list of rows.")
    collate_fn = integrations.as_collator(collate_fn)
    if isinstance(x, IterableDataset) and not num_workers:
        return data._replace(x=(_SizedStream if isinstance(x, Sized) else _Stream)(x, collate_fn))
    is_table = is_array(x) or isinstance(x, Mapping) or hasattr(x, "iloc")
    takes_rows = is_indexed(x) and not hasattr(x, "on_epoch_end")
    if not (collate_fn if is_table else takes_rows):
        way = "Leave it out." if is_table or isinstance(x, DataLoader) else "Use a DataLoader."
        argument = "num_workers" if num_workers else "collate_fn"
        raise ValueError(f"{argument} cannot apply to a {type(x).__name__}. {way}")
    given = {"collate": collate_fn, "num_workers": num_workers}
    return Batch(Selection(_as_rows(data), **{name: v for name, v in given.items() if v}))


def _label(row: Any) -> Any:
    if isinstance(row, Mapping):
        label = row.get("label", row.get("labels"))
    else:
        label = row[1] if isinstance(row, (tuple, list)) and len(row) > 1 else None
    label = label.item() if is_array(label) and label.ndim == 0 else label
    return label if isinstance(label, (int, str, np.integer)) else None


def require_unsorted(dataset: Any, cut: int) -> None:
    """Refuses rows whose last class fills a tenth of those from `cut` on, and occurs only there.

    Reading a row may be slow, so it reads only as many as it takes to tell.
    """
    tail = range(len(dataset) - 1, cut - 1, -1)[: (len(dataset) - cut) // 10 + 1]
    label = _label(dataset[tail[0]])
    if label is None or len(dataset) - cut < 2 or any(_label(dataset[r]) != label for r in tail):
        return
    order = np.random.default_rng(0).permutation(cut).tolist()
    if all(_label(dataset[row]) != label for row in order):
        raise ValueError(
            f"validation_split takes the last rows, and class {label!r} occurs only there, so it "
            "would never be trained on. Shuffle sorted data first."
        )
