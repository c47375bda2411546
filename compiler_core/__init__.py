"""The compiler core: one training step, run eagerly or compiled. It is internal.

The front ends import from this file alone, and only the names that it imports itself.
"""

from ipukeras.compiler_core import lazy_layers, marks, precision, rules
from ipukeras.compiler_core.distributed.launch import Launch
from ipukeras.compiler_core.distributed.process_groups import WorkerLost
from ipukeras.compiler_core.distributed.runner import MeshRunner
from ipukeras.compiler_core.distributed.selection import make_runner, replanned, with_replicas
from ipukeras.compiler_core.distributed.serialization import sendable
from ipukeras.compiler_core.distributed.topology import check_stage_names
from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.introspection import chains, meta, quantised, reach, rng, submodules
from ipukeras.compiler_core.introspection.copies import disposable
from ipukeras.compiler_core.introspection.forwards import Forward, forward_by, forwards_replaced
from ipukeras.compiler_core.introspection.libraries import LIBRARIES, Library
from ipukeras.compiler_core.introspection.outline import Outline
from ipukeras.compiler_core.introspection.reach import Opaque, WideReach
from ipukeras.compiler_core.introspection.structure import Structure
from ipukeras.compiler_core.introspection.submodules import matching
from ipukeras.compiler_core.jit.compiled_step import why_eager
from ipukeras.compiler_core.jit.policy import MOST_SHAPES
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.loss_scaling import DynamicLossScale, LossScale
from ipukeras.compiler_core.memory.estimator import Estimator
from ipukeras.compiler_core.memory.footprint import Footprint
from ipukeras.compiler_core.memory.profiler import BEFORE
from ipukeras.compiler_core.memory.search import Search, batch_norms
from ipukeras.compiler_core.memory.stage_balance import balance
from ipukeras.compiler_core.micro_batch import plain_pass
from ipukeras.compiler_core.objective import (
    Number,
    Numbers,
    Objective,
    Report,
    Result,
    add_numbers,
    safe_divide,
)
from ipukeras.compiler_core.padding import fused_layers, low_rank
from ipukeras.compiler_core.padding.arithmetic import by_token, by_vector
from ipukeras.compiler_core.pipeline.tracing import Unsplittable
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.precision import Float32Products, widen
from ipukeras.compiler_core.rules import LAMB, Group, Rule, Scalars, State
from ipukeras.compiler_core.runners.base import (
    HeldPart,
    Reader,
    Reading,
    ReadingError,
    Runner,
    ScriptCall,
)
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.shortcuts import quick_pass
from ipukeras.compiler_core.step import REHEARSAL, TRAINING, on_device, summed
from ipukeras.compiler_core.updater import load_optimizer_state
from ipukeras.compiler_core.utils import disk, indices, log, mapped, torch_private, trees, waits
from ipukeras.compiler_core.utils.allocator import keeping_memory, kept_for_gpu, pinned, uploaded
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT, assigned
from ipukeras.compiler_core.utils.disk import DamagedFileError, PathLike, replacing
from ipukeras.compiler_core.utils.errors import (
    CompileError,
    as_number,
    require_count,
    require_one_of,
    suggestion,
)
from ipukeras.compiler_core.utils.labels import checked_labels
from ipukeras.compiler_core.utils.log import say, warn
from ipukeras.compiler_core.utils.tensor_layout import as_bytes, checksum
from ipukeras.compiler_core.utils.text import decode_text, listed, printable
from ipukeras.compiler_core.utils.torch_private import has_values, tensor_version
from ipukeras.compiler_core.utils.trees import Rows
