"""These classes describe what a session reads and returns: tensors, anchors and their arrays."""

import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from ipukeras.popart.errors import did_you_mean, popart_exception, positive_count

# ONNX's names and numbers for the element types that NumPy has too.
ELEMENT_TYPES = {
    "FLOAT": (1, torch.float32),
    "UINT8": (2, torch.uint8),
    "INT8": (3, torch.int8),
    "INT16": (5, torch.int16),
    "INT32": (6, torch.int32),
    "INT64": (7, torch.int64),
    "BOOL": (9, torch.bool),
    "FLOAT16": (10, torch.float16),
    "DOUBLE": (11, torch.float64),
    "UINT32": (12, torch.uint32),
}
TORCH_TYPES = dict(ELEMENT_TYPES.values())
TYPE_NAMES = {dtype: name for name, (_, dtype) in ELEMENT_TYPES.items()}

GRADIENT, ACCUM, ACCL = "Gradient___", "Accum___", "Accl___"
ACCL1, ACCL2, STEP = "Accl1___", "Accl2___", "Step___"
STATE_PREFIXES = (ACCUM, ACCL, ACCL1, ACCL2, STEP)


def element_type(name: str) -> tuple[int, torch.dtype]:
    if name not in ELEMENT_TYPES:
        raise popart_exception(f"{name!r} is not a data type. {did_you_mean(name, ELEMENT_TYPES)}")
    return ELEMENT_TYPES[name]


class TensorInfo:
    """Holds the element type, such as "FLOAT" or "INT32", and the shape of one micro-batch."""

    def __init__(self, dataType: str, shape: Sequence[int]) -> None:
        self.onnx_type, self.torch_type = element_type(dataType)
        if not isinstance(shape, Iterable) or not all(
            isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape
        ):
            raise popart_exception(f"shape={shape!r} must be a list of sizes, none negative.")
        self._shape = [int(size) for size in shape]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorInfo":
        return cls(TYPE_NAMES[tensor.dtype], tensor.shape)

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return TYPE_NAMES[self.torch_type]

    def data_type_lcase(self) -> str:
        """Returns NumPy's name for the type."""
        return str(self.torch_type).removeprefix("torch.")

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


class InputShapeInfo:
    """Fixes the shapes of inputs that the model leaves free, such as an exported batch axis."""

    def __init__(self) -> None:
        self.inputs: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        if not isinstance(info, TensorInfo):
            raise popart_exception(f"info={info!r} must be a popart.TensorInfo.")
        self.inputs[tensorId] = info


