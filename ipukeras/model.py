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
from ipukeras.data import Batch, Feed, adapters
from ipukeras.data.categories import CLASSES
from ipukeras.data.distributed_samplers import for_all_ranks
from ipukeras.data.replica_shards import spread
from ipukeras.data.sources import StreamSource, common_length
from ipukeras.engine import eval_loop, language_models, own_steps, planning, validation
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.joint_setup import JointSetup
from ipukeras.engine.launch import on_rank_zero, on_the_grid
from ipukeras.engine.owner import Owner
from ipukeras.engine.run_length import ONE_EPOCH, run_length
from ipukeras.engine.state import ModelState
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import archives, formats, plain, pretrained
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


def _require_repeatable(source: data.Source, steps: int | None, argument: str) -> None:
    if not source.is_repeatable and steps is None:
        raise ValueError(
            f"A generator runs out after one pass, but several epochs need it. Set {argument}, or "
            "pass the function that makes the generator, a data set or a DataLoader."
        )


def _whole(source: data.Source, setup: TrainingSetup) -> data.Source:
    return for_all_ranks(source) if setup.runner.is_launched else source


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

    @property
    def class_names(self) -> list[str] | None:
        """The text labels, in the order of the outputs."""
        known = self._state.columns.get(CLASSES)
        return list(known or language_models.class_names(self.module)) or None

    @class_names.setter
    def class_names(self, names: Iterable[str] | None) -> None:
        self._state.columns[CLASSES] = [] if names is None else list(map(str, names))

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        metrics: Any = None,
        *,
        learning_rate: Any = None,
        weight_decay: float | None = None,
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
        shard: str | None = None,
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
        epochs: int = ONE_EPOCH,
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
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        max_updates: int | None = None,
        validate_every: int | None = None,
    ) -> History:
        """Trains until epoch `epochs`, or for `max_updates`. `batch_size` is an update's rows.

        With `validate_every`, each run of that many updates counts as an epoch.

        After an error or Ctrl-C the weights are those of the last whole update, and
        `model.history` holds the finished epochs.
        """
        setup = self._state.compiled("fit")
        _check_counts(epochs=epochs, initial_epoch=initial_epoch, steps_per_epoch=steps_per_epoch)
        _check_counts(
            validation_steps=validation_steps, validation_batch_size=validation_batch_size
        )
        _check_counts(max_updates=max_updates, validate_every=validate_every)
        setup.adopt_new_layers()
        normaliser, seed = setup.normaliser(class_weight), setup.seed
        normaliser.categories.learn_classes(x, y)
        given, held_out = data.prepared(Batch(x, y, sample_weight), collate_fn, num_workers), {}
        if validation_data is not None:
            if validation_split:
                warn("validation_split is not used, since validation_data is given.")
            for name, each in adapters.named_sets(validation_data, x).items():
                batch = adapters.as_validation_batch(each)
                held_out[name] = adapters.like_training(batch, collate_fn, num_workers)
        elif validation_split:
            has_classes = setup.training.heads[0].loss.takes_logits
            given, held_out[""] = data.split_off_tail(
                given, validation_split, normaliser, has_classes
            )
        elif validation_steps or validation_batch_size:
            raise ValueError("validation_steps and validation_batch_size need validation data.")
        elif validation_freq != 1 or validate_every:
            raise ValueError("validation_freq and validate_every need validation data.")
        source = data.adapt(
            given, normaliser, batch_size, steps_per_epoch, shuffle=shuffle, seed=seed
        )
        source = _whole(source, setup)
        epochs, steps, updates = run_length(
            epochs, steps_per_epoch, source.steps, max_updates, validate_every
        )
        if initial_epoch > epochs:
            raise ValueError(
                f"epochs={epochs} is the epoch to stop at, so from initial_epoch={initial_epoch} "
                f"nothing would be trained. For {epochs} more, pass "
                f"epochs={initial_epoch + epochs}."
            )
        sizes, sources = (validation_batch_size, batch_size or source.batch_size), {}
        for name, batch in held_out.items():
            found = data.adapt_validation(batch, setup.normaliser(), *sizes, seed)
            validation.require_scorable(setup, found)
            sources[name] = _spread(_whole(found, setup), setup)
        if epochs - initial_epoch > 1:
            _require_repeatable(source, steps, "steps_per_epoch")
            for found in sources.values():
                _require_repeatable(found, validation_steps, "validation_steps")
        due = validation.validated_epochs(validation_freq, epochs)
        validated = validation.Validation(sources, validation_steps, due) if sources else None
        state, feed = self._state, Feed(_spread(source, setup), steps, setup.passes)
        run = range(initial_epoch, epochs), updates, state.frozen_weights()
        backups = functools.partial(FitBackups, state)
        fit = FitLoop(self, setup, feed, validated, *run, callbacks, _verbosity(verbose), backups)
        state.history, state.fit = fit.history, fit
        state.note_trained()
        try:
            fit.run()
        finally:
            state.fit, state.epochs_done = None, fit.epoch
            state.note_trained()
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
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> Any:
        """The loss, a list of the loss and the metrics, or with `return_dict` a dict."""
        setup = self._state.compiled("evaluate")
        given = data.prepared(Batch(x, y, sample_weight), collate_fn, num_workers)
        feed = self._feed(setup, given, batch_size, steps, False)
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
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> Any:
        """NumPy arrays in the nesting of the module's output, with each row once and in order."""
        setup = self._predictor()
        given = data.prepared(Batch(x), collate_fn, num_workers)
        feed = self._feed(setup, given, batch_size, steps, True)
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
        return Feed(_spread(_whole(source, setup), setup), steps, wraps=False)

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
        if not self._state.fit and any(each.rate.needs_length for each in setup.members.values()):
            raise ValueError(
                "The schedule spans a fit, so train_on_batch has no place in it. Compile with "
                "schedule.over(updates)."
            )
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
    def save(
        self,
        filepath: PathLike,
        overwrite: bool = True,
        *,
        include_optimizer: bool = True,
        trainable_only: bool = False,
    ) -> None:
        """Writes the weights and the run's state, for `load_model`.

        `trainable_only` leaves out the frozen weights that this model has never trained.
        """
        saving.save(self._state, filepath, overwrite, include_optimizer, trainable_only)

    @on_rank_zero
    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, trainable_only: bool = False
    ) -> None:
        """Writes the module's state dict as safetensors."""
        saving.save_weights(self._state, filepath, overwrite, trainable_only)

    @on_rank_zero
    def save_pretrained(self, folder: PathLike) -> None:
        """Writes a Transformers model or a PEFT adapter, as their `from_pretrained` reads it."""
        pretrained.save_folder(self._state, disk.as_path("folder", folder))

    @on_rank_zero
    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> None:
        """Reads a file of `save` or `save_weights`, a plain state dict, or a PEFT adapter."""
        saving.load_weights(self._state, filepath, skip_mismatch)

    @on_rank_zero
    def export(self, path: PathLike, x: Any) -> None:
        """Writes the module in eval mode as `.pt2` or `.onnx`. `x` is an example input."""
        from ipukeras.export import export_module

        export_module(self.module, path, x)


def load_model(path: PathLike, module: nn.Module | Model | None = None) -> Model:
    """The model that `save` wrote, compiled as it was and with its optimizer's state.

    Files hold no code. An application or a Transformers model is rebuilt from its stored
    configuration; for any other model pass a `module` of the same shape. Settings that were
    functions need a new `compile`. For a subclass of `Model`, pass an instance to fill.
    """
    file = disk.as_path("path", path)
    content = formats.read_archive(file)
    if module is not None:
        model = module if isinstance(module, Model) else Model(module)
    elif content.get("application"):
        # Applications build on this package, so they are reached by name.
        applications = importlib.import_module("ipukeras.applications")
        model = applications.rebuild(plain.restored(content["application"]))
    elif content["transformers"] and not content["base"]:
        model = Model(pretrained.rebuild(content["transformers"], file))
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
