"""Migration of H5 files from the first release of `cpn prepare`, which wrote no records.

Each public function returns True for an up-to-date file, False for a replaceable file that cpn created from the same
source, and None for a foreign or edited file.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np

from cpn.config.settings import Config
from cpn.io.images import h5
from cpn.io.images.stack import Image
from cpn.io.prepared_files import ConvertedImage, iter_stored_blocks, read_source_hash
from cpn.ops.windows import Window
from cpn.utils.errors import InputError


class ConvertibleImage(Protocol):
    """An annotated image that `cpn prepare` converts to an H5 file."""

    @property
    def sources(self) -> tuple[str, ...]: ...

    @property
    def has_shape_annotations(self) -> bool: ...

    def convert(self, config: Config, class_names: Sequence[str]) -> ConvertedImage: ...


def _contains_image(file: h5py.File, image: Image, config: Config, window: Window) -> bool:
    if "image" not in file or file["image"].shape[:2] != window.size or window.clip(image.size) != window:
        return False
    parts = iter_stored_blocks(image, config, window)
    return all(np.array_equal(file["image"][block.slices], pixels, equal_nan=True) for block, pixels in parts)


def _contains_labels(file: h5py.File, converted: ConvertedImage, has_shape_annotations: bool) -> bool:
    """Return whether `file` contains the labels of `converted`. Rasterised shapes may differ at their boundaries."""
    labels, classes = np.atleast_3d(file["labels"][()]), file["classes"][()] if "classes" in file else None
    if labels.max() != converted.labels.max():
        return False
    if labels.max() > 0 and not np.array_equal(np.asarray(classes), np.asarray(converted.classes)):
        return False
    if not has_shape_annotations:
        return np.array_equal(labels, converted.labels)
    return bool((labels.max(2) != converted.labels.max(2)).sum() <= 0.05 * (labels > 0).sum())


def classify_legacy_image(
    path: Path,
    source_hash: str,
    image: ConvertibleImage,
    config: Config,
    class_names: tuple[str, ...],
    is_in_expected_split: bool,
) -> bool | None:
    """Classify the H5 file of a converted image.

    `source_hash` is the hash that the file would get now, and `is_in_expected_split` whether it is in the right
    directory.
    """
    if (stored_hash := read_source_hash(path)) is None:
        return None
    # The hash does not cover how shapes are rasterised.
    if stored_hash == source_hash and is_in_expected_split and not image.has_shape_annotations:
        return True
    with suppress(InputError):
        converted = image.convert(config, class_names)
        with h5.open_h5_reader(path) as file:
            if not _contains_image(file, converted.image, config, Window.from_size(converted.image.size)):
                return None
            if _contains_labels(file, converted, image.has_shape_annotations):
                return is_in_expected_split and stored_hash == source_hash
        if stored_hash != source_hash and any(
            os.path.getmtime(source) > os.path.getmtime(path) for source in image.sources[1:]
        ):
            return False
    return None


def classify_legacy_patch(
    path: Path, source_hash: str, image: Image, config: Config, top: int, left: int
) -> bool | None:
    """Classify the H5 file of a patch. `top` and `left` are the coordinates in its file name."""
    if (stored_hash := read_source_hash(path)) in (None, source_hash):
        return None if stored_hash is None else True
    with suppress(InputError), h5.open_h5_reader(path) as file:
        height, width = file["image"].shape[:2]
        window = Window(top, left, top + height, left + width)
        if list(file) == ["image"] and _contains_image(file, image, config, window):
            return False
    return None
