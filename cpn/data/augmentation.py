"""Augmentation of training crops: intensity changes, imaging artifacts, and the `tissue` plan.

The artifact functions take an H x W x C signal, in which the background is 0 and typical objects reach 1 or -1. The
`tissue` plan makes crops of nuclei as crowded as tissue and gives them histological stains. Rotations, flips and
rescaling are part of cropping, in `cpn.data.sampling`.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from cpn.config.settings import Config
from cpn.data.pointwise import add_shot_noise, apply_gamma, compress_signal, expand_signal

#: The fraction of crops that get each artifact.
_DEBRIS_RATE, _TEXT_RATE, _SATURATION_RATE, _JPEG_RATE, _PADDING_RATE = 0.06, 0.02, 0.06, 0.06, 0.03

#: A copy is skipped if other objects would occlude more than this fraction of it.
_MAX_OCCLUDED_FRACTION = 0.2
#: How much red, green and blue each dye absorbs (Ruifrok and Johnston, 2001).
_HAEMATOXYLIN, _EOSIN, _DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])

#: The probability that a grey crop is inverted.
_INVERSION_PROBABILITY = 0.1


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian blur to an H x W or H x W x C `image` of any dtype, and return float32 values."""
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma).reshape(image.shape)


def _blend_level(signal: np.ndarray, mask: np.ndarray, level: float) -> np.ndarray:
    return signal + mask[..., None] * (np.float32(level) - signal)


