"""Simulated nuclei: their arrangement, chromatin and fluorescence, and brightfield sections with H&E or DAB stains."""

import math
from enum import IntEnum

import cv2
import numpy as np

from cpn.data.simulation import layouts, optics
from cpn.data.simulation.anatomy import ObjectMaps
from cpn.data.simulation.canvas import SceneCanvas, apply_ramp, approximate_power
from cpn.data.simulation.layouts import (
    ObjectLayout,
    create_bodies,
    relax_bodies,
    reshape_bodies,
    scatter_points,
    translate_bodies,
)
from cpn.data.simulation.shapes import ContourFamily, rasterise_bodies

#: The RGB absorbance of each dye (Ruifrok and Johnston, 2001).
_HAEMATOXYLIN, _EOSIN, _DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
#: Visually estimated absorbances of a blued haematoxylin counterstain, erythrocytes, and melanin or haemosiderin.
_COUNTERSTAIN, _BLOOD, _PIGMENT = np.array([[0.80, 0.58, 0.22], [0.12, 0.85, 0.55], [0.45, 0.62, 0.80]])


class NucleusState(IntEnum):
    """The values of a body's `state` field for nuclei."""

    INTERPHASE = 0
    #: Small and dark, as in a lymphocyte.
    DENSE = 1
    SPINDLE = 2
    MITOTIC = 3


def _create_nuclei(canvas: SceneCanvas, points: np.ndarray) -> np.ndarray:
    """Create oval nuclei at N x 2 `points`, some of them irregular, notched or lobed."""
    aspect = canvas.draw_uniform(1.7, 2.8) if canvas.draw_bernoulli(0.18) else canvas.draw_uniform(1.08, 1.6)
    bodies = create_bodies(
        canvas,
        points,
        canvas.draw_uniform(0.07, 0.26),
        aspect,
        ContourFamily.SMOOTH,
        canvas.draw_bernoulli(aspect - 1.1),
    )
    irregular_fraction = canvas.draw_uniform(0.3, 0.9) if canvas.draw_bernoulli(0.12) else canvas.draw_uniform(0, 0.08)
    draws = canvas.rng.random(len(bodies))
    bodies["family"][draws < canvas.draw_uniform(0.2, 1.3)] = ContourFamily.UNEVEN
    bodies["family"][draws < irregular_fraction] = canvas.draw_choice(
        {ContourFamily.KIDNEY: 2, ContourFamily.BLOB: 2, ContourFamily.RAGGED: 1}
    )
    bodies["family"][draws < irregular_fraction * canvas.draw_uniform(0, 0.8)] = ContourFamily.LOBED
    return bodies


def _add_mitoses(canvas: SceneCanvas, bodies: np.ndarray, fraction: float) -> np.ndarray:
    """Convert `fraction` of the nuclei to prophases, metaphase plates and anaphases. An anaphase is two objects."""
    draws = canvas.rng.random(len(bodies)) / fraction
    if not (draws < 1).any():
        return bodies
    size = canvas.draw_uniform(0.7, 0.95) if fraction < 0.4 else 1.1
    bodies["state"][draws < 1] = NucleusState.MITOTIC
    reshape_bodies(bodies, draws < 0.35, size * 1.1, 1.2, ContourFamily.RAGGED)
    reshape_bodies(bodies, (draws >= 0.35) & (draws < 0.75), size, canvas.draw_uniform(1.6, 3.5), ContourFamily.RAGGED)
    is_anaphase = (draws >= 0.75) & (draws < 1)
    reshape_bodies(bodies, is_anaphase, size * 0.75, canvas.draw_uniform(1.5, 2.8), ContourFamily.RAGGED)
    pairs = bodies[is_anaphase]
    separation = pairs["semi_minor"] * canvas.rng.uniform(1.5, 3.2, len(pairs))
    halves = [translate_bodies(pairs, side * separation, pairs["angle"] + np.pi / 2) for side in (-1, 1)]
    for side, half in zip((1, -1), halves, strict=True):
        half["bend"] = side * 0.25 / half["semi_major"]
    return np.concatenate([bodies[~is_anaphase], *halves])


