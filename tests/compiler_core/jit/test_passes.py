import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ipukeras.compiler_core.jit.passes import aliases, group_norm
from ipukeras.compiler_core.kernels import (
    convolutions,
    native,
    products,
    unfolded,
)
from ipukeras.compiler_core.memory.op_counter import OpCounter
from ipukeras.compiler_core.precision import widen
from tests.support.training import assert_same, compiled, fit, sgd


@pytest.fixture
def transforms():
    if native.library("winograd") is None:
        pytest.skip("needs a C++ compiler with OpenMP")


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes]


def agrees_with_eager(module, x, y, **options):
    """Trains and predicts in both tiers. Returns the products that each needed to train."""
    models = [
        compiled(copy.deepcopy(module), sgd, jit_compile=jit, **options) for jit in (True, False)
    ]
    for model in models:
        fit(model, x, y, batch_size=len(y), epochs=2)
    assert_same(models[0].module, models[1].module, 5e-5)
    torch.testing.assert_close(
        *(model.predict_on_batch(x) for model in models), rtol=1e-4, atol=1e-4
    )
    counts = []
    for model in models:
        for _ in range(2):  # a dispatch mode asks for a new trace, which it would count too
            with OpCounter() as counter:
                model.train_on_batch(x, y)
        counts.append(counter.account.flops)
    return counts


def random_geometry(rng):
    """A filter's taps, an image's size, and the stride, padding and dilation."""
    taps, stride, dilation = ([rng.randint(1, most) for _ in "yx"] for most in (5, 3, 2))
    reach = [(count - 1) * gap for count, gap in zip(taps, dilation, strict=True)]
    padding = [rng.randint(0, each) for each in reach]
    size = [
        max(far + 1 - 2 * pad, 1) + rng.randint(0, 12)
        for far, pad in zip(reach, padding, strict=True)
    ]
    return taps, size, (stride, padding, dilation)


def found_and_exact(kernel, images, filters, pairs):
    """The result and both gradients, together and alone: ours, and torch's in float64."""
    exact = [tensor.double().requires_grad_() for tensor in (images, filters)]
    result = functional.conv2d(exact[0].movedim(3, 1), exact[1], None, *pairs).movedim(1, 3)
    gradient = torch.randn(result.shape, dtype=images.dtype)
    found = [
        kernel.forward(images, filters, pairs),
        *kernel.backward(gradient, images, filters, pairs, [True, True]),
        kernel.backward(gradient, images, filters, pairs, [True, False])[0],
        kernel.backward(gradient, images, filters, pairs, [False, True])[1],
    ]
    gradients = torch.autograd.grad(result, exact, gradient.double())
    expected = result, *gradients, *gradients
    return found, [each.to(images.dtype) for each in expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(20))
def test_unfolding_equals_torchs_convolution(seed, dtype):
    rng = random.Random(seed)
    (taps, size, pairs), channels = random_geometry(rng), rng.randint(1, 5)
    images = torch.randn(rng.randint(1, 3), *size, channels, dtype=dtype)
    filters = torch.randn(rng.randint(1, 7), channels, *taps, dtype=dtype)
    tolerance = 5e-6 if dtype is torch.float32 else 0.01
    for ours, exact in zip(*found_and_exact(unfolded, images, filters, pairs), strict=True):
        torch.testing.assert_close(ours, exact, rtol=0, atol=tolerance * exact.abs().max().item())


