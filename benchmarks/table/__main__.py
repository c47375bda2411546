"""Times every kind of model through every method, with no option set, against a plain loop.

Each run has a process of its own, and the contenders take turns. A run's time is all that a user
waits for after the imports, with any compiling. The status is 1 if a row failed, or if its results
differ.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import CACHES, empty_caches
from benchmarks.table import flops, loops, measuring, models, report, rows


def _options() -> argparse.Namespace:
    groups = rows.groups(seconds=1)
    kinds = list(dict.fromkeys(group.kind for group in groups))
    methods = list(dict.fromkeys(row.method for group in groups for row in group.rows))
    parser = argparse.ArgumentParser("python -m benchmarks.table", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--sizes", nargs="+", choices=models.SIZES, default=models.SIZES)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seconds", type=float, default=10, help="of a plain run (default: 10)")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of runs (default: 3)")
    parser.add_argument(
        "--against",
        nargs="+",
        choices=loops.OTHER_TRAINERS,
        default=(),
        help="more contenders for fit",
    )
    parser.add_argument(
        "--file", type=Path, help="JSON Lines to append to; all its rows are printed"
    )
    parser.add_argument("--print", action="store_true", help="only print the rows of --file")
    cache = parser.add_mutually_exclusive_group()
    cache.add_argument(
        "--cold",
        action="store_true",
        help="empty the cache of native builds for each run, and not only at the start",
    )
    cache.add_argument("--cache", type=Path, help="keep that cache here, for a table in pieces")
    options = parser.parse_args()
    if options.print and not (options.file and options.file.exists()):
        parser.error("--print needs a --file that exists")
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    return options


def _chosen(options: argparse.Namespace) -> list[rows.Group]:
    groups = [
        dataclasses.replace(group, rows=[r for r in group.rows if r.method in options.methods])
        for group in rows.groups(options.seconds, options.against)
        if group.kind in options.kinds and group.size in options.sizes
    ]
    return [group for group in groups if group.rows]


def _measure(options: argparse.Namespace, file: Path) -> None:
    if not (groups := _chosen(options)):
        sys.exit("No row has one of these kinds, sizes and methods.")
    measuring.import_libraries(groups)
    with empty_caches():  # so that no row is spared the build of our product
        ceiling = measuring.forked(flops.ceiling).result
    with empty_caches():
        if options.cache:
            os.environ.update({name: str(options.cache.resolve() / name) for name in CACHES})
        cache = "cold" if options.cold else "kept" if options.cache else "shared"
        settings = measuring.Settings(options.seconds, options.rounds, cache, ceiling, file)
        for group in groups:
            began = time.perf_counter()
            measuring.measure(group, settings)
            print(
                f"{group.kind}, {group.size}: {time.perf_counter() - began:.0f} s", file=sys.stderr
            )


def main() -> int:
    options = _options()
    with tempfile.TemporaryDirectory() as folder:
        file = (options.file or Path(folder, "rows.jsonl")).resolve()
        if not options.print:
            _measure(options, file)
        records = report.read(file)
    print(report.markdown(records))
    return int(not all(map(report.is_sound, records)))


if __name__ == "__main__":
    sys.exit(main())
