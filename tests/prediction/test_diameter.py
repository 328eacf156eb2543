"""Scale estimation with nuclei2, and with a fake network that has no size head and finds objects of 5 to 60 px."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tifffile
from helpers import make_disc, read_csv_rows
from segmentation_helpers import make_grid_labels, make_oracle_model, render_nuclei
from skimage.measure import label, regionprops

import cpn
from cpn.measurement.objects import Objects
from cpn.measurement.options import Options
from cpn.prediction.scale import select_scale


def detect_discs(pixels, scale):
    regions = [r for r in regionprops(label(pixels[..., 0])) if 5 < r.equivalent_diameter_area * scale < 60][:30]
    if not regions:
        return Objects.create_empty(16)
    radii, angles = np.array([r.equivalent_diameter_area / 2 for r in regions]), np.linspace(0, 2 * np.pi, 16)
    contours = (radii - 0.5)[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    scores = 0.9 - 0.12 * abs(np.log2(2 * radii * scale / 24))
    return Objects(contours, np.zeros((len(radii), 4)), scores, np.ones(len(radii)), np.zeros((len(radii), 4)), scores)


def find_scale(detect, read, size, diameter, rescale):
    model = make_oracle_model()
    model = replace(model, metadata=model.metadata.replace_fields(diameter=diameter, rescale=rescale))
    with mock.patch("cpn.prediction.scale.detect_in_array", lambda _, pixels, scale: (detect(pixels, scale), [])):
        return select_scale([model], Options(diameter="auto"), read, size).factor


def make_cell_grid(diameter):
    return (
        np.tile(make_disc(2 * diameter, diameter, diameter, diameter / 2), (800 // diameter + 1,) * 2)[:800, :800, None]
        * 1.0
    )


@pytest.mark.parametrize(("diameter", "scale"), [(7, 2), (14, 1.71), (21, 1), (30, 1), (50, 0.48), (200, 0.12)])
def test_scale_maps_objects_to_the_training_diameter(diameter, scale):
    image = make_cell_grid(diameter)
    assert find_scale(detect_discs, lambda window: image[window.slices], (800, 800), 24, 1) == pytest.approx(
        scale, rel=0.1
    )


def test_empty_image_keeps_the_default_scale():
    assert find_scale(detect_discs, lambda window: np.zeros((*window.size, 1)), (300, 5), 24, 0.5) == 0.5


def test_estimate_below_the_minimum_confidence_is_not_refined():
    """The fake network finds small objects in a texture, and scores them higher when the view is enlarged."""
    texture = make_cell_grid(12)

    def detect_texture(pixels, scale):
        objects = detect_discs(pixels, scale)
        return replace(objects, scores=np.full(len(objects), 0.65 if scale > 1 else 0.52))

    assert find_scale(detect_texture, lambda window: texture[window.slices], (800, 800), 24, 1) == 1


def test_slide_estimation_finds_tissue_and_reads_few_pixels():
    tissue, pixel_counts = make_cell_grid(48), []

    def read(window):
        pixel_counts.append(window.size[0] * window.size[1])
        return np.tile(tissue, (3, 3, 1))[: window.size[0], : window.size[1]] * (window.left > 30_000 > window.top)

    assert find_scale(detect_discs, read, (40_000, 40_000), 24, 1) == pytest.approx(0.5, rel=0.1)
    assert sum(pixel_counts) < 0.02 * 40_000**2


def test_embryo_is_not_detected_as_a_single_nucleus():
    nuclei, embryo = make_cell_grid(12), make_disc(800, 400, 400, 150)[..., None] * 1.0

    def detect_embryo_at_coarse_scale(pixels, scale):
        return detect_discs(pixels if scale > 0.5 else embryo, scale)

    assert find_scale(detect_embryo_at_coarse_scale, lambda window: nuclei[window.slices], (800, 800), 22, 1) > 1.5


@pytest.fixture(scope="module")
def nuclei2():
    return cpn.Predictor("nuclei2", "cpu")


@pytest.mark.parametrize(("radius", "spacing", "side_count"), [(5, 12, 20), (12, 40, 6), (45, 130, 4), (100, 260, 3)])
def test_size_head_finds_dense_small_and_very_large_nuclei(nuclei2, radius, spacing, side_count):
    prediction = nuclei2(render_nuclei(make_grid_labels(side_count, spacing, radius)))
    assert prediction.scale == pytest.approx(min(12 / radius, 2), rel=0.2)
    assert len(prediction.scores) == pytest.approx(side_count**2, rel=0.03)


def test_distant_debris_does_not_change_the_scale(nuclei2):
    labels = np.pad(make_grid_labels(10, 24, 7), ((0, 0), (0, 500)))
    debris = np.pad(make_disc(240, 120, 120, 70), ((0, 0), (500, 0)))
    clean, with_debris = (nuclei2(render_nuclei(labels, 900 + 1500 * mask, mask)) for mask in (0 * debris, debris))
    assert with_debris.scale == pytest.approx(clean.scale, rel=0.1)


def test_arrays_of_one_list_share_a_scale(nuclei2):
    images = [render_nuclei(make_grid_labels(*grid)) for grid in ((6, 44, 12), (5, 44, 12), (3, 88, 24))]
    assert [(item.scale, len(item.scores)) for item in nuclei2(images)] == [(1, 36), (1, 25), (1, 9)]


def test_image_leaves_a_stored_scale_that_loses_its_nuclei(nuclei2, tmp_path):
    large = make_grid_labels(4, 130, 40) + make_disc(520, 130, 130, 6) + make_disc(520, 390, 390, 6)
    for name, labels in (("a", make_grid_labels(10, 22, 6)), ("b", large), ("c", make_grid_labels(9, 22, 7))):
        tifffile.imwrite(tmp_path / f"{name}.tif", render_nuclei(labels))
        nuclei2.run(tmp_path / f"{name}.tif", tmp_path / "out", "csv", pixel_size=0.65)
    first, second, third = read_csv_rows(tmp_path / "out/images.csv")
    assert 16 <= int(second["count"]) <= 18 and second["scale_from"] == "image"
    assert (third["scale"], third["scale_from"]) == (first["scale"], "experiment")
