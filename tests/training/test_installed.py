import json
import re
import shutil
import sys

import pytest
from helpers import ROOT, run_command


@pytest.mark.slow
def test_the_examples_of_the_manual_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks))
    output = run_command([sys.executable, "example.py"], cwd=tmp_path)
    assert len(blocks) >= 2 and "Ranks: 2" in output and "epoch 2 has F1" in output and "cells found" in output


@pytest.mark.slow
def test_an_installed_wheel_trains_outside_the_checkout_without_mpi(tmp_path, tiny):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "outputs", "inputs", "demo", "build", "*.egg-info", "__pycache__"),
    )
    run_command([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source])
    assert (tmp_path / "site/cpn/slurm/launch.sh").exists()
    env = {"PYTHONPATH": str(tmp_path / "site"), "MPI4PY_LIBMPI": "no-such-library.so"}
    output = run_command(
        [tmp_path / "site/bin/cpn", "train", "--set", "max_steps=2", "--set", "val_max_images=1"], env=env, cwd=tmp_path
    )
    assert "Done." in output and json.loads(next(tmp_path.glob("outputs/*/run.json")).read_text())["commit"] is None
