"""Reader and writer of QuPath GeoJSON. Coordinates are in pixels of the full-resolution image."""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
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
from cpn.ops.drawing import PALETTE
from cpn.utils.errors import InputError, check_format_version, import_optional, summarize_error
from cpn.utils.files import read_json, write_atomically

_NON_AREA_TYPES = ("Point", "MultiPoint", "LineString", "MultiLineString")
#: QuPath 0.2 stores an object's type as the feature's `id`.
_LEGACY_OBJECT_TYPES = {
    "PathAnnotationObject": "annotation",
    "PathCellObject": "cell",
    "PathDetectionObject": "detection",
    "PathRootObject": "root",
    "PathTileObject": "tile",
}


def _parse_ring(points: Any) -> np.ndarray:
    if isinstance(points, np.ndarray):
        return points
    if not points or not set(map(type, values := list(chain.from_iterable(points)))) <= {int, float}:
        raise ValueError("a coordinate is not a number")
    if set(map(len, points)) != {2}:
        values = [point[:2] for point in points]
    return np.array(values, np.float64).reshape(len(points), 2)


def _convert_polygon(item: dict[str, Any]) -> None:
    """Convert the rings of a polygon to arrays during parsing, since lists of a slide's points are slow and large.

    Invalid rings are left for `_parse_rings` to report.
    """
    if item.get("type") == "Polygon":
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            item["coordinates"] = [_parse_ring(ring) for ring in item["coordinates"]]


def _parse_rings(geometry: Any) -> list[np.ndarray]:
    if geometry is None or geometry["type"] in _NON_AREA_TYPES:
        return []
    if geometry["type"] == "GeometryCollection":
        return [ring for part in geometry["geometries"] for ring in _parse_rings(part)]
    if geometry["type"] not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"unknown geometry type {geometry['type']!r}")
    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    return validate_rings(
        [_parse_ring(ring) for polygon in polygons for ring in polygon if type(ring) is not list or ring]
    )


def _parse_index(value: Any) -> int:
    if value != int(value) or not 0 <= value < 2**31:
        raise ValueError("a plane index or size is not a non-negative integer")
    return int(value)


def _get_object_type(feature: Any) -> str:
    """Return the QuPath object type of `feature`, searching the keys in the same order as QuPath's reader."""
    properties = feature.get("properties") or {}
    object_type = str(
        properties.get("objectType") or properties.get("object_type") or properties.get("type") or feature.get("id")
    )
    return _LEGACY_OBJECT_TYPES.get(object_type, object_type)


def _parse_feature(feature: Any) -> AnnotatedContour:
    properties, geometry = feature.get("properties") or {}, feature.get("geometry", feature)
    class_name = properties.get("classification") or ""
    if isinstance(class_name, dict):
        class_name = class_name.get("name") or ": ".join(class_name.get("names", []))
    contour = AnnotatedContour(
        _parse_rings(geometry) or None, sanitize_name(properties.get("name") or ""), sanitize_name(class_name)
    )
    contour = contour._replace(is_detection=_get_object_type(feature) in ("detection", "cell", "tile"))
    if plane := (geometry or {}).get("plane"):
        return contour._replace(t=_parse_index(plane.get("t", 0)), z=_parse_index(plane.get("z", 0)))
    return contour


def _flatten_features(features: Any) -> Iterator[Any]:
    """Yield all features recursively, since a QuPath hierarchy export nests objects in their parents."""
    if not isinstance(features, list):
        raise ValueError("its features are not a list")
    for feature in features:
        properties = feature.get("properties") or {}
        if _get_object_type(feature) != "root":
            yield feature
        if "childObjects" in properties:
            yield from _flatten_features(properties["childObjects"])
        elif isinstance(properties.get("children"), list):
            yield from _flatten_features(properties["children"])


