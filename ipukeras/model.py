"""`Model`: Keras's interface around a PyTorch module."""

import functools
import importlib
import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ipukeras import data, diagnosis, optimizers, saving
from ipukeras.callbacks import Callback, History
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk, require_count, warn
from ipukeras.data import Batch, Feed
from ipukeras.data.adapters import require_classes_in_training
from ipukeras.data.replica_shards import spread
from ipukeras.data.sources import ArraySource, StreamSource, common_length
from ipukeras.engine import eval_loop, own_steps, planning
from ipukeras.engine.fit_loop import FitLoop, Validation
from ipukeras.engine.joint_setup import JointSetup
from ipukeras.engine.launch import on_rank_zero, on_the_grid
from ipukeras.engine.owner import Owner
from ipukeras.engine.state import ModelState
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import archives, formats, plain
from ipukeras.saving.backups import FitBackups
from ipukeras.steps import Steps
from ipukeras.summary import summarise

Callbacks = Iterable[Callback] | None


def _verbosity(verbose: int | str) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"verbose={verbose!r} must be 'auto', 0, 1 or 2.")
    return 1 if verbose == "auto" else int(verbose)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            require_count(name, count, least=0 if name in ("epochs", "initial_epoch") else 1)


def _validated_epochs(frequency: int | Container[int], epochs: int) -> Container[int]:
    if isinstance(frequency, (list, tuple, set, range)):
        if 0 in frequency:
            raise ValueError(f"validation_freq={frequency!r} holds 0, but counts epochs from 1.")
        return frequency
    require_count("validation_freq", frequency)
    return range(frequency, epochs + 1, frequency)  # type: ignore[arg-type]


def _require_repeatable(source: data.Source, steps: int | None, argument: str) -> None:
    if not source.is_repeatable and steps is None:
        raise ValueError(
            f"A generator runs out after one pass, but several epochs need it. Set {argument}, or "
            "pass the function that makes the generator, a data set or a DataLoader."
        )


def _spread(source: data.Source, setup: TrainingSetup) -> data.Source:
    """A step of the user's own needs its whole batch in this process."""
    has_own_step = any(name.endswith("_step") for name in setup.owner.overridden)
    return source if has_own_step else spread(source, setup.runner)


def _as_keras_returns(logs: Logs, return_dict: bool) -> Any:
    if return_dict:
        return logs
    return next(iter(logs.values())) if len(logs) == 1 else list(logs.values())