def _rasterise_nuclei(canvas: SceneCanvas, bodies: np.ndarray, spacing_factor: float) -> ObjectLayout:
    relax_bodies(bodies, 8, spacing_factor)
    return layouts.create_layout(
        bodies, rasterise_bodies(canvas, bodies, 1.0, canvas.draw_uniform(-0.01, 0.02), 0.3), True
    )


def generate_sparse_nuclei(canvas: SceneCanvas) -> ObjectLayout:
    """Generate nuclei that are separated by cytoplasm, although some touch."""
    bodies = _create_nuclei(canvas, layouts.sample_positions(canvas, canvas.draw_uniform(0.35, 0.65)))
    return _rasterise_nuclei(
        canvas, _add_mitoses(canvas, bodies, canvas.draw_log_uniform(0.01, 0.2)), canvas.draw_uniform(0.9, 1.35)
    )


def generate_dense_nuclei(canvas: SceneCanvas) -> ObjectLayout:
    """Generate densely packed nuclei, as in an embryo, a lymph node or a tumour."""
    points = scatter_points(canvas, canvas.draw_uniform(0.55, 0.95))
    if canvas.draw_bernoulli(0.55):
        points = layouts.select_patches(canvas, points, canvas.draw_uniform(-1.2, 0.3))
    bodies = _add_mitoses(
        canvas, _create_nuclei(canvas.scale_diameter(1.02), points), canvas.draw_log_uniform(0.003, 0.06)
    )
    return _rasterise_nuclei(canvas, bodies, canvas.draw_uniform(0.85, 1.1))


def generate_mitotic_nuclei(canvas: SceneCanvas) -> ObjectLayout:
    """Generate synchronously dividing nuclei, as in a Drosophila embryo or after mitotic arrest."""
    bodies = _create_nuclei(canvas, scatter_points(canvas, canvas.draw_log_uniform(0.07, 0.35)))
    return _rasterise_nuclei(canvas, _add_mitoses(canvas, bodies, canvas.draw_uniform(0.4, 1)), 1.4)


def _create_stroma(canvas: SceneCanvas, coverage: float) -> np.ndarray:
    """Create spindle-shaped nuclei that are aligned with the fibres, mixed with lymphocytes."""
    points, aspect = scatter_points(canvas, coverage, 0.6), canvas.draw_uniform(2, 5.5)
    bodies = create_bodies(
        canvas, points, 0.22, aspect, canvas.draw_choice({ContourFamily.UNEVEN: 2, ContourFamily.BLOB: 1}), True
    )
    bodies["state"], bodies["bend"] = (
        NucleusState.SPINDLE,
        canvas.rng.normal(0, 0.12, len(bodies)) / bodies["semi_major"],
    )
    lymphocytes = canvas.rng.random(len(bodies)) < canvas.draw_uniform(-0.1, 0.6)
    reshape_bodies(bodies, lymphocytes, 0.85, 1.12, ContourFamily.SMOOTH)
    bodies["state"][lymphocytes], bodies["bend"][lymphocytes] = NucleusState.DENSE, 0
    return bodies


def generate_stroma(canvas: SceneCanvas) -> ObjectLayout:
    """Generate the nuclei of connective tissue or muscle."""
    return _rasterise_nuclei(
        canvas, _create_stroma(canvas.scale_diameter(1.03), canvas.draw_log_uniform(0.1, 0.45)), 1.1
    )


