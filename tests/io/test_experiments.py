"""Acquisition metadata: frame times, positions, dyes and missing planes."""

import errno
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from image_files import GREY, PARTIAL_ACQUISITIONS, STACK, copy_czi, write_lif, write_micromanager, write_zarr
from PIL import Image

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_image, open_stack


def list_columns(path):
    return [dict(field.columns) for field in list_fields([str(path)]).fields]


def make_ome_xml(body):
    return f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{body}</OME>'


def make_ome_image_xml(index, sizes, inner_xml, name=""):
    t, z, c, y, x = sizes
    return (
        f'<Image ID="Image:{index}" Name="{name}"><Pixels ID="Pixels:{index}" DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="{x}" SizeY="{y}" SizeC="{c}" SizeZ="{z}" SizeT="{t}" TimeIncrement="1">{inner_xml}</Pixels></Image>'
    )


def write_pages(path, pages, description):
    with tifffile.TiffWriter(path) as file:
        for index, page in enumerate(pages):
            file.write(page, description=None if index else description, metadata=None)


def write_ome_planes(path, planes):
    inner_xml = '<Channel ID="Channel:0" Name="DAPI"/><Channel ID="Channel:1" Fluor="GFP"/>' + "".join(
        f'<TiffData IFD="{page}" FirstT="{t}" FirstZ="{z}" FirstC="{c}" PlaneCount="1"/>'
        for page, (t, z, c) in enumerate(planes)
    )
    write_pages(path, planes.values(), make_ome_xml(make_ome_image_xml(0, STACK.shape, inner_xml)))


WRITERS = {
    "czi": lambda path, name: copy_czi(name, path),
    "ome.tif": lambda path, name: write_ome_planes(path, PARTIAL_ACQUISITIONS[name]),
    "mm.tif": lambda path, name: write_micromanager(
        path, {(0, *index): pixels for index, pixels in PARTIAL_ACQUISITIONS[name].items()}
    ),
}


def write_acquisition(tmp_path, form, name):
    WRITERS[form](path := tmp_path / f"a.{form}", name)
    return path


@pytest.mark.parametrize("form", WRITERS)
def test_channel_skipped_in_one_frame_is_reported_missing(tmp_path, form):
    path = write_acquisition(tmp_path, form, "skipped-channel")
    stack = open_stack(path)
    assert [stack.get_plane(t, "max").missing_channels for t in range(3)] == [(), (1,), ()]
    assert "channel GFP was not acquired in 1 of 3 planes" in stack.select_planes(z=0).warnings[0]
    assert not stack.get_plane("mean", 0).warnings and stack.sample_pixels().min() > 0
    np.testing.assert_allclose(
        stack.get_plane("mean", "max").read()[..., 1], STACK[::2, :, 1].max(1).mean(0), rtol=1e-6
    )
    if form == "czi":
        assert open_stack(path, ReadOptions(axes="ZTYXC")).get_plane(4, 1).missing_channels == (1,)


@pytest.mark.parametrize("form", WRITERS)
def test_single_plane_channel_is_projected_from_that_plane(tmp_path, form):
    stack = open_stack(write_acquisition(tmp_path, form, "single-plane-channel"))
    for projection in ("max", "mean"):
        image = stack.get_plane(1, projection)
        assert np.array_equal(image.read()[..., 1], STACK[1, 2, 1]) and not image.missing_channels + image.warnings
    assert stack.get_plane(1, 0).missing_channels == (1,) and stack.select_planes(t=1).sample_pixels().min() > 0


@pytest.mark.parametrize("form", WRITERS)
def test_aborted_movie_ends_at_last_complete_frame(tmp_path, form):
    stack = open_stack(write_acquisition(tmp_path, form, "stopped-early"))
    assert (stack.frames, stack.depth) == (2, 5) and "stopped early" in stack.warnings[0]
    assert np.array_equal(stack.get_plane("max", 4).read(), STACK[:2, 4].max(0).transpose(1, 2, 0))


@pytest.mark.parametrize("form", WRITERS)
def test_reading_a_missing_frame_raises(tmp_path, form):
    stack = open_stack(write_acquisition(tmp_path, form, "missing-frame"))
    with pytest.raises(InputError, match="nothing was acquired at t = 1"):
        stack.get_plane(1, "max").read()


