"""Compiled kernels that measure objects in a window of a label image.

`labels` is H x W. `boxes` is N x (left, top, right, bottom) in window coordinates with exclusive ends, and box i
contains every pixel of the object `ids[i]`.
"""

import numpy as np

from cpn.ops.jit import jit

#: (dy, dx) steps at 0, 45, 90 and 135 degrees.
CROFTON_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
#: The median of integers is computed from a histogram if their range is within both limits.
_MAX_BINS, _MAX_BINS_PER_VALUE = 2**16, 16


@jit
def _compute_hull_edge(starts: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return, per row, the first column inside the convex hull of a shape whose rows begin at `starts`.

    As in scikit-image, the hull passes through the midpoints of pixel edges. Coordinates are doubled to remain
    integers.
    """
    xs, ys, count = np.empty(3 * len(starts), np.int64), np.empty(3 * len(starts), np.int64), 0
    for row in range(len(starts)):
        if not present[row]:
            continue
        for side in range(-1, 2):
            x, y = 2 * starts[row] - 1 + abs(side), 2 * row + side
            if count and ys[count - 1] == y:
                count -= 1
                x = min(x, xs[count])
            while count > 1:
                last, previous = count - 1, count - 2
                if (xs[last] - xs[previous]) * (y - ys[previous]) < (x - xs[previous]) * (ys[last] - ys[previous]):
                    break
                count -= 1
            xs[count], ys[count] = x, y
            count += 1
    edge, i = np.empty(len(starts), np.int64), 0
    for row in range(len(starts)):
        while ys[i + 1] < 2 * row:
            i += 1
        rise = ys[i + 1] - ys[i]
        edge[row] = -(-(xs[i] * rise + (xs[i + 1] - xs[i]) * (2 * row - ys[i])) // (2 * rise))
    return edge


@jit
def measure_shapes(labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return four arrays with the shape statistics of each object.

    They are the tight box; the sums of 1, x, y, xx, xy and yy relative to the corner of its box in `boxes`; the number
    of boundary crossings along each of `CROFTON_DIRECTIONS`; and the pixel count of the convex hull.
    """
    height, width = labels.shape
    tight_boxes, moments = boxes.copy(), np.zeros((len(ids), 6))
    crossings, hull_areas = np.zeros((len(ids), 4)), np.zeros(len(ids))
    for i in range(len(ids)):
        left, top, right, bottom = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        label, first_row, last_row, min_x, max_x = ids[i], -1, -1, right, left
        starts, ends = np.empty(bottom - top, np.int64), np.empty(bottom - top, np.int64)
        present = np.empty(bottom - top, np.bool_)
        for y in range(top, bottom):
            row, line, below = y - top, labels[y], labels[min(y + 1, height - 1)]
            present[row], x = False, left
            while True:
                while x < right and line[np.uint64(x)] != label:
                    x += 1
                if x >= right:
                    break
                start, shared_count = x, 0
                while x < right and line[np.uint64(x)] == label:
                    shared_count += below[np.uint64(x)] == label
                    x += 1
                # The pixels of the run from `start` to `x` that have a neighbour of the object in the next row.
                shared_45 = shared_count - (below[start] == label) + (x < width and below[x] == label)
                shared_135 = shared_count - (below[x - 1] == label) + (start > 0 and below[start - 1] == label)
                count, first, has_below = x - start, start - left, y + 1 < height
                sum_x = count * first + count * (count - 1) // 2
                sum_xx = count * first * (first + count - 1) + (count - 1) * count * (2 * count - 1) // 6
                for k, value in enumerate((count, sum_x, count * row, sum_xx, sum_x * row, count * row * row)):
                    moments[i, k] += value
                crossings[i, 0] += 1
                for k, shared in enumerate((shared_45, shared_count, shared_135)):
                    crossings[i, k + 1] += count - shared * has_below
                starts[row], ends[row], present[row] = starts[row] if present[row] else start, 1 - x, True
                first_row, last_row = row if first_row < 0 else first_row, row
                min_x, max_x = min(min_x, start), max(max_x, x - 1)
        if first_row >= 0:
            tight_boxes[i, 0], tight_boxes[i, 1] = min_x, top + first_row
            tight_boxes[i, 2], tight_boxes[i, 3] = max_x + 1, top + last_row + 1
            lefts = _compute_hull_edge(starts[first_row : last_row + 1], present[first_row : last_row + 1])
            mirrored_rights = _compute_hull_edge(ends[first_row : last_row + 1], present[first_row : last_row + 1])
            for row in range(len(lefts)):
                hull_areas[i] += max(1 - mirrored_rights[row] - lefts[row], 0)
    return tight_boxes, moments, crossings, hull_areas


@jit
def _quickselect(values: np.ndarray, rank: int) -> float:
    """Return the value of `rank` by Hoare's selection, which moves all smaller values before it."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, i, j = values[rank], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        low, high = i if j < rank else low, j if rank < i else high
    return values[rank]


@jit
def _compute_median(values: np.ndarray, low: float, high: float, is_integer: bool, bins: np.ndarray) -> float:
    """Return the median of `values`, which lie in [`low`, `high`] and may be reordered.

    `bins` is a scratch histogram that is all zeros before and after the call.
    """
    lower_rank, upper_rank = (len(values) - 1) // 2, len(values) // 2
    if not is_integer or high - low >= min(_MAX_BINS, _MAX_BINS_PER_VALUE * len(values)):
        upper, lower = _quickselect(values, upper_rank), low
        for i in range(lower_rank + 1):
            lower = max(lower, values[i])
        return (lower + upper) / 2
    for value in values:
        bins[np.uint32(value - low)] += 1
    bin_index, cumulative_count = 0, bins[0]
    while cumulative_count <= lower_rank:
        bin_index += 1
        cumulative_count += bins[bin_index]
    lower = low + bin_index
    while cumulative_count <= upper_rank:
        bin_index += 1
        cumulative_count += bins[bin_index]
    for i in range(int(high - low) + 1):
        bins[i] = 0
    return (lower + low + bin_index) / 2


@jit
def _collect_positions(labels: np.ndarray, label: int, box: np.ndarray, out: np.ndarray) -> int:
    """Write the flat positions of the pixels of `label` within `box` to `out`, and return their count."""
    count = 0
    for y in range(box[1], box[3]):
        row, start = labels[y, box[0] : box[2]], y * labels.shape[1] + box[0]
        for x in range(len(row)):
            out[np.uint64(count)] = start + x
            count += row[x] == label
    return count


@jit
def measure_intensities(
    labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray, pixels: np.ndarray, is_integer: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each object's pixel count, and its N x C x (sum, median, std, max, mean) of (H * W) x C `pixels`.

    `is_integer` means that the values are integers. Non-finite values are ignored; an object without finite values gets
    NaN.
    """
    max_box_area = 0
    for i in range(len(boxes)):
        max_box_area = max(max_box_area, (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1]))
    positions, values = np.empty(max_box_area + 1, np.uint64), np.empty(max_box_area)
    bins = np.zeros(min(_MAX_BINS, _MAX_BINS_PER_VALUE * max_box_area), np.int32)
    counts, result = np.zeros(len(ids), np.int64), np.full((len(ids), pixels.shape[1], 5), np.nan)
    for i in range(len(ids)):
        counts[i] = _collect_positions(labels, ids[i], boxes[i], positions)
        for channel in range(pixels.shape[1]):
            count = 0
            for k in range(counts[i]):
                value = values[np.uint64(count)] = np.float64(pixels[positions[k], channel])
                count += is_integer or np.isfinite(value)
            if not count:
                continue
            # Subtracting one of the values keeps the squares small, so that a single pass is accurate enough.
            origin = low = high = values[0]
            total = squares = 0.0
            for value in values[:count]:
                total, squares = total + (value - origin), squares + (value - origin) ** 2
                low, high = value if value < low else low, value if value > high else high
            result[i, channel, 0] = total + count * origin
            result[i, channel, 1] = _compute_median(values[:count], low, high, is_integer, bins)
            result[i, channel, 2] = np.sqrt(max(squares / count - (total / count) ** 2, 0.0))
            result[i, channel, 3] = high
            result[i, channel, 4] = (total + count * origin) / count
    return counts, result


