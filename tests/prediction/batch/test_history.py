"""No image appears twice in a table, regardless of moves, renames and interrupted jobs."""

import os
import random
import shutil
from collections import Counter
from contextlib import suppress

import pytest
from helpers import read_csv_rows

from cpn import InputError


class SimulatedKill(BaseException):
    pass


def count_rows_by_brightness(out):
    """Return the number of cells.csv rows of each image, keyed by its brightness."""
    return Counter(round((float(row["max_channel_0"]) - 100) / 1000) for row in read_csv_rows(out / "cells.csv"))


def read_image_names(out):
    return [row["image"] for row in read_csv_rows(out / "images.csv")]


class ProjectSimulator:
    """Images that each contain one nucleus with a unique brightness, and an output directory."""

    def __init__(self, base, write_field, rng):
        self.base, self.write_field, self.rng, self.image_count = base, write_field, rng, 0
        self.root, self.out = base / "project", "results"
        #: The brightness id of each image, by path relative to `root`.
        self.images = {}
        for _ in range(3):
            self.add_image()

    def pick_unused_name(self):
        all_names = [f"{plate}/{name}.tif" for plate in ("p1", "p2", "p3") for name in "abc"]
        return self.rng.choice(
            [name for name in all_names if name not in self.images] or [f"p1/{self.rng.random()}.tif"]
        )

    def add_image(self, name=None):
        self.image_count += 1
        self.images[name := name or self.pick_unused_name()] = self.image_count
        self.write_field(self.root / name, 1000 * self.image_count)

    def replace_image(self):
        self.add_image(self.rng.choice(list(self.images)))

    def rename_image(self, old=None, new=None):
        old, new = old or self.rng.choice(list(self.images)), new or self.pick_unused_name()
        (self.root / new).parent.mkdir(exist_ok=True)
        if self.rng.random() < 0.5:
            (self.root / old).rename(self.root / new)
        else:  # simulates a move between file systems
            shutil.copyfile(self.root / old, self.root / new)
            (self.root / old).unlink()
        self.images[new] = self.images.pop(old)

    def swap_images(self):
        first, second = self.rng.sample(list(self.images), 2)
        for old, new in ((first, "aside.tif"), (second, first), ("aside.tif", second)):
            self.rename_image(old, new)

    def move_project(self):
        self.root = self.root.rename(self.base / f"project{self.rng.random()}")

    def move_results(self):
        old, self.out = self.root / self.out, f"deeper/{self.rng.random()}"
        if old.exists():
            os.renames(old, self.root / self.out)


@pytest.mark.parametrize("seed", range(12))
def test_any_history_of_moves_renames_kills_and_reruns(nuclei, write_field, tmp_path, monkeypatch, seed):
    rng, replace = random.Random(seed), os.replace
    project = ProjectSimulator(tmp_path, write_field, rng)
    changes = [
        project.add_image,
        project.replace_image,
        project.rename_image,
        project.rename_image,
        project.swap_images,
    ]
    changes += [project.move_project, project.move_results]

    def predict(images, formats):
        arguments = [project.root / name for name in images], project.root / project.out, formats
        try:
            return nuclei.run(*arguments)
        except InputError as error:
            assert "was made from" in str(error)
            return nuclei.run(*arguments, overwrite=True)

    def replace_until_killed(*paths):
        """Simulate a kill. Every file is committed by a rename, so one rename and all later ones fail."""
        if next(steps, None) is None:
            raise SimulatedKill
        replace(*paths)

    for _ in range(10):
        for change in rng.choices(changes, k=rng.randrange(3)):
            change()
        selected = rng.sample(list(project.images), rng.randint(1, len(project.images)))
        formats, steps = rng.choice(["csv", "csv", "tiff,csv", "tiff"]), iter(range(rng.randrange(8)))
        if rng.random() < 0.3:
            with monkeypatch.context() as patch, suppress(SimulatedKill):
                patch.setattr(os, "replace", replace_until_killed)
                predict(selected, formats)
            continue
        assert not predict(selected, formats).failed and not predict(selected, formats).done
        if "csv" in formats:
            out = project.root / project.out
            assert set(count_rows_by_brightness(out).values()) == {1} and len(read_image_names(out)) == len(
                count_rows_by_brightness(out)
            )
            assert {project.images[name] for name in selected} <= set(count_rows_by_brightness(out))


@pytest.mark.parametrize("moved", ["project", "images", "copy"])
def test_images_keep_their_names_and_results_after_a_move(nuclei, write_field, tmp_path, caplog, moved):
    old, new = tmp_path / "old", tmp_path / "new"
    results = (tmp_path if moved == "images" else old) / "results"
    for plate in (1, 2):
        write_field(old / f"plate{plate}/A01.tif", 1000 * plate)
        nuclei.run(old / "plate*/*.tif", results, "csv")
    shutil.copytree(old, new) if moved == "copy" else old.rename(new)
    results = (tmp_path if moved == "images" else new) / "results"
    assert len(nuclei.run(new / "plate*/*.tif", results, "csv").skipped) == 2
    assert len(nuclei.run(new / "plate2", results, "csv").skipped) == 1 and not caplog.messages
    assert {row["source"] for row in read_csv_rows(results / "images.csv")} == set(map(str, new.glob("plate*/*.tif")))


def test_one_image_of_a_moved_directory_locates_the_others(nuclei, write_field, tmp_path, caplog):
    for index, name in enumerate("ab", 1):
        write_field(tmp_path / f"old/{name}.tif", 1000 * index)
    nuclei.run(tmp_path / "old", tmp_path / "out")
    nuclei.run((tmp_path / "old").rename(tmp_path / "new") / "a.tif", tmp_path / "out")
    assert not caplog.messages


def test_results_of_a_renamed_image_are_kept_but_excluded_from_tables(nuclei, write_field, tmp_path, caplog):
    nuclei.run(image := write_field(tmp_path / "a.tif"), out := tmp_path / "out", "csv")
    nuclei.run(image.rename(tmp_path / "control.tif"), out, "csv")
    assert read_image_names(out) == ["control"] and (out / "a_cells.csv").exists() and "a_cells.csv" in caplog.text


def test_joined_or_symlinked_files_are_not_duplicated(nuclei, write_field, tmp_path):
    for channel in (1, 2):
        write_field(tmp_path / f"in/A01_w{channel}.tif", 1000 * channel)
    nuclei.run(tmp_path / "in", out := tmp_path / "out", "csv")
    (link := tmp_path / "link").symlink_to(tmp_path / "in")
    assert len(nuclei.run([tmp_path / "in", link], out, "csv").skipped) == 2 and len(read_image_names(out)) == 2
    nuclei.run(link, out, "csv", pattern=r"_(?P<channel>w\d)", channels=["w1"])
    assert read_image_names(out) == ["A01"]
    nuclei.run(tmp_path / "in", out, "csv")
    assert read_image_names(out) == ["A01_w1", "A01_w2"]


def test_summary_tables_reflect_an_edited_table(nuclei, write_field, tmp_path):
    image, out = write_field(tmp_path / "a.tif", centres=((16, 16), (46, 46))), tmp_path / "out"
    nuclei.run(image, out, "csv")
    (out / "a_cells.csv").write_text("".join((out / "a_cells.csv").read_text().splitlines(True)[:-1]))
    nuclei.run(image, out, "csv")
    (cell,), (row,) = read_csv_rows(out / "cells.csv"), read_csv_rows(out / "images.csv")
    assert (row["count"], float(row["median_area"]), row["coverage"]) == ("1", float(cell["area"]), "")
    assert "1 object," in (out / "report.html").read_text()
