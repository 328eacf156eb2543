"""Image formation: debris, the contrast mechanisms of microscopes, and the camera."""

import math

import cv2
import numpy as np
from scipy import fft

from cpn.data.simulation.canvas import SceneCanvas, apply_ramp, approximate_power, blur_gaussian

#: Diffraction fringes grow with the cells up to this zoom.
_MAX_FRINGE_ZOOM = 3.0


def render_debris(canvas: SceneCanvas) -> np.ndarray:
    """Render specks, particles and scratches (H x W, from 0 to about 1), none of which resembles a whole cell."""
    plane = canvas.create_zeros()
    if canvas.draw_bernoulli(0.55):
        plane += canvas.draw_uniform(0.2, 1) * canvas.sample_spots(
            canvas.draw_log_uniform(0.06, 0.17), canvas.draw_log_uniform(0.001, 0.02)
        )
    if canvas.draw_bernoulli(0.25):
        particles = canvas.sample_spots(
            canvas.draw_uniform(0.15, 0.35), canvas.draw_log_uniform(0.002, 0.015), canvas.draw_uniform(1, 2)
        )
        plane += canvas.draw_uniform(0.3, 1.2) * apply_ramp(
            particles * (1 + 0.45 * canvas.sample_grain(0.1)), 0.25, 0.9
        )
    if canvas.draw_bernoulli(0.1):
        x, y = canvas.get_coordinates()
        for _ in range(canvas.style.randint(1, 3)):
            angle, width = (
                canvas.draw_uniform(0, math.pi),
                max(0.6, canvas.diameter * canvas.draw_log_uniform(0.02, 0.08)),
            )
            dx, dy = x - canvas.draw_uniform(0, canvas.size[1]), y - canvas.draw_uniform(0, canvas.size[0])
            u = dx * math.cos(angle) + dy * math.sin(angle)
            v = dy * math.cos(angle) - dx * math.sin(angle) + u**2 * canvas.draw_uniform(-0.1, 0.1) / max(canvas.size)
            plane += canvas.draw_uniform(0.1, 0.5) * np.exp(-np.square(v / width).clip(max=30))
    return plane


def apply_phase_contrast(canvas: SceneCanvas, phase: np.ndarray) -> np.ndarray:
    """Return the Zernike contrast of `phase` (radians), with zero background.

    Thin objects are dark with a halo, and thick ones are bright.
    """
    width = canvas.draw_log_uniform(0.05, 0.3)
    if canvas.draw_bernoulli(0.5):  # as in digital or apodised phase contrast
        image = canvas.draw_uniform(0.8, 1) * canvas.apply_blur(phase, width) - phase
        return np.tanh(image + canvas.draw_uniform(0, 1.2) * np.maximum(image, 0)) + canvas.draw_uniform(
            0, 0.9
        ) * apply_ramp(phase, 1.3, 3)
    real, imaginary = np.cos(phase), np.sin(phase)
    halo_gain, ring_transmission = canvas.draw_uniform(0.85, 1), canvas.draw_uniform(0.45, 0.9)
    direct_real = 1 + halo_gain * (canvas.apply_blur(real, width) - 1)
    direct_imaginary = halo_gain * canvas.apply_blur(imaginary, width)
    intensity = (real - direct_real + ring_transmission * direct_imaginary) ** 2 + (
        imaginary - direct_imaginary - ring_transmission * direct_real
    ) ** 2
    return approximate_power(intensity / ring_transmission**2 + 0.15, canvas.draw_uniform(0.5, 0.9)) - 1.1


def apply_microbe_phase_contrast(canvas: SceneCanvas, phase: np.ndarray) -> np.ndarray:
    """Return the phase contrast of cells near the resolution limit, with zero background.

    Halos of adjacent cells add up. They brighten the seams and the interior of a colony, and surround it.
    """
    phase = canvas.apply_blur(phase, canvas.draw_log_uniform(0.025, 0.085))
    near_halo = canvas.apply_blur(phase, canvas.draw_uniform(0.1, 0.3))
    far_halo = canvas.apply_blur(near_halo, canvas.draw_log_uniform(0.3, 1.3))
    near_weight, halo_gain = canvas.draw_uniform(0.1, 0.9), canvas.draw_uniform(0.65, 1.45)
    contrast = halo_gain * (near_weight * near_halo + (1 - near_weight) * far_halo) - phase
    return contrast + canvas.draw_uniform(0, 1) * np.maximum(contrast, 0)


