"""Dataset annotations as polygons and run lengths: COCO and LIVECell JSON, and run-length CSV files.

A CSV file has one object per row. Its pixel indices start at 1, and are column-major in Kaggle's DSB 2018 and row-major
in Sartorius.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpn.io.annotations.classes import sanitize_name
from cpn.io.annotations.csv_reader import parse_integer, read_table
from cpn.ops.polygons import MAX_CROSSINGS
from cpn.ops.raster import AnnotatedShape, fill_runs
from cpn.utils.errors import InputError, import_optional, summarize_error
from cpn.utils.files import read_json

_COLUMNS = {"kaggle": ("ImageId", "EncodedPixels"), "sartorius": ("id", "annotation")}


class CocoAnnotation(NamedTuple):
    annotation_id: Any
    segmentation: Any
    class_name: str
    #: Whether it covers several objects that were not annotated individually.
    is_crowd: bool


@dataclass
class CocoImage:
    source: str
    file_name: str
    #: (H, W), or None if the file does not specify it.
    size: tuple[int, int] | None
    annotations: list[CocoAnnotation] = field(default_factory=list)


def _list_entries(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        raise ValueError("images, annotations and categories must be lists")
    return list(value.values()) if isinstance(value, dict) else value  # LIVECell uses both forms


def _parse_image_size(entry: Any) -> tuple[int, int] | None:
    if not (entry.get("height") and entry.get("width")):
        return None
    height, width = parse_integer(entry["height"]), parse_integer(entry["width"])
    if height is None or width is None:
        raise ValueError(f"the size of image {entry['id']} is not an integer")
    return height, width


def _is_crowd(entry: Any) -> bool:
    """Return whether an annotation marks a group of objects.

    CVAT sets "iscrowd" on every painted mask to indicate run-length encoding. Only CVAT writes "attributes".
    """
    if isinstance(entry.get("attributes"), dict):
        return entry["attributes"].get("is_crowd") in (1, "1", "true")
    return entry.get("iscrowd") in (1, "1")


def _parse_coco(path: Path, content: Any) -> tuple[list[CocoImage], list[str]]:
    category_entries = sorted(_list_entries(content.get("categories") or []), key=lambda category: int(category["id"]))
    categories = {
        str(category["id"]): sanitize_name(category.get("name") or category["id"]) for category in category_entries
    }
    if len(categories) < len(category_entries):
        raise ValueError("two categories have the same id")
    by_name: dict[str, CocoImage] = {}
    by_id: dict[str, CocoImage] = {}
    for entry in _list_entries(content["images"]):
        name = entry["file_name"].replace("\\", "/")
        image = by_name.setdefault(name, CocoImage(str(path), name, _parse_image_size(entry)))
        if by_id.setdefault(str(entry["id"]), image) is not image:
            raise ValueError(f"two images have the id {entry['id']}")
    seen = set()
    for entry in _list_entries(content["annotations"]):
        if (image_id := str(entry["image_id"])) not in by_id:
            raise ValueError(f"annotation {entry.get('id')} belongs to image {image_id}, which is not listed")
        category = str(entry.get("category_id", ""))
        if category and category not in categories:
            if category_entries:
                raise ValueError(f"annotation {entry.get('id')} has category {category}, which is not listed")
            categories[category] = sanitize_name(category)
        key = by_id[image_id].file_name, hash(str(entry["segmentation"]))
        if key not in seen:  # LIVECell lists some images twice
            seen.add(key)
            annotation = CocoAnnotation(
                entry.get("id"), entry["segmentation"], categories.get(category, ""), _is_crowd(entry)
            )
            by_id[image_id].annotations.append(annotation)
    return list(by_name.values()), list(dict.fromkeys(filter(None, categories.values())))


def read_coco(path: Path) -> tuple[list[CocoImage], list[str]]:
    """Return the images of a COCO file, and the category names sorted by id."""
    try:
        images, categories = _parse_coco(path, read_json(path))
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else summarize_error(error)
        raise InputError(f"{path}: is not a COCO file with segmentations: {cause}. Export it again as COCO.") from None
    crowd_flags = [annotation.is_crowd for image in images for annotation in image.annotations]
    if crowd_flags and all(crowd_flags):
        raise InputError(
            f'{path}: every annotation has "iscrowd": 1, which marks a group of objects to ignore. If each is one '
            'object, replace that by "iscrowd": 0.'
        )
    return images, categories


def decode_rle_counts(text: str) -> list[int]:
    """Decode COCO's compressed run lengths: five bits per character, as deltas to `counts[i - 2]` from i = 3.

    pycocotools would decode each object to a mask of the whole image.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        if not 0 <= bits < 64 or shift > 50:
            raise ValueError("its counts are not run lengths")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _encode_polygons(segmentation: Any, size: tuple[int, int]) -> list[int]:
    if not isinstance(segmentation, list):
        raise ValueError("it is neither polygons nor run lengths")
    parts = [segmentation] if segmentation and not isinstance(segmentation[0], list) else segmentation
    polygons = [np.array(part, np.float64).reshape(-1, 2) for part in parts]
    if not polygons:
        raise ValueError("it has a box, but no polygon")
    if not all((abs(polygon) < 4 * max(size) + 1000).all() for polygon in polygons):
        raise ValueError("a coordinate is not a number, or is far outside the image")
    if sum(abs(np.diff(polygon, axis=0)).sum() for polygon in polygons) > MAX_CROSSINGS / 4:
        raise ValueError(f"its edges are longer than the limit of {MAX_CROSSINGS // 4:,} pixels")
    flat_polygons = [polygon.ravel().tolist() for polygon in polygons if len(polygon) > 2]
    if not flat_polygons:
        return [size[0] * size[1]]
    mask_utils = import_optional("pycocotools.mask", "Reading COCO polygons")
    return decode_rle_counts(mask_utils.merge(mask_utils.frPyObjects(flat_polygons, *size))["counts"].decode())


