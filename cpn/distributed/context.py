"""The execution context of a long computation: progress, cancellation, threads, scratch directory and ranks."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from cpn.distributed.communicator import Communicator
from cpn.utils.errors import Stopped

#: Called as `progress(done, total)`.
ProgressCallback = Callable[[int, int], object]


@dataclass(frozen=True)
class Context:
    """The execution context. The default reports no progress, cannot be cancelled, and uses one thread on one rank."""

    #: Called on the thread that started the work.
    progress: ProgressCallback | None = None
    #: Any thread may set it. The work then raises `Stopped` at its next safe point.
    cancel: threading.Event | None = None
    threads: int = 1
    #: The directory for temporary files of results that exceed memory. None selects the system default.
    scratch_directory: Path | None = None
    #: The ranks that share the work.
    communicator: Communicator = field(default_factory=Communicator)
    #: Returns whether a stop signal was received. Set only by callers that handle signals.
    is_signalled: Callable[[], bool] | None = None
    #: Reports one of the steps of `reserve_steps` as done.
    advance_progress: Callable[[], None] = lambda: None

    def report_progress(self, done: int, total: int) -> None:
        if self.progress is not None:
            self.progress(done, total)

    @contextmanager
    def reserve_steps(self, step_count: int) -> Iterator["Context"]:
        """Yield a context whose progress total includes `step_count` steps that follow the reported ones.

        The end of the block completes the last step, and any that were skipped.
        """
        done_count, total_count = 0, step_count

        def report(done: int, total: int) -> None:
            nonlocal done_count, total_count
            done_count, total_count = done, total + step_count
            self.report_progress(done_count, total_count)

        def advance() -> None:
            report(min(done_count + 1, total_count - 1), total_count - step_count)

        yield replace(self, progress=report, advance_progress=advance)
        self.report_progress(total_count, total_count)

    def is_stop_requested(self) -> bool:
        """Return whether this rank was cancelled or received a stop signal."""
        if self.cancel is not None and self.cancel.is_set():
            return True
        return self.is_signalled is not None and self.is_signalled()

    def raise_if_stopped(self) -> None:
        """Raise `Stopped` if a stop was requested. Call it inside `synchronize_errors()`, so that all ranks stop."""
        if self.is_signalled is not None and self.is_signalled():
            raise Stopped("Stopped by a signal. The same command continues with what is unfinished.")
        if self.is_stop_requested():
            raise Stopped("Cancelled.")

    def for_subtask(self, threads: int = 1) -> "Context":
        """Return the context for a subtask that runs on this rank only and reports no progress."""
        return replace(self, progress=None, advance_progress=lambda: None, threads=threads, communicator=Communicator())


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], thread_count: int
) -> Generator[Output, None, None]:
    """Map `function` over `items` on several threads, with limited read-ahead to bound memory use."""
    if thread_count == 1 or len(items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
