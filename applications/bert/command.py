"""Defines the flags of `ipukeras bert`. The work is in `actions`, which is imported later."""

import argparse
import json
import math
import sys
from typing import Any

from ipukeras.applications.bert.recipes import TASKS
from ipukeras.applications.common import flags
from ipukeras.applications.common.flags import choice, count, switch, value

_DATA_HELP = (
    "a CSV, TSV, JSON Lines or Parquet table, a CoNLL or SQuAD file, or plain text; "
    "or a folder with files named train, val and test"
)


def _counts(text: str) -> list[int]:
    return [flags.number(int, 0)(word) for word in text.strip("[]").replace(",", " ").split()]


_MODEL = {
    "--task": choice(TASKS, "default: the checkpoint's; in train, what the labels ask for"),
    "--tokenizer": value(str, "a folder or hub id, if not that of --weights"),
}
_HELD_OUT = {
    "--validation-data": value(flags.path, "a file to score each epoch"),
    "--validation-split FRACTION": value(
        flags.fraction, "the fraction of --data to hold out instead; 0 for none (default: 0.05)"
    ),
}
_TEXT = {
    "--max-length/--sequence-length": value(count, "most tokens in a row"),
    "--pad-to-multiple-of TOKENS": value(
        count, "more padding but fewer shapes (default: only in a pipeline or with --jit-compile)"
    ),
    "--layers-per-ipu COUNT": value(
        _counts,
        "a pipeline, by the encoder layers in each stage; one number: in every stage",
        nargs="+",
    ),
}
_TABLES = {
    "--text-columns/--text-column COLUMN": value(
        str, "the text's column, or the two of a pair: names, or numbers from 1", nargs="+"
    ),
    "--label-column COLUMN": value(str, "a name, or a number from 1"),
    "--skip-unusable": switch("leave out rows that lack a text or a label", default=None),
    "--header": switch("whether a row names the columns", action=argparse.BooleanOptionalAction),
}
_QUESTIONS = {
    "--overlap/--doc-stride TOKENS": value(
        flags.number(int, 0),
        "shared by neighbouring windows (default: a third of --max-length, at most 128)",
    ),
    "--max-answer-length TOKENS": value(count, "default: 30"),
    "--null-threshold MARGIN": value(
        flags.number(float, -math.inf),
        "by which no answer must outscore the best span (default: 0 for SQuAD 2.0, "
        "and otherwise every question is answered)",
    ),
}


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
        flags.add(parser, _MODEL)
    for parser in (train, evaluate, predict):
        flags.add(parser.add_argument_group("text"), _TEXT)
        flags.add(parser.add_argument_group("tables"), _TABLES)
        flags.add(parser.add_argument_group("question answering"), _QUESTIONS)
    train.add_argument(
        "--architecture",
        help="start from random weights shaped by this config.json, folder or hub id",
    )
    flags.add(train.add_mutually_exclusive_group(), _HELD_OUT)


def _show_predictions(results: flags.Results) -> None:
    if "output" in results:
        flags.show_line(f"Wrote {results['rows']} predictions to {results['output']}.")
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    for prediction in results.get("predictions", ()):
        print(json.dumps(prediction, ensure_ascii=not unicode))
