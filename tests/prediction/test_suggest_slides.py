import numpy as np
import tifffile
from released import FIXTURES_0EF0532

from cpn.data.synthetic import synthetic_cells
from cpn.io.annotations.contour_labels import LabelCanvas, open_contour_labels
from cpn.io.images.stack import open_image


def test_slide_is_suggested_as_distinct_tissue_regions(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("cpn.prediction.suggest.SLIDE_SIZE_THRESHOLD", 200)
    monkeypatch.setattr("cpn.prediction.suggest._REGION_SIZE", 96)
    cells = [synthetic_cells(seed, 96)[0] for seed in range(3)]
    slide = np.hstack([cells[0], np.zeros_like(cells[0]), *cells[1:]])
    tifffile.imwrite(tmp_path / "a.ome.tif", slide, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    command = (
        "suggest",
        "-m",
        FIXTURES_0EF0532 / "model.onnx",
        "-i",
        tmp_path / "a.ome.tif",
        "-o",
        (out := tmp_path / "out"),
    )
    for _ in range(2):
        cli(*command, "-n", 2)
    assert sorted(path.name for path in out.glob("*.tif")) == [f"a_x{left}_y0.ome.tif" for left in (0, 192, 288)]
    region = open_image(out / "a_x192_y0.ome.tif")
    assert np.array_equal(region.read().squeeze(), cells[1]) and region.pixel_size == (0.5, 0.5)
    assert open_contour_labels(out / "a_x192_y0_rois.zip", LabelCanvas((96, 96))).read().any()
    assert "No image is left" in cli(*command, status=2)
