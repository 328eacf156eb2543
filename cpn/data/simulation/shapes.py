"""Bodies, the geometric models of cells and nuclei: their contours, collisions and rasterisation."""

import math
from enum import IntEnum
from functools import cache

import numpy as np

from cpn.data.simulation.canvas import SceneCanvas
from cpn.ops.jit import jit

#: A body is an ellipse whose radius is modulated by a precomputed contour or, if `corner` is positive, a rectangle with
#: the corner radius `corner * semi_minor`. `bend` curves the major axis. `family` and `variant` index the contour.
#: `state` is a `NucleusState` for nuclei, and identifies the parent cell in a microcolony.
BODY_DTYPE = np.dtype(
    [(name, np.float64) for name in ("x", "y", "angle", "semi_major", "semi_minor", "bend", "corner")]
    + [("family", np.int64), ("variant", np.int64), ("state", np.int64)]
)


class ContourFamily(IntEnum):
    """The families of precomputed contours."""

    SMOOTH = 0
    UNEVEN = 1
    BLOB = 2
    STAR = 3
    RAGGED = 4
    KIDNEY = 5
    LOBED = 6
    FAN = 7


#: The number of contours per family, and of radii per contour.
VARIANT_COUNT, _DIRECTION_COUNT = 96, 128
#: A component with fewer pixels is merged into its neighbour.
_MIN_COMPONENT_AREA = 4
#: The capacity of the list of collision candidates, per body.
_MAX_PAIRS_PER_BODY = 16
_f32 = np.float32
#: The level of a pixel that a body does not cover.
_OUTSIDE = _f32(1e9)


