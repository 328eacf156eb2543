"""Correction of a tile's cells by the nuclei in it, so that every nucleus lies in a cell."""

from dataclasses import dataclass

import cv2
import numpy as np

from cpn.measurement.objects import Objects
from cpn.ops.flows import FLOW_X, FLOW_Y, FOREGROUND, OVERLAP, find_borders, measure_basins
from cpn.ops.geodesic import propagate_seeds
from cpn.prediction.decoding import TileSegmentation

#: A nucleus without a cell gets a rim of this width, and unassigned foreground up to this distance, in network pixels.
_RIM_WIDTH, _MAX_FOREGROUND_DISTANCE = 2, 12
#: A path costs 1 per pixel, plus these multiples of the flows' divergence and of the cell stain's ridge strength.
_DIVERGENCE_COST, _RIDGE_COST = 10.0, 60.0
#: The ridge strength is the absolute difference of two Gaussian blurs, so both bright membranes and dark gaps count.
_RIDGE_SIGMAS = 1.2, 4.0
#: A cell without a nucleus is a fragment of a neighbour if it has less than this fraction of the neighbour's area, and
#: the flows along their border diverge by less than this value.
_MAX_FRAGMENT_FRACTION, _MAX_FRAGMENT_DIVERGENCE = 0.4, 0.6
#: The domain in which nuclei without a cell grow. Other domains are the ids of the cells that are cut.
_UNASSIGNED_DOMAIN = -1


def _compute_path_costs(pixels: np.ndarray, stain: np.ndarray) -> np.ndarray:
    """Return H x W costs that are high on cell borders, from the pixel head's map and the normalised cell `stain`."""
    flow_x, flow_y = pixels[..., FLOW_X], pixels[..., FLOW_Y]
    divergence = (cv2.Sobel(flow_x, -1, 1, 0, ksize=1) + cv2.Sobel(flow_y, -1, 0, 1, ksize=1)) / 2
    fine, coarse = (cv2.GaussianBlur(stain, (0, 0), sigma) for sigma in _RIDGE_SIGMAS)
    return np.asarray(1 + _DIVERGENCE_COST * divergence.clip(0) + _RIDGE_COST * abs(fine - coarse))


def _find_containing_cells(nucleus_labels: np.ndarray, nucleus_count: int, cells: np.ndarray) -> np.ndarray:
    """Return, for id 0 and each nucleus id, the id in `cells` that covers over half of it, or 0."""
    is_nuclear, id_count = nucleus_labels > 0, int(cells.max()) + 1
    pairs, areas = np.unique(nucleus_labels[is_nuclear] * np.int64(id_count) + cells[is_nuclear], return_counts=True)
    nucleus_ids, cell_ids = np.divmod(pairs, id_count)
    has_majority = 2 * areas > np.bincount(nucleus_ids, areas)[nucleus_ids]
    containing_ids = np.zeros(nucleus_count + 1, np.int32)
    containing_ids[nucleus_ids[has_majority]] = cell_ids[has_majority]
    return containing_ids


