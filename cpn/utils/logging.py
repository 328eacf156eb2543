"""Log handlers: rank 0 logs to the console, and every rank to a file in the run directory."""

import logging
import logging.handlers
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cpn.utils.errors import format_error

_logger = logging.getLogger("cpn")


class _ConsoleHandler(logging.Handler):
    def __init__(self, level: int, stderr_only: bool) -> None:
        super().__init__(level)
        self._stderr_only = stderr_only

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        # The streams are looked up each time, since a progress bar replaces them.
        print(
            ("Warning: " if is_warning else "") + record.getMessage(),
            file=sys.stderr if is_warning or self._stderr_only else sys.stdout,
            flush=True,
        )


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk is reported when results are written
            super().handleError(record)


@contextmanager
def log_to_console(rank: int, stderr_only: bool = False) -> Iterator[None]:
    """Print the log within the block. Ranks other than 0 print only warnings, which concern the files of that rank.

    Set `stderr_only` if stdout carries machine-readable output.
    """
    if any(isinstance(handler, _ConsoleHandler) for handler in _logger.handlers):
        yield
        return
    handler = _ConsoleHandler(logging.INFO if rank == 0 else logging.WARNING, stderr_only)
    previous_settings = _logger.level, _logger.propagate
    _logger.setLevel(logging.DEBUG)
    _logger.addHandler(handler)
    _logger.propagate = False
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(previous_settings[0])
        _logger.propagate = previous_settings[1]


@contextmanager
def capture_run_log(rank: int) -> Iterator[Callable[[Path], None]]:
    """Yield a function that writes this rank's log, from the start of the block, to a run directory.

    An exception that leaves the block is added to that file, but not printed.
    """
    buffer_handler = logging.handlers.MemoryHandler(capacity=1)

    def attach_directory(directory: Path) -> None:
        (directory / "logs").mkdir(exist_ok=True)
        file_handler = _LogFileHandler(directory / "logs" / f"rank-{rank}.log", encoding="utf-8", errors="replace")
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        buffer_handler.setTarget(file_handler)
        buffer_handler.flush()

    with log_to_console(rank):
        _logger.addHandler(buffer_handler)
        try:
            yield attach_directory
        except BaseException as error:
            buffer_handler.handle(_logger.makeRecord(_logger.name, logging.ERROR, "", 0, format_error(error), (), None))
            raise
        finally:
            _logger.removeHandler(buffer_handler)
            if buffer_handler.target is not None:
                with suppress(OSError):  # a full disk is reported when results are written
                    buffer_handler.target.close()
