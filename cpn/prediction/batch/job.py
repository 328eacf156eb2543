"""Execution of a batch job: segmenting and writing each image, logging warnings, and writing the combined tables.

Small images run concurrently on a rank's cores. The tiles of a slide are distributed over cores and ranks.
"""

import logging
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from cpn.distributed.context import Context, map_in_threads
from cpn.distributed.worker_ranks import WorkerRanks
from cpn.io.images.stack import Image, Stack
from cpn.io.output_directory import OutputDirectory
from cpn.measurement import provenance
from cpn.measurement.analysis.rules import Rules
from cpn.measurement.image_rows import build_extra_image_rows, build_image_rows
from cpn.measurement.preprocessing import Preprocessing
from cpn.measurement.result import Result
from cpn.measurement.tables import check_column_conflicts
from cpn.measurement.writers import FORMATS, get_available_content, parse_formats, warn_about_level
from cpn.ops.windows import LARGE_IMAGE_PIXELS
from cpn.prediction.batch import classification, consistency, object_cache, report
from cpn.prediction.batch.plan import ImageTask, ObjectSource, Summary, compute_settings_digest, plan_job
from cpn.prediction.batch.stored_tables import (
    IMAGE_COLUMNS_NOTE_KEY,
    RULE_FORMATS,
    StoredTable,
    find_readable_tables,
    get_note_key,
)
from cpn.prediction.batch.summaries import SummaryWriter
from cpn.prediction.experiments import estimate_preprocessing
from cpn.prediction.segment import PredictionInput
from cpn.prediction.segmenter import Segmenter
from cpn.utils.channel_lists import to_group
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import WarningCode
from cpn.utils.progress import ProgressUpdate, show_progress

log = logging.getLogger(__name__)
#: Maximum number of images that are logged for each warning code.
_MAX_LOGGED_PER_CODE = 3

#: An image with more tiles is distributed over the ranks, even if each rank has other images to process.
_MAX_LOCAL_TILES = 64


def get_warning_codes(result: Result, t: int | None) -> list[WarningCode]:
    """Return the entries of the `warnings` column for frame `t`, or for all frames if it is None.

    File-reading warnings share one entry, with details in the log.
    """
    codes = [code for code, _ in result.warnings if t is None or t in result.warning_frames.get(code, [t])]
    codes += [WarningCode.FILE] if result.stack.warnings else []
    return list(dict.fromkeys(codes))


class WarningLog:
    """Logs the warnings of results. Thread-safe."""

    def __init__(self) -> None:
        self._counts: Counter[WarningCode] = Counter()
        self._logged_messages: set[str] = set()
        self._lock = threading.Lock()

    def _log_channel_selection(self, result: Result) -> None:
        """Log each distinct automatic channel selection once."""
        selection = result.network_input.channel_selections[0] if result.network_input else None
        if selection is not None and selection.reason in ("name", "look") and result.stack.channel_count > 1:
            message = f"The model gets {selection.describe(result.stack)}, chosen by {selection.reason}"
            if message not in self._logged_messages:
                self._logged_messages.add(message)
                log.info("%s in %s. --set channels=... changes that.", message, result.stack.path.name)

    def add_result(self, result: Result) -> None:
        with self._lock:
            self._log_channel_selection(result)
            for message in result.stack.warnings:
                log.warning("%s", message)
            for code, message in result.warnings:
                self._counts[code] += 1
                if self._counts[code] <= _MAX_LOGGED_PER_CODE:
                    log.warning("%s: %s", result.stack.path, message)

    def log_summary(self) -> None:
        """Log the number of suppressed warnings of each code."""
        for code, count in self._counts.items():
            if count > _MAX_LOGGED_PER_CODE:
                log.warning('%d more images have the warning "%s".', count - _MAX_LOGGED_PER_CODE, code)


