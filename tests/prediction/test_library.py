"""The library features of `Predictor`: array types, progress, cancellation and pickling."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import tifffile
import xarray
import zarr
from released import FIXTURES_0EF0532
from stack_helpers import make_spheres, render_image

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.distributed.context import Context
from cpn.io.images.arrays import to_array
from cpn.io.images.stack import open_stack
from cpn.measurement.object_store import BLOCK_SIZE, ResultPlane, create_object_store
from cpn.measurement.objects import Objects
from cpn.measurement.options import MEASURE_OPTION_NAMES, PREDICT_OPTION_NAMES, Options
from cpn.measurement.result import Result
from cpn.measurement.writers import FORMATS
from cpn.ops.boxes import compute_bounding_boxes

IMAGE, LABELS, _ = synthetic_cells(4, 160)
VOLUME = render_image(make_spheres((3, 64, 80), [(3, 18, 20), (3, 44, 50)], 9.5, step=3))


@pytest.fixture(scope="module")
def predictor():
    return cpn.Predictor(FIXTURES_0EF0532 / "model.onnx")


@pytest.fixture(scope="module")
def baseline(predictor):
    return predictor(IMAGE)


def test_typed_options_cover_all_options():
    assert cpn.PredictOptions.__annotations__.keys() == set(PREDICT_OPTION_NAMES)
    assert cpn.MeasureOptions.__annotations__.keys() == set(MEASURE_OPTION_NAMES)


def test_progress_counts_steps_or_images_on_the_calling_thread(predictor, images, out, monkeypatch):
    monkeypatch.setattr(predictor, "threads", 2)

    def count_progress_steps(call, *arguments, **options):
        progress_calls, caller = [], threading.get_ident()
        call(
            *arguments,
            progress=lambda *values: progress_calls.append((*values, threading.get_ident() == caller)),
            **options,
        )
        assert progress_calls == [(done, len(progress_calls) - 1, True) for done in range(len(progress_calls))]
        return len(progress_calls) - 1

    assert count_progress_steps(predictor, IMAGE, tile=128, overlap=32) == 4 + 2  # tiles, measuring and the output
    assert count_progress_steps(predictor, VOLUME, z="stitch") == 3 + 3 + 1
    assert count_progress_steps(predictor, [IMAGE, IMAGE.T]) == 2
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(count_progress_steps, predictor.run, images, out).result() == 2


@pytest.mark.parametrize(("image", "options"), [(IMAGE, {"tile": 64}), (VOLUME, {"z": "each"}), ([IMAGE] * 3, {})])
def test_a_call_stops_when_it_is_cancelled_and_the_next_one_works(predictor, baseline, image, options):
    cancel, progress_calls = threading.Event(), []

    def record_progress(done, _):
        progress_calls.append(done)
        if done:
            cancel.set()

    with pytest.raises(cpn.Stopped):
        predictor(image, progress=record_progress, cancel=cancel, **options)
    assert progress_calls == [0, 1]
    assert np.array_equal(predictor(IMAGE).labels, baseline.labels)


@pytest.mark.parametrize("writes_files", [False, True])
def test_progress_and_cancel_cover_scanning_measuring_tracking_and_output(baseline, tmp_path, writes_files):
    """There is a step for each frame of the three stages, for each of three files, and for the end."""
    frame_count, arguments = 3, []
    for name, frame in (("movie", IMAGE), ("movie_label", baseline.labels.astype(np.uint16))):
        arguments.append(tmp_path / f"{name}.tif")
        tifffile.imwrite(arguments[-1], np.stack([frame] * frame_count), imagej=True, metadata={"axes": "TYX"})
    total, cancel, progress_calls = 3 * frame_count + 3 * writes_files + 1, threading.Event(), []

    def measure_until(last_step):
        def record_progress(*values):
            progress_calls.append(values)
            if values[0] == last_step:
                cancel.set()

        cancel.clear()
        progress_calls.clear()
        output = [tmp_path / "out"] if writes_files else []
        return cpn.measure(*arguments, *output, t="track", progress=record_progress, cancel=cancel)

    for last_step in range(total):
        with pytest.raises(cpn.Stopped):
            measure_until(last_step)
        assert progress_calls == [(done, total) for done in range(last_step + 1)]
        assert not list(tmp_path.glob("out/*.csv"))
    result = measure_until(total)
    assert progress_calls == [(done, total) for done in range(total + 1)]
    assert (tmp_path / "out/movie_tracks.csv" if writes_files else result.save(tmp_path / "labels.tif")).exists()


def test_progress_and_cancel_cover_each_block_of_a_slide():
    labels, cancel, progress_calls = np.zeros((16, 3 * 2048), np.uint16), threading.Event(), []
    labels[4:9, 100:105], labels[4:9, 2100:2105], labels[4:9, 4200:4205] = 1, 2, 3

    def measure_until(last_step):
        cancel.clear()
        progress_calls.clear()

        def record_progress(*values):
            progress_calls.append(values)
            if values[0] == last_step:
                cancel.set()

        return cpn.measure(labels * 50, labels, progress=record_progress, cancel=cancel)

    for last_step in range(7):  # three blocks are read and then measured
        with pytest.raises(cpn.Stopped):
            measure_until(last_step)
        assert progress_calls == [(done, 7) for done in range(last_step + 1)]
    assert np.array_equal(measure_until(7).labels, labels)


@pytest.mark.parametrize("name", ["tiff", "h5", "rois", "geojson", "overlay"])
def test_writers_check_for_cancellation_in_every_block_of_a_slide(tmp_path, name):
    block_count, checks = 12, []
    size, square = (600, block_count * BLOCK_SIZE), np.array([[4, 4], [9, 4], [9, 9], [4, 9]], np.float32)
    contours = np.array([np.add(square, (index * BLOCK_SIZE, 0)) for index in range(block_count)], np.float32)
    rows, ones = np.arange(block_count), np.ones(block_count, np.float32)
    boxes = compute_bounding_boxes(contours)
    objects = Objects(contours, boxes, ones, ones.astype(np.int32), np.zeros_like(boxes), ones)
    planes = {(0, 0): ResultPlane(0, 0, create_object_store(objects, size), rows)}
    stack = open_stack(to_array(np.zeros(size, np.uint8)))
    result = Result(stack, planes, rows + 1, Options(), context=Context(is_signalled=lambda: checks.append(None)))
    FORMATS[name].write(tmp_path / f"a{FORMATS[name].suffix}", result)
    assert len(checks) >= block_count


def test_a_cancelled_run_keeps_its_finished_images(predictor, images, out):
    cancel = threading.Event()
    with pytest.raises(cpn.Stopped):
        predictor.run(images, out, progress=lambda done, _: done and cancel.set(), cancel=cancel)
    summary = predictor.run(images, out)
    assert (len(summary.skipped), len(summary.done)) == (1, 1)


def test_unpickled_predictor_loads_the_same_model_or_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES_0EF0532 / "model.onnx", "model.onnx")
    predictor = cpn.Predictor("model.onnx", min_area=200, mask=np.tri(8))
    pickled = pickle.dumps(predictor)
    monkeypatch.chdir("..")
    assert np.array_equal(pickle.loads(pickled)(IMAGE).labels, predictor(IMAGE).labels)
    shutil.copy(FIXTURES_0EF0532 / "int8.onnx", tmp_path / "model.onnx")
    with pytest.raises(cpn.InputError, match="has changed"):
        pickle.loads(pickled)


def test_options_set_the_axes_channels_and_pixel_size_of_an_array(predictor, baseline):
    two_channels = np.stack([IMAGE.T, IMAGE], 1)
    named = predictor(two_channels, axes="YCX", channel_names=["GFP", "DAPI"], channels="DAPI", pixel_size=0.5)
    assert np.array_equal(named.labels, baseline.labels)
    assert np.array_equal(named.table["mean_DAPI"], baseline.table["mean_channel_0"])
    assert np.array_equal(named.table["area_um2"], baseline.table["area"] / 4)
    with pytest.raises(cpn.InputError, match="one for each channel"):
        predictor(IMAGE, channel_names=["a", "b"])


def test_xarray_provides_axes_channels_and_pixel_size(predictor):
    coords = {"channel": ["GFP", "DAPI"], "Z": ("Z", [0, 2000, 4000], {"units": "nm"})}
    coords |= {"Y": np.arange(64) * 0.5, "X": np.arange(80) * 0.5}
    stack = xarray.DataArray(np.stack([VOLUME[..., ::-1], VOLUME]), coords, ("channel", "Z", "Y", "X"))
    with pytest.raises(cpn.InputError, match="along Z"):
        predictor(stack[1])
    table = predictor(stack, z="stitch", channels="DAPI").table
    assert sorted(table["x"].round()) == [20, 50] and "mean_GFP" in table
    assert table["volume_um3"] == pytest.approx(table["volume"] / 2)
    uncalibrated = xarray.DataArray(IMAGE, {"y": np.arange(160.0), "x": np.arange(160)}, ("y", "x"))
    assert "area_um2" not in predictor(uncalibrated).table


def test_arrays_are_accepted_as_mask_and_parents(predictor, baseline, images, out):
    left = predictor(IMAGE, mask=np.array([[True, False], [True, False]]), parents=LABELS).table
    assert len(left["id"]) == (baseline.table["x"] < 80).sum() > 0
    assert np.array_equal(left["parent_id"], LABELS[left["y"].round().astype(int), left["x"].round().astype(int)])
    assert np.array_equal(predictor(IMAGE, parents=baseline).table["parent_id"], baseline.table["id"])
    for invalid_options in ({"mask": np.ones((9, 160, 160))}, {"parents": LABELS[:99]}, {"mask": 3}, {"region": IMAGE}):
        with pytest.raises(cpn.InputError) as error_info:
            predictor(IMAGE, **invalid_options)
        assert len(str(error_info.value)) < 400
    with pytest.raises(cpn.InputError, match="must be a file"):
        predictor.run(images, out, mask=LABELS)


def test_a_list_of_masks_or_parents_has_one_for_each_image(predictor, baseline):
    left = np.array([[True, False], [True, False]])
    halves = predictor([IMAGE, IMAGE], mask=[left, ~left], parents=[baseline, baseline])
    assert sorted(np.concatenate([half.table["parent_id"] for half in halves])) == baseline.table["id"].tolist()
    with pytest.raises(cpn.InputError, match="has 2 for 1"):
        predictor(IMAGE, mask=[left, ~left])


def test_an_xarray_with_x_first_is_read_by_its_names(predictor):
    image, mask = IMAGE[:120], np.tri(120, 160, dtype=bool)
    transposed_image, transposed_mask = (xarray.DataArray(array.T, dims=("x", "y")) for array in (image, mask))
    assert np.array_equal(predictor(transposed_image, mask=transposed_mask).labels, predictor(image, mask=mask).labels)


def test_evaluate_rejects_arrays():
    with pytest.raises(cpn.InputError, match="files or directories"):
        cpn.evaluate(LABELS, LABELS)


def test_split_labels_controls_how_parents_are_read(predictor, baseline, caplog):
    with pytest.raises(cpn.InputError, match="split_labels"):
        predictor(IMAGE, parents=LABELS > 0)
    assert set(predictor(IMAGE, parents=LABELS > 0, split_labels=False).table["parent_id"]) == {1}
    predictor(IMAGE, split_labels=True)
    cpn.Predictor(FIXTURES_0EF0532 / "model.onnx", amp=True)
    assert caplog.text.count("has no effect") == 2


class RecordingLazyArray:
    """A lazy array that records the size of its largest read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.max_read_size = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.max_read_size = max(self.max_read_size, self.array[index].size)
        return self.array[index]


