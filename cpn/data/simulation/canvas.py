"""The size and scale of a scene, its random number generators, and its textures."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from cpn.ops.jit import jit

#: The side length of the periodic textures, and the width of their grains and spots, in pixels.
_TEXTURE_SIDE, _GRAIN_WIDTH, _SPOT_WIDTH = 512, 6.0, 4.0
#: The side length of a tiled texture. It is no power of two, which would map all rows to the same CPU cache sets.
_TILED_SIDE = 2 * _TEXTURE_SIDE + 16
#: The area fractions that spots cover in the cached textures.
_SPOT_COVERAGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
#: The diameter at which optical lengths are given in pixels.
_REFERENCE_DIAMETER = 26.0
#: From this zoom on, objects have an additional fine texture.
_MIN_FINE_TEXTURE_ZOOM = 1.6
#: A blur with a larger sigma is computed on a downsampled image.
_MAX_DIRECT_SIGMA = 3.0
#: Texture coordinates are fixed-point numbers with this many fractional bits.
_FRACTION_BITS = 16


@jit
def apply_lookup_table(table: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `table[labels]` for H x W non-negative `labels`, without NumPy's conversion of the indices to int64."""
    result = np.empty(labels.shape, table.dtype)
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            result[row, column] = table[np.uint32(labels[row, column])]
    return result


@jit(fastmath=True)
def _sample_periodic(texture: np.ndarray, labels: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Interpolate a tiled `texture` bilinearly. Column i of `matrices` is the fixed-point affine map for label i."""
    result, flat = np.empty(labels.shape, np.float32), texture.reshape(-1)
    one, stride, fraction_mask = np.uint64(1), np.uint64(_TILED_SIDE), 2**_FRACTION_BITS - 1
    scale = np.float32(2.0**-_FRACTION_BITS)
    for row in range(labels.shape[0]):
        label, x, y, step_x, step_y = -1, 0, 0, 0, 0
        for column in range(labels.shape[1]):
            if labels[row, column] != label:
                label = labels[row, column]
                step_x, step_y = matrices[0, label], matrices[3, label]
                x = step_x * column + matrices[1, label] * row + matrices[2, label]
                y = step_y * column + matrices[4, label] * row + matrices[5, label]
            left, top = (x >> _FRACTION_BITS) & (_TEXTURE_SIDE - 1), (y >> _FRACTION_BITS) & (_TEXTURE_SIDE - 1)
            index = np.uint64(top) * stride + np.uint64(left)
            weight_x, weight_y = np.float32(x & fraction_mask) * scale, np.float32(y & fraction_mask) * scale
            upper = flat[index] + weight_x * (flat[index + one] - flat[index])
            lower = flat[index + stride] + weight_x * (flat[index + stride + one] - flat[index + stride])
            result[row, column] = upper + weight_y * (lower - upper)
            x, y = x + step_x, y + step_y
    return result


def blur_gaussian(plane: np.ndarray, sigma: float) -> np.ndarray:
    """Return `plane` as float32 after a Gaussian blur, at a cost that does not grow with `sigma`."""
    plane = plane.astype(np.float32, copy=False)
    if sigma <= _MAX_DIRECT_SIGMA or min(plane.shape[:2]) < 8:
        side = 2 * math.ceil(2.5 * sigma) + 1
        return cv2.GaussianBlur(plane, (side, side), sigma)
    height, width = plane.shape[:2]
    downsampled = cv2.resize(plane, (width // 2, height // 2), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(blur_gaussian(downsampled, sigma / 2), (width, height), interpolation=cv2.INTER_LINEAR)


@jit(fastmath=True)
def _apply_ramp(values: np.ndarray, low: np.float32, slope: np.float32, result: np.ndarray) -> None:
    for i in range(len(values)):
        result[i] = min(max((values[i] - low) * slope, np.float32(0)), np.float32(1))


def apply_ramp(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 1 linearly, and clip to that range."""
    result = np.empty(plane.shape, np.float32)
    _apply_ramp(plane.ravel(), np.float32(low), np.float32(1 / (high - low)), result.ravel())
    return result


def approximate_power(plane: np.ndarray, exponent: float) -> np.ndarray:
    """Approximate `plane ** exponent` cheaply, for non-negative values and exponents from 0.5 to 2."""
    if exponent < 1:
        return cv2.addWeighted(np.sqrt(plane), 2 - 2 * exponent, plane, 2 * exponent - 1, 0)
    return plane * (2 - exponent + (exponent - 1) * plane)


def _blur_periodic(plane: np.ndarray, sigma: float) -> np.ndarray:
    """Blur `plane` with periodic boundaries and tile it, so that windows can start anywhere in one tile."""
    margin = math.ceil(4 * sigma)
    blurred = cv2.GaussianBlur(np.pad(plane, margin, "wrap"), (0, 0), sigma)
    return np.pad(blurred[margin:-margin, margin:-margin], (0, _TILED_SIDE - _TEXTURE_SIDE), "wrap")


@cache
def _get_white_texture() -> np.ndarray:
    texture = np.random.default_rng(0).standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE), np.float32)
    texture.flags.writeable = False
    return texture


