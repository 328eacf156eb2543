"""Flow fields: computing them from labels, grouping pixels into basins, and tracing the contours of the basins.

A flow is a unit vector at each pixel of an object that leads to the object's centre without leaving the object. As in
Cellpose (Stringer et al., 2021), it is the gradient of heat that diffuses from the centre. A basin is the set of
foreground pixels whose predicted flows converge on the same position.
"""

from typing import NamedTuple

import cv2
import numpy as np

from cpn.ops.components import Components, trace_border
from cpn.ops.jit import jit

#: A centre lies at least this deep, so that the centre of a bent object is not on its edge.
_CENTRE_DEPTH = 0.6
#: Sweeps run outwards from the centre, so one reaches every pixel; the others let the heat fall towards the edges.
_SWEEPS = 10

#: The channels of the pixel head's H x W x 4 map. The first two are logits.
FOREGROUND, OVERLAP, FLOW_X, FLOW_Y = range(4)
#: A pixel follows the flow for this many steps, and then inherits the sink of the pixel that it has reached.
FLOW_STEPS = 6
#: Steps are one pixel long, except where the flow is weaker than this.
WEAK_FLOW = 0.2

#: The points per contour. A contour with at most this many corners reproduces its pixels exactly.
CONTOUR_POINTS = 128
#: How far an object may extend beyond its basin where objects overlap, in network pixels.
_OVERLAP_RADIUS = 2
#: Marks an object's pixels until their component is labelled.
_UNVISITED = -1


