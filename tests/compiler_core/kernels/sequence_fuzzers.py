"""The fuzzers of attention, recurrent layers and activations. test_fuzz.py runs them."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from ipukeras.compiler_core.introspection.forwards import forwards_replaced
from ipukeras.compiler_core.introspection.rng import Borrower
from ipukeras.compiler_core.kernels import decoder_layers, eager, recurrent
from ipukeras.compiler_core.kernels.activations import exponentiate_rows
from ipukeras.compiler_core.kernels.selection import Kernels


def values(rng, *shape):
    """Noise, in memory of its own or among NaNs, at times with an entry that is not finite."""
    order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    order = order[::-1] if rng.random() < 0.03 else order
    spare = rng.choice([0, 0, 3])
    room = torch.full([shape[axis] + spare for axis in order], torch.nan)
    x = room.permute(*map(order.index, range(len(shape))))[tuple(map(slice, shape))]
    x.copy_(torch.randn(shape) * rng.choice([1, 1, 1e-3, 3]))
    if rng.random() < 0.03:
        x[tuple(map(rng.randrange, shape))] = rng.choice([torch.nan, torch.inf, -torch.inf])
    return x


def outcome(function, tensors, dtype, is_second_order):
    """The results and all gradients, under a fixed dropout key, or None if the call is refused."""
    leaves = [each.to(dtype).detach().requires_grad_(each.requires_grad) for each in tensors]
    with Borrower().keyed(5, torch.device("cpu")):
        try:
            results = function(*leaves)
        except (RuntimeError, ValueError, IndexError):
            return None
        if not (leaves := [each for each in leaves if each.requires_grad]):
            return results
        waves = [torch.arange(each.numel()).cos().view(each.shape).to(dtype) for each in results]
        found = torch.autograd.grad(results, leaves, waves, create_graph=is_second_order)
        if is_second_order and (total := sum(each.square().sum() for each in found)).requires_grad:
            found = torch.autograd.grad(total, leaves, materialize_grads=True)
    return [*results, *found]


def largest(x):
    return float(x.detach().nan_to_num(0, 0, 0).abs().max())


def assert_torchs(function, tensors, is_second_order, tolerance=3e-5):
    """`function` takes a flag for our kernels first. Float64 never reaches them."""
    kernels = Kernels()
    kernels.choices["slow BLAS"] = 1
    theirs, ours = (lambda *x, flag=flag: function(flag, *x) for flag in (False, True))
    usual = outcome(theirs, tensors, torch.float32, is_second_order)
    with eager.using(kernels):
        found = outcome(ours, tensors, torch.float32, is_second_order)
    assert (found is None) == (usual is None)
    if found is None:
        return
    assert found[0].stride() == usual[0].stride() or 1 in found[0].shape
    exact = outcome(theirs, tensors, torch.float64, is_second_order)
    floor = tolerance * max(map(largest, exact))  # for gradients whose terms cancel
    for at, (each, near, true) in enumerate(zip(found, usual, exact, strict=True)):
        assert (each.shape, each.dtype) == (near.shape, near.dtype)
        assert any(torch.equal(each.isfinite(), other.isfinite()) for other in (near, true)), at
        allowed = 10 * largest(near - true) + floor
        assert largest(each - true) <= allowed, at


def attention(rng):
    batches, key_heads, group = (rng.choice([1, 1, 2, 3]) for _ in range(3))
    queries, depth = rng.randint(7, rng.choice([20, 70, 210])), rng.choice([8, 13, 32, 64, 72])
    keys = rng.choice([queries, queries, rng.randint(1, 20), rng.randint(1, 210)])
    shapes = [[batches, key_heads * group, queries, depth]]
    shapes += [[batches, key_heads, keys, depth] for _ in "kv"]
    whole = [rng.choice([1, size, size]) for size in (*shapes[0][:3], keys)]
    shapes.append(whole[rng.choice([0, 0, 0, 0, 1, 2, 2]) :])
    if rng.random() < 0.1:
        rng.choice(shapes)[-1] += 1  # more keys than values would crash torch
    *tensors, mask = (values(rng, *shape) for shape in shapes)
    hidden = torch.rand([rng.choice([1, size]) for size in mask.shape]) < rng.choice([0.2, 0.7])
    if rng.random() < 0.5:  # as padding is
        lengths = torch.randint(rng.randint(1, keys), hidden[..., :1].shape)
        hidden = hidden | (torch.arange(mask.shape[-1]) >= lengths)
    kind = rng.choice(["none", "causal", "boolean", "added", "learned"])
    if kind in ("added", "learned"):
        tensors.append(mask.masked_fill_(hidden, rng.choice([-torch.inf, -100.0])))
    for each in tensors[: 3 + (kind == "learned")]:
        each.requires_grad_()
    options = {
        "dropout_p": rng.choice([0.0, 0.0, 0.1, 0.6]),
        "is_causal": kind == "causal" or rng.random() < 0.05,
        "scale": rng.choice([None, 0.3]),
        "enable_gqa": rng.random() < 0.9,
    }

    def attend(is_ours, query, key, value, mask=~hidden if kind == "boolean" else None):
        # torch writes attention out for tensors of five dimensions, and we leave those to it.
        if not is_ours and (options["dropout_p"] or kind == "learned"):
            query, key, value = query[None], key[None], value[None]
        result = functional.scaled_dot_product_attention(query, key, value, mask, **options)
        return [result.view(result.shape[-4:])]

    is_written_out = options["dropout_p"] or kind == "learned"
    assert_torchs(attend, tensors, bool(is_written_out) and rng.random() < 0.2)


def recurrence(rng):
    kind, units = rng.choice([nn.GRU, nn.LSTM]), rng.choice([1, 7, 16, 37, 64, 70, 130])
    layers, is_first, is_both, has_bias = rng.randint(1, 2), *(rng.random() < 0.5 for _ in "abc")
    options = {"dropout": rng.choice([0, 0.3]) * (layers > 1), "bidirectional": is_both}
    options |= {"proj_size": 3} if kind is nn.LSTM and units > 3 and rng.random() < 0.05 else {}
    layer = kind(rng.randint(1, 9), units, layers, has_bias, is_first, **options)
    rows, steps = rng.choice([1, 2, 7, 13, 53]), rng.randint(3, 7)
    form = rng.choice(["padded", "padded", "packed", "packed", "single"])
    batch = [] if form == "single" else [rows]
    sizes = [*batch, steps] if is_first else [steps, *batch]
    is_too_wide = form != "packed" and rng.random() < 0.05  # packed, it would crash torch
    tensors = [values(rng, *sizes, layer.input_size + is_too_wide)]
    states = [layer.proj_size or units, units][: rng.choice([0, 1 + (kind is nn.LSTM)])]
    tensors += [values(rng, layers * (1 + is_both), *batch, width) for width in states]
    names, weights = zip(*layer.named_parameters(), strict=True)
    learns, lengths = rng.choice([0, 0.5, 1, 1]), torch.randint(1, steps + 1, [rows])
    tensors = [each.detach().requires_grad_(rng.random() < learns) for each in (*tensors, *weights)]

    def recur(is_ours, x, *rest):
        own, state = copy.deepcopy(layer), rest[: len(states)]
        if form == "packed":
            x = rnn.pack_padded_sequence(x, lengths, is_first, enforce_sorted=False)
        given = x, state[0] if len(state) == 1 else state or None
        with forwards_replaced(recurrent.forwards(own)) if is_ours else contextlib.nullcontext():
            named = dict(zip(names, rest[len(states) :], strict=True))
            out, last = torch.func.functional_call(own, named, given)
        return [out.data if form == "packed" else out, *(last if kind is nn.LSTM else [last])]

    assert_torchs(recur, tensors, rng.random() < 0.15)


def activations(rng):
    x = values(rng, rng.randint(1, 9), rng.randint(1, 70)).mul_(rng.choice([1, 1, 4, 1e20]))
    kind = rng.choice(["none", "tanh"] * 9 + ["erf"] + ["mish"] * 9)

    def activate(_, x):
        return [functional.mish(x) if kind == "mish" else functional.gelu(x, approximate=kind)]

    assert_torchs(activate, [x.requires_grad_()], rng.random() < 0.1, 3e-6)


def gates_and_norms(rng):
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 2))] + [rng.randint(1, 70)]
    gates = map(decoder_layers.Gate, ["silu", "gelu_tanh"])
    kernel = rng.choice([*gates, *map(decoder_layers.RMSNorm, [1e-6, 0.1])])
    is_norm = isinstance(kernel, decoder_layers.RMSNorm)
    x = values(rng, *shape).contiguous().mul_(rng.choice([1, 1, 4, 0, 1e20]))
    other = values(rng, *(shape[-1:] if is_norm else shape)).contiguous()

    def by_torch(x, other):
        if is_norm:
            return other * (x * torch.rsqrt(x.pow(2).mean(-1, True) + kernel.epsilon))
        is_silu = kernel.activation == "silu"
        return (functional.silu(x) if is_silu else functional.gelu(x, approximate="tanh")) * other

    def apply(is_ours, *given):
        return [(kernel if is_ours and kernel.takes(*given) else by_torch)(*given)]

    tensors = [x.requires_grad_(rng.random() < 0.9), other.requires_grad_(rng.random() < 0.6)]
    assert_torchs(apply, tensors, rng.random() < 0.2, 3e-6)


def exponentials(rng):
    x = values(rng, rng.randint(1, 5), rng.randint(1, rng.choice([20, 900]))).contiguous()
    x = rng.choice([x, x.round(), x.sort().values, 40 * x - 200, x.where(x > 1, -torch.inf)])
    greatest, places = x.max(1, keepdim=True)
    expected = (x - greatest).double().exp()
    with eager.using(Kernels()):
        found = exponentiate_rows(x)
    assert torch.equal(found[1], places)
    wanted = greatest, expected.sum(1, keepdim=True).float(), expected.float()
    torch.testing.assert_close((*found[::2], x), wanted, rtol=2e-6, atol=1e-37, equal_nan=True)


FUZZERS = {
    exponentials: {"exponentiate_rows"},
    activations: {"activate"},
    gates_and_norms: {"gate", "normalise"},
    attention: {"attend", "attend_backward"},
    recurrence: {"recur"},
}
