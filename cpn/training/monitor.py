"""Reporting of a run to the log, `metrics.csv`, TensorBoard and ClearML, with preview images. Only rank 0 writes."""

import io
import json
import logging
import math
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from cpn.config.settings import ResolvedConfig, reject_unknown_names
from cpn.data.loader import warn_if_data_bound
from cpn.data.sampling import SampleGenerator
from cpn.data.splits import select_evenly_spaced
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.devices import Placement
from cpn.models.proposals import to_contours
from cpn.ops import drawing
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.segmenter import segment_array
from cpn.training.clearml_client import ClearmlClient
from cpn.training.history import AsyncScalars, EpochRow, MetricSums, StepEvents, TrainingHistory, compute_averages
from cpn.training.run_directory import METRICS_FILE_NAME, stage_run_file
from cpn.training.selection import MIN_VALIDATION_OBJECTS, get_f1_by_class
from cpn.training.validation import Validator
from cpn.utils.errors import InputError
from cpn.utils.files import write_csv

log = logging.getLogger(__name__)

_PREVIEW_COUNT = 4
#: The side of the previewed window of a validation image, in network pixels and in preview pixels.
_WINDOW_SIZE, _PREVIEW_SIZE = 256, 384
_FOREGROUND_COLOUR, _IGNORED_COLOUR = np.array([0, 220, 90]), np.array([110, 110, 140])

#: The arguments of torch's SummaryWriter that a schedule may set. The numeric ones limit event buffering, which this
#: writer does not use.
_NUMERIC_ARGUMENTS, _FILE_NAME_ARGUMENTS = ("flush_secs", "max_queue"), ("comment", "filename_suffix")
_TAG_GROUPS = {"images_per_second": "speed", "data_wait": "speed", "lr": "train", "grad_norm": "train"}
COLUMNS = (
    "epoch", "step", "lr", "loss", "seconds", "images_per_second", "val_f1", "val_mean_f1", "val_score_thresh",
    "val_nms_thresh", "data_wait", "skipped_steps", "skipped_files",
)  # fmt: skip
#: A run warns if it keeps a smaller fraction of pseudo-labels, and names the key that filters that counter.
_MIN_KEPT_FRACTION = 0.02
_PSEUDO_LABEL_KEYS = {
    "objects": '"pseudo_fg_score"',
    "pixels": '"pseudo_bg_score"',
    "shapes": '"pseudo_min_uncertainty"',
}
#: The step at which a run first checks whether it waits for data, as an epoch may be long.
_EARLY_CHECK_STEP = 200


