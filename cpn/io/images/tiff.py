"""Reader of TIFF variants: plain, BigTIFF, tiled, ImageJ, OME, Micro-Manager and slide pyramids."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from cpn.io.filenames import CONVERSION_ADVICE
from cpn.io.images import micromanager
from cpn.io.images.raw import (
    PHASES_AVERAGED_WARNING,
    CachedDecoder,
    ImagePosition,
    RawArray,
    SliceIndex,
    SliceReader,
    apply_acquired_mask,
    average_along_axis,
    cache_per_file,
    check_level,
    select_series,
)
from cpn.io.images.tiff_metadata import (
    apply_imagej_calibration,
    has_all_listed_planes,
    list_scn_images,
    read_ome_columns,
    read_tiff_metadata,
)
from cpn.io.images.tiff_pages import SeriesReader, check_segments, suppress_tifffile_log
from cpn.utils.errors import InputError

#: tifffile's axis letters for stage positions and mosaic tiles, by series kind. In OME, P is a phase.
_POSITION_AXES = {"lsm": "RPM", "shaped": "RPM", "ome": "RM"}
#: The pixel limit for decoding an image to compare it with a thumbnail: for strips, and for tiles (slides).
_MAX_COMPARED_PIXELS, _MAX_COMPARED_TILED_PIXELS = 2**27, 2**24
_AUXILIARY_SERIES_NAME = re.compile(r"(thumbnail|label|macro|overview)( image)?|map", re.IGNORECASE)
_AXIS_LETTERS = {"Y": "Y", "X": "X", "C": "C", "S": "C", "Z": "Z", "T": "T"}
_UNSUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)


class _TiffImage(NamedTuple):
    """The image that one value of the setting `series` selects."""

    series: Any
    #: Its index along each position axis of the series, keyed by axis.
    coordinates: dict[int, int]
    #: False for a thumbnail or slide label, and for an image in other files of the data set.
    is_primary: bool


def _check_pages(file: Any) -> None:
    """Reject a file with a corrupt page chain. tifffile would continue with the pages before the corrupt link."""
    if not len(file.pages):
        raise ValueError("it contains no image")
    if not file.is_scanimage:  # ScanImage page offsets are computed, not chained
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise ValueError(f"its page chain is truncated after page {len(file.pages)}")
    # If the ImageJ header has no plane count, tifffile decodes every page with the layout of the first.
    lacks_plane_count = len(file.pages) > 1 and file.is_imagej and (file.imagej_metadata or {}).get("images", 1) == 1
    if lacks_plane_count and not file.is_ome and len({page.aspage().hash for page in file.pages}) > 1:
        raise InputError(f"{file.filehandle.path}: holds images of different sizes or types. Save each as a file.")


def _read_companion_xml(file: Any, path: Path) -> str | None:
    """Return the OME-XML of a data set that stores it in a separate file, otherwise None."""
    match = re.search(r'<BinaryOnly[^>]*MetadataFile="([^"]+)"', file.ome_metadata or "")
    if match is None or not (source := path.with_name(os.path.basename(match[1]))).is_file():
        return None
    return source.read_text("utf-8") if source.suffix.lower() == ".ome" else tifffile.tiffcomment(source)


def _is_misnamed_ndpi(path: Path) -> bool:
    """Return whether an .ndpi file is a plain TIFF, whose offsets tifffile would misread as 64-bit NDPI offsets."""
    if path.suffix.lower() != ".ndpi":
        return False
    with path.open("rb") as file:
        return struct.unpack("<4xQ", file.read(12))[0] >= path.stat().st_size


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    options: dict[str, Any] = {"is_ndpi": False} if _is_misnamed_ndpi(path) else {}
    with suppress_tifffile_log(), tifffile.TiffFile(path, **options) as file:
        _check_pages(file)
        if (xml := _read_companion_xml(file, path)) is None:
            yield file
        else:
            with tifffile.TiffFile(path, omexml=xml) as file_with_xml:
                yield file_with_xml


def _compute_block_means(series: Any) -> np.ndarray:
    """Return the mean intensities of the first plane on a grid of 8 x 8 blocks."""
    page = series.keyframe
    bands = np.array_split(page.asarray(squeeze=False, maxworkers=1), 8, axis=2)
    return np.array([part.mean() for band in bands for part in np.array_split(band, 8, axis=3)])


def _is_downsampled_copy(series: Any, main: Any) -> bool:
    """Return whether `series` is a thumbnail or pyramid level: it is tagged as one, or correlates with `main`."""
    page, main_page = series.keyframe, main.keyframe
    if page.is_reduced:
        return True
    ratio = main_page.imagewidth / page.imagewidth
    if ratio < 1.4 or abs(main_page.imagelength / ratio - page.imagelength) > 2:
        return False
    max_pixels = _MAX_COMPARED_TILED_PIXELS if main_page.is_tiled else _MAX_COMPARED_PIXELS
    if main_page.imagelength * main_page.imagewidth > max_pixels or min(page.imagelength, page.imagewidth) < 8:
        return True
    series_means, main_means = _compute_block_means(series), _compute_block_means(main)
    if not (series_means.std() and main_means.std()):
        return bool(series_means.std() == main_means.std())
    return bool(np.corrcoef(series_means, main_means)[0, 1] > 0.7)


def _list_series_files(series: Any) -> tuple[str, ...]:
    """Return the files of a multi-file series, or an empty tuple for a single file."""
    if not series.is_multifile:
        return ()
    return tuple(sorted({page.parent.filehandle.path for page in series if page is not None}))


def _is_primary_series(file: Any, index: int, series: Any) -> bool:
    if series.kind == "scn":
        overviews = [is_overview for _, is_overview in list_scn_images(file)]
        return not overviews[index] or all(overviews)
    if file.filehandle.path not in (_list_series_files(series) or [series.keyframe.parent.filehandle.path]):
        return False
    if index == 0:
        return True
    if series.kind in ("svs", "qpi", "bif", "lsm", "ndpi", "philips") or _AUXILIARY_SERIES_NAME.fullmatch(series.name):
        return series.kind == "ndpi" and not series.name and not _is_downsampled_copy(series, file.series[0])
    return series.kind == "ome" or not _is_downsampled_copy(series, file.series[0])


def _find_unlisted_pages(file: Any) -> list[Any]:
    """Return the pages that the ImageJ or OME header does not list, each as a series."""
    main = file.series[0]
    if main.kind == "imagej":
        listed = set(range(main.size // main.keyframe.size))
    elif main.kind == "ome":
        listed = {page.index for series in file.series for page in series if page is not None and page.parent is file}
    else:
        return []
    indices = (index for index in range(len(file.pages)) if index not in listed)
    return [tifffile.TiffPageSeries([file.pages[index].aspage()], kind="unlisted") for index in indices]


def _list_images(file: Any) -> list[_TiffImage]:
    if not file.series:
        raise ValueError("it contains no image")
    if file.is_imagej and not file.is_ome and file.series[0].kind == "generic":
        raise ValueError("it has fewer planes than its ImageJ header specifies")
    images, extra_images = [], []
    for index, series in enumerate(file.series):
        axes = [axis for axis, letter in enumerate(series.axes) if letter in _POSITION_AXES.get(series.kind, "")]
        is_primary = _is_primary_series(file, index, series)
        for coordinates in np.ndindex(*(series.shape[axis] for axis in axes)):
            images.append(_TiffImage(series, dict(zip(axes, coordinates, strict=True)), is_primary))
        if series.kind in ("generic", "shaped"):  # tifffile treats any half-size image as a pyramid level
            extra_images += [
                _TiffImage(level, {}, True) for level in series.levels[1:] if not _is_downsampled_copy(level, series)
            ]
    extra_images += [
        _TiffImage(series, {}, True)
        for series in _find_unlisted_pages(file)
        if not _is_downsampled_copy(series, file.series[0])
    ]
    return images + extra_images


def _is_trivially_single_image(path: Path) -> bool:
    """Return whether the first page proves that the file has one image. This is twenty times faster than tifffile."""
    with path.open("rb", buffering=0) as file:
        header = file.read(16)
        byte_order, is_bigtiff = "<" if header[:1] == b"I" else ">", b"+" in header[2:4]
        offset_struct, count_struct, tag_struct = (
            struct.Struct(byte_order + code) for code in (("Q", "Q", "HHQQ") if is_bigtiff else ("I", "H", "HHII"))
        )
        file.seek(offset_struct.unpack_from(header, offset_struct.size)[0])
        length = min(count_struct.unpack(file.read(count_struct.size))[0], 4096) * tag_struct.size
        data = file.read(length + offset_struct.size)
        tags = {code: (size, value) for code, _, size, value in tag_struct.iter_unpack(data[:length])}
        size, start = tags.get(tifffile.TIFF.TAGS["ImageDescription"], (0, 0))
        file.seek(start if size > offset_struct.size else 0)
        description = file.read(min(size, 2**20)) if size > offset_struct.size else b""
    if tifffile.TIFF.TAGS["MicroManagerMetadata"] in tags or size > 2**20:
        return False
    if b"OME" in description:
        is_single = (
            description.count(b"<Image ") == 1 and b"<Modulo" not in description and b"<Plate" not in description
        )
        return is_single and len(set(re.findall(b'FileName="[^"]*"', description))) <= 1
    return description.startswith(b"ImageJ=") or not any(data[length:])


def list_positions(path: Path) -> list[ImagePosition]:
    if path.suffix.lower() != ".ndpi" and _is_trivially_single_image(path):
        return [ImagePosition(0)]
    with _open_tiff(path) as file:
        if micromanager.has_index(file):
            return micromanager.list_positions(path, file)
        columns = read_ome_columns(file)
        return [
            ImagePosition(index, _list_series_files(image.series), columns=columns.get(id(image.series), ()))
            for index, image in enumerate(_list_images(file))
            if image.is_primary
        ]


def _decode_series(path: Path, series: int, level: int) -> np.ndarray:
    with _open_tiff(path) as file:
        image = _list_images(file)[series].series.levels[level]
        check_segments(image)
        return image.asarray(maxworkers=1)


def _read_position(read: SliceReader, coordinates: dict[int, int], index: SliceIndex) -> np.ndarray:
    return read(
        tuple(
            slice(coordinates[axis], coordinates[axis] + 1) if axis in coordinates else s
            for axis, s in enumerate(index)
        )
    )


def _read_mean(read: SliceReader, axis: int, index: SliceIndex) -> np.ndarray:
    return average_along_axis(read((*index[:axis], slice(None), *index[axis + 1 :])), axis)


def _read_palette_colours(raw: RawArray, palette: np.ndarray, index: SliceIndex) -> np.ndarray:
    return palette[raw.read(index[:-1]).astype(np.intp)][..., index[-1]]


def _read_with_channel_axis(read: SliceReader, index: SliceIndex) -> np.ndarray:
    return read(index[:-1])[..., None].repeat(3, -1)[..., index[-1]]


def _apply_palette(raw: RawArray, colormap: np.ndarray) -> RawArray:
    """Apply an indexed-colour palette. A smooth palette is only a lookup table for intensities, and is ignored."""
    palette = (colormap.T >> 8 if colormap.max() > 255 else colormap.T).astype(np.uint8)
    steps = abs(np.diff(palette[palette.any(1)].astype(int), axis=0)).max(1)
    if raw.axes != "YX" or not len(steps) or np.median(steps) <= max(8, 512 / len(palette)):
        return raw
    read = partial(_read_palette_colours, raw, palette)
    raw = raw.wrap_reads(_read_with_channel_axis)
    return replace(raw, shape=(*raw.shape, 3), dtype=palette.dtype, read=read, axes="YXC", is_colour=True)


def _check_encoding(path: Path, page: Any) -> None:
    if page.compression not in TIFF.DECOMPRESSORS and page.compression in list(COMPRESSION):
        raise InputError(
            f"{path}: cpn cannot decode its compression, {COMPRESSION(page.compression).name}. {CONVERSION_ADVICE}"
        )
    plain_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression not in TIFF.IMAGE_COMPRESSIONS
    if plain_ycbcr or page.photometric in _UNSUPPORTED_PHOTOMETRICS:
        raise InputError(f"{path}: its colours are stored as CMYK, Lab or YCbCr. Save it as RGB or greyscale.")


def _collect_warnings(file: Any, page: Any) -> tuple[str, ...]:
    if file.is_bif:
        return ("the overlapping tiles of a Ventana slide are not stitched, so cells at their seams can be doubled.",)
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags and not file.is_imagej:
        return ("it is marked as showing 0 as white. The stored values are used, as ImageJ measures them.",)
    return ()


def _build_raw_array(path: Path, file: Any, series: int | None, level: int, as_labels: bool) -> RawArray:
    images = _list_images(file)
    series = select_series(path, series, [index for index, entry in enumerate(images) if entry.is_primary], len(images))
    full_series, coordinates, _ = images[series]
    check_level(path, level, len(full_series.levels))
    image = full_series.levels[level]
    keyframe = image.keyframe
    _check_encoding(path, keyframe)
    pages = SeriesReader.from_series(image, allow_missing=image.kind == "ome" and has_all_listed_planes(file))
    calibration, names = read_tiff_metadata(file, full_series)
    y_factor = full_series.keyframe.imagelength / keyframe.imagelength
    x_factor = full_series.keyframe.imagewidth / keyframe.imagewidth
    pixel_size = calibration.pixel_size and (calibration.pixel_size[0] * y_factor, calibration.pixel_size[1] * x_factor)
    axes = "".join(_AXIS_LETTERS.get(axis, "?") for axis in image.axes)
    # For an array written without axes, tifffile labels the last two axes Y and X, and three planes as colours.
    lacks_axes = image.kind == "shaped" and not any("axes" in metadata for metadata in file.shaped_metadata)
    axes_are_guessed = lacks_axes and ("Q" in image.axes or image.axes == "SYX")
    orientation = keyframe.tags.valueof("Orientation", 1)
    raw = RawArray(
        image.shape,
        image.dtype,
        pages.read if pages else CachedDecoder(path, image.shape, partial(_decode_series, path, series, level)),
        axes=None if axes_are_guessed else axes,
        supports_windows=pages is not None and pages.supports_windows,
        alpha="marked" if any(extra in (1, 2) for extra in keyframe.extrasamples[-1:]) else None,
        calibration=replace(calibration, pixel_size=pixel_size, level_factor=(y_factor, x_factor)),
        channel_names=names,
        full_size=(full_series.keyframe.imagelength, full_series.keyframe.imagewidth) if level else None,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        warnings=_collect_warnings(file, keyframe),
        read_missing=pages.read_missing if pages and pages.has_absent_tiles else None,
    )
    if coordinates:
        shape = tuple(1 if axis in coordinates else length for axis, length in enumerate(raw.shape))
        raw = replace(raw.wrap_reads(_read_position, coordinates), shape=shape)
    if image.kind == "ome" and (phase := image.axes.find("P")) >= 0:
        shape, warnings = (*raw.shape[:phase], 1, *raw.shape[phase + 1 :]), (*raw.warnings, PHASES_AVERAGED_WARNING)
        raw = replace(raw.wrap_reads(_read_mean, phase), shape=shape, warnings=warnings)
    if pages and not all(pages.pages):
        raw = apply_acquired_mask(path, raw, pages.get_acquired_mask(axes))
    if keyframe.photometric == PHOTOMETRIC.PALETTE and image.kind in ("generic", "uniform", "shaped") and not as_labels:
        raw = _apply_palette(raw, keyframe.colormap)
    return apply_imagej_calibration(raw, file.imagej_metadata or {}, as_labels)


@cache_per_file
def _parse_tiff(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    with _open_tiff(path) as file:
        if micromanager.has_index(file):
            check_level(path, level, 1)
            return micromanager.open_acquisition(path, file, series)
        return _build_raw_array(path, file, series, level, as_labels)


def _read_pixels(path: Path, series: int | None, level: int, as_labels: bool, index: SliceIndex) -> np.ndarray:
    return _parse_tiff(path, series, level, as_labels).read(index)


def _read_missing(path: Path, series: int | None, level: int, as_labels: bool, index: SliceIndex) -> np.ndarray:
    read_missing = _parse_tiff(path, series, level, as_labels).read_missing
    assert read_missing is not None
    return read_missing(index)


def open_array(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    raw = _parse_tiff(path, series, level, as_labels)
    arguments = path, series, level, as_labels
    read_missing = raw.read_missing and partial(_read_missing, *arguments)
    return replace(raw, read=partial(_read_pixels, *arguments), read_missing=read_missing)
