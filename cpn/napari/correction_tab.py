"""The tab that saves corrected labels as examples and fine-tunes a model on them."""

import logging
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels
from qtpy.QtWidgets import (
    QComboBox,
    QFileDialog,
    QFormLayout,
    QSpinBox,
)

import cpn
from cpn.distributed.context import Context
from cpn.measurement.options import make_options
from cpn.models.locate import is_exported
from cpn.napari.controls import DirectoryField, create_button, create_label, create_row, set_combo_items
from cpn.napari.images import ImageExtent, WorldPoint, layer_extents, squeeze_shape
from cpn.napari.project import Autosave, Project, read_backup
from cpn.napari.settings import SettingsWidget
from cpn.napari.tabs import ModelCache, PanelTab
from cpn.napari.tasks import JobRunner, PanelJob, prepare_for_torch
from cpn.prediction.network_input import prepare_input
from cpn.prediction.segment import open_input
from cpn.utils.channel_lists import flatten_channels, has_group
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)


class CorrectionTab(PanelTab):
    def __init__(self, viewer: ViewerModel, settings: SettingsWidget, runner: JobRunner, models: ModelCache) -> None:
        super().__init__(viewer, settings, runner, models)
        self._autosave = Autosave.get_instance(viewer)
        self._labels: list[Labels] = []
        self.labels, self.steps, self.examples = QComboBox(), QSpinBox(), create_label()
        self.labels.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.labels.currentIndexChanged.connect(self._runner.emit_changed)
        self.project = DirectoryField("a project directory", str(self._autosave.project.directory))
        self.project.setToolTip("It holds examples/, models/, and in painted/ a copy of each layer that you paint in.")
        self.project.line.editingFinished.connect(self._on_project_changed)
        self.project.line.textChanged.connect(self._runner.emit_changed)
        self.steps.setRange(0, 100_000)
        self.steps.setSingleStep(50)
        self.steps.setSpecialValueText("Default")
        tooltip = "Add the plane in view to the examples. Correct all of it first: what is not labelled is background."
        self.keep = self._runner.create_action("Keep as example", self._create_example_job, tooltip)
        self.fine_tune = self._runner.create_action(
            "Fine-tune", self._create_fine_tune_job, "Train the model on all examples."
        )
        self.restore = create_button("Restore…", self._restore_layer)
        self.restore.setToolTip(
            "Each layer that you paint in is saved in the project. Load one onto the selected image."
        )
        form = QFormLayout(self)
        form.addRow("Labels", create_row(self.labels, self.restore))
        form.addRow("Project", self.project)
        form.addRow("Steps", self.steps)
        form.addRow(create_row(self.keep, self.fine_tune, stretch_all=True))
        form.addRow(self.examples)

    def refresh(self) -> None:
        self.examples.setText(f"Examples so far: {self._get_project().count_examples()}")

    def list_labels(self, added_layer: Any = None) -> None:
        selected = self._labels[self.labels.currentIndex()] if self._labels else None
        self._labels = [layer for layer in self._viewer.layers if isinstance(layer, Labels)]
        selected_index = next(
            (self._labels.index(candidate) for candidate in (added_layer, selected) if candidate in self._labels),
            len(self._labels) - 1,
        )
        set_combo_items(self.labels, [(layer.name, None) for layer in self._labels], selected_index)

    def _get_project(self) -> Project:
        return Project(self.project.get_path()) if self.project.line.text().strip() else Project.create_default()

    def _on_project_changed(self) -> None:
        self._autosave.project = self._get_project()

    def _get_labels_extent(self, labels: Labels) -> ImageExtent:
        """Return the extent of `labels`. Layers from other sources are assumed to cover the selected image."""
        return layer_extents[labels] if labels in layer_extents else self._get_image_extent()

    def _get_image_extent(self) -> ImageExtent:
        image, options = self._settings.get_image(), self._settings.build_layer_command().options
        return ImageExtent(image, options.model_copy(update={"level": 0, "region": None}))

    def _restore_layer(self) -> None:
        if path := QFileDialog.getOpenFileName(
            self, "A painted layer", str(self._get_project().backup_directory), "*.tif"
        )[0]:
            self._runner.start_job(partial(self._create_restore_job, Path(path)))

    def _create_restore_job(self, path: Path) -> PanelJob:
        whole_extent = self._get_image_extent()
        image = whole_extent.image

        def show_result(result: tuple[np.ndarray, dict[str, Any]]) -> None:
            labels, metadata = result
            extent = ImageExtent(image, make_options(metadata["options"])) if metadata else whole_extent
            source_image_name = metadata.get("image")
            if extent.options.level >= image.level_count or squeeze_shape(labels.shape) != squeeze_shape(extent.shape):
                raise InputError(
                    f"{path}: does not match {image.name}. Open and choose {source_image_name or 'its image'}."
                )
            if source_image_name not in (None, image.name):
                self._runner.show_message(
                    f"Warning: {path.name} was painted on {source_image_name}, and is restored on {image.name}."
                )
            self._add_result(f"{image.name} restored", labels.reshape(extent.shape), None, extent, None)

        return PanelJob("Restoring", lambda _: read_backup(path), show_result, image)

    def _create_example_job(self) -> PanelJob:
        if not self._labels:
            raise InputError("To keep an example, segment an image or add a Labels layer, and correct it.")
        labels, project, models = self._labels[self.labels.currentIndex()], self._get_project(), self._models
        extent, point = self._get_labels_extent(labels), WorldPoint(self._viewer.dims.point, self._viewer.dims.units)
        index, planes = extent.get_visible_plane(labels, point)
        image, array = extent.image, extent.image.to_pyramid()
        command, channels = self._settings.build_model_command(), extent.options.channels
        if channels is None and self._settings.is_selected(image):
            channels = self._settings.build_layer_command().options.channels
        axes = image.stored_axes if len(image.stored_axes) > 2 else None
        options = make_options(
            {"axes": axes, "level": extent.options.level, "channels": channels, "scale": 1, **planes}
        )
        name = "-".join([image.name, *(f"{axis}{plane}" for axis, plane in planes.items())])
        data, window = labels.data[0] if labels.multiscale else labels.data, extent.window
        is_transposed = extent.axes.index("X") < extent.axes.index("Y")

        def save_example(context: Context) -> str:
            painted = np.array(data[index])
            stored_segmenter = models.load(command).segmenter
            segmenter = stored_segmenter.with_options(options)
            plane = open_input(array, options, segmenter.read_options, segmenter.in_channels).stack.get_plane()
            network_input = prepare_input(segmenter, plane)
            selected = network_input.channels
            with suppress(InputError):
                if selected == plane.resolve_channels(stored_segmenter.metadata.channels or ()):
                    selected = list(range(plane.channel_count))  # fine-tuning inherits the model's channel selection
            if has_group(selected):
                plane, selected = network_input.normalised[0].image, list(range(len(selected)))
            channels = flatten_channels(selected)
            return project.save_example(name, plane, channels, window, painted.T if is_transposed else painted)

        def show_result(message: str) -> None:
            self._autosave.modified_layers.discard(labels)
            self._runner.show_message(message)

        return PanelJob("Saving the example", save_example, show_result, writes_files=True)

    def _create_fine_tune_job(self) -> PanelJob:
        if find_spec("torch") is None:
            raise InputError("Fine-tuning needs torch, which the light install lacks. Install the full cpn.")
        command, project = self._settings.build_model_command(), self._get_project()
        if len(command.models) > 1 or is_exported(command.models[0]):
            raise InputError("Only one built-in model, .pt file or run directory can be fine-tuned. Choose one.")
        if not project.count_examples():
            raise InputError("Fine-tuning needs at least one example.")
        config: dict[str, Any] = {"extends": "finetune.json", "checkpoint": command.models[0]}
        if self.steps.value():
            config |= {"epochs": 1, "steps_per_epoch": self.steps.value()}
        unsaved_names = ", ".join(layer.name for layer in self._labels if layer in self._autosave.modified_layers)

        def train_model(context: Context) -> "cpn.Run":
            if unsaved_names:
                log.warning(
                    'The last strokes in %s are in no example. To learn them, "Keep as example" first.', unsaved_names
                )
            prepare_for_torch()
            return cpn.train(
                config,
                project.examples_directory,
                project.models_directory,
                device=command.device,
                progress=context.progress,
                cancel=context.cancel,
            )

        def show_result(run: "cpn.Run") -> None:
            score = "" if run.best_f1 is None else f" On the examples that were held out, its F1 is {run.best_f1:.2f}."
            self._runner.show_message(f"The new model is {run.folder}.{score}")
            self._settings.select_model(str(run.folder))
            extent = layer_extents.get(self._labels[self.labels.currentIndex()]) if self._labels else None
            if not self._runner.was_cancelled and self._settings.has_image:
                self._runner.start_job(
                    partial(self._create_segment_job, extent is not None and extent.options.region is not None)
                )

        return PanelJob("Fine-tuning", train_model, show_result, writes_files=True)
