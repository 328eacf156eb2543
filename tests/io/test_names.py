"""File discovery and pairing."""

import unicodedata
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from cpn.io import filenames, pairing


@given(
    st.sets(st.text("aé1. _ß", min_size=1, max_size=6).map(lambda name: f"x{name}x"), min_size=1, max_size=6),
    st.sampled_from(["", "_label", "_LABELS", "_mask", "_masks", "_cp_masks"]),
    st.sampled_from(["", "_img"]),
)
def test_pairing_handles_case_dots_and_unicode_normalisation(stems, suffix, image_suffix):
    expected = {
        f"i/{stem}{image_suffix}.ome.TIF": f"l/{unicodedata.normalize('NFD', stem.upper())}{suffix}.png"
        for stem in stems
    }
    assert pairing.pair_files(list(expected), list(expected.values())) == (expected, [])


def test_unpaired_and_ambiguous_files_are_listed():
    pairs, problems = pairing.pair_files(
        ["a.1.tif", "a.2.tif", "b.tif"], ["a.1.png", "b_mask.png", "b_label.png", "c.png"]
    )
    assert pairs == {"a.1.tif": "a.1.png"}
    assert [problem.split("\n  ")[1] for problem in problems] == [
        "a.2.tif",
        "c.png",
        "b.tif matches b_mask.png and b_label.png",
    ]


def test_every_directory_entry_is_used_or_reported(tmp_path):
    for name in ("a.tif", "b.ndpi", "c.nii.gz", "d.webp", "a_seg.npy", "a_flows.tif", ".DS_Store", "more/e.tif"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    used = filenames.expand_path(tmp_path)
    assert [filenames.get_stem(file) for file in used] == ["a", "b", "c"]
    warnings = pairing.describe_skipped_files([tmp_path], used)
    assert [Path(text.split("\n  ")[1]).name for text in warnings] == ["a_flows.tif", "a_seg.npy", "d.webp", "more"]
    assert "Save masks" in warnings[1] and "Save masks" in pairing.pair_files(used, [])[1][0]
    (tmp_path / "a_w1_thumb0A1B2C3D-0A1B-0A1B-0A1B-0A1B2C3D4E5F.tif").touch()
    assert filenames.expand_path(tmp_path / "*.tif") == used[:1]
    (warning,) = pairing.describe_skipped_files([tmp_path / "*.tif"], used)
    assert "a_flows.tif" in warning and "a_w1_thumb" in warning


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).touch()
    return directory


def test_annotation_files_match_results_masks_and_contours(tmp_path):
    create_empty_files(
        tmp_path, "a_label.tiff", "a_contours.h5", "a.geojson", "B.1_contours.h5", "c_mask.png", "d.png", "e_rois.zip"
    )
    create_empty_files(tmp_path, "f_img_label.tiff", "provenance.json", "g_overlay.png")
    matches = pairing.find_annotation_files(["a", "b.1", "c_img", "d", "e", "f", "g"], tmp_path)
    assert {name: Path(file).name for name, file in matches.items()} == {
        "a": "a_label.tiff",
        "b.1": "B.1_contours.h5",
        "c_img": "c_mask.png",
        "d": "d.png",
        "e": "e_rois.zip",
        "f": "f_img_label.tiff",
    }
    assert pairing.find_annotation_files("xy", tmp_path / "d.png") == dict.fromkeys("xy", str(tmp_path / "d.png"))


def test_image_is_not_matched_as_its_own_label_file(tmp_path):
    assert list(
        pairing.find_annotation_files("ab", create_empty_files(tmp_path, "a.tif", "a_label.tiff", "b.tif"))
    ) == ["a"]
