"""A layer with LoRA gives what its own `forward` does, as one function only where it is plain."""

import copy
import functools

import peft
import pytest
import torch
from torch import nn

from ipukeras.compiler_core import low_rank
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

pytestmark = pytest.mark.usefixtures("every_shortcut")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(5, 7), nn.Linear(7, 3)

    def forward(self, x):
        return self.layer(self.first(x).transpose(0, 1)).relu_().mean(0)


def adapted(**options):
    config = {"r": 2, "target_modules": ["first", "layer"], "init_lora_weights": False} | options
    return peft.inject_adapter_in_model(peft.LoraConfig(**config), Network())


def doubled(layer):
    own = layer.forward
    layer.forward = functools.wraps(own)(lambda x: 2 * own(x))


def with_second_adapter(module):
    config = peft.LoraConfig(r=3, target_modules=["layer"], init_lora_weights=False)
    module.layer.update_layer("other", 3, lora_alpha=5, config=config)
    module.layer.set_adapter(["default", "other"])


@pytest.fixture
def widths(monkeypatch):
    """Of the layers that have run as one function."""
    found, linear = set(), low_rank._linear
    monkeypatch.setattr(
        low_rank, "_linear", lambda *x, **more: found.add(len(x[1])) or linear(*x, **more)
    )
    return found


def assert_plain(module, **options):
    x, y = torch.randn(6, 4, 5), torch.randint(3, (6,))
    loss = lambda m, r: nn.functional.cross_entropy(m(x[r]), y[r])  # noqa: E731
    expected = plain_loop(module, sgd, loss, 6, 3)
    fit(compiled(module, sgd, **options), x, y, batch_size=3)
    assert_same(module, expected)


@pytest.mark.parametrize(("options", "joined"), [({}, {7, 3}), ({"recompute": ["layer"]}, {7})])
def test_plain_layers_run_as_one_function_unless_recomputed(options, joined, widths):
    assert_plain(adapted().requires_grad_(), **options)
    assert widths == joined


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.layer.base_layer.register_forward_hook(lambda _, x, out: 2 * out),
        lambda m: m.layer.lora_A.default.register_forward_pre_hook(lambda _, x: 2 * x[0]),
        lambda m: m.layer.lora_B.default.register_full_backward_hook(lambda _, g, h: (2 * g[0],)),
        lambda m: m.layer.lora_dropout.update({"default": nn.Dropout1d(1.0)}),
        lambda m: m.layer.merge(),
        lambda m: m.layer.enable_adapters(False),
        lambda m: m.layer.set_adapter("other"),
        with_second_adapter,
    ],
)
def test_any_other_layer_runs_its_own_forward(change, widths):
    change(module := adapted())
    assert_plain(module)
    assert widths == {7}


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_so_do_variants(options, widths):
    assert_plain(adapted(**options))
    assert not widths


@pytest.mark.parametrize("name", ["layer", "layer.base_layer"])
def test_a_wrapped_forward_is_called(name):
    doubled((module := adapted()).get_submodule(name))
    x = torch.randn(6, 4, 5)
    found = compiled(module).predict(x, verbose=0)
    torch.testing.assert_close(torch.from_numpy(found), module(x).detach())


def test_under_autocast_and_a_gradient_penalty(widths):
    class Penalised(nn.Sequential):
        def forward(self, x):
            with torch.enable_grad():
                out = self[0](x := x.clone().requires_grad_())
                (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            with torch.autocast("cpu"):
                return self[1](x).float() + out + slope[:, 0, :3]

    assert_plain(Penalised(module := adapted(), copy.deepcopy(module)))
    assert widths == {7, 3}
