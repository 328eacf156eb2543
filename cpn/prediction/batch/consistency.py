"""Outlier detection among comparable images of an output directory: one experiment, or else one size and type."""

import logging
import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cpn.io.manifest import OutputRecord
from cpn.measurement.preprocessing import NO_EXPERIMENT, Preprocessing
from cpn.measurement.result import Result
from cpn.prediction.scale import MAX_DIAMETER_RATIO
from cpn.utils.errors import format_list
from cpn.utils.image_warnings import WarningCode

log = logging.getLogger(__name__)
#: The key in a record's notes, and the format version of its value.
NOTE_KEY, NOTE_FORMAT_VERSION = "choices", 2
#: Minimum number of images for comparing counts and focus.
_MIN_GROUP_SIZE = 5
#: A count is an outlier if it differs from the median by this factor, and by this many median absolute deviations on a
#: logarithmic scale.
_COUNT_FACTOR, _COUNT_DEVIATIONS = 3.0, 4.0
#: Added to counts, so that one cell versus four is not an outlier.
_COUNT_OFFSET = 5
#: If an image's object area differs from the median by this factor, the experiment's scale does not suit it.
_AREA_FACTOR = 4.0
#: An image below this fraction of the median focus is blurred. A 2 px blur gives 0.6 to 0.75, and sharp images 0.83.
_MIN_RELATIVE_FOCUS = 0.8


@dataclass(frozen=True)
class PreprocessingNote:
    """The preprocessing and statistics that a record stores, to resume its job consistently and to detect outliers."""

    #: The digest of the job's settings.
    settings: str
    #: Equal for images of the same size, type and channels.
    layout: str
    preprocessing: Preprocessing
    #: The scale factor and the channels of this image. The defaults are those of measured labels.
    scale: float = 1.0
    channels: Sequence[int] = ()
    #: Objects per plane.
    count: float = 0
    #: The median area of a single plane's objects; None for a stack, and for fewer than three objects.
    area: float | None = None
    focus: float | None = None

    @property
    def experiment(self) -> str | None:
        return self.preprocessing.experiment

    def get_preprocessing_for_new_images(self) -> Preprocessing:
        """Return `preprocessing`, in which a scale from this image alone now counts as its experiment's."""
        scale, nuclear_scale = (
            scale._replace(reason="experiment") if scale is not None and scale.reason == "image" else scale
            for scale in (self.preprocessing.scale, self.preprocessing.nuclear_scale)
        )
        return replace(self.preprocessing, scale=scale, nuclear_scale=nuclear_scale)


def create_note(result: Result, experiment: Preprocessing, settings: str) -> dict[str, Any]:
    """Return the `PreprocessingNote` of a `result` that started from `experiment`, as a JSON-serialisable dict."""
    network_input, stack = result.network_input, result.stack
    # A single image without objects must not fix the scale of images that are added later.
    if (
        network_input is not None
        and len(result)
        and experiment.scale is None
        and network_input.scale_selection.is_estimated
    ):
        experiment = network_input.preprocessing
    note = PreprocessingNote(
        settings,
        f"{stack.size} {stack.dtype} {stack.channel_names or stack.channel_count} {stack.pixel_size}",
        NO_EXPERIMENT if experiment == Preprocessing(experiment.experiment) else experiment,
    )
    if network_input is not None:
        areas = np.zeros(0) if result.is_stack else result.get_plane().plane_labels.areas
        note = replace(
            note,
            scale=network_input.scale,
            channels=network_input.channel_selections[0].indices,
            count=len(result) / (stack.frames * (1 if result.is_stitched else stack.depth)),
            area=float(np.median(areas)) if len(areas) >= 3 else None,
            focus=network_input.normalised[0].quality.focus,
        )
    return vars(note) | {"preprocessing": note.preprocessing.to_json(), "format": NOTE_FORMAT_VERSION}


def _upgrade_note(values: dict[str, Any]) -> dict[str, Any]:
    """Convert a note of format 1, which had the fields of `Preprocessing` among its own."""
    values = dict(values)
    values["preprocessing"] = {
        "experiment": values.pop("experiment"),
        "channel_features": values.pop("looks"),
        "scale": [values["scale"], values.pop("scale_from"), values.pop("scale_warning")],
        "white_level": None,
    }
    return values


