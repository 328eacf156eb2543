import json
import os
import resource
import shutil
import signal
import threading
from contextlib import closing

import pytest
import torch
from helpers import assert_same_run, read_csv_rows
from training_helpers import inject_before_call, load_run_weights

import cpn
from cpn.models import model_file
from cpn.training import checkpoint
from cpn.training.history import TrainingHistory
from cpn.training.step import StepRunner


@pytest.mark.slow
def test_sigkill_during_a_save_loses_no_state(train):
    run_directory = train(epochs=1)
    if (child := os.fork()) == 0:
        inject_before_call(
            pytest.MonkeyPatch(),
            model_file._ErrorRecordingWriter,
            "write",
            40,
            lambda: os.kill(os.getpid(), signal.SIGKILL),
        )
        model_file.save_model_file(
            model_file.load_model_file(run_directory / "last.pt"),
            run_directory / "last.pt",
            run_directory / "last.prev.pt",
        )
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL and list(
        run_directory.glob(".partial-*")
    )
    assert_same_run(train(), train("unbroken"))
    assert not list(run_directory.glob(".partial-*"))


def test_full_disk_is_reported_and_preserves_the_last_checkpoint(train, cli):
    run_directory = train(epochs=1, writer_kwargs=None)
    before, limits = (run_directory / "last.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        error = cli("train", "-r", run_directory, "--set", "epochs=2", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk is full" in error and ".pt" in error and (run_directory / "last.pt").read_bytes() == before


def test_training_does_not_wait_for_a_slow_disk(train, monkeypatch):
    release, save = threading.Event(), model_file.save_model_file
    monkeypatch.setattr(model_file, "save_model_file", lambda *arguments: (release.wait(60), save(*arguments)))
    waiting = []
    inject_before_call(
        monkeypatch, StepRunner, "__call__", 8, lambda: (waiting.append(not release.is_set()), release.set())
    )
    assert model_file.load_model_file(train() / "last.pt").training["history"]["step"] == 8 and waiting == [True]


@pytest.fixture
def saved_names(monkeypatch):
    """The names of the saved model files."""
    names, save = [], model_file.save_model_file
    monkeypatch.setattr(
        model_file, "save_model_file", lambda model, path, *rest: (names.append(path.name), save(model, path, *rest))
    )
    return names


@pytest.fixture
def busy_disk(monkeypatch):
    monkeypatch.setattr(checkpoint.CheckpointWriter, "is_due", lambda *_, **__: False)


def test_no_state_is_due_while_the_last_is_being_written(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(model_file, "save_model_file", lambda *_: release.wait(60))
    with closing(checkpoint.CheckpointWriter(tmp_path, interval_minutes=0)) as checkpoints:
        checkpoints.write_state(model_file.ModelFile(None, {}, None))
        assert not checkpoints.is_due(after_epoch=True)
        release.set()
        checkpoints.check_writes(max_pending=0)
        assert checkpoints.is_due(after_epoch=False)


def test_best_model_is_written_with_the_next_state(train, saved_names, busy_disk, monkeypatch):
    monkeypatch.setattr(TrainingHistory, "is_new_best", lambda _, row: row["epoch"] <= 2)
    run_directory = train(epochs=3, steps_per_epoch=2, save_frequency=2, writer_kwargs=None)
    assert saved_names == ["CpnU22_epoch_002.pt", "best.pt", "last.pt"]
    torch.testing.assert_close(
        load_run_weights(run_directory, "best.pt"), load_run_weights(run_directory, saved_names[0]), rtol=0, atol=0
    )


def test_checkpoint_minutes_bounds_the_time_between_states(train, saved_names):
    train(epochs=1, checkpoint_minutes=0, writer_kwargs=None)
    assert saved_names.count("last.pt") > 1


def test_failed_run_saves_the_best_model(train, saved_names, busy_disk, tmp_path):
    def interrupt(row):
        raise StopIteration

    with pytest.raises(StopIteration):
        train(options={"on_epoch": interrupt}, writer_kwargs=None)
    assert saved_names == ["best.pt"] and json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("limit", [300, 20_000])
def test_full_disk_in_tensorboard_or_the_log_is_reported_once(train, cli, limit):
    run_directory, limits = train(epochs=1, steps_per_epoch=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit > 300:
        (run_directory / "logs/rank-0.log").write_text("-" * limit)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        error = cli("train", "-r", run_directory, "--set", "epochs=2", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.count("disk is full") == 1 and str(run_directory) in error
    assert len(read_csv_rows(train(steps_per_epoch=1) / "metrics.csv")) == 2


SHORT_RUN = {"steps_per_epoch": 1, "writer_kwargs": None}


@pytest.mark.parametrize("name", ["best.pt", "metrics.csv", "config.json"])
def test_resume_does_not_overwrite_a_modified_file(train, name, monkeypatch):
    run_directory = train(epochs=1, **SHORT_RUN)
    with (run_directory / name).open("ab") as file:
        file.write(b"\n")
    before = {path: path.read_bytes() for path in run_directory.glob("*.*") if path.is_file()}
    with pytest.raises(cpn.InputError, match=name):
        train(**SHORT_RUN)
    assert {path: path.read_bytes() for path in before} == before
    (run_directory / name).rename(run_directory / "mine")
    is_new_best = TrainingHistory.is_new_best
    monkeypatch.setattr(TrainingHistory, "is_new_best", lambda self, row: self.best is None and is_new_best(self, row))
    train(**SHORT_RUN)
    assert (run_directory / name).exists() and (run_directory / "mine").read_bytes() == before[run_directory / name]


def test_copied_run_resumes_and_keeps_a_file_modified_during_training(train, tmp_path):
    run_directory = shutil.copytree(train(epochs=1, **SHORT_RUN), tmp_path / "copy", copy_function=shutil.copyfile)

    def overwrite_metrics(row):
        if row["epoch"] == 2:
            (run_directory / "metrics.csv").write_text("my notes\n")

    train("copy", epochs=3, options={"on_epoch": overwrite_metrics}, **SHORT_RUN)
    assert [path.read_text() for path in run_directory.glob("*.kept-*")] == ["my notes\n"]
    assert len(read_csv_rows(run_directory / "metrics.csv")) == 3
