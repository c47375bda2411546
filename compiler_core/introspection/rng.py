"""Random numbers as a function of (seed, update, micro-batch), in both tiers.

Dropout masks and uniform noise are a hash of a key, the call site and the element's position. That
vectorises, gives a recomputed block the same numbers again, and is the same eagerly as in a trace.
Other random operators, and all eager ones on a GPU, draw from torch's generators, which each step
seeds.

Those generators belong to the whole process, so threads borrow them in turn.
"""

import array
import contextlib
import ctypes
import dataclasses
import functools
import random
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection.reach import Generator
from ipukeras.compiler_core.kernels import attention_dropout, hashing
from ipukeras.compiler_core.utils import threads, torch_private, trees
from ipukeras.compiler_core.utils.allocator import uploaded
from ipukeras.compiler_core.utils.attributes import assigned

aten = torch.ops.aten
_MASK = 2**64 - 1
_KEY_BITS = 44  # of a seed. The generator keeps an eager step's call site above them
KEY_MASK = 2**_KEY_BITS - 1
_GLOBAL_GENERATORS: list[Any] = [torch.default_generator, random, np.random]  # of the CPU
_PATIENCE = 10  # seconds, since a borrower may itself be waiting for a thread that predicts


def exclusive() -> contextlib.AbstractContextManager[Any]:
    """Within, no other thread has borrowed the global generators."""
    return threads.lender.lock


def drawn_seed() -> int:
    """Draws from torch's generator, unless another thread's pass has borrowed that."""
    if not threads.lender.lock.acquire(blocking=False):
        return secrets.randbits(62)
    try:
        return int(torch.randint(2**62, ()))
    finally:
        threads.lender.lock.release()


def rewindable() -> list[Any]:
    """Returns what this thread's pass draws from on the CPU."""
    own = [] if _active.sites is None else [_active.sites]
    return own if _active.goes_without else own + _GLOBAL_GENERATORS


