"""The features and class colours of a Labels layer, which are recomputed in the background after painting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

import numpy as np
import pandas as pd
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap
from napari.utils.notifications import show_warning
from qtpy.QtCore import QTimer

from cpn.distributed.context import Context
from cpn.io.annotations.classes import get_class_name
from cpn.io.images.arrays import LazyArray, compute_array_checksum
from cpn.measurement.analysis.rules import ORIGINAL_CLASS_COLUMNS, Rules, has_original_classes
from cpn.measurement.options import Options
from cpn.measurement.preprocessing import NO_EXPERIMENT, Preprocessing
from cpn.measurement.tables import Table
from cpn.napari.images import ImageExtent
from cpn.napari.tasks import BackgroundTask, format_error_message
from cpn.ops.drawing import PALETTE
from cpn.ops.windows import Window
from cpn.prediction.analysis import apply_rules
from cpn.prediction.segment import PredictionInput
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import WarningCode

#: The delay between a stroke and the measurement, and the interval at which a running measurement is polled.
_DELAY_MS = 300
#: The names of the colours in `PALETTE`.
_COLOUR_NAMES = ("yellow", "blue", "orange", "green", "pink", "red")
_MAX_MESSAGE_ROWS = 12


def _has_classes(table: Table) -> bool:
    return "class" in table and has_original_classes(table)


def set_class_colours(layer: Labels, table: Table) -> None:
    """Colour each label by its class, as overlays do. A track gets its most frequent class, and a new label white."""
    if not _has_classes(table):
        return
    counts = pd.DataFrame({"id": table["id"], "class": table["class"]}).value_counts(ascending=True)
    colours = np.column_stack([np.divide(PALETTE, 255), np.ones(len(PALETTE))])
    by_id = {int(label): colours[int(class_id - 1) % len(colours)] for label, class_id in counts.index if class_id > 0}
    defaults: dict[Any, Any] = {None: "white", 0: "transparent"}
    layer.colormap = DirectLabelColormap(color_dict=defaults | by_id)


def describe_classes(table: Table) -> list[str]:
    """Return a legend with the object count of each class."""
    if not _has_classes(table):
        return []
    ids, first_rows, counts = np.unique(table["class"].astype(int), return_index=True, return_counts=True)
    names = table["class_name"][first_rows] if "class_name" in table else [get_class_name(i, ()) for i in ids]
    return [
        f"Class {name} ({_COLOUR_NAMES[(class_id - 1) % len(PALETTE)]}): {count} objects, {count / counts.sum():.1%}"
        for class_id, name, count in zip(ids, names, counts, strict=True)
    ][:_MAX_MESSAGE_ROWS]


def describe_summary(summary: Table, options: Options) -> list[str]:
    """Return a line for each group, with its class fractions and the medians of the derived columns."""
    derived = [f"median_{rule.name}" for rule in Rules.parse(options.derive, ()).derived]
    columns = [name for name in summary if name.startswith("fraction_") or name in derived]
    return [
        ", ".join(f"{name} {summary[name][row]}" for name in (*options.group_by, "objects"))
        + "".join(f", {name} {summary[name][row]:.3g}" for name in columns)
        for row in range(min(len(summary["objects"]), _MAX_MESSAGE_ROWS))
    ]


@dataclass(frozen=True)
class Measurer:
    """Measures painted labels with the settings of the result that they came from."""

    open_input: Callable[[], PredictionInput]
    options: Options
    #: With the thresholds of the result, which painting does not change.
    rules: Rules
    #: The result's table, which has the columns that cannot be measured, such as the score.
    table: Table
    preprocessing: Preprocessing = NO_EXPERIMENT
    #: If the layers show only a region: the result's whole labels and nuclei, for the objects that its border cuts.
    whole_labels: Sequence[Any] = ()

    def _restore_labels(self, data: np.ndarray, index: int, extent: ImageExtent, opened_input: PredictionInput) -> Any:
        """Return the layer's `data` as labels of the whole image."""
        stack, axes, region = opened_input.stack, self.options.kept_axes, extent.window
        order = [extent.axes.index(axis) for axis in "TZYX" if axis in extent.axes]
        data = np.moveaxis(data, order, range(len(order))).reshape(stack.frames, stack.depth, *region.size)
        shape = (*({"T": stack.frames, "Z": stack.depth}[axis] for axis in axes), *stack.size)
        if region.size == stack.size:
            return data.reshape(shape)

        def read_labels(t: int, z: int, window: Window) -> np.ndarray:
            plane_index = [position for axis, position in (("T", t), ("Z", z)) if axis in axes]
            labels = np.array(self.whole_labels[index][(*plane_index, *window.slices)])
            overlap = Window(*map(max, window[:2], region[:2]), *map(min, window[2:], region[2:]))
            if overlap.top < overlap.bottom and overlap.left < overlap.right:
                labels[overlap.relative_to(window).slices] = data[t, z][overlap.relative_to(region).slices]
            return labels

        return LazyArray(read_labels, shape, data.dtype, axes)

    def _copy_unmeasured_columns(self, table: Table) -> Table:
        """Copy the learnt class, the score and the lineage of each object that the result already had."""
        original = pd.DataFrame(self.table)
        if self.rules.classes:
            original = original.drop(columns=list(ORIGINAL_CLASS_COLUMNS), errors="ignore")
            original = original.rename(columns={new: name for name, new in ORIGINAL_CLASS_COLUMNS.items()})
        keys = ["id", *(axis.lower() for axis in self.options.kept_axes if axis == "T" or self.options.z == "each")]
        rows = pd.DataFrame({key: table[key] for key in keys}).merge(original.drop_duplicates(keys), "left", keys)
        table = table | {name: rows[name].to_numpy() for name in ("score", "uncertainty") if name in rows}
        if "class_name" in rows:
            table["class_name"] = rows["class_name"].to_numpy(object, na_value=None)
        if "class" in rows and _has_classes({name: column.to_numpy() for name, column in original.items()}):
            table["class"] = rows["class"].fillna(0).to_numpy(int)
        if "track" in rows:
            parents = original.groupby("id")["parent"].first().reindex(table["id"], fill_value=0)
            table |= {"track": table["id"], "parent": parents.to_numpy()}
        return table

    def measure_layers(self, arrays: Sequence[np.ndarray], extent: ImageExtent, context: Context) -> Table:
        """Return the table for the data of the labels layer, followed by that of the nuclei layer if there is one."""
        opened_input = self.open_input()
        labels, *nuclei = (self._restore_labels(data, i, extent, opened_input) for i, data in enumerate(arrays))
        # The layer's ids and objects are final: none is dropped, split or tracked again.
        changes = {"min_area": 0, "max_area": None, "min_volume": 0, "split_labels": False, "axes": None}
        options = self.options.convert_to_pixels(opened_input.stack)
        options = options.model_copy(update=changes | {"t": "each" if options.t == "track" else options.t})
        with opened_input.measure(labels, options, context, self.preprocessing, *nuclei) as result:
            if WarningCode.NEW_IDS in dict(result.warnings):
                raise InputError("one label marks different objects in adjacent planes. Give each object its own.")
            table = apply_rules(self._copy_unmeasured_columns(result.table), self.rules)
        return {name: table[name] for name in self.table if name in table} | table


