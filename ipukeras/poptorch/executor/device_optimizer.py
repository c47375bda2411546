"""Reads a user's optimizer, and keeps its hyperparameters and state on the device."""

import dataclasses
import math
from collections.abc import Container, Mapping
from typing import Any

import torch

from ipukeras.compiler_core import Group, Rule, rules, torch_private
from ipukeras.poptorch import optim
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.executor.device_copy import DeviceCopy
from ipukeras.poptorch.executor.loss_scaling import Scale
from ipukeras.poptorch.optim import update_rules

_Family = tuple[type[torch.optim.Optimizer], type[optim.Optimizer], Rule]

# AdamW comes first, because PyTorch derives it from Adam.
_FAMILIES: list[_Family] = [
    (torch.optim.SGD, optim.SGD, update_rules.SGDRule()),
    (torch.optim.AdamW, optim.AdamW, _adam := update_rules.AdamRule()),
    (torch.optim.Adam, optim.Adam, _adam),
    (torch.optim.RMSprop, optim.RMSprop, update_rules.RMSpropRule()),
    (optim.LAMB, optim.LAMB, _lamb := update_rules.LAMBRule()),
    (rules.LAMB, optim.LAMB, _lamb),
]
_COMBINED_SGD = update_rules.CombinedSGDRule()
_EXTRAS = {name for _, kind, _ in _FAMILIES for name in kind.extras | kind.group_extras}
_SCHEDULERS_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_DEVICE_NAMES = {
    "exp_avg": "Accl1",
    "exp_avg_sq": "Accl2",
    "square_avg": "Accl1",
    "grad_avg": "Accl2",
    "momentum_buffer": "Accl3",
}
_FACTOR = "lossScaleUpdateFactor"


def _family(optimizer: Any) -> _Family:
    for family in _FAMILIES:
        if isinstance(optimizer, family[0]):
            return family
    raise Error(
        f"Unsupported optimizer type {type(optimizer).__name__}: use SGD, Adam, AdamW or RMSprop "
        "from torch.optim or poptorch.optim, or poptorch.optim.LAMB."
    )


@dataclasses.dataclass
class Hyperparameters:
    """Holds an optimizer's settings at one moment."""

    rule: Rule
    extras: dict[str, Any]
    groups: list[dict[str, Any]]

    @property
    def accumulates_in_half(self) -> bool:
        is_combined = self.extras.get("use_combined_accum", False)
        return self.extras["accum_type"] is torch.float16 and not is_combined

    @property
    def clip_norm(self) -> float | None:
        norm = self.extras.get("max_grad_norm", math.inf)
        return None if norm == math.inf else norm


def read(optimizer: torch.optim.Optimizer) -> Hyperparameters:
    _, kind, rule = _family(optimizer)
    is_ours = isinstance(optimizer, optim.Optimizer)
    extras = {
        name: optim.check_extra(name, getattr(optimizer, name)) if is_ours else default
        for name, default in kind.extras.items()
    }
    groups = []
    for given in optimizer.param_groups:
        if given.get("amsgrad"):
            raise ValueError("amsgrad is not supported by PopTorch's optimizers.")
        group = {name: _plain(value) for name, value in given.items()}
        for name in _EXTRAS - optimizer.defaults.keys():
            group.pop(name, None)
        group = extras | group | {"params": list(given["params"])}
        if kind is optim.SGD and not extras["use_combined_accum"]:
            group["velocity_scaling"] = extras["loss_scaling"]
        for name in kind.group_extras:
            optim.check_extra(name, group.get(name, 1))
        groups.append(group)
    rule = _COMBINED_SGD if extras.get("use_combined_accum") else rule
    return Hyperparameters(rule, extras, groups)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _is_copy(present: list[Group], given: list[Group], found: list[Group]) -> bool:
    """Says whether `given` are the present groups with other tensors, as in a deep copy."""
    ours, theirs = (
        [[weight.shape for weight in group["params"]] for group in groups]
        for groups in (present, given)
    )
    return ours == theirs and not any(group["params"] for group in found)


def _velocity_scales(groups: list[Group]) -> dict[torch.Tensor, float]:
    return {w: group.get("velocity_scaling", 1.0) for group in groups for w in group["params"]}


