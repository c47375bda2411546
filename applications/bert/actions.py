"""What `ipukeras bert train`, `evaluate`, `predict` and `export` do."""

import json
import math
import os
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ipukeras.applications.bert import recipes
from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.batching import TokenRows
from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.squad import Questions
from ipukeras.applications.bert.data.texts import Texts, read_texts
from ipukeras.applications.bert.model import Bert
from ipukeras.applications.bert.pretrained import pretrained_classes, saved_task
from ipukeras.applications.cli import plain
from ipukeras.applications.common import flags, runs, version_1
from ipukeras.compiler_core import disk, listed

VALIDATION_SHARE = 0.05
# With fewer examples, a held-out score would say nothing and cost a part of the little there is.
FEWEST_TO_HOLD_OUT = 100
_TABLE_FLAGS = ("text_columns", "label_column", "header")


def train(args: Namespace) -> flags.Results:
    if not (args.weights or args.checkpoint or args.architecture):
        raise ValueError(
            "Give --weights, such as google-bert/bert-base-uncased, or --architecture to start "
            "from random weights."
        )
    torch.manual_seed(args.seed)
    saved, task = _saved_and_task(args)
    examples = _read(args, task, args.data, args.split)
    classes = _classes(examples, args) if task == "classification" and not saved else None
    model = saved or Bert(
        task, args.weights, classes, tokenizer=args.tokenizer, architecture=args.architecture
    )
    _configure(model, args)
    examples, held_out = _held_out(args, task, examples)
    data = _rows(model, args, examples, args.seed)
    validation = None if held_out is None else _rows(model, args, held_out)
    batch_size = args.batch_size or recipes.RECIPES[task].batch_size
    updates_per_epoch = math.ceil(len(data) / batch_size)
    epochs = args.epochs or recipes.default_epochs(task, updates_per_epoch)
    schedule = model.schedule(epochs * updates_per_epoch, args.learning_rate)
    _compile(model, args, learning_rate=schedule)
    held = f", with {len(validation):,} held out" if validation else ""
    runs.note(args, f"Training on {len(data):,} rows{held}, for {epochs} epoch(s).")
    runs.ensure_output(args)
    options: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "validation_data": validation,
    }
    results = runs.train(model, args, data, contents=_contents(examples), **options)
    return runs.held_out_first(results) | {"rows": len(data)}


def evaluate(args: Namespace) -> flags.Results:
    model = _trained_model(args)
    examples = _read(args, model.task, _scored_path(args, model.task))
    data = _rows(model, args, examples)
    start = time.perf_counter()
    scores = model.evaluate(
        data, batch_size=_batch_size(model, args), verbose=args.verbose, return_dict=True
    )
    count = {"questions": len(examples)} if isinstance(examples, Questions) else {}
    return scores | count | {"rows": len(data), "seconds": time.perf_counter() - start}


def predict(args: Namespace) -> flags.Results:
    model = _trained_model(args)
    path, batch_size = _scored_path(args, model.task), _batch_size(model, args)
    if args.output and (args.output.is_dir() or args.output.resolve() == path.resolve()):
        raise ValueError(f"--output {args.output} is a folder or the data itself; name a new file.")
    if args.output:
        disk.require_writable(args.output)
    options = {"batch_size": batch_size, "pad_to_multiple_of": args.pad_to_multiple_of}
    if model.task == "question-answering":
        questions = _read(args, model.task, path, labelled=False)
        asked = [{"id": entry.id, "question": entry.question} for entry in questions.questions]
        found: Any = model.answer(questions, **options)
    elif model.task == "classification":
        texts = _read(args, model.task, path, labelled=False)
        asked, found = _described(texts), model.classify(texts, **options)
    else:
        texts = read_texts(path, labelled=False, **_reading(args, "classification"))
        if not any(model.tokenizer.mask_token in str(text) for text in texts.texts):
            raise ValueError(f"{path} has no {model.tokenizer.mask_token} to fill in; add some.")
        asked = _described(texts)
        found = [{"tokens": tokens} for tokens in model.fill_masks(texts, **options)]
    predictions = plain([given | result for given, result in zip(asked, found, strict=True)])
    if not args.output:
        return {"rows": len(predictions), "predictions": predictions}
    if runs.is_first_process():
        lines = (json.dumps(entry, ensure_ascii=False) + "\n" for entry in predictions)
        disk.write_text(args.output, "".join(lines))
    return {"rows": len(predictions), "output": args.output}


def export(args: Namespace) -> flags.Results:
    suffix = args.output.suffix.lower()
    is_file = suffix in (".onnx", ".pt2")
    # A folder's name may end in a version, as in bert-v1.5.
    if not is_file and suffix[1:2].isalpha() and not args.output.is_dir():
        raise ValueError(
            f"--output {args.output} must end in .onnx or .pt2, or be a folder for Transformers."
        )
    model = _with_trained_head(args)
    if is_file:
        model.export(args.output)
    else:
        model.save_pretrained(args.output)
    return {"output": args.output} | ({"classes": model.class_names} if model.class_names else {})


