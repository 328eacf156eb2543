"""JIT compilation of loops with numba."""

import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event, registry
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)


class _CompilationListener(event.Listener):
    """Logs once why cpn is slow to start. numba sends no event for a function that it finds in its cache."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_logged and compilation.data["dispatcher"].__module__.startswith("cpn."):
            self.has_logged = True
            log.info("Compiling cpn's loops for this processor. That takes some seconds, on their first use only.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


class _ImportFreeCacheImpl(caching.CompileResultCacheImpl):
    def reduce(self, result: Any) -> Any:
        """Omit the Python environments of the functions that `result` calls, since unpickling those imports much of the
        compiler. Calls between compiled functions do not use them.
        """
        return *super().reduce(result)[:-1], ()


class _FastLoadingCache(caching.FunctionCache):
    """Loads machine code without importing the compiler's implementation of NumPy, which is a third of a short run."""

    _impl_class = _ImportFreeCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba holds its compiler lock here, so no other thread sees the patched method.
        target_context.refresh = initialise_runtime
        try:
            return super().load_overload(sig, target_context)
        finally:
            del target_context.refresh


def initialise_runtime() -> None:
    """Compile numba's reference counting, as the first call of any compiled function otherwise does."""
    rtsys.initialize(registry.cpu_target.target_context)


def _create_private_cache_directory() -> str:
    """Create a cache in the temporary directory. numba executes its content, so no other user may have write access."""
    if not hasattr(os, "getuid"):  # Windows, where each user has a separate temporary directory
        return str(Path(tempfile.gettempdir()) / "cpn-numba")
    path = Path(tempfile.gettempdir()) / f"cpn-numba-{os.getuid()}"
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(path)
    return str(path)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile `function` with `numba.njit`, as `@jit` or `@jit(fastmath=True)`. The function releases the GIL.

    The machine code is cached next to the source or in the home directory. If both are read-only, as in a container, it
    is cached in the temporary directory; failing that, each process recompiles it.

    Each distinct NumPy call in the function adds to the one-time compilation, so let callers allocate the arrays.
    """
    if function is None:
        return partial(jit, **options)
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **options)
    dispatcher._compilation_chain_init_hook = lambda: None  # it would search all installed packages for extensions
    try:
        dispatcher._cache = _FastLoadingCache(function)
    except RuntimeError:
        with suppress(RuntimeError, OSError):
            numba.config.CACHE_DIR = _create_private_cache_directory()
            dispatcher._cache = _FastLoadingCache(function)
    return dispatcher
