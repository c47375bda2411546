"""Each rule of the packed tensor and of channels last gives torch's values and gradients."""

import operator
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from ipukeras.compiler_core.introspection import rng as keyed
from ipukeras.compiler_core.kernels import channels_last
from ipukeras.compiler_core.padding import packed
from tests.support.draws import for_draws, lengths


class Draw:
    """Arguments for the function `name`. Two of these with one seed give the same."""

    def __init__(self, rng, name):
        self.rng, self.name, self.leaves = rng, name, []
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def dim(self, x):
        return self.pick(-1, self.rng.randrange(-x.ndim, x.ndim))

    def weight(self, *shape):
        self.leaves.append(torch.randn(shape, generator=self.generator).requires_grad_())
        return self.leaves[-1]

    def beside(self, x):
        """A tensor that broadcasts against `x`."""
        sizes = [self.pick(1, size, size) if size > 1 else self.pick(1, 1, 2) for size in x.shape]
        return self.weight(*self.pick(sizes, sizes, sizes[1:], sizes[-1:], [], [2, *sizes]))

    def mask(self, x):
        return self.pick(self.beside(x) > 0, self.real, ~self.real)

    def other(self, x):
        return self.pick(x.tanh(), self.beside(x), self.mask(x).float(), 0.5, 2)

    def indices(self, size, *shape):
        return torch.randint(self.pick(1, size), shape, generator=self.generator)

    def call(self, *args, **kwargs):
        """By any of its spellings, in place too."""
        names = self.name, f"{self.name}_", f"__{self.name}__"
        homes = torch, torch.Tensor, functional
        found = [getattr(home, name, None) for home in homes for name in names]
        return self.pick(*(f for f in found if callable(f) and f is not self.name))(*args, **kwargs)


def table(cases):
    return {name: case for names, case in cases.items() for name in names.split()}


def sizes_for(d, x):
    *first, last = x.shape
    choices = [-1], [-1, last], [*first, 2, -1], [*first, 1, last], [first[0], -1], [1, *x.shape]
    return d.pick(*choices, [*reversed(first), last], [-1, *x.shape[2:]])


def an_index(d, x):
    def one(size):
        rows = d.indices(size, d.pick(1, 2))
        slices = [slice(None)] * 4 + [slice(1, None), slice(None, -1), slice(None, None, 2)]
        return d.pick(*slices, 0, -1, None, True, rows, rows.tolist(), d.weight(size) > 0)

    index = list(map(one, x.shape))[: d.rng.randint(1, x.ndim)]
    return d.pick(index[0], tuple(index), (..., index[-1]), d.real.expand(x.shape)[..., 0])


def attention(d, x):
    seen = d.pick(d.real.mT, d.real.mT, d.beside(x @ d.weight(x.shape[-1], x.shape[-2])) > 0)
    mask = d.pick(seen, torch.where(seen, 0, d.pick(-1e9, -torch.inf, -3.0)), None)
    query = d.pick(x, x, d.weight(*x.shape))
    return d.call(query, x.tanh(), d.pick(x, d.weight(*x.shape)), mask, is_causal=mask is None)


def written_out_attention(d, x):
    if d.pick(0, 1):
        return d.call(x, d.weight(*d.pick([], [], x.shape[:-2]), x.shape[-1], 3))
    if d.pick(0, 0, 1):  # zeros that have a gradient
        return d.call(x @ (zeros := d.weight(*x.shape[:-3:-1])).sub(zeros.detach()), x)
    scores, hidden = d.call(x, x.tanh().mT) / 2, ~d.real.mT
    scores = d.pick(
        lambda: scores.masked_fill(hidden, -1e4),
        lambda: scores + hidden * -1e9,
        lambda: torch.where(hidden, -1e4, scores),
        lambda: scores * ~hidden,
        lambda: scores,
    )()
    return d.call(d.pick(torch.relu, nn.Softmax(-1))(scores), x)


