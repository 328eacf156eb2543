"""Images of one experiment share their preprocessing, and the results record it together with any warnings."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from helpers import TINY_CONFIG, read_csv_rows
from image_files import copy_czi
from scipy.ndimage import gaussian_filter, label

import cpn
from cpn.measurement.preprocessing import Preprocessing, ScaleSelection
from cpn.prediction.batch.consistency import read_note
from cpn.transforms.stains import ChannelFeatures
from cpn.utils.image_warnings import WarningCode

IMAGE_SIZE = 256
GRID = [(x, y) for x in (64, 192) for y in (64, 192)]


def make_discs(centres, radius, side=IMAGE_SIZE):
    y, x = np.ogrid[:side, :side]
    return np.sum([np.zeros((side, side))] + [np.hypot(x - a, y - b) <= radius for a, b in centres], 0) > 0


def render_stain(signal, seed=0, blur=1.0):
    return np.uint16(gaussian_filter(900.0 * signal, blur) + np.random.default_rng(seed).normal(100, 8, signal.shape))


def render_foci(diffuse):
    """Render four large nuclei with nine foci each. A lower `diffuse` fraction gives the foci more contrast."""
    foci = make_discs([(x + dx, y + dy) for x, y in GRID for dx in (-25, 0, 25) for dy in (-24, 0, 24)], 6)
    return render_stain(diffuse * make_discs(GRID, 52) + (1 - diffuse) * foci, blur=1.5)


def write_image(path, image, microns=None, names=None):
    path.parent.mkdir(exist_ok=True)
    metadata = (
        {"axes": "CYX"[-image.ndim :]} | ({"unit": "um"} if microns else {}) | ({"Labels": names} if names else {})
    )
    tifffile.imwrite(path, image, imagej=True, resolution=(1 / (microns or 1),) * 2, metadata=metadata)
    return path


@pytest.fixture(scope="module")
def nuclei():
    return cpn.Predictor("nuclei", "cpu")


def predict_image_rows(predictor, directory, **options):
    summary = predictor.run(directory, directory.parent / "out", "csv", **options)
    assert not summary.failed
    return {row["image"]: row for row in read_csv_rows(directory.parent / "out/images.csv")}


@pytest.mark.parametrize("grouping", [{"pixel_size": 0.1}, {"pattern": r"(?P<condition>\w+)\.tif"}])
def test_the_conditions_of_an_experiment_share_the_scale_of_their_nuclei(nuclei, tmp_path, grouping):
    files = [
        write_image(tmp_path / f"in/{name}.tif", render_foci(fraction))
        for name, fraction in (("control", 0.07), ("drug", 0.8))
    ]
    rows = predict_image_rows(nuclei, tmp_path / "in", **grouping).values()
    assert [(row["count"], row["scale_from"]) for row in rows] == [("4", "experiment")] * 2
    assert all("unlike sizes" in row["warnings"] for row in rows)
    assert [len(prediction.scores) for prediction in nuclei(files, **grouping)] == [4, 4]


def test_comparable_images_with_different_scales_warn(nuclei, tmp_path, caplog):
    for name, radius in (("small", 12), ("large", 45)):
        write_image(tmp_path / f"in/{name}.tif", render_stain(make_discs(GRID, radius)))
    nuclei.run(tmp_path / "in", tmp_path / "labels_only")
    assert "have a different scale" in caplog.text
    rows = predict_image_rows(nuclei, tmp_path / "in").values()
    assert [(row["scale_from"], row["warnings"]) for row in rows] == [("image", "unlike its neighbours in scale")] * 2


def write_plate(directory, radii=(33, 36, 39, 42)):
    for index, radius in enumerate(radii):
        write_image(directory / f"{index}.tif", render_stain(make_discs(GRID, radius), index), microns=0.2)
    return directory


def test_resumed_or_extended_job_keeps_its_scale(nuclei, tmp_path):
    (expected_scale,) = {row["scale"] for row in predict_image_rows(nuclei, write_plate(tmp_path / "in")).values()}
    cancel, out = threading.Event(), tmp_path / "stopped"
    with pytest.raises(cpn.Stopped):
        nuclei.run(tmp_path / "in", out, "csv", cancel=cancel, progress=lambda done, _: done == 2 and cancel.set())
    nuclei.run(tmp_path / "in", out, "csv")
    nuclei.run(write_image(tmp_path / "in/later.tif", render_stain(make_discs(GRID, 28)), microns=0.2), out, "csv")
    assert [row["scale"] for row in read_csv_rows(out / "images.csv")] == [expected_scale] * 5


def test_note_of_format_1_gives_the_same_preprocessing():
    warning = WarningCode.SCALE_UNCLEAR.create_warning(cause="few objects")
    expected = Preprocessing("pattern", [ChannelFeatures(0.7, 0.1)], ScaleSelection(0.5, "experiment", warning))
    note = {"format": 1, "settings": "s", "experiment": "pattern", "layout": "l", "looks": [[0.7, 0.1]], "scale": 0.5}
    note |= {"scale_from": "experiment", "scale_warning": ["scale unclear", warning.text], "channels": [0]}
    note |= {"count": 4, "area": None, "focus": None}
    assert read_note(SimpleNamespace(notes={"choices": note})).preprocessing == expected
    assert Preprocessing.from_json(expected.to_json()) == expected


def test_fields_without_glass_get_the_white_level_of_their_experiment(nuclei, tmp_path):
    (tmp_path / "in").mkdir()
    for name, tissue in (("edge", make_discs([(0, 0)], 250)), ("inside", make_discs([(0, 0)], 999))):
        density = tissue[..., None] * [0.1, 0.5, 0.2] + make_discs(GRID, 12)[..., None] * [0.7, 0.7, 0.3]
        tifffile.imwrite(tmp_path / f"in/{name}.tif", np.uint8(200 * np.exp(-density)), photometric="rgb")
    nuclei.run(tmp_path / "in", tmp_path / "out", "csv,tiff", pixel_size=0.5)
    cpn.measure(tmp_path / "in", tmp_path / "out", tmp_path / "measured", pixel_size=0.5)
    for directory in ("out", "measured"):
        assert [float(row["white_green"]) for row in read_csv_rows(tmp_path / directory / "images.csv")] == [200, 200]


def predict_on_ranks(source, output):
    return cpn.Predictor("nuclei", "cpu").run(source, output, "csv").objects


@pytest.mark.slow
def test_the_scale_does_not_depend_on_the_ranks(ranks, nuclei, tmp_path):
    rows = predict_image_rows(nuclei, write_plate(tmp_path / "in"))
    assert ranks(2).run(predict_on_ranks, tmp_path / "in", tmp_path / "two") == [16, 16]
    assert read_csv_rows(tmp_path / "two/images.csv") == list(rows.values())


def test_sizes_in_microns_are_converted_per_image(nuclei, tmp_path, cli):
    for name, microns in (("coarse", 0.5), ("fine", 0.25)):
        signal = make_discs(GRID[:3], 6 / microns) | make_discs(GRID[3:], 4 / microns)
        write_image(tmp_path / f"in/{name}.tif", render_stain(signal), microns)
    sizes = ["--diameter", "12um", "--min-area", "80 \u00b5m\u00b2", "--ring", "1um"]
    cli("predict", "-m", "nuclei", "-i", tmp_path / "in", "-o", tmp_path / "out", "--format", "csv", *sizes)
    rows = read_csv_rows(tmp_path / "out/images.csv")
    assert [(row["count"], row["scale"], row["scale_from"]) for row in rows] == [
        ("3", "1.0", "diameter"),
        ("3", "0.5", "diameter"),
    ]
    coarse, *_, fine = (int(row["ring_area"]) for row in read_csv_rows(tmp_path / "out/cells.csv"))
    assert fine == pytest.approx(4 * coarse, rel=0.2)
    with pytest.raises(cpn.InputError, match="Add --pixel-size"):
        nuclei(render_stain(make_discs(GRID, 12)), diameter="12um")
    with pytest.raises(cpn.InputError, match="such as 10um2"):
        nuclei(render_stain(make_discs(GRID, 12)), min_area="12um")


def test_the_wells_of_a_plate_share_their_channel(nuclei, tmp_path, caplog):
    """One well has no nuclei, and contains only round debris in the other channel."""
    y, x = np.ogrid[:IMAGE_SIZE, :IMAGE_SIZE]
    fibres = render_stain((x + y) % 40 < 5)
    for well in "ABC":
        write_image(tmp_path / f"in/{well}.tif", np.stack([fibres, render_stain(make_discs(GRID, 12))]), microns=0.5)
    write_image(
        tmp_path / "in/D.tif",
        np.stack([render_stain(make_discs(GRID[:1], 12)), render_stain(make_discs([], 1))]),
        microns=0.5,
    )
    with caplog.at_level("INFO", "cpn"):
        rows = predict_image_rows(nuclei, tmp_path / "in").values()
    assert [(row["channels"], row["channels_from"], row["count"]) for row in rows] == [
        ("1", "look", count) for count in "4440"
    ]
    assert caplog.text.count("The model gets channel 1") == 1


def test_only_low_quality_images_are_flagged(nuclei, tmp_path):
    centres = [(x, y) for x in range(24, IMAGE_SIZE, 42) for y in range(24, IMAGE_SIZE, 42)]
    fields = {f"good{seed}": render_stain(make_discs(centres[seed:], 12), seed) for seed in range(4)}
    fields["saturated"] = np.minimum(fields["good0"], 800)
    fields["blurred"] = render_stain(make_discs(centres, 12), blur=3)
    fields["sparse"] = render_stain(make_discs(centres[7:9], 12))
    fields["blank"] = render_stain(make_discs([], 12))
    fields["small"] = render_stain(make_discs(centres, 5))
    fields["dark"] = 2000 - fields["good0"]
    for name, image in fields.items():
        write_image(tmp_path / f"in/{name}.tif", image, microns=0.5)
    rows = predict_image_rows(nuclei, tmp_path / "in")
    assert {name: row["warnings"] for name, row in rows.items() if row["warnings"]} == {
        "saturated": "saturated",
        "blurred": "out of focus",
        "small": "unlike its neighbours in size",
        "sparse": "unlike its neighbours in count",
        "blank": "empty; unlike its neighbours in count",
    }
    assert [name for name, row in rows.items() if row["polarity"] == "inverted"] == ["dark"]


def test_prediction_reports_preprocessing_and_warnings(nuclei):
    image = np.minimum(render_stain(make_discs(GRID, 12)), 800)
    result = nuclei(np.dstack([image[::-1] // 2, image]), channel_names=["Actin", "Hoechst 33342"])
    assert result.choices == {
        "channels": "Hoechst 33342",
        "channels_from": "name",
        "polarity": "kept",
        "scale": 1,
        "scale_from": "image",
    }
    assert [warning.partition(":")[0] for warning in result.warnings] == ["saturated"]


def test_frame_without_the_segmented_channel_has_no_count(nuclei, tmp_path):
    (tmp_path / "in").mkdir()
    copy_czi("four-nuclei", tmp_path / "in/a.czi")  # channel 1 is missing from frame 1
    nuclei.run(tmp_path / "in", tmp_path / "out", "csv", t="each", channels=1)
    rows = read_csv_rows(tmp_path / "out/images.csv")
    assert [row["count"] for row in rows] == ["4", "", "4"] and rows[1]["warnings"] == "not acquired"


@pytest.mark.parametrize("extra_arguments", [["--set", "channels=DAPI"], []])
def test_correction_directory_stores_its_channel(tmp_path, cli, extra_arguments):
    for seed in range(2):
        planes = [render_stain(make_discs(GRID[:count], 12), seed) for count in (1, 4, 2, 2)]
        write_image(tmp_path / f"in/{seed}.tif", np.stack(planes), names=["GFP", "DAPI", "RFP", "Cy5"])
    command = ["suggest", "-m", "nuclei", "-i", tmp_path / "in", "-o", tmp_path / "corrected", "-n", 1]
    cli(*command, *extra_arguments)
    assert "Using the channels ['DAPI']" in cli(*command)
    assert json.loads(cli("check", tmp_path / "corrected", "--json"))["objects"] == 8


@pytest.mark.slow
def test_finetuned_model_stores_channels_and_matches_them_in_any_order(tmp_path, cli):
    planes = [render_stain(make_discs(GRID[:count], 12)) for count in (1, 4, 2, 2)]
    names = ["GFP", "DAPI", "RFP", "Cy5"]
    source = write_image(tmp_path / "in/a.tif", np.stack(planes), names=names)
    cli("suggest", "-m", "nuclei", "-i", source, "-o", tmp_path / "corrected", "--set", "channels=[1,0]")
    tifffile.imwrite(tmp_path / "corrected/a_label.tif", label(make_discs(GRID, 12))[0].astype(np.uint16))
    run = cpn.train({"extends": "finetune.json", "max_steps": 1}, tmp_path / "corrected", tmp_path, workers=0)
    predictor = cpn.Predictor(run.folder)
    swapped = predictor(write_image(tmp_path / "b.tif", np.stack(planes[::-1]), names=names[::-1]))
    assert swapped.choices["channels"] == "DAPI, GFP" and predictor.segmenter.metadata.channel_roles is None
    assert np.array_equal(swapped.labels, predictor(source).labels)


@pytest.mark.slow
def test_model_trained_on_simulated_cells_stores_channel_roles(tmp_path):
    config = TINY_CONFIG | {"data": [{"kind": "simulated", "images": 2}], "in_channels": 2, "epochs": 1, "max_steps": 1}
    run = cpn.train(config, output_path=tmp_path, workers=0)
    assert cpn.Predictor(run.folder).segmenter.metadata.channel_roles == ["cells", "nuclei"]