def test_colour_and_grey_channels_are_concatenated(tmp_path):
    colour = np.dstack([GREY, GREY // 2, GREY // 3])
    copy_czi("grey-and-colour", path := tmp_path / "a.czi")
    image = open_image(path)
    assert image.channel_names == ("DAPI", "GFP_red", "GFP_green", "GFP_blue")
    assert np.array_equal(image.read(), np.dstack([GREY, colour[..., ::-1]]))


@pytest.mark.parametrize("axis", [b"H", b"R", b"I"])
def test_czi_phases_are_averaged_and_not_listed_as_positions(tmp_path, axis):
    copy_czi("one-frame", path := tmp_path / "a.czi")
    data = path.read_bytes()
    for z in range(5):
        data = data.replace(struct.pack("<4sii", b"Z", z, 1), struct.pack("<4sii", axis, z, 1))
    path.write_bytes(data)
    image = open_image(path)
    assert list_columns(path) == [{}] and "phases" in image.warnings[0]
    assert np.array_equal(image.read(), np.rint(STACK[0].mean(0)).transpose(1, 2, 0))


def test_ome_tiff_phases_are_not_listed_as_positions(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", STACK[0, :, 0], metadata={"axes": "PYX"})
    assert list_columns(path) == [{}]
    assert np.array_equal(open_image(path).read()[..., 0], np.rint(STACK[0, :, 0].mean(0)))


def test_ome_timestamps_override_nominal_interval(tmp_path):
    timestamps = "".join(
        f'<Plane TheT="{t}" TheC="{c}" TheZ="0" DeltaT="{start + 9 * c}" DeltaTUnit="ms"/>'
        for t, start in enumerate((-100, 1900, 9900))
        for c in range(2)
    )
    description = make_ome_xml(make_ome_image_xml(0, (3, 1, 2, 20, 30), f"<TiffData/>{timestamps}"))
    write_pages(path := tmp_path / "a.ome.tif", STACK[:, 0].reshape(6, 20, 30), description)
    assert open_stack(path).calibration.get_frame_times(np.array([2, 0, 1])).tolist() == [10, 0, 2]


def test_ome_plate_wells_and_acquisitions_become_columns(tmp_path):
    acquisitions = "".join(
        f'<PlateAcquisition ID="P:{n}" Name="round{n}"><WellSampleRef ID="S:{n}"/></PlateAcquisition>' for n in range(2)
    )
    samples = "".join(f'<WellSample ID="S:{n}"><ImageRef ID="Image:{n}"/></WellSample>' for n in range(2))
    images = "".join(make_ome_image_xml(n, (1, 1, 1, 20, 30), f'<TiffData IFD="{n}"/>', f"site {n}") for n in range(2))
    plate = f'<Plate ID="Plate:0"><Well Row="1" Column="11">{samples}</Well>{acquisitions}</Plate>'
    write_pages(path := tmp_path / "a.ome.tif", STACK[0, 0], make_ome_xml(plate + images))
    assert list_columns(path)[1] == {"position": "1", "well": "B12", "acquisition": "round1", "scene": "site 1"}


def test_zarr_acquisition_column_is_set_for_plate_well_and_field_paths(tmp_path):
    root = zarr.open_group(path := tmp_path / "p.zarr", mode="w", zarr_format=2)
    root.attrs["plate"] = {"wells": [{"path": "1/11"}], "acquisitions": [{"id": 7, "name": "first"}, {"id": 8}]}
    root.require_group("1/11").attrs["well"] = {"images": [{"path": f"{n}", "acquisition": 7 + n} for n in range(2)]}
    for field in "01":
        write_zarr(path / "1/11" / field, [GREY])
    expected = [{"well": "1_11", "field": f"{n}", "acquisition": name} for n, name in enumerate(("first", "8"))]
    assert (
        list_columns(path) == list_columns(path / "1/11") == expected and list_columns(path / "1/11/1") == expected[1:]
    )


def test_lif_provides_well_timestamps_and_sequential_scan_dyes(tmp_path):
    def make_step_xml(active, dye):
        detectors = "".join(f'<Detector Channel="{n}" IsActive="{int(n == active)}"/>' for n in (1, 2, 3))
        band = f'<Spectro><MultiBand Channel="{active}" DyeName="Leica/{dye}"/></Spectro>'
        settings = f"{band}<DetectorList>{detectors}</DetectorList>"
        return f"<ATLConfocalSettingDefinition>{settings}</ATLConfocalSettingDefinition>"

    steps = (
        f"<LDM_Block_Sequential_List>{make_step_xml(3, 'Cy5')}{make_step_xml(1, 'DAPI')}</LDM_Block_Sequential_List>"
    )
    timestamps = " ".join(f"{2**57 + 10**7 * (start + plane):x}" for start in (0, 40, 100) for plane in range(10))
    extra = f'<Attachment Name="HardwareSetting">{steps}</Attachment><TimeStampList>{timestamps}</TimeStampList>'
    write_lif(path := tmp_path / "a.lif", [STACK[None]], ("", ""), extra, ("plate", "B", "2"))
    stack = open_stack(path)
    assert stack.channel_names == ("Cy5", "DAPI") and stack.calibration.frame_times == (0, 40, 100)
    assert list_columns(path) == [{"series": "Series0", "folder": "plate/B/2", "well": "B2"}]


def test_micromanager_stack_provides_well_and_timestamps(tmp_path):
    planes = {(0, *coordinates): STACK[coordinates] for coordinates in np.ndindex(3, 5, 2)}
    write_micromanager(path := tmp_path / "a.ome.tif", planes, PositionName="B3-Site_1")
    assert list_columns(path) == [{"position": "0", "well": "B3", "scene": "B3-Site_1"}]
    assert open_stack(path).calibration.frame_times == (0, 1, 4)


def test_the_well_of_a_czi_scene_is_a_column(samples, tmp_path):
    data = (samples / "experiments/3T-4C-3Z-2pos.czi").read_bytes()
    unused = b"<RegionId>638609730167566635</RegionId>"
    (path := tmp_path / "a.czi").write_bytes(data.replace(unused, b'<Shape Name="B2"/>'.ljust(len(unused))))
    assert [columns.get("well") for columns in list_columns(path)] == ["B2", None]


def test_sample_files_provide_frame_times_and_names(samples):
    directory = samples / "experiments"
    assert [columns["scene"] for columns in list_columns(directory / "3T-4C-3Z-2pos.czi")] == ["P5", "P1"]
    times = open_stack(directory / "3T-4C-3Z-2pos.czi", ReadOptions(series=1)).calibration.frame_times
    assert times == pytest.approx((0, 7.178, 14.495), abs=1e-3)
    assert open_stack(directory / "example-timelapse.nd2").calibration.frame_interval == pytest.approx(0.50016)
    stack = open_stack(path := next(directory.glob("*/*NDTiffStack.tif")))
    assert stack.channel_names == ("DAPI", "FITC") and len(stack.calibration.frame_times) == stack.frames > 1
    assert np.array_equal(stack.get_plane(1).read(), tifffile.imread(path)[1].transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("names", "requested", "expected", "warns"),
    [
        (["405", "488", "561"], [488, 405], [1, 0], False),
        (["405", "488", "561"], [2, 405], [2, 0], False),
        (["0", "1", "2"], [1], [1], False),
        (["1", "2", "3"], ["1"], [0], False),
        (["1", "2", "3"], [1], [0], True),
        (["01", "02", "03"], [2, 3], [1, 2], True),
        (["1", "2", "3"], [0, 1], [0, 1], True),
    ],
)
def test_channel_number_that_is_also_a_name_logs_a_warning(tmp_path, caplog, names, requested, expected, warns):
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", STACK[:, 0, 0], photometric="minisblack", metadata=metadata)
    assert open_image(path).resolve_channels(requested) == expected and bool(caplog.messages) == warns


def test_valid_files_are_not_reported_as_damaged(tmp_path, monkeypatch):
    Image.fromarray(GREY).save(tmp_path / "a.png", "GIF")
    (tmp_path / "b.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": []}))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match="no image format") as raised:
            open_image(path)
        assert "damaged" not in str(raised.value).replace(str(tmp_path), "")

    def raise_stale_handle(*_, **__):
        raise OSError(errno.ESTALE, "")

    monkeypatch.setattr(Path, "open", raise_stale_handle)
    with pytest.raises(InputError, match="Check the drive"):
        open_image(tmp_path / "a.png")
