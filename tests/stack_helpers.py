"""Synthetic volumes and time-lapses with ground-truth labels, for tests and benchmarks."""

import numpy as np
from scipy import ndimage


def make_spheres(shape, centres, radii, step=1.0):
    """Return Z x H x W labels of spheres at (z, y, x) in pixels, with planes `step` pixels apart."""
    labels = np.zeros(shape, np.uint16)
    spacing = np.array([step, 1, 1])
    for label_id, (centre, radius) in enumerate(zip(centres, np.broadcast_to(radii, len(centres)), strict=True), 1):
        low, high = (
            (np.add(centre, extent) / spacing).astype(int).clip(0, shape) for extent in (-radius, radius + step)
        )
        box = tuple(map(slice, low, high))
        offsets = np.moveaxis(np.mgrid[box], 0, 3) * spacing - centre
        labels[box][(offsets**2).sum(3) <= radius**2] = label_id
    return labels


def render_image(labels, seed=0):
    """Render ... x H x W labels with the shading of `synthetic_cells`, on which the small test models were trained."""
    rng, planes = np.random.default_rng(seed), []
    for plane in labels.reshape(-1, *labels.shape[-2:]):
        inner = (plane > 0) & (ndimage.minimum_filter(plane, 3) == ndimage.maximum_filter(plane, 3))
        shading = (plane > 0) * (0.5 + 0.5 * np.minimum((1 + ndimage.distance_transform_edt(inner)) / 3, 1))
        planes.append(ndimage.gaussian_filter(0.8 * shading, 0.7) + rng.normal(0.1, 0.025, plane.shape))
    return (3000 * np.clip(planes, 0, None)).astype(np.uint16).reshape(labels.shape)


def simulate_dividing_cells(seed, frames=40, size=256, cells=30, speed=2.0, radius=9.0):
    """Return T x H x W labels of discs that move, collide, grow and divide, and the parent of each label."""
    rng = np.random.default_rng(seed)
    positions, velocities = rng.uniform(0, size, (cells, 2)), rng.normal(0, speed, (cells, 2))
    radii, ids = rng.uniform(0.8, 1.0, cells) * radius, np.arange(1, cells + 1)
    parents, labels = dict.fromkeys(ids.tolist(), 0), np.zeros((frames, size, size), np.uint16)
    y, x = np.ogrid[:size, :size]
    for t in range(frames):
        velocities = 0.7 * velocities + rng.normal(0, 0.71 * speed, velocities.shape)
        positions, radii = positions + velocities, np.minimum(1.03 * radii, 1.1 * radius)
        for cell in np.flatnonzero((radii > radius) & (rng.random(len(radii)) < 0.03) & (t > 0)):
            angle, first_id = rng.uniform(0, 2 * np.pi), len(parents) + 1
            radii[cell] /= np.sqrt(2)
            offset = 1.1 * radii[cell] * np.array([np.cos(angle), np.sin(angle)])
            parents |= dict.fromkeys((first_id, first_id + 1), int(ids[cell]))
            positions, velocities = (
                np.vstack([positions, positions[cell] - offset]),
                np.vstack([velocities, velocities[cell]]),
            )
            radii, ids = np.append(radii, radii[cell]), np.append(ids, first_id + 1)
            positions[cell], ids[cell] = positions[cell] + offset, first_id
        for _ in range(10):
            offsets = positions[:, None] - positions
            distances = np.linalg.norm(offsets, axis=2) + 1e-9
            repulsion = (radii[:, None] + radii + 1 - distances).clip(0) / distances / 2
            positions = (positions + (offsets * repulsion[..., None]).sum(1)).clip(2, size - 3)
        for label_id, (row, column), cell_radius in zip(ids, positions, radii, strict=True):
            labels[t][(y - row) ** 2 + (x - column) ** 2 <= cell_radius**2] = label_id
    return labels, parents


def _paint_ellipses(size, ids, positions, radii, aspects, angles):
    """Return H x W labels in which an overlapped pixel belongs to the ellipse with the smallest normalised distance."""
    labels, min_distance = np.zeros((size, size), np.uint16), np.ones((size, size))
    for label_id, position, radius, aspect, angle in zip(ids, positions, radii, aspects, angles, strict=True):
        extent = radius * aspect**0.5 + 2
        box = tuple(
            slice(*np.clip([int(coordinate - extent), int(coordinate + extent)], 0, size)) for coordinate in position
        )
        y, x = np.ogrid[box]
        rotated = ((x - position[1]) + 1j * (y - position[0])) * np.exp(-1j * angle) / radius
        distance = rotated.real**2 / aspect + rotated.imag**2 * aspect
        labels[box][distance < min_distance[box]] = label_id
        min_distance[box] = np.minimum(min_distance[box], distance)
    return labels


