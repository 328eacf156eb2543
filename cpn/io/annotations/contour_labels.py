"""Rasterisation of ImageJ and QuPath contours into labels, aligned with the pixels that were annotated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from cpn.io.annotations import geojson, rois
from cpn.io.annotations.classes import ClassLookup, get_class_id, make_table_lookup
from cpn.io.annotations.contours import AnnotatedContour, ContourFile
from cpn.io.filenames import ROI_SUFFIXES
from cpn.io.images.raw import translate_read_errors
from cpn.io.images.stack import Image
from cpn.ops.polygons import Polygons
from cpn.ops.raster import AnnotatedShape, ShapeLimitError, rasterize_shapes
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window
from cpn.utils.errors import InputError, format_list

REGION_NAME, IGNORE_NAME = "region", "ignore"
#: Pixels by which a contour may extend past the image border without a warning.
_BORDER_TOLERANCE = 3


@dataclass(frozen=True)
class LabelCanvas:
    """The pixel grid onto which contours are rasterised."""

    size: tuple[int, int]
    #: The plane; None for an axis that is absent or projected.
    t: int | None = None
    z: int | None = None
    #: Full-resolution pixels per pixel, (y, x).
    level_factor: tuple[float, float] = (1.0, 1.0)
    #: The number of pages along (T, Z, C), which determines the meaning of ImageJ positions.
    page_counts: tuple[int, int, int] | None = None
    #: Whether this is the only plane that is read, so that the contours must be on it.
    is_only_plane: bool = False

    @classmethod
    def from_image(cls, image: Image, all_planes: bool = False) -> "LabelCanvas":
        """Create the canvas of `image`.

        `all_planes` means that every plane of the stack is read in turn, so this one may have no contours.
        """
        frames, depth = image.planes.get_length("T"), image.planes.get_length("Z")
        t, z = (image.t if frames > 1 else None), (image.z if depth > 1 else None)
        page_counts = frames, depth, 1 if image.is_rgb else image.channel_count
        return cls(image.size, t, z, image.calibration.level_factor, page_counts, is_only_plane=not all_planes)


def _resolve_position(contour: AnnotatedContour, canvas: LabelCanvas) -> AnnotatedContour:
    """Return `contour` with its ImageJ position converted to `t` and `z` indices."""
    if contour.position is None or contour.t is not None or contour.z is not None:
        return contour
    frames, depth, channels = canvas.page_counts or (1, 1, 1)
    index = contour.position // channels
    if frames > 1:
        return contour._replace(t=index // depth, z=index % depth)
    return contour._replace(t=index) if canvas.z is None and canvas.t is not None else contour._replace(z=index)


def _filter_by_plane(path: Path, contours: list[AnnotatedContour], canvas: LabelCanvas) -> list[AnnotatedContour]:
    """Return the contours on the plane of `canvas`. A contour without a plane index is on all planes, as in ImageJ."""
    selected = contours = [_resolve_position(contour, canvas) for contour in contours]
    for axis, length in zip("tz", canvas.page_counts or (None, None), strict=False):
        requested, indices = getattr(canvas, axis), sorted({getattr(contour, axis) for contour in contours} - {None})
        description = f"{axis} = {', '.join(map(str, indices[:8]))} (counted from 0)"
        if requested is None and len(indices) > 1:
            raise InputError(
                f"{path}: its shapes lie on several planes of a stack, {description}, but the image is read as one. "
                'Set "stack" to a plane index, or save one file per plane.'
            )
        if requested is not None and indices:
            if length is not None and indices[-1] >= length:
                raise InputError(
                    f"{path}: has a shape at {axis} = {indices[-1]}, but the image has {length} planes on that axis. "
                    "Check that both belong together."
                )
            selected = [contour for contour in selected if getattr(contour, axis) in (None, requested)]
            if canvas.is_only_plane and not selected:
                raise InputError(
                    f'{path}: its shapes were drawn at {description}, but plane {requested} is read. Set "stack" to '
                    "their plane."
                )
    return selected


def _has_no_plane_indices(contours: list[AnnotatedContour]) -> bool:
    return bool(contours) and all(
        contour.t is None and contour.z is None and contour.position is None for contour in contours
    )


def _assign_default_plane(
    file: ContourFile, polygons: list[AnnotatedContour], canvas: LabelCanvas
) -> list[AnnotatedContour]:
    """Assign contours without a plane index to the first plane, or reject them, so that they do not repeat."""
    frames, depth, _ = canvas.page_counts or (1, 1, 1)
    if canvas.is_only_plane or frames * depth == 1 or not _has_no_plane_indices(polygons):
        return polygons
    if file.size is None and file.path.suffix.lower() not in ROI_SUFFIXES:  # QuPath omits the index of the first plane
        return [contour._replace(t=0, z=0) for contour in polygons]
    raise InputError(f'{file.path}: names no plane of its stack. Set "stack" to the matching plane or projection.')


def _get_coordinate_divisor(file: ContourFile, canvas: LabelCanvas) -> np.ndarray:
    """Return the (x, y) divisor from file to canvas coordinates.

    File coordinates are at full resolution, unless cpn recorded a different image size in the file.
    """
    if file.size == canvas.size:
        return np.ones(2)
    if file.size is not None and not np.allclose(
        file.size, np.multiply(canvas.size, canvas.level_factor), atol=max(canvas.level_factor)
    ):
        raise InputError(
            f"{file.path}: was predicted on an image of {file.size[0]} x {file.size[1]}, but this one is read at "
            f'{canvas.size[0]} x {canvas.size[1]}. Set "level" as in that prediction, or check that both belong '
            "together."
        )
    return np.array(canvas.level_factor[::-1])


def map_to_canvas(file: ContourFile, polygons: list[AnnotatedContour], canvas: LabelCanvas) -> list[AnnotatedContour]:
    """Return the `polygons` of `file` that are on the plane of `canvas`, in canvas coordinates."""
    divisor = _get_coordinate_divisor(file, canvas)
    visible = _filter_by_plane(file.path, _assign_default_plane(file, polygons, canvas), canvas)
    if (divisor == 1).all():
        return visible
    return [contour._replace(rings=[ring / divisor for ring in contour.rings or ()]) for contour in visible]


def iter_plane_warnings(file: ContourFile, polygons: list[AnnotatedContour], canvas: LabelCanvas) -> Iterator[str]:
    if _has_no_plane_indices(polygons) and file.size is None and (canvas.t, canvas.z) != (None, None):
        if not canvas.is_only_plane and canvas.page_counts:
            yield 'names no plane, which in QuPath means the first. If it fits a projection, set "stack".'
        elif canvas.is_only_plane and (plane := canvas.t or canvas.z):
            yield f"names no plane, which in QuPath means the first. Its shapes are put on plane {plane}."
    if polygons and canvas.level_factor != (1, 1) and file.size is None and file.path.suffix.lower() in ROI_SUFFIXES:
        yield "its ROIs count as drawn at full resolution. If they were drawn on a level, save that as the image."


@lru_cache(maxsize=2)  # the same file is requested for each plane of a stack
def _read_cached(path: Path, _size: int, _mtime: int) -> ContourFile:
    return rois.read_rois(path) if path.suffix.lower() in ROI_SUFFIXES else geojson.read_geojson(path)


def read_contour_file(path: Path) -> ContourFile:
    with translate_read_errors(path):
        stat_result = path.stat()
    return _read_cached(path, stat_result.st_size, stat_result.st_mtime_ns)


def get_role(contour: AnnotatedContour, region_name: str = REGION_NAME) -> str:
    if contour.has_name(region_name):
        return "region"
    return "ignore" if contour.has_name(IGNORE_NAME) else "object"


def read_object_classes(path: Path, region_name: str = REGION_NAME) -> set[str]:
    """Return the class names of the objects in a contour file."""
    return {
        contour.class_name
        for contour in read_contour_file(path)
        if contour.rings and contour.class_name and get_role(contour, region_name) == "object"
    }


def _assign_ids(contours: list[AnnotatedContour]) -> list[AnnotatedContour]:
    """Assign an id to each contour.

    Contours without an id are numbered from 1. The parts of a 3D object, which cpn names by its id, get the same id.
    """
    ids: dict[object, int] = {}
    seen, numbered = set(), []
    for index, contour in enumerate(contours):
        part_key = contour.name, contour.t, contour.z, contour.position
        key = contour.name if contour.name.isdecimal() and part_key not in seen else index
        seen.add(part_key)
        numbered.append(contour._replace(label_id=contour.label_id or ids.setdefault(key, len(ids) + 1)))
    return numbered


def _iter_file_warnings(file: ContourFile, polygons: list[AnnotatedContour], canvas: LabelCanvas) -> Iterator[str]:
    if file.is_uncorrected:
        yield "is still exactly cpn's own prediction, and would count as truth. Correct it, or move it away."
    if skipped_count := len(file) - len(polygons):
        yield f"left out {skipped_count} points or lines, which have no area."
    yield from iter_plane_warnings(file, polygons, canvas)


class ContourLabels:
    """Labels that are rasterised per window, so that a slide needs only the memory of its contours."""

    def __init__(self, file: ContourFile, canvas: LabelCanvas, region_name: str = REGION_NAME) -> None:
        self.path, self.size, self.is_uncorrected = file.path, canvas.size, file.is_uncorrected
        polygons = _assign_ids([contour for contour in file if contour.rings])
        visible = map_to_canvas(file, polygons, canvas)
        unique: dict[object, tuple[AnnotatedContour, str]] = {}
        for contour in visible:
            role = get_role(contour, region_name)
            key = b"".join(ring.tobytes() for ring in contour.rings or ()), role, contour.class_name
            unique.setdefault(key, (contour, role))
        self._contours = [contour for contour, _ in unique.values()]
        self._roles = [role for _, role in unique.values()]
        self._polygons = Polygons([contour.rings or () for contour in self._contours])
        self._boxes = self._polygons.boxes
        self._cached_labels: np.ndarray | None = None
        self.nbytes = int(32 * self._polygons.point_counts.sum()) + 500 * len(unique)
        if unique and not ((self._boxes[:, 2:] > 0) & (self._boxes[:, :2] < self.size[::-1])).all(1).any():
            raise InputError(
                f"{self.path}: all its shapes lie outside the {self.size[0]} x {self.size[1]} image. Check that both "
                "belong together."
            )
        self._file_warnings = [
            *file.warnings,
            *(f"{self.path}: {text}" for text in _iter_file_warnings(file, polygons, canvas)),
        ]
        if duplicate_count := len(visible) - len(unique):
            self._file_warnings.append(
                f"{self.path}: {duplicate_count} shapes repeat another one exactly, and count once."
            )

    @contextmanager
    def _name_file_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ShapeLimitError as error:
            raise InputError(f"{self.path}: {error}") from None

    def iter_shapes(self, window: Window) -> Iterator[tuple[int, AnnotatedShape]]:
        """Yield the id and mask of each shape whose bounding box intersects `window`, in file order."""
        with self._name_file_in_errors():
            for index in np.flatnonzero(window.intersects(self._boxes)).tolist():
                mask = self._polygons.fill_mask(index, window)
                yield self._contours[index].label_id, AnnotatedShape(mask, role=self._roles[index])

    @cached_property
    def _painted_ids(self) -> np.ndarray:
        ids = [contour.label_id * (role != "ignore") for contour, role in zip(self._contours, self._roles, strict=True)]
        return np.array(ids, np.int32 if max(ids, default=0) < 2**31 else np.int64)

    def read_flat(self, window: Window) -> tuple[np.ndarray, bool]:
        """Return H x W ids with later shapes on top and 0 in ignored shapes, and whether any shapes overlap."""
        with self._name_file_in_errors():
            return self._polygons.paint_labels(self._painted_ids, window)

    def _rasterize(self, window: Window) -> np.ndarray:
        with self._name_file_in_errors():
            return rasterize_shapes(self.iter_shapes(window), window.size, "region" in self._roles)

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return H x W x layers int64 ids, with -1 for unannotated pixels. Small images are cached."""
        window = window or Window.from_size(self.size)
        if self.size[0] * self.size[1] > LARGE_IMAGE_PIXELS:
            return self._rasterize(window).astype(np.int64)
        if self._cached_labels is None:
            self._cached_labels = self._rasterize(Window.from_size(self.size))
            self.nbytes += self._cached_labels.nbytes
        return self._cached_labels[window.slices].astype(np.int64)

    @property
    def object_classes(self) -> dict[int, str]:
        """The class name of each object, keyed by id."""
        return {
            contour.label_id: contour.class_name
            for contour, role in zip(self._contours, self._roles, strict=True)
            if role == "object"
        }

    def make_class_lookup(self, class_names: Sequence[str] = ()) -> ClassLookup | None:
        object_classes = self.object_classes
        if not any(object_classes.values()):
            return None if object_classes else make_table_lookup(np.zeros(0, np.int64), np.zeros(0, np.int64))
        return make_table_lookup(
            np.array(list(object_classes)),
            np.array([get_class_id(class_name, class_names) for class_name in object_classes.values()]),
        )

    def _find_visible_shapes(self) -> np.ndarray:
        """Return the mask of the shapes that cover a pixel. For a large one, its box decides."""
        starts, ends = self._boxes[:, :2], self._boxes[:, 2:]
        is_visible = ((ends > 0.5) & (starts < np.subtract(self.size[::-1], 0.5))).all(1)
        small = np.flatnonzero(is_visible & ((ends - starts).max(1) <= 64) & (self._polygons.point_counts <= 4096))
        is_visible[small] = self._polygons.count_pixels(small, Window.from_size(self.size)) > 0
        return is_visible

    @cached_property
    def mismatch_warnings(self) -> list[str]:
        """Warnings that suggest that the shapes belong to another image."""
        height, width = self.size
        names = np.array([contour.name or f"number {i + 1}" for i, contour in enumerate(self._contours)], object)
        is_visible = self._find_visible_shapes()
        is_object = np.array([role == "object" for role in self._roles], bool)
        exceeds_border = (
            (self._boxes[:, :2] < -_BORDER_TOLERANCE)
            | (self._boxes[:, 2:] > (width + _BORDER_TOLERANCE, height + _BORDER_TOLERANCE))
        ).any(1)
        messages = []
        if not is_visible.all():
            messages.append(
                f"{(~is_visible).sum()} shapes lie outside the {height} x {width} image or cover no pixel, and are "
                f"left out. Check that both belong together:{format_list(names[~is_visible].tolist(), 5)}"
            )
        if clipped_count := (exceeds_border & is_visible & is_object).sum():
            messages.append(
                f"{clipped_count} shapes reach outside the {height} x {width} image, and are cut at its edge."
            )
        return messages

    @cached_property
    def warnings(self) -> list[str]:
        is_object, messages = np.array([role == "object" for role in self._roles], bool), list(self.mismatch_warnings)
        areas = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(1)[is_object]
        if len(areas) > 2 and areas.max() > 50 * np.median(areas):
            messages.append('one shape is far larger than the rest. If it marks what was annotated, name it "region".')
        return self._file_warnings + [f"{self.path}: {text}" for text in messages]


def open_contour_labels(path: Path, canvas: LabelCanvas, region_name: str | None = None) -> ContourLabels:
    """Open a contour file as labels.

    `region_name` is the name of the shapes that mark the annotated area. If it is set, the file must contain one.
    """
    file = read_contour_file(path)
    if region_name is not None and not any(contour.has_name(region_name) for contour in file):
        raise InputError(
            f'{path}: has no shape named "{region_name}". Draw one around the annotated area, or omit --region.'
        )
    return ContourLabels(file, canvas, region_name or REGION_NAME)
