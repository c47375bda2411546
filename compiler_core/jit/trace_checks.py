"""Stops a trace at what it would get wrong without a word."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipukeras.compiler_core.introspection.rng import KeyedRandom
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.attributes import assigned

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These go past the dispatcher, and NumPy would be handed a stand-in's empty memory.
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
OUTSIDE_WEIGHT = "it uses a trainable tensor that is not a parameter of the module"
_READS_VALUES = "its control flow or shapes depend on the data"


def _is_same_view(tensor: Tensor, other: Tensor) -> bool:
    layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (tensor, other)]
    return layouts[0] == layouts[1] and tensor.untyped_storage() is other.untyped_storage()


class TraceChecks(torch_private.TorchDispatchMode):
    """Checks the operators. Enter its `functions` too, and at the end call `raise_if_tripped`."""

    def __init__(self, random: KeyedRandom) -> None:
        super().__init__()
        self.random, self.functions = random, _FunctionChecks(self)
        self.forward_draws: int | None = None  # during a backward pass
        self._error: Exception | None = None

    def trip(self, reason: str) -> NoReturn:
        self._error = RuntimeError(reason)
        raise self._error

    def raise_if_tripped(self) -> None:
        """The module may have caught the error, and taken a path that eager steps never take."""
        if self._error is not None:
            raise self._error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.name().partition(".")[0]
        is_in_place = name.endswith("_") and not name.endswith("__")
        written = trees.flatten(args[:1] if is_in_place else kwargs.get("out"))[0]
        if any(map(torch_private.has_values, written)):
            self.trip("it changes a tensor that is not a buffer; register_buffer can be compiled")
        if torch.Tag.data_dependent_output in op.tags:  # a trace knows those of small constants
            self.trip(_READS_VALUES)
        draws = self.random.count
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if torch_private.depends_on_values(error):
                self._error = error
            raise
        if isinstance(result, Tensor) and result.layout is torch.sparse_coo:
            self.trip("it makes sparse tensors or gradients")
        # Our own recomputation goes back to the first run's draws. torch's cannot.
        is_new = self.random.count > max(draws, self.forward_draws or 0)
        if is_new and self.forward_draws is not None and "backward" not in name:
            self.trip("its own checkpoints hold dropout; recompute= can be compiled")
        return result


class _FunctionChecks(TorchFunctionMode):
    def __init__(self, checks: TraceChecks) -> None:
        super().__init__()
        self.checks = checks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        checks = self.checks
        if func == _SET_DATA:  # which is no operator, so no graph would hold it
            if not _is_same_view(*args):
                checks.trip("it assigns to a tensor's .data; copy_() can be compiled")
            return None  # `weight.data *= mask` has already done its work in place
        if func in _READERS:
            checks.trip(_READS_VALUES)
        if func not in _BACKWARD:
            result = func(*args, **(kwargs or {}))
            if torch.is_grad_enabled() and any(t.requires_grad for t in trees.flatten(result)[0]):
                given = trees.flatten((args, kwargs))[0]
                if any(t.requires_grad and torch_private.has_values(t) for t in given):
                    checks.trip(OUTSIDE_WEIGHT)  # a teacher's, under `no_grad`, is a mere constant
            return result
        with assigned(checks, forward_draws=checks.random.count):
            return func(*args, **(kwargs or {}))
