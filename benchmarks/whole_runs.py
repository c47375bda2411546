"""Times whole scripts from the start of their process, with `jit_compile="auto"`.

For each count of epochs it runs the plain loop, then `fit` with empty caches, and with `--again`
the same script a second time.
"""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

from benchmarks import contenders
from benchmarks.processes import empty_caches, peak_mebibytes
from benchmarks.speed import MODELS, make_job


def script(contender: str, name: str, batches: int, epochs: int) -> dict[str, Any]:
    job, compiled_at = make_job(name, batches=batches), None
    if contender == "plain":
        run = contenders.loop(job)
        for _ in range(epochs):
            run()
    else:
        import logging

        def note(record: logging.LogRecord) -> bool:
            nonlocal compiled_at
            if record.getMessage().startswith(("compiled in", "loaded")):
                compiled_at = time.time()
            return False

        logging.getLogger("ipukeras").addFilter(note)
        contenders.our_model(job, "auto").fit(job.x, job.y, job.batch_size, epochs, verbose=0)
    return {"compiled_at": compiled_at, "peak": peak_mebibytes() - job.x.nbytes / 2**20}


def _timed(*arguments: Any) -> tuple[float, str]:
    command = [sys.executable, "-m", __spec__.name, "--script", json.dumps(arguments)]
    began = time.time()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds, ready = time.time() - began, result["compiled_at"]
    tier = f"compiled from {ready - began:.1f} s" if ready else "eager"
    return seconds, f"{seconds:.1f} s, {tier}, {result['peak']:.0f} MiB besides the data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="cnn", choices=MODELS)
    parser.add_argument("--batches", type=int, default=100, help="in an epoch")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 10, 50])
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--no-plain", action="store_true", help="to see how fit alone scales")
    parser.add_argument("--script", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script:
        print(json.dumps(script(*options.script)))
        return
    for epochs in options.epochs:
        work, plain = (options.workload, options.batches, epochs), None
        print(f"{options.workload}, {epochs} epochs of {options.batches} batches")
        if not options.no_plain:
            plain, text = _timed("plain", *work)
            print(f"  plain loop: {text}", flush=True)
        with empty_caches():
            for title in ("cold", "again")[: 1 + options.again]:
                seconds, text = _timed("ipukeras", *work)
                ratio = f", {seconds / plain:.2f} of the plain loop's time" if plain else ""
                print(f"  fit, {title}: {text}{ratio}", flush=True)


if __name__ == "__main__":
    main()
