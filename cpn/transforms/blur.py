"""Smoothing of a noisy z-stack across planes, for the network input only. Measurements use the raw pixels.

Adjacent planes contain nearly the same objects with independent noise, so averaging them raises the signal-to-noise
ratio. Stacks with low noise or widely spaced planes are not smoothed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from cpn.io.images.raw import RawArray, SliceIndex
from cpn.io.images.stack import Stack
from cpn.ops.windows import Window

#: Candidate sigmas, in planes. A sigma above one plane merges objects that lie on top of each other.
_SIGMAS = (0.6, 0.8, 1.0)
_RADIUS = 2
#: Noise below this fraction of the object contrast does not affect the network.
_MIN_RELATIVE_NOISE = 0.06
#: A blur is applied only if it reduces the squared pixel error below this fraction.
_MAX_ERROR_RATIO = 0.7
#: If the relative noise exceeds this after the Z blur, the network detects noise as objects. Each plane is then also
#: blurred, with this sigma in pixels.
_MAX_RESIDUAL_NOISE, _IN_PLANE_SIGMA = 1 / 8, 1.5
#: The noise is estimated at this many positions in the stack, in a central crop of this side length.
_SAMPLE_COUNT, _CROP_SIZE = 8, 512


@dataclass(frozen=True, order=True)
class Blur:
    """The sigmas of a Gaussian blur, in planes and in pixels. Falsy if there is no blur."""

    z: float = 0.0
    xy: float = 0.0

    def __bool__(self) -> bool:
        return self.z > 0


def _compute_gaussian_weights(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.arange(-_RADIUS, _RADIUS + 1) / sigma) ** 2)
    return weights / weights.sum()


def _estimate_noise_and_curvature(triples: np.ndarray) -> tuple[float, float]:
    """Return the noise variance and the mean squared second difference of the signal along Z, within objects.

    `triples` is K x 3 x H x W adjacent planes. Both values are relative to the object contrast.
    """
    smoothed = np.array([[cv2.GaussianBlur(plane, (0, 0), 1.5) for plane in triple] for triple in triples])
    deviations = abs(smoothed - np.median(smoothed)).max(1)
    # Use the contrast of the 500 strongest pixels, so that a few objects in an empty field suffice.
    contrast = float(np.quantile(deviations, max(0.99, 1 - 500 / deviations.size)))
    if contrast == 0:
        return 0.0, 0.0
    foreground = deviations >= 0.3 * contrast
    along_z = np.mean((np.diff(triples, 2, axis=1)[:, 0][foreground] / contrast) ** 2)
    in_plane = np.array([cv2.Sobel(plane, -1, 2, 2) for plane in triples[:, 1]])
    # These two filters multiply the variance of white noise by 6 and by 36. Fine texture inflates only the second.
    noise = min(along_z / 6, np.mean((in_plane[foreground] / contrast) ** 2) / 36)
    return float(noise), float(along_z - 6 * noise)


def _find_optimal_blur(noise_variance: float, curvature: float) -> Blur:
    """Return the blur with the lowest expected error, or no blur if the improvement is small."""

    def compute_error(sigma: float) -> float:
        weights = _compute_gaussian_weights(sigma)
        return (
            noise_variance * (weights**2).sum() + curvature * (weights @ np.arange(-_RADIUS, _RADIUS + 1) ** 2 / 2) ** 2
        )

    best_sigma = min(_SIGMAS, key=compute_error)
    if not (noise_variance > _MIN_RELATIVE_NOISE**2 and compute_error(best_sigma) < _MAX_ERROR_RATIO * noise_variance):
        return Blur()
    return Blur(
        best_sigma,
        _IN_PLANE_SIGMA
        if noise_variance * (_compute_gaussian_weights(best_sigma) ** 2).sum() > _MAX_RESIDUAL_NOISE**2
        else 0.0,
    )


def select_blur(stack: Stack, channels: Sequence[int]) -> Blur:
    """Return the strongest blur that benefits all `channels`."""
    if stack.depth <= 2 * _RADIUS or stack.is_rgb or not stack.planes.get_acquired_mask()[..., list(channels)].all():
        return Blur()
    top, left = (max(length - _CROP_SIZE, 0) // 2 for length in stack.size)
    window, triples = Window(top, left, top + _CROP_SIZE, left + _CROP_SIZE).clip(stack.size), []
    for fraction in (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT:
        t, first_z = int(fraction * stack.frames), int(fraction * (stack.depth - 2))
        triples.append([stack.get_plane(t, z).read(window)[..., list(channels)] for z in range(first_z, first_z + 3)])
    pixels = np.nan_to_num(np.array(triples, np.float32), posinf=0, neginf=0)
    return min(
        _find_optimal_blur(*_estimate_noise_and_curvature(np.ascontiguousarray(channel_pixels)))
        for channel_pixels in np.moveaxis(pixels, 4, 0)
    )


def _read_blurred(raw: RawArray, axes: str, blur: Blur, index: SliceIndex) -> np.ndarray:
    from scipy.ndimage import gaussian_filter  # slow to import, and seldom needed

    axis = axes.index("Z")
    depth = raw.shape[axis]
    requested_z = np.arange(depth)[index[axis]]
    start, end = max(requested_z[0] - _RADIUS, 0), min(requested_z[-1] + _RADIUS + 1, depth)
    pixels = raw.read((*index[:axis], slice(start, end), *index[axis + 1 :]))
    planes = np.moveaxis(pixels, axis, 0)
    total = np.zeros((len(requested_z), *planes.shape[1:]), np.float32)
    for offset, weight in enumerate(_compute_gaussian_weights(blur.z).astype(np.float32), -_RADIUS):
        total += weight * planes[(requested_z + offset).clip(0, depth - 1) - start]
    return gaussian_filter(np.moveaxis(total, 0, axis), [blur.xy if name in "YX" else 0 for name in axes])


def apply_blur(stack: Stack, blur: Blur) -> Stack:
    """Return a view of `stack` that applies `blur` lazily as planes are read."""
    if not blur:
        return stack
    planes = stack.planes
    read = partial(_read_blurred, planes.raw, planes.axes, blur)
    return Stack(replace(planes, raw=replace(planes.raw, read=read, dtype=np.dtype(np.float32))))
