"""Kills a run under default options at random moments, and compares it with an unbroken one.

python -m benchmarks.kills [--kills 20]
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

# Long enough for "auto" to compile it. It has dropout, batch norm, a schedule and validation.
SCRIPT = """
import sys, torch, ipukeras as ik
from torch import nn

torch.manual_seed(0)
x = torch.randn(12_000, 256)
y = x[:, :10].argmax(1)
layers = [nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
model = ik.Model(nn.Sequential(*layers))
rate = ik.schedules.CosineDecay(1e-3, 200_000)
model.compile("adam", "crossentropy", ["accuracy"], learning_rate=rate)
backup = ik.callbacks.BackupAndRestore("backup", save_freq=int(sys.argv[1]))
model.fit(x, y, 20, epochs=150, validation_split=0.05, callbacks=[backup], verbose=0)
model.save_weights("weights.safetensors")
"""


def run(folder: Path, every: int, seconds: float | None = None, after: str = "") -> str:
    """What it said. It is killed `seconds` after it has begun `fit` and said `after`."""
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"IPUKERAS_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", SCRIPT.replace("model.fit", "print(flush=True)\nmodel.fit")]
    with subprocess.Popen(
        [*command, str(every)],
        cwd=folder,
        env=environment,
        text=True,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        said = ""
        for line in process.stdout:
            said += line
            if seconds is not None and after in line:
                time.sleep(seconds)
                os.killpg(process.pid, signal.SIGKILL)
                seconds = None
                after = "killed"
    if process.returncode != (-signal.SIGKILL if after == "killed" else 0) or seconds is not None:
        raise RuntimeError(f"The run ended by itself, with status {process.returncode}:\n{said}")
    return said


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        whole, broken = Path(root, "whole"), Path(root, "broken")
        if "compiling the training step" not in run(whole, 1000):
            raise RuntimeError("The run never changed tier.")
        for number in range(kills):
            if number == 3 * kills // 4:
                shutil.rmtree(broken / "cache")
            if number < kills // 3:  # around the change of tier, with backups between its updates
                said = run(broken, rng.choice([1, 3]), rng.uniform(0, 1 + number) ** 2 / 4)
            else:
                said = run(broken, 97, rng.uniform(0, 1), after="compiled ")
            print(f"kill {number + 1}:", " / ".join(said.split("ipukeras: ")).replace("\n", ""))
        run(broken, 1000)
        ours, theirs = (load_file(folder / "weights.safetensors") for folder in (whole, broken))
    are_same = all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)
    print(f"After {kills} kills the weights are {'identical' if are_same else 'DIFFERENT'}.")
    return int(not are_same)


if __name__ == "__main__":
    sys.exit(main())
