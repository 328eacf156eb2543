"""Stitching of the 2D contours of a z-stack into 3D objects, each with exactly one contour in each of its planes."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cpn.io.images.stack import Stack
from cpn.measurement.object_store import (
    BLOCK_SIZE,
    PlaneLabels,
    PlaneObjects,
    PlaneSpool,
    create_object_store,
    get_z_step_in_pixels,
)
from cpn.measurement.objects import Objects
from cpn.ops.boxes import compute_bounding_boxes, compute_box_centres, get_enclosing_window
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import iter_blocks

#: Sections are compared up to this many planes apart.
MAX_PLANE_DISTANCE = 4
#: Sections in adjacent planes are linked if one lies mostly within the other; more distant ones need this IoU.
_MIN_IOU = 1 / 3
#: A gap of one plane is bridged. If the spacing is known, gaps up to this fraction of the object's diameter are
#: bridged, and none if the spacing exceeds the diameter.
_MAX_GAP_FRACTION = 0.25
#: An object is split where its area falls below this fraction of the maximum areas above and below.
_NECK_AREA_RATIO = 0.75
#: An object is a fragment if its planes per diameter are below this fraction of the stack's median.
_MIN_RELATIVE_THICKNESS = 0.4


@dataclass(frozen=True)
class Sections:
    """N sections in ascending plane order, and K pairs of them that overlap in projection along Z."""

    planes: np.ndarray
    areas: np.ndarray
    #: K x (lower-z index, higher-z index), and the K intersection areas.
    pairs: np.ndarray
    intersections: np.ndarray
    #: The number of planes in the stack, and their spacing in pixels if it is known.
    depth: int
    z_step: float | None

    @property
    def diameters(self) -> np.ndarray:
        return 2 * np.sqrt(self.areas / np.pi)


def _find_links(sections: Sections) -> np.ndarray:
    """Return the pairs of sections that may belong to one object, by descending confidence."""
    sources, targets = sections.pairs.T
    areas, intersections = sections.areas, sections.intersections
    ious = intersections / (areas[sources] + areas[targets] - intersections)
    distances = sections.planes[targets] - sections.planes[sources]
    nested = 2 * intersections > np.minimum(areas[sources], areas[targets])
    # An intermediate plane is not a gap if the object is present there, whether fragmented or merged with a neighbour.
    is_present = np.zeros((len(areas), MAX_PLANE_DISTANCE + 1), int)
    is_present[sources[nested], distances[nested]] = 1
    gap_lengths = distances - 1 - is_present.cumsum(1)[sources, distances - 1]
    max_gaps = np.ones(len(intersections))
    if sections.z_step is not None:
        diameters_in_planes = np.minimum(sections.diameters[sources], sections.diameters[targets]) / sections.z_step
        max_gaps = np.where(diameters_in_planes < 1, 0, np.maximum(1, _MAX_GAP_FRACTION * diameters_in_planes))
    usable = np.flatnonzero(np.where(distances == 1, nested, (ious >= _MIN_IOU) & (gap_lengths <= max_gaps)))
    return sections.pairs[usable[np.argsort(-(ious * 0.9**distances)[usable], kind="stable")]]


def _group_sections(sections: Sections) -> list[np.ndarray]:
    """Return each object as its ascending sections. A link is skipped if it would put two sections in one plane."""
    groups = DisjointSet(range(len(sections.planes)))
    occupied = [1 << plane for plane in sections.planes.tolist()]  # for each group's root, a bit per plane
    for source, target in _find_links(sections).tolist():
        source_planes, target_planes = occupied[groups[source]], occupied[groups[target]]
        if not source_planes & target_planes:
            groups.merge(source, target)
            occupied[groups[source]] = source_planes | target_planes
    return [np.array(sorted(group)) for group in groups.subsets()]


def _split_at_necks(members: np.ndarray, sections: Sections) -> list[np.ndarray]:
    """Split stacked objects where their area narrows. A median filter suppresses single-plane outliers."""
    plane_indices = np.unique(sections.planes[members], return_inverse=True)[1]
    areas = np.bincount(plane_indices, sections.areas[members])
    if len(areas) < 6:
        return [members]
    padded = np.pad(areas, 1)
    profile = np.median([padded[:-2], areas, padded[2:]], axis=0)
    prefix_max, suffix_max = np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1]
    ratios = np.where(profile < np.minimum(prefix_max, suffix_max), profile / np.sqrt(prefix_max * suffix_max), 1.0)
    if ratios.min() >= _NECK_AREA_RATIO:
        return [members]
    narrowest = np.flatnonzero(ratios == ratios.min())
    neck = int(narrowest[areas[narrowest].argmin()])
    split_index = neck + 1 if areas[neck - 1] < areas[neck + 1] else neck
    return _split_at_necks(members[plane_indices < split_index], sections) + _split_at_necks(
        members[plane_indices >= split_index], sections
    )


def _absorb_branches(objects: list[np.ndarray], sections: Sections) -> list[np.ndarray]:
    """Merge short branches, which arise where an object was over-segmented, into the object that they start or
    end in.
    """
    planes = sections.planes
    object_indices = np.zeros(len(planes), int)
    for index, members in enumerate(objects):
        object_indices[members] = index
    first_sections, last_sections = (np.array([members[end] for members in objects]) for end in (0, -1))
    adjacent = np.diff(planes[sections.pairs]).ravel() == 1
    sources, targets = sections.pairs.T
    ends_within: Counter[tuple[int, int]] = Counter()
    for ends, inner, outer in ((first_sections, targets, sources), (last_sections, sources, targets)):
        selected = (
            adjacent & (ends[object_indices[inner]] == inner) & (2 * sections.intersections > sections.areas[inner])
        )
        ends_within.update(
            zip(object_indices[inner[selected]].tolist(), object_indices[outer[selected]].tolist(), strict=True)
        )
    groups, absorbed = DisjointSet(range(len(objects))), set()
    for (branch, host), count in ends_within.most_common():
        is_within_span = (
            planes[first_sections[host]] <= planes[first_sections[branch]]
            and planes[last_sections[branch]] <= planes[last_sections[host]]
        )
        if is_within_span and branch not in absorbed and len(objects[branch]) <= count / 4 * len(objects[host]):
            groups.merge(branch, host)
            absorbed.add(branch)
    return [np.sort(np.concatenate([objects[index] for index in group])) for group in groups.subsets()]


def _find_fragments(objects: list[np.ndarray], sections: Sections) -> np.ndarray:
    """Return which objects are far too thin for their width.

    Objects truncated by the first or the last plane are exempt, unless they appear in that plane only.
    """
    diameters = sections.diameters
    first_planes, last_planes = (sections.planes[[members[end] for members in objects]] for end in (0, -1))
    thickness = (last_planes - first_planes + 1) / np.array([diameters[members].max() for members in objects])
    median_thickness = np.median(np.repeat(thickness, [len(members) for members in objects]))
    is_truncated = ((first_planes == 0) | (last_planes == sections.depth - 1)) & (first_planes < last_planes)
    return (thickness < _MIN_RELATIVE_THICKNESS * median_thickness) & ~is_truncated


def stitch_sections(sections: Sections, keep_fragments: bool = False) -> np.ndarray:
    """Return each section's object id, numbered from 1 in order of appearance, or 0 for a fragment."""
    object_ids = np.zeros(len(sections.planes), np.int64)
    if not len(object_ids):
        return object_ids
    merged = _absorb_branches(_group_sections(sections), sections)
    objects = [part for members in merged for part in _split_at_necks(members, sections)]
    objects.sort(key=lambda members: members[0])
    fragments = _find_fragments(objects, sections)
    kept = [
        members for members, is_fragment in zip(objects, fragments, strict=True) if keep_fragments or not is_fragment
    ]
    for object_id, members in enumerate(kept, 1):
        object_ids[members] = object_id
    return object_ids


