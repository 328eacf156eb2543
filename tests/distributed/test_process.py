import subprocess
import sys
from importlib.util import find_spec

import pytest


def test_frozen_imports_cause_no_leak_report_at_exit():
    program = """
from cpn.distributed import process
with process.own_process(), process.freeze_imports():
    import triton
"""
    if find_spec("triton") is None:
        pytest.skip("this build of torch has no triton")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
