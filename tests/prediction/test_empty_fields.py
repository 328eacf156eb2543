"""The built-in models count no noise, vignetting, dark holes or debris, and each frame of a movie is checked."""

from functools import cache

import cv2
import numpy as np
import pytest
import tifffile
from helpers import read_csv_rows
from scipy.spatial import KDTree
from segmentation_helpers import make_grid_labels, render_nuclei

import cpn

Y, X = np.indices((192, 192))
VIGNETTE = 1 - 0.3 * (np.hypot(Y - 90, X - 100) / 136) ** 2


@cache
def get_predictor(name):
    return cpn.Predictor(name, "cpu")


def compress_as_jpeg(pixels, noise, quality=70):
    noisy = np.uint8((pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)).clip(0, 255))
    return cv2.imdecode(cv2.imencode(".jpg", noisy, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_UNCHANGED)


def make_blocky_glass():
    rng = np.random.default_rng(0)
    luminance = 243 + np.kron(3 * cv2.GaussianBlur(rng.normal(size=(24, 24)), (0, 0), 1), np.ones((8, 8)))
    chrominance = np.kron(rng.normal(0, 1.2, (12, 12)), np.ones((16, 16)))
    return np.uint8(np.dstack([luminance + chrominance, luminance, luminance - chrominance]).round())


def make_smoothed_noise(sigma):
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=Y.shape), (0, 0), sigma)
    return 20 * noise / noise.std()


EMPTY_FIELDS = {
    "denoised": np.uint16(500 + make_smoothed_noise(2)),
    "denoised and vignetted": np.uint8(130 * VIGNETTE + make_smoothed_noise(4) / 3),
    "JPEG of quality 10": compress_as_jpeg(25 * VIGNETTE, 10, quality=10),
    "bright JPEG of quality 10": compress_as_jpeg(150 * VIGNETTE**1.5, 3, quality=10),
    "glass": make_blocky_glass(),
    "vignetted glass": compress_as_jpeg(np.dstack([240 * VIGNETTE] * 3), 2),
    "phase contrast": compress_as_jpeg(140 * VIGNETTE, 2),
    "fluorescence": compress_as_jpeg(12 * VIGNETTE, 2),
    "16-bit fluorescence": np.uint16(np.random.default_rng(0).poisson(400 * VIGNETTE)),
}


@pytest.mark.parametrize("model", ["cells2", "cells", "nuclei", "nuclei2"])
@pytest.mark.parametrize("field", EMPTY_FIELDS)
def test_empty_field_has_no_objects(model, field):
    prediction = get_predictor(model)(EMPTY_FIELDS[field])
    assert not len(prediction.scores)
    assert prediction.warnings[0].startswith(
        ("empty", "no objects") if field.startswith(("vignetted", "bright")) else "empty"
    )


@pytest.mark.parametrize("contrast", [4, 10])
def test_dim_nuclei_are_kept(contrast):
    image = np.uint8(render_nuclei(make_grid_labels(4, 48, 12)) / 900 * contrast + 5)
    assert len(get_predictor("nuclei2")(image).scores) == 16


@pytest.mark.parametrize("model", ["cells2", "cells", "nuclei2"])
def test_close_up_of_one_object_is_kept(model):
    image = render_nuclei(np.uint16(np.hypot(Y - 96, 1.1 * (X - 96)) < 66))
    assert len(get_predictor(model)(image, channels=[0], diameter=120).scores) == 1


@pytest.mark.parametrize("model", ["cells2", "cells", "nuclei2"])
def test_field_stop_is_not_an_object(model):
    image = np.random.default_rng(0).poisson(100 + 2000 / (1 + np.exp(np.hypot(Y - 96, X - 96) / 5 - 18)))
    assert not len(get_predictor(model)(np.uint16(image)).scores)


@pytest.mark.parametrize("model", ["cells2", "cells", "nuclei", "nuclei2"])
@pytest.mark.parametrize("contrast", [200, 2000])
def test_only_the_nucleus_is_found_in_smoothed_noise(model, contrast):
    nucleus = cv2.GaussianBlur(np.float32(np.hypot(Y - 60, X - 70) < 13), (0, 0), 1.5)
    prediction = get_predictor(model)(np.uint16(500 + make_smoothed_noise(2) + contrast * nucleus))
    assert len(prediction.scores) == prediction.labels[60, 70] == 1


