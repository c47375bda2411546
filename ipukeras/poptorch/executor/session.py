"""A session is a compiled executor. It turns options into a plan, and a call into steps."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import (
    CompileError,
    Kernels,
    Launch,
    Plan,
    Report,
    ScriptCall,
    Unsplittable,
    disk,
    keeping_memory,
    log,
    rng,
)
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode, ReductionType
from ipukeras.poptorch.executor import loss_scaling
from ipukeras.poptorch.executor.anchors import Anchors, check_period
from ipukeras.poptorch.executor.arguments import Signature
from ipukeras.poptorch.executor.batching import (
    Collector,
    Layout,
    OutputTensor,
    is_expanded,
    narrowed,
    on_device,
)
from ipukeras.poptorch.executor.compilation import Findings, check_forward
from ipukeras.poptorch.executor.device_copy import DeviceCopy
from ipukeras.poptorch.executor.device_optimizer import DeviceOptimizer, Hyperparameters
from ipukeras.poptorch.executor.objective import MarkedLoss, Part
from ipukeras.poptorch.executor.parallel import ParallelRunner, parallel_plan
from ipukeras.poptorch.executor.replica_groups import ReplicaGroups
from ipukeras.poptorch.executor.runner import SerialRunner
from ipukeras.poptorch.executor.timing import Timing
from ipukeras.poptorch.options import Options, session_options

# A call borrows the module's attributes and torch's generator, which threads would fight over.
_one_call_at_a_time = threading.RLock()


def _device() -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    name, launch = os.environ.get("IPUKERAS_POPTORCH_DEVICE") or default, Launch.find()
    if launch and name == "cuda":
        return torch.device("cuda", launch.local_rank)
    return torch.device(name)


def _check_options(options: Options, is_training: bool) -> None:
    session_options.validate(options.toDict())
    mode, period = options.output_mode, options.output_return_period
    check_period("the outputs", mode, period, options.device_iterations)
    if os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
        logger.warning(
            "POPTORCH_EXPORT_PROTO_FILE is ignored: there is no PopART graph to write. For an "
            "ONNX file, use ipukeras.Model(module).export(path, x)."
        )
    processes = options.Distributed.numProcesses
    if is_training and processes > 1:
        has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (has_group and torch.distributed.get_world_size() == processes):
            raise Error(
                f"Training in {processes} processes needs a group of that size: call "
                "torch.distributed.init_process_group first, or options.Distributed.disable()."
            )


class Session:
    """A session checks the model at its first inputs, so a saved executor loads without any."""

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        signature: Signature,
        *,
        is_training: bool,
        modes: Mapping[str, bool],
        groups: ReplicaGroups,
        download: Callable[[], None],
    ) -> None:
        _check_options(options, is_training)
        self.signature = signature
        self.layout = Layout.of(options)
        self.timing = Timing()
        self._options, self._is_training, self._groups = options, is_training, groups.groups
        self._settings = settings = options._Popart.options
        self.weights = DeviceCopy(module, _device(), modes, download, groups.host_rows)
        for name in settings.get("updatableNamedBuffers", ()):
            if name not in self.weights.buffers:
                raise Error(f"updatableNamedBuffers names {name!r}, which is not a model's buffer.")
        self.anchors = Anchors(options, self.weights.tensors, is_training)
        scaling = loss_scaling.Settings.of(settings) if is_training else None
        self._checks_floats = bool(settings.get("enableFloatingPointChecks"))
        self._objective = MarkedLoss(
            module, self.weights, signature, is_training, scaling, self._checks_floats
        )
        training = options.Training
        self._is_mean = training.accumulation_and_replication_reduction_type == ReductionType.Mean
        strategy = (
            training.meanAccumulationAndReplicationReductionStrategy if self._is_mean else None
        )
        processes = options.Distributed.numProcesses if is_training else 1
        divides_loss = strategy == MeanReductionStrategy.PostAndLoss
        divisor = self.layout.replicas * processes if divides_loss else 1
        self._scale = loss_scaling.Scale(scaling, divisor, processes)
        is_offline = options.connection_type == ConnectionType.Never
        self.optimizer = DeviceOptimizer(self.weights, self._scale, self._groups, is_offline)
        self._objective.strides_groups = bool(settings.get("groupNormStridedChannelGrouping"))
        inner = self.optimizer.inner if is_training else None
        self.runner: Any = SerialRunner(module, self._objective, inner, self._plan(), self._scale)
        self._serial_runner = self.runner
        self.runner.is_running_mean = strategy == MeanReductionStrategy.Running
        self.runner.processes = processes
        self.runner.fuses_update = processes == 1
        self._findings: Findings | None = None
        self._has_run = False

    @property
    def rng_state(self) -> list[int]:
        progress = self.runner.progress
        steps_done = progress.batches_trained + progress.batches_inferred
        return [self._serial_runner.device_seed, steps_done]

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._serial_runner.device_seed = state[0]
        counter = "batches_trained" if self._is_training else "batches_inferred"
        setattr(self.runner.progress, counter, state[1])
        if self._is_parallel:
            self._replan(seed=state[0] % 2**63)

    @property
    def _is_parallel(self) -> bool:
        return self.runner is not self._serial_runner

    def _plan(self) -> Plan:
        settings = self._settings
        return Plan(
            precision=None,
            loss_scaling=None,
            stochastic_rounding=bool(settings.get("enableStochasticRounding")),
            replicas=self.layout.replicas,
            device=self.weights.device,
            reduction="mean" if self._is_mean else "sum",
            replica_buffers="broadcast" if self._options.broadcast_buffers else "separate",
            check_finite=self._scale.is_dynamic or self._checks_floats,
            cache_dir=settings.get("cachePath") if settings.get("enableEngineCaching") else None,
        )

    def _replan(self, **changes: Any) -> None:
        self.runner.plan = dataclasses.replace(self.runner.plan, **changes)
        self.runner.refresh()

    def set_optimizer(self, optimizer: torch.optim.Optimizer, settings: Hyperparameters) -> None:
        if self.optimizer.adopt(optimizer, settings):
            self._serial_runner.accumulates_in_half = settings.accumulates_in_half
            if self._is_parallel:
                self.runner.start_again()
            self._replan(clip_norm=settings.clip_norm)
            if settings.accumulates_in_half:
                self._run_on(self._serial_runner)
        elif self._is_parallel:  # it may have brought state
            self.runner.refresh()

    def _run_on(self, runner: Any) -> None:
        old = self.runner
        if runner is old:
            return
        old.close()
        runner.progress = old.progress
        self.runner = runner
        self._replan(clip_norm=old.plan.clip_norm)

    def _go_parallel(self, found: Findings) -> None:
        """Gives replicas and stages their own processes, unless something needs them all here."""
        options, serial = self._options, self._serial_runner
        if serial.processes > 1 or not (plan := parallel_plan(serial.plan, found.stages, options)):
            return
        keeps_buffers_apart = plan.replicas > 1 and not options.broadcast_buffers
        obstacles = {
            "anchored tensors": options.anchored_tensors,
            "automatic loss scaling": self._scale.is_dynamic,
            "grouped weights": self._groups,
            "buffers for each replica": keeps_buffers_apart and self.weights.buffers,
            "16-bit accumulation": serial.accumulates_in_half,
            "inputs that forward changes": any(found.changed_inputs),
            "attributes that forward changes": self._objective.constants,
        }
        if reason := next(filter(obstacles.get, obstacles), None):
            logger.warning("Replicas and stages take turns on one device, because of %s.", reason)
            return
        plan = dataclasses.replace(plan, seed=serial.device_seed % 2**63)
        given = serial.module, serial.objective, serial.optimizer, plan, self._scale, Launch.find()
        self._run_on(ParallelRunner(*given))

    def _for_other_ranks(self, outputs: list[torch.Tensor]) -> Any:
        if not self._is_training:
            return outputs, {}, None
        return outputs, self.weights.tensors, self.optimizer.state_dict()["ipu_state"]

    def _run_on_ranks(self, tensors: list[torch.Tensor], findings: Findings) -> list[torch.Tensor]:
        """Under torchrun, every rank's script goes on from rank 0's results."""
        call = ScriptCall(self._for_other_ranks)
        result = self.runner.lead(lambda: self._steps(tensors, findings), call)
        if not self.runner.is_follower:
            return result
        outputs, weights, state = result
        for name, value in weights.items():
            self.weights.tensors[name].detach().copy_(value)
        if state:
            self.optimizer.write(state)
        return outputs

    def upload(self, buffer_names: list[str] | None = None) -> None:
        """Every replica gets the host's weights, or only the named buffers."""
        self.weights.upload(buffer_names)
        if self._is_parallel:
            self.runner.refresh()
        for copies in self.runner.progress.replica_buffers.values():
            for (name, buffer), copy in zip(self.weights.buffers.items(), copies, strict=True):
                if buffer_names is None or name in buffer_names:
                    copy.copy_(buffer)

    def _parts(self, tensors: list[torch.Tensor]) -> list[Part]:
        replicas, device = self.layout.replicas, self.weights.device
        rows = [
            {name: torch.tensor([of[replica]], device=device) for name, of in self._groups.items()}
            for replica in range(replicas)
        ]
        pieces = self.layout.split(tensors)
        if self.layout.input_group_size > 1:  # one replica's change in place must not reach another
            pieces = [[tensor.clone() for tensor in piece] for piece in pieces]
        return [(piece, rows[index % replicas]) for index, piece in enumerate(pieces)]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with _one_call_at_a_time, self.weights.installed(), torch.inference_mode(False):
            log.logger.addFilter(self._is_logged)
            try:
                yield
            finally:
                log.logger.removeFilter(self._is_logged)

    def _is_logged(self, record: logging.LogRecord) -> bool:
        """The core announces a compilation at the level INFO."""
        return record.levelno != logging.INFO or self._options._show_compilation_progress_bar

    def prepare(self, tensors: list[torch.Tensor]) -> Findings:
        """Makes the compilation's pass, once, and returns what it found."""
        if self._findings is not None:
            return self._findings
        objective, device = self._objective, self.weights.device
        held = [*tensors, *self.weights.tensors.values()]
        widens = Kernels().widens
        if any(tensor.dtype is torch.float16 for tensor in held):
            objective.widens_products = widens(torch.float16, device)
        try:
            with self._on_device():
                part = self._parts(tensors)[0]
                found = check_forward(
                    objective, self.weights, part, self._options, self._is_training
                )
        finally:
            self.weights.upload()
        # Where there are float16 weights, the core sees to the products itself.
        has_half_weights = any(
            isinstance(tensor, nn.Parameter) and tensor.dtype is torch.float16
            for tensor in self.weights.tensors.values()
        )
        needs_widening = found.has_half_products and not has_half_weights
        objective.widens_products = needs_widening and widens(torch.float16, device)
        if self._checks_floats or self.anchors.needs_gradients:
            found.eager_reason = "floating point exceptions or anchored gradients are on"
        if found.eager_reason:
            logger.info("The model stays eager: %s.", found.eager_reason)
        self._replan(recompute=found.recompute, jit_compile=False if found.eager_reason else "auto")
        for owner, name, value in found.overwritten_attributes:  # once, as PopTorch's trace does
            vars(owner)[name].detach().copy_(value)
        is_plain = not (found.eager_reason or any(found.changed_inputs) or objective.copies_saved)
        objective.takes_shortcuts = is_plain and not (self._scale.is_dynamic or self._groups)
        self._findings = found
        return found

    def build(self, tensors: list[torch.Tensor]) -> None:
        """Compiles the step now, if there is a cache to keep it in."""
        if not self.runner.plan.cache_dir or self.prepare(tensors).eager_reason:
            return
        parts = self._parts(tensors)[: self.layout.accumulation * self.layout.replicas]
        try:
            with self._on_device():
                self.runner.compile_now(parts, "training" if self._is_training else "inference")
        except CompileError as error:
            logger.warning(
                "Nothing is cached, and the model stays eager: %s", error.__cause__ or error
            )

    def run(self, tensors: list[torch.Tensor]) -> Any:
        findings = self.prepare(tensors)
        if self.weights.catch_up() and self._is_parallel:
            self.runner.refresh()
        is_first, self._has_run = not self._has_run, True
        if is_first:
            self._go_parallel(findings)
        try:
            with self._profiled(is_first), self._on_device(), keeping_memory(lingers=True):
                outputs = self._run_on_ranks(self._synthetic(tensors), findings)
        finally:
            if self._is_training:
                self.weights.note_training()
        marked = (narrowed(output).as_subclass(OutputTensor) for output in outputs)
        return self._objective.output_nest.build(marked)

    def _steps(self, tensors: list[torch.Tensor], findings: Findings) -> list[torch.Tensor]:
        layout, options = self.layout, self._options
        selection = (options.output_mode, options.output_return_period, layout.replicas)
        size = layout.accumulation * layout.replicas
        parts = self._parts(tensors)
        collectors: list[Any] = []
        is_fed = not self._settings.get("syntheticDataMode")
        self.timing = Timing(len(tensors))
        self.anchors.begin_call()
        for start in range(0, len(parts), size):
            began = time.perf_counter()
            given = parts[start : start + size]
            moved = [(self._sent(piece, findings.changed_inputs), rows) for piece, rows in given]
            arrived = time.perf_counter()
            report = self._step(moved)
            computed = time.perf_counter()
            if any(findings.changed_inputs):
                _copy_back(given, moved, findings.changed_inputs)
            for outputs in report.outputs:
                collectors = collectors or [Collector(*selection) for _ in outputs]
                for collector, output in zip(collectors, outputs, strict=True):
                    collector.add(output)
            if is_fed:
                self.timing.add((began, arrived, computed, time.perf_counter()), size)
        self.timing.outputs = len(collectors)
        self.timing.select(*selection)
        self.anchors.end_call()
        constants = findings.constant_outputs if options.output_mode != OutputMode.Sum else set()
        return [
            collector.result(is_constant=position in constants)
            for position, collector in enumerate(collectors)
        ]

    def _sent(self, tensors: list[torch.Tensor], changed: list[bool]) -> list[torch.Tensor]:
        """Returns contiguous tensors on the device, with copies of those that it overwrites."""
        return [
            on_device(tensor, self.weights.device, copy=is_changed)
            for tensor, is_changed in zip(tensors, changed, strict=True)
        ]

    def _step(self, parts: list[Part]) -> Report:
        if not self._options.anchored_tensors:
            try:
                return self._train(parts) if self._is_training else self.runner.infer(parts)
            except Unsplittable as error:
                logger.warning("Replicas and stages take turns on one device: %s", error)
                self._run_on(self._serial_runner)
                return self._step(parts)
        order = list(range(len(parts)))
        if self.weights.buffers:
            order.sort(key=lambda index: index % self.layout.replicas)  # replicas then take turns
        with self.anchors.around_step(self._scale.loss_scaling * self._scale.factor, order):
            return self._train(parts) if self._is_training else self.runner.infer(parts)

    def _train(self, parts: list[Part]) -> Report:
        try:
            report = self.runner.train(parts)
        except RuntimeError as error:
            if not (self.runner.plan.recompute and "by an inplace operation" in str(error)):
                raise
            logger.warning("Recomputation is off: the model overwrites a recomputed block's input.")
            self._replan(recompute=None)
            report = self.runner.train(parts)
        if not (report.applied or self._scale.is_dynamic):
            raise Error("Floating point exception: the loss or its gradients are not finite.")
        return report

    def _synthetic(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        mode = self._settings.get("syntheticDataMode", 0)
        mode = getattr(mode, "value", mode)
        if not mode:
            return tensors
        make: Any = {1: torch.zeros_like, 2: torch.randn_like, 3: torch.rand_like}[mode]
        with rng.seeded(self._serial_runner.seed(self.rng_state[1]), self.weights.device):
            # Integers may be indices, for which only zero is sure to be valid.
            return [make(t) if t.is_floating_point() else torch.zeros_like(t) for t in tensors]

    @contextlib.contextmanager
    def _profiled(self, is_first: bool) -> Iterator[None]:
        engine = self._settings.get("engineOptions", {})
        if not is_first or engine.get("autoReport.all") != "true":
            yield
            return
        folder = Path(engine.get("autoReport.directory", "."), self._options.model_name)
        folder.mkdir(parents=True, exist_ok=True)
        with torch.profiler.profile() as profile:
            yield
        with disk.replacing(folder / "profile.pop") as draft:
            profile.export_chrome_trace(str(draft))

    def close(self) -> None:
        self.runner.close()
        self.optimizer.release()
        self.weights.close()


def _copy_back(given: list[Part], moved: list[Part], changed: list[bool]) -> None:
    for (originals, _), (copies, _) in zip(given, moved, strict=True):
        for original, copy, is_changed in zip(originals, copies, changed, strict=True):
            if is_changed and not is_expanded(original):
                original.copy_(copy)
