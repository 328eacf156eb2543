"""CPU kernels for batch normalisation with an optional ReLU.

torch's kernels vectorise over the channels of one pixel, which is slow for narrow layers. Here each row of the M x W
arrays holds several channels-last pixels, so that W is a multiple of the channel count C and fills the vector units.
Sums are accumulated in float64.
"""

import numpy as np

from cpn.ops.jit import jit


@jit(error_model="numpy")
def _sum_by_channel(columns: np.ndarray, sums: np.ndarray) -> None:
    """Add the 2 x W `columns` to the first 2 C entries of `sums`."""
    channel_count = len(sums) // 2
    for column in range(columns.shape[1]):
        sums[column % channel_count] += columns[0, column]
        sums[channel_count + column % channel_count] += columns[1, column]


@jit(error_model="numpy")
def accumulate_moments(rows: np.ndarray, columns: np.ndarray, sums: np.ndarray) -> None:
    """Add each channel's sum and sum of squares to `sums` (2 C + 1). `columns` is a 2 x W work array of zeros."""
    first, second = columns[0], columns[1]
    for index in range(len(rows)):
        row = rows[index]
        for column in range(len(row)):
            value = np.float64(row[column])
            first[column] += value
            second[column] += value * value
    _sum_by_channel(columns, sums)


@jit(error_model="numpy")
def normalise(rows: np.ndarray, table: np.ndarray, floor: float, result: np.ndarray) -> None:
    """Write max(`rows` * scale + shift, `floor`) to `result`, keeping NaN. `table` holds W scales and W shifts."""
    scale, shift = table[0], table[1]
    for index in range(len(rows)):
        row, output = rows[index], result[index]
        for column in range(len(row)):
            value = row[column] * scale[column] + shift[column]
            output[column] = floor if value <= floor else value


@jit(error_model="numpy")
def accumulate_gradient_sums(
    rows: np.ndarray, gradient: np.ndarray, table: np.ndarray, floor: float, columns: np.ndarray, sums: np.ndarray
) -> None:
    """Add each channel's sums of g and of g * `rows` to `sums` (2 C), where g is the `gradient` of the values that
    `normalise` left above `floor`."""
    scale, shift, first, second = table[0], table[1], columns[0], columns[1]
    for index in range(len(rows)):
        row, incoming = rows[index], gradient[index]
        for column in range(len(row)):
            value = np.float64(incoming[column])
            value = np.float64(0) if row[column] * scale[column] + shift[column] <= floor else value
            first[column] += value
            second[column] += value * row[column]
    _sum_by_channel(columns, sums)


@jit(error_model="numpy")
def compute_input_gradient(
    rows: np.ndarray, gradient: np.ndarray, table: np.ndarray, floor: float, correction: np.ndarray, result: np.ndarray
) -> None:
    """Write g * scale + `rows` * slope + offset to `result`. `correction` holds W slopes and W offsets."""
    scale, shift, slope, offset = table[0], table[1], correction[0], correction[1]
    for index in range(len(rows)):
        row, incoming, output = rows[index], gradient[index], result[index]
        for column in range(len(row)):
            through_statistics = row[column] * slope[column] + offset[column]
            total = incoming[column] * scale[column] + through_statistics
            output[column] = through_statistics if row[column] * scale[column] + shift[column] <= floor else total