def generate_nests(canvas: SceneCanvas) -> ObjectLayout:
    """Generate nests of large nuclei in a stroma with smaller ones."""
    tumour_nuclei = _create_nuclei(
        canvas.scale_diameter(1.1), scatter_points(canvas.scale_diameter(1.1), canvas.draw_uniform(0.3, 0.7))
    )
    stromal_nuclei = _create_stroma(canvas.scale_diameter(0.8), canvas.draw_uniform(0.08, 0.3))
    bodies = np.concatenate([_add_mitoses(canvas, tumour_nuclei, 0.03), stromal_nuclei])
    field = layouts.sample_smooth_field(canvas, np.column_stack([bodies["x"], bodies["y"]]), canvas.draw_uniform(3, 7))
    is_stromal = np.arange(len(bodies)) >= len(bodies) - len(stromal_nuclei)
    return _rasterise_nuclei(canvas, bodies[np.where(is_stromal, field < -0.3, field > -0.1)], 1.05)


def generate_glands(canvas: SceneCanvas) -> ObjectLayout:
    """Generate rings of radially oriented nuclei around lumina, with stroma between the rings."""
    radius, aspect = canvas.diameter * canvas.draw_uniform(1.3, 3.2), canvas.draw_uniform(1.2, 2.8)
    gland = canvas.scale_diameter(2 * radius / canvas.diameter + 1.8)
    centres = scatter_points(gland, 0.7, 0.1)
    count = round(2 * math.pi * radius * math.sqrt(aspect) / canvas.diameter / canvas.draw_uniform(0.95, 1.4))
    angles = (np.arange(count) + canvas.rng.normal(0, 0.2, (len(centres), count))).ravel() * 2 * np.pi / count
    radii = radius + canvas.rng.normal(0, canvas.draw_uniform(0.05, 0.35) * canvas.diameter, len(angles))
    points = np.repeat(centres, count, 0) + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    is_near = (
        np.abs(points - np.array(canvas.size[::-1]) / 2) < np.array(canvas.size[::-1]) / 2 + canvas.diameter
    ).all(1)
    epithelial_nuclei = create_bodies(canvas.scale_diameter(1.04), points[is_near], 0.12, aspect, ContourFamily.UNEVEN)
    epithelial_nuclei["angle"] = angles[is_near] + canvas.rng.normal(0, 0.15, len(epithelial_nuclei))
    stromal_nuclei = _create_stroma(canvas.scale_diameter(0.85), 0.2)
    distances = np.hypot(stromal_nuclei["x"][:, None] - centres[:, 0], stromal_nuclei["y"][:, None] - centres[:, 1])
    return _rasterise_nuclei(
        canvas, np.concatenate([epithelial_nuclei, stromal_nuclei[(distances > radius + canvas.diameter).all(1)]]), 0.95
    )


def add_chromosomes(canvas: SceneCanvas, nuclei: ObjectMaps, chromatin: np.ndarray) -> np.ndarray:
    """Replace the H x W `chromatin` of mitotic nuclei by condensed chromosomes."""
    mitotic = nuclei.layout.bodies["state"] == NucleusState.MITOTIC
    if not mitotic.any():
        return chromatin
    angles = nuclei.layout.bodies["angle"] + np.pi / 2
    threads = canvas.sample_oriented_grain(
        nuclei.layout.labels, angles, canvas.draw_uniform(0.1, 0.2), canvas.draw_uniform(1, 2.5)
    )
    condensation = apply_ramp(threads + canvas.draw_uniform(0.3, 2.5) * nuclei.depth, -0.7, 0.9)
    return chromatin + nuclei.fill_objects(mitotic) * (
        canvas.draw_uniform(1.2, 2.2) * (0.2 + 0.8 * condensation) - chromatin
    )


