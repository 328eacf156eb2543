"""Estimation of the `Preprocessing` that all images of one experiment share.

It comes from an evenly spaced sample of the images, so it is independent of the number of ranks and threads.
"""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cpn.distributed.context import Context, map_in_threads
from cpn.io.images.arrays import Array
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import Stack
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import (
    NO_EXPERIMENT,
    Preprocessing,
    ScaleSelection,
    get_evenly_spaced_indices,
    select_representative_plane,
)
from cpn.measurement.white_level import find_glass_level, pool_glass_levels
from cpn.prediction import scale
from cpn.prediction.cell_scale import estimate_cell_diameter
from cpn.prediction.channel_features import compute_channel_features
from cpn.prediction.channel_selection import (
    MIN_PANEL_CHANNELS,
    average_channel_features,
    match_stain_names,
    needs_channel_features,
)
from cpn.prediction.network_input import normalise_input, prepare_nuclei
from cpn.prediction.scale import DiameterEstimate
from cpn.prediction.segment import open_input
from cpn.prediction.segmenter import Segmenter
from cpn.transforms.normalisation import NormalisedPlane
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import WarningCode

#: Number of images sampled per experiment. The extended sample is added if too few of them contain objects.
_SAMPLE_SIZE, _EXTENDED_SAMPLE_SIZE, _MIN_ESTIMATE_COUNT = 8, 32, 3
#: A warning is issued unless this fraction of the sampled images contains objects of the selected size.
_MIN_AGREEMENT_FRACTION = 0.75


def get_experiment_key(source: FieldOfView | Array, stack: Stack, options: Options) -> str | None:
    """Return a key that all images of an experiment share, even after their files move, or None for a single image."""
    if stack.pixel_size is not None:
        return f"pixels of {stack.pixel_size[1]:.3g} um"
    if not isinstance(source, FieldOfView):
        return "arrays"  # those of one call
    plate, inside_plate, _ = source.path.rpartition(".zarr" + os.sep)
    if inside_plate:
        return f"plate {os.path.basename(plate)}"
    if options.pattern is not None:
        return "pattern"
    if source.series is not None:
        return f"file {os.path.basename(source.path)}"
    return "positions" if "position" in dict(source.columns) else None  # an acquisition with one file per position


class _Header(NamedTuple):
    """What the metadata of an image determine."""

    experiment_key: str | None
    needs_channel_features: bool
    may_be_brightfield: bool
    #: The scale from which the estimate starts; None if the scale is not estimated.
    initial_scale: ScaleSelection | None


