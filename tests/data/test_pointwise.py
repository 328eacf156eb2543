"""The vectorised pointwise functions, compared with their definitions in float64."""

import numpy as np
import pytest

from cpn.data.pointwise import apply_gamma, compress_signal, expand_signal
from cpn.transforms import normalisation
from cpn.transforms.normalisation import BACKGROUND_VALUE, KNEE, SPAN

MAGNITUDES = np.geomspace(1e-8, 1e6, 5000)
SIGNAL = np.concatenate([-MAGNITUDES, [0], MAGNITUDES]).astype(np.float32)


@pytest.mark.parametrize("function", [normalisation.compress_signal, compress_signal])
def test_compression_is_a_clipped_arcsinh(function):
    expected = (BACKGROUND_VALUE + np.arcsinh(KNEE * SIGNAL.astype(float)) / SPAN).clip(0, 1)
    np.testing.assert_allclose(function(SIGNAL), expected, rtol=0, atol=2e-7)


def test_expansion_inverts_compression():
    values = np.linspace(0, 1, 4097, dtype=np.float32)
    np.testing.assert_allclose(compress_signal(expand_signal(values)), values, rtol=0, atol=3e-7)
    assert expand_signal(values)[2048] == 0


@pytest.mark.parametrize("exponent", [0.4, 1, 2.5])
def test_gamma_keeps_the_sign(exponent):
    expected = np.copysign((abs(SIGNAL.astype(float)) + 1e-9) ** exponent, SIGNAL)
    np.testing.assert_allclose(apply_gamma(SIGNAL, exponent), expected, rtol=2e-5)
