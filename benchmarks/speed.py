"""Time each command and library call on a small and a ten times larger input, and print a Markdown table.

python benchmarks/speed.py [PATTERN]

Each case runs three times in a process of its own: on a small input, which imports and loads what it needs; on a copy
of that input; and on the large one. PATTERN selects cases by a regular expression. The inputs are generated. After
installing, the start-up times of the first run include compilation.
"""

import argparse
import json
import logging
import math
import multiprocessing
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import cpn

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
#: The directory of each run's inputs, and the factor by which they are larger than the small ones.
FACTORS = {"warm-up": 1, "small": 1, "large": 10}
FIELD_SIDE, FRAME_SIDE = 512, 192
#: The sizes of the small inputs. The slide and the crowded movie are mosaics of fields.
FIELD_COUNT, FRAME_COUNT, PLANE_COUNT, REGION_COUNT = 5, 20, 8, 1000
STEP_COUNT, CONFIG_COUNT, RUN_COUNT = 8, 100, 10
#: By factor: the rows and columns of fields in the slide.
SLIDE_LAYOUTS = {1: (2, 4), 10: (8, 10)}


class Case(NamedTuple):
    #: The arguments of the command `cpn`, or a function of the path OUT. Both run in the directory of the inputs.
    work: str | Callable[[str], object]
    #: The amount of work in the small input.
    unit_count: float
    unit: str


def read_arrays(pattern: str) -> list[Any]:
    import tifffile

    return [tifffile.imread(path) for path in sorted(Path().glob(pattern))]


def draw_and_save(output: str) -> None:
    prediction = cpn.measure("slide.tif", "slide_label.tif")
    prediction.overlay()
    prediction.save(f"{output}.tif")


FIELDS, FRAMES, PLANES = (FIELD_COUNT, "field"), (FRAME_COUNT, "frame"), (PLANE_COUNT, "plane")
SLIDE = math.prod(SLIDE_LAYOUTS[1]) * FIELD_SIDE**2 / 1e6, "megapixel"
MEASURE_SLIDE = "measure -i slide.tif -o OUT --labels"
CASES = {
    "`predict`, fields": Case("predict -m nuclei2 -i data/images -o OUT --format tiff,csv", *FIELDS),
    "`predict`, slide": Case("predict -m nuclei2 -i slide.tif -o OUT --diameter 24", *SLIDE),
    "`predict --z stitch`": Case("predict -m nuclei2 -i volume.tif -o OUT --z stitch --format tiff,csv", *PLANES),
    "`predict --t track`": Case("predict -m nuclei2 -i movie.tif -o OUT --t track", *FRAMES),
    "`Predictor`, arrays": Case(lambda _: cpn.Predictor("nuclei2")(read_arrays("data/images/*")), *FIELDS),
    "`Predictor.run`": Case(lambda output: cpn.Predictor("nuclei2").run("data/images", output, "tiff,csv"), *FIELDS),
    "`suggest`": Case("suggest -m nuclei2 -i data/images -o OUT", *FIELDS),
    "`measure`, fields": Case("measure -i data/images --labels data/labels -o OUT", *FIELDS),
    "`cpn.measure`, arrays": Case(lambda _: cpn.measure(*read_arrays("slide*.tif")), *SLIDE),
    "`cpn.measure`, `overlay` and `save`": Case(draw_and_save, *SLIDE),
    "`measure --classify`": Case(
        "measure -i data/images --labels data/labels -o OUT --classify large=area>300", *FIELDS
    ),
    "`measure`, slide from GeoJSON": Case(f"{MEASURE_SLIDE} contours/slide.geojson", *SLIDE),
    "`measure`, slide from ROIs": Case(f"{MEASURE_SLIDE} contours/slide_rois.zip", *SLIDE),
    "`measure --ring 5`": Case(f"{MEASURE_SLIDE} slide_label.tif --ring 5", *SLIDE),
    "`measure --parents`": Case(f"{MEASURE_SLIDE} slide_label.tif --parents slide_label.tif", *SLIDE),
    "`measure --mask`": Case(f"{MEASURE_SLIDE} slide_label.tif --mask regions.geojson", REGION_COUNT, "region"),
    **{
        f"`measure --format {name}`": Case(f"{MEASURE_SLIDE} slide_label.tif --format {name}", *SLIDE)
        for name in ("csv", "tiff", "h5", "zarr", "geojson", "rois", "overlay")
    },
    "`measure --z stitch`": Case("measure -i volume.tif --labels volume_label.tif -o OUT --z stitch", *PLANES),
    "`measure --t track`, longer": Case("measure -i movie.tif --labels movie_label.tif -o OUT --t track", *FRAMES),
    "`measure --t track`, wider": Case(
        "measure -i crowd.tif --labels crowd_label.tif -o OUT --t track", 4 * 2 * FIELD_SIDE**2 / 1e6, "megapixel"
    ),
    "`evaluate --html`": Case("evaluate --truth data --pred data/labels --html OUT.html -w 0", *FIELDS),
    "`cpn.evaluate`, slide": Case(lambda _: cpn.evaluate("slide_label.tif", "contours/slide.geojson"), *SLIDE),
    "`check`": Case("check data -w 0", *FIELDS),
    "`prepare`": Case("prepare folder data OUT -w 0", *FIELDS),
    "`train`, `cpu.json`": Case("train -s training.json -i data -o OUT", STEP_COUNT, "step"),
    "`selftrain`": Case("selftrain -s training.json -i data -u unlabelled -o OUT --generations 2", *FIELDS),
    "`export --int8`": Case("export -m nuclei2 -o OUT.onnx --int8 data/images", *FIELDS),
    "`schedule`": Case("schedule grid.json", CONFIG_COUNT, "config"),
    "`submit --dry-run`": Case("submit -s grid.json -i data -o OUT --gpus 0 --dry-run", CONFIG_COUNT, "config"),
    "`runs`": Case("runs runs", RUN_COUNT, "run"),
}


