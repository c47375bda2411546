"""What the progress bar, CSVLogger and per-epoch TensorBoard together add to a `fit`."""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import ipukeras as ik
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS


class _Terminal(io.StringIO):
    """Makes the bar draw itself, as it does for a person."""

    def isatty(self) -> bool:
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="cnn", choices=WORKLOADS)
    parser.add_argument("--updates", type=int, default=50, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=2, help="in a fit")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--eager", action="store_true")
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.workload]
    x, y = workload.data(arguments.updates)
    model = ik.Model(workload.module())
    model.compile("adam", "crossentropy", ["accuracy"], jit_compile=not arguments.eager)

    def bare() -> None:
        model.fit(x, y, workload.batch_size, arguments.epochs, verbose=0)

    def logged() -> None:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(_Terminal()):
            loggers = [
                ik.callbacks.CSVLogger(Path(folder, "log.csv")),
                ik.callbacks.TensorBoard(folder),
            ]
            model.fit(x, y, workload.batch_size, arguments.epochs, verbose=1, callbacks=loggers)

    seconds = interleave({"bare": bare, "logged": logged}, arguments.rounds)
    costs = [100 * (ratio - 1) for ratio in ratios(seconds["logged"], seconds["bare"])]
    print(f"A fit without callbacks: {spread(seconds['bare'])} s")
    low, middle, high = min(costs), statistics.median(costs), max(costs)
    print(f"The bar, CSV and TensorBoard add {middle:.1f}% (from {low:.1f}% to {high:.1f}%)")


if __name__ == "__main__":
    main()