@jit
def measure_stain_means(
    labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray, pixels: np.ndarray, amounts: np.ndarray
) -> np.ndarray:
    """Return the N x 3 mean stain amounts per object, with each pixel clipped at 0. An empty object gets NaN.

    `pixels` is H x W x 3, and `amounts[channel, value]` is the contribution of that channel value to each of the three
    stains.
    """
    means = np.full((len(ids), 3), np.nan)
    for i in range(len(ids)):
        count, first, second, third = 0, 0.0, 0.0, 0.0
        for y in range(boxes[i, 1], boxes[i, 3]):
            for x in range(boxes[i, 0], boxes[i, 2]):
                if labels[y, x] == ids[i]:
                    red, green, blue = pixels[y, x, 0], pixels[y, x, 1], pixels[y, x, 2]
                    count += 1
                    first += max(amounts[0, red, 0] + amounts[1, green, 0] + amounts[2, blue, 0], 0.0)
                    second += max(amounts[0, red, 1] + amounts[1, green, 1] + amounts[2, blue, 1], 0.0)
                    third += max(amounts[0, red, 2] + amounts[1, green, 2] + amounts[2, blue, 2], 0.0)
        if count:
            means[i, 0], means[i, 1], means[i, 2] = first / count, second / count, third / count
    return means
