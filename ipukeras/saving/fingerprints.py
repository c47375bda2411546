"""Sums up which rows a source gives, to tell before a run that its data is not another's."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import itertools
import math
import os
import types
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from ipukeras import integrations
from ipukeras.compiler_core import Opaque, Rows, checksum, log, reach, trees
from ipukeras.data import sources
from ipukeras.data.batches import is_array, to_tensor
from ipukeras.data.distributed_samplers import SharedLoader
from ipukeras.integrations import LazyRows
from ipukeras.saving.data_copies import copy_of

_MOST_BYTES = 2**28  # of an array that is read whole; of a larger one, evenly spaced rows
_MOST_MAPPED_BYTES, _RUN_BYTES = 2**23, 2**16  # of an array in a file, and of each piece of more
_BLOCKS, _ROWS_SAMPLED, _TEXTS_SAMPLED = 16, 16, 1024
AS_TEXT = (str, bytes, PurePath, datetime.date, enum.Enum, uuid.UUID, decimal.Decimal)
_DICTS = (dict, collections.UserDict)  # any other mapping may read its values from files
_MOST_VALUES = 2**19  # that are read of a data set's table
_WIDEST_LABEL = 512  # values in a row's array
_MOST_DRAWN, _MOST_REPEATS = 2**22, 64  # rows of a sampler, in all and for each of the data's

# A hash of whole numbers. Of floats, each block's sums, which bear another machine's rounding.
# A dict holds the summary of some pieces alone, and None stands for values that vary.
Summary = int | list[float] | dict[str, Any] | None
# Files store these. A key that one of two lacks is not compared.
Fingerprint = dict[str, list[Summary]]
EVERY_ROW: list[Summary] = [0]


def _is_in_a_file(array: Any) -> bool:
    address = array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, *_, inode = line.split()[:5]
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop:
                return inode != b"0"
    return isinstance(array, np.memmap)


def _pieces(array: Any) -> Any:
    """A few runs of neighbours in memory, since every page that is touched becomes resident."""
    is_tensor, length = isinstance(array, Tensor), _RUN_BYTES // array.itemsize
    strides = array.stride() if is_tensor else array.strides
    axes = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    starts = np.linspace(0, math.prod(array.shape) - length, _BLOCKS).astype(np.int64)
    places = (starts[:, None] + np.arange(length)).ravel()
    index = np.unravel_index(places, [array.shape[axis] for axis in axes])
    if is_tensor:
        return array.permute(axes)[tuple(map(torch.tensor, index))]
    return array.transpose(axes)[index]


def _summary(array: Any) -> Summary:
    if getattr(array, "layout", torch.strided) is not torch.strided:
        entries = array.to_sparse_coo().coalesce()
        return _summary(torch.cat([entries.indices().flatten(), entries.values().flatten()]))
    if array.nbytes > _MOST_MAPPED_BYTES and _is_in_a_file(array):
        return {"pieces": _summary(_pieces(array))}
    rows = array[:: array.nbytes // _MOST_BYTES + 1] if array.ndim else array[None]
    tensor = (to_tensor(rows) if isinstance(rows, np.ndarray) else rows).detach().cpu()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return checksum(tensor)
    sums, blocks = [], tensor.flatten().tensor_split(_BLOCKS)
    wave = torch.arange(len(blocks[0])).double().sin()
    for block in blocks:
        values = (block.abs() if block.is_complex() else block).double().nan_to_num(0.0, 0.0, 0.0)
        sums += [values.dot(wave[: len(values)]).item(), values.norm().item()]
    return sums


def _summaries(tree: Any) -> list[Summary]:
    return [_summary(leaf) for leaf in trees.leaves(tree) if is_array(leaf)]


def _of_ragged(rows: Rows) -> list[Summary]:
    """Of rows that make no array, such as texts, or tokens of different lengths."""
    leaves = trees.leaves([*rows[:: len(rows) // _TEXTS_SAMPLED + 1]])
    texts = [leaf for leaf in leaves if isinstance(leaf, str | bytes | int | float)]
    starts = [
        torch.as_tensor(leaf.reshape(-1)[:64].tolist(), dtype=torch.complex128).real
        for leaf in leaves
        if is_array(leaf) and getattr(leaf, "layout", torch.strided) is torch.strided
    ]
    return [zlib.crc32(ascii(texts).encode()), _summary(torch.cat([torch.zeros(0), *starts]))]


def _spaced(rows: int) -> np.ndarray:
    return np.linspace(0, rows - 1, _ROWS_SAMPLED).astype(np.int64)


def _of_batch(batch: Any) -> Fingerprint:
    leaves = trees.leaves(batch)
    ragged = [leaf for leaf in leaves if isinstance(leaf, Rows)]
    found: Fingerprint = {"contents": _summaries(batch)}
    with log.tolerating("some rows cannot be summed up"):
        found["ragged"] = [summary for rows in ragged for summary in _of_ragged(rows)]
        if lazy := [_some_rows(leaf) for leaf in leaves if isinstance(leaf, LazyRows)]:
            found |= {f"lazy {key}": value for key, value in _of_batch(lazy).items()}
    return found


def _some_rows(rows: LazyRows) -> Any:
    with copy_of(rows) as (copied, is_readable):
        return copied.take(_spaced(len(copied))) if is_readable else None


def _what_repeats(first: list[Summary], second: list[Summary]) -> list[Summary]:
    return [one if one == other else None for one, other in zip(first, second, strict=True)]


def _listed(values: Any) -> Any:
    return values if isinstance(values, Tensor) else np.asarray(values)


def _read_twice(dataset: Any, collate: Any) -> Fingerprint:
    reader = sources.BatchReader(dataset, collate, [_spaced(len(dataset))], seed=0)
    first, second = _of_batch(reader[0]), _of_batch(reader[0])
    return {key: _what_repeats(first[key], second[key]) for key in first}


def _of_looked_up(dataset: Any, collate: Any) -> Fingerprint:
    """Rows that are mere numbers say nothing of the data, which `collate` then looks up."""
    both = types.SimpleNamespace(dataset=dataset, collate=collate)
    with log.tolerating("the rows cannot be collated"), copy_of(both) as (both, is_readable):
        sources.tell_epoch(both.dataset, 0)
        row = both.dataset[0] if is_readable else None
        if isinstance(row, int | np.integer) or getattr(row, "ndim", None) == 0:
            found = _read_twice(both.dataset, both.collate)
            return {f"looked up {key}": value for key, value in found.items()}
    return {}


def _small_values(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yields the numbers and texts in nested rows. Large arrays, such as images, are no labels."""
    if isinstance(value, AS_TEXT):
        yield value if isinstance(value, str) else str(value)[:256]
    elif isinstance(value, int | float | np.number | np.bool_):
        yield float(value)
    elif is_array(value) and (isinstance(value, Tensor) or value.dtype.kind in "biuf"):
        yield from value.reshape(-1).tolist() if math.prod(value.shape) <= _WIDEST_LABEL else [0]
    elif depth and isinstance(value, (*_DICTS, list, tuple, np.ndarray)):
        for member in value.values() if isinstance(value, _DICTS) else value:
            yield from _small_values(member, depth - 1)
    elif depth and dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        yield from _small_values(fields, depth)
    else:
        yield 0  # so that it counts towards the limit


