"""Progress display: a bar on a terminal, and periodic lines elsewhere, such as in a batch job's log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_SECONDS = 30.0
ProgressUpdate = Callable[[int, Callable[[], str]], None]


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


@contextmanager
def show_progress(
    description: str, total: int | Callable[[], int], enabled: bool = True, done: int = 0
) -> Iterator[ProgressUpdate]:
    """Yield a function `update(done, detail)`. `detail` is called only when its text is displayed.

    `done` is the work of previous runs, which is excluded from the estimate of the remaining time. A `total` that can
    change is passed as a function.
    """
    last_update_time = start_time = time.monotonic()
    initial_done, get_total = done, total if callable(total) else lambda: total

    def format_status(done: int, detail: Callable[[], str]) -> str:
        if not initial_done < done < get_total():
            return detail()
        remaining_seconds = (time.monotonic() - start_time) / (done - initial_done) * (get_total() - done)
        return f"({format_duration(remaining_seconds)} left) {detail()}"

    def is_update_due(seconds: float) -> bool:
        nonlocal last_update_time
        if not enabled or time.monotonic() - last_update_time < seconds:
            return False
        last_update_time = time.monotonic()
        return True

    def print_line(done: int, detail: Callable[[], str]) -> None:
        if is_update_due(LINE_SECONDS):
            print(
                f"{description} {done}/{get_total()} {format_status(done, detail)}".rstrip(),
                file=sys.stderr,
                flush=True,
            )

    if not (enabled and sys.stdout.isatty() and sys.stderr.isatty()):
        yield print_line
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Without a refresh thread, no lock is held when a loader worker forks.
    with Progress(description, *columns, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=get_total(), completed=done)

        def draw_bar(done: int, detail: Callable[[], str]) -> None:
            if is_update_due(0.2):
                bar.update(
                    task, total=get_total(), completed=done, description=format_status(done, detail), refresh=True
                )

        yield draw_bar
