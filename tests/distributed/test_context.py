import threading

import pytest

from cpn.distributed.context import Context, map_in_threads
from cpn.utils.errors import Stopped


def test_subtask_context_reports_no_progress_but_is_cancelled_with_its_parent():
    cancel, reports = threading.Event(), []
    subtask = Context(lambda *counts: reports.append(counts), cancel, threads=4).for_subtask()
    subtask.report_progress(1, 2)
    subtask.raise_if_stopped()
    cancel.set()
    with pytest.raises(Stopped, match="Cancelled"):
        subtask.raise_if_stopped()
    assert not reports and subtask.threads == 1


def test_stop_by_signal_is_reported():
    with pytest.raises(Stopped, match="signal"):
        Context(is_signalled=lambda: True).raise_if_stopped()


def test_threaded_map_preserves_order_and_limits_read_ahead():
    started = []
    results = map_in_threads(lambda item: started.append(item) or item, range(100), 3)
    assert next(results) == 0 and len(started) <= 4
    assert list(results) == list(range(1, 100))
