"""The table of `make bench` measures rows, and judges them as it says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.table import flops, measuring, report


def test_two_rows_are_measured_and_stored(tmp_path):
    flags = (
        f"--kinds readme --methods fit one_row --seconds 0.002 --rounds 2 --file {tmp_path}/rows"
    )
    # Measuring the ceiling would take longer than the rest.
    script = "from benchmarks.table import __main__ as table, flops\n"
    script += "flops.ceiling = lambda: 1e11\nraise SystemExit(table.main())"
    command = [sys.executable, "-c", script, *flags.split()]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    records = list(map(json.loads, (tmp_path / "rows").read_text().splitlines()))
    assert [len(each["seconds"]["ours"]) for each in records] == [2, 2]
    assert run.stdout.count("| agree |") == 2


def record(kind, ours, flops=0):
    measured = {"seconds": {"plain": [12], "ours": [ours]}, "peak": {"plain": 100, "ours": 100}}
    measured |= {"count": 1, "flops": flops, "ceiling": 1, "differences": {}}
    row = {"kind": kind, "size": "small", "method": "fit", "baseline": "plain", "asked": 2.0}
    return row | measured | {"cache": "cold", "length": 10, "machine": "a processor"}


def test_the_worst_row_comes_first_and_the_ceiling_excuses_no_row_under_the_least_ratio():
    records = [record("a", 3), record("b", 8, 7), record("c", 12, 12), record("d", 9, 7)]
    text = report.markdown(records)
    cells = [line.split(" | ") for line in text.splitlines()[2:6]]
    assert [(each[0][-1], each[7]) for each in cells] == [
        ("c", "no"),
        ("d", "no"),
        ("b", "yes"),
        ("a", "yes"),
    ]
    assert f"4 rows: {8**0.25:.2f}" in text


@pytest.mark.parametrize("found", [[1.0, 2.01], [1.0, float("nan")], [1.0]])
def test_another_output_is_noticed(found):
    assert measuring.differences({"output": [1.0, 2.0]}, {"output": found})
    assert not measuring.differences({"output": [1.0, 2.0]}, {"output": [1.0, 2.00001]})


@pytest.mark.parametrize(
    ("layer", "shape", "products"),
    [
        (nn.LSTM(4, 6), (5, 2, 4), 5 * 2 * 4 * 6 * (4 + 6)),
        (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5), 2 * 4 * 9 * 9),
        (
            lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
            (1, 2, 5, 8),
            2 * 2 * 25 * 8,
        ),
    ],
)
def test_the_layers_that_torch_miscounts_are_counted(layer, shape, products):
    x = torch.rand(shape, requires_grad=True)
    assert flops.count(lambda: layer(x)[0].sum()) == (2 * products, 6 * products)
