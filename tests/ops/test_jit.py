import os
import runpy
import sys
import tempfile
from types import ModuleType

import numba
import pytest
from helpers import run_command

from cpn.ops.jit import jit

SOURCE = "@jit\ndef double(x):\n    return 2 * x\n"


@pytest.mark.parametrize(("case", "cached_in"), [("usual", {"install"}), ("locked", {"temp"}), ("shared", set())])
def test_code_runs_and_is_cached_wherever_that_is_safe(tmp_path, monkeypatch, case, cached_in):
    """Files at the cache directory paths simulate a read-only install and home, since root ignores permissions."""
    (install := tmp_path / "install").mkdir()
    (install / "module.py").write_text(SOURCE)
    (private := tmp_path / "temp" / f"cpn-numba-{os.getuid()}").mkdir(0o700, parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(private.parent))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, os.devnull)
    if case != "usual":
        (install / "__pycache__").touch()
    if case == "shared":
        private.chmod(0o777)
    monkeypatch.setitem(sys.modules, "module", ModuleType("module"))  # numba looks up the module of a cached function
    assert runpy.run_path(install / "module.py", {"jit": jit}, run_name="module")["double"](2) == 4
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbi")} == cached_in


def test_cached_code_runs_without_the_compiler_which_can_still_start_later(tmp_path):
    (tmp_path / "loops.py").write_text("from cpn.ops.jit import jit\n" + SOURCE)
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy, loops\n"
        "print(loops.double(numpy.arange(3)), 'numba.np.arraymath' in sys.modules)\n"
        "if sys.argv[1:]:\n"
        "    print(loops.double(numpy.ones(2)))\n"
    )
    assert run_command([sys.executable, script]).splitlines() == ["[0 2 4] True"]
    assert run_command([sys.executable, script, "more"]).splitlines() == ["[0 2 4] False", "[2. 2.]"]
