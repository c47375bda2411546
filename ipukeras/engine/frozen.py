"""Which weights are still the pretrained base's, so that no copy and no file needs them."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import checksum, quantised
from ipukeras.engine.parts import Parts

Digests = dict[str, str]  # by the names of the module's state dict
SCALES = "scales of "  # begins the digest of an entry that its quantised weight answers for


def digest(state: Mapping[str, Any], name: str, like: str | None = None) -> str:
    """An entry's type and a checksum, after rounding it to the type of the digest `like`."""
    if quantised.is_quantised(weight := state[name]):
        return integrations.quantised_digest(state, name)
    kind = like.partition(" ")[0] if like else str(weight.dtype).removeprefix("torch.")
    dtype = getattr(torch, kind, None)
    values = weight.detach().to("cpu", dtype if isinstance(dtype, torch.dtype) else None)
    return f"{kind} {checksum(values):08x}"


class FrozenWeights:
    """A frozen weight may change all the same, as a moving average does, so its values decide.

    They are first read when `unchanged` is first called.
    """

    def __init__(self, parts: Parts, trained: Container[str], beside: bool = False) -> None:
        """With `beside`, these are the tensors of the other parts, which no optimizer trains."""
        self._parts, self._trained, self._beside = parts, trained, beside

    def _state(self) -> dict[str, Any]:
        found = self._parts.module.state_dict(keep_vars=True)
        if self._beside:
            known = set(map(id, [*found.values(), *self._parts.learning().values()]))
            found = {n: v for n, v in self._parts.state_dict().items() if id(v) not in known}
        return found

    def _frozen(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        kinds = (nn.Parameter, Tensor) if self._beside else (nn.Parameter,)
        return {
            name: weight
            for name, weight in state.items()
            if type(weight) in kinds or quantised.is_quantised(weight)
            if weight.layout is torch.strided and weight.numel()
            if self._beside or not (weight.requires_grad or name in self._trained)
        }

    def _digests(self) -> Digests:
        frozen = self._frozen(state := self._state())
        names = {weight: name for name, weight in frozen.items()}  # tied weights are read once
        of_weight = {weight: digest(state, name) for weight, name in names.items()}
        found = {name: of_weight[weight] for name, weight in frozen.items()}
        scales = integrations.scales_in(state).items()
        return found | {name: SCALES + found[weight] for name, weight in scales if weight in found}

    @property
    def size(self) -> int:
        return sum(weight.nbytes for weight in set(self._frozen(self._state()).values()))

    def unchanged(self) -> Digests:
        now = self._digests()
        first = vars(self).setdefault("_first", now)
        return {name: found for name, found in now.items() if first.get(name) == found}

    def start_again(self) -> None:
        """After weights have been loaded."""
        if vars(self).pop("_first", None) is not None:
            self.unchanged()
