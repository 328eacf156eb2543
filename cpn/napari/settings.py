"""The panel's settings. They become arguments of `cpn predict`, whose parser builds the options.

The command that the panel displays is therefore the one that it runs.
"""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QComboBox, QDoubleSpinBox, QFileDialog, QFormLayout, QLineEdit, QWidget

from cpn.cli import predict
from cpn.cli.arguments import CommandParser
from cpn.measurement.options import Options, make_options
from cpn.models.locate import BUILT_IN_MODELS
from cpn.napari.channel_field import ChannelField
from cpn.napari.controls import create_button, create_label, create_row, set_combo_items, set_row_visible
from cpn.napari.images import LayerImage, WorldPoint, list_image_choices
from cpn.ops.windows import Window
from cpn.utils.channel_lists import Channel, collapse_group
from cpn.utils.errors import InputError

_Z_MODES = {"Join into 3D objects": "stitch", "Each plane apart": "each", "Maximum": "max", "Mean": "mean"}
_T_MODES = {"Track": "track", "Each frame apart": "each"}
#: The input path in the command for an image that has no file.
_PLACEHOLDER_PATH = "IMAGE.tif"
_DEFAULT_MODEL = "nuclei2"


@dataclass(frozen=True)
class PredictCommand:
    """A call of `cpn predict`."""

    arguments: tuple[str, ...]
    models: tuple[str, ...]
    device: str
    formats: str
    #: The keyword arguments for a `Predictor` call, and the same with defaults filled in.
    keywords: dict[str, Any]
    options: Options

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "PredictCommand":
        parser = CommandParser(prog="cpn predict", add_help=False)
        predict.add_arguments(parser)
        parsed = parser.parse_args(arguments)
        keywords = predict.collect_options(parsed)
        return cls(
            tuple(arguments), tuple(parsed.model), parsed.device, parsed.format, keywords, make_options(keywords)
        )

    def __str__(self) -> str:
        tokens = ["cpn", "predict", *self.arguments]
        return subprocess.list2cmdline(tokens) if os.name == "nt" else shlex.join(tokens)