def run_job(
    source: ObjectSource,
    inputs: Sequence[str | Path],
    output: Path,
    formats: str | Sequence[str],
    context: Context,
    models: Sequence[dict[str, Any]] = (),
    device: str = "cpu",
) -> Summary:
    """Write the results of files, directories or globs. A collective.

    `models` and `device` are recorded in the provenance file.
    """
    communicator, options = context.communicator, source.options
    output_directory = OutputDirectory(output, "predict", options.overwrite)
    model_files = [Path(model["path"]) for model in models if model["path"]]
    with ExitStack() as lock:
        with communicator.synchronize_errors():
            output_formats = parse_formats(formats, get_available_content(options))
            if options.has_analysis and "csv" not in output_formats:
                output_formats.append("csv")
            if communicator.rank == 0:
                lock.enter_context(output_directory.hold_lock())
                warn_about_level(options, output_formats)
        all_tasks, summary = communicator.run_on_rank_zero(
            lambda: plan_job(source, inputs, output_directory, output_formats, model_files)
        )
        tasks = [task for task in all_tasks if task.needs_objects]
        tasks = _assign_preprocessing(tasks, output_formats, source, output_directory, context)
        for rank_summary in communicator.all_gather(
            _BatchWorker(source, output_directory, replace(context, scratch_directory=output)).run(tasks)
        ):
            summary.done += rank_summary.done
            summary.failed |= rank_summary.failed
            summary.objects += rank_summary.objects
        rules = Rules()
        if "csv" in output_formats:
            rules = _classify_objects(all_tasks, output_formats, source, output_directory, context, summary)
        summaries = SummaryWriter(output_directory, "csv" in output_formats, rules, options.group_by)
        with communicator.synchronize_errors():
            if communicator.rank == 0:
                records = output_directory.load_records()
                summaries.write(records, _build_provenance(source, models, device, rules))
                consistency.log_outliers(records)
    index_by_key = {task.field.key: index for index, task in enumerate(tasks)}
    summary.done.sort(key=index_by_key.__getitem__)
    return summary


def _restore_result(
    task: ImageTask, source: ObjectSource, output_directory: OutputDirectory, context: Context
) -> Result:
    """Return the objects of an image that has been processed, without running the network."""
    opened_input, name = task.open_input(source), task.output_spec.name
    if not isinstance(source, Segmenter):
        return opened_input.measure(task.labels, source.options, context, nuclei=task.nuclei)
    return object_cache.load_result(output_directory.path, name, opened_input, source, context)


def _classify_objects(
    tasks: Sequence[ImageTask],
    formats: Sequence[str],
    source: ObjectSource,
    output_directory: OutputDirectory,
    context: Context,
    summary: Summary,
) -> Rules:
    """Apply the job's rules to all tables in the directory, and return them with their thresholds. A collective."""

    def estimate_thresholds() -> tuple[list[StoredTable], Rules]:
        rules, records = Rules.parse(source.options.derive, source.options.classify), output_directory.load_records()
        if not rules:
            records = {name: r for name, r in records.items() if any(map(r.notes.get, map(get_note_key, RULE_FORMATS)))}
        tables = list(find_readable_tables(output_directory.path, records)[0].values())
        readers = [table.read_measured_columns for table in tables]
        rules.warn_about_unmatched_text(readers)
        return tables, rules.estimate_thresholds(readers)

    tables, rules = context.communicator.run_on_rank_zero(estimate_thresholds)
    tasks_by_name = {task.output_spec.name: task for task in tasks if task.field.key not in summary.failed}
    contour_sources = {
        name: classification.ContourSource(
            partial(_restore_result, task, source, output_directory, context.for_subtask()),
            formats,
            replace(task.output_spec, files=task.deferred_files),
        )
        for name, task in tasks_by_name.items()
    }
    with _attach_progress_bar(context, "Table") as progress_context:
        errors = classification.apply_rules(output_directory, tables, rules, contour_sources, progress_context)
    for name, error in errors.items():
        summary.failed[tasks_by_name[name].field.key if name in tasks_by_name else name] = error
    summary.thresholds = dict(rules.thresholds)
    return rules


def _assign_preprocessing(
    tasks: list[ImageTask],
    formats: Sequence[str],
    source: ObjectSource,
    output_directory: OutputDirectory,
    context: Context,
) -> list[ImageTask]:
    """Assign each task the preprocessing of its experiment. A collective.

    That of existing results is reused for their experiment, and for an image that only needs another format.
    """
    uncached = {task.output_spec.name: task for task in tasks if not task.uses_cache}
    if not uncached:
        return tasks
    fields_to_recompute = {name: task.field for name, task in uncached.items() if set(task.formats) >= set(formats)}
    names_adding_formats = uncached.keys() - fields_to_recompute.keys()

    def load_previous_preprocessing() -> tuple[dict[str, Preprocessing], dict[str, Preprocessing]]:
        settings, by_experiment, by_name = compute_settings_digest(source), {}, {}
        for name, record in output_directory.load_records().items():
            stored = consistency.read_note(record)
            if (
                name in fields_to_recompute
                or stored is None
                or stored.settings != settings
                or not record.get_current_files()
            ):
                continue
            if stored.experiment is not None:
                by_experiment[stored.experiment] = stored.get_preprocessing_for_new_images()
            if name in names_adding_formats:
                by_name[name] = stored.preprocessing
        return by_experiment, by_name

    by_experiment, by_name = context.communicator.run_on_rank_zero(load_previous_preprocessing)
    segmenter_or_options = source if isinstance(source, Segmenter) else source.options
    by_name |= zip(
        fields_to_recompute,
        estimate_preprocessing(list(fields_to_recompute.values()), segmenter_or_options, context, by_experiment),
        strict=True,
    )
    return [replace(task, preprocessing=by_name.get(task.output_spec.name, task.preprocessing)) for task in tasks]