@dataclass
class _ExperimentSampler:
    """Analyses images by index. All methods are collectives, and return the same value on every rank."""

    sources: Sequence[FieldOfView | Array]
    options: Options
    #: None if existing labels are measured.
    segmenter: Segmenter | None
    context: Context

    def map_images[Outcome](
        self, function: Callable[[int, Stack], Outcome], indices: Sequence[int]
    ) -> dict[int, Outcome]:
        """Apply `function` to the images at `indices`. Unreadable images are skipped, and reported when they are
        segmented.
        """
        communicator, segmenter = self.context.communicator, self.segmenter
        read_options, in_channels = (
            (segmenter.read_options, segmenter.in_channels) if segmenter else (self.options, None)
        )

        def try_image(index: int) -> dict[int, Outcome]:
            self.context.raise_if_stopped()
            try:
                opened_input = open_input(self.sources[index], self.options, read_options, in_channels)
                return {index: function(index, opened_input.stack)}
            except InputError:
                return {}

        with communicator.synchronize_errors():
            local_outcomes = list(
                map_in_threads(try_image, indices[communicator.rank :: communicator.size], self.context.threads)
            )
        outcomes = {
            index: outcome
            for rank_outcomes in communicator.all_gather(local_outcomes)
            for entry in rank_outcomes
            for index, outcome in entry.items()
        }
        return {index: outcomes[index] for index in indices if index in outcomes}

    def inspect_header(self, index: int, stack: Stack) -> _Header:
        experiment_key = get_experiment_key(self.sources[index], stack, self.options)
        models = self.segmenter.models if self.segmenter else []
        needs_features = bool(models) and needs_channel_features(models[0], stack)
        if experiment_key is None and needs_features and stack.channel_count >= MIN_PANEL_CHANNELS:
            experiment_key = "panel"  # its many channels identify an experiment
        if experiment_key is not None and needs_features:
            experiment_key += f", channels {', '.join(stack.channel_names or [str(stack.channel_count)])}"
        estimates_scale = models and scale.should_estimate_scale(models[0], self.options)
        initial_scale = scale.get_initial_scale(models, self.options, stack.pixel_size) if estimates_scale else None
        needs_features = needs_features and not match_stain_names(stack)
        return _Header(experiment_key, needs_features, stack.channel_count == 3, initial_scale)

    def fill_preprocessing(self, known: Preprocessing, image_indices: Sequence[int], header: _Header) -> Preprocessing:
        """Estimate the fields that `known` lacks from the images at `image_indices`."""
        sample = _sample_evenly(image_indices, _SAMPLE_SIZE)
        if header.needs_channel_features and known.channel_features is None:
            features = self.map_images(
                lambda _, stack: compute_channel_features(select_representative_plane(stack)), sample
            )
            known = replace(
                known, channel_features=average_channel_features([*features.values()]) if features else None
            )
        if header.may_be_brightfield and known.white_level is None:
            glass_levels = self.map_images(lambda _, stack: find_glass_level(stack), sample)
            known = replace(known, white_level=pool_glass_levels(glass_levels.values()))
        if self.segmenter and self.segmenter.nuclei_per_cell != "off" and known.nuclear_scale is None:
            known = self.estimate_scales_from_nuclei(image_indices, known, header.initial_scale)
        if self.segmenter and header.initial_scale is not None and known.scale is None:
            known = replace(
                known, scale=self.estimate_shared_scale(self.segmenter, image_indices, known, header.initial_scale)
            )
        return known

    def estimate_scales_from_nuclei(
        self, image_indices: Sequence[int], known: Preprocessing, initial_scale: ScaleSelection | None
    ) -> Preprocessing:
        """Add the scale of the cells' nuclei to `known`, and that of the cells if `initial_scale` is set."""
        segmenter, sample = self.segmenter, _sample_evenly(image_indices, _SAMPLE_SIZE)
        assert segmenter is not None
        selections = self.map_images(
            lambda _, stack: normalise_input(segmenter, stack, known).channel_selections, sample
        )
        nuclear_segmenters = (segmenter.create_nuclear_segmenter(first) for first, *_ in selections.values())
        if not (nuclear_segmenter := next(filter(None, nuclear_segmenters), None)):
            return known
        if not self.options.is_specified("nuclear_diameter"):
            nuclear_scale = self.estimate_shared_scale(
                nuclear_segmenter,
                image_indices,
                NO_EXPERIMENT,
                scale.get_initial_scale(nuclear_segmenter.models, nuclear_segmenter.options, None),
            )
            known = replace(known, nuclear_scale=nuclear_scale)
        if initial_scale is None or known.scale is not None:
            return known

        def estimate_image_diameter(index: int, stack: Stack) -> float | None:
            network_input = normalise_input(segmenter, stack, known, selections[index])
            return estimate_cell_diameter(segmenter, prepare_nuclei(segmenter, stack, network_input))

        if not (diameters := list(filter(None, self.map_images(estimate_image_diameter, list(selections)).values()))):
            return known
        factor = scale.compute_scale_factor(
            segmenter.models[0], self.options, statistics.median(diameters), initial_scale
        )
        return replace(known, scale=ScaleSelection(factor, "experiment"))

    def estimate_shared_scale(
        self,
        segmenter: Segmenter,
        image_indices: Sequence[int],
        preprocessing: Preprocessing,
        initial_scale: ScaleSelection,
    ) -> ScaleSelection:
        model, options = segmenter.models[0], segmenter.options

        def normalise_plane(stack: Stack) -> NormalisedPlane:
            return normalise_input(segmenter, stack, preprocessing).normalised[0]

        def estimate_image_diameter(_: int, stack: Stack) -> DiameterEstimate | None:
            plane = normalise_plane(stack)
            estimate = scale.try_estimate_diameter(model, options, plane.read, stack.size, initial_scale)
            return None if estimate is None or np.isinf(plane.noise_amplitude).all() else estimate

        estimates = self.map_images(estimate_image_diameter, _sample_evenly(image_indices, _SAMPLE_SIZE))
        if sum(item is not None for item in estimates.values()) < _MIN_ESTIMATE_COUNT:
            estimates |= self.map_images(
                estimate_image_diameter,
                [index for index in _sample_evenly(image_indices, _EXTENDED_SAMPLE_SIZE) if index not in estimates],
            )
        confident = {index: item for index, item in estimates.items() if item is not None}
        if not confident:
            return initial_scale
        groups = scale.cluster_diameters(list(confident.values()))
        candidates, best_index, warning = [statistics.median(group) for group in groups], 0, None
        if len(groups) > 1:
            # For example, foci in one condition and whole nuclei in another. Select the size that all images support.
            def compute_supports(_: int, stack: Stack) -> list[float]:
                read = normalise_plane(stack).read
                return [scale.compute_diameter_support(model, read, stack.size, diameter) for diameter in candidates]

            totals = np.sum(list(self.map_images(compute_supports, list(confident)).values()), axis=0) + np.zeros(
                len(groups)
            )
            best_index = max(range(len(groups)), key=lambda index: (totals[index], len(groups[index])))
        if len(groups[best_index]) < _MIN_AGREEMENT_FRACTION * len(confident):
            warning = WarningCode.UNLIKE_SIZES.create_warning(
                diameters=", ".join(f"{diameter:.0f}" for diameter in candidates), diameter=candidates[best_index]
            )
        return ScaleSelection(
            scale.compute_scale_factor(model, options, candidates[best_index], initial_scale), "experiment", warning
        )


