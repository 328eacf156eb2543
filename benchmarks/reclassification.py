"""Time and peak memory of changing `--classify` for a million objects, in 384 wells or in one image."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile

PITCH = 6


def write_field(
    directory: Path, name: str, side_count: int, positive_fraction: float, rng: np.random.Generator
) -> None:
    """Write a two-channel image of `side_count` x `side_count` square objects, and its labels."""
    ids = np.arange(1, side_count**2 + 1, dtype=np.uint32).reshape(side_count, side_count)
    labels = np.kron(ids, np.pad(np.ones((PITCH - 2, PITCH - 2), np.uint32), 1))
    levels = rng.lognormal(np.where(rng.random(ids.size) < positive_fraction, 7, 5.5), 0.3)
    pixels = np.stack([np.uint16(labels > 0) * 800, np.uint16(np.append(0, levels))[labels]])
    pixels += rng.integers(90, 110, pixels.shape, np.uint16)
    tifffile.imwrite(directory / "images" / f"{name}.tif", pixels, metadata={"axes": "CYX"})
    tifffile.imwrite(directory / "labels" / f"{name}_label.tif", labels)


def run_measure(directory: Path, *rules: str) -> str:
    command = [sys.executable, "-m", "cpn", "measure", "-i", "images", "--labels", "labels", "-o", "results"]
    command += ["--pattern", "(?P<well>[A-P][0-9]+)_", "--pixel-size", "0.5", *rules]
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory).pid, 0)
    if status:
        sys.exit("cpn measure failed")
    wall_seconds, cpu_seconds = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{wall_seconds:.1f} s, {cpu_seconds:.1f} CPU s, {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a scratch directory; its images are reused")
    parser.add_argument("--single-image", action="store_true")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    if not (arguments.directory / "images").exists():
        for name in ("images", "labels"):
            (arguments.directory / name).mkdir(parents=True)
        for row, column in np.ndindex((1, 1) if arguments.single_image else (16, 24)):
            name = f"{chr(ord('A') + row)}{column + 1:02}_s1"
            write_field(arguments.directory, name, 1000 if arguments.single_image else 52, 0.1 + column / 30, rng)
    derive = "--derive", "ratio=mean_channel_1/mean_channel_0"
    print("First run:", run_measure(arguments.directory, *derive, "--classify", "high=ratio>1"), flush=True)
    rules = *derive, "--classify", "positive=ratio>auto(ratio)", "--group-by", "well"
    print("Reclassification:", run_measure(arguments.directory, *rules))


if __name__ == "__main__":
    main()
