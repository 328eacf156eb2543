"""Per-pixel maps of simulated objects: distance to the contour, relative depth, and nuclei."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cpn.data.simulation.canvas import SceneCanvas, apply_lookup_table, apply_ramp, blur_gaussian
from cpn.data.simulation.layouts import ObjectLayout, sample_smooth_field, translate_bodies
from cpn.data.simulation.shapes import ContourFamily, merge_fragments, rasterise_bodies
from cpn.ops.jit import jit

#: The fraction of cells that have two nuclei.
_BINUCLEATE_FRACTION = 0.015
#: The approximate margin between the nucleus and the label of an unstained cell, in diameters.
_UNSTAINED_MARGIN = 0.15


@jit
def _mask_non_boundary(labels: np.ndarray) -> np.ndarray:
    """Return an H x W mask that is 0 where a 4-neighbour has a different label, and 1 elsewhere."""
    height, width = labels.shape
    mask = np.empty((height, width), np.uint8)
    for row in range(height):
        above, current, below = labels[max(row - 1, 0)], labels[row], labels[min(row + 1, height - 1)]
        result = mask[row]
        for column in range(width):
            result[column] = (current[column] == above[column]) & (current[column] == below[column])
        for column in range(width - 1):
            result[column] &= current[column] == current[column + 1]
        for column in range(width - 1):
            result[column + 1] &= current[column] == current[column + 1]
    return mask


@jit
def _find_centres(labels: np.ndarray, distance: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """Return x, y and the maximum of `distance` for each object (N x 3). Truncated objects use their body's centre."""
    height, width = labels.shape
    centres, weights = np.zeros((len(bodies), 3)), np.zeros(len(bodies))
    is_truncated = np.zeros(len(bodies), np.bool_)
    for row in range(height):
        start, weight, moment, max_distance = 0, 0.0, 0.0, np.float32(0)
        for column in range(width):
            value = distance[row, column]
            weight, moment, max_distance = weight + value**2, moment + value**2 * column, max(max_distance, value)
            if column < width - 1 and labels[row, column + 1] == labels[row, column]:
                continue
            index = labels[row, column] - 1
            if index >= 0:
                weights[index] += weight
                centres[index, 0] += moment
                centres[index, 1] += weight * row
                centres[index, 2] = max(centres[index, 2], max_distance)
                is_truncated[index] |= row == 0 or start == 0 or row == height - 1 or column == width - 1
            start, weight, moment, max_distance = column + 1, 0.0, 0.0, np.float32(0)
    for index in range(len(bodies)):
        if is_truncated[index] or weights[index] == 0:
            centres[index, 0], centres[index, 1] = bodies[index].x, bodies[index].y
            centres[index, 2] = max(centres[index, 2], 0.85 * bodies[index].semi_minor)
        else:
            centres[index, 0] /= weights[index]
            centres[index, 1] /= weights[index]
    return centres


@jit(fastmath=True, error_model="numpy")
def _compute_bell_curve(distance: np.ndarray, width: np.float32) -> np.ndarray:
    """Return `exp(-(distance / width) ** 2)` within 1e-3, as the 4th power of a reciprocal Taylor polynomial."""
    result, one = np.empty(distance.shape, np.float32), np.float32(1)
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            x = min(np.float32(0.25) * (distance[row, column] / width) ** 2, np.float32(4))
            root = one / (one + x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * np.float32(1 / 24)))))
            result[row, column] = (root * root) * (root * root)
    return result