def _merge_fragments(cells: np.ndarray, has_nucleus: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the H x W `cells` with each fragment joined to a neighbour. `has_nucleus` is indexed by cell id.

    A cell on the tile's edge is no fragment, since its nucleus may lie outside.
    """
    id_count = len(has_nucleus)
    areas, borders = np.bincount(cells.ravel(), minlength=id_count), find_borders(cells, id_count, pixels)
    may_be_fragment = ~has_nucleus
    may_be_fragment[np.concatenate([cells[0], cells[-1], cells[:, 0], cells[:, -1]])] = False
    (fragments, hosts), divergence = (
        np.vstack([borders.pairs, borders.pairs[:, ::-1]]).T,
        np.tile(borders.divergence, 2),
    )
    is_fragment = may_be_fragment[fragments] & has_nucleus[hosts] & (divergence < _MAX_FRAGMENT_DIVERGENCE)
    selected = np.flatnonzero(is_fragment & (areas[fragments] < _MAX_FRAGMENT_FRACTION * areas[hosts]))
    merged_ids = np.arange(id_count, dtype=np.int32)
    for index in selected[np.argsort(-divergence[selected])]:  # the weakest border of a fragment comes last
        merged_ids[fragments[index]] = hosts[index]
    return merged_ids[cells]


@dataclass(frozen=True)
class TileNuclei:
    """The nuclei in a tile."""

    objects: Objects
    #: H x W at the network's scale; nucleus i has the id i + 1.
    labels: np.ndarray


def seed_cells(
    segmentation: TileSegmentation, nuclei: TileNuclei, stain: np.ndarray, one_per_cell: bool
) -> tuple[TileSegmentation, np.ndarray]:
    """Return cells that contain all `nuclei`, and for each cell the index of its only nucleus, or -1.

    With `one_per_cell`, a cell with several nuclei is cut between them, where the flows diverge or the H x W cell
    `stain` has a ridge. A nucleus outside all cells gets a new cell, with the nucleus's score. Cells without a nucleus
    are kept unless they are fragments, since their nucleus may lie in another plane.
    """
    cell_count, nucleus_count, pixels = len(segmentation.objects), len(nuclei.objects), segmentation.pixels.copy()
    cell_ids = np.zeros(segmentation.regions.max() + 1, np.int32)
    cell_ids[segmentation.region_ids] = np.arange(1, cell_count + 1)
    cells, is_nuclear = cell_ids[segmentation.regions], nuclei.labels > 0
    containing_ids = _find_containing_cells(nuclei.labels, nucleus_count, cells)
    is_cut = one_per_cell & (np.bincount(containing_ids, minlength=cell_count + 1) > 1)
    is_cut[0] = False
    # The new cell of nucleus i has the id cell_count + i + 1.
    has_new_cell = (containing_ids == 0) | is_cut[containing_ids]
    seed_ids = np.where(has_new_cell, cell_count + np.arange(nucleus_count + 1), containing_ids).astype(np.int32)
    seed_ids[0] = 0
    seeds, is_outside = seed_ids[nuclei.labels], is_nuclear & (containing_ids == 0)[nuclei.labels]

    distances = cv2.distanceTransform((~is_outside).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    is_unassigned = (cells == 0) & (pixels[..., FOREGROUND] > 0) & (distances <= _MAX_FOREGROUND_DISTANCE)
    # A nucleus confirms the region around it, even if the score of that region was too low.
    region_ids = _find_containing_cells(nuclei.labels, nucleus_count, segmentation.regions)
    is_unassigned |= (cells == 0) & np.isin(segmentation.regions, region_ids[region_ids > 0])
    is_unassigned |= distances <= _RIM_WIDTH
    domains = np.where(is_unassigned & ~is_nuclear | is_outside, _UNASSIGNED_DOMAIN, cells * is_cut[cells])
    grown = propagate_seeds(seeds * has_new_cell[nuclei.labels], domains, _compute_path_costs(pixels, stain))
    labels = np.select([is_nuclear, domains != 0], [seeds, grown], cells)
    # A margin keeps each nucleus inside its cell when both are traced at the image's scale.
    margins = cv2.dilate(seeds.astype(np.float32), np.ones((3, 3), np.uint8)).astype(np.int32)
    id_count = cell_count + nucleus_count + 1
    nucleus_counts = np.bincount(seed_ids, minlength=id_count)
    labels = _merge_fragments(np.where(labels > 0, labels, margins), nucleus_counts > 0, pixels)

    pixels[..., FOREGROUND][(labels > 0) & (pixels[..., FOREGROUND] <= 0)] = 1
    pixels[..., OVERLAP][margins > 0] = -1
    ids = np.flatnonzero(np.bincount(labels.ravel())[1:]) + 1
    boxes = measure_basins(labels, id_count, pixels)[1][ids]
    labels[(labels == 0) & (pixels[..., FOREGROUND] > 0)] = id_count  # the rejected regions
    new_sources = np.where(containing_ids > 0, containing_ids, cell_count + np.arange(nucleus_count + 1))[1:]
    sources = np.append(np.arange(cell_count), new_sources - 1)[ids - 1]
    nucleus_indices = np.full(id_count, -1)
    nucleus_indices[seed_ids[1:]] = np.arange(nucleus_count)
    nucleus_indices[nucleus_counts != 1] = -1
    objects = Objects.concatenate([segmentation.objects, nuclei.objects])[sources]
    return TileSegmentation(labels, pixels, objects, ids, boxes), nucleus_indices[ids]