class AttributeCheck:
    """Warns, once each, of what the user has put on an optimizer and the device will not use."""

    def __init__(self, optimizer: torch.optim.Optimizer, is_relaxed: bool) -> None:
        self._is_relaxed = is_relaxed
        # What was there at the start is the user's own business, unless it looks like ours.
        self._known = {
            "optimizer": set(vars(optimizer)) - _EXTRAS | {"step", "variable_attrs"},
            "group": {key for group in optimizer.param_groups for key in group} - _EXTRAS,
        }
        self._checked_types: set[type] = set()

    def __call__(self, optimizer: torch.optim.Optimizer) -> None:
        base, kind, _ = _family(optimizer)
        if type(optimizer) not in self._checked_types:
            self._checked_types.add(type(optimizer))
            if type(optimizer) not in (base, kind):
                logger.warning(
                    "Optimizer `%s` is a subclass of `%s`, and its own step method is ignored: "
                    "Poptorch does not run Python optimizer code directly.",
                    type(optimizer).__name__,
                    kind.__name__,
                )
        if self._is_relaxed:
            return
        extras = kind.extras.keys() if isinstance(optimizer, optim.Optimizer) else set()
        self._report("optimizer", "optimizer", vars(optimizer).keys() - extras, kind)
        for number, group in enumerate(optimizer.param_groups):
            names = group.keys() - optimizer.defaults.keys() - _SCHEDULERS_KEYS
            self._report("group", f"group {number}", names, kind)

    def _report(self, level: str, place: str, names: set[str], kind: type) -> None:
        unexpected = sorted(name for name in names - self._known[level] if name[:1] != "_")
        if unexpected:
            self._known[level].update(unexpected)
            logger.warning(
                "Ignoring unexpected %s attribute in %s optimizer: %s. "
                "Options.relaxOptimizerAttributesChecks() silences this warning.",
                place,
                kind.__name__.upper(),
                unexpected,
            )


