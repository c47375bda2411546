"""Traces a function of a module's state into a graph, or says why a trace would not be faithful."""

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ipukeras.compiler_core.introspection import quantised, rng
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.trace_checks import OUTSIDE_WEIGHT, TraceChecks
from ipukeras.compiler_core.micro_batch import StepContext
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.indices import ClampedIndices


class Trace(NamedTuple):
    """What a traced function works on. The first two are disposable copies."""

    objective: Objective
    context: StepContext
    held: list[Tensor]
    arguments: Any
    in_range: Callable[[], Tensor | None]  # whether all indices so far were

    def weights(self, positions: Sequence[int | None]) -> list[Tensor]:
        """Returns the stand-ins of the optimizer's weights, given where the module holds them."""
        if None in positions:
            raise CompileError("the optimizer holds a tensor that is not a parameter of the module")
        return [self.context.tensors.parameters[at] for at in positions if at is not None]


Function = Callable[[Trace], tuple[Any, Any]]  # returns a tree of scalars, and one of tensors


@dataclasses.dataclass
class Captured:
    """A graph of (parameters, buffers, held tensors, arguments, random key, constants).

    It returns one float64 vector, of the in-range flag and the scalars, and then the tensors.
    """

    graph: fx.GraphModule
    examples: list[Tensor]
    constants: list[Tensor]
    scalars: trees.Structure
    tensors: trees.Structure
    width: int  # of the vector
    returns_tensors: bool
    draws: bool
    uses_generator: bool  # for random operators that do not draw from the key


def refuse_hooks(slots: ModuleTensors) -> None:
    if any(map(quantised.is_quantised, slots.parameters)):
        raise CompileError("it has quantised weights")
    if torch_private.has_global_hooks():
        raise CompileError("a global module hook is registered")
    weights = zip(slots.parameter_names, slots.parameters, strict=True)
    for name, owner in (*slots.module.named_modules(), *weights):
        if torch_private.has_hooks(owner):
            raise CompileError(f"{name or 'the module'} has a hook")
        if isinstance(owner, torch.jit.ScriptModule):
            raise CompileError(f"{name or 'the module'} is TorchScript")


def refuse_recurrent_layers(module: nn.Module) -> None:
    """They would be unrolled, or keep a workspace of no known size."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.RNNBase):
            raise CompileError(f"{name or 'the module'} is a recurrent layer")


def _refuse_odd_tensors(state: list[Tensor], arguments: list[Tensor]) -> None:
    for tensor in state + arguments:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise CompileError("it uses sparse, nested or quantised tensors")
    spans = sorted((t.data_ptr(), t.numel() * t.element_size()) for t in state if t.numel())
    if any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans)):
        raise CompileError("two of its parameters or buffers share memory")


def _reason(error: Exception) -> str:
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        file = frame.f_code.co_filename
        if package not in ("torch", "ipukeras") and not file.startswith("<"):
            place = f" ({Path(file).name}:{line})"
    if torch_private.depends_on_values(error):
        return f"its control flow or shapes depend on the data{place}"
    return f"{(str(error).strip() or type(error).__name__).splitlines()[0]}{place}"


def _lift_constants(graph: fx.GraphModule, example: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Makes inputs of tensors that the trace met elsewhere, so that it sees changes to them."""
    constants: list[Tensor] = []
    inputs: dict[int, fx.Node] = {}
    last = graph.graph.find_nodes(op="placeholder")[-1]
    for node in graph.graph.find_nodes(op="get_attr"):
        value = getattr(graph, str(node.target))
        if not isinstance(value, Tensor):
            continue
        if not torch_private.has_values(value):
            raise CompileError(OUTSIDE_WEIGHT)
        if id(value) not in inputs:
            with graph.graph.inserting_after(last):
                last = inputs[id(value)] = graph.graph.placeholder(f"constant_{len(constants)}")
            last.meta["val"] = example(value)
            constants.append(value)
        node.replace_all_uses_with(inputs[id(value)])
        graph.graph.erase_node(node)
    for named in (graph.named_buffers, graph.named_parameters):
        for name in dict(named(recurse=False, remove_duplicate=False)):
            delattr(graph, name)
    return constants