@pytest.mark.parametrize("is_transmitted", [False, True])
def test_debris_is_not_counted(is_transmitted):
    image = np.float32(render_nuclei(make_grid_labels(4, 48, 12)))
    specks = cv2.GaussianBlur(np.float32(np.hypot((Y + 24) % 48 - 24, X - 96) < 5) * (abs(Y - 96) < 60), (0, 0), 1)
    image = (3000 - image) * (1 - specks) if is_transmitted else image + 15000 * specks
    assert len(get_predictor("nuclei2")(np.uint16(image)).scores) == 16


@pytest.mark.parametrize("model", ["nuclei", "nuclei2"])
def test_exposure_seams_do_not_change_the_objects(model):
    image = 9000 - render_nuclei(make_grid_labels(4, 48, 12))
    exposures = np.array([[1, 0.6], [0.8, 0.5]])[np.int8(Y > 70), np.int8(X > 120)]
    expected, actual = (get_predictor(model)(np.uint16(image * gain)) for gain in (1, exposures))
    assert len(actual.scores) == 16
    assert ((actual.labels > 0) != (expected.labels > 0)).mean() < 0.005
    assert np.ptp(actual.table["mean_channel_0"]) > 3000  # measurements use the raw pixels


@pytest.mark.parametrize("jitter", [0, 1.5])
def test_crowded_small_nuclei_are_not_noise(jitter):
    rng = np.random.default_rng(0)
    centres = 9 * np.array(list(np.ndindex(21, 21))) + 5 + rng.normal(0, jitter, (21 * 21, 2))
    distances, indices = KDTree(centres).query(np.dstack([Y, X]))
    image = cv2.GaussianBlur((distances < 3.6) * rng.uniform(500, 1000, len(centres))[indices], (0, 0), 1)
    assert len(get_predictor("nuclei2")(np.uint16(image + rng.normal(200, 15, Y.shape))).scores) > 0.8 * len(centres)


def test_distant_large_objects_do_not_change_the_scale():
    small, large = render_nuclei(make_grid_labels(6, 44, 12), 500), render_nuclei(make_grid_labels(2, 132, 50), 900)
    prediction = get_predictor("nuclei2")(np.hstack([small, large, large]))
    assert prediction.scale == 1
    assert len(np.unique(prediction.labels[:, :264])) == 1 + 36


def test_dark_holes_in_fluorescence_are_not_nuclei():
    labels = make_grid_labels(4, 60, 13)
    image = render_nuclei(labels, np.where(labels % 4 == 1, -200, 500))
    assert len(get_predictor("nuclei2")(image).scores) == 12
    assert len(get_predictor("nuclei2")(render_nuclei(labels, np.where(labels % 4 == 1, -200, 200))).scores) == 12
    assert len(get_predictor("nuclei2")(2000 - render_nuclei(labels)).scores) == 16


def test_each_frame_has_its_own_warnings(tmp_path):
    labels = make_grid_labels(4, 44, 12)
    frame = render_nuclei(labels)
    movie = np.stack([frame, render_nuclei(0 * labels), frame, cv2.GaussianBlur(frame, (0, 0), 5), frame])
    tifffile.imwrite(tmp_path / "movie.tif", movie, imagej=True, metadata={"axes": "TYX"})
    get_predictor("nuclei2").run(tmp_path / "movie.tif", tmp_path / "out", "csv", t="each")
    warnings = [row["warnings"] for row in read_csv_rows(tmp_path / "out/images.csv")]
    assert warnings == ["", "empty", "", "out of focus", ""]


def test_only_the_built_in_nucleus_models_get_a_smoothed_stack(tmp_path):
    volume = render_nuclei(make_grid_labels(2, 40, 12)) + np.random.default_rng(0).normal(4000, 600, (8, 80, 80))
    tifffile.imwrite(tmp_path / "a.tif", np.uint16(volume), imagej=True, metadata={"axes": "ZYX"})
    for name in ("nuclei2", "cells"):
        get_predictor(name).run(tmp_path / "a.tif", tmp_path / name, "csv", z="stitch", scale=1)
        assert (float(read_csv_rows(tmp_path / name / "images.csv")[0]["blur_z"]) > 0) == (name == "nuclei2")
