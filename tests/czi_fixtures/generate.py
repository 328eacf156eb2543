# /// script
# requires-python = ">=3.12,<3.14"
# dependencies = ["pylibCZIrw", "h5py", "imagecodecs", "numpy", "pillow", "scipy", "tifffile", "zarr"]
# ///
"""Write the CZI fixtures with Zeiss's library, which has no build for Python 3.14.

Usage: uv run --script tests/czi_fixtures/generate.py
"""

import sys
from pathlib import Path

import numpy as np
from pylibCZIrw import czi
from scipy.ndimage import gaussian_filter

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(OUTPUT_DIRECTORY.parent))

from image_files import GREY, PARTIAL_ACQUISITIONS, STACK  # noqa: E402

ZSTD = "zstd1:ExplicitLevel=9;PreProcess=HiLoByteUnpack"


def create_czi(name, compression="uncompressed:"):
    return czi.create_czi(str(OUTPUT_DIRECTORY / f"{name}.czi"), exist_ok=True, compression_options=compression)


def write_scenes(name, scenes, compression="uncompressed:"):
    """Write each array in `scenes` (T x Z x C x H x W) as one scene, with channel names and a pixel size."""
    with create_czi(name, compression) as file:
        for scene_index, stack in enumerate(scenes):
            for t, z, c in np.ndindex(stack.shape[:3]):
                location, plane = (1000 * scene_index - 40, -7), {"T": t, "Z": z, "C": c}
                file.write(stack[t, z, c, ..., None].copy(), location, plane, scene=scene_index)
        file.write_metadata(channel_names={0: "DAPI", 1: "GFP"}, scale_x=0.25e-6, scale_y=0.5e-6, scale_z=2e-6)


def write_planes(name, planes, compression="uncompressed:", channel_names=("DAPI", "GFP")):
    """Write `planes`, which maps (t, z, c) to H x W or H x W x (blue, green, red) pixels."""
    with create_czi(name, compression) as file:
        for (t, z, c), pixels in planes.items():
            file.write(np.atleast_3d(pixels).copy(), plane={"T": t, "Z": z, "C": c})
        file.write_metadata(channel_names=dict(enumerate(channel_names)))


def write_mosaics():
    """Write one RGB mosaic per compression, and the pixels that Zeiss's library reads from it."""
    tiles = np.random.default_rng(0).integers(0, 255, (3, 32, 40, 3), np.uint8)
    expected_pixels = {}
    for compression in ("uncompressed", "zstd0", "zstd1"):
        with create_czi(f"mosaic-{compression}", f"{compression}:") as file:
            for tile, location in zip(tiles, ((-10, 2), (20, 6), (2200, 2200)), strict=True):
                file.write(tile, location)
        with czi.open_czi(str(OUTPUT_DIRECTORY / f"mosaic-{compression}.czi")) as file:
            expected_pixels[compression] = file.read()[..., ::-1]
    np.savez_compressed(OUTPUT_DIRECTORY / "mosaics.npz", **expected_pixels)


def main():
    write_scenes("stack", [STACK])
    write_scenes("one-frame", [STACK[:1]])
    write_scenes("two-scenes", [STACK, STACK[::-1]], ZSTD)
    write_scenes("small-zstd", [STACK[:2, :2, :, :6, :8]], "zstd1:")
    write_mosaics()
    with create_czi("two-tile-sizes") as file:
        file.write(GREY[::2, ::2, None].copy())
        file.write(GREY[..., None].copy())
    for name, planes in PARTIAL_ACQUISITIONS.items():
        write_planes(name, planes)
    write_planes("grey-and-colour", {(0, 0, 0): GREY, (0, 0, 1): np.dstack([GREY, GREY // 2, GREY // 3])})

    gradient = np.uint16(100 + np.add.outer(7 * np.arange(90), 11 * np.arange(120)))
    write_planes("gradient", dict.fromkeys([(0, 0, 0), (0, 0, 1), (0, 1, 0)], gradient), ZSTD, ("H2B", "GFP"))
    y, x = np.indices((256, 256)) % 128
    nuclei = np.uint16(100 + gaussian_filter(900.0 * (np.hypot(x - 64, y - 64) <= 12), 1))
    write_planes("four-nuclei", {(t, 0, c): nuclei for t, c in np.ndindex(3, 2) if (t, c) != (1, 1)}, ZSTD)


if __name__ == "__main__":
    main()
