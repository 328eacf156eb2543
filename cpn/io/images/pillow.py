"""Reading of PNG, JPEG and BMP files, and writing of PNG files."""

import io
import struct
import warnings
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin

from cpn.io.images.raw import RawArray, SliceIndex
from cpn.utils.errors import InputError
from cpn.utils.files import write_atomically

_LARGE_PNG_VALUES = 3 * 2048**2
#: Instantiated directly, because `Image.open` enforces Pillow's size limit.
_BITMAP_READERS: dict[bytes, Any] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
#: The first bytes of the standard luminance Huffman table (ITU T.81, table K.5).
_STANDARD_HUFFMAN_PREFIX = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])
_CHANNELS_BY_MODE = {"LA": 2, "RGB": 3, "RGBA": 4}


def _validate_png(data: bytes) -> bytes:
    """Verify the chunk checksums of a PNG, which Pillow skips, and return `data`."""
    start, chunk_type = 8, b""
    while chunk_type != b"IEND":
        if start + 12 > len(data):
            raise ValueError("the end marker is missing")
        length, chunk_type = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if zlib.crc32(memoryview(data)[start + 4 : end]).to_bytes(4, "big") != data[end : end + 4]:
            raise ValueError(f"the checksum at byte {end} is wrong")
        start = end + 4
    return data


def _validate_jpeg(data: bytes) -> bytes:
    """Reject a truncated or partly zeroed JPEG, for which the decoder would return invalid pixels. Return `data`."""
    start = 2
    while data[start : start + 2] != b"\xff\xda":  # skip the header segments
        start += 1 if data[start + 1] == 0xFF else 2 + struct.unpack_from(">H", data, start + 2)[0]
    end = data.find(b"\xff\xd9", start)
    if end < 0:
        raise ValueError("the end marker is missing")
    # Only optimised Huffman tables can encode a blank area as zero bytes.
    if bytes(512) in data[start:end] and _STANDARD_HUFFMAN_PREFIX in data[:start]:
        raise ValueError("a part of it is zeroed")
    return data


def _read_pixels(path: Path, reader: Any, mode: str, index: SliceIndex) -> np.ndarray:
    data = path.read_bytes()
    if reader is PngImagePlugin.PngImageFile:
        _validate_png(data)
    if reader is JpegImagePlugin.JpegImageFile:
        _validate_jpeg(data)
    with reader(io.BytesIO(data)) as image:
        return np.asarray(image if image.mode == mode else image.convert(mode))[index]


def _read_16bit_png(path: Path, index: SliceIndex) -> np.ndarray:
    """Read a 16-bit colour PNG, which Pillow would truncate to 8 bits."""
    import imagecodecs

    return imagecodecs.png_decode(_validate_png(path.read_bytes()))[index]


def _read_orientation(exif: bytes | None) -> int:
    tags = Image.Exif()
    # Viewers display an image with a corrupt EXIF block in its stored orientation.
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError, struct.error):
        tags.load(exif or b"")
        if tags.get(ExifTags.Base.Orientation) in range(1, 9):
            return int(tags[ExifTags.Base.Orientation])
    return 1


def open_bitmap(path: Path, header: bytes, as_labels: bool) -> RawArray:
    """Open a PNG, JPEG or BMP file, whose first bytes are `header`.

    A palette file is read as RGB for an image, and as palette indices for labels.
    """
    reader = next(reader for magic, reader in _BITMAP_READERS.items() if header.startswith(magic))
    if as_labels and reader is JpegImagePlugin.JpegImageFile:
        raise InputError(f"{path}: JPEG is lossy, so it cannot store labels. Export the labels as PNG or TIFF.")
    with reader(path) as image:
        mode, (width, height) = image.mode, image.size
        orientation = _read_orientation(image.info.get("exif"))
        if getattr(image, "is_animated", False):
            raise InputError(f"{path}: this is an animation. Save one frame per file, or a TIFF stack.")
    if mode in ("CMYK", "YCbCr", "PA") or (mode == "P" and not as_labels):
        mode = "RGB"
    channels = _CHANNELS_BY_MODE.get(mode, 1)
    dtype = np.dtype({"1": bool, "I": np.int32, "I;16": np.uint16}.get(mode, np.uint8))
    read = partial(_read_pixels, path, reader, mode)
    if reader is PngImagePlugin.PngImageFile and header[24] == 16 and channels > 1:
        channels, dtype, read = {2: 3, 4: 2, 6: 4}[header[25]], np.dtype(np.uint16), partial(_read_16bit_png, path)
    shape, axes = ((height, width, channels), "YXC") if channels > 1 else ((height, width), "YX")
    has_alpha = channels in (2, 4)
    return RawArray(
        shape, dtype, read, axes, alpha="defined" if has_alpha else None, is_colour=True, orientation=orientation
    )


def write_png(path: Path, pixels: np.ndarray) -> None:
    with write_atomically(path) as partial_path:
        # One fixed filter at the lowest level is four times as fast on the overlay of a slide, for a fifth more bytes.
        is_large = pixels.size > _LARGE_PNG_VALUES
        options = {"level": 1, "filter": imagecodecs.PNG.FILTER.SUB} if is_large else {"level": 3}
        partial_path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), **options))
