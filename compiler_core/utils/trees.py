"""Nested tuples, lists, mappings and dataclasses of tensors, and their rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Hashable wherever the constants in the tree are: (container type, keys, children).
Structure = tuple[Any, Any, Any]
_TENSOR: Structure = (Tensor, None, None)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Rows(list):
    """A list with one element for each row of a batch. Any other list is plain nesting."""


_LEAVES = Tensor, np.ndarray, Rows, type(None)  # the usual ones, which are quickly told


def _parts(tree: Any) -> tuple[Any, Sequence[Any]] | None:
    """The keys and children of a container, or None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return None, tree
    if isinstance(tree, Mapping):
        return tuple(tree.keys()), list(tree.values())
    if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, type):
        return tuple(vars(tree)), list(vars(tree).values())
    return None


def _assemble(kind: type, keys: Any, children: list[Any]) -> Any:
    if keys is None:
        if hasattr(kind, "_fields"):
            return kind(*children)
        return kind(children)
    items = dict(zip(keys, children, strict=True))
    if not dataclasses.is_dataclass(kind):
        return items
    if issubclass(kind, Mapping):  # Hugging Face's outputs are both
        return kind(**items)
    made = object.__new__(kind)
    vars(made).update(items)
    return made


def flatten(tree: Any) -> tuple[list[Tensor], Structure]:
    tensors: list[Tensor] = []
    return tensors, _flatten(tree, tensors)


def _flatten(tree: Any, tensors: list[Tensor]) -> Structure:
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return _TENSOR
    parts = None if tree is None else _parts(tree)
    if parts is None:
        return (None, type(tree), tree)
    return (type(tree), parts[0], tuple([_flatten(child, tensors) for child in parts[1]]))


def unflatten(leaves: Iterator[Any], structure: Structure) -> Any:
    kind, keys, children = structure
    if kind is Tensor:
        return next(leaves)
    if kind is None:
        return children
    return _assemble(kind, keys, [unflatten(leaves, child) for child in children])


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to matching leaves of like trees. `Rows` count as leaves."""
    parts = None if isinstance(tree, _LEAVES) else _parts(tree)
    if parts is None:
        return function(tree, *others)
    columns = [parts[1]]
    for other in others:
        theirs = _parts(other)
        if theirs is None or theirs[0] != parts[0]:
            raise ValueError("The batches differ in their nesting or keys.")
        columns.append(theirs[1])
    children = [map_leaves(function, *row) for row in zip(*columns, strict=True)]
    return _assemble(type(tree), parts[0], children)


def leaves(tree: Any) -> list[Any]:
    """Returns all that `map_leaves` would visit, in its order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    parts = None if tree is None else _parts(tree)
    if parts is None:
        return tree
    return _assemble(type(tree), parts[0], [map_tensors(function, child) for child in parts[1]])


def count_rows(tree: Any) -> int | None:
    """The length of the first tensor or `Rows` that has one."""
    if isinstance(tree, Tensor):
        return tree.shape[0] if tree.ndim else None
    if isinstance(tree, Rows):
        return len(tree)
    parts = _parts(tree)
    for child in parts[1] if parts else ():
        if (rows := count_rows(child)) is not None:
            return rows
    return None


def _sparse_rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    index = torch.tensor(rows, dtype=torch.int64, device=tensor.device)
    found = tensor.to_sparse_coo().index_select(0, index).coalesce()
    return found.to_sparse(layout=tensor.layout)


def nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in flatten(tree)[0])


def take_rows(tree: Any, start: int, stop: int) -> Any:
    """Rows `start` to `stop` of every tensor and `Rows`. Other leaves are shared."""
    rows = count_rows(tree)

    def take(leaf: Any) -> Any:
        if not (isinstance(leaf, Rows) or (isinstance(leaf, Tensor) and leaf.ndim)):
            return leaf
        if len(leaf) != rows:
            raise ValueError(
                f"A batch of {rows} rows holds a tensor of length {len(leaf)}, so it cannot be "
                "split into micro-batches. Put rows on axis 0, and ragged data in a list with "
                "one element a row."
            )
        if isinstance(leaf, Rows):
            return Rows(leaf[start:stop])
        is_sparse = leaf.layout in _SPARSE
        return _sparse_rows(leaf, range(len(leaf))[start:stop]) if is_sparse else leaf[start:stop]

    return map_leaves(take, tree)


def select_rows(tree: Any, rows: list[int]) -> Any:
    """Returns these rows of every tensor and `Rows` that is as long as the first."""
    count = count_rows(tree)

    def select(leaf: Any) -> Any:
        if isinstance(leaf, Rows) and len(leaf) == count:
            return Rows(leaf[row] for row in rows)
        if not (isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)):
            return leaf
        return _sparse_rows(leaf, rows) if leaf.layout in _SPARSE else leaf[rows]

    return map_leaves(select, tree)
