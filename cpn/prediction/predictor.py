"""`cpn.Predictor` and `cpn.measure`, which the commands `cpn predict` and `cpn measure` also run."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np

from cpn.config.settings import reject_unknown_names
from cpn.distributed import failures, signals
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.distributed.context import Context, ProgressCallback, map_in_threads
from cpn.distributed.resources import get_thread_count
from cpn.io.filenames import is_zarr
from cpn.io.images import arrays
from cpn.io.images.arrays import Array
from cpn.io.images.fields import FieldOfView, list_fields
from cpn.io.pairing import find_images, find_nuclei_file
from cpn.measurement import provenance
from cpn.measurement.options import MEASURE_OPTION_NAMES, Options
from cpn.measurement.preprocessing import NO_EXPERIMENT
from cpn.models.locate import is_built_in, resolve_model_path
from cpn.prediction.analysis import check_columns
from cpn.prediction.batch.inputs import ExistingLabels, find_companion_files
from cpn.prediction.batch.job import WarningLog, run_job
from cpn.prediction.batch.plan import ObjectSource, Summary
from cpn.prediction.detectors.loading import create_nucleus_loader, load_models, needs_torch
from cpn.prediction.experiments import estimate_preprocessing
from cpn.prediction.options import (
    MeasureOptions,
    PredictOptions,
    ValidatedOptions,
    convert_to_array,
    is_list_of_images,
    validate_options,
)
from cpn.prediction.prediction import Prediction, analyse_predictions, create_prediction
from cpn.prediction.segment import PredictionInput, open_input
from cpn.prediction.segmenter import Segmenter
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import truncate_name

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def _to_source(image: Any) -> FieldOfView | Array:
    if not isinstance(image, str | os.PathLike):
        return arrays.to_array(image)
    if os.path.isdir(image) and not is_zarr(Path(image)):
        raise InputError(f"{image}: is a directory. Pass a list of its files, or use Predictor.run.")
    return FieldOfView.from_path(os.fspath(image))


def _group_by_pattern(paths: Sequence[Any], options: Options) -> list[FieldOfView]:
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("pattern is matched against file paths, so it does not apply to arrays. Remove it.")
    files, warnings = find_images(paths)
    fields, failed, unmatched = list_fields(files, options.pattern, options.series)
    if failed:
        raise InputError(f"These files cannot be joined:{format_list(list(failed.values()))}")
    for warning in (*warnings, *unmatched):
        log.warning("%s", warning)
    return fields


def resolve_sources(image: Any, options: Options) -> tuple[Sequence[FieldOfView | Array], bool]:
    """Return the image sources of a call, and whether the call returns a list."""
    is_list = is_list_of_images(image)
    images = image if is_list else [image]
    if options.pattern is None:
        return [_to_source(item) for item in images], is_list
    fields = _group_by_pattern(images, options)
    return fields, is_list or len(fields) != 1 or not os.path.isfile(image)


def resolve_companions(
    option: str, sources: Sequence[FieldOfView | Array], validated_options: ValidatedOptions
) -> list[Path | Array | None]:
    """Return the file or array of `option` ("mask" or "parents") for each source."""
    if (path := getattr(validated_options.options, option)) is None:
        value = validated_options.arrays.get(option)
        if not isinstance(value, list):
            return [value] * len(sources)
        if len(value) != len(sources):
            raise InputError(
                f"{option}: a list must have one array for each image, but has {len(value)} for {len(sources)}. To "
                "pass the planes of one stack, combine them with numpy.stack."
            )
        return value
    fields = [
        source if isinstance(source, FieldOfView) else FieldOfView.from_path(arrays.ARRAY_PATH) for source in sources
    ]
    files, missing = find_companion_files(option, path, {truncate_name(field.name): field.path for field in fields})
    if missing:
        raise InputError(next(iter(missing.values())))
    return [files[truncate_name(field.name)] for field in fields]


def run_validated_job(
    source: ObjectSource,
    validated_options: ValidatedOptions,
    inputs: Any,
    output: str | os.PathLike[str],
    formats: str | Sequence[str],
    context: Context,
    models: Sequence[dict[str, Any]] = (),
    device: str = "cpu",
) -> Summary:
    """Validate the arguments of a Python call, and call `run_job`. A collective, during which signals must
    be deferred.
    """
    paths = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    is_file_by_name = {"images": all(isinstance(item, str | os.PathLike) for item in paths)} | dict.fromkeys(
        validated_options.arrays, False
    )
    with context.communicator.synchronize_errors():
        if array_names := [name for name, is_file in is_file_by_name.items() if not is_file]:
            raise InputError(
                f"The output directory records source files, so {' and '.join(array_names)} must be a file or a "
                "directory. Save the array, or call the predictor for each image."
            )
    if threading.current_thread() is threading.main_thread():
        context = replace(context, is_signalled=signals.is_stop_requested)
    return run_job(source, paths, Path(output).expanduser(), formats, context, models, device)


class Predictor:
    """Segments cells with a model that is loaded once.

    `model` is a model file, an exported model, a run directory, the name of a built-in or hosted model, or a
    celldetection network; a list of them is an ensemble. `device` is "auto", "cpu" or a GPU index.

    A `Predictor` is thread-safe. It can be pickled: the copy loads the same files again.
    """

    def __init__(self, model: Any, device: str | int = "auto", **options: Unpack[PredictOptions]) -> None:
        self._sources = list(model) if isinstance(model, list | tuple) else [model]
        self._requested_device, self._user_options = str(device), dict(options)
        with failures.abort_on_local_error():
            self._load_models(get_communicator())

    def _load_models(self, communicator: Communicator) -> None:
        with communicator.synchronize_errors():
            self._validated_options = validate_options(self._user_options)
            uses_torch = needs_torch(self._sources, self._requested_device)
        self.options, self.threads, self.device = self._validated_options.options, get_thread_count(communicator), "cpu"
        if uses_torch:
            # A missing model is reported before torch is imported, which takes seconds.
            names = [source for source in self._sources if isinstance(source, str | Path)]
            communicator.run_local_rank_zero_first(lambda: list(map(resolve_model_path, names)))
            from cpn.distributed.devices import select_placement

            self.device = str(select_placement(communicator, self._requested_device, "gloo", workers=0).device)
        models = communicator.run_local_rank_zero_first(
            lambda: load_models(self._sources, self.device, self.threads, self.options.amp)
        )
        with communicator.synchronize_errors():
            self.segmenter = Segmenter(
                models, self.options, create_nucleus_loader(self.device, self.threads, self.options.amp)
            )
        self._model_files = [
            resolve_model_path(source, exported=self.device == "cpu").absolute()
            if isinstance(source, str | Path)
            else None
            for source in self._sources
        ]
        self._model_provenance = [
            provenance.describe_model(str(source) if file else type(source).__name__, file)
            for source, file in zip(self._sources, self._model_files, strict=True)
            if communicator.rank == 0
        ]
        if communicator.rank == 0 and self._user_options.get("amp") and self.device == "cpu":
            log.warning("amp has no effect here: mixed precision needs a GPU and a model that is not exported.")

    def __getstate__(self) -> dict[str, Any]:
        pairs = zip(self._sources, self._model_files, strict=True)
        sources = [source if file is None or is_built_in(source) else file for source, file in pairs]
        return {
            "sources": sources,
            "device": self._requested_device,
            "options": self._user_options,
            "models": self._model_provenance,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sources, self._requested_device, self._user_options = state["sources"], state["device"], state["options"]
        self._load_models(Communicator())
        for previous, current in zip(state["models"], self._model_provenance, strict=False):
            if previous["path"] == current["path"] and previous["sha256"] != current["sha256"]:
                raise InputError(f"{current['path']}: has changed since this Predictor was created. Create a new one.")

    def _apply_overrides(self, overrides: Mapping[str, Any]) -> tuple[Segmenter, ValidatedOptions]:
        validated_options = (
            validate_options({**self._user_options, **overrides}) if overrides else self._validated_options
        )
        options = validated_options.options
        if options.amp != self.options.amp:
            raise InputError(f"amp is fixed when the model is loaded. Use Predictor(model, amp={options.amp}).")
        if options.split_labels is not None and options.parents is None and "parents" not in validated_options.arrays:
            log.warning("split_labels controls how parents are read, and has no effect without them.")
        return self.segmenter.with_options(options) if overrides else self.segmenter, validated_options

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        image: list[Any] | tuple[Any, ...],
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        lazy: bool = False,
        **options: Unpack[PredictOptions],
    ) -> list[Prediction]: ...
    @overload
    def __call__(
        self,
        image: str | os.PathLike[str] | np.ndarray | object,
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        lazy: bool = False,
        **options: Unpack[PredictOptions],
    ) -> Prediction: ...
    def __call__(
        self,
        image: Any,
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        lazy: bool = False,
        **options: Unpack[PredictOptions],
    ) -> Prediction | list[Prediction]:
        """Segment a file or an array, or each item of a list, on this rank only. `options` apply to this call only.

        A list of arrays with one image at decreasing resolutions is treated as one image. `progress(done, total)`
        counts the steps of one image, up to its tracks, and the images of several. Setting `cancel` raises `Stopped`.
        `lazy` labels are rendered only where they are sliced, so those of a slide need no memory.
        """
        segmenter, validated_options = self._apply_overrides(options)
        sources, is_list = resolve_sources(image, validated_options.options)
        parents, warning_log = resolve_companions("parents", sources, validated_options), WarningLog()
        masks = resolve_companions("mask", sources, validated_options)
        context, concurrency = Context(progress, cancel, self.threads), max(min(self.threads, len(sources)), 1)
        image_context = context if len(sources) == 1 else context.for_subtask(self.threads // concurrency)

        def open_image(index: int) -> PredictionInput:
            return open_input(
                sources[index],
                segmenter.options,
                segmenter.read_options,
                segmenter.in_channels,
                masks[index],
                parents[index],
            )

        if segmenter.options.has_analysis:
            check_columns(map(open_image, range(len(sources))), segmenter.options, segmenter)
        preprocessing = estimate_preprocessing(sources, segmenter, context) if len(sources) > 1 else [NO_EXPERIMENT]

        def predict_image(index: int) -> Prediction:
            opened_input = open_image(index)
            files = [path for path in (parents[index], masks[index]) if isinstance(path, Path)]
            with image_context.reserve_steps(opened_input.count_result_steps(segmenter.options)) as step_context:
                result = opened_input.segment(segmenter, step_context, preprocessing[index], score_maps=True)
                prediction = create_prediction(result, sources[index], files, lazy)
            warning_log.add_result(result)  # measuring the tables can add warnings
            return prediction

        if len(sources) == 1:
            predictions = [predict_image(0)]
            analyse_predictions(predictions, segmenter.options)
            return predictions if is_list else predictions[0]
        predictions = []
        context.report_progress(0, len(sources))
        with closing(map_in_threads(predict_image, range(len(sources)), concurrency)) as results:
            for prediction in results:
                predictions.append(prediction)
                context.report_progress(len(predictions), len(sources))
        warning_log.log_summary()
        analyse_predictions(predictions, segmenter.options)
        return predictions

    def run(
        self,
        inputs: str | Path | Sequence[str | Path],
        output: str | Path,
        formats: str | Sequence[str] = ("tiff",),
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[PredictOptions],
    ) -> Summary:
        """Write the results of files, directories or globs. Under a launcher, call this on every rank.

        An unreadable file is listed in the summary, and the other files are still processed. `options`, `progress` and
        `cancel` are as in `__call__`; without `progress`, a progress bar is shown in the terminal. Finished images are
        kept if the job is stopped.
        """
        context = Context(progress, cancel, self.threads, communicator=get_communicator())
        with failures.abort_on_local_error(), signals.defer_signals():
            with context.communicator.synchronize_errors():
                segmenter, validated_options = self._apply_overrides(options)
            return run_validated_job(
                segmenter, validated_options, inputs, output, formats, context, self._model_provenance, self.device
            )


def _resolve_labels(
    labels: Any, source: FieldOfView | Array, validated_options: ValidatedOptions
) -> tuple[Path, ...] | Array:
    if not isinstance(labels, str | os.PathLike):
        return convert_to_array(labels, "label image")
    field = source if isinstance(source, FieldOfView) else FieldOfView.from_path("array")
    files, missing = ExistingLabels(os.path.expanduser(labels), validated_options.options).find_files(
        {truncate_name(field.name): field}
    )
    if missing:
        raise InputError(next(iter(missing.values())))
    return next(iter(files.values()))


def _measure_single_image(image: Any, labels: Any, validated_options: ValidatedOptions, context: Context) -> Prediction:
    sources = resolve_sources(image, validated_options.options)[0]
    if len(sources) != 1:
        raise InputError(
            f"The input contains {len(sources)} images. Measure each separately, or pass an output directory."
        )
    nuclei: Path | Array | None = labels.nuclei if isinstance(labels, Prediction) else None
    source, labels = sources[0], _resolve_labels(labels, sources[0], validated_options)
    if isinstance(labels, tuple) and len(labels) == 1:
        nuclei = find_nuclei_file(labels[0])
    (mask,), (parents,) = (resolve_companions(option, sources, validated_options) for option in ("mask", "parents"))
    options = validated_options.options
    opened_input = open_input(source, options, options, None, mask, parents)
    if options.has_analysis:
        check_columns([opened_input], options, None, nuclei is not None)
    inputs = (*(labels if isinstance(labels, tuple) else ()), nuclei, parents, mask)
    with context.reserve_steps(opened_input.count_result_steps(options)) as step_context:
        result = opened_input.measure(labels, options, step_context, nuclei=nuclei)
        prediction = create_prediction(result, source, [path for path in inputs if isinstance(path, Path)])
    WarningLog().add_result(result)  # measuring the tables can add warnings
    analyse_predictions([prediction], options)
    return prediction


@overload
def measure(
    images: object,
    labels: object,
    *,
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
    **options: Unpack[MeasureOptions],
) -> Prediction: ...
@overload
def measure(
    images: _Path | Sequence[_Path],
    labels: _Path,
    output: _Path,
    formats: str | Sequence[str] = ("csv",),
    *,
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
    **options: Unpack[MeasureOptions],
) -> Summary: ...
def measure(
    images: Any,
    labels: Any,
    output: _Path | None = None,
    formats: str | Sequence[str] = ("csv",),
    *,
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
    **options: Unpack[MeasureOptions],
) -> Prediction | Summary:
    """Measure existing labels: label images, ImageJ ROIs or QuPath GeoJSON. Pixels and ids are preserved.

    With `output`, write the results of files, directories or globs like `Predictor.run`; `labels` is then a directory
    with one file per image. Without it, return a `Prediction` without scores for one file or array and its labels.
    """
    reject_unknown_names(options, MEASURE_OPTION_NAMES, "cpn.measure", "option")
    validated_options = validate_options(options)
    if output is None:
        return _measure_single_image(
            images, labels, validated_options, Context(progress, cancel, get_thread_count(Communicator()))
        )
    if not isinstance(labels, str | os.PathLike):
        raise InputError(
            "With `output`, `labels` must be a file or a directory: the source files of each result are recorded."
        )
    with failures.abort_on_local_error(), signals.defer_signals():
        communicator = get_communicator()
        context = Context(progress, cancel, get_thread_count(communicator), communicator=communicator)
        return run_validated_job(
            ExistingLabels(os.path.expanduser(labels), validated_options.options),
            validated_options,
            images,
            output,
            formats,
            context,
        )
