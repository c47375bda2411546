import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch
from ipukeras.poptorch import optim
from tests.poptorch.support import (
    Calls,
    Regression,
    assert_same_state,
    infer,
    plain_step,
    rows,
    with_twin,
)


@pytest.mark.parametrize(
    ("weights", "activations"), [(torch.float, torch.half), (torch.half, torch.float)]
)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(4, 2),
        lambda: nn.Conv1d(4, 2, 3),
        lambda: nn.ConvTranspose1d(4, 2, 3),
        lambda: nn.LayerNorm(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.PReLU(4),
        lambda: Calls(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 2)),
        lambda: Calls(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 2)),
        lambda: Calls(lambda self, x: x @ self.w, w=nn.Parameter(torch.randn(4, 2))),
        lambda: Calls(lambda s, x: s.heads(x, x, x)[0], heads=nn.MultiheadAttention(4, 2)),
    ],
)
def test_layers_return_the_activation_s_type(layer, weights, activations):
    model, twin = with_twin(layer())
    x = torch.randn(3, 4, 4)
    executor = poptorch.inferenceModel(model.to(weights))
    found = executor(x.to(activations))
    torch.testing.assert_close(found, twin(x).detach().to(activations), atol=0.01, rtol=0.01)
    executor.copyWeightsToHost()
    torch.testing.assert_close(
        dict(model.named_parameters()), dict(twin.to(weights).named_parameters())
    )


def test_elementwise_operations_promote_and_missing_kernels_are_made_up_for():
    half = torch.rand(1, 2, 2, 2).half()
    assert infer(torch.add, half, half.float()).dtype is torch.float
    found = infer(lambda x: F.avg_pool3d(x, 2), half)
    torch.testing.assert_close(found, half.mean().view(1, 1, 1, 1))


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        (lambda a, b: torch.lerp(a, b, 0.5), torch.float),
        (lambda a, b: a.scatter_add(0, torch.tensor([0, 1, 1]), b), torch.float),
        (lambda a, b: a.clone().index_add_(0, torch.tensor([0, 1, 1]), b), torch.half),
        (F.binary_cross_entropy, torch.float),
    ],
)
def test_operations_that_want_one_type_take_a_mix(operation, dtype):
    half, full = torch.rand(3).half(), torch.rand(3)
    torch.testing.assert_close(
        infer(operation, half, full), operation(half.float(), full).to(dtype)
    )


@pytest.mark.parametrize("weights", [torch.half, torch.float])
def test_running_statistics_keep_their_type(weights):
    model, twin = with_twin(Regression(nn.BatchNorm1d(3)))
    for weight in model.parameters():
        weight.data = weight.data.to(weights)
    x = torch.randn(8, 3).half()
    assert poptorch.trainingModel(model)(x, x)[0].dtype is torch.half
    twin.body(x.float())
    torch.testing.assert_close(model.body.running_var, twin.body.running_var)


def test_float_weights_are_master_weights_for_half_inputs():
    model, twin = with_twin(Regression(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))))
    executor, (x, y) = poptorch.trainingModel(model), rows(4, torch.half)
    for _ in range(20):
        output, loss = executor(x, y)
        plain_step(twin, twin(x.float(), y.float())[1])
    assert output.dtype is loss.dtype is torch.half
    assert_same_state(model, twin, atol=2e-4, rtol=0)


def test_a_half_resnet_trains_in_half():
    import torchvision

    model = torchvision.models.resnet.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, 3
    ).half()
    before = model.conv1.weight.clone()
    executor = poptorch.trainingModelWithLoss(model, nn.CrossEntropyLoss())
    output, loss = executor(torch.randn(2, 3, 40, 40).half(), torch.tensor([0, 2]))
    assert output.dtype is loss.dtype is model.bn1.running_var.dtype is torch.half
    assert model.conv1.weight.isfinite().all() and not torch.equal(model.conv1.weight, before)


def scaled_sum(dtype=torch.half, size=1):
    forward = lambda self, g: poptorch.identity_loss((self.w * g).float(), "sum")  # noqa: E731
    return Calls(forward, w=nn.Parameter(torch.ones(size, dtype=dtype)))


