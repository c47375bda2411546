import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_half_precision_pipeline_learns_real_images(fashion_mnist, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example", "--rows", "1200", "--epochs", "1"])
    runpy.run_path(str(EXAMPLES / "poptorch_fashion_mnist.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("Test accuracy:")[1]) > 0.5
