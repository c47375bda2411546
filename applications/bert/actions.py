"""Carries out `ipukeras bert train`, `evaluate`, `predict` and `export`."""

import json
import math
import os
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import ipukeras as ik
from ipukeras.applications import outputs
from ipukeras.applications.bert import recipes, reporting
from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.batching import TokenRows
from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.squad import Questions
from ipukeras.applications.bert.data.tagged import Sentences
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.applications.bert.model import Bert
from ipukeras.applications.bert.pretrained import task_and_classes
from ipukeras.applications.cli import plain
from ipukeras.applications.common import flags, predictions, runs, splits, version_1
from ipukeras.applications.common.columns import Unlabelled
from ipukeras.applications.common.labels import class_finder
from ipukeras.applications.common.report import Report
from ipukeras.applications.common.tables import splits_inside
from ipukeras.compiler_core import disk, listed

VALIDATION_FRACTION = 0.05
# With fewer examples, a held-out score would say nothing and cost a part of the little there is.
FEWEST_TO_HOLD_OUT = 100
_TABLE_FLAGS = ("text_columns", "label_column", "header", "skip_unusable")


def train(args: Namespace) -> flags.Results:
    if not (args.weights or args.checkpoint or args.architecture):
        raise ValueError(
            "Give --weights, such as google-bert/bert-base-uncased, or --architecture to start "
            "from random weights."
        )
    torch.manual_seed(args.seed)
    saved, task = _saved_and_task(args)
    examples: Any = None
    if not (saved or args.task) and task != "question-answering":
        options = _reading(args, "classification")
        examples = sources.read_for_any_task(_data_path(args.data), args.split, **options)
        task = "token-classification" if examples is None else examples.task
    if examples is None:
        examples = _read(args, task, args.data, args.split, saved and saved.config.get("columns"))
    classes, pretrained_classes = None, []
    if task in recipes.TASKS_WITH_CLASSES and not saved:
        pretrained_classes = task_and_classes(args.weights)[1] if args.weights else []
        classes = _classes(args, examples, pretrained_classes)
    model = saved or Bert(
        task, args.weights, classes, tokenizer=args.tokenizer, architecture=args.architecture
    )
    _configure(model, args)
    if classes and classes != pretrained_classes:
        model.config["has_own_classes"] = True
    if columns := getattr(examples, "columns", None):
        model.config["columns"] = columns | {"encoding": args.encoding}
    _describe_data(args, model, examples)
    record = runs.earlier_split(args)
    examples, held_out = _held_out(args, task, examples, record)
    data = _rows(model, args, examples, args.seed)
    validation = None if held_out is None else _rows(model, args, held_out)
    batch_size = _batch_size(model, args)
    updates_per_epoch = math.ceil(len(data) / batch_size)
    epochs = args.epochs or recipes.default_epochs(task, updates_per_epoch)
    if task == "regression" and not saved:
        model.fit_targets(data)  # type: ignore[arg-type]
    schedule = model.schedule(epochs * updates_per_epoch, args.learning_rate)
    model.compile(learning_rate=schedule, **flags.execution_options(args))
    held = f", with {len(validation):,} held out" if validation else ""
    runs.note(args, f"Training on {len(data):,} rows{held}, for {epochs} epoch(s).")
    runs.ensure_output(args)
    used = {"task": task, "max_length": model.config["max_length"]}
    used |= {"learning_rate": args.learning_rate or model._peak_rate()}
    if columns:
        used |= {"text_columns": columns["texts"], "label_column": columns["label"]}
    results = runs.train(
        model,
        args,
        data,
        epochs=epochs,
        batch_size=batch_size,
        validation_data=validation,
        contents=_contents(examples),
        more_contents=() if held_out is None else _contents(held_out),
        split=record,
        monitor=recipes.RECIPES[task].monitor,
        used=used,
    )
    report = Report.of_training(args, model.history)
    if validation and task != "pretraining":
        reporting.score(model, args, validation, report, batch_size)
    return runs.held_out_first(results) | {"rows": len(data)}


def _describe_data(args: Namespace, model: Bert, examples: Any) -> None:
    """Shows what was read."""
    line = f"Read {len(examples):,} examples for {model.task}"
    if columns := getattr(examples, "columns", None):
        line += f", with the text from column {listed(columns['texts'])}"
        line += f" and the label from column {columns['label']!r}"
    runs.note(args, f"{line}.")
    if model.task == "regression":
        low, high = min(examples.labels), max(examples.labels)
        runs.note(args, f"The labels run from {low:g} to {high:g}.")
    elif model.class_names:
        runs.note_classes(args, examples.classes, examples.each_label())


def evaluate(args: Namespace) -> flags.Results:
    model = _trained_model(args)
    candidates = _scoring_files(args, model.task)
    for path, split in candidates:
        try:
            examples = _read(args, model.task, path, split, model.config.get("columns"))
            break
        except Unlabelled:  # as a competition's test file is
            if (path, split) == candidates[-1]:
                raise
    runs.note(args, f"Scoring {path}.")
    data, start = _rows(model, args, examples), time.perf_counter()
    report = Report.of_evaluation(args)
    scores = reporting.score(model, args, data, report, _batch_size(model, args))
    count = {"questions": len(examples)} if isinstance(examples, Questions) else {}
    return scores | count | {"rows": len(data), "seconds": time.perf_counter() - start}


