"""Linking of the objects of a time-lapse into tracks and lineages. Uses only the object table, not the pixels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cpn.distributed.context import Context
from cpn.io.images.raw import Calibration
from cpn.measurement.tracking.ellipses import Ellipses

Columns = Mapping[str, np.ndarray]
#: Minimum object count for marker detection; fewer objects may have equal sizes by chance.
_MIN_MARKER_COUNT = 200


@dataclass(frozen=True)
class Tracks:
    #: Per object: its track id, starting at 1, and the id of the mother track, or 0.
    tracks: np.ndarray
    parents: np.ndarray
    #: Per object: the cumulative (x, y, z) drift of the field since the first frame, in pixels and planes.
    drift: np.ndarray

    @cached_property
    def predecessors(self) -> np.ndarray:
        """The index of each object's predecessor or mother, or -1."""
        order = np.argsort(self.tracks, kind="stable")
        last_indices = np.append(-1, order[np.flatnonzero(np.diff(self.tracks[order], append=0))])
        indices = last_indices[self.parents]
        continued = np.diff(self.tracks[order]) == 0
        indices[order[1:][continued]] = order[:-1][continued]
        return indices

    @cached_property
    def first_daughters(self) -> np.ndarray:
        """Whether each object is the first detected daughter of a division."""
        is_first = np.zeros(len(self.parents), bool)
        is_first[np.unique(self.parents, return_index=True)[1]] = True
        return is_first & (self.parents > 0)


def assign_track_ids(predecessors: np.ndarray, drift: np.ndarray | None = None) -> Tracks:
    """Number the tracks from each object's predecessor index, which is smaller than its own index, or -1."""
    tracks, parents = np.zeros((2, len(predecessors)), np.int64)
    successor_counts, track_count = Counter(predecessors.tolist()), 0
    for index, predecessor in enumerate(predecessors.tolist()):
        if predecessor >= 0 and successor_counts[predecessor] == 1:
            tracks[index], parents[index] = tracks[predecessor], parents[predecessor]
        else:
            track_count += 1
            tracks[index], parents[index] = track_count, tracks[predecessor] if predecessor >= 0 else 0
    return Tracks(tracks, parents, np.zeros((len(tracks), 3)) if drift is None else drift)


def _compute_typical_size(sizes: np.ndarray) -> float:
    """Return a weighted median of `sizes` that is robust to many tiny fragments and to a few large clumps."""
    ordered = np.sort(sizes)
    weights = np.sqrt(ordered).cumsum()
    return float(ordered[np.searchsorted(weights, weights[-1] / 2)])


def _expand_markers(table: Columns) -> Columns | None:
    """Enlarge point markers to the cell size that their spacing implies. Return None if the objects are not markers.

    Spot detectors and annotators mark every cell with the same small disc.
    """
    sizes = table.get("volume", table["area"])
    if len(sizes) < _MIN_MARKER_COUNT or np.mean(abs(sizes / np.median(sizes) - 1) < 0.05) < 0.8:
        return None
    from scipy.spatial import KDTree

    positions = np.stack([table["x"], table["y"], 1e6 * table["t"]], axis=1)
    spacing = np.median(KDTree(positions).query(positions, 2, distance_upper_bound=1e5)[0][:, 1])
    if not np.isfinite(spacing):
        return None
    factor = max(1.0, 0.7 * spacing / np.median(table["major_axis"]))
    lengths = {name: table[name] * factor for name in ("major_axis", "minor_axis", "extent_z") if name in table}
    return {**table, **lengths, "area": table["area"] * factor**2}


def _build_ellipses(table: Columns, z_step: float | None) -> tuple[Ellipses, np.ndarray]:
    """Return the objects with lengths in typical diameters, and that diameter along (x, y, z)."""
    diameter = 2 * np.sqrt(_compute_typical_size(table["area"]) / np.pi)
    sizes, truncated, z = table["area"], table["touches_edge"] > 0, np.zeros(len(table["t"]))
    unit = np.full(3, diameter)
    if "volume" in table:
        sizes, truncated, z = table["volume"], truncated | (table["touches_z_edge"] > 0), table["z"]
        unit[2] = diameter / z_step if z_step else _compute_typical_size(table["extent_z"])
    # Adding the variance of a pixel, 1/12, gives a line a non-zero width.
    major_variance, minor_variance = (
        ((table[axis] / 4) ** 2 + 1 / 12) / diameter**2 for axis in ("major_axis", "minor_axis")
    )
    direction = np.stack([np.sin(table["orientation"]), np.cos(table["orientation"])], axis=1)
    moments = (major_variance - minor_variance)[:, None, None] * direction[:, :, None] * direction[
        :, None
    ] + minor_variance[:, None, None] * np.eye(2)
    return Ellipses.from_moments(
        np.stack([table["x"], table["y"], z], axis=1) / unit, sizes / _compute_typical_size(sizes), moments, truncated
    ), unit


