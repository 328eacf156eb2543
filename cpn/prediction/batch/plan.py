"""Planning of a batch job, which runs on one rank before anything is written."""

import json
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cpn.io import filenames, pairing, signatures
from cpn.io.annotations.labels import open_label_stack
from cpn.io.images.fields import FieldOfView, list_fields
from cpn.io.images.stack import open_image
from cpn.io.manifest import OutputRecord, OutputSpec
from cpn.io.output_directory import OutputDirectory
from cpn.measurement.analysis.rules import Rules
from cpn.measurement.options import ANALYSIS_OPTION_NAMES
from cpn.measurement.preprocessing import NO_EXPERIMENT, Preprocessing
from cpn.measurement.writers import SUFFIXES
from cpn.ops.windows import iter_blocks
from cpn.prediction.analysis import check_columns
from cpn.prediction.batch import classification, consistency, object_cache, summaries
from cpn.prediction.batch.inputs import ExistingLabels, PreviousResults, assign_output_names, find_companion_files
from cpn.prediction.batch.stored_tables import CONTOUR_FORMATS, describe_rules, read_table
from cpn.prediction.segment import PredictionInput, open_input
from cpn.prediction.segmenter import Segmenter
from cpn.utils.errors import InputError, format_list

log = logging.getLogger(__name__)
#: The source of a job's objects: a model, or existing labels.
ObjectSource = Segmenter | ExistingLabels
#: Part of the settings digest. Increment it when a release changes the results of equal inputs and settings, so that a
#: rerun recomputes them. Version 2 changes optical densities, classes, backgrounds and the scale estimate.
RESULT_VERSION = 2


@dataclass
class Summary:
    """The input files by outcome; `failed` maps each to its error message. A series within a file is `PATH#N`."""

    done: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    objects: int = 0
    #: The value of each `auto(COLUMN)`, by column; None if its values do not form two groups.
    thresholds: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageTask:
    field: FieldOfView
    #: The output files that are missing or out of date.
    output_spec: OutputSpec
    #: The files of `--mask`, `--parents` and `--labels` for this image.
    mask: Path | None
    parents: Path | None
    labels: tuple[Path, ...] = ()
    #: The nuclei of the cells in `labels`.
    nuclei: Path | None = None
    preprocessing: Preprocessing = NO_EXPERIMENT
    #: The files of `output_spec` that are written after all images are classified.
    deferred_files: tuple[str, ...] = ()
    #: False if the files are up to date, or can be written from the stored table and the cached contours.
    needs_objects: bool = True
    #: Whether the objects are read from the cache of a previous job, rather than segmented.
    uses_cache: bool = False

    def open_input(self, source: ObjectSource) -> PredictionInput:
        read_options, channels = (
            (source.read_options, source.in_channels) if isinstance(source, Segmenter) else (source.options, None)
        )
        return open_input(self.field, source.options, read_options, channels, self.mask, self.parents)

    @property
    def formats(self) -> list[str]:
        return [
            output_format
            for output_format, suffix in SUFFIXES.items()
            if self.output_spec.name + suffix in self.output_spec.files
        ]


def compute_settings_digest(source: ObjectSource) -> str:
    """Hash the job's settings. Default values are excluded, so that adding an option does not change the digest."""
    options = source.options
    non_default = options.model_dump(
        exclude={"batch", "overwrite", "parents", *ANALYSIS_OPTION_NAMES}, exclude_defaults=True
    )
    mask_state = signatures.hash_signatures([options.mask]) if options.mask else None
    model = (source.digests, source.metadata.class_names) if isinstance(source, Segmenter) else ()
    return signatures.hash_value((RESULT_VERSION, *model, sorted(non_default.items()), mask_state))


