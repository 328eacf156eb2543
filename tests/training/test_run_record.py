import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from released import FIXTURES_89B3B2C

import cpn
from cpn import Config
from cpn.training.data_checksums import reject_changed_data
from cpn.training.run_comparison import compare_runs
from cpn.training.run_directory import build_resumed_config, get_stored_config, read_run


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return shutil.copytree(FIXTURES_89B3B2C / "run", tmp_path_factory.mktemp("runs") / "run")


def get_resumed_config(directory):
    run = read_run(directory)
    return build_resumed_config(directory, run, get_stored_config(directory, run), 1)


def test_run_resumes_after_keys_are_added(run_directory):
    stored = json.loads((FIXTURES_89B3B2C / "run/run.json").read_text())
    del stored["requested"]["log_frequency"], stored["requested"]["head_dropout"]
    del stored["requested"]["loss_weights"]["contour"]
    stored["given"] = [key for key in stored["given"] if key in stored["requested"]]
    (run_directory / "run.json").write_text(json.dumps(stored))
    requested = Config(**{key: stored["requested"][key] for key in stored["given"]})
    assert (
        build_resumed_config(run_directory, read_run(run_directory), requested, 1).dump_all()
        == get_resumed_config(run_directory).dump_all()
    )
    assert get_resumed_config(run_directory).loss_weights.contour == Config().loss_weights.contour


def test_a_key_of_a_later_version_is_named(run_directory):
    stored = json.loads((FIXTURES_89B3B2C / "run/run.json").read_text())
    stored["requested"]["warp_drive"] = True
    (run_directory / "run.json").write_text(json.dumps(stored))
    with pytest.raises(cpn.InputError, match=r"warp_drive.*newer"):
        get_resumed_config(run_directory)


@pytest.mark.parametrize("name", ["run.json", "config.json", "data.json"])
@given(data=st.data())
def test_edited_record_is_used_or_raises_input_error(run_directory, name, data):
    for original in (FIXTURES_89B3B2C / "run").glob("*.json"):
        shutil.copy(original, run_directory)
    container = content = json.loads((run_directory / name).read_text())
    key = data.draw(st.sampled_from(sorted(container)))
    if isinstance(container[key], dict) and container[key] and data.draw(st.booleans()):
        container, key = container[key], data.draw(st.sampled_from(sorted(container[key])))
    container[key] = data.draw(st.sampled_from([..., None, True, -1, 0.5, 10**400, "x", [], [[1]], {}, {"f1": "a"}]))
    if container[key] is ...:
        del container[key]
    (run_directory / name).write_text(json.dumps(content))
    assert len(compare_runs(run_directory)) == 1
    try:
        assert get_resumed_config(run_directory).seed is not None
        reject_changed_data(run_directory, json.loads((FIXTURES_89B3B2C / "run/data.json").read_text()))
    except cpn.InputError as error:
        assert str(run_directory) in str(error)
    else:
        assert name != "data.json"


def test_zarr_checksum_of_the_first_release_matches_any(tmp_path):
    (tmp_path / "data.json").write_text('{"source 1: a.zarr": "0 12-ab"}')
    reject_changed_data(tmp_path, {"source 1: a.zarr": "99-cd 12-ab"})
    with pytest.raises(cpn.InputError, match=r"a.zarr \(changed\)"):
        reject_changed_data(tmp_path, {"source 1: a.zarr": "99-cd 12-ff"})
