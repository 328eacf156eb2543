"""Conversion of a stack and its existing labels to a `Result`. Pixels are preserved, and ids where possible."""

import math
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from cpn.distributed.context import Context
from cpn.io.annotations.classes import get_class_id, merge_class_names, sort_class_names
from cpn.io.annotations.supplied_labels import SuppliedLabels
from cpn.io.images.stack import Stack
from cpn.measurement.label_objects import LabelPlane, has_3d_ids
from cpn.measurement.object_store import ArraySpool, ResultPlane, count_blocks
from cpn.measurement.objects import SearchMask, SearchRegion
from cpn.measurement.options import Options
from cpn.measurement.regions import get_in_region_mask
from cpn.measurement.result import Result
from cpn.measurement.shared_ids import separate_shared_ids
from cpn.ops.windows import Window
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: Maximum ratio of total box area to image area. Real labels stay below it, and a grey-value image exceeds it.
_MAX_BOX_COVERAGE = 15


def _check_axes(labels: SuppliedLabels, stack: Stack, options: Options) -> list[ImageWarning]:
    """Check that `labels` match the axes of `stack`.

    Labels without an axis apply to every plane along it, which suits stationary cells but rules out stitching and
    tracking.
    """
    warnings = []
    for axis, mode, label_length, stack_length in (
        ("t", options.t, labels.frames, stack.frames),
        ("z", options.z, labels.depth, stack.depth),
    ):
        if label_length != stack_length and mode != "each":
            raise InputError(
                f"{labels.path}: has labels for one plane, but {stack.path} has {stack_length} along {axis.upper()}. "
                f"Pass labels for each plane. To measure the same objects in all of them, use --{axis} each."
            )
        if label_length != stack_length:
            warnings.append(
                WarningCode.SAME_LABELS.create_warning(filename=labels.path.name, count=stack_length, axis=axis.upper())
            )
    return warnings


def _check_objects(plane: LabelPlane, labels: SuppliedLabels, options: Options) -> None:
    """Reject an intensity image passed as labels, and warn about a background with a non-zero id."""
    boxes, pixel_count = plane.objects.boxes.astype(np.float64), math.prod(plane.size)
    box_areas = (boxes[:, 2:] - boxes[:, :2] + 1).prod(1)
    if box_areas.sum() > _MAX_BOX_COVERAGE * pixel_count and options.split_labels is None:
        raise InputError(
            f"{labels.path}: looks like an image, not like labels: each of its {len(plane)} values is scattered all "
            'over it. Pass a label image, or set "split_labels": false if the ids are correct.'
        )
    for object_id in plane.ids[(box_areas == pixel_count) & (2 * plane.areas > pixel_count)].tolist():
        message = f"the object {object_id} fills most of the image. If that is the background, set it to 0."
        labels.warning_kinds[message] = WarningCode.BACKGROUND_AS_OBJECT


def _stitch_planes(frame: list[LabelPlane], stack: Stack) -> list[LabelPlane]:
    """Return the planes with one id per 3D object. No contour is removed or added."""
    # This imports much of SciPy, which a single plane does not need.
    from cpn.measurement.stitching import extract_sections, stitch_sections

    object_ids = stitch_sections(extract_sections(frame, stack), keep_fragments=True)
    by_plane = np.split(object_ids, np.cumsum([len(plane) for plane in frame[:-1]]))
    return [plane.with_ids(ids) for plane, ids in zip(frame, by_plane, strict=True)]


def _filter_by_volume(frame: list[LabelPlane], min_volume: float) -> list[LabelPlane]:
    ids, inverse = np.unique(np.concatenate([plane.ids for plane in frame]), return_inverse=True)
    kept_ids = ids[np.bincount(inverse, np.concatenate([plane.areas for plane in frame])) >= min_volume]
    return [plane.with_ids(plane.ids * np.isin(plane.ids, kept_ids)) for plane in frame]