def _is_readable(path: Path) -> bool:
    """Return whether a modified result can be read, which distinguishes a correction from a corrupt or
    truncated file.
    """
    try:
        if path.suffix == ".csv":
            return bool(sum(1 for _ in read_table(path)))
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        if path.suffix == ".geojson":
            json.loads(path.read_bytes())
        if path.suffix == ".png":
            open_image(path).read()
        if path.suffix in (".tiff", ".h5", ".zarr"):
            labels = open_label_stack(path, default_axes="TZ")
            last_plane = labels.get_plane(labels.frames - 1, labels.depth - 1)
            for window in iter_blocks(labels.size, 4096):
                last_plane.read(window)
    except (InputError, zipfile.BadZipFile, zlib.error, ValueError, RecursionError):
        return False
    return True


def _add_dependent_formats(formats: Sequence[str], mask: Path | None, parents: Path | None) -> list[str]:
    """Add the parent and region tables to `formats` if it includes the object table and they apply."""
    extra_formats = ["parents"] if parents else []
    extra_formats += ["regions"] if any(file and filenames.is_contour_file(file) for file in (mask, parents)) else []
    return list(dict.fromkeys([*formats, *extra_formats])) if "csv" in formats else list(formats)


def _plan_nuclei_file(name: str, used_names: set[str], warnings: list[str]) -> list[str]:
    """Return the format of the nuclei of image `name`, unless its file is the label image of one of `used_names`."""
    file = name + SUFFIXES["nuclei"]
    if filenames.normalize_name(other_name := pairing.get_image_name(file)) not in used_names:
        return ["nuclei"]
    warnings.append(f"{name}: its nuclei are not saved, because {file} is the result of {other_name}. Rename an image.")
    return []


def _iter_readable_inputs(tasks: Iterable[ImageTask], source: ObjectSource) -> Iterator[PredictionInput]:
    for task in tasks:
        with suppress(InputError):  # reported when the image is processed
            opened_input = task.open_input(source)
            source.options.convert_to_pixels(opened_input.stack)
            yield opened_input


def _defer_contour_files(
    task: ImageTask, rules: Rules, directory: Path, record: OutputRecord | None, uses_model: bool
) -> ImageTask:
    """Leave the files that show classes on contours to the classification stage."""
    spec = task.output_spec
    formats = [name for name in task.formats if name in CONTOUR_FORMATS and describe_rules(rules, name)]
    needs_objects = (
        len(formats) < len(spec.files)
        or record is None
        or not all(classification.can_rewrite(directory, spec.name, record, name, uses_model) for name in formats[:1])
    )
    return replace(
        task, deferred_files=tuple(spec.name + SUFFIXES[name] for name in formats), needs_objects=needs_objects
    )


def _assign_cached_objects(task: ImageTask, directory: Path, record: OutputRecord | None) -> ImageTask:
    """Let `task` use the contours of a previous job, unless it needs the score map of an H5 file."""
    spec, note = task.output_spec, consistency.read_note(record)
    if record is None or note is None or not task.needs_objects or "h5" in task.formats:
        return task
    is_cached = object_cache.is_cached(directory, spec.name, "contours", record, spec.settings, spec.sources_hash)
    if is_cached and record.matches_source(spec.sources[0]):
        return replace(task, uses_cache=True, preprocessing=note.preprocessing)
    return task


