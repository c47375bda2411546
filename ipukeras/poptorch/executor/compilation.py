"""One forward pass stands for compilation. It runs on the device's copy, and checks the model."""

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
from ipukeras.poptorch.forward.forward_pass import ForwardPass
from ipukeras.poptorch.forward.observers import CompilationObserver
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
    """The compilation's pass learns these facts about `forward`."""

    eager_reason: str | None
    recompute: Any
    has_half_products: bool
    changed_inputs: list[bool]  # in place
    constant_outputs: set[int]  # by position
    stages: tuple[str, ...]
    overwritten_attributes: list[tuple[nn.Module, str, torch.Tensor]]  # with their new values


def check_forward(
    objective: MarkedLoss, weights: DeviceCopy, part: Part, options: Options, is_training: bool
) -> Findings:
    """Makes the pass. Install the device's attributes first, and upload the weights afterwards."""
    module, strategy = objective.module, options._execution_strategy
    is_pipelined = isinstance(strategy, PipelinedExecution)
    placement, observer = Placement(strategy), CompilationObserver(weights.device)
    entries = weights.entries()
    before = _attributes(weights)
    values = {at: v.clone() if isinstance(v, torch.Tensor) else v for at, v in before.items()}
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
            results.append(objective.forward((inputs, part[1]), [observer], placement))

    try:
        with rng.seeded(0, weights.device):
            observed = marks.observe_marks(module, forward, is_pipelined)
    finally:
        objective.close_counter()
    forward_pass, outputs = results[0]
    _check_tables(entries, weights.entries())
    if is_training:
        _check_loss(forward_pass, outputs)
        if objective.counter and not objective.counter.tracked:
            raise Error("Automatic loss scaling needs float16 gradients, and the model has none.")
    forward_pass.finish()
    if is_pipelined:
        _check_pipeline(placement.stage_count, options, is_training)

    after = _attributes(weights)
    changes = [at for at in before | after if _has_changed(values.get(at, ABSENT), after.get(at))]
    objective.constants = [
        (vars(owner), name, values.get((owner, name), ABSENT)) for owner, name in changes
    ]
    objective.copies_saved = any(tensor_version(tensor) != version for tensor, version in saved)
    changed_inputs = [tensor_version(t) != v for t, v in zip(inputs, versions, strict=True)]
    reason = forward_pass.eager_reason
    if changes:
        reason = f"forward changes the attribute {changes[0][1]}"
    if objective.output_nest.holds_objects():
        reason = "forward returns objects that may hide tensors"
    if any(changed_inputs) and weights.device.type != "cpu":
        reason = "forward changes its inputs"
    # A second run would repeat such changes, or start from what they left.
    has_effects = changes or any(changed_inputs) or objective.copies_saved
    return Findings(
        reason,
        _recomputed(module, observed, options) if is_training and not has_effects else None,
        observer.has_half_products,
        changed_inputs,
        {position for position, output in enumerate(outputs) if observer.is_constant(output)},
        observed.stages,
        [(*at, after[at].clone()) for at in changes if after.get(at) is before.get(at)],
    )


def _check_loss(forward_pass: ForwardPass, outputs: list[torch.Tensor]) -> None:
    forward_pass.loss()
    altered = forward_pass.altered_losses(outputs)
    if any(origin.has_other_term and origin.tensor.requires_grad for origin in altered):
        raise Error(
            "The model returns its loss combined with another term, which would not be trained "
            "on. Pass the result to poptorch.identity_loss, or detach that term."
        )
    if altered:
        logger.warning(
            "The model returns the result of arithmetic on its loss, but trains on the loss "
            "as it was before. To train on the result, pass it to poptorch.identity_loss."
        )


def _attributes(weights: DeviceCopy) -> dict[tuple[nn.Module, str], Any]:
    """Returns what the device's submodules hold now, by owner and name."""
    return {(owner, name): held[name] for owner, held in weights.attributes for name in held}


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.layout is not torch.strided or first.shape != second.shape:
        return first.shape == second.shape
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _has_changed(before: Any, now: Any) -> bool:
    if isinstance(before, torch.Tensor):
        return not (isinstance(now, torch.Tensor) and _equal(now, before))
    if isinstance(before, int | float):
        return now is not before and (isinstance(now, torch.Tensor) or now != before)
    return (before is None or before is ABSENT) and bool(tensors_in(now))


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
    """Returns the value of `Plan.recompute`."""
    choice = options._Popart.options.get("autoRecomputation", _PIPELINE)
    choice = getattr(choice, "value", choice)
    if choice == _NO_RECOMPUTE:
        return None
    if choice == _NORM_ONLY:
        names = [name for name, sub in module.named_modules() if name and isinstance(sub, _NORMS)]
        return tuple(map(glob.escape, names))
    if observed.recompute or choice == _PIPELINE:
        return tuple(map(glob.escape, observed.recompute))
    has_weights = any(list(layer.parameters()) for layer in module.children())
    return True if has_weights else None
