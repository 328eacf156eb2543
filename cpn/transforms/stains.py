"""Identification of the stains in a fluorescence image, by channel name or by pixel content."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.images.stack import Image, wrap_image_array
from cpn.ops.windows import Window
from cpn.transforms.artifacts import ArtifactMask
from cpn.transforms.channels import is_photograph
from cpn.transforms.contrast_stretch import BRIGHT_MEDIAN_THRESHOLD
from cpn.transforms.image_statistics import ImageStatistics

#: Per role, patterns for the names of its stains, the most specific first.
_STAIN_PATTERNS = {
    "nuclei": (
        r"dapi|hoe?chst|h ?33\d{3}|draq|nucblue|(?<![a-z])dna|to-?pro|h(a?)ematoxylin",
        r"nuc(?!leol|leopor|lear ?(pore|env|memb|lam))|h2[ab](?![.a]?x)|histone|chromatin",
        r"sytox|propidium|(?<![a-z])pi(?![a-z0-9])",  # these may stain only dead cells
    ),
    "cells": (
        r"cell ?(mask|tracker)|cyto(?!chrom)|membran|wga|calcein|(?<![a-z])cells?(?![a-z])",
        r"phalloidin|actin|cadherin|catenin|keratin|(?<![a-z])agp(?![a-z])",
        r"tubulin|vimentin|phase|bright ?field|transmi|(?<![a-z])(bf|dic|ph[12]?)(?![a-z0-9])",  # pH3 is a histone
    ),
}
#: Maximum side length at which the colours of an image are compared.
_DOWNSAMPLED_SIZE = 512
#: Intensities above this multiple of the typical object contrast, such as debris, are clipped.
_MAX_RELATIVE_INTENSITY = 2.0
#: Minimum correlation between the colours of one stain. A colour whose standard deviation is below this fraction of the
#: largest is ignored.
_MIN_STAIN_CORRELATION, _MIN_RELATIVE_DEVIATION = 0.8, 1 / 8
#: Minimum correlation between the colours of a dense or underexposed section, whose dyes absorb all of them.
_MIN_SECTION_CORRELATION = 0.45
#: The darkest tenth of an H&E section exceeds this natural optical density in green, and these ratios of that density
#: to the densities in blue and red.
_MIN_STAIN_DENSITY, _MIN_GREEN_EXCESS, _MIN_GREEN_TO_RED = 0.2, 1.2, 0.9


def find_channels_for_role(role: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match `role` ("nuclei" or "cells") most specifically."""
    for pattern in _STAIN_PATTERNS[role]:
        if matching := [index for index, name in enumerate(names) if re.search(pattern, name.casefold())]:
            return matching
    return []


def is_stain_of_all_nuclei(name: str) -> bool:
    """Return whether `name` is that of a DNA dye, rather than of a marker that some nuclei may lack."""
    return re.search(_STAIN_PATTERNS["nuclei"][0], name.casefold()) is not None


def _remove_artifacts(pixels: np.ndarray) -> list[np.ndarray]:
    """Return each channel of H x W x C `pixels` downsampled and flat-fielded, without padding, text or debris."""
    downsample_factor = max(1.0, max(pixels.shape[:2]) / _DOWNSAMPLED_SIZE)
    size = [max(2, round(length / downsample_factor)) for length in pixels.shape[1::-1]]
    # Padding and text are detected best across all channels, and before downsampling blurs them.
    pixels, artifact_mask = ArtifactMask.from_pixels(pixels).inpaint(pixels)
    channels = []
    for index in range(pixels.shape[2]):
        values = pixels[..., index].astype(np.float32)
        if artifact_mask is not None:
            values[artifact_mask[..., index]] = np.nan
        downsampled = wrap_image_array(
            cv2.resize(values, size, interpolation=cv2.INTER_AREA)[..., None], ReadOptions(axes="YXC")
        )
        image_statistics = ImageStatistics.from_image(downsampled, [0])
        corrected = image_statistics.read_corrected(downsampled, Window.from_size(downsampled.size))[0][..., 0]
        maximum = image_statistics.background[0] + _MAX_RELATIVE_INTENSITY * image_statistics.intensity.contrast[0]
        channels.append(corrected.clip(max=float(maximum)))
    return channels


def is_single_stain(image: Image) -> bool:
    """Return whether the three channels of a plane are the colours of one fluorescent stain or of a dark section."""
    pixels = image.planes.read_overview()[..., :3]
    sample = np.dstack(_remove_artifacts(pixels))
    # Averaging removes the noise, which would mask the correlation in a dim image.
    size = [max(2, min(pixels.shape[axis] // 4, sample.shape[axis])) for axis in (1, 0)]
    values = cv2.resize(sample, size, interpolation=cv2.INTER_AREA).reshape(-1, 3).T
    deviations = values.std(1)
    active_channels = values[deviations > _MIN_RELATIVE_DEVIATION * deviations.max()]
    if len(active_channels) < 2:  # true only for an RGB file; otherwise the other channels may be dim stains
        return image.is_rgb
    low, median, high = np.percentile(values, (1, 50, 99), axis=1)
    is_absorbing = (
        image.is_rgb and len(active_channels) == 3 and (median - low > BRIGHT_MEDIAN_THRESHOLD * (high - low)).any()
    )
    min_correlation = _MIN_SECTION_CORRELATION if is_absorbing else _MIN_STAIN_CORRELATION
    return (len(active_channels) == 3 or image.is_rgb) and bool(np.corrcoef(active_channels).min() > min_correlation)


def is_histology_section(image: Image) -> bool:
    """Return whether a plane is a photograph whose structures absorb green most, as haematoxylin and eosin do."""
    if not is_photograph(image):
        return False
    pixels = np.nan_to_num(image.sample_pixels()[::2, ::2, :3].reshape(-1, 3).astype(np.float32))
    pixels = pixels[pixels.min(1) > 0]
    if not len(pixels):
        return False
    # Densities relative to the brightest pixels do not depend on the colour of the lamp or the medium.
    densities = np.log(np.percentile(pixels, 99, axis=0) / pixels)
    red, green, blue = densities[densities[:, 1] >= np.percentile(densities[:, 1], 90)].mean(0)
    return bool(green > _MIN_STAIN_DENSITY and green > _MIN_GREEN_EXCESS * blue and green > _MIN_GREEN_TO_RED * red)


class ChannelFeatures(NamedTuple):
    """Appearance features of a channel. All range from 0 to 1, and are 0 for a channel that contains only noise."""

    #: The evidence that this is the stain of all nuclei, relative to the other channels.
    nuclear_score: float
    #: Fraction of the image that is foreground.
    coverage: float
    #: The evidence that this marks the membrane or the cytoplasm of some cells. Older records lack it.
    outline_score: float = 0.0
    #: 1 if the objects have shapes that rule out whole cells. Older records lack it.
    nuclear_shape_score: float = 0.0
