"""`report.html`: previews of the results in a directory, flagged images first, with counts and charts."""

import base64
import math
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from cpn.measurement.preprocessing import get_evenly_spaced_indices
from cpn.measurement.result import Result
from cpn.ops import drawing
from cpn.ops.windows import Window
from cpn.prediction.batch.charts import build_well_grid

if TYPE_CHECKING:
    import jinja2

REPORT_FILENAME = "report.html"
#: The longer side of a preview. A plane larger than `_MAX_UNCROPPED_SIZE` is cropped to `_CROP_SIZE` pixels.
_PREVIEW_SIZE, _MAX_UNCROPPED_SIZE, _CROP_SIZE = 256, 4096, 1024
#: Limits of a page: previews of flagged and of other images, flagged images as text, wells, and contours.
_MAX_FLAGGED_PREVIEWS, _MAX_OTHER_PREVIEWS, _MAX_LISTED_IMAGES, _MAX_WELLS, _MAX_CONTOURS = 120, 60, 1000, 8000, 5000


class ReportEntry(NamedTuple):
    name: str
    source: str
    #: The image's rows of images.csv, one per plane or volume. Previous releases stored none without tables.
    rows: Sequence[Mapping[str, Any]]
    #: The checksum that `save_preview` returned.
    preview: int | None = None


def _get_preview_path(directory: Path, name: str) -> Path:
    return directory / ".cpn" / "previews" / f"{name}.jpg"


def count_objects(result: Result) -> list[dict[str, Any]]:
    """Return the `count` of each row of images.csv without measuring, for a job that writes no tables."""
    depths = range(result.stack.depth)
    frames = ([result.get_plane(t, z).rows for z in depths] for t in range(result.stack.frames))
    if result.is_stitched:
        return [{"count": len(np.unique(np.concatenate(planes)))} for planes in frames]
    return [{"count": len(rows)} for planes in frames for rows in planes]


