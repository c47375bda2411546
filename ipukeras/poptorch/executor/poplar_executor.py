"""`PoplarExecutor` holds a module with its options, and opens and closes its session."""

import collections
import datetime
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ipukeras.compiler_core import PathLike
from ipukeras.poptorch import optim
from ipukeras.poptorch._errors import Error, require, require_type
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode
from ipukeras.poptorch.executor import device_optimizer
from ipukeras.poptorch.executor.arguments import Signature
from ipukeras.poptorch.executor.batching import Layout
from ipukeras.poptorch.executor.replica_groups import LentMethod, ReplicaGroups
from ipukeras.poptorch.executor.session import Session
from ipukeras.poptorch.options import Options
from ipukeras.poptorch.saving import archive

Latency = tuple[float, float, float]

_pre_compile_hooks: dict[int, Callable[[], Any]] = collections.OrderedDict()
_post_compile_hooks: dict[int, Callable[[], Any]] = collections.OrderedDict()
_being_trained: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def _register(
    hooks: dict[int, Callable[[], Any]], hook: Callable[[], Any], what: str
) -> RemovableHandle:
    if not callable(hook):
        raise Error(f"{what} hook must be callable, got {hook!r}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Calls `hook()` before each compilation, until the handle's `remove()`."""
    return _register(_pre_compile_hooks, hook, "Pre-compile")


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Calls `hook()` after each compilation, until the handle's `remove()`."""
    return _register(_post_compile_hooks, hook, "Post-compile")


def _resolved(given: Options | None, is_training: bool) -> Options:
    """Returns a private copy of the options, with their defaults filled in."""
    options = Options() if given is None else require_type("options", given, Options).clone()
    Layout.of(options)
    if not is_training and options.Training.gradient_accumulation != 1:
        raise Error(
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its "
            "default value (1) when running a poptorch.inferenceModel(). Use "
            "poptorch.Options().deviceIterations to process a sufficient number of batches each "
            "run for pipelined execution instead."
        )
    if options.defaultOutputMode():
        options.outputMode(OutputMode.Final if is_training else OutputMode.All)
    if not options.exists("model_name"):
        options.modelName("training" if is_training else "inference")
    options._freeze()
    return options


class PoplarExecutor:
    """`trainingModel` and `inferenceModel` make one. Attributes that it lacks are the module's."""

    _executable: Session | None = None

    def __init__(
        self,
        model: nn.Module,
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
        user_model: nn.Module | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")
        self._module = model
        self._user_model = model if user_model is None else user_model
        self._training = training
        self._modes = {"": model.training}  # the submodules' flags are read at compilation
        self._model_was_read = False  # through the property `model`
        self._options = _resolved(options, training)
        self._was_destroyed = self._is_attached = self._is_wrapped = False
        self._compilation_time = datetime.timedelta()
        seed = self._options.random_seed if self._options.exists("random_seed") else None
        self._rng_state = [torch.initial_seed() if seed is None else seed, 0]
        self._optimizer = optimizer
        if training:
            if optimizer is None:
                self._optimizer = optimizer = optim.SGD(model.parameters(), lr=0.01)
            device_optimizer.read(optimizer)
            is_relaxed = self._options._relax_optimizer_checks
            self._check_attributes = device_optimizer.AttributeCheck(optimizer, is_relaxed)
            self.setOptimizer(optimizer)
            self._wrap()
        self._groups = ReplicaGroups(model, self._options.replication_factor)
        if options is not None:
            options._freeze()

    def _wrap(self) -> None:
        if self._training and not self._is_wrapped:
            if id(self._user_model) in _being_trained:
                raise RuntimeError(
                    "Model has already been wrapped in 'poptorch.trainingModel'. Call "
                    "model.destroy() on the model to unwrap before wrapping again."
                )
            _being_trained[id(self._user_model)] = self._user_model
            self._is_wrapped = True
            if not getattr(self._user_model, "destroy", None):
                vars(self._user_model)["destroy"] = LentMethod(self.destroy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_user_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.model if name in ("train", "eval") else self._user_model, name)
        if self._executable is None and isinstance(value, nn.Parameter | nn.Module):
            self._groups.lend()
        return value

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the trained weights, and compiles at its first call."""
        self.copyWeightsToHostIfNeeded()
        idle = {"_executable": None, "_is_attached": False, "_is_wrapped": False}
        return vars(self) | idle | {"_rng_state": self.rng_state}

    def __repr__(self) -> str:
        return repr(self._user_model)

    @property
    def model(self) -> nn.Module:
        self._model_was_read = True
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` on every micro-batch. In training, it also makes the updates."""
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to run a model on an offline device (ConnectionType.Never): use "
            "model.compile(inputs) instead of model(inputs).",
        )
        session = self._executable or self._compile(args, kwargs)
        tensors = self._tensors(session.signature, args, kwargs)
        if not self._is_attached:
            self.attachToDevice()
        if isinstance(self._optimizer, optim.Optimizer) and self._optimizer._has_loaded_state:
            self.setOptimizer(self._optimizer)
        return session.run(tensors)

    def _tensors(self, signature: Signature, args: tuple, kwargs: Mapping) -> list[torch.Tensor]:
        tensors = signature.tensors(args, kwargs)
        if self._executable is None:
            for tensor in tensors:
                Layout.of(self._options).check(tensor)
            if any(tensor.requires_grad for tensor in tensors):
                logger.warning(
                    "Input tensor has requires_grad=True set. This tensor will be detached because "
                    "backward pass via inputs is not supported."
                )
        with torch.inference_mode(False):
            return [t.clone() if t.is_inference() else t.detach() for t in tensors]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Checks the model for these arguments, and builds its step if caching is enabled."""
        if self._executable is not None:
            logger.warning("Call to compile() ignored: the executable is already compiled")
            return
        self._compile(args, kwargs, builds=True)

    def _compile(self, args: tuple, kwargs: Mapping, builds: bool = False) -> Session:
        if not self._training and self._model_was_read:
            self._modes[""] = self._module.training  # as after `executor.model.eval()`
        signature = Signature(
            self._module.forward, args, kwargs, Layout.of(self._options).input_chunks
        )
        return self._open(signature, self._tensors(signature, args, kwargs), builds)

    def _open(
        self, signature: Signature, tensors: list[torch.Tensor] | None, builds: bool
    ) -> Session:
        began = time.perf_counter()
        self._wrap()
        for hook in list(_pre_compile_hooks.values()):
            hook()
        settings = self._read_optimizer(self._optimizer) if self._optimizer else None
        with torch.inference_mode(False):
            session = Session(
                self._module,
                self._options,
                signature,
                is_training=self._training,
                modes=self._modes,
                groups=self._groups,
                download=lambda: self.copyWeightsToHost(),  # users may replace the method
            )
            if tensors is not None:
                session.prepare(tensors)
            if self._optimizer and settings:
                session.set_optimizer(self._optimizer, settings)
            if builds and tensors is not None:
                session.build(tensors)
        self._groups.take_back()
        self._executable, self.rng_state = session, self._rng_state
        self._is_attached = self._options.connection_type == ConnectionType.Always
        self._compilation_time = datetime.timedelta(seconds=time.perf_counter() - began)
        for hook in list(_post_compile_hooks.values()):
            hook()
        return session

    def _compiled(self) -> Session:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._executable

    def isCompiled(self) -> bool:
        return self._executable is not None

    def destroy(self) -> None:
        """Brings the weights home and frees the device's. A later call compiles again."""
        if self._executable is not None:
            self.copyWeightsToHostIfNeeded()
            self._rng_state = self.rng_state
            self._executable.close()
            self._was_destroyed = True
        self._groups.take_back()
        if self._is_wrapped:
            del _being_trained[id(self._user_model)]
            if isinstance(vars(self._user_model).get("destroy"), LentMethod):
                del vars(self._user_model)["destroy"]
        self._executable, self._is_attached, self._is_wrapped = None, False, False

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        session = self._compiled()
        require(
            self._options.connection_type != ConnectionType.Never,
            "Trying to attach to an offline device (ConnectionType.Never).",
        )
        if self._is_attached:
            raise Error("Device is already attached")
        session.upload()
        self._is_attached = True

    def detachFromDevice(self) -> None:
        self._compiled()
        if not self._is_attached:
            raise Error("Device is not attached")
        self.copyWeightsToHostIfNeeded()
        self._is_attached = False

    def copyWeightsToHost(self) -> None:
        """Overwrites the module's parameters and buffers with the device's."""
        weights = self._compiled().weights
        if self._is_attached:
            weights.catch_up()
            weights.download()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Downloads the weights if training has changed them, and says whether it did."""
        if self._executable is None or not self._executable.weights.is_ahead:
            return False
        self._executable.weights.refresh_host()
        return True

    def copyWeightsToDevice(self) -> None:
        """Overwrites the device's weights with the host's, discarding training not yet read."""
        if self._executable is not None or self._was_destroyed:
            self._compiled().upload()

    def copyNamedBuffersToDevice(self) -> None:
        """Uploads only the buffers given to `Options.updatableNamedBuffers`."""
        session = self._compiled()
        names = self._options._Popart.options.get("updatableNamedBuffers")
        if not names:
            raise Error("No buffers marked as updatable: call Options.updatableNamedBuffers first.")
        session.upload(list(names))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        result = self._user_model.load_state_dict(state_dict, strict)
        if self._executable is not None:
            self._executable.upload()
        return result

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Applies the optimizer's present hyperparameters, and keeps the device's state."""
        require(self._training, "Only a trainingModel has an optimizer.")
        settings = self._read_optimizer(optimizer)
        if self._executable is not None:
            self._executable.set_optimizer(optimizer, settings)
        self._optimizer = optimizer

    def _read_optimizer(self, optimizer: torch.optim.Optimizer) -> device_optimizer.Hyperparameters:
        settings = device_optimizer.read(optimizer)
        self._check_attributes(optimizer)
        training, running = self._options.Training, MeanReductionStrategy.Running
        is_running = training.meanAccumulationAndReplicationReductionStrategy == running
        if settings.accumulates_in_half and not is_running:
            if self._executable is not None:
                raise ValueError(
                    "Invalid optimizer: the new optimizer would require changing the mean "
                    "reduction strategy to Running, but the model is already compiled."
                )
            training._values["meanAccumulationAndReplicationReductionStrategy"] = running
        return settings

    @property
    def rng_state(self) -> list[int]:
        """Returns the device's seed, and the number of steps that have drawn from it."""
        return list(self._rng_state) if self._executable is None else self._executable.rng_state

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        require(
            len(state) == 2 and all(isinstance(number, int) for number in state),
            f"rng_state must be two integers, as it was read, got {state!r}.",
        )
        self._rng_state = list(state)
        if self._executable is not None:
            self._executable.rng_state = state

    def getTensorNames(self) -> list[str]:
        """Returns the names that `Options.anchorTensor` takes."""
        require(self._executable, "The model has not been compiled: call it, or compile(), first.")
        return list(self._compiled().anchors.names)

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        require(self._executable, "The model has not been compiled: call it first.")
        results = self._compiled().anchors.results
        require(
            short_name in results, f"No tensor with name {short_name} found in {list(results)}."
        )
        return results[short_name]

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """Returns the last call's times in seconds, by event, tensor and step."""
        return self._compiled().timing.counters()

    def getLatency(self) -> Latency:
        """Returns the least, greatest and mean seconds from a step's input to its output."""
        return self._compiled().timing.latency("input", "output_complete")

    def getHostIpuLatency(self) -> Latency:
        return self._compiled().timing.latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        return self._compiled().timing.latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        return self._compiled().timing.latency("output", "output_complete")

    def compilationTime(self) -> datetime.timedelta:
        if self._executable is None:
            raise Error(
                "Model has not been compiled or has been destroyed. Please compile the model "
                "before obtaining compilation time."
            )
        return self._compilation_time

    def cycleCount(self) -> int:
        raise Error("Cycle count logging is disabled: it needs an IPU. Use getLatency().")

    def _debugGetPopartIR(self) -> str:
        raise Error("There is no PopART graph: the model runs on PyTorch. Use enableProfiling().")

    def save(
        self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes what `poptorch.load` needs or, without the model, what `loadExecutable` does."""
        session = self._compiled()
        contents = {
            "options": self._options,
            "signature": session.signature,
            "training": self._training,
            "modes": session.weights.modes,
            "groups": (self._groups.groups, self._groups.host_rows),
        }
        if save_rng_state:
            contents["rng_state"] = self.rng_state
        if export_model:
            self.copyWeightsToHostIfNeeded()
            contents["model"] = (self._module, self._user_model, self._optimizer)
            contents["optimizer_state"] = session.optimizer.state_dict()["ipu_state"]
        archive.write(filename, contents)

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        if self._executable is None:
            self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: PathLike) -> None:
        """Compiles for a saved executor's arguments. The weights stay the module's."""
        self._restore(archive.read(filename))

    def _restore(self, contents: dict[str, Any]) -> Session:
        theirs = (contents["training"], Layout.of(contents["options"]))
        if theirs != (self._training, Layout.of(self._options)):
            raise Error(
                f"The file holds an executor for {'training' if theirs[0] else 'inference'} with "
                f"{theirs[1]}: wrap the model in the same way, with the same options."
            )
        if self._executable is not None:
            self.destroy()
        self._groups.groups, self._groups.host_rows = contents["groups"]
        self._modes = contents["modes"]
        self._rng_state = contents.get("rng_state", self._rng_state)
        return self._open(contents["signature"], None, builds=False)
