#!/usr/bin/env bash
# Usage: environments/xla.sh DIRECTORY
# Creates a virtual environment for `--device xla`, since torch_xla ends at torch 2.9 and Python 3.13.
# PYTHON overrides the interpreter.
# On a TPU machine, add the runtime afterwards: DIRECTORY/bin/pip install 'torch_xla[tpu]==2.9.0'
set -euo pipefail
directory=$(realpath -m "${1:?Usage: environments/xla.sh DIRECTORY}")
"$(dirname "$0")/create.sh" "$directory" "${PYTHON:->=3.12,<3.14}"
cd "$(dirname "$0")/.."

install=("$directory/bin/uv" pip install --quiet --python "$directory")
mapfile -t requirements < <(grep -Ev '^(#|-r |torch)' requirements.txt)
"${install[@]}" torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0 mpich pytest pytest-timeout hypothesis \
    --requirement requirements-predict.txt "${requirements[@]}"
"${install[@]}" --no-deps --editable .
