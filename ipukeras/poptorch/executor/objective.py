"""For an executor, the core computes the module's `forward` and its marked loss."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import Float32Products, Objective, Result, torch_private
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.executor.arguments import Nest, Signature
from ipukeras.poptorch.executor.device_copy import DeviceCopy
from ipukeras.poptorch.executor.loss_scaling import GradientCounter, Settings
from ipukeras.poptorch.forward.forward_pass import ForwardPass, Observer
from ipukeras.poptorch.forward.observers import FloatingPointCheck
from ipukeras.poptorch.forward.placement import Placement

# A micro-batch's tensors and, by parameter, the row of it that belongs to this replica's group.
Part = tuple[list[torch.Tensor], dict[str, torch.Tensor]]
ABSENT = object()  # the value of an attribute that the model was compiled without


class MarkedLoss(Objective):
    def __init__(
        self,
        module: nn.Module,
        weights: DeviceCopy,
        signature: Signature,
        is_training: bool,
        scaling: Settings | None,
        checks_floats: bool,
    ) -> None:
        super().__init__(module)
        self.output_nest = Nest(None, [])
        self.widens_products = self.strides_groups = False
        # An IPU's graph lets `forward` overwrite what the backward pass needs. Autograd does not.
        self.copies_saved = False
        # Attributes that `forward` changes, with the values that were compiled in.
        self.constants: list[tuple[dict[str, Any], str, Any]] = []
        self.counter: GradientCounter | None = None
        self._device, self._signature, self._is_training = weights.device, signature, is_training
        self._scaling, self._checks_floats = scaling, checks_floats
        self._finders = weights.finders
        # For a `forward` that holds the host's tensors. Not by id, since a trace runs on copies.
        self._stand_ins = {host: self._finders[name] for host, name in weights.names.items()}
        self._buffers = list(weights.buffers.values())
        self._pass: ForwardPass | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state for another rank, whose module has only the device's tensors."""
        left_out: Any = {"_finders": {}, "_stand_ins": {}, "_pass": None}
        return vars(self) | left_out | {"output_nest": Nest(None, [])}

    def __call__(self, batch: Part, denominators: Any) -> Result:
        checks = [FloatingPointCheck()] if self._checks_floats else []
        forward_pass, outputs = self.forward(batch, checks)
        try:
            loss = forward_pass.loss() if self._is_training else None
        finally:
            forward_pass.finish()
        # Copies, since an output may be an input, a buffer or a weight that is about to change.
        copies = [output.detach().clone() for output in outputs]
        return Result(loss, self.counter.counts if self.counter else {}, copies)

    def forward(
        self, part: Part, observers: Sequence[Observer], placement: Placement | None = None
    ) -> tuple[ForwardPass, list[torch.Tensor]]:
        tensors, rows = part
        self.restore_constants()
        for buffer in self._buffers:
            if buffer.requires_grad:  # the last pass wrote an activation into it
                buffer.detach_()
        self.close_counter()
        if self._scaling:
            self.counter = GradientCounter(self._scaling, self._named_weight)
            observers = [*observers, self.counter]
        stand_ins = {id(host): find for host, find in self._stand_ins.items()}
        for name, row in rows.items():
            whole = self._finders[name]()
            stand_ins[id(whole)] = functools.partial(_same, whole.index_select(0, row)[0])
        self._pass = ForwardPass(
            self._device,
            stand_ins,
            self._is_training,
            placement,
            observers,
            self.strides_groups,
        )
        # Detached, so that a change in place reaches the caller's values but not their history.
        args, kwargs = self._signature.arguments([tensor.detach() for tensor in tensors])
        with self._products(), self._saving(), self.forward_context():
            result = self.module(*args, **kwargs)
        outputs: list[torch.Tensor] = []
        nest = Nest(result, outputs)
        if all(map(torch_private.has_values, outputs)):
            self.output_nest = nest
        return self._pass, list(map(self._pass.stand_in, outputs))

    def users_code(self, batch: Part, denominators: Any) -> Any:
        args, kwargs = self._signature.arguments(batch[0])
        return self.module(*args, **kwargs)

    def restore_constants(self) -> None:
        for attributes, name, value in self.constants:
            attributes[name] = value.clone() if isinstance(value, torch.Tensor) else value
            if value is ABSENT:
                del attributes[name]

    def close_counter(self) -> None:
        if self.counter:
            self.counter.close()

    def _named_weight(self, name: str) -> torch.Tensor:
        if name not in self._finders:
            raise Error(f"toTrackTensors names {name!r}, which is not a parameter of the model.")
        return self._finders[name]()

    def _products(self) -> contextlib.AbstractContextManager[Any]:
        if self.widens_products:
            return Float32Products((torch.float16,))
        return contextlib.nullcontext()

    def _saving(self) -> contextlib.AbstractContextManager[Any]:
        if self.copies_saved:
            return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), _same)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        assert self._pass is not None
        # A script written for an IPU makes its tensors without naming a device.
        with contextlib.nullcontext() if self._device.type == "cpu" else self._device, self._pass:
            yield

    @contextlib.contextmanager
    def backward_context(self) -> Iterator[None]:
        try:
            with self._products():
                yield
        finally:
            self.close_counter()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
