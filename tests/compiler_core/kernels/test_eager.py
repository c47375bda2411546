"""The eager tier's kernels and layout give a plain loop's result, and the module cannot tell."""

import copy
import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core.kernels import eager, gemm, native
from ipukeras.compiler_core.kernels.selection import Kernels
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

pytestmark = [
    pytest.mark.usefixtures("every_shortcut"),
    pytest.mark.skipif(not gemm.is_available(), reason="needs AVX2 and a C++ compiler"),
]


@pytest.fixture
def routines(monkeypatch):
    found, call = set(), native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: found.add(name) or call(name, *rest))
    return found


def assert_plain(module, x, tolerance=2e-5, **options):
    y, rows = torch.randint(3, (len(x),)), len(x)
    loss = lambda m, r: functional.cross_entropy(m(x[r]), y[r])  # noqa: E731
    expected = plain_loop(module, sgd, loss, rows, rows)
    model = compiled(module, sgd, **options)
    fit(model, x, y, batch_size=rows)
    assert_same(module, expected, tolerance)
    assert all(weight.is_contiguous() for weight in module.parameters())
    found = torch.from_numpy(model.predict(x, verbose=0))
    torch.testing.assert_close(found, module.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"recompute": True}])
def test_convolutions_and_norms_of_every_kind(options, routines):
    module = nn.Sequential(
        *(nn.Conv2d(2, 16, (3, 2), padding=(2, 1)), nn.Tanh(), nn.Conv2d(16, 32, 3, padding=1)),
        *(nn.BatchNorm2d(32), nn.Conv2d(32, 32, 5, padding=2, groups=32), nn.SiLU(inplace=True)),
        *(nn.Conv2d(32, 9, 1, stride=2), nn.BatchNorm2d(9), nn.MaxPool2d(2, ceil_mode=True)),
        *(nn.ConvTranspose2d(9, 4, 2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(100, 3)),
    )
    assert_plain(module, torch.randn(5, 2, 11, 14), **options)
    assert routines >= {"winograd", "direct", "gemm", "batch_norm"}


class Transposes(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x).mT


@pytest.mark.parametrize("options", [{}, {"recompute": True}])
def test_signals_keep_their_channels_last(options, routines):
    module = nn.Sequential(
        *(Transposes(), nn.Conv1d(5, 16, 4, padding="same"), nn.BatchNorm1d(16), nn.SiLU(True)),
        *(nn.Conv1d(16, 32, 3, padding=1), nn.MaxPool1d(3, 2, ceil_mode=True), nn.ELU(1, True)),
        *(nn.Conv1d(32, 32, 5, 2, groups=32), nn.ConvTranspose1d(32, 6, 3, 2, 1, 1, dilation=2)),
        *(nn.AdaptiveAvgPool1d(4), Transposes(), nn.Flatten(), nn.Linear(24, 3)),
    )
    assert_plain(module, torch.randn(5, 41, 5), **options)
    assert routines >= {"direct", "batch_norm"}


def test_an_error_about_a_signal_names_the_modules_own_shapes():
    model = ik.Model(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(5, 4, 3)))
    with pytest.raises(Exception, match=r"weight of size \[4, 5, 3\]"):
        model.predict(torch.randn(2, 2, 9), verbose=0)


@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x0_5", "convnext_tiny"])
def test_real_networks(name):
    options = {"stochastic_depth_prob": 0} if "convnext" in name else {}
    module = torchvision.models.get_model(name, num_classes=3, **options)
    for layer in module.modules():  # at a kink, rounding would change a whole gradient
        for key, child in layer.named_children():
            if isinstance(child, nn.ReLU | nn.MaxPool2d):
                setattr(layer, key, nn.SiLU() if isinstance(child, nn.ReLU) else nn.AvgPool2d(2))
    assert_plain(module, torch.randn(4, 3, 64, 64), 5e-4)


class Flattens(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return (2 * gradient.view(-1)).view_as(gradient)


def doubled(x):
    return 2 * x


def scripted(x):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(doubled)(x)


def writes_through_a_view(x):
    x.view(len(x), -1)[:, :7] = 0
    return x


def writes_to_a_copy(x):
    x.permute(0, 2, 3, 1).contiguous().zero_()
    return x


@pytest.mark.parametrize(
    "trick",
    [
        writes_through_a_view,
        writes_to_a_copy,
        Flattens.apply,
        lambda x: scripted(x).view(-1).view_as(x),
        lambda x: torch.compile(doubled, backend="eager", fullgraph=True)(x).view(-1).view_as(x),
        lambda x: torch.compile(writes_through_a_view, backend="eager")(x),
        lambda x: (
            functional.interpolate(functional.adaptive_avg_pool2d(x, 1), 5).view(-1).view_as(x)
        ),
        lambda x: x.as_strided(x.shape, (100, 25, 1, 5)),
        lambda x: x * x.stride(1) / 25,
        lambda x: x + float(x.detach().numpy().ravel("K")[1]),
        lambda x: (x.mT.contiguous().mT + x).mT.view(-1).view_as(x),
    ],
)
def test_code_that_depends_on_the_layout_gets_pytorchs(trick):
    class Tricky(nn.Sequential):
        def forward(self, x):
            self.kept = self[1](trick(self[0](x) + 1))
            return self.kept.mean((2, 3))

    module = Tricky(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 3))
    x = torch.randn(2, 3, 5, 5)
    with torch.no_grad():
        compiled(module).predict(x, verbose=0)
    assert type(module.kept) is torch.Tensor
    assert module.kept.is_contiguous()
    assert_plain(module, x)