def write_images(factor: int) -> None:
    import numpy as np
    import tifffile

    from cpn.data.synthetic import synthetic_cells

    def write_pair(name: str, image: np.ndarray, labels: np.ndarray, axes: str = "YX", **options: Any) -> None:
        for suffix, array in ((".tif", image), ("_label.tif", labels)):
            tifffile.imwrite(name + suffix, array, photometric="minisblack", metadata={"axes": axes}, **options)

    def build_mosaic(row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
        image, labels = (np.tile(array, (row_count, column_count)) for array in fields[0])
        offsets = np.arange(row_count * column_count, dtype=np.int32).reshape(row_count, -1) * labels.max()
        return image, (labels + offsets.repeat(FIELD_SIDE, 0).repeat(FIELD_SIDE, 1)) * (labels > 0)

    def build_stack(array: np.ndarray, length: int) -> np.ndarray:
        return np.stack([np.roll(array, index, 1) for index in range(length)])

    fields = [synthetic_cells(seed, FIELD_SIDE)[:2] for seed in range(FIELD_COUNT)]
    for directory in ("data/images", "data/labels", "unlabelled"):
        Path(directory).mkdir(parents=True)
    for index in range(FIELD_COUNT * factor):
        image, labels = (np.roll(array, 8 * (index // FIELD_COUNT + 1), 0) for array in fields[index % FIELD_COUNT])
        tifffile.imwrite(f"data/images/field{index}.tif", image, compression="zlib")
        tifffile.imwrite(f"data/labels/field{index}_label.tif", labels, compression="zlib")
        tifffile.imwrite(f"unlabelled/transposed{index}.tif", image.swapaxes(0, 1), compression="zlib")
    write_pair("slide", *build_mosaic(*SLIDE_LAYOUTS[factor]), tile=(512, 512), compression="zlib")
    frame = synthetic_cells(0, FRAME_SIDE)[:2]
    write_pair("movie", *(build_stack(array, FRAME_COUNT * factor) for array in frame), "TYX")
    write_pair("volume", *(build_stack(array, PLANE_COUNT * factor) for array in frame), "ZYX")
    write_pair("crowd", *(build_stack(array, 4) for array in build_mosaic(2, factor)), "TYX")
    cpn.measure("slide.tif", "slide_label.tif", "contours", "geojson,rois")


def write_inputs(directory: Path, factor: int) -> None:
    directory.mkdir()
    with chdir(directory):
        write_images(factor)
        height, width = (count * FIELD_SIDE / 100 for count in SLIDE_LAYOUTS[factor])
        height *= 10 / factor
        corners = (0, 0), (1, 0), (1, 1), (0, 1), (0, 0)
        regions = [
            {"type": "Polygon", "coordinates": [[((column + x) * width, (row + y) * height) for x, y in corners]]}
            for row in range(REGION_COUNT * factor // 100)
            for column in range(100)
        ]
        training = {"extends": "cpu.json", "epochs": 1, "steps_per_epoch": STEP_COUNT * factor, "val_max_images": 1}
        grid = {"extends": "cpu.json", "seed": list(range(CONFIG_COUNT * factor))}
        for name, content in (("regions.geojson", regions), ("training.json", training), ("grid.json", grid)):
            Path(name).write_text(json.dumps(content))
        for index in range(RUN_COUNT * factor):
            run_directory = REPOSITORY_ROOT / "tests/release/7fa2676/fixtures/run"
            shutil.copytree(run_directory, f"runs/{index}", ignore=shutil.ignore_patterns("tensorboard"))


def write_all_inputs(work_directory: Path) -> None:
    for name, factor in FACTORS.items():
        write_inputs(work_directory / name, factor)


def measure_case(name: str, work_directory: Path) -> list[tuple[float, float]]:
    """Return the CPU seconds of each run of the case `name`, and the peak memory in GB up to its end."""
    from cpn.cli.main import main as run_command

    logging.disable(logging.WARNING)
    work, measurements, start_seconds = CASES[name].work, [], 0.0
    for directory in FACTORS:
        with chdir(work_directory / directory), tempfile.TemporaryDirectory() as output, redirect_stdout(StringIO()):
            if not isinstance(work, str):
                work(f"{output}/out")
            elif run_command([argument.replace("OUT", f"{output}/out") for argument in work.split()]):
                raise RuntimeError(f"cpn {work} failed.")
        usage, child_usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        seconds = usage.ru_utime + usage.ru_stime + child_usage.ru_utime + child_usage.ru_stime
        measurements.append((seconds - start_seconds, usage.ru_maxrss / 1e6))
        start_seconds = seconds
    return measurements


def run_in_new_process[Output](function: Callable[..., Output], *arguments: Any) -> Output:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def format_row(name: str, measurements: list[tuple[float, float]]) -> tuple[float, str]:
    """Return the milliseconds per unit on the large input, and the table row."""
    (first_seconds, small_gb), (small_seconds, _), (large_seconds, large_gb) = measurements
    unit_count, unit = CASES[name].unit_count * FACTORS["large"], CASES[name].unit
    milliseconds = 1000 * large_seconds / unit_count
    cells = [name, f"{unit_count:,.0f} {unit}s", f"{milliseconds:.{0 if milliseconds >= 10 else 1}f}"]
    cells += [f"{large_seconds / small_seconds:.1f}", f"{first_seconds - small_seconds:.1f}"]
    return milliseconds, f"| {' | '.join(cells)} | {small_gb:.2f}, {large_gb:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    names, rows = list(filter(re.compile(parser.parse_args().pattern).search, CASES)), []
    with tempfile.TemporaryDirectory() as directory_name:
        # A child's peak memory starts at that of this process, so this one must stay small.
        run_in_new_process(write_all_inputs, Path(directory_name))
        for name in names:
            rows.append(format_row(name, run_in_new_process(measure_case, name, Path(directory_name))))
            print(rows[-1][1], file=sys.stderr)
    print("| Work | Large input | CPU ms per unit | Growth | Start-up, CPU s | Peak GB: small, large |")
    print("|---" * 6 + "|", *(row for _, row in sorted(rows, reverse=True)), sep="\n")


if __name__ == "__main__":
    main()
