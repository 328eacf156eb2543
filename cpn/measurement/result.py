"""`Result`: the objects of an image, whether predicted by a network or read from a user's labels."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from cpn.distributed.context import Context
from cpn.distributed.worker_ranks import WorkerRanks
from cpn.io.annotations.supplied_labels import NamedRegions, SuppliedLabels
from cpn.io.images.stack import Image, Stack
from cpn.measurement.compartments import CellCompartments, assign_parent_ids, compute_nuclear_ratios
from cpn.measurement.container_tables import build_parent_table, build_region_table, check_parents, list_unit_members
from cpn.measurement.counting_units import CountingUnit, split_into_units, to_file_indices
from cpn.measurement.features import build_channel_columns, build_object_table, compute_finite_medians, measure_objects
from cpn.measurement.label_objects import LabelPlane
from cpn.measurement.object_store import (
    BLOCK_SIZE,
    ArraySpool,
    LabelledPlanes,
    PlaneLabels,
    ResultPlane,
    get_z_step_in_pixels,
)
from cpn.measurement.objects import Objects, SearchRegion, get_centre_pixels
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import NO_EXPERIMENT, NetworkInput, Preprocessing
from cpn.measurement.regions import (
    RegionAssignment,
    assign_to_regions,
    get_in_region_mask,
    measure_image_background,
    measure_parents,
    merge_parent_tables,
    take_rows_or_nan,
)
from cpn.measurement.saturation import SaturationCheck
from cpn.measurement.shared_ids import separate_shared_ids
from cpn.measurement.tables import (
    Table,
    check_column_conflicts,
    concatenate_tables,
    iter_index_chunks,
    select_numeric_columns,
)
from cpn.measurement.tracking.tracks import Tracks, build_track_table, track_objects
from cpn.measurement.volume_features import VolumeTableBuilder
from cpn.measurement.white_level import Colour, WhiteLevel, select_white_level
from cpn.ops.rings import compute_ring_labels
from cpn.ops.windows import Window, iter_blocks
from cpn.transforms.validity_mask import MaskedImage
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: A plane with more objects is measured and written in chunks of this size, to bound the memory for a slide's table.
TABLE_CHUNK_SIZE = 2**15
_TRAILING_COLUMNS = ("orientation", "od_", "ring_od_")
_COMPARTMENT_COLUMNS = ("nucleus_", "cytoplasm_")


class _PlaneContext(NamedTuple):
    """The background and the parents of the objects in one plane."""

    #: The background of each channel, followed by its minimum distance from the objects.
    background: np.ndarray
    #: With parents: the id of each object's parent, and a row for each parent.
    parent_ids: np.ndarray
    parent_table: Table
    parent_labels: LabelPlane | None


class AnalysedTable(NamedTuple):
    """An object table to which the rules of `derive` and `classify` were applied."""

    table: Table
    #: The classes by rule; empty if the table keeps the classes of the model or the annotations.
    class_names: Sequence[str]


@dataclass
class Result:
    """The objects of an image or a stack.

    An object is one contour, or with `z="stitch"` the contours of one 3D object. Each has one row in the table, in (t,
    z) order. Measurement and tracking run on first use. Close a result to remove its temporary files.
    """

    stack: Stack
    #: Indexed by (t, z) within `stack`.
    planes: LabelledPlanes
    #: The object id of each row. With tracking, `ids` returns the track ids instead.
    object_ids: np.ndarray
    #: A result uses the options `z`, `t`, `ring` and `full_resolution`.
    options: Options
    #: The name of class i + 1 at index i.
    class_names: Sequence[str] = ()
    #: The preprocessing of the network input; None for a user's labels.
    network_input: NetworkInput | None = None
    warnings: list[ImageWarning] = field(default_factory=list)
    #: The frames that a warning concerns, for those that may concern only some frames of a time-lapse.
    warning_frames: dict[WarningCode, list[int]] = field(default_factory=dict)
    #: Labels of the parent objects.
    parents: SuppliedLabels | None = None
    #: The nuclei, if the objects are cells with nuclei. They are assigned to cells by overlap, not by their `rows`.
    nuclei: LabelledPlanes | None = None
    #: The region in which objects were detected; None for the whole image.
    region_of_interest: SearchRegion | None = None
    #: Extra columns, each with one value for all rows.
    columns: dict[str, str | int] = field(default_factory=dict)
    #: Gives the white level of the image's experiment.
    preprocessing: Preprocessing = NO_EXPERIMENT
    #: If set, the writers of tables, contours and overlays use it instead of `table`.
    analysed_table: AnalysedTable | None = None
    threads: int = 1
    workers: WorkerRanks = field(default_factory=WorkerRanks)
    #: Checked for cancellation whenever a plane is accessed, and advanced for each measured block and tracked frame.
    context: Context = field(default_factory=Context)
    #: Closes the temporary files that `planes` reads.
    resources: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self.parents = None if self.parents is None else separate_shared_ids(self.parents)
        self._saturation, self._parent_spool = SaturationCheck(), ArraySpool(self.context.scratch_directory)
        self.resources.callback(self._parent_spool.close)

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self.object_ids)

    @property
    def is_stack(self) -> bool:
        """Whether the options keep T or Z, even if that axis has one plane. The table then has `t` and `z`."""
        return bool(self.options.kept_axes)

    @property
    def is_stitched(self) -> bool:
        return self.options.z == "stitch"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """T, Z, H, W."""
        return self.stack.frames, self.stack.depth, *self.stack.size

    def get_plane(self, t: int = 0, z: int = 0) -> ResultPlane:
        self.context.raise_if_stopped()
        return self.planes[t, z]

    def iter_planes(self) -> Iterator[ResultPlane]:
        return (self.get_plane(t, z) for t in range(self.stack.frames) for z in range(self.stack.depth))

    @property
    def ids(self) -> np.ndarray:
        """The id of each row in all output files. With tracking, this is the track id."""
        return self.tracks.tracks if self.options.t == "track" else self.object_ids

    @property
    def label_dtype(self) -> np.dtype:
        """int32, or int64 if the ids exceed its range."""
        return np.dtype(np.int32 if self.ids.max(initial=0) < 2**31 else np.int64)

    @property
    def classes(self) -> np.ndarray:
        """The class id of each row. For a single plane, this does not trigger measurement."""
        return self.measurements["class"] if self.is_stack else self.get_plane().plane_labels.objects.classes

    def get_classification(self) -> tuple[np.ndarray, Sequence[str]]:
        """Return the class id of each row and the class names, by rule if there are rules."""
        if self.analysed_table is None:
            return self.classes, self.class_names
        return self.analysed_table.table["class"], self.analysed_table.class_names or self.class_names

    @cached_property
    def _compartment_cache(self) -> dict[tuple[int, int], CellCompartments]:
        return {}

    def _get_compartments(self, t: int, z: int) -> CellCompartments | None:
        """Return the compartments of a plane. The last plane is cached, since writers read many of its windows."""
        if self.nuclei is None:
            return None
        if (compartments := self._compartment_cache.get((t, z))) is None:
            compartments = CellCompartments(self.get_plane(t, z).plane_labels, self.nuclei[t, z].plane_labels)
            self._compartment_cache.clear()
            self._compartment_cache[t, z] = compartments
        return compartments

    def read_object_labels(self, t: int, z: int, window: Window) -> np.ndarray:
        """Return H x W labels with each object's id on its pixels."""
        return self.get_plane(t, z).read_labels(window, self.ids)

    def read_nucleus_labels(self, t: int, z: int, window: Window) -> np.ndarray:
        """Return H x W labels with each cell's id on its nuclei. The result must have `nuclei`."""
        compartments = self._get_compartments(t, z)
        assert compartments is not None
        return self.get_plane(t, z).map_ids(compartments.read_labels(window)["nucleus"], self.ids)

    def read_labels(self, read: Callable[[int, int, Window], np.ndarray] | None = None) -> np.ndarray:
        """Load all labels of `read`, by default `read_object_labels`, as T x Z x H x W without the axes not kept."""
        read, labels = read or self.read_object_labels, np.empty(self.shape, self.label_dtype)
        for t, z in np.ndindex(self.shape[:2]):
            for window in iter_blocks(self.stack.size, BLOCK_SIZE):
                labels[t, z, *window.slices] = read(t, z, window)
        return labels.squeeze(tuple(axis for axis, name in enumerate("TZ") if name not in self.options.kept_axes))

    def load_objects(self) -> Objects:
        """Return one contour per row. A stitched object has its largest contour, with the score and class of
        its row.
        """
        if not self.is_stitched:
            return Objects.concatenate([plane.load_objects() for plane in self.iter_planes()])
        parts, rows = [], []
        for plane in self.iter_planes():
            largest = np.flatnonzero(plane.plane_labels.areas == self.measurements["area"][plane.rows])
            parts.append(plane.load_objects()[largest])
            rows.append(plane.rows[largest])
        selected = Objects.concatenate(parts)[np.unique(np.concatenate(rows), return_index=True)[1]]
        return replace(selected, scores=self.measurements["score"], classes=self.classes)

    def read_ring_labels(self, t: int, z: int, window: Window, filled: bool = False) -> np.ndarray:
        """Return H x W labels with each object's id on its ring, and if `filled` also on the object itself."""
        width = self.options.ring or 0
        padded_window = window.expand(width).clip(self.stack.size)
        labels = self.read_object_labels(t, z, padded_window)
        ring_labels = compute_ring_labels(labels, width)
        return (ring_labels + labels if filled else ring_labels)[window.relative_to(padded_window).slices]

    @cached_property
    def search_region(self) -> SearchRegion:
        return self.region_of_interest or SearchRegion(self.stack)

    @property
    def regions(self) -> NamedRegions | None:
        """The named annotations that were passed as parents, or else as the mask."""
        candidates = (
            source.regions for source in (self.parents, self.search_region.mask) if isinstance(source, SuppliedLabels)
        )
        return next(filter(None, candidates), None)

    @cached_property
    def white_level(self) -> WhiteLevel | None:
        white_level = select_white_level(self.stack, self.preprocessing.white_level)
        if white_level is not None and white_level.source == "full scale":
            self.warnings.append(WarningCode.NO_BLANK_GLASS.create_warning(level=white_level.colour[0]))
        return white_level

    @property
    def _white_colour(self) -> Colour | None:
        return self.white_level.colour if self.white_level else None

    @cached_property
    def _context_cache(self) -> dict[tuple[int, int], _PlaneContext]:
        return {}

    @property
    def _subtask_context(self) -> Context:
        return self.context.for_subtask(self.threads)

    def _open_image(self, t: int = 0, z: int = 0) -> MaskedImage:
        return MaskedImage(self.stack.get_plane(t, z))

    def _get_plane_context(self, t: int, z: int, image: Image | None = None) -> _PlaneContext:
        """Return the background and the parents of a plane, cached. Pass `image` to avoid reading it again."""
        if (t, z) not in self._context_cache:
            plane_labels = self.get_plane(t, z).plane_labels
            image = image or self._open_image(t, z)
            region = self.search_region
            if not self._white_colour:  # in a brightfield image, only the glass saturates
                includes_surroundings = self.options.ring is not None or self.parents is not None
                self._saturation.check_plane(plane_labels, image, includes_surroundings, self.warnings)
            read_cells, ids, table, parents = None, np.zeros(0, np.int64), {}, None
            if self.parents is not None:
                read = partial(self.parents.read, t=t, z=z)
                parents = LabelPlane.from_blocks(read, self.stack.size, self._parent_spool)
                ids = assign_parent_ids(plane_labels, read)
                # A parent outside the search region must not be counted as having no children.
                counted = get_in_region_mask(parents, region) | np.isin(parents.ids, ids)
                parents = parents.with_ids(parents.ids * counted)
                table = measure_parents(parents, plane_labels, image, self._white_colour, self._subtask_context)
                read_cells = None if self.parents.regions else read
            background = measure_image_background(plane_labels, image, region, read_cells)
            self._context_cache[t, z] = _PlaneContext(background, ids, table, parents)
        return self._context_cache[t, z]

    def _measure_planes(self, planes: Iterable[tuple[ResultPlane, Image]], indices: np.ndarray | None = None) -> Table:
        """Return one table for `planes`. Building its columns costs as much for a small plane as measuring it."""
        context, raw_parts, extra_parts = replace(self.context, threads=self.threads), [], []
        for plane, image in planes:
            raw = measure_objects(plane.plane_labels, image, self.options.ring, self._white_colour, context, indices)
            extra, measured = {}, raw["indices"]
            if compartments := self._get_compartments(plane.t, plane.z):
                extra = compartments.measure_cells(image, self._white_colour, self._subtask_context, measured)
            parent_ids = self._get_plane_context(plane.t, plane.z, image).parent_ids
            if self.parents is not None:
                extra["parent_id"] = parent_ids[measured]
            if self.is_stack:
                extra |= {"t": np.full(len(measured), plane.t), "z": np.full(len(measured), plane.z)}
            raw_parts.append(raw)
            extra_parts.append(extra)
        table = build_object_table(concatenate_tables(raw_parts), image, self.class_names)
        return table | concatenate_tables(extra_parts)

    def _measure_local_rows(self, rows: np.ndarray) -> Table:
        return self._measure_planes([(self.get_plane(), self._open_image())], rows)

    def _measure_rows(self, rows: np.ndarray) -> Table:
        parts = np.array_split(rows, self.workers.communicator.size)
        return concatenate_tables(list(self.workers.map_items(self._measure_local_rows, parts)))

    def _measure_volume(self, t: int) -> Table:
        z_indices = range(self.stack.depth)
        volumes = VolumeTableBuilder(
            self.stack, [self.get_plane(t, z).rows for z in z_indices], self.options.ring, self.nuclei is not None
        )
        for z in z_indices:
            plane, image = self.get_plane(t, z), self._open_image(t, z)
            volumes.add_plane(plane, image, self._measure_planes([(plane, image)]), self._get_compartments(t, z))
        return volumes.build_table()

    @cached_property
    def measurements(self) -> Table:
        """The measurements of all rows, without the final ids and tracks. `t` and `z` are indices into `stack`."""
        if not self.is_stack:
            return self._measure_rows(np.arange(len(self)))
        if self.is_stitched:
            return concatenate_tables(list(map(self._measure_volume, range(self.stack.frames))))
        return self._measure_planes((plane, self._open_image(plane.t, plane.z)) for plane in self.iter_planes())

    @cached_property
    def tracks(self) -> Tracks:
        return track_objects(self.measurements, self.stack.size, get_z_step_in_pixels(self.stack), self.context)

    @cached_property
    def track_table(self) -> Table:
        """The table with one row per track."""
        table = build_track_table(self.table, self.tracks, self.stack.frames, self.stack.calibration)
        return table | self._build_constant_columns(len(table["track"]), table)

    @cached_property
    def units(self) -> list[CountingUnit]:
        if not self.is_stack:
            return [CountingUnit(0, range(1), np.arange(len(self)), {})]
        return split_into_units(self.measurements, self.stack, self.is_stitched)

    def _add_position_columns(self, table: Table, unit: CountingUnit) -> Table:
        """Add `t`, `z` and `columns` to the parent or region `table` of a `unit`."""
        row_count = len(table["count"])
        return table | unit.build_position_columns(row_count) | self._build_constant_columns(row_count, table)

    @cached_property
    def backgrounds(self) -> Table:
        """The background table, with one row per unit. A volume has the median of its planes' backgrounds."""
        planes = (
            np.array([self._get_plane_context(unit.t, z).background for z in unit.z_indices]) for unit in self.units
        )
        values = np.array([compute_finite_medians(unit_backgrounds) for unit_backgrounds in planes])
        table = build_channel_columns("image_background", self.stack.get_plane(), values[:, :-1])
        return table | {"background_distance": values[:, -1]}

    def _iter_parent_planes(self, t: int) -> Iterator[tuple[LabelPlane, PlaneLabels, Image]]:
        for z in range(self.stack.depth):
            if (parent_labels := self._get_plane_context(t, z).parent_labels) is not None:
                yield parent_labels, self.get_plane(t, z).plane_labels, self._open_image(t, z)

    @cached_property
    def _parents(self) -> tuple[Table, np.ndarray]:
        """The parent table, and the row of each object's parent in it, or -1."""
        parent_ids = self.measurements["parent_id"] if self.is_stack else self._get_plane_context(0, 0).parent_ids
        tables, parent_rows, row_offset = [], np.full(len(self), -1), 0
        for unit in self.units:
            tables_by_plane = [self._get_plane_context(unit.t, z).parent_table for z in unit.z_indices]
            table = tables_by_plane[0]
            if self.is_stitched:
                table = merge_parent_tables(tables_by_plane, self._iter_parent_planes(unit.t), self.stack)
            children = unit.rows[parent_ids[unit.rows] > 0]
            parent_indices = np.searchsorted(table["parent_id"], parent_ids[children])
            parent_rows[children], row_offset = row_offset + parent_indices, row_offset + len(table["parent_id"])
            table = build_parent_table(table, parent_indices, self.stack, self.is_stitched)
            tables.append(self._add_position_columns(table, unit))
        table = concatenate_tables(tables)
        if not self.regions:  # a few regions may exclude most objects, or contain them all
            self.warnings += check_parents(table, parent_rows, self.sizes)
        assert self.parents is not None
        self.warnings += [warning for warning in self.parents.warnings if warning not in self.warnings]
        return table, parent_rows

    @property
    def parent_table(self) -> Table:
        """The table with one row per parent in each plane or volume, including parents without children."""
        return self._parents[0]

    @cached_property
    def _region_assignment(self) -> RegionAssignment:
        assert self.regions is not None
        if self.is_stitched:
            centres = np.rint(np.stack([self.measurements["x"], self.measurements["y"]], axis=1)).astype(int)
        else:
            centres = np.concatenate(
                [get_centre_pixels(plane.plane_labels.objects.boxes) for plane in self.iter_planes()]
            )
        centres = centres.clip(0, np.subtract(self.stack.size[::-1], 1))
        return assign_to_regions(self.regions, centres, self.search_region, self.context)

    def list_region_members(self) -> list[np.ndarray]:
        """Return the object rows that each row of `region_table` counts."""
        return [rows for unit in self.units for rows in list_unit_members(self._region_assignment, unit)]

    @property
    def region_table(self) -> Table:
        """The table with one row per region in each plane or volume. An object counts in each region containing its
        centre.
        """
        tables = (
            build_region_table(self._region_assignment, unit, self.stack, *self.get_classification())
            for unit in self.units
        )
        return concatenate_tables(list(map(self._add_position_columns, tables, self.units)))

    def _build_context_columns(self, rows: np.ndarray) -> Table:
        """Return the background, parent and region columns for `rows` of the table."""
        units = np.searchsorted(np.cumsum([len(unit.rows) for unit in self.units]), rows, "right")
        table = {name: column[units] for name, column in self.backgrounds.items() if name.startswith("image_")}
        if self.parents is not None:
            parents, parent_rows = self._parents[0], self._parents[1][rows]
            table["parent_children"] = np.append(parents["count"], 0)[parent_rows]
            cytoplasm = {name: column for name, column in parents.items() if name.startswith("cytoplasm_")}
            table |= take_rows_or_nan(select_numeric_columns(cytoplasm), parent_rows)
        if self.regions is not None:
            table["region_name"] = self._region_assignment.innermost_names[rows]
        return table

    def _build_constant_columns(self, row_count: int, result_columns: Collection[str]) -> Table:
        """Return `columns` for a table of `row_count` rows. None of them may replace one of `result_columns`."""
        check_column_conflicts(self.columns, result_columns)
        return {
            name: np.full(row_count, value, object if isinstance(value, str) else int)
            for name, value in self.columns.items()
        }

    def _finalise_table(self, measurements: Table, rows: np.ndarray) -> Table:
        """Add ids, tracks and `columns` to the measurements of `rows`, and convert `t` and `z` to file indices."""
        table, calibration = measurements | {"id": self.ids[rows]}, self.stack.calibration
        if self.is_stack:
            table["t"] = to_file_indices(table["t"], self.stack.planes.t)
            table["z"] = to_file_indices(table["z"], self.stack.planes.z)
            if calibration.z_step is not None:
                table["z_um"] = table["z"] * calibration.z_step
            if (seconds := calibration.get_frame_times(table["t"])) is not None:
                table["t_s"] = seconds
        if self.options.t == "track":
            table |= {"track": self.tracks.tracks[rows], "parent": self.tracks.parents[rows]}
        # User scripts rely on the positions of the older columns, so the newer ones come last.
        trailing = {name: table.pop(name) for name in list(table) if name.startswith(_TRAILING_COLUMNS)}
        trailing |= self._build_context_columns(rows)
        if self.nuclei is not None:  # a cell's own cytoplasm replaces that of its parent
            trailing |= {name: table.pop(name) for name in list(table) if name.startswith(_COMPARTMENT_COLUMNS)}
            trailing |= compute_nuclear_ratios(trailing, self.stack.get_plane())
        if self.options.t == "track" and self.network_input is None:
            trailing["label"] = self.object_ids[rows]
        return table | self._build_constant_columns(len(rows), table | trailing) | trailing

    @cached_property
    def table(self) -> Table:
        """The columns of the CSV."""
        return self._finalise_table(self.measurements, np.arange(len(self)))

    def iter_table_chunks(self) -> Iterator[tuple[np.ndarray, Table]]:
        """Yield consecutive row indices with their table: all at once, or for a slide in chunks that are not cached."""
        if self.analysed_table or self.is_stack or len(self) <= TABLE_CHUNK_SIZE:
            yield np.arange(len(self)), self.analysed_table.table if self.analysed_table else self.table
            return
        for rows in iter_index_chunks(len(self), TABLE_CHUNK_SIZE):
            yield rows, self._finalise_table(self._measure_rows(rows), rows)

    @property
    def sizes(self) -> np.ndarray:
        """The area of each object in pixels, or its volume in voxels."""
        if not self.is_stack:
            return self.get_plane().plane_labels.areas
        return self.measurements["volume" if self.is_stitched else "area"]
