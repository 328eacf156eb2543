from dataclasses import replace
from unittest import mock

import cv2
import numpy as np
import pytest
import tifffile
from helpers import make_disc
from panel_helpers import CELL_LABELS, MARKERS, NUCLEUS_LABELS, PANEL, PANEL_NAMES
from segmentation_helpers import make_grid_labels, make_oracle_model, render_nuclei

import cpn
from cpn.config.keys import ReadOptions
from cpn.io.images.stack import Image, open_image, wrap_image_array
from cpn.prediction.channel_selection import select_channels
from cpn.prediction.detectors.onnx_detector import OnnxDetector
from cpn.transforms.normalisation import NormalisedPlane
from cpn.transforms.stains import find_channels_for_role
from cpn.utils.errors import InputError

Y, X = np.indices((192, 192))
RADII = np.hypot(X % 96 - 48, Y % 96 - 48)
STAINS = {
    "nuclei": RADII < 14,
    "round cells": RADII < 36,
    "membranes": (abs(X % 96 - 48) > 45) | (abs(Y % 96 - 48) > 45),
    "foci": (RADII < 11) & (np.hypot(X % 12 - 6, Y % 12 - 6) < 2),
    "nothing": RADII < 0,
}


def make_image(*stains, names=None, dtype=np.uint16):
    noise = np.random.default_rng(0).normal(20, 3, (192, 192, len(stains)))
    return name_channels((200 * np.dstack([STAINS[stain] for stain in stains]) + noise).astype(dtype), names)


def name_channels(pixels, names):
    image = wrap_image_array(pixels, ReadOptions(axes="YXC"))
    return Image(replace(image.planes, raw=replace(image.planes.raw, channel_names=names)))


def make_model(in_channels, **fields):
    loaded = make_oracle_model()
    loaded.detector.in_channels = in_channels
    return replace(loaded, metadata=loaded.metadata.replace_fields(**fields))


NUCLEI, CELLS = make_model(3, channel_roles=["nuclei"]), make_model(2, channel_roles=["cells", "nuclei"])


def run_selection(model, image):
    indices, reason, warning, _ = select_channels(model, image, user_specified=False)
    return indices, reason, warning and warning.code


@pytest.mark.parametrize(
    ("stored", "names", "indices", "warning"),
    [
        (None, ("tubulin", "DAPI"), [1, 0], None),
        ([0, 1], ("GFP", "Tubulin", "DAPI"), [2, 1], None),
        (None, ("Tubulin", "Hoechst"), [1, 0], "channel missing"),
        ([0, 2], ("DAPI", "GFP", "Actin"), [0, 2], "channel missing"),
        (None, ("DAPI",), [0], "channel missing"),
        (None, ("C1", "C2"), [0, 1], "other channel names"),
    ],
)
def test_channels_are_matched_by_name(stored, names, indices, warning):
    trained = make_model(2, channels=stored, channel_names=["DAPI", "Tubulin"])
    assert run_selection(trained, make_image(*["nuclei"] * len(names), names=names))[::2] == (indices, warning)


def test_missing_channel_is_not_substituted():
    with pytest.raises(InputError, match="no channel named DAPI"):
        run_selection(make_model(2, channel_names=["DAPI", "Tubulin"]), make_image("nuclei", names=("Tubulin",)))


@pytest.mark.parametrize(
    ("names", "nuclear"),
    [
        (["Nucleolin", "gH2AX", "H2B-mCherry"], [2]),
        (["Nuclear pore", "PI", "w1 DAPI"], [2]),
        (["PIP2", "mtDNA", "SiR-DNA", "Nuclei"], [2]),
        (["GFP", "Cy5"], []),
    ],
)
def test_names_of_nuclear_stains(names, nuclear):
    assert find_channels_for_role("nuclei", names) == nuclear


@pytest.mark.parametrize("other", ["round cells", "membranes", "foci", "nothing"])
@pytest.mark.parametrize("index", [0, 1])
def test_nuclear_channel_is_selected_by_features(other, index):
    stains = [other, other]
    stains[index] = "nuclei"
    assert run_selection(NUCLEI, make_image(*stains)) == ([index], "look", None)


