"""End-to-end tests of --z and --t, from the input file to every output format, with a real model."""

import json

import h5py
import numpy as np
import pytest
import roifile
import tifffile
import zarr
from helpers import read_csv_rows
from released import FIXTURES_89B3B2C
from skimage.measure import regionprops
from stack_helpers import make_spheres, render_image, simulate_dividing_cells

import cpn

MODEL = FIXTURES_89B3B2C / "model.pt"
FORMATS = "tiff,h5,rois,geojson,csv,zarr,overlay"
TRUTH = make_spheres((10, 64, 80), [(10, 18, 20), (16, 44, 30), (15, 24, 58)], 9.5, step=3)


@pytest.fixture(scope="module")
def predictor():
    return cpn.Predictor(MODEL)


def write_stack(path, array, axes):
    path.parent.mkdir(exist_ok=True)
    metadata = {"axes": axes, "unit": "um", "spacing": 1.5, "finterval": 60}
    tifffile.imwrite(path, array, imagej=True, resolution=(2, 2), metadata=metadata)
    return path


def run_evaluation(cli, truth, predicted):
    return json.loads(cli("evaluate", "--truth", truth, "--pred", predicted, "--json"))


def test_stitched_objects_are_the_same_in_every_format(cli, tmp_path):
    image = np.stack([render_image(TRUTH), render_image(TRUTH, 1) // 3], axis=1)
    image[4] = render_image(np.zeros_like(TRUTH[4]))  # a missed plane
    source, out = write_stack(tmp_path / "in/a.tif", image, "ZCYX"), tmp_path / "out"
    flags = ["--z", "stitch", "--set", "channels=[0]", "--ring", 2, "--format", FORMATS]
    cli("predict", "-m", MODEL, "-i", source, "-o", out, *flags)
    with tifffile.TiffFile(out / "a_label.tiff") as file:
        labels = file.asarray()
        assert (file.series[0].axes, file.imagej_metadata["spacing"]) == ("ZYX", 1.5)
    metrics = run_evaluation(cli, write_stack(tmp_path / "truth/a.tif", TRUTH, "ZYX").parent, out)
    assert (metrics["f1"], metrics["pooled"]["hits"]) == (1, 3)
    assert labels[4].any() and not labels[9].any()

    rows = read_csv_rows(out / "a_cells.csv")
    for row, region in zip(rows, regionprops(labels, np.moveaxis(image, 1, 3)), strict=True):
        values, box = region.image_intensity[region.image][:, 1], np.array(region.bbox)
        expected = {
            **dict(zip("zyx", region.centroid, strict=True)),
            **dict(zip(("extent_z", "extent_y", "extent_x"), box[3:] - box[:3], strict=True)),
            **{f"{name}_channel_1": getattr(np, name)(values) for name in ("mean", "sum", "median", "std", "max")},
            "id": region.label,
            "t": 0,
            "z_min": box[0],
            "z_um": region.centroid[0] * 1.5,
            "volume": region.area,
            "volume_um3": region.area * 0.375,
            "area": region.image.sum((1, 2)).max(),
            "ring_mean_channel_0": int(row["ring_sum_channel_0"]) / int(row["ring_area"]),
        }
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    (summary,) = read_csv_rows(out / "images.csv")
    assert (int(summary["count"]), float(summary["coverage"])) == (3, pytest.approx((labels > 0).mean(), rel=1e-5))
    assert float(summary["median_volume_um3"]) == np.median([float(row["volume_um3"]) for row in rows])

    sections = {(z, object_id) for z, plane in enumerate(labels) for object_id in np.unique(plane)[1:]}
    features = json.loads((out / "a.geojson").read_text())["features"]
    assert {(f["geometry"]["plane"]["z"], int(f["properties"]["name"])) for f in features} == sections
    assert {(roi.z_position - 1, int(roi.name)) for roi in roifile.roiread(out / "a_rois.zip")} == sections
    assert (zarr.open_group(out / "a_label.ome.zarr")["0"][:] == labels).all()
    with h5py.File(out / "a_contours.h5") as file:
        assert set(zip(file["z"], file["ids"], strict=True)) == sections
        assert (file["image"][()] == np.moveaxis(image, 1, 3)).all()
    for name in ("a_rois.zip", "a.geojson", "a_contours.h5", "a_label.ome.zarr"):
        assert run_evaluation(cli, out / name, out / "a_label.tiff")["mean_f1"] == 1, name


def test_planes_have_distinct_ids_and_empty_planes_stay_empty(predictor, cli, tmp_path):
    movie = np.stack([TRUTH, TRUTH[:, ::-1]])[:, [3, 5, 9]]
    result = predictor(render_image(movie), z="each", t="each")
    assert result.labels.shape == movie.shape
    assert not result.labels[:, 2].any()
    table = result.table
    assert table["id"].tolist() == list(range(1, len(result.contours) + 1))
    assert (result.labels[table["t"], table["z"], table["y"].astype(int), table["x"].astype(int)] == table["id"]).all()

    predictor.run(
        write_stack(tmp_path / "in/a.tif", render_image(movie), "TZYX"),
        tmp_path / "out",
        "tiff,csv",
        z="each",
        t="each",
    )
    assert [row["count"] != "0" for row in read_csv_rows(tmp_path / "out/images.csv")] == [True, True, False] * 2
    assert (
        run_evaluation(cli, write_stack(tmp_path / "truth/a.tif", movie, "TZYX").parent, tmp_path / "out")["f1"] > 0.85
    )


@pytest.mark.parametrize(("z", "reduce"), [("max", np.max), ("mean", np.mean), (3, lambda a, axis: a[:, 3])])
def test_z_is_reduced_and_time_is_kept(predictor, z, reduce):
    movie = render_image(np.stack([TRUTH, TRUTH[:, ::-1]]))[:, 2:7]
    result = predictor(movie, z=z, t="each")
    assert (result.labels == predictor(reduce(movie, axis=1), t="each").labels).all()
    assert set(result.table["t"]) == {0, 1}
    assert (result.table["z"] == 3).all() if z == 3 else np.isnan(result.table["z"]).all()
    assert (predictor(movie, z=z, t=1).labels == predictor(reduce(movie, axis=1)[1]).labels).all()


def test_z_step_controls_gap_bridging_and_measurements(predictor, tmp_path, caplog):
    image = render_image(TRUTH)
    image[5] = render_image(np.zeros_like(TRUTH[5]))
    table = predictor(image, z="stitch", pixel_size=0.5, z_step=2).table
    assert table["volume_um3"] == pytest.approx(table["volume"] / 2)
    assert table["extent_z_um"] == pytest.approx(2 * table["extent_z"])
    assert len(table["id"]) == 3 and not caplog.text

    widely_spaced = predictor(write_stack(tmp_path / "a.tif", image, "ZYX"), z="stitch", pixel_size=0.1, z_step=30)
    assert not widely_spaced.labels[5].any()
    assert widely_spaced.table["volume_um3"] == pytest.approx(widely_spaced.table["volume"] * 0.25 * 30)
    assert "state 0.5 microns per pixel" in caplog.text
    predictor(image, z="stitch", z_step=2)
    assert "Add --pixel-size" in caplog.text


@pytest.mark.parametrize(("t", "frames"), [(1, {1}), ("each", {0, 1})])
def test_results_record_the_selected_plane(predictor, tmp_path, t, frames):
    source, out = write_stack(tmp_path / "a.tif", render_image(np.stack([TRUTH[2:7]] * 2)), "TZYX"), tmp_path / "out"
    predictor.run(source, out, "csv,rois,geojson", z=3, t=t)
    planes = {(frame, 3) for frame in frames}
    for name in ("cells.csv", "images.csv"):
        assert {(int(row["t"]), int(row["z"])) for row in read_csv_rows(out / name)} == planes
    assert all(
        float(row["median_area_um2"]) == float(row["median_area"]) / 4 for row in read_csv_rows(out / "images.csv")
    )
    assert {(roi.t_position - 1, roi.z_position - 1) for roi in roifile.roiread(out / "a_rois.zip")} == planes
    features = json.loads((out / "a.geojson").read_text())["features"]
    assert {(f["geometry"]["plane"]["t"], f["geometry"]["plane"]["z"]) for f in features} == planes


def test_axis_without_a_mode_is_rejected_with_a_hint(cli, tmp_path):
    command = [
        "predict",
        "-m",
        MODEL,
        "-i",
        write_stack(tmp_path / "a.tif", render_image(TRUTH), "ZYX"),
        "-o",
        tmp_path / "out",
    ]
    assert "--z" in cli(*command, status=2)
    assert "--set axes=TYX" in cli(*command, "--t", "each", status=2)
    assert "0 to 9" in cli(*command, "--z", 10, status=2)
    assert "--z stitch" in cli(*command, "--z", "each", "--t", "track", status=2)
    cli(*command, "--t", "each", "--set", "axes=TYX")


def test_stack_without_objects_writes_every_file(predictor, tmp_path):
    source = write_stack(tmp_path / "a.tif", np.zeros((2, 3, 40, 40), np.uint8), "TZYX")
    summary = predictor.run(source, tmp_path / "out", FORMATS, z="stitch", t="track")
    assert (summary.objects, summary.failed) == (0, {})
    assert tifffile.imread(tmp_path / "out/a_label.tiff").shape == (2, 3, 40, 40)
    assert predictor(source, z="stitch", t="track").contours.shape[0] == 0


def test_tracks_keep_their_label_and_are_written_in_ctc_format(predictor, tmp_path):
    movie, parents = simulate_dividing_cells(3, frames=12, size=96, cells=4, speed=1)
    image = render_image(movie)
    image[2] = render_image(movie[2] * 0)
    predictor.run(write_stack(tmp_path / "a.tif", image, "TYX"), tmp_path / "out", "tiff,csv", t="track")
    rows, labels = read_csv_rows(tmp_path / "out/cells.csv"), tifffile.imread(tmp_path / "out/a_label.tiff")
    true_id_by_track = {0: 0}
    for row in rows:
        position = int(row["t"]), round(float(row["y"])), round(float(row["x"]))
        assert labels[position] == int(row["track"]) == int(row["id"])
        assert true_id_by_track.setdefault(int(row["track"]), movie[position]) == movie[position]
        assert true_id_by_track[int(row["parent"])] == parents[movie[position]]
        assert float(row["t_s"]) == 60 * position[0]
    assert len(true_id_by_track) - 1 == len(parents) > 4

    tracks = read_csv_rows(tmp_path / "out/a_tracks.csv")
    assert {true_id_by_track[int(row["track"])]: true_id_by_track[int(row["parent"])] for row in tracks} == parents
    assert sum(int(row["frames_seen"]) for row in tracks) == len(rows)
    divisions = sum(int(row["divisions"]) for row in read_csv_rows(tmp_path / "out/images.csv"))
    assert divisions == sum(row["fate"] == "divides" for row in tracks) == len(set(parents.values()) - {0})

    lines = np.loadtxt(tmp_path / "out/a_ctc/res_track.txt", int)
    for t, frame in enumerate(labels):
        mask = tifffile.imread(tmp_path / f"out/a_ctc/mask{t:03}.tif")
        assert ((mask > 0) == (frame > 0)).all()
        assert set(np.unique(mask)[1:]) == {label for label, first, last, _ in lines if first <= t <= last}


def test_stitched_objects_are_tracked_and_paired_with_parents(predictor, tmp_path):
    source = write_stack(tmp_path / "a.tif", render_image(np.stack([TRUTH, np.roll(TRUTH, 3, 2)])), "TZYX")
    predictor.run(source, tmp_path / "first", z="stitch", t="track")
    result = predictor(source, z="stitch", t="track", parents=str(tmp_path / "first"))
    assert sorted(result.table["track"]) == [1, 1, 2, 2, 3, 3]
    assert result.tracks["displacement_um"] == pytest.approx([1.5] * 3, abs=0.3)
    assert (result.table["parent_id"] == result.table["id"]).all()
    assert np.allclose(result.contours.mean(1)[:, 0], result.table["x"], atol=2)


def test_small_objects_are_dropped_by_their_volume(predictor):
    image = render_image(make_spheres((10, 64, 80), [(14, 18, 20), (14, 44, 50)], np.array([7.5, 11]), step=3))
    unfiltered, large = (predictor(image, z="stitch", min_volume=min_volume) for min_volume in (0, 1000))
    assert len(unfiltered.scores) == 2 and large.table["volume"].tolist() == [unfiltered.table["volume"].max()]
    assert np.array_equal(large.labels, unfiltered.labels == unfiltered.labels[5, 44, 50])
    with pytest.raises(cpn.InputError, match="--z stitch"):
        predictor(image, z="each", min_volume=5)


def test_noisy_stack_is_blurred_for_the_network_but_measured_raw(tmp_path):
    predictor = cpn.Predictor("nuclei", "cpu")
    truth = make_spheres((20, 64, 80), [(12, 18, 20), (16, 44, 30), (15, 24, 58)], 9.5, step=1.5)
    image = (render_image(truth) + np.random.default_rng(0).normal(4000, 600, truth.shape)).astype(np.uint16)
    predictor.run(write_stack(tmp_path / "a.tif", image, "ZYX"), tmp_path / "out", "tiff,csv", z="stitch")
    labels, rows = tifffile.imread(tmp_path / "out/a_label.tiff"), read_csv_rows(tmp_path / "out/cells.csv")
    assert float(read_csv_rows(tmp_path / "out/images.csv")[0]["blur_z"]) > 0 and rows
    assert [int(row["max_channel_0"]) for row in rows] == [image[labels == int(row["id"])].max() for row in rows]


def predict_on_ranks(source, output):
    return cpn.Predictor(MODEL).run(source, output, z="stitch").objects


def test_planes_are_distributed_over_ranks(ranks, predictor, tmp_path):
    source = write_stack(tmp_path / "a.tif", render_image(TRUTH[:9]), "ZYX")
    assert ranks(2).run(predict_on_ranks, source, tmp_path / "out") == [3, 3]
    assert (tifffile.imread(tmp_path / "out/a_label.tiff") == predictor(source, z="stitch").labels).all()
