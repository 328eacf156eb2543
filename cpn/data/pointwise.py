"""Pointwise functions of a crop's intensities, each as one vectorised float32 loop without temporary arrays.

numba does not vectorise `log` and `exp`, so polynomials replace them, with errors near the rounding of float32.
"""

import math

import numpy as np

from cpn.ops.jit import jit
from cpn.transforms.normalisation import BACKGROUND_VALUE, KNEE, SPAN

#: The integer that represents an intensity of 1 in fixed point. It is a power of two, so that 0.5 is exact.
INTENSITY_SCALE = 2**14
_f32, _i32 = np.float32, np.int32
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = int(_f32(math.sqrt(0.5)).view(_i32))
_vectorised = jit(fastmath={"contract", "nnan", "nsz"}, error_model="numpy")


@_vectorised
def _compute_log(value: np.float32) -> np.float32:
    """Return the natural logarithm of a positive `value`, by the series of artanh for its mantissa."""
    bits = _f32(value).view(_i32)
    exponent = _i32(_i32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
    mantissa = _i32(bits - (exponent << _MANTISSA_BITS)).view(_f32)
    ratio = (mantissa - _f32(1)) / (mantissa + _f32(1))
    square = ratio * ratio
    series = _f32(2) + square * (_f32(2 / 3) + square * (_f32(2 / 5) + square * _f32(2 / 7)))
    return _f32(exponent) * _f32(math.log(2)) + ratio * series


@_vectorised
def _compute_exp(value: np.float32) -> np.float32:
    """Return the exponential of `value` from -87 to 88, by the Taylor series of the remainder after a power of two."""
    exponent = np.rint(value * _f32(1 / math.log(2)))
    x = value - exponent * _f32(math.log(2))
    tail = _f32(1 / 6) + x * (_f32(1 / 24) + x * (_f32(1 / 120) + x * _f32(1 / 720)))
    power_of_two = _i32((_i32(exponent) + 127) << _MANTISSA_BITS).view(_f32)
    return power_of_two * (_f32(1) + x * (_f32(1) + x * (_f32(1 / 2) + x * tail)))


@_vectorised
def _compress_values(signal: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(signal)):
        size = _f32(KNEE) * abs(signal[i])
        offset = min(_compute_log(size + np.sqrt(size * size + _f32(1))) * _f32(1 / SPAN), _f32(BACKGROUND_VALUE))
        result[i] = _f32(BACKGROUND_VALUE) + (-offset if signal[i] < 0 else offset)


@_vectorised
def _expand_values(values: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(values)):
        growth = _compute_exp((values[i] - _f32(BACKGROUND_VALUE)) * _f32(SPAN))
        result[i] = (growth - _f32(1) / growth) * _f32(0.5 / KNEE)


@_vectorised
def _signed_power(signal: np.ndarray, exponent: np.float32, result: np.ndarray) -> None:
    for i in range(len(signal)):
        power = _compute_exp(max(_compute_log(abs(signal[i]) + _f32(1e-9)) * exponent, _f32(-87)))
        result[i] = -power if signal[i] < 0 else power


@_vectorised
def _add_shot_noise(
    signal: np.ndarray, noise: np.ndarray, floor: np.float32, strength: np.float32, result: np.ndarray
) -> None:
    for i in range(len(signal)):
        result[i] = signal[i] + strength * np.sqrt(max(signal[i], _f32(0)) + floor) * noise[i]


@_vectorised
def _quantise_values(intensities: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(intensities)):
        result[i] = _i32(intensities[i] * _f32(INTENSITY_SCALE) + _f32(0.5))


def quantise_intensities(intensities: np.ndarray) -> np.ndarray:
    """Round `intensities` from 0 to 1 to int16 multiples of 1 / `INTENSITY_SCALE`."""
    result = np.empty(intensities.shape, np.int16)
    _quantise_values(intensities.ravel(), result.ravel())
    return result


def compress_signal(signal: np.ndarray) -> np.ndarray:
    """Compute `cpn.transforms.normalisation.compress_signal` to within 1e-6."""
    result = np.empty(signal.shape, np.float32)
    _compress_values(signal.ravel(), result.ravel())
    return result


def expand_signal(values: np.ndarray) -> np.ndarray:
    """Invert `compress_signal` for `values` from 0 to 1."""
    result = np.empty(values.shape, np.float32)
    _expand_values(values.ravel(), result.ravel())
    return result


def add_shot_noise(signal: np.ndarray, noise: np.ndarray, floor: float, strength: float) -> np.ndarray:
    """Add `noise` times `strength` times the square root of `floor` plus the positive part of `signal`."""
    result = np.empty(signal.shape, np.float32)
    _add_shot_noise(signal.ravel(), noise.ravel(), _f32(floor), _f32(strength), result.ravel())
    return result


def apply_gamma(signal: np.ndarray, exponent: float) -> np.ndarray:
    """Raise the magnitudes of `signal` to `exponent`, and keep their signs."""
    result = np.empty(signal.shape, np.float32)
    _signed_power(signal.ravel(), _f32(exponent), result.ravel())
    return result
