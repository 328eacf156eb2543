"""Selection of the uncertain and diverse images or slide regions to correct next, and their export with predicted
contours.
"""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile

from cpn.data.joined_files import EXPORT_NOTE
from cpn.data.splits import (
    CHANNELS_NOTE,
    list_labelled_records,
    read_suggested_channels,
    select_evenly_spaced,
    to_channels_setting,
)
from cpn.distributed.context import Context, map_in_threads
from cpn.io import filenames, pairing, signatures
from cpn.io.annotations.contour_labels import read_contour_file
from cpn.io.filenames import is_contour_file
from cpn.io.images.fields import FieldOfView, list_fields
from cpn.io.images.stack import Image
from cpn.io.manifest import OutputRecord, OutputSpec, compute_source_checksum
from cpn.io.output_directory import OutputDirectory
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import NO_EXPERIMENT, Preprocessing
from cpn.measurement.result import Result
from cpn.measurement.writers import SUFFIXES, write_geojson, write_rois
from cpn.ops.windows import Window
from cpn.prediction.batch.inputs import assign_output_names
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.experiments import estimate_preprocessing
from cpn.prediction.first_pass import FirstPass
from cpn.prediction.network_input import prepare_input
from cpn.prediction.segment import PredictionInput, open_input
from cpn.prediction.segmenter import Segmenter, segment_array
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import truncate_name
from cpn.utils.progress import show_progress

log = logging.getLogger(__name__)

#: Side length of the central crop that represents a larger image.
_CROP_SIZE = 1024
#: The number of frequency bands, an octave each, in which contrast is measured.
_BAND_COUNT = 5
#: Added to each image's object count, so that one unstable object does not cause a high uncertainty.
_PRIOR_OBJECT_COUNT = 2
#: The weight of an image with zero uncertainty.
_MIN_WEIGHT = 0.02

#: An image with a longer side than this is a slide.
SLIDE_SIZE_THRESHOLD = 4096
#: Side length of a region, the number of candidates per axis, and the maximum number of regions per call.
_REGION_SIZE, _REGIONS_PER_AXIS, _MAX_REGIONS = 512, 12, 24
#: A region below this fraction of the median contrast of the five highest-contrast regions is background.
_MIN_RELATIVE_CONTRAST = 0.25
#: The extension of the images that are encoded instead of copied: regions, and images joined from several files.
EXPORT_SUFFIX = ".ome.tif"
_REGION_NAME_PATTERN = re.compile(r"_x[0-9]+_y[0-9]+(-[0-9a-f]{6})?$")
#: The formats that can be corrected.
WRITERS = {"rois": write_rois, "geojson": write_geojson}
#: With more images, an evenly spaced sample of this size is assessed.
MAX_CANDIDATES = 1000


class ImageAssessment(NamedTuple):
    #: From 0 to 1.
    uncertainty: float
    #: Feature vector of brightness, texture and object size.
    features: np.ndarray


