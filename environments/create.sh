#!/usr/bin/env bash
# Usage: environments/create.sh DIRECTORY [PYTHON]
# Creates a virtual environment that contains pip and uv. PYTHON is a version, a version range or an interpreter's path,
# and defaults to .python-version. uv searches for that interpreter, and downloads it if none is installed.
set -euo pipefail
directory=$(realpath -m "${1:?Usage: environments/create.sh DIRECTORY [PYTHON]}")
project_root=$(cd "$(dirname "$0")/.." && pwd)
python_request=${2:-$(<"$project_root/.python-version")}
[[ $python_request == */* ]] && python_request=$(realpath -ms "$python_request")

exit_with_error() {
    echo "cpn: $*" >&2
    exit 1
}

# Inside the project, pyenv's shims follow .python-version, and fail if pyenv does not have that version.
cd /
if [[ -x $directory/bin/python ]]; then
    "$directory/bin/python" -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))' ||
        exit_with_error "$directory does not use Python 3.12 to 3.14. Delete that directory and run the command again."
    [[ -x $directory/bin/uv ]] && exit
fi

if ! uv --version >/dev/null 2>&1; then
    bootstrap_directory=$(mktemp -d)
    trap 'rm -rf "$bootstrap_directory"' EXIT
    { python3 -m venv "$bootstrap_directory" &&
        "$bootstrap_directory/bin/python" -m pip install --constraint "$project_root/constraints.txt" uv; } \
        >"$bootstrap_directory/log" 2>&1 ||
        exit_with_error "cannot install uv with python3 ($(grep . "$bootstrap_directory/log" | tail -n 1))." \
            "Install uv, or python3 with its venv module, and run the command again."
    uv() { "$bootstrap_directory/bin/uv" "$@"; }
fi

# pyenv's shims expose only the selected versions, so add the installed 3.12 to 3.14 to the search path, newest first.
if pyenv_root=$(pyenv root 2>/dev/null); then
    PATH+=:$(printf '%s\n' "$pyenv_root"/versions/3.1[2-4]*/bin | sort -rV | paste -sd:)
fi
if [[ ! -x $directory/bin/python ]]; then
    output=$(uv venv --quiet --no-project --python "$python_request" "$directory" 2>&1) ||
        exit_with_error "cannot find or download Python $python_request (${output%%$'\n'*})." \
            "Install that version, or pass its path: make PYTHON=/path/to/python"
fi
uv pip install --quiet --python "$directory" --constraint "$project_root/constraints.txt" pip uv
