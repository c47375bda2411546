"""This module holds the session that trains."""

import copy
import dataclasses
import warnings

import torch

from ipukeras.compiler_core import LocalRunner
from ipukeras.popart import files
from ipukeras.popart.dataflow import ACCL, ACCUM, GRADIENT, DataFlow, InputShapeInfo, TensorInfo
from ipukeras.popart.errors import did_you_mean, popart_exception
from ipukeras.popart.graph import GraphModule, GraphObjective
from ipukeras.popart.optimizers import Optimizer
from ipukeras.popart.options import DeviceInfo, ReductionType, SessionOptions
from ipukeras.popart.session import Session, Tensors


class TrainingSession(Session):
    """Each device iteration is one update of the weights that `loss` depends on."""

    def __init__(
        self,
        fnModel: files.ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        *,
        userOptions: SessionOptions | None = None,
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, userOptions, training=True)
        program, options = self._program, self._options
        self._loss = loss
        is_float = program.info(loss).torch_type.is_floating_point
        self._differentiated = program.differentiated(loss) if is_float else set()
        self._trained = [name for name in program.initializers if name in self._differentiated]
        if not self._trained:
            raise popart_exception(f"loss={loss!r} has no gradient for any weight of the graph.")
        self._settings = self._checked(optimizer)

        gradients = {name: self._gradient_source(name) for name in dataFlow.anchors}
        fetched = [name for name in dict.fromkeys([loss, *gradients]) if name in program.examples]
        tapped = set(filter(None, gradients.values()))
        self._module = GraphModule(
            program, fetched, tapped, set(self._trained), options.autoRecomputation
        ).to(self._device)
        mean = options.accumulationAndReplicationReductionType == ReductionType.Mean
        plan = self._plan(
            reduction="mean" if mean else "sum",
            recompute=self._module.recomputed,
            loss_scaling=optimizer.loss_scaling,
            stochastic_rounding=bool(options.enableStochasticRounding),
        )
        objective = GraphObjective(self._module, loss)
        self._optimizer = self._make_optimizer()
        self._runner = LocalRunner(self._module, objective, self._optimizer, plan)
        self._runner.rule = optimizer.rule
        self._restore_state()
        for name in dataFlow.anchors:
            self.getInfo(name)

    def getInfo(self, id: str) -> TensorInfo:
        if id not in self._program.examples and (state := self._state().get(id)) is not None:
            return TensorInfo.of(state)
        return super().getInfo(self._gradient_source(id) or id)

    def setRandomSeed(self, seedValue: int) -> None:
        """Fixes dropout and stochastic rounding from here on."""
        self._runner.plan = dataclasses.replace(self._runner.plan, seed=seedValue)
        self._runner.progress.batches_trained = 0
        self._runner.refresh()

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Takes new values, such as a learning rate, and keeps the state."""
        old, new = self._settings, self._checked(optimizer)
        if new.rule is not old.rule or new.specific.keys() != old.specific.keys():
            raise popart_exception(
                "The new optimizer must be of the session's kind, with insertSpecific called for "
                "the same weights. Make a new session for another."
            )
        groups = [
            (group, group | new.group(name))
            for name, group in zip([None, *old.specific], self._optimizer.param_groups, strict=True)
        ]
        if any(
            new.rule.state_names(group) != new.rule.state_names(values) for group, values in groups
        ):
            raise popart_exception(
                "Momentum cannot be turned on or off in a running session; make a new session."
            )
        for group, values in groups:
            if values.get("momentum"):
                for weight in group["params"]:
                    ratio = values["velocity_scaling"] / group["velocity_scaling"]
                    self._optimizer.state[weight][ACCL].mul_(ratio)
            group.update(values)
        self._settings, self._runner.scale.value = new, new.loss_scaling
        self._runner.refresh()

    def _checked(self, optimizer: Optimizer) -> Optimizer:
        if not isinstance(optimizer, Optimizer):
            raise popart_exception(f"optimizer={optimizer!r} must be a popart.SGD or popart.Adam.")
        for name in optimizer.specific.keys() - set(self._trained):
            raise popart_exception(
                f"insertSpecific names {name!r}, which is not a trained weight. "
                f"{did_you_mean(name, self._trained)}"
            )
        return copy.deepcopy(optimizer)

    def _gradient_source(self, name: str) -> str | None:
        """Returns the tensor whose gradient the anchor `name` shows, if it shows one."""
        for prefix, sources in [(GRADIENT, self._differentiated), (ACCUM, self._trained)]:
            if name not in self._program.examples and name.startswith(prefix):
                source = name.removeprefix(prefix)
                self._program.info(source)
                if source not in sources:
                    raise popart_exception(
                        f"There is no {name!r}: training on {self._loss!r} does not make one."
                    )
                return source
        return None

    def _make_optimizer(self) -> torch.optim.Optimizer:
        settings, tensors = self._settings, self._module.tensors()
        ordinary = [tensors[name] for name in self._trained if name not in settings.specific]
        groups = [{"params": ordinary, **settings.group(None)}]
        groups += [
            {"params": [tensors[name]], **settings.group(name)} for name in settings.specific
        ]
        optimizer = settings.make(groups)
        # PopART saves the state even before the first update.
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight] = settings.rule.initial_state(weight.detach(), group)
                if settings.rule.counts_steps:
                    optimizer.state[weight]["step"] = torch.zeros((), dtype=torch.float32)
        return optimizer

    def _state(self) -> Tensors:
        tensors = self._module.tensors()
        return {
            prefix + name: self._optimizer.state[tensors[name]][key]
            for name in self._trained
            for key, prefix in self._settings.prefixes.items()
            if key in self._optimizer.state[tensors[name]]
        }

    def _stored(self) -> Tensors:
        return super()._stored() | self._state()

    def _restore_state(self) -> None:
        saved, self._program.saved_state = self._program.saved_state, {}
        ours = self._state()
        self._assign({name: tensor.numpy() for name, tensor in saved.items() if name in ours})
        different = [name for name in saved.keys() ^ ours.keys() if not name.startswith(ACCUM)]
        if saved and different:
            warnings.warn(
                f"{self._program.label} was saved with other optimizer state than this session "
                f"keeps, such as {min(different)!r}. What does not match starts afresh.",
                stacklevel=3,
            )

    def _iterate(self, parts: list[Tensors], iteration: int) -> list[Tensors]:
        anchors = self.dataFlow.anchors
        state = {name: value.clone() for name, value in self._state().items() if name in anchors}
        report = self._runner.train(parts)
        if not report.applied:
            raise popart_exception(
                f"Device iteration {iteration} has loss {report.loss} and gradient norm "
                f"{report.gradient_norm}, so its update was not applied; the weights are the last "
                "good ones. Check the inputs, or lower the learning rate or lossScaling."
            )
        outputs = [output | state for output in report.outputs]
        replicas = self._axes[2]
        for name in anchors.keys() - outputs[0].keys():
            gradient = GRADIENT + name.removeprefix(ACCUM)
            for number, output in enumerate(outputs):
                earlier = outputs[number - replicas][name] if number >= replicas else 0
                output[name] = earlier + output[gradient]
        return outputs
