"""Enumeration of fields of view: whole files, positions within a file, or files joined by a pattern."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpn.io import filenames
from cpn.io.filenames import JoinLayout, group_files
from cpn.io.images.planes import Planes
from cpn.io.images.raw import ImagePosition, RawArray, SliceIndex
from cpn.io.images.readers import list_positions
from cpn.ops.windows import Window
from cpn.utils.errors import InputError, format_list

#: Joined files are opened to list positions only in these formats, which have few files per plate.
_CONTAINER_SUFFIXES = (".zarr", *filenames.VENDOR_SUFFIXES)


@dataclass(frozen=True)
class FieldOfView:
    """A lightweight reference to one image, which `open_stack` opens."""

    #: The file or Zarr directory, or the first of several.
    path: str
    #: The name used for result files. It is not unique across directories.
    name: str
    #: All files that contain its pixels. Joined files are ordered by time, Z and channel.
    files: tuple[str, ...]
    #: The index of the image in a multi-image file.
    series: int | None = None
    #: (column, value) pairs for tables.
    columns: tuple[tuple[str, str], ...] = ()
    join: JoinLayout | None = None

    @classmethod
    def from_path(cls, path: str | Path) -> "FieldOfView":
        """Create the field for a whole file, or for a Zarr group: plate.zarr/A/1/0 is named plate_A_1_0."""
        path = str(path)
        end = path.lower().rfind(".zarr" + os.sep)
        if end < 0:
            return cls(path, filenames.get_stem(path), (path,))
        group_parts = Path(path[end:]).parts[1:]
        return cls(path, "_".join([filenames.get_stem(path[: end + len(".zarr")]), *group_parts]), (path,))

    @property
    def key(self) -> str:
        """A unique identifier of this field."""
        return self.path if self.series is None else f"{self.path}#{self.series}"


class FieldList(NamedTuple):
    fields: list[FieldOfView]
    #: An error message for each field with a missing or duplicate file, keyed by one of its files.
    failed: dict[str, str]
    warnings: list[str]


def _make_position_field(field: FieldOfView, position: ImagePosition, is_only_position: bool) -> FieldOfView:
    """Return the field for one `position` of a file. `is_only_position` means that the file has no other."""
    files = position.files if position.files and field.join is None else field.files
    position_index = position.series if position.global_index is None else position.global_index
    if position.group_path and field.join is None:
        group_path = os.path.join(field.path, position.group_path)
        name = f"{field.name}_{position.group_path.replace('/', '_')}"
        return FieldOfView(group_path, name, (group_path,), columns=_merge_columns(field.columns, position.columns))
    columns = (
        field.columns
        if is_only_position and position.global_index is None
        else _merge_columns(field.columns, [("position", str(position_index))])
    )
    columns = _merge_columns(columns, position.columns)
    if is_only_position:
        return replace(field, files=files, columns=columns)
    return replace(
        field, name=f"{field.name}_p{position_index:03}", files=files, series=position.series, columns=columns
    )


def _merge_columns(
    columns: Sequence[tuple[str, str]], additional: Sequence[tuple[str, str]]
) -> tuple[tuple[str, str], ...]:
    """Return `columns`, followed by the entries of `additional` with a new column name."""
    return (*columns, *(pair for pair in additional if pair[0] not in dict(columns)))


def _list_field_positions(field: FieldOfView) -> list[ImagePosition]:
    path = field.path.lower()
    is_single_file = field.join is None and path.endswith(filenames.TIFF_SUFFIXES + filenames.H5_SUFFIXES)
    if not (is_single_file or path.endswith(_CONTAINER_SUFFIXES) or ".zarr" + os.sep in path):
        return [ImagePosition(0)]
    try:
        return list_positions(Path(field.path)) or [ImagePosition(0)]
    except InputError:  # reported when the field is opened
        return [ImagePosition(0)]


def add_linked_files(files: Sequence[str]) -> tuple[str, ...]:
    """Return `files`, followed by the other files that contain their pixels (multi-file OME-TIFF, virtual H5)."""
    linked = {
        other
        for file in files
        for position in _list_field_positions(FieldOfView.from_path(file))
        for other in position.files
    }
    real_paths = {os.path.realpath(file) for file in files} if linked else set()
    return *files, *sorted(other for other in linked if os.path.realpath(other) not in real_paths)


def _remove_linked_fields(fields: list[FieldOfView], warnings: list[str]) -> list[FieldOfView]:
    """Keep one of the `fields` that consist of the same files through links, preferring one without symbolic links."""
    fields_by_identity = defaultdict(list)
    for field in fields:
        fields_by_identity[tuple(map(filenames.get_file_identity, field.files))].append(field)
    originals: dict[FieldOfView, FieldOfView] = {}
    for duplicates in fields_by_identity.values():
        if len(duplicates) > 1:
            original = min(duplicates, key=lambda field: any(map(os.path.islink, field.files)))
            originals |= {field: original for field in duplicates if field != original}
    if originals:
        links = [f"{field.path} is {original.path}" for field, original in originals.items()]
        warnings.append(f"Links to an image that is already an input are skipped:{format_list(links)}")
    return [field for field in fields if field not in originals]


def list_fields(files: Sequence[str], pattern: str | None = None, series: int | None = None) -> FieldList:
    """List the fields of view in `files`.

    An image that is listed under several paths counts once. With `series`, each file is one field.
    Files that a pattern joins are not opened, unless they are containers.
    """
    field_list = FieldList([], {}, [])
    if pattern is None:
        file_fields = [FieldOfView.from_path(file) for file in files]
    else:
        groups = group_files(files, pattern, field_list.failed, field_list.warnings)
        file_fields = [
            FieldOfView(g.files[0], g.name, g.files, None, g.columns, g.join)
            if g.join
            else replace(FieldOfView.from_path(g.files[0]), columns=g.columns)
            for g in groups
        ]
    file_fields = _remove_linked_fields(file_fields, field_list.warnings)
    if series is not None:
        return field_list._replace(fields=file_fields)
    seen = set()
    for field in file_fields:
        positions = _list_field_positions(field)
        for position in positions:
            if position.files:  # a multi-file image is listed once, for its first file
                identity = position.files, position.series if position.global_index is None else position.global_index
                if identity in seen:
                    continue
                seen.add(identity)
            field_list.fields.append(
                field if positions == [ImagePosition(0)] else _make_position_field(field, position, len(positions) == 1)
            )
    return field_list


def _describe_size(planes: Planes) -> str:
    return f"{planes.frames} x {planes.depth} planes of {planes.size[0]} x {planes.size[1]} pixels"


def _check_compatible(file: Planes, first: Planes, same_channel: bool) -> None:
    actual, expected = _describe_size(file), _describe_size(first)
    if same_channel:
        actual, expected = (f"{_describe_size(p)} in {p.channel_count} channels of {p.dtype}" for p in (file, first))
    if actual != expected:
        raise InputError(
            f"{file.path}: has {actual}, but --pattern joins it with {first.path}, which has {expected}. Export them "
            "in the same shape and type, or change the pattern."
        )


@dataclass(frozen=True)
class _JoinedFiles:
    #: T x Z x C paths.
    paths: np.ndarray
    open_file: Callable[[Path], Planes]
    #: The first file of each channel, and its number of channels excluding alpha.
    first_files: list[Planes]
    channel_counts: list[int]

    def _read_plane(self, read_block: Callable[..., np.ndarray], t: int, z: int, window: Window) -> np.ndarray:
        t_file, t_local = divmod(t, self.first_files[0].frames)
        z_file, z_local = divmod(z, self.first_files[0].depth)
        parts = []
        for path, first, count in zip(self.paths[t_file, z_file], self.first_files, self.channel_counts, strict=True):
            file = first if Path(path) == first.path else self.open_file(Path(path))
            _check_compatible(file, first, same_channel=True)
            block = read_block(file, slice(t_local, t_local + 1), slice(z_local, z_local + 1), window)
            parts.append(block[0, 0, ..., :count])
        return np.concatenate(parts, axis=2)

    @property
    def shape(self) -> tuple[int, ...]:
        first, (frames, depth, _) = self.first_files[0], self.paths.shape
        return frames * first.frames, depth * first.depth, *first.size, sum(self.channel_counts)

    def get_acquired_mask(self) -> np.ndarray:
        """Return the T x Z x C mask of existing planes. This opens every file."""

        def get_file_mask(path: str, count: int) -> np.ndarray:
            return self.open_file(Path(path)).get_acquired_mask()[..., :count]

        return np.block(
            [[list(map(get_file_mask, paths, self.channel_counts)) for paths in frame] for frame in self.paths]
        )

    def read(self, read_block: Callable[..., np.ndarray], index: SliceIndex) -> np.ndarray:
        """Read `index` by calling `read_block`, which is a method of `Planes`, on each file."""
        times, depths, rows, columns, _ = (range(n)[part] for n, part in zip(self.shape, index, strict=True))
        window = Window(rows.start, columns.start, rows.stop, columns.stop)
        planes = np.stack([self._read_plane(read_block, t, z, window) for t, z in itertools.product(times, depths)])
        return planes.reshape(len(times), len(depths), *planes.shape[1:])[..., index[4]]


def join_files(field: FieldOfView, open_file: Callable[[Path], Planes]) -> Planes:
    """Join the files of `field` into one stack. Each file may be a stack along the axes that are not joined."""
    join = field.join
    assert join is not None
    paths = np.array(field.files, object).reshape(join.shape)
    first = open_file(Path(field.path))
    if first.frames * first.depth * first.channel_count > 1 and len(field.files) > 1:
        linked_files = {file for position in list_positions(first.path) for file in position.files}
        # A multi-file OME-TIFF, which already links these files.
        if linked_files >= set(map(os.path.realpath, field.files)):
            return first
    first_files = [first, *(open_file(Path(path)) for path in paths[0, 0, 1:])]
    for axis, length in (("T", first.frames), ("Z", first.depth)):
        if axis in join.axes and length > 1:
            raise InputError(
                f"{first.path}: has {length} planes along {axis} itself, so --pattern cannot join files along {axis}. "
                'Rename that group, or set "axes" if the planes are something else.'
            )
    for other in first_files:
        _check_compatible(other, first, same_channel=False)
    files = _JoinedFiles(
        paths, open_file, first_files, [planes.channel_count - planes.has_alpha for planes in first_files]
    )
    names = first.raw.channel_names
    if join.channel_names:
        names = tuple(
            name if count == 1 else f"{name}_{index}"
            for name, count in zip(join.channel_names, files.channel_counts, strict=True)
            for index in range(count)
        )
    # A single-plane file often has a placeholder Z step or interval of 1, which does not apply between files.
    calibration = first.raw.calibration
    calibration = replace(
        calibration,
        z_step=None if "Z" in join.axes and calibration.z_step == 1 else calibration.z_step,
        frame_interval=None if "T" in join.axes and calibration.frame_interval == 1 else calibration.frame_interval,
    )
    # The files of later planes are not opened here, so any of them may have gaps.
    can_have_gaps = paths[..., 0].size > 1 or any(planes.raw.read_missing for planes in first_files)
    raw = RawArray(
        files.shape,
        np.result_type(*(planes.dtype for planes in first_files)),
        partial(files.read, Planes.read_block),
        "TZYXC",
        supports_windows=all(planes.raw.supports_windows for planes in first_files),
        is_colour=first.raw.is_colour and not join.channel_names,
        calibration=calibration,
        channel_names=names,
        full_size=first.raw.full_size,
        orientation=first.raw.orientation,
        warnings=first.raw.warnings,
        acquired=files.get_acquired_mask() if any(planes.raw.acquired is not None for planes in first_files) else None,
        read_missing=partial(files.read, Planes.read_missing_block) if can_have_gaps else None,
    )
    return Planes(first.path, raw, "TZYXC")