def _render_stain(canvas: SceneCanvas, nuclei: ObjectMaps) -> np.ndarray:
    """Render the H x W fluorescence of one layer of nuclei."""
    intensity = nuclei.inside + canvas.draw_uniform(0, 1) * (
        approximate_power(nuclei.dome, canvas.draw_uniform(0.7, 1.6)) - nuclei.inside
    )
    intensity *= np.exp(canvas.draw_log_uniform(0.03, 0.35) * nuclei.sample_grain(canvas.draw_log_uniform(0.08, 0.3)))
    pattern = canvas.draw_choice({"even": 2, "nucleoli": 2.5, "chromocentres": 2.5, "punctate": 2, "rim": 1.2})
    if pattern == "nucleoli":
        holes = apply_ramp(
            canvas.sample_spots(canvas.draw_uniform(0.18, 0.4), canvas.draw_log_uniform(0.07, 0.3)), 0.3, 0.8
        )
        intensity *= 1 - canvas.draw_uniform(0.4, 0.9) * holes * apply_ramp(nuclei.depth, 0.15, 0.45)
    elif pattern == "chromocentres":
        foci = canvas.sample_spots(canvas.draw_uniform(0.1, 0.24), canvas.draw_log_uniform(0.05, 0.3))
        intensity *= 0.7 + canvas.draw_log_uniform(0.5, 2.5) * foci * nuclei.sample_object_gains(0.3)
    elif pattern == "punctate":
        foci = canvas.sample_spots(canvas.draw_uniform(0.07, 0.16), canvas.draw_log_uniform(0.05, 0.4))
        intensity *= canvas.draw_uniform(0.2, 0.55) + canvas.draw_uniform(1, 3) * foci * nuclei.sample_object_gains(0.5)
    elif pattern == "rim":
        intensity = (
            intensity * canvas.draw_uniform(0.25, 0.8)
            + nuclei.render_boundary(canvas.draw_uniform(0.07, 0.16)) * nuclei.inside
        )
    intensity = canvas.add_fine_texture(add_chromosomes(canvas, nuclei, intensity)) * nuclei.sample_object_gains(
        canvas.draw_uniform(0.08, 0.5)
    )
    return intensity * (1 - canvas.draw_uniform(0, 0.5) * nuclei.render_boundary(0.05))


def render_fluorescence(canvas: SceneCanvas, layers: list[ObjectLayout]) -> np.ndarray:
    """Render the H x W image of stained nuclei over a background of cytoplasm, yolk or defocused nuclei."""
    style_seed = canvas.draw_uniform()
    intensity = canvas.create_zeros()
    for layout in layers:
        intensity += _render_stain(canvas.reseed_style(style_seed), ObjectMaps(canvas, layout))
    background_weight = 1 - 0.7 * (layers[0].labels > 0).astype(np.float32)
    if canvas.draw_bernoulli(0.3):  # the specimen is not flat
        intensity += apply_ramp(canvas.sample_grain(2), 0, 1.2) * (
            canvas.apply_blur(intensity, canvas.draw_uniform(0.04, 0.09)) - intensity
        )
    if canvas.draw_bernoulli(0.3) and layers[0].labels.any():
        defocused_bodies = create_bodies(
            canvas, scatter_points(canvas, canvas.draw_log_uniform(0.1, 0.7), 0.5), 0.2, 1.3, ContourFamily.SMOOTH
        )
        defocused_nuclei = ObjectMaps(
            canvas,
            ObjectLayout(
                defocused_bodies, rasterise_bodies(canvas, defocused_bodies), np.ones(len(defocused_bodies), bool)
            ),
        ).sample_object_gains(0.4)
        intensity += (
            canvas.draw_uniform(0.08, 0.35)
            * canvas.apply_blur(defocused_nuclei, canvas.draw_uniform(0.14, 0.3))
            * background_weight
        )
    background = canvas.draw_choice({"none": 4.5, "cells": 3, "tissue": 1.5, "granules": 1.5})
    if background == "cells":
        bodies = rasterise_bodies(
            canvas, layers[0].bodies, canvas.draw_uniform(1.4, 2.3), canvas.draw_uniform(0.03, 0.12), 0.8
        )
        cytoplasm = canvas.draw_factors(len(layers[0].bodies) + 1, 0.35).take(bodies) * (bodies > 0)
        cytoplasm = canvas.apply_blur(cytoplasm, canvas.draw_uniform(0.03, 0.15)) * canvas.sample_gains(
            0.25, canvas.draw_uniform(0.05, 0.35)
        )
        intensity += canvas.draw_uniform(0.06, 0.38) * cytoplasm * background_weight
    elif background == "tissue":
        fibres = canvas.sample_grain(
            canvas.draw_log_uniform(0.12, 0.5), canvas.draw_log_uniform(1, 8)
        ) + canvas.sample_grain(2)
        intensity += canvas.draw_uniform(0.1, 0.45) * apply_ramp(fibres, -2, 2) * background_weight
    elif background == "granules":
        intensity += (
            canvas.draw_uniform(0.06, 0.25)
            * canvas.sample_gains(canvas.draw_uniform(0.15, 0.4), canvas.draw_uniform(0.4, 0.7))
            * background_weight
        )
    return optics.record_emission(canvas, intensity + optics.render_debris(canvas), canvas.draw_log_uniform(0.02, 0.45))