def _split_arguments(text: str) -> list[str]:
    """Split a line as a shell would, but keep the backslashes of patterns and of paths on Windows."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        raise InputError("A quote in the Options field is not closed.") from None


def _format_override(key: str, value: Any) -> list[str]:
    return ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"]


class SettingsWidget(QWidget):
    changed = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self._inferred_image: LayerImage | None = None
        self._lines: Shapes | None = None
        self.image_box, self.model, self.level = QComboBox(), QComboBox(), QComboBox()
        self.channel_fields = ChannelField("Automatic"), ChannelField("None")
        self.channel, self.second_channel = (field.combo_box for field in self.channel_fields)
        self.z, self.t = QComboBox(), QComboBox()
        self.axes = QLineEdit()
        self.extra_options = QLineEdit()
        self.diameter = QDoubleSpinBox()
        self.calibration_label = create_label()
        self.browse, self.draw = create_button("File…", self._browse_model), create_button("Draw", self._start_drawing)

        self.axes.setToolTip("A letter for each axis: T is time, Z depth, C channels, Y and X the plane.")
        self.second_channel.setToolTip("For a model that takes two, such as the nuclei for the model cells.")
        self.model.setEditable(True)
        self.model.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.model.addItems(list(BUILT_IN_MODELS))
        self.model.setCurrentIndex(max(self.model.findText(_DEFAULT_MODEL), 0))
        self.model.setToolTip("A built-in model, a model file, an exported one or a run directory.")
        self.diameter.setRange(0, 100_000)
        self.diameter.setDecimals(1)
        self.diameter.setSuffix(" px")
        self.diameter.setSpecialValueText("Automatic")
        self.draw.setToolTip("Draw a line across each of a few typical objects.")
        self.extra_options.setPlaceholderText("such as --min-area 20 --ring 3")
        self.extra_options.setToolTip("Any option of cpn predict.")
        set_combo_items(self.z, _Z_MODES.items())
        set_combo_items(self.t, _T_MODES.items())

        self._form = QFormLayout(self)
        self._form.setContentsMargins(0, 0, 0, 0)
        for label, field in (
            ("Image", self.image_box),
            ("Axes", self.axes),
            ("", self.calibration_label),
            ("Channel", self.channel_fields[0]),
            ("Second channel", self.channel_fields[1]),
            ("Planes", self.z),
            ("Frames", self.t),
            ("Resolution", self.level),
            ("Model", create_row(self.model, self.browse)),
            ("Diameter", create_row(self.diameter, self.draw)),
            ("Options", self.extra_options),
        ):
            self._form.addRow(label, field)
        for combo_box in (self.image_box, self.model, self.level, self.channel, self.second_channel, self.z, self.t):
            combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            combo_box.setMinimumContentsLength(10)
        for combo_box in (self.model, self.level, self.z, self.t):
            combo_box.currentTextChanged.connect(self._emit_changed)
        for channel_field in self.channel_fields:
            channel_field.changed.connect(self._emit_changed)
        self.extra_options.textChanged.connect(self._emit_changed)
        self.diameter.valueChanged.connect(self._emit_changed)
        self.image_box.currentIndexChanged.connect(self._on_image_changed)
        self.axes.textChanged.connect(self._on_axes_changed)
        self._choices: list[tuple[Any, ...]] = []
        self.list_layers()

    def _emit_changed(self, *_: object) -> None:
        self.changed.emit()

    def list_layers(self, select: Any = None) -> None:
        """List the viewer's images. The selection is kept, unless `select` names a layer or the selected one has become
        a channel.
        """
        previous, current = self._choices, self._inferred_image.layers if self._inferred_image else ()
        self._choices = list_image_choices(self._viewer.layers)
        preferred_layer = select if select is not None else current[0] if current else None
        first = next((choice for choice in self._choices if preferred_layer in choice), None)
        keeps_selection = select is None and current in self._choices and first in previous
        selected = current if keeps_selection else first or next(iter(self._choices), None)
        names = [" + ".join(layer.name for layer in choice) for choice in self._choices]
        set_combo_items(
            self.image_box,
            zip(names, range(len(names)), strict=True),
            self._choices.index(selected) if selected else None,
        )
        self._on_image_changed()

    def _on_image_changed(self, *_: object) -> None:
        layers = self._choices[self.image_box.currentIndex()] if self._choices else None
        previous = self._inferred_image
        self._inferred_image = None if layers is None else LayerImage.from_layers(layers)
        if (
            previous is None
            or self._inferred_image is None
            or (previous.layers, previous.axes) != (layers, self._inferred_image.axes)
        ):
            self.axes.setText(self._inferred_image.axes if self._inferred_image else "")
        self._on_axes_changed()

    def _on_axes_changed(self, *_: object) -> None:
        """Show the rows that this image needs."""
        try:
            image = self.get_image()
        except InputError:
            image = None
        lengths = {axis: image.get_axis_length(axis) if image else 1 for axis in "CZT"}
        names = (image and image.channel_names) or [f"Channel {index}" for index in range(lengths["C"])]
        levels = range(image.level_count if image else 1)
        for channel_field in self.channel_fields:
            channel_field.blockSignals(True)
            channel_field.set_channel_names(names[: lengths["C"]] if lengths["C"] > 1 else [])
            channel_field.blockSignals(False)
        set_combo_items(
            self.level, [("{1} x {0}".format(*image.get_size(level)), level) for level in levels] if image else []
        )
        size = image and image.calibration.pixel_size
        step = image.calibration.z_step if image and lengths["Z"] > 1 else None
        self.calibration_label.setText(
            f"Pixels of {size[1]:.3g} µm" + (f", {step:.3g} µm apart in Z" if step else "") if size else ""
        )
        for field, is_visible in (
            (self.axes, self._inferred_image is not None and (len(self._inferred_image.axes) > 2 or image is None)),
            (self.calibration_label, bool(size)),
            *((channel_field, lengths["C"] > 1) for channel_field in self.channel_fields),
            (self.z, lengths["Z"] > 1),
            (self.t, lengths["T"] > 1),
            (self.level, len(levels) > 1),
        ):
            set_row_visible(self._form, field, is_visible)
        self.draw.setEnabled(image is not None)
        self._emit_changed()

    def _browse_model(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Model", "", "Models (*.pt *.onnx);;All files (*)")[0]:
            self.select_model(path)

    def select_model(self, name: str) -> None:
        if self.model.findText(name) < 0:
            self.model.addItem(name)
        self.model.setCurrentIndex(self.model.findText(name))

    def _start_drawing(self) -> None:
        if self._lines is None or self._lines not in self._viewer.layers:
            layer = self.get_image().layers[0]
            self._lines = self._viewer.add_shapes(
                name="Diameter", scale=layer.scale[-2:], units=layer.units[-2:], edge_color="yellow"
            )
            self._lines.events.data.connect(self._on_lines_changed)
        self._viewer.layers.selection.active = self._lines
        self._lines.mode = "add_line"

    def _on_lines_changed(self, event: Any) -> None:
        lines = event.source
        line_ends = [
            ends for ends, shape_type in zip(lines.data, lines.shape_type, strict=True) if shape_type == "line"
        ]
        if line_ends and self._inferred_image is not None:
            layer, units = self._inferred_image.layers[0], self._viewer.dims.units and lines.units
            in_pixels = [
                [WorldPoint(lines.data_to_world(end), units).to_data(layer) for end in ends] for ends in line_ends
            ]
            self.diameter.setValue(float(np.median([np.linalg.norm(np.subtract(*ends)) for ends in in_pixels])))

    def get_image(self) -> LayerImage:
        if self._inferred_image is None:
            raise InputError("Open an image, or File > Open Sample > cpn.")
        return self._inferred_image.with_axes(self.axes.text().strip())

    def _build_channel_arguments(self, image: LayerImage) -> list[str]:
        first, second = (channel_field.get_channels() for channel_field in self.channel_fields)
        if not first:
            if second:
                raise InputError("With a second channel, choose the first one too.")
            return []
        names = image.channel_names or ()
        # If channel names are numeric, an index could be mistaken for a name.
        keys: Sequence[Channel] = names if any(map(str.isdecimal, names)) else range(image.get_axis_length("C"))
        return _format_override(
            "channels", [collapse_group([keys[index] for index in group]) for group in (first, second) if group]
        )

    def _build_read_arguments(self, image: LayerImage) -> list[str]:
        """Return the arguments for reading `image` and similar files. Only its own file indicates their axis order."""
        arguments = self._build_channel_arguments(image)
        if len(image.stored_axes) > 2 and image.file is not None and image.file.axes != image.stored_axes:
            arguments += _format_override("axes", image.stored_axes)
        if level := self.level.currentData():
            arguments += ["--level", str(level)]
        for flag, combo_box, axis in (("--z", self.z, "Z"), ("--t", self.t, "T")):
            if image.get_axis_length(axis) > 1:
                arguments += [flag, combo_box.currentData()]
        return arguments

    def _build_command(
        self, source: str, output: str, image: LayerImage | None, extra_arguments: Sequence[str] = ()
    ) -> PredictCommand:
        if not (model := self.model.currentText().strip()):
            raise InputError("Choose a model.")
        arguments = ["-m", model, "-i", source, "-o", output, "--format", "tiff,csv"]
        if image is not None:
            arguments += self._build_read_arguments(image)
        if self.diameter.value():
            factor = image.get_downsampling("X", self.level.currentData() or 0) if image else 1
            arguments += ["--diameter", f"{self.diameter.value() / factor:.4g}"]
        return PredictCommand.parse([*arguments, *extra_arguments, *_split_arguments(self.extra_options.text())])

    @property
    def has_image(self) -> bool:
        return self._inferred_image is not None

    def is_selected(self, image: LayerImage) -> bool:
        return self._inferred_image is not None and self._inferred_image.layers == image.layers

    def build_model_command(self) -> PredictCommand:
        """Return a command with the model and the extra options, but no image."""
        return self._build_command(_PLACEHOLDER_PATH, "results", None)

    def build_directory_command(self, images: str, results: str) -> PredictCommand:
        """Return a command that reads the files in `images` like the selected image, if there is one."""
        return self._build_command(images, results, None if self._inferred_image is None else self.get_image())

    def build_layer_command(self, in_view: bool = False) -> PredictCommand:
        """Return the command for the selected image, or with `in_view` for the visible part of its plane."""
        image, extra_arguments = self.get_image(), []
        file_array = image.file.raw if image.file else None
        if file_array is None and len(image.stored_axes) > 2:
            extra_arguments += _format_override("axes", image.stored_axes)
        if image.channel_names and image.channel_names != (file_array and file_array.channel_names):
            extra_arguments += _format_override("channel_names", image.channel_names)
        size, step = image.calibration.pixel_size, image.calibration.z_step
        if size and not (file_array and file_array.calibration.pixel_size):
            extra_arguments += ["--pixel-size", f"{size[1]:.6g}"]
        source = str(image.file.path) if image.file else _PLACEHOLDER_PATH
        command = self._build_command(source, "results", image, extra_arguments)
        if command.options.level >= image.level_count:
            raise InputError(f"This image has no level {command.options.level}.")
        if in_view:
            return PredictCommand.parse(
                [
                    *self._restrict_to_visible_plane(command),
                    "--region",
                    self._format_visible_region(image, command.options.level),
                ]
            )
        if step and "Z" in command.options.kept_axes and step != (file_array and file_array.calibration.z_step):
            return self._build_command(source, "results", image, [*extra_arguments, "--z-step", f"{step:.6g}"])
        return command

    def _restrict_to_visible_plane(self, command: PredictCommand) -> list[str]:
        """Return the arguments of `command`, restricted to the visible plane. A projection is kept."""
        image, arguments = self.get_image(), list(command.arguments)
        pixel_position = image.get_pixel_position(
            WorldPoint(self._viewer.dims.point, self._viewer.dims.units), command.options.level
        )
        for axis in command.options.kept_axes:
            if not 0 <= pixel_position.get(axis, 0) < image.get_axis_length(axis, command.options.level):
                raise InputError("No plane of the image is in view. Move the sliders.")
            while (flag := f"--{axis.lower()}") in arguments:
                del arguments[arguments.index(flag) : arguments.index(flag) + 2]
            arguments += [flag, str(pixel_position.get(axis, 0))]
        return arguments

    def _format_visible_region(self, image: LayerImage, level: int) -> str:
        """Return the visible rectangle as X,Y,W,H."""
        viewer, camera = self._viewer, self._viewer.scene.camera
        displayed_axes, axis_offset = list(viewer.dims.displayed), viewer.dims.ndim - image.layers[0].ndim
        if sorted(displayed_axes) != sorted(axis_offset + image.axes.index(axis) for axis in "YX"):
            raise InputError("To try the view, show the image's Y and X in 2D.")
        half_extent = np.divide(viewer.canvas.viewbox_size(viewer.layers), 2 * camera.zoom)
        corners = np.tile(np.array(viewer.dims.point, float), (4, 1))
        corners[:, displayed_axes] = camera.center[-2:] + half_extent * list(product((-1, 1), repeat=2))
        positions = [image.get_pixel_position(WorldPoint(corner, viewer.dims.units), level) for corner in corners]
        rows, columns = ([position[axis] for position in positions] for axis in "YX")
        window = Window(min(rows), min(columns), max(rows) + 1, max(columns) + 1).clip(image.get_size(level))
        if min(window.size) < 2:
            raise InputError("The image is not in view.")
        return f"{window.left},{window.top},{window.size[1]},{window.size[0]}"
