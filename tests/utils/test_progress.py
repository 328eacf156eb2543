from types import SimpleNamespace

from cpn.utils import progress


def test_remaining_time_excludes_the_work_of_previous_runs(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.show_progress("Step", 1000, done=500) as update_progress:
        update_progress(501, lambda: "too soon for a line")
        clock.monotonic = lambda: 100.0
        update_progress(510, lambda: "loss 2.0")
    assert capsys.readouterr().err == "Step 510/1000 (1 h 22 min left) loss 2.0\n"
    assert [progress.format_duration(seconds) for seconds in (42, 200, 3599)] == ["42 s", "3 min", "1 h 00 min"]
