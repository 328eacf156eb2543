"""`Prediction`, the return value of a `Predictor` call."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cpn.distributed.context import Context
from cpn.io.images.arrays import Array, LazyArray, compute_array_checksum
from cpn.io.images.fields import FieldOfView
from cpn.io.output_directory import stage_output_file
from cpn.measurement.options import Options
from cpn.measurement.overlay import render_overlay
from cpn.measurement.result import Result
from cpn.measurement.writers import FORMATS, get_available_content, parse_formats, warn_about_level
from cpn.ops.windows import Window
from cpn.prediction.analysis import analyse_results
from cpn.utils.channel_lists import InputChannels
from cpn.utils.errors import InputError


@dataclass(frozen=True)
class _PredictionOrigin:
    """The state that `Prediction.save` requires."""

    result: Result
    #: The image path, or the checksum of an array. None for a lazy array, which is reread only to save its result.
    image: str | None
    #: The input files, which `save` must not overwrite.
    files: tuple[str, ...]


@dataclass(frozen=True)
class Prediction:
    """The objects of one image.

    Row i of every array corresponds to row i of `table`. Its `id` is the object's value in `labels`; for a plane that a
    model segmented, that is i + 1.
    """

    #: H x W, preceded by T and Z if the options keep them. After a `lazy` call, slice it or pass it to `np.asarray`.
    labels: np.ndarray
    #: N x samples x (x, y), with integer coordinates at pixel centres.
    contours: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    #: N x (left, top, right, bottom); NaN for a model without that head.
    uncertainty: np.ndarray
    #: The columns of the CSV.
    table: dict[str, np.ndarray]
    #: The name of class i + 1 at index i, if the model names them.
    class_names: tuple[str, ...] = ()
    #: The factor by which the network input was rescaled.
    scale: float = 1.0
    #: With `t="track"`, the columns of the track table: one row per track, with its `track` and `parent`.
    tracks: dict[str, np.ndarray] | None = None
    #: The selected preprocessing, as in images.csv: channels, channels_from, polarity, scale, scale_from.
    choices: dict[str, str | float] = field(default_factory=dict)
    #: Quality warnings, each as "type: cause and remedy".
    warnings: tuple[str, ...] = ()
    #: The columns of the parent table, and of the region table if the mask or the parents are annotations.
    parents: dict[str, np.ndarray] | None = None
    regions: dict[str, np.ndarray] | None = None
    #: The value of each `auto(COLUMN)`, by column; None if its values do not form two groups.
    thresholds: dict[str, float | None] = field(default_factory=dict)
    #: With `group_by`, the columns of summary.csv. The predictions of one call share it.
    summary: dict[str, np.ndarray] | None = None
    #: Like `labels`, with each cell's id on its nuclei, if cells were segmented with a nuclear channel.
    nuclei: np.ndarray | None = None
    # Not a dataclass field, so that `dataclasses.asdict` and `replace` handle only the arrays.
    _origin = None

    def __repr__(self) -> str:
        return f"Prediction({len(self.scores)} objects in labels of shape {self.labels.shape})"

    def __getstate__(self) -> dict[str, Any]:
        nuclei = None if self.nuclei is None else np.asarray(self.nuclei)
        return vars(self) | {"_origin": None, "labels": np.asarray(self.labels), "nuclei": nuclei}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"choices": {}, "thresholds": {}} | state)  # pickles of previous releases lack these

    def _require_origin(self) -> _PredictionOrigin:
        if self._origin is None:
            raise InputError("A copied or unpickled Prediction has only its arrays. Save or show the original.")
        return self._origin

    @property
    def input_channels(self) -> list[InputChannels]:
        """The index of the image channel that each network input received, or a list of those that were combined."""
        network_input = self._require_origin().result.network_input
        return network_input.channels if network_input else []

    def overlay(self) -> np.ndarray:
        """Return the image with the contours drawn on it, as H x W x 3 uint8."""
        return render_overlay(self._require_origin().result)

    def _repr_png_(self) -> bytes | None:
        """Return the overlay as PNG, for display in notebooks."""
        return None if self._origin is None else cv2.imencode(".png", self.overlay()[..., ::-1])[1].tobytes()

    def save(self, path: str | Path, format: str | None = None, overwrite: bool = False) -> Path:
        """Write one result file in the format of its extension: .tif, .h5, .zip, .geojson, .csv, .zarr or .png.

        Other outputs need `format`: "tracks" for the track table, "ctc" for a Cell Tracking Challenge directory,
        "nuclei", "parents", "regions" or "rings". Raise `InputError` if `labels` was edited.
        """
        path, origin = Path(path).expanduser(), self._require_origin()
        by_extension = {
            extension: name for name, output_format in FORMATS.items() for extension in output_format.extensions
        }
        output_format = format or by_extension.get(path.suffix.lower())
        if output_format is None:
            raise InputError(f"{path}: unknown file extension. Use one of {', '.join(by_extension)}.")
        result = origin.result
        if isinstance(self.labels, np.ndarray) and not np.array_equal(self.labels, result.read_labels()):
            raise InputError(
                f"{path}: `labels` was edited, so it no longer matches the table and the contours. Save the edit with "
                "cpn.measure(image, prediction.labels).save(path)."
            )
        content = {"parents": result.parents, "regions": result.regions, "nuclei": result.nuclei}
        output_format = parse_formats(
            [output_format],
            get_available_content(result.options) - {"regions"} | {name for name in content if content[name]},
        )[0]
        warn_about_level(result.options, [output_format])
        image = origin.image or f"/array {compute_array_checksum(result.stack.sample_pixels())}"
        with stage_output_file(path, "save", image, (image, *origin.files), overwrite) as temporary_path:
            FORMATS[output_format].write(temporary_path, result)
        return path


def _load_labels(result: Result, read: Callable[[int, int, Window], np.ndarray], lazy: bool) -> Any:
    """Return the labels of `read`: in memory, or if `lazy` as an array that is rendered when it is sliced."""
    if not lazy:
        return result.read_labels(read)
    kept_axes = result.options.kept_axes
    shape = tuple(length for axis, length in zip("TZYX", result.shape, strict=True) if axis in kept_axes + "YX")
    return LazyArray(read, shape, result.label_dtype, kept_axes)


def create_prediction(
    result: Result, source: FieldOfView | Array, other_files: Sequence[Path] = (), lazy: bool = False
) -> Prediction:
    """Measure `result` and load it into memory. It is closed when the prediction, or its `lazy` labels, are freed."""

    def read_labels(t: int, z: int, window: Window, nuclei: bool = False) -> np.ndarray:
        return (result.read_nucleus_labels if nuclei else result.read_object_labels)(t, z, window)

    with ExitStack() as on_failure:
        on_failure.enter_context(result)
        table = result.table
        objects = result.load_objects()
        prediction = Prediction(
            _load_labels(result, read_labels, lazy),
            objects.contours,
            objects.scores,
            objects.classes,
            objects.uncertainty,
            table,
            tuple(result.class_names),
            result.network_input.scale if result.network_input else 1.0,
            tracks=result.track_table if result.options.t == "track" else None,
            nuclei=None if result.nuclei is None else _load_labels(result, partial(read_labels, nuclei=True), lazy),
            parents=result.parent_table if result.parents else None,
            regions=result.region_table if result.regions else None,
            choices=result.network_input.to_columns(result.stack) if result.network_input else {},
            warnings=(*(f"file: {message}" for message in result.stack.warnings), *map(": ".join, result.warnings)),
        )
        result.context = Context()  # the call is over, so its `cancel` must not stop `save` or lazy labels
        on_failure.pop_all()
    weakref.finalize(read_labels if lazy else prediction, result.close)
    image, files = None, tuple(map(str, other_files))
    if isinstance(source, FieldOfView):
        image, files = source.files[0], source.files + files
    elif isinstance(source, np.ndarray):
        image = f"/array {compute_array_checksum(source)}"
    vars(prediction)["_origin"] = _PredictionOrigin(result, image, files)
    return prediction


def analyse_predictions(predictions: Sequence[Prediction], options: Options) -> None:
    """Apply `derive`, `classify` and `group_by` to the new `predictions` of one call, which form one experiment."""
    if not options.has_analysis:
        return
    results = [prediction._require_origin().result for prediction in predictions]
    rules, summary = analyse_results(results, options)
    for prediction, result in zip(predictions, results, strict=True):
        classes, class_names = result.get_classification()
        regions = result.region_table if result.regions else None
        if regions is not None:
            regions |= {f"count_{name}": np.full(len(regions["count"]), np.nan) for name in rules.undetermined_classes}
        vars(prediction).update(
            table=next(result.iter_table_chunks())[1],
            classes=classes,
            class_names=tuple(class_names),
            regions=regions,
            thresholds=dict(rules.thresholds),
            summary=summary,
        )
