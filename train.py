"""The same as `cpn train`, for `mpirun -n 16 python train.py -s schedule.json -c 3`."""

import sys

from cpn.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
