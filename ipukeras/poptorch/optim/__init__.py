"""PopTorch's optimizers are PyTorch's, with loss scaling, clipping and accumulator types.

They hold hyperparameters. An executor reads those at `setOptimizer`, and keeps the state itself.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from ipukeras.poptorch._errors import require
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.optim.update_rules import AdamRule, LAMBRule

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]

_OLD_NAMES = {
    "accumType": "accum_type",
    "firstOrderMomentumAccumType": "first_order_momentum_accum_type",
    "secondOrderMomentumAccumType": "second_order_momentum_accum_type",
    "biasCorrection": "bias_correction",
}
_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENTS = {
    **_COMMON,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class VariableAttributes:
    """Records which hyperparameters PopTorch would let change after compilation. Here all may."""

    def __init__(self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]):
        self._variable = set(variable_attributes)
        self._allowed = set(allowed_attributes)

    def _known(self, attr: str) -> str:
        require(attr in self._allowed, f"Unknown attribute {attr}: use {sorted(self._allowed)}.")
        return attr

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._known(attr))


def check_extra(name: str, value: Any) -> Any:
    """Validates one of the arguments that PopTorch adds to PyTorch's."""
    if name.endswith("accum_type"):
        require(
            value in (torch.float16, torch.float32),
            f"Accumulation types must be either torch.float32 or torch.float16: {name}={value!r}.",
        )
    elif name.endswith("_scaling") and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}.")
    elif (name == "max_grad_norm" and not value > 0) or (name == "max_weight_norm" and value < 0):
        raise ValueError(f"{name} must be positive, got {value!r}.")
    return value


class Optimizer(torch.optim.Optimizer):
    """All five optimizers take extra arguments, and give the device's state in `state_dict`."""

    extras: ClassVar[dict[str, Any]]  # attributes of the optimizer, with their defaults
    group_extras: ClassVar[dict[str, Any]] = {}  # keys of each parameter group

    def _set_up(self, params: Any, arguments: dict[str, Any], others: dict[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        for name in ("self", "params", "kwargs"):
            given.pop(name, None)
        given |= {_OLD_NAMES.get(name, name): v for name, v in others.items() if v is not None}
        if given.get("amsgrad"):
            raise ValueError("amsgrad is not supported by PopTorch's optimizers.")
        added = {
            name: check_extra(name, given.get(name, default))
            for name, default in (self.extras | self.group_extras).items()
        }
        super().__init__(params, **{name: given[name] for name in given.keys() - added.keys()})
        vars(self).update({name: added[name] for name in self.extras})
        for group in (self.defaults, *self.param_groups):
            for name in self.group_extras:
                group.setdefault(name, added[name])
        self.variable_attrs = VariableAttributes(given, [*self.defaults, *self.extras])
        self._ipu_state: dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        self._has_loaded_state = False
        self._read_device: Callable[[], dict[str, Any]] | None = None

    def _latest_state(self) -> dict[str, Any]:
        if self._read_device is None or self._has_loaded_state:
            return self._ipu_state
        return self._read_device()

    def state_dict(self) -> dict[str, Any]:
        """Adds the device's `ipu_state` and `ipu_param`, which are None until compilation."""
        return super().state_dict() | self._latest_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state reaches the device at compilation, `setOptimizer` or the next call."""
        if not state_dict:
            raise RuntimeError("Cannot load optimizer state dictionary because it is empty.")
        if not {"ipu_state", "ipu_param"} <= state_dict.keys():
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        ipu_state = copy.deepcopy({key: state_dict[key] for key in ("ipu_state", "ipu_param")})
        if "param_groups" in state_dict:
            super().load_state_dict({"state": {}} | state_dict)
        self._ipu_state = ipu_state
        self._has_loaded_state = ipu_state["ipu_state"] is not None
        if "lossScaling_FLOAT" in (ipu_state["ipu_param"] or {}):
            self.loss_scaling = float(ipu_state["ipu_param"]["lossScaling_FLOAT"])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in (*self.extras, "variable_attrs", "_has_loaded_state"):
            state[name] = getattr(self, name)
        return state | {"_ipu_state": self._latest_state(), "_read_device": None}

    def __repr__(self) -> str:
        extras = "".join(f"\n{name}: {getattr(self, name)}" for name in self.extras)
        return f"{super().__repr__().removesuffix(')').rstrip()}{extras}\n)"


class SGD(Optimizer, torch.optim.SGD):
    """Unlike PyTorch's, it dampens the first step too, and steps without momentum."""

    extras: ClassVar = {
        **_COMMON,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }
    group_extras: ClassVar = {"velocity_scaling": 1.0}

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_up(params, dict(locals()), kwargs)
        if velocity_scaling not in (None, 1) and not use_combined_accum:
            logger.warning(
                "velocity_scaling value ignored when using the separate variant "
                "(use_combined_accum=False): the velocity is scaled by loss_scaling."
            )


class _AdamArguments(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_up(params, dict(locals()), kwargs)


class Adam(_AdamArguments, torch.optim.Adam):
    """Takes the keywords in `extras` beside PyTorch's arguments."""

    extras: ClassVar = {**_MOMENTS, "max_grad_norm": math.inf}


class AdamW(_AdamArguments, torch.optim.AdamW):
    """Takes the keywords in `extras` beside PyTorch's arguments."""

    extras: ClassVar = {**_MOMENTS, "max_grad_norm": math.inf, "bias_correction": True}
    bias_correction: bool

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.bias_correction:
            return super().step(closure)
        return AdamRule().step(self, closure, bias_correction=False)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """Takes the keywords in `extras` beside PyTorch's arguments."""

    extras: ClassVar = {**_MOMENTS, "use_tf_variant": False}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_up(params, dict(locals()), kwargs)


class _HostLAMB(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ValueError(
                "LAMB needs lr, eps and weight_decay of at least 0 and betas from 0 to below 1, "
                f"got {lr}, {eps}, {weight_decay} and {betas}."
            )
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )


class LAMB(Optimizer, _HostLAMB):
    """LAMB scales AdamW's step for each tensor to that tensor's norm, at most `max_weight_norm`."""

    extras: ClassVar = {**_MOMENTS, "bias_correction": True}
    group_extras: ClassVar = {"max_weight_norm": 65500.0}
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_up(params, dict(locals()), kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return LAMBRule().step(self, closure, bias_correction=self.bias_correction)
