import pickle
from pathlib import Path

import numpy as np

import cpn
from cpn.utils.image_warnings import WarningCode, fill_manual_table


def test_manual_lists_every_code():
    page = (Path(__file__).parents[2] / "docs" / "prediction.md").read_text(encoding="utf-8")
    assert fill_manual_table(page) == page and all(code in page for code in WarningCode)


def test_warning_has_values_and_remedy_and_can_be_pickled():
    warning = WarningCode.NO_PARENTS.create_warning(orphan_count=2, count=3)
    assert warning.text == "2 of its 3 objects lie in no parent. Check that --parents contains their cells."
    assert pickle.loads(pickle.dumps(warning)).code is WarningCode("no parents")


def test_warning_from_measuring_is_logged(caplog):
    labels, parents = np.zeros((2, 40, 40), np.int32)
    labels[2:8, 2:8], parents[20:30, 20:30] = 1, 1
    cpn.measure(np.zeros((40, 40), np.uint8), labels, parents=parents)
    assert "lie in no parent" in caplog.text