def predict(args: Namespace) -> flags.Results:
    model = _trained_model(args)
    path, split = _scoring_files(args, model.task)[0]
    disk.protect(path)
    if args.output and runs.is_first_process():
        outputs.permit_predictions(args.output)
    task = "classification" if model.task == "pretraining" else model.task
    examples = _read(args, task, path, split, model.config.get("columns"), labelled=False)
    is_table = bool(args.output) and args.output.suffix.lower() in predictions.DELIMITERS
    found = _predicted(model, args, examples, path)
    given = getattr(examples, "records", None) or [{}] * len(found)
    if isinstance(examples, Texts):
        has_names = bool(examples.columns and examples.columns["names"])
        given = given if has_names or len(given[0]) > 1 else [{}] * len(found)
        if not (is_table and given[0]):  # a line of JSON always has the text under one name
            given = [row | {"text": text} for row, text in zip(given, examples.texts, strict=True)]
    elif isinstance(examples, Sentences):
        given = [{name: row[name] for name in row if name != "tokens"} for row in given]
    rows = plain(list(map(predictions.with_results, given, found)))
    if not args.output:
        return {"rows": len(rows), "predictions": rows}
    if runs.is_first_process():
        predictions.write(args.output, rows)
    return {"rows": len(rows), "output": args.output}


def _predicted(model: Bert, args: Namespace, examples: Any, path: Path) -> list[dict[str, Any]]:
    options: dict[str, Any] = {"pad_to_multiple_of": args.pad_to_multiple_of}
    options["batch_size"] = _batch_size(model, args)
    if isinstance(examples, Questions):
        pairs = zip(examples.questions, model.answer(examples, **options), strict=True)
        return [{"id": entry.id, "question": entry.question} | found for entry, found in pairs]
    if isinstance(examples, Sentences):
        return model.tag(examples, **options)
    if model.task == "pretraining":
        if not any(model.tokenizer.mask_token in str(text) for text in examples.texts):
            raise ValueError(f"{path} has no {model.tokenizer.mask_token} to fill in; add some.")
        return [{"tokens": tokens} for tokens in model.fill_masks(examples, **options)]
    results = zip(examples.texts, model.classify(examples, **options), strict=True)
    return [found if any(text) else dict.fromkeys(found) for text, found in results]


def export(args: Namespace) -> flags.Results:
    model = _with_trained_head(args)
    results: flags.Results = {"output": args.output}
    if model.class_names:
        results["classes"] = model.class_names
    if args.output.suffix.lower() in (".onnx", ".pt2"):
        runs.permit_export(args.output)
        model.export(args.output)
        tokenizer = json.loads(model.tokenizer.backend_tokenizer.to_str())
        preprocessing = {"max_length": model.config["max_length"], "tokenizer": tokenizer}
        details: dict[str, Any] = {"task": model.task, "class_names": model.class_names}
        details["preprocessing"] = preprocessing
        results["details"] = runs.write_details(args.output, details)
    else:
        model.save_pretrained(args.output)
    return results


def _saved_and_task(args: Namespace) -> tuple[Bert | None, str]:
    if not args.checkpoint:
        task = args.task or (args.weights and task_and_classes(args.weights)[0])
        return None, task or "classification"
    for flag in ("tokenizer", "architecture"):
        if getattr(args, flag, None):
            raise ValueError(f"--checkpoint brings its own {flag}; leave out --{flag}.")
    file = runs.checkpoint_file(args.checkpoint)
    model = ik.load_model(file)
    if not isinstance(model, Bert):
        held = model.application["name"] if model.application else None
        raise ValueError(f"{file} holds a {held} model; use `ipukeras {held}`, not `bert`.")
    if args.task not in (None, model.task):
        raise ValueError(
            f"{args.checkpoint} is for {model.task}, not {args.task}. To train its encoder for "
            "another task, give it as --weights."
        )
    return model, model.task


def _with_trained_head(args: Namespace) -> Bert:
    model, task = _saved_and_task(args)
    model = model or Bert(task, args.weights, tokenizer=args.tokenizer)
    if model.new_weights:
        raise ValueError(
            f"{args.weights} has no trained head for {task} ({listed(model.new_weights, 2)}), so "
            "its results would be random. Choose another --task, or run `ipukeras bert train` "
            "and give its model.pt as --checkpoint."
        )
    return model


def _trained_model(args: Namespace) -> Bert:
    model = _with_trained_head(args)
    _configure(model, args)
    model.compile(**flags.execution_options(args))
    return model


def _configure(model: Bert, args: Namespace) -> None:
    names = ("max_length", "overlap", "max_answer_length", "null_threshold")
    model.configure(**{name: getattr(args, name) for name in names})


