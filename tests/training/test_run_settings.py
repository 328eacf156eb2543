"""The effect of each validation, logging and loading setting."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_CONFIG, read_csv_rows, read_scalars
from torch.nn.parallel import DistributedDataParallel
from training_helpers import build_tiny_network

import cpn
from cpn.data import loader
from cpn.data.packing import pack_sample
from cpn.data.records import SyntheticRecord
from cpn.data.sampling import make_sample
from cpn.distributed.communicator import Communicator
from cpn.training import validation
from cpn.utils import progress


def record_calls(monkeypatch, owner, name):
    """Patch `owner.name`, and return a list that receives the (arguments, keywords) of each call."""
    calls, original = [], getattr(owner, name)

    def record_call(*arguments, **keywords):
        calls.append((arguments, keywords))
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def test_run_length_frequencies_and_validation_window(train, monkeypatch):
    scored = record_calls(monkeypatch, validation, "_score_image")
    length = {"epochs": 9, "steps_per_epoch": 2, "max_steps": 5, "val_frequency": 2, "log_frequency": 2}
    run_directory = train(**length, val_max_images=2, val_max_size=40, writer_kwargs={"filename_suffix": ".mine"})
    rows = read_csv_rows(run_directory / "metrics.csv")
    assert [(row["step"], bool(row["val_f1"])) for row in rows] == [("2", False), ("4", True), ("5", True)]
    assert [step for step, _ in read_scalars(run_directory, "loss/total")] == [2, 4]
    assert [path.suffix for path in (run_directory / "tensorboard").iterdir()] == [".mine"]
    assert [(example.pixels.shape[:2], len(candidates)) for (_, example, candidates), _ in scored] == [
        ((40, 40), 1)
    ] * 4


def test_an_epoch_is_one_pass_unless_steps_per_epoch_is_set(train):
    run_directory = train(steps_per_epoch=None, epochs=1, global_batch_size=None, batch_size=3, writer_kwargs=None)
    assert json.loads((run_directory / "run.json").read_text())["total_steps"] == 4  # for 10 images


@pytest.mark.parametrize("enabled", [True, False])
def test_show_progress_prints_the_steps_with_the_time_left(train, monkeypatch, capsys, enabled):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    train(show_progress=enabled, max_steps=3, writer_kwargs=None)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Step 2/3")]
    assert [("left" in line and "loss" in line) for line in lines] == ([True] if enabled else [])


def test_prefetch_factor_reaches_the_loader_and_memory_is_pinned_only_for_a_gpu(train, monkeypatch):
    calls = record_calls(monkeypatch, loader, "DataLoader")
    train(workers=1, prefetch_factor=5, pin_memory=True, max_steps=1, writer_kwargs=None)
    assert [(keywords["prefetch_factor"], keywords["pin_memory"]) for _, keywords in calls] == [(5, False)]


def get_ddp_arguments(run_directory):
    with pytest.MonkeyPatch.context() as patch:
        calls = record_calls(patch, DistributedDataParallel, "__init__")
        settings = {"find_unused_parameters": True, "bucket_cap_mb": 0.01, "max_steps": 1, "writer_kwargs": None}
        cpn.train(TINY_CONFIG | settings, output_path=run_directory, workers=0)
    return [(keywords["find_unused_parameters"], keywords["bucket_cap_mb"]) for _, keywords in calls]


def test_ddp_settings_are_forwarded(ranks, tmp_path):
    assert ranks(2).run(get_ddp_arguments, tmp_path) == [[(True, 0.01)]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("enabled", [True, False])
def test_on_a_gpu_memory_is_pinned_and_shown_on_request(train, monkeypatch, capsys, enabled):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    calls = record_calls(monkeypatch, loader, "DataLoader")
    train(show_gpu_stats=enabled, pin_memory=enabled, epochs=1)
    assert ("GiB" in capsys.readouterr().err) == calls[0][1]["pin_memory"] == enabled


@pytest.mark.parametrize("overrides", [{}, {"pixel_head": True, "size_head": True, "diameter": 16, "classes": 3}])
def test_shared_memory_check_counts_every_array_of_the_prefetched_batches(overrides, monkeypatch):
    network = build_tiny_network(global_batch_size=2, prefetch_factor=3, **overrides)
    example = SyntheticRecord("cells", seed=0, size=48).open(network.config)
    sample = make_sample(example, network.config, network.grid, np.random.default_rng(0))
    packed_batch = loader.collate_samples([pack_sample(sample)] * 2)
    requested_bytes = []
    monkeypatch.setattr(loader, "_check_free_shared_memory", requested_bytes.append)
    loader.check_shared_memory(SimpleNamespace(config=network.config, grid=network.grid), Communicator(), workers=4)
    assert requested_bytes == [(4 * 3 + 2) * sum(value.nbytes for value in packed_batch.values())]
