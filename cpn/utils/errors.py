"""Exceptions with a user-facing message and an exit status, and explanations of system errors."""

import difflib
import errno
import importlib
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from types import ModuleType

#: cudaErrorMemoryAllocation
_CUDA_OUT_OF_MEMORY = 2


class RunError(Exception):
    """An error whose message states the cause and the remedy, so no traceback is shown."""

    status = 1
    #: True once every rank is known to raise this error, so that rank 0 alone reports it.
    shared = False


class InputError(RunError):
    """An error caused by invalid user input."""

    status = 2


class Stopped(RunError):
    """Raised when a signal or `cancel` stops the work. Completed results are saved."""

    status = 75


def check_format_version(path: object, version: object, max_version: int) -> None:
    """Raise `InputError` if the format `version` of a file is newer than `max_version`."""
    if isinstance(version, int) and version > max_version:
        raise InputError(f"{path}: was written by a newer cpn (format {version}). Upgrade cpn.")


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a sentence with a leading space that suggests the candidate closest to `word`, if any is close."""
    by_casefold = {name.casefold(): name for name in candidates}
    matches = difflib.get_close_matches(word.casefold(), by_casefold, n=1, cutoff=0.5)
    return f' Did you mean "{by_casefold[matches[0]]}"?' if matches else ""


def format_list(items: Sequence[object], limit: int = 20) -> str:
    """Format `items` as indented lines, truncated after `limit` items."""
    overflow = [f"... and {len(items) - limit} more"] if len(items) > limit else []
    return "".join(f"\n  {item}" for item in [*items[:limit], *overflow])


def summarize_error(error: BaseException) -> str:
    """Return the first line of the error message, or the exception type if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def import_optional(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency of the `formats` extra, or raise `InputError` with the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise InputError(f"{purpose} needs the package {package}. Install it: pip install {package}") from None


def _is_gpu_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY
    return isinstance(error, torch.OutOfMemoryError)


def _is_host_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # torch's allocator has no dedicated exception type, but quotes the system's error.
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and os.strerror(errno.ENOMEM) in str(error)
    )


def explain_error(error: BaseException) -> RunError | None:
    """Return a `RunError` that states the remedy for `error`, or None if no remedy is known."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"{error.filename or 'The output directory'}: the disk is full or the quota is used up ({error.strerror}). "
            "Earlier files are intact. Free some space, then continue: --resume for a run, else the same command."
        )
    if isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno == errno.EROFS):
        return InputError(f"{error.filename}: {error.strerror}. Check its permissions, or use another directory.")
    if isinstance(error, OSError) and error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
        return InputError(f"{error.filename}: {error.strerror}. Check the path.")
    if _is_gpu_out_of_memory(error):
        return RunError(
            'The GPU is out of memory. In training, halve "batch_size" and double "accumulate", or lower "crop_size" '
            'or "proposals_per_image", and keep "amp" on. In prediction, lower --tile or --batch.'
        )
    if _is_host_out_of_memory(error):
        return RunError('Out of memory. Request more, or lower "batch_size", "crop_size", "cache_gb" or -w.')
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "celldetection"):
        return InputError(
            f"This install only predicts with exported models: it has no {error.name}. For everything else, run "
            "`pip install .` in the source directory."
        )
    if isinstance(error, ImportError) and error.name == "cv2":
        return RunError(
            f"OpenCV cannot load ({summarize_error(error)}). Install its headless build alone: pip uninstall -y "
            "opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        )
    return None


def format_error(error: BaseException) -> str:
    """Return the message for `error`, or its traceback if it has no known remedy."""
    run_error = explain_error(error)
    return str(run_error) if run_error else "".join(traceback.format_exception(error)).rstrip()
