"""Parsers of spacing, channel names and value calibration for each TIFF dialect."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree import ElementTree

from cpn.io.images.raw import (
    Calibration,
    Columns,
    RawArray,
    apply_value_calibration,
    make_channel_names,
    make_columns,
    make_pixel_size,
    parse_decimal,
    to_microns,
    to_seconds,
)

#: Typical resolutions in dots per inch of printers, screens and office scanners.
_PRINT_DPI = (600, 720, 800, 900, 1000, 1200, 1440, 1500, 1600, 1800, 2000, 2400, 3000, 3200, 3600, 4800, 6400, 9600)
#: Slice labels that describe a stack position, as Bio-Formats writes them, or a source file.
_NON_CHANNEL_LABEL = re.compile(r"\b[czt]:\d+|\.(tiff?|png|jpe?g|czi|nd2|lif|lsm)\b|^\d+$", re.IGNORECASE)
#: ImageJ calibration functions up to this id are polynomials; 20 means none.
_IMAGEJ_MAX_POLYNOMIAL = 3


class TiffMetadata(NamedTuple):
    #: At full resolution.
    calibration: Calibration
    channel_names: tuple[str, ...] | None = None


def _parse_xml(text: str) -> ElementTree.Element:
    """Parse XML. Return an empty element if it is malformed."""
    try:
        return ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError, LookupError):
        return ElementTree.Element("none")


def _read_resolution_tags(page: Any, unit: str | None = None, y_unit: str | None = None) -> tuple[float, float] | None:
    """Return the pixel size from the resolution tags.

    Resolutions in inches are ignored, since nearly every file specifies 72 or 300 dots per inch by default. So are
    those resolutions when they are stored per centimetre.
    """
    tag_unit = {3: "cm", 4: "mm", 5: "um"}.get(int(page.resolutionunit))
    x_resolution, y_resolution = page.resolution
    if not (x_resolution > 0 and y_resolution > 0):
        return None
    pixel_size = make_pixel_size(
        to_microns(1 / y_resolution, y_unit or unit or tag_unit), to_microns(1 / x_resolution, unit or tag_unit)
    )
    if pixel_size and (unit or tag_unit) in ("cm", "mm"):
        per_cm = 1e4 / pixel_size[1]
        is_default_resolution = per_cm <= 200 and (
            unit is None or any(abs(per_cm - dpi / 2.54) < 0.5 for dpi in (72, 96, 150, 300))
        )
        if is_default_resolution or any(abs(per_cm - dpi / 2.54) < 1 for dpi in _PRINT_DPI):
            return None
    return pixel_size


def _match_ome_images(file: Any, xml: ElementTree.Element) -> dict[int, ElementTree.Element]:
    """Return the XML element of each series, keyed by the `id` of the series."""
    images = [image for image in xml.findall("{*}Image") if image.find(".//{*}TiffData") is not None]
    if len(images) == len(file.series):
        return dict(zip(map(id, file.series), images, strict=True))
    # tifffile omits images whose files are missing.
    counts = Counter(image.get("Name") for image in images)
    by_name = {image.get("Name"): image for image in images if counts[image.get("Name")] == 1}
    return {id(series): by_name[series.name] for series in file.series if series.name in by_name}


def read_ome_columns(file: Any) -> dict[int, Columns]:
    """Return the well, scene and acquisition columns of each OME-TIFF series, keyed by the `id` of the series."""
    xml = _parse_xml(file.ome_metadata or "")
    acquisitions = xml.findall("{*}Plate/{*}PlateAcquisition")
    acquisition_by_sample = {
        ref.get("ID"): acquisition.get("Name") or acquisition.get("ID")
        for acquisition in acquisitions
        if len(acquisitions) > 1
        for ref in acquisition
    }
    samples = {}
    for well in xml.iterfind("{*}Plate/{*}Well"):
        row_prefix, row = divmod(int(well.get("Row", 0)), 26)
        name = f"{chr(64 + row_prefix) if row_prefix else ''}{chr(65 + row)}{int(well.get('Column', 0)) + 1}"
        for sample in well.iterfind("{*}WellSample"):
            for reference in sample.iterfind("{*}ImageRef"):
                samples[reference.get("ID")] = make_columns(
                    well=name, acquisition=acquisition_by_sample.get(sample.get("ID"))
                )
    is_multi_image = len(xml.findall("{*}Image")) > 1
    return {
        series: samples.get(image.get("ID"), ()) + make_columns(scene=image.get("Name") if is_multi_image else None)
        for series, image in _match_ome_images(file, xml).items()
    }


def has_all_listed_planes(file: Any) -> bool:
    """Return whether the missing planes of an OME-TIFF were never acquired, rather than in a lost or truncated file."""
    listed = _parse_xml(file.ome_metadata).findall(".//{*}TiffData")
    if len({uuid.get("FileName") for data in listed for uuid in data}) <= 1:
        return True
    present = sum(page is not None for series in file.series for page in series)
    return present >= sum(int(data.get("PlaneCount", 1)) for data in listed)


def _read_ome_metadata(file: Any, series: Any) -> TiffMetadata:
    if (image := _match_ome_images(file, _parse_xml(file.ome_metadata)).get(id(series))) is None:
        return TiffMetadata(Calibration())
    pixels: Any = image.find("{*}Pixels")
    z, y, x = (to_microns(pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "ZYX")
    interval = to_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    starts: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        t = int(plane.get("TheT", 0))
        time = parse_decimal(plane.get("DeltaT")) * (to_seconds(1, plane.get("DeltaTUnit", "s")) or 0)
        starts[t] = min(time, starts.get(t, time))
    names = [channel.get("Name") or channel.get("Fluor") for channel in pixels.findall("{*}Channel")]
    calibration = Calibration(make_pixel_size(y, x), z, interval).with_timestamps(
        [starts.get(t) for t in range(len(starts))]
    )
    return TiffMetadata(calibration, make_channel_names(names))


def _read_imagej_metadata(file: Any, series: Any) -> TiffMetadata:
    metadata = file.imagej_metadata or {}
    unit = str(metadata["unit"]) if "unit" in metadata else None
    pixel_size = _read_resolution_tags(series.keyframe, unit, metadata.get("yunit"))
    # ImageJ omits its default spacing of 1, so a missing spacing may mean that Z was never calibrated.
    z_step = to_microns(metadata.get("spacing"), metadata.get("zunit", unit))
    origin = None
    if pixel_size and any(f"{axis}origin" in metadata for axis in "zyx"):  # the pixel at which coordinates are 0
        z, y, x = (-parse_decimal(metadata.get(f"{axis}origin", 0)) for axis in "zyx")
        origin = z * (z_step or 0.0), y * pixel_size[0], x * pixel_size[1]
    calibration = Calibration(
        pixel_size, z_step, to_seconds(metadata.get("finterval"), metadata.get("tunit", "s")), origin
    )
    # Slice labels are channel names only if they differ between channels and are identical in every plane.
    labels, channel_count = metadata.get("Labels", []), metadata.get("channels", 1)
    labels = [label.partition("\n")[0] for label in ([labels] if isinstance(labels, str) else labels)]
    are_channel_names = len(set(labels)) > 1 and labels == labels[:channel_count] * (len(labels) // channel_count)
    return TiffMetadata(
        calibration,
        make_channel_names(labels[:channel_count])
        if are_channel_names and not _NON_CHANNEL_LABEL.search(labels[0])
        else None,
    )


def _read_qptiff_metadata(file: Any, series: Any) -> TiffMetadata:
    """Read QPTIFF metadata. A channel is named by its biomarker, or else by its filter, which scans may reuse."""
    pages = [_parse_xml(page.description) for page in series]
    markers = [page.findtext("Biomarker") for page in pages]
    is_placeholder = len(pages) > 1 and len(set(markers)) == 1
    names = [
        page.findtext("Name") if is_placeholder or marker in (None, "", "None") else marker
        for page, marker in zip(pages, markers, strict=True)
    ]
    return TiffMetadata(Calibration(_read_resolution_tags(series.keyframe)), make_channel_names(names))


def list_scn_images(file: Any) -> list[tuple[Any, bool]]:
    """Return the XML element of each series of a Leica slide, and whether it is the overview of the whole slide."""
    images = []
    for collection in _parse_xml(file.pages.first.description).findall("{*}collection"):
        for image in collection.findall("{*}image"):
            view = image.find("{*}view")
            is_overview = view is not None and all(view.get(key) == collection.get(key) for key in ("sizeX", "sizeY"))
            images.append((image, is_overview))
    return images


def _read_scn_metadata(file: Any, series: Any) -> TiffMetadata:
    image, _ = list_scn_images(file)[file.series.index(series)]
    view, page = image.find("{*}view"), series.keyframe
    height, width = (float(view.get(key, 0)) if view is not None else 0.0 for key in ("sizeY", "sizeX"))
    pixel_size = make_pixel_size(to_microns(height / page.imagelength, "nm"), to_microns(width / page.imagewidth, "nm"))
    names = [channel.get("name") for channel in image.findall(".//{*}channels/{*}channel")]
    return TiffMetadata(Calibration(pixel_size), make_channel_names(names))


def _read_lsm_metadata(file: Any, series: Any) -> TiffMetadata:
    metadata = file.lsm_metadata
    z, y, x = (to_microns(metadata.get(f"VoxelSize{axis}"), "m") for axis in "ZYX")
    names = (metadata.get("ChannelColors") or {}).get("ColorNames", [])
    calibration = Calibration(make_pixel_size(y, x), z, to_seconds(metadata.get("TimeIntervall")))
    timestamps = metadata.get("TimeStamps", ())
    has_timestamps = len(timestamps) == metadata.get("DimensionTime")
    return TiffMetadata(
        calibration.with_timestamps(timestamps) if has_timestamps else calibration, make_channel_names(names)
    )


def _read_metamorph_metadata(
    metadata: dict[str, Any], enabled_key: str, y_key: str, x_key: str, unit_key: str
) -> TiffMetadata:
    """Read the pixel size from MetaMorph's metadata, since its resolution tags are always 72 dots per inch."""
    pixel_size = make_pixel_size(
        to_microns(metadata.get(y_key), metadata.get(unit_key)), to_microns(metadata.get(x_key), metadata.get(unit_key))
    )
    return TiffMetadata(Calibration(pixel_size if metadata.get(enabled_key) else None))