def track_objects(
    table: Columns,
    size: tuple[int, int],
    z_step: float | None = None,
    context: Context | None = None,
) -> Tracks:
    """Link the rows of an object `table`, sorted by `t`, from images of `size` (height, width).

    A track continues across missed frames, and ends when its cell divides. Rows with a `volume` are 3D objects whose
    planes are `z_step` pixels apart; if `z_step` is None, they are assumed to be roughly spherical.
    `context` is advanced and checked for cancellation after each frame.
    """
    # Imported here to shorten the start of commands that do not track.
    from cpn.measurement.tracking.lineage import resolve_predecessors
    from cpn.measurement.tracking.motion import track_frames

    if not len(table["t"]):
        return assign_track_ids(np.zeros(0, np.int64))
    frames = (table["t"] - table["t"][0]).astype(np.int64)
    marker_table = _expand_markers(table)
    objects, unit = _build_ellipses(marker_table or table, z_step)
    field_size, transitions = np.array(size[::-1]) / unit[:2], []
    for transition in track_frames(objects, frames, field_size, has_markers=marker_table is not None):
        transitions.append(transition)
        if context is not None:
            context.raise_if_stopped()
            context.advance_progress()
    drift = np.cumsum([transition.drift for transition in transitions], axis=0)[frames]
    return assign_track_ids(resolve_predecessors(objects.translate(-drift), frames, transitions), drift * unit)


def _measure_paths(
    positions: np.ndarray, first_indices: np.ndarray, last_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each track's path length and net displacement, from N x 3 `positions` sorted by track."""
    cumulative_length = np.append(0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum())
    return cumulative_length[last_indices] - cumulative_length[first_indices], np.linalg.norm(
        positions[last_indices] - positions[first_indices], axis=1
    )


def _build_motion_columns(
    table: Columns, drift: np.ndarray, first_indices: np.ndarray, last_indices: np.ndarray, calibration: Calibration
) -> dict[str, np.ndarray]:
    """Return motion columns in pixels and frames, and in microns and seconds if calibrated. Z needs a known spacing."""
    size_y, size_x = calibration.pixel_size or (np.nan, np.nan)
    uses_z = "volume" in table and calibration.z_step is not None and calibration.pixel_size is not None
    z_step = calibration.z_step if uses_z else 0
    positions = np.stack([table["x"], table["y"], table["z"] if uses_z else np.zeros(len(drift))], axis=1)
    units = [("", "", "t", np.array([1, 1, z_step / np.sqrt(size_y * size_x) if z_step else 0]))]
    if calibration.pixel_size is not None:
        units.append(("_um", "_um_per_s", "t_s", np.array([size_x, size_y, z_step])))
    columns: dict[str, np.ndarray] = {}
    for drift_suffix, coordinates in (("", positions), ("_without_drift", positions - drift)):
        for length_suffix, speed_suffix, time_column, factors in units:
            path_length, displacement = _measure_paths(coordinates * factors, first_indices, last_indices)
            columns |= {
                f"path_length{drift_suffix}{length_suffix}": path_length,
                f"displacement{drift_suffix}{length_suffix}": displacement,
            }
            if time_column in table:
                elapsed = table[time_column][last_indices] - table[time_column][first_indices]
                columns[f"speed{drift_suffix}{speed_suffix}"] = path_length / np.where(elapsed > 0, elapsed, np.nan)
    return columns


def build_track_table(
    table: Columns, tracks: Tracks, frame_count: int, calibration: Calibration
) -> dict[str, np.ndarray]:
    """Return one row per track, from the object `table` of a movie with `frame_count` frames."""
    order = np.argsort(tracks.tracks, kind="stable")
    rows = {name: column[order] for name, column in table.items()}
    ids, first_indices, counts = np.unique(tracks.tracks[order], return_index=True, return_counts=True)
    last_indices, parents = first_indices + counts - 1, tracks.parents[order][first_indices]
    root_ids, generations = ids.copy(), np.zeros_like(ids)
    for index in np.flatnonzero(parents):  # a mother's id is lower than the ids of its daughters
        root_ids[index], generations[index] = root_ids[parents[index] - 1], generations[parents[index] - 1] + 1
    at_edge = (rows["touches_edge"] + rows.get("touches_z_edge", 0))[last_indices] > 0
    fates = [np.isin(ids, parents), rows["t"][last_indices] == frame_count - 1, at_edge]
    columns = {"track": ids, "parent": parents, "lineage": root_ids, "generation": generations}
    columns |= {"t_first": rows["t"][first_indices], "t_last": rows["t"][last_indices], "frames_seen": counts}
    if "t_s" in rows:
        columns |= {"t_first_s": rows["t_s"][first_indices], "t_last_s": rows["t_s"][last_indices]}
    columns["fate"] = np.select(fates, ["divides", "stays", "leaves"], "lost")
    for name in ("area", "area_um2", "volume", "volume_um3"):
        if name in rows:
            columns[f"mean_{name}"] = np.bincount(tracks.tracks[order] - 1, rows[name]) / counts
    return columns | _build_motion_columns(rows, tracks.drift[order], first_indices, last_indices, calibration)
