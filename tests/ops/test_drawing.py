"""The legend of overlays."""

import numpy as np

from cpn.ops.drawing import draw_legend


def render_legend(name):
    image = np.zeros((20, 200, 3), np.uint8)
    draw_legend(image, [(name, (255, 255, 255))])
    return image


def test_legend_shows_names_that_are_not_ascii():
    assert np.array_equal(render_legend("\N{GREEK SMALL LETTER GAMMA}H2AX"), render_legend("gammaH2AX"))
    assert not np.array_equal(render_legend("Größe"), render_legend("Gr??e"))
