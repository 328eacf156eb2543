import pytest
import released


@pytest.fixture
def release_directory(commit, tmp_path, monkeypatch):
    """A copy of the fixtures of the test's `commit` parameter, which is also the working directory."""
    directory = released.copy_fixtures(tmp_path / commit, released.get_fixture_directory(commit))
    monkeypatch.chdir(directory)
    return directory
