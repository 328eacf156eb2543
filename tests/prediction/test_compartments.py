"""Whole cells that are segmented with their nuclei."""

import gc
import pickle
import shutil

import numpy as np
import pytest
import tifffile
from compartment_helpers import (
    CENTRES,
    CHANNEL_NAMES,
    COLONY,
    CYTOPLASMIC_LEVEL,
    NUCLEAR_LEVEL,
    SIZE,
    assert_one_cell_per_nucleus,
    draw_discs,
    write_colony,
)
from helpers import read_csv_rows
from PIL import Image

import cpn
from cpn.models.locate import BUILT_IN_DIRECTORY
from cpn.utils.errors import InputError

OPTIONS = {"channels": [0, 1], "axes": "CYX", "channel_names": CHANNEL_NAMES}
RATIO = "nucleus_cytoplasm_ratio_reporter"


@pytest.fixture(scope="module")
def cells():
    return cpn.Predictor("cells", **OPTIONS)


@pytest.fixture(scope="module")
def colony(cells):
    return cells(COLONY)


def assert_compartments_match_labels(table, labels, nuclei, reporter):
    for row, cell_id in enumerate(table["id"]):
        for name, mask in (("nucleus", nuclei == cell_id), ("cytoplasm", (labels == cell_id) & (nuclei == 0))):
            assert table[f"{name}_area"][row] == mask.sum()
            assert table[f"{name}_sum_reporter"][row] == reporter[mask].sum()
            assert table[f"{name}_mean_reporter"][row] == pytest.approx(reporter[mask].mean())
            assert table[f"{name}_median_reporter"][row] == np.median(reporter[mask])
    assert np.allclose(table[RATIO], table["nucleus_mean_reporter"] / table["cytoplasm_mean_reporter"])


def test_each_nucleus_of_a_colony_gets_its_own_cell(colony):
    assert_one_cell_per_nucleus(colony.labels, colony.nuclei)
    assert colony.table["nucleus_count"].tolist() == [1] * len(CENTRES)
    assert (colony.labels[draw_discs(CENTRES[:-1], 16) > 0] > 0).mean() > 0.97
    assert colony.scale == 1


def test_a_nucleus_without_a_stained_cell_gets_a_small_cell(colony):
    row = colony.labels[tuple(CENTRES[-1, ::-1])] - 1
    assert 1 < colony.table["area"][row] / colony.table["nucleus_area"][row] < 2.5


def test_table_has_the_intensities_of_nucleus_and_cytoplasm(colony):
    assert_compartments_match_labels(colony.table, colony.labels, colony.nuclei, COLONY[2])
    assert np.allclose(colony.table[RATIO], NUCLEAR_LEVEL / CYTOPLASMIC_LEVEL, rtol=0.2)


def test_progress_covers_the_tiles_of_nuclei_and_cells(cells):
    reports = []
    cells(
        np.tile(COLONY, (1, 1, 2)),
        diameter=30,
        nuclear_diameter=24,
        tile=256,
        progress=lambda *report: reports.append(report),
    )
    done_counts = [done for done, _ in reports]
    assert done_counts == sorted(done_counts) and done_counts[-1] == reports[-1][1] > 4


def test_rules_can_use_the_columns_of_the_compartments(cells):
    table = cells(COLONY, classify=[f"nuclear={RATIO} > 2"]).table
    assert set(table["class_name"]) == {"nuclear"}


def test_classified_overlays_show_the_nuclei(cells, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", COLONY, photometric="minisblack")
    rule = f"nuclear={RATIO} > 2"
    cells.run(path, tmp_path / "out", "overlay", classify=rule)
    assert np.array_equal(Image.open(tmp_path / "out/a_overlay.png"), cells(path, classify=rule).overlay())


def test_channels_named_by_numbers_do_not_change_the_nuclear_channel(cells, colony):
    prediction = cells(COLONY, channel_names=["1", "2", "3"], channels=["1", "2"])
    assert np.array_equal(prediction.nuclei, colony.nuclei)
    assert np.array_equal(
        cpn.Predictor("cells")(COLONY[:2], axes="CYX", channel_names=["1", "2"]).nuclei, colony.nuclei
    )


def test_both_scales_follow_the_size_of_the_nuclei(cells):
    prediction = cells(COLONY.repeat(3, 1).repeat(3, 2))
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei, 3 * CENTRES)
    assert prediction.scale == pytest.approx(30 / 90, rel=0.25)
    assert prediction.choices["nuclear_scale"] == pytest.approx(24 / 44, rel=0.2)


def test_many_keeps_the_cells_of_the_network_and_counts_their_nuclei(cells):
    many, off = (cells(COLONY, nuclei_per_cell=mode, diameter=120) for mode in ("many", "off"))
    assert many.table["nucleus_count"].sum() == len(CENTRES)
    assert many.table["nucleus_count"].max() == len(CENTRES) - 1
    assert abs(many.table["area"].max() / off.table["area"].max() - 1) < 0.02
    assert np.array_equal(many.nuclei[many.nuclei > 0], many.labels[many.nuclei > 0])
    assert off.nuclei is None
    assert RATIO not in off.table
    measured = cpn.measure(COLONY, many, axes="CYX")
    assert np.array_equal(measured.table["nucleus_count"], many.table["nucleus_count"])


def test_images_without_nuclei_keep_the_cells_of_the_network(cells):
    assert cells(COLONY, channels=0, diameter=120).nuclei is None
    blank = COLONY * np.uint16([1, 0, 1])[:, None, None]
    paired, off = cells(blank), cells(blank, nuclei_per_cell="off")
    assert np.array_equal(paired.labels, off.labels)
    assert not paired.nuclei.any()
    assert np.isnan(paired.table[RATIO]).all()


