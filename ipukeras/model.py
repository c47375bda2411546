"""`Model`: Keras's interface around a PyTorch module."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ipukeras import data, diagnosis, integrations, optimizers, saving
from ipukeras.callbacks import Callback, History
from ipukeras.callbacks.callback_list import CallbackList
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk, require_count, say
from ipukeras.data import Batch, Feed
from ipukeras.data.categories import CLASSES
from ipukeras.engine import eval_loop, generation, planning, training_data, turns, validation
from ipukeras.engine.built_in_step import Scope
from ipukeras.engine.custom_step import training_step
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.inference import Evaluation, Predicting
from ipukeras.engine.launch import for_every_rank, on_rank_zero, on_the_mesh
from ipukeras.engine.run_length import ONE_EPOCH, RunLength
from ipukeras.engine.state import ModelState
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.owner import Owner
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


def _scores_to_return(logs: Logs, return_dict: bool) -> Any:
    if return_dict:
        return logs
    return next(iter(logs.values())) if len(logs) == 1 else list(logs.values())


class Model(Steps):
    """Trains a PyTorch module through `compile` and `fit`.

    `model.module` is the module, `model.history` the last `fit`'s `History`, and `model.optimizer`
    the torch optimizer. `learning_rate`, `trainable`, `class_names` and `stop_training` can be read
    and set.

    Args:
        module: Any `torch.nn.Module`. It is not copied, so training updates your own object.
        processor: A tokenizer or processor of Transformers. It turns rows of text into batches, and
            is saved with the model.

    Example:
        model = ik.Model(nn.Linear(4, 3))
        model.compile("adam", "crossentropy", ["accuracy"])
    """

    def __init__(self, module: nn.Module, processor: Any = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Model takes a torch.nn.Module, but got {type(module).__name__}.")
        integrations.require_processor(processor)
        self.module = module
        self.stop_training = False
        self._state = ModelState(module, Owner(self), processor)

    @property
    def processor(self) -> Any:
        """The tokenizer or processor. A subclass may keep one of its own under this name."""
        holder = self if "processor" in vars(self) else self._state  # a replica has no state
        return vars(holder)["processor"]

    @processor.setter
    def processor(self, value: Any) -> None:
        state = vars(self).get("_state")
        is_ours = state and not state.owner.overridden and integrations.is_processor(value)
        if state is None or not (is_ours or state.processor is not None):
            vars(self)["processor"] = value
        else:
            state.adopt_processor(value)
            vars(self).pop("processor", None)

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
        return list(known or integrations.inner_adapter(self.module).class_names) or None

    @class_names.setter
    def class_names(self, names: Iterable[str] | None) -> None:
        self._state.columns[CLASSES] = [] if names is None else list(map(str, names))

    @turns.changes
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
        generation: Mapping[str, Any] | None = None,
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
        """Chooses what is learned and how it runs, and resets the count of updates.

        The options from `precision` to `device` change speed and memory, and not what is learned.

        Args:
            optimizer: A name such as "adamw" or "sgd", a torch optimizer, or a function of the
                parameters that makes one. A dict of these is for your own `train_step`.
            loss: A name such as "crossentropy" or "mse", an `nn` loss, a function of `(output,
                target)`, or a list or dict of these for several outputs. None if the module returns
                its own loss. Named losses take logits.
            metrics: A list of names such as "accuracy", torchmetrics objects and functions.
            learning_rate: A number, a schedule or other function of the count of updates, a dict of
                those by glob of layer names, or a scheduler. None keeps the optimizer's.
            weight_decay: For an optimizer that `compile` makes. Biases and norms are spared.
            loss_weights: A list or dict of factors that matches `loss`.
            class_axis: Where the outputs have their classes, for named losses and metrics,
                `nn.CrossEntropyLoss` and `nn.NLLLoss`. It is -1 for `(rows, tokens, vocabulary)`,
                which needs no saying for a model of Transformers.
            generation: Options of Transformers' `generate`, such as `max_new_tokens`. They serve
                the metrics of text, are the defaults of `generate`, and go into `save_pretrained`.
            clip_norm: Gradient clipping: the largest joint L2 norm of the gradients.
            precision: "float32"; "mixed_bfloat16" or "mixed_float16" for mixed precision; or
                "bfloat16" or "float16" for 16-bit weights too.
            loss_scaling: "auto" is dynamic under float16 and otherwise off. A number is a fixed
                scale, and None is off.
            stochastic_rounding: Round updates of 16-bit weights at random, so that small ones add
                up. It is on by default for such weights.
            micro_batch_size: Gradient accumulation: the most rows in one forward pass.
            recompute: Gradient checkpointing: True for the repeated blocks, or a list of globs or
                classes of modules.
            replicas: Data parallel processes. None is 1, or as many as fill `torchrun`'s group.
            pipeline: Pipeline parallel stages: their count, or the modules that begin stages 2, 3,
                ... in calling order. None follows PopTorch's marks, if there are any.
            pipeline_schedule: "1f1b", or "gpipe", which keeps more activations.
            shard: What the replicas divide: "optimizer" for its state (ZeRO), or "weights" for the
                weights and gradients too (FSDP).
            memory_limit: Bytes of tensors on a device, or text such as "8GiB". It chooses
                `recompute` and `micro_batch_size` where those are None.
            steps_per_execution: The most updates between two returns to Python. "auto" returns
                about ten times a second, or on a GPU twice.
            jit_compile: "auto" compiles the step where that pays, True always, and False never.
                On one GPU, "auto" replays the eager step as a CUDA graph instead.
            device: "cpu", "mps" or a CUDA device. "auto" takes CUDA if there is one.
            seed: Fixes shuffling, dropout and rounding. None draws it from torch's generator.

        Example:
            model.compile("adamw", "crossentropy", ["accuracy"], learning_rate=3e-3, clip_norm=1.0)
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        state = self._state
        if state.setup is not None:
            state.setup.close()
        state.setup = setup = TrainingSetup(state.modes, arguments, state.columns, state.processor)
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
            defaults |= {"device": weight.device, "replicas": 1, "pipeline": 1}
            given = self._state.modes, defaults, self._state.columns, self._state.processor
            self._state.for_prediction = TrainingSetup(*given, keeps_types=True)
        return self._state.for_prediction

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, or a dict of them."""
        return self._state.compiled("using the optimizer").optimizer

    @property
    def learning_rate(self) -> float | None:
        """The next update's rate in the first group above 0. Setting it keeps the groups' ratios.

        It is None if the optimizer chooses its own rate.
        """
        rate = self._state.compiled("reading the learning rate").rate
        rate.follow_assignment()
        return rate.value

    @learning_rate.setter
    def learning_rate(self, value: float | None) -> None:
        self._state.compiled("setting the learning rate").rate.set(value)

    @property
    def trainable(self) -> bool:
        """Setting it freezes or unfreezes the whole module."""
        return any(weight.requires_grad for weight in self.module.parameters())

    @trainable.setter
    @turns.changes
    def trainable(self, value: bool) -> None:
        if not (value and self.trainable and not self._state.modes.was_trainable):
            self._state.modes.set_frozen((), frozen=not value)

    @turns.changes
    @on_the_mesh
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
        """Trains the module.

        After an error or Ctrl-C the weights are those of the last whole update, and `model.history`
        holds the finished epochs.

        Args:
            x: Arrays, tensors or data frames, tuples or dicts of them, a data set, a list of rows,
                a `DataLoader` or a generator.
            y: The targets, unless `x` holds them.
            batch_size: The rows of one update; 32 by default. A loader has its own.
            epochs: The epoch to stop at.
            verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a line for each epoch.
            callbacks: A list of `Callback` objects.
            validation_split: The share of the last rows to score after each epoch, and not to train
                on.
            validation_data: `(x, y)`, a data set or a loader to score, or a dict of those by name.
            shuffle: Take the rows in a new order in each epoch. A loader has its own order.
            class_weight: A factor on the loss for each class number.
            sample_weight: A factor on the loss of each row.
            initial_epoch: The epochs that are already done.
            steps_per_epoch: The updates in an epoch; by default one pass over the data.
            validation_steps: The batches of one validation; by default all.
            validation_batch_size: By default `batch_size`.
            validation_freq: Validate every so many epochs, or after the listed ones.
            collate_fn: Makes a batch from a list of rows.
            num_workers: Processes that read a data set beside the step.
            max_updates: Stop after so many updates, in as many passes as that takes.
            validate_every: Count each run of so many updates as an epoch.

        Returns:
            A `History`, whose `history` has each epoch's loss and metrics.

        Example:
            history = model.fit(x, y, batch_size=16, epochs=2, validation_split=0.25)
        """
        setup = self._state.compiled("fit")
        self._state.guards.close()
        _check_counts(epochs=epochs, initial_epoch=initial_epoch, steps_per_epoch=steps_per_epoch)
        _check_counts(
            validation_steps=validation_steps, validation_batch_size=validation_batch_size
        )
        _check_counts(max_updates=max_updates, validate_every=validate_every)
        reading, seed = (collate_fn, num_workers), setup.seed
        rows = Batch(x, y, sample_weight)
        given, normaliser = training_data.training_rows(setup, rows, class_weight, *reading)
        held_out = {}
        if validation_data is not None:
            held_out = training_data.held_out_sets(
                setup, validation_data, x, validation_split, *reading
            )
        elif validation_split:
            has_classes = setup.training.heads[0].loss.takes_classes
            given, tail = data.split_off_tail(given, validation_split, normaliser, has_classes)
            held_out[""] = tail, training_data.for_inference(setup, scores=True)
        elif validation_steps or validation_batch_size:
            raise ValueError("validation_steps and validation_batch_size need validation data.")
        elif validation_freq != 1 or validate_every:
            raise ValueError("validation_freq and validate_every need validation data.")
        elif setup.text_metrics:
            say("the metrics of text are scored only in validation, and this fit has none")
        source = data.adapt(
            given, normaliser, batch_size, steps_per_epoch, shuffle=shuffle, seed=seed
        )
        source = training_data.for_ranks(setup, source, trains=True)
        length = RunLength(epochs, steps_per_epoch, max_updates, validate_every, source.steps)
        epochs, steps = length.epochs, length.limit
        if initial_epoch > epochs:
            raise ValueError(
                f"epochs={epochs} is the epoch to stop at, so from initial_epoch={initial_epoch} "
                f"nothing would be trained. For {epochs} more, pass "
                f"epochs={initial_epoch + epochs}."
            )
        usual_size = None if source.has_default_size else batch_size or source.batch_size
        sizes, sources = (validation_batch_size, usual_size), {}
        for name, each in held_out.items():
            found = data.adapt_validation(*each, *sizes, seed)
            validation.require_scorable(setup, found)
            sources[name] = training_data.for_ranks(setup, found)
        if epochs - initial_epoch > 1:
            _require_repeatable(source, steps, "steps_per_epoch")
            for found in sources.values():
                _require_repeatable(found, validation_steps, "validation_steps")
        due = validation.validated_epochs(validation_freq)
        validated = validation.Validation(sources, validation_steps, due) if sources else None
        state, feed = self._state, Feed(source, steps, setup.passes)
        run = initial_epoch, length, state.frozen_weights()
        state.fits += 1
        state.note_collator(collate_fn or getattr(x, "collate_fn", None))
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
            setup.runner.release_memory()
        return fit.history

    @turns.scores
    @on_the_mesh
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
        """Scores the module in eval mode. Each row counts once.

        Args:
            x: The inputs, in any form that `fit` takes.
            y: The targets, unless `x` holds them.
            batch_size: The rows in one step; 32 by default. A loader has its own.
            verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a line for each epoch.
            sample_weight: A factor on the loss of each row.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            return_dict: Return the scores by name.
            collate_fn: Makes a batch from a list of rows.
            num_workers: Processes that read a data set beside the step.

        Returns:
            The loss, a list of the loss and the metrics, or a dict of them.

        Example:
            scores = model.evaluate(x, y, return_dict=True)
        """
        setup = self._state.compiled("evaluate")
        given, reading = Batch(x, y, sample_weight), (collate_fn, num_workers)
        feed = training_data.inference_feed(setup, given, reading, batch_size, steps, scores=True)
        with self._releasing_memory(setup):
            logs = eval_loop.evaluate(setup, feed, self._callbacks(callbacks, verbose, feed))
        return _scores_to_return(logs, return_dict)

    @turns.reads
    @on_the_mesh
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
        """Runs the module in eval mode. It needs no `compile`.

        Args:
            x: The inputs, in any form that `fit` takes.
            batch_size: The rows in one step; 32 by default. A loader has its own.
            verbose: 0 prints nothing, 1 or "auto" a progress bar, and 2 a line for each epoch.
            steps: The most batches to read.
            callbacks: A list of `Callback` objects.
            collate_fn: Makes a batch from a list of rows.
            num_workers: Processes that read a data set beside the step.

        Returns:
            NumPy arrays in the nesting of the module's output, with each row once and in order.

        Example:
            classes = model.predict(x).argmax(1)
        """
        setup = self._predictor()
        given, reading = Batch(x), (collate_fn, num_workers)
        feed = training_data.inference_feed(setup, given, reading, batch_size, steps, scores=False)
        with self._releasing_memory(setup):
            return eval_loop.predict(setup, feed, self._callbacks(callbacks, verbose, feed))

    @turns.reads
    @on_the_mesh
    def generate(self, x: Any, batch_size: int | None = None, **options: Any) -> list[Any]:
        """Has a language model answer each input, as it would answer that one alone.

        Args:
            x: A list of prompts, conversations or token ids, or rows with named columns, as `fit`
                takes them. An answer that a row holds is left out.
            batch_size: The most rows at once; 32 by default. Rows of like length go together.
            options: Those of Transformers' `generate`, on top of `generation` in `compile`.

        Returns:
            A string for each input, in order and without the prompt. Without a processor, a list of
            token ids for each.

        Example:
            config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
            ik.Model(transformers.GPT2LMHeadModel(config)).generate([[1, 2], [3]], max_new_tokens=4)
        """
        setup = self._predictor()
        with self._releasing_memory(setup):
            return generation.generate(setup, x, batch_size, options)

    @contextlib.contextmanager
    def _releasing_memory(self, setup: TrainingSetup) -> Iterator[None]:
        """The script's next lines may need the GPU. A `fit` that is under way keeps its graphs."""
        try:
            yield
        finally:
            if not self._state.fit:
                setup.runner.release_memory()

    def _callbacks(self, callbacks: Callbacks, verbose: int | str, feed: Feed) -> CallbackList:
        params = {"verbose": _verbosity(verbose), "epochs": 1, "steps": feed.steps}
        return CallbackList(callbacks, self, params)

    @turns.changes
    @on_the_mesh
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Makes one update, and returns this batch's scores as `evaluate` does.

        Args:
            x: One batch of inputs.
            y: The targets, unless `x` holds them.
            sample_weight: A factor on the loss of each row.
            class_weight: A factor on the loss for each class number.
            return_dict: Return the scores by name.

        Example:
            loss, accuracy = model.train_on_batch(x[:8], y[:8])
        """
        setup = self._state.compiled("train_on_batch")
        if not self._state.fit and any(each.rate.needs_length for each in setup.trainers.values()):
            raise ValueError(
                "The schedule spans a fit, so train_on_batch has no place in it. Compile with "
                "schedule.over(updates)."
            )
        survey, step, given = setup.survey(), training_step(setup), Batch(x, y, sample_weight)
        batch = training_data.one_training_batch(setup, survey, given, class_weight)
        scope = Scope(batch, setup.running_metrics(is_training=True), "train_on_batch")
        with (
            self._state.modes.training(survey),
            optimizers.in_mode(setup.optimizer, "train"),
            setup.memory_for(batch, survey),
        ):
            try:
                step.prepare(batch, survey)
                step.run(scope)
            except Exception as error:
                diagnosis.explain(error, self.module, scope.place, batch)
            finally:
                for trainer in () if self._state.fit else setup.trainers.values():
                    trainer.newest = None  # which would keep the user's tensors alive
            setup.runner.synchronise()
        return _scores_to_return(scope.metrics.logs(), return_dict)

    @turns.scores
    @on_the_mesh
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Scores one batch, as `evaluate` does.

        Args:
            x: One batch of inputs.
            y: The targets, unless `x` holds them.
            sample_weight: A factor on the loss of each row.
            return_dict: Return the scores by name.

        Example:
            loss, accuracy = model.test_on_batch(x[:8], y[:8])
        """
        setup = self._state.compiled("test_on_batch")
        survey = setup.survey()
        batch = training_data.one_batch(setup, survey, Batch(x, y, sample_weight), scores=True)
        return _scores_to_return(Evaluation(setup).of_batch(batch, survey), return_dict)

    @turns.reads
    @on_the_mesh
    def predict_on_batch(self, x: Any) -> Any:
        """Runs one batch, as `predict` does.

        Args:
            x: One batch of inputs.

        Example:
            logits = model.predict_on_batch(x[:8])
        """
        setup = self._predictor()
        survey = setup.survey()
        batch = training_data.one_batch(setup, survey, Batch(x), scores=False)
        return Predicting(setup).of_batch(batch, survey)

    @turns.changes
    def freeze(self, *globs: str) -> None:
        """Stops training what matches, batch-norm statistics included.

        Args:
            globs: Patterns for names of modules or parameters. With none it acts on everything.

        Example:
            model.freeze("bias")
        """
        self._state.modes.set_frozen(globs, frozen=True)

    @turns.changes
    def unfreeze(self, *globs: str) -> None:
        """Undoes `freeze`, with no new `compile`.

        Args:
            globs: Patterns for names of modules or parameters. With none it acts on everything.

        Example:
            model.unfreeze()
        """
        self._state.modes.set_frozen(globs, frozen=False)

    @turns.reads
    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
    ) -> None:
        """Prints the layers and their counts of parameters.

        Args:
            line_length: The table's width in characters.
            positions: Where the columns end, as shares of that width.
            print_fn: Gets the text in place of `print`.
            expand_nested: Show the layers inside layers too.
            show_trainable: Add a column that says what is frozen.
            layer_range: The names of the first and the last layer to show.

        Example:
            model.summary(show_trainable=True)
        """
        options = (line_length, positions, expand_nested, show_trainable, layer_range)
        (print_fn or print)(summarise(self.module, *options))

    @turns.changes
    def plan(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Any:
        """Predicts the memory and the work of training, and trains nothing.

        Args:
            x: The inputs, in any form that `fit` takes.
            y: The targets, unless `x` holds them.
            batch_size: The rows in one step; 32 by default. A loader has its own.
            collate_fn: Makes a batch from a list of rows.

        Returns:
            A report that prints as a table. It has `peak_bytes`, the options in force, and the
            `facts` that have been found about the module.

        Example:
            print(model.plan(x, y, batch_size=16))
        """
        return planning.plan(self._state.compiled("plan"), Batch(x, y), batch_size, collate_fn)

    @turns.reads
    @on_rank_zero
    def save(
        self,
        filepath: PathLike,
        overwrite: bool = True,
        *,
        include_optimizer: bool = True,
        trainable_only: bool = False,
    ) -> None:
        """Writes the weights, the processor and the run's state, for `load_model`.

        Args:
            filepath: The file, usually ending in `.pt`. It is replaced whole or not at all.
            overwrite: False raises if the file exists.
            include_optimizer: Keep the optimizer's state, so that training can go on exactly.
            trainable_only: Leave out the frozen weights that this model has never trained, and the
                processor.

        Example:
            model.save("model.pt")
        """
        saving.save(self._state, filepath, overwrite, include_optimizer, trainable_only)

    @turns.reads
    @on_rank_zero
    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, trainable_only: bool = False
    ) -> None:
        """Writes the module's state dict as safetensors.

        Args:
            filepath: The file.
            overwrite: False raises if the file exists.
            trainable_only: Leave out the frozen weights that this model has never trained.

        Example:
            model.save_weights("weights.safetensors")
        """
        saving.save_weights(self._state, filepath, overwrite, trainable_only)

    @turns.reads
    @on_rank_zero
    def save_pretrained(self, folder: PathLike, *, merge: bool = False) -> None:
        """Writes a Transformers model or a PEFT adapter, as `from_pretrained` reads it.

        The folder also gets the processor, the names of the classes and the generation settings.

        Args:
            folder: It must not hold weights that ipukeras did not write, or an adapter's base.
            merge: Write a plain model with the adapter merged in. The module is left as it is.

        Example:
            config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
            ik.Model(transformers.GPT2LMHeadModel(config)).save_pretrained("gpt")
        """
        pretrained.save(self._state, disk.as_path("folder", folder), self.class_names or [], merge)

    @turns.changes
    @for_every_rank
    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False) -> None:
        """Reads weights into the module. No code in the file is run.

        Args:
            filepath: A file of `save` or `save_weights`, a state dict, or a library's folder.
            skip_mismatch: Load the tensors that fit and warn of the rest, in place of raising.

        Example:
            model.load_weights("weights.safetensors")
        """
        saving.load_weights(self._state, filepath, skip_mismatch)

    @turns.reads
    @on_rank_zero
    def export(self, path: PathLike, x: Any) -> None:
        """Writes the module in eval mode, to run without ipukeras.

        Args:
            path: A file that ends in `.pt2` or `.onnx`.
            x: An example input. One row is enough, and its values are not stored. Text is
                tokenised by the processor, and the file takes the tokens.

        Example:
            model.export("model.pt2", x[:1])
        """
        from ipukeras.export import export_module

        has_text = self._state.processor is not None
        tokeniser = training_data.for_inference(self._predictor(), False) if has_text else None
        export_module(self.module, path, x, tokeniser)


def load_model(path: PathLike, module: nn.Module | Model | None = None) -> Model:
    """Opens the model that `save` wrote, compiled as it was and with its optimizer's state.

    Files hold no code, so settings that were functions need a new `compile`.

    Args:
        path: The file.
        module: A module of the same shape, or an instance of your subclass of `Model`. An
            application or a Transformers model needs none.

    Example:
        loaded = ik.load_model("model.pt", nn.Linear(4, 3))
    """
    file = disk.as_path("path", path)
    content = formats.read_archive(file)
    if module is not None:
        model = module if isinstance(module, Model) else Model(module)
    elif content.get("application"):
        # Applications build on this package, so they are reached by name.
        applications = importlib.import_module("ipukeras.applications")
        model = applications.rebuild(plain.restored(content["application"]))
    elif (
        not content["base"] and (rebuilt := integrations.rebuilt_module(content, file)) is not None
    ):
        model = Model(rebuilt)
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