def multi_head(d, x):
    (rows, tokens, width), x = x.shape, x.transpose(0, 1)
    shape = d.pick([tokens, tokens], [2 * rows, tokens, tokens])
    some = (d.weight(*shape) > 1) & ~torch.eye(tokens, dtype=torch.bool)
    extra = d.pick([None, None], [d.weight(1, 1, width), d.weight(1, 1, width)])
    weights = d.weight(3 * width, width) / 4, None, *extra, d.pick(False, True), 0.0
    options = {"key_padding_mask": d.pick(~d.real[..., 0], None), "need_weights": False}
    options["attn_mask"] = d.pick(None, some, some | (torch.ones_like(some).triu(1)))
    return d.call(x, x, x, width, 2, *weights, d.weight(width, width), None, **options)[0]


def class_loss(d, x):
    labels = d.indices(x.shape[-1], *x.shape[:-1])
    labels = labels.masked_fill(d.pick(~d.real[..., 0], labels == 1), ignored := d.pick(-100, 0))
    options = {"ignore_index": ignored, "reduction": d.pick("none", "mean", "sum")}
    options["weight"] = d.pick(None, d.weight(x.shape[-1]).detach().abs())
    options |= d.pick({}, {"label_smoothing": 0.1})
    given = d.pick((x.movedim(-1, 1), labels), (x.flatten(0, -2), labels.flatten()))
    return d.call(*given, **options)


def arithmetic(d, x):
    pair = d.pick([x, d.other(x)], [x, d.other(x)], [d.beside(x) + 0, x])
    return d.call(*pair, **d.pick({}, {}, {}, {"alpha": 2}, {"rounding_mode": "floor"}))


def activation(d, x):
    return d.call(x, **d.pick({}, {}, {"inplace": True}))


def dropout(d, x):
    return d.call(x, d.pick(0, 0.4, 1), d.pick(True, False), *d.pick([], [True]))


def joined(d, x):
    return d.call([x, d.pick(x.tanh(), d.weight(*x.shape))][:: d.pick(1, -1)], d.dim(x))


def metadata(d, x):
    found = getattr(x, d.name) if hasattr(x, d.name) else len(x)
    return str(found() if callable(found) else found)


PACKED = table(
    {
        "add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv itruediv idiv "
        "eq ne lt le gt ge clamp clamp_min clamp_max clip": arithmetic,
        "neg abs exp square erf sin cos tanh sigmoid relu gelu silu mish elu softplus leaky_relu "
        "clone detach isnan isinf float double half bfloat16 long bool contiguous": activation,
        "log sqrt rsqrt": lambda d, x: d.call(x.abs() + 1),
        "pow": lambda d, x: d.call(x.abs() + 1, d.other(x)),
        "and iand or ior logical_and": lambda d, x: d.call(x > 0, d.pick(d.mask(x), x < 1)),
        "invert": lambda d, x: d.call(x > 0),
        "masked_fill": lambda d, x: d.call(x, d.pick(d.mask(x), x > 0), d.pick(2, d.weight())),
        "where": lambda d, x: d.call(d.pick(d.mask(x), x > 0), *d.rng.sample([x, d.other(x)], 2)),
        "to type": lambda d, x: d.call(x, d.pick(torch.float64, torch.float32)),
        "type_as": lambda d, x: d.call(*d.rng.sample([x, d.weight(2).double()], 2)),
        "softmax log_softmax": lambda d, x: d.call(x, d.dim(x)),
        "sum mean amax amin argmax logsumexp var std": lambda d, x: d.call(
            x, d.pick(d.dim(x), [d.dim(x)], (0, -1)), keepdim=d.pick(True, False)
        ),
        "linear": lambda d, x: d.call(x, d.weight(3, x.shape[-1]), d.pick(None, d.weight(3))),
        "addmm": lambda d, x: d.call(d.weight(3), x.flatten(0, -2), d.weight(x.shape[-1], 3)),
        "layer_norm rms_norm": lambda d, x: d.call(x, s := x.shape[d.dim(x) :], d.weight(*s)),
        "dropout": dropout,
        "cross_entropy nll_loss": class_loss,
        "scaled_dot_product_attention": attention,
        "multi_head_attention_forward": multi_head,
        "matmul bmm": written_out_attention,
        "mm": lambda d, x: d.call(d.pick(x, x.flatten(0, -2)), d.weight(x.shape[-1], 3)),
        "view reshape": lambda d, x: d.call(x, sizes_for(d, x)),
        "view_as reshape_as": lambda d, x: d.call(
            *d.rng.sample([x, d.weight(*x.shape).view(sizes_for(d, x))], 2)
        ),
        "flatten transpose movedim moveaxis swapaxes swapdims": lambda d, x: d.call(
            x, d.dim(x), d.dim(x)
        ),
        "unflatten": lambda d, x: d.call(x, d.dim(x), d.pick((1, -1), (2, -1), (-1, 1))),
        "squeeze unsqueeze unbind": lambda d, x: d.call(x, *d.pick([], [d.dim(x)], [d.dim(x)])),
        "permute": lambda d, x: d.call(x, d.rng.sample(range(x.ndim), x.ndim)),
        "mT": lambda d, x: x.mT,
        "expand": lambda d, x: d.call(x[..., None], [d.pick(-1, n, 2) for n in (*x.shape, 3)]),
        "expand_as": lambda d, x: d.call(*d.pick((x[..., :1], x), (d.beside(x), x))),
        "split chunk": lambda d, x: d.call(x, d.pick(1, 2, 3), d.dim(x)),
        "split_with_sizes": lambda d, x: d.call(x, [1, x.shape[at := d.dim(x)] - 1], at),
        "cat concat": joined,
        "gather": lambda d, x: d.call(x, at := d.dim(x), d.indices(x.shape[at], *[1] * x.ndim)),
        "take_along_dim": lambda d, x: d.call(x, d.indices(x.shape[1], *[1] * x.ndim), 1),
        "index_select": lambda d, x: d.call(x, at := d.dim(x), d.indices(x.shape[at], 2)),
        "select": lambda d, x: d.call(x, d.dim(x), d.pick(0, -1)),
        "getitem": lambda d, x: operator.getitem(x, an_index(d, x)),
    }
) | dict.fromkeys(packed.METADATA, metadata)

