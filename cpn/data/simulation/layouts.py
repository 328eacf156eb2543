"""Spatial arrangements of cells: cultures, sheets, tissues, colonies and plant tissue.

Bodies are also placed outside the image, so that its border truncates as many objects as in a real specimen.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cpn.data.simulation.canvas import SceneCanvas
from cpn.data.simulation.shapes import (
    BODY_DTYPE,
    VARIANT_COUNT,
    ContourFamily,
    draw_processes,
    merge_fragments,
    rasterise_bodies,
    separate_bodies,
)

#: The margin around the image in which bodies are placed, in diameters.
_MARGIN = 1.3
#: From this number of bodies on, `relax_bodies` halves its iterations.
_LARGE_BODY_COUNT = 250
#: Growth steps per doubling of a microcolony.
_STEPS_PER_GENERATION = 4


@dataclass(frozen=True)
class ObjectLayout:
    """N bodies and their H x W labels, in which body i is i + 1."""

    bodies: np.ndarray
    labels: np.ndarray
    #: N booleans: true for a spherical body, false for a flattened one.
    is_rounded: np.ndarray
    #: The typical ratio of nuclear to cell diameter, or 0 if the cells have no visible nucleus.
    nucleus_ratio: float = 0.0
    #: For microbes: a lookup table from each label (0 to N) to a label that newly divided sister cells share.
    parent_labels: np.ndarray | None = None
    #: In a tumour: N booleans, true for the stromal cells, which lack the tumour's marker.
    is_stromal: np.ndarray | None = None


def create_layout(
    bodies: np.ndarray, labels: np.ndarray, is_rounded: np.ndarray | bool, nucleus_ratio: float = 0.0
) -> ObjectLayout:
    """Merge disconnected fragments of `labels` in place, and return the layout."""
    merge_fragments(labels, len(bodies))
    return ObjectLayout(bodies, labels, np.full(len(bodies), is_rounded), nucleus_ratio)


def sample_smooth_field(canvas: SceneCanvas, points: np.ndarray, width: float) -> np.ndarray:
    """Sample a random field at N x 2 `points`, with mean 0, variance near 1 and a scale of `width` diameters."""
    wave_vectors = canvas.rng.normal(0, 2 / (width * canvas.diameter), (2, 6))
    field = np.cos(points @ wave_vectors + canvas.rng.uniform(0, 2 * np.pi, 6), dtype=np.float32).sum(1) / math.sqrt(3)
    return field - field.sum() / max(len(field), 1)


def _transform_to_image(
    canvas: SceneCanvas, u: np.ndarray, v: np.ndarray, angle: float
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate centred coordinates by `angle`. Return N x 2 image coordinates and a mask of those within the margin."""
    cos, sin, half_size = math.cos(angle), math.sin(angle), np.array(canvas.size[::-1]) / 2
    points = np.column_stack([cos * u - sin * v, sin * u + cos * v])
    return points + half_size, (np.abs(points) < half_size + _MARGIN * canvas.diameter).all(1)


def _get_bounding_radius(canvas: SceneCanvas) -> float:
    """Return the radius of a circle that encloses the image and its margin."""
    return math.hypot(*canvas.size) / 2 + 1.5 * _MARGIN * canvas.diameter


def scatter_points(canvas: SceneCanvas, coverage: float, jitter: float = 0.35) -> np.ndarray:
    """Return N x 2 points of a jittered lattice, at which discs of the diameter cover the area fraction `coverage`."""
    spacing = canvas.diameter * math.sqrt(math.pi / 4 / coverage)
    steps = 2 * math.ceil(_get_bounding_radius(canvas) / spacing) + 1
    rows, columns = np.divmod(np.arange(steps * steps), steps)
    offsets = canvas.rng.normal(0, jitter, (2, steps * steps)) + canvas.rng.random((2, 1)) - steps / 2
    u, v = (columns + rows % 2 / 2 + offsets[0]) * spacing, (rows + offsets[1]) * spacing
    points, is_near = _transform_to_image(canvas, u, v, canvas.draw_uniform(0, math.pi))
    return points[is_near]


def select_patches(canvas: SceneCanvas, points: np.ndarray, threshold: float) -> np.ndarray:
    """Select the points in random patches, which cover half of the field at `threshold` 0 and a sixth at 1."""
    field = sample_smooth_field(canvas, points, canvas.draw_log_uniform(2, 8))
    return points[field + canvas.rng.normal(0, canvas.draw_uniform(0.05, 0.6), len(points)) > threshold]


