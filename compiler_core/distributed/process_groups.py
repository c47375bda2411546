"""Holds the process groups of one rank.

None is torch's default group. If there were one, libraries of metrics would take the script for one
of several, and wait for the others.
"""

import contextlib
import datetime
import functools
import os
import pickle
import re
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.distributed.shared_sums import SharedSums
from ipukeras.compiler_core.utils import log, torch_private

# Between requests our own workers wait for as long as the user thinks.
_FOREVER = datetime.timedelta(days=3650)
_CONNECTING_LOCALLY = datetime.timedelta(seconds=25)
_OPENING_BYTES = 2**15  # most packets fit, and a second message would cost as much as the first
_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_environment_lock, _default_lock = threading.RLock(), threading.RLock()


def patience() -> datetime.timedelta:
    """Returns how long a rank waits for another. A first step includes its compilation."""
    given = os.environ.get("IPUKERAS_TIMEOUT") or "1800"
    if not (given.isdecimal() and int(given)):
        raise ValueError(f"IPUKERAS_TIMEOUT={given!r} must be a whole number of seconds.")
    return datetime.timedelta(seconds=int(given))


class WorkerLost(RuntimeError, ConnectionError):
    """Another process of the mesh has ended, or cannot be reached."""


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError, TimeoutError) as error:
        is_late = re.search("timed? ?out", str(error), re.IGNORECASE)
        seconds = patience().total_seconds()
        late = f"a rank was stuck for {seconds:.0f} s, which IPUKERAS_TIMEOUT sets"
        raise WorkerLost(late if is_late else str(error)) from error


Transfer = Callable[[], Any]  # under way; calling it waits for its end


def wait(*transfers: Transfer) -> None:
    with _talking():
        for transfer in transfers:
            transfer()


class Group:
    """Peers are named by their rank in the whole mesh. Tensors must be contiguous."""

    def __init__(self, backend: Any, ranks: Sequence[int]) -> None:
        self.backend, self.ranks = backend, list(ranks)
        self._patience = patience()
        self._sums: SharedSums | None = None

    def share_memory(self) -> bool:
        """From now on `all_reduce` goes through memory if it can, once it is waited for."""
        place, seconds = self.backend.rank(), self._patience.total_seconds()
        sums = SharedSums(place, seconds)
        if (reason := sums.connect(self.gather_objects)) is None:
            self._sums = sums
        elif self.ranks[place] == 0:
            log.say(f"the processes cannot share memory, so their sums are slower: {reason}")
        return reason is None

    def _transfer(self, work: Any, is_idle: bool = False) -> Transfer:
        # Gloo would give a send or a receive only as long as it was given to connect.
        is_gloo = isinstance(self.backend, distributed.ProcessGroupGloo)
        limit = _FOREVER if is_idle else self._patience
        return functools.partial(work.wait, limit) if is_gloo else work.wait

    def send(self, tensor: Tensor, rank: int) -> Transfer:
        with _talking():
            return self._transfer(self.backend.send([tensor], self.ranks.index(rank), 0))

    def receive(self, tensor: Tensor, rank: int, is_idle: bool = False) -> Transfer:
        with _talking():
            return self._transfer(self.backend.recv([tensor], self.ranks.index(rank), 0), is_idle)

    def all_reduce(self, tensor: Tensor) -> Transfer:
        if self._sums is not None:
            return self._sums.start(tensor)
        with _talking():
            return self.backend.allreduce(tensor, timeout=self._patience).wait

    def broadcast(self, tensor: Tensor, source: int = 0) -> Transfer:
        """Starts a broadcast from `source`, which counts within this group."""
        with _talking():
            return self.backend.broadcast(tensor, source, self._patience).wait

    def gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in self.ranks]
        with _talking():
            self.backend.allgather(gathered, tensor, self._patience).wait()
        return gathered

    def gather_objects(self, value: Any) -> list[Any]:
        own = torch.frombuffer(bytearray(serialization.dumps(value, {})), dtype=torch.uint8)
        size = int(max(self.gather(torch.tensor([len(own)], device="cpu"))))
        padded = self.gather(torch.nn.functional.pad(own, (0, size - len(own))))
        return [pickle.loads(each.numpy().tobytes()) for each in padded]

    def post(self, packet: serialization.Packet, rank: int) -> list[Transfer]:
        whole = pickle.dumps((packet.header, [len(tensor) for tensor in packet.large]))
        framed = (len(whole).to_bytes(8) + whole).ljust(_OPENING_BYTES)
        body = torch.frombuffer(bytearray(framed), dtype=torch.uint8)
        messages = (*body.tensor_split([_OPENING_BYTES]), *packet.large)
        return [self.send(message, rank) for message in messages if len(message)]

    def collect(self, rank: int, is_idle: bool = False) -> serialization.Packet:
        opening = torch.empty(_OPENING_BYTES, dtype=torch.uint8, device="cpu")
        wait(self.receive(opening, rank, is_idle))
        framed = opening.numpy().tobytes()
        if (missing := 8 + int.from_bytes(framed[:8]) - _OPENING_BYTES) > 0:
            wait(self.receive(rest := opening.new_empty(missing), rank))
            framed += rest.numpy().tobytes()
        header, sizes = pickle.loads(framed[8:])
        large = [opening.new_empty(size) for size in sizes]
        wait(*[self.receive(tensor, rank) for tensor in large])
        return serialization.Packet(header, large)


