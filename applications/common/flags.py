"""Defines the flags that all applications share. Nothing here imports torch."""

import argparse
import importlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ipukeras.engine.compile_options import Role, having

Results = dict[str, Any]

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
        parser.add_argument("--split", help="the part of --data to use, such as train, val or test")
        parser.add_argument("--batch-size", type=count, help="rows in one step")
        _add_execution_flags(parser, training=parser is train)
    for parser in (train, evaluate, predict, export):
        source = parser.add_mutually_exclusive_group(required=parser is not train)
        source.add_argument("--weights", help="pretrained weights: a hub id, a folder or a file")
        source.add_argument(
            "--checkpoint", type=path, help="a model.pt written by train, or the folder with it"
        )
    _add_training_flags(train)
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
    group = parser.add_argument_group("reporting")
    group.add_argument("--json", action="store_true", help="end with one JSON object of results")
    group.add_argument(
        "--verbose",
        type=_words_or({"auto": "auto", "0": 0, "1": 1, "2": 2}),
        default="auto",
        help="0: results only; 1: a progress bar; 2: a line per epoch",
    )
    group.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def add_reading_flags(group: Any, *aliases: str, **options: Any) -> None:
    """Adds `--encoding` and `--skip-unusable`. The other arguments are for the latter."""
    add = group.add_argument
    add("--encoding", help="of tables, texts and class names, if neither Unicode nor Windows-1252")
    meaning = "warn of unusable rows, labels and images and leave them out, instead of stopping"
    add("--skip-unusable", *aliases, action="store_true", help=meaning, **options)


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--output",
        type=path,
        help="the folder for model.pt, the backup and the logs; the same command again resumes "
        "(default: a new folder in runs/)",
    )
    add("--overwrite", action="store_true", help="start afresh, replacing an earlier run")
    add("--epochs", "--epoch", type=count, help="passes over the data")
    add("--learning-rate", "--lr", type=number(float, 0), help="the peak learning rate")
    add(
        "--patience", type=count, metavar="EPOCHS", help="stop after so many without a better score"
    )
    add(
        "--backup-every",
        type=count,
        metavar="UPDATES",
        help="updates between backups (default: one backup per epoch)",
    )


def _add_execution_flags(parser: argparse.ArgumentParser, *, training: bool) -> None:
    """Adds the options of `compile`. A flag left out stays out of `args`."""
    group = parser.add_argument_group("execution", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add(
        "--precision",
        type=_words_or({name: name for name in PRECISIONS} | IPU_PRECISIONS),
        help=f"{', '.join(PRECISIONS)}; or compute.weights bits: {', '.join(IPU_PRECISIONS)}",
    )
    add("--micro-batch-size", type=count, help="most rows in one forward pass")
    add("--replicas", type=count, help="copies of the model that share each batch")
    add(
        "--pipeline",
        "--pipeline-splits",
        nargs="+",
        metavar="MODULE",
        help="the modules that begin stages 2, 3, ..., or a number of stages",
    )
    add("--shard", choices=("optimizer", "weights"), help="what the replicas divide among them")
    add("--pipeline-schedule", choices=["1f1b", "gpipe"], help="the order of a pipeline's passes")
    add(
        "--steps-per-execution",
        "--device-iterations",
        type=_words_or({"auto": "auto"}, count),
        metavar="STEPS",
        help="most steps between returns to Python",
    )
    add(
        "--jit-compile",
        type=_words_or({"auto": "auto", "true": True, "false": False}),
        nargs="?",
        const=True,
        metavar="auto|true|false",
        help="compile the step (default: auto, where it pays)",
    )
    add("--no-jit-compile", dest="jit_compile", action="store_false", help="--jit-compile false")
    add("--device", help="auto, cpu, cuda, cuda:1, ...")
    if not training:
        return
    add(
        "--recompute",
        nargs="*",
        metavar="GLOB",
        help="modules whose activations are recomputed; alone, the repeated blocks",
    )
    add("--memory-limit", metavar="SIZE", help="of tensors per device, such as 900MiB")
    add(
        "--loss-scaling",
        type=_words_or({"auto": "auto", "none": None}, number(float, 0)),
        metavar="auto|none|SCALE",
        help="default: dynamic under float16",
    )
    add(
        "--stochastic-rounding",
        "--enable-stochastic-rounding",
        action=argparse.BooleanOptionalAction,
        help="default: on where weights are 16-bit",
    )
    add("--clip-norm", type=number(float, 0), help="largest joint L2 norm of the gradients")
    add(
        "--seed",
        type=number(int, 0, 2**32 - 1),
        default=0,
        help="fixes new weights, shuffling and augmentation (default: 0)",
    )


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
