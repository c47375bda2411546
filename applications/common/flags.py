"""Defines the flags that all applications share. Nothing here imports torch."""

import argparse
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ipukeras.engine.compile_options import Role, having

Results = dict[str, Any]
Flag = dict[str, Any]  # the keywords of `add_argument`

PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16", "bfloat16", "float16")
IPU_PRECISIONS = {"32.32": "float32", "16.32": "mixed_float16", "16.16": "float16"}


def number(
    kind: type[int] | type[float], low: float, high: float = math.inf
) -> Callable[[str], Any]:
    """Makes the type of a flag that takes a finite number from `low` to `high`, both included."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or value == math.inf:
            what = "a whole number" if kind is int else "a number"
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} {span}")
        return value

    return parse


count = number(int, 1)
amount = number(float, 0)
fraction = number(float, 0, 1)


def path(text: str) -> Path:
    """Parses a path, which an unset shell variable must not turn into the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _words_or(words: Mapping[str, Any], other: Callable[[str], Any] | None = None) -> Any:
    def parse(text: str) -> Any:
        if text.lower() in words:
            return words[text.lower()]
        try:
            if other:
                return other(text)
            problem = f"{text!r} is not known"
        except argparse.ArgumentTypeError as error:
            problem = str(error)
        raise argparse.ArgumentTypeError(f"{problem}; the words allowed are {', '.join(words)}")

    return parse


def lazy_function(module: str, function: str) -> Callable[[argparse.Namespace], Any]:
    """Wraps a function of `applications.<module>`, to import that, and torch, only when it runs."""

    def run(args: argparse.Namespace) -> Any:
        return getattr(importlib.import_module(f"ipukeras.applications.{module}"), function)(args)

    return run


def show_line(*cells: Any) -> None:
    """Prints the cells between tabs. Names in them stay text, and on one line."""
    from ipukeras.compiler_core import printable

    print(*map(printable, cells), sep="\t")


def show_values(results: Mapping[str, Any]) -> None:
    """Prints each result that fits a line."""
    for key, value in results.items():
        if isinstance(value, float):
            show_line(f"{key}: {value:.4f}")
        elif isinstance(value, str | int | Path):
            show_line(f"{key}: {value}")


def value(kind: Callable[[str], Any], meaning: str, **options: Any) -> Flag:
    return {"type": kind, "help": meaning, **options}


def choice(choices: Sequence[str], meaning: str, **options: Any) -> Flag:
    return {"choices": choices, "help": meaning, **options}


def switch(meaning: str, **options: Any) -> Flag:
    return {"action": "store_true", "help": meaning, **options}


def add(parser: Any, table: Mapping[str, Flag]) -> None:
    """Adds flags to a parser or a group. A key is written as "--name/--other-name METAVAR"."""
    for usage, flag in table.items():
        names, _, metavar = usage.partition(" ")
        parser.add_argument(*names.split("/"), **flag).metavar = metavar or None