def _generate_radii(family: ContourFamily, angles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Generate one contour of `family`, as its radii at `angles`."""

    def sample_harmonics(strength: float, max_order: int, decay: float = 1.0) -> np.ndarray:
        orders = np.arange(2, max_order + 1)[:, None]
        phases = rng.uniform(0, 2 * np.pi, orders.shape)
        return np.exp((rng.normal(0, strength, orders.shape) / orders**decay * np.cos(orders * angles + phases)).sum(0))

    if family == ContourFamily.STAR:  # concave edges between adhesion points
        count = rng.integers(3, 8)
        tips = (np.arange(count) + rng.uniform(-0.3, 0.3, count)) * 2 * np.pi / count + rng.uniform(0, 2 * np.pi)
        tip_radii = np.interp(angles, tips, rng.uniform(0.7, 1.4, count), period=2 * np.pi)
        nearest = np.abs((angles[:, None] - tips + np.pi) % (2 * np.pi) - np.pi).min(1)
        return (
            tip_radii
            * (1 + rng.uniform(0.4, 1.1) * np.exp(-nearest / rng.uniform(0.15, 0.4)))
            * sample_harmonics(0.08, 9)
        )
    if family == ContourFamily.FAN:  # a convex lamellipodium at the front, and concave sides that end in a tail
        front = np.abs((angles - rng.choice([0, np.pi / 2]) + np.pi) % (2 * np.pi) - np.pi)
        lamella = 1 / (1 + np.exp((front - rng.uniform(0.7, 1.6)) / rng.uniform(0.06, 0.2)))
        tail = np.exp((front - np.pi) / rng.uniform(0.2, 0.5))
        return (1 + rng.uniform(0.4, 1.1) * lamella + rng.uniform(0.3, 1.3) * tail) * sample_harmonics(0.09, 14, 0.8)
    if family == ContourFamily.KIDNEY:
        notch = np.exp(-(((angles - np.pi / 2 - rng.normal(0, 0.3)) / rng.uniform(0.25, 0.6)) ** 2))
        return (1 - rng.uniform(0.25, 0.65) * notch) * sample_harmonics(0.08, 5)
    if family == ContourFamily.LOBED:
        lobes = np.abs(np.sin(rng.integers(2, 5) * (angles + 0.3 * np.sin(angles + rng.uniform(0, 7))) / 2))
        return (1 + rng.uniform(0.4, 1.2) * lobes**0.7) * sample_harmonics(0.12, 5)
    if family == ContourFamily.RAGGED:
        return sample_harmonics(0.085, 12, 0.6)
    strength, max_order = {
        ContourFamily.SMOOTH: (0.035, 4),
        ContourFamily.UNEVEN: (0.11, 7),
        ContourFamily.BLOB: (0.26, 7),
    }[family]
    return sample_harmonics(strength, max_order)


@cache
def _get_contour_table() -> tuple[np.ndarray, np.ndarray]:
    """Return radii (families x variants x directions) of contours with the area of the unit circle, and their maxima.

    The directions are evenly spaced on the unit circle of the L1 norm, so rasterising needs no arc tangent.
    """
    rng = np.random.default_rng(0)
    positions = np.linspace(0, 4, _DIRECTION_COUNT + 1)
    x = np.abs(positions - 2) - 1
    angles = np.unwrap(np.arctan2(np.where(positions <= 2, 1, -1) * (1 - np.abs(x)), x))
    radii = np.array([[_generate_radii(family, angles, rng) for _ in range(VARIANT_COUNT)] for family in ContourFamily])
    radii = (radii / np.sqrt(np.average(radii**2, 2, np.gradient(angles)))[..., None]).astype(np.float32)
    return radii, radii.max(2)


@jit(fastmath=True)
def _find_neighbour_pairs(bodies: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the index pairs (N x 2) of bodies that may collide. `order` sorts the bodies by x."""
    pairs, count = np.empty((_MAX_PAIRS_PER_BODY * len(bodies), 2), np.int64), 0
    max_semi_major = 0.0
    for body in bodies:
        max_semi_major = max(max_semi_major, body.semi_major)
    for first in range(len(bodies)):
        a = bodies[order[first]]
        for second in range(first + 1, len(bodies)):
            b = bodies[order[second]]
            if b.x - a.x > a.semi_major + a.semi_minor + max_semi_major or count == len(pairs):
                break
            if (b.x - a.x) ** 2 + (b.y - a.y) ** 2 < (a.semi_major + b.semi_major + a.semi_minor) ** 2:
                pairs[count, 0], pairs[count, 1] = order[first], order[second]
                count += 1
    return pairs[:count]


@jit(fastmath=True)
def _resolve_overlaps(bodies: np.ndarray, pairs: np.ndarray, iterations: int, spacing_factor: float) -> None:
    cos, sin = np.empty(len(bodies)), np.empty(len(bodies))
    for _ in range(iterations):
        for i in range(len(bodies)):
            cos[i], sin[i] = math.cos(bodies[i].angle), math.sin(bodies[i].angle)
        for pair in range(len(pairs)):
            i, j = pairs[pair, 0], pairs[pair, 1]
            a, b = bodies[i], bodies[j]
            dx, dy, half_a, half_b = b.x - a.x, b.y - a.y, a.semi_major - a.semi_minor, b.semi_major - b.semi_minor
            # s and t are the offsets from the centres to the closest points of the two major axes.
            along_a, along_b = dx * cos[i] + dy * sin[i], dx * cos[j] + dy * sin[j]
            parallel = cos[i] * cos[j] + sin[i] * sin[j]
            s = min(max((1.01 * along_a - parallel * along_b) / (1.02 - parallel**2), -half_a), half_a)
            t = min(max(s * parallel - along_b, -half_b), half_b)
            s = min(max(t * parallel + along_a, -half_a), half_a)
            nx, ny = dx + t * cos[j] - s * cos[i], dy + t * sin[j] - s * sin[i]
            min_distance = spacing_factor * (a.semi_minor + b.semi_minor)
            if nx * nx + ny * ny >= min_distance * min_distance:
                continue
            distance = math.sqrt(nx * nx + ny * ny)
            if distance < 0.1 * min_distance:  # the axes cross
                nx, ny = dx, dy
            push = 0.4 * (min_distance - distance) / (math.sqrt(nx * nx + ny * ny) + 1e-6)
            nx, ny = nx * push, ny * push
            a.x, a.y, b.x, b.y = a.x - nx, a.y - ny, b.x + nx, b.y + ny
            a.angle -= 1.2 * s * (cos[i] * ny - sin[i] * nx) / a.semi_major**2
            b.angle += 1.2 * t * (cos[j] * ny - sin[j] * nx) / b.semi_major**2


def separate_bodies(bodies: np.ndarray, iterations: int, spacing_factor: float = 1.0) -> None:
    """Translate and rotate bodies in place to reduce overlaps, as capsules of `spacing_factor` times their width."""
    _resolve_overlaps(bodies, _find_neighbour_pairs(bodies, np.argsort(bodies["x"])), iterations, spacing_factor)


@jit(fastmath=True, error_model="numpy")
def _transform_to_body(body: np.record, count: int, xs: np.ndarray, ys: np.ndarray) -> None:
    """Replace `count` image coordinates in `xs` and `ys` by coordinates along and across the bent axis of `body`."""
    x, y, bend, cos, sin = (
        _f32(body.x),
        _f32(body.y),
        _f32(body.bend),
        _f32(math.cos(body.angle)),
        _f32(math.sin(body.angle)),
    )
    for i in range(count):
        dx, dy = xs[i] - x, ys[i] - y
        u = dx * cos + dy * sin
        xs[i], ys[i] = u, dy * cos - dx * sin - bend * u * u


@jit(fastmath=True, error_model="numpy")
def _compute_rectangle_levels(
    body: np.record, growth_factor: float, count: int, us: np.ndarray, vs: np.ndarray
) -> None:
    """Replace `count` values of `us` by the signed distance to a rounded rectangle, or `_OUTSIDE` beyond its growth."""
    corner, max_level = _f32(body.corner * body.semi_minor), _f32((growth_factor - 1) * body.semi_minor)
    half_length, half_width, zero = _f32(body.semi_major - corner), _f32(body.semi_minor - corner), _f32(0)
    for i in range(count):
        u, v = abs(us[i]) - half_length, abs(vs[i]) - half_width
        outer_u, outer_v = max(u, zero), max(v, zero)
        level = np.sqrt(outer_u * outer_u + outer_v * outer_v) + min(max(u, v), zero) - corner
        us[i] = _OUTSIDE if level > max_level else level


@jit(fastmath=True, error_model="numpy")
def _compute_contour_levels(
    body: np.record, radii: np.ndarray, growth_factor: float, count: int, us: np.ndarray, vs: np.ndarray
) -> None:
    """As `_compute_rectangle_levels`, for an ellipse modulated by `radii`. Only the table lookup is not vectorised."""
    inverse_major, inverse_minor = _f32(1 / body.semi_major), _f32(1 / body.semi_minor)
    for i in range(count):
        u, v = us[i] * inverse_major, vs[i] * inverse_minor
        turn = u / (abs(u) + abs(v) + _f32(1e-9))
        us[i] = u * u + v * v
        vs[i] = (_f32(1) - turn if v >= 0 else _f32(3) + turn) * _f32(_DIRECTION_COUNT / 4 - 1e-3)
    for i in range(count):
        index = np.uint32(np.int32(vs[i]))
        vs[i] = radii[index] + (vs[i] - np.floor(vs[i])) * (radii[index + np.uint32(1)] - radii[index])
    depth, max_ratio = _f32(math.sqrt(body.semi_major * body.semi_minor) / 2), _f32(growth_factor**2)
    for i in range(count):
        ratio = us[i] / (vs[i] * vs[i])
        us[i] = _OUTSIDE if ratio > max_ratio else (ratio - _f32(1)) * depth


@jit(fastmath=True, error_model="numpy")
def _find_spans(body: np.record, scale: float, max_jitter: float, height: int, width: int, spans: np.ndarray) -> int:
    """Write the flat start and length of each row of the ellipse around `body` times `scale`. Return the row count."""
    cos, sin, semi_major = math.cos(body.angle), math.sin(body.angle), scale * body.semi_major
    semi_minor = scale * body.semi_minor + abs(body.bend) * semi_major**2 + max_jitter
    semi_major += max_jitter
    half_height = math.hypot(semi_major * sin, semi_minor * cos)
    shear = (semi_major**2 - semi_minor**2) * sin * cos / half_height**2
    count = 0
    for row in range(max(0, math.ceil(body.y - half_height)), min(height, math.floor(body.y + half_height) + 1)):
        centre = body.x + shear * (row - body.y)
        half_width = semi_major * semi_minor / half_height * math.sqrt(max(1 - ((row - body.y) / half_height) ** 2, 0))
        start, stop = max(0, math.ceil(centre - half_width)), min(width, math.floor(centre + half_width) + 1)
        if start < stop:
            spans[count, 0], spans[count, 1] = row * width + start, stop - start
            count += 1
    return count


@jit(fastmath=True, error_model="numpy")
def _rasterise_bodies(
    bodies: np.ndarray,
    contour_table: np.ndarray,
    max_radii: np.ndarray,
    xs: np.ndarray,
    ys: np.ndarray,
    max_jitter: float,
    growth_factor: float,
) -> np.ndarray:
    """Label the pixels at `xs` and `ys`, which are displaced by up to `max_jitter`, each with the deepest body.

    The pixels around a body are gathered in contiguous buffers, so that the loops over them vectorise.
    """
    height, width = xs.shape
    flat_xs, flat_ys, spans = xs.reshape(-1), ys.reshape(-1), np.empty((height, 2), np.uint64)
    labels, min_levels = np.zeros(xs.size, np.int32), np.full(xs.size, _OUTSIDE, np.float32)
    us, vs = np.empty(xs.size, np.float32), np.empty(xs.size, np.float32)
    for index in range(len(bodies)):
        body, label = bodies[index], np.int32(index + 1)
        max_radius = math.sqrt(2) if body.corner > 0 else max_radii[body.family, body.variant]
        row_count, count = _find_spans(body, growth_factor * max_radius, max_jitter, height, width, spans), np.uint64(0)
        for row in range(row_count):
            start, length = spans[row, 0], spans[row, 1]
            for i in range(length):
                us[count + i], vs[count + i] = flat_xs[start + i], flat_ys[start + i]
            count += length
        _transform_to_body(body, count, us, vs)
        if body.corner > 0:
            _compute_rectangle_levels(body, growth_factor, count, us, vs)
        else:
            _compute_contour_levels(body, contour_table[body.family, body.variant], growth_factor, count, us, vs)
        count = np.uint64(0)
        for row in range(row_count):
            start, length = spans[row, 0], spans[row, 1]
            for i in range(length):
                level, min_level, previous_label = us[count + i], min_levels[start + i], labels[start + i]
                labels[start + i] = label if level < min_level else previous_label
                min_levels[start + i] = min(level, min_level)
            count += length
    return labels.reshape(height, width)


def rasterise_bodies(
    canvas: SceneCanvas,
    bodies: np.ndarray,
    growth_factor: float = 1.0,
    jitter_amplitude: float = 0.0,
    wavelength: float = 0.5,
) -> np.ndarray:
    """Return H x W labels in which body i is i + 1.

    Bodies grow to `growth_factor` times their size or until they meet. Their contours are displaced by noise with
    `jitter_amplitude` and `wavelength`, both in diameters.
    """
    x, y = canvas.get_coordinates()
    shift = jitter_amplitude * canvas.diameter
    if shift > 0:
        x, y = x + shift * canvas.sample_grain(wavelength), y + shift * canvas.sample_grain(wavelength)
    else:
        x, y = x + canvas.create_zeros(), y + canvas.create_zeros()
    return _rasterise_bodies(bodies, *_get_contour_table(), x, y, 2.5 * shift, growth_factor)


@jit(fastmath=True)
def draw_processes(labels: np.ndarray, bodies: np.ndarray, owners: np.ndarray, process_parameters: np.ndarray) -> None:
    """Draw tapering processes of the bodies `owners` into `labels`. A process ends where it meets another cell.

    `process_parameters` is N x 6: the heading, the length, the shaft radius, the total turn, the phase of an
    oscillation of the heading, and the radius that a terminal lamella adds.
    """
    height, width = labels.shape
    for index in range(len(owners)):
        body, label = bodies[owners[index]], owners[index] + 1
        heading, length, shaft_radius, turn, phase, lamella_radius = process_parameters[index]
        x, y, path_length = body.x, body.y, 0.0
        while path_length < length:
            if 0 <= x < width and 0 <= y < height and labels[int(y), int(x)] not in (0, label):
                break
            radius = shaft_radius + 0.9 * body.semi_minor * math.exp(-1.1 * path_length / body.semi_major)
            if lamella_radius > 0:
                radius += lamella_radius * math.exp((path_length - length) / (2.5 * lamella_radius))
            for row in range(max(0, int(y - radius)), min(height, int(y + radius) + 2)):
                for column in range(max(0, int(x - radius)), min(width, int(x + radius) + 2)):
                    if labels[row, column] == 0 and (row - y) ** 2 + (column - x) ** 2 <= radius * radius:
                        labels[row, column] = label
            direction = (
                heading + turn * path_length / length + 0.2 * math.sin(phase + 2.5 * path_length / body.semi_major)
            )
            step = max(0.6, 0.35 * radius)
            x, y, path_length = x + step * math.cos(direction), y + step * math.sin(direction), path_length + step


@jit
def _find_root(parents: np.ndarray, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@jit
def _connect_runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows of `labels` into N runs of one label.

    Return their flat starts (N + 1, ending with the size) and the first run of each one's 4-connected component (N).
    """
    height, width = labels.shape
    flat, starts, count = labels.reshape(-1), np.empty(labels.size + 1, np.int64), 0
    for row in range(height):
        previous = -1
        for column in range(width):
            starts[np.uint64(count)] = row * width + column
            count += labels[row, column] != previous
            previous = labels[row, column]
    starts[count] = flat.size
    parents, above = np.arange(count), 0
    for run in range(count):
        label = flat[starts[run]]
        while starts[above] < starts[run + 1] - width:
            if label and flat[starts[above]] == label:
                first, second = _find_root(parents, above), _find_root(parents, run)
                parents[max(first, second)] = min(first, second)
            if starts[above + 1] > starts[run + 1] - width:
                break
            above += 1
    for run in range(count):
        parents[run] = parents[parents[run]]
    return starts[: count + 1], parents


@jit
def merge_fragments(labels: np.ndarray, count: int) -> None:
    """Relabel as its neighbour each component that is tiny, or is neither its object's largest nor truncated."""
    width, flat = labels.shape[1], labels.reshape(-1)
    starts, roots = _connect_runs(labels)
    areas, max_areas = np.zeros(len(roots), np.int64), np.zeros(count + 1, np.int64)
    is_truncated, new_labels = np.zeros(len(roots), np.bool_), np.zeros(len(roots), np.int64)
    for run in range(len(roots)):
        root, start, stop, label = roots[run], starts[run], starts[run + 1], flat[starts[run]]
        if label:
            areas[root] += stop - start
            max_areas[label] = max(max_areas[label], areas[root])
            if start % width == 0 or stop % width == 0 or start < width or stop > flat.size - width:
                is_truncated[root] = True
    for run in range(len(roots)):
        root, start, stop, label = roots[run], starts[run], starts[run + 1], flat[starts[run]]
        if label and (areas[root] < _MIN_COMPONENT_AREA or (areas[root] < max_areas[label] and not is_truncated[root])):
            if run == root:  # the pixel above or before the first run is outside the component, and already final
                neighbour = start - width if start >= width else start - 1
                new_labels[root] = flat[neighbour] if start else 0
            flat[start:stop] = new_labels[root]
