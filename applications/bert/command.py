"""Defines the flags of `ipukeras bert`. The work is in `actions`, which is imported later."""

import argparse
import json
import math
import sys
from typing import Any

from ipukeras.applications.bert.recipes import TASKS
from ipukeras.applications.common import flags

_DATA_HELP = (
    "a CSV, TSV, JSON Lines or Parquet table, a CoNLL or SQuAD file, or plain text; "
    "or a folder with files named train, val and test"
)


def add_actions(actions: Any) -> None:
    train, evaluate, predict, export = flags.add_standard_actions(
        actions,
        "bert.actions",
        data=_DATA_HELP,
        new_data="a table, a SQuAD file, or a .txt file with one text a line",
        predictions="a file for the predictions: .csv or .tsv, or else JSON Lines",
        exported="a .onnx or .pt2 file, or a folder for Transformers' from_pretrained",
    )
    predict.set_defaults(show=_show_predictions)
    for parser in (train, evaluate, predict, export):
        parser.add_argument(
            "--task",
            choices=TASKS,
            help="default: the checkpoint's; in train, what the labels ask for",
        )
        parser.add_argument("--tokenizer", help="a folder or hub id, if not that of --weights")
    for parser in (train, evaluate, predict):
        _add_data_flags(parser)
    train.add_argument(
        "--architecture",
        help="start from random weights shaped by this config.json, folder or hub id",
    )
    held_out = train.add_mutually_exclusive_group()
    held_out.add_argument("--validation-data", type=flags.path, help="a file to score each epoch")
    held_out.add_argument(
        "--validation-split",
        type=flags.fraction,
        metavar="FRACTION",
        help="the fraction of --data to hold out instead; 0 for none (default: 0.05)",
    )


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_reading_flags(parser, default=None)
    add = parser.add_argument_group("text").add_argument
    add("--max-length", "--sequence-length", type=flags.count, help="most tokens in a row")
    add(
        "--pad-to-multiple-of",
        type=flags.count,
        metavar="TOKENS",
        help="more padding but fewer shapes (default: only in a pipeline or with --jit-compile)",
    )
    add(
        "--layers-per-ipu",
        type=_counts,
        nargs="+",
        metavar="COUNT",
        help="a pipeline, by the encoder layers in each stage; one number: in every stage",
    )
    add = parser.add_argument_group("tables").add_argument
    add(
        "--text-columns",
        "--text-column",
        nargs="+",
        metavar="COLUMN",
        help="the text's column, or the two of a pair: names, or numbers from 1",
    )
    add("--label-column", metavar="COLUMN", help="a name, or a number from 1")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add = parser.add_argument_group("question answering").add_argument
    add(
        "--overlap",
        "--doc-stride",
        type=flags.number(int, 0),
        metavar="TOKENS",
        help="shared by neighbouring windows (default: a third of --max-length, at most 128)",
    )
    add("--max-answer-length", type=flags.count, metavar="TOKENS", help="default: 30")
    add(
        "--null-threshold",
        type=flags.number(float, -math.inf),
        metavar="MARGIN",
        help="by which no answer must outscore the best span (default: 0 for SQuAD 2.0, "
        "and otherwise every question is answered)",
    )


def _counts(text: str) -> list[int]:
    return [flags.number(int, 0)(word) for word in text.strip("[]").replace(",", " ").split()]


def _show_predictions(results: flags.Results) -> None:
    if "output" in results:
        flags.show_line(f"Wrote {results['rows']} predictions to {results['output']}.")
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    for prediction in results.get("predictions", ()):
        print(json.dumps(prediction, ensure_ascii=not unicode))