def _draw_targets(preview: np.ndarray, scale: float, sample: dict[str, np.ndarray]) -> np.ndarray:
    """Return `preview` tinted with the targets of `sample`: foreground green, and ignored pixels grey."""
    height, width = preview.shape[:2]
    classes = sample["classes"]
    rows, columns = np.arange(height) * classes.shape[0] // height, np.arange(width) * classes.shape[1] // width
    classes = classes[rows][:, columns, None]
    tint = np.where(classes > 0, _FOREGROUND_COLOUR, _IGNORED_COLOUR)
    tinted = np.where(classes != 0, (preview + tint) // 2, preview).astype(np.uint8)
    fourier, locations = sample["fourier"][sample["valid"]], sample["locations"][sample["valid"]]
    one_per_object = np.unique(locations, axis=0, return_index=True)[1]
    if len(one_per_object):
        contours = to_contours(
            torch.from_numpy(fourier[one_per_object])[None],
            torch.from_numpy(locations[one_per_object])[None],
            torch.linspace(0, 1, 64)[None],
        )
        drawing.draw_contours(tinted, contours[0].numpy(), scale)
    return tinted


def render_crop_previews(samples: SampleGenerator, model: LoadedModel) -> dict[str, np.ndarray]:
    """Render the run's first crops as network inputs, with their targets, and with the predicted contours."""
    inputs, targets, predictions = [], [], []
    for index in range(_PREVIEW_COUNT):
        sample = samples(0, index)
        preview, scale = drawing.resize_to_side(
            drawing.to_rgb(sample["image"]), int(np.clip(max(samples.config.crop_shape), 256, 512))
        )
        inputs.append(preview)
        targets.append(_draw_targets(preview, scale, sample))
        predictions.append(preview.copy())
        drawing.draw_contours(predictions[-1], segment_array(model, sample["image"], scale=1).contours, scale)
    rows = {"inputs": inputs, "targets": targets, "predictions": predictions}
    return {name: drawing.make_contact_sheet(row, _PREVIEW_COUNT) for name, row in rows.items()}


def render_validation_previews(validator: Validator) -> dict[str, np.ndarray]:
    """Render the centres of several validation images, with ground truth in the top row and predictions below."""
    ground_truths, predictions, names = [], [], []
    for record in select_evenly_spaced(validator.data.val, _PREVIEW_COUNT):
        try:
            example = validator.cache.open(record)
            window = Window.from_centre(example.image.size, math.ceil(_WINDOW_SIZE / validator.config.rescale))
            pixels, labels = example.image.read(window), example.labels.read(window)
            normalised = example.normalised.read(window)
            nuclei, cell_scale = validator.nucleus_cache.get_nuclei(validator.model, record, example, window) or (
                None,
                None,
            )
        except InputError:  # validation reports it, if it scores this image
            continue
        channels = example.image.resolve_channels(example.config.channels or ()) or example.normalised.channels
        display = drawing.DisplayTransform.from_sample(pixels, example.image.is_rgb, channels)
        preview, scale = drawing.resize_to_side(display(pixels), _PREVIEW_SIZE)
        ground_truths.append(preview.copy())
        drawing.draw_labels(ground_truths[-1], labels)
        drawing.draw_contours(preview, segment_array(validator.model, normalised, cell_scale, nuclei).contours, scale)
        predictions.append(preview)
        names.append(record.name)
    if not names:
        return {}
    captions = [f"{row_name}: {name}" for row_name in ("true", "predicted") for name in names]
    return {"validation": drawing.make_contact_sheet(ground_truths + predictions, len(names), captions)}


def check_writer_arguments(arguments: dict[str, Any] | None) -> None:
    """Validate "writer_kwargs" before the run begins."""
    reject_unknown_names(arguments or {}, (*_NUMERIC_ARGUMENTS, *_FILE_NAME_ARGUMENTS), '"writer_kwargs"', "argument")
    for name, value in (arguments or {}).items():
        if name in _NUMERIC_ARGUMENTS and not (isinstance(value, int | float) and value >= 0):
            raise InputError(f'"writer_kwargs": "{name}" is {json.dumps(value)}. Expected a number >= 0.')
        if name in _FILE_NAME_ARGUMENTS and (not str(value).isprintable() or "/" in str(value)):
            raise InputError(f'"writer_kwargs": "{name}" becomes part of a file name. Use printable text without "/".')


def format_tag(name: str) -> str:
    """Return the tag GROUP/SERIES for the column `name` of `metrics.csv`."""
    if name == "loss":
        return "loss/total"
    return f"{_TAG_GROUPS[name]}/{name}" if name in _TAG_GROUPS else name.replace("_", "/", 1)


def measure_memory(device: torch.device) -> dict[str, float]:
    usage = {"memory_host_gib": psutil.Process().memory_info().rss / 2**30}
    peak = get_accelerator(device).get_peak_memory_gib()
    return usage if peak is None else usage | {"memory_gpu_gib": peak}


class TensorBoardWriter:
    """Writes a run's event file on the calling thread, because SummaryWriter's thread crashes on a full disk."""

    def __init__(self, directory: Path, config: ResolvedConfig, step: int, file_sizes: dict[str, int] | None) -> None:
        """Start a new event file.

        `file_sizes` are the sizes of the event files at the checkpoint. Later events are truncated, as the run repeats
        them.
        """
        self.directory = directory / "tensorboard"
        self.directory.mkdir(exist_ok=True)
        for path in self.directory.glob("events.out.tfevents.*"):
            if path.name not in (file_sizes or {}):
                path.unlink()
            elif file_sizes and path.stat().st_size > file_sizes[path.name]:
                os.truncate(path, file_sizes[path.name])
        suffix = "".join(str((config.writer_kwargs or {}).get(part, "")) for part in _FILE_NAME_ARGUMENTS)
        # TensorBoard reads the files in the order of their names.
        writer_id = f"{socket.gethostname()}.{os.getpid()}.{time.monotonic_ns()}"
        self._path = self.directory / f"events.out.tfevents.{int(time.time()):010}.{writer_id}{suffix}"
        self._append_events(0, {"file_version": "brain.Event:2"})
        if step:  # a TensorBoard that is running drops the later points
            self._append_events(step + 1, {"session_log": SessionLog(status=SessionLog.START)})
        if not file_sizes:
            self._write_hparams(config)

    def _append_events(self, step: int, *events: dict[str, Any]) -> None:
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(Event(wall_time=time.time(), step=step, **event).SerializeToString())
        try:
            with self._path.open("ab") as file:
                file.write(records.getvalue())
        except OSError as error:
            error.filename = str(self._path)
            raise

    def _write_hparams(self, config: ResolvedConfig) -> None:
        """Fill the HParams tab."""
        settings = {k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in config.dump_all().items()}
        metrics = dict.fromkeys(("val/best_f1", "val/f1", "loss/total", "speed/images_per_second"), 0)
        experiment, start, _end = summary.hparams(settings, metrics)
        self._append_events(0, {"summary": experiment}, {"summary": start})

    def write_scalars(self, values: dict[str, float], step: int) -> None:
        self._append_events(
            step, *({"summary": summary.scalar(format_tag(name), value)} for name, value in values.items())
        )

    def write_images(self, sheets: dict[str, np.ndarray], step: int) -> None:
        for name, sheet in sheets.items():
            self._append_events(step, {"summary": summary.image(f"pictures/{name}", sheet, dataformats="HWC")})

    def get_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each event file, by name."""
        return {path.name: path.stat().st_size for path in self.directory.glob("events.out.tfevents.*")}


def _select_scores(row: EpochRow) -> dict[str, float]:
    return {name: value for name, value in row.items() if name.startswith(("val_", "train_"))}


def _format_epoch_line(row: EpochRow) -> str:
    loss = row.get("loss", float("nan"))
    parts = [f"loss {loss:.3f}", f"lr {row['lr']:.3g}", f"{row['images_per_second']:.1f} images/s"]
    if "val_f1" in row:
        parts.append(f"validation F1 {row['val_f1']:.4f} (mean over IoUs {row['val_mean_f1']:.4f})")
    if "val_class_f1" in row:
        parts.append(f"mean over classes {row['val_class_f1']:.4f}")
    parts += [f"{count} {counter} skipped" for counter in ("steps", "files") if (count := row[f"skipped_{counter}"])]
    return f"Epoch {row['epoch']}, step {row['step']}: " + ", ".join(parts)


class TrainingMonitor:
    """Collects and reports the metrics of a run. Every rank keeps the history.

    `record_step` and `record_epoch` are collective operations.
    """

    def __init__(
        self,
        history: TrainingHistory,
        samples: SampleGenerator,
        communicator: Communicator,
        placement: Placement,
        directory: Path,
        clearml: ClearmlClient,
    ) -> None:
        self.history, self.samples, self.config, self.clearml = history, samples, samples.config, clearml
        self._communicator, self._placement, self._directory = communicator, placement, directory
        self._tensorboard: TensorBoardWriter | None = None
        self._scalars = AsyncScalars()
        #: None until the device has finished a step.
        self._loss: float | None = None
        self._issued_warnings: set[str] = set()
        #: This rank's steps since the job started, their seconds, and those spent waiting for batches.
        self._step_count, self._step_seconds, self._data_wait_seconds = 0, 0.0, 0.0
        self._first_step = history.step + 1

    def open_outputs(self, state: dict[str, Any] | None) -> None:
        """Create the outputs, or roll them back to when `state` was saved."""
        if self._communicator.rank != 0:
            return
        if self.config.writer_kwargs is not None:
            self._tensorboard = TensorBoardWriter(
                self._directory, self.config, self.history.step, state["events"] if state else None
            )
        self._write_metrics_csv()
        for row in self.history.rows:  # ClearML may not have received them
            self._send_scores(row)

    def state_dict(self) -> dict[str, Any]:
        return {"events": None if self._tensorboard is None else self._tensorboard.get_file_sizes()}

    def record_step(self, host_values: MetricSums, device_values: dict[str, Tensor], events: StepEvents) -> None:
        self._scalars.enqueue_step(self.history.step, host_values, device_values, events)
        self.collect_metrics(wait=False)
        self._step_count += 1
        if self._step_count == _EARLY_CHECK_STEP:
            self._check_data_wait()

    def collect_metrics(self, wait: bool = True) -> None:
        """Add the metrics of completed steps to the history."""
        for step, values in self._scalars.iter_completed_steps(wait):
            self._loss = values["loss"]
            if step != self._first_step:  # the first step includes the workers' start-up
                self._step_seconds += values["seconds"]
                self._data_wait_seconds += values["waited"]
            self.history.add_step(values)
            if step % self.config.log_frequency == 0:
                self._report_window(step)

    def _write_scalars(self, values: MetricSums, step: int) -> None:
        if self._tensorboard is not None:
            self._tensorboard.write_scalars(values, step)

    def _report_window(self, step: int) -> None:
        if self._communicator.rank == 0 and self.history.window_sums:
            values = (
                compute_averages(self.history.window_sums)
                | {"lr": self.history.lr}
                | measure_memory(self._placement.device)
            )
            self._write_scalars(values, step)
            self.clearml.report_scalars({format_tag(name): value for name, value in values.items()}, step)
        self.history.window_sums.clear()

    def _send_scores(self, row: EpochRow) -> None:
        scores = {format_tag(name): value for name, value in _select_scores(row).items()}
        self.clearml.report_scalars(scores, row["step"])

    def format_status(self) -> str:
        sums, accelerator = self.history.epoch_sums, get_accelerator(self._placement.device)
        parts = [f"epoch {len(self.history.rows) + 1}"]
        if self._loss is not None:
            parts.append(f"loss {self._loss:.3f}")
        if sums:
            parts.append(f"{sums['images'] / sums['seconds']:.1f} images/s")
        if self.config.show_gpu_stats and (peak := accelerator.get_peak_memory_gib()) is not None:
            parts.append(f"GPU {peak:.1f} GiB")
            if (utilisation := accelerator.get_utilisation()) is not None:
                parts[-1] += f" at {utilisation}%"
        return ", ".join(parts)

    def write_previews(self, validator: Validator) -> None:
        if self._tensorboard is not None:
            sheets = render_crop_previews(self.samples, validator.model) | render_validation_previews(validator)
            self._tensorboard.write_images(sheets, self.history.step)

    def record_epoch(self, row: EpochRow, is_last: bool) -> None:
        self._check_data_wait()
        if is_last and row["step"] < self.config.log_frequency:  # otherwise a short run has no curves
            self._report_window(row["step"])
        log.info(_format_epoch_line(row))
        if self._communicator.rank != 0:
            return
        scores = _select_scores(row)
        if "val_f1" in row and self.history.best is not None:
            scores["val_best_f1"] = self.history.best["val_f1"]
        self._write_scalars(scores, row["step"])
        self._send_scores(row)
        self._report_pseudo_labels(row)
        self._write_metrics_csv()

    def report_selected_epoch(self, class_labels: Sequence[str]) -> None:
        """Report how the finished run's model was selected, and its F1 for each of `class_labels`."""
        row = self.history.best or self.history.rows[-1]
        split, images = ("val", "validation images") if "val_f1" in row else ("train", "training images")
        if row.get("val_objects", MIN_VALIDATION_OBJECTS) < MIN_VALIDATION_OBJECTS:
            log.info(
                f"The validation images have only {row['val_objects']} objects, so they selected neither the epoch nor "
                f"the thresholds. That requires {MIN_VALIDATION_OBJECTS} objects."
            )
        if not (f1_by_class := get_f1_by_class(row, split)):
            return
        log.info(
            "F1 by class on the %s: %s", images, ", ".join(f"{name}: {f1:.4f}" for name, f1 in f1_by_class.items())
        )
        for label in class_labels:
            if label not in f1_by_class:
                log.warning(
                    f'Class "{label}" is never predicted on the {images}, and none of their objects has it, so its F1 '
                    "is unknown. Add images with this class."
                )
            elif f1_by_class[label] == 0:
                log.warning(
                    f'Class "{label}" is never predicted correctly on the {images}. Label more objects of this class, '
                    'or raise "epochs".'
                )

    def _check_data_wait(self) -> None:
        if "data" not in self._issued_warnings and warn_if_data_bound(
            self._communicator, self._placement, self._data_wait_seconds, self._step_seconds
        ):
            self._issued_warnings.add("data")

    def _report_pseudo_labels(self, row: EpochRow) -> None:
        kept_fractions = {
            counter: row[f"pseudo_{counter}_kept"] for counter in _PSEUDO_LABEL_KEYS if f"pseudo_{counter}_kept" in row
        }
        if kept_fractions:
            log.info(
                "  Pseudo-labels kept: %s",
                ", ".join(f"{fraction:.1%} of {counter}" for counter, fraction in kept_fractions.items()),
            )
        for counter, fraction in kept_fractions.items():
            if fraction < _MIN_KEPT_FRACTION and counter not in self._issued_warnings:
                self._issued_warnings.add(counter)
                key = _PSEUDO_LABEL_KEYS[counter]
                log.warning("Almost no pseudo-labelled %s pass the teacher rules. Consider relaxing %s.", counter, key)

    def _write_metrics_csv(self) -> None:
        rows = self.history.rows
        columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
        with stage_run_file(self._directory, METRICS_FILE_NAME) as path:
            write_csv(path, [columns, *([row.get(name) for name in columns] for row in rows)])
