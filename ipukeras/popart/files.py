"""These functions read and write ONNX models."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, set_external_data

from ipukeras.compiler_core import disk
from ipukeras.popart.errors import popart_exception

ModelSource = bytes | str | os.PathLike[str] | ModelProto

# Protobuf's limit on one message. Larger models keep their weights in a second file.
MAX_FILE_BYTES = 2**31 - 1
ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def label(source: ModelSource) -> str:
    """Returns the words by which errors name a model."""
    return f"Model {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else "The model"


def read_model(source: ModelSource) -> ModelProto:
    """Parses a model and brings in its external data, which must lie in the model's folder."""
    folder, model = None, ModelProto()
    try:
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            if path.stat().st_size > MAX_FILE_BYTES:
                raise popart_exception(f"{label(source)} is not ONNX: it is larger than 2 GiB.")
            folder = path.parent.resolve()
            model.ParseFromString(path.read_bytes())
        elif isinstance(source, bytes):
            model.ParseFromString(source)
        elif isinstance(source, ModelProto):
            model.CopyFrom(source)
        else:
            raise popart_exception(
                f"A model is a file name or ONNX bytes, not a {type(source).__name__}; from a "
                "Builder, pass builder.getModelProto()."
            )
    except OSError as error:
        raise popart_exception(
            f"Failed to parse ModelProto: {label(source)} cannot be read: {error.strerror}."
        ) from error
    except DecodeError as error:
        raise popart_exception(
            f"Failed to parse ModelProto: {label(source)} is damaged, or is not ONNX: {error}"
        ) from error
    if not model.HasField("graph") or not model.opset_import:
        raise popart_exception(f"{label(source)} is damaged, or is not ONNX: it is incomplete.")
    if not _has_valid_text(model):
        raise popart_exception(f"{label(source)} is damaged: a name in it is not UTF-8.")
    attributes = [attribute for node in all_nodes(model.graph) for attribute in node.attribute]
    inner = [
        tensor for attribute in attributes for tensor in (attribute.t, *attribute.g.initializer)
    ]
    for tensor in [*model.graph.initializer, *inner]:
        if tensor.data_location == TensorProto.EXTERNAL:
            _read_external_data(tensor, folder, label(source))
    return model


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the graph's nodes, with those in the bodies of branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g) if attribute.HasField("g") else ()


def _has_valid_text(message: Message) -> bool:
    """Protobuf hands back bytes, and raises nothing, for a string that it cannot decode."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            items = value if field.is_repeated else [value]
            if not all(
                _has_valid_text(item) if isinstance(item, Message) else isinstance(item, str)
                for item in items
            ):
                return False
    return True


def _read_external_data(tensor: TensorProto, folder: Path | None, model: str) -> None:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    subject = f"{model} keeps tensor {tensor.name!r} in {location!r}"
    if folder is None:
        raise popart_exception(f"{subject}; pass the model's file name, so that it can be found.")
    try:
        if not (folder / location).resolve().is_relative_to(folder):
            raise popart_exception(
                f"{subject}, which is outside the model's folder. External data must be a file "
                "in that folder, not a link or a path that leaves it."
            )
        load_external_data_for_tensor(tensor, str(folder))
    except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise popart_exception(f"{subject}, which is missing or damaged: {error}") from error
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def declared_shape(tensor_type: onnx.TypeProto.Tensor) -> list[Any]:
    """A fixed size is a number, and a free one its name, which may be empty."""
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param
        for axis in tensor_type.shape.dim
    ]


def to_array(tensor: TensorProto, model: str) -> np.ndarray:
    try:
        if any(size < 0 for size in tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
        return np.array(numpy_helper.to_array(tensor))
    except (KeyError, TypeError, ValueError) as error:
        raise popart_exception(f"{model} is damaged: tensor {tensor.name!r}: {error}") from error


def to_proto(name: str, array: np.ndarray) -> TensorProto:
    """Puts float32 values in `float_data`, where PopART's users read them."""
    if array.dtype != np.float32:
        return numpy_helper.from_array(array, name)
    # float_data (field 4) and raw_data (field 9) are encoded alike. Changing the field's tag is
    # many times quicker than appending floats one by one.
    encoded = TensorProto(raw_data=array.astype("<f4").tobytes()).SerializeToString()
    tensor = TensorProto.FromString(
        bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2]) + encoded[1:]
    )
    tensor.name, tensor.data_type = name, TensorProto.FLOAT
    tensor.dims.extend(array.shape)
    return tensor


def write_model(
    path: str | os.PathLike[str], structure: ModelProto, initializers: Mapping[str, np.ndarray]
) -> None:
    """Writes a model with these initializers, in their order, in place of any of its own."""
    path = disk.as_path("fn", path)
    model = ModelProto()
    model.CopyFrom(structure)
    model.graph.ClearField("initializer")
    size = model.ByteSize() + sum(
        array.nbytes + len(name) + 128 for name, array in initializers.items()
    )
    external = size > MAX_FILE_BYTES
    for name, array in initializers.items():
        tensor = numpy_helper.from_array(array, name) if external else to_proto(name, array)
        model.graph.initializer.append(tensor)
    try:
        with disk.written_aside(path) as aside:
            if external:
                _move_weights_out(model, aside.with_name(f"{path.name}.data"))
            aside.write_bytes(model.SerializeToString())
    except OSError as error:
        raise popart_exception(error.strerror or str(error)) from error


def _move_weights_out(model: ModelProto, data: Path) -> None:
    with data.open("wb") as file:
        for tensor in model.graph.initializer:
            # Shape inference in other runtimes needs the small tensors inside the model.
            if len(values := tensor.raw_data) >= 1024:
                set_external_data(tensor, data.name, file.tell(), len(values))
                file.write(values)
                tensor.ClearField("raw_data")
