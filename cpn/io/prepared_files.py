"""The contents of the H5 files that `cpn prepare` writes: the image, its labels and a hash of its sources."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cpn.config.settings import Config
from cpn.io.images import h5
from cpn.io.images.stack import Image
from cpn.io.signatures import get_file_signature, hash_value
from cpn.ops.windows import Window, iter_blocks
from cpn.utils.channel_lists import flatten_channels
from cpn.utils.errors import check_format_version

#: The H5 attribute that marks a file as prepared. It stores the result of `compute_source_hash`.
SOURCE_ATTRIBUTE = "cpn_source"
_BLOCK_SIZE = 4096


def compute_source_hash(files: Sequence[str], *settings: object) -> str:
    """Return a hash of `settings`, and of the names, sizes and modification times of `files`."""
    signatures = [(os.path.basename(f), *get_file_signature(f)) for f in files if os.path.exists(f)]
    return hash_value((signatures, settings))


def read_source_hash(path: Path) -> Any:
    """Return the source hash of a file, or None if `cpn prepare` did not write it. Reject newer file formats."""
    try:
        with h5.open_file(path) as file:
            version, source_hash = int(file.attrs.get("cpn_format", 0)), file.attrs.get(SOURCE_ATTRIBUTE)
    except (OSError, TypeError, ValueError, RuntimeError, KeyError):
        return None
    check_format_version(path, version, h5.H5_FORMAT_VERSION)
    return source_hash


def _get_selected_channels(image: Image, config: Config) -> list[int]:
    if not config.channels:
        return list(range(image.channel_count))
    return flatten_channels(image.resolve_channels(config.channels))


def iter_stored_blocks(image: Image, config: Config, window: Window) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield each block, relative to the corner of `window`, with its pixels in the layout of the H5 file."""
    channels = _get_selected_channels(image, config)
    for block in iter_blocks(window.size, _BLOCK_SIZE):
        pixels = image.read(block.relative_to(Window(-window.top, -window.left, 0, 0)))[..., channels]
        yield block, pixels if len(channels) > 1 else pixels[..., 0]


def write_image(file: h5py.File, image: Image, config: Config, window: Window) -> None:
    channels = _get_selected_channels(image, config)
    channel_names = [image.channel_names[channel] for channel in channels] if image.channel_names else None
    dtype = image.read(Window(0, 0, 1, 1)).dtype
    dataset = h5.create_plane(file, "image", (*window.size, len(channels)), dtype, image.pixel_size, channel_names)
    for block, pixels in iter_stored_blocks(image, config, window):
        dataset[block.slices] = pixels


@dataclass(frozen=True)
class ConvertedImage:
    image: Image
    #: H x W x layers int32 ids from 1, with -1 for unannotated pixels.
    labels: np.ndarray
    #: The class of id i + 1 at index i.
    classes: np.ndarray | None
    warnings: list[str] = field(default_factory=list)
