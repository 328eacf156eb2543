"""Joining files by a pattern."""

import pickle

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_files import STACK

from cpn import InputError
from cpn.io import filenames
from cpn.io.images.fields import list_fields
from cpn.io.images.stack import open_stack

PLATE = r"(?P<well>[A-P]\d\d)_s(?P<site>\d)_(?P<channel>w\d)"


def join_by_pattern(files, pattern):
    return list_fields([f"/data/{file}" for file in files], pattern)


def test_files_are_joined_along_channels_z_and_time(tmp_path):
    for t, z, c in np.ndindex(STACK.shape[:3]):
        (tmp_path / f"day{t + 8}").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"day{t + 8}" / f"B02_z{z + 7}_w{c + 1}.tif", STACK[t, z, c])
    pattern = r"day(?P<t>\d+)/(?P<well>B\d\d)_z(?P<z>\d+)_(?P<channel>w\d)"
    (field,) = list_fields(filenames.expand_path(tmp_path / "*/*"), pattern).fields
    stack = pickle.loads(pickle.dumps(open_stack(field)))
    assert (field.name, field.columns, stack.channel_names) == ("B02", (("well", "B02"),), ("w1", "w2"))
    for t, z in np.ndindex(3, 5):
        assert np.array_equal(stack.get_plane(t, z).read(), STACK[t, z].transpose(1, 2, 0))


def test_joined_stacks_must_have_matching_shapes(tmp_path):
    def write_stack(t, c, pixels):
        tifffile.imwrite(
            tmp_path / f"t{t}_w{c}.tif", pixels, imagej=True, metadata={"axes": "ZYX", "unit": "um", "spacing": 2}
        )

    for t, c in np.ndindex(3, 2):
        write_stack(t, c, STACK[t, :, c])
    (field,) = list_fields(filenames.expand_path(tmp_path), r"t(?P<t>\d)_(?P<channel>w\d)").fields
    stack = open_stack(field)
    assert (
        np.array_equal(stack.get_plane(2, "max").read(), STACK[2].max(0).transpose(1, 2, 0))
        and stack.calibration.z_step == 2
    )
    write_stack(1, 1, STACK[1, :, 1, :10])
    with pytest.raises(InputError, match=r"t1_w1\.tif: has 1 x 5 planes of 10 x 30"):
        stack.get_plane(1, 0).read()
    with pytest.raises(InputError, match="along Z itself"):
        open_stack(list_fields(filenames.expand_path(tmp_path), r"t(?P<z>\d)_(?P<channel>w\d)").fields[0])


def test_missing_or_duplicate_file_fails_only_its_image():
    files = [f"{well}_s1_w{c}.tif" for well in ("A01", "A02", "A03") for c in (1, 2)]
    result = join_by_pattern([*files[:-1], "A02_s1_w1 copy.tif", "notes.tif"], PLATE)
    assert [field.name for field in result.fields] == ["A01_s1"] and "notes.tif" in result.warnings[0]
    duplicate, missing = result.failed.values()
    assert "A02_s1_w1.tif and /data/A02_s1_w1 copy.tif" in duplicate and missing.endswith("\n  /data/A03_s1_w2.tif")


def test_gaps_fail_but_uneven_times_and_shorter_stacks_are_accepted():
    assert (
        join_by_pattern(["a_z01.tif", "a_z02.tif", "a_z04.tif"], r"z(?P<z>\d+)")
        .failed["/data/a_z01.tif"]
        .endswith("a_z03.tif")
    )
    assert join_by_pattern([f"a_{minutes}min.tif" for minutes in (0, 30, 120)], r"(?P<t>\d+)min").fields[
        0
    ].join.shape == (
        3,
        1,
        1,
    )
    result = join_by_pattern(["a_z1.tif", "a_z2.tif", "a_z3.tif", "b_z1.tif", "b_z2.tif"], r"z(?P<z>\d+)")
    assert [field.join.shape[1] for field in result.fields] == [3, 2] and "b_z3.tif" in result.warnings[0]


