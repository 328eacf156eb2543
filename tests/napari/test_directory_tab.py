import shlex

import numpy as np
import tifffile
from helpers import read_csv_rows
from napari_helpers import click_and_wait, enter_text, make_nuclei_image, select_item, wait_for_job


def test_directory_job_matches_its_command_and_results_open_over_their_images(viewer, panel, cli, tmp_path):
    images, results = tmp_path / "images", tmp_path / "results"
    images.mkdir()
    for seed, name in enumerate("ab"):
        tifffile.imwrite(
            images / f"{name}.tif", make_nuclei_image(seed), imagej=True, resolution=(4, 4), metadata={"unit": "um"}
        )
    (images / "c.tif").write_text("no image")
    assert panel.directory_tab.run_directory.toolTip() == "Choose a directory of images."
    enter_text(panel.directory_tab.images.line, images)
    enter_text(panel.directory_tab.results.line, results)
    messages = click_and_wait(panel, panel.directory_tab.run_directory, expect_error=True)
    assert "in 2 images" in messages
    assert "c.tif" in messages
    (images / "c.tif").unlink()
    arguments = shlex.split(panel.directory_tab.command.line.text())[1:]
    assert "2 were already done" in cli(*arguments)
    cli(*arguments, "-o", tmp_path / "other")

    click_and_wait(panel, panel.directory_tab.open_results)
    for seed, name in enumerate("ab"):
        select_item(panel.directory_tab.result, name)
        wait_for_job(panel)
        image, labels = viewer.layers
        assert np.array_equal(image.data, make_nuclei_image(seed))
        assert np.array_equal(labels.data, tifffile.imread(tmp_path / "other" / f"{name}_label.tiff"))
        assert labels.scale.tolist() == image.scale.tolist() == [0.25, 0.25]
        assert labels.features["area"].tolist() == [
            float(row["area"]) for row in read_csv_rows(results / f"{name}_cells.csv")
        ]
    labels.paint((5, 5), 99)
    select_item(panel.directory_tab.result, "a")
    wait_for_job(panel)
    assert labels in viewer.layers
    assert "Kept" in click_and_wait(panel, panel.correction_tab.keep)

    (images / "b.tif").unlink()
    select_item(panel.directory_tab.result, "b")
    wait_for_job(panel)
    assert "b.tif: has moved or changed" in panel.runner.messages.toPlainText()
    enter_text(panel.directory_tab.results.line, images)
    assert "contains no results" in click_and_wait(panel, panel.directory_tab.open_results, expect_error=True)


def test_opening_a_result_does_not_change_the_directory_command(viewer, panel, tmp_path):
    (images := tmp_path / "images").mkdir()
    volume = np.stack([[make_nuclei_image(channel) for channel in (0, 1)]] * 3)
    tifffile.imwrite(images / "a.tif", volume, imagej=True, metadata={"axes": "ZCYX"})
    viewer.open(images / "a.tif", plugin="napari")
    select_item(panel.settings.channel, "Channel 0")
    enter_text(panel.directory_tab.images.line, images)
    enter_text(panel.directory_tab.results.line, tmp_path / "results")
    click_and_wait(panel, panel.directory_tab.run_directory)
    command = panel.directory_tab.command.line.text()
    click_and_wait(panel, panel.directory_tab.open_results)
    assert panel.directory_tab.command.line.text() == command
    assert "1 were already done" in click_and_wait(panel, panel.directory_tab.run_directory)


def test_moved_results_of_joined_files_open_with_channels_and_tracks(viewer, panel, cli, tmp_path):
    (tmp_path / "old" / "images").mkdir(parents=True)
    for t in range(3):
        for seed, channel in enumerate(("dna", "gfp")):
            tifffile.imwrite(
                tmp_path / "old" / "images" / f"A1_{channel}_{t}.tif", np.roll(make_nuclei_image(seed), t, 0)
            )
    options = "--pattern", r"_(?P<channel>[a-z]+)_(?P<t>\d)\.", "--t", "track", "--format", "zarr,csv"
    cli("predict", "-m", "nuclei", "-i", tmp_path / "old" / "images", "-o", tmp_path / "old" / "results", *options)
    enter_text(panel.directory_tab.results.line, (tmp_path / "old").rename(tmp_path / "new") / "results")
    click_and_wait(panel, panel.directory_tab.open_results)
    dna, gfp, tracks, labels = viewer.layers
    assert dna.name.endswith("dna")
    assert np.array_equal(gfp.data[2], np.roll(make_nuclei_image(1), 2, 0))
    assert labels.data.shape == dna.data.shape
    assert np.unique(tracks.data[:, 0]).tolist() == np.unique(labels.data)[1:].tolist()
    assert panel.settings.axes.text() == "TYX"
