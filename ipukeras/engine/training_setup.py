"""All that `compile` chooses: the objectives, the plan, and a trainer for each optimizer."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ipukeras import integrations, optimizers
from ipukeras.compiler_core import (
    HALF_TYPES,
    NO_CONTEXT,
    Opaque,
    Plan,
    Runner,
    as_number,
    check_stage_names,
    keeping_memory,
    listed,
    mapped,
    marks,
    meta,
    precision,
    quantised,
    require_count,
    rng,
    submodules,
    with_replicas,
)
from ipukeras.data.batches import Batch, Columns
from ipukeras.engine import parameter_groups
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.devices import resolve_device
from ipukeras.engine.learning_rate import LearningRates
from ipukeras.engine.running_metrics import RunningMetrics
from ipukeras.engine.survey import Survey
from ipukeras.engine.train_mode import TrainMode
from ipukeras.engine.trainer import Trainer
from ipukeras.scoring import heads
from ipukeras.scoring.function_loss import FunctionLoss
from ipukeras.scoring.objectives import Prediction, Scoring

_SMALL_INPUT = 2**14  # numbers, for which tuning the allocator takes longer than it saves


def _plain(value: Any) -> Any:
    value = as_number(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, torch.device) or dataclasses.is_dataclass(value):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def _make_plan(module: nn.Module, given: Mapping[str, Any]) -> Plan:
    seed = rng.drawn_seed() if given["seed"] is None else given["seed"]
    plan = Plan(
        **{name: given[name] for name in having(Role.PLAN)},
        device=resolve_device(given["device"], module),
        seed=seed,
    )
    if plan.precision is None:
        raise ValueError("precision=None is not known. The default is 'float32'.")
    if given["pipeline"] is None:
        plan = dataclasses.replace(plan, pipeline=tuple(marks.marked_stages(module)))
    if (plan.stages > 1 or plan.shard == "weights") and quantised.are_in(module):
        option = "pipeline" if plan.stages > 1 else "shard='weights'"
        raise ValueError(
            f"{option} cannot divide quantised weights among processes. Use replicas alone, or "
            "recompute, micro_batch_size or memory_limit, or load the base unquantised."
        )
    submodules.select(module, plan.recompute)
    if isinstance(plan.pipeline, tuple):
        check_stage_names(module, plan.pipeline)
    is_on_disk = any(map(mapped.is_mapped, module.parameters()))  # since `load_weights`
    return with_replicas(plan, given["replicas"], meta.is_meta(module) or is_on_disk)


class TrainingSetup(Opaque):
    """`arguments` are those of `Model.compile`, by name.

    `trainers` make the updates, and are named as by `optimizers.each_of`. `main` evaluates and
    predicts. With a single optimizer it is the only trainer.
    """

    def __init__(
        self,
        modes: TrainMode,
        arguments: Mapping[str, Any],
        columns: Columns,
        processor: Any,
        keeps_types: bool = False,
    ) -> None:
        """With `keeps_types` the weights stay as they are, whatever `precision` says."""
        self.columns, self.parts, self.owner = columns, modes.parts, modes.parts.owner
        self.modes, self.module, self.arguments = modes, modes.module, dict(arguments)
        self.processor, self.class_axis = processor, arguments["class_axis"]
        if not isinstance(self.class_axis, int) or self.class_axis == 0:
            raise ValueError(f"class_axis={self.class_axis!r} must be an axis other than 0.")
        inner = integrations.inner_adapter(self.module)
        if self.class_axis == 1 and inner.has_stock_forward and inner.has_classes_last:
            self.class_axis = -1
        self.steps_per_execution = arguments["steps_per_execution"]
        if self.steps_per_execution != "auto":
            require_count("steps_per_execution", self.steps_per_execution)
        plan = _make_plan(self.module, arguments)
        if keeps_types:
            plan = dataclasses.replace(plan, precision=None)
        else:
            integrations.adapter_for(self.module).require_trainable(plan)
        self._make_objectives()
        self._make_trainers(plan)
        self._known_weights = self._weights()
        # Kept buffers of gathered weights would leave holes several times a rank's share.
        self.is_limited = arguments["memory_limit"] is not None or plan.shard is not None
        # Last, so that a mistake in any argument leaves the weights as they were.
        if not self.runner.is_follower:  # which is sent the weights that it needs
            meta.fill(self.module, on_disk=plan.is_divided)
            precision.place(self.module, plan)
        if not keeps_types:
            self.parts.compiled(self.optimizer, self._loss_modules(), arguments["loss"])
            objects = (getattr(each.metric, "metric", None) for each in self.metrics)
            self.parts.metrics = [each for each in objects if isinstance(each, nn.Module)]
        for part in list(self.parts.modules().values())[1:]:
            part.to(plan.device)
        self.functions: dict[tuple[Trainer, str], FunctionLoss] = {}  # those of `minimize`
        self.inspected: dict[Prediction, Any] = {}  # what each objective's facts were found for
        self.stateful_layers: list[nn.Module] = []  # beside the module
        self.has_checked_logits = False  # of training, for the sake of an evaluation
        self.loss_terms: list[str] = []
        self.settings_after_fit: list[dict[str, Any]] = []  # the optimizer's groups
        self.passes = 0  # over training data, which keys its shuffling
        self.scope: Any = None  # of the user's own step, while that runs
        self.custom_steps = 0  # calls of the user's own `train_step`
        self._directions: dict[str, bool | None] = {}
        self._survey: Survey | None = None

    def _make_objectives(self) -> None:
        given, module, axis = self.arguments, self.module, self.class_axis
        losses = heads.build_heads(module, given["loss"], given["loss_weights"], axis)
        built = heads.build_metrics(given["metrics"], losses, axis, not self.owner.overridden)
        self.text_metrics = {
            each.name: each.metric
            for each in built
            if isinstance(each.metric, integrations.TextScore)
        }
        self.metrics = [each for each in built if each.name not in self.text_metrics]
        self.metric_names = [each.name for each in built]
        self.generation = {} if given["generation"] is None else given["generation"]
        if self.text_metrics or given["generation"] is not None:
            integrations.require_generation(module, integrations.main_part(module), self.generation)
        if self.text_metrics and self.processor is None:
            raise ValueError(
                f"{listed(self.text_metrics)} is scored on text, which takes a tokenizer. Make the "
                "model as Model(module, processor=tokenizer)."
            )
        self._training_metrics = [
            each for each in self.metrics if not getattr(each.metric, "validation_only", False)
        ]
        owns_loss, compute_loss = given["loss"] is None, self.owner.own("compute_loss")
        self.training, self.evaluation = (
            Scoring(module, losses, measured, owns_loss, compute_loss, trains, axis)
            for measured, trains in ((self._training_metrics, True), (self.metrics, False))
        )
        self.prediction = Prediction(module)

    def _make_trainers(self, plan: Plan) -> None:
        if isinstance(self.arguments["optimizer"], Mapping) and not self.owner.own("train_step"):
            raise ValueError(
                "optimizer is a dict, but the built-in step has one loss for one optimizer. "
                "Override train_step, or give one optimizer with several groups of parameters."
            )
        self.rate = parameter_groups.make_rate(self.module, self._weights(), self.arguments)
        self.optimizer: Any = self.rate.optimizer
        limit = self.arguments["memory_limit"]
        self.main = Trainer(self.training, self.rate, plan, limit)
        self.trainers = {"": self.main}
        if isinstance(self.rate, LearningRates):
            self.arguments["learning_rate"], self.trainers = self.rate.given, {}
            for number, (name, rate) in enumerate(self.rate.each.items()):
                own_plan = dataclasses.replace(plan, seed=rng.mix(plan.seed or 0, number))
                self.trainers[name] = Trainer(self.training, rate, own_plan, limit)

    @property
    def runner(self) -> Runner:
        return self.main.runner

    @property
    def plan(self) -> Plan:
        return self.main.runner.plan

    @property
    def seed(self) -> int:
        return self.plan.seed or 0

    def adopt_processor(self, processor: Any) -> None:
        self.processor, self._survey = processor, None  # whose normaliser has the earlier one

    def survey(self) -> Survey:
        """Returns the same object as last time, unless the layers have changed since."""
        parts = list(self.parts.modules().values())
        if self._survey is None or not self._survey.holds(parts):
            self._survey = Survey(parts)
        return self._survey

    def memory_for(self, batch: Batch, survey: Survey) -> contextlib.AbstractContextManager[None]:
        """Spans a call that has this batch alone, and is likely to be one of many."""
        x = batch.x
        is_small = type(x) is torch.Tensor and x.numel() < _SMALL_INPUT and survey.is_chain
        if is_small and not self.is_limited:
            return NO_CONTEXT
        return keeping_memory(self.is_limited, lingers=self.plan.device.type == "cpu")

    def trainer_of(self, optimizer: Any) -> Trainer:
        """Returns the trainer of the optimizer that a step asks for, by its name or as itself."""
        for name, trainer in self.trainers.items():
            is_only = optimizer is None and len(self.trainers) == 1
            if is_only or optimizer is trainer.optimizer or optimizer == name:
                return trainer
        known = "a single one" if "" in self.trainers else listed(self.trainers)
        raise ValueError(
            f"optimizer={optimizer!r} is none of those that compile was given: {known}. Name one "
            "in self.minimize(function, data, optimizer=name)."
        )

    def close(self) -> None:
        for trainer in {self.main, *self.trainers.values()}:
            trainer.runner.close()

    def _loss_modules(self) -> list[nn.Module]:
        held = (each for head in self.training.heads for each in vars(head.loss).values())
        found = dict.fromkeys(each for each in held if isinstance(each, nn.Module))
        return [each for each in found if each is not self.module]

    def _weights(self) -> list[nn.Parameter]:
        """A loss's own are trained too, unless they are frozen or in eval mode."""
        layers = [each for loss in self._loss_modules() for each in loss.modules() if each.training]
        of_losses = [w for layer in layers for w in layer.parameters(False) if w.requires_grad]
        return list(dict.fromkeys([*self.module.parameters(), *of_losses]))

    def adopt_new_layers(self) -> None:
        """Gives the optimizer the parameters that have been added or replaced since `compile`."""
        weights, groups = self._weights(), self.optimizer.param_groups
        known = {*self._known_weights, *(weight for group in groups for weight in group["params"])}
        if not (new := [weight for weight in weights if weight not in known]):
            return
        if not isinstance(self.arguments["optimizer"], (torch.optim.Optimizer, Mapping)):
            fresh, _ = parameter_groups.make_optimizer(self.module, weights, self.arguments)
            if len(fresh.param_groups) == len(groups):
                for group, twin in zip(groups, fresh.param_groups, strict=True):
                    group["params"] = twin["params"]
                for weight in self.optimizer.state.keys() - set(weights):
                    del self.optimizer.state[weight]
                self._known_weights, new = weights, []
        names = {weight: name for name, weight in self.module.named_parameters()}
        if untrained := [names.get(w, "A weight of the loss") for w in new if w.requires_grad]:
            raise ValueError(
                f"{untrained[0]} was added after the optimizer was made, so it would not be "
                "trained. Call compile again, with an optimizer that holds it."
            )
        precision.place(self.module, self.plan)

    def follow_changes(self) -> None:
        """Takes in an assigned rate, the parts' modes, and 16-bit weights that were unfrozen."""
        self.rate.follow_assignment()
        self.stateful_layers = self.parts.stateful_layers()
        weights = self.module.parameters() if self.plan.weight_dtype is torch.float32 else ()
        if any(weight.dtype in HALF_TYPES and weight.requires_grad for weight in weights):
            precision.place(self.module, self.plan)

    def running_metrics(self, is_training: bool, batches: int | None = None) -> RunningMetrics:
        if is_training:
            return RunningMetrics(self.training, self._training_metrics, self._directions, batches)
        return RunningMetrics(self.evaluation, self.metrics, self._directions, batches)

    def options(self) -> dict[str, Any]:
        """Returns the arguments of `compile` as plain data, with names in place of objects."""
        return {name: _plain(value) for name, value in self.arguments.items()}

    def scale_logs(self) -> dict[str, Any]:
        """Returns each optimizer's loss scale, and the updates that all of them have skipped."""
        each = {name: trainer.scale_logs() for name, trainer in self.trainers.items()}
        if "" in each:
            return each[""]
        logs = {f"{name}_loss_scale": found["loss_scale"] for name, found in each.items() if found}
        skips = [found["skipped_updates"] for found in each.values() if "skipped_updates" in found]
        return logs | ({"skipped_updates": sum(skips)} if skips else {})

    def higher_is_better(self, name: str) -> bool | None:
        name = name.removeprefix("val_")
        if name in self.text_metrics:
            return self.text_metrics[name].higher_is_better
        for each in self.metrics:
            if each.name == name:
                return each.metric.higher_is_better
        if name == "loss" or name.endswith("_loss") or name in self.loss_terms:
            return False
        return self._directions.get(name)

    def state_dict(self) -> dict[str, Any]:
        """Returns the run's state besides the module's and the optimizer's, as plain data."""
        state = {**self.main.state_dict(), "passes": self.passes, "own_steps": self.custom_steps}
        if isinstance(self.optimizer, optimizers.Optimizers):
            state["members"] = {name: each.state_dict() for name, each in self.trainers.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any], exact: bool = True) -> None:
        """Without `exact`, tiers and kernels are chosen afresh."""
        self.passes, self.custom_steps = state["passes"], state["own_steps"]
        self.main.load_state_dict(state, exact)
        for name, saved in state.get("members", {}).items():
            self.trainers[name].load_state_dict(saved, exact)