def test_gradients_of_gradients():
    class Penalised(nn.Sequential):
        def forward(self, x):
            with torch.enable_grad():
                scores = super().forward(x := x.clone().requires_grad_())
                (slope,) = torch.autograd.grad(scores.square().sum(), x, create_graph=True)
            return scores + slope.view(len(x), -1)[:, :3]

    layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 3, 4), nn.Flatten()
    assert_plain(Penalised(*layers), torch.randn(4, 16, 6, 6), 1e-4)


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.GroupNorm(2, 8)], ids=str
)
def test_norms_keep_their_digits_under_a_large_mean(norm):
    module, x = nn.Sequential(nn.Conv2d(2, 8, 1), norm), torch.randn(8, 2, 100, 100)
    nn.init.constant_(module[0].bias, 30)
    exact = copy.deepcopy(module).double()
    loss = compiled(module, loss="mse").train_on_batch(x, exact(x.double()).detach().float())
    assert loss < 1e-10
    torch.testing.assert_close(list(module.buffers()), list(exact.buffers()), check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_group_norm_with_channels_last_has_two_derivatives_in_any_type(dtype, routines):
    x, norm = torch.randn(3, 6, 5, 7).to(dtype) + 2, nn.GroupNorm(2, 6, dtype=dtype)
    nn.init.normal_(norm.weight)

    def outcome(images):
        result = norm(images.requires_grad_()).relu_()
        (slope,) = torch.autograd.grad(result.square().sum(), images, create_graph=True)
        return result, torch.autograd.grad((slope * result).sum(), [images, *norm.parameters()])

    with eager.using(Kernels()):
        found = outcome(x.contiguous(memory_format=torch.channels_last))
    assert ("group_norm" in routines) == (dtype is torch.float32)
    tolerance = 200 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, outcome(x), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_filter_that_sums_keeps_exact_zeros_and_its_sign(sign, routines):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.rand(2, 32, 16, 16)
    x[:, :, 3:10, 2:9] = 0
    ik.Model(layer).predict(x, verbose=0)
    assert "winograd" in routines
    layer.weight.data[7] = sign * torch.rand(32, 3, 3)
    found = torch.from_numpy(ik.Model(layer).predict(x, verbose=0))
    assert torch.equal(found[:, 7].sign(), layer(x)[:, 7].sign())


@pytest.mark.parametrize(
    "pool", [lambda x: x.mean((2, 3)), lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1)]
)
def test_the_module_may_write_to_the_gradient_of_what_it_has_pooled(pool):
    class Saliency(nn.Sequential):
        def forward(self, x):
            scores = self[1](pool(features := self[0](x).relu()))
            if not features.requires_grad:
                return scores
            (slopes,) = torch.autograd.grad(scores[:, 0].sum(), features, retain_graph=True)
            slopes[:, :, 0] = 0
            return scores + self[1]((slopes * features).sum((2, 3)))

    module = Saliency(nn.Conv2d(2, 4, 3), nn.Linear(4, 3))
    x, y = torch.randn(5, 2, 7, 6), torch.randint(3, (5,))
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 5, 5)
    fit(compiled(module, sgd), x, y, batch_size=5)
    assert_same(module, expected, 2e-5)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_on_a_layers_last_operator_sees_torchs(hooked):
    layers = nn.Conv1d(2, 4, 3), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(20, 3))
    module[1 + hooked].register_backward_hook(
        lambda _, gradients, __: tuple(
            g if g is None else g * (2 + at) for at, g in enumerate(gradients)
        )
    )
    assert_plain(module, torch.randn(5, 2, 9))


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("options", [{}, {"affine": True}, {"track_running_stats": True}], ids=str)
def test_instance_norm(options, rows, routines):
    layers = nn.Conv2d(2, 5, 3), nn.InstanceNorm2d(5, **options), nn.ReLU(inplace=True)
    module = nn.Sequential(*layers, nn.Conv2d(5, 2, 3), nn.Flatten(), nn.Linear(24, 3))
    assert_plain(module, torch.randn(rows, 2, 8, 7))
    assert ("group_norm" in routines) == ("track_running_stats" not in options)


@pytest.mark.parametrize(
    "layer", [nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1)]
)
def test_a_recomputed_block_may_find_its_input_in_another_layout(layer):
    class Later(nn.Sequential):
        calls = 0

        def forward(self, x):
            inner = torch.utils.checkpoint.checkpoint(self[1], x := self[0](x), use_reentrant=False)
            self.calls += 1
            rest = x.view(len(x), 4, -1)[..., 1] if self.calls > 1 else 0
            return self[2](inner.flatten(2)[..., 0] + rest)

    module = Later(nn.Conv2d(2, 4, 3), nn.Sequential(layer, nn.Tanh()), nn.Linear(4, 3))
    x, y = torch.randn(6, 2, 7, 6), torch.randint(3, (6,))
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 6, 3)
    fit(compiled(module, sgd), x, y, batch_size=3)
    assert_same(module, expected, 2e-5)
