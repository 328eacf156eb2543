"""User-supplied label images and contour files, read as one id per pixel for each plane of an image.

These provide the objects for `cpn measure`, and the parents and masks for all commands.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.annotations.contour_labels import ContourLabels, LabelCanvas, get_role, map_to_canvas, read_contour_file
from cpn.io.annotations.contours import AnnotatedContour, ContourFile
from cpn.io.annotations.labels import LabelStack, open_label_stack
from cpn.io.filenames import is_contour_file
from cpn.io.images.arrays import Array
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import Stack, open_stack
from cpn.ops.polygons import Polygons
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: Returns the read-only H x W ids of a window, with 0 as background.
IdReader = Callable[[Window], np.ndarray]
LabelPurpose = Literal["labels", "parents", "mask"]
#: Stitching compares this many planes at a time.
_CACHED_PLANES = 5
#: The default shape names of cpn and ImageJ.
_AUTOMATIC_NAME = re.compile(r"[0-9-]*")
#: An annotation whose box area exceeds that of the median QuPath detection by this factor is a search region.
_REGION_AREA_RATIO = 10
_OVERLAP_WARNING = "some objects overlap. Each shared pixel is measured for only one of them."


@dataclass(frozen=True)
class NamedRegions:
    """Named annotations that apply to all planes."""

    contour_labels: ContourLabels
    #: Keyed by shape id.
    names: dict[int, str]


@dataclass
class SuppliedLabels:
    """User-supplied labels, parents or a mask for the planes of one stack."""

    path: Path
    size: tuple[int, int]
    #: Labels that lack an axis apply to all planes along it.
    frames: int
    depth: int
    #: Called with (t, z).
    open_plane: Callable[[int, int], IdReader]
    #: Whether even a large plane is read in full.
    read_whole_planes: bool = False
    #: For contours: the class name of each id in the planes (t, z) that were read, and the ids generated for shapes
    #: without a numeric name.
    object_classes: dict[tuple[int, int], dict[int, str]] = field(default_factory=dict)
    generated_ids: frozenset[int] = frozenset()
    regions: NamedRegions | None = None
    #: The category of each warning, keyed by its text. Reading planes can add entries.
    warning_kinds: dict[str, WarningCode] = field(default_factory=dict)
    #: Whether neither the format nor `split_labels` states that each id is one object.
    may_share_ids: bool = False

    def __post_init__(self) -> None:
        self._get_plane_reader = lru_cache(_CACHED_PLANES)(self._load_plane)

    @property
    def warnings(self) -> list[ImageWarning]:
        return [code.create_warning(filename=self.path.name, detail=text) for text, code in self.warning_kinds.items()]

    def _load_plane(self, t: int, z: int) -> IdReader:
        read = self.open_plane(t, z)
        if self.size[0] * self.size[1] > LARGE_IMAGE_PIXELS and not self.read_whole_planes:
            return read
        plane = read(Window.from_size(self.size))
        return lambda window: plane[window.slices]

    def read(self, window: Window, t: int = 0, z: int = 0) -> np.ndarray:
        """Return the H x W ids of `window` in the plane (`t`, `z`)."""
        return self._get_plane_reader(min(t, self.frames - 1), min(z, self.depth - 1))(window)

    def get_object_classes(self, t: int, z: int) -> dict[int, str]:
        return self.object_classes.get((min(t, self.frames - 1), min(z, self.depth - 1)), {})


def _iter_candidate_stacks(
    source: Path | Array, stack: Stack, read_options: ReadOptions, is_stacked: bool
) -> Iterator[LabelStack]:
    """Yield each possible interpretation of the labels.

    Labels may cover only the selected planes and level, or all planes and levels of the image file.
    """
    t, z, all_planes = stack.planes.t, stack.planes.z, stack.planes.unselected or stack.planes
    full_stack = Stack(all_planes).select_planes(
        *(None if isinstance(selection, int) else selection for selection in (t, z))
    )
    for level in dict.fromkeys((0, read_options.level)):
        label_options = ReadOptions(split_labels=read_options.split_labels, level=level)
        if isinstance(t, int) or isinstance(z, int):
            try:
                labels = open_label_stack(source, label_options, reference=full_stack)
            except InputError:  # the next attempt reports the error
                pass
            else:
                if (labels.frames, labels.depth) == (full_stack.frames, full_stack.depth):
                    yield labels.select_planes(stack.t, stack.z)
        yield open_label_stack(source, label_options, reference=stack if is_stacked else None)


def _open_label_image(
    source: Path | Array, stack: Stack, read_options: ReadOptions, is_stacked: bool, purpose: LabelPurpose
) -> SuppliedLabels:
    shapes, warning_kinds = [], {}
    for labels in _iter_candidate_stacks(source, stack, read_options, is_stacked):
        if labels.size == stack.size and labels.frames in (1, stack.frames) and labels.depth in (1, stack.depth):
            break
        shapes.append((labels.frames, labels.depth, *labels.size))
    else:
        raise InputError(
            f"{labels.path}: the (T, Z, height, width) of these {purpose} is {shapes[0]}, but that of {stack.path} is "
            f"{(stack.frames, stack.depth, *stack.size)}. Check that both belong together, and use the same "
            f"--level, --z and --t as for creating the {purpose}."
        )

    def open_plane(t: int, z: int) -> IdReader:
        plane = labels.get_plane(t, z)

        def read(window: Window) -> np.ndarray:
            layers = plane.read(window, np.int32)
            if layers.min(initial=0) < 0:
                layers = layers.clip(0)
            if layers.shape[2] == 1:
                return layers[..., 0]
            ids = np.concatenate([np.unique(layer[layer > 0]) for layer in np.moveaxis(layers, 2, 0)])
            if len(np.unique(ids)) < len(ids):
                raise InputError(
                    f"{labels.path}: has the same ids in several of its {layers.shape[2]} layers. Save one id for each "
                    "object. If the layers are the planes of a stack, select the image's stack with --z or --t."
                )
            if (np.count_nonzero(layers, axis=2) > 1).any():
                warning_kinds[_OVERLAP_WARNING] = WarningCode.OVERLAPPING_LABELS
            return layers.max(2)

        return read

    split = bool(read_options.split_labels)  # component ids depend on the window
    return SuppliedLabels(
        labels.path,
        stack.size,
        labels.frames,
        labels.depth,
        open_plane,
        split,
        warning_kinds=warning_kinds,
        may_share_ids=read_options.split_labels is None and not labels.planes.raw.has_instance_ids,
    )


def _parse_id(name: str) -> int:
    """Return the id that `name` states, or 0. The limit leaves room in int64 for the generated ids."""
    return int(name) if re.fullmatch("[0-9]{1,19}", name) and int(name) < 2**63 - 2**32 else 0


def _assign_ids_from_names(contours: list[AnnotatedContour]) -> tuple[list[AnnotatedContour], frozenset[int]]:
    """Assign ids to `contours`. Return the contours and the set of generated ids.

    A contour with a numeric name gets that id, once per plane. All others get generated ids.
    """
    requested_ids = [_parse_id(contour.name) for contour in contours]
    first_generated_id = next_id = max(requested_ids, default=0) + 1
    numbered, seen = [], set()
    for contour, shape_id in zip(contours, requested_ids, strict=True):
        part_key = shape_id, contour.t, contour.z, contour.position
        if not shape_id or part_key in seen:
            shape_id, next_id = next_id, next_id + 1
        seen.add(part_key)
        numbered.append(contour._replace(label_id=shape_id))
    return numbered, frozenset(range(first_generated_id, next_id))


def _compute_box_areas(contours: list[AnnotatedContour]) -> np.ndarray:
    boxes = Polygons([contour.rings or () for contour in contours]).boxes
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _select_shapes(purpose: LabelPurpose, file: ContourFile) -> list[AnnotatedContour]:
    """Select the shapes for `purpose`. Objects exclude region and ignore shapes, and masks exclude detections."""
    if purpose == "labels" or (purpose == "parents" and (file.hashes or file.size)):
        objects = [contour for contour in file if contour.rings and get_role(contour) == "object"]
        if len({contour.is_detection for contour in objects}) < 2:
            return objects
        areas, is_detection = _compute_box_areas(objects), np.array([contour.is_detection for contour in objects])
        return list(compress(objects, is_detection | (areas <= _REGION_AREA_RATIO * np.median(areas[is_detection]))))
    polygons = [contour for contour in file if contour.rings]
    return (
        ([contour for contour in polygons if not contour.is_detection] or polygons) if purpose == "mask" else polygons
    )


def _sort_for_drawing(contours: list[AnnotatedContour]) -> list[AnnotatedContour]:
    """Return `contours` in the order that draws small shapes over large ones, and ignored shapes last."""
    is_ignored = np.array([get_role(contour) == "ignore" for contour in contours], bool)
    return [contours[index] for index in np.lexsort((-_compute_box_areas(contours), is_ignored))]


def _get_region_name(contour: AnnotatedContour) -> str:
    return contour.class_name if _AUTOMATIC_NAME.fullmatch(contour.name) else contour.name


def _open_contour_file(path: Path, stack: Stack, is_stacked: bool, purpose: LabelPurpose) -> SuppliedLabels:
    file, object_classes, warning_kinds = read_contour_file(path), {}, {}
    shapes, generated_ids = _assign_ids_from_names(_select_shapes(purpose, file))
    if purpose == "mask" and all(get_role(shape) == "ignore" for shape in shapes):
        raise InputError(f"{path}: contains no area to use as a mask. Draw one, and export the annotations again.")
    if purpose == "labels" and (skipped_count := len(file) - len(shapes)):
        skipped_types = (
            'points, lines, annotations far larger than the detections, or shapes named "region" or "ignore"'
        )
        warning_kinds[f"left out {skipped_count} {skipped_types}."] = WarningCode.OUTLINES
    by_plane = defaultdict(list)
    for shape in shapes:
        by_plane[shape.t, shape.z, shape.position].append(shape)
    groups = list(by_plane.values())
    # Annotations are drawn on the displayed plane but apply to all planes. An object applies only to its plane.
    applies_to_all_planes = set(by_plane) <= {(None, None, None)} or (
        purpose != "labels" and len(by_plane) == 1 and not file.size
    )
    is_2d = purpose == "mask" or (applies_to_all_planes and bool(shapes) and (is_stacked or purpose != "labels"))

    def get_plane_labels(t: int, z: int, selected: list[AnnotatedContour] = shapes) -> ContourLabels:
        canvas = LabelCanvas(stack.size, level_factor=stack.calibration.level_factor)
        if not is_2d:
            canvas = LabelCanvas.from_image(stack.get_plane(t, z), all_planes=is_stacked)
        if is_stacked and not is_2d:  # test one shape per plane, so the cost does not grow with all shapes of a movie
            representatives = [group[0]._replace(label_id=index) for index, group in enumerate(groups)]
            selected = [
                shape
                for representative in map_to_canvas(file, representatives, canvas)
                for shape in groups[representative.label_id]
            ]
        return ContourLabels(replace(file, contours=_sort_for_drawing(selected), hashes=frozenset()), canvas)

    def open_plane(t: int, z: int) -> IdReader:
        contour_labels = get_plane_labels(t, z)
        if purpose == "labels":
            object_classes[t, z] = contour_labels.object_classes
            warning_kinds.update(
                {text.removeprefix(f"{path}: "): WarningCode.OUTLINES for text in contour_labels.warnings}
            )

        def read(window: Window) -> np.ndarray:
            labels, has_overlap = contour_labels.read_flat(window)
            if has_overlap and purpose == "labels":
                warning_kinds[_OVERLAP_WARNING] = WarningCode.OVERLAPPING_LABELS
            return labels

        return read

    if purpose != "labels":
        warning_kinds |= dict.fromkeys(get_plane_labels(0, 0).mismatch_warnings, WarningCode.OUTLINES)
    annotations = [shape for shape in shapes if purpose == "mask" or not shape.is_detection]
    names, regions = {shape.label_id: _get_region_name(shape) for shape in annotations}, None
    if purpose == "mask" or (purpose == "parents" and is_2d and any(names.values()) and not (file.hashes or file.size)):
        region_names = {shape_id: name or f"Region {shape_id}" for shape_id, name in names.items()}
        regions = NamedRegions(get_plane_labels(0, 0, annotations), region_names)
    frames, depth = (1, 1) if is_2d else (stack.frames, stack.depth)
    return SuppliedLabels(
        path, stack.size, frames, depth, open_plane, False, object_classes, generated_ids, regions, warning_kinds
    )


def open_supplied_labels(
    source: Path | Array, stack: Stack, read_options: ReadOptions, is_stacked: bool, purpose: LabelPurpose
) -> SuppliedLabels:
    """Open labels or contours for the planes of `stack`. `is_stacked` means that it keeps T or Z, even of length 1."""
    if isinstance(source, Path) and is_contour_file(source):
        return _open_contour_file(source, stack, is_stacked, purpose)
    return _open_label_image(source, stack, read_options, is_stacked, purpose)


def open_per_file_labels(
    files: Sequence[Path], image: FieldOfView, stack: Stack, read_options: ReadOptions, axes: str
) -> SuppliedLabels:
    """Open the labels of an image that a pattern joins from one file per frame or plane, with one label file each.

    `axes` are the axes of the image if its files do not name any.
    """
    assert image.join is not None
    (_, depth, channels), joined_axes = image.join.shape, image.join.axes
    t_selection, z_selection = stack.planes.t, stack.planes.z
    if any(
        axis in joined_axes and isinstance(selection, str)
        for axis, selection in (("T", t_selection), ("Z", z_selection))
    ):
        raise InputError(
            f"{files[0].parent}: has labels for each plane of {stack.path}, and ids cannot be projected. Use "
            "--z stitch or each, or supply one label file for the projection."
        )
    object_classes, warning_kinds = {}, {}

    @lru_cache(_CACHED_PLANES)
    def open_part(index: int) -> SuppliedLabels:
        part_field = replace(image, path=image.files[index * channels], join=None)
        part = open_stack(
            part_field, read_options, default_axes="".join(axis for axis in axes if axis not in joined_axes)
        )
        part = part.select_planes(
            None if "T" in joined_axes else t_selection, None if "Z" in joined_axes else z_selection
        )
        return open_supplied_labels(files[index], part, read_options, part.frames * part.depth > 1, "labels")

    def open_plane(t: int, z: int) -> IdReader:
        t_file = t + int(t_selection or 0) if "T" in joined_axes else 0
        z_file = z + int(z_selection or 0) if "Z" in joined_axes else 0
        part = open_part(t_file * depth + z_file)
        local_index = 0 if "T" in joined_axes else t, 0 if "Z" in joined_axes else z

        def read(window: Window) -> np.ndarray:
            ids = part.read(window, *local_index)
            object_classes[t, z] = part.get_object_classes(*local_index)
            warning_kinds.update({f"{part.path.name}: {text}": kind for text, kind in part.warning_kinds.items()})
            return ids

        return read

    frames = stack.frames if "T" in joined_axes else open_part(0).frames
    plane_count = stack.depth if "Z" in joined_axes else open_part(0).depth
    return SuppliedLabels(
        files[0].parent,
        stack.size,
        frames,
        plane_count,
        open_plane,
        object_classes=object_classes,
        warning_kinds=warning_kinds,
        may_share_ids=open_part(0).may_share_ids,
    )
