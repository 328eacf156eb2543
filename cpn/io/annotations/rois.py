"""Reader and writer of ImageJ ROI files and ROI zip archives. The group of a ROI is its class.

Metadata for which ImageJ has no field is stored in the ROI properties, which ImageJ preserves on saving.
"""

import io
import math
import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cpn.io.annotations.classes import get_class_name, sanitize_name
from cpn.io.annotations.contours import (
    CONTOUR_FORMAT_VERSION,
    AnnotatedContour,
    ContourFile,
    ShapeHash,
    scale_polygons,
    validate_rings,
)
from cpn.io.images.raw import translate_read_errors
from cpn.utils.errors import InputError, check_format_version, format_list, import_optional
from cpn.utils.files import write_atomically

#: The segment types of a composite ROI's path, as in Java's PathIterator, and the number of points of each.
MOVE, LINE, QUADRATIC, CUBIC, CLOSE = range(5)
_POINTS_PER_SEGMENT = {MOVE: 1, LINE: 1, QUADRATIC: 2, CUBIC: 3, CLOSE: 0}
_NON_AREA_TYPES = ("LINE", "FREELINE", "POLYLINE", "ANGLE", "POINT")
#: ImageJ includes a pixel whose centre is exactly on an edge if that is its right or bottom edge.
_TIE_BREAK_OFFSET = (1e-4, 1e-7)
MAX_BYTES = 2**30
_INT16_MAX = 2**15 - 1
_MAX_GROUP = 255
_ROI_FORMAT_VERSION = 228
_ZIP_END_SIGNATURE = b"PK\x05\x06"


def _sample_bezier(control_points: np.ndarray) -> np.ndarray:
    t, degree = np.linspace(0, 1, 33)[1:, None], len(control_points) - 1
    terms = [math.comb(degree, i) * t**i * (1 - t) ** (degree - i) * p for i, p in enumerate(control_points)]
    return np.sum(terms, 0)


def _parse_path(values: list[float]) -> list[np.ndarray]:
    rings: list[list[Any]] = []
    offset = 0
    while offset < len(values):
        segment_type = values[offset]
        point_count = _POINTS_PER_SEGMENT[int(segment_type)] if segment_type in _POINTS_PER_SEGMENT else None
        if point_count is None or (end := offset + 1 + 2 * point_count) > len(values):
            raise ValueError("the path of a composite ROI is invalid")
        if segment_type == MOVE:
            rings.append([])
        if segment_type in (MOVE, LINE):
            rings[-1].append(values[offset + 1 : end])
        elif segment_type != CLOSE:
            rings[-1].extend(_sample_bezier(np.reshape([*rings[-1][-1], *values[offset + 1 : end]], (-1, 2))))
        offset = end
    return validate_rings([np.array(ring) for ring in rings])


def _sample_spline(handles: np.ndarray) -> np.ndarray:
    """Sample ImageJ's closed cubic spline through `handles`, which are all that the file stores.

    The spline parameter increases by the square root of the distance between handles.
    """
    from scipy.interpolate import CubicSpline

    closed = np.concatenate([handles, handles[:1]])
    distances = np.hypot(*np.diff(closed, axis=0).T)
    knots = np.append(0, np.sqrt(distances).clip(0.001).cumsum())
    samples = np.linspace(0, knots[-1], int(np.clip(distances.sum() / 2, 100, 100_000)))
    return CubicSpline(knots, closed, bc_type="periodic")(samples)


def _sample_rounded_box(roi: Any) -> np.ndarray:
    """Return the ring of an oval, or of a rectangle with optionally rounded corners."""
    if roi.subpixelrect:
        box = roi.xd, roi.yd, roi.widthd, roi.heightd
    else:
        box = roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top
    corner, extent = validate_rings([np.reshape(box, (2, 2))])[0]
    radii = extent / 2 if roi.roitype.name == "OVAL" else np.minimum(roi.rounded_rect_arc_size, extent) / 2
    count = 720 if radii.any() else 4
    angles = (np.arange(count) + 0.5) * 2 * np.pi / count
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return corner + extent / 2 + np.sign(directions) * (extent / 2 - radii) + directions * radii