def test_small_images_are_unfolded_unless_their_filters_are_grouped(unusual_kernels):
    images, found = torch.randn(3, 4, 4, 5).bfloat16(), []
    for groups in (1, 2):
        filters, settings = images.new_ones(20, 4 // groups, 3, 3), ([2], [1], [1], False, [0])
        found.append(convolutions.geometry_of(images, filters, None, (*settings, groups), None))
    assert [each.kernel for each in found] == [convolutions._UNFOLDED, convolutions._TORCH]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_group_norm_by_channels_equals_torchs(seed, dtype):
    rng = random.Random(seed)
    groups, positions = rng.randint(1, 3), [rng.randint(1, 5) for _ in range(seed % 4)]
    rows, channels = rng.randint(1, 4), groups * rng.randint(2, 4)
    images = (20 + torch.randn(rows, channels, *positions)).to(dtype)
    gradient, affine = torch.randn_like(images), torch.randn(2, channels, dtype=widen(images).dtype)
    weight, bias = (each if rng.random() < 0.7 else None for each in affine)
    sizes = rows, channels, math.prod(positions), groups
    forward, backward = group_norm.DECOMPOSITIONS.values()
    result, *statistics = forward(images, weight, bias, *sizes, 0.01)
    statistics = (
        statistics
        if dtype != torch.bfloat16
        else forward(images.float(), *affine, *sizes, 0.01)[1:]
    )
    found = [result, *backward(gradient, images, *statistics, weight, *sizes, [True] * 3)]
    stand_ins = torch.ones(channels) if weight is None else weight, affine[1] * (bias is not None)
    exact = [tensor.double().requires_grad_() for tensor in (images, *stand_ins)]
    expected = torch.group_norm(exact[0], groups, *exact[1:], 0.01)
    tolerance = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 0.02}[dtype]
    torch.testing.assert_close(
        [each.double() for each in found],
        [expected, *torch.autograd.grad(expected, exact, gradient.double())],
        rtol=tolerance,
        atol=tolerance,
    )
    assert result.dtype == found[1].dtype == dtype


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("pooling", [nn.AdaptiveAvgPool2d(1), nn.Identity()], ids=["pool", "flat"])
def test_group_norm_and_global_pooling_keep_the_passes_on(
    pooling, layout, precision, rewrites, unusual_kernels, transforms
):
    module = nn.Sequential(
        *(nn.Conv2d(2, 16, 3), nn.SiLU(), nn.AvgPool2d(2, ceil_mode=True)),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.GroupNorm(2, 16), pooling, nn.Flatten()),
    ).to(memory_format=layout)
    x, y = torch.randn(3, 2, 7, 9), torch.tensor([0, 5, 2])
    ours, eager = (
        compiled(copy.deepcopy(module), sgd, jit_compile=jit, precision=precision)
        for jit in (True, False)
    )
    for model in (ours, eager):
        fit(model, x, y, batch_size=3, epochs=2)
    assert_same(ours.module, eager.module, 5e-5 if precision == "float32" else 0.02)
    calls = [n for n in rewrites[0].graph.nodes if n.target is convolutions.convolve]
    assert len(calls) == 2
    assert precision != "float32" or calls[1].args[-1] == convolutions._DIRECT


class WritesThroughView(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh().clone()
        x.view(-1)[::2].mul_(3)
        return x


def test_a_view_that_is_written_through_stays_a_view():
    graph = make_fx(WritesThroughView(3, 4))(torch.randn(2, 3))
    aliases.relax_views(graph)
    assert "aten.view.default" in targets(graph)


@torch.library.custom_op("ipukeras_tests::copy_into", mutates_args=["target"])
def copy_into(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


@pytest.mark.parametrize(
    ("write", "stays"),
    [
        (lambda x, view: torch.neg(x.reshape(-1).clone(), out=view), True),
        (lambda x, view: copy_into(x.sum(), view), True),
        (lambda x, view: torch.cond(x.sum() > 0, torch.sin, torch.cos, (view,)), False),
    ],
)
def test_the_operator_tells_whether_a_view_is_written_through(write, stays):
    def function(x):
        result = x + 1
        write(x, result.view(-1))
        return result

    graph = make_fx(function)(torch.randn(2, 3))
    aliases.relax_views(graph)
    assert ("aten.view.default" in targets(graph)) == stays


def test_convolutions_of_every_kind_agree_with_eager(rewrites, unusual_kernels, transforms):
    module = nn.Sequential(
        *(nn.Conv2d(1, 16, (3, 2), padding=(2, 1)), nn.Tanh(), nn.Conv2d(16, 32, 3, padding=1)),
        *(nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(32, 8, 3, 2, 2, 2, groups=4, bias=False)),
        *(nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 2), nn.Conv2d(4, 2, 1), nn.Flatten()),
    )
    module[-2].weight.requires_grad_(False)
    agrees_with_eager(module, torch.randn(3, 1, 11, 14), torch.tensor([0, 5, 2]))
    calls = [n for n in rewrites[0].graph.nodes if n.target is convolutions.convolve]
    assert [node.args[-1] for node in calls] == [5, 4, 5, 5, 5]


def test_convolutions_of_signals_agree_with_eager(rewrites, unusual_kernels):
    module = nn.Sequential(
        *(nn.Conv1d(3, 16, 4, 2, 3), nn.Tanh(), nn.Conv1d(16, 32, 3, padding=1), nn.MaxPool1d(2)),
        *(nn.BatchNorm1d(32), nn.ConvTranspose1d(32, 4, 3, 2, 1, 1, groups=2), nn.Flatten()),
    )
    agrees_with_eager(module, torch.randn(3, 3, 29), torch.tensor([0, 5, 2]))
    assert len([n for n in rewrites[0].graph.nodes if n.target is convolutions.convolve]) == 3


def test_products_through_other_kernels_agree_with_eager(rewrites, unusual_kernels, monkeypatch):
    monkeypatch.setattr(products, "_LARGE", 1000)
    module = nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 3, bias=False))
    agrees_with_eager(module, torch.randn(6, 9), torch.tensor([0, 1, 2, 2, 1, 0]))
    found = targets(rewrites[0])
    assert found.count("ipukeras.multiply_large.default") == 3
    assert found.count("ipukeras.multiply_small.default") == 2


