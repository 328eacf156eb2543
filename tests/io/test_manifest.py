import json
import os
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpn.io.manifest import OutputSpec, read_record
from cpn.io.output_directory import OutputDirectory, stage_output_file
from cpn.utils.errors import InputError
from cpn.utils.files import PARTIAL_PREFIX, _make_partial_name, truncate_name


@contextmanager
def begin_locked_job(directory, specs, inputs=()):
    with directory.hold_lock():
        directory.begin_job(plan := directory.create_plan(specs, inputs))
        yield plan


def run_copy_job(out, source, settings="", files=("a.txt",), overwrite=False, inputs=(), exclusive=False):
    """Run a command that copies its source. Return the files that it wrote."""
    directory = OutputDirectory(out, "copy", overwrite)
    with begin_locked_job(directory, [OutputSpec("a", files, (str(source),), settings, exclusive)], inputs) as plan:
        for spec in plan.pending:
            with directory.stage_files(spec) as staging:
                for file in spec.files:
                    (staging / file).write_text((source.read_text() if source.is_file() else "store") + settings)
    return [file for spec in plan.pending for file in spec.files]


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("one")
    return tmp_path / "in/a"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_only_missing_empty_and_outdated_files_are_written(out, source):
    assert run_copy_job(out, source) == ["a.txt"] and run_copy_job(out, source) == []
    assert run_copy_job(out, source, "x") == ["a.txt"]
    source.write_text("two!")
    assert run_copy_job(out, source, "x") == ["a.txt"]
    (out / "a.txt").write_text("")
    assert run_copy_job(out, source, "x") == ["a.txt"] and (out / "a.txt").read_text() == "two!x"


def test_content_change_with_equal_size_and_mtime_is_detected(out, source):
    run_copy_job(out, source)
    time = source.stat().st_mtime_ns
    for text, written in (("one", []), ("two", ["a.txt"])):
        source.write_text(text)
        os.utime(source, ns=(time, time))
        assert run_copy_job(out, source) == written and run_copy_job(out, source) == []


def test_change_to_a_nested_zarr_chunk_is_detected(out, tmp_path):
    (chunk := tmp_path / "a.zarr/0/c/0/0/0").parent.mkdir(parents=True)
    chunk.write_text("1")
    run_copy_job(out, tmp_path / "a.zarr")
    chunk.write_text("2")
    os.utime(chunk, (1, 1))
    assert run_copy_job(out, tmp_path / "a.zarr") == ["a.txt"]


