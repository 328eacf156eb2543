"""Segmentation of one plane: running the tile loop on its network input, and warning about the result."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.distributed.context import Context
from cpn.io.images.stack import Stack
from cpn.measurement.object_store import ObjectStore
from cpn.measurement.objects import Objects, SearchRegion
from cpn.measurement.options import Options, make_options, resolve_tile_sizes
from cpn.measurement.preprocessing import NetworkInput
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.loading import create_nucleus_loader
from cpn.prediction.false_objects import create_object_filter, may_be_empty
from cpn.prediction.inference import CellSeeds, DecodedImage, TiledDetection
from cpn.prediction.scale import get_default_scale, select_scale, should_estimate_scale
from cpn.prediction.tiling import get_max_object_length
from cpn.transforms.channels import ChannelSelection
from cpn.transforms.normalisation import DEBRIS_CONTRAST_RATIO, NormalisedPlane
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning, WarningCode

log = logging.getLogger(__name__)

#: An image is saturated if this fraction of its object area, or this fraction of all its pixels, is clipped.
_MAX_SATURATED_OBJECT_FRACTION, _MAX_SATURATED_IMAGE_FRACTION = 0.05, 0.01
#: Below this fraction, clipped pixels are treated as hot pixels or debris.
_HOT_PIXEL_FRACTION = 0.0005
#: `QualityMetrics.focus` is above 0.43 in sharp images of four public datasets, and about 0.3 after a 4 px blur.
_MIN_FOCUS = 0.35
#: Objects that need a smaller scale are so large that even sharp ones have little fine detail.
_MIN_SCALE_FOR_FOCUS = 0.45
#: The options that also apply to the nuclei of cells.
_NUCLEAR_OPTION_NAMES = {"tile", "overlap", "batch", "tta", "skip_blank", "z", "t"}


def _apply_options(model: LoadedModel, options: Options) -> LoadedModel:
    """Return `model` with its metadata overridden by the user's `options`. Idempotent."""
    stored, user_specified = model.metadata, options.model_dump(exclude_none=True)
    overrides = {
        key: user_specified[key] for key in ("data_norm_method", "channels", "axes", "stack") if key in user_specified
    }
    if stored.data_norm_method is None and options.data_norm_method is None:
        log.info(
            'This model does not store its normalisation method, so "cstm" is used; --set data_norm_method changes '
            "that."
        )
        overrides["data_norm_method"] = "cstm"
    score = user_specified.get("score_thresh", stored.thresholds.score)
    nms = user_specified.get("nms_thresh", stored.thresholds.nms)
    metadata = stored.replace_fields(**overrides, thresholds=stored.thresholds._replace(score=score, nms=nms))
    requested_count, in_channels = len(metadata.channels or []), model.detector.in_channels
    if requested_count > in_channels:
        raise InputError(
            f'"channels" lists {requested_count} channels, but the model takes {in_channels}. Select fewer channels, '
            'or combine some in an inner list, as in [["CD45","panCK"],"DAPI"].'
        )
    return replace(model, metadata=metadata)


def _resolve_nuclei_per_cell(models: Sequence[LoadedModel], options: Options) -> str:
    """Return the option `nuclei_per_cell`. It defaults to "one" if the second input of `models` is for nuclei."""
    is_supported = all(model.thresholds.finish and model.detector.in_channels >= 2 for model in models)
    roles = models[0].metadata.channel_roles
    mode = options.nuclei_per_cell or ("one" if is_supported and roles == ["cells", "nuclei"] else "off")
    if mode != "off" and (not is_supported or roles == ["nuclei"]):
        raise InputError(
            f'nuclei_per_cell ("{mode}") requires a whole-cell model with flow decoding and a second input channel for '
            "the nuclei, such as cells. Use such a model, or remove the option."
        )
    if mode == "off" and options.is_specified("nuclear_diameter"):
        raise InputError("nuclear_diameter applies only to the nuclei of whole cells. Use diameter instead.")
    return mode


class PlaneStores(NamedTuple):
    """The objects of a plane, and their nuclei if they are cells that were segmented with them."""

    objects: ObjectStore
    nuclei: ObjectStore | None

    def close(self) -> None:
        for store in self:
            if store is not None:
                store.close()


