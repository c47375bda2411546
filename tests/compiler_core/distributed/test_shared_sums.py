import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipukeras.compiler_core.distributed import shared_sums
from ipukeras.compiler_core.distributed.process_groups import WorkerLost, wait

DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int32


def connected(folder, size, seconds=20):
    meet = threading.Barrier(size).wait
    with ThreadPoolExecutor(size) as threads:
        make = functools.partial(shared_sums.SharedSums, folder)
        return list(threads.map(lambda place: make(place, size, seconds, meet), range(size)))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_process_gets_the_sum_in_the_order_of_the_ranks(size, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_sums, "_WINDOW_BYTES", 64)
    draw = random.Random(size)
    kinds = [(draw.choice([0, 1, 7, 8, 16, 33, 100]), draw.choice(DTYPES)) for _ in range(60)]
    tensors = [[(9 * torch.randn(n)).to(dtype) for n, dtype in kinds] for _ in range(size)]
    expected = [functools.reduce(torch.add, each) for each in zip(*tensors, strict=True)]

    def add_up(sums, own):
        for first in range(0, len(own), 6):
            wait(*[sums.start(tensor) for tensor in own[first : first + 6]])

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(add_up, connected(tmp_path, size), tensors))
    for own in tensors:
        torch.testing.assert_close(own, expected, rtol=0, atol=0)


def test_a_process_that_is_stuck_or_has_ended_is_an_error(tmp_path):
    ours, theirs = connected(tmp_path, 2, seconds=0.05)
    with pytest.raises(WorkerLost, match="stuck"):
        wait(ours.start(torch.ones(1)))
    del theirs
    with pytest.raises(WorkerLost):
        wait(ours.start(torch.ones(1)))
