"""The one list of all that a run trains, and of all that has a train or eval mode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import reach
from ipukeras.owner import Owner


def is_stateless(layer: nn.Module) -> bool:
    """Torch's own losses have no modes, and their buffers are constants."""
    return type(layer).__module__ == nn.MSELoss.__module__


def loss_prefix(number: int) -> str:
    return f"<loss {number}>."


def own_prefix(name: str) -> str:
    return f"<self.{name}>."


class Parts:
    """The module, the modules of the losses, a subclass's attributes, and the optimizer's weights.

    Modes, averaging, early stopping, files and `torchrun` all ask here. The module's names stand
    as they are, and each other part has a prefix, such as "<loss 0>." or "<self.teacher>.".
    """

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        self.module, self.owner = module, owner
        self.losses: list[nn.Module] = []
        self.metrics: list[nn.Module] = []  # which are not trained, but hold a call's state
        self._optimizer: Any = None

    def compiled(self, optimizer: Any, losses: Sequence[nn.Module], loss: Any) -> None:
        """`losses` are the modules among `loss`, whose functions may use further ones."""
        self._optimizer, self.losses = optimizer, list(losses)
        held = self._held()
        known = {layer for part in self.modules().values() for layer in part.modules()}
        for found in reach.Reach(loss).instances:
            if isinstance(found, nn.Module) and known.isdisjoint(found.modules()):
                weights = list(found.parameters())
                # One with weights of which none is trained is only a constant of that function.
                if not weights or any(weight in held for weight in weights):
                    self.losses.append(found)
                known.update(found.modules())

    def _held(self) -> dict[Tensor, None]:
        groups = self._optimizer.param_groups if self._optimizer else ()
        return dict.fromkeys(weight for group in groups for weight in group["params"])

    def modules(self) -> dict[str, nn.Module]:
        """Returns each part that is a module, by its prefix."""
        found = {"": self.module}
        for number, loss in enumerate(self.losses):
            found[loss_prefix(number)] = loss
        for name, part in self.owner.modules().items():
            found[own_prefix(name)] = part
        return found

    def layers(self) -> dict[str, nn.Module]:
        modules = self.modules().items()
        return {prefix + n: layer for prefix, part in modules for n, layer in part.named_modules()}

    def _in_modules(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, part in self.modules().items():
            for name, tensor in itertools.chain(part.named_parameters(), part.named_buffers()):
                yield prefix + name, tensor

    def loose_tensors(self) -> dict[str, Tensor]:
        """Returns those in no module: a subclass's, and any others that the optimizer holds."""
        own = self.owner.attributes().items()
        found = {f"<self.{name}>": value for name, value in own if isinstance(value, Tensor)}
        known = {tensor for _, tensor in self._in_modules()}
        found = {name: tensor for name, tensor in found.items() if tensor not in known}
        known.update(found.values())
        others = (weight for weight in self._held() if weight not in known)
        return found | {f"<weight {number}>": weight for number, weight in enumerate(others)}

    def tensors(self) -> dict[str, Tensor]:
        """Returns each parameter, buffer and loose tensor once, under its first name."""
        names: dict[Tensor, str] = {}
        for name, tensor in itertools.chain(self._in_modules(), self.loose_tensors().items()):
            names.setdefault(tensor, name)
        return {name: tensor for tensor, name in names.items()}

    def learning(self) -> dict[str, Tensor]:
        """Returns the tensors of the module, and of the other parts that the optimizer trains."""
        held, learners = self._held(), set[Tensor]()
        for part in self.modules().values():
            if part is self.module or any(weight in held for weight in part.parameters()):
                learners.update(part.parameters(), part.buffers())
        return {n: each for n, each in self.tensors().items() if each in learners or each in held}

    def stateful_layers(self) -> list[nn.Module]:
        """Returns the layers beside the module whose buffers a training pass may change."""
        others = [layer for part in list(self.modules().values())[1:] for layer in part.modules()]
        own = set(self.module.modules()) if others else set()
        return [
            layer
            for layer in others
            if layer.training and layer not in own and not is_stateless(layer)
            if next(layer.buffers(recurse=False), None) is not None
        ]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state dicts of all parts as one. Its tensors are the parts' own objects."""
        state: dict[str, Any] = {}
        for prefix, part in self.modules().items():
            state |= {prefix + name: v for name, v in part.state_dict(keep_vars=True).items()}
        return state | self.loose_tensors()

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Loads any share of what `state_dict` once returned. Buffers take their saved shapes."""
        present, loose = self.state_dict(), self.loose_tensors()
        scales = integrations.scales_in(present)
        if gone := [name for name in saved if name not in present]:
            raise ValueError(
                f"The kept weights cannot be put back, since the model has no {gone[0]}. Make "
                "changes to its structure, such as the first pruning, before fit."
            )
        for name, value in saved.items():
            tensor = present[name]
            is_buffer = type(tensor) is Tensor and isinstance(value, Tensor)
            if is_buffer and name not in scales and tensor.shape != value.shape:
                tensor.data = value.to(tensor, copy=True)
            elif name in loose:
                tensor.copy_(value)
        for prefix, part in self.modules().items():
            state = part.state_dict()
            if own := {name: saved[prefix + name] for name in state if prefix + name in saved}:
                state.update(own)
                integrations.load_state(part, state)
