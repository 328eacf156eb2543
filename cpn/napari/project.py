"""The project directory: training examples, the models trained on them, and backups of painted layers."""

import atexit
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import tifffile
from napari.components import ViewerModel
from napari.layers import Labels
from napari.utils.notifications import show_warning
from qtpy.QtCore import QCoreApplication, QTimer

from cpn.io.annotations.labels import wrap_label_array
from cpn.io.images.arrays import compute_array_checksum
from cpn.io.images.raw import translate_read_errors
from cpn.io.images.stack import Image
from cpn.io.images.tiff_pages import check_segments
from cpn.napari.images import layer_extents
from cpn.napari.layers import MAX_IN_MEMORY_ELEMENTS
from cpn.ops.windows import Window
from cpn.utils.errors import InputError, summarize_error
from cpn.utils.files import make_directory, truncate_name, write_atomically

log = logging.getLogger(__name__)
#: The delay between the first unsaved stroke and the backup of its layer.
_SAVE_DELAY_MS = 3000
#: A backup's TIFF description holds this key with the format version, and the options that define its extent.
_VERSION_KEY, _FORMAT_VERSION = "cpn_painted", 1
_EXTENT_OPTIONS = {"level", "region", "z", "t", "stack"}


def _sanitize_name(name: str) -> str:
    """Convert a layer name to a file name component that is valid on any system."""
    return truncate_name(re.sub(r"[^\w-]+", "-", name).strip("-") or "layer", 64)


def _create_unique_file(directory: Path, name: str) -> Path:
    """Create an empty file with a timestamp in its name, so that no other viewer uses that name."""
    make_directory(directory)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for index in count(1):
        path = directory / f"{stem}{f'-{index}' if index > 1 else ''}_label.tif"
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            continue
    return path


def _write_labels(path: Path, labels: np.ndarray, metadata: dict[str, Any] | None = None) -> None:
    """Write `labels` on the calling thread only, since no thread can start during interpreter shutdown."""
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            labels,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            maxworkers=1,
            metadata=metadata or {},
        )


def _build_backup_metadata(layer: Labels) -> dict[str, Any]:
    """Return the metadata that identifies the image on which `layer` was painted."""
    if (extent := layer_extents.get(layer)) is None:
        return {}
    return {
        _VERSION_KEY: _FORMAT_VERSION,
        "image": extent.image.name,
        "options": extent.options.model_dump(include=_EXTENT_OPTIONS),
    }


