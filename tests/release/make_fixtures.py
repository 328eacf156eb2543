"""Record the checkout from which cpn is imported as a release, in `tests/release/COMMIT`.

    PYTHONPATH=CHECKOUT:tests OMP_NUM_THREADS=1 python tests/release/make_fixtures.py COMMIT

Then add COMMIT to `released.COMMITS`, and its digest to `test_surface.py`. The files are written in
`released.RECORDED_DIRECTORY`, which must not exist yet, so that the absolute paths inside them are neutral.

    fixtures/      inputs, and a file in every stored format
    jobs.json      the command that wrote each result directory in fixtures/
    surface.json   the documented interface, the keys of printed reports and the published schedules
    manual.md      the code blocks of the manual

Only the latest release keeps `surface.json`, since it includes the interface of the earlier ones.
"""

import json
import pickle
import re
import shutil
import sys
import threading
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import released
import tifffile

import cpn
from cpn.data.synthetic import synthetic_cells

#: The stored run is stopped after this step, three steps before its end.
STOP_STEP = 297
CONFIG = {
    "extends": "cpu.json",
    "encoder_kwargs": {"base_channels": 4, "depth": 3, "pool": False},
    "in_channels": 1,
    "size_head": True,
    "diameter": 22,
    "order": 4,
    "samples": 32,
    "proposals_per_image": 64,
    "crop_size": [64, 64],
    "batch_size": 4,
    "epochs": 3,
    "steps_per_epoch": 100,
    "save_frequency": 3,
    "scheduler": {"ExponentialLR": {"gamma": 0.985}},
    "seed": 2,
}
JOBS = {
    "results": f"predict -m model.pt -i images --format {released.FORMATS}",
    "exported": "predict -m model.onnx -i images --format tiff,csv",
    "int8": "predict -m int8.onnx -i images --format tiff,csv",
    "built_in": "predict -m nuclei2 -i images --format tiff,csv",
    "built_in_cells": "predict -m cells -i images --format tiff,csv",
    "volumes": f"predict -m model.onnx -i stacks/volume.tif --z stitch --format {released.FORMATS}",
    "tracks": f"predict -m model.onnx -i stacks/movie.tif --t track --format {released.FORMATS},ctc,tracks",
    "wells": "predict -m model.onnx -i plate --format tiff,csv,rings --set channels=dna --ring 2"
    " --pattern (?P<well>[A-H][0-9]+)_(?P<channel>[a-z]+)",
    "children": "predict -m model.onnx -i images --parents built_in_cells --format csv,parents",
    "regions": "predict -m model.onnx -i plate/A01_dna.tif --mask regions.geojson --format csv,regions,overlay",
    "measured": "measure -i images --labels exported --format tiff,csv",
}


