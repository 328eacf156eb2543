"""Records, each of which identifies one labelled image or one plane of a labelled stack and opens it as an example."""

import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.config.settings import Config
from cpn.data.pointwise import INTENSITY_SCALE, compress_signal, quantise_intensities
from cpn.data.simulation.scenes import simulate_cells, simulate_nuclei
from cpn.data.synthetic import synthetic_cells
from cpn.io.annotations.classes import ClassLookup, make_table_lookup, open_classes
from cpn.io.annotations.contour_labels import ContourLabels, LabelCanvas, open_contour_labels
from cpn.io.annotations.labels import LabelImage, LabelStack, open_label_stack, open_labels, wrap_label_array
from cpn.io.annotations.pseudo_labels import PseudoLabelFile, open_pseudo_label_file
from cpn.io.filenames import get_stem, is_contour_file, is_h5
from cpn.io.images import h5
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import Image, Stack, open_image, open_stack, wrap_image_array
from cpn.io.signatures import hash_signatures
from cpn.ops.components import find_components
from cpn.ops.diameters import DEFAULT_DIAMETER, compute_diameters, compute_weighted_median
from cpn.ops.windows import Window
from cpn.transforms.channels import is_photograph
from cpn.transforms.intensity_statistics import compute_signal, measure_intensity_statistics
from cpn.transforms.normalisation import NormalisedPlane, get_read_options
from cpn.utils.errors import InputError

#: Each has a `path`, a `size`, and `read(window)` for H x W x L IDs.
AnyLabels = LabelImage | ContourLabels | PseudoLabelFile

_2D_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")


class ObjectSizes(NamedTuple):
    """The sizes of a typical object, in pixels."""

    #: The diameter of a disc of the same area.
    diameter: float
    #: The longer side of its bounding box, and its area divided by that side.
    length: float
    thickness: float


def measure_object_sizes(labels: np.ndarray) -> ObjectSizes | None:
    """Measure the typical object of `labels` (H x W x L), or return None if there is no object.

    Medians are weighted by diameter, so small fragments count less.
    """
    components = find_components(labels)
    if not len(components.areas):
        return None
    diameters = compute_diameters(components.areas)
    lengths = (components.boxes[:, 2:] - components.boxes[:, :2]).max(1) + 1
    thicknesses = components.areas / lengths
    return ObjectSizes(*(compute_weighted_median(sizes, diameters) for sizes in (diameters, lengths, thicknesses)))