def read_geojson(path: Path) -> ContourFile:
    """Read a feature collection, a list of features, or a single feature."""
    content = read_json(path, on_object=_convert_polygon)
    try:
        root: Any = {"features": content} if isinstance(content, list) else content
        cpn_metadata = root.get("cpn", {})
        check_format_version(path, cpn_metadata.get("format", CONTOUR_FORMAT_VERSION), CONTOUR_FORMAT_VERSION)
        features = list(_flatten_features(root.get("features", [root])))
        contours = [_parse_feature(feature) for feature in features]
        hashes = {
            str(value).replace("-", "")
            for value in (cpn_metadata.get("mark"), *(f.get("id") for f in features))
            if value
        }
        size = (
            (_parse_index(cpn_metadata["height"]), _parse_index(cpn_metadata["width"]))
            if "height" in cpn_metadata
            else None
        )
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else summarize_error(error)
        raise InputError(
            f"{path}: is not GeoJSON ({cause}). In QuPath, use File > Export objects as GeoJSON."
        ) from None
    if any(contour.z is not None for contour in contours):  # QuPath omits the index of the first plane
        contours = [contour._replace(t=contour.t or 0, z=contour.z or 0) for contour in contours]
    warnings = []
    if any("nucleusGeometry" in feature for feature in features):
        warnings.append(f"{path}: its cells have nuclei too; the outlines of the cells are used.")
    return ContourFile(path, contours, size, frozenset(hashes), tuple(warnings))


@contextmanager
def open_geojson_writer(
    path: Path,
    class_names: Sequence[str] = (),
    scale: tuple[float, float] = (1.0, 1.0),
    size: tuple[int, int] | None = None,
    editable: bool = False,
) -> Iterator[Callable[..., None]]:
    """Yield a function that writes one object as a detection, or as an annotation if `editable` is set.

    QuPath can edit only annotations. `size` is the (H, W) of the image that the polygons refer to, and `scale` a (y, x)
    factor applied to them. The id of the last object is the hash of all shapes, because QuPath preserves ids on export.
    """
    shapely = import_optional("shapely", "Writing GeoJSON")
    shape_hash, separator = ShapeHash(), "\n"
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8") as file:

        def add_object(
            object_id: int,
            class_id: int,
            polygons: list[list[np.ndarray]],
            measurements: dict[str, Any],
            t: int | None = None,
            z: int | None = None,
        ) -> None:
            nonlocal separator
            parts = [
                shapely.polygons(rings[0], list(map(shapely.linearrings, rings[1:])) or None)
                for rings in scale_polygons(polygons, scale)
            ]
            shape = parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
            if not shape.is_valid:  # diagonally adjacent pixels produce a self-touching ring
                shape = shapely.make_valid(shape)
            geometry, name = shapely.to_geojson(shape), get_class_name(class_id, class_names)
            if t is not None or z is not None:
                geometry = geometry[:-1] + f',"plane":{{"c":-1,"z":{z or 0},"t":{t or 0}}}}}'
            properties = {
                "objectType": "annotation" if editable else "detection",
                "name": str(object_id),
                "classification": {"name": name, "color": PALETTE[(class_id - 1) % len(PALETTE)]},
                # QuPath accepts only numeric measurements.
                "measurements": {key: value for key, value in measurements.items() if isinstance(value, (int, float))},
            }
            shape_hash.add([shapely.get_coordinates(shape)], name)
            file.write(f'{separator}{{"type":"Feature","geometry":{geometry},"properties":{json.dumps(properties)}')
            separator = "},\n"

        file.write('{"type":"FeatureCollection","features":[')
        yield add_object
        if separator != "\n":
            file.write(f',"id":"{uuid.UUID(str(shape_hash))}"}}')
        cpn_metadata = {"format": CONTOUR_FORMAT_VERSION, "mark": str(shape_hash)}
        if size is not None and tuple(scale) == (1, 1):
            cpn_metadata |= {"height": int(size[0]), "width": int(size[1])}
        file.write(f'\n],"cpn":{json.dumps(cpn_metadata)}}}\n')