def _batch_size(model: Bert, args: Namespace) -> int:
    return args.batch_size or recipes.RECIPES[model.task].batch_size


def _reading(args: Namespace, task: str) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _TABLE_FLAGS if getattr(args, name) is not None}
    for name in given:
        is_for_tags = name == "label_column" and task == "token-classification"
        if not (task in recipes.TABLE_TASKS or is_for_tags):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} is for --task classification, not {task}; leave it out.")
    return given | {"encoding": args.encoding}


def _read(
    args: Namespace, task: str, path: Any, split: str | None = None, like: Any = None, **more: Any
) -> Any:
    """Reads the examples at `path`. `like` holds the columns of the model's own training table."""
    path, options = _data_path(path), _reading(args, task) | more
    if like and task in recipes.TABLE_TASKS:
        options["like"] = like
        if like.get("encoding") and not args.encoding and path.is_file() and not _is_unicode(path):
            options["encoding"] = like["encoding"]
    return sources.read(path, task, split, **options)


def _is_unicode(file: Path) -> bool:
    data = file.read_bytes()
    return 0 in data or data.decode(errors="ignore").encode() == data


def _data_path(path: Any) -> Path:
    if not os.fspath(path):
        raise ValueError("--data is empty; name a file or a folder.")
    return Path(path).expanduser()


def _scoring_files(args: Namespace, task: str) -> list[tuple[Path, str | None]]:
    """Returns the file and split asked for, or else the held-out ones: test, then val."""
    path = _data_path(args.data)
    found: list[tuple[Path, str | None]] = []
    preferred = ("test", "val") if args.split is None else ()
    for name in preferred:
        if path.is_dir() and (file := sources.split_path(path, task, name)):
            found.append((file, None))
        elif name in _splits_inside(args, task, path):
            found.append((path, name))
    split = None if path.is_dir() else args.split
    return found or [(sources.locate(path, task, args.split), split)]


def _splits_inside(args: Namespace, task: str, path: Path) -> set[str]:
    is_keyed = task in (*recipes.TABLE_TASKS, "token-classification")
    return splits_inside(path, args.encoding) if is_keyed else set()


def _held_out(args: Namespace, task: str, examples: Any, record: splits.Record) -> tuple[Any, Any]:
    path, data = args.validation_data, _data_path(args.data)
    like = getattr(examples, "columns", None)
    is_free = path is None and args.validation_split is None
    if is_free and args.split in (None, "train") and "val" in _splits_inside(args, task, data):
        return examples, _read(args, task, data, "val", like)
    if is_free and data.is_dir():
        path = sources.split_path(data, task, "val")
        path = None if path == sources.locate(data, task, args.split) else path
    if path is not None:
        if path.is_dir():
            path = sources.split_path(path, task, "val") or sources.locate(path, task, None)
        if path.resolve() == sources.locate(data, task, args.split).resolve():
            raise ValueError(f"--validation-data {path} is the training data; name another file.")
        return examples, _read(args, task, path, None, like)
    if args.validation_split is not None:
        fraction = args.validation_split
        return _split(examples, fraction, record) if fraction else (examples, None)
    try:
        if len(examples) >= FEWEST_TO_HOLD_OUT:
            return _split(examples, VALIDATION_FRACTION, record)
    except ValueError as obstacle:
        runs.note(args, str(obstacle))
    return examples, None


def _split(examples: sources.Examples, fraction: float, record: splits.Record) -> tuple[Any, Any]:
    if record.split_version > 1:
        return examples.split(fraction, record=record)
    if isinstance(examples, Texts):
        return examples.divided(version_1.held_texts(examples.labels or (), fraction))
    if isinstance(examples, Questions):
        titles, contexts = zip(*((q.title, q.context) for q in examples.questions), strict=True)
        return examples.divided(version_1.held_questions(titles, contexts, fraction))
    assert isinstance(examples, Corpus)
    kept, held = version_1.divided_documents(examples.documents, fraction)
    return Corpus(kept), Corpus(held)


def _contents(examples: sources.Examples) -> Iterable[Any]:
    if isinstance(examples, Texts):
        return zip(examples.texts, examples.labels or (), strict=True)
    if isinstance(examples, Sentences):
        return zip(examples.words, examples.tags or (), strict=True)
    if isinstance(examples, Questions):
        return ((q.question, q.context, q.answers) for q in examples.questions)
    return examples.documents


def _classes(args: Namespace, texts: Texts | Sentences, own: list[str]) -> list[str]:
    """Returns the checkpoint's `own` classes if they cover the labels, and else the data's."""
    if own and None not in map(class_finder(own), texts.classes):
        return own
    if len(texts.classes) < 2:
        raise ValueError(f"{args.data} has only the class {listed(texts.classes)}; it needs two.")
    return texts.classes


def _rows(model: Bert, args: Namespace, examples: Any, seed: int = 0) -> TokenRows:
    return model.load_data(examples, pad_to_multiple_of=args.pad_to_multiple_of, seed=seed)