@dataclass
class Example:
    """An opened image with its labels. Pixels are decoded when they are first read."""

    image: Image
    labels: AnyLabels
    classes: ClassLookup | None
    config: Config

    def __post_init__(self) -> None:
        if self.image.size != self.labels.size:
            raise InputError(
                f"{self.image.path}: the image has shape {self.image.size}, but its labels {self.labels.path} have "
                f"{self.labels.size}. Export both at the same size."
            )

    @cached_property
    def normalised(self) -> NormalisedPlane:
        return NormalisedPlane.from_image(
            self.image, self.config.data_norm_method, self.config.channels, self.config.in_channels
        )

    @cached_property
    def _quantised_plane(self) -> np.ndarray:
        """The whole normalised image in fixed point. The cache stores it, so an image is normalised only once."""
        return quantise_intensities(self.normalised.read())

    def read_normalised(self, window: Window, blend: float) -> np.ndarray:
        """Return the H x W x C normalised pixels of `window` for training. `blend` is as in `NormalisedPlane.read`."""
        if self.image.planes.is_large or self.normalised.method == "rand-mix":
            return self.normalised.read(window, blend)
        pixels = self._quantised_plane[window.slices].astype(np.float32)
        pixels *= 1 / INTENSITY_SCALE
        return pixels

    @cached_property
    def _has_plain_ids(self) -> bool:
        """Whether the decoded label plane holds the IDs without conversion."""
        labels = self.labels
        if not isinstance(labels, LabelImage) or labels.planes.is_large or self.config.split_labels:
            return False
        return labels.planes.dtype.kind in "ui" and np.array_equal(labels.read(), labels.planes.read())

    def read_ids(self, window: Window) -> np.ndarray:
        """Return `labels.read(window)` in any integer type: a view of the decoded plane if it needs no conversion."""
        if self._has_plain_ids and isinstance(self.labels, LabelImage):
            return self.labels.planes.read(window)
        return self.labels.read(window)

    @cached_property
    def is_photograph(self) -> bool:
        """Whether the channels are the colours of transmitted light. Otherwise each is a stain, even in an RGB file."""
        return len(self.normalised.channels) == 3 and is_photograph(self.image)

    @cached_property
    def sizes(self) -> ObjectSizes | None:
        """The sizes of a typical object. Only the centre of a large image is measured."""
        return measure_object_sizes(self.labels.read(Window.from_centre(self.labels.size, 2048)))

    def get_object_classes(self, window: Window, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the sorted IDs in a window's `labels` and their classes, or None for a single-class network."""
        if self.classes is None:
            return None
        ids, classes = self.classes(window, labels.astype(np.int64, copy=False))
        if (invalid := (classes < 1) | (classes >= self.config.classes)).any():
            raise InputError(
                f"{self.labels.path}: object {ids[invalid][0]} has class {classes[invalid][0] or 'none'}, but classes "
                f'run from 1 to {self.config.classes - 1}. Give each object a class; "classes" counts the background '
                "too."
            )
        return ids, classes


@dataclass(frozen=True)
class Record:
    """The files of a labelled image. If `labels` is None, they are stored in the image file."""

    kind: Literal["labelled", "pseudo"]
    #: A path, or only a name for an in-memory image.
    image: str
    labels: str | None = None
    classes: str | None = None
    #: Set if `pattern` joins the image from several files. `image` is then the first of them.
    joined: FieldOfView | None = field(default=None, kw_only=True)

    @property
    def source(self) -> FieldOfView:
        """The image's file or joined files."""
        return self.joined or FieldOfView.from_path(self.image)

    @property
    def files(self) -> list[str]:
        image_files = self.joined.files if self.joined else (self.image,)
        return list(dict.fromkeys(filter(None, (*image_files, self.labels, self.classes))))

    @property
    def name(self) -> str:
        """The name for captions. That of `parent_record` also determines the split."""
        return self.joined.name if self.joined else get_stem(self.image)

    @property
    def parent_record(self) -> "Record":
        """The record of the stack for a plane, and otherwise this record."""
        return self

    def open(self, config: Config, class_names: Sequence[str] = ()) -> Example:
        """Open the files, reading only their headers. Classes that have names are numbered as in `class_names`."""
        read_options = get_read_options(config)
        image = open_image(self.source, read_options, config.in_channels)
        path = Path(self.labels or self.image)
        labels: AnyLabels
        if self.kind == "pseudo":
            labels = open_pseudo_label_file(path)
        elif is_contour_file(path):
            labels = open_contour_labels(path, LabelCanvas.from_image(image))
        else:
            labels = open_labels(path, read_options, image.size, image.orientation)
        return self._build_example(image, labels, config, class_names)

    def open_classes(self, labels: AnyLabels, config: Config, class_names: Sequence[str] = ()) -> ClassLookup | None:
        """Open the classes that are stored with `labels`, or return None if there are none."""
        if not self.files:
            return None
        if self.classes is None and isinstance(labels, ContourLabels):
            return labels.make_class_lookup(class_names)
        if self.classes is None and not (is_h5(labels.path) and "classes" in h5.list_datasets(labels.path)):
            return None
        stored = labels.read_stored if isinstance(labels, LabelImage) and config.split_labels else None
        return open_classes(
            Path(self.classes or labels.path), labels.size, get_read_options(config), stored, class_names
        )

    def _build_example(self, image: Image, labels: AnyLabels, config: Config, class_names: Sequence[str]) -> Example:
        if config.classes < 3:
            return Example(image, labels, None, config)
        if (classes := self.open_classes(labels, config, class_names)) is None:
            raise InputError(
                f'{labels.path}: "classes" is {config.classes}, but these objects have no classes. Add a file '
                'NAME_classes.csv (columns id, class), .json or .png beside the labels, a dataset "classes" to an H5 '
                "file, or a class to each contour."
            )
        return Example(image, labels, classes, config)


@dataclass(frozen=True)
class _ArrayRecord(Record):
    """An in-memory image."""

    kind: Literal["labelled"] = field(default="labelled", init=False)

    @property
    def files(self) -> list[str]:
        return []

    def from_arrays(self, item: Any, config: Config) -> Example:
        lengths = (3,) if config.classes > 2 else (2, 3)
        if not isinstance(item, tuple | list) or len(item) not in lengths:
            raise InputError(
                f"{self.image}: an item must be (image, labels), and with three classes or more "
                "(image, labels, classes)."
            )
        image = wrap_image_array(item[0], get_read_options(config), config.in_channels, self.image)
        labels = wrap_label_array(item[1], image.size, config.split_labels, self.image)
        classes = make_table_lookup(np.arange(1, len(item[2]) + 1), np.asarray(item[2])) if config.classes > 2 else None
        return Example(image, labels, classes, config)


@dataclass(frozen=True, kw_only=True)
class SyntheticRecord(_ArrayRecord):
    seed: int
    size: int

    def open(self, config: Config, class_names: Sequence[str] = ()) -> Example:
        return self.from_arrays(synthetic_cells(self.seed, self.size, config.classes), config)


@dataclass(frozen=True, kw_only=True)
class SimulatedRecord(_ArrayRecord):
    """A simulated image.

    `open` always returns the same scene, for validation. Training calls `simulate_scene` for each sample.
    """

    seed: int
    size: int
    objects: Literal["cells", "nuclei"]

    def open(self, config: Config, class_names: Sequence[str] = ()) -> Example:
        diameter = config.diameter if isinstance(config.diameter, float) else DEFAULT_DIAMETER
        diameter /= 1 if config.rescale == "auto" else config.rescale
        image, labels = self.simulate_scene(np.random.default_rng(self.seed), (self.size, self.size), diameter, config)
        return self._create_example(image, labels, config)

    def normalise_scene(self, image: np.ndarray, labels: np.ndarray, config: Config, blend: float) -> np.ndarray:
        """Normalise the `image` of `simulate_scene`. `blend` is as in `NormalisedPlane.read`.

        Under `centred`, the search for padding, text and hot pixels is skipped, since the simulator renders none.
        """
        if config.data_norm_method != "centred" or image.shape[2] == 3:
            return self._create_example(image, labels, config).normalised.read(blend=blend)
        size = image.shape[:2]
        return compress_signal(compute_signal(image, measure_intensity_statistics(image), Window.from_size(size), size))

    def simulate_scene(
        self, rng: np.random.Generator, size: tuple[int, int], diameter: float, config: Config
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the H x W x C image and the H x W x L labels of a new scene.

        Only a network with two channels gets scenes with a nuclear stain, and only one with three gets colours.
        """
        if config.classes > 2:
            raise InputError(
                f'Simulated objects have no classes, but "classes" is {config.classes}. Remove that source.'
            )
        simulate = simulate_cells if self.objects == "cells" else simulate_nuclei
        image, labels = simulate(rng, size, diameter)
        while image.shape[2] == 2 and config.in_channels != 2:
            image, labels = simulate(rng, size, diameter)
        if image.shape[2] == 3:
            image = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
            image = image if config.in_channels == 3 else image.mean(2, keepdims=True)
        return image, labels

    def _create_example(self, image: np.ndarray, labels: np.ndarray, config: Config) -> Example:
        pixels = wrap_image_array(image, ReadOptions(axes="YXC"), name=self.image)
        scene_config = config.model_copy(update={"channels": list(range(pixels.channel_count))})
        return Example(pixels, wrap_label_array(labels, pixels.size, False, self.image), None, scene_config)


@dataclass(frozen=True, kw_only=True)
class UserRecord(_ArrayRecord):
    """An item of the user's data set, which may return different arrays on each access."""

    items: Sequence[Any] = field(compare=False, repr=False)
    index: int

    def fetch_item(self) -> Sequence[Any]:
        """Return the image, its labels, and any classes from the data set."""
        item = self.items[self.index]
        return item if isinstance(item, tuple | list) else (item,)

    def open(self, config: Config, class_names: Sequence[str] = ()) -> Example:
        return self.from_arrays(self.fetch_item(), config)


def compute_array_checksum(values: Any) -> str:
    """Return a string that changes with the shape, the dtype or any value of an array."""
    array = np.ascontiguousarray(values)
    return f"{array.size}-{zlib.crc32(array.data, zlib.crc32(f'{array.shape}{array.dtype}'.encode())):08x}"


def seed_global_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, which a user's data set may use."""
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch after the block."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class LabelledStack:
    """A stack with its labels. Opening reads only headers."""

    image: Stack
    #: A stack of IDs, or a contour file.
    labels: LabelStack | Path

    @classmethod
    def from_record(cls, record: Record, config: Config) -> "LabelledStack":
        read_options, path = get_read_options(config), Path(record.labels or record.image)
        try:
            image = open_stack(record.source, read_options, config.in_channels)
        except InputError:
            # A file without axis metadata is treated as a volume only if its labels are one too.
            image = open_stack(record.source, read_options, config.in_channels, default_axes="Z")
            if is_contour_file(path) or image.depth > min(image.size):
                raise
        if is_contour_file(path) or image.frames * image.depth == 1:
            return cls(image, path)
        return cls(image, open_label_stack(path, read_options, reference=image))

    def open_plane_labels(self, t: int, z: int) -> LabelImage | ContourLabels:
        if isinstance(self.labels, LabelStack):
            return self.labels.get_plane(t, z)
        return open_contour_labels(self.labels, LabelCanvas.from_image(self.image.get_plane(t, z), all_planes=True))

    def list_labelled_planes(self) -> list[tuple[int, int]]:
        """Return the (t, z) of the labelled planes.

        Contours are often drawn on only a few planes, so the others cannot be assumed to be empty.
        """
        image, labels = self.image, self.labels
        planes = [(t, z) for t in range(image.frames) for z in range(image.depth)]
        if isinstance(labels, Path):
            return [plane for plane in planes if self.open_plane_labels(*plane).nbytes]
        return planes if labels.frames * labels.depth > 1 else []


@dataclass(frozen=True)
class MeasuredStack:
    """A stack with the intensity statistics that apply to all its planes."""

    stack: LabelledStack
    statistics: NormalisedPlane

    @classmethod
    def from_record(cls, record: Record, config: Config) -> "MeasuredStack":
        stack = LabelledStack.from_record(record, config)
        image, labels = stack.image, stack.labels
        if isinstance(labels, LabelStack) and (labels.frames, labels.depth) != (image.frames, image.depth):
            raise InputError(
                f"{labels.path}: has {labels.frames} frames of {labels.depth} planes, but its image {image.path} has "
                f"{image.frames} of {image.depth}. Export both with the same planes."
            )
        stack.open_plane_labels(0, 0)  # validates the IDs of the whole stack once
        return cls(
            stack, NormalisedPlane.from_image(stack.image, config.data_norm_method, config.channels, config.in_channels)
        )

    @property
    def readers(self) -> list[object]:
        """The objects through which every plane reads the files."""
        stacks = [part for part in (self.stack.image, self.stack.labels) if not isinstance(part, Path)]
        return [stack.planes.raw for stack in stacks]


#: The most recently opened stack, keyed by its files' state and the settings. Planes are mostly opened in order.
_cached_stack: tuple[tuple[Record, str, Config], MeasuredStack] | None = None


@dataclass(frozen=True, kw_only=True)
class PlaneRecord(Record):
    t: int
    z: int

    @property
    def parent_record(self) -> Record:
        return Record(self.kind, self.image, self.labels, self.classes, joined=self.joined)

    @property
    def name(self) -> str:
        return f"{super().name} t{self.t} z{self.z}" if self.t else f"{super().name} z{self.z}"

    def open_in_stack(self, measured: MeasuredStack, config: Config, class_names: Sequence[str] = ()) -> Example:
        image = measured.stack.image.get_plane(self.t, self.z)
        example = self._build_example(image, measured.stack.open_plane_labels(self.t, self.z), config, class_names)
        example.normalised = measured.statistics.with_plane(image)
        return example

    def open(self, config: Config, class_names: Sequence[str] = ()) -> Example:
        global _cached_stack
        key, cached = (self.parent_record, hash_signatures(self.files), config), _cached_stack
        if cached is None or cached[0] != key:
            cached = _cached_stack = key, MeasuredStack.from_record(self.parent_record, config)
        return self.open_in_stack(cached[1], config, class_names)


def list_plane_records(record: Record, config: Config) -> list[Record]:
    """Return a record for each labelled plane of a stack.

    Any other `record` is returned alone, and opening it reports its errors.
    """
    is_plain_file = type(record) is Record and record.kind == "labelled"
    is_bitmap = record.joined is None and record.image.lower().endswith(_2D_SUFFIXES)
    if config.stack is not None or not is_plain_file or is_bitmap:
        return [record]
    try:
        stack = LabelledStack.from_record(record, config)
        planes = stack.list_labelled_planes() if stack.image.frames * stack.image.depth > 1 else []
    except InputError:
        return [record]
    if not planes:
        return [record]
    return [
        PlaneRecord(record.kind, record.image, record.labels, record.classes, joined=record.joined, t=t, z=z)
        for t, z in planes
    ]