def read_tiff_metadata(file: Any, series: Any) -> TiffMetadata:
    page = series.keyframe
    if series.kind == "ome" or (file.is_ome and series.kind == "imagej"):
        return _read_ome_metadata(file, series)
    read_dialect = {"qpi": _read_qptiff_metadata, "scn": _read_scn_metadata, "lsm": _read_lsm_metadata}.get(
        series.kind, _read_imagej_metadata if file.is_imagej else None
    )
    if read_dialect is not None:
        return read_dialect(file, series)
    if match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+([eE][-+]?\d+)?)", page.description):  # Aperio
        return TiffMetadata(Calibration(make_pixel_size(to_microns(match[1]), to_microns(match[1]))))
    if file.is_stk:
        return _read_metamorph_metadata(
            file.stk_metadata, "SpatialCalibration", "YCalibration", "XCalibration", "CalibrationUnits"
        )
    if file.is_metaseries:
        metadata = {prop.get("id", ""): prop.get("value") for prop in _parse_xml(page.description).iter("prop")}
        keys = (f"spatial-calibration-{key}" for key in ("y", "x", "units"))
        return _read_metamorph_metadata(
            metadata | {"on": metadata.get("spatial-calibration-state") == "on"}, "on", *keys
        )
    return TiffMetadata(Calibration(_read_resolution_tags(page)))


def apply_imagej_calibration(raw: RawArray, metadata: dict[str, Any], as_labels: bool) -> RawArray:
    """Apply ImageJ's value calibration. For labels, apply only the offset that makes them signed."""
    function = metadata.get("cf", 20)
    if function == 20 or raw.dtype.kind == "f":
        return raw
    if function in range(_IMAGEJ_MAX_POLYNOMIAL + 1):
        coefficients = [float(metadata.get(f"c{power}", 0)) for power in range(function + 2)]
        return raw if as_labels and coefficients != [-32768, 1] else apply_value_calibration(raw, coefficients)
    warning = (
        "ImageJ's calibration of its values is not applied, since it is no polynomial. To measure calibrated values, "
        "convert it with Image > Type > 32-bit."
    )
    return replace(raw, warnings=(*raw.warnings, warning))