class MeasurementUpdater:
    """Keeps the features of a layer up to date with its pixels, even after the plugin's panel has closed."""

    instances: ClassVar["WeakKeyDictionary[Labels, MeasurementUpdater]"] = WeakKeyDictionary()

    def __init__(self, layers: Sequence[Labels], extent: ImageExtent, measurer: Measurer) -> None:
        """Watch `layers`: the labels, and optionally their nuclei."""
        self._layers, self._extent, self._measurer = list(map(ref, layers)), extent, measurer
        self._task: BackgroundTask | None = None
        self._checksums: list[str] | None = None
        self._is_painted = self._is_outdated = False
        #: Whether a measurement is scheduled or running.
        self.is_busy = False
        self.instances[layers[0]] = self
        for layer in layers:
            layer.events.paint.connect(self._on_paint)
            layer.events.set_data.connect(self._schedule_update)  # undo and redo only redraw

    def _on_paint(self, _: object) -> None:
        self._is_painted = True
        self._schedule_update()

    def _schedule_update(self, _: object = None) -> None:
        self._is_outdated = self._is_painted
        if self._is_outdated and not self.is_busy:
            self.is_busy = True
            QTimer.singleShot(_DELAY_MS, self._poll_task)

    def _measure_if_changed(self, arrays: Sequence[np.ndarray], context: Context) -> Table | None:
        copies = [array.copy() for array in arrays]
        previous_checksums, self._checksums = self._checksums, list(map(compute_array_checksum, copies))
        if self._checksums == previous_checksums:
            return None
        return self._measurer.measure_layers(copies, self._extent, context)

    def _show_table(self, layer: Labels, task: BackgroundTask) -> None:
        if task.error is not None:
            layer.features = None
            show_warning(f"The painted layer {layer.name} cannot be measured: {format_error_message(task.error)}")
        elif task.result is not None:
            layer.features = {"index": task.result["id"], **task.result}
            set_class_colours(layer, task.result)

    def _poll_task(self) -> None:
        layers = [layer for reference in self._layers if (layer := reference()) is not None]
        if self._layers[0]() is None:
            return
        if self._task is not None and not self._task.is_running:
            task, self._task = self._task, None
            self._show_table(layers[0], task)
        if self._task is None and self._is_outdated:
            self._is_outdated, arrays = False, [layer.data for layer in layers]
            self._task = BackgroundTask(lambda context: self._measure_if_changed(arrays, context))
        self.is_busy = self._task is not None
        if self.is_busy:
            QTimer.singleShot(_DELAY_MS, self._poll_task)
