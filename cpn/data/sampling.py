"""Selection of the image and crop for each position of an epoch. A sample is a function of (seed, epoch, position)."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpn.config.settings import ResolvedConfig
from cpn.data.augmentation import add_object_copies, augment_sample
from cpn.data.cache import ExampleCache
from cpn.data.records import Example, Record, SimulatedRecord, UserRecord, seed_global_generators
from cpn.data.splits import Source
from cpn.data.targets import COUNTERS, TeacherScores, make_size_targets, make_targets
from cpn.io.annotations.pseudo_labels import PseudoLabelFile
from cpn.ops.components import find_components
from cpn.ops.diameters import DEFAULT_DIAMETER, SIZE_BINS, compute_scale
from cpn.ops.warp import get_antialias_blur, view_aligned, warp_image, warp_labels
from cpn.ops.windows import Window
from cpn.transforms.normalisation import fill_channels, get_fill_value
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_RESCALE = 4.0
_SIZE_HEAD_CROP_FRACTION = 0.25
#: The standard deviation of a simulated scene's log diameter. With a narrow range, a network takes a bundle of thin
#: rods for one object of the usual size, and its size head confirms that.
_SIMULATED_LOG_SPREAD = 0.33
_MAX_REPLACEMENTS = 100
#: A crop whose objects differ from the target diameter by more than this factor trains only the size head.
_MAX_CONTOUR_SCALE_RATIO = 2.5


@dataclass(frozen=True)
class Crop:
    """One transform for the H x W x C values of `window` in an image, its labels and a teacher's score map."""

    window: Window
    #: The affine map from crop pixels to window coordinates.
    matrix: np.ndarray
    size: tuple[int, int]
    blur: float

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        if (view := view_aligned(pixels, self.matrix, self.size)) is not None:
            return view.astype(np.float32, order="C")
        return warp_image(pixels, self.matrix, self.size, self.blur)

    @property
    def scale(self) -> float:
        """The factor by which the crop enlarges the image."""
        return _compute_scale(self.matrix)

    def transform_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the crop's labels, and the mask of its pixels outside the image."""
        return warp_labels(labels, self.matrix, self.size)


def _compute_scale(linear: np.ndarray) -> float:
    return 1 / math.sqrt(abs(linear[0, 0] * linear[1, 1] - linear[0, 1] * linear[1, 0]))


def _make_crop(image_size: tuple[int, int], size: tuple[int, int], linear: np.ndarray, position: np.ndarray) -> Crop:
    """Return a crop at `position` that lies inside the image as far as it fits.

    The 2 x 2 matrix `linear` maps offsets in the crop to offsets in the image.
    """
    sigma, margin = get_antialias_blur(_compute_scale(linear))
    is_rotated = int(np.count_nonzero(linear)) > 2
    (height, width), starts, stops, rows = size, [], [], []
    # Python floats are several times as fast here as arrays of two elements.
    for (per_x, per_y), length, fraction in zip(linear.tolist(), image_size[::-1], position.tolist(), strict=True):
        extent = abs(per_x) * width + abs(per_y) * height
        slack = length - extent
        low = math.floor(fraction * (math.floor(slack) + 1)) if slack >= 0 else slack / 2 * is_rotated
        starts.append(max(math.floor(low) - margin, 0))
        stops.append(min(math.ceil(low + extent) + margin, length))
        shift = low + (extent - 1) / 2 - starts[-1] - (per_x * (width - 1) + per_y * (height - 1)) / 2
        rows.append((per_x, per_y, shift))
    return Crop(Window(starts[1], starts[0], stops[1], stops[0]), np.array(rows), size, sigma)


def _draw_resize_factor(labels: np.ndarray, scale: float, config: ResolvedConfig, rng: np.random.Generator) -> float:
    """Draw a factor that keeps objects within the configured sizes, and shrinks none that is already too small."""
    boxes = find_components(labels).boxes
    lengths = ((boxes[:, 2:] - boxes[:, :2]).max(1) + 1) * scale
    is_complete = (boxes[:, :2] > 0).all(1) & (boxes[:, 2] < labels.shape[1] - 1) & (boxes[:, 3] < labels.shape[0] - 1)
    low, high = 1 / MAX_RESCALE, MAX_RESCALE
    if len(lengths):
        low = max(
            low,
            min(1.0, (config.dyn_resize_min or 0) / lengths[is_complete if is_complete.any() else slice(None)].min()),
        )
        high = min(high, max(low, (config.dyn_resize_max or math.inf) / lengths.max()))
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def get_network_scale(example: Example, config: ResolvedConfig) -> float:
    """Return the factor by which the image of `example` is rescaled for the network."""
    if config.diameter is None or example.sizes is None:
        return config.rescale
    return compute_scale(example.sizes.diameter, config.diameter, config.rescale)


