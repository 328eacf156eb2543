"""Optical densities are relative to the blank glass."""

import csv

import numpy as np
import pytest
import tifffile

import cpn
from cpn.io.images.stack import open_stack
from cpn.measurement.white_level import find_glass_level, pool_glass_levels, select_white_level

Y, X = np.indices((160, 160))
LABELS = (1 + Y // 40 * 4 + X // 40) * (np.hypot(Y % 40 - 20, X % 40 - 20) < 11)
DAB_AMOUNTS = np.arange(17) % 4 * 0.3
HAEMATOXYLIN, EOSIN, DAB = np.array([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)])


def render_section(white, dtype, eosin_amount=0.0):
    density = (LABELS > 0)[..., None] * HAEMATOXYLIN + DAB_AMOUNTS[LABELS, None] * DAB + eosin_amount * EOSIN
    pixels = white * np.exp(-density) * np.random.default_rng(0).normal(1, 0.01, density.shape)
    return (pixels if dtype == np.float32 else pixels.round()).astype(dtype)


@pytest.mark.parametrize(
    ("white", "dtype"),
    [
        ((240, 240, 240), np.uint8),
        ((225, 210, 185), np.uint8),
        ((70, 70, 75), np.uint8),
        ((900, 950, 1000), np.uint16),
        ((40000, 40000, 40000), np.uint16),
        ((0.7, 0.7, 0.7), np.float32),
    ],
)
@pytest.mark.parametrize("padding_width", [0, 200])
def test_densities_are_independent_of_light_and_bit_depth(white, dtype, padding_width, tmp_path):
    pad_widths = (0, 0), (0, padding_width)
    tifffile.imwrite(tmp_path / "a.tif", np.pad(render_section(white, dtype), (*pad_widths, (0, 0))), photometric="rgb")
    tifffile.imwrite(tmp_path / "a_label.tif", np.pad(LABELS, pad_widths).astype(np.uint16))
    cpn.measure(tmp_path / "a.tif", tmp_path / "a_label.tif", tmp_path / "out")
    cells, (image,) = (
        list(csv.DictReader((tmp_path / "out" / name).read_text().splitlines())) for name in ("cells.csv", "images.csv")
    )
    assert [float(row["od_dab"]) for row in cells] == pytest.approx(DAB_AMOUNTS[1:] / np.log(1e6), abs=0.002)
    assert [float(image[f"white_{name}"]) for name in ("red", "green", "blue")] == pytest.approx(white, rel=0.005)
    assert (image["white_from"], image["warnings"]) == ("image", "")


def test_fields_share_the_glass_of_their_experiment_unless_they_had_less_light():
    fields = [(200, 0.0), (200, 0.05), (200, 0.5), (140, 0.0)]
    stacks = [open_stack(render_section(white, np.uint8, eosin_amount)) for white, eosin_amount in fields]
    experiment_level = pool_glass_levels(map(find_glass_level, stacks))
    levels = [select_white_level(stack, experiment_level) for stack in stacks]
    assert [level.source for level in levels] == ["experiment"] * 3 + ["image"]
    assert [level.colour[1] for level in levels] == pytest.approx([200, 200, 200, 140], abs=1)
    assert cpn.measure(render_section(200, np.uint8, 0.5), LABELS).warnings[0].startswith("no blank glass")


def test_fluorescence_with_a_high_offset_has_no_densities():
    pixels = np.random.default_rng(0).normal(500 + 100 * (LABELS > 0)[..., None], 8, (*LABELS.shape, 3))
    assert "od_dab" not in cpn.measure(pixels.astype(np.uint16), LABELS).table


@pytest.mark.parametrize("command", ["measure", "predict"])
def test_job_records_the_white_level_of_the_experiment(command, tmp_path):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    for name, eosin_amount in (("glass", 0.0), ("tissue", 0.5)):
        tifffile.imwrite(tmp_path / f"images/{name}.tif", render_section(200, np.uint8, eosin_amount))
        tifffile.imwrite(tmp_path / f"labels/{name}_label.tif", LABELS.astype(np.uint16))
    if command == "measure":
        cpn.measure(tmp_path / "images", tmp_path / "labels", tmp_path / "out", pixel_size=0.5)
    else:
        cpn.Predictor("nuclei2", scale=1, pixel_size=0.5).run(tmp_path / "images", tmp_path / "out", "csv")
    glass, tissue = csv.DictReader((tmp_path / "out/images.csv").read_text().splitlines())
    assert (tissue["white_green"], tissue["white_from"]) == (glass["white_green"], "experiment")
    assert float(tissue["white_green"]) == pytest.approx(200, abs=1)
