"""A map over the ranks for code that only rank 0 runs, such as the writer of a file."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from cpn.distributed.communicator import Communicator
from cpn.distributed.context import map_in_threads
from cpn.utils.errors import RunError

#: The ranks wait for each other after this many items per thread.
_ITEMS_PER_THREAD = 4


@dataclass(frozen=True)
class WorkerRanks:
    """The other ranks, as workers of rank 0. By default there are none."""

    communicator: Communicator = field(default_factory=Communicator)
    #: An object of which every rank has an equal copy. It is sent by reference, so it need not be picklable.
    replica: object = None

    def run_on_rank_zero(self, function: Callable[[], object]) -> None:
        """Call `function` on rank 0, while the other ranks execute its calls of `map_items`. A collective."""
        with self.communicator.synchronize_errors():
            if self.communicator.rank != 0:
                while request := self.communicator.broadcast(b""):
                    with suppress(RunError):  # rank 0 raises it too, and decides whether to continue
                        self._execute_request(request)
                return
            try:
                function()
            except RunError:  # any other error aborts the job
                self.communicator.broadcast(b"")
                raise
            self.communicator.broadcast(b"")

    def map_items[Item, Output](
        self, function: Callable[[Item], Output], items: Sequence[Item], thread_count: int = 1
    ) -> Iterator[Output]:
        """Map the picklable `function` over `items`, on `thread_count` threads of each rank.

        With several ranks, call this inside `run_on_rank_zero`, on the same thread.
        """
        if self.communicator.size == 1:
            yield from map_in_threads(function, items, thread_count)
            return
        for batch in batched(items, _ITEMS_PER_THREAD * thread_count * self.communicator.size):
            pickler: Any = pickle.Pickler(file := io.BytesIO())
            pickler.persistent_id = lambda value: "replica" if value is self.replica else None
            pickler.dump((function, batch, thread_count))
            yield from self._execute_request(self.communicator.broadcast(file.getvalue()))

    def _execute_request(self, request: bytes) -> list[Any]:
        """Process this rank's share of a pickled batch, and return the outputs of all ranks. A collective."""
        unpickler: Any = pickle.Unpickler(io.BytesIO(request))
        unpickler.persistent_load = lambda _: self.replica
        function, batch, thread_count = unpickler.load()
        rank, size = self.communicator.rank, self.communicator.size
        with self.communicator.synchronize_errors():
            local_outputs = list(map_in_threads(function, batch[rank::size], thread_count))
        outputs = self.communicator.all_gather(local_outputs)
        return [outputs[index % size][index // size] for index in range(len(batch))]
