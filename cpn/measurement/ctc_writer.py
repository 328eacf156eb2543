"""The Cell Tracking Challenge's result format: a mask for each frame, and res_track.txt."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cpn.io.images import tiff_writer
from cpn.measurement.tracking.tracks import Tracks
from cpn.ops.windows import Window

if TYPE_CHECKING:
    from cpn.measurement.result import Result


def split_tracks_at_gaps(frames: np.ndarray, tracks: Tracks) -> tuple[np.ndarray, list[list[int]]]:
    """Return each object's label, and (label, first frame, last frame, parent label) for each label.

    The format allows no gaps, so after a missed frame a track continues under a new label whose parent is the previous
    label. The first segment of a track keeps the track's id.
    """
    labels, max_label = np.zeros(len(frames), np.int64), int(tracks.tracks.max(initial=0))
    lines: dict[int, list[int]] = {}
    current_labels = {0: 0}
    for index, (t, track, parent) in enumerate(np.stack([frames, tracks.tracks, tracks.parents], axis=1).tolist()):
        if track not in current_labels:
            current_labels[track], lines[track] = track, [t, t, current_labels[parent]]
        first_t, last_t, parent_label = lines[current_labels[track]]
        if t > last_t + 1:
            max_label += 1
            first_t, parent_label, current_labels[track] = t, current_labels[track], max_label
        labels[index], lines[current_labels[track]] = current_labels[track], [first_t, t, parent_label]
    return labels, [[label, *lines[label]] for label in sorted(lines)]


def write_ctc(directory: Path, result: "Result") -> None:
    labels, lines = split_tracks_at_gaps(result.measurements["t"], result.tracks)

    def read(t: int, _: int, z: int, window: Window) -> np.ndarray:
        return result.get_plane(t, z).read_labels(window, labels)

    directory.mkdir()
    frames, dtype = result.stack.frames, np.dtype(np.uint16 if len(lines) < 2**16 else np.uint32)
    for t in range(frames):
        path = directory / f"mask{t:0{max(3, len(str(frames - 1)))}}.tif"
        tiff_writer.write_label_stack(path, partial(read, t), (1, *result.shape[1:]), dtype, result.stack.calibration)
    (directory / "res_track.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