def mix(*numbers: int) -> int:
    """A well-spread 63-bit seed from several small numbers."""
    state = 0
    for number in numbers:
        state = ((state ^ int(number)) + 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & _MASK
        state ^= state >> 31
    return state >> 1


def derived(seed: int | None, *position: int) -> int | None:
    return None if seed is None else mix(seed, *position)


def generators(device: torch.device) -> list[torch.Generator]:
    if (kind := device.type) == "mps":
        return [torch.default_generator, torch_private.mps_generator()]
    if kind != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators, and puts the user's streams back afterwards."""
    borrowed = [] if seed is None else generators(device)
    with threads.lender.lock:
        states, goes_without = list(map(torch.Generator.get_state, borrowed)), _active.goes_without
        try:
            _active.goes_without = False
            for generator in borrowed:
                generator.manual_seed(seed or 0)
            yield
        finally:
            _active.goes_without = goes_without
            for generator, state in zip(borrowed, states, strict=True):
                generator.set_state(state)


def seed_all(seed: int, device: torch.device) -> None:
    """torch's generators, Python's and NumPy's."""
    for generator in generators(device):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def host_state() -> tuple[Any, Any]:
    """The state of Python's and NumPy's global generators."""
    return random.getstate(), np.random.get_state()


def set_host_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


def bookmark(generator: Any) -> Callable[[], Any]:
    """Returns a function that takes a generator of any library back to where it stands now."""
    if isinstance(generator, random.SystemRandom):  # which has no state
        return lambda: None
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


@contextlib.contextmanager
def preserved(devices: Iterable[torch.device]) -> Iterator[None]:
    """Takes the global generators of the host and of `devices` back to where they stood."""
    with threads.lender.lock, contextlib.ExitStack() as stack:
        of_devices = [generator for each in devices for generator in generators(each)]
        for generator in {*_GLOBAL_GENERATORS, *rewindable(), *of_devices}:
            stack.callback(bookmark(generator))
        yield


def keys(seeds: Sequence[int | None], device: torch.device) -> Tensor:
    """One key for each seed. Without seeds, they are drawn from torch's generator."""
    if None in seeds:
        return torch.randint(-(2**31), 2**31, (len(seeds), 2), dtype=torch.int32, device=device)
    words = (np.array(seeds, np.int64) & KEY_MASK).view(np.int32).reshape(-1, 2)
    return uploaded(torch.from_numpy(words), device)


Bits = Callable[[Tensor], Tensor]  # int32 values in the shape of a tensor, for a new call site


def _keeps(bits: Bits, like: Tensor, probability: float) -> Tensor:
    return bits(like) < hashing.limit(probability)


def _keyed(bits: Bits, device: torch.device, op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result, or None if it is one that is left to torch."""
    like = args[0] if args else None
    if not isinstance(like, Tensor) or like.device != device or like.numel() >= 2**31:
        return None
    if op is aten.bernoulli_.float:
        return like.copy_(_keeps(bits, like, args[1] if len(args) > 1 else 0.5))
    if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
        keeps = _keeps(bits, like, 1 - args[1])
        return like * keeps * (1 / (1 - args[1])), keeps
    if op is aten.rand_like.default and (kwargs.get("dtype") or like.dtype) is torch.float32:
        return ((bits(like) >> 8) + 2**23) * 2.0**-24 if kwargs.get("device") is None else None
    return None


def _advance(state: Tensor, sites: int) -> int:
    """Adds to the site in a generator's state. Returns that with the key."""
    # The first field only reports how the generator was seeded.
    seed = ctypes.c_uint64.from_address(state.data_ptr())
    seed.value = seed.value + (sites << _KEY_BITS) & _MASK
    return seed.value


def _eager_seed() -> tuple[int, int]:
    """The site is a part of the generator's state, so that whatever rewinds that rewinds it too."""
    if (sites := _active.sites) is not None:
        sites.count += 1
    if sites is not None and _active.goes_without:
        site, key = sites.count, sites.key
    else:
        state = torch.default_generator.get_state()
        site, key = divmod(_advance(state, 1), 2**_KEY_BITS)
        torch.default_generator.set_state(state)
    return key, mix(site)


def _eager_site() -> tuple[Tensor, int]:
    seed, salt = _eager_seed()
    return keys([seed], torch.device("cpu"))[0], salt


def _eager_bits(like: Tensor) -> Tensor:
    if _active.rows is None:  # as an operator, which a dispatch mode can follow
        return hashing.hashed_bits(*_eager_site(), like.shape)
    return hashing.of_rows(*_eager_site(), like.shape, _active.rows)


def rows_at(positions: Tensor) -> contextlib.AbstractContextManager[None]:
    """Within, a tensor draws what these rows of a longer one would."""
    return assigned(_active, rows=positions)


def dropout_of(x: Tensor, rows: Tensor, probability: float) -> hashing.Dropout | None:
    """Draws what torch's dropout would within `rows_at`. None: this call is left to that."""
    is_keyed = _active.is_keyed and _active.mode is None and torch_private.may_save_other_tensors()
    is_usual = torch_private.are_ordinary_floats(x) and hashing.can_fill(x) and 0 < probability < 1
    return hashing.Dropout(*_eager_site(), rows, probability) if is_keyed and is_usual else None


def _eager_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_eager = _active.mode is None and torch_private.is_ordinary(args[0])
    is_ours = is_eager and kwargs.get("generator") is None
    if is_ours and op is aten.bernoulli_.float and hashing.can_fill(args[0]):
        limit = hashing.limit(args[1] if len(args) > 1 else 0.5)
        seed, salt = _eager_seed()
        key: Any = array.array("I", (seed & 0xFFFFFFFF, seed >> 32))  # a tensor takes far longer
        return hashing.of_rows(key, salt, args[0].shape, _active.rows, (args[0], limit))
    result = _keyed(_eager_bits, torch.device("cpu"), op, args, kwargs) if is_ours else None
    return op(*args, **kwargs) if result is None else result


@functools.cache
def _eager_kernels() -> Any:
    ops = (aten.bernoulli_.float, aten.native_dropout.default, aten.rand_like.default)
    kernels: dict[str, Any] = {op.name(): functools.partial(_eager_kernel, op) for op in ops}
    return torch_private.override_operators(kernels | {"scaled_dot_product_attention": _attend})


def _attend(*args: Any, **kwargs: Any) -> Any:
    return attention_dropout.attend(_next_site, _active.mode is not None, *args, **kwargs)


def _next_site() -> tuple[Tensor, int]:
    if (mode := _active.mode) is None:
        return _eager_site()
    mode.count += 1
    return mode.next_site()


def fusing_attention() -> contextlib.AbstractContextManager[None]:
    """Within, a trace holds our operator for attention with dropout, as an eager pass calls it."""
    return _eager_kernels()[0]()


@dataclasses.dataclass(eq=False)
class _Sites:
    """Counts a pass's keyed draws. It has a generator's methods, so that it can be rewound."""

    key: int
    count: int = 0

    def get_state(self) -> int:
        return self.count

    def set_state(self, count: int) -> None:
        self.count = count


class Borrower:
    """Spans the passes of one kind. Those that draw only keyed numbers wait for no other thread.

    With `is_patient` it waits for as long as it takes.
    """

    def __init__(self, is_patient: bool = False, needs_generators: bool | None = None) -> None:
        self.patience, self.needs = -1 if is_patient else _PATIENCE, needs_generators

    def keyed(self, seed: int | None, device: torch.device) -> "_Loan":
        """`seeded`, with the dropout masks that a trace draws from the key of that seed.

        It goes without the generators if they are taken and unneeded.
        """
        return _Loan(self, seed, generators(device))


class _Loan:
    """One pass's use of the generators. As a generator function it would cost twice as much."""

    _is_lent = False
    _keying: Any = None
    _expected: list[Tensor] | None = None  # the states, if nothing draws from them

    def __init__(self, borrower: Borrower, seed: int | None, wanted: list[torch.Generator]) -> None:
        self._borrower, self._seed, self._wanted = borrower, seed, wanted

    def __enter__(self) -> None:
        seed, needs, wanted = self._seed, self._borrower.needs, self._wanted
        self._lock = threads.lender.lock
        self._outer = _active.sites, _active.goes_without, _active.is_keyed
        self._users: list[tuple[torch.Generator, Tensor]] = []
        try:
            patience = 0 if needs is False else self._borrower.patience
            is_lent = self._is_lent = self._lock.acquire(True, patience)
            is_watched = not needs and (needs is None or threading.active_count() > 1)
            key = (seed or 0) & KEY_MASK
            _active.sites = _Sites(key) if is_watched or not is_lent else None
            _active.goes_without = not is_lent
            for generator in wanted if is_lent and seed is not None else ():
                self._users.append((generator, generator.get_state()))
                generator.manual_seed(key)
            if is_watched:
                self._expected = list(map(torch.Generator.get_state, wanted))
            if seed is not None and len(wanted) == 1:  # which is the CPU's
                self._keying = _eager_kernels()[0]()
                self._keying.__enter__()
                _active.is_keyed = True
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if self._keying is not None:
                self._keying.__exit__(kind, error, traceback)
            if self._expected and kind is None:
                self._note_draws(self._expected)
        finally:
            for generator, state in self._users:
                generator.set_state(state)
            _active.sites, _active.goes_without, _active.is_keyed = self._outer
            if self._is_lent:
                self._lock.release()

    def _note_draws(self, expected: list[Tensor]) -> None:
        if self._is_lent and _active.sites is not None and _active.sites.count:
            _advance(expected[0], _active.sites.count)
        # Any other draw, and any rewinding of a keyed one, leaves the generators elsewhere.
        is_same = all(map(torch.equal, map(torch.Generator.get_state, self._wanted), expected))
        if is_same or self._is_lent:
            self._borrower.needs = not is_same


class _Active(threading.local):
    sites: _Sites | None = None
    goes_without = False  # the global generators, which another thread has borrowed
    is_keyed = False  # an eager pass's dropout
    mode: "KeyedRandom | None" = None
    rows: Tensor | None = None


_active = _Active()


class KeyedRandom(torch_private.TorchDispatchMode):
    """While tracing, draws dropout masks from `key`.

    Other random operators stay torch's, and their results are kept for recomputation.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key = key
        self.count = self.site = 0  # of all random operators so far, and of the keyed ones
        self._kept: dict[int, Any] = {}

    @property
    def uses_generator(self) -> bool:
        return bool(self._kept)

    def __enter__(self) -> "KeyedRandom":
        self._outer, _active.mode = _active.mode, self
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        _active.mode = self._outer
        super().__exit__(*details)

    def next_site(self) -> tuple[Tensor, int]:
        self.site += 1
        return self.key, mix(self.site)

    def _bits(self, like: Tensor) -> Tensor:
        return hashing.hashed_bits(*self.next_site(), like.shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The CPU's fused attention is tagged as random, but has no dropout.
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention_for_cpu" in op.name():
            return op(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("it draws from a torch.Generator of its own")
        self.count += 1
        if (keyed := _keyed(self._bits, self.key.device, op, args, kwargs)) is not None:
            return keyed
        if self.count not in self._kept:
            result = op(*args, **kwargs)
            self._kept[self.count] = trees.map_tensors(Tensor.clone, result)
            return result
        kept = trees.map_tensors(Tensor.clone, self._kept[self.count])
        return args[0].copy_(kept) if op.name().split(".")[0].endswith("_") else kept


class Bookmark:
    """Where the generators stand that `torch.utils.checkpoint` does not rewind."""

    def __init__(self, block: nn.Module) -> None:
        self._mode = _active.mode
        self.is_keyed = self._mode is not None
        attributes = (value for layer in block.modules() for value in vars(layer).values())
        self._own = [value for value in attributes if isinstance(value, Generator)]
        self._restore = self._here()

    def _here(self) -> list[Callable[[], Any]]:
        rewinds = list(map(bookmark, [random, np.random, *self._own]))
        if self._mode is not None:
            place = {"count": self._mode.count, "site": self._mode.site}
            rewinds.append(functools.partial(vars(self._mode).update, place))
        return rewinds

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for back, forth in zip(self._restore, self._here(), strict=True):
                stack.callback(forth)
                back()
            yield
