"""Generated cells, for demonstrations and tests."""

import cv2
import numpy as np


def synthetic_cells(seed: int, size: int, classes: int = 2) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate a 16-bit image of irregular, touching cells, its labels, and the class of each ID.

    Classes differ in brightness.
    """
    rng = np.random.default_rng([seed, size])
    labels, intensity = np.zeros((size, size), np.int32), np.zeros((size, size), np.float32)
    class_ids: list[int] = []
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    for _ in range(max(2, size * size // 700)):
        perturbation = sum(rng.normal(0, 0.14 / k) * np.cos(k * angles + rng.uniform(0, 7)) for k in (2, 3, 4))
        radius = rng.uniform(5, 11) * (np.ones(len(angles)) + perturbation)
        contour = rng.uniform(0, size, 2) + radius[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        left, top = np.maximum(contour.min(0).astype(int), 0)
        window = slice(top, top + 40), slice(left, left + 40)
        mask = np.zeros(labels[window].shape, np.uint8)
        cv2.fillPoly(mask, [np.rint(contour - (left, top)).astype(np.int32)], 1)
        free = (mask > 0) & (labels[window] == 0)
        if free.sum() < max(30, 0.92 * mask.sum()):
            continue
        class_ids.append(int(rng.integers(1, max(classes, 2))))
        depth = cv2.distanceTransform(np.pad(free, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        level = rng.uniform(0.5, 1) if classes < 3 else class_ids[-1] / (classes - 1)
        labels[window][free] = len(class_ids)
        intensity[window][free] = (level * (0.5 + 0.5 * np.minimum(depth / 3, 1)))[free]
    texture = 1 + 0.5 * cv2.GaussianBlur(rng.normal(size=intensity.shape).astype(np.float32), (0, 0), 1.5)
    image = cv2.GaussianBlur(intensity * texture, (0, 0), 0.7) + rng.normal(0.1, 0.025, intensity.shape)
    return (3000 * image.clip(0)).astype(np.uint16), labels, np.array(class_ids, np.int64)
