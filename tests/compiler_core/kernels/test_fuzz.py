"""Every native routine refuses what torch refuses, and otherwise gives what torch gives."""

import contextlib
import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ipukeras.compiler_core.kernels import eager, gemm, hashing, heap, native
from ipukeras.compiler_core.kernels.products import _has_registered
from ipukeras.compiler_core.kernels.selection import Kernels
from tests.compiler_core.kernels import sequence_fuzzers
from tests.support.draws import for_draws, lengths

pytestmark = pytest.mark.skipif(not gemm.is_available(), reason="needs AVX2 and a C++ compiler")
FUZZERS = dict(sequence_fuzzers.FUZZERS)


def fuzzes(*routines):
    return lambda check: FUZZERS.setdefault(check, set(routines)) and check


def values(rng, *shape):
    """Noise, or noise with holes, a few wild entries, one sign or whole numbers."""
    x, kind = torch.randn(shape), rng.randrange(12)
    spots = torch.rand([rng.choice([1, size, size]) for size in shape])
    if kind < 3:
        return x * (spots < rng.choice([0.05, 0.5]))
    if kind == 3 and x.numel():
        wild = rng.choice([torch.nan, torch.inf, -torch.inf, 1e5, 1e15])
        return x.masked_fill(spots == spots.max(), wild)
    return x.abs() if kind == 4 else x.round() if kind == 5 else x


def strided(rng, x):
    """The same values in other memory."""
    spaced = x.new_full([2 * size + 1 for size in x.shape], torch.nan)
    return rng.choice([x, x.mT.contiguous().mT, spaced[(slice(1, None, 2),) * x.ndim].copy_(x)])