class DeviceOptimizer:
    """`inner` holds the device's weights, a snapshot of the hyperparameters, and the state."""

    def __init__(
        self, weights: DeviceCopy, scale: Scale, grouped: Container[str], is_offline: bool
    ) -> None:
        self._grouped, self._is_offline = grouped, is_offline
        self.inner = torch.optim.Optimizer([{"params": []}], {})
        self.settings: Hyperparameters | None = None
        self._weights, self._scale = weights, scale
        self._names = {tensor: name for name, tensor in weights.tensors.items()}
        self._user: torch.optim.Optimizer | None = None
        self._structure: Any = None

    def adopt(self, optimizer: torch.optim.Optimizer, settings: Hyperparameters) -> bool:
        """Takes the settings, and any loaded state. Returns whether more than numbers changed."""
        previous, self.settings = self.settings, settings
        groups = [
            group | {"params": self._device_weights(group["params"])} for group in settings.groups
        ]
        is_copy = previous is not None and _is_copy(previous.groups, settings.groups, groups)
        if is_copy:
            for group, current in zip(groups, self.inner.param_groups, strict=True):
                group["params"] = current["params"]
        if previous and previous.rule is not settings.rule:
            self.inner.state.clear()
        self._rescale_velocities(groups)
        self.inner.param_groups[:] = groups
        vars(self.inner)["update_rule"] = settings.rule  # where either runner looks for it
        self._scale.loss_scaling = float(settings.extras["loss_scaling"])
        structure = (
            settings.rule,
            settings.extras | {"loss_scaling": self._scale.value == 1},
            [(settings.rule.options(group), list(map(id, group["params"]))) for group in groups],
        )
        has_changed, self._structure = structure != self._structure, structure
        if has_changed:
            self._prepare_state(settings.rule)
        if not previous:
            self._take_host_state(optimizer, settings.rule)
        if has_changed and not is_copy:
            self._warn_of_unused(settings)
        if optimizer is not self._user:
            self.release()
            self._user = optimizer
            torch_private.note_optimizer_step(optimizer)
        if isinstance(optimizer, optim.Optimizer):
            # At compilation, state left by an earlier executor carries on too, if it fits.
            state = optimizer._ipu_state["ipu_state"]
            if optimizer._has_loaded_state or (not previous and state and not self._misfits(state)):
                self.write(state)
            optimizer._has_loaded_state = False
            optimizer._read_device = None if self._is_offline else self.state_dict
        return has_changed

    def _device_weights(self, hosts: list[torch.Tensor]) -> list[torch.Tensor]:
        names = [self._weights.names.get(host) for host in hosts]
        return [self._weights.tensors[name] for name in dict.fromkeys(names) if name is not None]

    def _warn_of_unused(self, settings: Hyperparameters) -> None:
        hosts = [host for group in settings.groups for host in group["params"]]
        if count := sum(host not in self._weights.names for host in hosts):
            logger.warning(
                "%d of the optimizer's tensors are not in the model: not trained.", count
            )

    def _take_host_state(self, optimizer: torch.optim.Optimizer, rule: Rule) -> None:
        """Copies the state of steps on the host, so that training goes on from them."""
        names = _DEVICE_NAMES
        if isinstance(rule, rules.SGDRule):
            names = {"momentum_buffer": rule.velocity}
        scales = _velocity_scales(self.inner.param_groups)
        for host, host_state in optimizer.state.items():
            for weight in self._device_weights([host]):
                state = self.inner.state.get(weight, {})
                for name, value in host_state.items():
                    if value is not None and (key := names.get(name, name)) in state:
                        state[key].copy_(torch.as_tensor(value) * scales[weight])

    def _rescale_velocities(self, groups: list[dict[str, Any]]) -> None:
        """A stored velocity includes its scale, so a new scale must not change what it means."""
        before = _velocity_scales(self.inner.param_groups)
        for weight, scale in _velocity_scales(groups).items():
            if (ratio := scale / before.get(weight, scale)) != 1:
                for velocity in self.inner.state.get(weight, {}).values():
                    velocity *= ratio

    def _trained(self) -> list[tuple[torch.Tensor, dict[str, Any]]]:
        groups = self.inner.param_groups
        return [(w, group) for group in groups for w in group["params"] if w.requires_grad]

    def _prepare_state(self, rule: Rule) -> None:
        for weight, group in self._trained():
            old = self.inner.state.pop(weight, {})
            state = rule.initial_state(weight.detach(), group)
            if rule.counts_steps:
                state["step"] = torch.tensor(0.0)
            self.inner.state[weight] = {
                name: old[name].to(fresh.dtype) if name in old else fresh
                for name, fresh in state.items()
            }

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Returns the state by PopART's names. A grouped weight has a step count for each row."""
        tensors = {}
        for weight, state in self.inner.state.items():
            name = self._names[weight]
            for key, value in state.items():
                if key == "step" and name in self._grouped:
                    value = value.expand(len(weight))
                tensors[f"{key.capitalize()}___{name}"] = value
        return tensors

    def state_dict(self) -> dict[str, dict[str, torch.Tensor]]:
        logger.debug("Writing optimiser state tensors from IPU to host.")
        state = {
            name: value.to("cpu", copy=True).contiguous() for name, value in self._tensors().items()
        }
        if self._scale.is_dynamic:
            state[_FACTOR] = torch.tensor(self._scale.factor)
        numbers = {"lossScaling_FLOAT": self._scale.loss_scaling} | {
            f"learningRate___specific___{self._names[weight]}": group["lr"]
            for weight, group in self._trained()
        }
        return {
            "ipu_state": state,
            "ipu_param": {name: torch.tensor(float(value)) for name, value in numbers.items()},
        }

    def _misfits(self, state: Mapping[str, torch.Tensor]) -> list[str]:
        ours = self._tensors()
        return [
            name
            for name in sorted((ours.keys() | state.keys()) - {_FACTOR})
            if name not in ours
            or name not in state
            or (ours[name].shape != state[name].shape and not name.startswith("Step___"))
        ]

    def write(self, state: Mapping[str, torch.Tensor]) -> None:
        """Loads state. Entries that one side lacks are skipped with a warning, unless all are."""
        ours, misfits = self._tensors(), self._misfits(state)
        common = ours.keys() & state.keys()
        is_foreign = ours and state.keys() - {_FACTOR} and not common
        if is_foreign or common.intersection(misfits):
            raise Error(
                "The loaded optimizer state does not fit this model and optimizer: "
                f"{', '.join(misfits[:5])} are missing, unknown or of another shape."
            )
        if misfits:
            logger.warning(
                "Ignoring %d entries that the loaded optimizer state lacks or has in excess: %s.",
                len(misfits),
                ", ".join(misfits[:5]),
            )
        logger.debug("Writing optimiser state tensors from host to IPU memory.")
        for name in common:
            if name.startswith("Step___"):  # the rows of a grouped weight have one count
                torch.atleast_1d(ours[name])[:1].copy_(torch.atleast_1d(state[name])[:1])
            else:
                ours[name].copy_(state[name])
        if self._scale.is_dynamic:
            self._scale.factor = float(state.get(_FACTOR, 1.0))

    def release(self) -> None:
        """Leaves the user's optimizer with a copy of the state, and no link to the device."""
        user, self._user = self._user, None
        if isinstance(user, optim.Optimizer) and user._read_device == self.state_dict:
            user._ipu_state = user._latest_state()
            user._read_device = None