TEXT_MASK = cv2.putText(np.zeros(X.shape, np.uint8), "12:30", (60, 104), 0, 0.8, 255, 2) > 0
ARTIFACTS = {
    "speck": lambda pixels: np.where((np.hypot(X - 96, Y - 96) < 10)[..., None], 60000, pixels),
    "text": lambda pixels: np.where(TEXT_MASK[..., None], 65535, pixels),
    "zeros": lambda pixels: np.pad(pixels + 500, ((0, 0), (60, 0), (0, 0))),
    "white": lambda pixels: np.pad(pixels, ((0, 0), (60, 0), (0, 0)), constant_values=65535),
    "haze": lambda pixels: pixels + 2 * X[..., None],
}


@pytest.mark.parametrize("other", ["round cells", "membranes", "nothing"])
@pytest.mark.parametrize("artifact", ARTIFACTS)
def test_artifacts_do_not_change_feature_based_selection(other, artifact):
    pixels = np.uint16(ARTIFACTS[artifact](make_image(other, "nuclei", "nothing").read()))
    assert run_selection(NUCLEI, wrap_image_array(pixels, ReadOptions(axes="YXC"))) == ([1], "look", None)


def test_two_nuclear_channels_are_ambiguous_unless_named():
    assert run_selection(NUCLEI, make_image("nuclei", "nuclei"))[2] == "channel unclear"
    assert run_selection(NUCLEI, make_image("nuclei", "nuclei", names=("Ki67", "DAPI"))) == ([1], "name", None)


@pytest.mark.parametrize("names", [None, ("Sytox", "C2"), ("phospho-histone", "C2")])
@pytest.mark.parametrize("positive_fifths", [1, 3])
def test_marker_of_some_nuclei_is_not_the_nuclear_channel(positive_fifths, names):
    labels = make_grid_labels(8, 26, 11)
    brightness = np.random.default_rng(0).uniform(300, 900, labels.max() + 1)[labels]
    pixels = np.dstack([render_nuclei(labels * (labels % 5 < positive_fifths)), render_nuclei(labels, brightness)])
    assert run_selection(NUCLEI, name_channels(pixels, names)) == ([1], "look", None)


def test_colonies_are_not_taken_for_nuclei_with_foci():
    labels = make_grid_labels(8, 26, 8) * make_disc(208, 104, 104, 90)
    pixels = np.dstack([render_nuclei(make_disc(208, 104, 104, 96)), render_nuclei(labels)])
    assert run_selection(NUCLEI, name_channels(pixels, None))[0] == [1]


def test_built_in_cell_model_rejects_sections_and_nuclear_stains():
    cells, nuclei = cpn.Predictor("cells", "cpu"), STAINS["nuclei"][..., None]
    section = np.uint8(240 * np.exp(STAINS["round cells"][..., None] * [-0.1, -0.6, -0.3] - nuclei * [0.9, 1.1, 0.4]))
    with pytest.raises(InputError, match=r"H&E.*nuclei2"):
        cells(section)
    with pytest.raises(InputError, match=r"nuclear stain.*nuclei2"):
        cells(render_nuclei(STAINS["nuclei"]), channel_names=["DAPI"])
    tinted_photograph = np.uint8(np.where(STAINS["round cells"], 0.6, 1.0)[..., None] * [240, 170, 200])
    assert len(cells(tinted_photograph).scores) == len(cells(section, channels=[1]).scores) == 4


def render_ellipses(aspect_ratio, seed=0, is_membrane=False):
    rng, mask = np.random.default_rng(seed), np.zeros((200, 200), np.uint8)
    for centre in (25 + 50 * np.argwhere(np.ones((4, 4))) + rng.integers(-4, 5, (16, 2))).tolist():
        axes = round(11 * aspect_ratio), 11
        cv2.ellipse(mask, centre, axes, rng.uniform(0, 180), 0, 360, 1, 3 if is_membrane else -1)
    return render_nuclei(
        cv2.GaussianBlur(np.float32(mask), (0, 0), 1.5) > 0.5, 900 * cv2.GaussianBlur(np.float32(mask), (0, 0), 2)
    )


