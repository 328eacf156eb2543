"""The worked examples of the manual run as they stand, and their numbers equal pandas' on cells.csv."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT


def read_page(name):
    return (ROOT / f"docs/examples/{name}.md").read_text()


def find_code(name, language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)
    return code


def summarise_translocation(cells, summary):
    background = cells["image_background_FITC"]
    ratios = (cells["mean_FITC"] - background) / (cells["ring_mean_FITC"] - background)
    by_well, is_nuclear = ratios.groupby(cells["well"]), ratios > summary["threshold_ratio"].iloc[0]
    columns = {f"{name}_ratio": by_well.quantile(q) for name, q in (("q1", 0.25), ("median", 0.5), ("q3", 0.75))}
    return columns | {"objects": by_well.size(), "fraction_nuclear": is_nuclear.groupby(cells["well"]).mean()}


def summarise_dab(cells, summary):
    positive = (cells["od_dab"] > summary["threshold_od_dab"].iloc[0]).groupby(cells["region_name"])
    grades = pd.cut(cells["od_dab"], [-np.inf, 0.033, 0.067, 0.1, np.inf], labels=False)
    columns = {"objects": positive.size(), "count_positive": positive.sum(), "fraction_positive": positive.mean()}
    return columns | {"mean_h_score": 100 * grades.groupby(cells["region_name"]).mean()}


def summarise_divisions(cells, summary):
    division_frames = cells.query("parent > 0").groupby("parent")["t"].min()
    divisions = division_frames.value_counts().reindex(summary.index, fill_value=0)
    return {
        "objects": cells.groupby("t").size(),
        "median_t_s": cells.groupby("t")["t_s"].first(),
        "divisions": divisions,
    }


REFERENCES = {"translocation": summarise_translocation, "dab": summarise_dab, "divisions": summarise_divisions}


@pytest.fixture
def run_example(cli, tmp_path, monkeypatch):
    def run_page(name, real_inputs=()):
        """Run a page's script, replace its images by `real_inputs`, run its command and return the summary."""
        monkeypatch.chdir(tmp_path)
        exec(find_code(name, "python"), {})
        for source, destination in real_inputs:
            shutil.copyfile(source, destination)
        cli(*shlex.split(find_code(name, "sh").replace("\\\n", ""))[1:])
        summary = pd.read_csv("results/summary.csv", index_col=0)
        expected = pd.DataFrame(REFERENCES[name](pd.read_csv("results/cells.csv"), summary))
        pd.testing.assert_frame_equal(summary[list(expected)], expected, check_dtype=False)
        return summary

    return run_page


def assert_page_shows_summary(name, summary, tolerance=0):
    header, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"^\|.*", read_page(name), re.MULTILINE))
    actual = summary.rename(index=str).loc[[row[0] for row in rows], header[1:]]
    np.testing.assert_allclose(actual, np.array([row[1:] for row in rows], float), rtol=tolerance)


def test_translocation_example_finds_the_true_ratios(run_example):
    summary = run_example("translocation")
    assert summary["median_ratio"].tolist() == pytest.approx([2, 0.5], rel=0.05)
    assert summary["count_nuclear"].tolist() == [16, 0]


def test_dab_example_finds_the_true_fractions(run_example):
    assert run_example("dab")["fraction_positive"].to_dict() == {"Upper": 0.75, "Lower": 0.25}


def test_divisions_example_shows_its_result(run_example):
    summary = run_example("divisions")
    assert_page_shows_summary("divisions", summary)
    assert summary["divisions"].sum() == 5


@pytest.mark.slow
def test_translocation_example_shows_the_result_of_real_images(run_example, samples):
    files = (samples / "experiments/translocation").iterdir()
    summary = run_example("translocation", [(file, f"plate/{file.name}") for file in files])
    assert_page_shows_summary("translocation", summary, tolerance=0.1)


@pytest.mark.slow
def test_dab_example_shows_the_result_of_a_real_image(run_example, samples):
    if not (image := samples.parent / "data/deepliif/val/images/Bladder1.png").exists():
        pytest.skip("needs the DeepLIIF images beside CPN_SAMPLES")
    assert_page_shows_summary("dab", run_example("dab", [(image, "section.png")]), tolerance=0.2)
