"""Rectangular windows of an image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

#: Larger images are read by window if their format allows it, and their statistics are estimated from a sample.
LARGE_IMAGE_PIXELS = 2048 * 2048


class Window(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, the ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_size(cls, size: tuple[int, int]) -> "Window":
        return cls(0, 0, *size)

    @classmethod
    def from_centre(cls, size: tuple[int, int], side: int | None) -> "Window":
        height, width = (min(length, side or length) for length in size)
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        return cls(top, left, top + height, left + width)

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def expand(self, margin: int) -> "Window":
        return Window(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def clip(self, size: tuple[int, int]) -> "Window":
        return Window(max(self.top, 0), max(self.left, 0), min(self.bottom, size[0]), min(self.right, size[1]))

    def relative_to(self, outer: "Window") -> "Window":
        """Return this window in coordinates relative to the corner of `outer`."""
        return Window(self.top - outer.top, self.left - outer.left, self.bottom - outer.top, self.right - outer.left)

    def intersects(self, boxes: np.ndarray) -> np.ndarray:
        """Return whether a contour in each of N x (left, top, right, bottom) `boxes` may touch this window."""
        overlaps_x = (boxes[:, 2] >= self.left - 1) & (boxes[:, 0] <= self.right)
        return overlaps_x & (boxes[:, 3] >= self.top - 1) & (boxes[:, 1] <= self.bottom)


def iter_blocks(size: tuple[int, int], side: int) -> Iterator[Window]:
    """Yield squares of length `side` that cover an image of `size` without overlap, row by row."""
    for top in range(0, size[0], side):
        for left in range(0, size[1], side):
            yield Window(top, left, top + side, left + side).clip(size)


def get_sample_windows(size: tuple[int, int]) -> list[Window]:
    """Return the windows for statistics: the whole image, or up to 6 x 6 evenly spaced patches of a large image."""
    if size[0] * size[1] <= LARGE_IMAGE_PIXELS:
        return [Window.from_size(size)]
    height, width = min(size[0], 256), min(size[1], 256)
    tops = sorted({(size[0] - height) * (2 * i + 1) // 12 for i in range(6)})
    lefts = sorted({(size[1] - width) * (2 * i + 1) // 12 for i in range(6)})
    return [Window(top, left, top + height, left + width) for top in tops for left in lefts]
