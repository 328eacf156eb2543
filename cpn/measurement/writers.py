"""One writer per output format. An object has the same id in every format.

Writers import their libraries lazily, to reduce the start-up time.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpn.io.annotations.contour_labels import LabelCanvas
from cpn.io.filenames import NUCLEI_SUFFIX
from cpn.measurement.features import group_by_block, iter_masks
from cpn.measurement.options import Options
from cpn.measurement.overlay import render_overlay
from cpn.measurement.result import Result
from cpn.measurement.tables import select_numeric_columns, to_row_dicts, write_tables
from cpn.ops.raster import trace_polygons
from cpn.ops.windows import Window
from cpn.utils.errors import InputError, format_suggestion, import_optional

log = logging.getLogger(__name__)


def _write_labels(
    write: Callable[..., None], path: Path, result: Result, read: Callable[[int, int, Window], np.ndarray]
) -> None:
    dtype = np.result_type(np.uint16, np.min_scalar_type(result.ids.max(initial=0)))
    write(path, read, result.shape, dtype, result.stack.calibration)


def write_tiff(path: Path, result: Result, read: Callable[..., np.ndarray] = Result.read_object_labels) -> None:
    """Write the labels that the method `read` of `result` returns."""
    from cpn.io.images.tiff_writer import write_label_stack

    write = partial(write_label_stack, threads=result.threads, workers=result.workers)
    _write_labels(write, path, result, partial(read, result))


def write_nuclei(path: Path, result: Result) -> None:
    """Write the nuclei with the ids of their cells, or nothing if the image has no nuclear channel."""
    if result.nuclei is not None:
        write_tiff(path, result, Result.read_nucleus_labels)


def write_zarr_classes(path: Path, result: Result) -> None:
    """Replace the classes in the properties of an OME-Zarr label image, where napari displays them."""
    root = import_optional("zarr", "OME-Zarr").open_group(str(path), mode="r+")
    metadata = {key: value for key, value in root.attrs["image-label"].items() if key != "properties"}
    if result.class_names or (result.analysed_table and result.analysed_table.class_names):
        (classes, class_names), (ids, first_rows) = result.get_classification(), np.unique(result.ids, True)
        metadata["properties"] = [
            {"label-value": object_id, "class": class_id, "class_name": class_names[class_id - 1]}
            for object_id, class_id in zip(ids.tolist(), classes[first_rows].tolist(), strict=True)
            if class_id <= len(class_names)
        ]
    root.attrs["image-label"] = metadata


def write_zarr(path: Path, result: Result) -> None:
    from cpn.io.images.zarr import write_label_stack

    _write_labels(write_label_stack, path, result, result.read_object_labels)
    write_zarr_classes(path, result)


def write_h5_classes(path: Path, result: Result) -> None:
    from cpn.measurement import h5_writer

    h5_writer.replace_classes(path, result)


def write_h5(path: Path, result: Result) -> None:
    from cpn.measurement import h5_writer

    h5_writer.write_h5(path, result)


class _PolygonBatch(NamedTuple):
    """A batch of objects from one plane, as polygons along the pixel edges of the label image."""

    rows: np.ndarray
    polygons: list[Any]
    #: (t, z) as indexed in the image file; None for an axis that is not recorded in the output.
    plane_index: tuple[int | None, int | None]


def _iter_polygon_batches(result: Result, rows: np.ndarray, editable: bool) -> Iterator[_PolygonBatch]:
    """Yield the polygons of consecutive `rows`, block by block."""
    records_planes = editable or result.options.t is not None or result.options.z is not None
    for plane in result.iter_planes() if len(rows) else ():
        canvas = LabelCanvas.from_image(result.stack.get_plane(plane.t, plane.z))
        plane_index = (canvas.t, canvas.z) if records_planes else (None, None)
        selected = np.flatnonzero((plane.rows >= rows[0]) & (plane.rows <= rows[-1]))
        for indices, _ in group_by_block(plane.plane_labels, selected):
            result.context.raise_if_stopped()
            polygons = [trace_polygons(mask) for _, mask in iter_masks(plane.plane_labels, indices)]
            yield _PolygonBatch(plane.rows[indices], polygons, plane_index)


def _get_polygon_scale(result: Result, editable: bool) -> tuple[float, float]:
    """Return the (y, x) factors that are applied to polygon coordinates."""
    return result.stack.calibration.level_factor if editable or result.options.full_resolution else (1.0, 1.0)


def write_rois(path: Path, result: Result, editable: bool = False) -> None:
    """Write a zip of ImageJ ROIs.

    `editable` ROIs are intended for correction: they record their plane and use full-resolution coordinates.
    """
    from cpn.io.annotations import rois

    ids, (classes, class_names) = result.ids, result.get_classification()
    with rois.open_roi_writer(path, class_names, _get_polygon_scale(result, editable), result.stack.size) as add_object:
        for batch in _iter_polygon_batches(result, np.arange(len(result)), editable):
            for row, polygons in zip(batch.rows, batch.polygons, strict=True):
                add_object(int(ids[row]), int(classes[row]), polygons, *batch.plane_index)


def write_geojson(path: Path, result: Result, editable: bool = False) -> None:
    """Write QuPath detections with measurements.

    With `editable`, write annotations without measurements instead, in the same coordinates as `write_rois`.
    """
    from cpn.io.annotations import geojson

    ids, (classes, class_names) = result.ids, result.get_classification()
    parts = [(np.arange(len(result)), {})] if editable else result.iter_table_chunks()
    with geojson.open_geojson_writer(
        path, class_names, _get_polygon_scale(result, editable), result.stack.size, editable
    ) as add_object:
        for rows, table in parts:
            for batch in _iter_polygon_batches(result, rows, editable):
                measurements = to_row_dicts(select_numeric_columns(table), batch.rows - rows[0])
                for row, polygons, values in zip(batch.rows, batch.polygons, measurements, strict=True):
                    add_object(int(ids[row]), int(classes[row]), polygons, values, *batch.plane_index)


def write_csv(path: Path, result: Result) -> None:
    write_tables(path, (table for _, table in result.iter_table_chunks()))


def write_overlay(path: Path, result: Result) -> None:
    from cpn.io.images.pillow import write_png

    write_png(path, render_overlay(result))


def write_ctc(path: Path, result: Result) -> None:
    from cpn.measurement import ctc_writer

    ctc_writer.write_ctc(path, result)


def write_tracks(path: Path, result: Result) -> None:
    write_tables(path, [result.track_table])


def write_parents(path: Path, result: Result) -> None:
    write_tables(path, [result.parent_table])


def write_regions(path: Path, result: Result) -> None:
    """Write the region table, or nothing if the annotations contain no named regions."""
    if result.regions is not None:
        write_tables(path, [result.region_table])


class OutputFormat(NamedTuple):
    #: Appended to the image's name.
    suffix: str
    write: Callable[[Path, Result], None]
    #: The file extensions that select this format in `Prediction.save`.
    extensions: tuple[str, ...]
    #: The optional library that the writer imports.
    required_library: str | None = None
    #: What a result must contain: "tracks", "ring", "nuclei", "parents" or "regions".
    required_content: str | None = None
    #: Replaces only the classes in an existing file.
    write_classes: Callable[[Path, Result], None] | None = None


FORMATS = {
    "tiff": OutputFormat("_label.tiff", write_tiff, (".tif", ".tiff")),
    "h5": OutputFormat("_contours.h5", write_h5, (".h5", ".hdf5"), write_classes=write_h5_classes),
    "rois": OutputFormat("_rois.zip", write_rois, (".zip",), "roifile"),
    "geojson": OutputFormat(".geojson", write_geojson, (".geojson", ".json"), "shapely"),
    "csv": OutputFormat("_cells.csv", write_csv, (".csv",)),
    "zarr": OutputFormat("_label.ome.zarr", write_zarr, (".zarr",), "zarr", write_classes=write_zarr_classes),
    "overlay": OutputFormat("_overlay.png", write_overlay, (".png",)),
    "ctc": OutputFormat("_ctc", write_ctc, (), required_content="tracks"),
    "tracks": OutputFormat("_tracks.csv", write_tracks, (), required_content="tracks"),
    "rings": OutputFormat(
        "_rings.tiff", partial(write_tiff, read=Result.read_ring_labels), (), required_content="ring"
    ),
    "nuclei": OutputFormat(NUCLEI_SUFFIX, write_nuclei, (), required_content="nuclei"),
    "parents": OutputFormat("_parents.csv", write_parents, (), required_content="parents"),
    "regions": OutputFormat("_regions.csv", write_regions, (), required_content="regions"),
}
SUFFIXES = {name: output_format.suffix for name, output_format in FORMATS.items()}
_REQUIREMENT_HINTS = {
    "tracks": "requires tracks. Add --t track",
    "ring": "requires rings. Add --ring",
    "nuclei": "requires cells that were segmented with a nuclear channel. It is written with tiff or zarr",
    "parents": "requires parents. Add --parents",
    "regions": "requires named regions. Pass annotations as --mask or --parents",
}


def get_available_content(options: Options) -> set[str]:
    """Return the values of `OutputFormat.required_content` that results of `options` can contain."""
    content = {"tracks": options.t == "track", "ring": options.is_specified("ring"), "parents": options.parents}
    return {name for name, value in (content | {"regions": options.parents or options.mask}).items() if value}


def parse_formats(formats: str | Sequence[str], available_content: Collection[str] = ()) -> list[str]:
    """Parse and validate a comma-separated string or a sequence of formats. Tracking always adds its own formats."""
    requested = formats.split(",") if isinstance(formats, str) else formats
    names = [str(name).strip().lower() for name in requested] or [""]
    selectable = [name for name, output_format in FORMATS.items() if output_format.required_content in (None, "ring")]
    for name in names:
        if name not in FORMATS:
            raise InputError(
                f'There is no format "{name}". Choose from '
                f"{', '.join(selectable)}.{format_suggestion(name, selectable)}"
            )
        if (content := FORMATS[name].required_content) is not None and content not in available_content:
            raise InputError(f"The format {name} {_REQUIREMENT_HINTS[content]}.")
        if (library := FORMATS[name].required_library) is not None:
            import_optional(library, f"The format {name}")
    if "tracks" in available_content:
        names += [name for name, output_format in FORMATS.items() if output_format.required_content == "tracks"]
    return list(dict.fromkeys(names))


def warn_about_level(options: Options, formats: Sequence[str]) -> None:
    if options.level and not options.full_resolution and {"rois", "geojson"} & set(formats):
        log.warning(
            "The contours are in the pixels of level %d, so they will not match the full-resolution slide in QuPath or "
            "ImageJ. Add --full-resolution to convert them.",
            options.level,
        )