def _extract_rings(roi: Any) -> list[np.ndarray] | None:
    """Return the N x (x, y) rings around the pixels that ImageJ includes in `roi`; None for points, lines and text."""
    roi_type = roi.roitype.name
    if roi_type in _NON_AREA_TYPES or roi.subtype.name in ("TEXT", "IMAGE"):
        return None
    if roi.composite and roi_type == "RECT":
        rings = _parse_path(roi.multi_coordinates.tolist())
    elif roi_type in ("RECT", "OVAL"):
        rings = [_sample_rounded_box(roi)]
    elif roi_type in ("POLYGON", "FREEHAND", "TRACED"):
        rings = validate_rings([roi.coordinates()])
        if roi.options & type(roi.options).SPLINE_FIT and len(rings[0]) > 2:
            rings = [_sample_spline(rings[0])]
    else:
        raise ValueError("unknown ROI type")
    return [ring + _TIE_BREAK_OFFSET for ring in rings if len(ring)] or None


def _read_archive(path: Path) -> tuple[list[tuple[str, bytes]], str]:
    """Return the name and content of each visible file, and the zip comment."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_BYTES:,} bytes. Split it.")
    content = path.read_bytes()
    if path.suffix.lower() == ".roi":
        return [(path.name, content)], ""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        # zipfile silently accepts a zeroed or truncated central directory.
        end = content.rfind(_ZIP_END_SIGNATURE)
        if struct.unpack_from("<H", content, end + 10)[0] != min(len(members), 0xFFFF) or (end and not members):
            raise ValueError("its zip directory is corrupt")
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise InputError(f"{path}: unpacks to more than the limit of {MAX_BYTES:,} bytes. Split it.")
        files = [(member, PurePosixPath(member.filename).name, archive.read(member)) for member in members]
        visible = [(name, data) for member, name, data in files if not member.is_dir() and not name.startswith(".")]
        return visible, archive.comment.decode(errors="replace")


def _check_not_truncated(data: bytes) -> None:
    """Reject a truncated ROI, which roifile would read without its group and plane."""
    (second_header,) = struct.unpack_from(">i", data, 60)
    if second_header:
        name, name_length, properties, properties_length = struct.unpack_from(">16xii16xii16x", data, second_header)
        if max(name + 2 * name_length, properties + 2 * properties_length) > len(data):
            raise ValueError("a ROI is truncated")


def _parse_properties(text: str) -> dict[str, str]:
    return dict(line.split(": ", 1) for line in text.splitlines() if ": " in line)


def _to_zero_based(position: int) -> int | None:
    return position - 1 if position > 0 else None


def read_rois(path: Path) -> ContourFile:
    roifile = import_optional("roifile", f"{path}: reading ImageJ ROIs")
    with translate_read_errors(path):
        files, comment = _read_archive(path)
        non_roi_files = [name for name, _ in files if not name.lower().endswith(".roi")]
        if files and len(non_roi_files) == len(files):
            raise InputError(f"{path}: contains no .roi files. Save it from ImageJ's ROI Manager.")
        rois, properties = [], _parse_properties(comment)
        for name, data in files:
            if name.lower().endswith(".roi"):
                _check_not_truncated(data)
                roi = roifile.ImagejRoi.frombytes(data)
                rois.append((roi.name or name[:-4], roi))
                properties |= _parse_properties(roi.props)
        check_format_version(path, int(properties.get("cpn_format", CONTOUR_FORMAT_VERSION)), CONTOUR_FORMAT_VERSION)
        contours = [
            AnnotatedContour(
                _extract_rings(roi),
                sanitize_name(name),
                sanitize_name(properties.get(f"class_{roi.group}", roi.group or "")),
                t=_to_zero_based(roi.t_position),
                z=_to_zero_based(roi.z_position),
                position=_to_zero_based(roi.position),
            )
            for name, roi in rois
        ]
        size = (int(properties["cpn_height"]), int(properties["cpn_width"])) if "cpn_height" in properties else None
    hashes = frozenset([properties["cpn_mark"]] if "cpn_mark" in properties else [])
    warnings = (
        [f"{path}: these files in it are not ROIs, and are passed over:{format_list(non_roi_files, 5)}"]
        if non_roi_files
        else []
    )
    return ContourFile(path, contours, size, hashes, tuple(warnings))


def _make_roi(roifile: Any, rings: list[np.ndarray]) -> Any:
    points = np.concatenate(rings)
    if len(rings) == 1 and points.max() <= _INT16_MAX:
        roi = roifile.ImagejRoi.frompoints(points.astype(np.float32 if (points % 1).any() else np.int32), name="")
        roi.roitype = roifile.ROI_TYPE.POLYGON
        return roi
    # Multiple rings, holes and large coordinates require a composite shape, which is a path of floats.
    path: list[float] = []
    for ring in rings:
        segment_types = [MOVE] + [LINE] * (len(ring) - 1)
        path += [*np.column_stack([segment_types, ring]).ravel(), CLOSE]
    roi = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.RECT, multi_coordinates=np.array(path, np.float32))
    roi.shape_roi_size = len(path)
    box = np.minimum([*np.floor(points.min(0)), *np.ceil(points.max(0))], _INT16_MAX)
    roi.left, roi.top, roi.right, roi.bottom = box.astype(int).tolist()
    return roi


def _set_plane(roi: Any, t: int | None, z: int | None) -> None:
    """Set the plane of `roi`. ImageJ uses the slice and frame in a hyperstack, and the position in a plain stack."""
    roi.t_position, roi.z_position = (0 if index is None else int(index) + 1 for index in (t, z))
    if t is None or z is None:
        roi.position = roi.t_position or roi.z_position


@contextmanager
def open_roi_writer(
    path: Path,
    class_names: Sequence[str] = (),
    scale: tuple[float, float] = (1.0, 1.0),
    size: tuple[int, int] | None = None,
) -> Iterator[Callable[..., None]]:
    """Yield a function that adds one object to a ROI zip archive.

    The name of a ROI is its id, its group is its class, and its property `class_GROUP` is the class name. `size` is the
    (H, W) of the image that the polygons refer to, and `scale` a (y, x) factor applied to them.
    """
    roifile = import_optional("roifile", "Writing ImageJ ROIs")
    shape_hash, pending_roi = ShapeHash(), None
    name_counts: Counter[str] = Counter()
    common_properties = f"cpn_format: {CONTOUR_FORMAT_VERSION}\n"
    if size is not None and tuple(scale) == (1, 1):
        common_properties += f"cpn_height: {size[0]}\ncpn_width: {size[1]}\n"
    with write_atomically(path) as partial, zipfile.ZipFile(partial, "w") as archive:

        def write_roi(roi: Any) -> None:
            suffix = f"-{name_counts[roi.name]}" if name_counts[roi.name] else ""  # an object on several planes
            name_counts[roi.name] += 1
            archive.writestr(f"{roi.name}{suffix}.roi", roi.tobytes())

        def add_object(
            object_id: int, class_id: int, polygons: list[list[np.ndarray]], t: int | None = None, z: int | None = None
        ) -> None:
            nonlocal pending_roi
            rings = [ring for polygon in scale_polygons(polygons, scale) for ring in polygon]
            roi = _make_roi(roifile, rings)
            roi.name, roi.group = str(object_id), min(class_id, _MAX_GROUP)
            roi.version, roi.props = _ROI_FORMAT_VERSION, common_properties
            if class_names:
                roi.props += f"class_{roi.group}: {get_class_name(class_id, class_names)}\n"
            _set_plane(roi, t, z)
            shape_hash.add(rings, get_class_name(class_id, class_names) if class_names else str(roi.group))
            if pending_roi is not None:
                write_roi(pending_roi)
            pending_roi = roi

        yield add_object
        hash_property = f"cpn_mark: {shape_hash}\n"
        if pending_roi is None:
            archive.comment = (common_properties + hash_property).encode()
        else:
            pending_roi.props += hash_property
            write_roi(pending_roi)