def _build_provenance(
    source: ObjectSource, models: Sequence[dict[str, Any]], device: str, rules: Rules
) -> dict[str, Any]:
    """Return the job's entry for the provenance file, keyed by the digest of its settings."""
    settings = source.options.model_dump(mode="json", exclude={"overwrite"})
    if isinstance(source, Segmenter):
        model = source.metadata.model_dump(mode="json") | {"thresholds": source.metadata.thresholds._asdict()}
        settings |= {"device": device, "model": model, "nuclei_per_cell": source.nuclei_per_cell}
    else:
        settings["labels"] = str(Path(source.path).absolute())
    job = provenance.describe_job(models, settings)
    return {compute_settings_digest(source): job | ({"thresholds": dict(rules.thresholds)} if rules.thresholds else {})}


def _find_unacquired_rows(result: Result) -> list[int]:
    """Return the indices of the images.csv rows whose planes lack the segmented channel, so their count is invalid."""
    stack = result.stack
    if stack.planes.raw.acquired is None or result.network_input is None:
        return []
    if result.is_stitched:
        parts: list[Image | Stack] = [stack.select_planes(t) for t in range(stack.frames)]
    else:
        parts = [stack.get_plane(t, z) for t in range(stack.frames) for z in range(stack.depth)]
    channels = set(to_group(result.network_input.channels[0]))
    return [index for index, part in enumerate(parts) if channels.issubset(part.missing_channels)]


@contextmanager
def _attach_progress_bar(context: Context, unit: str) -> Iterator[Context]:
    """Yield `context` with a terminal progress bar on rank 0, unless it already has a `progress` callback."""
    if context.progress is not None or context.communicator.rank != 0:
        yield context
        return
    with ExitStack() as exit_stack:
        update: ProgressUpdate | None = None

        def update_progress(done: int, total: int) -> None:
            nonlocal update
            update = update or exit_stack.enter_context(show_progress(unit, total))
            update(done, str)

        yield replace(context, progress=update_progress)