def _render_chromatin(canvas: SceneCanvas, nuclei: ObjectMaps) -> np.ndarray:
    """Render H x W densities near 1 of compact, granular and vesicular nuclei, the last with a rim and a nucleolus."""
    states, rng = nuclei.layout.bodies["state"], canvas.rng
    compact = (states == NucleusState.DENSE) | nuclei.select_random(canvas.draw_uniform(-0.1, 0.2))
    clearing = (canvas.draw_uniform(-0.3, 0.75) + rng.normal(0, 0.18, nuclei.object_count)).clip(0, 0.8) * ~compact
    clearing[states == NucleusState.SPINDLE] *= 0.5
    rim = canvas.draw_uniform(0.03, 0.12) * canvas.diameter
    interior = apply_ramp(nuclei.distance, 0.5 * rim, 1.5 * rim + 0.5)
    density = 1 - nuclei.fill_objects(clearing) * interior
    density *= np.exp(canvas.draw_log_uniform(0.06, 0.38) * nuclei.sample_grain(canvas.draw_log_uniform(0.08, 0.22)))
    density *= 1 + canvas.draw_uniform(0, 0.2) * canvas.sample_grain(0.5)
    if canvas.draw_bernoulli(0.65):
        nucleoli = apply_ramp(
            canvas.sample_spots(canvas.draw_uniform(0.12, 0.28), canvas.draw_log_uniform(0.03, 0.15)), 0.3, 0.8
        )
        density += canvas.draw_uniform(0.3, 1.2) * nucleoli * interior
    strength = canvas.draw_factors(nuclei.object_count, canvas.draw_uniform(0.1, 0.42)) * np.where(
        compact, canvas.draw_uniform(1.2, 2), 1
    )
    density = add_chromosomes(canvas, nuclei, density) * nuclei.fill_objects(strength)
    density *= 1 - canvas.draw_uniform(-0.15, 0.45) * nuclei.render_boundary(0.05)
    if canvas.draw_bernoulli(0.5):  # an irregular, interrupted contour
        density *= 1 - canvas.draw_uniform(0.4, 0.9) * nuclei.render_boundary(0.13) * apply_ramp(
            canvas.sample_grain(canvas.draw_uniform(0.15, 0.5)), -0.3, 1
        )
    if canvas.draw_bernoulli(0.5):  # tangentially cut nuclei are blurred on one side
        density += apply_ramp(canvas.sample_grain(1), 0, 1.5) * (
            0.85 * canvas.apply_blur(density, canvas.draw_uniform(0.04, 0.1)) - density
        )
    return canvas.apply_blur(density, canvas.draw_log_uniform(0.015, 0.05))


