"""Turns an ONNX model into a checked list of torch calls with static shapes.

Shapes are found on the meta device. Whatever depends on shapes and constants alone is computed
here, once, so that the calls that remain have no control flow and can be compiled.
"""

import collections
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper
from torch import Tensor

from ipukeras.export import FROZEN, PRODUCER
from ipukeras.popart import control_flow, files, layers, recurrent
from ipukeras.popart.dataflow import (
    STATE_PREFIXES,
    TORCH_TYPES,
    TYPE_NAMES,
    InputShapeInfo,
    TensorInfo,
)
from ipukeras.popart.errors import did_you_mean, popart_exception
from ipukeras.popart.operators import GRAPHCORE, OPERATORS

Values = dict[str, Tensor]
IPU_NUMBER, PIPELINE_STAGE = "__ipu_number", "__pipeline_stage"
MAX_CONSTANT_BYTES = 2 * 2**30
# Operators, and the position of the input of which they read only the shape or the type.
READS_NO_VALUES = {"Shape": 0, "Size": 0, "CastLike": 1}
FIRST_OUTPUT_ONLY = {"LayerNormalization"}
_FAILURES = (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Step:
    """A step runs one node. An empty id stands for an optional tensor that is left out."""

    operator: str
    description: str
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    annotations: dict[str, Any]

    def __call__(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            results = self.function(*(values[name] if name else None for name in self.inputs))
        except _FAILURES as error:
            # Subclasses are signals, such as running out of memory or of what can be traced.
            if isinstance(error, RuntimeError) and type(error) is not RuntimeError:
                raise
            shapes = [f"{name!r} {list(values[name].shape)}" for name in self.inputs if name]
            inputs = ", ".join(shapes) or "its settings"
            raise popart_exception(f"{self.description} fails on {inputs}: {error}") from error
        results = [results] if isinstance(results, Tensor) else results
        return {name: value for name, value in zip(self.outputs, results, strict=False) if name}


class Program:
    """A program holds a model's steps, and sorts its tensors into inputs, weights and constants."""

    def __init__(
        self, source: files.ModelSource, shapes: InputShapeInfo | None, training: bool
    ) -> None:
        self.label, self.training = files.label(source), training
        model = files.read_model(source)
        for node in files.all_nodes(model.graph):
            if node.domain == "ai.onnx":
                node.ClearField("domain")
        versions = {entry.domain: entry.version for entry in model.opset_import}
        self.opset: Any = versions.get("", versions.get("ai.onnx"))
        _refuse_unsupported(model, self.label)
        self.initializers = {
            tensor.name: self._tensor(tensor) for tensor in model.graph.initializer
        }
        if len(self.initializers) < len(model.graph.initializer):
            raise popart_exception(f"{self.label} is damaged: two initializers share a name.")
        model.graph.ClearField("initializer")
        # A copy, since protobuf frees the weights only with the message that held them.
        self.structure = ModelProto.FromString(model.SerializeToString())
        self._check()
        self.saved_state = self._take_optimizer_state()
        self.inputs = self._input_infos(shapes or InputShapeInfo())
        self.weights = self._weight_names()
        self.frozen = self._frozen_names()
        self.constants = {
            name: tensor for name, tensor in self.initializers.items() if name not in self.weights
        }
        self.examples = {name: tensor.to("meta") for name, tensor in self.initializers.items()}
        for name, info in self.inputs.items():
            self.examples[name] = torch.empty(info.shape(), dtype=info.torch_type, device="meta")
        self.steps: list[Step] = []
        self._constant_bytes = 0
        for node in self.structure.graph.node:
            self._lower(node)

    def info(self, name: str) -> TensorInfo:
        if name not in self.examples:
            raise popart_exception(
                f"{self.label} has no tensor {name!r}. {did_you_mean(name, self.examples)}"
            )
        return TensorInfo.of(self.examples[name])

    def steps_for(self, names: Iterable[str]) -> list[Step]:
        """Returns the steps that these tensors need, in order."""
        needed, steps = set(names), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs) - {""}:
                needed.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def differentiated(self, loss: str) -> set[str]:
        """Returns the tensors through which the gradient of `loss` flows."""
        reached = {loss}
        for step in reversed(self.steps):
            if step.operator != "Detach" and reached.intersection(step.outputs):
                # Batch normalisation's last two inputs are its running statistics.
                count = {"BatchNormalization": 3, "CastLike": 1}.get(step.operator)
                inputs = filter(None, step.inputs[:count])
                reached.update(name for name in inputs if self.examples[name].is_floating_point())
        return reached - self.constants.keys() - self.frozen

    def _tensor(self, proto: TensorProto) -> Tensor:
        self._type_name(proto.name, proto.data_type)
        return torch.from_numpy(files.to_array(proto, self.label))

    def _type_name(self, name: str, onnx_type: int) -> str:
        if onnx_type not in TORCH_TYPES:
            names = {number: text for text, number in TensorProto.DataType.items()}
            raise popart_exception(
                f"{self.label} has tensor {name!r} of type {names.get(onnx_type, onnx_type)}; "
                f"the supported types are {', '.join(TYPE_NAMES.values())}."
            )
        return TYPE_NAMES[TORCH_TYPES[onnx_type]]

    def _check(self) -> None:
        """Runs ONNX's checks, with the weights as inputs, which keeps the message small."""
        skeleton = ModelProto()
        skeleton.CopyFrom(self.structure)
        graph = skeleton.graph
        graph.name = graph.name or "graph"
        graph.ClearField("output")
        graph.ClearField("value_info")
        listed = {value.name for value in graph.input}
        for name, tensor in self.initializers.items():
            if name not in listed:
                onnx_type = TensorInfo.of(tensor).onnx_type
                graph.input.append(helper.make_tensor_value_info(name, onnx_type, tensor.shape))
        try:
            onnx.checker.check_model(skeleton, full_check=True)
        except (*files.ONNX_ERRORS, ValueError) as error:
            raise popart_exception(f"{self.label} is not valid ONNX: {error}") from error

    def _take_optimizer_state(self) -> dict[str, Tensor]:
        graph = self.structure.graph
        read = {name for node in files.all_nodes(graph) for name in node.input}
        names = [name for name in self.initializers if name.startswith(STATE_PREFIXES)]
        state = {name: self.initializers.pop(name) for name in names if name not in read}
        for value in [value for value in graph.input if value.name in state]:
            graph.input.remove(value)
        # Before version 4, every initializer had to be an input as well.
        self.structure.ir_version = max(self.structure.ir_version, 4)
        return state

    def _input_infos(self, shapes: InputShapeInfo) -> dict[str, TensorInfo]:
        declared = {
            value.name: value.type.tensor_type
            for value in self.structure.graph.input
            if value.name not in self.initializers
        }
        named_sizes: dict[str, int] = {}
        for name, info in shapes.inputs.items():
            if name not in declared:
                raise popart_exception(
                    f"inputShapeInfo names {name!r}, which is not an input. "
                    f"{did_you_mean(name, declared)}"
                )
            sizes = files.declared_shape(declared[name])
            pairs = list(zip(sizes, info.shape(), strict=False))
            if (
                info.onnx_type != declared[name].elem_type
                or len(sizes) != len(info.shape())
                or any(isinstance(size, int) and size != given for size, given in pairs)
            ):
                raise popart_exception(
                    f"inputShapeInfo gives {name!r} as {info}, but the model declares "
                    f"{self._type_name(name, declared[name].elem_type)} {sizes}."
                )
            named_sizes |= {size: given for size, given in pairs if isinstance(size, str) and size}
        infos = dict(shapes.inputs)
        for name in (name for name in declared if name not in infos):
            type_name = self._type_name(name, declared[name].elem_type)
            sizes = [named_sizes.get(size, size) for size in files.declared_shape(declared[name])]
            if any(isinstance(size, str) for size in sizes):
                raise popart_exception(
                    f"Input {name!r} has shape {sizes}, and a session needs every size. Pass "
                    f"inputShapeInfo, after its add({name!r}, TensorInfo({type_name!r}, shape))."
                )
            infos[name] = TensorInfo(type_name, sizes)
        return infos

    def _weight_names(self) -> set[str]:
        graph = self.structure.graph
        listed = {value.name for value in graph.input}
        settings = {name for node in graph.node for name in self._settings(node).values()}
        # Other exporters store scale factors and mask values as scalar initializers. torch's
        # even merges a scalar parameter with every literal that has the same value.
        is_ours = self.structure.producer_name == PRODUCER
        return {
            name
            for name, tensor in self.initializers.items()
            if tensor.is_floating_point() and (tensor.ndim or name in listed or is_ours)
        } - settings

    def _frozen_names(self) -> set[str]:
        """Returns the weights that the exported module did not train. They can still be written."""
        graph = self.structure.graph
        notes = {entry.key: entry.value for entry in self.structure.metadata_props}
        try:
            frozen = set(map(str, json.loads(notes.get(FROZEN, "[]"))))
        except (TypeError, ValueError):
            raise popart_exception(f"{self.label} is damaged: {FROZEN} is no list.") from None
        kinds = {
            value.name: note.value
            for value in (*graph.value_info, *graph.input)
            for note in value.metadata_props
            if note.key.endswith("InputSpec.kind")
        }
        frozen |= {name for name, kind in kinds.items() if kind in ("BUFFER", "CONSTANT_TENSOR")}
        # The exporter that notes kinds also stores the zeros that a recurrent layer starts from.
        for node in graph.node:
            if kinds and node.op_type in recurrent.OPERATORS:
                starts = self.weights.intersection(node.input[5:7]) - kinds.keys()
                frozen |= {name for name in starts if not self.initializers[name].any()}
        return frozen

    def _settings(self, node: NodeProto) -> dict[str, str]:
        """Returns the node's inputs that its function takes as Python values, by keyword."""
        if node.domain == GRAPHCORE or node.op_type == "Clip":
            return {}
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        keywords = _keywords(OPERATORS[""][node.op_type])
        pairs = zip(schema.inputs, node.input, strict=False)
        return {formal.name: name for formal, name in pairs if formal.name in keywords}

    def _lower(self, node: NodeProto) -> None:
        step = self._step(node, self.constants, self.examples)
        if node.op_type in control_flow.OPERATORS:
            results = step(self.examples | self.constants)
            self.examples |= {name: result.to("meta") for name, result in results.items()}
            self.constants |= {name: each for name, each in results.items() if not each.is_meta}
            if any(each.is_meta for each in results.values()):
                self.steps.append(step)
            return
        with torch.device("meta"):
            examples = step(self.examples)
        if missing := [name for name in step.outputs if name and name not in examples]:
            raise popart_exception(f"{step.description} gives no value for {missing}.")
        self.examples |= {name: example.to("meta") for name, example in examples.items()}
        unread = READS_NO_VALUES.get(node.op_type)
        read = [name for index, name in enumerate(step.inputs) if name and index != unread]
        if node.op_type == "Dropout" or not all(name in self.constants for name in read):
            self.steps.append(step)
            return
        self._constant_bytes += sum(example.nbytes for example in examples.values())
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise popart_exception(
                f"{step.description} takes the graph's computed constants past the limit of 2 GiB."
            )
        inputs = filter(None, step.inputs)
        self.constants |= step(
            {name: self.constants.get(name, self.examples[name]) for name in inputs}
        )

    def _evaluated(
        self, graph: onnx.GraphProto, outer: Values, given: Sequence[Tensor]
    ) -> list[Tensor]:
        """Runs a body. Its settings may change from turn to turn, so each node is read anew."""
        values = outer | {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        values |= {formal.name: value for formal, value in zip(graph.input, given, strict=False)}
        for node in graph.node:
            step = self._step(node, values, values)
            inputs = {name: values[name] for name in step.inputs if name}
            device = next((each.device for each in inputs.values() if not each.is_cpu), None)
            if device and node.op_type not in (*control_flow.OPERATORS, *READS_NO_VALUES):
                inputs = {name: each.to(device) for name, each in inputs.items()}
            values |= step(inputs)
        return [values[formal.name] for formal in graph.output]

    def _with_bodies(self, step: Step, bodies: dict[str, onnx.GraphProto]) -> Step:
        """What the bodies read from outside becomes further inputs."""
        names = sorted({name for graph in bodies.values() for name in _read_from_outside(graph)})
        own, function = len(step.inputs), step.function

        def call(*tensors: Tensor) -> Any:
            outer = dict(zip(names, tensors[own:], strict=True))
            made = {k: functools.partial(self._evaluated, g, outer) for k, g in bodies.items()}
            return function(*tensors[:own], **made)

        return dataclasses.replace(step, function=call, inputs=(*step.inputs, *names))

    def _step(self, node: NodeProto, constants: Values, examples: Values) -> Step:
        function = OPERATORS[node.domain][node.op_type]
        description = f"The {node.op_type} node that makes {next(iter(node.output), '')!r}"
        options, annotations = {}, {}
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            if isinstance(value, bytes):
                value = value.decode(errors="replace")
            elif isinstance(value, TensorProto):
                value = self._tensor(value)
            if attribute.name.startswith("__"):
                annotations[attribute.name] = value
            else:
                options[_keyword(attribute.name)] = value
        settings = self._settings(node)
        for keyword, name in settings.items():
            if name and (name not in constants or constants[name].is_meta):
                raise popart_exception(
                    f"{description} takes its {keyword!r} from {name!r}, which depends on inputs "
                    "or weights. It must follow from constants and shapes alone."
                )
            if name:
                options[keyword] = constants[name].tolist()
        context = {
            "opset": self.opset,
            "outputs": len(node.output),
            "training": self.training,
            "first_type": examples[node.input[0]].dtype if any(node.input[:1]) else None,
            "value_type": examples[node.input[-1]].dtype if any(node.input[-1:]) else None,
        }
        options |= {key: value for key, value in context.items() if key in _keywords(function)}
        # In every operator the settings follow the tensors.
        inputs = tuple(node.input[: len(node.input) - len(settings)])
        bodies = {
            k: options.pop(k) for k, v in list(options.items()) if isinstance(v, onnx.GraphProto)
        }
        bound = functools.partial(function, **options)
        step = Step(node.op_type, description, bound, inputs, tuple(node.output), annotations)
        return self._with_bodies(step, bodies) if bodies else step


def _read_from_outside(graph: onnx.GraphProto) -> set[str]:
    read = {name for node in graph.node for name in node.input} | {v.name for v in graph.output}
    inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    made = {name for node in graph.node for name in node.output} | {""}
    made |= {value.name for value in (*graph.input, *graph.initializer)}
    return read.union(*map(_read_from_outside, inner)) - made


def _keyword(attribute: str) -> str:
    return "lambda_" if attribute == "lambda" else attribute


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    # torch's own functions have no signature, and get no attributes.
    parameters = {} if inspect.isbuiltin(function) else inspect.signature(function).parameters
    own = frozenset(name for name, item in parameters.items() if item.kind is item.KEYWORD_ONLY)
    return own | _keywords(layers.Window) if "sliding" in parameters else own


def _refuse_unsupported(model: ModelProto, label: str) -> None:
    found: collections.Counter[str] = collections.Counter()
    for node in files.all_nodes(model.graph):
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        function = OPERATORS.get(node.domain, {}).get(node.op_type)
        if function is None:
            found[name] += 1
            continue
        for attribute in node.attribute:
            if attribute.name.startswith("__"):
                continue
            if _keyword(attribute.name) not in _keywords(function):
                found[f"{name} with attribute {attribute.name}"] += 1
        if name in FIRST_OUTPUT_ONLY and any(node.output[1:]):
            found[f"{name} with more than one output"] += 1
    if model.graph.sparse_initializer:
        found["sparse initializer"] = len(model.graph.sparse_initializer)
    if found:
        listing = ", ".join(f"{name} ({count})" for name, count in sorted(found.items()))
        raise popart_exception(
            f"{label} uses operators that are not supported: {listing}. "
            "docs/popart.md lists the supported ones."
        )
