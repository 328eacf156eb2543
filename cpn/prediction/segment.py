"""Opening of a file or an array as a stack, with its mask and parent labels, and its segmentation into a `Result`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.distributed.context import Context, map_in_threads
from cpn.io.annotations.supplied_labels import SuppliedLabels, open_per_file_labels, open_supplied_labels
from cpn.io.filenames import is_contour_file
from cpn.io.images.arrays import Array
from cpn.io.images.fields import FieldOfView
from cpn.io.images.stack import Stack, open_stack
from cpn.measurement.from_labels import measure_labels
from cpn.measurement.label_objects import ScannedPlanes
from cpn.measurement.object_store import (
    LabelledPlanes,
    PlaneObjects,
    PlaneSpool,
    ResultPlane,
    SpooledPlanes,
    count_blocks,
)
from cpn.measurement.objects import Objects, SearchMask, SearchRegion
from cpn.measurement.options import PLANE_MODES, Options
from cpn.measurement.preprocessing import NO_EXPERIMENT, NetworkInput, Preprocessing
from cpn.measurement.result import Result
from cpn.ops.windows import LARGE_IMAGE_PIXELS
from cpn.prediction.first_pass import FirstPass
from cpn.prediction.inference import DecodedImage
from cpn.prediction.network_input import prepare_input
from cpn.prediction.segmenter import Segmenter, check_network_input, check_plane
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning, WarningCode


def segment(
    stack: Stack,
    network_input: NetworkInput,
    segmenter: Segmenter,
    region: SearchRegion,
    context: Context,
    score_maps: bool = False,
    decoded: DecodedImage | None = None,
) -> Result:
    """Segment every plane of `stack`, and stitch the objects if the option `z` is "stitch".

    `network_input` comes from `prepare_input`, and holds all estimates. Only objects whose centre lies in `region` are
    kept. `score_maps` keeps the foreground map of a single plane for the H5 file. `decoded` is from its `FirstPass`.

    With several ranks this is a collective, and only the result of rank 0 contains the objects of a stack. The caller
    must close the result.
    """
    options = segmenter.options
    with ExitStack() as resources:
        planes: LabelledPlanes
        nuclear_planes: LabelledPlanes | None
        plane_warnings: list[list[ImageWarning]] = []
        if stack.frames * stack.depth == 1 and options.z != "stitch":
            # The tiles are distributed over ranks and threads, and the contours of a slide stay on disk.
            store, nuclei = resources.enter_context(
                closing(segmenter.detect_objects(network_input, region, context, score_maps, decoded))
            )
            nuclear_planes = None if nuclei is None else {(0, 0): ResultPlane(0, 0, nuclei, np.arange(len(nuclei)))}
            planes, object_count = {(0, 0): ResultPlane(0, 0, store, np.arange(len(store)))}, len(store)
            lengths = store.objects.lengths
        else:
            spool, nuclear_spool = (
                resources.enter_context(closing(PlaneSpool(context.scratch_directory))) for _ in range(2)
            )
            nuclear_planes = SpooledPlanes(nuclear_spool, stack.size) if network_input.nuclei else None
            plane_objects = _iter_plane_objects(
                stack, segmenter, network_input, region, context, plane_warnings, nuclear_spool
            )
            object_count = fill_spool(spool, plane_objects, stack, options)
            planes, lengths = SpooledPlanes(spool, stack.size), spool.read_object_lengths()
        if stack.frames > 1:
            warnings, warning_frames = _summarise_frame_warnings(plane_warnings, stack.depth)
        else:  # the outer planes of a z-stack are expected to be empty or blurred
            warnings = check_plane(network_input.normalised[0], network_input.scale, lengths, stack.depth)
            warning_frames = {}
        return Result(
            stack,
            planes,
            np.arange(1, object_count + 1),
            options,
            class_names=tuple(segmenter.metadata.class_names or ()),
            network_input=network_input,
            warnings=check_network_input(segmenter, network_input, stack, lengths) + warnings,
            warning_frames=warning_frames,
            nuclei=nuclear_planes,
            region_of_interest=region,
            preprocessing=network_input.preprocessing,
            threads=context.threads,
            context=context,
            resources=resources.pop_all(),
        )


def _summarise_frame_warnings(
    plane_warnings: Sequence[list[ImageWarning]], depth: int
) -> tuple[list[ImageWarning], dict[WarningCode, list[int]]]:
    """Return one warning per code for a time-lapse, and the frames that each code concerns.

    `plane_warnings` is in (t, z) order. A frame has a warning if all its planes that show objects have it, or, if none
    does, its central plane.
    """
    texts: dict[WarningCode, str] = {}
    frames = defaultdict(list)
    for t, frame in enumerate(batched(plane_warnings, depth)):
        planes = [dict(warnings) for warnings in frame]
        occupied = [plane for plane in planes if not plane.keys() & {WarningCode.EMPTY, WarningCode.NO_OBJECTS}]
        first, *others = occupied or [planes[depth // 2]]
        for code, text in first.items():
            if all(code in plane for plane in others):
                texts.setdefault(code, text)
                frames[code].append(t)
    warnings = [
        ImageWarning(code, f"{len(frames[code])} of its frames, the first at t={frames[code][0]}: {text}")
        for code, text in texts.items()
    ]
    return warnings, dict(frames)


def _iter_plane_objects(
    stack: Stack,
    segmenter: Segmenter,
    network_input: NetworkInput,
    region: SearchRegion,
    context: Context,
    plane_warnings: list[list[ImageWarning]],
    nuclear_spool: PlaneSpool,
) -> Iterator[Objects]:
    """Yield the objects of each plane on rank 0, in (t, z) order. A collective over ranks and threads.

    The warnings of each plane of a time-lapse are appended to `plane_warnings`, and the nuclei of cells are stored
    in `nuclear_spool`.
    """
    communicator, plane_indices = context.communicator, list(np.ndindex(stack.frames, stack.depth))
    local_indices = plane_indices[communicator.rank :: communicator.size]
    plane_context = context.for_subtask(1 if len(local_indices) > 1 else context.threads)

    def segment_plane(plane_index: tuple[int, ...]) -> tuple[Objects, Objects | None, list[ImageWarning]]:
        plane_input = network_input.with_plane(stack, *plane_index)
        with closing(segmenter.detect_objects(plane_input, region, plane_context)) as stores:
            objects, nuclei = (
                stores.objects.load_objects(),
                None if stores.nuclei is None else stores.nuclei.load_objects(),
            )
        if stack.frames == 1:
            return objects, nuclei, []
        return objects, nuclei, check_plane(plane_input.normalised[0], plane_input.scale, objects.lengths)

    context.report_progress(0, len(plane_indices))
    with closing(map_in_threads(segment_plane, local_indices, context.threads)) as results:
        for start in range(0, len(plane_indices), communicator.size):
            with communicator.synchronize_errors():
                context.raise_if_stopped()
                local_objects = list(islice(results, 1))
            gathered = communicator.all_gather(local_objects)
            if communicator.rank == 0:
                for index, (objects, nuclei, warnings) in enumerate(chain.from_iterable(gathered), start):
                    if nuclei is not None:
                        nuclear_spool[divmod(index, stack.depth)] = PlaneObjects(nuclei, np.arange(len(nuclei)))
                    plane_warnings.append(warnings)
                    yield objects
            context.report_progress(min(start + communicator.size, len(plane_indices)), len(plane_indices))


def fill_spool(spool: PlaneSpool, plane_objects: Iterable[Objects], stack: Stack, options: Options) -> int:
    """Store and number the objects of each plane, in (t, z) order. Return the number of objects.

    With `z="stitch"`, the contours of each frame are stitched into 3D objects.
    """
    from cpn.measurement.stitching import stitch_frame  # imports much of SciPy, which a single plane does not need

    object_count = 0
    for index, objects in enumerate(plane_objects):
        t, z = divmod(index, stack.depth)
        spool[t, z] = PlaneObjects(objects, object_count + np.arange(len(objects)))
        if options.z != "stitch":
            object_count += len(objects)
        elif z == stack.depth - 1:
            object_count += stitch_frame(spool, stack, t, object_count, options.min_volume)
    return object_count


@dataclass(frozen=True)
class PredictionInput:
    """An opened image with its mask, parent labels and table columns."""

    #: Only the planes that the options select.
    stack: Stack
    #: Extra table columns: the pattern's groups or the plate position, and the indices of a plane selected from a
    #: stack.
    columns: dict[str, str | int]
    mask: SearchMask | None
    parents: SuppliedLabels | None
    warnings: list[ImageWarning]
    source: FieldOfView | Array

    def count_result_steps(self, options: Options) -> int:
        """Return the steps that follow detection: measuring each block, tracking each frame, and the output."""
        return count_blocks(self.stack) + self.stack.frames * (options.t == "track") + 1

    def segment(
        self,
        segmenter: Segmenter,
        context: Context,
        preprocessing: Preprocessing = NO_EXPERIMENT,
        score_maps: bool = False,
    ) -> Result:
        """Segment the stack, and attach this input's parents, columns and warnings to the result. A collective.

        `preprocessing` is that of the image's experiment.
        """
        with context.communicator.synchronize_errors():
            context.raise_if_stopped()
            segmenter = segmenter.with_options(segmenter.options.convert_to_pixels(self.stack))
            region = SearchRegion(self.stack, segmenter.options.region, self.mask)
            first_pass = FirstPass() if self.stack.frames * self.stack.depth == 1 else None
            network_input = prepare_input(segmenter, self.stack, preprocessing, first_pass)
        # Devices may round differently.
        network_input = network_input.with_preprocessing(context.communicator.broadcast(network_input.preprocessing))
        decoded = first_pass.decoded if first_pass else None
        return self._attach_metadata(
            segment(self.stack, network_input, segmenter, region, context, score_maps, decoded)
        )

    def measure(
        self,
        labels: tuple[Path, ...] | Array,
        options: Options,
        context: Context,
        preprocessing: Preprocessing = NO_EXPERIMENT,
        nuclei: Path | Array | None = None,
    ) -> Result:
        """Measure objects from a label image or contours, and attach this input's parents, columns and warnings.

        `nuclei` is a label image with the nuclei of the objects.
        """
        if isinstance(labels, tuple) and len(labels) > 1:
            assert isinstance(self.source, FieldOfView)
            supplied_labels = open_per_file_labels(
                labels, self.source, self.stack, options, _get_specified_axes(options)
            )
        else:
            source = labels[0] if isinstance(labels, tuple) else labels
            supplied_labels = open_supplied_labels(source, self.stack, options, bool(options.kept_axes), "labels")
        result = measure_labels(self.stack, supplied_labels, options, context, self.mask)
        if nuclei is not None:
            # The nuclei of one cell share its id. Splitting them needs a whole plane in memory.
            split_options = options.model_copy(
                update={"split_labels": math.prod(self.stack.size) <= LARGE_IMAGE_PIXELS}
            )
            nuclear_labels = open_supplied_labels(nuclei, self.stack, split_options, bool(options.kept_axes), "labels")
            result = replace(result, nuclei=ScannedPlanes(nuclear_labels))
        return self._attach_metadata(replace(result, preprocessing=preprocessing))

    def _attach_metadata(self, result: Result) -> Result:
        annotations = [item for item in (self.mask, self.parents) if isinstance(item, SuppliedLabels)]
        warnings = self.warnings + [warning for item in annotations for warning in item.warnings] + result.warnings
        return replace(result, parents=self.parents, columns=self.columns, warnings=warnings)


def open_input(
    source: FieldOfView | Array,
    options: Options,
    read_options: ReadOptions,
    expected_channels: int | None = None,
    mask: Path | Array | None = None,
    parents: Path | Array | None = None,
) -> PredictionInput:
    """Open an image, reading only its headers. `read_options` is `options`, or `Segmenter.read_options` with
    a model.
    """
    stack = open_stack(source, read_options, expected_channels, _get_specified_axes(options))
    stack = _select_planes(
        _apply_metadata_options(stack, options, isinstance(source, FieldOfView)), options, read_options
    )
    columns: dict[str, str | int] = dict(source.columns) if isinstance(source, FieldOfView) else {}
    if not options.kept_axes:
        columns |= {axis: mode for axis, mode in (("t", options.t), ("z", options.z)) if isinstance(mode, int)}
    return PredictionInput(
        stack,
        columns,
        None if mask is None else _open_mask(mask, stack, options),
        None if parents is None else open_supplied_labels(parents, stack, options, bool(options.kept_axes), "parents"),
        _check_spacing(stack, options),
        source,
    )


def _get_specified_axes(options: Options) -> str:
    return "".join(axis for axis, mode in (("T", options.t), ("Z", options.z)) if mode is not None)


def _apply_metadata_options(stack: Stack, options: Options, is_file: bool) -> Stack:
    """Apply `channel_names`, `z_step` and `pixel_size`. `pixel_size` overrides an array's metadata, but not a file's.

    `z_step` also overrides a file's, because some writers store a placeholder of 1 micron.
    """
    raw, calibration = stack.planes.raw, stack.calibration
    if options.channel_names is not None:
        if len(options.channel_names) != stack.channel_count:
            raise InputError(
                f"{stack.path}: has {stack.channel_count} channels, but channel_names has {len(options.channel_names)} "
                "names. Specify one for each channel."
            )
        alpha = ["alpha"] if stack.planes.has_alpha else []
        raw = replace(raw, channel_names=(*options.channel_names, *alpha))
    if options.z_step is not None:
        calibration = replace(calibration, z_step=options.z_step)
    if options.pixel_size is not None and not is_file:
        calibration = replace(calibration, pixel_size=None)
    if raw is not stack.planes.raw or calibration is not stack.calibration:
        stack = Stack(replace(stack.planes, raw=replace(raw, calibration=calibration)))
    return stack if options.pixel_size is None else stack.with_pixel_size(options.pixel_size)


def _select_planes(stack: Stack, options: Options, read_options: ReadOptions) -> Stack:
    """Keep, index or project the planes along T and Z. An axis without a mode uses the setting `stack`."""
    if options.t is None and options.z is None:
        return Stack(stack.planes.reduce_to_plane(read_options.stack))
    selectors: list[Any] = []
    for axis, mode, length in (("T", options.t, stack.frames), ("Z", options.z, stack.depth)):
        if mode is None and length > 1:
            if read_options.stack is None:
                raise _make_missing_mode_error(stack, axis, length)
            mode = read_options.stack
        selectors.append(None if mode in PLANE_MODES else mode)
    return stack.select_planes(*selectors)


def _make_missing_mode_error(stack: Stack, axis: str, length: int) -> InputError:
    """Create the error for a stack `axis` without a mode, when the other axis has one."""
    other_axis = "Z" if axis == "T" else "T"
    modes = "each, track or N" if axis == "T" else "stitch, each, max, mean or N"
    hint = f"Add --{axis.lower()} {modes}."
    if stack.planes.get_length(other_axis) == 1:
        axes = stack.planes.axes.replace("1", "").replace(axis, other_axis)
        hint += f" If the file names that axis wrongly, and it is really {other_axis}, add --set axes={axes}."
    return InputError(f"{stack.path}: has {length} planes along {axis}. {hint}")


def _open_mask(source: Path | Array, stack: Stack, options: Options) -> SearchMask:
    if isinstance(source, Path) and is_contour_file(source):
        return open_supplied_labels(source, stack, options, bool(options.kept_axes), "mask")
    try:
        mask = open_stack(source)
    except InputError:  # possibly a stack without named axes, for which the error below is more helpful
        mask = open_stack(source, default_axes="Z")
    if mask.frames * mask.depth > 1:
        raise InputError(f"{mask.path}: a mask must be a 2D image, but this has more axes. Pass a single plane.")
    return mask.get_plane()


def _check_spacing(stack: Stack, options: Options) -> list[ImageWarning]:
    """Return warnings if `pixel_size` or `z_step` is ignored."""
    if stack.pixel_size is None and options.z_step is not None and options.z == "stitch":
        return [WarningCode.NO_PIXEL_SIZE.create_warning()]
    if stack.pixel_size is not None and options.pixel_size is not None:
        file_pixel_size = np.divide(stack.pixel_size, stack.calibration.level_factor)
        if not np.allclose(file_pixel_size, options.pixel_size, rtol=0.01):
            return [WarningCode.OTHER_PIXEL_SIZE.create_warning(pixel_size=file_pixel_size[1])]
    return []
