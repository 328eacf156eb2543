"""Per-class scores for each way in which classes are stored."""

import json

import h5py
import numpy as np
import pytest
import tifffile

import cpn

NAMES = ["live", "dead"]
#: Objects 1 to 4 are matched, and object 3 has the wrong class. Object 5 is missed, and object 6 is a false positive.
TRUE_CLASSES, PREDICTED_CLASSES = {1: 1, 2: 1, 3: 2, 4: 2, 5: 2}, {1: 1, 2: 1, 3: 1, 4: 2, 6: 1}
EXPECTED_F1, EXPECTED_MATRIX = [2 / 3, 1 / 2], [[2, 0, 0], [1, 1, 1], [1, 0, 0]]


def draw_squares(values):
    labels = np.zeros((12, 80), np.uint16)
    for position, value in values.items():
        labels[2:10, 10 * position : 10 * position + 8] = value
    return labels


def write_classes(directory, classes, storage):
    """Write the squares at the positions in `classes`, with ids that differ from those positions."""
    directory.mkdir()
    ids = {position: len(classes) - index for index, position in enumerate(classes)}
    rows = sorted((ids[position], class_id) for position, class_id in classes.items())
    if storage == "h5":
        with h5py.File(directory / "a.h5", "w") as file:
            file.update(image=draw_squares(ids), labels=draw_squares(ids), classes=[row[1] for row in rows])
            file.attrs["class_names"] = NAMES
    elif storage == "geojson":
        corners = np.array([[0, 2], [8, 2], [8, 10], [0, 10], [0, 2]])
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [(corners + np.array([10 * position, 0])).tolist()]},
                "properties": {"objectType": "detection", "classification": {"name": NAMES[class_id - 1]}},
            }
            for position, class_id in classes.items()
        ]
        (directory / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    else:
        tifffile.imwrite(directory / "a_label.tiff", draw_squares(ids))
    if storage == "image":
        tifffile.imwrite(directory / "a_classes.tif", draw_squares(classes))
    elif storage == "table":
        (directory / "a_classes.csv").write_text("id,class\n" + "".join(f"{i},{k}\n" for i, k in rows))
    elif storage == "result":
        lines = [f"{i},{k},{NAMES[k - 1]}\n" for i, k in rows]
        (directory / "a_cells.csv").write_text("id,class,class_name\n" + "".join(lines))
    return directory


@pytest.mark.parametrize(
    ("true_storage", "predicted_storage", "split_labels", "expected_labels"),
    [
        ("table", "image", None, ["1", "2"]),
        ("table", "result", True, NAMES),
        ("image", "result", None, NAMES),
        ("geojson", "result", None, NAMES),
        ("h5", "table", None, NAMES),
        ("h5", "geojson", None, NAMES),
    ],
)
def test_class_scores_match_the_counts(tmp_path, true_storage, predicted_storage, split_labels, expected_labels):
    truth = write_classes(tmp_path / "truth", TRUE_CLASSES, true_storage)
    predicted = write_classes(tmp_path / "predicted", PREDICTED_CLASSES, predicted_storage)
    result = cpn.evaluate(truth, predicted, split_labels=split_labels)
    assert list(result["f1_by_class"].items()) == list(zip(expected_labels, EXPECTED_F1, strict=True))
    assert result["confusion_matrix"] == EXPECTED_MATRIX


def test_command_and_report_show_the_confusion_matrix(tmp_path, cli):
    truth = write_classes(tmp_path / "truth", TRUE_CLASSES, "table")
    predicted = write_classes(tmp_path / "predicted", PREDICTED_CLASSES, "result")
    output = cli("evaluate", "--truth", truth, "--pred", predicted, "-w", 0, "--html", tmp_path / "scores.html")
    assert ["dead", "1", "1", "1", "0.5000"] in [line.split() for line in output.splitlines()]
    assert "<td>dead</td><td>1</td><td>1</td><td>1</td>" in (tmp_path / "scores.html").read_text()


@pytest.mark.parametrize("table", [None, "id,class\n1,live\n"])
def test_objects_are_scored_without_readable_classes(tmp_path, table):
    truth = write_classes(tmp_path / "truth", TRUE_CLASSES, "table")
    predicted = write_classes(tmp_path / "predicted", PREDICTED_CLASSES, "none")
    if table:
        (predicted / "a_classes.csv").write_text(table)
    result = cpn.evaluate(truth, predicted)
    assert (result["f1"], result["f1_by_class"], result["confusion_matrix"]) == (0.8, {}, [])