class Segmenter:
    """A model or an ensemble, validated against the user's options. Thread-safe."""

    def __init__(
        self,
        models: Sequence[LoadedModel],
        options: Options,
        get_nucleus_model: Callable[[], LoadedModel] | None = None,
    ) -> None:
        """Validate `options`. `get_nucleus_model` defaults to the built-in model on a CPU."""
        if len({model.detector.score_channels for model in models}) != 1:
            raise InputError("An ensemble needs one or more models with the same classes.")
        if len({tuple(names) for model in models if (names := model.metadata.class_names)}) > 1:
            raise InputError("These models have different class names. An ensemble needs the same classes.")
        if len({roles[0] for model in models if (roles := model.metadata.channel_roles)}) > 1:
            raise InputError(
                "An ensemble merges contours of the same objects, but these models segment cells and nuclei. Predict "
                "with each into a separate directory, and pass the cell results as --parents for the nuclei."
            )
        self._original_models = models
        #: The models with the options applied.
        self.models = [_apply_options(model, options) for model in models]
        self.options, self.metadata = options, self.models[0].metadata
        self.in_channels = models[0].detector.in_channels
        #: The image-independent default scale.
        self.scale = get_default_scale(self.models, options)
        #: "one", "many" or "off".
        self.nuclei_per_cell = _resolve_nuclei_per_cell(self.models, options)
        self.get_nucleus_model = get_nucleus_model or create_nucleus_loader()
        #: Replaces the selection of channels. In the option `channels`, an index may be taken for a channel's name.
        self.fixed_selection: ChannelSelection | None = None

    @cached_property
    def digests(self) -> list[str]:
        """The model digests that output directories store.

        They exclude `channel_roles`, which were added to the built-in `nuclei` after its release.
        """
        return [model.digest(model.metadata.replace_fields(channel_roles=None)) for model in self.models]

    @property
    def read_options(self) -> ReadOptions:
        """The options with which images are opened for these models."""
        metadata, options = self.metadata, self.options
        return ReadOptions(axes=metadata.axes, stack=metadata.stack, series=options.series, level=options.level)

    def with_options(self, options: Options) -> "Segmenter":
        """Return a segmenter with the same loaded networks and other `options`. `amp` is fixed at load time."""
        return Segmenter(self._original_models, options, self.get_nucleus_model)

    def create_nuclear_segmenter(self, selection: ChannelSelection) -> "Segmenter | None":
        """Return the segmenter for the nuclear channel of `selection`, or None if no nuclei are segmented."""
        if self.nuclei_per_cell == "off" or len(selection.inputs) < 2 or len(selection.inputs) > self.in_channels:
            return None
        values = self.options.model_dump(include=_NUCLEAR_OPTION_NAMES)
        segmenter = Segmenter(
            [self.get_nucleus_model()], make_options(values | {"diameter": self.options.nuclear_diameter})
        )
        segmenter.fixed_selection = ChannelSelection([selection.inputs[1]], selection.reason)
        return segmenter

    def _create_detection(self, network_input: NetworkInput, region: SearchRegion | None) -> TiledDetection:
        planes = network_input.normalised
        readers, object_filter = [plane.read for plane in planes], create_object_filter(self.models[0], planes[0])
        return TiledDetection(
            self.models, readers, planes[0].image.size, network_input.scale, self.options, region, object_filter
        )

    def _create_nuclear_detection(self, network_input: NetworkInput, region: SearchRegion | None) -> TiledDetection:
        segmenter = self.create_nuclear_segmenter(network_input.channel_selections[0])
        assert segmenter is not None and network_input.nuclei is not None
        detection = segmenter._create_detection(network_input.nuclei, None)
        if region is not None:
            detection.keep_tiles_near(region)
        return detection

    def detect_nuclei(self, network_input: NetworkInput, window: Window) -> Objects:
        """Return the nuclei of `detect_objects` that may overlap a small `window`, in the window's coordinates."""
        region = SearchRegion(network_input.normalised[0].image, [window.left, window.top, *window.size[::-1]])
        nuclei = self._create_nuclear_detection(network_input, region).run_in_memory()[0]
        return nuclei[window.intersects(nuclei.boxes)].translate(-window.left, -window.top)

    def detect_objects(
        self,
        network_input: NetworkInput,
        region: SearchRegion | None,
        context: Context,
        score_maps: bool = False,
        decoded: DecodedImage | None = None,
    ) -> PlaneStores:
        """Detect the objects in the plane of `network_input`, and return them in stores that the caller must close.

        The tiles are distributed over the ranks, and each receives all objects. `decoded` is from a `FirstPass`.
        """
        with ExitStack() as on_failure:

            def fill_store(detection: TiledDetection, options: Options, are_seeds: bool) -> ObjectStore:
                store = ObjectStore(detection.size, detection.models[0].detector.samples, context.scratch_directory)
                on_failure.enter_context(closing(store))
                offset = 0 if are_seeds else nuclear_tile_count
                pass_context = replace(context, progress=lambda done, _: context.report_progress(offset + done, total))
                detection.run(store, pass_context, score_maps and not are_seeds)
                store.filter_by_area(options.min_area, options.max_area, context)
                return store

            with context.communicator.synchronize_errors():
                detection, nuclei, nuclear_detection = self._create_detection(network_input, region), None, None
                if network_input.nuclei is not None:
                    nuclear_detection = self._create_nuclear_detection(network_input, region)
                if decoded is not None:
                    (nuclear_detection or detection).reuse_decoded(decoded)
            nuclear_tile_count = len(nuclear_detection.tiles) if nuclear_detection else 0
            total = nuclear_tile_count + len(detection.tiles)
            if nuclear_detection is not None:
                nuclei = fill_store(nuclear_detection, nuclear_detection.options, True)
                detection.seeds = CellSeeds(nuclei.load_objects, self.nuclei_per_cell == "one")
            objects = fill_store(detection, self.options, False)
            on_failure.pop_all()
        return PlaneStores(objects, nuclei)