def test_lazy_arrays_are_read_by_window(predictor, baseline, tmp_path):
    slide, stack = RecordingLazyArray(np.tile(IMAGE, (20, 20))), RecordingLazyArray(VOLUME)
    assert len(predictor(slide, region=[0, 0, 160, 160], tile=256).scores) >= len(baseline.scores) - 2
    assert slide.max_read_size < slide.array.size / 50
    predictor(stack, z="each")
    assert stack.max_read_size == VOLUME[0].size
    stored = predictor(zarr.array(IMAGE, chunks=(50, 50)))
    assert np.array_equal(stored.labels, baseline.labels) and stored.save(tmp_path / "a.csv").exists()
    assert np.array_equal(predictor(dask.array.from_array(IMAGE, chunks=64)).labels, baseline.labels)


def test_a_multiscale_list_is_its_finest_level_and_other_lists_are_several_images(predictor, baseline):
    doubled = IMAGE.repeat(2, 0).repeat(2, 1)
    assert np.array_equal(predictor([IMAGE, IMAGE[::2, ::2], IMAGE[::4, ::4]]).labels, baseline.labels)
    assert np.array_equal(predictor([doubled, IMAGE], level=1).labels, baseline.labels)
    assert len(predictor([IMAGE, synthetic_cells(5, 80)[0]])) == 2
    with pytest.raises(cpn.InputError, match="no pyramid level 1"):
        predictor(IMAGE, level=1)


def test_explicit_scale_of_one_disables_estimation():
    enlarged, nuclei = IMAGE[:80, :80].repeat(4, 0).repeat(4, 1), cpn.Predictor("nuclei", "cpu")
    assert nuclei(enlarged).scale < 0.5
    assert nuclei(enlarged, scale=1).scale == 1


def test_gpu_is_selected_by_index():
    with pytest.raises(cpn.InputError, match="device 0"):
        cpn.Predictor(FIXTURES_0EF0532 / "model.onnx", device=0)


def test_failing_lazy_array_is_reported_as_a_read_error(predictor):
    broken = RecordingLazyArray(IMAGE)
    broken.array = None
    with pytest.raises(cpn.InputError, match="reading its pixels failed"):
        predictor(broken)