def save_preview(directory: Path, name: str, result: Result) -> int:
    """Save a preview of `result`, or of its middle plane, for the reports of this and later jobs.

    Return its checksum. The result's record stores it, so that a preview from a killed job is never shown.
    """
    stack, plane_index = result.stack, (result.stack.frames // 2, result.stack.depth // 2)
    plane_labels, window = result.get_plane(*plane_index).plane_labels, Window.from_size(stack.size)
    if max(stack.size) > _MAX_UNCROPPED_SIZE:
        left, top = (
            plane_labels.objects.boxes[len(plane_labels) // 2, :2]
            if len(plane_labels)
            else np.divide(stack.size[::-1], 2)
        )
        top, left = (
            int(np.clip(position - _CROP_SIZE / 2, 0, max(n - _CROP_SIZE, 0)))
            for position, n in zip((top, left), stack.size, strict=True)
        )
        window = Window(top, left, top + _CROP_SIZE, left + _CROP_SIZE).clip(stack.size)
    step = max(window.size) // _PREVIEW_SIZE or 1
    pixels = stack.get_plane(*plane_index).read(window)[::step, ::step]
    display = drawing.DisplayTransform.from_sample(
        pixels[::3, ::3], stack.is_rgb, result.network_input.channels if result.network_input else None
    )
    preview = drawing.resize_to_side(display(pixels), _PREVIEW_SIZE)[0]
    visible_indices = np.flatnonzero(window.intersects(plane_labels.objects.boxes))
    contours = plane_labels.read_contours(visible_indices[:: len(visible_indices) // _MAX_CONTOURS + 1]) - (
        window.left,
        window.top,
    )
    drawing.draw_contours(
        preview, contours[:, :: max(plane_labels.samples // 16, 1)], _PREVIEW_SIZE / max(window.size), thin=True
    )
    data = cv2.imencode(".jpg", preview[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()
    path = _get_preview_path(directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return zlib.crc32(data)


def _load_preview(directory: Path, image: ReportEntry) -> str | None:
    try:
        data = _get_preview_path(directory, image.name).read_bytes()
    except OSError:
        return None
    return base64.b64encode(data).decode() if zlib.crc32(data) == image.preview else None


def _get_mean_count(image: ReportEntry) -> float:
    """Return the object count of an image; for a stack, the mean over its planes or volumes."""
    valid_counts = [row["count"] for row in image.rows if row.get("count") is not None]
    return sum(valid_counts) / max(len(valid_counts), 1)


def _get_warning_codes(image: ReportEntry) -> list[str]:
    return list(dict.fromkeys(code for row in image.rows for code in row.get("warnings") or ()))


def _interleave_by_warnings(flagged: Mapping[int, list[str]]) -> list[int]:
    """Order images round-robin by their set of warnings, so that rare sets appear early."""
    occurrences: Counter[tuple[str, ...]] = Counter()
    sort_keys = {}
    for index, warning_codes in flagged.items():
        sort_keys[index] = occurrences[tuple(warning_codes)], -len(warning_codes)
        occurrences[tuple(warning_codes)] += 1
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _get_plate_key(image: ReportEntry) -> str:
    """Return a key for the image's plate and acquisition, so that wells of different plates are not summed."""
    row, source = image.rows[0], image.source
    if "plate" in row:
        plate = str(row["plate"])
    elif (end := source.lower().rfind(".zarr" + os.sep)) >= 0:
        plate = source[: end + len(".zarr")]
    elif "position" in row and str(row["well"]) not in os.path.basename(source):
        plate = re.sub(r"#\d+$", "", source)
    else:  # the image's directory, or the parent of the well's directory
        well_pattern = re.escape(os.sep + str(row["well"])) + r"(?![0-9A-Za-z]).*"
        plate = re.sub(well_pattern, "", os.path.dirname(source))
    return f"{plate}, {row['acquisition']}" if row.get("acquisition") else plate


class _Well(NamedTuple):
    name: str
    objects: float
    images: int
    flagged_count: int


def _build_plates(images: Sequence[ReportEntry], flagged: Mapping[int, list[str]]) -> tuple[list[dict[str, Any]], int]:
    """Return the plates to render, and the number of plates omitted because of `_MAX_WELLS`."""
    plates: dict[str, dict[str, _Well]] = defaultdict(dict)
    for index, image in enumerate(images):
        if name := str(image.rows[0].get("well") or ""):
            wells = plates[_get_plate_key(image)]
            well = wells.get(name, _Well(name, 0, 0, 0))
            wells[name] = _Well(
                name, well.objects + _get_mean_count(image), well.images + 1, well.flagged_count + (index in flagged)
            )
    rendered, remaining_wells = [], _MAX_WELLS
    for plate, wells in sorted(plates.items()):
        columns, rows = build_well_grid(wells)
        if (remaining_wells := remaining_wells - sum(len(row) for _, row in rows)) < 0:
            break
        max_density = max(well.objects / well.images for well in wells.values()) or 1
        rendered.append({"name": plate, "columns": columns, "rows": rows, "max_density": max_density})
    return rendered, len(plates) - len(rendered)


def _count_classes(images: Sequence[ReportEntry]) -> list[dict[str, Any]]:
    """Return the name, the overlay colour, the object count and the fraction of each class that has a count."""
    counts: dict[str, int | None] = {}
    for row in (row for image in images for row in image.rows):
        for column in (column for column in row if column.startswith("count_")):
            previous = counts.get(column)
            counts[column] = previous if row[column] is None else (previous or 0) + row[column]
    total = sum(filter(None, counts.values())) or 1
    return [
        {
            "name": column.removeprefix("count_"),
            "colour": bytes(colour).hex(),
            "count": count,
            "fraction": (count or 0) / total,
        }
        for (column, count), colour in zip(counts.items(), cycle(drawing.PALETTE))
    ]


@cache
def load_template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cpn.prediction.batch", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = lambda value: f"{math.floor(value + 0.5):,}"
    return environment.get_template(REPORT_FILENAME)


def write_report(
    path: Path,
    directory: Path,
    images: Sequence[ReportEntry],
    models: Sequence[str] = (),
    group_charts: Mapping[str, Any] | None = None,
    histograms: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Write the report for the results in `directory` as a self-contained HTML page without scripts."""
    uncounted, images = sum(not image.rows for image in images), [image for image in images if image.rows]
    flagged = {
        index: warning_codes for index, image in enumerate(images) if (warning_codes := _get_warning_codes(image))
    }
    ranked, object_counts = _interleave_by_warnings(flagged), np.array([_get_mean_count(image) for image in images])
    others = [index for index in np.argsort(object_counts, kind="stable").tolist() if index not in flagged]

    def build_card(index: int, with_preview: bool = True) -> dict[str, Any]:
        image = images[index]
        preview = _load_preview(directory, image) if with_preview else None
        return {
            "name": image.name,
            "count": object_counts[index],
            "rows": len(image.rows),
            "warnings": flagged.get(index, ()),
            "preview": preview,
        }

    plates, omitted_plate_count = _build_plates(images, flagged)
    page = load_template().render(
        images=len(images),
        objects=object_counts.sum(),
        spread=np.percentile(object_counts, [0, 50, 100]) if len(images) else None,
        stacks=any(len(image.rows) > 1 for image in images),
        models=models,
        uncounted=uncounted,
        warning_counts=Counter(
            warning_type for warning_codes in flagged.values() for warning_type in warning_codes
        ).most_common(50),
        flagged_count=len(flagged),
        flagged_cards=[build_card(index) for index in ranked[:_MAX_FLAGGED_PREVIEWS]],
        listed=[
            build_card(index, with_preview=False)
            for index in ranked[_MAX_FLAGGED_PREVIEWS : _MAX_FLAGGED_PREVIEWS + _MAX_LISTED_IMAGES]
        ],
        other_cards=[
            build_card(others[position]) for position in get_evenly_spaced_indices(len(others), _MAX_OTHER_PREVIEWS)
        ]
        if others
        else [],
        classes=_count_classes(images),
        group_charts=group_charts,
        histograms=histograms,
        plates=plates,
        more_plates=omitted_plate_count,
    )
    path.write_text(page, encoding="utf-8", errors="replace")
