"""This is PopART's Python interface. It builds or loads an ONNX graph, and trains it."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ipukeras.popart.dataflow import (
    AnchorReturnType,
    DataFlow,
    InputShapeInfo,
    PyStepIO,
    PyWeightsIO,
    TensorInfo,
)
from ipukeras.popart.errors import popart_exception
from ipukeras.popart.names import getLogger, reserved_prefix
from ipukeras.popart.optimizers import SGD, Adam, ConstSGD
from ipukeras.popart.options import (
    AccumulateOuterFragmentSchedule,
    CommGroup,
    CommGroupType,
    DeviceManager,
    RecomputationType,
    ReductionType,
    SessionOptions,
    SubgraphCopyingStrategy,
    VariableRetrievalMode,
    VariableSettings,
    VirtualGraphMode,
)

if TYPE_CHECKING:
    from ipukeras.popart.builder import Builder
    from ipukeras.popart.session import InferenceSession
    from ipukeras.popart.training import TrainingSession

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "Adam",
    "AnchorReturnType",
    "Builder",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DeviceManager",
    "InferenceSession",
    "InputShapeInfo",
    "PyStepIO",
    "PyWeightsIO",
    "RecomputationType",
    "ReductionType",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "TensorInfo",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "getLogger",
    "popart_exception",
    "reservedAccl1Prefix",
    "reservedAccl2Prefix",
    "reservedAcclPrefix",
    "reservedAccumPrefix",
    "reservedGradientPrefix",
    "reservedStepPrefix",
]

# PopTorch scripts import popart for its enums alone, and must not need the onnx extra for that.
_NEEDS_ONNX = {"Builder": "builder", "InferenceSession": "session", "TrainingSession": "training"}


def __getattr__(name: str) -> Any:
    if prefix := reserved_prefix(name):
        return lambda: prefix
    if name not in _NEEDS_ONNX:
        raise AttributeError(f"popart has no {name!r}; docs/popart.md lists what is supported.")
    if importlib.util.find_spec("onnx") is None:
        raise ImportError(f"popart.{name} needs the extra: pip install 'ipukeras[onnx]'.")
    return getattr(importlib.import_module(f"ipukeras.popart.{_NEEDS_ONNX[name]}"), name)
