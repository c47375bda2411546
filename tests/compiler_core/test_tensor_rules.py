"""Each rule of the packed tensor and of channels last gives torch's values and gradients."""

import contextlib
import operator
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from ipukeras.compiler_core.introspection import rng as keyed
from ipukeras.compiler_core.kernels import channels_last
from ipukeras.compiler_core.padding import packed, row_attention, spread
from ipukeras.compiler_core.padding.arithmetic import by_token
from ipukeras.compiler_core.padding.tokens import NeedsPadding, Packing, Tokens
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
        lambda: scores - hidden * 1e30,
        lambda: torch.max(scores + hidden * -1e9, torch.tensor(d.pick(-1e10, -2.0))),
        lambda: (scores + hidden * -1e9) * d.pick(1, 0),
        lambda: (s := scores + hidden * -1e9) - s.max(-1, keepdim=True).values,
        lambda: scores + hidden * -3.0,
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


def joined_or_cached(d, x):
    return d.pick(joined, joined, lambda d, x: d.call([torch.tensor([]), x], d.dim(x)))(d, x)


def masked(d, x):
    return d.pick(lambda: x, lambda: x * d.real, lambda: (x * d.real).exp())()


def contraction(d, x):
    letters = "abcd"[: x.ndim]
    left = d.pick(x, x.tanh(), d.weight(*x.shape))
    softmax = d.weight(*x.shape).masked_fill(~d.real, -1e9).softmax(d.dim(x))
    zeros = (weight := d.weight(*x.shape)) - weight.detach() * ~d.real
    right = d.pick(x, d.beside(x), softmax, softmax * 2, softmax + zeros, zeros, d.real.float())
    kept = "".join(d.rng.sample(letters, d.rng.randrange(x.ndim)))
    return d.call(f"{letters},{letters}->{kept}", left, right)