class Model(Steps):
    """Trains `module`, which stays the caller's own object, through `compile` and `fit`."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Model takes a torch.nn.Module, but got {type(module).__name__}.")
        self.module = module
        self.stop_training = False
        self._state = ModelState(module, Owner(self))

    @property
    def history(self) -> History | None:
        return self._state.history

    @history.setter
    def history(self, history: History | None) -> None:
        self._state.history = history

    @property
    def application(self) -> dict[str, Any] | None:
        """The name and configuration of a bundled model."""
        return self._state.application

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        metrics: Any = None,
        *,
        learning_rate: Any = None,
        loss_weights: Any = None,
        class_axis: int = 1,
        clip_norm: float | None = None,
        precision: str = "float32",
        loss_scaling: float | str | None = "auto",
        stochastic_rounding: bool | None = None,
        micro_batch_size: int | None = None,
        recompute: Any = None,
        replicas: int | None = None,
        pipeline: Sequence[str] | int | None = None,
        pipeline_schedule: str = "1f1b",
        memory_limit: int | str | None = None,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        device: str | torch.device = "auto",
        seed: int | None = None,
    ) -> None:
        """Chooses what is learned and how it is executed, and resets the update count.

        Named losses take logits, and functions take `(output, target)`. With `loss=None` the
        module returns its own loss. The options from `precision` on change speed and memory, not
        what is learned. docs/training.md describes each argument.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        state = self._state
        if state.setup is not None:
            state.setup.close()
        kind = JointSetup if isinstance(optimizer, Mapping) else TrainingSetup
        state.setup = setup = kind(state.modes, arguments, state.columns, state.owner)
        state.modes.wakes_on_proof = state.owner.own("train_step") is not None
        self._scorings = setup.evaluation, setup.training

    def _predictor(self) -> TrainingSetup:
        """`predict` needs no `compile`: without one, the module runs where and as it is."""
        if self._state.setup is not None:
            return self._state.setup
        if self._state.for_prediction is None:
            parameters = inspect.signature(Model.compile).parameters
            defaults = {name: each.default for name, each in parameters.items() if name != "self"}
            weight = next(self.module.parameters(), torch.empty(0))
            defaults |= {"device": weight.device, "seed": 0, "replicas": 1, "pipeline": 1}
            state = self._state
            given = state.modes, defaults, state.columns, state.owner
            self._state.for_prediction = TrainingSetup(*given, keeps_types=True)
        return self._state.for_prediction

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, or a dict of them."""
        return self._state.compiled("using the optimizer").optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of the next update in group 0. Setting it keeps the other groups' ratios."""
        rate = self._state.compiled("reading the learning rate").rate
        rate.follow_assignment()
        return rate.value

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._state.compiled("setting the learning rate").rate.set(value)

    @property
    def trainable(self) -> bool:
        """Setting it freezes or unfreezes the whole module."""
        return any(weight.requires_grad for weight in self.module.parameters())

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if not (value and self.trainable and not self._state.modes.was_trainable):
            self._state.modes.set_frozen((), frozen=not value)

    @on_the_grid
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Container[int] = 1,
    ) -> History:
        """Trains until epoch `epochs`. `batch_size` is the rows of one update.

        After an error or Ctrl-C the weights are those of the last whole update, and
        `model.history` holds the finished epochs.
        """
        setup = self._state.compiled("fit")
        _check_counts(epochs=epochs, initial_epoch=initial_epoch, steps_per_epoch=steps_per_epoch)
        _check_counts(
            validation_steps=validation_steps, validation_batch_size=validation_batch_size
        )
        if initial_epoch > epochs:
            raise ValueError(
                f"epochs={epochs} is the epoch to stop at, so from initial_epoch={initial_epoch} "
                f"nothing would be trained. For {epochs} more, pass "
                f"epochs={initial_epoch + epochs}."
            )
        setup.adopt_new_layers()
        given, normaliser = Batch(x, y, sample_weight), setup.normaliser(class_weight)
        if validation_data is not None and validation_split:
            warn("validation_split is not used, since validation_data is given.")
        elif validation_split:
            given, validation_data = data.split_off_tail(given, validation_split, normaliser)
            if setup.training.heads[0].loss.takes_logits:
                require_classes_in_training(given.target, validation_data.target)
        seed = setup.seed
        source = data.adapt(
            given, normaliser, batch_size, steps_per_epoch, shuffle=shuffle, seed=seed
        )
        validation = None
        if validation_data is not None:
            sizes = (validation_batch_size, batch_size or source.batch_size)
            held_out = data.adapt_validation(validation_data, setup.normaliser(), *sizes, seed)
            has_forward = type(self.module).forward is not nn.Module.forward
            if not (has_forward or "forward" in vars(self.module) or setup.owner.own("test_step")):
                raise ValueError("The module has no forward to validate with. Override test_step.")
            if isinstance(held_out, ArraySource) and not setup.owner.own("test_step"):
                # Missing targets should not cost an epoch.
                setup.evaluation.denominators(next(held_out.batches(0)))
            due = _validated_epochs(validation_freq, epochs)
            validation = Validation(_spread(held_out, setup), validation_steps, due)
        elif validation_steps or validation_batch_size:
            raise ValueError("validation_steps and validation_batch_size need validation data.")
        elif validation_freq != 1:
            raise ValueError("validation_freq needs validation data.")
        if epochs - initial_epoch > 1:
            _require_repeatable(source, steps_per_epoch, "steps_per_epoch")
            if validation is not None:
                _require_repeatable(validation.source, validation_steps, "validation_steps")
        feed = Feed(_spread(source, setup), steps_per_epoch, setup.passes)
        span = range(initial_epoch, epochs)
        state = self._state
        backups = functools.partial(FitBackups, state)
        fit = FitLoop(self, setup, feed, validation, span, callbacks, _verbosity(verbose), backups)
        state.history, state.fit = fit.history, fit
        try:
            fit.run()
        finally:
            state.fit, state.epochs_done = None, fit.epoch
            fit.release()
        return fit.history

    @on_the_grid
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Any:
        """The loss, a list of the loss and the metrics, or with `return_dict` a dict."""
        setup = self._state.compiled("evaluate")
        feed = self._feed(setup, Batch(x, y, sample_weight), batch_size, steps, False)
        logs = eval_loop.evaluate(setup, feed, self._callbacks(callbacks, verbose, feed))
        return _as_keras_returns(logs, return_dict)

    @on_the_grid
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Any:
        """NumPy arrays in the nesting of the module's output, with each row once and in order."""
        setup = self._predictor()
        feed = self._feed(setup, Batch(x), batch_size, steps, True)
        return eval_loop.predict(setup, feed, self._callbacks(callbacks, verbose, feed))

    def _feed(
        self,
        setup: TrainingSetup,
        given: Batch,
        batch_size: int | None,
        steps: int | None,
        keeps_order: bool,
    ) -> Feed:
        _check_counts(steps=steps)
        normaliser, seed = setup.normaliser(), setup.seed
        source = data.adapt(
            given, normaliser, batch_size, steps, seed=seed, keeps_order=keeps_order
        )
        return Feed(_spread(source, setup), steps, wraps=False)

    def _callbacks(self, callbacks: Callbacks, verbose: int | str, feed: Feed) -> CallbackList:
        params = {"verbose": _verbosity(verbose), "epochs": 1, "steps": feed.steps}
        return CallbackList(callbacks, self, params)

    def _one_batch(self, setup: TrainingSetup, given: Batch, class_weight: Any = None) -> Feed:
        normaliser = setup.normaliser(class_weight)
        common_length(normaliser.arrange(given))
        return Feed(StreamSource(lambda _: [given], None, True, normaliser), None)

    @on_the_grid
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """One update. Returns this batch's loss and metrics, as `evaluate` does."""
        setup = self._state.compiled("train_on_batch")
        batch = self._one_batch(setup, Batch(x, y, sample_weight), class_weight).peek(0)
        assert batch is not None
        running_metrics, place = setup.running_metrics(is_training=True), "train_on_batch"
        setup.adopt_new_layers()
        with self._state.modes.training(), optimizers.in_mode(setup.optimizer, "train"):
            try:
                if setup.owner.own("train_step"):
                    setup.prepare_own_step(batch)
                    own_steps.train(setup, own_steps.Scope(batch, running_metrics, place))
                    return _as_keras_returns(running_metrics.logs(), return_dict)
                setup.prepare(batch, setup.training)
                report, parts = setup.update(batch, setup.training)
            except Exception as error:
                diagnosis.explain(error, self.module, place, batch)
            setup.runner.synchronise()
            if not report.applied and (
                refusal := setup.refusal(report, batch, place, lambda _: None)
            ):
                raise refusal
        running_metrics.add(report, batch, parts)
        return _as_keras_returns(running_metrics.logs(), return_dict)

    @on_the_grid
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        setup = self._state.compiled("test_on_batch")
        feed = self._one_batch(setup, Batch(x, y, sample_weight))
        logs = eval_loop.evaluate(setup, feed, self._callbacks(None, 0, feed))
        return _as_keras_returns(logs, return_dict)

    @on_the_grid
    def predict_on_batch(self, x: Any) -> Any:
        feed = self._one_batch(self._predictor(), Batch(x))
        return eval_loop.predict(self._predictor(), feed, self._callbacks(None, 0, feed))

    def freeze(self, *globs: str) -> None:
        """Stops training the modules and parameters that match, batch-norm statistics included."""
        self._state.modes.set_frozen(globs, frozen=True)

    def unfreeze(self, *globs: str) -> None:
        """Trains them again, with no new `compile`. With no glob, either acts on everything."""
        self._state.modes.set_frozen(globs, frozen=False)

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
    ) -> None:
        """Prints the layers and their parameter counts."""
        options = (line_length, positions, expand_nested, show_trainable, layer_range)
        (print_fn or print)(summarise(self.module, *options))

    def plan(self, x: Any, y: Any = None, batch_size: int | None = None) -> Any:
        """A printable report of what training would need. Nothing is trained."""
        return planning.plan(self._state.compiled("plan"), Batch(x, y), batch_size)

    @on_rank_zero
    def save(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Writes the weights and the run's state, for `load_model`."""
        saving.save(self._state, filepath, overwrite)

    @on_rank_zero
    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Writes the module's state dict as safetensors."""
        saving.save_weights(self._state, filepath, overwrite)

    @on_rank_zero
    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> None:
        """Reads a file of `save` or `save_weights`, or a plain state dict."""
        saving.load_weights(self._state, filepath, skip_mismatch)

    @on_rank_zero
    def export(self, path: PathLike, x: Any) -> None:
        """Writes the module in eval mode as `.pt2` or `.onnx`. `x` is an example input."""
        from ipukeras.export import export_module

        export_module(self.module, path, x)


def load_model(path: PathLike, module: nn.Module | Model | None = None) -> Model:
    """The model that `save` wrote, compiled as it was and with its optimizer's state.

    Files hold no code. An application is rebuilt from its stored configuration; for any other
    model pass a `module` of the same shape. Settings that were functions need a new `compile`.
    For a subclass of `Model`, pass an instance of it, which is filled and returned.
    """
    file = disk.as_path("path", path)
    content = formats.read_archive(file)
    if module is not None:
        model = module if isinstance(module, Model) else Model(module)
    elif content.get("application"):
        # Applications build on this package, so they are reached by name.
        applications = importlib.import_module("ipukeras.applications")
        model = applications.rebuild(plain.restored(content["application"]))
    else:
        raise ValueError(
            f"{file} holds weights but not the module's code. Build the module, and call "
            "load_model(path, module)."
        )
    try:
        archives.load_into(model._state, model.compile, content, file)
    except KeyError as error:
        raise ValueError(
            f"{file} lacks {error}, or names it though this release does not know it. "
            "load_weights reads the weights alone."
        ) from error
    return model
