"""Separation of distinct objects that share an id, as after an export of labels to 8 bits or to a colour palette."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cpn.io.annotations.supplied_labels import IdReader, SuppliedLabels
from cpn.measurement.label_objects import LabelPlane, has_3d_ids
from cpn.ops.components import Components, find_components
from cpn.ops.windows import LARGE_IMAGE_PIXELS, Window
from cpn.utils.image_warnings import WarningCode

#: Limits memory: the components of a frame are held at once. The ids of a larger frame are kept.
_MAX_VOXEL_COUNT = 2**26
#: A large frame is searched only if an object fills less than this fraction of its box.
_MAX_BOX_FILL = 0.25
#: Labels with more components than this fraction of their pixels are an intensity image, which is rejected later.
_MAX_COMPONENT_DENSITY = 0.1
#: Components belong to one object if they are at most this many pixels apart, or if another object lies between them
#: and they are at most this many typical diameters apart.
_MAX_GAP, _MAX_OCCLUDED_DIAMETERS = 3, 0.5
#: A fragment has fewer pixels than the first value, or less than the second value times the typical area.
_MIN_OBJECT_AREA, _MIN_RELATIVE_AREA = 5, 0.25
#: If the count grows by more than this fraction, ids were lost throughout, and small components are objects too.
_MAX_ISOLATED_FRACTION = 0.5


class _Parts(NamedTuple):
    """The connected components of all planes of a volume, in plane order."""

    ids: np.ndarray
    areas: np.ndarray
    #: N x (left, top, right, bottom), inclusive.
    boxes: np.ndarray
    #: The plane of each component, and its id within that plane.
    z: np.ndarray
    local_ids: np.ndarray
    #: Per plane, the H x W component ids.
    images: list[np.ndarray]

    @classmethod
    def from_planes(cls, planes: Sequence[Components]) -> "_Parts":
        counts = [len(plane.ids) for plane in planes]
        return cls(
            np.concatenate([plane.ids for plane in planes]),
            np.concatenate([plane.areas for plane in planes]),
            np.concatenate([plane.boxes for plane in planes]),
            np.repeat(np.arange(len(planes)), counts),
            np.concatenate([np.arange(1, count + 1) for count in counts]),
            [plane.padded_ids[0, 1:-1, 1:-1] for plane in planes],
        )

    def get_points(self, index: int) -> np.ndarray:
        """Return the N x (y, x) pixels of the component `index`."""
        left, top, right, bottom = self.boxes[index]
        crop = self.images[self.z[index]][top : bottom + 1, left : right + 1]
        return np.argwhere(crop == self.local_ids[index]) + np.array([top, left])


def _find_group_starts(ids: np.ndarray) -> np.ndarray:
    """Return the first index of each value of the ascending, non-negative `ids`."""
    return np.flatnonzero(np.diff(ids, prepend=-1))


def _is_one_object(parts: _Parts, first: int, second: int, max_occluded_gap: float) -> bool:
    """Return whether two components of one plane touch, or are separated only by an object that covers them."""
    from scipy.spatial import KDTree

    first_points, second_points = parts.get_points(first), parts.get_points(second)
    distances, nearest = KDTree(first_points).query(second_points, distance_upper_bound=max_occluded_gap + 1)
    if (gap := distances.min()) > max_occluded_gap:
        return False
    start, end = first_points[nearest[distances.argmin()]], second_points[distances.argmin()]
    line = np.linspace(start, end, int(gap) + 2).round().astype(int)
    return bool(np.count_nonzero(parts.images[parts.z[first]][tuple(line.T)] == 0) < _MAX_GAP)


def _cluster_parts(parts: _Parts, members: np.ndarray, groups: np.ndarray, typical_area: float) -> np.ndarray:
    """Return a cluster index for each of the components `members`. The ascending `groups` number their ids from 0."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    boxes, z = parts.boxes[members], parts.z[members]
    max_gap = max(_MAX_GAP, _MAX_OCCLUDED_DIAMETERS * 2 * np.sqrt(typical_area / np.pi))
    # Positions are in units of their group's search radius, and a third coordinate separates the groups.
    radii = np.maximum.reduceat((boxes[:, 2:] - boxes[:, :2]).max(1), _find_group_starts(groups)) + max_gap + 1
    positions = np.column_stack([boxes[:, :2] / radii[groups, None], 2 * groups])
    first, second = KDTree(positions).query_pairs(1, np.inf, output_type="ndarray").T
    gaps = np.maximum(boxes[first, :2] - boxes[second, 2:], boxes[second, :2] - boxes[first, 2:]).max(1)
    is_linked = (z[first] != z[second]) & (gaps <= _MAX_GAP)
    for pair in np.flatnonzero((z[first] == z[second]) & (gaps <= max_gap)):
        is_linked[pair] = _is_one_object(parts, members[first[pair]], members[second[pair]], max_gap)
    graph = coo_array((np.ones(is_linked.sum()), (first[is_linked], second[is_linked])), (len(members),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _number_objects(
    parts: _Parts, members: np.ndarray, groups: np.ndarray, clusters: np.ndarray, min_area: float
) -> np.ndarray:
    """Return for each of `members` the number from 1 of its additional object, or 0 for the first object of a group.

    A cluster without a component of `min_area` joins the nearest other one of its group.
    """
    from scipy.spatial import KDTree

    is_object = np.isin(clusters, clusters[parts.areas[members] >= min_area])
    has_object, boxes = np.isin(groups, groups[is_object]), parts.boxes[members]
    centres = np.column_stack([boxes[:, :2] + boxes[:, 2:], 4 * sum(parts.images[0].shape) * groups])
    is_fragment, clusters = has_object & ~is_object, clusters * has_object
    clusters[is_fragment] = clusters[is_object][KDTree(centres[is_object]).query(centres[is_fragment])[1]]
    keys, objects = np.unique(groups * len(members) + clusters, return_inverse=True)
    is_additional = np.diff(keys // len(members), prepend=-1) == 0
    return (is_additional.cumsum() * is_additional)[objects]


def _assign_object_ids(planes: Sequence[Components], next_id: int) -> list[np.ndarray] | None:
    """Return the object id of each component of each of `planes`, or None if no id is shared.

    The first object of an id keeps it, and the others are numbered from `next_id`.
    """
    parts = _Parts.from_planes(planes)
    order = np.lexsort((-parts.areas, parts.ids))
    starts = _find_group_starts(parts.ids[order])
    if len(starts) == len(order):
        return None
    typical_area = float(np.median(parts.areas[order[starts]]))
    counts = np.diff(starts, append=len(order))
    members = np.argsort(parts.ids, kind="stable")[np.repeat(counts > 1, counts)]
    groups = np.unique(parts.ids[members], return_inverse=True)[1]
    number_objects = partial(
        _number_objects, parts, members, groups, _cluster_parts(parts, members, groups, typical_area)
    )
    numbers = number_objects(max(_MIN_OBJECT_AREA, _MIN_RELATIVE_AREA * typical_area))
    if not numbers.any():
        return None
    if numbers.max() > _MAX_ISOLATED_FRACTION * len(starts):
        numbers = number_objects(_MIN_OBJECT_AREA)
    object_ids = parts.ids.copy()
    object_ids[members] = np.where(numbers > 0, next_id + numbers - 1, object_ids[members])
    return np.split(object_ids, np.cumsum([len(plane.ids) for plane in planes[:-1]], dtype=int))


def _find_plane_components(labels: SuppliedLabels, t: int, z: int) -> Components:
    return find_components(labels.read(Window.from_size(labels.size), t, z)[..., None])


def _has_sparse_object(plane: LabelPlane) -> bool:
    boxes = plane.objects.boxes.astype(np.float64)
    return bool((plane.areas < _MAX_BOX_FILL * (boxes[:, 2:] - boxes[:, :2] + 1).prod(1)).any())


def _separate_frame(labels: SuppliedLabels, t: int) -> dict[int, np.ndarray]:
    """Return the object id of each component, for the planes of frame `t` that need new ids."""
    z_indices, is_large = range(labels.depth), labels.size[0] * labels.size[1] > LARGE_IMAGE_PIXELS
    scans = []
    if is_large or labels.depth > 1:
        scans = [LabelPlane.from_blocks(partial(labels.read, t=t, z=z), labels.size) for z in z_indices]
    if is_large and not any(map(_has_sparse_object, scans)):
        return {}
    planes = [_find_plane_components(labels, t, z) for z in z_indices]
    if len(planes) == 1 and len(set(planes[0].ids.tolist())) == len(planes[0].ids):
        return {}
    if max(len(plane.ids) for plane in planes) > _MAX_COMPONENT_DENSITY * labels.size[0] * labels.size[1]:
        return {}
    next_id = int(max(plane.ids.max(initial=0) for plane in planes)) + 1
    ids_by_plane: dict[int, np.ndarray] = {}
    for volume in [list(z_indices)] if labels.depth > 1 and has_3d_ids(scans) else [[z] for z in z_indices]:
        if (object_ids := _assign_object_ids([planes[z] for z in volume], next_id)) is not None:
            ids_by_plane.update(zip(volume, object_ids, strict=True))
            next_id = max(next_id, int(np.concatenate(object_ids).max()) + 1)
    return ids_by_plane


def separate_shared_ids(labels: SuppliedLabels) -> SuppliedLabels:
    """Return `labels` with one id per object. Fragments and the parts of a covered object keep a common id."""
    if not labels.may_share_ids or labels.depth * labels.size[0] * labels.size[1] > _MAX_VOXEL_COUNT:
        return labels
    separate_frame = cache(partial(_separate_frame, labels))

    def open_plane(t: int, z: int) -> IdReader:
        if (object_ids := separate_frame(t).get(z)) is None:
            return partial(labels.read, t=t, z=z)
        detail = (
            "separate objects share an id, and were given new ones. Those that touch still count as one. If they are "
            'parts of one object, set "split_labels": false.'
        )
        labels.warning_kinds[detail] = WarningCode.SHARED_IDS
        component_ids = _find_plane_components(labels, t, z).padded_ids[0, 1:-1, 1:-1]
        return lambda window: np.append(0, object_ids)[component_ids[window.slices]]

    return replace(labels, open_plane=open_plane, may_share_ids=False)
