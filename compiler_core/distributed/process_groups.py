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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.distributed.shared_sums import SharedSums
from ipukeras.compiler_core.utils import torch_private

# Between requests our own workers wait for as long as the user thinks.
_FOREVER = datetime.timedelta(days=3650)
_CONNECTING_LOCALLY = datetime.timedelta(seconds=25)
_CONNECTING_ACROSS_MACHINES = datetime.timedelta(minutes=30)
_LOCAL_RANKS = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
_OPENING_BYTES = 2**15  # most packets fit, and a second message would cost as much as the first
_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def _patience() -> datetime.timedelta:
    """Returns how long a rank waits for another. A first step includes its compilation."""
    given = os.environ.get("IPUKERAS_TIMEOUT") or "1800"
    if not (given.isdecimal() and int(given)):
        raise ValueError(f"IPUKERAS_TIMEOUT={given!r} must be a whole number of seconds.")
    return datetime.timedelta(seconds=int(given))


class WorkerLost(RuntimeError, ConnectionError):
    """Another process of the mesh has ended, or cannot be reached."""


class Launch(NamedTuple):
    """Gives this process's place in a group that `torchrun` or Slurm's `srun` started."""

    rank: int
    size: int
    local_rank: int

    @classmethod
    def find(cls) -> "Launch | None":
        given = os.environ
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= given.keys():
            rank, size = int(given["RANK"]), int(given["WORLD_SIZE"])
        elif {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"} <= given.keys():
            rank, size = int(given["SLURM_PROCID"]), int(given["SLURM_STEP_NUM_TASKS"])
        else:
            return None
        local = next((int(given[name]) for name in _LOCAL_RANKS if name in given), rank)
        # Slurm may show each task only its own GPU.
        return cls(rank, size, local % max(torch.cuda.device_count(), 1)) if size > 1 else None

    def store(self) -> distributed.Store:
        """Returns where the ranks meet. Under `srun` that is a port of the job's first node."""
        given, settings = os.environ, {"RANK": str(self.rank), "WORLD_SIZE": str(self.size)}
        if "MASTER_ADDR" not in given:
            first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", given["SLURM_STEP_NODELIST"])
            settings["MASTER_ADDR"] = first.partition(",")[0]
        if "MASTER_PORT" not in given:
            job = int(given.get("SLURM_JOB_ID", 0)) * 16 + int(given.get("SLURM_STEP_ID", 0))
            settings["MASTER_PORT"] = str(15000 + job % 15000)
        with _environment(settings):
            return next(distributed.rendezvous("env://"))[0]


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError, TimeoutError) as error:
        is_late = re.search("timed? ?out", str(error), re.IGNORECASE)
        seconds = _patience().total_seconds()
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
        self._patience = _patience()
        self._sums: SharedSums | None = None

    def share_memory(self, folder: Path) -> None:
        """From now on `all_reduce` goes through files in `folder`, once it is waited for."""
        place, seconds = self.backend.rank(), self._patience.total_seconds()

        def meet() -> None:
            wait(self.all_reduce(torch.zeros(1, device="cpu")))

        self._sums = SharedSums(folder, place, len(self.ranks), seconds, meet)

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
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


class ProcessGroups:
    """Processes that we started share a `folder`, and their sockets stay on loopback."""

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        device: torch.device,
        folder: str | None = None,
    ) -> None:
        self.store, self.rank, self.size, self.device = store, rank, size, device
        self._folder, self.is_local = folder, folder is not None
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
            with _talking(), _environment(loopback_settings() if self.is_local else {}):
                group = self._groups[name] = Group(self._connect(name, ranks, on_device), ranks)
            if adds and self._folder and not (on_device and self.device.type == "cuda"):
                group.share_memory(Path(self._folder, f"{purpose} {ranks[0]}-{ranks[-1]}"))
        return self._groups[name]

    def _connect(self, name: str, ranks: Sequence[int], on_device: bool) -> Any:
        place = distributed.PrefixStore(name, self.store), ranks.index(self.rank), len(ranks)
        backend: Any
        if on_device and self.device.type == "cuda":
            backend = distributed.ProcessGroupNCCL(*place)  # type: ignore[call-arg]
            # NCCL opens its sockets at the first call.
            backend.allreduce([torch.zeros(1, device=self.device)]).wait()
        else:
            limit = _CONNECTING_LOCALLY if self.is_local else _CONNECTING_ACROSS_MACHINES
            backend = distributed.ProcessGroupGloo(*place, limit)
        backend.set_timeout(_patience())
        return backend

    @property
    def for_weights(self) -> Group:
        return self.group("weights", range(self.size))

    @functools.cached_property
    def _for_torch(self) -> Any:
        return torch_private.process_group(self.for_weights.backend, self.store, self.device)

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which all the ranks are torch's default group."""
        return torch_private.as_default_group(self._for_torch, self.store)

    def abort(self) -> None:
        """Frees a rank that waits for a dead one. Gloo sees the closed socket by itself."""
        for group in list(self._groups.values()) if self.device.type == "cuda" else ():
            with contextlib.suppress(RuntimeError):
                group.backend.abort()
