"""The tabs that segment a layer or a directory, and the base class of all tabs."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels
from qtpy.QtWidgets import (
    QComboBox,
    QFormLayout,
    QWidget,
)

import cpn
from cpn.distributed.context import Context
from cpn.io.signatures import hash_signatures
from cpn.measurement.analysis.rules import Rules
from cpn.measurement.options import Options, make_options
from cpn.models.locate import resolve_model_path
from cpn.napari import layers
from cpn.napari.controls import CommandField, DirectoryField, create_row, set_combo_items
from cpn.napari.images import ImageExtent, LayerImage, layer_extents
from cpn.napari.measurements import MeasurementUpdater, Measurer, describe_classes, describe_summary, set_class_colours
from cpn.napari.project import Autosave
from cpn.napari.settings import PredictCommand, SettingsWidget
from cpn.napari.tasks import JobRunner, PanelJob, prepare_for_torch
from cpn.prediction.detectors.loading import needs_torch
from cpn.utils.channel_lists import flatten_channels
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import check_path

#: Explanations of how the channels or the scale were selected, where the library's keyword is not self-explanatory.
_SELECTION_REASONS = {
    "look": "inferred from their appearance",
    "name": "by name",
    "model": "from the model",
    "image": "from the objects' size",
    "diameter": "from the diameter",
    "pixel size": "from the pixel size",
}


class ModelCache:
    """Caches the most recently loaded model, until its file changes."""

    def __init__(self) -> None:
        self._key: object = None

    def load(self, command: PredictCommand) -> "cpn.Predictor":
        key = (
            command.models,
            command.device,
            command.keywords.get("amp"),
            hash_signatures([resolve_model_path(m) for m in command.models]),
        )
        if key != self._key:
            if needs_torch(command.models, command.device):
                prepare_for_torch()
            load_options = {key: value for key, value in command.keywords.items() if key == "amp"}
            self._predictor, self._key = cpn.Predictor(list(command.models), command.device, **load_options), key
        return self._predictor

    def get_loaded_predictor(self) -> "cpn.Predictor":
        return self._predictor


def _get_layer_options(image: LayerImage, command: PredictCommand) -> dict[str, Any]:
    """Return the options of `command` for the layers' array, without those that the array already carries."""
    axes = {"axes": image.stored_axes} if len(image.stored_axes) > 2 else {}
    keywords = axes | command.keywords
    if keywords.get("axes") != axes.get("axes"):
        raise InputError("Enter the axes in the Axes field, not among the options.")
    size, step = image.calibration.pixel_size, image.calibration.z_step
    for key, layer_value in (("pixel_size", size and size[1]), ("z_step", step)):
        if layer_value and np.isclose(keywords.get(key, 0), layer_value):
            del keywords[key]
    return keywords


def _get_model_name(model: str) -> str:
    path = Path(model)
    return path.parent.name if path.stem in ("best", "last") else path.stem


def _format_choices(choices: dict[str, Any]) -> str:
    channels, scale = (_SELECTION_REASONS.get(choices[key], choices[key]) for key in ("channels_from", "scale_from"))
    return (
        f"Channels: {choices['channels']} ({channels}). Polarity: {choices['polarity']}. "
        f"Scale: {choices['scale']:.3g} ({scale})."
    )