@cache
def _get_grain_texture() -> np.ndarray:
    texture = _blur_periodic(_get_white_texture(), _GRAIN_WIDTH / 3)
    return texture / texture.std()


@cache
def _get_spot_texture(coverage: float) -> np.ndarray:
    rng, sigma = np.random.default_rng(1), _SPOT_WIDTH / 2.4
    texture = np.zeros((_TEXTURE_SIDE, _TEXTURE_SIDE), np.float32)
    count = round(coverage * texture.size / (math.pi * _SPOT_WIDTH**2 / 4))
    texture.flat[rng.integers(texture.size, size=count)] = rng.uniform(0.4, 1.3, count)
    return np.minimum(_blur_periodic(texture, sigma) * (2 * math.pi * sigma**2), 1.5)


@dataclass(frozen=True)
class SceneCanvas:
    """The geometry and random state of a scene. Scalar parameters are drawn from `style`, and arrays from `rng`.

    Two layers of cells therefore have the same appearance if their canvases have the same style seed. Texture widths
    are in diameters, so that they scale with the cells.
    """

    rng: np.random.Generator
    style: random.Random
    size: tuple[int, int]
    diameter: float

    def reseed_style(self, seed: float) -> "SceneCanvas":
        """Return a copy whose `style` is seeded with `seed`."""
        return replace(self, style=random.Random(seed))

    def scale_diameter(self, factor: float) -> "SceneCanvas":
        """Return a copy whose diameter is multiplied by `factor`."""
        return replace(self, diameter=self.diameter * factor)

    @property
    def zoom(self) -> float:
        """The ratio of the diameter to the reference diameter."""
        return self.diameter / _REFERENCE_DIAMETER

    def draw_uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return self.style.uniform(low, high)

    def draw_log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.style.random()

    def draw_bernoulli(self, probability: float) -> bool:
        return self.style.random() < probability

    def draw_choice[T](self, weights: Mapping[T, float]) -> T:
        """Draw a key of `weights` with a probability proportional to its value."""
        return self.style.choices(list(weights), list(weights.values()))[0]

    def draw_factors(self, count: int, sigma: float) -> np.ndarray:
        """Draw `count` log-normal factors around 1, clipped at 1.8 `sigma`."""
        return np.exp(sigma * np.minimum(np.maximum(self.rng.standard_normal(count, np.float32), -1.8), 1.8))

    def create_zeros(self) -> np.ndarray:
        return np.zeros(self.size, np.float32)

    def apply_blur(self, plane: np.ndarray, sigma: float) -> np.ndarray:
        """Apply a Gaussian blur with `sigma` in diameters."""
        return blur_gaussian(plane, sigma * self.diameter)

    def sample_grain(self, width: float, stretch: float = 1.0, angle: float | None = None) -> np.ndarray:
        """Return H x W unit-variance noise, correlated over `width` and elongated by `stretch` along `angle`."""
        return self._sample_texture(_get_grain_texture(), _GRAIN_WIDTH / (width * self.diameter), stretch, angle)

    def sample_gains(self, width: float, strength: float) -> np.ndarray:
        """Return H x W positive gains around 1 that vary over `width` diameters and on one finer scale."""
        return np.exp(
            cv2.addWeighted(self.sample_grain(width), 0.8 * strength, self.sample_grain(width / 2.7), 0.6 * strength, 0)
        )

    def add_fine_texture(self, plane: np.ndarray) -> np.ndarray:
        """Multiply `plane` by a texture of 4 to 12 pixels, which a microscope resolves only in large objects."""
        if self.zoom < _MIN_FINE_TEXTURE_ZOOM or self.draw_bernoulli(0.25):
            return plane
        return plane * self.sample_gains(self.draw_log_uniform(4, 12) / self.diameter, self.draw_log_uniform(0.03, 0.2))

    def sample_spots(self, width: float, coverage: float, stretch: float = 1.0) -> np.ndarray:
        """Return H x W spots with peaks near 1 that cover about the fraction `coverage` of the area."""
        nearest = min(_SPOT_COVERAGES, key=lambda stored_coverage: abs(math.log(stored_coverage / coverage)))
        return self._sample_texture(_get_spot_texture(nearest), _SPOT_WIDTH / (width * self.diameter), stretch, None)

    def sample_white_noise(self) -> np.ndarray:
        """Return H x W independent standard normal values. The array may be read-only."""
        if max(self.size) > _TEXTURE_SIDE // 2:
            return self.rng.standard_normal(self.size, np.float32)
        top, left = (
            int(fraction * (_TEXTURE_SIDE - side)) for fraction, side in zip(self.rng.random(2), self.size, strict=True)
        )
        return _get_white_texture()[top : top + self.size[0], left : left + self.size[1]]

    def sample_oriented_grain(self, labels: np.ndarray, angles: np.ndarray, width: float, stretch: float) -> np.ndarray:
        """Return noise as `sample_grain` does, but separately for each label i + 1, oriented along `angles[i]`."""
        step, object_angles = _GRAIN_WIDTH / (width * self.diameter), np.concatenate([[0], angles])
        return self._warp_texture(_get_grain_texture(), labels, object_angles, step, stretch)

    def get_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel coordinates x (1 x W) and y (H x 1)."""
        return np.arange(self.size[1], dtype=np.float32)[None], np.arange(self.size[0], dtype=np.float32)[:, None]

    def _sample_texture(self, texture: np.ndarray, step: float, stretch: float, angle: float | None) -> np.ndarray:
        angle_fraction, left, top = self.rng.random(3).tolist()
        step = min(step, _GRAIN_WIDTH / 1.5)
        if stretch == 1 and step * max(self.size) < _TEXTURE_SIDE - 2:
            rows, columns = (math.ceil(step * side) + 1 for side in self.size)
            window = texture[int(top * _TEXTURE_SIDE) :, int(left * _TEXTURE_SIDE) :][:rows, :columns]
            return cv2.resize(window, self.size[::-1], interpolation=cv2.INTER_LINEAR)
        angle = 2 * math.pi * angle_fraction if angle is None else angle
        return self._warp_texture(texture, np.zeros(self.size, np.int32), np.array([angle]), step, stretch)

    def _warp_texture(
        self, texture: np.ndarray, labels: np.ndarray, angles: np.ndarray, step: float, stretch: float
    ) -> np.ndarray:
        """Sample `texture` in steps of `step` texels, for label i at a random offset, stretched along `angles[i]`."""
        cos, sin = step * np.cos(angles), step * np.sin(angles)
        left, top = _TEXTURE_SIDE * self.rng.random((2, len(angles)))
        matrices = np.array([cos / stretch, sin / stretch, left, -sin, cos, top])
        return _sample_periodic(texture, labels, (matrices * 2**_FRACTION_BITS).astype(np.int64))