def _generate_cytoplasm(canvas: SceneCanvas, layout: ObjectLayout) -> ObjectMaps:
    """Generate the cells around the nuclei of `layout`. Stromal cells have almost no cytoplasm."""
    bodies = layout.bodies.copy()
    lacks_cytoplasm = (bodies["state"] == NucleusState.SPINDLE) | (bodies["state"] == NucleusState.DENSE)
    margin = canvas.diameter * canvas.draw_uniform(0.2, 0.7) * np.where(lacks_cytoplasm, 0.15, 1)
    bodies["semi_major"] += margin
    bodies["semi_minor"] += margin
    bodies["family"] = ContourFamily.UNEVEN
    return ObjectMaps(canvas, ObjectLayout(bodies, rasterise_bodies(canvas, bodies, 1.0, 0.03, 0.6), layout.is_rounded))


def _render_matrix(canvas: SceneCanvas, layout: ObjectLayout) -> np.ndarray:
    """Render H x W densities near 1 of collagen, aligned with the spindle nuclei, with clefts and gaps."""
    spindles = layout.bodies["angle"][layout.bodies["state"] == NucleusState.SPINDLE]
    angle = float(spindles.mean()) if len(spindles) else canvas.draw_uniform(0, np.pi)
    stretch = canvas.draw_log_uniform(3, 12) if len(spindles) else canvas.draw_log_uniform(1, 5)
    fine = canvas.sample_grain(canvas.draw_log_uniform(0.08, 0.25), stretch, angle + canvas.draw_uniform(-0.2, 0.2))
    coarse = canvas.sample_grain(canvas.draw_log_uniform(0.3, 1.2), stretch**0.7, angle)
    occupancy = apply_ramp(coarse + 0.4 * fine + canvas.draw_uniform(-0.3, 2.8), 0, canvas.draw_uniform(0.4, 1.5))
    return occupancy * np.exp(canvas.draw_uniform(0.05, 0.35) * fine + canvas.draw_uniform(0, 0.25) * coarse)


def _generate_discs(canvas: SceneCanvas, size: float, coverage: float) -> ObjectMaps:
    """Generate clusters of round non-nuclear objects whose diameter is `size` times that of the nuclei."""
    disc_canvas = canvas.scale_diameter(size)
    points = layouts.select_patches(
        disc_canvas, layouts.scatter_points(disc_canvas, coverage, 0.45), canvas.draw_uniform(0.2, 1.2)
    )
    bodies = layouts.create_bodies(disc_canvas, points, 0.18, canvas.draw_uniform(1.1, 1.8), ContourFamily.UNEVEN)
    return ObjectMaps(
        disc_canvas, ObjectLayout(bodies, rasterise_bodies(disc_canvas, bodies), np.ones(len(bodies), bool))
    )


def _render_dab(
    canvas: SceneCanvas, nuclei: ObjectMaps, cells: ObjectMaps, target: str, chromatin: np.ndarray
) -> np.ndarray:
    """Render the H x W density of DAB in the nuclei, the cytoplasm or the membranes of the positive cells."""
    fraction = canvas.draw_uniform(0.1, 0.8) if target == "nuclei" else canvas.draw_uniform(0.4, 1.3)
    positive = nuclei.select_random(fraction) * canvas.draw_factors(nuclei.object_count, canvas.draw_uniform(0.2, 0.6))
    grain = canvas.sample_gains(canvas.draw_log_uniform(0.12, 0.4), canvas.draw_uniform(0.1, 0.4))
    if target == "nuclei":
        uniform_fraction = canvas.draw_uniform(0.2, 0.9)
        stain = nuclei.fill_objects(positive) * (uniform_fraction + (1 - uniform_fraction) * chromatin) * grain
        return canvas.draw_uniform(0.9, 2.6) * canvas.apply_blur(stain, canvas.draw_log_uniform(0.015, 0.06))
    diffuse = max(canvas.draw_uniform(-0.6, 0.8), 0) * apply_ramp(
        canvas.sample_grain(canvas.draw_uniform(0.6, 2.5)), -1.5, 1
    )
    stain = (
        (cells.fill_objects(positive) * apply_ramp(canvas.sample_grain(0.9), -2.5, 0.5) + diffuse)
        * grain
        * (1 - canvas.draw_uniform(0.75, 1) * nuclei.inside)
    )
    if target == "membranes":
        stain *= canvas.draw_uniform(0.1, 0.6) + 2 * cells.render_boundary(canvas.draw_uniform(0.06, 0.16))
    return canvas.draw_log_uniform(0.4, 1.6) * canvas.apply_blur(stain, canvas.draw_uniform(0.02, 0.06))


