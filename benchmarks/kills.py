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
model.fit(x, y, 20, epochs=300, validation_split=0.05, callbacks=[backup], verbose=0)
model.save_weights("weights.safetensors")
"""


def run(folder: Path, every: int, seconds: float | None = None) -> str | None:
    """What it said, or None if it was killed first. `seconds` count from the start of `fit`."""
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
        process.stdout.readline()
        try:
            said = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return None
    if process.returncode:
        raise RuntimeError(said)
    return said


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        whole, broken = Path(root, "whole"), Path(root, "broken")
        began = time.perf_counter()
        if "compiling the training step" not in (run(whole, 1000) or ""):
            raise RuntimeError("The run never changed tier.")
        seconds = time.perf_counter() - began
        for number in range(kills):
            # The first are killed around the change of tier, with backups between its updates.
            is_early = number < kills // 4
            if number == kills // 2:
                shutil.rmtree(broken / "cache", ignore_errors=True)
            limit = rng.uniform(0, 3) if is_early else rng.uniform(2, 2 + seconds / 5)
            if run(broken, rng.choice([1, 3]) if is_early else 97, limit) is not None:
                raise RuntimeError(f"The run ended after only {number} kills.")
        print(run(broken, 1000))
        files = {(folder / "weights.safetensors").read_bytes() for folder in (whole, broken)}
    print(f"After {kills} kills the weights are {'identical' if len(files) == 1 else 'DIFFERENT'}.")
    return len(files) - 1


if __name__ == "__main__":
    sys.exit(main())