def test_edited_file_is_kept_despite_equal_size_and_mtime(out, source, caplog):
    run_copy_job(out, source)
    before = (out / "a.txt").stat()
    (out / "a.txt").write_text("new")
    os.utime(out / "a.txt", (1, 1))
    assert run_copy_job(out, source) == [] and "were changed after cpn wrote them" in caplog.text
    os.utime(out / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    kept = snapshot_files(out)
    with pytest.raises(InputError, match=r"a\.txt was changed"):
        run_copy_job(out, source, "x", ("b.txt", "a.txt"))
    assert snapshot_files(out) == kept and run_copy_job(out, source, "x", overwrite=True) == ["a.txt"]


def test_rejected_job_creates_no_files(out, source):
    out.mkdir()
    (out / "a.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        run_copy_job(out, source)
    assert os.listdir(out) == ["a.txt"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_replaced(out, source, tmp_path, link):
    run_copy_job(out, source)
    link(out / "a.txt", tmp_path / "mask")
    with pytest.raises(InputError, match="that this command reads"):
        run_copy_job(out, source, "x", overwrite=True, inputs=[tmp_path / "mask"])


def test_moved_source_is_accepted_but_different_source_with_same_name_is_rejected(out, source, tmp_path):
    run_copy_job(out, source)
    moved = source.parent.rename(tmp_path / "moved") / "a"
    assert run_copy_job(out, moved) == []
    (other := tmp_path / "a").write_text("two")
    with pytest.raises(InputError, match="was made from"):
        run_copy_job(out, other)


def test_a_copied_project_keeps_working(tmp_path, source, out, tmp_path_factory):
    run_copy_job(out, source)
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "all", copy_function=shutil.copy)
    assert run_copy_job(copy / "out", copy / "in/a", "x") == ["a.txt"]


def test_previous_outputs_are_deleted_or_reported(out, source, caplog):
    run_copy_job(out, source, files=("train/a.txt",))
    run_copy_job(out, source, "x", ("b.txt",))
    assert "out of date" in caplog.text and "train/a.txt" in caplog.text
    run_copy_job(out, source, "x", ("val/a.txt",), exclusive=True)
    assert list(out.rglob("*.txt")) == [out / "val/a.txt"]
    source.unlink()
    with begin_locked_job(OutputDirectory(out, "copy"), []):
        assert "sources that are gone" in caplog.text


def test_a_file_that_changes_during_the_job_is_kept(out, source):
    directory = OutputDirectory(out, "copy")
    with begin_locked_job(directory, [OutputSpec("a", ("a.txt",))]) as plan:
        (out / "a.txt").write_text("mine")
        with (
            pytest.raises(InputError, match="while cpn was running"),
            directory.stage_files(plan.pending[0]) as staging,
        ):
            (staging / "a.txt").write_text("ours")
    assert (out / "a.txt").read_text() == "mine"


def test_job_killed_before_rename_is_repeated(out, source, monkeypatch):
    run_copy_job(out, source)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cpn.io.output_directory.commit_partial", lambda *_: 1 / 0)
        run_copy_job(out, source, "x")
    (out / f"{PARTIAL_PREFIX}left").mkdir()
    assert run_copy_job(out, source, "x") == ["a.txt"] and sorted(os.listdir(out)) == [".cpn", "a.txt"]


def test_newer_record_format_is_rejected_even_with_overwrite(out, source):
    run_copy_job(out, source)
    (out / ".cpn/copy/a.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="newer cpn"):
        run_copy_job(out, source, overwrite=True)


def test_corrupt_record_raises_only_input_error(out, source):
    run_copy_job(out, source)
    path = out / ".cpn/copy/a.json"
    valid_record = json.loads(path.read_text())
    values = st.recursive(
        st.none() | st.integers(-1, 2) | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    )

    @given(st.sampled_from(list(valid_record)), values)
    def check_corrupt_record(key, value):
        path.write_text(json.dumps(valid_record | {key: value}))
        try:
            OutputDirectory(out, "copy").create_plan([OutputSpec("a", ("a.txt",), (str(source),), "x")])
        except InputError as error:
            assert "a.txt" in str(error)
        OutputDirectory(out, "copy").create_plan([])

    check_corrupt_record()
    path.write_text("[" * 9999)
    assert read_record(path) is None


def test_single_output_file_follows_overwrite_policy(tmp_path, source):
    def write_output(text, **options):
        with stage_output_file(tmp_path / f"new/{'é' * 125}.png", "check", source.parent, **options) as partial:
            partial.write_text(text)

    write_output("first")
    write_output("second")
    (sheet,) = (tmp_path / "new").glob("*.png")
    assert sheet.read_text() == "second"
    sheet.write_text("edited")
    with pytest.raises(InputError, match="was changed"):
        write_output("third")
    with pytest.raises(InputError, match="that this command reads"):
        write_output("third", overwrite=True, inputs=[sheet])


def test_truncated_names_stay_unique():
    first, second = truncate_name("é" * 124 + "a"), truncate_name("é" * 124 + "b")
    assert first != second and len(first.encode()) <= 255 - 24 and truncate_name("a.b") == "a.b"


def test_partial_file_of_a_running_process_is_kept(out, source, monkeypatch):
    out.mkdir()
    for process, is_kept in ((os.getppid(), True), (2**22 + 1, False)):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda process=process: process)
            partial = out / _make_partial_name()
        partial.touch()
        run_copy_job(out, source)
        assert partial.exists() == is_kept