@pytest.mark.parametrize("group", ["z", "t"])
@pytest.mark.parametrize("prefix", ["", "n"])
@pytest.mark.parametrize("numbers", [(1, 2, 3, 10, 11), (1, 2, 3, 900), (0, 1, 2, 3, 5, 700, 701)])
def test_files_are_not_joined_across_an_index_gap(group, prefix, numbers):
    result = join_by_pattern([f"a_{prefix}{number:03}.tif" for number in numbers], rf"_(?P<{group}>{prefix}\d+)")
    assert not result.fields and f"a_{prefix}004.tif" in next(iter(result.failed.values()))


@pytest.mark.parametrize("times", [(0, 5, 10, 15, 600), (0, 1, 2, 4, 8, 24), (20240130, 20240131, 20240201, 20240202)])
def test_uneven_times_are_joined_with_a_warning(times):
    result = join_by_pattern([f"a_{time}.tif" for time in times], r"_(?P<t>\d+)")
    assert (
        result.fields[0].join.shape[0] == len(times) and f"to {times[-1 if times[0] == 0 else 2]}" in result.warnings[0]
    )
    assert not join_by_pattern([f"a_{time}.tif" for time in range(0, 50, 5)], r"_(?P<t>\d+)").warnings


@pytest.mark.parametrize("pattern", [PLATE, r"_(?P<channel>w\d)", r"(?P<well>A\d\d)_s\d_w(?P<channel>\d)"])
def test_sites_and_plates_stay_separate_with_guids_in_names(pattern):
    combinations = [(plate, site, c) for plate in "ab" for site in (1, 2) for c in (1, 2)]
    files = [f"{p}/A01_s{s}_w{c}{n:08}-4973-4A87-BA73-A168AA755527.tif" for n, (p, s, c) in enumerate(combinations)]
    result = join_by_pattern(files, pattern)
    assert [[file[6:] for file in field.files] for field in result.fields] == [files[n : n + 2] for n in range(0, 8, 2)]
    assert [field.name for field in result.fields] == ["A01_s1", "A01_s2"] * 2


@pytest.mark.parametrize("pattern", ["(", r"_w\d", "(?P<well>nothing)", "(?P<z>a{99999999999999999999})"])
def test_invalid_pattern_is_rejected(pattern):
    with pytest.raises(InputError, match="--pattern"):
        join_by_pattern(["a_w1.tif"], pattern)


@given(st.sets(st.tuples(st.sampled_from("AB"), st.integers(0, 3), st.integers(1, 2)), min_size=1), st.randoms())
def test_any_plate_subset_yields_complete_ordered_images_or_errors(combinations, random):
    files = [f"{well}_z{z}_w{c}.tif" for well, z, c in sorted(combinations)]
    random.shuffle(files)
    result = join_by_pattern(files, r"(?P<well>[AB])_z(?P<z>\d)_(?P<channel>w\d)")
    assert len(result.fields) + len(result.failed) == len({well for well, _, _ in combinations})
    for field in result.fields:
        assert list(field.files) == sorted(f"/data/{file}" for file in files if file[0] == field.name)
        assert len(field.files) == np.prod(field.join.shape) and field.join.shape[2] == len(
            {c for _, _, c in combinations}
        )


@pytest.mark.parametrize(
    ("pattern", "columns"),
    [
        (r"(?P<channel>w\d)", ()),
        (r"(?P<well>[A-P]\d\d).*_(?P<channel>w\d)", (("well", "A01"),)),
        (r"(?P<run>[^/]+)/.*_(?P<channel>w\d)", (("run", "E20"),)),
        (r"((?P<run>E\d+)/)?A01_(?P<channel>w\d)", (("run", "E20"),)),
    ],
)
def test_file_name_match_takes_precedence_over_directory_match(pattern, columns):
    (field,) = join_by_pattern(["raw1/E20/A01_w1.tif", "raw1/E20/A01_w2.tif"], pattern).fields
    assert (field.name, field.columns, field.join.channel_names) == ("A01", columns, ("w1", "w2"))