def plan_job(
    source: ObjectSource,
    inputs: Sequence[str | Path],
    output_directory: OutputDirectory,
    formats: Sequence[str],
    models: Sequence[Path] = (),
) -> tuple[list[ImageTask], Summary]:
    """Return the images' tasks, and a summary of the skipped and failed ones. The directory's lock must be held."""
    options, records = source.options, output_directory.load_records()
    result_files = {*summaries.SUMMARY_FILES, *(file for record in records.values() for file in record.files)}
    files, warnings = pairing.find_images(inputs, output_directory.path, result_files)
    fields, failed, unmatched = list_fields(files, options.pattern, options.series)
    previous = PreviousResults(output_directory.path, records, fields, options.series)
    fields_by_name = dict(zip(assign_output_names(fields, previous.get_output_names()), fields, strict=True))
    paths = {name: field_of_view.path for name, field_of_view in fields_by_name.items()}
    masks, mask_errors = find_companion_files("mask", options.mask, paths)
    parents, parent_errors = find_companion_files("parents", options.parents, paths)
    labels, label_errors = source.find_files(fields_by_name) if isinstance(source, ExistingLabels) else ({}, {})
    if any(
        file.name in result_files and file.parent.samefile(output_directory.path)
        for entries in labels.values()
        for file in entries
    ):
        raise InputError(
            f"{output_directory.path}: contains the labels being measured. Choose another output directory."
        )
    nuclei = {name: pairing.find_nuclei_file(files[0]) for name, files in labels.items() if len(files) == 1}
    segments_nuclei = isinstance(source, Segmenter) and source.nuclei_per_cell != "off"
    used_names = set(map(filenames.normalize_name, (*fields_by_name, *records)))
    settings, output_specs = compute_settings_digest(source), []
    for name, field_of_view in fields_by_name.items():
        if error := label_errors.get(name) or parent_errors.get(name) or mask_errors.get(name):
            failed[field_of_view.key] = error
            continue
        sources = (
            *field_of_view.files,
            *map(str, filter(None, (parents.get(name), *labels.get(name, ()), nuclei.get(name)))),
        )
        entries = _add_dependent_formats(formats, masks.get(name), parents.get(name))
        # A result without nuclei writes no such file, which removes that of an earlier result.
        had_nuclei = name in records and name + SUFFIXES["nuclei"] in records[name].files
        if {"tiff", "zarr"} & set(formats) and (segments_nuclei or nuclei.get(name) or had_nuclei):
            entries += _plan_nuclei_file(name, used_names, warnings)
        output_specs.append(
            OutputSpec(name, tuple(name + SUFFIXES[output_format] for output_format in entries), sources, settings)
        )
    input_files = [
        *files,
        *map(str, models),
        *(filenames.expand_path(options.mask) if options.mask else ()),
        *masks.values(),
    ]
    tasks = {
        spec.name: ImageTask(
            fields_by_name[spec.name],
            spec,
            masks.get(spec.name),
            parents.get(spec.name),
            labels.get(spec.name, ()),
            nuclei.get(spec.name),
        )
        for spec in output_specs
    }
    rules, segmenter = Rules.parse(options.derive, options.classify), source if isinstance(source, Segmenter) else None
    if options.has_analysis:
        check_columns(_iter_readable_inputs(tasks.values(), source), options, segmenter, any(nuclei.values()))
    updated = previous.find_superseded(list(fields_by_name))
    for spec in output_specs:
        if spec.name in records and spec.name not in updated:
            stored = records[spec.name]
            invalidated = classification.invalidate_files(output_directory.path, spec, stored, rules, bool(segmenter))
            updated |= {spec.name: invalidated} if invalidated != stored else {}
    plan = output_directory.create_plan(output_specs, input_files, records, updated)
    requested_suffixes = tuple(SUFFIXES[output_format] for output_format in formats)
    if corrupt_files := [
        path for path in plan.edited if path.name.endswith(requested_suffixes) and not _is_readable(path)
    ]:
        raise InputError(
            "Nothing was written. These results were changed and can no longer be read. Delete them, or add "
            f"--overwrite:{format_list(corrupt_files)}"
        )
    is_reclassified = any(
        classification.has_other_definitions(record, rules, "csv") for record in records.values() if "csv" in formats
    )
    summaries.SummaryWriter(output_directory, "csv" in formats).check_writable(
        plan.records | plan.updated, bool(plan.pending) or is_reclassified
    )
    for warning in (*warnings, *unmatched):
        log.warning("%s", warning)
    output_directory.begin_job(plan)
    for spec in plan.up_to_date:
        tasks[spec.name] = replace(tasks[spec.name], needs_objects=False)
    for spec in plan.pending:
        task, record = replace(tasks[spec.name], output_spec=spec), records.get(spec.name)
        task = _defer_contour_files(task, rules, output_directory.path, record, bool(segmenter))
        tasks[spec.name] = _assign_cached_objects(task, output_directory.path, record)
    skipped = [task.field.key for task in tasks.values() if not task.needs_objects]
    return list(tasks.values()), Summary(skipped=skipped, failed=dict(failed))