def loopback_settings() -> dict[str, str]:
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return dict.fromkeys(_INTERFACE, name)


@contextlib.contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    """Sets variables that torch offers no argument for, in one thread at a time."""
    with _environment_lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)


def own_environment() -> dict[str, str]:
    with _environment_lock:
        return dict(os.environ)


class ProcessGroups:
    """`is_local` is for processes that we started, whose sockets stay on loopback."""

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        device: torch.device,
        is_local: bool = False,
    ) -> None:
        self.store, self.rank, self.size, self.device = store, rank, size, device
        self.is_local = self._may_share = is_local
        self._groups: dict[str, Group] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.everyone = self.group("requests", range(size), on_device=False, adds=True)

    def group(
        self, purpose: str, ranks: Sequence[int], on_device: bool = True, adds: bool = False
    ) -> Group:
        """On first use this waits for all of `ranks`, so they must ask in one order."""
        name = f"{purpose} {list(ranks)}"
        if name not in self._groups:
            kept = environment(loopback_settings()) if self.is_local else contextlib.nullcontext()
            with _talking(), kept:
                group = self._groups[name] = Group(self._connect(name, ranks, on_device), ranks)
            if adds and self._may_share and not (on_device and self.device.type == "cuda"):
                self._may_share = group.share_memory()
        return self._groups[name]

    def _connect(self, name: str, ranks: Sequence[int], on_device: bool) -> Any:
        place = distributed.PrefixStore(name, self.store), ranks.index(self.rank), len(ranks)
        backend: Any
        if on_device and self.device.type == "cuda":
            backend = distributed.ProcessGroupNCCL(*place)  # type: ignore[call-arg]
            # NCCL opens its sockets at the first call.
            backend.allreduce([torch.zeros(1, device=self.device)]).wait()
        else:
            limit = _CONNECTING_LOCALLY if self.is_local else patience()
            backend = distributed.ProcessGroupGloo(*place, limit)
        backend.set_timeout(patience())
        return backend

    @property
    def for_weights(self) -> Group:
        return self.group("weights", range(self.size))

    @functools.cached_property
    def _for_torch(self) -> Any:
        return torch_private.process_group(self.for_weights.backend, self.store, self.device)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Any]:
        """Makes all the ranks torch's default group, for one pool of workers at a time."""
        group = self._for_torch
        with _default_lock, torch_private.as_default_group(group, self.store):
            yield group

    def abort(self) -> None:
        """Frees a rank that waits for a dead one. Gloo sees the closed socket by itself."""
        for group in list(self._groups.values()) if self.device.type == "cuda" else ():
            with contextlib.suppress(RuntimeError):
                group.backend.abort()
