"""Contour types and helpers for both the ImageJ and the QuPath format."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: The version of the metadata that cpn adds to these files: image size, class names and shape hash.
CONTOUR_FORMAT_VERSION = 1
MAX_COORDINATE = 2**31


@cache
def _compile_name_pattern(word: str) -> re.Pattern[str]:
    return re.compile(rf"\s*{re.escape(word.rstrip('*'))}\*?([-_ ]?[0-9]+([-_ ][0-9]+)*)?\s*", re.IGNORECASE)


class AnnotatedContour(NamedTuple):
    """One shape of an ImageJ or QuPath annotation file."""

    #: N x (x, y) each, in the coordinates of `cpn.ops.raster`. None for a point or a line.
    rings: list[np.ndarray] | None
    name: str
    #: The class name or id; empty if there is none.
    class_name: str
    #: The zero-based plane indices; None if the file does not specify them.
    t: int | None = None
    z: int | None = None
    #: ImageJ's alternative: one zero-based flat index over channels, slices and frames.
    position: int | None = None
    #: The id in the label image; 0 until assigned.
    label_id: int = 0
    #: Whether it is a QuPath detection, as opposed to a manual annotation.
    is_detection: bool = False

    def has_name(self, word: str) -> bool:
        """Return whether `word` equals the name or class, ignoring case and an appended number or asterisk."""
        matches = _compile_name_pattern(word).fullmatch
        return bool(matches(self.name) or matches(self.class_name))


@dataclass(frozen=True)
class ContourFile(Sequence[AnnotatedContour]):
    path: Path
    contours: list[AnnotatedContour]
    #: (H, W) of the image that the coordinates refer to, if cpn recorded it.
    size: tuple[int, int] | None = None
    #: The hashes stored in the file. cpn stores the shape hash with each prediction.
    hashes: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.contours)

    def __getitem__(self, index: Any) -> Any:
        return self.contours[index]

    @cached_property
    def is_uncorrected(self) -> bool:
        """Whether the file still contains exactly the shapes that cpn predicted."""
        if not self.hashes:
            return False
        shape_hash = ShapeHash()
        for contour in self.contours:
            if contour.rings:
                shape_hash.add(contour.rings, contour.class_name)
        return str(shape_hash) in self.hashes


class ShapeHash:
    """A hash of a set of shapes and their classes.

    It is invariant to the order, winding direction and rounding that ImageJ or QuPath apply when they save the shapes.
    """

    def __init__(self) -> None:
        self._sum = 0

    def add(self, rings: Sequence[np.ndarray], class_name: str) -> None:
        corners = np.sort(np.rint(4 * np.concatenate(rings)).astype(np.int64) @ (2**36, 1))
        distinct_bytes = corners[:1].tobytes() + corners[1:][corners[1:] != corners[:-1]].tobytes()
        self._sum += int.from_bytes(hashlib.sha256(distinct_bytes + class_name.encode()).digest())

    def __str__(self) -> str:
        return f"{self._sum % 2**128:032x}"


def validate_rings(rings: Sequence[np.ndarray]) -> list[np.ndarray]:
    if not all(abs(ring).max(initial=0) < MAX_COORDINATE for ring in rings):
        raise ValueError("a point is not a valid pixel position")
    return [np.asarray(ring, np.float64) for ring in rings]


def scale_polygons(polygons: list[list[np.ndarray]], scale: tuple[float, float]) -> list[list[np.ndarray]]:
    """Multiply `polygons` by the (y, x) factor `scale` and round to quarter pixels, which all readers preserve."""
    if tuple(scale) == (1, 1):
        return polygons
    return [[np.rint(4 * ring * scale[::-1]) / 4 for ring in rings] for rings in polygons]
