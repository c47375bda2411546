"""TorchDynamo as a reader of Python. Like `torch_private`, this file may use private names.

`torch.compile` would run what it reads and replay its side effects, count recompilations across
models, and add its wrappers to each check. So we call the part that reads, and keep the guards.
"""

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.errors import Unreadable
from ipukeras.compiler_core.utils.torch_private import tracing_alone

# Only around our own calls, so that the user's `torch.compile` is undisturbed.
_SETTINGS = {
    # Guard what Dynamo by default takes as unchanged.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "skip_guards_on_constant_func_defaults": False,
    # Our trace bakes in every number and shape.
    "specialize_float": True,
    "specialize_int": True,
    "automatic_dynamic_shapes": False,
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "capture_scalar_outputs": True,
}
_WARNERS = ("warning", "warning_once", "info_once")
_ADDRESS = re.compile(r"\d{9,}|0x")
UNKNOWN = object()


class Write(NamedTuple):
    """A change that the function makes to an object which outlives the call."""

    place: str  # as Python, in which L holds the function's arguments and G its globals
    name: str | None  # of the attribute; None for a change to a container's items
    constant: Any  # that is stored there, or UNKNOWN


class Reading(NamedTuple):
    holds: Callable[..., bool]  # whether it would still do as it did; keywords replace arguments
    failures: Callable[[], list[str]]  # the conditions that no longer hold, as Python
    constants: list[str]  # that those conditions compare with, in no order
    scope: dict[str, Any]  # in which places are evaluated
    tensors: list[str]  # the places of those that it reads, other than the pinned ones
    arrays: list[str]  # of NumPy's, whose values have no guards
    writes: list[Write]
    draws: bool  # from Python's generators
    kept: list[Any]  # what the guards know by address, which must not be given to another object


@contextlib.contextmanager
def _guarding_class_attributes() -> Iterator[None]:
    """Older releases take a number that is read from a class for a constant."""
    from torch._dynamo import source, variables
    from torch._dynamo.guards import GuardBuilder, install_guard

    kind = variables.UserDefinedClassVariable
    # A build from source, such as 2.14.0a0, sorts before its release, and may have either form.
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release >= (2, 14) and not hasattr(kind, "var_getattr"):
        yield
        return
    unguarded = kind.var_getattr

    def guarded(self: Any, tx: Any, name: str) -> Any:
        found = unguarded(self, tx, name)
        if isinstance(found, variables.ConstantVariable) and self.source and name[:2] != "__":
            install_guard(
                source.AttrSource(self.source, name).make_guard(GuardBuilder.CONSTANT_MATCH)
            )
        return found

    with assigned(kind, var_getattr=guarded):
        yield


def read(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    pinned: Container[int],
    varying: Sequence[tuple[Tensor, Iterable[int]]] = (),
) -> Reading:
    """Follows the call without making it. It must call an operator, or Dynamo would tell nothing.

    Tensors with `pinned` ids must stay those very ones. The `varying` ones may be replaced, by
    others that differ in size along the given axes as far as the function's path allows.
    """
    from torch._dynamo import config, convert_frame, maybe_mark_dynamic, utils
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import NumpyTensorSource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._guards import CompileContext, compile_context

    for tensor, axes in varying:
        maybe_mark_dynamic(tensor, sorted(axes))
    inputs = {id(tensor) for tensor, _ in varying}
    frame = convert_frame._get_frame(function, arguments, None)
    scope = {"L": frame.locals, "G": dict(frame.globals)}  # Dynamo leaves names in the globals
    tensors: list[str] = []
    arrays: list[str] = []
    effects: list[tuple[list[Write], bool]] = []

    def note_inputs(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        output = InstructionTranslator.current_tx().output
        scope["G"] = output.global_scope
        effects.append((list(_writes(output.side_effects)), bool(output.random_calls)))
        for argument in output.graphargs:
            if isinstance(source := argument.source, NumpyTensorSource):
                arrays.append(source.base.name)
            elif source is not None and id(argument.example) in pinned:
                install_guard(source.make_guard(GuardBuilder.ID_MATCH))
            elif source is not None and isinstance(argument.example, Tensor):
                tensors.extend([] if id(argument.example) in inputs else [source.name])
        return graph

    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    quiet = {getattr(logging.Logger, name, warnings.warn) for name in _WARNERS} | {warnings.warn}
    try:
        with (
            tracing_alone(),
            utils.get_metrics_context(),  # first, since older releases cannot log the next
            config.patch(**settings, ignore_logging_functions=quiet),
            _guarding_class_attributes(),
            utils.dynamo_timed("guards"),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
            warnings.catch_warnings(action="ignore"),
        ):
            done = convert_frame.compile_frame(
                *(frame.code, scope["G"], frame.locals, frame.builtins, frame.closure),
                compiler_fn=note_inputs,
                one_graph=True,
                restart_reasons=set(),
            )
            writes, draws = effects[-1]
            built = done.build_guards(frame.code, strict_error=True)
    except Exception as error:
        raise Unreadable(_explained(error)) from error
    # Dynamo's finalizers keep `built` for as long as any class or function that it has read.
    guards: Any = vars(built).pop("guard_manager")
    compared = (part.rpartition(" == ")[2] for part in guards.code_parts if " == " in part)
    return Reading(
        lambda **others: guards.check(frame.locals | others if others else frame.locals),
        lambda: list(guards.check_verbose(frame.locals).verbose_code_parts),
        [value for value in compared if not _ADDRESS.search(value)],
        scope | guards.closure_vars,
        *(tensors, arrays, writes, draws),
        [reference() for reference in built._weakrefs.values()],
    )


def _writes(effects: Any) -> Iterator[Write]:
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    outliving = AttributeMutationExisting, ValueMutationExisting
    for variable in effects._get_modified_vars():
        if not isinstance(variable.mutation_type, outliving):
            continue
        stored = effects.store_attr_mutations.get(variable, {})
        for name, value in stored.items():
            constant = value.as_python_constant() if value.is_python_constant() else UNKNOWN
            yield Write(variable.source.name, name, constant)
        if not stored:
            yield Write(variable.source.name, None, UNKNOWN)


def _explained(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    explanation = re.search(r"Explanation: (.*)", text)
    frames = getattr(error, "real_stack", None) or []
    folders = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
    outside = [frame for frame in frames if not frame.filename.startswith(folders)]
    place = f" ({Path(outside[-1].filename).name}:{outside[-1].lineno})" if outside else ""
    reason = (explanation[1] if explanation else text.splitlines()[0])[:200].rstrip(". ")
    return f"TorchDynamo cannot follow it{place}: {reason}"
