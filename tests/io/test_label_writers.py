"""Label images and stacks, read back by cpn, tifffile and ImageJ."""

import json
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile

from cpn.config.keys import ReadOptions
from cpn.io.annotations.labels import open_label_stack
from cpn.io.images import tiff_writer, zarr
from cpn.io.images.raw import Calibration
from cpn.io.images.stack import open_stack
from cpn.ops.windows import Window

CALIBRATION = Calibration((0.5, 0.25), 2.0, 30.0, (4.0, 5.0, 6.0))
IMAGEJ = Path("/usr/share/java/ij.jar")
DESCRIBE = """
public class Describe {
    public static void main(String[] files) {
        for (String file : files) {
            ij.ImagePlus image = new ij.io.Opener().openImage(file);
            ij.measure.Calibration c = image.getCalibration();
            int last = image.getStackIndex(1, image.getNSlices(), image.getNFrames());
            System.out.println(java.util.Arrays.toString(new double[] {image.getNFrames(), image.getNSlices(),
                image.getHeight(), image.getWidth(), c.pixelHeight, c.pixelWidth, c.pixelDepth, c.frameInterval,
                c.getX(0), image.getStack().getProcessor(last).getf(image.getWidth() - 1, image.getHeight() - 1)}));
        }
    }
}
"""


def make_ids(t, z, window):
    rows, columns = np.ogrid[window.slices]
    return 100 * t + 10 * z + rows // 9 + columns // 99


@pytest.mark.parametrize("writer", [tiff_writer, zarr])
@pytest.mark.parametrize("shape", [(2, 3, 70, 50), (3, 1, 70, 50), (1, 4, 33, 50), (1, 1, 70, 50), (1, 2, 2100, 2050)])
def test_labels_round_trip_with_axes_and_spacing(tmp_path, writer, shape):
    writer.write_label_stack(path := tmp_path / "a", make_ids, shape, np.dtype("u4"), CALIBRATION)
    labels, full_window = open_label_stack(path), Window.from_size(shape[2:])
    assert (labels.frames, labels.depth, *labels.size) == shape
    assert np.array_equal(
        labels.get_plane(shape[0] - 1, shape[1] - 1).read()[..., 0], make_ids(shape[0] - 1, shape[1] - 1, full_window)
    )
    assert labels.calibration.pixel_size == (0.5, 0.25) and labels.calibration.origin[1:] == (5, 6)
    assert (shape[1] == 1 or labels.calibration.z_step == 2) and (
        shape[0] == 1 or labels.calibration.frame_interval == 30
    )
    if writer is zarr and shape[2] > 1024:
        assert np.array_equal(
            open_stack(path, ReadOptions(level=2)).get_plane(0, 1).read()[..., 0], make_ids(0, 1, full_window)[::4, ::4]
        )


@pytest.mark.parametrize("size", [(1, 1), (512, 512), (513, 512), (50, 6000)])
def test_pillow_and_opencv_read_a_plane_of_one_or_many_strips(tmp_path, size):
    tiff_writer.write_label_stack(path := tmp_path / "a.tif", make_ids, (1, 1, *size), np.dtype("u2"), None)
    expected = make_ids(0, 0, Window.from_size(size))
    with PIL.Image.open(path) as image:
        assert np.array_equal(image, expected)
    assert np.array_equal(cv2.imread(str(path), cv2.IMREAD_UNCHANGED), expected)


def test_an_unknown_z_step_stays_unknown(tmp_path):
    tiff_writer.write_label_stack(
        path := tmp_path / "a.tif", make_ids, (1, 3, 20, 20), np.dtype("u2"), Calibration((0.5, 0.5))
    )
    assert open_label_stack(path).calibration == Calibration((0.5, 0.5))


def test_labels_too_large_for_imagej_are_tiled(tmp_path, monkeypatch):
    monkeypatch.setattr("cpn.io.images.tiff_writer._IMAGEJ_MAX_PIXELS", 1000)
    tiff_writer.write_label_stack(path := tmp_path / "a.tif", make_ids, (1, 1, 600, 700), np.dtype("u2"), None)
    with tifffile.TiffFile(path) as file:
        assert file.pages[0].is_tiled and np.array_equal(file.asarray(), make_ids(0, 0, Window.from_size((600, 700))))


@pytest.mark.skipif(not (IMAGEJ.exists() and shutil.which("javac")), reason="needs Debian's libij-java and a JDK")
def test_imagej_opens_hyperstacks_and_slides(tmp_path):
    cases = {(2, 3, 50, 70): "u2", (3, 1, 70, 50): "u4", (1, 1, 8193, 8193): "u2"}
    for index, (shape, dtype) in enumerate(cases.items()):
        tiff_writer.write_label_stack(tmp_path / f"{index}.tif", make_ids, shape, np.dtype(dtype), CALIBRATION)
    (tmp_path / "Describe.java").write_text(DESCRIBE)
    command = [
        "java",
        "-Djava.awt.headless=true",
        "-cp",
        IMAGEJ,
        tmp_path / "Describe.java",
        *sorted(tmp_path.glob("*.tif")),
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, (frames, depth, height, width) in zip(lines, cases, strict=True):
        corner = make_ids(frames - 1, depth - 1, Window(height - 1, width - 1, height, width)).item()
        assert json.loads(line) == [frames, depth, height, width, 0.5, 0.25, 2, 30, 6, corner]