def _add_debris(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a jagged speck or a fibre that is far brighter or darker than any object."""
    mask = np.zeros(signal.shape[:2], np.uint8)
    centre, radius = rng.uniform(0, mask.shape[::-1]), rng.uniform(3, 22)
    if rng.random() < 0.3:
        path = centre + np.cumsum(rng.normal(rng.normal(0, 9, 2), 4, (10, 2)), 0)
        cv2.polylines(mask, [path.astype(np.int32)], False, 1, int(rng.integers(1, 5)))
    else:
        cv2.fillConvexPoly(mask, cv2.convexHull((centre + rng.uniform(-radius, radius, (7, 2))).astype(np.int32)), 1)
    level = rng.uniform(4, 12) * (1 if rng.random() < 0.75 else -1)
    return _blend_level(signal, _blur_image(mask, rng.uniform(0.3, 1.5)), level)


def _add_text(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a burnt-in timestamp or scale bar."""
    mask = np.zeros(signal.shape[:2], np.uint8)
    x, y = rng.integers((-20, 10), mask.shape[::-1]).tolist()
    text = "".join(rng.choice(list("0123456789:.umnhsDAPI "), 8))
    size = rng.uniform(0.4, 1.5)
    cv2.putText(mask, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, 1, int(1 + size * rng.uniform(0, 2.5)))
    if rng.random() < 0.5:
        cv2.rectangle(mask, (x, y + 6), (x + int(rng.integers(40, 120)), y + int(rng.integers(8, 16))), 1, -1)
    return _blend_level(
        signal, mask.astype(np.float32), np.exp(rng.uniform(0.2, 2.2)) * (1 if rng.random() < 0.7 else -1)
    )


def _add_jpeg_artifacts(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add the block and quantisation artifacts of an 8-bit JPEG file, in which a dim image has few grey levels."""
    quality, levels = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 98))], np.exp(rng.uniform(2, 4.4))
    planes = np.rint(128 + levels * signal).clip(0, 255).astype(np.uint8).transpose(2, 0, 1)
    decoded = [cv2.imdecode(cv2.imencode(".jpg", plane, quality)[1], cv2.IMREAD_GRAYSCALE) for plane in planes]
    return (np.stack(decoded, 2) - np.float32(128)) / np.float32(levels)


def _draw_padding_mask(size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return the H x W mask of a random half-plane, in which a stitched or registered image has no pixels."""
    angle = rng.integers(4) * np.pi / 2 + rng.choice([0, rng.normal(0, 0.3)])
    rows, columns = np.ogrid[: size[0], : size[1]]
    return (columns / size[1] - 0.5) * np.cos(angle) + (rows / size[0] - 0.5) * np.sin(angle) > rng.uniform(0, 0.45)


def add_random_artifacts(
    signal: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `signal` and its H x W x L `labels` with random artifacts. Only padding changes the labels."""
    debris, text, saturation, jpeg, padding = rng.random(5)
    if saturation < _SATURATION_RATE:
        signal = np.minimum(signal, np.float32(rng.uniform(0.45, 1)))
    if debris < _DEBRIS_RATE:
        signal = _add_debris(signal, rng)
    if text < _TEXT_RATE:
        signal = _add_text(signal, rng)
    if jpeg < _JPEG_RATE:
        signal = _add_jpeg_artifacts(signal, rng)
    if padding < _PADDING_RATE:
        valid = ~_draw_padding_mask(signal.shape, rng)[..., None]
        signal, labels = signal * valid, labels * valid
    return signal, labels


def _flip_and_shift(values: np.ndarray, flips: tuple[int, ...], shift: tuple[int, ...]) -> np.ndarray:
    return np.roll(np.flip(values, flips), shift, (0, 1))


def add_object_copies(image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Paste mirrored and shifted copies of objects into the gaps of `image` (H x W x C) and `labels` (H x W x L)."""
    ids, source = np.unique(np.pad(labels.max(2).clip(0), 1), return_inverse=True)
    source = source.reshape(np.add(image.shape[:2], 2))[1:-1, 1:-1]
    border = cv2.dilate((labels < 0).any(2).astype(np.uint8), None, borderValue=1) > 0
    areas = np.bincount(source.ravel(), minlength=len(ids))
    original, labels = image, labels.astype(np.int64)
    for _ in range(rng.integers(2, 14)):
        flips = tuple(np.flatnonzero(rng.random(2) < 0.5).tolist())
        shift = tuple(rng.integers(source.shape).tolist())
        copies, occupied = _flip_and_shift(source, flips, shift), (labels != 0).any(2)
        fits = np.bincount(copies[occupied], minlength=len(ids)) <= _MAX_OCCLUDED_FRACTION * areas
        # Exclude the background, and objects that the crop truncates.
        fits[0] = fits[copies[_flip_and_shift(border, flips, shift)]] = False
        visible = fits[copies] & ~occupied
        if visible.any():
            labels[visible, 0] = labels.max() + copies[visible]
            weight = np.maximum(_blur_image(visible, 0.7) * ~occupied, visible)[..., None]
            image = image + weight * (_flip_and_shift(original, flips, shift) - image)
    return image, labels


def _generate_grain(size: tuple[int, ...], length: float, rng: np.random.Generator, stretch: float = 1.0) -> np.ndarray:
    """Return H x W noise of about unit variance, whose grains are `length` wide and `stretch` times as long."""
    side = int(1.5 * max(size) / length) + 4
    angle = rng.uniform(0, np.pi)
    linear = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) / [[stretch], [1]] / length
    matrix = np.column_stack([linear, side / 2 - linear @ (size[1] / 2, size[0] / 2)])
    noise = rng.standard_normal((side, side), np.float32)
    return 1.4 * cv2.warpAffine(noise, matrix, size[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _draw_object_values(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an H x W map with one random value from 0 to 1 per object."""
    return rng.random(251, np.float32)[labels % 251]


def generate_chromatin_texture(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return H x W factors that add grains, spots and a pale interior to each object of `labels` (H x W)."""
    ids, kernel = labels.astype(np.float32), np.ones((3, 3), np.uint8)
    interior = (cv2.erode(ids, kernel) == cv2.dilate(ids, kernel)) & (labels > 0)
    depth = (2 * _blur_image(interior, rng.uniform(0.8, 2)) - 1).clip(0)
    pale = depth * (_draw_object_values(labels, rng) * rng.uniform(0, 1.2)).clip(max=0.75)
    grains = rng.uniform(0.05, 0.4) * _generate_grain(labels.shape, rng.uniform(1.2, 4), rng)
    spots = (_generate_grain(labels.shape, rng.uniform(3, 5), rng) - 1.2).clip(0, 0.6) * rng.uniform(-1, 1.5)
    return (1 - pale + interior * grains + depth * spots).clip(0.05)


def _draw_discs(nuclei: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an H x W mask of random ellipses between the `nuclei`."""
    cells = np.zeros(nuclei.shape, np.uint8)
    for x, y in rng.integers(nuclei.shape[::-1], size=(rng.integers(1, 12), 2)).tolist():
        cv2.ellipse(cells, (x, y), rng.integers(3, 11, 2).tolist(), rng.uniform(0, 180), 0, 360, 1, -1)
    return _blur_image(cells, 0.8) * (1 - nuclei)


def render_stained_section(grey: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render H x W bright nuclei and their `labels` as a stained section.

    The result is H x W x 3 from 0 to 1, stretched and inverted as by the normalisation `stained`.
    """
    size, inside = grey.shape, labels > 0
    ragged = _blur_image(inside, 1.5)
    ragged += rng.uniform(0, 1) * ragged * (1 - ragged) * _generate_grain(size, rng.uniform(2, 5), rng)
    nuclei = _blur_image(ragged > 0.45, 0.7)
    # Sections have uniform, sharp nuclei, so the image is blended with the labels.
    level = max(float(grey[inside].mean()) if inside.any() else 0.5, 0.05)
    label_weight = rng.uniform(0.1, 1)
    ids = labels.astype(np.float32)
    separation = 1 - 0.6 * (inside & (cv2.dilate(ids, np.ones((2, 2), np.uint8)) != ids))
    dye = (1 - label_weight) * (grey / level).clip(max=2) + label_weight * nuclei * separation * (
        0.6 + 0.8 * _draw_object_values(labels, rng)
    )
    dye = dye * generate_chromatin_texture(labels, rng)
    # Dense nuclei are uniform and dark, like those of lymphocytes.
    dense = nuclei * inside * (_draw_object_values(labels, rng) < rng.uniform(-0.2, 0.7))
    dye = dye + dense * (separation * rng.uniform(1.3, 2.6) - dye) * rng.uniform(0.6, 1)

    stretch = int(rng.choice([1, 1, 4, 10]))
    gaps = _generate_grain(size, rng.uniform(5, 30), rng, stretch**0.7) + 0.4 * _generate_grain(size, 3, rng, stretch)
    cytoplasm = rng.uniform(-1, 4) * _blur_image(inside, rng.uniform(3, 8))
    tissue = ((gaps + cytoplasm + rng.uniform(-0.3, 2.5)) * rng.uniform(0.7, 3)).clip(0, 1)
    fibres = 1 + rng.uniform(0.1, 0.55) * _generate_grain(size, rng.uniform(1.3, 5.5), rng, stretch)
    tissue = tissue * (fibres + rng.uniform(0, 0.35) * _generate_grain(size, rng.uniform(6, 30), rng, stretch)).clip(0)
    if rng.random() < 0.4:  # vacuoles, some with a rim
        holes = _draw_discs(nuclei, rng)
        tissue = (tissue + rng.uniform(0, 2.5) * _blur_image(holes, 2)) * (1 - holes)
    haze = rng.uniform(0.02, 0.35) + rng.uniform(0, 0.12) * cytoplasm.clip(0)
    haze = haze * tissue.clip(max=1.4) * (1 - 0.7 * nuclei)
    eosin = tissue.clip(max=1.5) * (1 - rng.uniform(0, 0.8) * nuclei)
    if rng.random() < 0.25:  # red blood cells
        eosin = eosin + rng.uniform(0.7, 2) * _draw_discs(nuclei, rng)

    faded_eosin = _EOSIN + rng.random() ** 2 * np.array([rng.uniform(0.1, 0.45), 0, rng.uniform(0.2, 0.8)])
    colours = np.stack([_HAEMATOXYLIN * rng.uniform(0.7, 2.2), faded_eosin * rng.uniform(0.1, 1.0)], 1)
    colours *= np.exp(rng.normal(0, 0.15, (3, 2)))
    if rng.random() < 0.12:  # an antibody stain: brown instead of eosin, in some nuclei or between them
        colours[:, 1] = _DAB * rng.uniform(0.5, 1.8)
        positive = nuclei * (_draw_object_values(labels, rng) < rng.uniform(-0.3, 0.9))
        dye, eosin = dye * (1 - 0.6 * positive), dye * positive + rng.uniform(0, 1.1) * eosin * (1 - nuclei)
    light = np.exp(-cv2.transform(_blur_image(np.stack([dye + haze, eosin], 2), rng.uniform(0.4, 1.4)), colours))
    light += np.float32(rng.uniform(0, 0.02)) * rng.standard_normal((*size, 1), np.float32)
    darkest = np.exp(-colours @ (rng.uniform(1.1, 2), rng.uniform(0.4, 1)))
    brightest = np.maximum(light.max((0, 1)) ** rng.random(), darkest + 0.1)
    return ((brightest - light) / (brightest - darkest)).clip(0, 1).astype(np.float32)


def _apply_power(image: np.ndarray, exponent: float) -> np.ndarray:
    """Raise `image` to `exponent` through `exp` and `log`, which NumPy vectorises on every CPU, unlike `**`."""
    return np.exp(np.log(image.clip(1e-9, 1)) * np.float32(exponent))


def _apply_tint(grey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Map `grey` to colours from black to white through a random tint."""
    return np.concatenate([_apply_power(grey, exponent) for exponent in np.exp(rng.uniform(-0.7, 0.7, 3))], axis=2)


def _shift_hue(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + rng.uniform(-40, 40)) % 360
    hsv[..., 1] = np.clip(hsv[..., 1] * rng.uniform(0.7, 1.3), 0, 1)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def augment_mild(image: np.ndarray, in_channels: int, is_photograph: bool, rng: np.random.Generator) -> np.ndarray:
    """Apply the `mild` plan to `image` (H x W x C, from 0 to 1).

    Colours change only in grey images and photographs, and only for a three-channel network.
    """
    blur, gamma, noise, tint, hue, shuffle = rng.random(6)
    is_grey = image.shape[2] == 1
    if blur < 0.4:
        image = _blur_image(image, rng.uniform(0.3, 1.2))
    if gamma < 0.66:
        image = _apply_power(image, rng.uniform(0.8, 1.2))
    if noise < 0.1:
        image = image + np.float32(rng.uniform(0.01, 0.04)) * rng.standard_normal(image.shape, np.float32)
    image = image.clip(0, 1)
    if in_channels == 3 and is_grey and tint < 0.1:
        image = _apply_tint(image, rng)
    if in_channels == image.shape[2] == 3 and (is_grey or is_photograph):
        if hue < 0.1:
            image = _shift_hue(image, rng).clip(0, 1)
        if shuffle < (0.2 if is_grey else 0.1):
            image = image[..., rng.permutation(3)]
    return image


def _generate_smooth_noise(size: tuple[int, ...], cell_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return H x W x 1 noise with a standard deviation near 1, which varies over about 1 / `cell_count` of the side."""
    coarse = rng.standard_normal((cell_count + 1, cell_count + 1), np.float32)
    return cv2.resize(coarse, size[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def _apply_stain(absorbance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render the grey `absorbance` as a dye of a random colour in transmitted light."""
    dye, light = rng.uniform(0.3, 1.0, 3), rng.uniform(0.75, 1.0) * rng.uniform(0.85, 1.0, 3)
    return cv2.transform(absorbance, np.column_stack([-light * dye / dye.max(), light]))


def _vary_acquisition(image: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomise focus, illumination, contrast and noise. Six `draws` from 0 to 1 select which of them change."""
    blur, gamma, shade, texture, contrast, noise = draws
    if blur < 0.2:
        image = _blur_image(image, rng.uniform(0.4, 1.6))
    if gamma < 0.6:
        image = _apply_power(image, np.exp(rng.normal(0, 0.25)))
    if texture < 0.2:
        cell_count = int(max(image.shape) / rng.uniform(3, 12))
        image = image * (1 + np.float32(rng.uniform(0.05, 0.25)) * _generate_smooth_noise(image.shape, cell_count, rng))
    if shade < 0.25:
        image = image + np.float32(rng.uniform(0.1, 0.5) * image.std()) * (
            1 + _generate_smooth_noise(image.shape, 3, rng)
        )
    if contrast < 0.6:
        mean, gain = image.mean(), np.exp(rng.normal(0, 0.35))
        image = image * np.float32(gain) + np.float32(max(0, mean - 0.3) * (1 - gain) + rng.uniform(-0.02, 0.08))
    if noise < 0.2:
        image = image + np.float32(rng.uniform(0.01, 0.05)) * rng.standard_normal(image.shape, np.float32)
    return image.clip(0, 1)


def augment_strong(image: np.ndarray, in_channels: int, is_photograph: bool, rng: np.random.Generator) -> np.ndarray:
    """Apply the `strong` plan, which imitates other microscopes and stains. See `augment_mild` for the arguments."""
    draws = rng.random(8)
    colour, invert = draws[6:]
    is_grey, is_rgb = image.shape[2] == 1, in_channels == 3
    image = _vary_acquisition(image, draws[:6], rng)
    if is_rgb and is_grey and colour < 0.15:
        return _apply_stain(image, rng) if colour < 0.1 else _apply_tint(image, rng)
    if is_rgb and is_photograph and colour < 0.7:
        if colour < 0.15:
            image = image.mean(2, keepdims=True)
        elif colour < 0.3:
            image = image[..., rng.permutation(3)]
        else:
            image = _shift_hue(image, rng).clip(0, 1)
    return 1 - image if invert < 0.1 else image


def _apply_false_colour(grey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Copy `grey` to one or two of three channels, as a viewer saves a fluorescent stain."""
    return grey * np.array([[0, 0, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0]], np.float32)[rng.integers(5)]


def augment_tissue(
    image: np.ndarray, labels: np.ndarray, in_channels: int, is_photograph: bool, rng: np.random.Generator
) -> np.ndarray:
    """Apply the `tissue` plan to nuclei normalised as `stained`: acquisition changes, chromatin and stained sections.

    Only images that `stained` would invert by mistake are inverted, since a network that detects dark spots as nuclei
    also detects the gaps in a section.
    """
    section, grainy, colour, invert = rng.random(4)
    is_grey, is_rgb = image.shape[2] == 1, in_channels == 3
    if is_rgb and ((is_grey and section < 0.4) or (is_photograph and section < 0.2)):
        return render_stained_section(image.mean(2), labels, rng)
    if grainy < 0.25:
        image = (image * generate_chromatin_texture(labels, rng)[..., None]).astype(np.float32)
    image = _vary_acquisition(image, rng.random(6), rng)
    if is_grey and invert < 0.3 and np.median(image) > 0.3 and (labels > 0).mean() > 0.35:
        return 1 - image
    if is_rgb and is_grey and colour < 0.08:
        return _apply_false_colour(image, rng)
    if is_rgb and is_photograph and colour < 0.6:
        return image.mean(2, keepdims=True) if colour < 0.1 else _shift_hue(image, rng).clip(0, 1)
    return image


def _add_tissue_appearance(
    signal: np.ndarray, labels: np.ndarray, in_channels: int, rng: np.random.Generator
) -> np.ndarray:
    """Randomly add chromatin texture to a grey `signal` of nuclei, or render bright nuclei as a stained section."""
    section, grainy = rng.random(2)
    if in_channels == 3 and section < 0.12 and signal[labels > 0].sum() > 0:
        absorbance = render_stained_section(signal[..., 0].clip(0), labels, rng)
        return np.float32(1.4) * (np.median(absorbance[::4, ::4], (0, 1)) - absorbance)
    return (signal * generate_chromatin_texture(labels, rng)[..., None]).astype(np.float32) if grainy < 0.2 else signal


def _vary_colours(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomise the dye and camera colours of a grey `signal`, or of that of a photograph."""
    draw = rng.random()
    if signal.shape[2] == 1:
        dye = rng.random(3, np.float32) ** 2
        return cv2.merge([signal * factor for factor in dye / dye.max()]) if draw < 0.06 else signal
    if draw < 0.08:
        return signal.mean(2, keepdims=True)
    return cv2.transform(signal, np.eye(3) + rng.normal(0, 0.13, (3, 3))) if draw < 0.7 else signal


def _repeat_along_row(channel_values: ArrayLike, image: np.ndarray) -> np.ndarray:
    """Return float32 `channel_values` for `image` (H x W x C) as W x C, which NumPy broadcasts far faster than C."""
    values = np.asarray(channel_values, np.float32)
    return values if len(values) == 1 else np.tile(values, (image.shape[1], 1))


def _vary_exposure(signal: np.ndarray, stain_count: int, rng: np.random.Generator) -> np.ndarray:
    """Randomise focus, illumination, contrast and noise, with a separate gain for each of `stain_count` stains."""
    blur, gamma, texture, gain, dim, offset, shade, noise = rng.random(8)
    if blur < 0.15:
        signal = _blur_image(signal, rng.uniform(0.4, 1.6))
    if gamma < 0.4:
        signal = apply_gamma(signal, np.exp(rng.normal(0, 0.2)))
    if texture < 0.15:
        cell_count = int(max(signal.shape) / rng.uniform(3, 12))
        signal = signal * (
            1 + np.float32(rng.uniform(0.05, 0.25)) * _generate_smooth_noise(signal.shape, cell_count, rng)
        )
    if dim < 0.15:
        signal = signal * np.exp(np.float32(0.5) * _generate_smooth_noise(signal.shape, 2, rng))
    if offset < 0.4:
        signal = signal + _repeat_along_row(rng.normal(0, 0.07, signal.shape[2]), signal)
    if shade < 0.2:
        signal = signal + np.float32(rng.uniform(0.02, 0.12)) * _generate_smooth_noise(signal.shape, 2, rng)
    if noise < 0.25:
        grain = rng.standard_normal(signal.shape, np.float32)
        if rng.random() < 0.3:  # as in an image that was enlarged
            grain = 2.5 * _blur_image(grain, 0.8)
        signal = add_shot_noise(signal, grain, floor=rng.uniform(0.1, 1), strength=np.exp(rng.uniform(-4, -1.4)))
    return signal * _repeat_along_row(np.exp(rng.normal(0, 0.35, stain_count)), signal) if gain < 0.6 else signal


def _augment_centred(
    image: np.ndarray, labels: np.ndarray, is_photograph: bool, config: Config, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the plan `strong` or `tissue` under the normalisation `centred`, to the signal before its compression."""
    signal = expand_signal(image)
    has_colours = is_photograph or signal.shape[2] == 1
    if config.aug_plan == "tissue" and signal.shape[2] == 1:
        signal = _add_tissue_appearance(signal, labels.max(2).clip(0), config.in_channels, rng)
    if has_colours and config.in_channels == 3:
        signal = _vary_colours(signal, rng)
    signal = _vary_exposure(signal, 1 if has_colours else signal.shape[2], rng)
    if signal.shape[2] == 1 and rng.random() < _INVERSION_PROBABILITY:
        signal = -signal
    signal, labels = add_random_artifacts(signal, labels, rng)
    return compress_signal(signal), labels


def augment_sample(
    image: np.ndarray, labels: np.ndarray, is_photograph: bool, config: Config, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the plan of `config` to a crop's `image` (H x W x C) and `labels` (H x W x L).

    Except in photographs, each channel is a separate stain, so channels are never mixed.
    """
    if config.aug_plan is None or (config.aug_probability < 1 and rng.random() >= config.aug_probability):
        return image, labels
    if config.aug_plan == "mild":
        return augment_mild(image, config.in_channels, is_photograph, rng), labels
    if config.data_norm_method == "centred":
        return _augment_centred(image, labels, is_photograph, config, rng)
    if config.aug_plan == "strong":
        return augment_strong(image, config.in_channels, is_photograph, rng), labels
    return augment_tissue(image, labels.max(2).clip(0), config.in_channels, is_photograph, rng), labels