class AnchorReturnType:
    """Says which of a tensor's values a step returns: "All", "Final", "Sum" or ("EveryN", n)."""

    def __init__(self, kind: str, returnPeriod: int | None = None) -> None:
        self.kind = str(kind).lower()
        if self.kind not in ("all", "final", "sum", "everyn"):
            raise popart_exception(
                f"Invalid anchor return type ID supplied by user: {kind}. Use "
                "'All', 'Final', 'Sum' or 'EveryN'."
            )
        if self.kind == "everyn" and returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'.")
        if self.kind != "everyn" and returnPeriod is not None:
            raise popart_exception(
                f"A return period should not be supplied for this anchor return type: {kind!r}."
            )
        self.period = positive_count("returnPeriod", 1 if returnPeriod is None else returnPeriod)

    def leading_axes(self, iterations: int, accumulation: int, replicas: int) -> list[int]:
        axes = [iterations // self.period, accumulation] if self.kind in ("all", "everyn") else []
        return [size for size in [*axes, replicas] if size > 1]

    def collect(self, kept: list[torch.Tensor], values: torch.Tensor, iteration: int) -> None:
        """Adds what is to be returned of one iteration's [G, R, *shape] values to `kept`."""
        if self.kind == "final":
            kept[:] = [values[-1]]
        elif self.kind == "sum":
            wide = values.double() if values.is_floating_point() else values.long()
            kept[:] = [sum(kept, wide.sum(0))]
        else:  # the period counts micro-batches
            first = iteration * len(values) + 1
            kept += [each for at, each in enumerate(values, first) if at % self.period == 0]


class DataFlow:
    """Holds the device iterations of one `run`, and the tensors that it returns."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Sequence[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
    ) -> None:
        self.iterations = positive_count("batchesPerStep", batchesPerStep)
        if isinstance(anchorTensors, str):
            anchorTensors = [anchorTensors]
        if not isinstance(anchorTensors, Mapping):
            anchorTensors = dict.fromkeys(
                anchorTensors, anchorReturnType or AnchorReturnType("All")
            )
        self.anchors = dict(anchorTensors)
        for name, anchor in self.anchors.items():
            if not isinstance(anchor, AnchorReturnType):
                raise popart_exception(
                    f"Anchor {name!r} is {anchor!r}; give popart.AnchorReturnType('All')."
                )
            if self.iterations % anchor.period:
                raise popart_exception(
                    f"Anchor {name!r} has returnPeriod={anchor.period}, which must divide "
                    f"batchesPerStep={batchesPerStep}: it must be a factor of the number of "
                    "batches per step."
                )

    def batchesPerStep(self) -> int:
        return self.iterations


class PyStepIO:
    """Holds the arrays of one `run`. They are not copied, so an input may be refilled in place."""

    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)


class PyWeightsIO:
    """Holds the arrays of `readWeights` and `writeWeights`, by tensor id."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = dict(weights)


def as_tensor(name: str, array: object, info: TensorInfo) -> torch.Tensor:
    """Copies an array to the tensor's type, unless that would change what it means."""
    array = np.asarray(array)
    dtype = np.dtype(info.data_type_lcase())
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        fits = not array.size or limits.min <= array.min() <= array.max() <= limits.max
    else:
        fits = np.can_cast(array.dtype, dtype, "same_kind")
    if not fits:
        raise popart_exception(
            f"{name!r} has type {info.data_type()}, which cannot hold the {array.dtype} values "
            f"given; pass an array of {dtype}."
        )
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))


def _block_sizes(shape: Sequence[int]) -> set[int]:
    """Returns the number of elements in the last axis, in the last two, and so on."""
    return set(itertools.accumulate(reversed(shape), operator.mul, initial=1))


def split_input(name: str, array: object, info: TensorInfo, axes: Sequence[int]) -> torch.Tensor:
    """Reads an input as [*axes, *shape]. It may be flat, or have neighbouring axes merged."""
    tensor, shape = as_tensor(name, array, info), info.shape()
    row_size = math.prod(shape[1:])
    # Channels-last images have the right count, but their axes cut across those of a row.
    cuts = {size for size in _block_sizes(tensor.shape) if size <= row_size}
    keeps_rows = row_size in cuts and cuts <= _block_sizes(shape[1:])
    is_flat = tensor.numel() in tensor.shape
    if tensor.numel() != math.prod([*axes, *shape]) or not (keeps_rows or is_flat):
        raise popart_exception(
            f"Input {name!r} has shape {list(tensor.shape)}, but one step reads "
            f"{[*axes, *shape]}: batchesPerStep, accumulationFactor, replicatedGraphCount, then "
            "the tensor's shape. Neighbouring axes may be merged."
        )
    return tensor.reshape([*axes, *shape])


def check_destination(name: str, array: object, info: TensorInfo, shape: Sequence[int]) -> None:
    if not (
        isinstance(array, np.ndarray)
        and array.flags.writeable
        and array.size == math.prod(shape)
        and array.dtype == info.data_type_lcase()
    ):
        found = f"{array.dtype} {list(array.shape)}" if isinstance(array, np.ndarray) else array
        raise popart_exception(
            f"{name!r} needs a writable {info.data_type_lcase()} array of shape {list(shape)} to "
            f"be returned in, but got {found}. For anchors, use session.initAnchorArrays()."
        )
