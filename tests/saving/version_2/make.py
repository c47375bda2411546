"""Wrote `files.tar.xz`, with the release 1741afc. Its `recorded.pt` has what that then did.

Run as `python -m tests.saving.version_2.make`.
"""

import contextlib
import copy
from pathlib import Path

import safetensors.torch
import torch

from tests.saving.version_2 import runs
from tests.support.files import Crash, at_call, points, table
from tests.support.old_files import anonymous_folder, pack, snapshot

ARCHIVE = Path(__file__).parent / "files.tar.xz"
WEIGHTS = ["plain", "trainable_only"]
PRETRAINED = ["transformers", "lora"]
STOPPED_AT = {"logged": 14, "second_fit": 15}  # the update; for the others, 10


def logged_files():
    """What the callbacks of `runs.logged` have left in the working folder."""
    curves = [("train", "batch_loss"), ("train", "epoch_loss"), ("validation", "epoch_loss")]
    best = sorted(map(str, Path().glob("*.safetensors")))
    return {
        "names": sorted(file.name for file in Path().iterdir() if file.is_file()),
        "rows": [{key: float(cell) for key, cell in row.items()} for row in table("log.csv")],
        "curves": [points(f"logs/{part}", tag) for part, tag in curves],
        "best": {name: safetensors.torch.load_file(name) for name in best},
        "highest": torch.load("highest.pt")["model_state_dict"],
    }


def save(name):
    """Records the model that was saved, so that nothing depends on the release's own loading."""
    model, options = runs.trained(name), runs.SAVE_OPTIONS.get(name, {})
    model.save(f"saved/{name}.pt", **options)
    if name in WEIGHTS:
        model.save_weights(f"saved/{name}.safetensors", **options)
    if name in PRETRAINED:
        model.save_pretrained(f"saved/{name}")
    if name == "without_optimizer":
        model.optimizer.state.clear()
    saved = copy.deepcopy(snapshot(model))
    return {"saved": saved, "next": snapshot(runs.gone_on(name, model))}


def back_up(name):
    run, folder = runs.BACKED_UP[name], Path("backups", name)
    with anonymous_folder():
        recorded = {"unbroken": snapshot(run(0))}
        if name == "logged":
            recorded["files"] = logged_files()
    folder.mkdir(parents=True)
    with contextlib.chdir(folder), contextlib.suppress(Crash):
        run(0, at_call("on_train_batch_end", STOPPED_AT.get(name, 10), Crash))
        raise AssertionError(f"{name} was not stopped")
    return recorded


def main():
    with anonymous_folder():
        recorded = {"saved": {name: save(name) for name in runs.SAVED}}
        recorded["backups"] = {name: back_up(name) for name in runs.BACKED_UP}
        torch.save(recorded, "recorded.pt")
        pack(".", ARCHIVE)


if __name__ == "__main__":
    main()
