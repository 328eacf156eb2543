import json
import shutil

from released import FIXTURES_89B3B2C

from cpn.training.run_comparison import compare_runs


def copy_run(directory, **changes):
    """Copy the text files of the released run, and apply `changes` to its checksums."""
    shutil.copytree(FIXTURES_89B3B2C / "run", directory, ignore=shutil.ignore_patterns("*.pt", "tensorboard"))
    (directory / "data.json").write_text(json.dumps(json.loads((directory / "data.json").read_text()) | changes))


def test_runs_that_were_scored_on_other_images_are_marked(tmp_path, cli):
    copy_run(tmp_path / "a")
    copy_run(tmp_path / "b", **{"source 1: more.tif": "1-0"})
    assert "val_data" not in cli("runs", tmp_path)
    copy_run(tmp_path / "a2", **{"validation: other.tif": "1-0"})
    assert [(row["run"], row["val_data"]) for row in compare_runs(tmp_path)] == [("a", "A"), ("b", "A"), ("a2", "B")]
    assert cli("runs", tmp_path, "--csv").splitlines()[0].endswith("images_per_second,val_data")


def test_class_scores_are_those_of_the_selected_epoch_and_fit_100_columns(tmp_path, cli):
    names = ["short", "long-" * 17]
    for index, name in enumerate(names):
        copy_run(tmp_path / name)
        config_path = tmp_path / name / "config.json"
        settings = {f"setting_{number}": f"value_{index}" for number in range(12)}
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
        (tmp_path / name / "metrics.csv").write_text(
            "seconds,images_per_second,val_f1,val_mean_f1,val_f1_class_live\n1,8,0.99,0.6,0.25\n1,8,0.98,0.7,0.5\n"
        )
    assert [(row["best_f1"], row["f1_class_live"]) for row in compare_runs(tmp_path)] == [(0.98, 0.5)] * 2
    output = cli("runs", tmp_path)
    assert max(map(len, output.splitlines())) <= 100
    assert {*names, "setting_11=value_1", "f1_class_live=0.5"} <= set(output.split())


def test_corrupt_run_is_listed_with_the_others(tmp_path):
    for name in "ab":
        copy_run(tmp_path / name)
    (tmp_path / "b/metrics.csv").write_text('epoch,val_f1\n1,"0.5\n')
    assert [row["status"] for row in compare_runs(tmp_path)] == ["stopped", "unreadable"]
