"""Replicas and `shard` against hand-written DDP and FSDP2 loops, each under torchrun. Needs Linux.

The contenders take turns. An update's time is the median gap between two requests for a batch.
Growth is the peak resident size less the size after the imports, and ours includes a backup.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import ipukeras as ik
from benchmarks.processes import peak_mebibytes
from benchmarks.timing import ratios, spread

WIDTH, TOKENS, ROWS, CLASSES = 1024, 16, 4, 1000  # rows for each rank
BASELINES = {"replicas": "DDP", "optimizer": "DDP", "weights": "FSDP2"}


def network(layers: int) -> nn.Sequential:
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, batch_first=True) for _ in range(layers)
    ]
    return nn.Sequential(nn.Embedding(CLASSES, WIDTH), *blocks, nn.Linear(WIDTH, CLASSES))


def _batches(rows: int, updates: int, times: list[float]) -> Iterator[Any]:
    for _ in range(updates):
        times.append(time.perf_counter())
        yield torch.randint(CLASSES, (2, rows, TOKENS)).unbind()
    times.append(time.perf_counter())


def _by_hand(name: str, options: argparse.Namespace, times: list[float]) -> None:
    distributed.init_process_group("gloo")
    module: Any = network(options.layers)
    if name == "DDP":
        module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        mesh = distributed.init_device_mesh("cpu", (options.ranks,))
        for block in (*module, module):
            fully_shard(block, mesh=mesh)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
    for x, y in _batches(ROWS, options.updates, times):
        nn.functional.cross_entropy(module(x).flatten(0, 1), y.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()


def _fit(name: str, options: argparse.Namespace, times: list[float]) -> None:
    with torch.device("meta"):
        model = ik.Model(network(options.layers))
    execution: dict[str, Any] = {"shard": None if name == "replicas" else name, "device": "cpu"}
    model.compile("adamw", "crossentropy", learning_rate=1e-5, class_axis=-1, **execution)
    backup = ik.callbacks.BackupAndRestore(Path(options.folder, "backup"), delete_checkpoint=False)
    batches = _batches(ROWS * options.ranks, options.updates, times)
    model.fit(batches, verbose=0, callbacks=[backup] if name == "weights" else [])


def _as_rank(options: argparse.Namespace) -> None:
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    before, times = peak_mebibytes(), list[float]()
    (_fit if options.contender in BASELINES else _by_hand)(options.contender, options, times)
    gaps = [after - start for start, after in itertools.pairwise(times[1:])]
    found = [peak_mebibytes() - before, gaps, time.perf_counter() - times[-1] if times else 0]
    Path(options.folder, f"{os.environ['RANK']}.json").write_text(json.dumps(found))


def _run(name: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={options.ranks}",
        ]
        own = ["-m", __spec__.name, *sys.argv[1:], f"--contender={name}", f"--folder={folder}"]
        settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
        subprocess.run(
            [*launcher, "--master-addr=127.0.0.1", *own], env=os.environ | settings, check=True
        )
        ranks = [json.loads(Path(folder, f"{n}.json").read_text()) for n in range(options.ranks)]
    seconds, growth = statistics.median(ranks[0][1]), ", ".join(f"{each[0]:.0f}" for each in ranks)
    print(f"| {name} | {seconds:.2f} | {ranks[0][2]:.1f} | {growth} |", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(BASELINES))
    for name, default in {"ranks": 4, "layers": 17, "updates": 5, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("contender", "folder"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return _as_rank(options)
    seconds: dict[str, list[float]] = {
        n: [] for mode in options.modes for n in (mode, BASELINES[mode])
    }
    print("| | Seconds an update | After the last | Growth of each rank, MiB |\n|---|---|---|---|")
    for number in range(options.rounds):
        for name in list(seconds)[:: -1 if number % 2 else 1]:
            seconds[name].append(_run(name, options))
    for mode in options.modes:
        baseline = BASELINES[mode]
        print(f"{mode} / {baseline}: {spread(ratios(seconds[mode], seconds[baseline]))}")


if __name__ == "__main__":
    main()