CHANNELS_LAST = table(
    {
        "add radd iadd sub mul rmul imul div truediv": arithmetic,
        "relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu mish elu sigmoid "
        "tanh": activation,
        "float": lambda d, x: d.call(x, **d.pick({}, {"memory_format": torch.channels_last})),
        "conv2d conv_transpose2d": lambda d, x: d.call(
            x, d.weight(*[x.shape[1]] * 2, *d.pick((1, 1), (3, 2))), None, d.pick(1, 2), 1
        ),
        "conv1d conv_transpose1d": lambda d, x: d.call(
            x, d.weight(*[x.shape[1]] * 2, d.pick(1, 3)), None, d.pick(1, 2), 1
        ),
        "adaptive_avg_pool1d": lambda d, x: d.call(x, d.pick(1, 2, [3])),
        "max_pool1d": lambda d, x: d.call(
            x.relu(), d.pick(2, 3), d.pick(1, 2), d.pick(0, 1), ceil_mode=d.pick(True, False)
        ),
        "batch_norm": lambda d, x: functional.batch_norm(
            x,
            *d.weight(2, x.shape[1]).detach().abs(),
            d.weight(x.shape[1]),
            None,
            d.pick(True, False),
        ),
        "interpolate": lambda d, x: d.call(
            x, d.pick(1, (3, 7)), mode=d.pick("nearest", "bilinear", "bicubic", "area")
        ),
        "pad": lambda d, x: d.call(
            x,
            mode=(mode := d.pick("constant", "reflect", "replicate", "circular")),
            pad=[d.pick(-(mode == "constant"), 0, 1) for _ in range(d.pick(2, 4, 4, 6))],
        ),
        "cat concat": joined,
        "mean": lambda d, x: d.call(x, d.pick(d.dim(x), (2, 3), None), d.pick(True, False)),
        "max_pool2d avg_pool2d": lambda d, x: d.call(
            x.relu(), d.pick(2, 3), d.pick(1, 2), d.pick(0, 1), ceil_mode=d.pick(True, False)
        ),
        "adaptive_avg_pool2d": lambda d, x: d.call(x, d.pick(1, (2, 3))),
        "dropout dropout1d dropout2d": dropout,
    }
) | dict.fromkeys(channels_last._METADATA, metadata)


