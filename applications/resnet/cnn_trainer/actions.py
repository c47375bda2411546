"""Carries out `ipukeras resnet train` and `evaluate`, and the actions on epochs' checkpoints."""

import argparse
from pathlib import Path
from typing import Any

from ipukeras.applications.common import flags, runs
from ipukeras.applications.common.report import Report
from ipukeras.applications.image import actions as image_actions
from ipukeras.applications.image.data.sources import Source, split_part
from ipukeras.applications.resnet import recipe
from ipukeras.applications.resnet.cnn_trainer import checkpoints
from ipukeras.applications.resnet.model import ResNet

_VALIDATION_FREQUENCY = {"each": 1, "during": 4}


def train(args: argparse.Namespace) -> flags.Results:
    recipe.fill_defaults(args)
    source = image_actions.source_of(args)
    return _Run(recipe.new_model(args, source), args, source).train()


def trained_model(args: argparse.Namespace) -> ResNet:
    return ResNet(recipe.depth_of(args), weights=runs.weights_of(args), image_size=args.image_size)


def evaluate(args: argparse.Namespace) -> flags.Results:
    scores = image_actions.evaluate(args)
    _print_test_accuracy(scores)
    return scores


def restore(args: argparse.Namespace) -> flags.Results:
    file = args.checkpoint_input_path
    archive, model, stored = checkpoints.reopen(file, args)
    stored.checkpoint_input_path = file
    run = _Run(model, stored, image_actions.source_of(stored), checkpoints.stem_of(file))
    checkpoints.restore(model, archive, file)
    # The last epoch's checkpoint leaves nothing to train.
    earlier = {"loss": archive["loss"], "accuracy": archive["train_accuracy"] / 100}
    return run.train(archive["epoch"], earlier)


def validate(args: argparse.Namespace) -> flags.Results:
    path = args.checkpoint_input_path
    results: flags.Results = {}
    each = {}
    for file in checkpoints.find(path, averaged=True) if path.is_dir() else [path]:
        _, model, stored = checkpoints.reopen(file, args)
        model.load_weights(file)
        model.compile(**flags.execution_options(stored))
        data = image_actions.load_split(model, stored, image_actions.source_of(stored), "val")
        each[str(file)] = _score_and_print(model, data, stored, file)
        results = each[str(file)] | {"images": len(data), "checkpoint": file}
    return results | {"checkpoints": each}


def weight_avg(args: argparse.Namespace) -> flags.Results:
    recipe.check_averaging(args)
    files = checkpoints.find(args.checkpoint_input_path)
    return {"checkpoint": checkpoints.average(files, args.checkpoint_output_path, args)}