def outcome(function, tensors, gradient=None):
    """The result and the gradients, or None if the call is refused."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    try:
        result = function(*leaves)
    except (RuntimeError, ValueError, IndexError):
        return None
    if gradient is None:
        return [result]
    return [result, *torch.autograd.grad(result, leaves, gradient.to(result.dtype))]


def assert_torchs(rng, function, tensors, is_linear=True):
    """An error in a sum is measured by its own terms, so zeros and signs must be exact."""
    first = outcome(function, tensors)
    gradient = first and values(rng, *first[0].shape).to(first[0].dtype)
    with eager.using(Kernels()):
        found = outcome(function, tensors, gradient)
    assert (found is None) == (first is None)
    if first is None:
        return
    usual = outcome(function, [each.contiguous() for each in tensors], gradient)
    exact = outcome(function, [each.double() for each in tensors], gradient)
    terms = outcome(function, [each.double().abs() for each in tensors], gradient.abs())
    if usual is None or exact is None:  # only some of torch's kernels refuse an empty result
        return
    # torch's own kernels disagree on whether an infinite factor meets the padding.
    theirs = zip(outcome(function, tensors, gradient), usual, exact, strict=True)
    for at, (ours, others, size) in enumerate(zip(found, theirs, terms, strict=True)):
        assert (ours.shape, ours.dtype) == (others[0].shape, others[0].dtype)
        assert any(torch.equal(ours.isfinite(), each.isfinite()) for each in others), at
        is_finite = ours.isfinite() & others[2].isfinite() & size.isfinite()
        errors = [(each - others[2]).where(is_finite, 0).abs() for each in (ours, others[1])]
        if not is_linear:
            size = errors[1].nan_to_num() * 1e4 + others[2].abs().nan_to_num() + 1e-2
            size = size + gradient.abs().eq(1e15).any() * 1e13 * (at > 0)  # whose terms cancel
            axes = (0, 2, 3)[: size.ndim - 1]
            size = size.amax(axes, True) if axes and len(size) else size + 1
        elif (
            size.ndim == 4 and size.shape[3] >= 3 and at == 2
        ):  # the taps share their tiles' rounding
            of_filter, of_all = size.amax((2, 3), True), size.nan_to_num(0, 0).max()
            # Noise is told by a filter's other taps, so a filter without any may keep a trace.
            size = (of_filter + 1e-3 * of_all) * (size > 0) + 1e-4 * of_all * (of_filter == 0)
        share = 2e-2 if ours.dtype is torch.bfloat16 else 1e-3
        assert not (errors[0] > share * size).any(), at


def convolution(rng, channels, outputs, groups, taps, settings, dtype=torch.float32, extra=None):
    """With `extra`, the padding of the outputs, it is transposed."""
    is_signal = taps[0] == 1 and rng.random() < 0.7
    sides = (1, rng.randint(1, 60)) if is_signal else (rng.randint(1, 14), rng.randint(1, 14))
    images = values(rng, rng.choice([0, 1, 1, 2, 3, 5]), *sides, channels).movedim(-1, 1)
    wide, narrow = (outputs, channels) if extra is None else (channels, outputs)
    filters = values(rng, wide, narrow // groups, *taps)
    # Winograd's form may lose digits to a weight that is large, but too small to be noticed.
    filters = strided(rng, filters.masked_fill(filters == 1e5, 1e15))
    tensors = [images, filters, torch.randn(outputs)][: rng.choice([2, 2, 3])]
    tensors = [each.to(dtype) for each in tensors]
    mistake = rng.randrange(30)
    if mistake < 3:
        settings[mistake][rng.randrange(2)] = rng.choice([-2, -1, 0, 40])
    elif mistake < 6:
        wrong = tensors[-1]
        tensors[-1] = [wrong.half(), wrong[:1], wrong[..., :0]][mistake - 3]

    def convolve(images, filters, bias=None):
        if extra is None:
            return torch.conv2d(images, filters, bias, *settings, groups)
        return torch.conv_transpose2d(
            images, filters, bias, *settings[:2], extra, groups, settings[2]
        )

    assert_torchs(rng, convolve, tensors)


def any_settings(rng):
    return [[rng.randint(*limits) for _ in "yx"] for limits in ((1, 3), (0, 2), (1, 2))]


@fuzzes("sweep_tiles", "correlate_tiles")
def by_winograd(rng):
    taps = rng.choice([(3, 3), (1, rng.randint(3, 12))])
    settings = [[1, 1], [rng.randrange(count) for count in taps], [1, 1]]
    channels, outputs = rng.choice([16, 16, 48, 272]), rng.choice([16, 32, 80, 208])
    convolution(rng, channels, outputs, 1, taps, settings)


@fuzzes("sweep_pixels", "correlate_pixels")
def depthwise(rng):
    channels, taps = rng.choice([1, 5, 16, 17, 40, 150]), (rng.randint(1, 5), rng.randint(1, 5))
    extra = rng.choice([None, None, [0, 0]])
    convolution(rng, channels, channels, channels, taps, any_settings(rng), extra=extra)


@fuzzes("sweep_pixels", "correlate_pixels")
def direct(rng):
    taps = rng.choice([(1, 1), (2, 3), (4, 4), (1, 3), (1, 19)])
    groups, settings = rng.choice([1, 1, 2, 3]), any_settings(rng)
    channels, outputs = (groups * rng.randint(1, rng.choice([4, 20, 70, 150])) for _ in "io")
    extra = rng.choice([None, [rng.randint(0, 2) for _ in taps]])
    convolution(rng, channels, outputs, groups, taps, settings, extra=extra)


@fuzzes("sweep_pixels", "correlate_pixels")
def narrow_groups(rng):
    groups, taps = rng.choice([2, 4, 6, 8, 9]), (rng.randint(1, 3), rng.randint(1, 3))
    channels, extra = groups * rng.choice([2, 3, 4, 8]), rng.choice([None, [0, 0]])
    convolution(rng, channels, channels, groups, taps, any_settings(rng), extra=extra)


@fuzzes("multiply_all")
def pointwise(rng):
    settings, extra = [[1, 1], [0, 0], [1, 1]], rng.choice([None, [0, 0]])
    convolution(rng, rng.randint(30, 90), rng.randint(30, 90), 1, (1, 1), settings, extra=extra)


@fuzzes("sweep_pixels")
def few_colours(rng):
    taps, wide, narrow = (
        (rng.randint(1, 7), rng.randint(2, 7)),
        rng.randint(16, 40),
        rng.randint(2, 4),
    )
    settings = [*any_settings(rng)[:2], [1, 1]]
    extra = rng.choice([None, [rng.randrange(stride) for stride in settings[0]]])
    convolution(
        rng, *(narrow, wide) if extra is None else (wide, narrow), 1, taps, settings, extra=extra
    )


@fuzzes()
def unfolded(rng):
    convolution(rng, rng.randint(2, 20), 70, 1, (2, 3), any_settings(rng), torch.bfloat16)


@fuzzes("multiply_all", "register_kernel")
def products(rng):
    _has_registered.cache_clear()  # so that the call is seen, whatever ran before
    rows, inner, columns = (rng.randint(0, rng.choice([3, 40, 40, 450])) for _ in range(3))
    function = rng.choice([torch.mm, torch.bmm, torch.addmm])
    batches = [rng.choice([1, 2, 13])] * (function is torch.bmm)
    shapes = (*batches, rows, inner), (*batches, inner + (rng.random() < 0.05), columns)
    tensors = [strided(rng, values(rng, *shape)) for shape in shapes]
    tensors[1] = tensors[1].half() if rng.random() < 0.05 else tensors[1]
    bias = [values(rng, rng.choice([columns, columns, 1, 2]))] * (function is torch.addmm)
    assert_torchs(rng, function, bias + tensors)


@fuzzes("multiply_all")
def products_in_place(rng):
    rows, inner, columns = (rng.randint(1, 90) for _ in range(3))
    shapes = (rng.choice([rows] * 9 + [1]), columns), (rows, inner), (inner, columns)
    options = rng.choice([{}, {}, {"alpha": 2}, {"beta": 3}])
    tensors = [strided(rng, values(rng, *shape)) for shape in shapes]
    assert_torchs(rng, lambda out, *given: out.clone().addmm_(*given, **options), tensors)


@fuzzes("forward", "backward")
def batch_norm(rng):
    channels = rng.randint(1, 40)
    sides = rng.choice([(rng.choice([1, rng.randint(2, 12)]), rng.randint(2, 12))] * 3 + [()])
    images = values(
        rng, rng.randint(0, 5) if sides else rng.randint(9, 99), *sides, channels
    ).movedim(-1, 1)
    images = images * rng.choice([1, 1, 1, 1e19]) + rng.choice([0, 3])
    vectors, statistics = torch.randn(2, channels)[: rng.randint(0, 2)], []
    count, is_strided = rng.choice([0, 1, 2, 2, 2]), rng.random() < 0.1

    def normalise(images, weight=None, bias=None):
        statistics.append(torch.ones(channels, 2, dtype=images.dtype).T)
        statistics[-1] = statistics[-1] if is_strided else statistics[-1].contiguous()
        running = [*statistics[-1][:count], None, None][:2]
        return torch.batch_norm(images, weight, bias, *running, True, 0.1, 1e-5, False)

    assert_torchs(rng, normalise, [images, *vectors], False)
    if len(statistics) > 2 and images.abs().sum() < 1e6:
        torch.testing.assert_close(statistics[1], statistics[2], rtol=1e-4, atol=1e-5)


@fuzzes("normalise_groups", "groups_backward")
def group_norm(rng):
    groups, sides = rng.randint(1, 5), (rng.randint(1, 12), rng.randint(2, 12))
    channels = groups * rng.randint(2, 9) + (rng.random() < 0.05)
    images = values(rng, rng.randint(0, 5), *sides, channels).movedim(-1, 1) + rng.choice([0, 3])
    images[images == 1e15] = 1e5  # a group of those would cancel even torch's float64 gradient
    vectors = strided(rng, torch.randn(2, channels + (rng.random() < 0.05)))[: rng.randint(0, 2)]
    assert_torchs(rng, lambda x, *v: torch.group_norm(x, groups, *v), [images, *vectors], False)


@fuzzes("hash_positions")
def hashes(rng):
    key, salt = torch.randint(-(2**31), 2**31, [2], dtype=torch.int32), rng.getrandbits(63)
    shape = [rng.randint(0, 9), *rng.choice([(), (0,), (7, 3), (2**13 + 1,)])]
    expected = hashing.spelled_out(key, salt, shape)
    rows = rng.choice([None, (torch.rand(shape[0]) < 0.6).nonzero()[:, 0]])
    expected = expected if rows is None else expected[rows]
    assert torch.equal(hashing.of_rows(key, salt, expected.shape, rows), expected)
    mask, limit = torch.empty(expected.shape), rng.randint(-(2**31), 2**31 - 1)
    if hashing.can_fill(mask):
        hashing.of_rows(key, salt, mask.shape, rows, (mask, limit))
        assert torch.equal(mask, (expected < limit).float())


@fuzzes("drop")
def dropouts(rng):
    key, salt = torch.randint(-(2**31), 2**31, [2], dtype=torch.int32), rng.getrandbits(63)
    shape, share = [9, *rng.choice([(), (7, 3), (2**13 + 1,)])], rng.choice([0.05, 0.5, 0.9])
    rows = torch.tensor(sorted(rng.sample(range(9), rng.randint(1, 9))))
    kept = hashing.spelled_out(key, salt, shape)[rows] < hashing.limit(1 - share)
    x, gradient = values(rng, *kept.shape), values(rng, *kept.shape)
    found = outcome(hashing.Dropout(key, salt, rows, share), [x], gradient)
    expected = outcome(lambda x: x * kept / (1 - share), [x], gradient)
    torch.testing.assert_close(found, expected, equal_nan=True)


@fuzzes("refill_holes")
def allocations(rng):
    """Tensors are aligned and apart, whichever allocator makes them and whichever frees them."""
    sizes, held = [rng.randint(0, 2**17) for _ in range(3)], {}
    for number in range(30):
        with heap.refilling() if rng.random() < 0.7 else contextlib.nullcontext():
            held[rng.randrange(9)] = number, torch.full([rng.choice(sizes)], number)
    assert all(x.data_ptr() % 64 == 0 and (x == number).all() for number, x in held.values())
    assert not native.call("heap", "refill_holes", 0)


@fuzzes("repeat")
def repeats(rng):
    """Each update returns its input, and a handle is just an address."""
    stack = np.array([[rng.random(), rng.random() < 0.9] for _ in range(rng.randint(1, 9))])
    given, rows, slot = np.empty(2), np.empty_like(stack), ctypes.POINTER(ctypes.c_int64)
    functions = [
        ctypes.CFUNCTYPE(None, slot, slot)(lambda inputs, out: out.__setitem__(0, inputs[0])),
        *[ctypes.CFUNCTYPE(None, ctypes.c_int64, slot)(lambda x, out: out.__setitem__(0, x))] * 2,
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda x: None),
    ]
    table = np.array([ctypes.cast(each, ctypes.c_void_p).value for each in functions])
    refill = np.array([given.ctypes.data, stack.ctypes.data, given.nbytes])
    inputs = refill.ctypes.data, 1
    arguments = table.ctypes.data, *inputs, *inputs, rows.ctypes.data, 2, len(rows)
    done = native.call("repeat", "repeat", *arguments)
    assert done == [*stack[:, 1], 0].index(0) and (rows[:done] == stack[:done]).all()


@lengths
@pytest.mark.parametrize("fuzzer", FUZZERS, ids=lambda each: each.__name__)
def test_kernels_against_torch(fuzzer, length, every_shortcut, monkeypatch):
    called, call = set(), native.call
    monkeypatch.setattr(native, "call", lambda *given: called.add(given[1]) or call(*given))
    # On odd convolutions oneDNN can crash, or leave a gradient unset, so it is no reference.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def check(rng):
        threads = rng.randint(1, 3)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        fuzzer(rng)

    for_draws(50 * length, check)
    assert called >= FUZZERS[fuzzer]


def test_every_routine_has_a_fuzzer():
    sources = "".join(path.read_text() for path in Path(native.__file__).parent.glob("*.cpp"))
    routines = re.findall(r'extern "C" \w+ (\w+)', sources)
    assert sorted(routines) == sorted(set().union(*FUZZERS.values()))
