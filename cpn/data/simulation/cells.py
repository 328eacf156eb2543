"""The specimen for one layer of cells: fluorescence, absorbance or optical path length.

Each `render_` function returns an H x W map that is about 1 in a typical cell and additive over layers.
"""

from dataclasses import replace

import numpy as np

from cpn.data.simulation.anatomy import ObjectMaps
from cpn.data.simulation.canvas import SceneCanvas, apply_lookup_table, apply_ramp, approximate_power


def _render_height(canvas: SceneCanvas, cells: ObjectMaps, lamella: float) -> np.ndarray:
    """Render heights: from `lamella` at the edge to about 1 over the nucleus, or a hemisphere for rounded cells."""
    is_rounded = cells.layout.is_rounded
    profile, perinuclear_weight = (
        approximate_power(cells.depth, canvas.draw_log_uniform(0.5, 2)),
        canvas.draw_uniform(0, 0.7),
    )
    if is_rounded.all():
        return cells.dome
    if cells.layout.nucleus_ratio:
        profile = profile + perinuclear_weight * (1.5 * canvas.apply_blur(cells.nucleus, 0.14) * cells.dome - profile)
        if lamella < 0.3 and canvas.draw_bernoulli(0.45):  # only the perinuclear region is thick
            profile = profile * (
                0.15 + 1.1 * apply_ramp(canvas.apply_blur(cells.nucleus, canvas.draw_uniform(0.08, 0.2)), 0, 0.7)
            )
    if lamella < 0.5 and canvas.draw_bernoulli(0.6):  # the lamella vanishes along parts of the contour
        adherent_height = (
            lamella * cells.inside * apply_ramp(canvas.sample_grain(0.8), -1.6, 0.8) + (1 - lamella) * profile
        )
    else:
        adherent_height = lamella * cells.inside + (1 - lamella) * profile
    return (
        adherent_height + cells.fill_objects(is_rounded) * (2 * cells.dome - adherent_height)
        if is_rounded.any()
        else adherent_height
    )


def _render_granules(canvas: SceneCanvas, cells: ObjectMaps) -> np.ndarray:
    """Render vesicles or mitochondria, which are densest around the nucleus."""
    spots = canvas.sample_spots(
        canvas.draw_log_uniform(0.05, 0.12), canvas.draw_log_uniform(0.03, 0.4), canvas.draw_choice({1: 3, 2.2: 1})
    )
    return (
        spots
        * (1 - cells.nucleus)
        * approximate_power(cells.depth, canvas.draw_uniform(0.5, 1))
        * cells.sample_object_gains(0.4)
    )


def _render_nucleoli(canvas: SceneCanvas, cells: ObjectMaps) -> np.ndarray:
    return apply_ramp(canvas.sample_spots(canvas.draw_uniform(0.08, 0.14), 0.1), 0.2, 0.8) * cells.nucleus**2


