"""Properties of the parts that need no second process."""

import random

import pytest
import torch

from ipukeras.compiler_core.distributed import pipeline_stage, serialization
from ipukeras.compiler_core.distributed.state_sync import fingerprint
from ipukeras.compiler_core.distributed.topology import Mesh

TYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64)


def test_any_tensor_survives_packing_and_dense_ones_keep_their_strides():
    draw = random.Random(0)
    for _ in range(200):
        shape = [draw.choice((0, 1, 2, 5, 30)) for _ in range(draw.randint(0, 4))]
        whole = (torch.rand(shape) * 2).floor().to(draw.choice(TYPES))
        whole = whole.permute(draw.sample(range(len(shape)), len(shape)))
        views = [whole, whole.expand(3, *whole.shape), whole[..., 1::2] if shape else whole]
        copies = serialization.unpack(serialization.pack(views))
        torch.testing.assert_close(copies, views, atol=0, rtol=0)
        if min(shape, default=2) > 1:
            assert copies[0].stride() == whole.stride()


@pytest.mark.parametrize("change", [torch.neg, torch.t, lambda w: w.flip(0), lambda w: w * 1.0001])
def test_a_fingerprint_notices_a_change_through_data(change):
    weight = torch.nn.Parameter(torch.randn(33, 33))
    before = fingerprint(weight)
    assert fingerprint(weight.clone()) == before
    weight.data.copy_(change(weight.data.clone()))
    assert fingerprint(weight) != before


def test_replicas_take_every_micro_batch_once_in_even_runs():
    for replicas in range(1, 7):
        for count in range(1, 20):
            runs = [
                Mesh(replicas, 1).micro_batches_of(replica, count) for replica in range(replicas)
            ]
            assert [number for run in runs for number in run] == list(range(count))
            assert len(runs[0]) - len(runs[-1]) in (0, 1)


@pytest.mark.parametrize("name", ["1f1b", "gpipe"])
def test_schedules_keep_as_many_micro_batches_in_flight_as_is_documented(name):
    for stages in range(2, 6):
        for count in range(1, 12):
            for number in range(stages):
                passes = pipeline_stage.schedule(name, stages, number, count)
                in_flight = torch.tensor([1 - 2 * each for each in passes]).cumsum(0)
                assert (len(passes), in_flight.min(), in_flight[-1]) == (2 * count, 0, 0)
                is_bounded = name == "1f1b" and count >= stages
                assert in_flight.max() == (stages - number if is_bounded else count)