def _get_run_lengths(segmentation: Any, size: tuple[int, int]) -> np.ndarray:
    if not isinstance(segmentation, dict):
        counts = _encode_polygons(segmentation, size)
    elif tuple(map(parse_integer, segmentation["size"])) != size:
        raise ValueError(f"it is encoded for the size {segmentation['size']}")
    else:
        counts = segmentation["counts"]
        counts = decode_rle_counts(counts) if isinstance(counts, str) else counts
    if any(count != int(count) or count < 0 for count in counts) or sum(counts) != size[0] * size[1]:
        raise ValueError("its run lengths do not add up to the image size")
    return np.array(counts, np.int64)


def iter_coco_shapes(image: CocoImage, size: tuple[int, int]) -> Iterator[AnnotatedShape]:
    """Yield the mask of each annotation. A crowd becomes an ignored region."""
    if image.size not in (None, size):
        raise InputError(
            f"{image.source}: specifies the size {image.size} for {image.file_name}, which has {size}. Use the "
            "original image."
        )
    for annotation in image.annotations:
        try:
            counts = _get_run_lengths(annotation.segmentation, size)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{image.source}: annotation {annotation.annotation_id} of {image.file_name} is unusable: "
                f"{summarize_error(error)}. Correct or remove it."
            ) from None
        mask = fill_runs((counts.cumsum() - counts)[1::2], counts[1::2], size, by_column=True)
        yield AnnotatedShape(mask, annotation.class_name, "ignore" if annotation.is_crowd else "object")


@dataclass(frozen=True)
class RunLengthRow:
    source: str
    text: str
    #: The (height, width) of the image, as specified in the row.
    size: tuple[str, str]
    class_name: str


def read_run_length_csv(path: Path, layout: str) -> dict[str, list[RunLengthRow]]:
    """Return the rows of the file, grouped by image id."""
    image_column, pixels_column = _COLUMNS[layout]
    rows_by_image = defaultdict(list)
    other_layout = next(name for name in _COLUMNS if name != layout)
    advice = f"For {' and '.join(_COLUMNS[other_layout])}, use the layout {other_layout}."
    for line, row in read_table(path, (image_column, pixels_column), ("height", "width", "cell_type"), advice):
        if not row[image_column]:
            raise InputError(f"{path}, line {line}: has no {image_column}. Fill it in, or remove the row.")
        size, class_name = (row.get("height", ""), row.get("width", "")), sanitize_name(row.get("cell_type", ""))
        rows_by_image[row[image_column]].append(
            RunLengthRow(f"{path}, line {line}", row[pixels_column], size, class_name)
        )
    return rows_by_image


def iter_run_length_shapes(rows: list[RunLengthRow], layout: str, size: tuple[int, int]) -> Iterator[AnnotatedShape]:
    for row in rows:
        if any(text and parse_integer(text) != length for text, length in zip(row.size, size, strict=True)):
            raise InputError(
                f"{row.source}: states a size of {' x '.join(row.size)}, but the image is {size[0]} x {size[1]}. Use "
                "the original image."
            )
        tokens = row.text.split()
        if len(tokens) % 2 or not all(re.fullmatch("[0-9]{1,15}", token) for token in tokens):
            raise InputError(
                f'{row.source}: "{row.text[:40]}" is not pairs of start and length. Export the file again.'
            )
        starts, lengths = np.array(tokens, np.int64).reshape(-1, 2).T
        if (starts < 1).any() or (starts - 1 + lengths > size[0] * size[1]).any():
            raise InputError(
                f"{row.source}: a run lies outside the {size[0]} x {size[1]} image. Pixel indices start at 1; check "
                "the image."
            )
        if tokens:  # an image without objects has one empty row
            yield AnnotatedShape(fill_runs(starts - 1, lengths, size, by_column=layout == "kaggle"), row.class_name)