@pytest.mark.parametrize("kernel", [products.multiply_small, products.multiply_large], ids=str)
def test_products_of_any_shape_and_layout(kernel, transforms):
    rng = random.Random(0)
    assert products._has_native_kernel()

    def matrix(rows, columns):
        whole = torch.randn(2 * rows, 2 * columns)
        part = whole[rows:, 1 : columns + 1]
        return rng.choice(
            [
                part,
                part.contiguous(),
                part.T.contiguous().T,
                whole[::2, ::2],
                part[:1].expand_as(part),
            ]
        )

    for _ in range(200):
        rows, inner, columns = (rng.choice([1, 2, rng.randint(3, 70)]) for _ in range(3))
        left, right = matrix(rows, inner), matrix(inner, columns)
        torch.testing.assert_close(
            kernel(left, right), (left.double() @ right.double()).float(), rtol=1e-5, atol=2e-5
        )


def test_a_classifier_skips_the_positions_that_it_does_not_read(rewrites):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 30}
    calm = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    module = BertForSequenceClassification(BertConfig(num_hidden_layers=1, **sizes, **calm))
    mask = torch.arange(9) < torch.tensor([[9], [4], [6]])
    x = {"input_ids": torch.randint(30, (3, 9)), "attention_mask": mask.long()}
    ours, eager = agrees_with_eager(module, x, torch.tensor([0, 1, 1]))
    assert ours < 0.5 * eager


class LastQuery(nn.Linear):
    def forward(self, x, is_causal):
        x = super().forward(x)
        return functional.scaled_dot_product_attention(x, x.tanh(), x, is_causal=is_causal)[:, :, 3]


@pytest.mark.parametrize(("is_causal", "queries"), [(False, 1), (True, 6)])
def test_attention_answers_only_the_query_that_is_read(is_causal, queries, rewrites):
    module, x = LastQuery(8, 8), torch.randn(3, 2, 6, 8)
    found = compiled(module, jit_compile=True).predict_on_batch((x, is_causal))
    torch.testing.assert_close(torch.from_numpy(found), module(x, is_causal))
    (attention,) = (node for node in rewrites[0].graph.nodes if "attention" in str(node.target))
    assert attention.args[0].meta["val"].shape[2] == queries


class OnePosition(nn.Module):
    """Random layers, of which some mix positions, and then a read of one or two positions."""

    def __init__(self, rng):
        super().__init__()
        self.first, self.square = nn.Linear(4, 8), nn.Linear(8, 8)
        self.scale, self.norm = nn.Parameter(torch.rand(8, 1) + 0.5), nn.LayerNorm(8)
        self.steps = rng.sample(range(11), 5)
        self.reads = [(rng.randint(1, 2), rng.randint(-8, 7)) for _ in range(rng.choice([1, 1, 2]))]

    def forward(self, x):
        x = self.first(x)
        layers = [
            *(self.square, self.norm, torch.relu, functional.gelu, lambda x: x * self.scale + 1),
            *(lambda x: x.softmax(1), lambda x: x.softmax(2) @ x, lambda x: x.mT + x.mean(1, True)),
            *(lambda x: x.view(-1, 4, 16).tanh().view(-1, 8, 8), lambda x: x / (2 + x * x)),
            lambda x: x.mT.contiguous(),
        ]
        for step in self.steps:
            x = layers[step](x).contiguous()
        return sum(x.select(axis, index) for axis, index in self.reads)


@pytest.mark.parametrize("seed", range(5))
def test_skipping_rows_changes_no_result(seed, rewrites):
    module = OnePosition(random.Random(seed))
    ours, eager = agrees_with_eager(module, torch.randn(3, 8, 4), torch.tensor([0, 7, 3]))
    assert ours <= eager
