"""`anchorTensor` keeps weights, gradients and the loss scale, as each micro-batch saw them."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.enums import OutputMode
from ipukeras.poptorch.executor.batching import Collector, Layout
from ipukeras.poptorch.options import Options

_GRADIENT, _UPDATED, _SCALE = "Gradient___", "UpdatedVar___", "finalLossScale"


def check_period(what: str, mode: OutputMode, period: int, steps: int) -> None:
    if mode == OutputMode.EveryN and steps % period:
        raise Error(
            f"The return period of {what}, {period}, must divide deviceIterations({steps})."
        )


class Anchors:
    def __init__(self, options: Options, tensors: Mapping[str, torch.Tensor], is_training: bool):
        self.results: dict[str, torch.Tensor] = {}
        self._tensors, self._layout = tensors, Layout.of(options)
        self._wanted: dict[str, tuple[str, str, OutputMode, int]] = {}
        self._collectors: dict[str, Collector] = {}
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        derived = [prefix + name for prefix in (_GRADIENT, _UPDATED) for name in trained]
        self.names = [*tensors, *derived, _SCALE] if is_training else list(tensors)
        for short, (name, mode, period) in options.anchored_tensors.items():
            prefix = next((p for p in (_GRADIENT, _UPDATED) if name.startswith(p)), "")
            weight = name.removeprefix(prefix)
            if name not in self.names:
                raise Error(
                    f"Cannot anchor {name!r}: only parameters, buffers, {_GRADIENT}<parameter>, "
                    f"{_UPDATED}<parameter> and {_SCALE} exist here. See getTensorNames()."
                )
            if mode == OutputMode.Default:
                mode, period = options.output_mode, options.output_return_period
            check_period(f"the anchor {short!r}", mode, period, self._layout.iterations)
            self._wanted[short] = (prefix, weight, mode, period)

    @property
    def needs_gradients(self) -> bool:
        return any(prefix == _GRADIENT for prefix, *_ in self._wanted.values())

    def begin_call(self) -> None:
        self._collectors = {
            short: Collector(mode, period, self._layout.replicas)
            for short, (_, _, mode, period) in self._wanted.items()
        }

    def end_call(self) -> None:
        self.results = {short: collector.result() for short, collector in self._collectors.items()}

    @contextlib.contextmanager
    def around_step(self, scale: float, order: list[int]) -> Iterator[None]:
        """Records the anchors of one step. `order` lists its micro-batches as they are run."""
        seen: dict[str, list[torch.Tensor]] = {short: [] for short in self._wanted}
        with contextlib.ExitStack() as hooks:
            for short, (prefix, name, _, _) in self._wanted.items():
                if prefix == _GRADIENT:
                    keep = seen[short].append
                    hook = self._tensors[name].register_hook(lambda g, keep=keep: keep(g.clone()))
                    hooks.enter_context(hook)
                elif not prefix:
                    value = torch.tensor(scale) if name == _SCALE else self._tensors[name]
                    seen[short] = [value.detach().clone()] * len(order)
            yield
        for short, (prefix, name, _, _) in self._wanted.items():
            values = seen[short]
            if prefix == _UPDATED:
                values = [self._tensors[name].detach().clone()] * len(order)
            elif len(values) != len(order):
                raise Error(f"Cannot anchor {prefix}{name}: the loss does not depend on {name}.")
            for position in sorted(range(len(order)), key=order.__getitem__):
                self._collectors[short].add(values[position])
