"""Random numbers as a function of (seed, update, micro-batch), in both tiers.

Eager steps seed torch's generators. A trace draws from a hash of a key, the call site and the
element's position instead: that vectorises, and gives a recomputed block the same numbers again.
"""

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.kernels.hashing import hashed_bits
from ipukeras.compiler_core.utils.torch_private import TorchDispatchMode

aten = torch.ops.aten
_MASK = 2**64 - 1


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
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators, and puts the user's streams back afterwards."""
    borrowed = [] if seed is None else generators(device)
    states = [generator.get_state() for generator in borrowed]
    try:
        for generator in borrowed:
            generator.manual_seed(seed or 0)
        yield
    finally:
        for generator, state in zip(borrowed, states, strict=True):
            generator.set_state(state)


def host_state() -> tuple[Any, Any]:
    """The state of Python's and NumPy's global generators."""
    return random.getstate(), np.random.get_state()


def set_host_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


def keys(seeds: Sequence[int | None], device: torch.device) -> Tensor:
    """One key for each seed. Without seeds, they are drawn from torch's generator."""
    if None in seeds:
        return torch.randint(-(2**31), 2**31, (len(seeds), 2), dtype=torch.int32, device=device)
    return torch.from_numpy(np.array(seeds, np.int64).view(np.int32).reshape(-1, 2)).to(device)


class _Active(threading.local):
    mode: "KeyedRandom | None" = None


_active = _Active()


class KeyedRandom(TorchDispatchMode):
    """While tracing, draws dropout masks and uniform numbers from `key`.

    Other random operators stay torch's, and their results are kept for recomputation.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key = key
        self.site = 0
        self.draws = False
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

    def _bits(self, like: Tensor) -> Tensor:
        return hashed_bits(self.key, mix(self.site), like.shape)

    def _keeps(self, like: Tensor, probability: float) -> Tensor:
        threshold = min(round(probability * 2**32), 2**32 - 1) - 2**31
        return self._bits(like) < threshold

    def _keyed(self, op: Any, args: Any, kwargs: Any) -> Any:
        like = args[0] if args else None
        if not isinstance(like, Tensor) or like.device != self.key.device or like.numel() >= 2**31:
            return None
        if op is aten.bernoulli_.float:
            return like.copy_(self._keeps(like, args[1] if len(args) > 1 else 0.5))
        if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            keeps = self._keeps(like, 1 - args[1])
            return like * keeps * (1 / (1 - args[1])), keeps
        if op is aten.rand_like.default and (kwargs.get("dtype") or like.dtype) is torch.float32:
            return ((self._bits(like) >> 8) + 2**23) * 2.0**-24
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The CPU's fused attention is tagged as random, but has no dropout.
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention_for_cpu" in op.name():
            return op(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("it draws from a torch.Generator of its own")
        self.site += 1
        self.draws = True
        if (keyed := self._keyed(op, args, kwargs)) is not None:
            return keyed
        if self.site not in self._kept:
            result = op(*args, **kwargs)
            self._kept[self.site] = _cloned(result)
            return result
        kept = _cloned(self._kept[self.site])
        return args[0].copy_(kept) if op.name().split(".")[0].endswith("_") else kept


def _cloned(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.clone()
    return tuple(_cloned(item) for item in result) if isinstance(result, tuple) else result


class Bookmark:
    """Where the generators stand that `torch.utils.checkpoint` does not rewind."""

    def __init__(self) -> None:
        self._mode = _active.mode
        self._site = self._mode.site if self._mode else 0
        self._host = host_state()

    @property
    def is_keyed(self) -> bool:
        return self._mode is not None

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        now = host_state()
        set_host_state(self._host)
        if self._mode:
            site, self._mode.site = self._mode.site, self._site
        try:
            yield
        finally:
            set_host_state(now)
            if self._mode:
                self._mode.site = site