_REPORTING = {
    "--json": switch("end with one JSON object of results"),
    "--verbose": value(
        _words_or({"auto": "auto", "0": 0, "1": 1, "2": 2}),
        "0: results only; 1: a progress bar; 2: a line per epoch",
        default="auto",
    ),
    "--debug": switch("show the traceback of an error"),
}
_READING = {
    "--split": value(str, "the part of --data to use, such as train, val or test"),
    "--encoding": value(str, "of tables, texts and class names, if not Unicode or Windows-1252"),
    "--batch-size": value(count, "rows in one step"),
}
_MODEL = {
    "--weights": value(str, "pretrained weights: a hub id, a folder or a file"),
    "--checkpoint": value(path, "a model.pt written by train, or the folder with it"),
}
_TRAINING = {
    "--output": value(
        path,
        "the folder for model.pt, the backup and the logs; the same command again resumes "
        "(default: a new folder in runs/)",
    ),
    "--overwrite": switch("start afresh, replacing an earlier run"),
    "--epochs/--epoch": value(count, "passes over the data"),
    "--learning-rate/--lr": value(amount, "the peak learning rate"),
    "--patience EPOCHS": value(count, "stop after so many without a better score"),
    "--backup-every UPDATES": value(count, "updates between backups (default: one per epoch)"),
}
# These two tables hold the options of `compile`. A flag left out stays out of `args`.
_EXECUTION = {
    "--precision": value(
        _words_or({name: name for name in PRECISIONS} | IPU_PRECISIONS),
        f"{', '.join(PRECISIONS)}; or compute.weights bits: {', '.join(IPU_PRECISIONS)}",
    ),
    "--micro-batch-size": value(count, "most rows in one forward pass"),
    "--replicas": value(count, "copies of the model that share each batch"),
    "--pipeline/--pipeline-splits MODULE": value(
        str, "the modules that begin stages 2, 3, ..., or a number of stages", nargs="+"
    ),
    "--shard": choice(["optimizer", "weights"], "what the replicas divide among them"),
    "--pipeline-schedule": choice(["1f1b", "gpipe"], "the order of a pipeline's passes"),
    "--steps-per-execution/--device-iterations STEPS": value(
        _words_or({"auto": "auto"}, count), "most steps between returns to Python"
    ),
    "--jit-compile auto|true|false": value(
        _words_or({"auto": "auto", "true": True, "false": False}),
        "compile the step (default: auto, where it pays)",
        nargs="?",
        const=True,
    ),
    "--no-jit-compile": switch("--jit-compile false", dest="jit_compile", action="store_false"),
    "--device": value(str, "auto, cpu, cuda, cuda:1, ..."),
}
_EXECUTION_OF_TRAINING = {
    "--recompute GLOB": value(
        str, "modules whose activations are recomputed; alone, the repeated blocks", nargs="*"
    ),
    "--memory-limit SIZE": value(str, "of tensors per device, such as 900MiB"),
    "--loss-scaling auto|none|SCALE": value(
        _words_or({"auto": "auto", "none": None}, amount), "default: dynamic under float16"
    ),
    "--stochastic-rounding/--enable-stochastic-rounding": switch(
        "default: on where weights are 16-bit", action=argparse.BooleanOptionalAction
    ),
    "--clip-norm": value(amount, "largest joint L2 norm of the gradients"),
    "--seed": value(
        number(int, 0, 2**32 - 1),
        "fixes new weights, shuffling and augmentation (default: 0)",
        default=0,
    ),
}


def add_standard_actions(
    actions: Any,
    module: str,
    *,
    data: str,
    new_data: str,
    predictions: str,
    exported: str = "the file to write: .onnx or .pt2",
) -> list[argparse.ArgumentParser]:
    """Adds train, evaluate, predict and export with their common flags, and returns their parsers.

    Each runs the function of its name in `module`. The other arguments are the help of `--data`
    for labelled and for new data, and that of `--output` in predict and in export.
    """
    train = add_action(actions, "train", module, "train or fine-tune a model")
    evaluate = add_action(actions, "evaluate", module, "score a model on labelled data")
    predict = add_action(actions, "predict", module, "run a model on new data")
    export = add_action(actions, "export", module, "write a model for use without ipukeras")
    for parser in (train, evaluate, predict):
        parser.add_argument("--data", required=True, help=new_data if parser is predict else data)
        add(parser, _READING)
        group = parser.add_argument_group("execution", argument_default=argparse.SUPPRESS)
        add(group, _EXECUTION | _EXECUTION_OF_TRAINING if parser is train else _EXECUTION)
    for parser in (train, evaluate, predict, export):
        add(parser.add_mutually_exclusive_group(required=parser is not train), _MODEL)
    add(train, _TRAINING)
    evaluate.add_argument(
        "--output", type=path, help="a folder for the report (default: beside the checkpoint)"
    )
    predict.add_argument("--output", type=path, help=predictions)
    export.add_argument("--output", type=path, required=True, help=exported)
    return [train, evaluate, predict, export]


def add_action(actions: Any, name: str, module: str, purpose: str) -> argparse.ArgumentParser:
    """Adds an action with only the flags that decide what is printed.

    The parser's default `run(args)` returns the results, and its default `show` prints them.
    """
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser = actions.add_parser(name, help=purpose, description=description)
    parser.set_defaults(run=lazy_function(module, name.replace("-", "_")), show=show_values)
    add(parser.add_argument_group("reporting"), _REPORTING)
    return parser


def execution_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the execution flags that were given, as arguments of `compile`."""
    options = {name: getattr(args, name) for name in having(Role.FLAG) if hasattr(args, name)}
    if "recompute" in options:
        options["recompute"] = _module_names(options["recompute"]) or True
    if "pipeline" in options:
        names = _module_names(options["pipeline"])
        options["pipeline"] = int(names[0]) if len(names) == 1 and names[0].isdecimal() else names
    if options.get("memory_limit", "").isdecimal():
        options["memory_limit"] = int(options["memory_limit"])
    if words := getattr(args, "layers_per_ipu", None):  # BERT's way to give a pipeline
        options["layers_per_ipu"] = [count for counts in words for count in counts]
    return options


def _module_names(words: list[str]) -> list[str]:
    # Graphcore's scripts write layer4.0 as layer4/0.
    return [name.replace("/", ".") for word in words for name in word.split(",") if name]
