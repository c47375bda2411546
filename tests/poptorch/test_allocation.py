import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.compiler_core.utils import allocator


def test_freed_memory_is_kept_during_a_call_and_no_longer(monkeypatch):
    applied = []
    monkeypatch.setattr(allocator, "_apply", applied.append)
    poptorch.inferenceModel(nn.Linear(2, 2))(torch.ones(3, 2))
    assert applied == [allocator._KEEPING, allocator._USUAL]