def extract_sections(frame: Iterable[PlaneLabels], stack: Stack) -> Sections:
    """Return the sections in the planes of one frame, with their overlaps."""
    recent: deque[tuple[int, PlaneLabels]] = deque(maxlen=MAX_PLANE_DISTANCE)
    planes, areas, pairs, intersections = [], [], [np.zeros((0, 2), np.int64)], [np.zeros(0, np.int64)]
    section_count = 0
    for z, plane_labels in enumerate(frame):
        planes.append(np.full(len(plane_labels), z))
        areas.append(plane_labels.areas)
        for offset, previous_plane_labels in recent:
            overlaps = count_overlaps(
                (previous_plane_labels.read_labels(w), plane_labels.read_labels(w))
                for w in iter_blocks(stack.size, BLOCK_SIZE)
            )
            previous_ids = overlaps.truth[overlaps.pairs[:, 0], 1]
            current_ids = overlaps.predicted[overlaps.pairs[:, 1], 1]
            pairs.append(np.stack([offset + previous_ids - 1, section_count + current_ids - 1], axis=1))
            intersections.append(overlaps.intersections)
        recent.append((section_count, plane_labels))
        section_count += len(plane_labels)
    return Sections(
        np.concatenate(planes),
        np.concatenate(areas),
        np.concatenate(pairs),
        np.concatenate(intersections),
        stack.depth,
        get_z_step_in_pixels(stack),
    )


def _with_contours(objects: Objects, contours: np.ndarray) -> Objects:
    contours = contours.astype(np.float32)
    return replace(objects, contours=contours, boxes=compute_bounding_boxes(contours))


