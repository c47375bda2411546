"""Draws the results that `benchmarks.speed --json` wrote."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (name, contenders) in zip(panels, results.items(), strict=True):
        times = {who: statistics.median(each["ratios"]) for who, each in contenders.items()}
        speeds = [times["plain"] / time for time in times.values()]
        colours = ["#d9480f" if who == "ipukeras" else "#adb5bd" for who in times]
        panel.bar_label(panel.barh(list(times), speeds, color=colours), fmt="%.2f", padding=2)
        panel.set(title=name, xlim=(0, 1.25 * max(speeds)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Updates a second, relative to a plain PyTorch loop", fontsize=10)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