def write_inputs():
    for name in ("inputs", "images", "stacks", "plate"):
        shutil.copytree(released.FIXTURES_0EF0532 / name, name)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[x, 0], [x + 40, 0], [x + 40, 80], [x, 80], [x, 0]]]},
            "properties": {"objectType": "annotation", "name": name},
        }
        for name, x in (("left", 0), ("right", 40))
    ]
    Path("regions.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    released.set_recorded_mtimes(Path())
    released.run_command("prepare", "folder", "inputs/val", "prepared", "-w", 0)


def write_run():
    """Write `run`, stopped in mid-epoch, and the model file and metrics that continuing it gives."""
    cancel = threading.Event()

    def cancel_at_stop_step(step, _):
        if step == STOP_STEP:
            cancel.set()

    with suppress(cpn.Stopped):
        cpn.train(CONFIG, "inputs", ".", name="run", workers=0, progress=cancel_at_stop_step, cancel=cancel)
    Path("run/last.prev.pt").unlink()
    shutil.copytree("run", "continued")
    cpn.train(resume="continued", workers=0)
    shutil.copy("continued/CpnU22_epoch_003.pt", "model.pt")
    shutil.copy("continued/metrics.csv", "continued.csv")
    shutil.rmtree("continued")


def write_results():
    released.set_recorded_mtimes(Path())
    released.run_command("export", "-m", "model.pt", "-o", "model.onnx")
    released.run_command("export", "-m", "model.pt", "-o", "int8.onnx", "--int8", "images")
    for name, command in JOBS.items():
        released.set_recorded_mtimes(Path())
        released.run_command(*command.split(), "-o", name)
        if name.startswith("built_in"):  # these files contain the installation path of cpn
            shutil.rmtree(f"{name}/.cpn")
            Path(name, "provenance.json").unlink()
    released.run_command("suggest", "-m", "model.onnx", "-i", "inputs/val/images", "-o", "corrections", "-n", 1)
    Path("variants").mkdir()
    for name, options in released.VARIANTS.items():
        labels = cpn.Predictor("model.pt", **options)("images/field.tif").labels
        tifffile.imwrite(f"variants/{name}.tif", labels.astype(np.uint16), compression="zlib")


def write_library_files():
    prediction = cpn.Predictor("model.onnx")("plate/A01_dna.tif")
    prediction.save("saved.geojson")
    Path("prediction.pickle").write_bytes(pickle.dumps(prediction))
    # Protocol 0 has no length prefixes, so the tests can replace the model's path.
    Path("predictor.pickle").write_bytes(pickle.dumps(cpn.Predictor("model.onnx", **released.VARIANTS["limits"]), 0))
    cpn.Schedule(crop_size=(64, 64), epochs=2, lr=[0.003, 0.01]).save("grid.json")


def write_painted_layer():
    """Write the plugin's autosave file for a Labels layer that covers a region of one plane of a volume."""
    from napari.layers import Labels

    from cpn.measurement.options import make_options
    from cpn.napari import images, project

    layer = Labels(synthetic_cells(30, 48)[1].astype(np.int32))
    options = make_options({"z": 1, "region": [8, 16, 56, 64]})
    images.layer_extents[layer] = SimpleNamespace(image=SimpleNamespace(name="volume"), options=options)
    project._write_labels(Path("painted_label.tif"), layer.data, project._build_backup_metadata(layer))


def format_surface_json():
    surface = {
        "defaults": released.get_surface(),
        "reports": released.get_report_keys(),
        "schedules": {name: released.get_schedule_settings(name) for name in ("schedule.json", "neurips22.json")},
    }
    parts = [
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        for part, entries in surface.items()
    ]
    return "{\n" + "\n },\n".join(parts) + "\n }\n}\n"


def extract_manual_code():
    """Return the code blocks of the manual as Markdown, under a heading for each page."""
    checkout = Path(cpn.__file__).parents[1]
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    blocks = {page.stem: re.findall(r"```(?:sh|python|json)\n.*?```\n", page.read_text(), re.DOTALL) for page in pages}
    return "\n".join("\n".join([f"## {name}\n", *page_blocks]) for name, page_blocks in blocks.items() if page_blocks)


def main():
    output_directory = released.RELEASE_DIRECTORY.resolve() / sys.argv[1]
    work_directory = Path(released.RECORDED_DIRECTORY)
    output_directory.mkdir()
    work_directory.mkdir(parents=True)
    with (
        chdir(work_directory),
        mock.patch("socket.gethostname", return_value="node"),
        mock.patch("torch.utils.tensorboard.summary.image", return_value=None),  # halves the size of the fixtures
    ):
        write_inputs()
        write_run()
        write_results()
        write_library_files()
        write_painted_layer()
        (output_directory / "surface.json").write_text(format_surface_json())
    (output_directory / "jobs.json").write_text(json.dumps(JOBS, indent=1) + "\n")
    (output_directory / "manual.md").write_text(extract_manual_code())
    shutil.move(work_directory, output_directory / "fixtures")


if __name__ == "__main__":
    main()
