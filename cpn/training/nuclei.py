"""The nuclei of labelled images, for models whose cells prediction segments with their nuclei."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cpn.config.settings import Config
from cpn.data.records import Example, Record
from cpn.data.splits import select_evenly_spaced
from cpn.measurement.objects import Objects
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import NO_EXPERIMENT, Preprocessing
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.loading import create_nucleus_loader
from cpn.prediction.network_input import normalise_input, prepare_input, prepare_nuclei
from cpn.prediction.segmenter import Segmenter
from cpn.transforms.channels import ChannelSelection, resolve_channel_indices
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)
#: The number of training images whose labels are compared with their nuclei, and the side length that is compared.
_COMPARED_IMAGE_COUNT, _COMPARED_SIDE = 4, 1024
#: Labels are cells with one nucleus each if there are this many per nucleus, and a nucleus covers at most this
#: fraction of the median one.
_MIN_CELLS_PER_NUCLEUS, _MAX_NUCLEAR_FRACTION = 0.75, 0.8


class ExampleNuclei(NamedTuple):
    """The nuclei in a window of an image, in the window's coordinates, and the scale of the image's cells."""

    objects: Objects
    cell_scale: float


def _get_training_channels(example: Example) -> ChannelSelection:
    config = example.config
    return ChannelSelection(resolve_channel_indices(example.image, config.channels, config.in_channels), "given")


@dataclass
class NucleusCache:
    """Detects the nuclei of each image once, since they do not depend on the weights in training."""

    get_nucleus_model: Callable[[], LoadedModel] = field(default_factory=create_nucleus_loader)
    _entries: dict[tuple[Record, Window], tuple[Preprocessing, Objects]] = field(default_factory=dict)

    def get_nuclei(self, model: LoadedModel, record: Record, example: Example, window: Window) -> ExampleNuclei | None:
        """Return the nuclei that prediction with `model` uses in `window` of `example`, or None if it uses none."""
        segmenter = Segmenter([model], Options(), self.get_nucleus_model)
        if segmenter.nuclei_per_cell == "off":
            return None
        segmenter.fixed_selection = _get_training_channels(example)
        if len(segmenter.fixed_selection.inputs) != model.detector.in_channels:
            return None
        preprocessing, nuclei = self._entries.get((record, window), (NO_EXPERIMENT, None))
        network_input = prepare_input(segmenter, example.image, preprocessing)
        if nuclei is None:
            nuclei = segmenter.detect_nuclei(network_input, window)
            nuclear_scale = network_input.preprocessing.nuclear_scale
            self._entries[record, window] = Preprocessing(nuclear_scale=nuclear_scale), nuclei
        return ExampleNuclei(nuclei, network_input.scale)


def _compare_with_nuclei(segmenter: Segmenter, example: Example) -> tuple[int, list[float]]:
    """Return the number of nuclei that are not ignored, and the nuclear fraction of each label that has a nucleus."""
    network_input = normalise_input(segmenter, example.image, NO_EXPERIMENT)
    if network_input.channels != list(_get_training_channels(example).inputs):
        return 0, []
    if (network_input := prepare_nuclei(segmenter, example.image, network_input)).nuclei is None:
        return 0, []
    window = Window.from_centre(example.image.size, _COMPARED_SIDE)
    nuclei = segmenter.detect_nuclei(network_input, window).render_labels(Window.from_size(window.size))
    layers = example.labels.read(window)
    labels = np.where((layers > 0).any(2), layers.max(2), layers.min(2))
    pairs, areas = np.unique(np.stack([nuclei[nuclei > 0], labels[nuclei > 0]], 1), axis=0, return_counts=True)
    # The last assignment to a nucleus is the label that covers most of it.
    containing = {pairs[index, 0]: (pairs[index, 1], areas[index]) for index in np.argsort(areas)}
    label_areas = dict(zip(*np.unique(labels, return_counts=True), strict=True))
    fractions = {label_id: area / label_areas[label_id] for label_id, area in containing.values() if label_id > 0}
    return sum(int(label_id >= 0) for label_id, _ in containing.values()), list(fractions.values())


def has_one_cell_per_nucleus(model: LoadedModel, config: Config, records: Sequence[Record]) -> bool:
    """Return whether the labels of `records` are the cells of the nuclei that prediction with `model` finds.

    They are not if they mark other structures, the nuclei themselves, only some cells, or cells with several nuclei.
    """
    segmenter, nucleus_count = Segmenter([model], Options()), 0
    fractions: list[float] = []
    for record in select_evenly_spaced(records, _COMPARED_IMAGE_COUNT):
        with suppress(InputError):  # the preflight checks report unreadable files
            image_nucleus_count, image_fractions = _compare_with_nuclei(segmenter, record.open(config))
            nucleus_count, fractions = nucleus_count + image_nucleus_count, fractions + image_fractions
    if not nucleus_count:
        return False
    cell_count = len(fractions) if fractions and np.median(fractions) <= _MAX_NUCLEAR_FRACTION else 0
    is_paired = cell_count >= _MIN_CELLS_PER_NUCLEUS * nucleus_count
    log.info(
        "In the training images that were checked, %d of %d nuclei have a labelled cell of their own, so %s.",
        cell_count,
        nucleus_count,
        "the model gives each nucleus a cell" if is_paired else "the model does not segment nuclei by default",
    )
    return is_paired
