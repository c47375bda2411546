"""This is PopTorch 3.3's interface on stock PyTorch. It drives no IPU. See docs/poptorch.md."""

from ipukeras.poptorch import enums, optim, options, poptorch_core, profiling, testing
from ipukeras.poptorch._errors import Error, RecoverableError, UnrecoverableError
from ipukeras.poptorch._logging import logger, setLogLevel
from ipukeras.poptorch._wrapping import (
    inferenceModel,
    ipuHardwareIsAvailable,
    ipuHardwareVersion,
    load,
    trainingModel,
    trainingModelWithLoss,
)
from ipukeras.poptorch.blocks import BeginBlock, Block, BlockFunction, module_repr, removeBlocks
from ipukeras.poptorch.data.loader import DataLoader
from ipukeras.poptorch.data.prefetch import AsynchronousDataAccessor
from ipukeras.poptorch.enums import *  # noqa: F403
from ipukeras.poptorch.executor.arguments import ICustomArgParser, registerCustomArgParser
from ipukeras.poptorch.executor.poplar_executor import (
    PoplarExecutor,
    registerPostCompileHook,
    registerPreCompileHook,
)
from ipukeras.poptorch.forward.forward_pass import isRunningOnIpu
from ipukeras.poptorch.ops import (
    CPU,
    Attribute,
    MultiConv,
    NameScope,
    cond,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    ipu_print_tensor,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ipukeras.poptorch.ops.custom import custom_op, registerCustomOp
from ipukeras.poptorch.ops.search import ctc_beam_search_decoder, fps, nearest
from ipukeras.poptorch.options import Options, TensorLocationSettings
from ipukeras.poptorch.options.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from ipukeras.poptorch.saving.archive import VERSION

__version__ = VERSION

__all__ = [
    "CPU",
    "AsynchronousDataAccessor",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "DataLoader",
    "Error",
    "ICustomArgParser",
    "MultiConv",
    "NameScope",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
    "UnrecoverableError",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "fps",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "logger",
    "module_repr",
    "nearest",
    "nop",
    "optim",
    "options",
    "poptorch_core",
    "profiling",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerCustomOp",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "testing",
    "trainingModel",
    "trainingModelWithLoss",
]
__all__ += enums.__all__