@pytest.mark.parametrize(("is_on", "expected"), [(False, 1.0), (True, 0.999)])
def test_stochastic_rounding_keeps_small_updates(is_on, expected):
    model, options = scaled_sum(size=2000), poptorch.Options().deviceIterations(10)
    options.Precision.enableStochasticRounding(is_on)
    poptorch.trainingModel(model, options)(torch.full((10,), 0.01).half())
    assert model.w.float().mean().item() == pytest.approx(expected, abs=1e-4)


def scaling(model, optimizer, **settings):
    options = poptorch.Options().anchorTensor("scale", "finalLossScale", poptorch.OutputMode.Final)
    options.Training.setAutomaticLossScaling(True)
    for name, value in settings.items():
        options._Popart.set(f"automaticLossScalingSettings.{name}", value)
    return poptorch.trainingModel(model, options, optimizer)


def scales_used(executor, optimizer, gradients):
    executor.compile(torch.ones(1).half())
    scales = []
    for gradient in gradients:
        factor = optimizer.state_dict()["ipu_state"]["lossScaleUpdateFactor"]
        executor(torch.tensor([gradient]).half())
        scales.append(executor.getAnchoredTensor("scale").item())
        assert scales[-1] == optimizer.loss_scaling * factor
    return scales


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB])
def test_the_scale_doubles_until_gradients_reach_the_edge(kind):
    model = scaled_sum()
    optimizer = kind(model.parameters(), lr=0.0, loss_scaling=2.0)
    assert scales_used(scaling(model, optimizer), optimizer, [1024.0] * 5) == [2, 4, 8, 4, 8]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4096, 8192, 4096, 8192]),  # the activation's gradient is the scale itself
        ({"updatePeriod": 2}, [4096, 4096, 8192, 8192]),
        ({"binEdgeLocation": 0.25}, [4096, 8192, 16384, 8192]),
        ({"thresholdUpperCountProportion": 0.6}, [4096, 8192, 16384, 32768]),
        ({"gradientTensorTrackingMethod": 2, "toTrackTensors": ["w"]}, [4096, 8192, 16384, 32768]),
    ],
)
def test_the_settings_steer_the_scale(settings, expected):
    model = scaled_sum()
    optimizer = optim.SGD(model.parameters(), lr=0.0, loss_scaling=4096.0)
    assert scales_used(scaling(model, optimizer, **settings), optimizer, [0.01] * 4) == expected


def test_a_captured_step_counts_gradients_and_skips_an_overflow(captured_runs):
    model = scaled_sum()
    optimizer = optim.SGD(model.parameters(), lr=2**-12, loss_scaling=4.0)
    scales = scales_used(scaling(model, optimizer), optimizer, [1024.0, 1024.0, 60000.0, 0.0])
    assert (scales, model.w.item(), len(captured_runs)) == ([4, 8, 4, 2], 0.5, 4)


def test_scaling_stops_where_it_cannot_help():
    with pytest.raises(poptorch.Error, match="needs float16 gradients"):
        scaling(scaled_sum(torch.float), None)(torch.ones(1))
    model = scaled_sum()
    executor = scaling(model, None)
    with pytest.raises(poptorch.Error, match="skipped 64 updates in a row"):
        for _ in range(64):
            executor(torch.tensor([torch.nan]).half())
    assert model.w == 1


@pytest.mark.parametrize("operation", [torch.log, lambda x: (x - 1).sqrt(), lambda x: x.div_(0)])
def test_floating_point_exceptions_are_optional(operation):
    assert not infer(operation, torch.zeros(1)).isfinite()
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating point exception"):
        infer(operation, torch.zeros(1), options=options)
    masked = infer(
        lambda x: x.masked_fill(x > 0, -torch.inf).softmax(0), torch.arange(2.0), options=options
    )
    assert masked.tolist() == [1, 0]


def test_nan_reaches_the_weights_as_on_an_ipu():
    model = scaled_sum(torch.float)
    poptorch.trainingModel(model)(torch.tensor([torch.nan]))
    assert model.w.isnan()