def _record_rgb(canvas: SceneCanvas, dyes: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the H x W x 3 image of `dyes`, each an H x W density and an RGB absorbance, under tinted illumination."""
    colours = np.column_stack([colour for _, colour in dyes]) * np.exp(canvas.rng.normal(0, 0.12, (3, len(dyes))))
    grey = colours.mean(0)
    colours = grey + canvas.draw_uniform(0.6, 1.1) * (colours - grey)
    density = cv2.transform(cv2.merge([density for density, _ in dyes]), -colours)
    intensity = optics.apply_lens_blur(canvas, np.exp(density), 1.7)
    if canvas.draw_bernoulli(0.3):  # scanners sharpen
        intensity += canvas.draw_uniform(0.3, 1) * (intensity - canvas.apply_blur(intensity, 0.07))
    illumination = canvas.draw_uniform(0.5, 0.85) if canvas.draw_bernoulli(0.25) else canvas.draw_uniform(0.85, 1)
    tint, noise = illumination * np.exp(canvas.rng.normal(0, 0.035, 3)), canvas.draw_log_uniform(0.003, 0.025)
    intensity = cv2.transform(intensity, np.column_stack([np.diag(tint), np.full(3, canvas.draw_uniform(0, 0.06))]))
    luminance_noise = noise * optics.sample_sensor_noise(canvas)
    intensity += cv2.merge([luminance_noise + 0.5 * noise * canvas.sample_white_noise() for _ in range(3)])
    return intensity.clip(0, 1)


def render_bare_glass(canvas: SceneCanvas) -> np.ndarray:
    """Render the H x W x 3 image of a slide without tissue, with dust and a faint film of stain."""
    film = canvas.draw_log_uniform(0.003, 0.05) * canvas.sample_gains(canvas.draw_log_uniform(0.3, 4), 0.4)
    return _record_rgb(
        canvas, [(film, _EOSIN), (canvas.draw_log_uniform(0.05, 1) * optics.render_debris(canvas), _PIGMENT)]
    )


def render_section(canvas: SceneCanvas, layout: ObjectLayout, target: str | None) -> np.ndarray:
    """Render an H x W x 3 section in H&E, or with DAB in `target`: "nuclei", "cytoplasm" or "membranes"."""
    nuclei, cells = ObjectMaps(canvas, layout), _generate_cytoplasm(canvas, layout)
    chromatin, outside = canvas.add_fine_texture(_render_chromatin(canvas, nuclei)), 1 - nuclei.inside
    cytoplasm = cells.sample_object_gains(canvas.draw_uniform(0.03, 0.25)) * canvas.sample_gains(
        0.2, canvas.draw_uniform(0.05, 0.3)
    )
    if canvas.draw_bernoulli(0.4):
        cytoplasm *= 1 + canvas.draw_uniform(-0.8, 0.9) * cells.render_boundary(canvas.draw_uniform(0.04, 0.09))
    cytoplasm = canvas.apply_blur(cytoplasm, 0.03)
    matrix = _render_matrix(canvas, layout) * (1 - canvas.apply_blur(cells.inside, 0.06) * canvas.draw_uniform(0.5, 1))
    tissue = canvas.add_fine_texture(matrix + canvas.draw_log_uniform(0.35, 1.3) * cytoplasm)
    tissue *= canvas.sample_gains(canvas.draw_log_uniform(0.2, 0.7), canvas.draw_uniform(0.05, 0.35))
    if canvas.draw_bernoulli(0.15):  # the cytoplasm has shrunk away from the nuclei
        tissue *= 1 - 0.85 * nuclei.render_boundary(canvas.draw_uniform(0.08, 0.2))
    if canvas.draw_bernoulli(0.25):  # fat and vacuoles
        tissue *= 1 - apply_ramp(
            canvas.sample_spots(canvas.draw_log_uniform(0.25, 1.5), canvas.draw_log_uniform(0.03, 0.2)), 0.4, 0.6
        )

    haze = (
        canvas.draw_log_uniform(0.05, 0.45)
        * (tissue + canvas.draw_uniform(0, 0.6) * cytoplasm)
        * (1 - 0.6 * nuclei.inside)
    )
    if canvas.draw_bernoulli(0.3):  # fragments of nuclei from the adjacent section
        haze += canvas.draw_uniform(0.1, 0.35) * canvas.sample_spots(
            canvas.draw_uniform(0.2, 0.6), 0.03, canvas.draw_uniform(1, 3)
        )
    if target is None:
        haematoxylin = canvas.draw_log_uniform(0.55, 2.3)
        eosin = _EOSIN + canvas.draw_uniform() ** 2 * np.array(
            [canvas.draw_uniform(0.1, 0.4), 0, canvas.draw_uniform(0.1, 0.7)]
        )
        eosin_density = canvas.draw_log_uniform(0.15, 1.1) * tissue * (1 - canvas.draw_uniform(0, 0.7) * nuclei.inside)
        dyes = [
            (haematoxylin * (chromatin + haze), _HAEMATOXYLIN + canvas.draw_uniform(-0.1, 0.25) * _EOSIN),
            (eosin_density, eosin),
        ]
    else:
        dab = _render_dab(canvas, nuclei, cells, target, chromatin)
        haematoxylin = (
            canvas.draw_log_uniform(0.35, 1.5)
            * (chromatin + 0.7 * haze)
            * (1 - 0.4 * apply_ramp(dab, 0, 1) * nuclei.inside)
        )
        dab += canvas.draw_log_uniform(0.01, 0.2 if target == "nuclei" else 0.45) * tissue * outside
        dyes = [
            (haematoxylin, _COUNTERSTAIN + canvas.draw_uniform() * (_HAEMATOXYLIN - _COUNTERSTAIN)),
            (dab, _DAB + canvas.draw_uniform(0, 0.15)),
        ]
    if target is None and canvas.draw_bernoulli(0.3):
        blood = _generate_discs(canvas, canvas.draw_uniform(0.55, 0.9), canvas.draw_uniform(0.3, 0.9))
        discs = (
            approximate_power(blood.dome, 0.5)
            * (1 - canvas.draw_uniform(0, 0.5) * blood.depth)
            * blood.sample_object_gains(0.15)
            * outside
        )
        dyes[0] = dyes[0][0] * (1 - 0.7 * blood.inside * outside), dyes[0][1]
        dyes.append((canvas.draw_uniform(0.7, 2) * discs, _BLOOD + canvas.draw_uniform() * (_EOSIN - _BLOOD)))
    if canvas.draw_bernoulli(0.15):
        clumps = apply_ramp(canvas.sample_grain(canvas.draw_uniform(0.4, 1.2)), canvas.draw_uniform(0.3, 1.3), 2)
        grains = canvas.sample_spots(canvas.draw_uniform(0.07, 0.16), 0.3)
        dyes.append((canvas.draw_uniform(1, 3) * grains * clumps * outside, _PIGMENT))
    return _record_rgb(canvas, dyes)
