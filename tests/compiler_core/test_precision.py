import math

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core.plan import HALF_TYPES, PRECISIONS
from ipukeras.compiler_core.precision import Float32Products, round_stochastically
from tests.support.towers import compiled, rows, tower

HALF_MODES = [name for name in PRECISIONS if name != "float32"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_tensor_has_the_type_of_its_role(precision):
    arithmetic, storage = PRECISIONS[precision]
    seen = {}

    def loss(output, target):
        seen["loss"] = output.dtype
        return nn.functional.cross_entropy(output, target)

    model = compiled(
        tower(2, norm=nn.BatchNorm1d), "adam", loss, precision=precision, loss_scaling=8
    )
    model.module.head.register_forward_hook(lambda *call: seen.update(head=call[2].dtype))
    model.train_on_batch(*rows(7))
    assert seen == {"loss": torch.float32, "head": arithmetic}
    assert {weight.dtype for weight in model.module.parameters()} == {storage}
    assert model.module.blocks[0].norm.running_var.dtype is torch.float32
    assert {s["exp_avg_sq"].dtype for s in model.optimizer.state.values()} == {torch.float32}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(8, 8, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


LAYERS = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
    "convolutions": lambda: nn.Sequential(
        *(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.PReLU()),
        *(nn.ConvTranspose1d(4, 4, 3), nn.GroupNorm(2, 4)),
    ),
}


@pytest.mark.parametrize("precision", HALF_MODES)
@pytest.mark.parametrize("kind", LAYERS)
def test_an_update_follows_the_plain_float32_loop(kind, precision):
    module = nn.Sequential(nn.Embedding(9, 8, 0), LAYERS[kind](), nn.Flatten(), nn.Linear(32, 3))
    x, y = torch.randint(9, (13, 4)), torch.randint(3, (13,))
    model = compiled(module, precision=precision, learning_rate=1.0, loss_scaling=16)
    before = nn.utils.parameters_to_vector(model.module.parameters()).float()
    model.train_on_batch(x, y)
    moved = before - nn.utils.parameters_to_vector(model.module.parameters())
    loss = nn.functional.cross_entropy(module(x), y)
    expected = nn.utils.parameters_to_vector(torch.autograd.grad(loss, module.parameters()))
    assert (moved - expected).norm() < 0.15 * expected.norm()
    assert math.isfinite(model.evaluate(x, y, verbose=0))
    assert not any("forward" in vars(layer) for layer in model.module.modules())


class Offsets(nn.Module):
    """Its loss has the gradient 1 in every weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4000,), 1.5))

    def forward(self, x):
        return self.weight.float().sum() * x.mean()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamax"])
def test_small_updates_vanish_under_nearest_rounding_and_arrive_under_stochastic(
    optimizer, precision
):
    rate, x = torch.finfo(PRECISIONS[precision][1]).eps / 20, torch.ones(40, 1)

    def moved(rounding):
        options = {"precision": precision, "loss_scaling": None, "stochastic_rounding": rounding}
        model = compiled(Offsets(), optimizer, None, learning_rate=rate, **options)
        model.fit(x, batch_size=1, verbose=0)
        return 1.5 - model.module.weight.detach().double()

    assert not moved(False).any()
    assert moved(None).mean() == pytest.approx(40 * rate, rel=0.05)  # 4.6 standard errors
    assert torch.equal(moved(True), moved(None))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_rounding_keeps_every_number_that_the_type_holds(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype is torch.bfloat16:  # below this, the spacing is subnormal and may be flushed to zero
        every = every[~(every.abs() < 2.0**-119) | (every == 0)]
    rounded = round_stochastically(every.float(), dtype)
    torch.testing.assert_close(rounded, every, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_rounding_picks_a_neighbour_without_bias(dtype):
    values = torch.randn(200) * 2.0 ** torch.randint(-28, 13, (200,))
    draws = round_stochastically(values.expand(4000, -1).contiguous(), dtype)
    low, high = draws.min(0).values, draws.max(0).values
    above = torch.nextafter(low, torch.full_like(low, math.inf))
    assert ((high == low) | (high == above)).all()
    assert ((draws.double().mean(0) - values).abs() <= 0.04 * (above - low).double()).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_widened_products_round_once(dtype):
    a, b = torch.randn(5, 3000).to(dtype), torch.randn(3000, 4).to(dtype)
    with Float32Products((dtype,)):
        product = a @ b
    assert torch.equal(product, (a.float() @ b.float()).to(dtype))


def test_micro_batches_accumulate_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    model = compiled(
        Offsets(), loss=None, precision="bfloat16", micro_batch_size=1, learning_rate=1
    )
    model.train_on_batch(torch.tensor([256.0, *[1.0] * 63])[:, None])
    assert model.module.weight.float().mean().item() == pytest.approx(1.5 - 319 / 64, abs=0.01)


def test_a_frequent_token_gets_its_whole_gradient():
    module = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
    options = {"precision": "bfloat16", "learning_rate": 1}
    model = compiled(module, loss=lambda output, _: output.mean(), **options)
    model.train_on_batch(torch.zeros(2048, dtype=torch.long), torch.zeros(2048))
    assert model.module.weight.flatten().tolist() == [-1, 0]


def test_saved_weights_load_under_every_other_precision(tmp_path):
    x, y = rows(9)
    models = {p: compiled(tower(1, norm=nn.BatchNorm1d), "adam", precision=p) for p in PRECISIONS}
    for source in models.values():
        source.fit(x, y, batch_size=3, verbose=0)
        source.save_weights(path := tmp_path / "weights.safetensors")
        saved = {name: value.clone() for name, value in source.module.state_dict().items()}
        for precision, target in models.items():
            target.load_weights(path)
            assert target.module.head.weight.dtype is PRECISIONS[precision][1]
            for name, value in target.module.state_dict().items():
                assert torch.equal(value, saved[name].to(value.dtype))


def test_a_weight_beyond_float16_is_refused_and_kept():
    model = ik.Model(tower(1))
    nn.init.constant_(model.module.head.bias, 1e5)
    with pytest.raises(ValueError, match=r"head\.bias.*100000"):
        model.compile("sgd", "crossentropy", precision="float16")
    assert {weight.dtype for weight in model.module.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "mixed_float61"}, "Did you mean 'mixed_float16'"),
        ({"stochastic_rounding": True}, "keeps them in float32"),
        ({"loss_scaling": 0}, "positive number"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(tower(1), **options)
