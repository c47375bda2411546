"""Predicts with onnxruntime. Neither the export nor the opening of the session is timed."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.table import loops
from benchmarks.table.data import Workload, inputs_of
from benchmarks.table.turns import Turns

_FILE = Path("model.onnx")


def export(work: Workload) -> None:
    x = inputs_of(work.collate(list(range(work.batch_size))))
    options: dict[str, Any] = {"args": (x,)}
    if isinstance(x, dict):
        shapes = {name: {1: torch.export.Dim.DYNAMIC} for name in x}
        options = {"kwargs": x, "dynamic_shapes": shapes}
    torch.onnx.export(work.module.eval(), f=_FILE, verbose=False, **options)


def predict(work: Workload, turns: Turns) -> loops.Result:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_FILE, options, ["CPUExecutionProvider"])
    names, outputs = [each.name for each in session.get_inputs()], []
    turns.start_clock()
    for x in loops.batches(work, turns, with_targets=False):
        feed = {name: (x[name] if isinstance(x, dict) else x).numpy() for name in names}
        outputs.append(session.run(None, feed)[0])
    return loops.corner(work, np.concatenate(outputs))
