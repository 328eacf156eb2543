import numpy as np
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from cpn.ops.boxes import compute_box_iou, suppress_boxes


def make_random_boxes(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 200, (150, 2))
    return np.float32(np.hstack([corners, corners + rng.exponential(25, (150, 2))])), rng.random(150, np.float32)


@given(st.integers(0, 999), st.floats(0.05, 0.9))
def test_suppression_matches_torchvision(seed, threshold):
    boxes, scores = make_random_boxes(seed)
    expected = torchvision.ops.nms(torch.tensor(boxes), torch.tensor(scores), threshold)
    assert suppress_boxes(boxes, scores, threshold).tolist() == expected.tolist()


def test_boxes_of_one_group_do_not_suppress_each_other():
    boxes = np.float32([[0, 0, 9, 9]] * 3)
    assert suppress_boxes(boxes, np.float32([3, 2, 1]), 0.5, np.array([0, 1, 0])).tolist() == [0, 2]


def test_box_iou_matches_torchvision():
    first = make_random_boxes(0)[0]
    second = first + np.float32([7, -3, 9, 2])
    expected = torchvision.ops.box_iou(torch.tensor(first), torch.tensor(second)).diag()
    np.testing.assert_allclose(compute_box_iou(first, second), expected, atol=1e-5)
