"""Painted layers that a release saved still open. This test imports Qt, so it runs in the viewer's process."""

import numpy as np
import pytest
import tifffile
from released import find_commits_with, get_fixture_directory


@pytest.mark.parametrize("commit", find_commits_with("painted_label.tif"))
def test_painted_layer_loads_with_its_position(commit):
    from cpn.napari.project import read_backup

    path = get_fixture_directory(commit) / "painted_label.tif"
    labels, metadata = read_backup(path)
    np.testing.assert_array_equal(labels, tifffile.imread(path))
    assert (metadata["image"], metadata["options"]["z"]) == ("volume", 1)
    assert metadata["options"]["region"] == [8, 16, 56, 64]
