#!/usr/bin/env bash
# Usage: environments/cellpose.sh DIRECTORY
# Creates a virtual environment with cpn and Cellpose 3, in which benchmarks/time_to_accuracy.py runs. Cellpose 3
# requires NumPy < 2.1, which has no wheels for Python 3.13. PYTHON overrides the interpreter.
set -euo pipefail
directory=$(realpath -m "${1:?Usage: environments/cellpose.sh DIRECTORY}")
"$(dirname "$0")/create.sh" "$directory" "${PYTHON:-3.12}"
cd "$(dirname "$0")/.."

# The override replaces cpn's lower bound on NumPy, which conflicts with Cellpose's upper bound.
"$directory/bin/uv" pip install --quiet --python "$directory" --overrides <(echo 'numpy>=2.0,<2.1') \
    'cellpose>=3.1,<4' --editable '.[mpich]'
