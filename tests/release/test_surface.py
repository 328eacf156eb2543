"""The documented interface of the latest release is preserved, and additions to it are deliberate."""

import hashlib

import pytest
import released
from released import COMMITS, RELEASE_DIRECTORY, read_json

#: The SHA-256 prefix of each release's fixtures.
DIGESTS = {"89b3b2c": "f1bdfe3daa956bc5", "0ef0532": "f7e6a8230596b622", "7fa2676": "c065c793a0746483"}
SURFACE = read_json(RELEASE_DIRECTORY / COMMITS[-1] / "surface.json")


def assert_preserved(expected, actual, key_path):
    """Assert that `actual` equals `expected`, except that its dicts may have additional keys at any depth."""
    if isinstance(expected, dict) and expected and isinstance(actual, dict):
        for key, value in expected.items():
            assert key in actual, f"{key_path}: {key} was removed"
            assert_preserved(value, actual[key], f"{key_path}: {key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, value in enumerate(expected):
            assert_preserved(value, actual[index], f"{key_path}[{index}]")
    else:
        assert actual == expected, f"{key_path} changed from {expected!r} to {actual!r}"


@pytest.mark.parametrize("commit", COMMITS)
def test_fixtures_are_unmodified(commit):
    paths = sorted(path for path in released.get_fixture_directory(commit).rglob("*") if path.is_file())
    assert hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16] == DIGESTS[commit]


def test_current_surface_is_listed():
    actual, listed = released.format_surface(), released.CURRENT_SURFACE_PATH.read_text()
    message = "The documented interface changed. A released name cannot be removed; to accept it, run `make surface`."
    assert set(actual.splitlines()) == set(listed.splitlines()), message


def test_flags_keys_signatures_and_defaults_are_preserved():
    assert_preserved(SURFACE["defaults"], released.get_surface(), COMMITS[-1])


@pytest.mark.parametrize("name", SURFACE["schedules"])
def test_published_schedules_preserve_their_ids_and_settings(name):
    assert_preserved(SURFACE["schedules"][name], released.get_schedule_settings(name), name)


@pytest.mark.parametrize("commit", COMMITS[-1:])
def test_json_keys_and_table_columns_are_preserved(release_directory):
    actual = released.get_report_keys()
    for command, keys in SURFACE["reports"].items():
        assert set(keys) <= set(actual[command]), command


@pytest.mark.parametrize("command", [name.split()[1] for name in SURFACE["defaults"] if name.startswith("cpn ")])
def test_unknown_flag_exits_with_status_2(cli, command):
    assert "--help" in cli(command, "--no-such-flag", status=2)
