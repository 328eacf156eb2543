#!/usr/bin/env bash
# Exports models as bioimage.io packages, and runs bioimageio.core's own test on both formats of their weights.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for model in "${@:-nuclei}"; do
    python -m cpn export -m "$model" -o "$work/$(basename "$model").zip" --author Tester --license CC0-1.0 --pixel-size 0.5
done
BIOIMAGEIO_CACHE_PATH=$work/cache ORT_DISABLE_TELEMETRY=1 python - "$work"/*.zip <<'END'
import sys

import torch
from bioimageio.core import test_model

torch.jit.load = torch.jit._serialization.load  # bioimageio.core 0.13 calls this name, which torch 2.16 has removed
for package in sys.argv[1:]:
    for weights in ("onnx", "torchscript"):
        summary = test_model(package, weight_format=weights, devices=["cpu"])
        assert summary.status == "passed", summary.format()
        print(f"{package}: {weights} passed {len(summary.details)} checks")
END