@jit
def _find_centres(starts: np.ndarray, boxes: np.ndarray, component_ids: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return N x (y, x): for each component, the deep pixel that is nearest to its depth-weighted centroid."""
    centres = starts[:, 1:].copy()
    for index in range(len(starts)):
        rows = range(np.uint64(boxes[index, 1]), np.uint64(boxes[index, 3] + 1))
        columns = range(np.uint64(boxes[index, 0]), np.uint64(boxes[index, 2] + 1))
        sum_y = sum_x = total = 0.0
        for v in rows:
            for u in columns:
                weight = depth[v, u] * (component_ids[v, u] == index + 1)
                sum_y, sum_x, total = sum_y + weight * v, sum_x + weight * u, total + weight
        if total == 0:  # other components cover all of this one
            continue
        mean_y, mean_x, nearest = sum_y / total, sum_x / total, np.inf
        y, x = int(mean_y + 0.5), int(mean_x + 0.5)
        if (
            max(abs(y - mean_y), abs(x - mean_x)) < 0.499
            and component_ids[y, x] == index + 1
            and depth[y, x] >= _CENTRE_DEPTH
        ):
            centres[index, 0], centres[index, 1] = y, x  # the usual case: no other pixel is as near
            continue
        for v in rows:
            for u in columns:
                distance = (v - mean_y) ** 2 + (u - mean_x) ** 2
                if distance < nearest and component_ids[v, u] == index + 1 and depth[v, u] >= _CENTRE_DEPTH:
                    nearest, centres[index, 0], centres[index, 1] = distance, v, u
    return centres


@jit
def _search_breadth_first(
    unvisited: np.ndarray, stride: int, start: int, queue: np.ndarray
) -> tuple[np.int64, np.int64]:
    """Write the flat indices of the pixels connected to `start` to `queue`, nearest first.

    Return their count, and a bound that exceeds the distance in `queue` between any two neighbours. `unvisited` is a
    flat mask with rows of length `stride`, and is cleared.
    """
    bandwidth = np.int64(1)
    count, done = np.uint64(1), np.uint64(0)  # unsigned indices skip numba's check for negative ones
    queue[0], unvisited[start] = start, 0
    while done < count:
        origin = np.int64(queue[done])
        for step in (-1, 1, -stride, stride, -stride - 1, -stride + 1, stride - 1, stride + 1):
            pixel = np.uint64(origin + step)
            if unvisited[pixel]:
                queue[count], unvisited[pixel] = pixel, 0
                count += np.uint64(1)
        if np.int64(count - done) > bandwidth:
            bandwidth = np.int64(count - done)
        done += np.uint64(1)
    return np.int64(count), bandwidth


@jit(inline="always")
def _average_neighbours(heat: np.ndarray, pixel: np.uint64, stride: np.uint64) -> None:
    above, below, one = pixel - stride, pixel + stride, np.uint64(1)
    corners = (heat[above - one] + heat[above + one]) + (heat[below - one] + heat[below + one])
    heat[pixel] = 0.2 * ((heat[above] + heat[below]) + (heat[pixel - one] + heat[pixel + one])) + 0.05 * corners


@jit(fastmath={"contract"})
def _diffuse_heat(heat: np.ndarray, stride: int, pixels: np.ndarray, lag: int) -> None:
    """Run Gauss-Seidel sweeps over `pixels` of the flat image `heat`, whose rows have length `stride`.

    Each update waits for the one before it. So two sweeps run together, `lag` pixels apart, which gives the same result
    as long as no neighbours are that far apart in `pixels`.
    """
    row, count = np.uint64(stride), len(pixels)
    lag = min(lag, count)
    for _ in range(_SWEEPS // 2):
        for index in range(lag):
            _average_neighbours(heat, pixels[index], row)
        for index in range(count - lag):
            _average_neighbours(heat, pixels[np.uint64(index + lag)], row)
            _average_neighbours(heat, pixels[index], row)
        for index in range(count - lag, count):
            _average_neighbours(heat, pixels[np.uint64(index)], row)


@jit(fastmath={"contract"}, error_model="numpy")
def _compute_directions(heat: np.ndarray, stride: int, flow_x: np.ndarray, flow_y: np.ndarray) -> None:
    """Write the unit gradient of the flat image `heat`. Element 0 of the results is the pixel in row 1, column 1."""
    above, level, below = heat, heat[stride:], heat[2 * stride :]
    for i in range(len(below) - 2):
        falling, rising = below[i + 2] - above[i], above[i + 2] - below[i]
        dx = 2 * (level[i + 2] - level[i]) + falling + rising
        dy = 2 * (below[i + 1] - above[i + 1]) + falling - rising
        scale = 1 / (abs(dx) + abs(dy) + 1e-300)  # the squares of dx and dy would overflow
        x, y = np.float32(dx * scale), np.float32(dy * scale)
        inverse_length = np.float32(1) / np.sqrt(x * x + y * y + np.float32(1e-12))
        flow_x[i], flow_y[i] = x * inverse_length, y * inverse_length


@jit
def _fill_flows(
    padded_ids: np.ndarray, layers: np.ndarray, boxes: np.ndarray, centres: np.ndarray, flows: np.ndarray
) -> None:
    """Write the flows of each component, computed in a copy of its padded bounding box, which fits the CPU cache."""
    capacity = padded_ids[0].size
    heat, queue, unvisited = np.empty(capacity), np.empty(capacity, np.uint64), np.empty(capacity, np.bool_)
    flow_x, flow_y = np.empty(capacity, np.float32), np.empty(capacity, np.float32)
    for index in range(len(centres)):
        layer, left, top = padded_ids[layers[index]], np.uint64(boxes[index, 0]), np.uint64(boxes[index, 1])
        stride, rows = np.uint64(boxes[index, 2] + 3) - left, np.uint64(boxes[index, 3] + 3) - top
        for y in range(rows):
            for x in range(stride):
                is_inside = layer[top + y, left + x] == index + 1
                unvisited[y * stride + x], heat[y * stride + x] = is_inside, 1e-300 if is_inside else 0.0
        centre_y, centre_x = centres[index, 0] - boxes[index, 1], centres[index, 1] - boxes[index, 0]
        centre = (centre_y + 1) * np.int64(stride) + centre_x + 1
        count, bandwidth = _search_breadth_first(unvisited, np.int64(stride), centre, queue)
        heat[centre] = 1e300
        _diffuse_heat(heat, np.int64(stride), queue[1:count], bandwidth)
        _compute_directions(heat[: rows * stride], np.int64(stride), flow_x, flow_y)
        flow_x[centre_y * np.int64(stride) + centre_x] = flow_y[centre_y * np.int64(stride) + centre_x] = 0
        one = np.uint64(1)
        for y in range(rows - one - one):
            for x in range(stride - one - one):
                if layer[top + y + one, left + x + one] == index + 1:
                    flows[0, top + y, left + x] = flow_x[y * stride + x]
                    flows[1, top + y, left + x] = flow_y[y * stride + x]


def compute_target_flows(components: Components, component_ids: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return the (x, y) x H x W flows, 0 in the background. `component_ids` and `depth` are from `compute_depths`."""
    starts, boxes = np.ascontiguousarray(components.starts), np.ascontiguousarray(components.boxes)
    flows = np.zeros((2, *component_ids.shape), np.float32)
    _fill_flows(
        components.padded_ids, starts[:, 0].copy(), boxes, _find_centres(starts, boxes, component_ids, depth), flows
    )
    return flows


class BasinBorders(NamedTuple):
    #: K x 2 adjacent basins, and the divergence of their flows along each border, from -2 to 2.
    pairs: np.ndarray
    divergence: np.ndarray


@jit(fastmath=True, error_model="numpy")
def _follow_flows(pixels: np.ndarray, successors: np.ndarray, scratch: np.ndarray) -> None:
    """Write to `successors` the flat index of the pixel to which the flow moves each foreground pixel.

    `scratch` (4 x W) holds the positions and flows of one row. Its pixels advance together, so that the steps are
    vectorised.
    """
    height, width, _ = pixels.shape
    xs, ys, flows_x, flows_y = scratch[0], scratch[1], scratch[2], scratch[3]
    zero, one, max_x, max_y = np.float32(0), np.float32(1), np.float32(width - 1), np.float32(height - 1)
    # Unsigned indices skip numba's check for negative ones.
    values, pixel_stride, row_stride = pixels.reshape(-1), np.uint64(4), np.uint64(4 * width)
    for row in range(height):
        count = 0
        for column in range(width):
            if pixels[row, column, FOREGROUND] > 0:
                xs[count], ys[count] = column, row
                flows_x[count], flows_y[count] = pixels[row, column, FLOW_X], pixels[row, column, FLOW_Y]
                count += 1
        for step_index in range(FLOW_STEPS):
            for i in range(count if step_index else 0):
                left, top = np.int32(xs[i]), np.int32(ys[i])
                fraction_x, fraction_y = xs[i] - np.float32(left), ys[i] - np.float32(top)
                upper = np.uint64(top) * row_stride + np.uint64(left) * pixel_stride
                lower = upper + (row_stride if top < height - 1 else np.uint64(0))
                right = pixel_stride if left < width - 1 else np.uint64(0)
                x, y = np.uint64(FLOW_X), np.uint64(FLOW_Y)
                d = fraction_x * fraction_y
                b, c = fraction_x - d, fraction_y - d
                a = one - fraction_x - c
                dx = a * values[upper + x] + b * values[upper + right + x]
                dy = a * values[upper + y] + b * values[upper + right + y]
                dx += c * values[lower + x] + d * values[lower + right + x]
                dy += c * values[lower + y] + d * values[lower + right + y]
                flows_x[i], flows_y[i] = dx, dy
            for i in range(count):
                dx, dy = flows_x[i], flows_y[i]
                step = one / max(np.sqrt(dx * dx + dy * dy), np.float32(WEAK_FLOW))
                xs[i], ys[i] = min(max(xs[i] + step * dx, zero), max_x), min(max(ys[i] + step * dy, zero), max_y)
        count = 0
        for column in range(width):
            if pixels[row, column, FOREGROUND] > 0:
                successors[row * width + column] = int(ys[count] + 0.5) * width + int(xs[count] + 0.5)
                count += 1


@jit
def _find_sinks(successors: np.ndarray, sink: np.ndarray, is_sink: np.ndarray, path: np.ndarray) -> None:
    """Write to `sink` one of the pixels at which each foreground pixel's path ends, and mark all such pixels in
    `is_sink`.

    `successors` is -1 in the background, and `sink` must be initialised to -1.
    """
    unknown, on_path = -1, -2
    for start in range(len(successors)):
        if successors[start] < 0 or sink[start] != unknown:
            continue
        pixel, length = start, 0
        while sink[pixel] == unknown and successors[pixel] >= 0:
            sink[pixel], path[length] = on_path, pixel
            pixel, length = successors[pixel], length + 1
        end = sink[pixel]
        if end < 0:  # the path has formed a cycle or left the foreground
            end = pixel
            while pixel >= 0 and not is_sink[pixel]:
                is_sink[pixel], pixel = 1, successors[pixel]
        for i in range(length):
            sink[path[i]] = end


@jit
def _label_by_sink(sink: np.ndarray, clusters: np.ndarray) -> None:
    for pixel in range(len(sink)):
        sink[pixel] = clusters[sink[pixel]] if sink[pixel] >= 0 else 0


def find_basins(pixels: np.ndarray) -> tuple[np.ndarray, int]:
    """Return H x W basin ids (0 is background) and their count including 0. Nearly adjacent sinks are merged."""
    size = pixels.shape[:2]
    successors, basins, is_sink = np.full(size, -1, np.int32), np.full(size, -1, np.int32), np.zeros(size, np.uint8)
    _follow_flows(pixels, successors.ravel(), np.empty((4, size[1]), np.float32))
    _find_sinks(successors.ravel(), basins.ravel(), is_sink.ravel(), np.empty(basins.size, np.int32))
    count, clusters = cv2.connectedComponents(cv2.dilate(is_sink, np.ones((3, 3), np.uint8)))
    _label_by_sink(basins.ravel(), clusters.ravel())
    return basins, count


@jit
def _list_contacts(
    basins: np.ndarray, basin_count: int, pixels: np.ndarray, pairs: np.ndarray, divergence: np.ndarray
) -> int:
    """Write a pair id and the flow divergence for each two adjacent pixels of different basins. Return their count."""
    height, width = basins.shape
    contact_count = 0
    for y in range(height):
        for x in range(width):
            basin = np.int64(basins[y, x])
            if basin:
                for is_vertical in range(2):
                    v, u = min(y + is_vertical, height - 1), min(x + 1 - is_vertical, width - 1)
                    flow = FLOW_X + is_vertical
                    neighbour = np.int64(basins[v, u])
                    if neighbour and neighbour != basin:
                        pairs[contact_count] = (
                            basin * basin_count + neighbour if basin < neighbour else neighbour * basin_count + basin
                        )
                        divergence[contact_count] = pixels[v, u, flow] - pixels[y, x, flow]
                        contact_count += 1
    return contact_count


def find_borders(basins: np.ndarray, basin_count: int, pixels: np.ndarray) -> BasinBorders:
    max_contacts = 2 * np.count_nonzero(basins)
    contacts, divergence = np.empty(max_contacts, np.int64), np.empty(max_contacts)
    contact_count = _list_contacts(basins, basin_count, pixels, contacts, divergence)
    pairs, border, lengths = np.unique(contacts[:contact_count], return_inverse=True, return_counts=True)
    return BasinBorders(
        np.stack(np.divmod(pairs, basin_count), 1),
        np.bincount(border, divergence[:contact_count], len(pairs)) / lengths,
    )


@jit
def _accumulate_basins(
    basins: np.ndarray, pixels: np.ndarray, lengths: np.ndarray, areas: np.ndarray, boxes: np.ndarray
) -> None:
    for y in range(basins.shape[0]):
        for x in range(basins.shape[1]):
            i, dx, dy = np.uint32(basins[y, x]), pixels[y, x, FLOW_X], pixels[y, x, FLOW_Y]
            if i:
                areas[i] += 1
                lengths[i] += np.sqrt(dx * dx + dy * dy)
                boxes[i, 0], boxes[i, 1] = min(boxes[i, 0], x), min(boxes[i, 1], y)
                boxes[i, 2], boxes[i, 3] = max(boxes[i, 2], x), y


def measure_basins(basins: np.ndarray, count: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean flow length and the (left, top, right, bottom) box of each basin."""
    lengths, areas, boxes = np.zeros(count), np.zeros(count), np.zeros((count, 4), np.int64)
    boxes[:, :2] = max(basins.shape)
    _accumulate_basins(basins, pixels, lengths, areas, boxes)
    return lengths / np.maximum(areas, 1), boxes


def merge_basins(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return for each basin the lowest basin id that the K x 2 `pairs` connect it with."""
    roots = list(range(count))
    for first, second in pairs.tolist():
        while roots[first] != first:
            first = roots[first]
        while roots[second] != second:
            second = roots[second]
        roots[max(first, second)] = min(first, second)
    for basin in range(count):
        roots[basin] = roots[roots[basin]]
    return np.array(roots, np.int32)


@jit(fastmath=True)
def _draw_mask(
    basins: np.ndarray,
    pixels: np.ndarray,
    basin: int,
    window: np.ndarray,
    origin: tuple[int, int],
    scale: float,
    mask: np.ndarray,
) -> None:
    """Mark the pixels of the image's (left, top, right, bottom) `window` that are foreground, and either in `basin` or
    in an overlap. They are written to `mask` with a padding of zeros.
    """
    height, width = basins.shape
    rows, columns = window[3] - window[1], window[2] - window[0]
    for row in range(rows + 2):
        for column in range(columns + 2):
            mask[row, column] = 0
    if scale == 1:  # no interpolation
        for row in range(rows):
            for column in range(columns):
                v, u = np.uint32(window[1] + row - origin[1]), np.uint32(window[0] + column - origin[0])
                if pixels[v, u, FOREGROUND] > 0 and (basins[v, u] == basin or pixels[v, u, OVERLAP] > 0):
                    mask[row + 1, column + 1] = _UNVISITED
        return
    for row in range(rows):
        y = min(max((window[1] + row + 0.5) * scale - 0.5 - origin[1], 0.0), height - 1.0)
        top, bottom, fraction_y = np.uint32(y), np.uint32(min(y + 1, height - 1.0)), y - int(y)
        for column in range(columns):
            x = min(max((window[0] + column + 0.5) * scale - 0.5 - origin[0], 0.0), width - 1.0)
            left, right, fraction_x = np.uint32(x), np.uint32(min(x + 1, width - 1.0)), x - int(x)
            foreground = overlap = vote = 0.0
            for neighbour in range(4):
                v, vertical = (bottom, fraction_y) if neighbour & 2 else (top, 1 - fraction_y)
                u, horizontal = (right, fraction_x) if neighbour & 1 else (left, 1 - fraction_x)
                weight = horizontal * vertical
                foreground += weight * pixels[v, u, FOREGROUND]
                overlap += weight * pixels[v, u, OVERLAP]
                if basins[v, u]:
                    vote += weight if basins[v, u] == basin else -weight
            if foreground > 0 and (vote > 0 or overlap > 0):
                mask[row + 1, column + 1] = _UNVISITED


@jit
def _find_largest_component(mask: np.ndarray, rows: int, columns: int, queue: np.ndarray) -> tuple[int, int]:
    """Label the 8-connected components of the padded `mask`.

    Return the (y, x) of the largest one's first pixel, or (0, 0) if there is none. `queue` has space for the (y, x) of
    every pixel.
    """
    component_id = max_area = first_y = first_x = 0
    for y in range(1, rows + 1):
        for x in range(1, columns + 1):
            if mask[y, x] != _UNVISITED:
                continue
            component_id, area, head = component_id + 1, 1, 0
            mask[y, x], queue[0, 0], queue[0, 1] = component_id, y, x
            while head < area:
                for dy in range(-1, 2):
                    for dx in range(-1, 2):
                        v, u = np.uint32(queue[head, 0] + dy), np.uint32(queue[head, 1] + dx)
                        if mask[v, u] == _UNVISITED:
                            mask[v, u], queue[area, 0], queue[area, 1] = component_id, v, u
                            area += 1
                head += 1
            if area > max_area:
                max_area, first_y, first_x = area, y, x
    return first_y, first_x


@jit(error_model="numpy")
def _resample_path(path: np.ndarray, length: int, corner_points: np.ndarray, contour: np.ndarray) -> None:
    """Fill `contour` with points along the first `length` points of the closed `path`: all its corners if they fit,
    else evenly spaced points. `corner_points` is scratch space of the size of `path`.
    """
    point_count = len(contour)
    if length > point_count:
        corner_count = 0
        for i in range(length):
            previous_index, following_index, x, y = (i - 1) % length, (i + 1) % length, path[i, 0], path[i, 1]
            if (
                path[previous_index, 0] + path[following_index, 0] != 2 * x
                or path[previous_index, 1] + path[following_index, 1] != 2 * y
            ):
                corner_points[corner_count, 0], corner_points[corner_count, 1] = x, y
                corner_count += 1
        if corner_count <= point_count:
            path, length = corner_points, corner_count
    for i in range(length):
        start, end, next_index = i * point_count // length, (i + 1) * point_count // length, (i + 1) % length
        for point in range(start, end):
            fraction = (point - start) / (end - start)
            for axis in range(2):
                contour[point, axis] = path[i, axis] + fraction * (path[next_index, axis] - path[i, axis])


@jit
def _trace_contours(
    basins: np.ndarray,
    pixels: np.ndarray,
    basin_ids: np.ndarray,
    windows: np.ndarray,
    origin: tuple[int, int],
    scale: float,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    contours: np.ndarray,
    has_pixels: np.ndarray,
) -> None:
    mask, queue, path, corner_points = scratch
    for i in range(len(basin_ids)):
        window = windows[i]
        _draw_mask(basins, pixels, basin_ids[i], window, origin, scale, mask)
        y, x = _find_largest_component(mask, window[3] - window[1], window[2] - window[0], queue)
        if y:
            _resample_path(path, trace_border(mask, y, x, path), corner_points, contours[i])
            for point in range(CONTOUR_POINTS):
                contours[i, point, 0] += window[0] - 1
                contours[i, point, 1] += window[1] - 1
            has_pixels[i] = True


def trace_basins(
    basins: np.ndarray,
    pixels: np.ndarray,
    basin_ids: np.ndarray,
    boxes: np.ndarray,
    origin: tuple[int, int],
    scale: float,
    size: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the N x `CONTOUR_POINTS` x 2 contours of `basin_ids`, and whether each covers any pixel.

    `basins` and `pixels` start at the (x, y) `origin` of the image resized by `scale`, and `boxes` are those of the
    selected basins. Contours are in the pixels of the original image, which has `size`. Only the largest component of
    each basin is traced.
    """
    low = np.maximum(boxes[:, :2] - _OVERLAP_RADIUS, 0) + origin
    high = np.minimum(boxes[:, 2:] + 1 + _OVERLAP_RADIUS, basins.shape[::-1]) + origin
    windows = np.hstack([low / scale, np.minimum(np.ceil(high / scale), size[::-1])]).astype(np.int64)
    sides = (windows[:, 2:] - windows[:, :2]).clip(0)
    max_area = int(sides.prod(1).max(initial=0))
    mask, queue = np.empty(sides.max(0, initial=0)[::-1] + 2, np.int32), np.empty((max_area, 2), np.int32)
    path, corner_points = np.empty((2, 4 * max_area + 2, 2))
    contours, has_pixels = np.zeros((len(basin_ids), CONTOUR_POINTS, 2), np.float32), np.zeros(len(basin_ids), bool)
    _trace_contours(
        basins, pixels, basin_ids, windows, origin, scale, (mask, queue, path, corner_points), contours, has_pixels
    )
    return contours, has_pixels