def test_nuclei_without_any_cell_stain_get_cells(cells):
    prediction = cells(COLONY * np.uint16([0, 1, 1])[:, None, None], score_thresh=0.99)
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei)


def test_tile_seams_neither_drop_nor_duplicate_a_cell(cells):
    prediction = cells(COLONY, tile=96, overlap=32, diameter=30, nuclear_diameter=15)
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei)
    assert prediction.choices["nuclear_scale"] == 24 / 15


def test_filters_drop_a_cell_with_its_nucleus(cells, colony):
    prediction = cells(COLONY, region=[0, 0, 80, SIZE[0]])
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei, CENTRES[CENTRES[:, 0] < 80])
    prediction = cells(COLONY, min_area=450)
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei, CENTRES[:-1])


def test_a_stitched_cell_has_the_nuclei_of_all_its_planes(cells):
    stack = np.stack([COLONY] * 3)
    stack[1, 2] *= 2
    prediction = cells(stack, axes="ZCYX", z="stitch")
    for labels, nuclei in zip(prediction.labels, prediction.nuclei, strict=True):
        assert_one_cell_per_nucleus(labels, nuclei)
    assert prediction.table["nucleus_count"].tolist() == [1] * len(CENTRES)
    assert_compartments_match_labels(prediction.table, prediction.labels, prediction.nuclei, stack[:, 2])


def test_nuclei_of_a_movie_have_the_ids_of_their_tracks(cells):
    movie = np.stack([np.roll(COLONY, 3 * frame, 2) for frame in range(3)])
    nuclei = cells(movie, axes="TCYX", t="track", lazy=True).nuclei
    gc.collect()  # the lazy nuclei must keep the result open
    ids = [np.asarray(nuclei[frame])[CENTRES[:, 1], CENTRES[:, 0] + 3 * frame].tolist() for frame in range(3)]
    assert ids[0] == ids[1] == ids[2]
    assert sorted(ids[0]) == list(range(1, len(CENTRES) + 1))


def test_nuclei_are_saved_pickled_and_measured_again(colony, tmp_path):
    assert np.array_equal(tifffile.imread(colony.save(tmp_path / "nuclei.tif", "nuclei")), colony.nuclei)
    assert np.array_equal(pickle.loads(pickle.dumps(colony)).nuclei, colony.nuclei)
    measured = cpn.measure(COLONY, colony, axes="CYX", channel_names=CHANNEL_NAMES)
    assert np.array_equal(measured.table[RATIO], colony.table[RATIO])


def test_a_torch_model_gives_the_same_cells(colony):
    prediction = cpn.Predictor(BUILT_IN_DIRECTORY / "cells.pt", **OPTIONS)(COLONY)
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei)
    assert np.array_equal(prediction.nuclei > 0, colony.nuclei > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"nuclei_per_cell": "one"}, "requires a whole-cell model"), ({"nuclear_diameter": "5um"}, "Use diameter")],
)
def test_a_nucleus_model_rejects_the_options_of_cells(options, message):
    with pytest.raises(InputError, match=message):
        cpn.Predictor("nuclei2", **options)


def test_commands_write_reuse_measure_and_evaluate_both_label_images(cli, tmp_path, out):
    images = write_colony(tmp_path / "in" / "a.tif").parent
    write_colony(images / "b.tif", np.roll(COLONY, 9, 2))
    predict = "predict", "-m", "cells", "-i", images, "-o", out, "--format", "tiff,csv", "--set", "channels=[0,1]"
    cli(*predict)
    assert_one_cell_per_nucleus(*(tifffile.imread(out / f"a{suffix}_label.tiff") for suffix in ("", "_nuclei")))
    image_rows = read_csv_rows(out / "images.csv")
    assert [row["scale_from"] for row in image_rows] == ["experiment"] * 2
    assert len({row["nuclear_scale"] for row in image_rows}) == 1

    modified = (out / "a_nuclei_label.tiff").stat().st_mtime_ns
    (out / "b_nuclei_label.tiff").unlink()
    cli(*predict)
    assert (out / "a_nuclei_label.tiff").stat().st_mtime_ns == modified
    assert (out / "b_nuclei_label.tiff").exists()

    cli("measure", "-i", images, "--labels", out, "-o", tmp_path / "measured")
    predicted, measured = (read_csv_rows(path / "a_cells.csv") for path in (out, tmp_path / "measured"))
    assert [row[RATIO] for row in measured] == [row[RATIO] for row in predicted]
    assert cpn.evaluate(out, out)["images"] == 2

    cli(*predict, "--nuclei-per-cell", "off")
    assert not list(out.glob("*_nuclei_label.tiff"))


def test_an_image_without_a_nuclear_channel_is_up_to_date_without_a_nuclei_file(tmp_path, out):
    image, predictor = write_colony(tmp_path / "in" / "a.tif", COLONY[:1]), cpn.Predictor("cells", diameter=120)
    assert predictor.run(image, out).done
    assert not (out / "a_nuclei_label.tiff").exists()
    assert predictor.run(image, out).skipped


def test_the_result_of_an_image_named_like_the_nuclei_file_is_kept(tmp_path, out, caplog):
    image = write_colony(tmp_path / "in" / "a.tif")
    shutil.copy(image, image.with_name("a_nuclei.tif"))
    cpn.Predictor("cells", channels=[0, 1]).run(image.parent, out)
    assert np.array_equal(tifffile.imread(out / "a_nuclei_label.tiff"), tifffile.imread(out / "a_label.tiff"))
    assert "its nuclei are not saved" in caplog.text
    assert cpn.measure(image, out).nuclei is None
