"""Finds the text in the data that a method is given, and has it tokenised."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from ipukeras import integrations
from ipukeras.compiler_core import Rows, warn
from ipukeras.data import Batch, Normaliser, adapters
from ipukeras.data.batches import unpack
from ipukeras.data.categories import LABELS
from ipukeras.data.rows import Zipped, is_indexed, prepared
from ipukeras.data.sources import Collator
from ipukeras.text import rows
from ipukeras.text.encoder import Encoder

ORIGIN = "ipukeras.origin"  # a row's key for its `Origin`, which no module is shown
_MOST_ROWS_AHEAD = 100_000  # more are tokenised batch by batch, to spare memory and the wait


class Origin:
    """The row that some tokens came from. A metric needs its answer as it was written."""

    __slots__ = ("is_cut", "row")

    def __init__(self, row: Any, is_cut: bool) -> None:
        self.row, self.is_cut = row, is_cut


@contextlib.contextmanager
def naming_row(number: int | None, row: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = "A row" if number is None else f"Row {number}"
        raise ValueError(f"{place} cannot be used. {error} The row: {row!r:.200}") from error
    except Exception as error:
        error.add_note(f"Raised for the row {row!r:.200}")
        raise


def report_cuts(cut: int, count: int, encoder: Encoder, is_all: bool = True) -> None:
    if not cut:
        return
    limit = f"{encoder.most_tokens} tokens, the lesser of its positions and model_max_length"
    if seconds := getattr(getattr(encoder.processor, "feature_extractor", 0), "chunk_length", 0):
        limit = f"{seconds} seconds and {encoder.reader.most_labels} tokens"
    warn(
        f"{cut} of {count} rows{'' if is_all else ' so far'} {'is' if cut == 1 else 'are'} too "
        f"long, and truncated. The model takes {limit}."
    )


class Stored(NamedTuple):
    """Rows that can be read at any time without running the user's code."""

    rows: Any
    columns: Sequence[str]


def stored_text(data: Batch) -> Stored | None:
    """Returns the rows of a list, a table or a stored data set, if they are text."""
    x = data.x
    if type(x) is tuple and x and all(isinstance(each, str) for each in x):
        x = list(x)  # as torch collates strings, and `zip` gives them
    if data.y is None and data.weight is not None:
        data = data._replace(y=[None] * len(data.weight))
    data = data._replace(x=x)
    if integrations.is_dict_of_splits(x):
        return None
    if (columns := integrations.stored_columns(x)) is None:
        x = integrations.opened(x)
        if isinstance(x, integrations.Table):
            columns = [column.name for column in x.columns]
        elif isinstance(x, Mapping):
            columns = list(x)
        elif isinstance(x, list | integrations.LazyRows) or getattr(x, "ndim", 0) == 1:
            some = x[:10].whole() if isinstance(x, integrations.LazyRows) else x[:10]
            if (first := next(filter(rows.is_text, some), None)) is None:
                return None
            columns = list(first) if isinstance(first, Mapping) else ["text"]
    if not rows.names_text(columns or ()):
        return None
    if isinstance(x, Mapping) and any(isinstance(each, str) for each in x.values()):
        raise ValueError(
            "Got a single row in place of several. Give a list of rows, or a list for each column. "
            "A generator must yield such batches."
        )
    is_whole = data.y is None and data.weight is None and is_indexed(x)
    is_whole = is_whole and not integrations.is_container(x)
    return Stored(x if is_whole else Zipped(data), list(columns or ()))


def held_out_text(given: Any, x: Any) -> dict[str, Batch]:
    """Returns the sets in `validation_data` by name. Text could pass for columns, or for a pair."""

    def as_batch(each: Any) -> Batch:
        is_text = isinstance(each, list | tuple) and each and rows.is_words(each[0])
        return Batch(list(each)) if is_text else adapters.as_validation_batch(each)

    sets = adapters.named_sets(given, x)
    is_open = "" in sets and isinstance(given, Mapping) and not rows.names_text(given)
    if is_open and given and all(stored_text(Batch(each)) for each in given.values()):
        sets = given
    return {str(name): as_batch(each) for name, each in sets.items()}


def all_rows(stored: Any) -> Sequence[Any]:
    fetch = getattr(stored, "__getitems__", None)
    return fetch(list(range(len(stored)))) if fetch and len(stored) else stored


class _Collator(Collator):
    """A step of one's own gets all columns, and those that it does not use often have gaps."""

    def __call__(self, given: Sequence[Any], path: tuple[Any, ...] = ()) -> Any:
        if all(isinstance(row, Mapping) for row in given):
            names = dict.fromkeys(name for row in given for name in row)
            return {name: self([row.get(name) for row in given], (*path, name)) for name in names}
        is_named = path and isinstance(path[-1], str)
        if is_named and 0 < sum(row is None for row in given) < len(given):
            return Rows(given)
        return super().__call__(given, path)


