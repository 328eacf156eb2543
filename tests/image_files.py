"""Test images in common file variants, and writers for formats that have no Python writer."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import tifffile
import zarr
from PIL import Image

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 250, (40, 50)).astype(np.uint8)
FOUR_CHANNEL = RNG.integers(0, 60000, (40, 50, 4)).astype(np.uint16)
#: T x Z x C x H x W
STACK = RNG.integers(1, 60000, (3, 5, 2, 20, 30)).astype(np.uint16)
#: Subsets of the planes of STACK, each keyed by (t, z, c).
PARTIAL_ACQUISITIONS = {
    name: {index: STACK[index] for index in np.ndindex(STACK.shape[:3]) if is_acquired(*index)}
    for name, is_acquired in {
        "skipped-channel": lambda t, z, c: (t, c) != (1, 1),
        "single-plane-channel": lambda t, z, c: c == 0 or z == 2,
        "stopped-early": lambda t, z, c: (t, z) < (2, 3),
        "missing-frame": lambda t, z, c: t != 1,
    }.items()
}
CZI_FIXTURES = Path(__file__).parent / "czi_fixtures"


def write_h5_arrays(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)


OPAQUE = np.dstack([FOUR_CHANNEL[..., :3], np.full((40, 50), 65535, np.uint16)])
IMAGES = {
    "lzw": (lambda p: tifffile.imwrite(p, GREY, compression="lzw"), GREY),
    "zstd-tiled-big": (lambda p: tifffile.imwrite(p, GREY, compression="zstd", tile=(16, 16), bigtiff=True), GREY),
    "big-endian": (
        lambda p: tifffile.imwrite(p, GREY.astype(np.int16) - 99, byteorder=">"),
        GREY.astype(np.int16) - 99,
    ),
    "float": (lambda p: tifffile.imwrite(p, GREY / 7), GREY / 7),
    "length-one": (lambda p: tifffile.imwrite(p, GREY[None, None, ..., None]), GREY),
    "fourth-channel": (lambda p: tifffile.imwrite(p, FOUR_CHANNEL, photometric="rgb"), FOUR_CHANNEL),
    "tiff-alpha": (lambda p: tifffile.imwrite(p, OPAQUE, photometric="rgb"), FOUR_CHANNEL[..., :3]),
    "imagej": (
        lambda p: tifffile.imwrite(p, FOUR_CHANNEL.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
        FOUR_CHANNEL,
    ),
    "two-first": (lambda p: tifffile.imwrite(p, FOUR_CHANNEL.transpose(2, 0, 1)[:2]), FOUR_CHANNEL[..., :2]),
    "two-last": (lambda p: tifffile.imwrite(p, FOUR_CHANNEL[..., :2]), FOUR_CHANNEL[..., :2]),
    "png16": (lambda p: Image.fromarray(FOUR_CHANNEL[..., 0]).save(p, "PNG"), FOUR_CHANNEL[..., 0]),
    "png16-rgba": (lambda p: p.write_bytes(imagecodecs.png_encode(OPAQUE)), FOUR_CHANNEL[..., :3]),
    "png-la": (lambda p: Image.fromarray(GREY).convert("LA").save(p, "PNG"), GREY),
    "bmp": (lambda p: Image.fromarray(GREY).save(p, "BMP"), GREY),
    "jpeg": (lambda p: Image.fromarray(GREY * 0 + 128).save(p, "JPEG"), GREY * 0 + 128),
    "npy": (lambda p: write_npy(p, FOUR_CHANNEL.transpose(2, 0, 1).astype(">u4")), FOUR_CHANNEL),
    "h5": (lambda p: write_h5_arrays(p, raw=FOUR_CHANNEL), FOUR_CHANNEL),
}


def write_ome_part(directory, index, planes, **options):
    """Write one file of an OME-TIFF that has one file per channel."""
    ids = [f"urn:uuid:{channel:032}" for channel in range(len(planes))]
    parts = "".join(f'<Channel ID="Channel:0:{c}" Name="c{c}"/>' for c in range(len(planes))) + "".join(
        f'<TiffData FirstC="{c}" IFD="0"><UUID FileName="c{c}.ome.tif">{name}</UUID></TiffData>'
        for c, name in enumerate(ids)
    )
    xml = (
        f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{ids[index]}">'
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="{planes.shape[2]}" '
        f'SizeY="{planes.shape[1]}" SizeC="{len(planes)}" SizeZ="1" SizeT="1">{parts}</Pixels></Image></OME>'
    )
    tifffile.imwrite(directory / f"c{index}.ome.tif", planes[index], description=xml, metadata=None, **options)


def write_micromanager(path, planes, **plane_metadata):
    """Write `planes`, a map from (position, t, z, channel) to 16-bit pixels. Frame t has the timestamp t *
    t seconds.
    """
    summary = {"MicroManagerVersion": "2.0.1", "Frames": 1, "ChNames": ["DAPI", "GFP"], "z-step_um": -2}
    text = json.dumps(summary).encode().ljust(200)
    body, index = b"", b""
    for page_number, ((position, t, z, channel), pixels) in enumerate(planes.items(), 1):
        metadata_bytes = (
            json.dumps({"PixelSizeUm": 0.65, "ElapsedTime-ms": 1000 * t * t + z, **plane_metadata}).encode() + b"\0"
        )
        start = 240 + len(body)
        pixel_offset = start + 2 + 9 * 12 + 4
        tags = {
            256: pixels.shape[1],
            257: len(pixels),
            258: 16,
            259: 1,
            262: 1,
            273: pixel_offset,
            278: len(pixels),
            279: pixels.nbytes,
        }
        body += struct.pack("<H", 9) + b"".join(struct.pack("<HHII", code, 4, 1, value) for code, value in tags.items())
        body += struct.pack("<HHII", 51123, 2, len(metadata_bytes), pixel_offset + pixels.nbytes)
        body += struct.pack(
            "<I", pixel_offset + pixels.nbytes + len(metadata_bytes) if page_number < len(planes) else 0
        )
        body += pixels.tobytes() + metadata_bytes
        index += struct.pack("<5I", channel, z, t, position, start)
    header = struct.pack("<9I", 240, 54773648, 240 + len(body), 483765892, 0, 99384722, 0, 2355492, len(text))
    path.write_bytes(b"II*\0" + header + text + body + struct.pack("<2I", 3453623, len(planes)) + index)


def write_zarr(path, levels, axes="yx", transforms=None, unit="micrometer", **pyramid):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    datasets = []
    for level, array in enumerate(levels):
        root.create_array(str(level), data=array)
        scale = [{"type": "scale", "scale": [2**level if axis in "yx" else 1 for axis in axes]}]
        datasets.append({"path": str(level), "coordinateTransformations": transforms[level] if transforms else scale})
    axes_metadata = [{"name": axis} | ({"unit": unit} if unit and axis in "zyx" else {}) for axis in axes]
    root.attrs["multiscales"] = [{"version": "0.4", "axes": axes_metadata, "datasets": datasets, **pyramid}]


def copy_czi(name, path):
    """Copy the fixture `name` to `path`. czi_fixtures/generate.py defines its contents."""
    shutil.copyfile(CZI_FIXTURES / f"{name}.czi", path)


def write_lif(path, series, dyes=("Leica/DAPI", "Leica/GFP"), extra="", groups=()):
    """Write a LIF file. Each series is tiles x T x Z x C x H x W, has the `extra` XML, and is nested in `groups`."""
    elements, blocks = "", b""
    for index, array in enumerate(series):
        steps = {0: (10, 1, ""), 1: (4, 30, "s"), 2: (3, -2e-6, "m"), 4: (2, 0.5e-6, "m"), 5: (1, 0.25e-6, "m")}
        dimensions = "".join(
            f'<DimensionDescription DimID="{code}" NumberOfElements="{array.shape[axis]}" Origin="0" BitInc="0" '
            f'Length="{step * (array.shape[axis] - 1)}" Unit="{unit}" BytesInc="{array.strides[axis]}"/>'
            for axis, (code, step, unit) in reversed(steps.items())
        )
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" BytesInc="{c * array.strides[3]}" '
            'Min="0" Max="1" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" NameOfMeasuredQuantity="">'
            f"<ChannelProperty><Key>DyeName</Key><Value>{dye}</Value></ChannelProperty></ChannelDescription>"
            for c, dye in enumerate(dyes)
        )
        name = f"MemBlock_{index}"
        elements += (
            f'<Element Name="Series{index}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
            f'{dimensions}</Dimensions></ImageDescription>{extra}</Image></Data><Memory Size="{array.nbytes}" '
            f'MemoryBlockID="{name}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, array.nbytes, 0x2A, len(name))
        blocks += name.encode("utf-16-le") + array.tobytes()
    for group in reversed(groups):
        elements = f'<Element Name="{group}"><Data/><Children>{elements}</Children></Element>'
    project = f'<Element Name="a"><Children>{elements}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    path.write_bytes(struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml)) + xml.encode("utf-16-le") + blocks)


def _encode_nd2_value(name, value):
    """Encode a value in the binary format of ND2 metadata."""
    header = bytes([len(name) + 1]) + (name + "\0").encode("utf-16-le")
    if isinstance(value, dict):
        items = b"".join(_encode_nd2_value(*item) for item in value.items())
        return (
            b"\x0b"
            + header
            + struct.pack("<IQ", len(value), 13 + len(header) + len(items))
            + items
            + bytes(8 * len(value))
        )
    if isinstance(value, str):
        return b"\x08" + header + (value + "\0").encode("utf-16-le")
    type_code, code = {bool: (1, "?"), int: (3, "I"), float: (6, "d")}[type(value)]
    return bytes([type_code]) + header + struct.pack("<" + code, value)


def write_nd2(path, array, acquired=None, compressed=False, with_dyes=True):
    """Write the first `acquired` frames of `array` (T x positions x Z x C x H x W) as an ND2 file."""
    times, position_count, depth, channels, height, width = array.shape
    frames = np.moveaxis(array.reshape(-1, channels, height, width), 1, 3)[:acquired]
    attributes = {"uiWidth": width, "uiHeight": height, "uiWidthBytes": 2 * width * channels, "uiComp": channels}
    attributes |= {
        "uiBpcInMemory": 16,
        "uiBpcSignificant": 16,
        "uiSequenceCount": len(frames),
        "eCompression": 0 if compressed else 2,
    }
    loop = {"eType": 4, "uLoopPars": {"uiCount": depth, "dZStep": 2.0}}
    points = {f"i{index}": {"dPosX": 1.0 * index} for index in range(position_count)}
    loop = {"eType": 2, "uLoopPars": {"Points": points}, "ppNextLevelEx": {"i0": loop}}
    timing = {"uiCount": times, "dStart": 0.0, "dPeriod": 30000.0, "dDuration": 0.0}
    loop = {"eType": 1, "uLoopPars": timing, "ppNextLevelEx": {"i0": loop}}
    probe = {"m_ExcitationSpectrum": {"pPoint": {"Point0": {"dWavelength": 488.0}}}}
    dyes = {dye: {"sDescription": dye, "pFluorescentProbe": probe if with_dyes else {}} for dye in ("DAPI", "GFP")}
    planes = {"uiCount": 2, "sPlaneNew": dyes}
    metadata = {"bCalibrated": True, "dCalibration": 0.25, "sPicturePlanes": planes}
    chunks = {
        "ND2 FILE SIGNATURE CHUNK NAME01!": b"Ver3.0".ljust(64, b"\0"),
        "ImageAttributesLV!": _encode_nd2_value("SLxImageAttributes", attributes),
        "ImageMetadataLV!": _encode_nd2_value("SLxExperiment", loop),
        "ImageMetadataSeqLV|0!": _encode_nd2_value("SLxPictureMetadata", metadata),
    }
    for index, frame in enumerate(frames):
        chunks[f"ImageDataSeq|{index}!"] = bytes(8) + (
            zlib.compress(frame.tobytes()) if compressed else frame.tobytes()
        )

    def encode_chunk(name, data):
        return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(data)) + name.encode() + data

    body, table = b"", b""
    for name, data in chunks.items():
        table += name.encode() + struct.pack("<QQ", len(body), len(data))
        body += encode_chunk(name.ljust(4072, "\0") if name.startswith("ImageData") else name, data)
    table += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(body))
    path.write_bytes(body + encode_chunk("ND2 FILEMAP SIGNATURE NAME 0001!", table))
