"""A graph's first replay may differ from the eager pass by rounding, and by nothing else."""

import pytest
import torch

from ipukeras.compiler_core.cuda.comparison import agree, fingerprint
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.utils import trees


def results():
    return {
        "loss": torch.tensor([2.0, 300.0], dtype=torch.float64),
        "logits": torch.randn(50, 3).index_fill(1, torch.tensor(2), -torch.inf),
        "classes": torch.randint(9, (50,)),
        "large": torch.randn(300, 200),
        "small": 0.02 * torch.randn(7),
        "noise": 1e-7 * torch.randn(7),
        "statistics": torch.rand(4),
    }


def summary(found):
    gradients = [found["large"], None, found["small"], found["noise"]]
    outcome = Outcome(found["loss"], (), [found["logits"], found["classes"]], gradients)
    return fingerprint(outcome, [found["statistics"]])


def test_rounding_is_no_difference():
    first = results()
    second = trees.map_tensors(lambda t: t * (1 + 1e-5) if t.is_floating_point() else t, first)
    assert agree(summary(first), summary(second | {"noise": -first["noise"]}), False)


@pytest.mark.parametrize("name", [name for name in results() if name != "noise"])
@pytest.mark.parametrize(
    "change",
    [lambda t: t.flip(0), torch.zeros_like, lambda t: -t, lambda t: t[1:]],
    ids=["order", "zeros", "sign", "shape"],
)
def test_anything_else_is(name, change):
    first = results()
    second = first | {name: change(first[name])}
    assert not any(agree(summary(second), summary(first), halves) for halves in (False, True))


def test_a_large_value_between_the_samples_shows_in_the_norm():
    first = results()
    second = first | {"large": first["large"].clone()}
    second["large"][1, 1] = 100
    assert not agree(summary(second), summary(first), False)
