"""The process groups of one rank.

None is torch's default group. If there were one, torchmetrics and other libraries would take the
script for one of several, and wait for the others.
"""

import contextlib
import datetime
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from ipukeras.compiler_core.distributed import serialization

# A rank waits for as long as the others compile or the user thinks. Deaths are noticed otherwise.
_PATIENCE = datetime.timedelta(days=3650)
_CONNECTING_LOCALLY = datetime.timedelta(seconds=25)
_CONNECTING_ACROSS_MACHINES = datetime.timedelta(minutes=30)
_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


class WorkerLost(RuntimeError, ConnectionError):
    """Another process of the grid has ended, or cannot be reached."""


class Launch(NamedTuple):
    """This process's place in a group that `torchrun` started."""

    rank: int
    size: int
    local_rank: int

    @classmethod
    def find(cls) -> "Launch | None":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        numbers = (os.environ.get(name, "0") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        launch = cls(*map(int, numbers))
        return launch if launch.size > 1 else None


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(str(error)) from error


Transfer = Callable[[], Any]  # under way; calling it waits for its end


def wait(*transfers: Transfer) -> None:
    with _talking():
        for transfer in transfers:
            transfer()


class Group:
    """Peers are named by their rank in the whole grid. Tensors must be contiguous."""

    def __init__(self, backend: Any, ranks: Sequence[int]) -> None:
        self.backend, self.ranks = backend, list(ranks)

    def _transfer(self, work: Any) -> Transfer:
        # Gloo would give a send or a receive only as long as it was given to connect.
        is_gloo = isinstance(self.backend, distributed.ProcessGroupGloo)
        return functools.partial(work.wait, _PATIENCE) if is_gloo else work.wait

    def send(self, tensor: Tensor, rank: int) -> Transfer:
        with _talking():
            return self._transfer(self.backend.send([tensor], self.ranks.index(rank), 0))

    def receive(self, tensor: Tensor, rank: int) -> Transfer:
        with _talking():
            return self._transfer(self.backend.recv([tensor], self.ranks.index(rank), 0))

    def all_reduce(self, tensor: Tensor) -> Transfer:
        with _talking():
            return self.backend.allreduce(tensor, timeout=_PATIENCE).wait

    def broadcast(self, tensor: Tensor) -> Transfer:
        with _talking():
            return self.backend.broadcast(tensor, 0, _PATIENCE).wait

    def gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in self.ranks]
        with _talking():
            self.backend.allgather(gathered, tensor, _PATIENCE).wait()
        return gathered

    def post(self, packet: serialization.Packet, rank: int) -> list[Transfer]:
        sizes = torch.tensor([len(tensor) for tensor in packet.large], dtype=torch.int64)
        body = torch.frombuffer(
            bytearray(sizes.numpy().tobytes() + packet.header), dtype=torch.uint8
        )
        messages = (torch.tensor([len(body), len(sizes)]), body, *packet.large)
        return [self.send(message, rank) for message in messages]

    def collect(self, rank: int) -> serialization.Packet:
        opening = torch.empty(2, dtype=torch.int64, device="cpu")
        wait(self.receive(opening, rank))
        length, count = opening.tolist()
        body = torch.empty(length, dtype=torch.uint8, device="cpu")
        wait(self.receive(body, rank))
        sizes = body[: 8 * count].view(torch.int64).tolist()
        large = [body.new_empty(size) for size in sizes]
        wait(*[self.receive(tensor, rank) for tensor in large])
        return serialization.Packet(body[8 * count :].numpy().tobytes(), large)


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
    """`is_local` keeps every socket on the loopback interface."""

    def __init__(
        self, store: distributed.Store, rank: int, size: int, device: torch.device, is_local: bool
    ) -> None:
        self.store, self.rank, self.size, self.device = store, rank, size, device
        self._is_local = is_local
        self._groups: dict[str, Group] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.everyone = self.group("requests", range(size), on_device=False)

    def group(self, purpose: str, ranks: Sequence[int], on_device: bool = True) -> Group:
        """On first use this waits for all of `ranks`, so they must ask in one order."""
        name = f"{purpose} {list(ranks)}"
        if name not in self._groups:
            with _talking(), _environment(loopback_settings() if self._is_local else {}):
                self._groups[name] = Group(self._connect(name, ranks, on_device), ranks)
        return self._groups[name]

    def _connect(self, name: str, ranks: Sequence[int], on_device: bool) -> Any:
        place = distributed.PrefixStore(name, self.store), ranks.index(self.rank), len(ranks)
        backend: Any
        if on_device and self.device.type == "cuda":
            backend = distributed.ProcessGroupNCCL(*place)  # type: ignore[call-arg]
            # NCCL opens its sockets at the first call.
            backend.allreduce([torch.zeros(1, device=self.device)]).wait()
        else:
            limit = _CONNECTING_LOCALLY if self._is_local else _CONNECTING_ACROSS_MACHINES
            backend = distributed.ProcessGroupGloo(*place, limit)
        backend.set_timeout(_PATIENCE)
        return backend

    def abort(self) -> None:
        """Frees a rank that waits for a dead one. Gloo sees the closed socket by itself."""
        for group in list(self._groups.values()) if self.device.type == "cuda" else ():
            with contextlib.suppress(RuntimeError):
                group.backend.abort()
