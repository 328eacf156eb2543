"""Importing celldetection has no side effects on the process."""

import sys

import pytest
from helpers import run_command

SCRIPT = """
import gc, socket, sys

attempts = []
socket.socket.connect = lambda _, address: attempts.append(address)
socket.getaddrinfo = lambda *address, **_: attempts.append(address) or []
from cpn.models.celldetection_import import cd

assert "mpi4py" not in sys.modules and not attempts
assert gc.isenabled() and gc.get_freeze_count() == 0
import mpi4py
"""


@pytest.mark.slow
def test_import_starts_no_mpi_stays_offline_and_restores_gc():
    run_command([sys.executable, "-c", SCRIPT])
