"""Artifacts must not change the normalised values of cells elsewhere in the image."""

import cv2
import numpy as np
import pytest

import cpn
from cpn.data.pointwise import expand_signal
from cpn.io.images.planes import Planes
from cpn.io.images.raw import RawArray
from cpn.io.images.stack import Image, open_stack, wrap_image_array
from cpn.ops.drawing import DisplayTransform
from cpn.ops.windows import Window
from cpn.transforms.image_statistics import ImageStatistics
from cpn.transforms.normalisation import NormalisedPlane, get_fill_value

METHODS = ["centred", "oriented", "stained", "prov", "cstm", "rand-mix"]
ROWS, COLUMNS = np.mgrid[:384, :384]
DISTANCE = np.hypot(ROWS % 48 - 24, COLUMNS % 48 - 24)
CELLS = cv2.GaussianBlur(np.float64(DISTANCE < 11), (0, 0), 1.2)
NOISE = np.random.default_rng(0).normal(0, 4, CELLS.shape)
FIELD = np.uint16(500 + 300 * CELLS + NOISE)
#: A region that none of the local artifacts below overlaps.
CLEAN_REGION = np.s_[96:240, 96:240]


def normalise_array(array, method):
    return NormalisedPlane.from_image(wrap_image_array(array), method, None, 3).read()[..., 0]


def compute_centred_signal(array):
    return expand_signal(normalise_array(array, "centred"))


def fill_region(mask, value, field=FIELD):
    return np.where(mask, value, field).astype(np.float32 if np.isnan(value) else field.dtype)


def add_text(field):
    mask = cv2.putText(np.zeros(field.shape, np.uint8), "12:30 min", (10, 54), 0, 0.9, 255, 2, cv2.LINE_AA) / 255
    return np.uint16(field * (1 - mask) + 65535 * mask)


SCATTERED = np.random.default_rng(1).random(FIELD.shape) < 0.005
ARTIFACT_IMAGES = {
    "speck": fill_region(np.hypot(ROWS - 300, COLUMNS - 40) < 25, 40000),
    "border": fill_region(COLUMNS < 3, 0),
    "missing tile": fill_region((ROWS > 250) & (COLUMNS > 200), 0),
    "white frame": fill_region((ROWS < 48) | (COLUMNS > 335), 65535),
    "round field": fill_region(np.hypot(ROWS - 192, COLUMNS - 192) > 170, 0),
    "NaN": fill_region((ROWS + COLUMNS < 150) | SCATTERED, np.nan),
    "hot pixels": fill_region(SCATTERED, 9000),
    "dead pixels": fill_region(SCATTERED, 0),
    "text": add_text(FIELD),
    "haze": np.uint16(FIELD + 2 * COLUMNS + ROWS),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ARTIFACT_IMAGES)
def test_cells_far_from_an_artifact_are_unaffected(name, method):
    clean, corrupted = (normalise_array(field, method)[CLEAN_REGION] for field in (FIELD, ARTIFACT_IMAGES[name]))
    inside, outside = DISTANCE[CLEAN_REGION] < 8, DISTANCE[CLEAN_REGION] > 15
    assert np.percentile(corrupted[outside], 99) < np.percentile(clean[outside], 99) + 0.1
    assert np.percentile(corrupted[inside], 1) > 0.55 * np.median(clean[inside]) + 0.45 * np.median(clean[outside])


@pytest.mark.parametrize("method", METHODS)
def test_padding_is_filled_and_text_is_removed_in_every_window(method):
    for field in (FIELD, 5000 - FIELD):
        normalised = NormalisedPlane.from_image(
            wrap_image_array(fill_region(ROWS - COLUMNS > 200, 0, add_text(field))), method, None, 1
        )
        full_image = normalised.read()
        assert (full_image[ROWS - COLUMNS > 202] == get_fill_value(method)).all()
        assert np.ptp(full_image[48:54, 20:130]) < 0.2
        for window in (Window(40, 30, 60, 99), Window(230, 0, 300, 47)):
            np.testing.assert_allclose(normalised.read(window), full_image[window.slices], atol=1e-6)


def round_trip_jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_UNCHANGED)


SECTION = np.uint8([225, 190, 215] - CELLS[..., None] * [90, 110, 60] + NOISE[..., None])


@pytest.mark.parametrize("method", ["centred", "stained"])
def test_padding_is_detected_after_jpeg_compression(method):
    padding = (COLUMNS < 45) | (ROWS > 340)
    values = normalise_array(round_trip_jpeg(fill_region(padding[..., None], 0, SECTION), 85), method)
    assert (values[padding] == get_fill_value(method)).all()
    assert abs(values - normalise_array(round_trip_jpeg(SECTION, 85), method))[CLEAN_REGION].mean() < 0.02


