"""The forward pass that stands for compilation: it checks the model and changes nothing."""

import dataclasses
import glob
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import marks, rng, tensor_version
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.enums import OutputMode
from ipukeras.poptorch.executor.batching import on_device
from ipukeras.poptorch.executor.device_copy import DeviceCopy
from ipukeras.poptorch.executor.objective import ABSENT, MarkedLoss, Part
from ipukeras.poptorch.forward.casting import tensors_in
from ipukeras.poptorch.forward.observers import Survey
from ipukeras.poptorch.forward.placement import Placement
from ipukeras.poptorch.options import Options
from ipukeras.poptorch.options.strategies import PipelinedExecution

_NO_RECOMPUTE, _NORM_ONLY, _PIPELINE = 0, 2, 3  # values of PopART's RecomputationType
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.GroupNorm, nn.LayerNorm, nn.LocalResponseNorm, nn.RMSNorm),
)


@dataclasses.dataclass
class Findings:
    eager_reason: str | None
    recompute: Any
    has_half_products: bool
    changed_inputs: list[bool]  # in place
    constant_outputs: list[bool]
    stages: tuple[str, ...]
    changed_attributes: list[tuple[nn.Module, str, torch.Tensor]]  # tensors, changed in place


def run_trial(
    objective: MarkedLoss, weights: DeviceCopy, part: Part, options: Options, is_training: bool
) -> Findings:
    """Call it with the device's attributes installed, and upload the weights again afterwards."""
    module, strategy = objective.module, options._execution_strategy
    placement, survey = Placement(strategy), Survey(weights.device)
    entries, constants = weights.entries(), _constants(weights)
    before = [dict(attributes) for _, attributes in weights.attributes]
    inputs = [on_device(tensor, weights.device, copy=True) for tensor in part[0]]
    versions = list(map(tensor_version, inputs))
    results = []
    saved: list[tuple[torch.Tensor, int]] = []

    def note_saved(tensor: torch.Tensor) -> torch.Tensor:
        saved.append((tensor.detach(), tensor_version(tensor)))
        return saved[-1][0]

    def forward() -> None:
        with (
            marks.listen(module, placement),
            torch.set_grad_enabled(is_training),
            torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor),
        ):
            results.append(objective.forward((inputs, part[1]), [survey], placement))

    try:
        with rng.seeded(0, weights.device):
            observed = marks.observe_marks(
                module, forward, isinstance(strategy, PipelinedExecution)
            )
    finally:
        objective.close_census()
    forward_pass, outputs = results[0]
    _check_tables(entries, weights.entries())
    if is_training:
        forward_pass.loss()
        if forward_pass.adds_to_loss(outputs):
            raise Error(
                "The model returns its loss combined with another term, which would not be trained "
                "on. Pass the result to poptorch.identity_loss, or detach that term."
            )
        if forward_pass.alters_loss(outputs):
            logger.warning(
                "The model returns the result of arithmetic on its loss, but trains on the loss "
                "as it was before. To train on the result, pass it to poptorch.identity_loss."
            )
        if objective.census and not objective.census.tracked:
            raise Error("Automatic loss scaling needs float16 gradients, and the model has none.")
    forward_pass.finish()
    if isinstance(strategy, PipelinedExecution):
        _check_pipeline(placement.stage_count, options, is_training)
    objective.constants = [entry for entry in constants if _has_changed(*entry)]
    objective.constants += _filled_attributes(weights, before)
    reason = forward_pass.eager_reason
    if objective.constants:
        reason = f"forward changes the attribute {objective.constants[0][1]}"
    if objective.output_nest.holds_objects():
        reason = "forward returns objects that may hide tensors"
    changed_inputs = [tensor_version(t) != v for t, v in zip(inputs, versions, strict=True)]
    if any(changed_inputs) and weights.device.type != "cpu":
        reason = "forward changes its inputs"
    objective.copies_saved = any(tensor_version(tensor) != version for tensor, version in saved)
    # A second run would repeat such changes, or start from what they left.
    has_effects = objective.constants or any(changed_inputs) or objective.copies_saved
    return Findings(
        reason,
        _recomputed(module, observed, options) if is_training and not has_effects else None,
        survey.has_half_products,
        changed_inputs,
        [survey.is_constant(output) for output in outputs],
        observed.stages,
        [
            (owner, name, attributes[name].clone())
            for (owner, attributes), old in zip(weights.attributes, before, strict=True)
            for name, value in attributes.items()
            if isinstance(value, torch.Tensor) and value is old.get(name)
            if any(table is attributes and key == name for table, key, _ in objective.constants)
        ],
    )


