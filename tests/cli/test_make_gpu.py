"""The script behind `make gpu`."""

import json
import runpy
import time

from helpers import ROOT


def test_every_stage_is_recorded_even_if_others_fail(tmp_path):
    script = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))
    (tmp_path / "tests.xml").write_text(
        '<testsuite><testcase classname="a" name="x"/>'
        '<testcase classname="a" name="y"><failure message="no"/></testcase></testsuite>'
    )
    stages = [
        script["GpuStage"]("slow", ["-c", "import time; time.sleep(600)"], 0.01),
        script["GpuStage"]("tests", ["-c", "raise SystemExit('broken')"], 1, tmp_path / "tests.xml"),
        script["GpuStage"]("step", ["-c", """print('{"ratio": 2}')"""], 1),
    ]
    assert not script["run_stages"](stages, tmp_path / "results.json", time.monotonic() + 30, {})
    slow, tests, step = json.loads((tmp_path / "results.json").read_text()).values()
    assert (slow["status"], step["status"], step["result"]) == ("out of time", "passed", {"ratio": 2})
    assert tests["result"] == {"a.x": "passed", "a.y": "failure: no"} and "broken" in tests["output"]
    arguments = [
        argument for stage in script["list_stages"](2, tmp_path, tmp_path) for argument in map(str, stage.command)
    ]
    assert all((ROOT / argument).is_file() for argument in arguments if argument.endswith(".py"))
