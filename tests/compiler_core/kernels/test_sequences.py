"""Whole models with attention or recurrent layers learn and predict as in a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from ipukeras.compiler_core.introspection.rng import Borrower
from ipukeras.compiler_core.kernels import attention, eager, gemm, native, selection
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

pytestmark = [
    pytest.mark.usefixtures("every_shortcut"),
    pytest.mark.skipif(not attention.is_available(), reason="needs AVX2 and a C++ compiler"),
]


@pytest.fixture
def routines(monkeypatch):
    found, call, traits = set(), native.call, selection._traits() | {"slow BLAS": True}
    monkeypatch.setattr(selection, "_traits", lambda: traits)
    monkeypatch.setattr(native, "call", lambda *given: found.add(given[1]) or call(*given))
    return found


def assert_plain(module, x, **options):
    y, rows = torch.randint(3, (len(x),)), len(x)
    loss = lambda m, r: functional.cross_entropy(m(x[r]), y[r])  # noqa: E731
    expected = plain_loop(module, sgd, loss, rows, rows, epochs=2)
    model = compiled(module, sgd, **options)
    fit(model, x, y, batch_size=rows, epochs=2)
    assert_same(module, expected)
    found = torch.from_numpy(model.predict(x, verbose=0))
    with torch.no_grad():
        torch.testing.assert_close(found, expected.eval()(x), rtol=1e-4, atol=1e-5)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.layer(x, src_key_padding_mask=x[..., 0] > 1).mean(1))


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(4, 9, 2, bidirectional=True), nn.Linear(18, 3)

    def forward(self, x):
        packed = rnn.pack_padded_sequence(x, [6, 2, 5, 6, 1], True, enforce_sorted=False)
        out = rnn.pad_packed_sequence(self.layers(packed)[0])[0]
        return self.head(out.relu_().mean(0))


@pytest.mark.parametrize("options", [{}, {"recompute": ["layers"]}])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers(kind, options, routines):
    module = Tagger(kind)
    assert_plain(module, torch.randn(5, 6, 4), **options)
    assert "recur" in routines
    assert "forward" not in vars(module.layers)


def test_a_recurrent_layer_under_a_gradient_penalty(routines):
    class Penalised(nn.GRU):
        def forward(self, x):
            with torch.enable_grad():
                last = super().forward(x := x.clone().requires_grad_())[1][0]
                (slope,) = torch.autograd.grad(last.square().sum(), x, create_graph=True)
            return last + slope[:, 0]

    assert_plain(Penalised(3, 3, batch_first=True), torch.randn(4, 6, 3))
    assert "recur" in routines


@pytest.mark.parametrize("is_compiled", [False, True])
def test_attention(is_compiled, routines, rewrites):
    assert_plain(Encoder(), torch.randn(3, 19, 16), jit_compile=is_compiled)
    assert routines >= {"attend", "attend_backward"}


@pytest.mark.parametrize("options", [{}, {"recompute": ["layer"]}, {"jit_compile": True}], ids=str)
def test_attention_drops_what_the_written_out_form_does(options, routines, rewrites, monkeypatch):
    module, x, y = Encoder(0.3), torch.randn(3, 19, 16), torch.randint(3, (3,))

    def trained(**options):
        torch.manual_seed(0)
        fit(model := compiled(copy.deepcopy(module), sgd, **options), x, y, epochs=2)
        return model.module

    with monkeypatch.context() as patch:
        patch.setattr(attention, "_LEAST_PRODUCTS", 2**60)
        expected = trained()
    assert "attend" not in routines
    assert_same(trained(**options), expected)
    assert routines >= {"attend", "attend_backward"}


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_fast_path_of_an_encoder_gets_our_product(activation, routines, monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, batch_first=True)
    module, widths, multiply = nn.TransformerEncoder(layer, 1).eval(), set(), gemm.multiply
    monkeypatch.setattr(gemm, "multiply", lambda *x: widths.add(x[1].shape[-1]) or multiply(*x))
    x, padding = torch.randn(3, 9, 16), torch.arange(9) >= torch.tensor([[9], [4], [7]])
    with torch.no_grad():
        for mask in (None, padding):
            with eager.using(selection.Kernels()):
                found = module(x, src_key_padding_mask=mask)
            torch.testing.assert_close(found, module(x, src_key_padding_mask=mask))
    assert 24 in widths


def test_attention_that_the_user_compiles_draws_a_new_mask_for_each_call():
    @torch.compile(backend="aot_eager")
    def attend(x):
        x = functional.gelu(functional.scaled_dot_product_attention(x, x, x))
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 2, 9, 8, requires_grad=True)
    with Borrower().keyed(0, x.device), eager.using(selection.Kernels()):
        assert not torch.equal(*(torch.autograd.grad(attend(x).sum(), x)[0] for _ in "ab"))


def test_tensors_may_be_changed_after_attention_that_torch_writes_out(routines):
    class Reuses(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.offsets = nn.Parameter(torch.randn(9, 9))

        def forward(self, x):
            query = super().forward(x)
            query += functional.scaled_dot_product_attention(query, query, x, self.offsets).relu_()
            return query.mean((1, 2))[:, :3]

    assert_plain(Reuses(), torch.randn(2, 2, 9, 8))
    assert "attend_backward" in routines


@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_hidden_key_that_is_not_finite_spoils_what_it_does_in_torch(spoiled, routines):
    given, mask = torch.randn(3, 2, 2, 40, 8), (torch.arange(40) < 9).expand(40, 40)
    given[spoiled, 1, 1, 30, 7] = torch.nan
    with eager.using(selection.Kernels()):
        found = functional.scaled_dot_product_attention(*given, mask)
    expected = functional.scaled_dot_product_attention(*given, mask)
    assert "attend" in routines and expected.isnan().any()
    torch.testing.assert_close(found, expected, equal_nan=True)