def apply_interference_contrast(canvas: SceneCanvas, phase: np.ndarray) -> np.ndarray:
    """Return the contrast of `phase` in DIC or oblique illumination, with zero background."""
    angle, smoothed_phase = (
        canvas.draw_uniform(0, 2 * math.pi),
        blur_gaussian(phase, canvas.draw_uniform(0.4, 0.9) * math.sqrt(canvas.zoom)),
    )
    slope = math.cos(angle) * cv2.Scharr(smoothed_phase, -1, 1, 0) + math.sin(angle) * cv2.Scharr(
        smoothed_phase, -1, 0, 1
    )
    relief = np.tanh(slope * (canvas.zoom * canvas.draw_log_uniform(0.02, 0.15)))
    if canvas.draw_bernoulli(0.5):  # a thick cell focuses light like a lens
        relief += canvas.draw_uniform(-0.1, 0.35) * np.tanh(
            smoothed_phase - canvas.apply_blur(phase, canvas.draw_uniform(0.08, 0.2))
        )
    return relief + canvas.draw_uniform(-0.2, 0.5) * relief**2 + canvas.draw_uniform(-0.08, 0.08) * phase


def apply_brightfield_defocus(canvas: SceneCanvas, phase: np.ndarray) -> np.ndarray:
    """Return the fringes of a defocused transparent specimen by Fresnel propagation, with zero background."""
    zoom = min(canvas.zoom, _MAX_FRINGE_ZOOM)
    margin, (height, width) = math.ceil(8 * zoom), canvas.size
    rows, columns = (fft.next_fast_len(side + 2 * margin) for side in canvas.size)
    borders = margin, rows - height - margin, margin, columns - width - margin
    phase = cv2.copyMakeBorder(blur_gaussian(phase, 0.6), *borders, cv2.BORDER_REFLECT)
    amplitude, wave = np.exp(-canvas.draw_uniform(0, 0.12) * phase), np.empty((rows, columns), np.complex64)
    wave.real, wave.imag = amplitude * np.cos(phase), amplitude * np.sin(phase)
    defocus = canvas.draw_log_uniform(6, 70)
    propagation = zoom**2 * complex(
        -defocus * canvas.draw_uniform(0.1, 0.6), defocus * canvas.draw_choice({-1: 1, 1: 1})
    )
    kernel_y, kernel_x = (np.exp(propagation * fft.fftfreq(side) ** 2).astype(np.complex64) for side in (rows, columns))
    wave = fft.ifft2(fft.fft2(wave) * kernel_y[:, None] * kernel_x)[margin : margin + height, margin : margin + width]
    return approximate_power(np.abs(wave), canvas.draw_uniform(1, 2)) - 1


def apply_lens_blur(canvas: SceneCanvas, image: np.ndarray, max_sigma: float = 1.4) -> np.ndarray:
    """Apply the blur of the objective, which grows with the zoom by a random exponent."""
    if canvas.draw_bernoulli(0.12):  # an upsampled low-resolution image
        max_sigma *= 1.7
    return blur_gaussian(
        image, max(0.4, canvas.draw_log_uniform(0.45, max_sigma) * canvas.zoom ** canvas.draw_uniform(0.3, 1))
    )


def sample_sensor_noise(canvas: SceneCanvas) -> np.ndarray:
    """Return H x W unit-variance noise, which is sometimes correlated as in an upsampled image."""
    if canvas.draw_bernoulli(0.6):
        return canvas.sample_white_noise()
    return 1.4 * blur_gaussian(canvas.sample_white_noise(), canvas.draw_uniform(0.5, 0.9))


def _estimate_peak(image: np.ndarray) -> float:
    """Estimate the 99th percentile of `image` (H x W) from a subsample."""
    sample = image[::2, ::2].ravel()
    rank = int(0.99 * (len(sample) - 1))
    return float(np.partition(sample, rank)[rank])


def record_emission(canvas: SceneCanvas, intensity: np.ndarray, noise: float, may_saturate: bool = True) -> np.ndarray:
    """Return the camera image of a fluorescence `intensity` near 1, with haze and shot noise.

    `noise` is the standard deviation at an intensity of 1. Unless `may_saturate`, the exposure fits the brightest
    pixel.
    """
    intensity = apply_lens_blur(canvas, np.maximum(intensity, 0))
    if canvas.draw_bernoulli(0.7):
        intensity += canvas.draw_uniform(0.05, 0.7) * canvas.apply_blur(intensity, canvas.draw_log_uniform(0.1, 0.6))
    intensity += canvas.draw_log_uniform(0.005, 0.15) * np.exp(
        canvas.draw_uniform(0.1, 0.6) * canvas.sample_grain(canvas.draw_log_uniform(0.7, 5))
    )
    intensity += noise * sample_sensor_noise(canvas) * np.sqrt(intensity + canvas.draw_log_uniform(0.02, 0.4))
    if may_saturate:
        intensity *= canvas.draw_log_uniform(0.45, 1.15) / max(_estimate_peak(intensity), 0.7)
    else:
        intensity *= 0.9 / max(float(intensity.max()), 1)
    intensity += canvas.draw_uniform(-0.01, 0.1)
    return approximate_power(intensity.clip(0, 1), canvas.draw_log_uniform(0.7, 1.15))


