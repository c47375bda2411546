"""A pass over data in which the first stage of each replica reads its own rows."""

import weakref
from collections.abc import Sequence
from typing import Any

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.distributed.launcher import Request, request
from ipukeras.compiler_core.distributed.process_groups import WorkerLost
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.distributed.remote_batches import Reader
from ipukeras.compiler_core.distributed.rpc import Session

# A data set that holds more is in memory already, and each replica would get a copy.
MOST_BYTES = 2**28


def can_be_sent(data: Any) -> bool:
    try:
        serialization.dumps(data, {}, MOST_BYTES)
    except Exception:
        return False
    return True


class Reading:
    """Any failure only sets `problem`: the caller can always read the rows itself."""

    def __init__(self, session: Session, readers: Sequence[Reader], data: Any) -> None:
        """All `readers` refer to `data`, which is pickled only once."""
        self._session = weakref.ref(session)
        self._heads = [session.mesh.rank(replica, 0) for replica in range(len(readers))]
        self.number = session.pool.new_number()
        self.problem: str | None = None
        weakref.finalize(self, session.finished_readings.append, self.number)
        common = serialization.dumps(data, {})
        own = [serialization.dumps(reader, {id(data): "data"}) for reader in readers]
        self._call([request(Rank.adopt_reader, self.number, common, each) for each in own])

    @property
    def is_open(self) -> bool:
        return self._session() is not None

    def read(self) -> list[Any] | None:
        """What each replica tells of its rows of the next batch."""
        return (
            None
            if self.problem
            else self._call([request(Rank.read, self.number)] * len(self._heads))
        )

    def _call(self, requests: Sequence[Request]) -> list[Any] | None:
        if (session := self._session()) is None:
            return None
        try:
            replies = session.call(dict(zip(self._heads, requests, strict=True)))
        except WorkerLost:  # the next step reports it
            return None
        except Exception as error:
            self.problem = f"a replica met {error!r}"
            return None
        return [replies[rank] for rank in self._heads]
