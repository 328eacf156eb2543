import shutil

from helpers import write_pairs
from released import FIXTURES_89B3B2C

from cpn.training.self_training import compare_pseudo_labels


def test_self_training_labels_trains_and_continues_on_the_same_images_only(trained, tmp_path, tiny, cli):
    first_images, other_images = (
        write_pairs(tmp_path / name, 3, first_seed=first_index) / "images"
        for name, first_index in (("a", 50), ("b", 52))
    )

    def run_selftrain(generations, unlabelled, *extra_arguments, status=0):
        settings = "--set", f"checkpoint={trained}", "--set", "lr=1e-5", "--set", "epochs=1", "-w", 0
        arguments = "-s", tiny, "-u", unlabelled, "-o", tmp_path, "--generations", generations
        return cli("selftrain", *arguments, *settings, *extra_arguments, status=status)

    run_selftrain(1, first_images)
    # Simulate a run on other images that was stopped while labelling them.
    labels = tmp_path / "selftrain-gen0/pseudo_labels"
    cli("predict", "-m", labels.parent, "-i", other_images / "im54.tif", "-o", labels, "--format", "h5")
    assert "im54_contours.h5" in run_selftrain(2, first_images, status=2)
    output = run_selftrain(2, first_images, "--overwrite")
    assert "is finished" in output and "Training on 3 pseudo-labelled" in output and "Pseudo-labels kept" in output

    error_output = run_selftrain(2, other_images, "--overwrite", status=2)
    assert "im53.tif" in error_output and "im50_contours.h5" in error_output and "im52" not in error_output
    assert run_selftrain(2, first_images.rename(tmp_path / "moved")).count("is finished") == 2
    shutil.copy(other_images / "im53.tif", tmp_path / "moved/im50.tif")
    assert "other unlabelled images" in run_selftrain(2, tmp_path / "moved", status=2)


def test_labels_of_the_first_release_are_recognised():
    (image,) = map(str, (FIXTURES_89B3B2C / "images").glob("field.*"))
    assert compare_pseudo_labels(FIXTURES_89B3B2C / "results", [image]) == ([], [])
    assert compare_pseudo_labels(FIXTURES_89B3B2C / "results", ["b.tif"]) == (
        ["b.tif"],
        [FIXTURES_89B3B2C / "results/field_contours.h5"],
    )
