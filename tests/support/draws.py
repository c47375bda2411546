"""Runs a check on cases that Hypothesis draws: a few in CI, and many under the `slow` marker."""

import hypothesis
import pytest
import torch
from hypothesis import strategies

lengths = pytest.mark.parametrize("length", [1, pytest.param(30, marks=pytest.mark.slow)])


def for_draws(count, check):
    """Returns what `check` gave for each draw. It gets a `random.Random` that Hypothesis seeds."""
    results = []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.randoms(use_true_random=True))
    def run(rng):
        torch.manual_seed(rng.getrandbits(32))
        results.append(check(rng))

    run()
    return results