def select_colonies(canvas: SceneCanvas, points: np.ndarray, cell_count: float) -> np.ndarray:
    """Select the points in a few circular colonies of about `cell_count` cells, and occasional single points."""
    radius = canvas.diameter / 2 * math.sqrt(cell_count)
    count = 1 + canvas.rng.poisson(canvas.draw_uniform(0, 0.15) * math.prod(canvas.size) / (math.pi * radius**2))
    centres = canvas.rng.uniform(0.1, 0.9, (count, 2)) * canvas.size[::-1]
    distances = np.hypot(points[:, :1] - centres[:, 0], points[:, 1:] - centres[:, 1])
    is_inside = (distances < radius * canvas.draw_factors(count, 0.25)).any(1)
    return points[is_inside | (canvas.rng.random(len(points)) < canvas.draw_uniform(-0.04, 0.04))]


def sample_positions(canvas: SceneCanvas, max_coverage: float) -> np.ndarray:
    """Return N x 2 positions, either sparse or in regions where they cover the area fraction `max_coverage`."""
    pattern = canvas.draw_choice({"spread": 3, "patches": 3, "colonies": 1.5, "full": 2.5})
    if pattern == "spread":
        return scatter_points(canvas, canvas.draw_log_uniform(0.12, 0.7) * max_coverage, 0.6)
    points = scatter_points(canvas, max_coverage)
    if pattern == "patches":
        return select_patches(canvas, points, canvas.draw_uniform(-0.8, 0.6))
    return select_colonies(canvas, points, canvas.draw_log_uniform(3, 50)) if pattern == "colonies" else points


def create_bodies(
    canvas: SceneCanvas,
    points: np.ndarray,
    size_sigma: float,
    aspect: float,
    contour_family: ContourFamily,
    aligned: bool = False,
) -> np.ndarray:
    """Create bodies at N x 2 `points`, with log-normal sizes (`size_sigma`) and aspect ratios around `aspect`."""
    count, rng = len(points), canvas.rng
    radius = canvas.diameter / 2 * canvas.draw_factors(count, size_sigma)
    stretch = np.sqrt(1 + (aspect - 1) * canvas.draw_factors(count, 0.45))
    bodies = np.zeros(count, BODY_DTYPE)
    bodies["x"], bodies["y"], bodies["semi_major"], bodies["semi_minor"] = *points.T, radius * stretch, radius / stretch
    bodies["family"], bodies["variant"] = contour_family, rng.integers(VARIANT_COUNT, size=count)
    if aligned:
        orientation = canvas.draw_uniform(0, math.pi) + canvas.draw_uniform(0.1, 0.9) * sample_smooth_field(
            canvas, points, 5
        )
        bodies["angle"] = orientation + rng.normal(0, canvas.draw_uniform(0.03, 0.3), count)
    else:
        bodies["angle"] = rng.uniform(0, 2 * np.pi, count)
    return bodies


def reshape_bodies(
    bodies: np.ndarray, selection: np.ndarray, size: float, aspect: float, contour_family: ContourFamily
) -> None:
    """Scale the bodies in `selection` by `size` in place, and set their aspect ratio and contour family."""
    radius = size * np.sqrt(bodies["semi_major"][selection] * bodies["semi_minor"][selection])
    bodies["semi_major"][selection], bodies["semi_minor"][selection] = (
        radius * math.sqrt(aspect),
        radius / math.sqrt(aspect),
    )
    bodies["family"][selection] = contour_family