def _of_table(value: Any, rows: int) -> list[Summary]:
    """Sums up something that has an entry for each row, or a dict of such, whatever its name."""
    if isinstance(value, _DICTS) and len(value) != rows:
        columns = itertools.islice(value.values(), _WIDEST_LABEL)
        tables = [each for each in columns if not isinstance(each, Mapping)]
        return [summary for each in tables for summary in _of_table(each, rows)]
    if isinstance(value, Mapping) and not isinstance(value, _DICTS):
        return []
    if not (isinstance(value, Sized) and getattr(value, "ndim", None) != 0 and len(value) == rows):
        return []
    if isinstance(opened := integrations.opened(value), integrations.Table):
        return [summary for each in opened.columns for summary in _of_table(each.values, rows)]
    if isinstance(opened, LazyRows) and opened.is_ragged:
        opened = opened.take(np.arange(min(rows, _MOST_VALUES // _WIDEST_LABEL)))
    if is_array(opened) and (isinstance(opened, Tensor) or opened.dtype.kind in "biuf"):
        width = math.prod(opened.shape[1:]) or 1
        return [_summary(opened[: _MOST_VALUES // width])] if width <= _WIDEST_LABEL else []
    if not isinstance(opened, Mapping | list | tuple | np.ndarray):
        return list(map(_summary, integrations.number_columns(value, _MOST_VALUES)))
    values = list(itertools.islice(_small_values(opened), _MOST_VALUES))
    texts = [each for each in values if isinstance(each, str)]
    numbers = np.array([each for each in values if not isinstance(each, str)])
    # The data's folder may have moved, as a job's scratch folder does.
    paths = [text for text in texts if os.path.isabs(text)]
    folder = os.path.commonpath([min(paths), max(paths)]) if paths else ""
    hashes = [zlib.crc32(text.removeprefix(folder).encode(errors="replace")) for text in texts]
    return [_summary(numbers), _summary(np.array(hashes, np.int64))]


def _of_tables(dataset: Any) -> Fingerprint:
    """A few rows seldom show that a rare label has moved, so this reads what the data set holds."""
    found: Fingerprint = {}
    inner = (each for each in reach.Reach(dataset).instances if isinstance(each, Dataset))
    parts: dict[int, Any] = {id(each): each for each in (*sources.wrapped_in(dataset), *inner)}
    for number, each in enumerate(parts.values()):
        for name, value in {"": each, **getattr(each, "__dict__", {})}.items():
            with log.tolerating("an attribute of the data set cannot be summed up"):
                if name != "dataset" and (summaries := _of_table(value, len(each))):
                    found[f"table {number} {name}"] = summaries
    return found


def _of_dataset(original: Any, is_fresh: bool) -> Fingerprint:
    """Its length, any indices and labels that it shows, and what repeats of a few rows."""
    contents: list[Summary] = []
    found: Fingerprint = {"unread": []}
    with log.tolerating("the data set cannot be read"), copy_of(original) as (dataset, is_readable):
        sources.tell_epoch(dataset, 0)
        contents.append(len(dataset))
        for each in sources.wrapped_in(dataset):
            held = each.tensors if isinstance(each, TensorDataset) else []
            names = ("indices",) if isinstance(each, Subset) else ("targets", "labels")
            with log.tolerating("the labels are no array"):
                listed = [_listed(vars(each)[name]) for name in names if name in vars(each)]
                numbers = [a for a in listed if isinstance(a, Tensor) or a.dtype.kind in "biuf"]
                contents += _summaries([held, numbers])
        if is_readable:
            tables = _of_tables(dataset) if is_fresh else {}
            found = _read_twice(dataset, sources.Collator())
            # What reading changes is a cache, and no data.
            after = _of_tables(dataset) if tables else {}
            found |= {name: table for name, table in tables.items() if after.get(name) == table}
    return found | {"contents": contents + found.get("contents", [])}


def _drawn(sampler: Any, rows: int | None, seed: int) -> list[Summary]:
    """Hashes the rows of one pass, in whatever order they come. The pass may be endless."""
    most = min(_MOST_DRAWN, _MOST_REPEATS * (rows or 2**10))
    drawn: list[Any] = []
    with sources.all_generators_seeded(seed):
        for count, item in enumerate(sampler):
            is_batch = type(item) is not int and np.ndim(item) > 0
            drawn += np.ravel(item).tolist() if is_batch else [item]
            if max(count, len(drawn)) > most:
                return [None]
    order = np.sort(np.array(drawn), axis=None)
    is_every_row = len(order) == rows and np.array_equal(order, np.arange(len(order)))
    return EVERY_ROW if is_every_row else [zlib.crc32(ascii(order.tolist()).encode())]


def of_sampler(loader: Any, second_seed: int = 0) -> Fingerprint:
    """What a copy of it draws, and for one that draws other rows each time, what it draws from."""
    found: Fingerprint = {}
    with log.tolerating("the sampler cannot be read"), copy_of(loader) as (loader, is_readable):
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        while type(sampler) is BatchSampler:  # which may drop other rows each time
            sampler = sampler.sampler
        sources.tell_epoch(loader.dataset, 0)
        rows = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        parts = list(sources.wrapped_in(sampler))
        held = [value for each in parts for value in getattr(each, "__dict__", {}).values()]
        if is_readable and not any(isinstance(value, nn.Module | Opaque) for value in held):
            with log.tolerating("the sampler cannot be copied"):
                # Long lists and arrays are still shared, and it may shuffle them in place.
                data = [
                    *sources.wrapped_in(loader.dataset),
                    *(v for v in held if isinstance(v, Dataset)),
                ]
                copied = copy.deepcopy(sampler, {id(each): each for each in data})
                sources.tell_epoch(copied, 0)
                if (first := _drawn(copied, rows, 0)) != [None]:
                    found["drawn"] = _what_repeats(first, _drawn(copied, rows, second_seed))
        if found.get("drawn", [None]) == [None]:
            for each, name in itertools.product(parts, ("indices", "weights")):
                with log.tolerating(f"the sampler shows no {name}"):
                    values = np.asarray(getattr(each, name), np.float64)
                    found[name] = [_summary(np.sort(values) if name == "indices" else values)]
    return found


def measure_first_pass(source: sources.Source) -> None:
    """Gives the data its first length, wherever an earlier `fit` has left it."""
    if sources.epoch_takers(source.told):
        with log.tolerating("the data cannot be copied"), copy_of(source) as (copied, _):
            copied.begin_pass(0)
            source.steps, source.rows = copied.steps, copied.rows


def indexed_dataset(source: sources.Source) -> Any:
    """Returns its data set, if that is read by row numbers."""
    dataset = getattr(getattr(source, "loader", source), "dataset", None)
    return None if isinstance(dataset, IterableDataset) else dataset


def of(source: sources.Source, is_fresh: bool) -> Fingerprint:
    """That of a stream is empty, since a stream cannot be read twice.

    Without `is_fresh` a data set's tables are left out, as an earlier run may have written to them.
    """
    found: Fingerprint = {"contents": []}
    if isinstance(source, sources.ArraySource):
        with log.tolerating("the arrays cannot be summed up"):
            found = _of_batch(source.data)
        return found
    loader: Any = getattr(source, "loader", None)
    dataset = indexed_dataset(source)
    if isinstance(dataset, Sized):
        found = _of_dataset(dataset, is_fresh)
        collate = getattr(dataset, "collate", None) if loader is None else loader.collate_fn
        if collate not in (None, default_collate):
            found |= _of_looked_up(dataset, collate)
    if dataset is not None and loader is not None and not isinstance(source, SharedLoader):
        found |= of_sampler(loader)
    return found


def _agree(then: Summary, now: Summary) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return _agree(then["pieces"], now["pieces"])
    if isinstance(then, list) and isinstance(now, list):
        blocks = zip(then[::2], now[::2], now[1::2], strict=True)
        return all(math.isclose(old, new, abs_tol=1e-5 * norm) for old, new, norm in blocks)
    return then == now or any(each is None or isinstance(each, dict) for each in (then, now))


def agree(then: Mapping[str, list[Summary]], now: Mapping[str, list[Summary]]) -> bool:
    pairs = ((then[key], now[key]) for key in then.keys() & now.keys())
    is_partial = "unread" in then or "unread" in now
    return all((is_partial or len(a) == len(b)) and all(map(_agree, a, b)) for a, b in pairs)
