"""Options can come from a file of calls or from JSON. The text is parsed, never executed."""

import ast
import copy
import enum
import importlib
import inspect
import json
import operator
import os
from collections.abc import Callable
from typing import Any

import torch

from ipukeras.compiler_core import decode_text
from ipukeras.poptorch import enums
from ipukeras.poptorch.options import strategies
from ipukeras.poptorch.options.groups import OptionGroup, TensorLocationSettings

MAX_BYTES = 1 << 20
MAX_LINE_LENGTH = 10_000
MAX_DEPTH = 50

_ENUMS = {name: getattr(enums, name) for name in enums.__all__}
_SETTINGS = (
    TensorLocationSettings,
    strategies.Stage,
    strategies.Phase,
    strategies.PipelinedExecution,
    strategies.ShardedExecution,
    strategies.SerialPhasedExecution,
    strategies.ParallelPhasedExecution,
)
_NAMESPACES = {
    "poptorch": {"enums": _ENUMS, **_ENUMS, **{kind.__name__: kind for kind in _SETTINGS}},
    "torch": {name: getattr(torch, name) for name in ("half", "float", "float16", "float32")},
    "int": int,
    "set": set,
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}
# These would let a file read other files, skip validation, or reach what is not an option.
_NOT_SETTERS = {
    *("loadFromFile", "from_json", "clone", "toDict", "options", "backendOptions"),
    *("createOrSet", "deleteIfExists"),
}
_MISTAKES = (AssertionError, ValueError, TypeError, ArithmeticError, LookupError)


class ConfigFileError(ValueError):
    """Options in a file or in JSON could not be applied."""


def _member(owner: Any, name: str) -> Any:
    """Returns `owner.name`, if it is a group, a setter, a setting's class or an enum member."""
    if isinstance(owner, dict) and name in owner:
        return owner[name]
    if isinstance(owner, enum.EnumType) and name in owner.__members__:
        return owner[name]
    is_public = name == "_Popart" or not (name.startswith("_") or name in _NOT_SETTERS)
    if is_public and isinstance(owner, (OptionGroup, *_SETTINGS)):
        value = getattr(owner, name, None)
        if isinstance(value, OptionGroup) or inspect.ismethod(value):
            return value
    raise ValueError(f"{name!r} is not an option or a setting")


def _root(name: str, options: OptionGroup) -> Any:
    if name == "options":
        return options
    if name == "popart":
        members = vars(importlib.import_module("ipukeras.popart"))
        return {name: kind for name, kind in members.items() if isinstance(kind, enum.EnumType)}
    return _member(_NAMESPACES, name)


def _evaluate(node: ast.expr, options: OptionGroup, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")

    def value(child: ast.expr) -> Any:
        return _evaluate(child, options, depth + 1)

    def number(child: ast.expr) -> float:
        if not isinstance(result := value(child), int | float):
            raise ValueError(f"{ast.unparse(child)} is not a number")
        return result

    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return _root(node.id, options)
        case ast.Attribute():
            return _member(value(node.value), node.attr)
        case ast.List() | ast.Tuple() | ast.Set():
            kinds: dict[type, type] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
            return kinds[type(node)](map(value, node.elts))
        case ast.Dict() if all(node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return {value(key): value(item) for key, item in pairs if key}
        case ast.UnaryOp() if type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](number(node.operand))
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](number(node.left), number(node.right))
        case ast.Call() if all(keyword.arg for keyword in node.keywords):
            keywords = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
            return value(node.func)(*map(value, node.args), **keywords)
    raise ValueError(f"{ast.unparse(node)} is not a literal, an option or a setting")


def _apply_line(options: OptionGroup, line: str) -> None:
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(f"the line is longer than {MAX_LINE_LENGTH} characters")
    try:
        call = ast.parse(f"options.{line}".rstrip(";"), mode="eval").body
    except (RecursionError, MemoryError):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(call, ast.Call):
        raise SyntaxError("expected one call, such as deviceIterations(4)")
    _evaluate(call, options)


def _read(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigFileError(f"{path} is larger than {MAX_BYTES} bytes, the limit for options.")
    if (text := decode_text(data)) is None:
        raise ConfigFileError(f"{path} is not text in a known encoding: save the file as UTF-8.")
    return text


def apply_file(options: OptionGroup, path: str) -> None:
    text = _read(path).replace("\r\n", "\n").replace("\r", "\n")
    lines = [(place, line.strip()) for place, line in enumerate(text.split("\n"), 1)]
    calls = [(place, line) for place, line in lines if line and not line.startswith("#")]
    # The calls are made on a copy first, so that a bad line leaves the options as they were.
    for target in (copy.deepcopy(options), options):
        for count, (place, line) in enumerate(calls, 1):
            try:
                _apply_line(target, line)
            except (SyntaxError, *_MISTAKES) as error:
                detail = error.msg if isinstance(error, SyntaxError) else str(error)
                if "was never closed" in detail:
                    detail = "unexpected EOF while parsing"
                note = f"\n(line {place}, counting blank lines and comments)"
                raise ConfigFileError(
                    f"{type(error).__name__} at line {count} of {os.path.basename(path)}: "
                    f"{detail}\n> options.{line[:200]}{note if place != count else ''}"
                ) from None


def _from_json_value(value: Any) -> Any:
    if isinstance(value, str):
        prefix, _, name = value.removeprefix("poptorch.").partition(".")
        if prefix in _ENUMS:
            return _member(_ENUMS[prefix], name)
        if prefix == "torch":
            return _NAMESPACES["torch"].get(name, value)  # type: ignore[attr-defined]
    return value


def apply_json(options: OptionGroup, text: str, source: str) -> None:
    if len(text) > MAX_BYTES:
        raise ConfigFileError(f"{source}: longer than {MAX_BYTES} characters.")
    calls: list[tuple[str, Any]] = []

    def keep_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        calls[:] = pairs  # the outermost object comes last, and may repeat "_Popart.set"
        return dict(pairs)

    try:
        parsed = json.loads(text.lstrip("\ufeff"), object_pairs_hook=keep_pairs)
    except (ValueError, RecursionError) as error:
        raise ConfigFileError(f"{source}: not valid JSON ({error}).") from None
    if not isinstance(parsed, dict):
        raise ConfigFileError(f'{source}: expected an object such as {{"deviceIterations": 4}}.')
    for target in (copy.deepcopy(options), options):
        for path, arguments in calls:
            try:
                method: Any = target
                for name in path.split("."):
                    method = _member(method, name)
                spread = arguments if isinstance(arguments, list) else [arguments]
                method(*map(_from_json_value, spread))
            except _MISTAKES as error:
                raise ConfigFileError(f"{source}: cannot apply {path!r}: {error}") from None
