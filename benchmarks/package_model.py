"""Turn a finished run of cells2.json, cells.json or nuclei2.json into the two files of that built-in model.

The ONNX file computes in 8 bits, with ranges from simulated scenes.

python benchmarks/package_model.py cells2 outputs/cells2
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

import cpn
from cpn.data.simulation.scenes import simulate_cells, simulate_nuclei
from cpn.exporters.onnx_export import MAX_CALIBRATION_IMAGES
from cpn.models import model_file
from cpn.models.locate import BUILT_IN_DIRECTORY

ROLES = {"cells2": ["cells", "nuclei"], "cells": ["cells", "nuclei"], "nuclei2": ["nuclei"]}
CELLBINDB = "CellBinDB: Shi et al., Zenodo 14312044; CC0, by third-party catalogues"
CREDITS = {
    "cells": [
        "Usiigaci: Tsai et al., SoftwareX, 2019; MIT, by the authors' repository",
        "BABY yeast: Pietsch et al., eLife 12:e79812; MIT, by the authors' repository",
        "Fluorescent E. coli: github.com/tractatus/bacteria_segmentation; MIT, by that repository",
        "MCSTracker epithelium: J. Kursawe; BSD-3, by the author's repository",
        CELLBINDB,
    ],
    "nuclei2": [
        "BBBC038 (DSB2018): Caicedo et al., Nature Methods 16, 2019; CC0",
        "BBBC039v1: Caicedo et al., Cytometry A 95(9), 2019; CC0",
        "NuInsSeg: Mahbod et al.; CC BY 4.0, by third-party catalogues; doi:10.1038/s41597-024-03117-2",
        "TNBC: Naylor et al., 2019, Zenodo 1175282; CC BY 4.0, by third-party catalogues",
        "GoNuclear: Vijayan et al.; MIT, by the PlantSeg repository; doi:10.1242/dev.202800",
        CELLBINDB,
    ],
}
CREDITS["cells2"] = CREDITS["cells"]


def write_scenes(name: str, diameter: float, directory: Path) -> None:
    simulate = simulate_cells if "cells" in ROLES[name] else simulate_nuclei
    for seed in range(MAX_CALIBRATION_IMAGES):
        image = np.rint(255 * simulate(np.random.default_rng(seed), (256, 256), diameter)[0]).astype(np.uint8)
        if image.shape[2] == 3:
            tifffile.imwrite(directory / f"{seed}.tif", image)
        else:
            names = {"axes": "CYX", "Channel": {"Name": ROLES[name][: image.shape[2]]}}
            tifffile.imwrite(directory / f"{seed}.ome.tif", image.transpose(2, 0, 1), metadata=names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=ROLES)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    # The last weights: the validation images are too few to choose an epoch by.
    trained = model_file.load_model_file(arguments.run / "last.pt")
    metadata = trained.metadata.replace_fields(channel_roles=ROLES[arguments.name], credits=CREDITS[arguments.name])
    path = BUILT_IN_DIRECTORY / f"{arguments.name}.pt"
    model_file.save_model_file(replace(trained, metadata=metadata, training=None), path)
    with tempfile.TemporaryDirectory() as work_directory:
        write_scenes(arguments.name, metadata.diameter, Path(work_directory))
        exported = cpn.export(path, Path(work_directory, "export", "model.onnx"), int8=work_directory)
        path.with_suffix(".onnx").write_bytes(exported.read_bytes())
    print(metadata)


if __name__ == "__main__":
    main()