@pytest.mark.parametrize("text_colour", [(255, 255, 0), (255, 0, 0), (0, 255, 0)])
def test_coloured_text_is_removed(text_colour):
    text_mask = cv2.putText(np.zeros(FIELD.shape, np.uint8), "12:30 min", (10, 54), 0, 0.9, 255, 2) > 0
    values = NormalisedPlane.from_image(
        wrap_image_array(np.uint8(np.where(text_mask[..., None], text_colour, SECTION))), "stained", None, 3
    ).read()
    assert np.ptp(values[48:54, 20:130], axis=(0, 1)).max() < 0.3


@pytest.mark.parametrize("sign", [1, -1])
def test_jpeg_blocks_in_a_smooth_background_are_removed(sign):
    cells = CELLS * (ROWS < 192)
    values = normalise_array(round_trip_jpeg(np.uint8(128.5 + sign * (100 * cells + 1.5) + NOISE / 4), 60), "stained")
    assert np.ptp(values[200:]) == 0 and np.median(values[cells > 0.99]) > 0.9


def test_background_clipped_to_zero_is_not_padding():
    quality = NormalisedPlane.from_image(wrap_image_array(FIELD.clip(530) - 530), "oriented", None, 1).quality
    assert quality.invalid_fraction == 0 and not quality.inverted


def test_centred_keeps_the_sign_and_ignores_the_units():
    assert np.median(compute_centred_signal(FIELD)[DISTANCE < 8]) == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(compute_centred_signal(5000 - FIELD), -compute_centred_signal(FIELD), atol=1e-3)
    for scaled in (FIELD * 1e-20, FIELD * 1e20, FIELD + 1e9):
        np.testing.assert_allclose(compute_centred_signal(scaled), compute_centred_signal(FIELD), atol=1e-3)


def test_centred_does_not_classify_a_large_cell_as_background():
    radius = np.hypot(ROWS - 192, COLUMNS - 192)
    cell = cv2.GaussianBlur(np.float64(radius < 160), (0, 0), 2)
    values = compute_centred_signal(np.uint16(500 + 300 * cell + NOISE * (1 + cell)))
    assert values[radius < 60].mean() > 0.85 and abs(values[radius > 175].mean()) < 0.02


@pytest.mark.parametrize("method", ["centred", "oriented"])
def test_contrast_is_restored_in_the_dim_margin_of_transmitted_light(method):
    values = normalise_array(np.uint16((3000 - 900 * CELLS) * 0.25 ** (COLUMNS / 384) + NOISE), method)
    bright, dim = (values[24::48, column].mean() - values[::48, column].mean() for column in (24, -24))
    assert dim / bright > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_bleached_frame_is_amplified_and_empty_frame_is_not(method):
    frames = [0 * FIELD, *(np.uint16(500 + 300 * fraction * CELLS + NOISE / 4) for fraction in (1, 0.12, 0))]
    stack = open_stack(np.stack(frames), default_axes="T")
    normalised = NormalisedPlane.from_image(stack, method, None, 1)
    dropped, first, bleached, empty = (normalised.with_plane(stack.get_plane(t)) for t in range(4))
    assert abs(bleached.read() - first.read()).mean() < 0.06
    assert np.ptp(empty.read()) < 0.15 and np.ptp(dropped.read()) == 0
    assert bleached.quality.relative_contrast == pytest.approx(0.12, abs=0.03) and empty.quality.is_empty


@pytest.mark.parametrize("method", ["centred", "oriented"])
def test_planes_out_of_focus_stay_faint_in_every_frame(method):
    planes = [
        [500 + 900 * remaining * fraction * CELLS + NOISE / 4 for fraction in (0.1, 1, 1)] for remaining in (1, 0.2)
    ]
    stack = open_stack(np.uint16(planes), default_axes="TZ")
    normalised = NormalisedPlane.from_image(stack, method, None, 1)
    (faint, sharp), (faint_later, sharp_later) = (
        [np.ptp(normalised.with_plane(stack.get_plane(t, z)).read()) for z in (0, 1)] for t in (0, 1)
    )
    assert max(faint, faint_later) < 0.3 * sharp and sharp_later == pytest.approx(sharp, rel=0.15)