def simulate_cycling_nuclei(seed, frames=30, size=256, cells=60, speed=2.0, radius=9.0, cycle=40):
    """Return T x H x W labels of nuclei with a histone marker, and the parent of each label.

    The nuclei move in and out of the field, rotate and grow. Before a division they condense to a metaphase plate for
    two frames, and the daughters start as smaller plates on both sides of it.
    """
    rng = np.random.default_rng(seed)
    positions, velocities = rng.uniform(-2 * radius, size + 2 * radius, (cells, 2)), rng.normal(0, speed, (cells, 2))
    frames_to_division, angles = rng.integers(2, cycle, cells), rng.uniform(0, np.pi, cells)
    radii, aspects = radius * rng.lognormal(0, 0.12, cells), rng.uniform(1, 1.7, cells)
    ids, ages = np.arange(1, cells + 1), cycle - frames_to_division + 3
    parents, labels = dict.fromkeys(ids.tolist(), 0), []
    for _ in range(frames):
        for cell in np.flatnonzero(frames_to_division == 0):
            first_id = len(parents) + 1
            parents |= dict.fromkeys((first_id, first_id + 1), int(ids[cell]))
            positions, velocities, frames_to_division, angles, radii, aspects, ids, ages = (
                np.concatenate([values, values[cell : cell + 1]])
                for values in (positions, velocities, frames_to_division, angles, radii, aspects, ids, ages)
            )
            offset = rng.uniform(0.7, 1.4) * radii[cell] * np.array([np.cos(angles[cell]), -np.sin(angles[cell])])
            positions[[cell, -1]] += [offset, -offset]
            ids[[cell, -1]], ages[[cell, -1]] = (first_id, first_id + 1), 0
            frames_to_division[[cell, -1]] = rng.integers(0.8 * cycle, 1.2 * cycle, 2)
        velocities = 0.6 * velocities + rng.normal(0, 0.8 * speed, velocities.shape)
        positions = positions + velocities * np.where(frames_to_division <= 2, 2, 1)[:, None]
        angles = angles + rng.normal(0, np.where(frames_to_division == 2, 1, 0.05 * speed))
        areas = np.select([frames_to_division <= 2, ages < 4], [0.6, 0.36 + 0.08 * ages], 0.65 + 0.55 * ages / cycle)
        visible_radii = radii * np.sqrt(areas * rng.lognormal(0, 0.04, len(ids)))
        for _ in range(5):
            offsets = positions[:, None] - positions
            distances = np.linalg.norm(offsets, axis=2) + 1e-9
            repulsion = (1.1 * (visible_radii[:, None] + visible_radii) - distances).clip(0) / distances / 3
            positions = positions + (offsets * repulsion[..., None]).sum(1)
        shapes = np.where((frames_to_division <= 2) | (ages < 2), 2.0, aspects) * rng.lognormal(0, 0.05, len(ids))
        labels.append(_paint_ellipses(size, ids, positions, visible_radii, shapes, angles))
        frames_to_division, ages = frames_to_division - 1, ages + 1
    return np.array(labels), parents


def build_object_table(labels):
    """Return the columns that tracking reads, and `label`, from T x H x W labels."""
    from skimage.measure import regionprops

    def build_row(t, region):
        touches_edge = (
            min(region.bbox[:2]) == 0 or region.bbox[2] == labels.shape[1] or region.bbox[3] == labels.shape[2]
        )
        return (
            t,
            region.label,
            *region.centroid,
            region.area,
            region.axis_major_length,
            region.axis_minor_length,
            region.orientation,
            touches_edge,
        )

    rows = [build_row(t, region) for t, frame in enumerate(labels) for region in regionprops(frame)]
    names = "t", "label", "y", "x", "area", "major_axis", "minor_axis", "orientation", "touches_edge"
    table = dict(zip(names, np.array(rows).reshape(-1, len(names)).T, strict=True))
    return table | {name: table[name].astype(int) for name in ("t", "label")}


def get_true_predecessors(table, parents):
    """Return the predecessor row of each row, or -1, for an object table whose labels are track ids."""
    last_rows, indices = {}, []
    for row, label in enumerate(table["label"].tolist()):
        ancestor = label
        while ancestor and ancestor not in last_rows:
            ancestor = parents.get(ancestor, 0)
        indices.append(last_rows.get(ancestor, -1))
        last_rows[label] = row
    return np.array(indices, int)
