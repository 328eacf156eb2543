"""Usage: rank_worker.py SOCKET. One rank of `helpers.RankPool`, which calls the functions that a test sends."""

import pickle
import runpy
import sys
from functools import cache
from multiprocessing.connection import Client
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from cpn.distributed import failures
from cpn.distributed.communicator import get_communicator

load_globals = cache(runpy.run_path)

if __name__ == "__main__":
    world = get_communicator()
    with Client(sys.argv[1]) as connection:
        connection.send(world.rank)
        while call := pickle.loads(connection.recv_bytes()):
            file, name, arguments, options = call
            try:
                connection.send_bytes(pickle.dumps(load_globals(file)[name](*arguments, **options)))
            except Exception as error:
                sys.exit(failures.report_error(error))