class PanelTab(QWidget):
    def __init__(self, viewer: ViewerModel, settings: SettingsWidget, runner: JobRunner, models: ModelCache) -> None:
        super().__init__()
        self._viewer, self._settings, self._runner, self._models = viewer, settings, runner, models

    def refresh(self) -> None:
        """Update the tab for the current settings and layers."""
        raise NotImplementedError

    def _create_segment_job(self, in_view: bool = False) -> PanelJob:
        image, command = self._settings.get_image(), self._settings.build_layer_command(in_view)
        extent, array = ImageExtent(image, command.options), image.to_pyramid()
        keywords, models = _get_layer_options(image, command), self._models

        def segment_image(context: Context) -> tuple["cpn.Prediction", Any, Any]:
            predictor = models.load(command)
            prediction = predictor(array, progress=context.progress, cancel=context.cancel, lazy=True, **keywords)
            data, nuclei = (
                None
                if labels is None
                else layers.to_layer_data(extent.arrange_labels(layers.to_dask_array(labels)), extent.axes, context)
                for labels in (prediction.labels, prediction.nuclei)
            )
            return prediction, data, nuclei

        def create_measurer(prediction: "cpn.Prediction") -> Measurer:
            options, segmenter = make_options(keywords), models.get_loaded_predictor().segmenter
            open_image = partial(
                layers.open_with_companions,
                array,
                options,
                segmenter.with_options(options).read_options,
                segmenter.in_channels,
            )
            rules = replace(Rules.parse(options.derive, options.classify), thresholds=prediction.thresholds)
            whole_labels = (prediction.labels, prediction.nuclei) if options.region else ()
            return Measurer(open_image, options, rules, prediction.table, whole_labels=whole_labels)

        def show_result(result: tuple["cpn.Prediction", Any, Any]) -> None:
            prediction, data, nuclei = result
            name = f"{image.name} {_get_model_name(command.models[0])}{' view' if in_view else ''}"
            count_text = f"{len(prediction.scores)} objects"
            if command.options.t == "track":
                count_text += f" in {len(np.unique(prediction.table['track']))} tracks"
            self._runner.show_message(f"{name}: {count_text}. {_format_choices(prediction.choices)}")
            image.show_channels(flatten_channels(prediction.input_channels))
            if in_view:
                self._runner.show_message(f"The same in a terminal: {command}")
            self._show_analysis(prediction, command.options)
            self._add_result(name, data, prediction.table, extent, nuclei, create_measurer(prediction))

        return PanelJob("Segmenting", segment_image, show_result, image)

    def _show_analysis(self, prediction: "cpn.Prediction", options: Options) -> None:
        for column, threshold in prediction.thresholds.items():
            if threshold is not None:
                self._runner.show_message(f"auto({column}) is {threshold:.7g}.")
        for line in describe_summary(prediction.summary, options) if prediction.summary else ():
            self._runner.show_message(line)

    def _add_result(
        self,
        name: str,
        data: Any,
        table: dict[str, np.ndarray] | None,
        extent: ImageExtent,
        nuclei: Any = None,
        measurer: Measurer | None = None,
    ) -> list[Any]:
        """Add result layers and hide the previous results of this image. They are never replaced, since they may be
        painted.
        """
        for previous_layer, previous_extent in list(layer_extents.items()):
            if set(previous_extent.image.layers) & set(extent.image.layers):
                previous_layer.visible = False
        added = []
        if table is not None and "track" in table and len(table["track"]):
            try:
                added.append(
                    self._viewer.add_tracks(name=f"{name} tracks", **layers.build_tracks_arguments(table, extent))
                )
            except InputError as error:
                self._runner.show_message(f"Warning: {error}")
        if nuclei is not None:
            arguments = layers.build_labels_arguments(nuclei, None, extent)
            added.append(self._viewer.add_labels(name=f"{name} nuclei", opacity=0.7, **arguments))
        labels = self._viewer.add_labels(name=name, opacity=0.5, **layers.build_labels_arguments(data, table, extent))
        layer_extents.update(dict.fromkeys([*added, labels], extent))
        labels.bounding_box.visible = extent.options.region is not None
        if table is not None and (legend := describe_classes(table)):
            set_class_colours(labels, table)
            labels.contour, labels.opacity = 2, 1  # filled neighbours of one class would merge
            self._runner.show_message("\n".join(legend))
        if isinstance(data, np.ndarray):
            if measurer is not None:
                MeasurementUpdater([labels, *(added[-1:] if nuclei is not None else ())], extent, measurer)
            labels.selected_label = int(data.max()) + 1
        else:
            labels.editable = False
            self._runner.show_message(
                "These labels are too large to paint in. To correct a part, zoom in and try the view."
            )
        return [*added, labels]


class SegmentTab(PanelTab):
    def __init__(self, viewer: ViewerModel, settings: SettingsWidget, runner: JobRunner, models: ModelCache) -> None:
        super().__init__(viewer, settings, runner, models)
        self.try_view = self._runner.create_action(
            "Try the view", partial(self._create_segment_job, True), "Only what is in view."
        )
        self.segment = self._runner.create_action(
            "Segment", self._create_segment_job, "The whole image, into a new Labels layer."
        )
        self.command = CommandField(settings.build_layer_command)
        form = QFormLayout(self)
        form.addRow(create_row(self.try_view, self.segment, stretch_all=True))
        form.addRow("Command", self.command)

    def refresh(self) -> None:
        self.command.refresh()


