"""Cuts a traced step into the programs of its stages."""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.jit.capture import Captured
from ipukeras.compiler_core.jit.passes.aliases import memory_of, written
from ipukeras.compiler_core.pipeline import split_backward
from ipukeras.compiler_core.pipeline.placement import Placement, is_look_up
from ipukeras.compiler_core.pipeline.stage_program import (
    Instruction,
    Name,
    Piece,
    StageProgram,
    Term,
)
from ipukeras.compiler_core.pipeline.tracing import unsplittable
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.tensor_layout import TensorLayout

aten = torch.ops.aten
# A tensor that has crossed to another stage is dense, whatever strides it had in the trace.
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclasses.dataclass
class Split:
    programs: list[StageProgram]
    outputs: trees.Structure
    changed: set[int]  # the indices of the tensors that it changes in place


def _plain(argument: Any) -> Any:
    if isinstance(argument, fx.Node):
        return Name(argument.name)
    return [_plain(item) for item in argument] if isinstance(argument, (list, tuple)) else argument


def _operator_name(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return "getitem"
    return str(aten.reshape.default if node.target in _RESHAPES else node.target)


def _layouts(nodes: Sequence[fx.Node]) -> dict[str, TensorLayout]:
    if not all(map(_is_dense, nodes)):
        raise unsplittable("a value that is not a dense tensor would have to pass between them")
    return {node.name: TensorLayout.of(node.meta["val"]) for node in nodes}


class StageSplitter:
    """`captured` comes from `tracing.trace`. Its first `batch_length` arguments are the batch."""

    def __init__(
        self, captured: Captured, slots: ModuleTensors, batch_length: int, stages: int, trains: bool
    ) -> None:
        if captured.graph.graph.find_nodes(op="get_attr"):
            raise unsplittable("it calls a compiled function, or an operator that takes a function")
        self.captured, self.graph, self.module_tensors = captured, captured.graph.graph, slots
        inputs = self.graph.find_nodes(op="placeholder")
        held = len(slots.parameters) + len(slots.buffers)
        key = len(inputs) - len(captured.constants) - 1
        self.held, self.key, self.constants = inputs[:held], inputs[key], inputs[key + 1 :]
        self.batch = inputs[held + 1 : held + 1 + batch_length]
        self.numbers = inputs[held + 1 + batch_length : key]
        self.place = Placement(self.graph, inputs[held], stages, trains)
        self.programs = [StageProgram() for _ in range(stages)]
        self.results: list[set[fx.Node]] = [set() for _ in range(stages)]
        # For each piece, what it sends to the next.
        self.sent: list[dict[fx.Node, None]] = [{} for _ in range(self.place.count)]

    def split(self, trained: Sequence[int]) -> Split:
        outputs = self._take_results(trained)
        parameters = set(self.held[: len(self.module_tensors.parameters)])
        changed = {memory_of(each) for node in self.place.piece for each in written(node)}
        self.place.repeat_cheap_work(parameters)
        self.place.keep_for_backward(changed & set(self.held) - parameters)
        self.place.drop_unused(node for results in self.results for node in results)
        self._find_crossings()
        self._refuse_changes_across_stages(changed)
        for stage, program in enumerate(self.programs):
            self._add_sources(stage, program)
            self._add_pieces(stage, program)
        return Split(self.programs, outputs, {i for i, n in enumerate(self.held) if n in changed})

    def _result(self, node: fx.Node, stage: int | None = None) -> tuple[StageProgram, str]:
        stage = self.place.stage(node) if stage is None else stage
        self.results[stage].add(node)
        return self.programs[stage], node.name

    def _take_results(self, trained: Sequence[int]) -> trees.Structure:
        """Each result is reported by the stage that makes it."""
        output: Any = self.graph.output_node()
        vector, *tensors = output.args[0]
        self.graph.erase_node(output)
        in_range, (loss, sums) = trees.unflatten(iter(vector.args[0]), self.captured.scalars)
        for role, value in (("in_range", in_range), ("loss", loss)):
            if isinstance(value, fx.Node):
                program, name = self._result(value)
                setattr(program, role, name)
        for term, value in sums.items():
            found = self._result(value) if isinstance(value, fx.Node) else (self.programs[0], value)
            found[0].sums[term] = found[1]
        outputs, gradients = self.captured.tensors[2]
        output_count = len(tensors) - sum(structure[0] is Tensor for structure in gradients[2])
        for position, node in enumerate(tensors[:output_count]):
            program, name = self._result(node)
            program.outputs[position] = name
        gradient_nodes = trees.unflatten(iter(tensors[output_count:]), gradients)
        for index, node in zip(trained, gradient_nodes, strict=True):
            if node is not None:
                self._take_gradient(index, node)
        return outputs

    def _take_gradient(self, index: int, gradient: fx.Node) -> None:
        for node in self.place.terms(gradient):
            stage = self.place.stage(node)
            parts: Any = node.args[:2] if is_look_up(node) else (node,)
            names: Any = [self._result(part, stage)[1] for part in parts]
            ignored: Any = node.args[3:4] if is_look_up(node) else ()
            self.programs[stage].terms.append(Term(index, *names, *ignored))
            self.programs[stage].held[self.held[index].name] = index

    def _needing(self, node: fx.Node) -> set[int]:
        reporting = {stage for stage, results in enumerate(self.results) if node in results}
        return reporting | {self.place.stage(n) for n in node.users if n in self.place.piece}

    def _find_crossings(self) -> None:
        """Skips, masks and labels are relayed through every stage on their way."""
        for node in (*self.batch, *(node for node in self.graph.nodes if node in self.place.piece)):
            origin = self.place.stage(node)
            stages = {origin, *self._needing(node)}
            for stage in range(origin, max(stages)):
                self.sent[stage][node] = None
            for stage in range(min(stages) + 1, origin + 1):
                self.sent[self.place.count - 1 - stage][node] = None

    def _refuse_changes_across_stages(self, changed: set[fx.Node]) -> None:
        place = self.place
        stages = collections.defaultdict(set)
        last_change: dict[Any, Any] = {}
        for node, piece in place.piece.items():
            for each in node.all_input_nodes:
                stages[memory_of(each)].add(place.stage_of(piece))
            for each in written(node):
                last_change[memory_of(each)] = max(piece, last_change.get(memory_of(each), 0))
        names = self.module_tensors.parameter_names + self.module_tensors.buffer_names
        for node, name in zip(self.held, names, strict=True):
            if node in changed and len(stages[node]) > 1:
                raise unsplittable(f"{name} is changed in place, and several stages use it")
        if not changed.isdisjoint(self.constants):
            raise unsplittable("it changes a tensor in place that is not one of its buffers")
        for piece, nodes in enumerate(self.sent):
            for memory, count in collections.Counter(map(memory_of, nodes)).items():
                if count > 1 and last_change.get(memory, -1) > piece:
                    raise unsplittable(
                        f"a tensor and a view of it both leave stage {place.stage_of(piece) + 1}, "
                        "and one is then changed in place; clone it first, or move the boundary"
                    )

    def _add_sources(self, stage: int, program: StageProgram) -> None:
        def used(nodes: Sequence[fx.Node]) -> dict[str, int]:
            return {n.name: at for at, n in enumerate(nodes) if stage in self._needing(n)}

        program.held |= used(self.held)
        program.numbers = used(self.numbers)
        program.constants = {
            n: self.captured.constants[at] for n, at in used(self.constants).items()
        }
        program.key = next(iter(used([self.key])), None)
        if stage == 0:
            program.batch = {n.name: at for at, n in enumerate(self.batch) if self._needing(n)}

    def _nodes_of(self, number: int) -> list[fx.Node]:
        return [node for node in self.graph.nodes if self.place.piece.get(node) == number]

    def _postponed(self, number: int) -> list[fx.Node]:
        if number < self.place.stages or not self.sent[number]:
            return []
        twins = split_backward.separate_convolutions(self._nodes_of(number))
        self.place.piece.update(dict.fromkeys(twins, number))
        results = self.results[self.place.stage_of(number)]
        return split_backward.postponed(self._nodes_of(number), self.sent[number], results)

    def _add_pieces(self, stage: int, program: StageProgram) -> None:
        numbers = [n for n in range(self.place.count) if self.place.stage_of(n) == stage]
        lasting = set(self.results[stage])
        if later := self._postponed(numbers[-1]):
            piece, inputs = _piece(later, lasting)
            program.pieces, lasting = [piece], lasting | inputs
        moved = set(later)
        for number in reversed(numbers):
            lasting |= set(self.sent[number])
            piece, inputs = _piece([n for n in self._nodes_of(number) if n not in moved], lasting)
            piece.receives = _layouts(list(self.sent[number - 1]) if number else [])
            piece.sends = _layouts(list(self.sent[number]))
            program.pieces.insert(0, piece)
            lasting = lasting | inputs


def _piece(nodes: Sequence[fx.Node], lasting: set[fx.Node]) -> tuple[Piece, set[fx.Node]]:
    """With the nodes that it reads."""
    made = set(nodes)
    inputs = list({each: 0 for n in nodes for each in n.all_input_nodes if each not in made})
    needed, instructions = set(lasting), []
    for node in reversed(nodes):
        spent = [each for each in (node, *node.all_input_nodes) if each not in needed]
        needed.update(spent)
        kwargs = {key: _plain(value) for key, value in node.kwargs.items()}
        call = _operator_name(node), tuple(_plain(node.args)), kwargs
        instructions.append(Instruction(node.name, *call, tuple(n.name for n in spent)))
    piece = Piece(
        inputs={n.name: TensorLayout.of(n.meta["val"]) for n in inputs if _is_dense(n)},
        instructions=instructions[::-1],
        outputs=[node.name for node in nodes if node in lasting],
        lasting={node.name for node in lasting},
    )
    return piece, set(inputs)


def _is_dense(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.layout is torch.strided
