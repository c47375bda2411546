"""`ik.Model` takes `pipeline` and `recompute` from PopTorch's marks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras import poptorch
from ipukeras.compiler_core import marks
from tests.poptorch.support import assert_same_state, plain_step, rows, with_twin


class Annotated(nn.Module):
    def __init__(self, ipus=(0, 0, 0), has_checkpoint=False):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(3, 2)
        self.ipus, self.has_checkpoint = ipus, has_checkpoint

    def forward(self, x):
        for ipu, layer in zip(self.ipus, (self.first, self.second, self.head), strict=True):
            with poptorch.Block(ipu_id=ipu):
                x = layer(x)
                if self.has_checkpoint:
                    x = poptorch.recomputationCheckpoint(x)
        return x


def begun(*ipus):
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    for layer, ipu in zip(module, ipus, strict=True):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    return module


@pytest.mark.parametrize(
    ("module", "stages"),
    [
        (lambda: begun(0, 0, 1), ("2",)),
        (lambda: begun(1, 1, 0), ("2",)),
        (lambda: begun(None, None, None), ("1", "2")),
        (Annotated, ()),
        (lambda: Annotated((0, 1, 0)), ("second", "head")),
    ],
)
def test_a_stage_begins_where_the_ipu_changes(module, stages):
    module = module()
    assert marks.observe_marks(module, lambda: module(torch.ones(3))).stages == stages
    if isinstance(module, nn.Sequential):
        assert tuple(marks.marked_stages(module)) == stages


def plan_after_fit(module, **options):
    """Fits, and checks the weights against a plain loop."""
    module, twin = with_twin(module)
    model, (x, y) = ik.Model(module), rows(10)
    model.compile("sgd", "mse", learning_rate=0.01, jit_compile=False, device="cpu", **options)
    model.fit(x, y, batch_size=5, shuffle=False, verbose=0)
    for inputs, targets in zip(x.split(5), y.split(5), strict=True):
        plain_step(twin, F.mse_loss(twin(inputs), targets))
    assert_same_state(module, twin)
    return model, model._state.setup.plan


def test_checkpoints_stand_for_recompute_unless_it_is_given():
    assert plan_after_fit(Annotated(has_checkpoint=True))[1].recompute == ("first", "second")
    _, plan = plan_after_fit(Annotated((0, 1, 1), True), recompute=False, pipeline=1)
    assert (plan.recompute, plan.pipeline) == (None, None)


def test_blocks_of_both_kinds_make_a_pipeline():
    _alive, plan = plan_after_fit(begun(0, 0, 1))  # so that the second model shares its workers
    assert plan.pipeline == ("2",)
    _, plan = plan_after_fit(Annotated((0, 1, 1), has_checkpoint=True))
    assert (plan.pipeline, plan.recompute) == (("second",), ("first", "second"))
