"""Communicators for small messages between the ranks of a job. Only torchrun and `--nproc` need torch for this."""

import atexit
import logging
import os
import selectors
import socket
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn

from cpn.distributed import network
from cpn.distributed.process import detect_launcher
from cpn.utils.errors import RunError, Stopped

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 5.0
#: Time for the launcher to terminate the job after an abort, with the exit status of the rank that failed.
_ABORT_DELAY_SECONDS = 2.0


class PeerMonitor:
    """An idle connection from each rank to rank 0.

    The OS closes it when a process dies for any reason, and the peer then exits too. The constructor is a collective.
    """

    def __init__(self, world: "Communicator") -> None:
        self._is_stopped = False
        #: The rank at the other end of each connection.
        self._connections: dict[socket.socket, int] = {}
        host = network.get_master_address(world.all_gather(socket.gethostname()))
        if world.rank == 0:
            self._accept_peers(world, host)
        else:
            self._connect_to_rank_zero(world, host)
        os.register_at_fork(after_in_child=self._close_connections)  # a loader worker would keep them open
        if self._connections:
            threading.Thread(target=self._monitor_peers, args=(world.rank,), name="peer-monitor", daemon=True).start()

    def _accept_peers(self, world: "Communicator", host: str) -> None:
        with socket.create_server((host if host == "127.0.0.1" else "", 0), backlog=world.size) as server:
            server.settimeout(_CONNECT_TIMEOUT_SECONDS)
            world.broadcast(server.getsockname()[1])
            ranks = {address: rank for rank, address in enumerate(world.all_gather(None)) if address is not None}
            with suppress(TimeoutError):
                while len(self._connections) < len(ranks):
                    connection, address = server.accept()
                    if address in ranks:  # anything else is not part of this job
                        self._connections[connection] = ranks[address]

    def _connect_to_rank_zero(self, world: "Communicator", host: str) -> None:
        port, address = world.broadcast(0), None
        try:
            connection = socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS)
            self._connections[connection], address = 0, connection.getsockname()
        except OSError as error:  # MPI may use a separate network, so the job can still run
            log.debug("Rank %d cannot reach rank 0 at %s:%d (%s).", world.rank, host, port, error)
        world.all_gather(address)

    def _monitor_peers(self, rank: int) -> None:
        with selectors.DefaultSelector() as selector:
            for connection, peer_rank in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, peer_rank)
            peer_rank = selector.select()[0][0].data  # nothing is ever sent, so the first event is a disconnect
        if self._is_stopped:
            return
        if rank < 2:  # these two suffice to report any death
            print(f"cpn: error: rank {peer_rank} has exited early, so the job ends.", file=sys.stderr, flush=True)
        time.sleep(_ABORT_DELAY_SECONDS)
        os._exit(1)

    def _close_connections(self) -> None:
        for connection in self._connections:
            connection.close()

    def stop_monitoring(self) -> None:
        """Allow the other ranks to exit."""
        self._is_stopped = True


