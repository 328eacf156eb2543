"""Storage of the objects of a plane or a stack. Large data is spooled to disk, so that a slide fits in memory."""

import itertools
import math
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from cpn.distributed.context import Context, map_in_threads
from cpn.io.images.stack import Stack
from cpn.measurement.objects import Objects, pad_contours, remove_duplicates
from cpn.ops.jit import jit
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window, iter_blocks

#: Side length of the blocks in which a large plane is rendered and measured.
BLOCK_SIZE = 2048
#: An `ArraySpool` and a `PlaneSpool` move to a temporary file above these sizes.
MAX_MEMORY_BYTES, _MAX_SPOOL_MEMORY_BYTES = 2**26, 2**24
#: Size of a float32 (x, y) point.
_BYTES_PER_POINT = 8


@jit
def _count_pixels(labels: np.ndarray, counts: np.ndarray) -> None:
    for row in labels:
        for label in row:
            if label:
                counts[label - 1] += 1


@jit
def _look_up_ids(local_ids: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> None:
    """Set the flat `labels` to `ids[local_ids]`, which NumPy would convert to 64 bits first."""
    for i in range(len(labels)):
        labels[i] = ids[np.uint32(local_ids[i])]


class ArraySpool:
    """An append-only store of arrays that moves to a temporary file in `scratch` when it is large. Thread-safe."""

    def __init__(self, scratch: Path | None = None) -> None:
        directory = None if scratch is None else str(scratch)
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=directory)  # noqa: SIM115
        self._lock = threading.Lock()
        #: Also runs when the spool is garbage-collected.
        self.close = weakref.finalize(self, self._file.close)

    def append_array(self, array: np.ndarray) -> int:
        """Store `array`, and return its byte offset."""
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(array.tobytes())
            return offset

    def read_array(self, offset: int, byte_count: int, dtype: np.dtype | type) -> np.ndarray:
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(byte_count), dtype)