def _sample_evenly(image_indices: Sequence[int], count: int) -> list[int]:
    return [image_indices[position] for position in get_evenly_spaced_indices(len(image_indices), count)]


def estimate_preprocessing(
    sources: Sequence[FieldOfView | Array],
    segmenter: Segmenter | Options,
    context: Context,
    previous: Mapping[str, Preprocessing] | None = None,
) -> list[Preprocessing]:
    """Return the `Preprocessing` of each image's experiment. A collective.

    To measure existing labels, pass the options as `segmenter`. `previous` maps experiment keys to the preprocessing of
    existing results, which is reused.
    """
    if isinstance(segmenter, Segmenter):
        sampler = _ExperimentSampler(sources, segmenter.options, segmenter, context)
    else:
        sampler = _ExperimentSampler(sources, segmenter, None, context)
    headers, experiments = sampler.map_images(sampler.inspect_header, range(len(sources))), defaultdict(list)
    for index, header in headers.items():
        if header.experiment_key is not None:
            experiments[header.experiment_key].append(index)
    preprocessing_per_image, previous = [NO_EXPERIMENT] * len(sources), previous or {}
    for experiment_key, image_indices in experiments.items():
        header = headers[image_indices[0]]
        stored = previous.get(experiment_key, NO_EXPERIMENT)
        preprocessing = replace(stored, experiment=experiment_key, scale=header.initial_scale and stored.scale)
        if len(image_indices) > 1:
            preprocessing = sampler.fill_preprocessing(preprocessing, image_indices, header)
        for index in image_indices:
            preprocessing_per_image[index] = preprocessing
    return preprocessing_per_image