def convolution(d, x):
    size = d.pick(1, 2, 3)  # oneDNN crashes on some windows that hold nothing but zero padding
    options = {"padding": d.rng.randrange(size), "stride": d.pick(1, 2), "dilation": d.pick(1, 2)}
    x, groups = x.movedim(d.dim(x), -1), d.pick(1, 2)
    weight = d.weight(2, x.shape[1] // groups, size)
    if d.pick(0, 1):
        return d.call(x, weight, None, *map(options.get, ("stride", "padding", "dilation")), groups)
    return d.call(x, weight, d.weight(2), groups=groups, **options)


def assignment(d, x):
    target, index = d.pick(torch.zeros_like, torch.clone)(x), an_index(d, x)
    target[index] = d.pick(lambda: x[index].tanh(), lambda: 2.0, lambda: d.weight())()
    return target


def counts(d, x):
    weights = d.pick(d.real.expand(*x.shape[:-1], 1).flatten(), d.weight(x[..., 0].numel()) > 0)
    return d.call(torch.zeros(x.shape[-1]), 0, x.argmax(-1).flatten(), weights.float())


def in_order(x, keys):
    order = keys.argsort()
    return (x[order] * keys[order, None])[order.argsort()]


def without_padding(d, x):
    sizes = d.indices(x.shape[1], len(x)) + 1
    return nn.utils.rnn.pack_padded_sequence(x, sizes, True, enforce_sorted=False)[:2]


def metadata(d, x):
    found = getattr(x, d.name) if hasattr(x, d.name) else len(x)
    return d.name == "_version" or str(found() if callable(found) else found)


WITHOUT_RULES = ["median", "diagonal", "cumprod"]  # which need values for the padding too
PACKED = table(
    {
        " ".join(WITHOUT_RULES): lambda d, x: d.call(masked(d, x) + x.new_ones(1), d.dim(x)),
        "maximum minimum": lambda d, x: d.call(x, d.pick(x.tanh() / 2, d.beside(x))),
        "max min": lambda d, x: d.call(x, d.pick(d.dim(x), d.dim(x), d.beside(x))),
        "cumsum": lambda d, x: d.call(masked(d, x), d.dim(x)),
        "topk": lambda d, x: d.call(x, d.pick(1, 2), *d.pick([], [d.dim(x)])),
        "norm normalize": lambda d, x: d.call(x, d.pick(1, 2), dim=d.pick(d.dim(x), (0, 1))),
        "by_token": lambda d, x: by_token(in_order)(f := x.flatten(0, -2), f.sum(-1)),
        "einsum": contraction,
        "baddbmm": lambda d, x: d.call(d.weight(1), x, x.tanh().mT, beta=d.pick(0, 2), alpha=0.5),
        "conv1d": convolution,
        "scatter_add": counts,
        "masked_scatter": lambda d, x: d.call(x, d.mask(x), d.pick(x.tanh(), d.weight(*x.shape))),
        "setitem zeros_like": assignment,
        "pack_padded_sequence": without_padding,
        "new_zeros new_ones new_tensor": lambda d, x: d.call(x, (2, 3)),
        "new_empty": lambda d, x: d.call(x, (2, 3)).zero_(),
        "new_full": lambda d, x: d.call(x, (2, 3), 4, **d.pick({}, {"dtype": torch.int64})),
        "pad": lambda d, x: d.call(
            x, [d.pick(-1, 0, 1) for _ in range(d.pick(2, 4, 6))], value=d.pick(None, 3.0)
        ),
        "roll repeat_interleave": lambda d, x: d.call(x, d.pick(1, 2), d.pick(d.dim(x), 1)),
        "flip": lambda d, x: d.call(x, [d.dim(x)]),
        "repeat": lambda d, x: d.call(x, [d.pick(1, 2) for _ in x.shape]),
        "narrow": lambda d, x: d.call(x, d.dim(x), d.pick(0, 1), 1),
        "ravel": lambda d, x: d.call(x),
        "t": lambda d, x: d.call(x.flatten(0, -2)),
        "stack": joined,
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
        "split chunk tensor_split": lambda d, x: d.call(x, d.pick(1, 2, 3), d.dim(x)),
        "split_with_sizes": lambda d, x: d.call(x, [1, x.shape[at := d.dim(x)] - 1], at),
        "cat concat": joined_or_cached,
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
        "instance_norm": lambda d, x: functional.instance_norm(
            x, *d.pick([], [torch.zeros(x.shape[1]), torch.ones(x.shape[1])]), eps=0.1
        ),
        "group_norm": lambda d, x: d.call(x, d.pick(1, x.shape[1]), eps=0.1),
        "adaptive_avg_pool2d": lambda d, x: d.call(x, d.pick(1, (2, 3))),
        "dropout dropout1d dropout2d": dropout,
    }
) | dict.fromkeys(channels_last._METADATA, metadata)


def test_every_rule_has_a_case():
    names = channels_last._INDIFFERENT | channels_last._OF_IMAGES | channels_last._METADATA
    assert set(CHANNELS_LAST) == names | {each.__name__ for each in channels_last.signals.PLANAR}
    assert set(PACKED) == {*packed.RULES, *packed.SPREAD_RULES, *packed.METADATA, *WITHOUT_RULES}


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


def assert_same(pairs, our_leaves, their_leaves, tolerance=2e-3):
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
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def packed_and_plain(rng):
    """Returns a leaf, a packed tensor of it in any form, the plain one, and the real tokens."""
    kept = torch.rand(rng.randint(1, 4), rng.randint(1, 4)) < 0.6
    kept[:, 0] |= rng.random() < 0.8 or not kept.any()
    others, axes = rng.choice(
        [([4], (0, 1))] * 3 + [([2, 4], (0, 2)), ([4], (1, 0)), ([1, 2], (0, 1))]
    )
    leaf = torch.randn(*kept.shape, *others, requires_grad=True)
    form = rng.choice(["rows", "rows", "spread", "holes", "spare", "uniform", "keeps all"])
    packing, whole = Packing(keeps_all=form == "keeps all"), leaf
    x = packed.Packed(leaf[kept], Tokens(kept, packing), axes)
    real = x.kept()
    if form in ("spare", "uniform", "keeps all") and not kept.all():
        spare, with_spare = int(kept.flatten().int().argmin()), kept.clone()
        with_spare.view(-1)[spare] = True
        x = packed.Packed(
            leaf[with_spare], Tokens(with_spare, packing, spare, form != "spare"), axes
        )
        if form != "spare":
            whole = torch.where(kept[(..., *[None] * len(others))], leaf, leaf.flatten(0, 1)[spare])
    whole = whole.movedim((0, 1), axes).clone(memory_format=torch.contiguous_format)
    if form in ("spread", "holes"):
        is_known = real if form == "spread" else real & (torch.rand(whole.shape) < 0.9)
        x = packed.Packed.holding(
            spread.Spread(whole * is_known, spread.states_of(~is_known)), packing
        )
    return leaf, x, whole, real


def is_right_if_packed(rng, name):
    """Returns whether the packed tensor got through. Its padding holds noise in the plain call."""
    leaf, x, whole, real = packed_and_plain(rng)
    seed = rng.random()
    ours, theirs = (outcome(seed, PACKED[name], name, each, real) for each in (x, whole))
    if ours is None or x.packing.has_failed or x.packing.has_lost_a_write():
        return False
    if theirs is None:  # our strides allow every view
        assert name.startswith("view")
        return False
    pairs = []
    for found, expected in zip(ours[0], theirs[0], strict=True):
        if torch.is_tensor(expected) and expected.numel() and found is not x:
            is_view = expected.untyped_storage() is whole.untyped_storage()
            if type(found) is torch.Tensor and x.whole is None:
                is_view |= found.untyped_storage() is x.rows.untyped_storage()
            # Or a write through it would be lost, or would reach too far.
            assert not is_view or len(x.aliases) > 1, f"{name} gives a view that is not noted"
        if isinstance(found, packed.Packed):
            assert found.shape == expected.shape
            is_known = (found.states() == spread.KNOWN).expand(found.dims)
            found, expected = found.unpacked()[is_known], expected[is_known]
        pairs.append((found, expected))
    tolerance = 5e-2 if name in ("half", "bfloat16") else 2e-3  # the spare row's sum is rounded
    assert_same(pairs, [leaf, *ours[1]], [leaf, *theirs[1]], tolerance)
    return True


def attends_rightly_by_row(rng):
    """Returns whether the rows went one by one. The plain call's padding holds noise."""
    rows, groups, repeats = (rng.randint(1, 3) for _ in range(3))
    of_keys = torch.rand(rows, rng.randint(1, 6)) < 0.8
    of_queries = rng.choice([of_keys, of_keys, torch.rand(rows, rng.randint(1, 6)) < 0.8])
    everything = torch.ones(of_queries.shape[1], of_keys.shape[1], dtype=torch.bool)
    patterns = everything, everything.tril(), everything.tril().triu(-1), everything.bernoulli(0.6)
    pattern, real = rng.choice(patterns), of_keys[:, None, None]
    mask = rng.choice([real & pattern] * 4 + [real, pattern, None])
    options = {"is_causal": mask is None and rng.random() < 0.5, "scale": rng.choice([None, 0.3])}
    options["enable_gqa"] = rng.random() < 0.3
    kept, heads = (of_queries, of_keys, of_keys), (groups * repeats, groups, groups)
    leaves = [
        torch.randn(*k.shape, n, 4).requires_grad_() for k, n in zip(kept, heads, strict=True)
    ]
    angles, weight = torch.randn(of_queries.shape[1], 4), torch.randn(3, 4).requires_grad_()

    def attend(query, *others):
        if not options["enable_gqa"]:
            others = [x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in others]
        query = query * angles + query * angles.flip(0) + query.tanh() * angles
        result = functional.scaled_dot_product_attention(query, *others, mask, **options)
        return functional.linear(result, weight)

    packing, pairs = Packing(), zip(leaves, kept, strict=True)
    with contextlib.suppress(NeedsPadding):
        found = attend(*(packed.Packed(x[k], Tokens(k, packing), (0, 2)) for x, k in pairs))
    if packing.attends_by_row:
        expected = attend(*(x.transpose(1, 2) for x in leaves)).transpose(1, 2)[of_queries]
        assert_same([(found.rows, expected)], [*leaves, weight], [*leaves, weight])
    return packing.attends_by_row


@lengths
def test_attention_row_by_row_against_torch(length, monkeypatch):
    monkeypatch.setattr(row_attention, "_LEAST_PRODUCTS", 0)
    assert sum(for_draws(100 * length, attends_rightly_by_row)) > 30 * length


def is_right_with_channels_last(rng, name):
    leaf = torch.randn(
        [rng.choice([1, 2, 5]) for _ in range(rng.choice([3, 4]))], requires_grad=True
    )
    real, marked = torch.rand(leaf.shape[2:]) < 0.5, channels_last.Marked()
    x = channels_last._mark(channels_last.copied_last(leaf), marked)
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
