"""Object collectives for ranks that were started without MPI.

They use a separate gloo group, since torch's object collectives need the default group, which belongs to training or to
the user's script.
"""

import os
import pickle
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from cpn.distributed import network

#: The watchdog detects stalls, so collectives can have a very long timeout.
COLLECTIVE_TIMEOUT = timedelta(days=7)
CONNECT_TIMEOUT = timedelta(minutes=5)


def _pickle_to_tensor(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


class GlooChannel:
    def __init__(self) -> None:
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=CONNECT_TIMEOUT))
        self.store = dist.PrefixStore(f"cpn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self.store.set(f"host/{self.rank}", socket.gethostname())
        self.hosts = [self.store.get(f"host/{rank}").decode() for rank in range(self.size)]
        network.select_gloo_interface(self.hosts)
        self._group: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("messages", self.store), self.rank, self.size, COLLECTIVE_TIMEOUT
        )

    def start_all_reduce(self, values: np.ndarray) -> Callable[[], Any]:
        return self._group.allreduce([torch.from_numpy(values)]).wait

    def _gather_lengths(self, data: torch.Tensor) -> list[int]:
        lengths = np.zeros(self.size, np.int64)
        lengths[self.rank] = len(data)
        self.start_all_reduce(lengths)()
        return lengths.tolist()

    def broadcast[T](self, value: T) -> T:
        data = _pickle_to_tensor(value if self.rank == 0 else None)
        data = data.clone().resize_(self._gather_lengths(data)[0])
        self._group.broadcast(data, 0).wait()
        return pickle.loads(data.numpy().tobytes())

    def all_gather[T](self, value: T) -> list[T]:
        data = _pickle_to_tensor(value)
        data = torch.nn.functional.pad(data, (0, max(self._gather_lengths(data)) - len(data)))
        parts = [torch.empty_like(data) for _ in range(self.size)]
        self._group.allgather([parts], [data]).wait()
        return [pickle.loads(part.numpy().tobytes()) for part in parts]  # pickle ignores the padding
