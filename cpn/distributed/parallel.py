"""A parallel map over many files, using the cores of this machine."""

import gc
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager

from cpn.distributed import signals
from cpn.distributed.resources import get_cpu_affinity
from cpn.distributed.spawn import exit_with_parent
from cpn.utils.errors import InputError, RunError, Stopped
from cpn.utils.progress import show_progress


def raise_if_stopped() -> None:
    """Raise `Stopped` if a stop signal has arrived. Long tasks inside `parallel_map` call this periodically."""
    if signals.is_stop_requested():
        raise Stopped("Stopped by a signal. Finished files are kept; run the same command to continue.")


def _map_catching_errors[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R | InputError]:
    results: list[R | InputError] = []
    for item in items:
        try:
            results.append(function(item))
        except InputError as error:
            results.append(error)
    return results


def _initialize_worker() -> None:
    """Make a worker ignore signals and exit with its parent, which handles signals and terminates its workers."""
    gc.freeze()  # the parent's garbage may hold CUDA memory or events, and freeing those after a fork aborts
    signals.install_handler(signal.SIG_IGN)
    exit_with_parent()


@contextmanager
def _open_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    existing_children = set(multiprocessing.active_children())
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _initialize_worker)
    try:
        yield pool
    except BaseException:
        for worker in set(multiprocessing.active_children()) - existing_children:
            worker.kill()
        raise
    finally:
        pool.shutdown()


def _iter_results[T, R](
    function: Callable[[T], R], items: Sequence[T], workers: int
) -> Generator[R | InputError, None, None]:
    if workers < 2:
        for item in items:
            raise_if_stopped()
            yield from _map_catching_errors(function, [item])
        return
    chunk_size = 1 + len(items) // 2000
    with _open_pool(workers) as pool:
        for future in [
            pool.submit(_map_catching_errors, function, items[start : start + chunk_size])
            for start in range(0, len(items), chunk_size)
        ]:
            raise_if_stopped()
            while not wait([future], timeout=0.1).done:
                raise_if_stopped()
            yield from future.result()


def parallel_map[T, R](
    description: str, function: Callable[[T], R], items: Sequence[T], workers: int | None
) -> list[R | InputError]:
    """Return the result or the `InputError` of `function` for each item. No worker outlives the call."""
    workers = min(len(get_cpu_affinity()), 16, len(items) // 4) if workers is None else min(workers, len(items))
    results: list[R | InputError] = []
    interrupt_handler = signal.getsignal(signal.SIGINT)
    with (
        signals.defer_signals(),
        show_progress(description, len(items)) as update_progress,
        closing(_iter_results(function, items, workers)) as result_iterator,
    ):
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, interrupt_handler)  # Ctrl-C exits immediately
        try:
            for result in result_iterator:
                results.append(result)
                update_progress(len(results), str)
        except BrokenProcessPool:
            raise RunError(
                "A worker was killed, probably for lack of memory. Run the command again with -w 1."
            ) from None
    return results
