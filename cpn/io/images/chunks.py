"""Detection of the chunks of a Zarr or HDF5 array that were never written or are lost."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cpn.io.images.raw import SliceIndex

#: Up to this many chunks of a plane are probed, to decode up to this many stored ones.
_MAX_PROBED_CHUNKS, _MAX_DECODED_CHUNKS = 256, 8
#: The fill value is common in a chunk if more than this fraction of the pixels has it.
_MIN_FILL_FRACTION = 0.05

type ChunkIndex = tuple[int, ...]


def expand_chunk_mask(
    shape: Sequence[int], chunk_shape: Sequence[int], is_missing: Callable[[ChunkIndex], bool], index: SliceIndex
) -> np.ndarray:
    """Return the mask of the pixels of `index` whose chunk `is_missing`."""
    ranges = [range(length)[part] for length, part in zip(shape, index, strict=True)]
    mask = np.zeros([len(indices) for indices in ranges], bool)
    axis_chunks = (
        [
            (chunk, slice(max(chunk * size - indices.start, 0), (chunk + 1) * size - indices.start))
            for chunk in range(indices.start // size, math.ceil(indices.stop / size))
        ]
        for indices, size in zip(ranges, chunk_shape, strict=True)
    )
    for entries in itertools.product(*axis_chunks):
        chunk_index, slices = zip(*entries, strict=True)
        if is_missing(chunk_index):
            mask[slices] = True
    return mask


@dataclass
class ChunkGrid:
    """The chunks of an array. A chunk that is not stored reads as `fill_value`.

    Zarr also omits a chunk whose values all equal `fill_value`. So an absent chunk counts as missing only if that
    value is uncommon in the stored chunks of its plane, unlike the zeros of a background-subtracted image.
    """

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    fill_value: float
    read: Callable[[SliceIndex], np.ndarray]
    #: Tests a chunk without decoding it. If None, a chunk is stored if any of its values differs from `fill_value`.
    is_stored: Callable[[ChunkIndex], bool] | None = None
    _stored_by_chunk: dict[ChunkIndex, bool] = field(default_factory=dict, init=False)
    _sparse_by_plane: dict[ChunkIndex, bool] = field(default_factory=dict, init=False)

    def _compute_fill_fraction(self, chunk_index: ChunkIndex) -> float:
        slices = (slice(i * size, (i + 1) * size) for i, size in zip(chunk_index, self.chunk_shape, strict=True))
        return float(np.mean(self.read(tuple(slices)) == self.fill_value))

    def _has_chunk(self, chunk_index: ChunkIndex) -> bool:
        if chunk_index not in self._stored_by_chunk:
            self._stored_by_chunk[chunk_index] = (
                self.is_stored(chunk_index) if self.is_stored else self._compute_fill_fraction(chunk_index) < 1
            )
        return self._stored_by_chunk[chunk_index]

    def _is_sparse_plane(self, chunk_index: ChunkIndex) -> bool:
        """Return whether `fill_value` is common in most stored chunks of the plane that contains `chunk_index`."""
        plane_axes = sorted(np.argsort(self.shape, kind="stable")[-2:].tolist())
        plane_index = tuple(0 if axis in plane_axes else i for axis, i in enumerate(chunk_index))
        if plane_index not in self._sparse_by_plane:
            counts = [
                math.ceil(length / size) if axis in plane_axes else 1
                for axis, (length, size) in enumerate(zip(self.shape, self.chunk_shape, strict=True))
            ]
            total = math.prod(counts)
            flat_indices = np.random.default_rng(0).choice(total, min(total, _MAX_PROBED_CHUNKS), replace=False)
            probed = (np.transpose(np.unravel_index(flat_indices, counts)) + plane_index).tolist()
            stored = itertools.islice(filter(self._has_chunk, map(tuple, probed)), _MAX_DECODED_CHUNKS)
            is_common = [self._compute_fill_fraction(chunk) > _MIN_FILL_FRACTION for chunk in stored]
            self._sparse_by_plane[plane_index] = 2 * sum(is_common) > len(is_common)
        return self._sparse_by_plane[plane_index]

    def _is_missing(self, chunk_index: ChunkIndex) -> bool:
        return not (self._has_chunk(chunk_index) or self._is_sparse_plane(chunk_index))

    def read_missing(self, index: SliceIndex) -> np.ndarray:
        """Return the mask of the pixels of `index` that are in missing chunks."""
        return expand_chunk_mask(self.shape, self.chunk_shape, self._is_missing, index)
