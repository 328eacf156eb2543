#!/usr/bin/env bash
# Installs cpn without torch from a git URL into a new environment, and predicts there. Then swaps in the full wheel
# and the light one. Tracked files are taken as they are now, committed or not.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

mkdir "$work/source"
git ls-files -z | xargs -0 cp --parents -t "$work/source"  # so that the build leaves nothing in the checkout
cd "$work"
git -C source init --quiet
git -C source add --force .
git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message source
source/environments/create.sh env "${PYTHON:-}"
env/bin/pip uninstall --quiet --yes uv
env/bin/pip install --quiet --no-compile --constraint source/constraints.txt \
    "cpn-pipeline @ git+file://localhost$work/source#subdirectory=light"
env/bin/python -c 'import importlib.util as u; assert not any(map(u.find_spec, ["torch", "celldetection", "mpi4py"]))'
env/bin/pip check

refused() {
    status=0
    env/bin/cpn "$@" || status=$?
    test $status = 2
}
env/bin/cpn prepare synthetic cells --count 4
time env/bin/cpn predict -m "${1:-nuclei}" -i cells -o results --format tiff,csv,h5,overlay 2>&1 | tee first.log
grep --quiet Compiling first.log
env/bin/cpn evaluate --truth cells --pred results --json |
    env/bin/python -c 'import json, sys; f1 = json.load(sys.stdin)["f1"]; print("F1", f1); assert f1 > 0.5'
refused predict -m source/tests/release/89b3b2c/fixtures/model.pt -i cells -o refused
refused export -m nuclei -o refused.onnx
echo "The environment takes $(du -sm env | cut -f1) MB."

# Each install must replace the other, and hold the same files. torch itself is left out, for its size.
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source/light
describe='
from importlib.metadata import distributions
(cpn,) = distributions(name="cpn-pipeline")
assert all(file.locate().exists() for file in cpn.files)
assert any(line.startswith("torch") for line in cpn.requires) != cpn.version.endswith("+light")
print(cpn.version, sorted(cpn.entry_points.names), sorted(str(file) for file in cpn.files if file.parts[0] == "cpn"))'
env/bin/pip install --quiet --no-compile --no-deps wheels/*[0-9]-py3-none-any.whl
full=$(env/bin/python -c "$describe")
env/bin/pip install --quiet --no-compile wheels/*+light-py3-none-any.whl
light=$(env/bin/python -c "$describe")
test "$light" != "$full"
test "${light/+light/}" = "$full"
[[ $light == *"'cpn-pipeline'"*cpn/napari/napari.yaml* ]]  # the entry point and the manifest of the napari plugin
env/bin/cpn --version
