"""Recognises what kind of data was passed, and checks that the other arguments suit it."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ipukeras import integrations
from ipukeras.compiler_core import Rows, require_count, trees
from ipukeras.data import sources
from ipukeras.data.batches import Batch, Normaliser, has_rows, is_array, require_weights, unpack
from ipukeras.data.rows import Selection, is_indexed, label_in, require_unsorted
from ipukeras.data.sources import ArraySource, DatasetSource, Source, StreamSource

DEFAULT_BATCH_SIZE = 32


def _is_list_of_rows(data: Batch) -> bool:
    """Such as [(x0, y0), (x1, y1), ...] with no `y`."""
    if not (isinstance(data.x, list) and data.y is None and data.x):
        return False
    first, last = data.x[0], data.x[-1]
    is_table = isinstance(first, tuple) and all(isinstance(item, numbers.Number) for item in first)
    return not is_table and all(isinstance(row, (tuple, Mapping)) for row in (first, last))


def _holds_arrays(data: Batch) -> bool:
    is_nesting = isinstance(data.x, (tuple, list, Mapping)) and not _is_list_of_rows(data)
    return is_nesting or integrations.is_container(data.x)


def adapt(
    data: Batch,
    normaliser: Normaliser,
    batch_size: int | None = None,
    steps: int | None = None,
    *,
    shuffle: bool = False,
    seed: int = 0,
    keeps_order: bool = False,
) -> Source:
    """`keeps_order` forbids a data set to regroup its rows, as `predict` needs."""
    if batch_size is not None:
        require_count("batch_size", batch_size)
    x = integrations.in_rows(data.x)
    if integrations.is_dict_of_splits(x):
        raise ValueError(f"x holds the splits {list(x)}. Pass one of them, such as x['train'].")
    if type(x) is TensorDataset and data.y is None and data.weight is None:
        data = unpack(x.tensors)
        require_weights(data.weight)
    if _holds_arrays(data):
        data = normaliser.arrange(data)
        if batch_size is None and steps is not None:
            batch_size = max(math.ceil(sources.common_length(data) / steps), 1)
        source = ArraySource(data, batch_size or DEFAULT_BATCH_SIZE, shuffle, seed, normaliser)
        source.has_default_size = batch_size is None
        return source
    has_items = hasattr(x, "__getitem__") and isinstance(x, Sized)
    if isinstance(x, (str, bytes)) or not (has_items or isinstance(x, Iterable) or callable(x)):
        raise TypeError(
            f"x is {type(x).__name__}, but must be arrays, tensors, a data frame, a data set, "
            "a DataLoader or a generator of batches."
        )
    if data.y is not None or data.weight is not None:
        raise ValueError(
            f"x is a {type(x).__name__}, which must yield its own targets and weights. "
            "Leave out y and sample_weight."
        )
    size = batch_size or DEFAULT_BATCH_SIZE
    _fill(x)
    if isinstance(x, IterableDataset):
        return sources.RowSource(x, size, normaliser)
    if has_items and hasattr(x, "on_epoch_end") and not isinstance(x, Dataset):
        _refuse_batch_size(x, batch_size)
        return sources.SequenceSource(x, shuffle, seed, normaliser)
    if has_items:
        return DatasetSource(x, keeps_order, size, shuffle, seed, normaliser)
    _refuse_batch_size(x, batch_size)
    if isinstance(x, DataLoader):
        return sources.LoaderSource(x, seed, normaliser)
    return StreamSource(x, normaliser)


def _fill(x: Any) -> None:
    """A data set may have no rows until it is told the epoch."""
    with contextlib.suppress(TypeError):  # it has no length
        if sources.epoch_takers(x) and not len(x):
            sources.tell_epoch(x, 0)


def _refuse_batch_size(x: Any, batch_size: int | None) -> None:
    if batch_size not in (None, getattr(x, "batch_size", None)):
        raise ValueError(
            f"batch_size={batch_size} cannot apply: a {type(x).__name__} makes its own batches. "
            "Leave it out; micro_batch_size in compile splits each batch."
        )


def as_validation_batch(given: Any) -> Batch:
    is_pair = isinstance(given, list) and 2 <= len(given) <= 3 and _holds_arrays(Batch(given))
    return unpack(given) if isinstance(given, tuple) or is_pair else Batch(given)


def named_sets(given: Any, x: Any) -> dict[str, Any]:
    """A dict is a module's keywords if it holds arrays, or has the training data's keys."""

    def is_set(value: Any) -> bool:
        is_column = isinstance(value, list) and not _is_list_of_rows(Batch(value))
        return not (
            is_column or isinstance(value, numbers.Number) or integrations.is_container(value)
        )

    is_named = isinstance(given, Mapping) and given and all(map(is_set, given.values()))
    if not is_named or (isinstance(x, Mapping) and set(x) == set(given)):
        return {"": given}
    return {str(name): each for name, each in given.items()}


def held_out_sets(given: Any, x: Any) -> dict[str, Batch]:
    return {name: as_validation_batch(each) for name, each in named_sets(given, x).items()}


def like_training(data: Batch, collate_fn: Any, num_workers: int) -> tuple[Any, int]:
    """Returns the `collate_fn` and the workers for validation data, which may come in batches."""
    is_rows = is_indexed(data.x) and not _holds_arrays(data) and not hasattr(data.x, "on_epoch_end")
    if is_rows or _holds_arrays(data) or isinstance(data.x, IterableDataset):
        return collate_fn, num_workers if is_rows else 0
    return None, 0


def adapt_validation(
    data: Batch, normaliser: Normaliser, batch_size: int | None, fallback: int | None, seed: int
) -> Source:
    """`fallback` is the training batch size, which only applies where we do the batching."""
    we_batch = _holds_arrays(data) or hasattr(data.x, "__getitem__")
    we_batch = we_batch and not hasattr(data.x, "on_epoch_end")
    return adapt(data, normaliser, batch_size or (fallback if we_batch else None), seed=seed)


def _slice(data: Batch, rows: slice) -> Batch:
    def cut(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return Rows(leaf[rows])
        return leaf[rows] if has_rows(leaf) else leaf

    return trees.map_leaves(cut, data)


def split_off_tail(
    data: Batch, fraction: float, normaliser: Normaliser, has_classes: bool
) -> tuple[Batch, Batch]:
    """Keras's `validation_split`: the last rows, taken before shuffling."""
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split={fraction!r} must be at least 0 and less than 1.")
    has_arrays = _holds_arrays(data)
    if not (has_arrays or (is_indexed(data.x) and not hasattr(data.x, "on_epoch_end"))):
        raise ValueError(
            f"validation_split needs arrays or a data set with a length, but x is a "
            f"{type(data.x).__name__}. Pass validation_data instead."
        )
    _fill(data.x)
    data = normaliser.arrange(data) if has_arrays else data
    rows = sources.common_length(data) if has_arrays else len(data.x)
    cut = math.floor(rows * (1 - fraction) + 1e-9)
    if not 0 < cut < rows:
        raise ValueError(f"validation_split={fraction} of {rows} rows leaves one side empty.")
    if not has_arrays:
        if has_classes:
            with sources.all_generators_seeded(0):
                require_unsorted(lambda row: label_in(data.x[row]), rows, cut)
        first, second = (Selection(data.x, span) for span in (range(cut), range(cut, rows)))
        return data._replace(x=first), Batch(second)
    training, validation = _slice(data, slice(cut)), _slice(data, slice(cut, None))
    if has_classes and isinstance(target := data.target, integrations.LazyRows):
        require_unsorted(lambda row: _only_class(target[row : row + 1].whole()), rows, cut)
    elif has_classes:
        _require_classes_in_training(training.target, validation.target)
    return training, validation