def read_note(record: OutputRecord | None) -> PreprocessingNote | None:
    """Return the note stored in `record`, or None if it has none, or a damaged one, or one of a newer format."""
    values = record.notes.get(NOTE_KEY) if record else None
    if not isinstance(values, dict) or values.get("format") not in (1, NOTE_FORMAT_VERSION):
        return None
    try:
        values = _upgrade_note(values) if values["format"] == 1 else dict(values)
        del values["format"]
        return PreprocessingNote(**values | {"preprocessing": Preprocessing.from_json(values["preprocessing"])})
    except (KeyError, TypeError, ValueError):
        return None


def _iter_outliers(group: Sequence[PreprocessingNote]) -> Iterator[tuple[int, WarningCode]]:
    """Yield the index and the warning code of each image that deviates from its `group`."""
    scales = [note.scale for note in group if note.count]
    if scales and max(scales) > MAX_DIAMETER_RATIO * min(scales):
        # Without a majority, the two medians differ, and all images are outliers.
        median_scales = statistics.median_low(scales), statistics.median_high(scales)
        for index, note in enumerate(group):
            if note.count and any(
                not 1 / MAX_DIAMETER_RATIO < note.scale / scale < MAX_DIAMETER_RATIO for scale in median_scales
            ):
                yield index, WarningCode.OUTLIER_SCALE
    channel_counts = Counter(tuple(note.channels) for note in group if note.count and len(note.channels) < 3)
    for index, note in enumerate(group):
        if (
            len(channel_counts) > 1
            and 0 < 2 * channel_counts[tuple(note.channels)] <= channel_counts.total()
            and note.count
        ):
            yield index, WarningCode.OUTLIER_CHANNELS
    median_area = statistics.median([note.area for note in group if note.area] or [1])
    for index, note in enumerate(group):
        if note.experiment and note.area and not 1 / _AREA_FACTOR < note.area / median_area < _AREA_FACTOR:
            yield index, WarningCode.OUTLIER_SIZE
    if len(group) < _MIN_GROUP_SIZE:
        return
    counts = [math.log(note.count + _COUNT_OFFSET) for note in group]
    median_count = statistics.median(counts)
    max_deviation = max(
        math.log(_COUNT_FACTOR), _COUNT_DEVIATIONS * statistics.median(abs(count - median_count) for count in counts)
    )
    yield from (
        (index, WarningCode.OUTLIER_COUNT)
        for index, count in enumerate(counts)
        if abs(count - median_count) > max_deviation
    )
    median_focus = statistics.median([note.focus for note in group if note.focus is not None] or [0])
    for index, note in enumerate(group):
        if note.focus is not None and note.focus < _MIN_RELATIVE_FOCUS * median_focus:
            yield index, WarningCode.OUT_OF_FOCUS


def find_outliers(records: Mapping[str, OutputRecord]) -> dict[str, list[WarningCode]]:
    """Return the warning codes of the outliers, by image name."""
    groups: dict[tuple[str, str], dict[str, PreprocessingNote]] = defaultdict(dict)
    for name, record in records.items():
        if (note := read_note(record)) is not None:
            groups[note.settings, note.experiment or note.layout][name] = note
    outliers = defaultdict(list)
    for group in groups.values():
        names = list(group)
        for index, code in _iter_outliers(list(group.values())):
            outliers[names[index]].append(code)
    return outliers


def _has_mixed_settings(records: Mapping[str, OutputRecord]) -> bool:
    """Return whether the results come from different settings. Results with a missing source have their own warning."""
    sources: dict[str, list[str]] = defaultdict(list)
    for record in records.values():
        if entries := list(record.get_current_files().values()):
            sources[entries[-1].settings] += record.sources[:1]
    return sum(any(map(os.path.exists, paths)) for paths in sources.values()) > 1


def log_outliers(records: Mapping[str, OutputRecord]) -> None:
    if _has_mixed_settings(records):
        log.warning(
            "The results in this directory come from different models, options or versions of cpn. See "
            "provenance.json. Rerun the command on all images to make them comparable."
        )
    outliers = find_outliers(records)
    for code in WarningCode:
        if names := [name for name, codes in outliers.items() if code in codes]:
            cause = "are more blurred than comparable images" if code is WarningCode.OUT_OF_FOCUS else code.template
            log.warning("These images %s. %s%s", cause, code.remedy.replace("`", ""), format_list(names, 5))