def _merge_fragments(fragments: Objects) -> Objects:
    """Return one contour around all `fragments` of an object, with the attributes of the highest-weighted one."""
    window = get_enclosing_window(fragments.boxes).expand(2)
    mask = cv2.morphologyEx(
        (fragments.render_labels(window) > 0).view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8)
    )
    corner = np.array([window.left, window.top])
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    contour = contours[0] if len(contours) == 1 else cv2.convexHull(np.concatenate(contours))
    return _with_contours(fragments[np.argsort(fragments.weights)[-1:]], contour.reshape(1, -1, 2) + corner)


def _merge_by_object(objects: Objects, object_ids: np.ndarray) -> PlaneObjects:
    """Drop the sections with id 0, and merge those of each object into one. The rows are ascending."""
    rows, first_indices, counts = np.unique(object_ids, return_index=True, return_counts=True)
    is_single, repeated_ids = (rows > 0) & (counts == 1), rows[(rows > 0) & (counts > 1)]
    merged = Objects.concatenate(
        [
            objects[first_indices[is_single]],
            *(_merge_fragments(objects[object_ids == object_id]) for object_id in repeated_ids),
        ]
    )
    rows = np.concatenate([rows[is_single], repeated_ids])
    order = np.argsort(rows)
    return PlaneObjects(merged[order], rows[order])


def _interpolate_contours(near: Objects, far: Objects, fraction: float) -> Objects:
    """Translate and scale the `near` contours by `fraction` of the way to the `far` ones.

    Their weights are raised so that they are rendered on top, because an object is often missing from a plane when it
    shares one contour with a neighbour.
    """
    centres, far_centres = compute_box_centres(near.boxes)[:, None], compute_box_centres(far.boxes)[:, None]
    sides, far_sides = ((objects.boxes[:, 2:] - objects.boxes[:, :2])[:, None] + 1 for objects in (near, far))
    scale = 1 + fraction * (far_sides / sides - 1)
    contours = (near.contours - centres) * scale + centres + fraction * (far_centres - centres)
    return replace(_with_contours(near, contours), weights=near.weights + 1)


def _fill_gaps(planes: dict[int, PlaneObjects], z: int, size: tuple[int, int]) -> tuple[PlaneObjects, np.ndarray]:
    """Add to plane `z` the missing objects that exist above and below it. Also return the areas of all objects."""
    parts, rows = [planes[z].objects], planes[z].rows
    spans = [(above, below) for above in planes for below in planes if above < z < below]
    for above, below in sorted(spans, key=lambda span: span[1] - span[0]):
        near, far = sorted((above, below), key=lambda other_z: abs(other_z - z))
        missing_rows = np.setdiff1d(np.intersect1d(planes[near].rows, planes[far].rows), rows)
        if len(missing_rows):
            ends = (
                planes[other_z].objects[np.searchsorted(planes[other_z].rows, missing_rows)] for other_z in (near, far)
            )
            parts.append(_interpolate_contours(next(ends), next(ends), (z - near) / (far - near)))
            rows = np.concatenate([rows, missing_rows])
    objects = Objects.concatenate(parts).clip(size)
    areas = create_object_store(objects, size).areas
    visible = np.flatnonzero(areas)
    visible = visible[np.argsort(rows[visible])]
    return PlaneObjects(objects[visible], rows[visible]), areas[visible]


def stitch_frame(spool: PlaneSpool, stack: Stack, t: int, first_row: int, min_volume: float = 0) -> int:
    """Replace the planes of frame `t` with those of its 3D objects of at least `min_volume` voxels.

    Rows are numbered from `first_row`. Return the number of objects.
    """
    sections = extract_sections(
        (create_object_store(spool[t, z].objects, stack.size) for z in range(stack.depth)), stack
    )
    object_ids = stitch_sections(sections)
    volumes = np.zeros(object_ids.max(initial=0) + 1, np.int64)
    by_plane = np.split(object_ids, np.searchsorted(sections.planes, np.arange(1, stack.depth)))
    nearby: dict[int, PlaneObjects] = {}
    for z in range(stack.depth):
        nearby = {
            other_z: nearby.get(other_z) or _merge_by_object(spool[t, other_z].objects, by_plane[other_z])
            for other_z in range(max(z - MAX_PLANE_DISTANCE + 1, 0), min(z + MAX_PLANE_DISTANCE, stack.depth))
        }
        spool[t, z], areas = _fill_gaps(nearby, z, stack.size)
        volumes[spool[t, z].rows] += areas
    kept = np.flatnonzero(volumes >= max(min_volume, 1))  # interpolated contours may have covered an object completely
    for z in range(stack.depth):
        objects, rows = spool[t, z]
        indices = np.flatnonzero(np.isin(rows, kept))
        spool[t, z] = PlaneObjects(objects[indices], first_row + np.searchsorted(kept, rows[indices]))
    return len(kept)
