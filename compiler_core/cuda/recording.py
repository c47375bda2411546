"""Makes a graph of a pass that has just run eagerly, and holds its first replay against that.

The eager pass comes first, since a capture runs the Python but no kernel. A tensor that the Python
kept from it would hold rubbish, and the eager pass shows harmlessly whether it keeps any.
"""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.cuda.comparison import Fingerprint, agree, fingerprint
from ipukeras.compiler_core.cuda.graph import KEEPS_A_TENSOR, Graph, Pass
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.pool import GraphPool
from ipukeras.compiler_core.jit.guards import Guards
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.errors import CompileError
from ipukeras.compiler_core.utils.log import logger
from ipukeras.compiler_core.utils.tensor_layout import unexpanded


class Recording(NamedTuple):
    """Without a graph or a refusal, the pass has proved nothing, and another may be tried."""

    outcome: Outcome
    graph: Graph | None = None
    refusal: str | None = None


def record(pool: GraphPool, given: Pass, known: Sequence[Tensor], guards: Guards) -> Recording:
    """Makes the pass, with the effects of one. `known` are all the tensors that it may read."""
    buffers, addresses = given.step.tensors.buffers, list(map(Tensor.data_ptr, known))
    changing = [*buffers, *given.held, *given.inputs()]
    before = torch_private.clone_each(changing)
    with given.drawing(), pool.lending():
        outcome = given.function(given.arguments)
    if given.step.is_stale or addresses != list(map(Tensor.data_ptr, known)):
        return Recording(outcome, refusal=KEEPS_A_TENSOR)
    if not guards.hold():  # the pass has learned something about the module
        return Recording(outcome)
    if any(each.layout is not torch.strided or each.is_nested for each in outcome.tensors()):
        return Recording(outcome, refusal="it makes sparse or nested tensors")
    if outcome.vector is not None and not outcome.vector.isfinite().all():
        return Recording(outcome)  # two passes that overflow agree, whatever they do
    expected, after = fingerprint(outcome, buffers), torch_private.clone_each(changing)
    # The graph needs the same memory, so the results wait on the host.
    devices = iter([each.device for each in outcome.tensors()])
    outcome = outcome.mapped(Tensor.cpu)
    try:
        if not pool.is_free():
            raise CompileError(KEEPS_A_TENSOR)
        _assign(changing, before)
        return _checked_graph(pool, given, known, expected)
    except Exception as error:
        logger.debug("the pass gets no CUDA graph", exc_info=True)
        refusal = _first_cause(error)
    gc.collect()  # the error's frames hold a half-made autograd graph
    _assign(changing, after)
    return Recording(outcome.mapped(lambda each: each.to(next(devices))), refusal=refusal)


def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        unexpanded(tensor.data).copy_(unexpanded(value, like=tensor))


@contextlib.contextmanager
def _all_or_nothing(given: Pass, known: Sequence[Tensor]) -> Iterator[None]:
    """A pass that is stopped halfway may have changed what it meant to put back."""
    rewind = given.bookmark(known)
    try:
        yield
    except BaseException:
        rewind()
        raise


def _checked_graph(
    pool: GraphPool, given: Pass, known: Sequence[Tensor], expected: Fingerprint
) -> Recording:
    if any(each.is_cpu for each in known):
        raise CompileError("it reads a tensor on the host")
    with torch_private.expecting_moved_names(), given.drawing(), _all_or_nothing(given, known):
        graph = Graph(pool, given, known)
    # The user's own code, between updates, cannot borrow the pool.
    if pool.nbytes > torch.cuda.mem_get_info(pool.device)[0]:
        pool.close()
        raise CompileError("it would keep too much of the GPU's memory to itself")
    graph.clear_results()
    with given.drawing():
        outcome = graph(given.inputs())
    step = given.step
    if not agree(fingerprint(outcome, step.tensors.buffers), expected, step.context.has_halves):
        raise CompileError("its replay differs from the eager pass")
    return Recording(outcome, graph)


def _first_cause(error: BaseException) -> str:
    """CUDA's error at the end of a spoilt capture says only that there was an earlier one."""
    while error.__context__ is not None and not isinstance(error, CompileError):
        error = error.__context__
    return (str(error).strip() or type(error).__name__).splitlines()[0]