def _saved_and_task(args: Namespace) -> tuple[Bert | None, str]:
    if not args.checkpoint:
        return None, args.task or (args.weights and saved_task(args.weights)) or "classification"
    for flag in ("tokenizer", "architecture"):
        if getattr(args, flag, None):
            raise ValueError(f"--checkpoint brings its own {flag}; leave out --{flag}.")
    model = runs.load_checkpoint(args.checkpoint, "bert")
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
    _compile(model, args)
    return model


def _configure(model: Bert, args: Namespace) -> None:
    names = ("max_length", "overlap", "max_answer_length", "null_threshold")
    model.configure(**{name: getattr(args, name) for name in names})


def _compile(model: Bert, args: Namespace, **options: Any) -> None:
    if args.layers_per_ipu:
        options["layers_per_ipu"] = [count for word in args.layers_per_ipu for count in word]
    model.compile(**flags.execution_options(args), **options)


def _batch_size(model: Bert, args: Namespace) -> int:
    return args.batch_size or recipes.RECIPES[model.task].batch_size


def _reading(args: Namespace, task: str) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _TABLE_FLAGS if getattr(args, name) is not None}
    if given and task != "classification":
        flag = next(iter(given)).replace("_", "-")
        raise ValueError(f"--{flag} is for --task classification, not {task}; leave it out.")
    return given | {"encoding": args.encoding}


def _read(args: Namespace, task: str, path: Any, split: str | None = None, **options: Any) -> Any:
    return sources.read(_data_path(path), task, split, **_reading(args, task), **options)


def _data_path(path: Any) -> Path:
    if not os.fspath(path):
        raise ValueError("--data is empty; name a file or a folder.")
    return Path(path).expanduser()


def _scored_path(args: Namespace, task: str) -> Path:
    """For a folder, the split asked for, or else its held-out data."""
    path = _data_path(args.data)
    if path.is_dir() and args.split is None:
        found = sources.split_path(path, task, "test") or sources.split_path(path, task, "val")
        found = found or sources.locate(path, task, None)
        runs.note(args, f"Reading {found}.")
        return found
    return sources.locate(path, task, args.split)


def _held_out(args: Namespace, task: str, examples: Any) -> tuple[Any, Any]:
    path, data = args.validation_data, _data_path(args.data)
    if path is None and args.validation_split is None and data.is_dir():
        path = sources.split_path(data, task, "val")
        path = None if path == sources.locate(data, task, args.split) else path
    if path is not None:
        if path.is_dir():
            path = sources.split_path(path, task, "val") or sources.locate(path, task, None)
        if path.resolve() == sources.locate(data, task, args.split).resolve():
            raise ValueError(f"--validation-data {path} is the training data; name another file.")
        return examples, _read(args, task, path)
    if args.validation_split is not None:
        fraction = args.validation_split
        return _split(args, examples, fraction) if fraction else (examples, None)
    try:
        if len(examples) >= FEWEST_TO_HOLD_OUT:
            return _split(args, examples, VALIDATION_SHARE)
    except ValueError as obstacle:
        runs.note(args, str(obstacle))
    return examples, None


def _split(args: Namespace, examples: sources.Examples, fraction: float) -> tuple[Any, Any]:
    if runs.split_version(args) > 1:
        return examples.split(fraction)
    if isinstance(examples, Texts):
        return examples.divided(version_1.held_texts(examples.labels or (), fraction))
    if isinstance(examples, Questions):
        titles, contexts = zip(*((q.title, q.context) for q in examples.questions), strict=True)
        return examples.divided(version_1.held_questions(titles, contexts, fraction))
    kept, held = version_1.divided_documents(examples.documents, fraction)
    return Corpus(kept), Corpus(held)


def _contents(examples: sources.Examples) -> Iterable[Any]:
    if isinstance(examples, Texts):
        return zip(examples.texts, examples.labels or (), strict=True)
    if isinstance(examples, Questions):
        return ((q.question, q.context, q.answers) for q in examples.questions)
    return examples.documents


def _classes(texts: Texts, args: Namespace) -> list[str]:
    """The checkpoint's own classes if the labels are among them, so that its head still fits."""
    own = pretrained_classes(args.weights) if args.weights else []
    folded = {name.casefold() for name in own}
    if own and all(name.casefold() in folded for name in texts.classes):
        return own
    if len(texts.classes) < 2:
        raise ValueError(f"{args.data} has only the class {listed(texts.classes)}; it needs two.")
    if len(texts.classes) == len(texts) > 20:
        raise ValueError(
            f"{args.data}: no two rows have the same label ({listed(texts.classes, 3)}); name the "
            "column of classes with --label-column."
        )
    return texts.classes


def _rows(model: Bert, args: Namespace, examples: Any, seed: int = 0) -> TokenRows:
    return model.load_data(examples, pad_to_multiple_of=args.pad_to_multiple_of, seed=seed)


def _described(texts: Texts) -> list[dict[str, Any]]:
    return [{"text": text} for text in texts.texts]