def _classes(target: Any) -> set[int]:
    if not is_array(target) or target.ndim > 2:
        return set()
    labels = target.detach().cpu().double().numpy() if isinstance(target, Tensor) else target
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = labels.shape[1] <= 1000 and np.isin(labels[:100], (0, 1)).all()
        return set(np.flatnonzero(labels.any(0)).tolist()) if is_one_hot else set()
    values = np.unique(labels)
    are_classes = (values % 1 == 0).all() and len(values) * 2 <= max(len(labels), 4)
    return {int(value) for value in values} if are_classes else set()


def _only_class(row: Any) -> int | None:
    found = _classes(row) - {-100}
    return found.pop() if len(found) == 1 else None


def _require_classes_in_training(training: Any, validation: Any) -> None:
    """A rare class may well be in the last rows alone, but not a tenth of them."""
    seen = _classes(training)
    if not (seen and (unseen := sorted(_classes(validation) - seen - {-100}))):
        return
    labels = np.asarray(validation.cpu() if isinstance(validation, Tensor) else validation)
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    if (labels[:, unseen].any(1) if is_one_hot else np.isin(labels, unseen)).mean() > 0.1:
        raise ValueError(
            f"validation_split takes the last rows, and class {', '.join(map(str, unseen[:10]))} "
            "occurs only there, so it would never be trained on. Shuffle sorted data first."
        )