def test_every_rule_has_a_case():
    assert set(PACKED) == {*packed.RULES, *packed.METADATA}
    names = channels_last._INDIFFERENT | channels_last._OF_IMAGES | channels_last._METADATA
    assert set(CHANNELS_LAST) == names | {each.__name__ for each in channels_last.signals.PLANAR}


def outcome(seed, case, name, x, real):
    """Returns the results, `x` as they leave it, and the weights. None: the call was refused."""
    d = Draw(random.Random(seed), name)
    d.real = real
    try:
        with keyed.Borrower().keyed(1, torch.device("cpu")):
            results = case(d, x)
        assert results is not NotImplemented
        results = list(results) if isinstance(results, tuple) else [results]
        if d.pick(0, 0, 1) and torch.is_tensor(results[0]):  # which shows what shares memory
            d.pick(results[0], x).mul_(2)
    except Exception:
        return None
    return [*results, x], d.leaves


def assert_same(pairs, our_leaves, their_leaves):
    sums = [0, 0]
    for ours, theirs in pairs:
        if not torch.is_tensor(theirs):
            assert ours == theirs
            continue
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)
        assert ours.requires_grad == theirs.requires_grad
        weights = torch.randn(ours.shape)
        sums = [sums[0] + (ours * weights).sum(), sums[1] + (theirs * weights).sum()]
    try:
        expected = torch.autograd.grad(sums[1], their_leaves, materialize_grads=True)
    except RuntimeError:  # the case has overwritten what its gradient needs
        return
    found = torch.autograd.grad(sums[0], our_leaves, materialize_grads=True)
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.isfinite().all():
            torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-3)


def is_right_if_packed(rng, name):
    """Returns whether the packed tensor got through. Its padding holds noise in the plain call."""
    kept = torch.rand(rng.randint(1, 4), rng.randint(1, 4)) < 0.6
    kept[:, 0] |= rng.random() < 0.8 or not kept.any()
    others, axes = rng.choice(
        [([4], (0, 1))] * 3 + [([2, 4], (0, 2)), ([4], (1, 0)), ([1, 2], (0, 1))]
    )
    leaf, packing = torch.randn(*kept.shape, *others, requires_grad=True), packed.Packing()
    x = packed.Packed(leaf[kept], packed.Tokens(kept, packing), axes)
    real, whole = x.kept(), leaf.movedim((0, 1), axes).clone(memory_format=torch.contiguous_format)
    seed = rng.random()
    ours, theirs = (outcome(seed, PACKED[name], name, each, real) for each in (x, whole))
    packing.alive.clear()
    if ours is None or packing.has_failed or packing.has_leaked():
        return False
    assert theirs is not None
    pairs = []
    for found, expected in zip(ours[0], theirs[0], strict=True):
        if isinstance(found, packed.Packed):
            assert found.shape == expected.shape
            is_known = found.kept().expand(found.dims)
            found, expected = found.unpacked()[is_known], expected[is_known]
        pairs.append((found, expected))
    assert_same(pairs, [leaf, *ours[1]], [leaf, *theirs[1]])
    return True


def is_right_with_channels_last(rng, name):
    leaf = torch.randn(
        [rng.choice([1, 2, 5]) for _ in range(rng.choice([3, 4]))], requires_grad=True
    )
    real, marked = torch.rand(leaf.shape[2:]) < 0.5, []
    x = channels_last._mark(channels_last._laid_out(leaf, True, copy=True), marked)
    seed, whole = rng.random(), leaf.clone()
    ours, theirs = (outcome(seed, CHANNELS_LAST[name], name, each, real) for each in (x, whole))
    assert (ours is None) == (theirs is None)
    if ours is None:
        return False
    pairs = list(zip(ours[0], theirs[0], strict=True))
    for found, expected in pairs:
        assert not torch.is_tensor(found) or found.is_contiguous() == expected.is_contiguous()
    assert_same(pairs, [leaf, *ours[1]], [leaf, *theirs[1]])
    return True


@lengths
@pytest.mark.parametrize(
    ("check", "names"), [(is_right_if_packed, PACKED), (is_right_with_channels_last, CHANNELS_LAST)]
)
def test_the_rules_against_torch(check, names, length):
    def check_each(rng):
        for name in sorted(names):
            assert any(check(rng, name) for _ in range(400)), f"no call of {name} gets through"

    for_draws(6 * length, check_each)