@pytest.mark.parametrize(("shape", "axes"), [((5,), "T"), ((5,), "Z"), ((2, 5), "TZ")])
def test_each_plane_of_a_short_stack_is_measured_once(shape, axes, monkeypatch):
    measured_images, from_image = [], ImageStatistics.from_image
    monkeypatch.setattr(
        ImageStatistics,
        "from_image",
        lambda image, channels: measured_images.append(image) or from_image(image, channels),
    )
    stack = open_stack(np.tile(FIELD[:96, :96], (*shape, 1, 1)), default_axes=axes)
    normalised = NormalisedPlane.from_image(stack, "oriented", None, 1)
    for t, z in np.ndindex(stack.frames, stack.depth):
        normalised.with_plane(stack.get_plane(t, z)).read()
    assert len(measured_images) == np.prod(shape)


@pytest.mark.parametrize("method", ["centred", "oriented"])
def test_sparse_tissue_is_normalised_without_reading_the_whole_slide(method, tmp_path):
    pixel_counts = []

    def read_pixels(index):
        rows, columns = (np.arange(20000)[part] for part in index)
        pixel_counts.append(len(rows) * len(columns))
        tissue = (abs(rows - 10000) < 1000)[:, None] & (abs(columns - 10000) < 1000)
        tile = np.ix_(rows % 384, columns % 384)
        return np.uint16(3000 - 900 * CELLS[tile] * tissue + NOISE[tile])

    slide = Image(
        Planes(tmp_path, RawArray((20000, 20000), np.dtype(np.uint16), read_pixels, "YX", supports_windows=True), "YX")
    )
    values = NormalisedPlane.from_image(slide, method, None, 1).read(Window(9600, 9600, 9984, 9984))[..., 0]
    assert np.median(values[DISTANCE < 8]) == pytest.approx(0.27 if method == "centred" else 1, abs=0.06)
    assert np.median(values[DISTANCE > 15]) == pytest.approx(get_fill_value(method), abs=0.03)
    assert sum(pixel_counts) < 4e6


def test_quality_metrics_report_polarity_and_defects():
    def measure_quality(array, method="oriented"):
        return NormalisedPlane.from_image(wrap_image_array(array), method, None, 1).quality

    clean = measure_quality(FIELD)
    assert (clean.inverted, clean.is_polarity_ambiguous, clean.is_empty, clean.is_uneven) == (False,) * 4
    assert (clean.saturated_fraction, clean.invalid_fraction, clean.relative_contrast) == (0, 0, 1)
    assert measure_quality(5000 - FIELD).inverted and measure_quality(FIELD, "centred").inverted is None
    assert measure_quality(np.uint16(2000 + 300 * CELLS * np.sign(ROWS % 96 - 48) + NOISE)).is_polarity_ambiguous
    assert measure_quality(FIELD.clip(0, 700)).saturated_fraction == pytest.approx((FIELD >= 700).mean())
    assert measure_quality(fill_region(COLUMNS < 96, 0)).invalid_fraction == pytest.approx(0.25, abs=0.01)
    assert measure_quality(ARTIFACT_IMAGES["haze"]).is_uneven and measure_quality(np.uint16(500 + NOISE)).is_empty
    fewer_and_dimmer = measure_quality(np.uint16(500 + 80 * CELLS * (ROWS < 96) + NOISE))
    blurred = measure_quality(np.uint16(500 + 300 * cv2.GaussianBlur(CELLS, (0, 0), 3) + NOISE))
    assert fewer_and_dimmer.focus == pytest.approx(clean.focus, rel=0.1) and blurred.focus < 0.7 * clean.focus


def test_only_debris_triggers_the_debris_warning():
    predictor = cpn.Predictor("nuclei", device="cpu", diameter=24)
    for name, field in (("clean", FIELD), *((name, ARTIFACT_IMAGES[name]) for name in ("speck", "text", "hot pixels"))):
        assert any(message.startswith("debris") for message in predictor(field).warnings) == (name == "speck")


@pytest.mark.parametrize("name", ["speck", "text", "hot pixels"])
def test_display_range_ignores_artifacts(name):
    pixels = ARTIFACT_IMAGES[name][..., None]
    assert np.median(DisplayTransform.from_sample(pixels)(pixels)[DISTANCE < 8]) > 50


def test_nuclei_finds_nothing_in_empty_fields():
    rng, fields = np.random.default_rng(0), []
    for level, quality in ((235, 75), (10, 75), (128, 40)):
        pixels = rng.normal(level, 3, (160, 160, 3)).round().clip(0, 255).astype(np.uint8)
        fields.append(cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1))
    fields += [rng.poisson(rate, (160, 160)).astype(np.uint8) for rate in (0.01, 0.2)]
    fields.append(np.uint16(900 - 0.01 * ((ROWS - 192) ** 2 + (COLUMNS - 192) ** 2) + NOISE))
    assert [len(prediction.scores) for prediction in cpn.Predictor("nuclei", device="cpu", diameter=24)(fields)] == [
        0
    ] * 6
