import copy

import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch


class Calls(nn.Module):
    """A module whose `forward` is `function(self, *args)`, with the given attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Regression(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.body = nn.Linear(3, 2) if body is None else body

    def forward(self, x, y=None):
        output = self.body(x)
        return output if y is None else (output, F.mse_loss(output, y))


def rows(count, dtype=torch.float32):
    return torch.randn(count, 3).to(dtype), torch.randn(count, 2).to(dtype)


def batching(iterations=1, accumulation=1, replicas=1):
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options


def infer(function, *args, options=None):
    return poptorch.inferenceModel(Calls(lambda _, *given: function(*given)), options)(*args)


def with_twin(module):
    return module, copy.deepcopy(module)


def plain_step(module, loss, lr=0.01):
    gradients = torch.autograd.grad(loss, list(module.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(module.parameters(), gradients, strict=True):
            weight -= lr * gradient


def assert_same_state(first, second, **tolerances):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances)
