"""All that `compile` settles: the optimizer, the objectives, the plan and its runner."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras import optimizers
from ipukeras.compiler_core import (
    HALF_TYPES,
    DynamicLossScale,
    Launch,
    Opaque,
    Plan,
    Report,
    check_stage_names,
    listed,
    make_runner,
    mapped,
    marks,
    meta,
    on_device,
    precision,
    probe,
    replanned,
    require_count,
    say,
    submodules,
    trees,
    with_replicas,
)
from ipukeras.data import Batch, Normaliser
from ipukeras.data.batches import Columns
from ipukeras.data.categories import Categories
from ipukeras.data.distributed_samplers import Share
from ipukeras.data.tokens import Padding
from ipukeras.diagnosis import NonFiniteError, non_finite_error
from ipukeras.engine import keras_modules, language_models, objectives, parameter_groups, survey
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.function_loss import FunctionLoss, name_of
from ipukeras.engine.learning_rate import LearningRate
from ipukeras.engine.owner import Owner
from ipukeras.engine.running_metrics import RunningMetrics
from ipukeras.engine.train_mode import TrainMode
from ipukeras.planner import poptorch_marks
from ipukeras.planner.planner import Planner
from ipukeras.splitting.splitter import Splitter


def _likeliest_device(module: nn.Module) -> torch.device | str:
    """A module that the user has put on a GPU stays on that one."""
    placed = [w.device for w in module.parameters() if w.device.type in ("cuda", "mps")]
    if placed and not Launch.find():
        return placed[0]
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("running on the CPU: there is a GPU, but its driver is too old for this torch")
    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_device(given: Any, module: nn.Module | None = None) -> torch.device:
    try:
        device = torch.device(
            _likeliest_device(module or nn.Module()) if given == "auto" else given
        )
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ValueError(
            f"device={given!r} must be 'auto', 'cpu', 'mps' or a CUDA device. ipukeras runs on "
            "stock PyTorch, and does not drive IPU hardware."
        )
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "mps":
        if not torch.backends.mps.is_available():
            raise ValueError(f"device={given!r}, but torch finds no Apple GPU here.")
        return torch.device("mps", 0)
    if device.index is None and (launch := Launch.find()):
        device = torch.device("cuda", launch.local_rank)
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={given!r}, but {torch.cuda.device_count()} GPUs were found.")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def float_type(module: nn.Module) -> torch.dtype:
    """The type that floating-point data is given. Autocast takes it on to 16 bits."""
    is_double = any(weight.dtype is torch.float64 for weight in module.parameters())
    return torch.float64 if is_double else torch.float32


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, torch.device) or dataclasses.is_dataclass(value):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


class TrainingSetup(Opaque):
    """`arguments` are those of `Model.compile`, by name."""

    def __init__(
        self,
        modes: TrainMode,
        arguments: Mapping[str, Any],
        columns: Columns,
        owner: Owner,
        keeps_types: bool = False,
        rate: LearningRate | None = None,
    ) -> None:
        """With `keeps_types` the weights stay as they are, whatever `precision` says.

        A `rate`, with its optimizer, takes the place of those arguments.
        """
        self._columns, self.owner = columns, owner
        self.modes, self.module, self.arguments = modes, modes.module, dict(arguments)
        self.class_axis = arguments["class_axis"]
        if not isinstance(self.class_axis, int) or self.class_axis == 0:
            raise ValueError(f"class_axis={self.class_axis!r} must be an axis other than 0.")
        self.steps_per_execution = arguments["steps_per_execution"]
        if self.steps_per_execution != "auto":
            require_count("steps_per_execution", self.steps_per_execution)
        plan = self._make_plan()
        plan = dataclasses.replace(plan, precision=None) if keeps_types else plan
        self._make_objectives()
        if keras_modules.is_keras(self.module) and not keeps_types:
            keras_modules.require_trainable(self.module, plan)
        self.rate = rate or self._make_rate()
        self.optimizer: Any = self.rate.optimizer
        self.all_optimizers: Any = self.optimizer  # of the model, of which this may be one
        self._known = self._parameters()
        single = None if isinstance(self.optimizer, optimizers.Optimizers) else self.optimizer
        self.runner = make_runner(self.training, single, plan)
        # Kept buffers of gathered weights would leave holes several times a rank's share.
        self.is_limited = arguments["memory_limit"] is not None or plan.shard is not None
        self.planner = Planner(
            self.training, self.optimizer, self.runner.kernels, plan, arguments["memory_limit"]
        )
        self.progress = self.runner.progress
        self.progress.schedule = self.rate.advance
        if keras_modules.is_keras(self.module):
            self.progress.schedule = keras_modules.constraining(self.module, self.rate.advance)
        # Last, so that a mistake in any argument leaves the weights as they were.
        if not self.runner.is_follower:  # which is sent the weights that it needs
            meta.fill(self.module, on_disk=self.plan.is_divided)
            precision.place(self.module, self.plan)
        for part in (*self.loss_modules, *owner.modules().values()):
            part.to(self.plan.device)
        self._directions: dict[str, bool | None] = {}
        self.settings_after_fit: list[dict[str, Any]] = []  # the optimizer's groups
        self.passes = 0  # over training data, which keys its shuffling
        self._has_read_marks = False
        self._terms: list[str] = []
        self._surveyed: dict[Any, list[nn.Module]] = {}  # the layers then, for each kind of pass
        self._splitters = {
            "training": Splitter(self.training),
            "evaluation": Splitter(self.evaluation),
        }
        self._unmet: dict[str, Any] = {}  # a backup's state of those that no step has asked for yet
        self._newest: tuple[Splitter, Batch] | None = None
        self.scope: Any = None  # of the user's own step, while that runs
        self.own_steps = 0  # calls of the user's own `train_step`

    def _decayed(self, optimizer: torch.optim.Optimizer, given: Any) -> torch.optim.Optimizer:
        if (decay := self.arguments["weight_decay"]) is not None:
            if isinstance(given, torch.optim.Optimizer):
                raise ValueError(
                    "weight_decay is for an optimizer that compile makes. Give the optimizer by "
                    "its name or as a function of the parameters, or set its own weight_decay."
                )
            parameter_groups.apply_weight_decay(optimizer, self.module, decay)
        return optimizer

    def _make_optimizer(self) -> tuple[torch.optim.Optimizer, Any]:
        """With its rate, or a list of its groups' rates."""
        given, rate = self.arguments["optimizer"], self.arguments["learning_rate"]
        optimizer = self._decayed(optimizers.build(given, self._parameters()), given)
        if isinstance(rate, list):
            raise TypeError(f"learning_rate={rate!r} is a list. For several, give a dict by glob.")
        if isinstance(rate, Mapping):
            is_ours = not isinstance(given, torch.optim.Optimizer)
            rate = parameter_groups.rates_by_glob(optimizer, self.module, rate, is_ours)
        return optimizer, rate

    def _make_rate(self) -> LearningRate:
        return LearningRate(*self._make_optimizer())

    def begin_run(self, done: int, length: int | None) -> None:
        """Tells the schedules of a `fit` of `length` steps, of which `done` are behind."""
        has_own_step = self.owner.own("train_step") is not None
        for member in self.members.values():
            start = (self.own_steps if has_own_step else member.progress.updates) - done
            member.rate.span(start, length)
            member.rate.place(member.progress.updates, self.own_steps if has_own_step else None)

    @property
    def members(self) -> "dict[str, TrainingSetup]":
        """The setup of each optimizer, named as by `optimizers.each_of`."""
        return {"": self}

    def member(self, optimizer: Any) -> "TrainingSetup":
        """The setup of the optimizer that a step asks for, by its name or as itself."""
        members = self.members
        for name, member in members.items():
            is_only = optimizer is None and len(members) == 1
            if is_only or optimizer is member.optimizer or optimizer == name:
                return member
        known = "a single one" if "" in members else listed(members)
        raise ValueError(
            f"optimizer={optimizer!r} is none of those that compile was given: {known}. Name one "
            "in self.minimize(function, data, optimizer=name)."
        )

    @property
    def steps(self) -> int:
        """Calls of the training step since `compile`."""
        return self.own_steps if self.owner.own("train_step") else self.progress.batches_trained

    def count_own_step(self) -> None:
        self.own_steps += 1
        for member in self.members.values():
            member.rate.place(member.progress.updates, self.own_steps)

    def close(self) -> None:
        for setup in {self, *self.members.values()}:
            setup.runner.close()

    @property
    def loss_modules(self) -> list[nn.Module]:
        found = dict.fromkeys(e for e in self.training.watched() if isinstance(e, nn.Module))
        return [each for each in found if each is not self.module]

    def _parameters(self) -> list[nn.Parameter]:
        """A loss's own are trained too, unless they are frozen or in eval mode."""
        layers = [layer for loss in self.loss_modules for layer in loss.modules() if layer.training]
        of_losses = [w for layer in layers for w in layer.parameters(False) if w.requires_grad]
        return list(dict.fromkeys([*self.module.parameters(), *of_losses]))

    def adopt_new_layers(self) -> None:
        """Gives the optimizer the parameters that have been added or replaced since `compile`."""
        given, now, groups = (
            self.arguments["optimizer"],
            self._parameters(),
            self.optimizer.param_groups,
        )
        known = {*self._known, *(weight for group in groups for weight in group["params"])}
        if not (new := [weight for weight in now if weight not in known]):
            return
        if not isinstance(given, (torch.optim.Optimizer, Mapping)):
            fresh = self._make_optimizer()[0].param_groups
            if len(fresh) == len(groups):
                for group, twin in zip(groups, fresh, strict=True):
                    group["params"] = twin["params"]
                for weight in self.optimizer.state.keys() - set(now):
                    del self.optimizer.state[weight]
                self._known, new = now, []
        names = {weight: name for name, weight in self.module.named_parameters()}
        if untrained := [names.get(w, "A weight of the loss") for w in new if w.requires_grad]:
            raise ValueError(
                f"{untrained[0]} was added after the optimizer was made, so it would not be "
                "trained. Call compile again, with an optimizer that holds it."
            )
        precision.place(self.module, self.plan)

    def _make_plan(self) -> Plan:
        given = self.arguments
        seed = int(torch.randint(2**62, ())) if given["seed"] is None else given["seed"]
        plan = Plan(
            **{name: given[name] for name in having(Role.PLAN)},
            device=resolve_device(given["device"], self.module),
            seed=seed,
        )
        if plan.precision is None:
            raise ValueError("precision=None is not known. The default is 'float32'.")
        if given["pipeline"] is None:
            plan = dataclasses.replace(plan, pipeline=tuple(marks.marked_stages(self.module)))
        submodules.select(self.module, plan.recompute)
        if isinstance(plan.pipeline, tuple):
            check_stage_names(self.module, plan.pipeline)
        is_on_disk = any(map(mapped.is_mapped, self.module.parameters()))  # since `load_weights`
        return with_replicas(plan, given["replicas"], meta.is_meta(self.module) or is_on_disk)

    def read_marks(self, batch: Batch, objective: objectives.Scoring) -> None:
        """PopTorch's marks inside `forward` stand for `pipeline` and `recompute`, if not given."""
        is_open = [name for name in ("pipeline", "recompute") if self.arguments[name] is None]
        if is_open and not self._has_read_marks and poptorch_marks.may_have_marks(self.module):
            found = poptorch_marks.observe(objective, self.plan, batch)
            plan = dataclasses.replace(self.planner.requested, **{n: found[n] for n in is_open})
            self.planner.requested = with_replicas(plan, self.arguments["replicas"])
        self._has_read_marks = True

    def lead(self, call: Callable[[], Any], shared: Callable[[Any], Any], data: Any = None) -> Any:
        """Makes one call of `Model`'s that runs steps, as `Runner.lead` describes."""
        runner = self.runner
        try:
            return runner.lead(call, shared, data)
        finally:
            if self.runner is not runner:  # PopTorch's marks have asked for a grid meanwhile
                self.runner.give_back_threads()

    def _make_objectives(self) -> None:
        given, module = self.arguments, self.module
        heads = objectives.build_heads(
            module, given["loss"], given["loss_weights"], self.class_axis
        )
        self.metrics = objectives.build_metrics(given["metrics"], heads, self.class_axis)
        self._training_metrics = [
            each for each in self.metrics if not getattr(each.metric, "validation_only", False)
        ]
        owns_loss = given["loss"] is None
        loss = owns_loss, self.owner.own("compute_loss")
        self.training = objectives.Scoring(module, heads, self._training_metrics, *loss)
        self.evaluation = objectives.Scoring(module, heads, self.metrics, *loss)
        self.prediction = objectives.Prediction(module)

    @property
    def plan(self) -> Plan:
        return self.runner.plan

    @property
    def seed(self) -> int:
        return self.plan.seed or 0

    def normaliser(self, class_weight: Mapping[int, float] | None = None) -> Normaliser:
        has_several = self.training.heads[0].key is not None
        dtype = float_type(self.module)
        if (
            self.plan.precision is None
        ):  # there is no autocast, so a 16-bit module needs its own type
            types = {each.dtype for each in self.module.parameters() if each.is_floating_point()}
            dtype = types.pop() if len(types) == 1 else dtype
        is_published = language_models.as_published(self.module) is not None
        loss = self.training.heads[0].loss
        is_own = self.training.owns_loss and is_published
        takes_classes = is_own or (loss.is_builtin and (loss.takes_logits or loss.is_binary))
        categories = Categories(
            self._columns, takes_classes, language_models.class_names(self.module)
        )
        padding = Padding(language_models.pad_id(self.module), is_published)
        reading = self.class_axis, self._columns, categories, padding
        return Normaliser(dtype, has_several, class_weight, *reading)

    def running_metrics(self, is_training: bool) -> RunningMetrics:
        if is_training:
            return RunningMetrics(
                self.training, self._training_metrics, is_training, self._directions
            )
        return RunningMetrics(self.evaluation, self.metrics, is_training, self._directions)

    def meet(self, batch: Batch, objective: objectives.Prediction) -> None:
        """Settles what only a batch can tell of the module. Call it before the first step."""

        def forward() -> None:
            rows = trees.take_rows(batch, 0, min(batch.rows, 2))
            objective.forward(on_device(rows, self.plan.device))

        meta.require_filled(self.module)
        if probe.is_lazy(self.module):
            self._materialise(forward)
        layers, is_function = list(self.module.modules()), isinstance(objective, FunctionLoss)
        is_scored = objective is not self.prediction and not is_function
        if self._surveyed.get(key := objective.name or is_scored) == layers:
            return
        scorers = (self.evaluation, self.training) if is_scored else (objective, None)
        if survey.settle(self.runner, self.modes, batch, *scorers) or is_function:
            self._surveyed[key] = layers

    def _materialise(self, forward: Callable[[], None]) -> None:
        if self.plan.weight_dtype in HALF_TYPES:  # the pass has no autocast
            precision.place(self.module, dataclasses.replace(self.plan, precision="float32"))
        frozen = list(filter(precision.is_frozen_half, self.module.parameters()))
        with precision.WidenedWeights(frozen if self.plan.precision else []):
            probe.materialise(self.module, forward)
        precision.place(self.module, self.plan)

    def objective_of(self, function: Callable[[Any], Any]) -> objectives.Scoring:
        if (name := name_of(function)) not in self._splitters:
            splitter = Splitter(FunctionLoss(self.owner.model, function, name))
            self._splitters[name] = splitter
            if name in self._unmet:
                splitter.load_state_dict(self._unmet.pop(name))
        objective = self._splitters[name].objective
        assert isinstance(objective, FunctionLoss)
        objective.function = function
        return objective

    def follow_changes(self) -> None:
        """Of the user's: a rate that was assigned, and 16-bit weights that were unfrozen."""
        self.rate.follow_assignment()
        weights = self.module.parameters() if self.plan.weight_dtype is torch.float32 else ()
        if any(weight.dtype in HALF_TYPES and weight.requires_grad for weight in weights):
            precision.place(self.module, self.plan)

    def prepare_own_step(self, batch: Batch) -> None:
        """The step may reach the given loss and metrics, which must know what the outputs are."""
        self.follow_changes()
        meta.require_filled(self.module)
        has_scores = self.arguments["loss"] is not None or self.metrics
        if has_scores and not probe.is_lazy(self.module):
            self.meet(batch, self.training)

    def prepare(self, batch: Batch, objective: objectives.Scoring) -> None:
        """Settles what depends on the data. Call it whenever the user's code may have run."""
        self.follow_changes()
        self.meet(batch, objective)
        if not any(w.requires_grad for g in self.optimizer.param_groups for w in g["params"]):
            raise ValueError("No parameter is trainable. Call model.unfreeze() on some of them.")
        if objective.owner is not None and not self._splitter(objective).has_run:
            survey.require_held(self.runner, objective, batch, self.all_optimizers)
        if objective is self.training:
            self._terms = list(objective.denominators(objective.beside_module(batch)))
        self.read_marks(batch, objective)
        self.planner.objective = objective
        self.runner = replanned(self.runner, self.planner.settle(batch))
        self.runner.refresh()
        self._warn_of_idle_replicas(batch)

    def _warn_of_idle_replicas(self, batch: Batch) -> None:
        plan, size = self.plan, self.plan.micro_batch_size
        if size and not self.progress.batches_trained and batch.rows <= size * (plan.replicas - 1):
            say(
                f"micro_batch_size={size} leaves some of the {plan.replicas} replicas idle in a "
                f"batch of {batch.rows} rows; lower it, or raise batch_size"
            )

    def _splitter(self, objective: objectives.Scoring) -> Splitter:
        return self._splitters[objective.name or "training"]

    def doubt_reductions(self) -> None:
        """The user may have changed what the losses do."""
        for setup in self.members.values():
            for splitter in setup._splitters.values():
                splitter.is_due = True

    def update(self, batch: Batch, objective: objectives.Scoring) -> tuple[Report, list[Batch]]:
        """The report, and the parts of the batch that its outputs belong to."""
        if self.planner.is_outgrown(batch):
            self.prepare(batch, objective)  # which may replace the runner
        self._newest = self._splitter(objective), batch
        return self._newest[0].train(self.runner, batch)

    def update_in_lockstep(self, own: Batch, share: Share) -> tuple[Report, list[Batch]] | None:
        """As `update`, from every rank's own batch. None asks for the whole."""
        splitter = self._splitter(self.training)
        if self.plan.stages > 1:  # by marks inside `forward`
            share.source.read_for_all()
            return None
        done = splitter.train_in_lockstep(self.runner, own, share)
        self._newest = splitter, share.whole() if done and not done[0].applied else own
        return done

    def score(self, batch: Batch, kind: str) -> tuple[Report, list[Batch]]:
        """As `update`, for evaluation."""
        return self._splitters["evaluation"].infer(self.runner, batch, kind)

    def newest(self) -> tuple[objectives.Scoring, Batch] | None:
        """The objective and the batch of the newest `update`."""
        return self._newest and (self._newest[0].objective, self._newest[1])

    def gradients(self, batch: Batch | None = None) -> dict[str, Tensor]:
        """Of the newest objective, by default on its batch. Nothing is changed."""
        assert self._newest is not None
        return self._newest[0].gradients(self.runner, batch or self._newest[1])

    def forget_batches(self) -> None:
        for setup in self.members.values():
            setup._newest = None

    def refusal(
        self, report: Report, batch: Batch, place: str, locate: Callable[[int], int | None]
    ) -> NonFiniteError | None:
        """The error for an update that was not applied, or None if it counts as a skip."""
        scale = self.runner.scale
        if isinstance(scale, DynamicLossScale):
            if not scale.is_exhausted:
                return None
            return non_finite_error(place, report, batch, locate, scale.skipped_in_a_row)
        # A compiled step cannot raise, so an eager pass gets the chance to name a bad label.
        self.gradients()
        return non_finite_error(place, report, batch, locate)

    def options(self) -> dict[str, Any]:
        """The arguments of `compile` as plain data, with names in place of objects."""
        return {name: _plain(value) for name, value in self.arguments.items()}

    def scale_logs(self) -> dict[str, Any]:
        scale = self.runner.scale
        if isinstance(scale, DynamicLossScale):
            return {"loss_scale": scale.value, "skipped_updates": scale.skipped}
        return {} if scale.value == 1 else {"loss_scale": scale.value}

    def higher_is_better(self, name: str) -> bool | None:
        name = name.removeprefix("val_")
        for each in self.metrics:
            if each.name == name:
                return each.metric.higher_is_better
        if name == "loss" or name.endswith("_loss") or name in self._terms:
            return False
        return self._directions.get(name)

    def state_dict(self) -> dict[str, Any]:
        """The run's state besides the module's and the optimizer's, as plain data."""
        return {
            "seed": self.seed,
            "updates": self.progress.updates,
            "passes": self.passes,
            "learning_rate": self.rate.state_dict(),
            "planner": self.planner.state_dict(),
            "runner": self.runner.state_dict(),
            "own_steps": self.own_steps,
            "splitters": self._unmet | {n: s.state_dict() for n, s in self._splitters.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any], exact: bool = True) -> None:
        """Without `exact`, tiers and kernels are chosen afresh."""
        self.progress.updates, self.passes = state["updates"], state["passes"]
        self.planner.requested = dataclasses.replace(self.planner.requested, seed=state["seed"])
        self.runner.plan = dataclasses.replace(self.plan, seed=state["seed"])
        self.rate.load_state_dict(state["learning_rate"])
        self.own_steps = state["own_steps"]
        if exact:
            self.planner.load_state_dict(state["planner"])
            self._unmet = dict(state["splitters"])
            for name in self._splitters.keys() & self._unmet.keys():
                self._splitters[name].load_state_dict(self._unmet.pop(name))
        self.runner.load_state_dict(state["runner"], exact)
