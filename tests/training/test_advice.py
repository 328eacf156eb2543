import tifffile
from helpers import write_pairs

from cpn import Config
from cpn.config.settings import resolve_config
from cpn.training import history
from cpn.training.history import TrainingHistory


def test_low_f1_logs_a_warning(train):
    log = (train(epochs=1, writer_kwargs=None) / "logs/rank-0.log").read_text()
    assert "too low for a usable model" in log and "The run had only 4 steps" in log


def test_validation_mismatch_is_reported_as_the_cause(trained, train, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MIN_FINE_TUNING_STEPS", 1)
    write_pairs(tmp_path / "data/train", 2, size=96)
    labels = write_pairs(tmp_path / "data/val", 1, size=96, first_seed=9) / "labels/im9_label.tif"
    tifffile.imwrite(labels, tifffile.imread(labels)[::-1, ::-1])
    settings = {"checkpoint": str(trained), "data": None, "lr": 1e-5, "epochs": 1, "writer_kwargs": None}
    run_directory = train(options={"input_path": tmp_path / "data"}, **settings)
    assert "so the validation images differ from them" in (run_directory / "logs/rank-0.log").read_text()


def test_stagnant_loss_is_attributed_to_the_learning_rate():
    rows = [{"loss": loss, "skipped_steps": 0} for loss in (5.0, 4.9)]
    text = history.format_low_score_warning(
        resolve_config(Config(lr=3.0)), TrainingHistory(step=1000, rows=rows), 0.01, 0.02
    )
    assert '"lr" (3) may be far too high' in text and "only 1000 steps" not in text and "non-finite" not in text


def test_divergence_remedy_suggests_only_validated_weights(tmp_path):
    def format_remedy(best, skipped=10):
        return history.format_divergence_remedy(
            resolve_config(Config()), TrainingHistory(50, best=best, consecutive_skipped_steps=skipped), tmp_path
        )

    assert f"checkpoint={tmp_path / 'best.pt'}" in format_remedy({"epoch": 2, "val_f1": 0.8})
    assert all("checkpoint" not in format_remedy(best) for best in (None, {"epoch": 2, "val_f1": 0.0}))
    assert '"lr" is not the cause' in format_remedy(None, skipped=50)
