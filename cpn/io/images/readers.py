"""Selection of the reader by file content, since extensions are often wrong, and the NPY and NIfTI readers."""

import gzip
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy_format

from cpn.io.filenames import CONVERSION_ADVICE, NIFTI_SUFFIXES, UNSUPPORTED_SUFFIXES, is_h5
from cpn.io.images.raw import (
    CachedDecoder,
    Calibration,
    ImagePosition,
    RawArray,
    SliceIndex,
    apply_value_calibration,
    make_pixel_size,
    to_microns,
    to_seconds,
    translate_read_errors,
)
from cpn.utils.errors import InputError, import_optional

if TYPE_CHECKING:
    from nibabel.arrayproxy import ArrayProxy

#: The file signatures of multi-image formats, by reader module. Legacy ND2 files are JPEG 2000.
_CONTAINER_SIGNATURES = {
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "h5": (b"\x89HDF",),
    "czi": (b"ZISRAWFILE",),
    "nd2": (b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP  "),
    "lif": (b"\x70\0\0\0",),
}
_BITMAP_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"BM")


def _read_signature(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(32)


def _import_container_reader(path: Path) -> ModuleType | None:
    """Import the module that implements `list_positions` and `open_array` for `path`; lazily, for fast startup."""
    if path.is_dir():
        return import_module("cpn.io.images.zarr")
    header = _read_signature(path)
    name = next((name for name, signatures in _CONTAINER_SIGNATURES.items() if header.startswith(signatures)), None)
    return import_module(f"cpn.io.images.{name or 'h5'}") if name or is_h5(path) else None


def _read_npy(path: Path, index: SliceIndex) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r", allow_pickle=False)[index])


def _open_npy(path: Path) -> RawArray:
    with path.open("rb") as file:
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        *_, dtype = (npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{path}: holds pickled Python objects, which could run code, so it is not opened. Save a plain array; "
            'in Cellpose, use "Save masks as PNG/tif".'
        )
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if path.stat().st_size > array.offset + array.nbytes:
        raise InputError(f"{path}: contains more than one array. Save each as a file.")
    return RawArray(array.shape, array.dtype, partial(_read_npy, path), supports_windows=True)


def _read_nifti(proxy: "ArrayProxy", index: SliceIndex) -> np.ndarray:
    return np.array(proxy[index])


def _decompress_nifti(path: Path, spec: tuple[tuple[int, ...], np.dtype, int]) -> np.ndarray:
    """Decompress the array whose shape, dtype and byte offset are `spec`, and verify gzip's checksum."""
    from nibabel.volumeutils import array_from_file

    with gzip.open(path) as file:
        pixels = array_from_file(*spec[:2], file, spec[2], order="C", mmap=False)
        file.read(2**20)  # nibabel stops before the end of the stream, where gzip verifies the checksum
    return pixels


def _open_nifti(path: Path) -> RawArray:
    """Open a NIfTI file. Its i, j, k and fourth axes are X, Y, Z and T, as in ImageJ and ITK."""
    nibabel = import_optional("nibabel", f"{path}: NIfTI")
    image = nibabel.load(path)
    stored = image.dataobj
    shape = tuple(map(int, stored.shape))[::-1]
    if len(shape) > 5:
        raise InputError(f"{path}: has {len(shape)} axes, but cpn supports only X, Y, Z, time and channels. Split it.")
    spec = shape, stored.dtype, int(stored.offset)
    read: Callable[[SliceIndex], np.ndarray]
    if path.suffix.lower() == ".gz":
        read = CachedDecoder(path, shape, partial(_decompress_nifti, path, spec))
    else:
        read = partial(_read_nifti, nibabel.arrayproxy.ArrayProxy(path, spec, order="C"))
    space_unit, time_unit = image.header.get_xyzt_units()
    x, y, z, t, *_ = *(float(str(step)) for step in image.header.get_zooms()), None, None
    raw = RawArray(
        shape,
        stored.dtype,
        read,
        "CTZYX"[-len(shape) :],
        supports_windows=True,
        calibration=Calibration(
            make_pixel_size(to_microns(y, space_unit), to_microns(x, space_unit)),
            to_microns(z, space_unit),
            to_seconds(t, time_unit),
        ),
    )
    return apply_value_calibration(raw, [float(stored.inter), float(stored.slope)])


def open_raw_array(path: Path, series: int | None = None, level: int = 0, as_labels: bool = False) -> RawArray:
    """Open one image of a file, reading only its header."""
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: cpn does not read the vendor format {path.suffix[1:].upper()}. {CONVERSION_ADVICE}")
    with translate_read_errors(path):
        if (reader := _import_container_reader(path)) is not None:
            return reader.open_array(path, series, level, as_labels)
        if not (header := _read_signature(path)):
            raise ValueError("it is empty")
        if level or series:
            raise InputError(f'{path}: has one image at one resolution. Leave "level" and "series" unset.')
        if header.startswith(_BITMAP_SIGNATURES):
            from cpn.io.images.pillow import open_bitmap

            return open_bitmap(path, header, as_labels)
        if header.startswith(b"\x93NUMPY"):
            return _open_npy(path)
        if path.name.lower().endswith(NIFTI_SUFFIXES):
            return _open_nifti(path)
    raise InputError(
        f"{path}: cannot be read as an image: its content is in no image format that cpn reads. Save the image as TIFF "
        "or PNG."
    )


def list_positions(path: Path) -> list[ImagePosition]:
    """List the images in a file, excluding thumbnails and slide labels."""
    with translate_read_errors(path):
        reader = _import_container_reader(path)
        return reader.list_positions(path) if reader else [ImagePosition(0)]