def translate_bodies(bodies: np.ndarray, distance: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Return a copy of `bodies`, each translated by its `distance` in the direction of its `angle`."""
    bodies = bodies.copy()
    bodies["x"] += distance * np.cos(angle)
    bodies["y"] += distance * np.sin(angle)
    return bodies


def relax_bodies(bodies: np.ndarray, iterations: int, spacing_factor: float = 1.0) -> None:
    """Separate overlapping bodies in place, with half of the `iterations` if there are many."""
    separate_bodies(
        bodies, iterations if len(bodies) < _LARGE_BODY_COUNT else math.ceil(iterations / 2), spacing_factor
    )


def _grow_processes(
    canvas: SceneCanvas, labels: np.ndarray, bodies: np.ndarray, counts: np.ndarray, length: float
) -> None:
    """Draw `counts[i]` processes for body i into `labels`. The first two follow its major axis."""
    owners, rng = np.repeat(np.arange(len(bodies)), counts), canvas.rng
    count = len(owners)
    order = np.arange(count) - np.repeat(np.cumsum(counts) - counts, counts)
    headings = bodies["angle"][owners] + np.pi * order + rng.normal(0, 1, count) * np.where(order < 2, 0.15, 1.5)
    lengths = bodies["semi_major"][owners] + length * canvas.diameter * canvas.draw_factors(count, 0.55)
    shaft_radii = np.maximum(
        0.8, canvas.diameter * canvas.draw_uniform(0.025, 0.055) * canvas.draw_factors(count, 0.25)
    )
    lamella_radii = (
        canvas.diameter * rng.uniform(0.03, 0.16, count) * (rng.random(count) < canvas.draw_uniform(-0.2, 0.6))
    )
    process_parameters = np.column_stack(
        [headings, lengths, shaft_radii, rng.normal(0, 0.45, count), rng.uniform(0, 7, count), lamella_radii]
    )
    draw_processes(labels, bodies, owners, process_parameters)


def generate_culture(canvas: SceneCanvas) -> ObjectLayout:
    """Generate compact, stellate, spindle-shaped, neuron-like or fibroblast-like cells, some of them mitotic."""
    morphology = canvas.draw_choice({"compact": 3.5, "star": 3, "spindle": 2.2, "neuron": 1, "fibroblast": 3})
    aspect, contour_family, process_count, length, size = {
        "compact": (canvas.draw_uniform(1.15, 1.9), ContourFamily.BLOB, canvas.draw_uniform(-0.5, 0.7), 0.3, 1.04),
        "star": (canvas.draw_uniform(1.2, 2.2), ContourFamily.STAR, canvas.draw_uniform(-1, 2), 0.5, 1.04),
        "spindle": (canvas.draw_uniform(2.2, 5), ContourFamily.BLOB, canvas.draw_uniform(0.5, 2.5), 0.45, 0.98),
        "neuron": (canvas.draw_uniform(1.2, 2.2), ContourFamily.UNEVEN, canvas.draw_uniform(2, 4), 1.0, 0.88),
        "fibroblast": (canvas.draw_uniform(1.3, 3), ContourFamily.FAN, canvas.draw_uniform(0.5, 2.8), 0.8, 0.97),
    }[morphology]
    points = sample_positions(
        canvas, canvas.draw_uniform(0.6, 1) * {"neuron": 0.6, "fibroblast": 0.75}.get(morphology, 1)
    )
    aligned = morphology == "spindle" and canvas.draw_bernoulli(0.7)
    bodies = create_bodies(
        canvas.scale_diameter(size), points, canvas.draw_uniform(0.1, 0.4), aspect, contour_family, aligned
    )
    count, rng = len(bodies), canvas.rng
    is_atypical = rng.random(count) < canvas.draw_uniform(0, 0.5) + 0.4 * (morphology == "fibroblast")
    bodies["family"][is_atypical] = rng.choice(
        [ContourFamily.BLOB, ContourFamily.STAR, ContourFamily.RAGGED, ContourFamily.FAN], is_atypical.sum()
    )
    is_rounded = rng.random(count) < canvas.draw_log_uniform(0.02, 0.4)
    reshape_bodies(bodies, is_rounded, canvas.draw_uniform(0.55, 0.85), 1.1, ContourFamily.SMOOTH)
    bodies["bend"] = rng.normal(0, 0.12, count) / bodies["semi_major"] * ~is_rounded
    relax_bodies(bodies, 8, canvas.draw_uniform(0.85, 1.1))
    labels = rasterise_bodies(canvas, bodies, 1.0, canvas.draw_uniform(0.005, 0.03), canvas.draw_uniform(0.25, 0.6))
    if process_count > 0:
        counts = np.maximum(np.round(process_count + rng.normal(0, 0.7, count)), 0).astype(int) * ~is_rounded
        _grow_processes(canvas, labels, bodies, counts, length * canvas.draw_log_uniform(0.6, 1.7))
    return create_layout(bodies, labels, is_rounded, canvas.draw_uniform(0.35, 0.6))


def generate_suspension(canvas: SceneCanvas) -> ObjectLayout:
    """Generate round cells, single and in clusters."""
    contour_family = canvas.draw_choice({ContourFamily.SMOOTH: 5, ContourFamily.UNEVEN: 3, ContourFamily.RAGGED: 1})
    points = sample_positions(canvas, canvas.draw_uniform(0.65, 0.95))
    bodies = create_bodies(
        canvas, points, canvas.draw_uniform(0.06, 0.25), canvas.draw_uniform(1.03, 1.3), contour_family
    )
    relax_bodies(bodies, 10, canvas.draw_uniform(0.82, 1.02))
    return create_layout(
        bodies,
        rasterise_bodies(canvas, bodies, 1.02, canvas.draw_uniform(-0.01, 0.015), 0.2),
        True,
        canvas.draw_uniform(0.5, 0.75),
    )


def generate_sheet(canvas: SceneCanvas) -> ObjectLayout:
    """Generate an epithelium or a confluent culture, sometimes with a free edge."""
    size_sigma = canvas.draw_uniform(0.08, 0.35)
    points = scatter_points(canvas, math.exp(-(size_sigma**2)), canvas.draw_uniform(0.2, 0.45))
    is_confluent = canvas.draw_bernoulli(0.65)
    if not is_confluent:
        points = select_patches(canvas, points, canvas.draw_uniform(-1.1, 0.1))
    aspect = canvas.draw_log_uniform(1.5, 3.5) if canvas.draw_bernoulli(0.3) else canvas.draw_uniform(1.05, 1.4)
    bodies = create_bodies(
        canvas.scale_diameter(1 if is_confluent else 0.88),
        points,
        size_sigma,
        aspect,
        ContourFamily.SMOOTH,
        aspect > 1.5,
    )
    relax_bodies(bodies, canvas.style.randint(3, 9), 1.0)
    labels = rasterise_bodies(
        canvas, bodies, 1.8 if is_confluent else 1.35, canvas.draw_uniform(-0.02, 0.05), canvas.draw_uniform(0.3, 0.9)
    )
    return create_layout(bodies, labels, False, canvas.draw_uniform(0.35, 0.65))


def generate_tissue(canvas: SceneCanvas) -> ObjectLayout:
    """Generate a section through densely packed, roughly round cells with large nuclei and intercellular gaps."""
    size_sigma = canvas.draw_uniform(0.12, 0.42)
    points = scatter_points(canvas, canvas.draw_uniform(0.85, 1.05) * math.exp(-(size_sigma**2)))
    if canvas.draw_bernoulli(0.5):
        points = select_patches(canvas, points, canvas.draw_uniform(-1.3, 0.2))
    aspect = canvas.draw_uniform(1.1, 1.7)
    bodies = create_bodies(
        canvas.scale_diameter(0.92), points, size_sigma, aspect, ContourFamily.UNEVEN, canvas.draw_bernoulli(0.4)
    )
    bodies["family"][canvas.rng.random(len(bodies)) < canvas.draw_uniform(-0.3, 0.8)] = ContourFamily.BLOB
    relax_bodies(bodies, 6, 1.05)
    labels = rasterise_bodies(
        canvas, bodies, canvas.draw_uniform(1.1, 1.42), canvas.draw_uniform(0.01, 0.06), canvas.draw_uniform(0.4, 0.7)
    )
    return create_layout(bodies, labels, False, canvas.draw_uniform(0.5, 0.82))


def generate_colonies(canvas: SceneCanvas) -> ObjectLayout:
    """Generate compact colonies of 2 to 70 animal cells, with single cells between them."""
    rng, typical_count = canvas.rng, canvas.draw_log_uniform(4, 35)
    centres = scatter_points(canvas.scale_diameter(math.sqrt(typical_count)), canvas.draw_log_uniform(0.2, 0.7), 0.2)
    if len(centres):  # one colony always lies within the image
        nearest = np.abs(centres - np.array(canvas.size[::-1]) / 2).sum(1).argmin()
        centres += rng.random(2) * canvas.size[::-1] - centres[nearest]
    single_cells = scatter_points(canvas, canvas.draw_log_uniform(0.005, 0.08), 0.6)
    cell_counts = np.ceil(typical_count * canvas.draw_factors(len(centres), 0.4)).astype(int)
    centres = np.concatenate([centres, single_cells])
    cell_counts = np.concatenate([cell_counts, rng.integers(1, 3, len(single_cells))])
    colony = np.repeat(np.arange(len(centres)), cell_counts)
    rank = np.arange(len(colony)) - np.repeat(np.cumsum(cell_counts) - cell_counts, cell_counts)
    # Vogel's spiral fills a disc evenly. Each colony is then stretched and rotated.
    spiral = canvas.diameter / 2 * np.sqrt(rank + 0.5) * np.exp(2.39996j * rank)
    stretch = canvas.draw_factors(len(centres), 0.25)[colony]
    offsets = (spiral.real * stretch + 1j * spiral.imag / stretch) * np.exp(7j * rng.random(len(centres)))[colony]
    points = centres[colony] + np.column_stack([offsets.real, offsets.imag])
    points += rng.normal(0, 0.15 * canvas.diameter, points.shape)
    half_size = np.array(canvas.size[::-1]) / 2
    points = points[(np.abs(points - half_size) < half_size + _MARGIN * canvas.diameter).all(1)]
    bodies = create_bodies(
        canvas.scale_diameter(0.9),
        points,
        canvas.draw_uniform(0.08, 0.25),
        canvas.draw_uniform(1.1, 1.6),
        ContourFamily.UNEVEN,
    )
    relax_bodies(bodies, 6, 1.0)
    labels = rasterise_bodies(canvas, bodies, 1.35, canvas.draw_uniform(0, 0.035), 0.5)
    if canvas.draw_bernoulli(0.5):  # a smooth colony boundary, without a notch between adjacent cells
        labels[canvas.apply_blur(labels > 0, 0.25) < 0.68] = 0
    return create_layout(bodies, labels, False, canvas.draw_uniform(0.48, 0.85))


def generate_tumour(canvas: SceneCanvas) -> ObjectLayout:
    """Generate confluent nests of pleomorphic tumour cells in a stroma of smaller, sparser cells."""
    size_sigma, stroma_canvas = canvas.draw_uniform(0.15, 0.42), canvas.scale_diameter(canvas.draw_uniform(0.68, 0.9))
    points = scatter_points(canvas.scale_diameter(1.05), math.exp(-(size_sigma**2)))
    tumour = create_bodies(
        canvas, points, size_sigma, canvas.draw_uniform(1.1, 1.7), ContourFamily.UNEVEN, canvas.draw_bernoulli(0.4)
    )
    points = scatter_points(stroma_canvas, canvas.draw_log_uniform(0.15, 0.8), 0.5)
    stroma = create_bodies(stroma_canvas, points, 0.18, canvas.draw_log_uniform(1.1, 3), ContourFamily.UNEVEN, True)
    bodies = np.concatenate([tumour, stroma])
    is_stromal = np.arange(len(bodies)) >= len(tumour)
    field = sample_smooth_field(canvas, np.column_stack([bodies["x"], bodies["y"]]), canvas.draw_log_uniform(2.5, 8))
    threshold = canvas.draw_uniform(-1.4, 0.1)
    is_present = np.where(is_stromal, field < threshold - 0.15, field > threshold)
    bodies, is_stromal = bodies[is_present], is_stromal[is_present]
    relax_bodies(bodies, 6, 1.0)
    labels = rasterise_bodies(
        canvas, bodies, canvas.draw_uniform(1.3, 1.55), canvas.draw_uniform(0.015, 0.06), canvas.draw_uniform(0.4, 0.7)
    )
    return replace(create_layout(bodies, labels, False, canvas.draw_uniform(0.55, 0.92)), is_stromal=is_stromal)


def generate_yeast(canvas: SceneCanvas) -> ObjectLayout:
    """Generate oval cells with buds, which have their own labels."""
    points = sample_positions(canvas, canvas.draw_uniform(0.55, 0.75))
    mothers = create_bodies(
        canvas.scale_diameter(1.08),
        points,
        canvas.draw_uniform(0.08, 0.2),
        canvas.draw_uniform(1.08, 1.5),
        ContourFamily.SMOOTH,
    )
    relax_bodies(mothers, 4)
    budding = mothers[canvas.rng.random(len(mothers)) < canvas.draw_uniform(0.1, 0.6)]
    fraction, angle = (
        canvas.rng.uniform(0.3, 0.8, len(budding)),
        budding["angle"] + canvas.rng.normal(0, 0.6, len(budding)),
    )
    buds = translate_bodies(budding, 0.88 * (1 + fraction) * budding["semi_major"], angle)
    buds["semi_major"], buds["semi_minor"], buds["angle"] = (
        fraction * buds["semi_major"],
        fraction * buds["semi_minor"],
        angle,
    )
    bodies = np.concatenate([mothers, buds])
    relax_bodies(bodies, 10, canvas.draw_uniform(0.9, 1))
    return create_layout(bodies, rasterise_bodies(canvas, bodies), True, canvas.draw_uniform(0.3, 0.55))


def generate_bacteria(canvas: SceneCanvas) -> ObjectLayout:
    """Generate rods, cocci or filaments. Many form end-to-end pairs that only a constriction separates."""
    length = canvas.draw_choice(
        {canvas.draw_uniform(2, 5.5): 7.5, 1.1: 1.5, canvas.draw_uniform(6, 12): 1}
    )  # in widths
    radius = canvas.diameter / 2 * math.sqrt(math.pi / (4 * length - 4 + math.pi))
    pair_fraction, spacing_factor = canvas.draw_uniform(0.1, 0.7), canvas.draw_uniform(0.92, 1.15)
    coverage = canvas.draw_uniform(0.75, 0.95) / spacing_factor / (1 + pair_fraction)
    pattern = canvas.draw_choice({"spread": 2, "colonies": 4, "patches": 1.5, "full": 2.5})
    # A colony starts with overlaps, so that its cells touch after relaxation.
    crowding = {"spread": canvas.draw_log_uniform(0.15, 0.6), "colonies": 1.4, "patches": 1.2, "full": 1.05}[pattern]
    points = scatter_points(canvas, coverage * crowding, 0.25)
    if pattern == "colonies":
        points = select_colonies(canvas, points, canvas.draw_log_uniform(4, 120))
    elif pattern == "patches":
        points = select_patches(canvas, points, canvas.draw_uniform(-1, 0.3))
    bodies = create_bodies(canvas, points, 0, 1, ContourFamily.SMOOTH, pattern != "spread" and length > 1.5)
    count, rng = len(bodies), canvas.rng
    if pattern != "spread" and length < 6 and canvas.draw_bernoulli(0.65):  # nematic domains of a few rods each
        domains = sample_smooth_field(canvas, points, canvas.draw_log_uniform(1.5, 5))
        bodies["angle"] = (
            canvas.draw_uniform(0, np.pi) + canvas.draw_uniform(0.7, 1.3) * domains + rng.normal(0, 0.15, count)
        )
    is_dividing = rng.random(count) < pair_fraction
    bodies["semi_minor"], bodies["corner"] = radius * canvas.draw_factors(count, 0.05), 1
    cell_half_length = bodies["semi_minor"] * (
        1 + (length - 1) * canvas.draw_factors(count, 0.25) * np.where(is_dividing, 0.87, 1.2)
    )
    bodies["semi_major"] = cell_half_length * (1 + is_dividing)
    relax_bodies(bodies, 24, spacing_factor)

    pairs = bodies[is_dividing]
    pairs["semi_major"] /= 2
    offset = pairs["semi_major"] - pairs["semi_minor"] * rng.uniform(0.03, 0.4, len(pairs))
    sisters = [translate_bodies(pairs, side * offset, pairs["angle"]) for side in (-1, 1)]
    bodies = np.concatenate([bodies[~is_dividing], *sisters])
    bodies["angle"] += rng.normal(0, 0.04, len(bodies))
    bodies["bend"] = rng.normal(0, canvas.draw_log_uniform(0.01, 0.12), len(bodies)) / bodies["semi_major"]
    labels = rasterise_bodies(canvas, bodies, canvas.draw_uniform(1, 1.15), canvas.draw_uniform(-0.02, 0.025), 1.0)
    mothers = np.arange(len(bodies) + 1)
    mothers[count + 1 :] -= len(pairs)
    return replace(create_layout(bodies, labels, True), parent_labels=mothers)


def _divide_rods(canvas: SceneCanvas, rods: np.ndarray, is_dividing: np.ndarray) -> np.ndarray:
    """Replace each dividing rod by two daughters, which share a new value of `state`."""
    parents = rods[is_dividing]
    parents["state"] = rods["state"].max() + 1 + np.arange(len(parents))
    daughters, side = np.concatenate([parents, parents]), np.repeat([-1, 1], len(parents))
    fraction = 0.5 + side * np.tile(canvas.rng.normal(0, 0.03, len(parents)), 2)
    daughters = translate_bodies(daughters, side * daughters["semi_major"] * (1 - fraction), daughters["angle"])
    daughters["semi_major"] = np.maximum(
        daughters["semi_major"] * fraction + 0.1 * daughters["semi_minor"], daughters["semi_minor"]
    )
    daughters["angle"] += canvas.rng.normal(0, 0.13, len(daughters))
    return np.concatenate([rods[~is_dividing], daughters], dtype=BODY_DTYPE)


def generate_microcolonies(canvas: SceneCanvas) -> ObjectLayout:
    """Grow microcolonies of 1 to about 60 rods from single cells by elongation, division and mutual displacement."""
    rng, aspect, generations = canvas.rng, canvas.draw_log_uniform(2.4, 5.5), 0.2 + 5.2 * canvas.draw_uniform() ** 1.6
    growth_factor, spacing = canvas.draw_uniform(1, 1.15), canvas.draw_uniform(0.85, 1.05)
    radius = canvas.diameter / 2 * math.sqrt(math.pi / (4 * aspect - 4 + math.pi)) / math.sqrt(growth_factor)
    birth_length = aspect * radius / 1.4
    capacity = math.prod(canvas.size) / (canvas.diameter**2 * 2**generations)
    founder_count = 1 + rng.poisson(min(capacity * max(canvas.draw_uniform(-0.2, 0.17), 0), 20))
    rods = create_bodies(
        canvas, rng.uniform(0.05, 0.95, (founder_count, 2)) * canvas.size[::-1], 0, 1, ContourFamily.SMOOTH
    )
    rods["semi_minor"], rods["corner"] = radius, 1
    rods["state"] = np.arange(founder_count)
    rods["semi_major"] = birth_length * rng.uniform(1.4, 1.9, founder_count)
    founders = rods["x"] + 1j * rods["y"]
    adhesion = canvas.draw_uniform(0.05, 0.22)
    for _ in range(round(generations * _STEPS_PER_GENERATION)):
        rods["semi_major"] *= np.exp2(rng.uniform(0.6, 1.4, len(rods)) / _STEPS_PER_GENERATION)
        is_dividing = rods["semi_major"] > birth_length * rng.uniform(1.75, 2.3, len(rods))
        if is_dividing.any():
            rods = _divide_rods(canvas, rods, is_dividing)
        # The agar presses each colony towards its origin, which makes chains buckle and rods lie side by side.
        offsets = founders - (rods["x"] + 1j * rods["y"])[:, None]
        offsets = offsets[np.arange(len(rods)), np.abs(offsets).argmin(1)]
        rods["x"] += adhesion * offsets.real
        rods["y"] += adhesion * offsets.imag
        separate_bodies(rods, 12, spacing)
    separate_bodies(rods, 12, spacing)
    rods["semi_minor"] *= canvas.draw_factors(len(rods), 0.03)
    rods["bend"] = rng.normal(0, canvas.draw_log_uniform(0.01, 0.1), len(rods)) / rods["semi_major"]
    _, first_indices, inverse = np.unique(rods["state"], return_index=True, return_inverse=True)
    mothers = np.where(rods["semi_major"] < 1.35 * birth_length, first_indices[inverse], np.arange(len(rods))) + 1
    return replace(
        create_layout(rods, rasterise_bodies(canvas, rods, growth_factor), True),
        parent_labels=np.concatenate([[0], mothers]),
    )


def _create_cell_files(canvas: SceneCanvas) -> np.ndarray:
    """Create rectangular bodies in curved rows, as in a root or an onion epidermis."""
    rng, bounding_radius = canvas.rng, _get_bounding_radius(canvas)
    aspect = canvas.draw_log_uniform(0.5, 5)
    width = canvas.diameter * math.sqrt(math.pi / 4 / aspect)
    rows, columns = (
        math.ceil(2.4 * bounding_radius / width) + 2,
        math.ceil(3.5 * bounding_radius / (width * aspect)) + 3,
    )
    widths = width * canvas.draw_factors(rows, canvas.draw_uniform(0.05, 0.3))[:, None]
    lengths = canvas.draw_factors(rows * columns, canvas.draw_uniform(0.1, 0.35)).reshape(rows, columns)
    lengths = lengths * width * aspect * canvas.draw_factors(rows, canvas.draw_uniform(0, 0.3))[:, None]
    u = lengths.cumsum(1) - lengths * 0.5 - lengths.sum(1, keepdims=True) / 2 + rng.random((rows, 1)) * lengths[:, :1]
    v = widths.cumsum(0) - widths / 2 - widths.sum() / 2
    curve, angle = canvas.draw_uniform(-0.15, 0.15) / bounding_radius, canvas.draw_uniform(0, math.pi)
    points, is_near = _transform_to_image(canvas, u.ravel(), (v + curve * u**2).ravel(), angle)
    bodies = np.zeros(is_near.sum(), BODY_DTYPE)
    half_length, half_width = lengths.ravel()[is_near] / 2, np.repeat(widths, columns)[is_near] / 2
    bodies["x"], bodies["y"] = points[is_near].T
    bodies["angle"] = angle + np.arctan(2 * curve * u.ravel()[is_near]) + np.pi / 2 * (half_width > half_length)
    bodies["semi_major"], bodies["semi_minor"] = (
        np.maximum(half_length, half_width),
        np.minimum(half_length, half_width),
    )
    bodies["corner"] = canvas.draw_uniform(0.3, 1)
    return bodies


def generate_plant_tissue(canvas: SceneCanvas) -> ObjectLayout:
    """Generate cell files, lobed pavement cells, or cells with a wide size distribution."""
    morphology = canvas.draw_choice({"files": 3.5, "pavement": 2.5, "mixed": 4})
    if morphology == "files":
        bodies = _create_cell_files(canvas)
        labels = rasterise_bodies(
            canvas,
            bodies,
            canvas.draw_uniform(1.15, 1.8),
            canvas.draw_uniform(0.01, 0.05),
            canvas.draw_uniform(0.7, 1.5),
        )
    else:
        size_sigma = canvas.draw_uniform(0.2, 0.55)
        points = scatter_points(canvas, math.exp(-1.5 * size_sigma**2))
        if canvas.draw_bernoulli(0.15):
            points = select_patches(canvas, points, -0.8)
        bodies = create_bodies(
            canvas, points, size_sigma, canvas.draw_uniform(1.05, 1.7), ContourFamily.SMOOTH, canvas.draw_bernoulli(0.5)
        )
        relax_bodies(bodies, 12)
        if morphology == "pavement":
            wavelength = canvas.draw_uniform(0.3, 0.55)
            labels = rasterise_bodies(canvas, bodies, 1.7, wavelength * canvas.draw_uniform(0.18, 0.3), wavelength)
        else:
            labels = rasterise_bodies(
                canvas, bodies, canvas.draw_choice({1.8: 2, 1.15: 1}), canvas.draw_uniform(-0.02, 0.03), 0.8
            )
    return create_layout(bodies, labels, False, canvas.draw_choice({0.0: 3, 0.3: 1}))


def generate_overlapping_layer(canvas: SceneCanvas, base_layout: ObjectLayout) -> ObjectLayout:
    """Generate a few displaced copies of the cells of `base_layout`, as a layer that overlaps it."""
    count = min(
        len(base_layout.bodies), 1 + canvas.rng.poisson(canvas.draw_uniform(0.03, 0.15) * len(base_layout.bodies))
    )
    selected = canvas.rng.choice(len(base_layout.bodies), count, replace=False)
    bodies = base_layout.bodies[selected]
    bodies = translate_bodies(
        bodies, canvas.diameter * canvas.rng.uniform(0.6, 1.5, count), canvas.rng.uniform(0, 7, count)
    )
    bodies["angle"] = canvas.rng.uniform(0, 7, count)
    relax_bodies(bodies, 4)
    return create_layout(
        bodies, rasterise_bodies(canvas, bodies), base_layout.is_rounded[selected], base_layout.nucleus_ratio
    )


def generate_empty_field(canvas: SceneCanvas) -> ObjectLayout:
    """Generate a layout without objects."""
    return create_layout(np.zeros(0, BODY_DTYPE), np.zeros(canvas.size, np.int32), False)
