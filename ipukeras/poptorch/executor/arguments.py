"""Finds the tensors in nested arguments and results, and holds later calls to the first one's."""

import abc
import copy
import dataclasses
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from ipukeras.poptorch._errors import Error, require

MAX_DEPTH = 100
_ADVICE = "An executor is compiled for its first call's arguments: wrap the model again for others."


class ICustomArgParser(abc.ABC):
    """Teaches executors to take a type of your own apart, and to put it together again."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yields the structure's tensors, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Returns a structure like the given one, taking its tensors from the iterator."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    """Lets arguments and results of that type carry tensors."""
    if not isinstance(arg_parser, ICustomArgParser):
        raise Error(f"arg_parser must inherit from poptorch.ICustomArgParser, got {arg_parser!r}.")
    _parsers[arg_data_type] = arg_parser


def _parser(value: Any) -> ICustomArgParser | None:
    return next((_parsers[kind] for kind in type(value).__mro__ if kind in _parsers), None)


def _children(value: Any) -> dict[Any, Any] | None:
    """Returns a container's contents by key, or None for anything else."""
    if _parsers and (parser := _parser(value)):
        return dict(enumerate(parser.yieldTensors(value)))
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _refill(container: Any, children: dict[Any, Any]) -> Any:
    if _parsers and (parser := _parser(container)):
        return parser.reconstruct(container, iter(children.values()))
    if isinstance(container, tuple | list):
        return getattr(container, "_make", type(container))(list(children.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return children
    twin = copy.copy(container)
    for key, child in children.items():
        if isinstance(twin, MutableMapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)
    return twin


class Nest:
    """Describes a nested value by its containers, its constants and its tensors' types."""

    def __init__(self, value: Any, tensors: list[torch.Tensor], depth: int = 0) -> None:
        """Appends the value's tensors to `tensors`, in the order in which `build` takes them."""
        if depth > MAX_DEPTH:
            raise Error(f"Arguments and results may nest at most {MAX_DEPTH} deep.")
        self.children: dict[Any, Nest] | None = None
        self.tensor: tuple[torch.dtype, torch.Size] | None = None
        self.kind = torch.Tensor if isinstance(value, torch.Tensor) else type(value)
        self.value: Any = None
        if self.kind is torch.Tensor:
            self.tensor = (value.dtype, value.shape)
            tensors.append(value)
        elif (children := _children(value)) is None:
            self.value = value
        else:
            self.children = {key: Nest(item, tensors, depth + 1) for key, item in children.items()}
            # An empty shell keeps the container's type and does not hold on to its tensors.
            keeps_tensors = _parsers and _parser(value)
            is_plain = self.kind in (tuple, list)
            self.value = (
                self.kind() if is_plain else value if keeps_tensors else _emptied(value, children)
            )

    def __getstate__(self) -> dict[str, Any]:
        """A custom container keeps the first call's tensors, which do not belong in a file."""
        if self.children is None or not _parser(self.value):
            return vars(self)
        zeros = {key: torch.zeros_like(item) for key, item in (_children(self.value) or {}).items()}
        return vars(self) | {"value": _refill(self.value, zeros)}

    def build(self, tensors: Iterator[torch.Tensor]) -> Any:
        if self.tensor:
            return next(tensors)
        if self.children is None:
            return self.value
        return _refill(
            self.value, {key: nest.build(tensors) for key, nest in self.children.items()}
        )

    def holds_objects(self) -> bool:
        """Says whether a constant is more than a plain value."""
        if self.children is not None:
            return any(nest.holds_objects() for nest in self.children.values())
        return not isinstance(self.value, int | float | str | bytes | None)

    def match(self, value: Any, name: str, tensors: list[torch.Tensor]) -> None:
        """Appends the tensors of a value of this very shape, or raises naming the difference."""
        kind = torch.Tensor if isinstance(value, torch.Tensor) else type(value)
        if kind is not self.kind:
            raise _mismatch("Type", name, self.kind, kind)
        if self.tensor:
            if value.dtype != self.tensor[0]:
                raise _mismatch("Data type", name, self.tensor[0], value.dtype)
            if value.shape != self.tensor[1]:
                raise _mismatch("Shape", name, self.tensor[1], value.shape)
            tensors.append(value)
        elif self.children is None:
            if not _same_constant(self.value, value):
                raise _mismatch("Value", name, self.value, value)
        else:
            children = _children(value) or {}
            if children.keys() != self.children.keys():
                if isinstance(value, Mapping):
                    details = _differing("keys", self.children, children)
                    raise Error(f"Keys mismatch for {name}: {details}{_ADVICE}")
                raise _mismatch("Length", name, f"{len(self.children)} elements", len(children))
            for key, nest in self.children.items():
                nest.match(children[key], f"{name}[{key}]", tensors)


def _emptied(container: Any, children: dict[Any, Any]) -> Any:
    if isinstance(container, torch.Size):
        return container
    return _refill(container, dict.fromkeys(children))


def _same_constant(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second) or (first != first and second != second)


def _differing(kind: str, expected: Mapping[Any, Any], found: Mapping[Any, Any]) -> str:
    lists = {
        "Unexpected": found.keys() - expected.keys(),
        "Missing": expected.keys() - found.keys(),
    }
    return "".join(
        f"{how} {kind}: {', '.join(sorted(map(str, n)))}. " for how, n in lists.items() if n
    )


def _mismatch(what: str, name: str, expected: Any, found: Any) -> Error:
    return Error(f"{what} mismatch for {name}: expected {expected} but got {found}. {_ADVICE}")


class Signature:
    """Describes the arguments that an executor was compiled for."""

    _defaults: Mapping[str, Any] = types.MappingProxyType({})  # of `forward`, that are inputs

    def __init__(
        self, forward: Callable[..., Any], args: Sequence, kwargs: Mapping, chunks: int = 1
    ) -> None:
        """A default that cannot be cut into `chunks` stays a constant."""
        parameters = _parameters(forward, args, kwargs)
        by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [each.name for each in parameters if each.kind in by_position]
        self._defaults = {
            each.name: each.default
            for each in parameters
            if isinstance(each.default, torch.Tensor) and each.kind is not each.POSITIONAL_ONLY
            if len(torch.atleast_1d(each.default)) % chunks == 0
        }
        self._given_by_position = len(args)
        self._nests = {name: Nest(value, []) for name, value in self._bind(args, kwargs).items()}

    def _bind(self, args: Sequence, kwargs: Mapping) -> dict[str, Any]:
        extra = (f"args[{index}]" for index in range(len(self._positional), len(args)))
        named = dict(zip([*self._positional, *extra], args, strict=False))
        for name in kwargs:
            require(name not in named, f"Parameter {name} was passed more than once.")
        named |= dict(kwargs)
        return named | {name: value for name, value in self._defaults.items() if name not in named}

    def tensors(self, args: Sequence, kwargs: Mapping) -> list[torch.Tensor]:
        """Returns a call's tensors, in order. Raises if the call differs from the compiled one."""
        named = self._bind(args, kwargs)
        if named.keys() != self._nests.keys():
            is_positional = not kwargs and self._given_by_position == len(self._nests)
            what = "Number of positional arguments mismatch" if is_positional else "Keys mismatch"
            raise Error(
                f"{what}: expected {len(self._nests)} arguments {list(self._nests)} but got "
                f"{len(named)}, {list(named)}. {_differing('arguments', self._nests, named)}Wrap "
                "the model again for other arguments."
            )
        tensors: list[torch.Tensor] = []
        for name, nest in self._nests.items():
            nest.match(named[name], name, tensors)
        return tensors

    def arguments(self, tensors: Iterable[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arguments of `forward`, with these tensors in place of the compiled ones."""
        remaining = iter(tensors)
        named = [(name, nest.build(remaining)) for name, nest in self._nests.items()]
        count = self._given_by_position
        return [value for _, value in named[:count]], dict(named[count:])


class _BadCall(Error, TypeError):
    """PopTorch raises its own error, where a call of the module would raise Python's."""


def _parameters(
    forward: Callable[..., Any], args: Sequence, kwargs: Mapping
) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError):  # built-in functions and TorchScript have none
        return []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        lack = re.sub(
            r"missing a required argument: '(\w+)'", r"Mandatory parameter \1 missing", str(error)
        )
        raise _BadCall(f"The arguments do not fit forward{signature}: {lack}") from None
    return list(signature.parameters.values())


def map_columns(function: Callable[[list[Any]], Any], batches: Sequence[Any]) -> Any:
    """Applies `function` to the list of each column's pieces, and keeps the batches' nesting."""
    first = batches[0]
    children = _children(first)
    if children is None or _is_plain_column(first):
        return function(list(batches))
    found = [_children(batch) or {} for batch in batches]
    columns = {key: map_columns(function, [each[key] for each in found]) for key in children}
    return _refill(first, columns)


def _is_plain_column(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple)
    return is_sequence and all(isinstance(row, str | bytes | int | float) for row in value)


def concatenated(batches: Sequence[Any]) -> Any:
    """Joins batches of one structure along their rows. What has no rows is a constant."""
    return map_columns(_concatenated_column, batches)


def _concatenated_column(pieces: list[Any]) -> Any:
    first = pieces[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(pieces) if first.ndim else torch.stack(pieces)
    if isinstance(first, np.ndarray):
        return np.concatenate(pieces)
    if _is_plain_column(first):
        return type(first)(row for piece in pieces for row in piece)
    return first