def _tidy(graph: fx.GraphModule) -> None:
    """Drops what only served autograd and the profiler."""
    for node in reversed(graph.graph.nodes):
        if node.target is torch.ops.aten.lift_fresh_copy.default:  # its constant is an input now
            node.target = torch.ops.aten.clone.default
        elif node.target is torch.ops.aten.detach.default:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
        elif str(node.target).startswith("profiler."):
            graph.graph.erase_node(node)
    graph.recompile()


def capture(
    function: Function,
    objective: Objective,
    context: StepContext,
    held: list[Tensor],
    arguments: Any,
    moves: bool = False,
) -> Captured:
    """Runs `function` on a copy of the user's objects, with tensors that have no values.

    The graph is true to the user's Python only for as long as its `Guards` hold. With
    `moves`, the tensors are traced as if they were on the plan's device.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    device = context.plan.device
    state = context.tensors.parameters + context.tensors.buffers + held
    inputs, structure = trees.flatten(arguments)
    _refuse_odd_tensors(state, inputs)
    found: dict[str, Any] = {}

    def traced(*flat: Tensor) -> list[Tensor]:
        stream, slots = iter(flat), copies.of(context.tensors)
        parameters = [
            next(stream).detach().requires_grad_(p.requires_grad) for p in slots.parameters
        ]
        buffers = [next(stream) for _ in slots.buffers]
        stand_ins = [next(stream) for _ in held]
        batch = trees.unflatten(stream, structure)
        random = rng.KeyedRandom(next(stream))
        checks = TraceChecks(random)
        with (
            slots.substituted(parameters, buffers),
            random,
            rng.fusing_attention(),
            ClampedIndices() as indices,
            checks,
            checks.functions,
        ):
            copied = copies.of(objective), copies.of(context)
            scalars, tensors = function(Trace(*copied, stand_ins, batch, indices.all_in_range))
            checks.raise_if_tripped()
            if not slots.write_back_buffers() or len(list(slots.module.buffers())) != len(buffers):
                raise CompileError("it adds a buffer, or changes the shape, type or ties of one")
        in_range = indices.all_in_range()
        numbers, found["scalars"] = trees.flatten((True if in_range is None else in_range, scalars))
        results, found["tensors"] = trees.flatten(tensors)
        found.update(draws=random.count > 0, uses_generator=random.uses_generator)
        found.update(width=len(numbers), returns_tensors=bool(results))
        wide = [number.detach().reshape(()).to(device, torch.float64) for number in numbers]
        vector = torch.stack(wide) if wide else torch.zeros(0, device=device)
        # Copies cost nothing once compiled, and keep a result from aliasing an input.
        return [vector, *(result.detach().clone() for result in results)]

    def example(tensor: Tensor, strides: bool = True, moved: bool = moves) -> Tensor:
        kind: Any = {"dtype": tensor.dtype, "device": device if moved else tensor.device}
        if not strides:
            return torch.empty(tensor.shape, **kind)
        return torch.empty_strided(tensor.shape, tensor.stride(), **kind)

    generators = rng.host_state()
    with disposable(objective, context, has_values=False) as copies, torch_private.fake_mode():
        try:
            examples = [example(tensor) for tensor in state]
            examples += [example(tensor, strides=False) for tensor in inputs]
            examples.append(torch.empty(2, dtype=torch.int32, device=device))
            graph = make_fx(traced)(*examples)
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(_reason(error)) from error
        if repr(rng.host_state()) != repr(generators):
            raise CompileError("it draws random numbers from Python or NumPy")
        constants = _lift_constants(graph, functools.partial(example, moved=False))
        examples += [example(constant, moved=False) for constant in constants]
    _tidy(graph)
    return Captured(graph, examples, list(map(copies.original_of, constants)), **found)