class _Run:
    """Holds a compiled model with its data. `stem` is the MODEL_DATA of its checkpoints' names."""

    def __init__(
        self,
        model: ResNet,
        args: argparse.Namespace,
        source: Source | None,
        stem: str | None = None,
    ) -> None:
        self.model, self.args, self.source = model, args, source
        self.stem = stem or f"resnet{model.config['depth']}_{source.name if source else args.data}"
        self.epochs = recipe.total_epochs(args)
        self.data = recipe.training_data(model, args, source)
        self.validation = _validation_data(model, args, source)
        self.used = recipe.compile_for_training(model, args, len(self.data))
        self.averages = args.weight_avg_strategy != "none"
        written = args.checkpoint_output_dir
        self.folder: Path | None = args.checkpoint_input_dir or written
        self.reads_own = written and self.folder and self.folder.resolve() == written.resolve()

    def train(self, initial_epoch: int = 0, earlier: flags.Results | None = None) -> flags.Results:
        model, args, validation = self.model, self.args, self.validation
        options: dict[str, Any] = {"initial_epoch": initial_epoch, "batch_size": args.batch_size}
        if validation and (frequency := _VALIDATION_FREQUENCY.get(args.validation_mode)):
            options |= {"validation_data": validation, "validation_freq": frequency}
        callbacks = self._callbacks()
        options |= image_actions.describe_data(model, args, self.source, self.data, validation)
        options["used"] |= self.used
        if self.source and not args.checkpoint_output_dir:
            runs.ensure_output(args)
        logs = runs.train(
            model, args, self.data, epochs=self.epochs, callbacks=callbacks, **options
        )
        logs = (earlier or {}) | logs
        if args.validation_mode != "each" or self.averages:  # They are not the final model's.
            logs = {key: value for key, value in logs.items() if not key.startswith("val_")}
        logs |= self._use_checkpoints()
        report = Report.of_training(args, model.history) if args.output else None
        if validation and (report or "val_accuracy" not in logs):
            scores = image_actions.score(model, validation, args, report)
            logs = {f"val_{key}": value for key, value in scores.items()} | logs
        # Scripts read the last line of each kind, so these follow all progress lines.
        runs.say(f"Train accuracy: {logs['accuracy'] * 100:.2f} %")
        results = {"train_accuracy": logs["accuracy"]} | runs.held_out_first(logs)
        if validation:
            _print_test_accuracy(results)
        return results

    def _callbacks(self) -> list[Any]:
        args = self.args
        callbacks = recipe.fine_tuning_callbacks(self.model, args)
        if self.folder and not self.reads_own:
            checkpoints.find(self.folder)  # An empty one must fail now, not after the training.
        if args.checkpoint_output_dir:
            data = str(self.source.location.resolve()) if self.source else args.data
            rows = image_actions.fingerprint(self.data)
            callbacks.append(checkpoints.EpochCheckpoints(args, data, rows, self.stem))
        if self.averages and not self.folder:
            callbacks.append(checkpoints.EpochAveraging(args, self.epochs))
        return callbacks

    def _use_checkpoints(self) -> flags.Results:
        """Scores each checkpoint, and gives the model their average, where the flags ask."""
        model, args = self.model, self.args
        scores_each = bool(self.validation and args.checkpoint_input_dir)
        if not (self.folder and (scores_each or self.averages)):
            return {}
        run = (self.stem, self.epochs) if self.reads_own else None
        files = checkpoints.find(self.folder, run=run)
        results: flags.Results = {}
        if scores_each:
            scored = ResNet.from_config(model.config)  # so that `model` keeps its weights
            scored.compile(**flags.execution_options(args))
            results["checkpoints"] = {}
            for file in files:
                scored.load_weights(file)
                scores = _score_and_print(scored, self.validation, args, file)
                results["checkpoints"][str(file)] = scores
        if self.averages and runs.is_first_process():  # It hands the others its weights.
            file = checkpoints.average(files, args.checkpoint_output_dir or self.folder, args)
            model.load_weights(file)
            results["averaged_checkpoint"] = file
            if args.output:
                model.save(args.output / runs.MODEL_FILE)
        return results


def _validation_data(model: ResNet, args: argparse.Namespace, source: Source | None) -> Any:
    """Loads the validation data, and fills in `--validation-mode`, whose default follows them."""
    if args.validation_mode is None:
        args.validation_mode = "each" if source else "after"
        if args.split and split_part(args.split) != "train":
            runs.note(args, f"Not validating: --split {args.split} may hold the validation images.")
            args.validation_mode = "none"
        elif source and not source.read("val", model.holdout).labels:
            args.validation_mode = "none"
    if args.validation_mode == "none":
        return None
    return image_actions.load_split(model, args, source, "val")


def _score_and_print(model: ResNet, data: Any, args: argparse.Namespace, file: Path) -> Any:
    runs.say(f"Checkpoint {file}")
    scores = image_actions.score(model, data, args)
    _print_test_accuracy(scores)
    return scores


def _print_test_accuracy(scores: flags.Results) -> None:
    runs.say(f"Accuracy on test set: {scores['accuracy'] * 100:.2f}%")
