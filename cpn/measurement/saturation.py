"""Detection of channels whose measured pixels are clipped at the upper limit of the camera or the file."""

from functools import cache

import numpy as np

from cpn.io.images.stack import Image
from cpn.measurement.features import get_channel_labels
from cpn.measurement.object_store import PlaneLabels
from cpn.ops.windows import get_sample_windows
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: A channel is saturated if this many measured pixels, and this fraction of the object area, are at its maximum.
_MIN_CLIPPED_PIXEL_COUNT, _MIN_CLIPPED_FRACTION = 16, 0.005
#: A clipped maximum is this many times as frequent as the next lower value. Unclipped values become rarer upwards.
_MIN_FREQUENCY_RATIO = 4
_FULL_SCALES = (255, 1023, 4095, 16383, 65535)


def _is_clipped(values: np.ndarray) -> bool:
    """Return whether the maximum of a channel's `values`, in row order, is a limit rather than a measurement."""
    maximum = values.max()
    lower_values = values[values < maximum]
    # The plateau of a drawn or thresholded image is no limit. Unlike camera data, such an image has no noise.
    if not len(lower_values) or (maximum not in _FULL_SCALES and (lower_values[1:] == lower_values[:-1]).mean() > 0.5):
        return False
    return len(values) - len(lower_values) > _MIN_FREQUENCY_RATIO * int((lower_values == lower_values.max()).sum())


def find_saturated_channels(plane_labels: PlaneLabels, image: Image, includes_surroundings: bool) -> dict[int, float]:
    """Return the fraction of all valid pixels that are clipped, by the index of each saturated channel.

    Only clipping within objects counts, unless rings or parents are measured, which `includes_surroundings` states. A
    large plane is sampled.
    """
    windows = get_sample_windows(image.size)
    pixels = np.concatenate([image.read(window) for window in windows])
    read_object_mask = cache(lambda: np.concatenate([plane_labels.read_labels(window) > 0 for window in windows]))
    fractions = {}
    for channel, values in enumerate(pixels.transpose(2, 0, 1)):
        is_maximum = values == np.fmax.reduce(values, None)
        if np.count_nonzero(is_maximum) < _MIN_CLIPPED_PIXEL_COUNT:  # the usual case, which needs no labels
            continue
        min_count = max(_MIN_CLIPPED_PIXEL_COUNT, _MIN_CLIPPED_FRACTION * np.count_nonzero(read_object_mask()))
        if np.count_nonzero(is_maximum if includes_surroundings else is_maximum & read_object_mask()) >= min_count:
            valid_values = values[np.isfinite(values)]
            if len(valid_values) and _is_clipped(valid_values):
                fractions[channel] = int(is_maximum.sum()) / len(valid_values)
    return fractions


class SaturationCheck:
    """Keeps one warning that names the saturated channels of all planes that have been checked."""

    def __init__(self) -> None:
        self._fractions: dict[int, float] = {}

    def check_plane(
        self, plane_labels: PlaneLabels, image: Image, includes_surroundings: bool, warnings: list[ImageWarning]
    ) -> None:
        """Replace the warning in `warnings` if `find_saturated_channels` finds a further channel."""
        fractions = find_saturated_channels(plane_labels, image, includes_surroundings)
        if fractions.keys() - self._fractions.keys():
            self._fractions.update(fractions)
            names = " and ".join(get_channel_labels(image)[channel] for channel in sorted(self._fractions))
            code, text = WarningCode.SATURATED.create_warning(percentage=100 * max(self._fractions.values()))
            warnings[:] = [warning for warning in warnings if warning.code != code]
            warnings.append(ImageWarning(code, f"in {names}, {text}"))