class Communicator:
    """The communicator of a single rank. Subclasses connect several ranks."""

    rank = 0
    size = 1
    local_rank = 0
    #: The ranks on this node.
    node_ranks: tuple[int, ...] = (0,)

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, on every rank."""
        return [value]

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value`."""
        return value

    def start_all_reduce(self, values: Any) -> Callable[[], Any]:
        """Start an in-place sum of the NumPy array `values` over all ranks. Return a function that waits for it."""
        return lambda: None

    def abort(self, status: int) -> NoReturn:
        """Terminate the whole job. Launchers terminate the other ranks when one exits with an error."""
        os._exit(status)

    def disconnect(self) -> None:
        """Disconnect a process that will exit without Python's exit handlers. This is a collective."""
        self.all_gather(None)

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Run a block without collectives on all ranks. If it raises a `RunError` on any, all raise the first one."""
        failure: RunError | None = None
        try:
            yield
        except RunError as error:
            failure = error
        failures = self.all_gather(failure)
        for rank, rank_error in enumerate(failures):
            if rank_error is not None:
                first_error = (
                    rank_error
                    if rank == 0 or isinstance(rank_error, Stopped)
                    else type(rank_error)(f"rank {rank}: {rank_error}")
                )
                first_error.shared = True
                raise first_error

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result or raise its `RunError` on all ranks."""
        result: Any = None
        with self.synchronize_errors():
            if self.rank == 0:
                result = function()
        return self.broadcast(result)

    def run_local_rank_zero_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on one rank per node to fill the download and compilation caches, then on the others."""
        for is_first_pass in (True, False):
            with self.synchronize_errors():
                if (self.local_rank == 0) == is_first_pass:
                    result = function()
        return result


def _abort_mpi(mpi: Any, status: int) -> NoReturn:
    time.sleep(0.3)  # the launcher drops output that it has not forwarded yet
    mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def abort_after_uncaught_error() -> None:
    """Abort the job at interpreter exit after an uncaught exception. The rank would otherwise block in MPI_Finalize."""
    mpi, error = sys.modules.get("mpi4py.MPI"), getattr(sys, "last_exc", None)
    if mpi is None or error is None or getattr(error, "shared", False):
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        rank = mpi.COMM_WORLD.rank
        print(f"cpn: error: rank {rank} failed as shown above, so the job ends.", file=sys.stderr, flush=True)
        _abort_mpi(mpi, 1)


class MpiCommunicator(Communicator):
    """The communicator of ranks that mpirun or srun started.

    MPI makes an exiting rank wait for the others, while they may wait for it in a collective. Every collective here
    therefore starts with a barrier, which an exiting rank also enters. If some ranks are exiting and others are not,
    the job is aborted.
    """

    def __init__(self, mpi: Any) -> None:
        vendor, version = mpi.get_vendor()
        self.library = f"{vendor} {'.'.join(map(str, version))}"
        self.allows_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._mpi, self._comm = mpi, mpi.COMM_WORLD.Dup()  # separate from the messages of a user's script
        self.rank, self.size = self._comm.rank, self._comm.size
        node = self._comm.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.node_ranks = node.rank, tuple(node.allgather(self.rank))
        node.Free()
        self._is_disconnected = False
        # mpirun ends the job when a rank dies. srun lets the others wait.
        self._peer_monitor = PeerMonitor(self) if "SLURM_STEP_NUM_TASKS" in os.environ else None
        atexit.register(self._handle_exit)
        # If the script calls MPI_Finalize itself, that first deletes this attribute.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._handle_exit()), True)

    @staticmethod
    def _wait_for_request(request: Any) -> None:
        """Poll `request` until it completes. MPI's own wait spins, which would starve the rank that it waits for."""
        started = time.monotonic()
        while not request.Test():
            time.sleep(min((time.monotonic() - started) / 8, 0.01))

    def _wait_at_barrier(self, is_exiting: bool = False) -> None:
        """Wait for all ranks. Abort the job if they disagree on `is_exiting`."""
        lowest_ranks = array("i", [self.rank, self.size] if is_exiting else [self.size, self.rank])
        self._wait_for_request(self._comm.Iallreduce(self._mpi.IN_PLACE, lowest_ranks, self._mpi.MIN))
        exiting_rank, waiting_rank = lowest_ranks
        if exiting_rank < self.size and waiting_rank < self.size:
            if self.rank == waiting_rank:
                print(
                    f"cpn: error: rank {exiting_rank} has exited while rank {waiting_rank} waits for it, so "
                    "the job ends. Every rank must make the same calls of cpn.",
                    file=sys.stderr,
                    flush=True,
                )
            self.abort(1)

    def _handle_exit(self) -> None:
        if self._is_disconnected:
            return
        self._is_disconnected = True
        abort_after_uncaught_error()
        self._wait_at_barrier(is_exiting=True)
        if self._peer_monitor is not None:
            self._peer_monitor.stop_monitoring()
            self._wait_at_barrier(is_exiting=True)  # no rank exits before all have stopped monitoring

    def start_all_reduce(self, values: Any) -> Callable[[], Any]:
        return partial(self._wait_for_request, self._comm.Iallreduce(self._mpi.IN_PLACE, values))

    def all_gather[T](self, value: T) -> list[T]:
        self._wait_at_barrier()
        return self._comm.allgather(value)

    def broadcast[T](self, value: T) -> T:
        self._wait_at_barrier()
        return self._comm.bcast(value)

    def disconnect(self) -> None:
        self._mpi.Finalize()

    def abort(self, status: int) -> NoReturn:
        _abort_mpi(self._mpi, status)


class TorchCommunicator(Communicator):
    """The communicator of ranks that torchrun or `--nproc` started. It uses gloo."""

    def __init__(self) -> None:
        from cpn.distributed.gloo import GlooChannel

        self._channel = GlooChannel()
        self.rank, self.size, self.store = self._channel.rank, self._channel.size, self._channel.store
        hosts = self._channel.hosts
        self.node_ranks = tuple(rank for rank, host in enumerate(hosts) if host == hosts[self.rank])
        self.local_rank = self.node_ranks.index(self.rank)

    def all_gather[T](self, value: T) -> list[T]:
        return self._channel.all_gather(value)

    def broadcast[T](self, value: T) -> T:
        return self._channel.broadcast(value)

    def start_all_reduce(self, values: Any) -> Callable[[], Any]:
        return self._channel.start_all_reduce(values)


@cache
def get_communicator() -> Communicator:
    """Connect to the other ranks, once per process, and return the communicator. A single process never loads MPI."""
    launcher = detect_launcher()
    if launcher.kind != "none":
        network.enable_fork_safety()
    if launcher.uses_mpi:
        from cpn.distributed import mpi

        communicator = MpiCommunicator(mpi.initialize_mpi(launcher))
        mpi.unlink_shared_memory()
        return communicator
    return TorchCommunicator() if launcher.kind == "env" else Communicator()


def get_active_communicator() -> Communicator | None:
    return get_communicator() if get_communicator.cache_info().currsize else None