class DirectoryTab(PanelTab):
    def __init__(self, viewer: ViewerModel, settings: SettingsWidget, runner: JobRunner, models: ModelCache) -> None:
        super().__init__(viewer, settings, runner, models)
        #: The layers of the stored result that is shown.
        self._result_layers: list[Any] = []
        self.images, self.results = DirectoryField("a directory of images"), DirectoryField("a directory for results")
        self.images.line.textChanged.connect(self._runner.emit_changed)
        self.results.line.textChanged.connect(self._on_results_directory_changed)
        tooltip = "Segment every image with the settings above. Finished images are skipped."
        self.run_directory = self._runner.create_action("Run folder", self._create_directory_job, tooltip)
        self.open_results = self._runner.create_action(
            "Open results", self._create_open_job, "Show a result over its image."
        )
        self.result = QComboBox()
        self.result.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.result.currentIndexChanged.connect(lambda *_: self._runner.start_job(self._create_open_job))
        self.command = CommandField(self._build_command)
        form = QFormLayout(self)
        form.addRow("Images", self.images)
        form.addRow("Results", self.results)
        form.addRow(create_row(self.run_directory, self.open_results, stretch_all=True))
        form.addRow("Show", self.result)
        form.addRow("Command", self.command)

    def refresh(self) -> None:
        self.command.refresh()
        self.result.setEnabled(not self._runner.is_busy)

    def _build_command(self) -> PredictCommand:
        return self._settings.build_directory_command(str(self.images.get_path()), str(self.results.get_path()))

    def _create_directory_job(self) -> PanelJob:
        command, models = self._build_command(), self._models
        images, results = self.images.get_path(), self.results.get_path()

        def segment_directory(context: Context) -> "cpn.Summary":
            return models.load(command).run(
                images, results, command.formats, progress=context.progress, cancel=context.cancel, **command.keywords
            )

        def show_summary(summary: "cpn.Summary") -> None:
            skipped = f"; {len(summary.skipped)} were already done" if summary.skipped else ""
            self._runner.show_message(
                f"Found {summary.objects} objects in {len(summary.done)} images{skipped}. Results: {results}"
            )
            if summary.failed:
                self._runner.show_message(
                    f"Error: {len(summary.failed)} images failed:{format_list(list(summary.failed.values()))}"
                )

        return PanelJob("Segmenting the directory", segment_directory, show_summary, writes_files=True)

    def _on_results_directory_changed(self, *_: object) -> None:
        set_combo_items(self.result, [])
        self._runner.emit_changed()

    def _create_open_job(self) -> PanelJob:
        directory, selected_name = self.results.get_path(), self.result.currentText()
        if not os.path.isdir(directory):
            check_path(directory)
            raise InputError("There are no results to open yet.")

        def load_result(context: Context) -> tuple[list[str], layers.StoredResult | InputError]:
            names = layers.list_result_names(directory)
            try:
                return names, layers.open_result(
                    directory, selected_name if selected_name in names else names[0], context
                )
            except InputError as error:  # the other images can still be chosen
                return names, error

        def show_result(result: tuple[list[str], layers.StoredResult | InputError]) -> None:
            names, stored = result
            set_combo_items(self.result, [(name, None) for name in names])
            if isinstance(stored, InputError):
                raise stored
            self._show_stored_result(stored)

        return PanelJob("Opening the result", load_result, show_result)

    def _show_stored_result(self, stored: layers.StoredResult) -> None:
        """Replace the displayed result with `stored`. The previous one is only hidden if anything was painted."""
        labels = [layer for layer in self._viewer.layers if isinstance(layer, Labels)]
        is_painted = any(map(Autosave.get_instance(self._viewer).is_painted, labels))
        for layer in self._result_layers:
            if is_painted:
                layer.visible = False
            elif layer in self._viewer.layers:
                self._viewer.layers.remove(layer)
        added = self._viewer.add_image(**stored.image_arguments)
        images = added if isinstance(added, list) else [added]
        extent = ImageExtent(
            LayerImage.from_layers(images), make_options({axis.lower(): "each" for axis in stored.leading_axes})
        )
        self._result_layers = [
            *images,
            *self._add_result(
                f"{stored.name} labels", stored.labels, stored.table, extent, stored.nuclei, stored.measurer
            ),
        ]
        self._settings.list_layers(images[0])
        self._viewer.reset_view()