def read_backup(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the labels of a backup, and metadata with the name of its `image` and its extent `options`, if known."""
    with translate_read_errors(path), tifffile.TiffFile(path) as file:
        check_segments(file.series[0])
        labels, metadata = file.asarray(), (file.shaped_metadata or [{}])[0]
    if labels.dtype.kind not in "iu":
        raise InputError(f"{path}: contains no labels. Choose a file in the project's painted/ directory.")
    if metadata.get(_VERSION_KEY, 0) > _FORMAT_VERSION:
        raise InputError(f"{path}: was written by a newer cpn. Update cpn, or use File > Open.")
    return labels, metadata if _VERSION_KEY in metadata else {}


def _write_image(path: Path, pixels: np.ndarray, image: Image, channels: list[int]) -> None:
    """Write H x W x C `pixels`, which are these channels of `image`, as an OME-TIFF."""
    metadata: dict[str, Any] = {}
    if image.pixel_size is not None:
        metadata |= {"PhysicalSizeY": image.pixel_size[0], "PhysicalSizeX": image.pixel_size[1]}
    if image.is_rgb and channels == [0, 1, 2]:
        tifffile.imwrite(path, pixels, photometric="rgb", ome=True, metadata=metadata | {"axes": "YXS"})
        return
    if image.channel_names:
        metadata["Channel"] = {"Name": [image.channel_names[channel] for channel in channels]}
    planes = np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(path, planes, photometric="minisblack", ome=True, metadata=metadata | {"axes": "CYX"})


def _split_disconnected_labels(labels: np.ndarray) -> np.ndarray:
    """Assign a separate id to each connected component. The brush keeps its label between cells, which training would
    treat as one object.
    """
    components = wrap_label_array(labels, split=True).read()[..., 0]
    extra_count = len(np.unique(components[components > 0])) - len(np.unique(labels[labels > 0]))
    if not extra_count:
        return labels
    log.warning(
        "%d regions share their label with another that they do not touch. Each counts as an object.", extra_count
    )
    return components


@dataclass(frozen=True)
class Project:
    directory: Path

    @classmethod
    def create_default(cls) -> "Project":
        return cls(Path.home() / "cpn-project")

    @property
    def examples_directory(self) -> Path:
        """The data directory for `cpn train -i`."""
        return self.directory / "examples"

    @property
    def models_directory(self) -> Path:
        return self.directory / "models"

    @property
    def backup_directory(self) -> Path:
        return self.directory / "painted"

    def count_examples(self) -> int:
        image_directory = self.examples_directory / "images"
        if not (os.access(image_directory, os.R_OK) and image_directory.is_dir()):
            return 0
        return sum(name[0] != "." for name in os.listdir(image_directory))

    def save_example(self, name: str, image: Image, channels: list[int], window: Window, labels: np.ndarray) -> str:
        """Add `window` of a plane, with the model's input `channels`, to the examples. Return a message for the user.

        Identical pixels are one example, regardless of `name`. Its previous labels are copied to `backup_directory`.
        """
        pixels = np.ascontiguousarray(image.read(window)[..., channels])
        labels = _split_disconnected_labels(labels).astype(np.int32)
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:10]
        image_directory, label_directory = self.examples_directory / "images", self.examples_directory / "labels"
        make_directory(image_directory)
        make_directory(label_directory)
        image_file = next(
            image_directory.glob(f"*-{digest}.tif"), image_directory / f"{_sanitize_name(name)}-{digest}.tif"
        )
        label_file = label_directory / f"{image_file.stem}_label.tif"
        object_count, backup_message = len(np.unique(labels[labels > 0])), ""
        if label_file.exists():
            backup_path = _create_unique_file(self.backup_directory, image_file.stem)
            shutil.copyfile(label_file, backup_path)
            backup_message = f" Its earlier labels are in {backup_path}."
        if image_file.exists():
            _write_labels(label_file, labels)
        else:
            with write_atomically(image_file) as temporary_path:
                _write_image(temporary_path, pixels, image, channels)
                _write_labels(label_file, labels)
        return f"Kept {image_file} with {object_count} objects.{backup_message}"


@dataclass
class _LayerBackup:
    """The backup file of a painted layer. Only the saving thread modifies it."""

    path: Path | None = None
    checksum: str | None = None

    def write(self, directory: Path, name: str, labels: np.ndarray, metadata: dict[str, Any]) -> None:
        if self.path is not None and self.path.parent == directory and self.path.exists():
            _write_labels(self.path, labels, metadata)
            return
        path = _create_unique_file(directory, _sanitize_name(name))
        try:
            _write_labels(path, labels, metadata)
        except OSError:
            path.unlink()
            raise
        self.path = path


class Autosave:
    """Backs up each painted Labels layer of a viewer, even after the plugin's panel has closed.

    A layer is saved soon after each stroke, when it is removed, and when the program ends.
    """

    _instances: ClassVar["WeakKeyDictionary[Any, Autosave]"] = WeakKeyDictionary()

    def __init__(self, viewer: ViewerModel) -> None:
        self.project = Project.create_default()
        #: The layers with strokes since they were last kept as an example.
        self.modified_layers: WeakSet[Labels] = WeakSet()
        self._watched: WeakSet[Labels] = WeakSet()
        self._backups: dict[Labels, _LayerBackup] = {}
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []
        self._is_save_scheduled = False
        viewer.layers.events.inserted.connect(self._on_inserted)
        viewer.layers.events.removed.connect(self._on_removed)
        for layer in viewer.layers:
            self._watch_layer(layer)
        QCoreApplication.instance().aboutToQuit.connect(self.save_now)
        atexit.register(self.save_now)

    @classmethod
    def get_instance(cls, viewer: ViewerModel) -> "Autosave":
        if viewer not in cls._instances:
            cls._instances[viewer] = cls(viewer)
        return cls._instances[viewer]

    def is_painted(self, layer: Any) -> bool:
        return layer in self._backups

    def _watch_layer(self, layer: Any) -> None:
        if isinstance(layer, Labels) and layer not in self._watched:
            self._watched.add(layer)
            layer.events.paint.connect(self._on_paint)
            layer.events.set_data.connect(self._on_redraw)
            if getattr(layer, "_undo_history", None):  # painted before the panel was first opened
                self._record_stroke(layer)

    def _on_inserted(self, event: Any) -> None:
        self._watch_layer(event.value)

    def _on_removed(self, event: Any) -> None:
        if self.is_painted(event.value):
            self.save_now()
            del self._backups[event.value]

    def _on_paint(self, event: Any) -> None:
        self._record_stroke(event.source)

    def _record_stroke(self, layer: Labels) -> None:
        self.modified_layers.add(layer)
        # A larger Zarr is painted in its store.
        if isinstance(layer.data, np.ndarray) or layer.data.size <= MAX_IN_MEMORY_ELEMENTS:
            self._backups.setdefault(layer, _LayerBackup())
            self._schedule_save()

    def _on_redraw(self, event: Any) -> None:
        """Schedule a save on each redraw, since undo and redo emit no event."""
        if self.is_painted(event.source):
            self._schedule_save()

    def _schedule_save(self) -> None:
        if not self._is_save_scheduled:
            self._is_save_scheduled = True
            QTimer.singleShot(_SAVE_DELAY_MS, self._save_in_background)

    def _save_in_background(self) -> None:
        self._is_save_scheduled = False
        self._pending = [future for future in self._pending if not future.done()]
        self._pending += [
            self._writer.submit(self._save_layer, layer.name, layer.data, _build_backup_metadata(layer), backup)
            for layer, backup in self._backups.items()
        ]

    def save_now(self) -> None:
        wait(self._pending)
        for layer, backup in self._backups.items():
            self._save_layer(layer.name, layer.data, _build_backup_metadata(layer), backup)

    def _save_layer(self, name: str, data: Any, metadata: dict[str, Any], backup: _LayerBackup) -> None:
        labels = np.array(data)
        labels_checksum = compute_array_checksum(labels)
        directory, previous_path = self.project.backup_directory, backup.path
        if previous_path is not None and backup.checksum == labels_checksum and previous_path.exists():
            return
        try:
            backup.write(directory, name, labels, metadata)
        except (InputError, OSError) as error:
            failure = f"The painted layer {name} cannot be saved in {directory} ({summarize_error(error)})"
            try:
                backup.write(Path(tempfile.gettempdir()), name, labels, metadata)
            except (InputError, OSError):
                show_warning(f"{failure}, nor anywhere else. Choose another project directory, or save it yourself.")
                return
            if backup.path != previous_path:
                show_warning(f"{failure}, so it is in {backup.path}. Choose another project directory.")
        backup.checksum = labels_checksum
