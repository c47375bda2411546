"""Builds an ONNX graph node by node, or adds to one that exists."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper

from ipukeras.compiler_core import assigned
from ipukeras.popart import files
from ipukeras.popart.dataflow import TensorInfo
from ipukeras.popart.errors import did_you_mean, popart_exception
from ipukeras.popart.lowering import IPU_NUMBER, PIPELINE_STAGE
from ipukeras.popart.operators import GRAPHCORE
from ipukeras.popart.opsets import GraphcoreOpset, OnnxOpset
from ipukeras.popart.options import VariableSettings

DEFAULT_OPSET = 10


class Builder:
    """Starts an empty graph in opset 10, unless given a model or `opsets={"ai.onnx": n}`."""

    def __init__(
        self,
        modelProtoOrFilename: files.ModelSource | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        self._types: dict[str, TypeProto] = {}
        self._small_constants: dict[str, TensorProto] = {}
        self._producers: dict[str, NodeProto] = {}
        self._scopes: list[str] = []
        self._placement: dict[str, int] = {}
        version = (opsets or {}).get("ai.onnx", DEFAULT_OPSET)
        if modelProtoOrFilename is None:
            if version not in range(7, onnx.defs.onnx_opset_version() + 1):
                raise popart_exception(
                    f"opsets={opsets} must give 'ai.onnx' a version from 7 to "
                    f"{onnx.defs.onnx_opset_version()}."
                )
            self._model = helper.make_model_gen_version(
                onnx.GraphProto(name="graph"), opset_imports=[helper.make_opsetid("", version)]
            )
            self._model.ir_version = max(self._model.ir_version, 4)
        else:
            self._model = files.read_model(modelProtoOrFilename)
        imports = self._model.opset_import
        self._version = next((i.version for i in imports if i.domain in ("", "ai.onnx")), version)
        if opsets and "ai.onnx" in opsets and version != self._version:
            raise popart_exception(
                f"opsets={opsets} does not match the model's opset {self._version}; leave it out."
            )
        self._index()
        self.aiOnnx = OnnxOpset(self._add_node, self._version)
        self.aiGraphcore = GraphcoreOpset(self._add_node)

    def addInputTensor(self, *description: Any, debugContext: str = "") -> str:
        """Takes a `TensorInfo`, or a type and a shape; then, optionally, a name."""
        count = 1 if description and isinstance(description[0], TensorInfo) else 2
        if len(description) not in (count, count + 1):
            raise TypeError(
                "addInputTensor takes a TensorInfo, or a type and a shape; then a name."
            )
        info = description[0] if count == 1 else TensorInfo(*description[:2])
        name = self._new_id(next(iter(description[count:]), debugContext) or "input")
        self._add_input(name, info.onnx_type, info.shape())
        return name

    def isInitializer(self, id: str) -> bool:
        return any(tensor.name == id for tensor in self._model.graph.initializer)

    def addInitializedInputTensor(
        self, initVal: np.ndarray, variableSettings: Any = None, debugContext: str = ""
    ) -> str:
        """Adds a weight, which is trained if it holds floats. Its name may come second."""
        if isinstance(variableSettings, str):
            debugContext = variableSettings
        elif variableSettings not in (None, VariableSettings()):
            raise popart_exception(
                f"{variableSettings} is not supported: all the replicas share each weight. "
                "PopTorch's replicaGrouping gives them weights of their own."
            )
        tensor = files.to_proto(self._new_id(debugContext or "init_input"), np.asarray(initVal))
        self._model.graph.initializer.append(tensor)
        self._add_input(tensor.name, tensor.data_type, list(tensor.dims))
        self._note_constant(tensor.name, tensor)
        return tensor.name

    def addOutputTensor(self, outputName: str) -> None:
        if outputName not in self.getOutputTensorIds():
            output = helper.make_value_info(outputName, self._type(outputName))
            self._model.graph.output.append(output)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._model.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._model.graph.output]

    def getTensorShape(self, id: str) -> list[int]:
        """A size that is free, or not known yet, is -1."""
        sizes = files.declared_shape(self._type(id).tensor_type)
        return [size if isinstance(size, int) else -1 for size in sizes]

    def reshape_const(
        self, aiOnnx: OnnxOpset, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        sizes = aiOnnx.constant(np.array(shape, np.int64))
        return aiOnnx.reshape([*self._ids(args), sizes], debugContext=debugContext)

    def virtualGraph(self, *arguments: Any) -> Any:
        """Places a node, as `virtualGraph(id, ipu)`, or all made in `with virtualGraph(ipu)`."""
        return self._place(IPU_NUMBER, *arguments)

    def pipelineStage(self, *arguments: Any) -> Any:
        """Places nodes in a pipeline stage, with the same arguments as `virtualGraph`."""
        return self._place(PIPELINE_STAGE, *arguments)

    def nameScope(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._within([name], {})

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        tensors = self._model.graph.initializer
        arrays = {tensor.name: files.to_array(tensor, "The model") for tensor in tensors}
        files.write_model(filename, self._model, arrays)

    def _add_node(
        self,
        domain: str,
        operator: str,
        args: Sequence[str],
        attributes: Mapping[str, Any],
        debugContext: str,
        outputs: int = 1,
    ) -> list[str]:
        """Serves the opsets. A node that ONNX rejects leaves the graph as it was."""
        inputs = self._ids(args)
        stem = f"{debugContext}/{operator}" if debugContext else operator
        ids = [self._new_id(f"{stem}:{index}") for index in range(outputs)]
        node = helper.make_node(operator, inputs, ids, ids[0], domain=domain, **attributes)
        types = self._output_types(node)
        self._types |= {name: types.get(name, TypeProto()) for name in ids}
        if domain and all(entry.domain != domain for entry in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid(domain, 1))
        self._model.graph.node.append(node)
        self._producers |= dict.fromkeys(ids, self._model.graph.node[-1])
        for attribute, number in self._placement.items():
            self._place(attribute, ids[0], number)
        if operator == "Constant":
            self._note_constant(ids[0], attributes["value"])
        return ids

    def _index(self) -> None:
        graph = self._model.graph
        for tensor in graph.initializer:
            self._types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            self._note_constant(tensor.name, tensor)
        self._types |= {value.name: value.type for value in graph.input}
        declared = {value.name: value.type for value in [*graph.value_info, *graph.output]}
        for node in graph.node:
            self._producers |= dict.fromkeys(node.output, node)
            if node.op_type == "Constant" and node.attribute and node.output:
                self._note_constant(node.output[0], node.attribute[0].t)
            # A session reports what is wrong with a loaded graph, all at once.
            types = {}
            with contextlib.suppress(popart_exception, onnx.defs.SchemaError):
                types = self._output_types(node)
            for name in node.output:
                self._types[name] = declared.get(name, types.get(name, TypeProto()))

    def _output_types(self, node: NodeProto) -> dict[str, TypeProto]:
        types = {name: self._type(name) for name in node.input if name}
        if node.domain == GRAPHCORE:
            return _graphcore_types(node, types)
        if not all(known.HasField("tensor_type") for known in types.values()):
            return {}
        schema = onnx.defs.get_schema(node.op_type, self._version, node.domain)
        constants = {
            name: self._small_constants[name] for name in types.keys() & self._small_constants
        }
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, constants, opset_imports=list(self._model.opset_import)
            )
        except files.ONNX_ERRORS as error:
            inputs = ", ".join(f"{name!r} {self.getTensorShape(name)}" for name in types)
            raise popart_exception(f"{node.op_type} cannot take {inputs}: {error}") from error

    def _note_constant(self, name: str, tensor: TensorProto) -> None:
        # Enough for any shape, list of axes or padding.
        if tensor.data_type and np.prod(tensor.dims) <= 64:
            self._small_constants[name] = tensor

    def _add_input(self, name: str, onnx_type: int, shape: list[int]) -> None:
        self._types[name] = helper.make_tensor_type_proto(onnx_type, shape)
        self._model.graph.input.append(helper.make_value_info(name, self._types[name]))

    def _new_id(self, name: str) -> str:
        name = candidate = "/".join([*self._scopes, name])
        repeat = 0
        while candidate in self._types:
            repeat += 1
            candidate = f"{name}/{repeat}"
        return candidate

    def _type(self, name: str) -> TypeProto:
        if name not in self._types:
            raise popart_exception(
                f"The graph has no tensor {name!r}. {did_you_mean(name, self._types)}"
            )
        return self._types[name]

    def _ids(self, args: Sequence[str]) -> list[str]:
        if isinstance(args, str) or not all(isinstance(name, str) for name in args):
            raise popart_exception(
                f"An operator takes a list of tensor ids, not {args!r}. One that takes "
                "num_outputs returns a list: pick an id from it."
            )
        return list(args)

    def _place(self, attribute: str, *arguments: Any) -> Any:
        *targets, number = arguments
        if not isinstance(number, int | np.integer) or number < 0 or len(targets) > 1:
            raise popart_exception(f"{arguments} must be a tensor id and a number, 0 or more.")
        if not targets:
            return self._within([], {attribute: int(number)})
        for name in [targets[0]] if isinstance(targets[0], str) else targets[0]:
            self._type(name)
            if name not in self._producers:
                raise popart_exception(f"{name!r} is an input; place the operator that reads it.")
            attributes = self._producers[name].attribute
            existing = next((item for item in attributes if item.name == attribute), None)
            (existing or attributes.add()).CopyFrom(helper.make_attribute(attribute, int(number)))
        return None

    @contextlib.contextmanager
    def _within(self, scopes: list[str], placement: dict[str, int]) -> Iterator[None]:
        with assigned(self, _scopes=self._scopes + scopes, _placement=self._placement | placement):
            yield


def _graphcore_types(node: NodeProto, types: dict[str, TypeProto]) -> dict[str, TypeProto]:
    expected = {"Nll": 2, "GroupNormalization": 3}.get(node.op_type, 1)
    if len(node.input) != expected or not all(node.input):
        raise popart_exception(f"{node.op_type} takes {expected} ids, not {list(node.input)}.")
    first = types[node.input[0]]
    if not first.tensor_type.HasField("shape"):
        return {}
    element, shape = first.tensor_type.elem_type, files.declared_shape(first.tensor_type)
    if any(item.name == "reduction" and item.s != b"None" for item in node.attribute):
        shape = []
    elif node.op_type == "Nll":
        shape = shape[:-1]
    shapes = [[size if size != "" else None for size in shape], [None], [None]]
    return {
        name: helper.make_tensor_type_proto(element, sizes)
        for name, sizes in zip(node.output, shapes, strict=False)
    }
