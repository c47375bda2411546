"""Run each from the repository root, as `python -m benchmarks.speed`, on an idle machine."""