@dataclass
class ObjectMaps:
    """Lazily computed H x W maps of one layer of objects."""

    canvas: SceneCanvas
    layout: ObjectLayout

    @property
    def object_count(self) -> int:
        return len(self.layout.bodies)

    def fill_objects(self, values: np.ndarray) -> np.ndarray:
        """Return an H x W map with `values[i]` in object i, and 0 in the background."""
        table = np.zeros(self.object_count + 1, np.float32)
        table[1:] = values
        return apply_lookup_table(table, self.layout.labels)

    def sample_object_gains(self, sigma: float) -> np.ndarray:
        """Return an H x W map with a log-normal gain around 1 in each object, and 0 in the background."""
        return self.fill_objects(self.canvas.draw_factors(self.object_count, sigma))

    def select_random(self, fraction: float) -> np.ndarray:
        """Return N booleans, each true with probability `fraction`."""
        return self.canvas.rng.random(self.object_count) < fraction

    def select_clustered(self, fraction: float, width: float = 3.0, noise: float = 0.7) -> np.ndarray:
        """Return N booleans, true for `fraction` of the objects, in clusters of about `width` diameters.

        `noise` is the standard deviation of the uncorrelated component, relative to the correlated one.
        """
        points = np.column_stack([self.layout.bodies["x"], self.layout.bodies["y"]])
        field = sample_smooth_field(self.canvas, points, width) + self.canvas.rng.normal(0, noise, self.object_count)
        return field.argsort().argsort() + 0.5 < fraction * self.object_count

    def shrink_to_nuclei(self, selection: np.ndarray) -> None:
        """Shrink the labels in `selection` to a margin around the nucleus, as annotators do for unstained cells."""
        selected = self.fill_objects(selection)
        is_distant = self.canvas.apply_blur(selected * self.nucleus, _UNSTAINED_MARGIN) < 0.09
        self.layout.labels[is_distant & (selected > 0)] = 0
        merge_fragments(self.layout.labels, self.object_count)

    def sample_grain(self, width: float, stretch: float = 1.0) -> np.ndarray:
        """Return H x W noise that is oriented along each object's major axis and discontinuous at its contour."""
        return self.canvas.sample_oriented_grain(self.layout.labels, self.layout.bodies["angle"], width, stretch)

    def render_boundary(self, width: float) -> np.ndarray:
        """Return an H x W map that is 1 on the contours and decays on both sides over `width` diameters."""
        return _compute_bell_curve(self.distance, np.float32(max(width * self.canvas.diameter, 0.55)))

    @cached_property
    def inside(self) -> np.ndarray:
        return (self.layout.labels > 0).astype(np.float32)

    @cached_property
    def distance(self) -> np.ndarray:
        """The distance to the nearest contour in pixels, both inside and outside objects."""
        distance = cv2.distanceTransform(_mask_non_boundary(self.layout.labels), cv2.DIST_L2, 5)
        return distance.clip(0, 2 * self.canvas.diameter, out=distance) + 0.5

    @cached_property
    def centres(self) -> np.ndarray:
        """N x 3: x and y of each object's centre, and its maximum distance from the contour."""
        return _find_centres(self.layout.labels, self.distance, self.layout.bodies)

    @cached_property
    def depth(self) -> np.ndarray:
        """The relative depth, from 0 at an object's contour to 1 at its centre."""
        signed_distance = self.distance * (2 * self.inside - 1)
        smoothed_distance = blur_gaussian(signed_distance, max(0.6, 0.03 * self.canvas.diameter)).clip(0.2, np.inf)
        return (smoothed_distance * self.fill_objects(1.1 / self.centres[:, 2])).clip(0, 1)

    @cached_property
    def dome(self) -> np.ndarray:
        """The height of a hemispherical profile over each object, from 0 to 1."""
        return np.sqrt(self.depth * (2 - self.depth))

    @cached_property
    def nucleus(self) -> np.ndarray:
        """A soft mask of the cells' nuclei."""
        canvas, rng, count = self.canvas, self.canvas.rng, self.object_count
        if not self.layout.nucleus_ratio:
            return canvas.create_zeros()
        nuclei = self.layout.bodies.copy()
        reference_radius = np.sqrt(np.sqrt(nuclei["semi_major"] * nuclei["semi_minor"]) * canvas.diameter / 2)
        radius = (
            self.layout.nucleus_ratio * reference_radius * canvas.draw_factors(count, canvas.draw_uniform(0.06, 0.18))
        )
        stretch = (nuclei["semi_major"] / nuclei["semi_minor"]) ** 0.25 * rng.uniform(
            1, canvas.draw_uniform(1.1, 1.35), count
        )
        nuclei["x"], nuclei["y"], max_depth = self.centres.T
        nuclei["semi_major"], nuclei["semi_minor"] = radius * stretch, np.minimum(radius / stretch, 0.9 * max_depth)
        nuclei["corner"] = 0
        nuclei["family"] = np.where(self.select_random(0.5), ContourFamily.SMOOTH, ContourFamily.UNEVEN)
        nuclei["family"][self.select_random(canvas.draw_uniform(-0.3, 0.3))] = canvas.draw_choice(
            {ContourFamily.BLOB: 2, ContourFamily.KIDNEY: 1}
        )
        nuclei = translate_bodies(
            nuclei,
            (max_depth - nuclei["semi_minor"]) * rng.uniform(0, canvas.draw_uniform(0.6, 1.5), count),
            rng.uniform(0, 7, count),
        )
        binucleate_indices = np.flatnonzero(self.select_random(_BINUCLEATE_FRACTION))
        if len(binucleate_indices):
            nuclei["semi_major"][binucleate_indices] = nuclei["semi_minor"][binucleate_indices] = (
                0.8 * nuclei["semi_minor"][binucleate_indices]
            )
            step, angle = nuclei["semi_major"][binucleate_indices], nuclei["angle"][binucleate_indices]
            second_nuclei = translate_bodies(nuclei[binucleate_indices], step, angle)
            nuclei[binucleate_indices] = translate_bodies(nuclei[binucleate_indices], -step, angle)
            nuclei = np.concatenate([nuclei, second_nuclei])
        owners = np.concatenate([[-1], np.arange(count) + 1, binucleate_indices + 1], dtype=np.int32)
        nucleus_mask = apply_lookup_table(owners, rasterise_bodies(canvas, nuclei)) == self.layout.labels
        gap = canvas.diameter * rng.uniform(0.01, 0.05)
        return blur_gaussian(
            nucleus_mask * apply_ramp(self.distance, gap - 0.5, gap + 1), max(0.5, 0.02 * canvas.diameter)
        )
