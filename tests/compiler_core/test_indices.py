"""A bad index or label is reported, and its kernel gets a harmless value."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core.utils import indices
from tests.support.training import assert_same, compiled, fit

# Each takes a table of 4 by 3, and four numbers that must be from 0 to 2.
CALLS = {
    "embedding": lambda t, n: F.embedding(n, t.T),
    "embedding with max_norm": lambda t, n: (
        F.embedding(n, t.T.detach().clone(), max_norm=1) * t.sum()
    ),
    "embedding_bag": lambda t, n: F.embedding_bag(n[None], t.T.contiguous()),
    "gather": lambda t, n: t.gather(1, n[:, None]),
    "index": lambda t, n: t[:, n],
    "index_put": lambda t, n: t.T.index_put((n,), t.new_ones(()), accumulate=True),
    "index_select": lambda t, n: t.index_select(1, n),
    "index_add": lambda t, n: t.T.index_add(0, n, t.new_ones(4, 4)),
    "scatter": lambda t, n: t.scatter(1, n[:, None], 1.0),
    "take": lambda t, n: t[0].take(n),
    "cross_entropy": F.cross_entropy,
    "cross_entropy on pixels": lambda t, n: F.cross_entropy(t.T[None, ..., None], n[None, :, None]),
    "multi_margin_loss": F.multi_margin_loss,
    "multilabel_margin_loss": lambda t, n: F.multilabel_margin_loss(t, n[:, None].repeat(1, 3)),
    "binary_cross_entropy": lambda t, n: F.binary_cross_entropy(t[:, 0].sigmoid(), n / 2),
}
ON_A_GPU = CALLS | {
    "one_hot": lambda t, n: t * F.one_hot(n, 3),
    "bytes": lambda t, n: F.cross_entropy(t, n.byte()),
    "another stream": lambda t, n: on_another_stream(t, n),
    "index after a mask": lambda t, n: t[t[:, 0] < 9, n],
}
GOOD, BAD = torch.tensor([0, 2, 1, 2]), torch.tensor([0, 3, 1, 2])


def on_another_stream(table, numbers):
    if table.is_cpu:
        return table[:, numbers]
    stream, outer = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        result = table[:, numbers]
    outer.wait_stream(stream)
    return result


def test_a_range_may_be_wider_than_the_type():
    labels = torch.tensor([0, 156, 255], dtype=torch.uint8)
    assert indices.Range(0, 299, -100).clamp(labels).tolist() == [0, 156, 255]
    assert indices.Range(-9, 9, -100).clamp(labels).tolist() == [0, 9, 9]


@pytest.mark.gpu
def test_a_metric_of_ones_own_is_checked_too():
    import torchmetrics

    class Chosen(torchmetrics.MeanMetric):
        def update(self, output, target):
            super().update(output.gather(1, target[:, None]))

    model = compiled(nn.Linear(3, 3), metrics=[Chosen()], device="cuda")
    with pytest.raises(IndexError, match="gather got -100"):
        fit(model, torch.randn(4, 3), torch.tensor([0, -100, 1, 2]))


def value_and_gradient(call, table, numbers):
    table = table.clone().requires_grad_()
    result = call(table, numbers)
    return result, torch.autograd.grad(result.square().sum(), table)


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_clamps_a_bad_number_and_leaves_good_ones_alone(name):
    table = torch.randn(4, 3)
    with indices.ClampedIndices() as clamped:
        found = value_and_gradient(CALLS[name], table, GOOD)
    assert clamped.all_in_range()
    torch.testing.assert_close(found, value_and_gradient(CALLS[name], table, GOOD))
    with indices.ClampedIndices() as clamped:
        CALLS[name](table, BAD)
    assert not clamped.all_in_range()


class Calling(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.table = name, nn.Parameter(torch.randn(4, 3))

    def forward(self, numbers):
        return ON_A_GPU[self.name](self.table, numbers).square().mean()


@pytest.mark.gpu
def test_an_expanded_index_stays_so():
    table = torch.randn(4, 500, device="cuda", requires_grad=True)
    with indices.checked(table.device):
        result = table.gather(0, GOOD.cuda()[:, None].expand(-1, 500))
    assert result.grad_fn._saved_index.stride() == (1, 0)
    assert torch.equal(result, table[GOOD])


class OwnBackward(ik.Model):
    def train_step(self, data):
        self.optimizer.zero_grad()
        self.module(data).backward()
        self.optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [ik.Model, OwnBackward])
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_bad_number_on_a_gpu_is_named_and_costs_no_weight(name, kind):
    model = kind(Calling(name))
    expected = compiled(copy.deepcopy(model.module), loss=None)
    model.compile("sgd", device="cuda")
    with pytest.raises(
        (IndexError, ValueError), match=r"out of range: \w+ got (3|1.5), but takes -?\d to \d"
    ):
        fit(model, torch.cat([GOOD, GOOD, BAD, GOOD]), batch_size=4)
    fit(expected, torch.cat([GOOD, GOOD]), batch_size=4)
    assert_same(model.module.cpu(), expected.module)