def record_transmission(canvas: SceneCanvas, contrast: np.ndarray, noise: float) -> np.ndarray:
    """Return the camera image of a zero-background `contrast`. `noise` is relative to the peak contrast."""
    contrast = apply_lens_blur(canvas, contrast, 1.1)
    contrast /= max(_estimate_peak(np.abs(contrast)), 0.15)
    contrast += canvas.draw_log_uniform(0.005, 0.12) * canvas.sample_grain(canvas.draw_log_uniform(1.5, 6))
    if canvas.draw_bernoulli(0.4):  # the medium and the plastic
        contrast += canvas.draw_log_uniform(0.008, 0.05) * canvas.sample_grain(
            canvas.draw_log_uniform(0.1, 0.5), canvas.draw_log_uniform(1, 3)
        )
    if canvas.draw_bernoulli(0.3):  # defocused dust: a shadow within a faint ring, or several rings
        dust = canvas.sample_spots(canvas.draw_log_uniform(0.3, 1.2), canvas.draw_log_uniform(0.01, 0.05))
        if canvas.draw_bernoulli(0.6):
            contrast -= canvas.draw_uniform(0.15, 0.9) * (
                dust - canvas.draw_uniform(0, 0.9) * canvas.apply_blur(dust, 0.25)
            )
        else:
            contrast += canvas.draw_uniform(-0.3, 0.15) * np.sin(canvas.draw_uniform(1, 7) * dust)
    level = canvas.draw_uniform(0.25, 0.7)
    contrast += noise * sample_sensor_noise(canvas)
    return (level + contrast * canvas.draw_log_uniform(0.3, 1.1) * min(level + 0.1, 1 - level)).clip(0, 1)


def add_vignetting(canvas: SceneCanvas, image: np.ndarray) -> np.ndarray:
    """Darken `image` (H x W x C) with the distance from a random optical axis, and sometimes add an exposure seam."""
    x, y = canvas.get_coordinates()
    x, y = x / canvas.size[1] - canvas.draw_uniform(-0.2, 1.2), y / canvas.size[0] - canvas.draw_uniform(-0.2, 1.2)
    gain = 1 / (1 + canvas.draw_log_uniform(0.05, 1) * (x * x + y * y))
    if canvas.draw_bernoulli(0.2):
        gain *= 1 - np.float32(canvas.draw_uniform(0.03, 0.2)) * ((x if canvas.draw_bernoulli(0.5) else y) > 0)
    return image * gain[..., None]


def compress_jpeg(canvas: SceneCanvas, image: np.ndarray) -> np.ndarray:
    """Return `image` (H x W x C, from 0 to 1) after a JPEG round trip at low contrast. RGB is encoded as colour."""
    parameters = [cv2.IMWRITE_JPEG_QUALITY, canvas.style.randint(30, 92)]
    gain = min(canvas.draw_log_uniform(2, 12) / max(float(image.std((0, 1)).min()), 1e-6), 255)
    pixels = np.rint(image * gain).astype(np.uint8)
    planes = [pixels[..., ::-1]] if image.shape[2] == 3 else cv2.split(pixels)
    decoded = np.dstack(
        [cv2.imdecode(cv2.imencode(".jpg", plane, parameters)[1], cv2.IMREAD_UNCHANGED) for plane in planes]
    )
    return ((decoded[..., ::-1] if image.shape[2] == 3 else decoded) / np.float32(gain)).clip(0, 1)


def degrade_empty_field(canvas: SceneCanvas, image: np.ndarray) -> np.ndarray:
    """Add defocused debris, vignetting and JPEG blocks to an `image` (H x W x C) without objects, each at random."""
    if canvas.draw_bernoulli(0.4):
        debris = canvas.apply_blur(render_debris(canvas), canvas.draw_log_uniform(0.03, 0.25))
        image = (image * (1 + canvas.draw_uniform(-0.8, 0.8) * debris[..., None])).clip(0, 1)
    if canvas.draw_bernoulli(0.6):
        image = add_vignetting(canvas, image)
    return compress_jpeg(canvas, image) if canvas.draw_bernoulli(0.45) else image