class PlaneLabels(Protocol):
    """The objects of a plane, as measurement and the writers read them. Reads are thread-safe.

    `ObjectStore` implements this protocol for predictions, and `LabelPlane` for a user's label image.
    """

    size: tuple[int, int]
    #: Points per contour.
    samples: int
    #: Only the boxes, scores, classes, uncertainty and weights are read. A box contains all pixels of its object.
    objects: Objects

    def __len__(self) -> int: ...

    @property
    def areas(self) -> np.ndarray:
        """The pixel count of each object in the label image."""

    def read_labels(self, window: Window) -> np.ndarray:
        """Return H x W int32 labels in which object i has the id i + 1, and 0 is the background."""

    def read_contours(self, indices: np.ndarray) -> np.ndarray:
        """Return the N x `samples` x (x, y) contours for ascending `indices`."""

    def iter_score_maps(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each window for which the foreground probability is stored, with that probability."""


class ObjectStore:
    """The `PlaneLabels` implementation for network output. Call `add` for each tile, then `suppress_duplicates`."""

    def __init__(self, size: tuple[int, int], samples: int, scratch: Path | None = None) -> None:
        self.size = size
        #: Points per contour as `read_contours` returns them: the maximum over all objects.
        self.samples = samples
        #: The objects without their contours, which `read_contours` loads.
        self.objects = Objects.create_empty(0)
        self._areas: np.ndarray | None = None
        self._parts = [self.objects]
        self._spool = ArraySpool(scratch)
        #: Per tile and object: the byte offset of the contour in the spool, and its number of points.
        self._offset_parts, self._length_parts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        self._cached_labels: np.ndarray | None = None
        self._score_map_offsets: list[tuple[Window, int]] = []

    def __len__(self) -> int:
        return len(self.objects)

    def close(self) -> None:
        self._spool.close()

    def add(self, objects: Objects, core: Window | None = None, score_map: np.ndarray | None = None) -> None:
        point_count = objects.contours.shape[1]
        self.samples = max(self.samples, point_count)
        offset = self._spool.append_array(objects.contours.astype(np.float32, copy=False))
        self._offset_parts.append(offset + _BYTES_PER_POINT * point_count * np.arange(len(objects)))
        self._length_parts.append(np.full(len(objects), point_count))
        self._parts.append(replace(objects, contours=np.zeros((len(objects), 0, 2), np.float32)))
        if core is not None and score_map is not None:
            self._score_map_offsets.append((core, self._spool.append_array(score_map.astype(np.float16))))

    def suppress_duplicates(self, threshold: float, decoded: bool = False) -> None:
        """Remove the duplicates of objects that were detected in two tiles."""
        counts = [len(part) for part in self._parts]
        self.objects, self._parts = Objects.concatenate(self._parts), []
        self._offsets, self._lengths = np.concatenate(self._offset_parts), np.concatenate(self._length_parts)
        self.keep_objects(np.sort(remove_duplicates(self.objects, counts, threshold, decoded, self.read_contours)))

    def _compute_areas(self, context: Context) -> np.ndarray:
        areas, communicator = np.zeros(len(self), np.int64), context.communicator
        windows = [window for window in iter_blocks(self.size, BLOCK_SIZE) if len(self.query_window(window))]
        local_windows = windows[communicator.rank :: communicator.size]
        with communicator.synchronize_errors():
            for labels in map_in_threads(self.read_labels, local_windows, context.threads):
                context.raise_if_stopped()
                _count_pixels(labels, areas)
        communicator.start_all_reduce(areas)()
        return areas

    @property
    def areas(self) -> np.ndarray:
        if self._areas is None:
            self._areas = self._compute_areas(Context())
        return self._areas

    def filter_by_area(self, min_area: float, max_area: float | None, context: Context | None = None) -> None:
        """Remove objects outside the area limits and fully occluded ones, so that every id has pixels. A collective."""
        while True:
            areas = self._compute_areas(context or Context())
            keep = (areas >= max(min_area, 1)) & (areas <= (max_area or np.inf))
            if not keep.all():
                self.keep_objects(np.flatnonzero(keep))
            if not areas[~keep].any():  # otherwise the removed objects may have occluded others, whose areas now grow
                self._areas = areas[keep]
                return

    def keep_objects(self, indices: np.ndarray) -> None:
        self.objects = self.objects[indices]
        self._offsets = self._offsets[indices]
        self._lengths = self._lengths[indices]
        self._cached_labels = self._areas = None
        boxes = self.objects.boxes
        self._order_by_top = np.argsort(boxes[:, 1], kind="stable")
        self._sorted_boxes = boxes[self._order_by_top]
        self._tops = self._sorted_boxes[:, 1].astype(np.float64)
        self._max_height = float((boxes[:, 3] - boxes[:, 1]).max(initial=0))

    def _iter_contour_runs(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the contours for ascending `indices`, in runs that are contiguous in the spool and equal in length."""
        offsets, lengths = self._offsets[indices], self._lengths[indices]
        breaks = np.flatnonzero((np.diff(offsets) != _BYTES_PER_POINT * lengths[:-1]) | (np.diff(lengths) != 0)) + 1
        for start, end in itertools.pairwise([0, *breaks.tolist(), len(indices)] if len(indices) else []):
            length = int(lengths[start])
            byte_count = (end - start) * length * _BYTES_PER_POINT
            yield self._spool.read_array(int(offsets[start]), byte_count, np.float32).reshape(-1, length, 2)

    def read_contours(self, indices: np.ndarray) -> np.ndarray:
        """Return the N x `samples` x 2 contours for ascending `indices`."""
        parts = [pad_contours(run, self.samples) for run in self._iter_contour_runs(indices)]
        return np.concatenate(parts) if parts else np.zeros((0, self.samples, 2), np.float32)

    def iter_score_maps(self) -> Iterator[tuple[Window, np.ndarray]]:
        for core, offset in self._score_map_offsets:
            yield core, self._spool.read_array(offset, 2 * math.prod(core.size), np.float16).reshape(core.size)

    def query_window(self, window: Window) -> np.ndarray:
        """Return the ascending indices of the objects that may overlap `window`."""
        start, stop = np.searchsorted(self._tops, [window.top - self._max_height - 2, window.bottom + 1])
        return np.sort(self._order_by_top[start:stop][window.intersects(self._sorted_boxes[start:stop])])

    def load_objects(self, window: Window | None = None) -> Objects:
        """Return the objects that may overlap `window`, or all, with their contours."""
        indices = np.arange(len(self)) if window is None else self.query_window(window)
        return replace(self.objects[indices], contours=self.read_contours(indices))

    def _render_labels(self, window: Window) -> np.ndarray:
        indices = self.query_window(window)
        order = np.argsort(-self.objects.weights[indices], kind="stable")
        return rasterize_contours(self.read_contours(indices)[order], indices[order] + 1, window)

    def read_labels(self, window: Window) -> np.ndarray:
        """Return 2D int32 labels, 0 outside the image. Where objects overlap, the one with the higher weight is
        on top.
        """
        padded = Window.from_size(self.size).expand(1)
        relative_window = window.relative_to(padded)
        if self.size[0] * self.size[1] > LARGE_IMAGE_PIXELS or relative_window != relative_window.clip(padded.size):
            return self._render_labels(window)
        if self._cached_labels is None:  # a small plane is rendered once, for measurement and all output formats
            self._cached_labels = self._render_labels(padded)
        return self._cached_labels[relative_window.slices].copy()


class ResultPlane(NamedTuple):
    """The objects in one plane of a result."""

    t: int
    z: int
    plane_labels: PlaneLabels
    #: The ascending table row of each object in `plane_labels`. A 3D object has at most one contour per plane.
    rows: np.ndarray

    def read_labels(self, window: Window, ids: np.ndarray) -> np.ndarray:
        """Return H x W labels, in which the object of row i has the id `ids[i]`."""
        return self.map_ids(self.plane_labels.read_labels(window), ids)

    def map_ids(self, local_ids: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Convert labels with the ids of `plane_labels` to labels in which the object of row i has the id `ids[i]`."""
        if len(self.rows) == len(ids) and np.array_equal(ids, np.arange(1, len(ids) + 1)):
            return local_ids  # avoids the lookup for a slide
        plane_ids = np.append(0, ids[self.rows])
        labels = np.empty(local_ids.shape, np.int32 if plane_ids.max() < 2**31 else np.int64)
        _look_up_ids(local_ids.ravel(), plane_ids, labels.ravel())
        return labels

    def load_objects(self) -> Objects:
        """Load the objects, including their contours, into memory."""
        return replace(self.plane_labels.objects, contours=self.plane_labels.read_contours(np.arange(len(self.rows))))


class LabelledPlanes(Protocol):
    """The planes of a result, indexed by (t, z). A dict satisfies this protocol."""

    def __getitem__(self, plane_index: tuple[int, int], /) -> ResultPlane: ...


class PlaneObjects(NamedTuple):
    """The data of a `ResultPlane` that a spool stores."""

    objects: Objects
    rows: np.ndarray


class PlaneSpool:
    """A temporary file of objects, indexed by (t, z). Assigning a plane again replaces it. Not thread-safe."""

    def __init__(self, scratch: Path | None) -> None:
        directory = None if scratch is None else str(scratch)
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES, dir=directory)  # noqa: SIM115
        self._offsets: dict[tuple[int, int], int] = {}

    def __setitem__(self, plane: tuple[int, int], content: PlaneObjects) -> None:
        self._offsets[plane] = self._file.seek(0, 2)
        pickle.dump(content, self._file)

    def __getitem__(self, plane: tuple[int, int]) -> PlaneObjects:
        self._file.seek(self._offsets[plane])
        return pickle.load(self._file)

    def read_object_lengths(self) -> np.ndarray:
        """Return the longer box side of every contour."""
        return np.concatenate([np.zeros(0), *(self[plane].objects.lengths for plane in self._offsets)])

    def close(self) -> None:
        self._file.close()


class SpooledPlanes:
    """The `LabelledPlanes` of a filled spool. The last plane is cached, since writers read many of its windows."""

    def __init__(self, spool: PlaneSpool, size: tuple[int, int]) -> None:
        self._spool, self._size = spool, size
        self._cached_plane: ResultPlane | None = None

    def __getitem__(self, plane_index: tuple[int, int], /) -> ResultPlane:
        if self._cached_plane is None or (self._cached_plane.t, self._cached_plane.z) != plane_index:
            objects, rows = self._spool[plane_index]
            self._cached_plane = ResultPlane(*plane_index, create_object_store(objects, self._size), rows)
        return self._cached_plane


def create_object_store(objects: Objects, size: tuple[int, int]) -> ObjectStore:
    """Return a store with all `objects` in their original order, ready for rendering and measurement."""
    store = ObjectStore(size, objects.contours.shape[1])
    store.add(objects)
    store.suppress_duplicates(np.inf)
    return store


def count_blocks(stack: Stack) -> int:
    """Return the number of blocks in all planes of `stack`, which are the progress steps of reading or measuring it."""
    return stack.frames * stack.depth * math.prod(math.ceil(length / BLOCK_SIZE) for length in stack.size)


def get_z_step_in_pixels(stack: Stack) -> float | None:
    """Return the plane spacing in pixels, or None if the z step or the pixel size is unknown."""
    if stack.calibration.z_step is None or stack.pixel_size is None:
        return None
    return stack.calibration.z_step / math.sqrt(math.prod(stack.pixel_size))
