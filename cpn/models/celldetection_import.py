"""Importing celldetection without its side effects: it would start MPI, or fail where there is none, and go online."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cpn.distributed import process


@contextmanager
def _block_mpi_import() -> Iterator[None]:
    """Make `import mpi4py` fail within the block."""
    loaded = sys.modules.get("mpi4py")
    sys.modules["mpi4py"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["mpi4py"]
        if loaded is not None:
            sys.modules["mpi4py"] = loaded


os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
with process.freeze_imports(), _block_mpi_import(), warnings.catch_warnings(action="ignore", category=FutureWarning):
    import celldetection as cd

__all__ = ["cd"]