def test_built_in_cell_model_rejects_an_unnamed_nuclear_stain():
    cells, nuclei = cpn.Predictor("cells", "cpu"), render_ellipses(1.5)
    blue = np.uint8((nuclei[..., None] - 250) // 5 * [0, 0, 1])
    for image in (nuclei, blue, [nuclei, nuclei[::-1], render_ellipses(1.0)]):
        with pytest.raises(InputError, match=r"nuclear stain.*nuclei2.*channels="):
            cells(image)
    assert len(cells(nuclei, channels=0).scores) == len(cells(nuclei, channel_names=["Calcein"]).scores) == 16
    assert len(cells(render_ellipses(1.0)).scores) == len(cells(render_ellipses(1.5, is_membrane=True)).scores) == 16


def test_rgb_channels_are_kept_unless_they_are_separate_stains():
    assert run_selection(NUCLEI, make_image("membranes", "round cells", "nuclei", dtype=np.uint8))[0] == [2]
    cyan = wrap_image_array(np.uint8(STAINS["nuclei"][..., None] * [0, 150, 200]))
    assert run_selection(NUCLEI, cyan) == ([0, 1, 2], "all", None)


def test_a_dark_section_keeps_its_colours():
    eosin = (1 + np.sin(X / 9) * np.sin(Y / 13))[..., None] * [0.0, 0.5, 0.25]
    section = wrap_image_array(np.uint8(100 * np.exp(-eosin - STAINS["nuclei"][..., None] * [1.2, 1.6, 0.8])))
    assert run_selection(NUCLEI, section) == ([0, 1, 2], "all", None)


def test_cell_model_receives_cell_then_optional_nuclear_channel():
    assert run_selection(CELLS, make_image("nuclei", "membranes")) == ([1, 0], "look", None)
    assert run_selection(CELLS, make_image("nuclei", "round cells", "nothing")) == ([1, 0], "look", None)
    assert run_selection(CELLS, make_image("nothing", "membranes")) == ([1], "look", None)
    assert run_selection(CELLS, make_image("nothing", "nuclei")) == ([1], "look", "channel unclear")
    named = make_image("nuclei", "foci", "round cells", names=("DAPI", "GFP", "Phalloidin"))
    assert run_selection(CELLS, named) == ([2, 0], "name", None)
    assert run_selection(CELLS, make_image("nuclei", "foci", "foci"))[2] == "channel unclear"


@pytest.mark.parametrize("names", [None, PANEL_NAMES])
def test_markers_of_all_cell_types_are_selected_from_a_panel(names):
    selection = select_channels(CELLS, name_channels(np.moveaxis(PANEL, 0, 2), names), False)
    assert selection.inputs == [[PANEL_NAMES.index(name) for name in MARKERS], PANEL_NAMES.index("DAPI")]
    assert selection.warning is None


def test_marker_of_one_cell_type_is_not_the_nuclear_channel():
    pixels = np.dstack([render_nuclei(CELL_LABELS * (CELL_LABELS % 2)), render_nuclei(NUCLEUS_LABELS)])
    assert run_selection(NUCLEI, name_channels(pixels, None)) == ([1], "look", None)


def test_matrix_between_cells_is_not_combined_with_markers():
    pixels = np.pad(PANEL[[PANEL_NAMES.index(name) for name in ("CD45", "DAPI")]], ((0, 0), (0, 0), (0, 50)), "edge")
    pixels[..., -50:] = render_nuclei(np.zeros((210, 50)))
    matrix = render_nuclei(np.pad(CELL_LABELS, ((0, 0), (0, 50))) == 0)
    assert select_channels(CELLS, name_channels(np.dstack([matrix, *pixels]), None), False).inputs == [1, 2]


def test_transmitted_light_is_not_combined_with_markers():
    rims = (CELL_LABELS > 0) & (make_grid_labels(6, 35, 13) == 0)
    pixels = np.dstack([3000 - render_nuclei(rims), *PANEL[[PANEL_NAMES.index(name) for name in ("CD45", "DAPI")]]])
    assert select_channels(CELLS, name_channels(pixels, None), False).inputs == [1, 2]


@pytest.mark.parametrize(
    ("stains", "names", "requested", "warned"),
    [
        (["nuclei", "membranes"], None, [0, 1], True),
        (["nuclei", "membranes"], None, [1, 0], False),
        (["nuclei", "nuclei"], ("DAPI", "GFP"), ["DAPI", "GFP"], True),
        (["nuclei"], ("DAPI",), None, True),
        (["round cells"], None, None, False),
    ],
)
def test_nuclear_stain_as_cell_channel_warns(stains, names, requested, warned):
    cells = make_model(2, channel_roles=["cells", "nuclei"], channels=requested)
    warning = select_channels(cells, make_image(*stains, names=names), requested is not None).warning
    assert (warning and warning.code) == ("nuclei taken for cells" if warned else None)


@pytest.fixture
def tile_shapes():
    """The shapes of the tiles that an exported network has received."""
    shapes, call_detector = [], OnnxDetector.__call__

    def record_shape(detector, tiles, queries):
        shapes.append(tiles.shape[1:3])
        return call_detector(detector, tiles, queries)

    with mock.patch.object(OnnxDetector, "__call__", record_shape):
        yield shapes


def test_names_of_both_stains_need_no_network(tile_shapes):
    image = make_image("nuclei", "membranes", names=("Hoechst", "Phalloidin"))
    assert run_selection(CELLS, image) == ([1, 0], "name", None)
    assert run_selection(NUCLEI, image) == ([0], "name", None)
    cells = make_model(2, channel_roles=["cells", "nuclei"], channels=["GFP", "DAPI"])
    assert select_channels(cells, make_image("membranes", "nuclei", names=("GFP", "DAPI")), True).warning is None
    assert not tile_shapes


def test_clear_nuclei_are_selected_in_a_small_crop(tile_shapes):
    pixels = np.dstack([render_nuclei(make_grid_labels(8, 64, radius)) for radius in (13, 28)])
    assert run_selection(CELLS, name_channels(pixels, None)) == ([1, 0], "look", None)
    assert np.max(tile_shapes) == 256


@pytest.mark.parametrize("radius", [50, 70])
def test_nucleoli_of_large_nuclei_are_not_selected_in_a_small_crop(radius):
    y, x = np.indices((510, 510)) % 170 - 85
    nucleoli = np.hypot(abs(x) - 20, abs(y) - 20) < 8
    pixels = np.dstack([render_nuclei(nucleoli), render_nuclei(np.hypot(x, y) < radius)])
    assert run_selection(NUCLEI, name_channels(pixels, None))[0] == [1]


def test_selection_description_includes_roles():
    image = make_image("nuclei", "membranes")
    assert select_channels(CELLS, image, False).describe(image) == "cells from channel 1 and nuclei from channel 0"


def test_a_photograph_becomes_grey_for_a_network_with_fewer_inputs(tmp_path):
    photograph = np.uint8(np.where(STAINS["round cells"][..., None], [90, 30, 120], [240, 210, 210]))
    tifffile.imwrite(tmp_path / "a.tif", photograph, photometric="rgb")
    image = open_image(tmp_path / "a.tif")
    assert run_selection(CELLS, image) == ([0, 1, 2], "all", None)
    grey = NormalisedPlane.from_image(wrap_image_array(np.uint8(photograph.mean(2))), "centred", None, 2).read()
    assert np.array_equal(
        NormalisedPlane.from_image(image, "centred", None, 2).with_plane(open_image(tmp_path / "a.tif")).read(), grey
    )


@pytest.mark.parametrize("name", ["xyc_16bit__nuclei_tubulin.tif", "xyc_8bit__cyto_nuclei.tif"])
def test_real_stains(samples, name):
    image = open_image(samples / "imagej_hyperstack" / name)
    assert run_selection(NUCLEI, image) == ([1], "look", None)
    assert run_selection(CELLS, image) == ([0, 1], "look", None)
