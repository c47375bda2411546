"""`ipukeras resnet train`, and the actions on its per-epoch checkpoints."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import ipukeras as ik
from ipukeras.applications import flags, runs
from ipukeras.applications.resnet import checkpoints, recipe, scoring
from ipukeras.applications.resnet.model import ResNet
from ipukeras.applications.resnet.sources import Source

_VALIDATION_FREQUENCY = {"each": 1, "during": 4}
_EXPONENTIAL_DECAY = 0.99


def train(args: argparse.Namespace) -> flags.Results:
    recipe.settle(args)
    source = scoring.source_of(args)
    return _run(recipe.new_model(args, source), args, source)


def restore(args: argparse.Namespace) -> flags.Results:
    file = args.checkpoint_input_path
    archive = checkpoints.read(file)
    stored = checkpoints.stored_arguments(archive, args)
    # The folder of --output has a backup of its own, which running `train` again resumes.
    stored.output = None
    model = ResNet.from_config(archive["application"]["config"])
    return _run(model, stored, scoring.source_of(stored), resume_from=archive)


def validate(args: argparse.Namespace) -> flags.Results:
    path = args.checkpoint_input_path
    results: flags.Results = {}
    each = {}
    for file in checkpoints.find(path, averaged=True) if path.is_dir() else [path]:
        archive = checkpoints.read(file)
        stored = checkpoints.stored_arguments(archive, args)
        model = ResNet(weights=file)
        model.compile(**flags.execution_options(stored))
        data = scoring.load_split(model, stored, scoring.source_of(stored), "val")
        each[str(file)] = _score_and_print(model, data, stored, file)
        results = each[str(file)] | {"images": len(data), "checkpoint": file}
    return results | {"checkpoints": each}


def weight_avg(args: argparse.Namespace) -> flags.Results:
    recipe.check_averaging(args)
    files = checkpoints.find(args.checkpoint_input_path)
    return {"checkpoint": _average(files, args.checkpoint_output_path, args)}


def _run(
    model: ResNet, args: argparse.Namespace, source: Source | None, resume_from: Any = None
) -> flags.Results:
    data = recipe.training_data(model, args, source)
    validation = _validation_data(model, args, source)
    recipe.compile_for_training(model, args, len(data))
    options: dict[str, Any] = {}
    if resume_from:
        checkpoints.restore(model, resume_from)
        options["initial_epoch"] = resume_from["epoch"]
    frequency = _VALIDATION_FREQUENCY.get(args.validation_mode)
    if validation and frequency:
        options |= {"validation_data": validation, "validation_freq": frequency}
    held_out = f", validating on {len(validation)}" if validation else ""
    runs.note(
        args, f"Training on {len(data)} images of {len(model.class_names)} classes{held_out}."
    )
    epochs = recipe.total_epochs(args)
    logs = runs.train(
        model,
        args,
        data,
        epochs=epochs,
        batch_size=args.batch_size,
        callbacks=_callbacks(model, args, source),
        **options,
    )
    if resume_from:  # The last epoch's checkpoint leaves nothing to train.
        logs = {"loss": resume_from["loss"], "accuracy": resume_from["train_accuracy"] / 100} | logs
    runs.say(f"Train accuracy: {logs['accuracy'] * 100:.2f} %")
    if args.validation_mode != "each" or args.weight_avg_strategy != "none":
        logs = {key: value for key, value in logs.items() if not key.startswith("val_")}
    logs |= _finish(model, args, source, validation, logs)
    if validation and args.output:
        scoring.log_confusion(
            model, validation, args.output / "logs/validation", epochs, args.batch_size
        )
    return {"train_accuracy": logs["accuracy"]} | runs.held_out_first(logs)


def _validation_data(model: ResNet, args: argparse.Namespace, source: Source | None) -> Any:
    asked = args.validation_mode
    args.validation_mode = asked or ("each" if source else "after")
    if asked == "none":
        return None
    if source and args.split not in (None, "train") and not asked:
        runs.note(
            args, f"Not validating, since --split {args.split} may hold the validation images."
        )
        return None
    if source and not source.read("val", model.config["validation_fraction"]).labels and not asked:
        return None
    return scoring.load_split(model, args, source, "val")


def _checkpoint_folder(args: argparse.Namespace) -> Path | None:
    return args.checkpoint_input_dir or args.checkpoint_output_dir


def _callbacks(model: ResNet, args: argparse.Namespace, source: Source | None) -> list[Any]:
    callbacks = recipe.fine_tuning_callbacks(model, args)
    if args.checkpoint_output_dir:
        callbacks.append(checkpoints.EpochCheckpoints(args, source, _stem(model, args, source)))
    read = args.checkpoint_input_dir
    if read and not _reads_own_checkpoints(args):
        checkpoints.find(read)  # An empty folder must fail now, not after the training.
    if args.weight_avg_strategy != "none" and not _checkpoint_folder(args):
        callbacks.append(WEIGHT_AVERAGING)
    return callbacks


def _reads_own_checkpoints(args: argparse.Namespace) -> bool:
    folder, written = _checkpoint_folder(args), args.checkpoint_output_dir
    return bool(folder and written and folder.resolve() == written.resolve())


def _stem(model: ResNet, args: argparse.Namespace, source: Source | None) -> str:
    return f"resnet{model.config['depth']}_{source.name if source else args.data}"


def _finish(
    model: ResNet, args: argparse.Namespace, source: Source | None, validation: Any, logs: Any
) -> flags.Results:
    """Averages and validates as the flags ask. The score printed last is the final model's."""
    results: flags.Results = {}
    files = []
    if folder := _checkpoint_folder(args):
        own = (_stem(model, args, source), recipe.total_epochs(args))
        files = checkpoints.find(folder, run=own if _reads_own_checkpoints(args) else None)
    final = (
        {key: value.clone() for key, value in model.module.state_dict().items()} if files else {}
    )
    if files and args.weight_avg_strategy != "none":
        file = _average(files, args.checkpoint_output_dir or files[0].parent, args)
        results["averaged_checkpoint"] = file
        final = checkpoints.weights_for(model, file)
    if validation and args.checkpoint_input_dir:
        results["checkpoints"] = {}
        for file in files:
            model.module.load_state_dict(checkpoints.weights_for(model, file))
            results["checkpoints"][str(file)] = _score_and_print(model, validation, args, file)
    if final:
        model.module.load_state_dict(final)
    if "averaged_checkpoint" in results and args.output:
        model.save(args.output / runs.MODEL_FILE)
    if validation:
        scores = {key[4:]: value for key, value in logs.items() if key.startswith("val_")}
        scores = scores or scoring.score(model, validation, args)
        scoring.print_test_accuracy(scores)
        results |= {f"val_{key}": value for key, value in scores.items()}
    return results


def _score_and_print(model: ResNet, data: Any, args: argparse.Namespace, file: Path) -> Any:
    runs.say(f"Checkpoint {file}")
    scores = scoring.score(model, data, args)
    scoring.print_test_accuracy(scores)
    return scores


def _decay(args: argparse.Namespace) -> float:
    return _EXPONENTIAL_DECAY if args.weight_avg_exp_decay is None else args.weight_avg_exp_decay


def _average(files: list[Path], folder: Path, args: argparse.Namespace) -> Path:
    decay = _decay(args) if args.weight_avg_strategy == "exponential" else None
    return checkpoints.average(files[-(args.weight_avg_n or 0) :], folder, decay)
