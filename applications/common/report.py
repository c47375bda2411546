"""Writes a run's report: tables and pictures, as files and in TensorBoard."""

import argparse
import io
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torchmetrics import Metric

from ipukeras.applications.base import Application
from ipukeras.applications.common import confusion, flags, predictions, runs
from ipukeras.applications.common.fonts import drawable
from ipukeras.applications.common.logged_pictures import log_picture
from ipukeras.callbacks import History
from ipukeras.compiler_core import disk

MOST_PICTURES = 16
TILE = 256
_MOST_MISTAKES = 100
_MOST_ROWS_SHOWN = 200
_MOST_CLASSES_IN_A_MATRIX = 1000
_MARK = ".ipukeras-report"  # lists the files of ours in a folder, with their checksums


class Report:
    """`log_dir` is None where the events go beside the files. Only the first process writes."""

    def __init__(self, parent: Path, name: str, log_dir: Path | None, step: int = 0) -> None:
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        folders = (parent / each for each in itertools.chain([name], numbered))
        self.folder = next(f for f in folders if (f / _MARK).is_file() or not f.exists())
        self._log_dir, self._step = log_dir or self.folder, step
        self._written: list[str] = []
        if runs.is_first_process():
            mark = self.folder / _MARK
            words = mark.read_text().split() if mark.is_file() else []
            earlier = [file for file in self.folder.glob("*") if file.name in words]
            for file in (mark, *earlier):
                disk.permit(file, is_ours=True)
            for file in earlier:
                if disk.checksum(file) in words:
                    disk.remove(file)
                else:
                    disk.keep(file)
            disk.write_text(mark, "")

    @classmethod
    def of_training(cls, args: argparse.Namespace, history: History | None) -> Self:
        step = history.epoch[-1] if history and history.epoch else 0
        report = cls(args.output, "report", args.output / "logs/validation", step)
        if history and history.history:
            report.curves(history)
        runs.note(args, f"The report is in {report.folder}.")
        return report

    @classmethod
    def of_evaluation(cls, args: argparse.Namespace) -> Self | None:
        """Opens a report in `--output`, or else in the run that made the checkpoint."""
        run = args.checkpoint and runs.checkpoint_file(args.checkpoint).parent
        if args.output:
            is_run = (args.output / runs.RECORD_FILE).is_file()  # whose report/ is of its training
            report = cls(args.output, "evaluation" if is_run else "report", args.output)
        elif run and (run / runs.RECORD_FILE).is_file() and os.access(run, os.W_OK):
            report = cls(run, "evaluation", None)
        else:
            return None
        runs.note(args, f"The report is in {report.folder}.")
        return report

    def _write(self, name: str, data: bytes, log: Callable[[Any], Any] | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if not runs.is_first_process():
            return
        if not (self.folder / name).exists():  # or else it is the user's
            with disk.replacing(self.folder / name) as draft:
                draft.write_bytes(data)
                self._written.append(f"{disk.checksum(draft)}  {name}\n")
                disk.write_text(self.folder / _MARK, "".join(self._written))
        if log:
            with SummaryWriter(os.fspath(self._log_dir)) as writer:
                log(writer)

    def table(self, name: str, lines: Sequence[Sequence[Any]], logged: bool = True) -> None:
        """Writes a table, whose first line is the header."""
        shown = [f"| {' | '.join(map(_as_markdown, line))} |" for line in lines[:_MOST_ROWS_SHOWN]]
        text = "\n".join([shown[0], "|---" * len(lines[0]) + "|", *shown[1:]])
        # With the mark, spreadsheets read it as UTF-8.
        data = predictions.as_table(lines).encode("utf-8-sig", "backslashreplace")
        log = (lambda writer: writer.add_text(name, text, self._step)) if logged else None
        self._write(f"{name}.csv", data, log)

    def picture(self, name: str, picture: Image.Image) -> None:
        data = io.BytesIO()
        picture.save(data, "PNG", compress_level=1)  # more gains little on photographs
        self._write(
            f"{name}.png",
            data.getvalue(),
            lambda writer: log_picture(writer, name, picture, self._step),
        )

    def figure(self, name: str, figure: Any) -> None:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # `savefig` would draw it twice
        self.picture(name, Image.fromarray(np.asarray(canvas.buffer_rgba())))

    def curves(self, history: History) -> None:
        # A validation score is drawn in the panel of its training score, if there is one.
        beside = {"input_wait", *(f"val_{name}" for name in history.history)}
        names = [name for name in history.history if runs.is_headline(name) and name not in beside]
        self.figure("curves", history._draw(Figure, names))

    def sheet(self, name: str, tiles: Sequence[Image.Image]) -> None:
        """Writes pictures side by side, four to a row, if there are any."""
        if not tiles:
            return
        width, height = (max(tile.size[axis] for tile in tiles) for axis in (0, 1))
        columns, rows = min(4, len(tiles)), math.ceil(len(tiles) / 4)
        sheet = Image.new("RGB", (columns * width, rows * height), "white")
        for at, tile in enumerate(tiles):
            sheet.paste(tile, (at % columns * width, at // columns * height))
        self.picture(name, sheet)

    def mistakes(self, header: list[str], faults: Any, line: Callable[[int], Any]) -> list[int]:
        """Writes the `line` of the rows whose `faults` are largest, and returns those rows."""
        order = np.argsort(-np.asarray(faults), kind="stable").tolist()
        worst = [row for row in order[:_MOST_MISTAKES] if faults[row] > 0]
        self.table("mistakes", [header, *map(line, worst)])
        return worst

    def confusion(self, true: Sequence[int], predicted: Sequence[int], names: list[str]) -> None:
        matrix, kept = confusion.count(true, predicted, names)
        numbers = [names.index(name) if name in names else len(names) for name in kept]
        self.picture("confusion_matrix", confusion.draw(matrix, kept, numbers))
        if len(names) <= _MOST_CLASSES_IN_A_MATRIX:
            whole, _ = confusion.count(true, predicted, names, most=len(names))
            lines = [[name, *row] for name, row in zip(names, whole.tolist(), strict=True)]
            self.table("confusion_matrix", [["true / predicted", *names], *lines], logged=False)

    def by_class(self, names: Sequence[str], hits: Any, labelled: Any, predicted: Any) -> None:
        """Writes each class's precision, recall and F1, given its three counts."""
        lines: list[list[Any]] = [["number", "class", "count", "precision", "recall", "f1"]]
        counts = (np.asarray(each).tolist() for each in (hits, labelled, predicted))
        for number, (name, hit, true, found) in enumerate(zip(names, *counts, strict=True)):
            ratios = ((hit, found), (hit, true), (2 * hit, true + found))
            lines.append([number, name, true, *(round(a / b, 4) if b else None for a, b in ratios)])
        self.table("classes", lines)

    def classification(
        self, inputs: Sequence[Any], labels: Sequence[int], logits: Any, names: list[str]
    ) -> list[tuple[int, int]]:
        """Writes a classifier's tables. Returns the worst mistakes' rows and predicted classes."""
        log_probabilities = torch.as_tensor(logits).double().log_softmax(1).numpy()
        true, found = np.array(labels), log_probabilities.argmax(1)
        self.confusion(labels, found.tolist(), names)
        counted = (true[true == found], true, found)
        self.by_class(names, *(np.bincount(each, minlength=len(names)) for each in counted))

        def line(row: int) -> list[Any]:
            probability = round(math.exp(log_probabilities[row].max()), 4)
            return [inputs[row], names[true[row]], names[found[row]], probability]

        faults = (true != found) * -log_probabilities[np.arange(len(true)), true]
        worst = self.mistakes(["input", "label", "predicted", "probability"], faults, line)
        return [(row, int(found[row])) for row in worst]


def _as_markdown(value: Any) -> str:
    text = "" if value is None else " ".join(str(value)[:500].split())
    text = text.encode(errors="replace").decode()
    return "".join(c if c.isalnum() or c in " .," else f"&#{ord(c)};" for c in text)


def captioned(picture: Image.Image, lines: Mapping[str, tuple[str, int]]) -> Image.Image:
    """Puts lines such as "label: NAME" under a picture. Each name comes with its class number."""
    tile, picture = Image.new("RGB", (TILE, TILE + 16 * len(lines) + 6), "white"), picture.copy()
    picture.thumbnail((TILE - 4, TILE - 4))
    tile.paste(picture, (2, TILE - 2 - picture.height))
    for at, (role, (name, number)) in enumerate(lines.items()):
        name, font = drawable(name, number, 13)
        ImageDraw.Draw(tile).text((2, TILE + 16 * at), f"{role}: {name}", "black", font)
    return tile


class _Recorder(Metric):
    """Keeps each row's output, so that a report needs no pass of its own."""

    rows: list[Any]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("rows", [])

    def update(self, output: Any, target: Any) -> None:
        if isinstance(output, Mapping):  # of questions
            output = torch.stack([output["start_logits"], output["end_logits"]], 1)
        self.rows += list(output.detach().float().cpu())

    def compute(self) -> dict[str, Any]:
        return {}


def scores_and_outputs(
    model: Application, args: argparse.Namespace, data: Any, order: Sequence[int], batch_size: Any
) -> tuple[flags.Results, list[torch.Tensor]]:
    """Evaluates the rows in `order`, and returns their outputs in the data's own order.

    The model is compiled again, so save it first. Under torchrun only rank 0 gets the outputs.
    """
    recorder = _Recorder()
    metrics = [*model.compile_defaults()["metrics"], recorder]
    model.compile(metrics=metrics, **flags.execution_options(args))
    if list(order) != list(range(len(data))):
        data = torch.utils.data.DataLoader(data, batch_size, sampler=order, collate_fn=data.collate)
        batch_size = None
    scores = runs.evaluate(model, args, data, batch_size)
    if not recorder.rows:
        return scores, []
    return scores, [recorder.rows[at] for at in np.argsort(order)]
