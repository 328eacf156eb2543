import cv2
import numpy as np
import pytest
from compartment_helpers import draw_discs

from cpn.measurement.objects import Objects
from cpn.ops.flows import FLOW_X, FOREGROUND
from cpn.ops.geodesic import propagate_seeds
from cpn.prediction.decoding import TileSegmentation
from cpn.prediction.seeding import TileNuclei, seed_cells

SIZE = 40, 100


def make_objects(scores):
    scores, count = np.float32(scores), len(scores)
    return Objects(np.zeros((count, 4, 2)), np.zeros((count, 4)), scores, np.ones(count), np.zeros((count, 4)), scores)


def cut_cell(stain, flow_x):
    """Cut a cell from x = 10 to 90 with nuclei at x = 25 and 75, and return the first column of its right part."""
    regions, pixels = np.zeros(SIZE, np.int32), np.full((*SIZE, 4), -1, np.float32)
    regions[5:35, 10:90] = pixels[5:35, 10:90, FOREGROUND] = 1
    pixels[..., FLOW_X] = flow_x
    cell = TileSegmentation(regions, pixels, make_objects([0.9]), np.array([1]), np.array([[10, 5, 89, 34]]))
    nuclei = TileNuclei(make_objects([0.8, 0.8]), draw_discs(np.array([[25, 20], [75, 20]]), 6, SIZE))
    cells, nucleus_indices = seed_cells(cell, nuclei, np.float32(stain), one_per_cell=True)
    assert nucleus_indices.tolist() == [0, 1]
    assert np.array_equal(cells.regions > 0, regions > 0)
    return cells.region_boxes[1, 0]


def test_a_cell_without_any_border_is_cut_midway():
    assert abs(cut_cell(np.full(SIZE, 0.7), 0) - 50) <= 1


@pytest.mark.parametrize("contrast", [0.3, -0.3])
def test_a_cell_is_cut_at_a_bright_membrane_or_a_dark_gap(contrast):
    stain = np.full(SIZE, 0.7)
    stain[:, 41:44] += contrast
    assert abs(cut_cell(stain, 0) - 42) <= 2


def test_a_cell_is_cut_where_its_flows_diverge():
    flow_x = cv2.blur(np.where(np.indices(SIZE)[1] < 58, -1.0, 1.0), (3, 3))
    assert abs(cut_cell(np.full(SIZE, 0.7), flow_x) - 58) <= 2


@pytest.mark.parametrize(("start", "width", "expected_count"), [(10, 10, 1), (10, 30, 2), (0, 10, 2)])
def test_only_a_small_cell_without_a_nucleus_and_off_the_edge_joins_its_neighbour(start, width, expected_count):
    regions, pixels = np.zeros(SIZE, np.int32), np.zeros((*SIZE, 4), np.float32)
    regions[5:35, start:90], regions[5:35, start : start + width] = 1, 2
    pixels[..., FOREGROUND] = np.where(regions > 0, 1, -1)
    cells = TileSegmentation(regions, pixels, make_objects([0.9, 0.8]), np.array([1, 2]), np.zeros((2, 4), int))
    nuclei = TileNuclei(make_objects([0.8]), draw_discs(np.array([[65, 20]]), 6, SIZE))
    seeded = seed_cells(cells, nuclei, np.zeros(SIZE, np.float32), one_per_cell=True)[0]
    assert len(seeded.objects) == expected_count
    assert np.array_equal(np.isin(seeded.regions, seeded.region_ids), regions > 0)


def test_seeds_propagate_only_within_their_domain():
    seeds, domains = np.array([[1, 0, 0, 0, 2, 0, 0]]), np.array([[5, 5, 5, 5, 6, 0, 6]])
    assert propagate_seeds(seeds, domains, np.ones((1, 7))).tolist() == [[1, 1, 1, 1, 2, 0, 0]]
