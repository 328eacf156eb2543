"""Prediction that is distributed over ranks."""

from functools import partial

import numpy as np
import pytest
import tifffile
from compartment_helpers import COLONY, assert_one_cell_per_nucleus
from helpers import read_csv_rows

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.distributed.communicator import get_communicator
from cpn.distributed.worker_ranks import WorkerRanks


def run_prediction(model, images, output):
    summary = cpn.Predictor(model, tile=64, overlap=32).run(images, output, ["tiff", "csv"])
    return len(summary.done), len(summary.failed), summary.objects


@pytest.fixture(scope="module")
def single_rank_result(tmp_path_factory, trained):
    directory = tmp_path_factory.mktemp("prediction")
    (directory / "in").mkdir()
    for name, size in (("a", 64), ("b", 80), ("c", 96), ("slide", 560)):
        tifffile.imwrite(directory / "in" / f"{name}.tif", synthetic_cells(7, size)[0])
    (directory / "in" / "bad.tif").write_text("not an image")
    return directory, run_prediction(trained, directory / "in", directory / "out")


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.slow
def test_results_do_not_depend_on_ranks(ranks, trained, single_rank_result, tmp_path, size):
    directory, counts = single_rank_result
    assert counts[:2] == (4, 1) and counts[2] > 100
    assert ranks(size).run(run_prediction, trained, directory / "in", tmp_path) == [counts] * size
    assert read_csv_rows(tmp_path / "cells.csv") == read_csv_rows(directory / "out/cells.csv")
    assert (tifffile.imread(tmp_path / "slide_label.tiff") == tifffile.imread(directory / "out/slide_label.tiff")).all()


def predict_slide(image, output):
    return cpn.Predictor("nuclei2", scale=0.5, ring=3).run(image, output, ["tiff", "csv"]).objects


@pytest.mark.slow
def test_ranks_measure_and_compress_a_slide_into_the_files_of_one_rank(ranks, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(synthetic_cells(7, 300)[0].squeeze(), (8, 6)))
    object_count = predict_slide(tmp_path / "a.tif", tmp_path / "one")
    assert object_count > 100
    assert ranks(2).run(predict_slide, tmp_path / "a.tif", tmp_path / "two") == [object_count] * 2
    for name in ("a_label.tiff", "cells.csv"):
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()


def map_on_worker_ranks():
    communicator, outputs = get_communicator(), []

    def label_item(invalid_item, item):  # a local function cannot be pickled
        if item == invalid_item:
            raise cpn.InputError(f"item {item} is invalid")
        return item, communicator.rank

    workers = WorkerRanks(communicator, label_item)

    def collect_outputs(invalid_item):
        outputs.extend(workers.map_items(partial(label_item, invalid_item), range(11)))

    with pytest.raises(cpn.InputError, match="rank 1: item 3 is invalid"):
        workers.run_on_rank_zero(partial(collect_outputs, 3))
    workers.run_on_rank_zero(partial(collect_outputs, None))
    return outputs


def test_worker_ranks_share_the_items_and_continue_after_an_error(ranks):
    assert ranks(2).run(map_on_worker_ranks) == [[(item, item % 2) for item in range(11)], []]


def predict_cells_with_nuclei(image, output, options):
    return cpn.Predictor("cells", channels=[0, 1], **options).run(image, output).objects


@pytest.mark.parametrize(("frame_count", "options"), [(1, {"tile": 128}), (3, {"t": "each"})])
@pytest.mark.slow
def test_every_rank_cuts_its_cells_between_all_nuclei(ranks, tmp_path, frame_count, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([COLONY[:2]] * frame_count), ome=True, metadata={"axes": "TCYX"})
    ranks(2).run(predict_cells_with_nuclei, tmp_path / "a.tif", tmp_path / "out", options)
    labels, nuclei = (
        tifffile.imread(tmp_path / "out" / f"a{suffix}_label.tiff").reshape(frame_count, *COLONY.shape[1:])
        for suffix in ("", "_nuclei")
    )
    for frame in range(frame_count):
        assert_one_cell_per_nucleus(labels[frame], nuclei[frame])