def _draw_position(
    example: Example, config: ResolvedConfig, linear: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a crop position (x, y) from 0 to 1. The last attempt is always accepted, so empty crops still occur."""
    for _ in range(config.crop_tries - 1):
        position = rng.random(2)
        window = _make_crop(example.image.size, config.crop_shape, linear, position).window
        if (example.read_ids(window.expand(-min(window.size) // 4 + 1).clip(example.image.size)) > 0).any():
            return position
    return rng.random(2)


def draw_size_head_diameter(config: ResolvedConfig, rng: np.random.Generator) -> float | None:
    """Draw a diameter from the whole range of `SIZE_BINS` if the crop trains a size head, or else return None."""
    if not config.size_head or rng.random() >= _SIZE_HEAD_CROP_FRACTION:
        return None
    return math.exp(rng.uniform(math.log(SIZE_BINS[0]), math.log(SIZE_BINS[-1])))


def draw_crop(example: Example, config: ResolvedConfig, rng: np.random.Generator) -> Crop:
    scale = get_network_scale(example, config)
    if (diameter := draw_size_head_diameter(config, rng)) and example.sizes is not None:
        scale = diameter / example.sizes.diameter
    transpose, flip_x, flip_y = (draw < 0.5 and config.aug_plan is not None for draw in rng.random(3).tolist())
    rows = [(-1 if flip_x else 1) / scale, 0], [0, (-1 if flip_y else 1) / scale]
    linear = np.array(rows[::-1] if transpose else rows)
    position = _draw_position(example, config, linear, rng)
    if diameter is not None:
        return _make_crop(example.image.size, config.crop_shape, linear, position)
    if (config.dyn_resize_min or config.dyn_resize_max) and rng.random() < config.dyn_resize_probability:
        labels = example.read_ids(_make_crop(example.image.size, config.crop_shape, linear, position).window)
        factor = _draw_resize_factor(labels, scale, config, rng)
        aspect = math.exp(rng.normal(0, config.dyn_resize_aspect_std) / 2)
        linear = linear / [[factor / aspect], [factor * aspect]]
    elif config.aug_plan in ("strong", "tissue") and rng.random() < 0.5 * config.aug_probability:
        stretch = 0.2 if config.aug_plan == "tissue" else 0.06  # stroma and muscle have long nuclei
        angle, factor, aspect = rng.uniform(0, math.pi / 2), *np.exp(rng.normal(0, [0.25, stretch]))
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = rotation @ linear / [[factor / aspect], [factor * aspect]]
    return _make_crop(example.image.size, config.crop_shape, linear, position)


class RecordSampler:
    """Selects the record for each position of each epoch.

    A pass holds each source's images `repeats` times, or `draw` of them. An epoch is one pass, padded to whole steps
    from its own start. With `steps_per_epoch`, passes follow each other regardless of epochs.
    """

    def __init__(
        self, sources: Sequence[Source], seed: int, shuffle: bool, batch_size: int, steps_per_epoch: int | None
    ) -> None:
        self.sources, self.seed, self.shuffle = sources, seed, shuffle
        self.records = [record for source in sources for record in source.records]
        self.length = sum(source.draw or source.repeats * len(source.records) for source in sources)
        self.steps_per_epoch = steps_per_epoch or math.ceil(self.length / batch_size)
        self._epoch_length = None if steps_per_epoch is None else steps_per_epoch * batch_size
        self._current: tuple[int, np.ndarray] | None = None

    def _generate_pass_order(self, pass_index: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, pass_index])
        parts, offset = [], 0
        for source in self.sources:
            count = len(source.records)
            order = rng.permutation(count) if source.draw else np.arange(count)
            parts.append(offset + np.resize(order, source.draw or source.repeats * count))
            offset += count
        return rng.permutation(np.concatenate(parts)) if self.shuffle else np.concatenate(parts)

    def get_record(self, epoch: int, position: int) -> Record:
        pass_index, index = epoch, position % self.length
        if self._epoch_length is not None:
            pass_index, index = divmod(epoch * self._epoch_length + position, self.length)
        if self._current is None or self._current[0] != pass_index:
            self._current = pass_index, self._generate_pass_order(pass_index)
        return self.records[self._current[1][index]]


class _RawCrop(NamedTuple):
    """A crop before augmentation."""

    #: H x W x C normalised pixels, H x W x L labels, and the H x W mask of the pixels outside the image.
    image: np.ndarray
    labels: np.ndarray
    outside: np.ndarray
    is_photograph: bool
    #: The diameter of the image's typical object, in crop pixels; only for a size head.
    diameter: float | None
    classes: tuple[np.ndarray, np.ndarray] | None = None
    teacher_scores: TeacherScores | None = None


def _crop_example(example: Example, config: ResolvedConfig, rng: np.random.Generator) -> _RawCrop:
    crop = draw_crop(example, config, rng)
    image = crop.transform_image(example.read_normalised(crop.window, blend=rng.random()))
    labels = example.read_ids(crop.window)
    classes = example.get_object_classes(crop.window, labels)
    teacher_scores = None
    if isinstance(teacher := example.labels, PseudoLabelFile):
        teacher_scores = TeacherScores(
            teacher.scores, teacher.uncertainty, crop.transform_image(teacher.score_map.read(crop.window))[..., 0]
        )
    labels, outside = crop.transform_labels(labels)
    is_section = config.data_norm_method == "centred" and example.is_photograph  # already crowded
    if (
        config.aug_plan == "tissue"
        and classes is None
        and teacher_scores is None
        and not is_section
        and rng.random() < 0.5
    ):
        image, labels = add_object_copies(image, labels, rng)
    diameter = example.sizes.diameter * crop.scale if config.size_head and example.sizes else None
    return _RawCrop(image, labels, outside, example.is_photograph, diameter, classes, teacher_scores)


def _simulate_crop(record: SimulatedRecord, config: ResolvedConfig, rng: np.random.Generator) -> _RawCrop:
    """Simulate a new scene of the size of a crop."""
    target_diameter = config.diameter or DEFAULT_DIAMETER
    diameter = draw_size_head_diameter(config, rng) or target_diameter * math.exp(rng.normal(0, _SIMULATED_LOG_SPREAD))
    image, labels = record.simulate_scene(rng, config.crop_shape, diameter, config)
    image = record.normalise_scene(image, labels, config, blend=rng.random())
    return _RawCrop(image, labels, np.zeros(config.crop_shape, bool), image.shape[2] == 3, diameter)


def _build_sample(
    raw_crop: _RawCrop, config: ResolvedConfig, grid: tuple[int, int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Augment a crop, and return `image` (H x W x C) with its targets. Pixels beyond the image are ignored."""
    image, labels = augment_sample(raw_crop.image, raw_crop.labels, raw_crop.is_photograph, config, rng)
    if raw_crop.outside.any():
        image[raw_crop.outside] = get_fill_value(config.data_norm_method)
    if image.shape[2] == 1 and config.in_channels == 3:  # a view, which `pack_sample` converts only once
        image = np.broadcast_to(image, (*config.crop_shape, 3))
    sample = {"image": fill_channels(image, config.in_channels, config.data_norm_method)}
    if config.replicate_padding_probability:
        sample["has_replicate_padding"] = np.array(rng.random() < config.replicate_padding_probability)
    if config.size_head:
        diameter, target_diameter = raw_crop.diameter or DEFAULT_DIAMETER, config.diameter or DEFAULT_DIAMETER
        sample |= make_size_targets(labels, grid, diameter)
        if not 1 / _MAX_CONTOUR_SCALE_RATIO < diameter / target_diameter < _MAX_CONTOUR_SCALE_RATIO:
            labels = np.full_like(labels, -1)
    return make_targets(labels, grid, config, rng, raw_crop.classes, raw_crop.teacher_scores) | sample


def make_sample(
    example: Example, config: ResolvedConfig, grid: tuple[int, int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the image and the targets of a random crop of `example`."""
    return _build_sample(_crop_example(example, config, rng), config, grid, rng)


@dataclass
class SampleGenerator:
    config: ResolvedConfig
    grid: tuple[int, int]
    sampler: RecordSampler
    cache: ExampleCache

    def make_rng(self, epoch: int, position: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, epoch, position, 1])

    def __call__(self, epoch: int, position: int) -> dict[str, np.ndarray]:
        """Return the sample at `position` of `epoch`.

        With `skip_bad_files`, a random image replaces an unreadable one, and the sample's counters record that.
        """
        rng, record = self.make_rng(epoch, position), self.sampler.get_record(epoch, position)
        skipped_count = 0
        while True:
            if isinstance(record, SimulatedRecord):
                sample = _build_sample(_simulate_crop(record, self.config, rng), self.config, self.grid, rng)
                sample["counters"][COUNTERS.index("skipped_files")] = skipped_count
                return sample
            if isinstance(record, UserRecord):
                seed_global_generators(int(self.make_rng(epoch, position).integers(2**32)))
            try:
                example = self.cache.open(record)
                sample = make_sample(example, self.config, self.grid, rng)
            except InputError as error:
                if not self.config.skip_bad_files or skipped_count == _MAX_REPLACEMENTS:
                    raise
                log.debug("Skipped %s", error)
                record, skipped_count = self.sampler.records[rng.integers(len(self.sampler.records))], skipped_count + 1
            else:
                self.cache.store_example(record, example)
                sample["counters"][COUNTERS.index("skipped_files")] = skipped_count
                return sample
