"""The tile loop of prediction and validation, with test-time augmentation and voting between views and models."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cpn.config.model_metadata import Thresholds
from cpn.distributed.context import Context, map_in_threads
from cpn.measurement.object_store import ObjectStore
from cpn.measurement.objects import Objects, SearchRegion, remove_duplicates
from cpn.measurement.options import Options, align_up
from cpn.ops.boxes import compute_bounding_boxes, compute_box_centres, compute_box_iou, is_inside, suppress_boxes
from cpn.ops.windows import Window
from cpn.prediction import tiling
from cpn.prediction.decoding import MIN_PROPOSAL_SCORE, TileSegmentation, classify_objects, group_pixels
from cpn.prediction.detectors.interface import Detection, LoadedModel, Peaks, ProposalQuery
from cpn.prediction.seeding import TileNuclei, seed_cells
from cpn.prediction.tiling import (
    Tile,
    WindowReader,
    create_rescaled_reader,
    plan_tiles,
    read_tile,
    resample_window,
    scale_window,
    unscale_objects,
)
from cpn.transforms.normalisation import fill_channels

#: On a CPU, more concurrent tiles would cost memory without a speedup, since the network has its own threads.
_MAX_CPU_THREADS = 8
#: Both adjacent tiles keep an object whose centre is within this distance of their border; the store removes the
#: duplicate.
_BORDER_MARGIN = 4


class TtaView(NamedTuple):
    flip_rows: bool = False
    flip_columns: bool = False
    transpose: bool = False

    def _flip(self, array: np.ndarray) -> np.ndarray:
        return array[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def apply(self, array: np.ndarray) -> np.ndarray:
        return self._flip(array).swapaxes(0, 1) if self.transpose else self._flip(array)

    def undo(self, array: np.ndarray) -> np.ndarray:
        return self._flip(array.swapaxes(0, 1) if self.transpose else array)

    def undo_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Undo the view on the pixel head's H x W x (foreground, overlap, flow x, flow y) map, and on its
        flow vectors.
        """
        order = [0, 1, 3, 2] if self.transpose else [0, 1, 2, 3]
        signs = np.array([1, 1, -1 if self.flip_columns else 1, -1 if self.flip_rows else 1], np.float32)
        return self.undo(pixels)[..., order] * signs

    def undo_points(self, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Transform (x, y) `points` from the view to the tile, which has `size`."""
        x, y = points[..., 0], points[..., 1]
        if self.transpose:
            x, y = y, x
        return np.stack([size[1] - 1 - x if self.flip_columns else x, size[0] - 1 - y if self.flip_rows else y], -1)

    def undo_objects(self, objects: Objects, size: tuple[int, int]) -> Objects:
        left, top, right, bottom = (1, 0, 3, 2) if self.transpose else (0, 1, 2, 3)
        if self.flip_columns:
            left, right = right, left
        if self.flip_rows:
            top, bottom = bottom, top
        contours = self.undo_points(objects.contours, size)
        uncertainty = objects.uncertainty[:, [left, top, right, bottom]]
        return replace(objects, contours=contours, boxes=compute_bounding_boxes(contours), uncertainty=uncertainty)

    def undo_detection(self, detection: Detection, size: tuple[int, int]) -> Detection:
        if self == TtaView():
            return detection
        peaks = detection.peaks
        if peaks is not None:
            proposals, origins = self.undo_objects(peaks.proposals, size), self.undo_points(peaks.origins, size)
            peaks = Peaks(proposals, origins, self.undo_pixels(peaks.pixels))
        class_probabilities = detection.class_probabilities
        return Detection(
            self.undo_objects(detection.proposals, size),
            self.undo(detection.foreground),
            peaks,
            class_probabilities=None if class_probabilities is None else self.undo(class_probabilities),
        )


ALL_VIEWS = [TtaView(*flags) for flags in itertools.product((False, True), repeat=3)]


def merge_by_vote(views: Sequence[Objects], nms: float) -> Objects:
    """Return the objects detected in at least half of the `views`, each with its most consistent contour."""
    from scipy.spatial import KDTree  # slow to import

    objects = Objects.concatenate(views)
    if not len(objects):
        return objects
    centres = compute_box_centres(objects.boxes)
    pixel_boxes = objects.boxes + np.array([0, 0, 1, 1], np.float32)
    vote_counts, agreement = np.zeros(len(objects)), np.zeros(len(objects))
    offset = 0
    for count in filter(None, map(len, views)):
        nearest = offset + KDTree(centres[offset : offset + count]).query(centres)[1]
        iou = compute_box_iou(pixel_boxes, pixel_boxes[nearest])
        is_match = iou > 0.5
        vote_counts[is_match] += 1
        agreement[is_match] += (iou * objects.weights[nearest])[is_match]
        offset += count
    objects = replace(objects, weights=(agreement / len(views)).astype(np.float32))
    accepted = objects[2 * vote_counts >= len(views)]
    return accepted[suppress_boxes(accepted.boxes, accepted.weights, nms)]


def pool_peaks(detections: Sequence[Detection]) -> Peaks:
    """Concatenate the proposals of all views, and average their pixel maps."""
    views = [detection.peaks for detection in detections if detection.peaks is not None]
    if len(views) == 1:
        return views[0]
    total = views[0].pixels.copy()
    for view in views[1:]:
        total += view.pixels
    proposals = Objects.concatenate([view.proposals for view in views])
    return Peaks(proposals, np.concatenate([view.origins for view in views]), total / len(views))


class TileResult(NamedTuple):
    #: In image coordinates, like `core`. The score map covers `core`.
    objects: Objects
    core: Window
    score_map: np.ndarray | None


class DecodedImage(NamedTuple):
    """The flow-decoded objects of an image that is one tile at `scale`, and the network output for that tile."""

    scale: float
    objects: Objects
    detections: list[Detection]


class CellSeeds(NamedTuple):
    """The nuclei that `seed_cells` corrects the detected cells with."""

    #: Returns the nuclei that may overlap a window. Both are in image coordinates.
    load_nuclei: Callable[[Window], Objects]
    one_per_cell: bool


class TiledDetection:
    """Detects the objects in an image of `size`. Each model reads it through its own reader, rescaled by `scale`."""

    def __init__(
        self,
        models: Sequence[LoadedModel],
        readers: Sequence[WindowReader],
        size: tuple[int, int],
        scale: float,
        options: Options,
        region: SearchRegion | None = None,
        object_filter: Callable[[Objects], Objects] | None = None,
        seeds: CellSeeds | None = None,
    ) -> None:
        self.object_filter, self.seeds = object_filter, seeds
        if not all(model.thresholds.finish for model in models):
            models = [model.with_thresholds(model.thresholds._replace(finish=False)) for model in models]
        self.models, self.size, self.scale, self.options, self.region = models, size, scale, options, region
        self.readers = [create_rescaled_reader(read, size, scale) for read in readers]
        self.scaled_size = scale_window(Window.from_size(size), scale).size
        self.tiles = plan_tiles(self.scaled_size, options.tile, options.overlap)
        if region is not None:
            self.tiles = [tile for tile in self.tiles if region.intersects(self._to_image_window(tile.core))]
        self.views = ALL_VIEWS if options.tta else [TtaView()]
        self.thresholds = models[0].thresholds
        self.uses_voting = len(self.views) * len(models) > 1
        self._decoded: DecodedImage | None = None

    def reuse_decoded(self, decoded: DecodedImage) -> None:
        """Take the objects from `decoded` if the network would compute the same ones.

        `decoded` must come from the first model and reader, with at most this score threshold.
        """
        is_single_pass = not self.uses_voting and self.seeds is None and self.options.skip_blank is None
        if (
            is_single_pass
            and decoded.scale == self.scale
            and [tile.core.size for tile in self.tiles] == [self.scaled_size]
        ):
            self._decoded = decoded

    def keep_tiles_near(self, region: SearchRegion) -> None:
        """Skip the tiles that do not intersect `region`. Unlike the constructor's `region`, this drops no objects."""
        self.tiles = [tile for tile in self.tiles if region.intersects(self._to_image_window(tile.window))]

    def _to_image_window(self, window: Window) -> Window:
        return scale_window(window, 1 / self.scale).clip(self.size)

    def _get_unpadded_size(self, tile: Tile) -> tuple[int, int]:
        """Return the size of `tile` without its padding."""
        return tile.window.clip(self.scaled_size).size

    def _make_query(self, tile: Tile, view: TtaView, thresholds: Thresholds) -> ProposalQuery:
        core = tile.core.relative_to(tile.window)
        if thresholds.finish:
            return ProposalQuery(core, 1.0, peak_score=MIN_PROPOSAL_SCORE)
        if not self.uses_voting:
            return ProposalQuery(core, thresholds.score, thresholds.nms, self._get_unpadded_size(tile))
        # Voting needs every view of an object, wherever its proposals originate.
        height, width = tile.window.size
        return ProposalQuery(Window.from_size((width, height) if view.transpose else (height, width)), thresholds.score)

    def _is_blank(self, pixels: np.ndarray) -> bool:
        return self.options.skip_blank is not None and pixels.std((0, 1)).max() <= self.options.skip_blank + 1e-6

    def _detect_tiles(self, tiles: Sequence[Tile]) -> dict[Tile, list[Detection]]:
        """Run each model on each view of the non-blank `tiles`, and return the detections in tile coordinates."""
        if self._decoded is not None:
            return dict.fromkeys(tiles, self._decoded.detections)
        first_model_pixels = {tile: read_tile(self.readers[0], self.scaled_size, tile.window) for tile in tiles}
        detections: dict[Tile, list[Detection]] = {
            tile: [] for tile in tiles if not self._is_blank(first_model_pixels[tile])
        }
        if not (tiles := list(detections)):
            return detections
        for model, read in zip(self.models, self.readers, strict=True):
            tile_pixels = [
                first_model_pixels[t] if model is self.models[0] else read_tile(read, self.scaled_size, t.window)
                for t in tiles
            ]
            method = model.metadata.data_norm_method
            if not (model.accepts_grey and tile_pixels[0].shape[2] == 1):
                tile_pixels = [fill_channels(pixels, model.detector.in_channels, method) for pixels in tile_pixels]
            for view in self.views:
                view_pixels = [view.apply(pixels) for pixels in tile_pixels]
                batch = np.stack(view_pixels) if len(view_pixels) > 1 else view_pixels[0][None]
                queries = [self._make_query(tile, view, model.thresholds) for tile in tiles]
                for tile, detection in zip(tiles, model.detector(np.ascontiguousarray(batch), queries), strict=True):
                    detection = view.undo_detection(detection, tile.window.size)
                    if not self.thresholds.finish:
                        detection = detection._replace(
                            proposals=self._filter_proposals(tile, detection, model.thresholds)
                        )
                    detections[tile].append(detection)
        return detections

    def _filter_proposals(self, tile: Tile, detection: Detection, thresholds: Thresholds) -> Objects:
        """Return the proposals that pass `thresholds` and overlap the image, clipped to it, by descending weight."""
        height, width = size = self._get_unpadded_size(tile)
        proposals = detection.proposals
        overlaps_image = (proposals.boxes[:, 0] < width - 0.5) & (proposals.boxes[:, 1] < height - 0.5)
        return proposals[proposals.get_kept_indices(thresholds, size, mask=overlaps_image)].clip(size)

    def _filter_by_region(self, objects: Objects) -> Objects:
        return objects if self.region is None else self.region.filter_objects(objects)

    def _to_image_coordinates(self, tile: Tile, objects: Objects) -> Objects:
        """Transform `objects` from tile to image coordinates, and keep those in the search region."""
        objects = unscale_objects(objects.translate(tile.window.left, tile.window.top), self.scale)
        return self._filter_by_region(objects.clip(self.size))

    def _seed_cells(self, window: Window, segmentation: TileSegmentation) -> tuple[TileSegmentation, np.ndarray]:
        """Apply `seeds` to the cells of `window`. Also return the N x (x, y) centre of each one's nucleus, or NaN."""
        window = window.clip(self.scaled_size)
        if self.seeds is None or not len(nuclei := self.seeds.load_nuclei(self._to_image_window(window))):
            return segmentation, np.full((len(segmentation.objects), 2), np.nan)
        nuclei = nuclei[np.argsort(-nuclei.weights, kind="stable")]
        tile_nuclei = TileNuclei(
            replace(nuclei, uncertainty=np.full_like(nuclei.uncertainty, np.nan)),
            unscale_objects(nuclei, 1 / self.scale).render_labels(window),
        )
        stain = self.readers[0](window)[..., 0]
        segmentation, indices = seed_cells(segmentation, tile_nuclei, stain, self.seeds.one_per_cell)
        return segmentation, np.vstack([compute_box_centres(nuclei.boxes), [np.nan, np.nan]])[indices]

    def _decode_tile(self, tile: Tile, detections: list[Detection]) -> Objects:
        """Return the flow-decoded objects whose centre lies in the tile's core, in image coordinates.

        The centre of a cell with one nucleus is that of the nucleus, so that exactly one tile keeps the cell.
        """
        if self._decoded is not None:
            return self._filter_by_region(self._decoded.objects[self._decoded.objects.scores > self.thresholds.score])
        peaks, unpadded_window = pool_peaks(detections), Window.from_size(self._get_unpadded_size(tile))
        is_in_image = is_inside(unpadded_window, peaks.origins)
        pixels = peaks.pixels[unpadded_window.slices]
        segmentation = group_pixels(peaks.proposals[is_in_image], peaks.origins[is_in_image], pixels, self.thresholds)
        segmentation, nucleus_centres = self._seed_cells(tile.window, segmentation)
        objects, has_pixels = segmentation.trace_objects(tile.window, self.scale, self.size)
        core = self._to_image_window(tile.core)
        is_in_core = np.where(
            np.isnan(nucleus_centres[:, 0]),
            is_inside(core.expand(math.ceil(_BORDER_MARGIN / self.scale)), compute_box_centres(objects.boxes)),
            is_inside(core, nucleus_centres),
        )
        objects = classify_objects(objects[has_pixels], detections, tile.window, self.scale)
        return self._filter_by_region(objects[is_in_core[has_pixels]])

    def _detect_in_window(self, window: Window) -> Objects:
        """Detect the objects of an additional tile, positioned around an object that a seam truncates."""
        tile = Tile(window, window)
        detections = self._detect_tiles([tile]).get(tile)
        return self._decode_tile(tile, detections) if detections else Objects.create_empty(1)

    def _compute_score_map(self, tile: Tile, detections: list[Detection]) -> np.ndarray:
        maps = []
        for detection in detections:
            stride_y, stride_x = np.divide(tile.window.size, detection.foreground.shape)
            origin = Window(round(tile.window.top / stride_y), round(tile.window.left / stride_x), 0, 0)
            factors = stride_y / self.scale, stride_x / self.scale
            maps.append(
                resample_window(detection.foreground[..., None], origin, self._to_image_window(tile.core), factors)
            )
        return np.mean(maps, axis=0)[..., 0].astype(np.float16)

    def _merge_detections(self, tile: Tile, detections: list[Detection], score_maps: bool) -> TileResult:
        if self.thresholds.finish:
            objects = self._decode_tile(tile, detections)
            objects = tiling.redetect_truncated_objects(
                objects, tile.window, self.scaled_size, self.scale, align_up(self.options.tile), self._detect_in_window
            )
        elif self.uses_voting:
            voted = merge_by_vote([detection.proposals for detection in detections], self.thresholds.nms)
            core = tile.core.relative_to(tile.window).expand(_BORDER_MARGIN)
            objects = self._to_image_coordinates(tile, voted[is_inside(core, compute_box_centres(voted.boxes))])
        else:
            objects = self._to_image_coordinates(tile, detections[0].proposals)
        if not self.thresholds.finish:
            objects = classify_objects(objects, detections, tile.window, self.scale)
        if self.object_filter is not None:
            objects = self.object_filter(objects)
        score_map = self._compute_score_map(tile, detections) if score_maps else None
        return TileResult(objects, self._to_image_window(tile.core), score_map)

    def run(self, store: ObjectStore, context: Context, score_maps: bool = False) -> None:
        """Fill the `store` of each rank with all objects. Only rank 0 stores the `score_maps`.

        Batches are assigned round-robin, and arrive in the same order as on one rank.
        """
        communicator, batch_size = context.communicator, self.options.batch or self.models[0].detector.batch
        step = batch_size * communicator.size
        starts = range(0, len(self.tiles), step)

        def process_batch(start: int) -> list[TileResult]:
            tiles = self.tiles[start + communicator.rank * batch_size : start + (communicator.rank + 1) * batch_size]
            return [
                self._merge_detections(tile, detections, score_maps)
                for tile, detections in self._detect_tiles(tiles).items()
            ]

        # Only an accelerator takes batches by default. Then all cores read and decode while it runs the network.
        is_accelerated = self.models[0].detector.batch > 1
        thread_count = context.threads if is_accelerated else min(context.threads, _MAX_CPU_THREADS)
        context.report_progress(0, len(self.tiles))
        with closing(map_in_threads(process_batch, starts, thread_count)) as batches:
            for start in starts:
                with communicator.synchronize_errors():
                    context.raise_if_stopped()
                    local_results = next(batches)
                for objects, core, score_map in itertools.chain.from_iterable(communicator.all_gather(local_results)):
                    store.add(objects, core, score_map if communicator.rank == 0 else None)
                context.report_progress(min(start + step, len(self.tiles)), len(self.tiles))
        store.suppress_duplicates(self.thresholds.nms, decoded=self.thresholds.finish)

    def run_in_memory(self) -> tuple[Objects, list[Detection]]:
        """Return the objects of `run` by descending weight, and the network output per tile. For small images only."""
        tile_detections = [item for tile in self.tiles for item in self._detect_tiles([tile]).items()]
        parts = [self._merge_detections(tile, detections, False).objects for tile, detections in tile_detections]
        objects = Objects.concatenate(parts or [Objects.create_empty(self.models[0].detector.samples)])
        counts, read_contours = [len(part) for part in parts], objects.contours.__getitem__
        kept_indices = remove_duplicates(objects, counts, self.thresholds.nms, self.thresholds.finish, read_contours)
        return objects[kept_indices], [detections[0] for _, detections in tile_detections]


def detect_in_array(model: LoadedModel, pixels: np.ndarray, scale: float) -> tuple[Objects, list[Detection]]:
    """Call `TiledDetection.run_in_memory` on H x W x C normalised `pixels`, rescaled by `scale`."""
    size = pixels.shape[0], pixels.shape[1]
    return TiledDetection([model], [lambda window: pixels[window.slices]], size, scale, Options()).run_in_memory()


def detect_array_objects(model: LoadedModel, pixels: np.ndarray, scale: float) -> Objects:
    return detect_in_array(model, pixels, scale)[0]