def _index_classes(labels: SuppliedLabels) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names of the annotations, and the id of each class. ImageJ groups have ids but no names."""
    class_names = {
        class_name for plane_classes in labels.object_classes.values() for class_name in plane_classes.values()
    }
    if all(get_class_id(class_name) or not class_name for class_name in class_names):
        return (), {class_name: get_class_id(class_name) or 1 for class_name in class_names}
    names = merge_class_names((), sort_class_names(class_name or "Unclassified" for class_name in class_names))
    return names, {class_name: names.index(class_name or "Unclassified") + 1 for class_name in class_names}


def _assign_classes(plane: LabelPlane, class_names: dict[int, str], id_by_class_name: dict[str, int]) -> LabelPlane:
    if not class_names:
        return plane
    original_ids = dict(zip(plane.mapped_ids.tolist(), plane.stored_ids.tolist(), strict=True))
    class_ids = np.array(
        [id_by_class_name[class_names[original_ids[object_id]]] for object_id in plane.ids.tolist()], np.int32
    )
    return replace(plane, objects=replace(plane.objects, classes=class_ids))


def measure_labels(
    stack: Stack, labels: SuppliedLabels, options: Options, context: Context, mask: SearchMask | None = None
) -> Result:
    """Create a result from `labels`, without the objects outside the mask, the region or the size limits.

    With `z="stitch"`, 3D labels are kept, and per-plane labels are stitched.
    """
    options, labels = options.convert_to_pixels(stack), separate_shared_ids(labels)
    warnings, region = _check_axes(labels, stack, options), SearchRegion(stack, options.region, mask)
    label_planes, object_ids, object_count, was_stitched = {}, [], 0, False
    spool, done_counts, block_count = ArraySpool(context.scratch_directory), count(), count_blocks(stack)

    def read_block(t: int, z: int, window: Window) -> np.ndarray:
        context.raise_if_stopped()
        ids = labels.read(window, t, z)
        context.report_progress(next(done_counts), block_count)
        return ids

    context.report_progress(next(done_counts), block_count)
    for t in range(stack.frames):
        frame = []
        for z in range(stack.depth):
            plane = LabelPlane.from_blocks(partial(read_block, t, z), stack.size, spool)
            is_within_limits = (plane.areas >= options.min_area) & (plane.areas <= (options.max_area or np.inf))
            frame.append(plane.with_ids(plane.ids * (is_within_limits & get_in_region_mask(plane, region))))
            _check_objects(frame[-1], labels, options)
        if options.z == "stitch" and stack.depth > 1 and any(map(len, frame)) and not has_3d_ids(frame):
            frame, was_stitched = _stitch_planes(frame, stack), True
        if options.min_volume:
            frame = _filter_by_volume(frame, options.min_volume)
        for z_indices in [range(stack.depth)] if options.z == "stitch" else np.ndindex(stack.depth):
            ids = np.unique(np.concatenate([frame[z].ids for z in z_indices]))
            for z in z_indices:
                label_planes[t, z] = frame[z], object_count + np.searchsorted(ids, frame[z].ids)
            object_ids.append(ids)
            object_count += len(ids)
    class_names, id_by_class_name = _index_classes(labels)
    planes = {
        (t, z): ResultPlane(t, z, _assign_classes(plane, labels.get_object_classes(t, z), id_by_class_name), rows)
        for (t, z), (plane, rows) in label_planes.items()
    }
    all_ids = np.concatenate(object_ids)
    if was_stitched:
        warnings.append(
            WarningCode.NEW_IDS.create_warning(cause="were numbered plane by plane, and are stitched in 3D now")
        )
    elif options.z == "stitch" and stack.depth > 1 and labels.generated_ids:
        message = (
            f"{len(labels.generated_ids)} shapes are not named by an id, so each is a separate "
            "3D object. Name all shapes of one object with the same id."
        )
        warnings.append(WarningCode.OUTLINES.create_warning(filename=labels.path.name, detail=message))
    warnings += labels.warnings
    result = Result(
        stack,
        planes,
        all_ids,
        options,
        class_names,
        warnings=warnings,
        region_of_interest=region,
        threads=context.threads,
        context=context,
    )
    result.resources.callback(spool.close)
    return result