@dataclass
class _BatchWorker:
    """Runs one rank's part of a job."""

    source: ObjectSource
    output_directory: OutputDirectory
    context: Context
    summary: Summary = field(default_factory=Summary)
    warning_log: WarningLog = field(default_factory=WarningLog)
    #: The object count of each image. `list.append` is thread-safe, so no lock is needed.
    _object_counts: list[int] = field(default_factory=list)

    def _cache_objects(self, task: ImageTask, result: Result) -> dict[str, Any]:
        """Save what the classification stage and later jobs need, and return the notes for the record."""
        notes: dict[str, Any] = {}
        directory = self.output_directory.path
        if result.network_input is not None and not task.uses_cache:
            notes |= object_cache.save_contours(directory, task.output_spec, result)
        if "regions" in task.formats and result.regions is not None:
            notes |= object_cache.save_region_members(directory, task.output_spec, result)
        return notes

    def _write_result(self, task: ImageTask, result: Result) -> None:
        notes: dict[str, Any] = {"key": task.field.key, "name": task.field.name}
        spec = replace(task.output_spec, files=tuple(f for f in task.output_spec.files if f not in task.deferred_files))
        with self.output_directory.stage_files(spec, notes) as staging:
            notes |= self._cache_objects(task, result)
            for name in task.formats:
                if (file := spec.name + FORMATS[name].suffix) in spec.files:
                    FORMATS[name].write(staging / file, result)
                    notes |= {get_note_key(name): None} if name in RULE_FORMATS else {}
                result.context.raise_if_stopped()
                result.context.advance_progress()
            columns: dict[str, Any] = {"labels": str(task.labels[0]) if task.labels else None}
            notes[consistency.NOTE_KEY] = consistency.create_note(result, task.preprocessing, task.output_spec.settings)
            if result.network_input is not None:
                columns = result.network_input.to_columns(result.stack)
            columns["warnings"] = []
            extra_columns = {"scale": columns.get("scale"), **result.columns, "source": task.field.key}
            extra_columns |= {column: value for column, value in columns.items() if column not in extra_columns}
            with_table = "csv" in task.formats
            rows = build_image_rows(result) if with_table else report.count_objects(result)
            trailing_rows = build_extra_image_rows(result) if with_table else [{}] * len(rows)
            check_column_conflicts(result.columns, {*columns, *rows[0], *trailing_rows[0]})
            rows = [row | extra_columns | trailing for row, trailing in zip(rows, trailing_rows, strict=True)]
            # Measuring can add warnings.
            rows = [row | {"warnings": get_warning_codes(result, row.get("t"))} for row in rows]
            for index in _find_unacquired_rows(result):
                rows[index] |= {column: None for column in rows[index] if column.startswith(("count", "coverage"))}
                rows[index] |= result.columns | {"warnings": [WarningCode.NOT_ACQUIRED]}
            notes |= {"rows": rows, "counts": None, IMAGE_COLUMNS_NOTE_KEY: None} if with_table else {"counts": rows}
            notes["preview"] = report.save_preview(self.output_directory.path, task.output_spec.name, result)
        self.warning_log.add_result(result)
        self.summary.done.append(task.field.key)
        self._object_counts.append(len(result))

    def _compute_result(self, task: ImageTask, opened_input: PredictionInput, context: Context) -> Result:
        if isinstance(self.source, Segmenter) and not task.uses_cache:
            return opened_input.segment(self.source, context, task.preprocessing, score_maps="h5" in task.formats)
        with context.communicator.synchronize_errors():
            if isinstance(self.source, Segmenter):
                directory, name = self.output_directory.path, task.output_spec.name
                return object_cache.load_result(directory, name, opened_input, self.source, context)
            return opened_input.measure(task.labels, self.source.options, context, task.preprocessing, task.nuclei)

    def _run_task(self, task: ImageTask, context: Context, max_pixels: float = math.inf) -> int | None:
        """Segment and write one image. If a plane has over `max_pixels` pixels, skip it and return that pixel count."""
        try:
            with context.communicator.synchronize_errors():
                context.raise_if_stopped()
                opened_input = task.open_input(self.source)
            if math.prod(opened_input.stack.size) > max_pixels:
                return math.prod(opened_input.stack.size)
            with (
                context.reserve_steps(
                    opened_input.count_result_steps(self.source.options) + len(task.formats)
                ) as task_context,
                self._compute_result(task, opened_input, task_context) as result,
            ):
                workers = WorkerRanks(context.communicator, result)
                if context.communicator.size > 1 and not result.is_stack:  # only rank 0 has the objects of a stack
                    result.workers = workers
                workers.run_on_rank_zero(partial(self._write_result, task, result))
        except InputError as error:
            self.summary.failed[task.field.key] = str(error)
        return None

    def _run_local_tasks(self, tasks: Sequence[ImageTask], context: Context) -> list[ImageTask]:
        """Run `tasks` on this rank, small images concurrently. Return the tasks to distribute over all ranks."""
        concurrency = max(min(context.threads, len(tasks)), 1)
        max_local_pixels = math.inf
        if context.communicator.size > 1 and isinstance(self.source, Segmenter):
            max_local_pixels = _MAX_LOCAL_TILES * (self.source.options.tile / self.source.scale) ** 2
        max_pixels = min(LARGE_IMAGE_PIXELS, max_local_pixels) if concurrency > 1 else max_local_pixels

        def try_task(task: ImageTask) -> int | None:
            return self._run_task(task, context.for_subtask(context.threads // concurrency), max_pixels)

        large_tasks: list[ImageTask] = []
        distributed_tasks: list[ImageTask] = []
        done_count = 0
        context.report_progress(done_count, len(tasks))
        with closing(map_in_threads(try_task, tasks, concurrency)) as pixel_counts:
            for task, pixel_count in zip(tasks, pixel_counts, strict=True):
                if pixel_count is None:
                    done_count += 1
                    context.report_progress(done_count, len(tasks))
                else:
                    (distributed_tasks if pixel_count > max_local_pixels else large_tasks).append(task)
        for index, task in enumerate(large_tasks, done_count + 1):
            self._run_task(task, context.for_subtask(context.threads))
            context.report_progress(index, len(tasks))
        return distributed_tasks

    def run(self, tasks: list[ImageTask]) -> Summary:
        """Run `tasks`, assigning whole images to the ranks round-robin.

        Slides, and jobs with fewer images than ranks, are distributed by tile or plane instead.
        """
        communicator, distributed_tasks = self.context.communicator, tasks
        if len(tasks) >= max(communicator.size, 2):
            with communicator.synchronize_errors(), _attach_progress_bar(self.context, "Image") as context:
                remaining = self._run_local_tasks(tasks[communicator.rank :: communicator.size], context)
            distributed_tasks = [task for rank_tasks in communicator.all_gather(remaining) for task in rank_tasks]
        for task in distributed_tasks:
            with _attach_progress_bar(self.context, "Step") as context:
                self._run_task(task, context)
        self.warning_log.log_summary()
        self.summary.objects = sum(self._object_counts)
        return self.summary
