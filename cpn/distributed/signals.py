"""Deferred handling of stop signals, so that work continues to a point where it can be saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from cpn.distributed import process

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
#: Launchers can deliver one Ctrl-C twice, so only a later one means "quit without saving".
FORCE_QUIT_SECONDS = 5.0

_signal_times: list[float] = []
#: The nesting depth of `defer_signals` blocks.
_depth = 0


def _record_signal(signal_number: int, _: FrameType | None) -> None:
    if signal_number == signal.SIGINT and _signal_times and time.monotonic() - _signal_times[0] > FORCE_QUIT_SECONDS:
        if process.is_owned():
            os._exit(1)
        raise KeyboardInterrupt
    _signal_times.append(time.monotonic())


def is_stop_requested() -> bool:
    return bool(_signal_times)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def preserve_handlers() -> Iterator[None]:
    """Restore Python's signal handlers after a block that may replace them."""
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS if _is_main_thread()}
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            if handler is not None:
                signal.signal(signal_number, handler)


def install_handler(handler: Callable[[int, FrameType | None], None] | signal.Handlers = _record_signal) -> None:
    """Install `handler` for the stop signals. The default records them for `is_stop_requested`."""
    if _is_main_thread():
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, handler)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Only record stop signals within the block. They are cleared when the outermost block exits.

    Only the main thread receives signals, so this does nothing on other threads.
    """
    global _depth
    if not _is_main_thread():
        yield
        return
    with preserve_handlers():
        install_handler()
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1
            if not _depth:
                _signal_times.clear()
