import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from segmentation_helpers import LABELS, compute_f1, encode_labels, make_oracle_model

from cpn.distributed.context import Context
from cpn.measurement.object_store import ObjectStore
from cpn.measurement.options import Options
from cpn.ops.windows import Window
from cpn.prediction.inference import TiledDetection
from cpn.prediction.tiling import plan_tiles


@given(st.integers(2, 700), st.integers(2, 700), st.integers(96, 400), st.integers(0, 64))
def test_cores_cover_an_image_exactly_once(height, width, tile, overlap):
    covered = np.zeros((height, width), int)
    for window, core in plan_tiles((height, width), tile, overlap):
        covered[core.slices] += 1
        assert core.relative_to(window) == core.relative_to(window).clip(window.size)
        assert window.top % 32 == window.left % 32 == 0
    assert (covered == 1).all()


def run_tiled_detection(labels, models, threads=1, **options):
    readers = [lambda window: encode_labels(labels[window.slices])] * len(models)
    object_store = ObjectStore(labels.shape, 4)
    TiledDetection(models, readers, labels.shape, 1.0, Options(**options)).run(object_store, Context(threads=threads))
    object_store.filter_by_area(0, None)
    return object_store


@pytest.mark.parametrize("finish", [False, True])
@pytest.mark.parametrize("tta", [False, True])
def test_tiling_rebuilds_a_label_image_without_a_network(monkeypatch, tta, finish):
    monkeypatch.setattr("cpn.measurement.object_store.MAX_MEMORY_BYTES", 999)
    labels = LABELS[:160, :192]
    object_store = run_tiled_detection(labels, [make_oracle_model(finish)], tile=128, overlap=64, tta=tta)
    rendered = object_store.read_labels(Window.from_size(labels.shape))
    assert len(object_store) >= len(np.unique(labels)) - 2
    assert len(object_store) < len(np.unique(labels))
    assert ((rendered > 0) != (labels > 0)).sum() < 20
    assert compute_f1(labels, rendered, 5) > 0.97


def test_result_is_independent_of_threads_and_batch_size():
    serial, parallel = (
        run_tiled_detection(LABELS, [make_oracle_model()], threads, tile=128, batch=threads) for threads in (1, 3)
    )
    assert np.array_equal(
        serial.read_labels(Window.from_size(LABELS.shape)), parallel.read_labels(Window.from_size(LABELS.shape))
    )


def test_ensemble_decodes_flows_only_if_all_models_do():
    labels = LABELS[:96, :96]
    both, mixed = (
        run_tiled_detection(labels, [make_oracle_model(True), make_oracle_model(second)]) for second in (True, False)
    )
    assert (both.samples, mixed.samples) == (128, 256)
    assert len(both) == len(mixed) > 3


def test_flow_decoded_objects_may_share_a_box():
    rows, columns = np.indices((160, 160))
    in_range = (rows + columns > 16) & (rows + columns < 300)
    labels = in_range * ((abs(rows - columns - 7) < 3) + 2 * (abs(rows - columns + 7) < 3))
    assert [len(run_tiled_detection(labels, [make_oracle_model(finish)])) for finish in (False, True)] == [1, 2]


@pytest.mark.parametrize("shift", [0, 20, 45])
def test_flow_decoded_objects_longer_than_the_overlap_are_not_truncated(shift):
    labels = np.zeros((300, 300), int)
    labels[10:17, 40:125], labels[40:125, 94:101], labels[150:235, 140:147], labels[200:207, 20:105] = 1, 2, 3, 4
    labels = np.roll(labels, shift, (0, 1))
    object_store = run_tiled_detection(labels, [make_oracle_model(True)], tile=128, overlap=32)
    assert (
        len(object_store) == 4 and compute_f1(labels, object_store.read_labels(Window.from_size(labels.shape)), 9) == 1
    )


def test_parallel_objects_across_a_seam_are_not_duplicates():
    rows, columns = np.indices((160, 320))
    offsets = (columns - rows - 80) * ((rows > 20) & (rows < 140))
    labels = (abs(offsets + 7) < 3) + 2 * (abs(offsets - 7) < 3)
    assert len(run_tiled_detection(labels, [make_oracle_model(True)], tile=256, overlap=192)) == 2


def test_blank_tiles_are_skipped():
    model = make_oracle_model()
    assert len(run_tiled_detection(np.pad(LABELS[:60, :60], (0, 400)), [model], tile=128, skip_blank=0.001)) > 0
    assert model.detector.tile_count == 1


def test_tiles_are_no_larger_than_their_count_requires():
    tiles = plan_tiles((2048, 1100), 1024, 128)
    assert len(tiles) == 6 and {tile.window.size for tile in tiles} == {(768, 640)}
