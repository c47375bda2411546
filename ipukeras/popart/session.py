"""Every session feeds the core's runner, fills the anchors, and reads and writes weights."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core import LocalRunner, Plan
from ipukeras.popart import files
from ipukeras.popart.dataflow import (
    STATE_PREFIXES,
    DataFlow,
    InputShapeInfo,
    PyStepIO,
    PyWeightsIO,
    TensorInfo,
    as_tensor,
    check_destination,
    split_input,
)
from ipukeras.popart.errors import did_you_mean, popart_exception
from ipukeras.popart.graph import GraphModule, GraphObjective
from ipukeras.popart.lowering import Program
from ipukeras.popart.options import DeviceInfo, SessionOptions, checked_options

Tensors = dict[str, Tensor]


class Session:
    """A session runs a graph on a device. It has one copy of the weights, never out of date."""

    _module: GraphModule
    _runner: LocalRunner

    def __init__(
        self,
        model: files.ModelSource,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        options: SessionOptions | None,
        training: bool,
    ) -> None:
        self._options = checked_options(options, training)
        shapes = shapes or InputShapeInfo()
        for name, value, kind, source in [
            ("dataFlow", flow, DataFlow, "popart.DataFlow(batchesPerStep, anchors)"),
            ("deviceInfo", device, DeviceInfo, "popart.DeviceManager().createCpuDevice()"),
            ("inputShapeInfo", shapes, InputShapeInfo, "popart.InputShapeInfo()"),
        ]:
            if not isinstance(value, kind):
                raise popart_exception(f"{name}={value!r} must be made like {source}.")
        self.dataFlow, self._device = flow, torch.device(device.torch_device)
        self._axes = (
            flow.iterations,
            int(self._options.accumulationFactor),
            int(self._options.replicatedGraphCount),
        )
        self._program = Program(model, shapes, training)

    def getInfo(self, id: str) -> TensorInfo:
        """Returns the type and shape that a tensor has in one micro-batch."""
        return self._program.info(id)

    def prepareDevice(self) -> None:
        """Under `jitCompile`, builds the step now, and not in the first `run`."""
        if self._options.jitCompile:
            infos = {name: self.getInfo(name) for name in self._module.inputs}
            part = {name: torch.zeros(i.shape(), dtype=i.torch_type) for name, i in infos.items()}
            kind = "training" if self._program.training else "inference"
            self._runner.compile_now([part] * (self._axes[1] * self._axes[2]), kind)

    def weightsFromHost(self) -> None:
        """Has nothing to copy."""

    def weightsToHost(self) -> None:
        """Has nothing to copy."""

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return {
            name: np.zeros(self._anchor_shape(name), self.getInfo(name).data_type_lcase())
            for name in self.dataFlow.anchors
        }

    def run(self, stepio: PyStepIO, debugName: str = "") -> None:
        """Runs `batchesPerStep` device iterations, and fills the anchors in place."""
        inputs = self._checked_inputs(stepio)
        iterations, accumulation, replicas = self._axes
        kept: dict[str, list[Tensor]] = {name: [] for name in self.dataFlow.anchors}
        for iteration in range(iterations):
            parts = [
                {name: tensor[iteration, micro_batch, replica] for name, tensor in inputs.items()}
                for micro_batch in range(accumulation)
                for replica in range(replicas)
            ]
            outputs = self._iterate(parts, iteration)
            for name, anchor in self.dataFlow.anchors.items():
                if any(list(each[name].shape) != self.getInfo(name).shape() for each in outputs):
                    raise popart_exception(
                        f"A loop ended early, and so {name!r} has another shape."
                    )
                values = torch.stack([output[name].cpu() for output in outputs])
                anchor.collect(kept[name], values.unflatten(0, (accumulation, replicas)), iteration)
        for name, pieces in kept.items():
            array = stepio.outputs[name]
            array[...] = torch.stack(pieces).numpy().reshape(array.shape)

    def modelToHost(self, fn: str | os.PathLike[str]) -> None:
        """Writes the model with its current weights, followed by any optimizer state."""
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in self._stored().items()}
        files.write_model(fn, self._program.structure, arrays)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        stored = self._stored()
        for name, array in weightsIo.weights.items():
            info = _stored_info(name, stored)
            check_destination(name, array, info, info.shape())
            array[...] = stored[name].detach().cpu().numpy().reshape(array.shape)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._assign(weightsIo.weights)

    def resetHostWeights(
        self,
        modelProtoOrFilename: files.ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Takes another model's weights, and such of its optimizer state as this session has."""
        label, stored = files.label(modelProtoOrFilename), self._stored()
        arrays = {}
        for tensor in files.read_model(modelProtoOrFilename).graph.initializer:
            if tensor.name in stored:
                arrays[tensor.name] = files.to_array(tensor, label)
            elif not (
                ignoreWeightsInModelWithoutCorrespondingHostWeight
                or tensor.name.startswith(STATE_PREFIXES)
            ):
                raise popart_exception(
                    f"{label} has the weight {tensor.name!r}, which this session has not. To skip "
                    "it, pass ignoreWeightsInModelWithoutCorrespondingHostWeight=True."
                )
        self._assign(arrays)

    def _iterate(self, parts: list[Tensors], iteration: int) -> list[Tensors]:
        """Runs one device iteration, and returns each part's anchored values."""
        return self._runner.infer(parts).outputs

    def _stored(self) -> Tensors:
        """Returns the live tensors that `modelToHost` writes, in its order."""
        live = self._module.tensors()
        return {name: live.get(name, tensor) for name, tensor in self._program.initializers.items()}

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Changes all of the tensors, or none."""
        stored, checked = self._stored(), {}
        for name, array in arrays.items():
            value = as_tensor(name, array, _stored_info(name, stored))
            if value.shape != stored[name].shape:
                raise popart_exception(
                    f"{name!r} has shape {list(stored[name].shape)}, not {list(value.shape)}."
                )
            if name not in self._program.constants:
                checked[name] = value
            elif not torch.equal(value, stored[name].cpu()):
                raise popart_exception(
                    f"{name!r} is a constant, which is built into the session. Make a new session "
                    "to change it."
                )
        with torch.no_grad():
            for name, value in checked.items():
                stored[name].copy_(value)
        self._runner.refresh()

    def _anchor_shape(self, name: str) -> list[int]:
        return [*self.dataFlow.anchors[name].leading_axes(*self._axes), *self.getInfo(name).shape()]

    def _checked_inputs(self, stepio: PyStepIO) -> Tensors:
        """Checks all of a step's arrays before anything is trained."""
        if not isinstance(stepio, PyStepIO):
            raise popart_exception("run takes a popart.PyStepIO(inputs, anchors).")
        for given, known, kind in [
            (stepio.inputs, list(self._program.inputs), "an input of the graph"),
            (stepio.outputs, list(self.dataFlow.anchors), "an anchor of the DataFlow"),
        ]:
            for name in given.keys() - known:
                raise popart_exception(f"{name!r} is not {kind}. {did_you_mean(name, known)}")
        if missing := [name for name in self._module.inputs if name not in stepio.inputs]:
            raise popart_exception(f"The PyStepIO has no array for the inputs {missing}.")
        for name in self.dataFlow.anchors:
            array = stepio.outputs.get(name)
            check_destination(name, array, self.getInfo(name), self._anchor_shape(name))
        return {
            name: split_input(name, stepio.inputs[name], self.getInfo(name), self._axes)
            for name in self._module.inputs
        }

    def _plan(self, **training: Any) -> Plan:
        return Plan(
            precision=None,
            replicas=self._axes[2],
            replica_buffers="broadcast",
            jit_compile=bool(self._options.jitCompile),
            device=self._device,
            **training,
        )


def _stored_info(name: str, stored: Tensors) -> TensorInfo:
    if name not in stored:
        raise popart_exception(f"{name!r} is not a weight. {did_you_mean(name, stored)}")
    return TensorInfo.of(stored[name])


class InferenceSession(Session):
    """Runs forward passes: dropout is off, and batch normalisation uses its running statistics."""

    def __init__(
        self,
        fnModel: files.ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        *,
        userOptions: SessionOptions | None = None,
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, userOptions, training=False)
        if not dataFlow.anchors:
            raise popart_exception("User must specify anchor tensors when doing inference.")
        for name in dataFlow.anchors:
            self.getInfo(name)
        self._module = GraphModule(self._program, list(dataFlow.anchors)).to(self._device)
        objective = GraphObjective(self._module, loss=None)
        self._runner = LocalRunner(self._module, objective, None, self._plan())
