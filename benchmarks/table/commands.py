"""The applications' commands, from files on disk, against plain scripts. A run is one turn."""

import contextlib
import importlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.table import files, flops, scripts
from benchmarks.table.loops import Result
from benchmarks.table.turns import Turns

ACTIONS = ("train", "evaluate", "predict")
_FEWEST_ROWS = 20


def _write_detector() -> None:
    Path("threshold").write_text(str(files.detector()))


class Application(NamedTuple):
    """The two rates are the rows that a plain script gets through in a second, on two cores."""

    name: str
    write_data: Callable[[dict[str, int]], None]
    write_model: Callable[[], None]
    script: Callable[[], Any]
    training_rate: int
    scoring_rate: int

    def counts(self, seconds: float) -> dict[str, int]:
        trained = seconds * self.training_rate / scripts.EPOCHS
        counts = {"train": trained, "val": trained / 8, "test": seconds * self.scoring_rate}
        return {split: max(round(count), _FEWEST_ROWS) for split, count in counts.items()}

    def prepare(self, seconds: float) -> dict[str, int]:
        import transformers

        transformers.logging.disable_progress_bar()
        for module in ("command", "training" if self.name == "image" else "actions"):
            importlib.import_module(f"ipukeras.applications.{self.name}.{module}")
        self.write_data(self.counts(seconds))
        self.write_model()
        return self.counts(seconds)

    def survey(self, counts: dict[str, int]) -> dict[str, float]:
        """Scales one batch's FLOPs to all the rows."""
        script = self.script()
        batch = next(iter(script.loader("test", _FEWEST_ROWS)))
        forward, both = (each / _FEWEST_ROWS for each in flops.count(lambda: script.loss(batch)))
        epoch, scoring = both * counts["train"] + forward * counts["val"], forward * counts["test"]
        return {"train": scripts.EPOCHS * epoch, "evaluate": scoring, "predict": scoring}

    def plain(self, action: str, _: Any, turns: Turns) -> Result:
        turns.count = 1
        return getattr(self.script(), action)()

    def ours(self, action: str, _: Any, turns: Turns) -> Result:
        from ipukeras.applications import cli

        printed = io.StringIO()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed):
            if cli.main([self.name, action, *self._flags(action, folder), "--json", "--verbose=0"]):
                raise RuntimeError(f"ipukeras {self.name} {action} failed.")
            results = json.loads(printed.getvalue().splitlines()[-1])
            return self._result(action, results)

    def _flags(self, action: str, folder: str) -> list[str]:
        model = "--checkpoint=detector.pt" if self.name == "yolo" else "--weights=weights"
        if action == "train":
            return [model, "--data=data", f"--epochs={scripts.EPOCHS}", f"--output={folder}/run"]
        flags = [model, "--data=data", "--split=test"]
        if action == "predict" and self.name == "yolo":
            flags.append(f"--score-threshold={Path('threshold').read_text()}")
        return flags

    def _result(self, action: str, results: dict[str, Any]) -> Result:
        if action == "train":
            return {"recipe's loss": results["train_loss"]}
        if action == "evaluate":
            return {"mean loss" if self.name == "yolo" else "loss": results["loss"]}
        rows = results["predictions"]
        if self.name == "yolo":
            return {"best score": max(box["score"] for row in rows for box in row["detections"])}
        return {"scores": sorted(row["probability"] for row in rows)}


APPLICATIONS = [
    Application("image", files.image_folders, files.resnet18, scripts.Images, 18, 60),
    Application("bert", files.text_tables, files.minilm, scripts.Texts, 36, 130),
    Application("yolo", files.detection_folders, _write_detector, scripts.Detector, 36, 110),
]
