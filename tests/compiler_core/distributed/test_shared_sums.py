import functools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipukeras.compiler_core.distributed import shared_sums
from ipukeras.compiler_core.distributed.process_groups import WorkerLost, wait

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int32


def connected(size, seconds=20):
    posted, meet = [None] * size, threading.Barrier(size).wait

    def connect(place):
        def gather(value):
            posted[place] = value
            meet()
            every = list(posted)
            meet()
            return every

        sums = shared_sums.SharedSums(place, seconds)
        assert sums.connect(gather) is None
        return sums

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(connect, range(size)))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_process_gets_the_sum_in_the_order_of_the_ranks(size, monkeypatch):
    monkeypatch.setattr(shared_sums, "_WINDOW_BYTES", 64)
    draw = random.Random(size)
    kinds = [(draw.choice([0, 1, 7, 8, 16, 33, 100]), draw.choice(DTYPES)) for _ in range(60)]
    tensors = [[(9 * torch.randn(n)).to(dtype) for n, dtype in kinds] for _ in range(size)]
    expected = [functools.reduce(torch.add, each) for each in zip(*tensors, strict=True)]

    def add_up(sums, own):
        for first in range(0, len(own), 6):
            wait(*[sums.start(tensor) for tensor in own[first : first + 6]])

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(add_up, connected(size), tensors))
    for own in tensors:
        torch.testing.assert_close(own, expected, rtol=0, atol=0)


def test_a_process_that_is_stuck_or_has_ended_is_an_error():
    ours, theirs = connected(2, seconds=0.05)
    with pytest.raises(WorkerLost, match="stuck"):
        wait(ours.start(torch.ones(1)))
    del theirs
    with pytest.raises(WorkerLost):
        wait(ours.start(torch.ones(1)))