def _compute_band_contrasts(grey: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each frequency band, the finest first."""
    blurred = cv2.GaussianBlur(grey, (0, 0), 1)
    contrasts = [(grey - blurred).std()]
    while len(contrasts) < _BAND_COUNT:
        coarser = cv2.GaussianBlur(blurred, (0, 0), np.sqrt(3))  # from a sigma of 1 to 2
        contrasts.append((blurred - coarser).std())
        blurred = coarser[::2, ::2]
    return np.array(contrasts)


def _compute_score_uncertainty(scores: np.ndarray) -> float:
    """Return the uncertainty of flow-decoded objects, whose `scores` range from about 0.5 to 1.

    It predicts an image's error as well as `_compute_rotation_uncertainty`, without a second pass. The square gives
    both a similar range.
    """
    return min(2 * (1 - float(scores.mean())), 1) ** 2


def _compute_rotation_uncertainty(model: LoadedModel, pixels: np.ndarray, scale: float, labels: np.ndarray) -> float:
    """Return the fraction of `labels` that change when `pixels` are rotated by 90 degrees: 1 - mean F1.

    Without flow decoding, the scores are unsuitable, because they are poorly calibrated on out-of-distribution data.
    """
    from cpn.evaluation.metrics import MatchStatistics  # these import much of SciPy
    from cpn.ops.overlaps import count_overlaps

    rotated = segment_array(model, np.ascontiguousarray(np.rot90(pixels)), scale)
    rotated_labels = np.rot90(rotated.render_labels(Window.from_size(labels.T.shape)), -1)
    agreement = MatchStatistics.from_overlaps(count_overlaps([(labels[..., None], rotated_labels[..., None])]))
    object_count = (agreement.true_count + agreement.predicted_count) / 2
    return float(object_count - agreement.hits.mean()) / (object_count + _PRIOR_OBJECT_COUNT)


def assess_image(segmenter: Segmenter, image: Image, preprocessing: Preprocessing = NO_EXPERIMENT) -> ImageAssessment:
    """Compute the model's uncertainty on `image`, and the image's feature vector."""
    model, window, first_pass = segmenter.models[0], Window.from_centre(image.size, _CROP_SIZE), FirstPass()
    network_input = prepare_input(segmenter, image, preprocessing, first_pass if window.size == image.size else None)
    pixels = network_input.normalised[0].read(window)
    if (
        (decoded := first_pass.decoded) is not None
        and decoded.scale == network_input.scale
        and not network_input.nuclei
    ):
        objects = decoded.objects[decoded.objects.scores > model.thresholds.score]
    else:
        objects = segment_array(model, pixels, network_input.scale)
    labels = objects.render_labels(Window.from_size(window.size))
    grey = pixels @ np.full(pixels.shape[2], 1 / pixels.shape[2], np.float32)
    contrasts = _compute_band_contrasts(grey)
    if len(objects) and model.thresholds.finish:
        uncertainty = _compute_score_uncertainty(objects.scores)
    elif len(objects):
        uncertainty = _compute_rotation_uncertainty(model, pixels, network_input.scale, labels)
    else:  # no objects were detected, which is correct only if the image is pure noise
        uncertainty = np.square(contrasts[1:]).sum() / (np.square(contrasts).sum() + 1e-12)
    areas = np.bincount(labels.ravel())[1:]
    median_area = np.median(areas[areas > 0]) if areas.any() else 0
    # Each feature is scaled so that a difference of 1 is significant.
    features = [
        *4 * np.percentile(grey[::2, ::2], (5, 50, 95)),
        *4 * (np.array([pixels[..., 0].mean(), pixels[..., -1].mean()]) - grey.mean()),
        *np.log(contrasts + 1e-3),
        np.log(areas.sum() / labels.size + 0.02),
        np.log(median_area + 16),
    ]
    return ImageAssessment(float(uncertainty), np.array(features))


def select_candidates(
    candidates: Sequence[ImageAssessment], corrected: Sequence[ImageAssessment], count: int
) -> list[int]:
    """Return the indices of the `count` candidates to correct, the most informative first.

    This is greedy facility location, weighted by uncertainty: each step selects the uncertain image that best
    represents the uncertain images that are not yet covered. Common failure modes therefore come before rare ones.
    """
    features = np.array([assessment.features for assessment in (*candidates, *corrected)])
    distances = np.array([np.linalg.norm(features[: len(candidates)] - row, axis=1) for row in features])
    similarity = np.exp(-distances / (distances.mean() + 1e-9))
    weights = np.array([assessment.uncertainty for assessment in candidates]) + _MIN_WEIGHT
    coverage = similarity[len(candidates) :].max(0, initial=0)
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = weights * ((similarity[: len(candidates)] - coverage).clip(0) @ weights)
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        coverage = np.maximum(coverage, similarity[selected[-1]])
    return selected


def is_region_name(name: str) -> bool:
    """Return whether a file or result `name` follows the naming pattern of regions."""
    return bool(_REGION_NAME_PATTERN.search(name.removesuffix(EXPORT_SUFFIX)))


def _export_image(path: Path, image: Image, window: Window | None = None) -> None:
    """Write `window` of `image` as an OME-TIFF with its channel names and pixel size."""
    pixels = image.read(window)
    metadata: dict[str, Any] = {"axes": "YXS" if image.is_rgb else "CYX"}
    if image.pixel_size is not None:
        metadata |= {"PhysicalSizeY": image.pixel_size[0], "PhysicalSizeX": image.pixel_size[1]}
    if image.channel_names and not image.is_rgb:
        metadata["Channel"] = {"Name": list(image.channel_names)}
    photometric = "rgb" if image.is_rgb else "minisblack"
    tifffile.imwrite(
        path, pixels if image.is_rgb else np.moveaxis(pixels, 2, 0), photometric=photometric, metadata=metadata
    )


def extract_regions(image: Image, name: str, directory: Path, used_names: Collection[str]) -> dict[str, str]:
    """Save tissue regions from across a slide in `directory`, except those in `used_names`.

    Return the name of each file: the slide's name, followed by the region's corner at the pyramid level that is read.
    """
    tops, lefts = (
        select_evenly_spaced(list(range(0, max(n - _REGION_SIZE, 0) + 1, _REGION_SIZE)), _REGIONS_PER_AXIS)
        for n in image.size
    )
    windows = [
        Window(top, left, top + _REGION_SIZE, left + _REGION_SIZE).clip(image.size)
        for top, left in product(tops, lefts)
    ]
    contrasts = np.array([np.nan_to_num(image.read(window)[::4, ::4]).std((0, 1)).sum() for window in windows])
    min_contrast = _MIN_RELATIVE_CONTRAST * np.median(np.sort(contrasts)[-5:])
    windows_by_name = {
        f"{name}_x{w.left}_y{w.top}": w
        for w, contrast in zip(windows, contrasts, strict=True)
        if contrast >= min_contrast
    }
    files = {
        str(directory / (region_name + EXPORT_SUFFIX)): region_name
        for region_name in select_evenly_spaced([n for n in windows_by_name if n not in used_names], _MAX_REGIONS)
    }
    for file, region_name in files.items():
        _export_image(Path(file), image, windows_by_name[region_name])
    return files


class Suggestion(NamedTuple):
    copy: Path
    uncertainty: float
    object_count: int


def _is_export(segmenter: Segmenter, field: FieldOfView) -> bool:
    """Return whether `field` is a file of `_export_image`. If `pattern` joins files, no input is a single file."""
    pattern = segmenter.options.pattern
    joins_files = pattern is not None and filenames.compile_pattern(pattern).groupindex.keys() & filenames.AXIS_GROUPS
    return (
        field.join is None and field.path.endswith(EXPORT_SUFFIX) and (bool(joins_files) or is_region_name(field.path))
    )


def _open_field(segmenter: Segmenter, field: FieldOfView) -> PredictionInput:
    read_options = segmenter.read_options
    if _is_export(segmenter, field):  # the read options were applied when it was written
        read_options = read_options.model_copy(update={"axes": None, "series": None, "level": 0})
    return open_input(field, segmenter.options, read_options, segmenter.in_channels)


def assess_fields(
    segmenter: Segmenter,
    fields: Sequence[FieldOfView],
    threads: int = 1,
    preprocessing: Mapping[FieldOfView, Preprocessing] | None = None,
) -> dict[FieldOfView, ImageAssessment]:
    """Assess each image. Unreadable images are skipped, and listed in a warning."""

    def try_assess(field: FieldOfView) -> ImageAssessment | InputError:
        try:
            return assess_image(
                segmenter,
                _open_field(segmenter, field).stack.get_plane(),
                (preprocessing or {}).get(field, NO_EXPERIMENT),
            )
        except InputError as error:
            return error

    assessments: dict[FieldOfView, ImageAssessment] = {}
    errors = []
    with show_progress("Assessing", len(fields)) as update_progress:
        for field, result in zip(fields, map_in_threads(try_assess, fields, threads), strict=True):
            if isinstance(result, InputError):
                errors.append(str(result))
            else:
                assessments[field] = result
            update_progress(len(assessments) + len(errors), str)
    if errors:
        log.warning("These images cannot be read, and are skipped:%s", format_list(errors))
    return assessments


def _find_candidates(
    inputs: Sequence[str], directory: OutputDirectory, existing_files: Sequence[str], options: Options
) -> dict[FieldOfView, str]:
    """Return the images that are neither in `directory` nor were suggested for it, with their output names."""
    files, warnings = pairing.find_images(inputs, directory.path)
    fields, failed, pattern_warnings = list_fields(files, options.pattern, options.series)
    supported = [
        field
        for field in fields
        if (field.join or field.files == (field.path,)) and field.series in (None, options.series)
    ]
    if multi_image_files := sorted({field.path for field in fields} - {field.path for field in supported}):
        warnings.append(
            f"These files contain several images or part of one. Save each separately:{format_list(multi_image_files)}"
        )
    for warning in (*warnings, *pattern_warnings, *failed.values()):
        log.warning("%s", warning)
    existing_checksums = {compute_source_checksum(file) for file in existing_files}
    existing_checksums |= {
        record.notes.get(EXPORT_NOTE) or record.checksum
        for name, record in directory.load_records().items()
        if record.checksum and not is_region_name(name)
    }
    sample = select_evenly_spaced(supported, MAX_CANDIDATES + len(existing_checksums))
    if len(sample) < len(supported):
        log.info("Assessing an evenly spaced sample of %d of the %d images.", len(sample), len(supported))
    names = dict(zip(fields, assign_output_names(fields), strict=True))
    return {field: names[field] for field in sample if compute_source_checksum(field.path) not in existing_checksums}


def _replace_slides_with_regions(
    segmenter: Segmenter, names: dict[FieldOfView, str], scratch_directory: Path, used_names: set[str]
) -> tuple[dict[FieldOfView, str], dict[FieldOfView, FieldOfView]]:
    """Replace each slide in `names` with regions saved in `scratch_directory`.

    Return the candidates and each region's slide.
    """
    candidates = dict(names)
    slide_by_region: dict[FieldOfView, FieldOfView] = {}
    for field, name in names.items():
        with suppress(InputError):  # it is reported when the image is assessed
            if max((image := _open_field(segmenter, field).stack.get_plane()).size) > SLIDE_SIZE_THRESHOLD:
                files = extract_regions(image, truncate_name(name, 64), scratch_directory, used_names)
                regions = {FieldOfView.from_path(file): region_name for file, region_name in files.items()}
                slide_by_region |= dict.fromkeys(regions, field)
                del candidates[field]
                candidates |= regions
    return candidates, slide_by_region


def _create_output_spec(field: FieldOfView, name: str, formats: Sequence[str], used_names: set[str]) -> OutputSpec:
    """Return the files to write for an image. A hash is appended to `name` if it is already in use."""
    name, file = truncate_name(name, 32), field.path
    extension = EXPORT_SUFFIX if field.join else os.path.basename(file).removeprefix(filenames.get_stem(file))
    if used_names & {filenames.normalize_name(filenames.get_stem(name + suffix)) for suffix in SUFFIXES.values()}:
        name = f"{name}-{signatures.hash_value(file)[:6]}"
    used_names.add(filenames.normalize_name(name))
    return OutputSpec(
        name, (name + extension, *(name + SUFFIXES[output_format] for output_format in formats)), field.files
    )


def _find_unfinished(
    directory: OutputDirectory, labelled: set[str], formats: Sequence[str]
) -> tuple[list[OutputSpec], dict[str, OutputRecord]]:
    """Return output specs for the copies that a killed job left without contours, and records with the copy
    as source.
    """
    output_specs, records = [], {}
    for name, record in directory.load_records().items():
        copy = next((file for file in record.files if file.lower().endswith(filenames.IMAGE_SUFFIXES)), "")
        if copy not in labelled and directory.is_unmodified(record, copy):
            output_specs.append(
                OutputSpec(
                    name,
                    tuple(name + SUFFIXES[output_format] for output_format in formats),
                    (str(directory.path / copy),),
                )
            )
            records[name] = record.with_sources(output_specs[-1].sources, directory.path)
    return output_specs, records


def _write_suggestion(
    directory: OutputDirectory, spec: OutputSpec, source: str, formats: Sequence[str], result: Result
) -> None:
    """Write an image's contours, and a copy of the image if `spec` lists one. The record stores the
    selected channels.
    """
    assert result.network_input is not None
    selection = result.network_input.channel_selections[0]
    was_selected = selection.reason != "all" and result.stack.channel_count > 1
    notes: dict[str, Any] = {
        CHANNELS_NOTE: to_channels_setting(result.stack, selection.inputs) if was_selected else None
    }
    with directory.stage_files(spec, notes) as staging:
        if len(spec.files) > len(formats):
            if source != spec.sources[0]:
                notes[EXPORT_NOTE] = compute_source_checksum(spec.sources[0])
            copy = partial(shutil.copytree, copy_function=shutil.copyfile) if os.path.isdir(source) else shutil.copyfile
            copy(source, staging / spec.files[0])
        for name in formats:
            WRITERS[name](staging / (spec.name + SUFFIXES[name]), result, editable=True)


def suggest_images(
    segmenter: Segmenter,
    inputs: Sequence[str],
    output_directory: Path,
    count: int,
    formats: Sequence[str],
    context: Context,
) -> list[Suggestion]:
    """Add `count` images with their contours to `output_directory`, without modifying its existing files.

    Images already in it count as corrected, so the new ones also differ from those. Images that a killed job left
    without contours are completed first, and count towards `count`. A slide is split into small regions, which are
    suggested as separate images. The files that the option `pattern` joins are written as one OME-TIFF.
    """
    directory = OutputDirectory(output_directory, "suggest")
    with directory.hold_lock(), tempfile.TemporaryDirectory() as scratch_directory:
        directory_listing = filenames.DirectoryListing(output_directory)
        if subdirectory := directory_listing.find_subdirectory("images", "train"):
            raise InputError(
                f"{output_directory}: contains {subdirectory.path.name}/. Pass a flat directory of images and contours."
            )
        records = list_labelled_records(directory_listing, [], segmenter.options.pattern)
        contour_files = [Path(record.labels) for record in records if record.labels and is_contour_file(record.labels)]
        if uncorrected := [path for path in contour_files if read_contour_file(path).is_uncorrected]:
            log.warning("These previous suggestions have not been corrected yet:%s", format_list(uncorrected))
        labelled = {os.path.basename(record.image) for record in records}
        output_specs, updated = _find_unfinished(directory, labelled, formats)
        if segmenter.options.channels is None and (channels := read_suggested_channels([output_directory])):
            log.info("Using the channels %s, as for the images in %s.", channels, output_directory)
            segmenter = segmenter.with_options(segmenter.options.model_copy(update={"channels": channels}))
        names = _find_candidates(inputs, directory, directory_listing.list_files(), segmenter.options)
        names, slide_by_region = _replace_slides_with_regions(
            segmenter,
            names,
            Path(scratch_directory),
            {*directory.load_records(), *map(filenames.get_stem, directory_listing.file_names)},
        )
        #: The image of each output spec, by its name.
        sources = {spec.name: FieldOfView.from_path(spec.sources[0]) for spec in output_specs}
        corrected_fields = [record.source for record in records]
        all_fields = [*sources.values(), *names, *corrected_fields]
        parameters = dict(zip(all_fields, estimate_preprocessing(all_fields, segmenter, context), strict=True))
        assess = partial(assess_fields, segmenter, threads=context.threads, preprocessing=parameters)
        unfinished_assessments = assess(list(sources.values()))
        output_specs = [spec for spec in output_specs if sources[spec.name] in unfinished_assessments]
        new_assessments = assess(list(names) if count > len(output_specs) else [])
        if not new_assessments and not output_specs:
            raise InputError(f"No image is left to suggest: each is in {output_directory} already, or cannot be read.")
        if new_assessments:
            corrected = assess(corrected_fields) | unfinished_assessments
            candidates = list(new_assessments)
            used_names = {filenames.normalize_name(filenames.get_stem(name)) for name in directory_listing.file_names}
            selected_indices = select_candidates(
                list(new_assessments.values()), list(corrected.values()), count - len(output_specs)
            )
            for field in (candidates[index] for index in selected_indices):
                spec = _create_output_spec(field, names[field], formats, used_names)
                output_specs.append(replace(spec, sources=slide_by_region.get(field, field).files))
                sources[spec.name] = field
        input_files = [file for field in new_assessments for file in field.files]
        plan = directory.create_plan(output_specs, input_files, updated=updated)
        directory.begin_job(replace(plan, stale=[]))
        suggestions = []
        for spec in plan.pending:
            source = field = sources[spec.name]
            if field.join is not None:  # the contours must have the coordinates of the exported file
                source = FieldOfView.from_path(Path(scratch_directory, f"joined{EXPORT_SUFFIX}"))
                _export_image(Path(source.path), _open_field(segmenter, field).stack.get_plane())
            with _open_field(segmenter, source).segment(segmenter, context, parameters[field]) as result:
                _write_suggestion(directory, spec, source.path, formats, result)
            copy = Path(field.path) if field in unfinished_assessments else output_directory / spec.files[0]
            suggestions.append(
                Suggestion(copy, (unfinished_assessments | new_assessments)[field].uncertainty, len(result))
            )
    return suggestions