class TextNormaliser(Normaliser):
    """Tokenises rows of text too. The work is done ahead where it can be, to fail early."""

    def __init__(self, encoder: Encoder, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.encoder, self.needs_labels = encoder, True
        self.keeps_origins = False  # in each batch, for the metrics of generated text
        self._yields_rows: bool | None = None  # whether a batch that is a list of tuples has rows
        self.start_afresh()

    def start_afresh(self) -> None:
        super().start_afresh()
        self._cut = self._count = 0
        self._collator, self._has_reported = _Collator(), False

    def _tokenised(self, row: Any, number: int | None = None) -> Any:
        with naming_row(number, row):
            x, *rest = row if isinstance(row, tuple) and not rows.is_conversation(row) else (row,)
            has_target = bool(rest) and rest[0] is not None
            if has_target and self.encoder.reader.generates:
                x, rest[0] = _with_answer(x, rest[0]), None
            elif has_target:
                rest[0] = self.encoder.label(rest[0])
            tokens, is_cut = self.encoder.encode(x, has_target, self.needs_labels)
        tokens[ORIGIN] = Origin(x, is_cut and number is None)
        self._cut += is_cut and number is not None
        return (tokens, *rest) if rest else tokens

    def collate(self, given: Sequence[Any]) -> Any:
        is_text = any(map(rows.is_text, given))
        return self._collator(list(map(self._tokenised, given)) if is_text else given)

    def prepared(self, data: Batch, collate_fn: Any = None, num_workers: int = 0) -> Batch:
        data = data._replace(x=(x := integrations.in_rows(data.x)))
        if isinstance(x, DataLoader) and x.collate_fn in (list, default_collate):
            self._yields_rows = x.collate_fn is list
        if collate_fn is not None or hasattr(x, "collate"):
            return prepared(data, collate_fn, num_workers)
        if (stored := stored_text(data)) is None:
            is_lazy = isinstance(x, IterableDataset) or _is_users_dataset(x)
            takes_it = is_lazy and data.y is None and data.weight is None
            return prepared(data, self.collate if takes_it else None, num_workers)
        if "audio" in stored.columns or len(stored.rows) > _MOST_ROWS_AHEAD:
            return prepared(Batch(stored.rows), self.collate, num_workers)
        if not len(stored.rows):
            raise ValueError("The data is empty: it has no rows.")
        encoded = [self._tokenised(row, at) for at, row in enumerate(all_rows(stored.rows))]
        cut, self._cut = self._cut, 0
        report_cuts(cut, len(encoded), self.encoder)
        keeps_all = self.encoder.reader.columns is None
        return prepared(Batch(encoded), _Collator() if keeps_all else None, num_workers)

    def learn_classes(self, data: Batch) -> None:
        if self.encoder.reader.generates:
            return
        x, y = integrations.in_rows(data.x), data.y
        table = integrations.opened(x) if y is None else None
        if isinstance(table, integrations.Table):
            labels = [column for column in table.columns if column.name in LABELS]
            y = integrations.Table(labels[:1], table.is_resident) if labels else None
        super().learn_classes(Batch(x, y))

    def __call__(self, item: Any) -> Batch:
        batch = self._as_tokens(item)
        if not (isinstance(batch.x, dict) and ORIGIN in batch.x):
            return super().__call__(item)
        x = dict(batch.x)
        origins = x.pop(ORIGIN)
        self._cut += sum(each.is_cut for each in origins)
        self._count += len(origins)
        batch = super().__call__(batch._replace(x=x))
        if isinstance(target := batch.target, Rows) and isinstance(target[0], str):
            self.categories.require_known(target[0])
        for name in batch.x.keys() & {"chosen", "rejected"}:
            batch.x[name] = self._pad(batch.x[name], None)[0]
        if self.keeps_origins:
            batch.x[ORIGIN] = Rows(origins)
        return batch

    def _as_tokens(self, item: Any) -> Batch:
        """A loader's batch of text is a list of rows, or has a list for each column."""
        is_rows = type(item) is list and item and all(map(rows.is_text, item))
        if is_rows and isinstance(item[0], tuple):
            is_rows = self._are_rows(item)
        elif is_rows and isinstance(item[0], Mapping):
            is_rows = not _has_columns(item[0])
        batch = Batch(item) if is_rows else item if type(item) is Batch else unpack(item)
        if isinstance(batch.x, dict) and ORIGIN in batch.x:
            return batch
        stored = stored_text(batch)
        return batch if stored is None else unpack(self.collate(all_rows(stored.rows)))

    def _are_rows(self, tuples: list[Any]) -> bool:
        """A loader gives columns of strings in this form, and `collate_fn=list` gives rows."""
        if self._yields_rows is None:
            may_be_columns = len(tuples) <= 3 and all(map(rows.is_words, tuples[0]))
            if may_be_columns and len(tuples[0]) == 2:
                raise ValueError(
                    f"The batch {tuples!r:.100} may list rows or columns. Make each row a dict, or "
                    "yield the columns as a tuple, (x, y)."
                )
            self._yields_rows = not may_be_columns
        return self._yields_rows

    def end_reading(self) -> None:
        if self._cut and not self._has_reported:
            self._has_reported = True
            report_cuts(self._cut, self._count, self.encoder, is_all=False)


def _has_columns(row: Mapping[str, Any]) -> bool:
    """Whether what looks like a row is the first part of a batch."""
    values = [row[name] for name in row if rows.names_text([name])]
    return all(isinstance(v, list | tuple) and v and rows.is_text(v[0]) for v in values)


def _with_answer(x: Any, answer: Any) -> Any:
    if isinstance(x, Mapping):
        x = {"prompt" if name in ("text", "messages") else name: each for name, each in x.items()}
    return {**(x if isinstance(x, Mapping) else {"prompt": x}), "completion": answer}


def _is_users_dataset(x: Any) -> bool:
    """Only its rows can tell whether it holds text."""
    is_known = isinstance(x, list | DataLoader) or integrations.is_container(x)
    is_known = is_known or hasattr(x, "on_epoch_end") or integrations.stored_columns(x) is not None
    return is_indexed(x) and not is_known
