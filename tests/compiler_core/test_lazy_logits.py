"""Whatever is done with a head's lazy logits gives what the real ones would."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ipukeras.compiler_core.logits import lazy, pieces
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

WORDS = 37
LABELS = torch.tensor([[3, 1, -100, 36, 0], [-100, 5, 5, 9, -100], [7, 0, 2, 2, 11]])
KNOWN = LABELS.clamp(min=0)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lazy, "_LEAST_CLASSES", 0)
    monkeypatch.setattr(pieces, "MOST_LOGITS", 4 * WORDS)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 6), nn.Linear(6, WORDS)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = self.embedding(ids).tanh() * 1
        logits = self.head(hidden)
        if not torch.is_grad_enabled():
            hidden.zero_()
        return logits


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits / 2

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


def entropy(logits, **options):
    return F.cross_entropy(logits.flatten(0, 1), LABELS.flatten(), **options)


def chosen(logits):
    return logits.log_softmax(-1).gather(2, KNOWN[..., None])


def written_through_a_view(logits):
    view, before = logits.view(-1, WORDS), logits.clone()
    view[:, 0] = -3.0
    return entropy(logits) + 2 * entropy(before)


def with_penalty(logits, module):
    loss = entropy(logits)
    (slope,) = torch.autograd.grad(loss, module.head.bias, create_graph=True)
    return loss + slope.square().sum()


def twice(logits, module):
    loss = entropy(logits)
    loss.backward(retain_graph=True)
    return 3 * loss


IN_PIECES = [
    entropy,
    lambda x: entropy(x.float(), reduction="sum"),
    lambda x: (entropy(x, reduction="none") * torch.arange(15)).sum(),
    lambda x: F.cross_entropy(x.transpose(1, 2), LABELS),
    lambda x: F.cross_entropy(x.mT, KNOWN, ignore_index=5),
    lambda x: F.cross_entropy(x[:, :-1].contiguous().view(-1, WORDS), LABELS[:, 1:].reshape(-1)),
    lambda x: F.cross_entropy(x[..., 1:, :].reshape(12, -1), KNOWN[:, 1:].flatten()),
    lambda x: F.cross_entropy(x[LABELS > 2], LABELS[LABELS > 2]),
    lambda x: F.cross_entropy(x[:, -1], KNOWN[:, 0]) + F.cross_entropy(x[1], KNOWN[1]),
    lambda x: F.nll_loss(F.log_softmax(x, dim=2).permute(0, 2, 1), LABELS),
    lambda x: nn.CrossEntropyLoss()(x.movedim(-1, 1), LABELS),
    lambda x: F.logsigmoid(chosen(x).sum((1, 2)).diff()).mean(),
    lambda x: entropy(x) * (x.argmax(-1).sum() + entropy(x.detach())),
    lambda x: F.cross_entropy(x.mT, torch.full_like(LABELS, -100)).nan_to_num(1.0),
]
NEEDING_ALL = [
    lambda x: entropy(x, label_smoothing=0.1),
    lambda x: entropy(x, weight=torch.arange(WORDS) + 1.0),
    lambda x: entropy(x) + x.logsumexp(-1).square().mean(),
    lambda x: entropy(x.div_(2)),
    lambda x: F.cross_entropy(x[..., :12].mT, KNOWN % 12),
    lambda x: F.cross_entropy(x, KNOWN.new_zeros(3, WORDS)),
    lambda x: F.nll_loss(x.mT, LABELS),
    lambda x: x.gather(2, KNOWN[..., None]).sum(),
    lambda x: x.log_softmax(1).gather(2, KNOWN[..., None]).sum(),
    lambda x: F.cross_entropy(x.mT, F.one_hot(KNOWN, WORDS).float().mT),
    lambda x: entropy(x.bfloat16()).float(),
    lambda x: entropy(Halved.apply(x)),
    lambda x: entropy(Halved.apply((x.div_(3), x)[1])),
    lambda x: entropy(Halved.apply(x[:, :].float())) + entropy(x),
    lambda x: checkpoint(entropy, x, use_reentrant=False),
    lambda x: checkpoint(entropy, x, use_reentrant=True),
    lambda x: torch.jit.trace(torch.tanh, torch.zeros(1))(x).sum(),
    lambda x: entropy(torch.stack([x[0], x[2], x[1]])),
    written_through_a_view,
]


def compare(use, has_gradients=True):
    """Returns whether the logits had to be computed."""
    module, computed = Tied(), []
    plain = copy.deepcopy(module)
    with torch.set_grad_enabled(has_gradients):
        expected = use(plain(KNOWN), plain)
        with lazy.lazily(lazy.find_heads(module), lambda: computed.append(True)):
            found = use(module(KNOWN), module)
    torch.testing.assert_close(found, expected)
    if has_gradients:
        found.backward(), expected.backward()
        gradients = [[weight.grad for weight in each.parameters()] for each in (module, plain)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert "forward" not in vars(module.head)
    return bool(computed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("use", IN_PIECES + NEEDING_ALL)
def test_each_use_gives_torchs_value_and_gradients(use, has_gradients):
    was_computed = compare(lambda logits, _: use(logits), has_gradients)
    assert was_computed == (use in NEEDING_ALL) or (use in NEEDING_ALL and not has_gradients)


@pytest.mark.parametrize("use", [with_penalty, twice])
def test_the_loss_can_be_differentiated_again(use):
    assert not compare(use)


def test_autocast_gives_torchs_types():
    def use(logits, _):
        assert (logits.dtype, entropy(logits).dtype) == (torch.bfloat16, torch.float32)
        return (entropy(logits.float()) * 20).round()

    with torch.autocast("cpu", torch.bfloat16):
        assert not compare(use, has_gradients=False)


def test_logits_that_outlive_the_pass_keep_their_values():
    module = Tied()
    with torch.no_grad():
        expected = module(KNOWN)
        with lazy.lazily([module.head], lambda: None):
            kept = module(KNOWN)
        module.head.weight.zero_()
    torch.testing.assert_close(kept + 0, expected)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}, {"jit_compile": True}], ids=str)
@pytest.mark.parametrize("needs_all", [False, True])
def test_a_users_module_and_loss_train_as_in_a_plain_loop(
    needs_all, options, captures, monkeypatch
):
    def loss(logits, labels):
        penalty = logits.square().mean() if needs_all else 0
        return F.cross_entropy(logits.mT, labels) + penalty

    module, sweeps, sweep = Tied(), [], pieces.sweep
    monkeypatch.setattr(pieces, "sweep", lambda *given: sweeps.append(1) or sweep(*given))
    labels = KNOWN.flip(1)
    expected = plain_loop(module, sgd, lambda m, at: loss(m(KNOWN[at]), labels[at]), 3, 3, 3)
    fit(compiled(module, sgd, loss, **options), KNOWN, labels, epochs=3)
    assert_same(module, expected)
    assert bool(sweeps) != needs_all


class Counted(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return super().forward(ids)


class Normalised(Tied):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.head)


class Taught(Tied):
    """It makes its teacher in the first pass, and moves that on after each call."""

    teacher = None

    def forward(self, ids):
        if self.teacher is None:
            vars(self)["teacher"] = copy.deepcopy(self.head).requires_grad_(False)
            self.add_module("teacher_layer", self.teacher)
        with torch.no_grad():
            targets = self.teacher(self.embedding(ids))
            self.teacher.weight.data.lerp_(self.head.weight.flip(0), 0.5)
        return super().forward(ids) + targets


def hooked_afterwards(logits, _):
    loss = entropy(logits)
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return loss


def differentiated_afterwards(logits, _):
    loss = entropy(logits)
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (Counted, hooked_afterwards),
        (Counted, differentiated_afterwards),
        (Normalised, lambda logits, _: entropy(logits)),
        (Taught, lambda logits, _: entropy(logits)),
    ],
)
def test_what_a_pass_does_after_the_heads_call_is_as_in_torch(kind, loss):
    module, ids = kind(), KNOWN.flip(1)
    expected = plain_loop(module, sgd, lambda m, _: loss(m(ids), None), 3, 3, 3)
    fit(compiled(module, sgd, loss), ids, torch.zeros(3), epochs=3)
    assert_same(module, expected)