def render_cytoplasm_stain(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render a fluorescent cytoplasm. With a nuclear channel, cell boundaries are often invisible."""
    is_borderless = with_nuclei and canvas.draw_bernoulli(0.4)
    intensity = _render_height(
        canvas, cells, canvas.draw_uniform(0.75, 1) if is_borderless else canvas.draw_log_uniform(0.12, 0.9)
    )
    intensity = intensity * canvas.sample_gains(canvas.draw_log_uniform(0.12, 0.5), canvas.draw_log_uniform(0.04, 0.35))
    if canvas.draw_bernoulli(0.3):  # actin: stress fibres and a cortex
        fibres = np.maximum(cells.sample_grain(canvas.draw_uniform(0.05, 0.1), canvas.draw_uniform(5, 14)), -0.5)
        intensity = intensity * (1 + canvas.draw_uniform(0.15, 0.6) * fibres)
        intensity += (
            canvas.draw_uniform(0, 1) * cells.render_boundary(0.06) * cells.inside * canvas.sample_gains(0.6, 0.6)
        )
    elif canvas.draw_bernoulli(0.45):
        intensity = intensity * canvas.draw_uniform(0.4, 1) + canvas.draw_log_uniform(0.3, 2) * _render_granules(
            canvas, cells
        )
    if canvas.draw_bernoulli(0.2):  # vacuoles
        intensity *= 1 - 0.7 * apply_ramp(canvas.sample_spots(canvas.draw_uniform(0.1, 0.22), 0.05), 0.3, 0.7)
    nuclear_contrast = canvas.draw_choice(
        {canvas.draw_uniform(-0.92, -0.3): 5, canvas.draw_log_uniform(0.2, 2): 2.5, 0.0: 2}
    )
    intensity *= 1 + nuclear_contrast * cells.nucleus
    if nuclear_contrast >= 0 and canvas.draw_bernoulli(0.4):
        intensity *= 1 + canvas.draw_uniform(-0.5, 1) * _render_nucleoli(canvas, cells)
    if not is_borderless:
        intensity *= 1 - canvas.draw_uniform(0.05, 0.6) * cells.render_boundary(canvas.draw_uniform(0.03, 0.08))
    return intensity * cells.sample_object_gains(
        canvas.draw_uniform(0.03, 0.3) if is_borderless else canvas.draw_uniform(0.1, 0.65)
    )


def render_confluent_cytoplasm(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render a cytoplasmic marker whose texture is continuous across cells, so that mainly nuclei separate them."""
    intensity = (
        canvas.apply_blur(cells.sample_object_gains(canvas.draw_uniform(0.03, 0.4)), canvas.draw_log_uniform(0.03, 0.2))
        * cells.inside
    )
    intensity *= canvas.sample_gains(canvas.draw_log_uniform(0.12, 0.6), canvas.draw_uniform(0.04, 0.55))
    intensity *= np.exp(canvas.draw_uniform(0.05, 0.45) * canvas.sample_grain(canvas.draw_log_uniform(1.2, 5)))
    if canvas.draw_bernoulli(0.5):  # perinuclear filaments, such as keratin
        perinuclear = canvas.apply_blur(cells.nucleus, canvas.draw_uniform(0.07, 0.18)) * np.exp(
            0.5 * cells.sample_grain(0.7)
        )
        intensity *= canvas.draw_uniform(0.3, 0.8) + canvas.draw_uniform(0.8, 2) * perinuclear
    if canvas.draw_bernoulli(0.5):  # some segments of the boundaries are brighter or darker
        visibility = apply_ramp(canvas.sample_grain(canvas.draw_uniform(0.4, 1.2)), -0.5, 1.2)
        intensity *= (
            1 + canvas.draw_uniform(-0.6, 1.2) * cells.render_boundary(canvas.draw_uniform(0.05, 0.13)) * visibility
        )
    nuclear_contrast = canvas.draw_uniform(-0.95, -0.4)
    if canvas.draw_bernoulli(0.17):  # a reporter that translocates into the nucleus
        nuclear_contrast = canvas.draw_uniform(-0.3 if with_nuclei else 0.9, 1.5)
    contrasts = np.maximum(
        nuclear_contrast * canvas.draw_factors(cells.object_count, canvas.draw_uniform(0.05, 0.35)), -0.97
    )
    intensity *= 1 + cells.fill_objects(contrasts) * canvas.apply_blur(
        cells.nucleus, canvas.draw_log_uniform(0.02, 0.07)
    )
    return canvas.apply_blur(intensity, canvas.draw_log_uniform(0.015, 0.06))


def render_thick_colony(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render cortical actin in widefield, where thick colonies are bright, blurred and surrounded by haze."""
    cortex = cells.render_boundary(canvas.draw_uniform(0.07, 0.18)) * canvas.sample_gains(
        canvas.draw_uniform(0.25, 0.7), canvas.draw_uniform(0.4, 0.8)
    )
    intensity = canvas.draw_uniform(0.05 if with_nuclei else 0.4, 0.9) * cortex + canvas.draw_uniform(0.4, 0.9)
    intensity *= 1 - canvas.draw_uniform(0, 0.5) * cells.nucleus
    intensity *= canvas.apply_blur(
        cells.sample_object_gains(canvas.draw_uniform(0.1, 0.4)), canvas.draw_uniform(0.03, 0.12)
    )
    intensity *= canvas.sample_gains(canvas.draw_uniform(0.2, 0.5), canvas.draw_uniform(0.1, 0.4))
    thickness = canvas.apply_blur(cells.inside, canvas.draw_uniform(0.5, 1.1)) ** 2
    thickness *= np.exp(canvas.draw_uniform(0.1, 0.6) * canvas.sample_grain(canvas.draw_uniform(2, 5)))
    intensity = canvas.apply_blur(
        intensity * (canvas.draw_log_uniform(0.08, 0.6) + thickness), canvas.draw_uniform(0.02, 0.07)
    )
    haze = canvas.apply_blur(intensity, canvas.draw_uniform(0.3, 0.6))
    haze += canvas.draw_uniform(0, 1.5) * canvas.apply_blur(haze, canvas.draw_uniform(0.8, 2))
    haze_gain = canvas.draw_uniform(0.2, 1.8 if with_nuclei else 0.7)
    return canvas.draw_uniform(2, 4) / (1 + haze_gain) * (intensity + haze_gain * haze)


def add_adjacent_plane(canvas: SceneCanvas, intensity: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Add unlabelled, defocused cells from another plane of a thick specimen to `intensity` (H x W).

    They are a rotated copy of `intensity`, restricted to the neighbourhood of the H x W `foreground` mask.
    """
    defocused = canvas.apply_blur(intensity[::-1, ::-1], canvas.draw_log_uniform(0.05, 0.18))
    visibility = apply_ramp(canvas.sample_grain(canvas.draw_uniform(1, 3)), -1.5, 1) * canvas.apply_blur(
        foreground, 0.3
    )
    return intensity + canvas.draw_uniform(0.25, 0.8) * defocused * visibility


def add_bright_clusters(canvas: SceneCanvas, cells: ObjectMaps, intensity: np.ndarray) -> np.ndarray:
    """Multiply `intensity` (H x W) of some clusters of cells by 2 to 7, and raise their interior signal."""
    is_bright = cells.select_clustered(
        canvas.draw_log_uniform(0.08, 0.4), canvas.draw_log_uniform(1.5, 5), canvas.draw_uniform(0.1, 0.5)
    )
    gains = is_bright * canvas.draw_log_uniform(1, 6) * canvas.draw_factors(cells.object_count, 0.25)
    interior = (
        canvas.draw_uniform(0, 0.7)
        * (1 - canvas.draw_uniform(0.3, 0.9) * cells.nucleus)
        * canvas.sample_gains(0.25, 0.3)
    )
    return intensity + canvas.apply_blur(cells.fill_objects(gains), canvas.draw_log_uniform(0.03, 0.2)) * (
        intensity + interior * cells.inside
    )


def render_membrane_stain(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render a non-uniform membrane marker with some cytoplasmic signal."""
    ring = cells.render_boundary(canvas.draw_log_uniform(0.04, 0.16)) * cells.inside
    membrane_gain = canvas.sample_gains(
        canvas.draw_log_uniform(0.25, 0.9), canvas.draw_uniform(0.15, 0.8 if with_nuclei else 0.55)
    )
    if canvas.draw_bernoulli(0.45):  # the marker is absent from parts of the membranes
        membrane_gain *= apply_ramp(
            canvas.sample_grain(canvas.draw_uniform(0.35, 0.9)),
            canvas.draw_uniform(-2, -0.9),
            canvas.draw_uniform(0.2, 1),
        )
    interior = (
        canvas.draw_log_uniform(0.04, 0.7)
        * cells.sample_object_gains(0.4)
        * (1 - canvas.draw_uniform(0.5, 1) * cells.nucleus)
    )
    intensity = ring * membrane_gain + interior * canvas.sample_gains(
        canvas.draw_log_uniform(0.1, 0.4), canvas.draw_uniform(0.1, 0.65)
    )
    if canvas.draw_bernoulli(0.25):
        intensity += canvas.draw_uniform(0.2, 1) * _render_granules(canvas, cells)
    if canvas.draw_bernoulli(0.35):  # the plane cuts some membranes obliquely
        intensity += (
            canvas.draw_uniform(0.2, 0.7)
            * (1 - cells.depth)
            * cells.inside
            * apply_ramp(cells.sample_grain(0.8), -0.3, 1.5)
            * membrane_gain
        )
    if canvas.draw_bernoulli(0.35):  # membranes that lie in the focal plane cover some cells with fibrous signal
        fibres = np.exp(
            canvas.draw_uniform(0.2, 0.5)
            * cells.sample_grain(canvas.draw_uniform(0.06, 0.13), canvas.draw_uniform(1.5, 5))
        )
        coverage = apply_ramp(
            canvas.sample_grain(canvas.draw_uniform(0.8, 2.5)) + canvas.draw_uniform(-0.6, 0.6) - cells.depth, -0.8, 0.8
        )
        intensity += canvas.draw_uniform(0.2, 0.7) * fibres * coverage * cells.inside
    if canvas.draw_bernoulli(0.35):  # low counts, as in mass cytometry
        intensity *= np.exp(canvas.draw_uniform(0.3, 0.7) * canvas.sample_grain(canvas.draw_uniform(0.07, 0.14)))
    if not with_nuclei and canvas.draw_bernoulli(0.12):
        intensity += canvas.draw_uniform(0.2, 1) * cells.nucleus
    intensity *= cells.sample_object_gains(canvas.draw_uniform(0.1, 0.75 if with_nuclei else 0.5))
    return canvas.apply_blur(intensity, canvas.draw_log_uniform(0.015, 0.065))


def render_wall_stain(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render junctions or walls that adjacent cells share, with a weak signal from the cell interior."""
    width = canvas.draw_log_uniform(0.025, 0.11) / max(canvas.zoom, 1) ** canvas.draw_uniform(0, 0.6)
    wall = cells.render_boundary(width)
    if canvas.draw_bernoulli(0.15):  # two walls with a lamella between them
        wall = 1.6 * (
            cells.render_boundary(width + 0.05) - canvas.draw_uniform(0.5, 0.9) * cells.render_boundary(width * 0.6)
        )
    if canvas.draw_bernoulli(0.4):  # thicker where three cells meet
        wall *= 0.4 + 1.5 * canvas.apply_blur(wall, 2 * width)
    intensity = wall * canvas.sample_gains(canvas.draw_log_uniform(0.2, 1.5), canvas.draw_uniform(0.08, 0.5))
    contents = canvas.draw_log_uniform(0.02, 0.45) * cells.sample_object_gains(canvas.draw_uniform(0.1, 0.7))
    intensity += contents * canvas.sample_gains(canvas.draw_log_uniform(0.1, 0.6), canvas.draw_uniform(0.1, 0.5))
    if canvas.draw_bernoulli(0.3):  # walls that run obliquely through the plane
        intensity += (
            canvas.draw_uniform(0.1, 0.4)
            * cells.render_boundary(0.22)
            * apply_ramp(cells.sample_grain(1), 0, 1.5)
            * cells.inside
        )
    if canvas.draw_bernoulli(0.3):
        intensity += (
            canvas.draw_uniform(0.1, 0.8)
            * canvas.sample_spots(canvas.draw_uniform(0.07, 0.2), canvas.draw_log_uniform(0.01, 0.15))
            * cells.inside
        )
    if canvas.draw_bernoulli(0.3):
        intensity += canvas.draw_uniform(0.1, 0.7) * cells.nucleus * cells.sample_object_gains(0.3) * (not with_nuclei)
    return intensity


def render_dye(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render an absorbing whole-cell stain with dense nuclei, and bright or dark cell boundaries."""
    density = _render_height(canvas, cells, canvas.draw_uniform(0.5, 1)) * cells.sample_object_gains(
        canvas.draw_uniform(0.05, 0.35)
    )
    density = (density + canvas.draw_uniform(-0.3, 2) * cells.nucleus) * canvas.sample_gains(
        0.2, canvas.draw_uniform(0.05, 0.25)
    )
    boundary = cells.render_boundary(canvas.draw_uniform(0.03, 0.08))
    if canvas.draw_bernoulli(0.5):
        return density * (1 - canvas.draw_uniform(0.4, 1) * boundary)
    return 0.6 * density + canvas.draw_uniform(0.4, 1.5) * boundary * canvas.sample_gains(0.5, 0.25)


def render_dry_mass(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render the smooth dry mass density that quantitative phase imaging measures."""
    mass = _render_height(canvas, cells, canvas.draw_log_uniform(0.03, 0.35)) * cells.sample_object_gains(
        canvas.draw_uniform(0.1, 0.45)
    )
    mass *= (1 + canvas.draw_uniform(-0.2, 0.4) * cells.nucleus) * canvas.sample_gains(
        0.25, canvas.draw_uniform(0.03, 0.14)
    )
    mass += canvas.draw_uniform(0, 0.4) * _render_nucleoli(canvas, cells) + canvas.draw_uniform(
        0, 0.35
    ) * _render_granules(canvas, cells)
    return mass + canvas.draw_uniform(0, 0.15) * cells.render_boundary(0.08) * cells.inside * apply_ramp(
        canvas.sample_grain(0.5), 0, 1
    )


def render_optical_path(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render the optical path length of unstained cells, with organelles and membrane ruffles."""
    is_rounded = cells.layout.is_rounded
    path = _render_height(canvas, cells, canvas.draw_log_uniform(0.12, 0.75)) * cells.sample_object_gains(
        canvas.draw_uniform(0.08, 0.35)
    )
    detail = canvas.draw_log_uniform(0.4, 1.6)
    path *= 1 + canvas.draw_uniform(-0.35, 0.2) * cells.nucleus
    path *= 1 - canvas.draw_uniform(0, 0.6) * cells.render_boundary(0.05)
    path += (
        detail
        * canvas.draw_uniform(0.02, 0.1)
        * cells.sample_grain(canvas.draw_uniform(0.07, 0.16), canvas.draw_log_uniform(1, 3))
        * cells.dome
    )
    path += detail * canvas.draw_uniform(0.1, 0.6) * _render_granules(canvas, cells)
    path += detail * canvas.draw_uniform(0.1, 0.6) * _render_nucleoli(canvas, cells)
    path += (
        canvas.draw_uniform(0, 0.45)
        * cells.render_boundary(0.08)
        * cells.inside
        * apply_ramp(canvas.sample_grain(0.45), 0, 1.5)
    )
    if canvas.draw_bernoulli(0.25):  # vacuoles
        path *= 1 - 0.6 * apply_ramp(canvas.sample_spots(canvas.draw_uniform(0.08, 0.16), 0.03), 0.3, 0.8) * (
            1 - cells.nucleus
        )
    height_gain, blebs = canvas.draw_uniform(0, 2.5), canvas.draw_log_uniform(0.03, 0.35)
    if is_rounded.any():
        blebs = blebs * cells.sample_object_gains(0.5) * canvas.sample_grain(canvas.draw_uniform(0.08, 0.18))
        path += cells.fill_objects(is_rounded) * cells.dome * (height_gain * cells.sample_object_gains(0.35) + blebs)
    return path


def render_phase_path(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render the effective path length for phase contrast, in which steep slopes count as negative.

    Such slopes refract light past the phase ring, so rounded cells and parts of the other cells' edges are bright.
    """
    path = render_optical_path(canvas, cells, with_nuclei)
    path -= canvas.draw_uniform(0, 0.7) * canvas.apply_blur(path, canvas.draw_uniform(0.08, 0.2)) * cells.inside
    if canvas.draw_bernoulli(0.6):
        slope_weight = apply_ramp(canvas.sample_grain(canvas.draw_uniform(0.5, 1.2)), -1, 1.5)
        path -= canvas.draw_uniform(0.1, 0.7) * cells.render_boundary(canvas.draw_uniform(0.04, 0.09)) * slope_weight
    brightness, centre_attenuation, detail_gain = (
        canvas.draw_uniform(0.6, 1.8),
        canvas.draw_uniform(0.2, 1.3),
        canvas.draw_uniform(0.3, 0.7),
    )
    if canvas.draw_bernoulli(0.8) and cells.layout.is_rounded.any():
        is_rounded = cells.fill_objects(cells.layout.is_rounded)
        detail = path - canvas.apply_blur(path, 0.06)
        path += is_rounded * (2 * detail_gain * detail - path)
        path -= brightness * canvas.apply_blur(
            is_rounded * (1 - centre_attenuation * cells.dome * cells.depth) * cells.sample_object_gains(0.25), 0.04
        )
        if canvas.draw_bernoulli(0.5):  # the halo extends over adjacent cells
            path -= (
                canvas.draw_uniform(0.3, 1.2)
                * brightness
                * canvas.apply_blur(is_rounded, canvas.draw_uniform(0.08, 0.2))
                * (1 - is_rounded)
            )
    return path


def render_flat_phase(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render the phase of well-spread cells, whose lamellae differ from the medium only by a faint edge and texture."""
    cell_body = apply_ramp(canvas.apply_blur(cells.nucleus, canvas.draw_uniform(0.12, 0.25)), 0.02, 0.6) * cells.dome
    lamella = (
        canvas.draw_log_uniform(0.05, 0.3)
        * cells.sample_object_gains(0.4)
        * apply_ramp(canvas.sample_grain(0.9), -2.2, 0.8)
    )
    thickness = canvas.draw_uniform(0.15, 0.7) * cell_body * (1 - canvas.draw_uniform(0.2, 0.9) * cells.nucleus)
    fibres = cells.sample_grain(canvas.draw_uniform(0.05, 0.1), canvas.draw_log_uniform(1, 6))
    path = lamella + thickness + canvas.draw_uniform(0.03, 0.2) * fibres * (lamella + thickness)
    organelles = canvas.sample_spots(
        canvas.draw_uniform(0.04, 0.09), canvas.draw_log_uniform(0.08, 0.4), canvas.draw_choice({1: 2, 2: 1})
    )
    path += canvas.draw_uniform(0.15, 0.8) * organelles * cell_body * (1 - cells.nucleus)
    path += canvas.draw_uniform(0.2, 0.8) * _render_nucleoli(canvas, cells)
    # Ruffles and retracted edges are dense, and the latter have a bright line beside them.
    edge_state = canvas.sample_grain(canvas.draw_uniform(0.5, 1.1))
    path += (
        canvas.draw_uniform(0.1, 0.8)
        * cells.render_boundary(canvas.draw_uniform(0.04, 0.09))
        * cells.inside
        * apply_ramp(edge_state, -0.4, 1.6)
    )
    halo = (
        cells.render_boundary(canvas.draw_uniform(0.05, 0.1)) * (1 - cells.inside) * apply_ramp(edge_state, -0.2, 1.8)
    )
    is_narrow = apply_ramp(canvas.apply_blur(cells.inside, 0.12), 0.7, 0.3) * cells.inside
    path += canvas.draw_uniform(0, 0.5) * is_narrow - canvas.draw_uniform(0.05, 0.6) * halo
    path *= 1 + (cells.sample_object_gains(canvas.draw_uniform(0.15, 0.5)) - 1) * cells.inside
    if cells.layout.is_rounded.any():  # mitotic cells are bright rings, often on a residual lamella
        radius = canvas.draw_uniform(0, 0.45)
        ring = apply_ramp(cells.depth, radius, radius + 0.15) * (1 - canvas.draw_uniform(0.3, 1.2) * cells.depth**2)
        is_rounded = cells.fill_objects(cells.layout.is_rounded)
        path -= canvas.draw_uniform(0.8, 2.2) * canvas.apply_blur(is_rounded * ring * (1 + 0.15 * fibres), 0.035)
    return path


def render_random_contrast(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render a random signed mixture of the cells' structures, as a proxy for modalities that are not modelled."""
    boundary = cells.render_boundary(canvas.draw_log_uniform(0.03, 0.14)) * canvas.sample_gains(
        0.6, canvas.draw_uniform(0.1, 0.5)
    )
    signal = canvas.draw_choice({-1: 1, 1: 1}) * canvas.draw_uniform(0.3, 1) * boundary
    signal += (
        canvas.draw_uniform(-1, 1)
        * approximate_power(cells.depth, canvas.draw_uniform(0.5, 1.5))
        * cells.sample_object_gains(0.3)
    )
    signal += canvas.draw_uniform(-0.5, 0.5) * cells.sample_object_gains(canvas.draw_uniform(0.1, 0.6))
    signal += canvas.draw_uniform(-0.8, 0.8) * cells.nucleus + canvas.draw_uniform(-0.8, 0.8) * _render_granules(
        canvas, cells
    )
    texture = cells.sample_grain(canvas.draw_log_uniform(0.06, 0.3), canvas.draw_log_uniform(1, 5))
    return signal + canvas.draw_log_uniform(0.02, 0.25) * texture * cells.inside


def _render_microbe_height(canvas: SceneCanvas, cells: ObjectMaps) -> np.ndarray:
    """Render the height of microbes. It may reach 0 inside the label, and barely decreases between sister cells."""
    depth = cells.depth
    if cells.layout.parent_labels is not None and canvas.draw_bernoulli(0.7):
        parent_layout = replace(
            cells.layout, labels=apply_lookup_table(cells.layout.parent_labels.astype(np.int32), cells.layout.labels)
        )
        depth = depth + canvas.draw_uniform(0.2, 0.85) * (ObjectMaps(canvas, parent_layout).depth - depth)
    depth = apply_ramp(depth, max(canvas.draw_uniform(-0.15, 0.13), 0), 1)
    return approximate_power(np.sqrt(depth * (2 - depth)), canvas.draw_uniform(0.6, 1.8))


def render_microbe_path(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render the optical path length of yeast or bacteria: smooth, with a vacuole or a few inclusions."""
    path = _render_microbe_height(canvas, cells) * cells.sample_object_gains(canvas.draw_uniform(0.03, 0.15))
    path *= canvas.sample_gains(0.3, canvas.draw_log_uniform(0.01, 0.08)) * (
        1 - canvas.draw_uniform(0, 0.3) * cells.nucleus
    )
    if canvas.draw_bernoulli(0.4):
        path += (
            canvas.draw_uniform(-0.3, 0.4)
            * canvas.sample_spots(canvas.draw_uniform(0.08, 0.2), canvas.draw_log_uniform(0.02, 0.2))
            * cells.depth
        )
    return canvas.apply_blur(path, canvas.draw_uniform(0.015, 0.05))


def render_microbe_stain(canvas: SceneCanvas, cells: ObjectMaps, with_nuclei: bool) -> np.ndarray:
    """Render fluorescent yeast or bacteria, either uniform or with nucleoids and foci."""
    intensity = _render_microbe_height(canvas, cells) * canvas.sample_gains(0.35, canvas.draw_log_uniform(0.02, 0.25))
    intensity *= 1 + canvas.draw_uniform(-0.7, 0.6) * cells.nucleus
    if canvas.draw_bernoulli(0.2):
        intensity += canvas.draw_uniform(0.5, 2) * canvas.sample_spots(0.14, 0.05) * cells.depth
    return canvas.apply_blur(
        intensity * cells.sample_object_gains(canvas.draw_log_uniform(0.06, 0.5)), canvas.draw_uniform(0.015, 0.055)
    )


def render_nuclear_stain(canvas: SceneCanvas, cells: ObjectMaps, nucleus_gains: np.ndarray) -> np.ndarray:
    """Render the nuclear channel. `nucleus_gains` (N) scales the intensity of each cell's nucleus."""
    intensity = cells.nucleus * canvas.sample_gains(canvas.draw_log_uniform(0.1, 0.35), canvas.draw_uniform(0.03, 0.45))
    if canvas.draw_bernoulli(0.5):
        intensity *= 1 + canvas.draw_uniform(-0.6, 1) * _render_nucleoli(canvas, cells)
    if canvas.draw_bernoulli(0.3):  # vesicular nuclei have peripheral chromatin and a pale centre
        centre = apply_ramp(canvas.apply_blur(cells.nucleus, canvas.draw_uniform(0.05, 0.1)), 0.65, 1)
        intensity *= 1 - centre * cells.fill_objects(
            canvas.draw_uniform(0.3, 0.8) * canvas.rng.random(cells.object_count) ** 0.5
        )
    intensity += canvas.draw_log_uniform(0.005, 0.12) * cells.dome
    intensity *= cells.fill_objects(
        nucleus_gains * canvas.draw_factors(cells.object_count, canvas.draw_uniform(0.1, 0.55))
    )
    if canvas.draw_bernoulli(0.4):  # a thick specimen in widefield
        haze = canvas.apply_blur(intensity, canvas.draw_log_uniform(0.2, 0.8))
        intensity = canvas.apply_blur(intensity, canvas.draw_uniform(0.03, 0.11)) + canvas.draw_uniform(0.2, 2) * haze
    return intensity