def estimate_array_scale(model: LoadedModel, pixels: np.ndarray) -> float:
    """Return the scale that prediction selects for H x W x C normalised `pixels`."""
    size = pixels.shape[0], pixels.shape[1]
    return select_scale([model], Options(), lambda window: pixels[window.slices], size).factor


def segment_array(
    model: LoadedModel, pixels: np.ndarray, scale: float | None = None, nuclei: Objects | None = None
) -> Objects:
    """Segment H x W x C normalised `pixels`, and return the objects by descending weight.

    `scale` defaults to the one that prediction selects. Each of `nuclei` gets its own cell.
    """
    size, scale = (pixels.shape[0], pixels.shape[1]), scale or estimate_array_scale(model, pixels)
    seeds = None if nuclei is None else CellSeeds(lambda window: nuclei[window.intersects(nuclei.boxes)], True)
    detection = TiledDetection([model], [lambda window: pixels[window.slices]], size, scale, Options(), seeds=seeds)
    return detection.run_in_memory()[0]


def _check_truncated_objects(
    segmenter: Segmenter, lengths: np.ndarray, size: tuple[int, int], scale: float
) -> ImageWarning | None:
    tile, overlap = resolve_tile_sizes(segmenter.options.tile, segmenter.options.overlap)
    uses_flow_decoding = all(model.thresholds.finish for model in segmenter.models)
    max_length = max(overlap, get_max_object_length(tile)) if uses_flow_decoding else overlap
    oversized_count = int((lengths * scale > max_length).sum())
    if math.ceil(max(size) * scale) <= tile or not oversized_count:
        return None
    if uses_flow_decoding:
        cause, remedy = f"too long for tiles of {tile} px", f"--tile {2 * tile}"
    else:
        required_overlap = math.ceil(1.25 * lengths.max() * scale)
        cause, remedy = f"larger than the tiles' overlap of {overlap} px", f"--overlap {required_overlap}"
        if 2 * required_overlap > tile:
            remedy += f" --tile {2 * required_overlap}"
    return WarningCode.OBJECTS_MAY_BE_CUT.create_warning(count=oversized_count, cause=cause, flags=remedy)


def check_plane(plane: NormalisedPlane, scale: float, lengths: np.ndarray, plane_count: int = 1) -> list[ImageWarning]:
    """Return the warnings about the pixels of `plane`. `lengths` are the longer box sides of the objects in
    `plane_count` such planes.
    """
    quality = plane.quality
    if quality.is_empty or (not len(lengths) and may_be_empty(plane)):
        return [WarningCode.EMPTY.create_warning()]
    warnings = [] if len(lengths) else [WarningCode.NO_OBJECTS.create_warning()]
    coverage = np.square(lengths).sum() * np.pi / 4 / (plane_count * math.prod(plane.image.size))
    if quality.saturated_fraction > np.clip(
        _MAX_SATURATED_OBJECT_FRACTION * coverage, _HOT_PIXEL_FRACTION, _MAX_SATURATED_IMAGE_FRACTION
    ):
        warnings.append(WarningCode.SATURATED.create_warning(percentage=100 * quality.saturated_fraction))
    if quality.has_debris and len(lengths):
        warnings.append(WarningCode.DEBRIS.create_warning(ratio=DEBRIS_CONTRAST_RATIO))
    if quality.focus is not None and quality.focus < _MIN_FOCUS and scale > _MIN_SCALE_FOR_FOCUS:
        warnings.append(WarningCode.OUT_OF_FOCUS.create_warning())
    return warnings


def check_network_input(
    segmenter: Segmenter, network_input: NetworkInput, stack: Stack, lengths: np.ndarray
) -> list[ImageWarning]:
    """Return the warnings about the channels, scale and polarity, given the longer box side of each object."""
    quality, scale = network_input.normalised[0].quality, network_input.scale_selection
    warnings = [selection.warning for selection in network_input.channel_selections]
    if len(lengths) or scale.reason == "experiment":
        warnings.append(scale.warning)
    if len(lengths) and not quality.is_empty:
        if quality.is_first_channel_empty and segmenter.metadata.channel_roles == ["cells", "nuclei"]:
            warnings.append(WarningCode.CHANNEL_EMPTY.create_warning())
        elif should_estimate_scale(segmenter.models[0], segmenter.options) and not scale.is_estimated:
            warnings.append(WarningCode.SCALE_UNCLEAR.create_warning(cause="it could not be measured"))
        if quality.is_polarity_ambiguous:
            polarity = "dark on a bright" if quality.inverted else "bright on a dark"
            warnings.append(WarningCode.POLARITY_UNCLEAR.create_warning(polarity=polarity))
    warnings.append(_check_truncated_objects(segmenter, lengths, stack.size, scale.factor))
    return list(dict.fromkeys(warning for warning in warnings if warning is not None))