def _constants(weights: DeviceCopy) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (attributes, name, value.clone() if isinstance(value, torch.Tensor) else value)
        for _, attributes in weights.attributes
        for name, value in attributes.items()
        if isinstance(value, torch.Tensor | int | float)
    ]


def _filled_attributes(
    weights: DeviceCopy, before: list[dict[str, Any]]
) -> list[tuple[dict[str, Any], str, Any]]:
    """Attributes that were None or absent, and in which `forward` has left tensors."""
    return [
        (attributes, name, old.get(name, ABSENT))
        for (_, attributes), old in zip(weights.attributes, before, strict=True)
        for name, value in attributes.items()
        if old.get(name) is None and tensors_in(value)
    ]


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.layout is not torch.strided or first.shape != second.shape:
        return first.shape == second.shape
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _has_changed(attributes: dict[str, Any], name: str, before: Any) -> bool:
    now = attributes.get(name)
    if isinstance(before, torch.Tensor):
        return not (isinstance(now, torch.Tensor) and _equal(now, before))
    return now is not before and (isinstance(now, torch.Tensor) or now != before)


def _check_tables(before: dict[str, Any], after: dict[str, Any]) -> None:
    for name, tensor in before.items():
        kind = "Parameter" if isinstance(tensor, nn.Parameter) else "Buffer"
        if tensor is not None and after.get(name) is None:
            raise Error(f"{kind} {name} is removed from the model when calling the forward method.")
        if tensor is not None and after[name] is not tensor:
            raise Error(
                f"{kind} {name} is reassigned within the model. This is not supported. Consider "
                f"using self.{name}.copy_(src) to copy data from a source tensor, where src is the "
                "name of the source tensor."
            )


def _check_pipeline(stages: int, options: Options, is_training: bool) -> None:
    if is_training:
        option, given = "Training.gradientAccumulation", options.Training.gradient_accumulation
        least = 2 * stages - 1
        note = (
            f" Please note that a model with {stages} pipeline stages in PopTorch will have an "
            f"additional {stages - 1} stages when training."
        )
    else:
        option, given, least, note = "deviceIterations", options.device_iterations, stages, ""
    if given < least:
        raise Error(
            f"poptorch.Options().{option} must be greater than or equal to the number of pipeline "
            f"stages ({least}) when using poptorch.PipelinedExecution.{note} It is {given}: raise "
            "it, or use poptorch.ShardedExecution."
        )
    if stages > 1 and options.output_mode == OutputMode.EveryN:
        raise Error("OutputMode.EveryN is not supported when pipelining: use All, Final or Sum.")


def _recomputed(module: nn.Module, observed: marks.ObservedMarks, options: Options) -> Any:
    """The value of `Plan.recompute`."""
    choice = options._Popart.options.get("autoRecomputation", _PIPELINE)
    choice = getattr(choice, "value", choice)
    layers = {name: layer for name, layer in module.named_modules() if name}
    if choice == _NO_RECOMPUTE:
        return None
    if choice == _NORM_ONLY:
        names = [name for name, layer in layers.items() if isinstance(layer, _NORMS)]
        return tuple(map(glob.escape, names))
    if observed.recompute or choice == _PIPELINE:
        return tuple(map(glob.escape, observed.recompute))
    return any(next(layer.parameters(), None) is not None for layer in layers.values()) or None
