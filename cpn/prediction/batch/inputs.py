"""The inputs of a batch job: their previous results, their output names, and their masks, parents or labels."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from cpn.io import filenames, pairing
from cpn.io.annotations.contour_labels import read_contour_file
from cpn.io.filenames import compile_pattern
from cpn.io.images.fields import FieldOfView
from cpn.io.manifest import OutputRecord, compute_source_checksum
from cpn.io.output_directory import OutputDirectory
from cpn.measurement.options import Options
from cpn.measurement.writers import SUFFIXES
from cpn.utils.errors import InputError
from cpn.utils.files import check_path, truncate_name

#: Rejected before any work is done. The columns that depend on the image or the options are checked in each table.
_RESERVED_COLUMNS = re.compile(
    r"image|source|warnings|orientation|background_distance|"
    r"scale|coverage|id|score|uncertainty|touches(_z)?_edge|solidity|eccentricity|track|parent(_id)?"
    r"|class(_name)?|count|t_s|z_(um|min|max)|(x|y|area|volume|perimeter|major_axis|minor_axis)(_um\d?)?"
    r"|(mean|sum|median|std|max|background|ring|count|extent)_.+"
)


def get_series_index(record: OutputRecord) -> int | None:
    """Return the series index of a record's image within its file, or None for a whole file."""
    match = re.search(r"#([0-9]{1,9})$", str(record.notes.get("key", "")))
    return int(match[1]) if match else None


class PreviousResults:
    """Matches the images of a job to existing records by path, and by content if they were moved or renamed."""

    def __init__(
        self, directory: Path, records: dict[str, OutputRecord], fields: Sequence[FieldOfView], series: int | None
    ) -> None:
        """Index `records` by path and content. `series` is the job's `series` option."""
        self._records, self._fields, self._checksum = records, fields, cache(compute_source_checksum)
        resolve_directory = cache(os.path.realpath)

        def resolve_path(path: str) -> tuple[str, str]:
            return resolve_directory(os.path.dirname(path)), os.path.basename(path)

        by_path, by_identity, by_content = defaultdict(list), defaultdict(list), defaultdict(list)
        #: Names of the records whose image is no longer at its recorded path.
        self._moved_names = set()
        for name in sorted(records, key=lambda name: not records[name].get_current_files()):
            source_paths = records[name].get_source_candidates(directory)
            for source_path in source_paths:
                by_path[resolve_path(source_path)].append(name)
                by_identity[filenames.get_file_identity(source_path)].append(name)
            if records[name].checksum and not any(map(records[name].matches_source, source_paths)):
                by_content[records[name].checksum].append(name)
                self._moved_names.add(name)

        def filter_by_series(field: FieldOfView, names: Iterable[str]) -> list[str]:
            series_index = series if field.series is None else field.series
            return [
                name
                for name in names
                if series_index is None or get_series_index(records[name]) in (None, series_index)
            ]

        def find_by_path(field: FieldOfView) -> list[str]:
            # Joined images may share a linked file, such as a placeholder for an empty channel.
            if field.join:
                return [name for file in field.files for name in by_path.get(resolve_path(file), ())]
            return by_identity.get(filenames.get_file_identity(field.files[0]), [])

        #: Per field, the names of the matching records: first by path, then by content.
        self._matches = [
            [filter_by_series(field, find_by_path(field)) for field in fields],
            [filter_by_series(f, by_content.get(self._checksum(f.files[0]), ()) if by_content else ()) for f in fields],
        ]

    def get_output_names(self) -> list[str | None]:
        """Return the existing output name of each field, or None if it has none. A renamed file gets a new name."""
        existing_names: list[str | None] = [None] * len(self._fields)
        used_names = set()
        for matches in self._matches:
            for index, field in enumerate(self._fields):
                for name in matches[index]:
                    record = self._records[name]
                    previous_identity = (
                        record.notes.get("name", filenames.get_stem(record.sources[0])),
                        get_series_index(record),
                    )
                    if (
                        existing_names[index] is None
                        and name not in used_names
                        and previous_identity == (field.name, field.series)
                    ):
                        existing_names[index] = name
                        used_names.add(name)
        return existing_names

    def find_superseded(self, names: Sequence[str]) -> dict[str, OutputRecord]:
        """Return the records that would duplicate an image once the fields are written as `names`, marked as
        superseded.
        """
        duplicates = {name for matches in self._matches for field_matches in matches for name in field_matches}
        for name, field in zip(names, self._fields, strict=True):
            if name not in self._moved_names or self._checksum(field.files[0]) == self._records[name].checksum:
                duplicates.discard(name)
        return {
            name: self._records[name].mark_superseded()
            for name in duplicates
            if self._records[name].get_current_files()
        }


def assign_output_names(fields: Sequence[FieldOfView], existing_names: Sequence[str | None] = ()) -> list[str]:
    """Return the output name of each field: its entry in `existing_names`, or else the field's name.

    On a collision, a new name is extended by its file extension, then by its directories, then by a hash.
    """
    common_directory = os.path.commonpath({os.path.dirname(field.path) for field in fields} or {os.sep})

    def append_extension(field: FieldOfView) -> str:
        return field.name + os.path.basename(field.path).removeprefix(filenames.get_stem(field.path))

    def prepend_directories(field: FieldOfView) -> str:
        path = os.path.join(os.path.dirname(field.path), append_extension(field))
        return path.removeprefix(common_directory).lstrip(os.sep).replace(os.sep, "_")

    def append_hash(field: FieldOfView) -> str:
        return f"{field.name}-{hashlib.sha256(os.fsencode(field.key)).hexdigest()[:8]}"

    existing_names = existing_names or [None] * len(fields)
    names = [name or field.name for field, name in zip(fields, existing_names, strict=True)]
    strategies: list[Callable[[FieldOfView], str]] = [append_extension, prepend_directories, append_hash]
    for disambiguate in strategies:
        folded = list(map(filenames.normalize_name, names))
        counts = Counter(folded)
        if len(counts) == len(names):
            break
        for index, field in enumerate(fields):
            if counts[folded[index]] > 1 and existing_names[index] is None:
                names[index] = disambiguate(field)
    return list(map(truncate_name, names))


def find_companion_files(
    option: str, location: str | None, paths: dict[str, str]
) -> tuple[dict[str, Path], dict[str, str]]:
    """Find the file of `option` ("mask" or "parents") for each name in `paths`, which maps names to image paths.

    `location` is one file for all images, or a directory. In a directory, a mask may also be named after the image
    file. Return the files, and an error message for each name without one.
    """
    if location is None:
        return {}, {}
    if not os.path.exists(location):
        check_path(location)
        raise InputError(f"--{option} {location}: does not exist. Pass a file, or a directory with one file per image.")
    files = pairing.find_annotation_files(paths, location)
    conflicts = {}
    if option == "parents" and filenames.is_plain_directory(Path(location)):
        for name, (file, *others) in _find_label_files(location, paths).items():
            files[name] = str(file)
            if others:
                conflicts[name] = f"{paths[name]}: both {files.pop(name)} and {others[0]} were changed. Remove one."
    if option == "mask" and (stems := {n: filenames.get_stem(path) for n, path in paths.items() if n not in files}):
        by_stem = pairing.find_annotation_files(set(stems.values()), location)
        files |= {name: by_stem[stem] for name, stem in stems.items() if stem in by_stem}

    def format_missing_message(name: str) -> str:
        if seg_file := pairing.find_seg_file(location, name):
            return f"{paths[name]}: --{option} cannot use {seg_file}. {pairing.SEG_ADVICE}"
        if option == "mask":
            return f"{paths[name]}: {location} contains no mask of that name. Add {name}.png or {name}_mask.png."
        return (
            f"{paths[name]}: {location} contains no {name}{SUFFIXES['tiff']}. Predict the parents with --format tiff "
            "and under the same names; --pattern gives the channels of a field one name."
        )

    return {name: Path(file) for name, file in files.items()}, {
        n: conflicts.get(n) or format_missing_message(n) for n in paths if n not in files
    }


def validate_pattern_groups(pattern: str | None) -> None:
    """Reject a `pattern` with a group that is named like a built-in column."""
    conflicts = (
        [] if pattern is None else list(filter(_RESERVED_COLUMNS.fullmatch, compile_pattern(pattern).groupindex))
    )
    if conflicts:
        raise InputError(f'--pattern: the column "{conflicts[0]}" is reserved. Rename the group.')


def _find_edited_labels(directory: OutputDirectory, name: str, record: OutputRecord | None) -> list[Path]:
    """Return the label images of a previous job that were modified since it wrote them."""
    files = (name + SUFFIXES[output_format] for output_format in ("tiff", "zarr", "h5"))
    written = (file for file in files if record and file in record.files and (directory.path / file).exists())
    return [directory.path / file for file in written if record and not directory.is_unmodified(record, file)]


def _find_label_files(location: str, names: Collection[str]) -> dict[str, list[Path]]:
    """Return the label files for each of `names` that has any at `location`. More than one is an error.

    An output directory contains the same objects in several formats. The file that the user edited takes
    precedence.
    """
    directory, files = OutputDirectory(Path(location).absolute(), "predict"), {}
    contour_files = replace(pairing.list_labels(directory.path), labels={}).match_images(names)
    for name, file in pairing.find_annotation_files(names, location).items():
        record = directory.load_record(name)
        corrected = _find_edited_labels(directory, name, record)
        # Other programs also save contours next to their label image, but less accurately.
        if name in contour_files and (record or file.endswith(SUFFIXES["tiff"])):
            contour_file = Path(contour_files[name])
            if (
                not (record and directory.is_unmodified(record, contour_file.name))
                and not read_contour_file(contour_file).is_uncorrected
            ):
                corrected.append(contour_file)
        files[name] = corrected or [Path(file)]
    return files


def _group_files_by_plane(field: FieldOfView) -> list[tuple[str, ...]]:
    """Return the channel files of each frame and plane that is stored in separate files."""
    if field.join is None:
        return [(field.path,)]
    channel_count = field.join.shape[2]
    return [field.files[start : start + channel_count] for start in range(0, len(field.files), channel_count)]


@dataclass(frozen=True)
class ExistingLabels:
    #: A directory, or the label file of a single image.
    path: str
    options: Options

    def _resolve_field_labels(
        self, field: FieldOfView, name: str, files_by_name: dict[str, list[Path]]
    ) -> tuple[Path, ...]:
        """Return the label files of an image: one file, or one for each frame and plane that a pattern joins."""
        parts = (
            [[name]]
            if name in files_by_name
            else [list(map(filenames.get_stem, part)) for part in _group_files_by_plane(field)]
        )
        files = []
        for stems in parts:
            labelled = [files_by_name[stem] for stem in stems if stem in files_by_name]
            if len(labelled) > 1:
                raise InputError(f"{labelled[0][0]} and {labelled[1][0]} are both labels of its channels. Remove one.")
            if labelled and len(labelled[0]) > 1:
                raise InputError(f"both {labelled[0][0]} and {labelled[0][1]} were changed. Remove one.")
            files.append(labelled[0][0] if labelled else None)
        present = tuple(filter(None, files))
        selects_plane = isinstance(self.options.t, int) or isinstance(self.options.z, int)
        if len(present) == len(files) or (present == (files[0],) and not selects_plane):
            return present
        missing_name = parts[files.index(None)][0] if len(parts) > 1 else name
        for stem in (missing_name, filenames.get_stem(field.path)):
            if seg_file := pairing.find_seg_file(self.path, stem):
                raise InputError(f"its only labels are {seg_file}. {pairing.SEG_ADVICE}")
        raise InputError(
            f"{self.path} contains no labels of that name, such as {missing_name}_label.tif or {missing_name}_rois.zip."
        )

    def find_files(self, fields: dict[str, FieldOfView]) -> tuple[dict[str, tuple[Path, ...]], dict[str, str]]:
        """Return the label files by image name, and an error message for each image without unique labels."""
        if not os.path.exists(self.path):
            check_path(self.path)
            raise InputError(
                f"--labels {self.path}: does not exist. Pass a file, or a directory with one file per image."
            )
        if not filenames.is_plain_directory(Path(self.path)):
            if len(fields) > 1:
                raise InputError(
                    f"--labels {self.path}: is one file, but there are {len(fields)} images. Pass a directory "
                    "with one file per image."
                )
            return dict.fromkeys(fields, (Path(self.path).absolute(),)), {}
        files_by_name, files, errors = _find_label_files(self.path, fields), {}, {}
        unmatched_files = (
            file
            for name, field in fields.items()
            if name not in files_by_name
            for part in _group_files_by_plane(field)
            for file in part
        )
        if stems := set(map(filenames.get_stem, unmatched_files)):
            files_by_name = _find_label_files(self.path, stems) | files_by_name
        for name, field in fields.items():
            try:
                files[name] = self._resolve_field_labels(field, name, files_by_name)
            except InputError as error:
                errors[name] = f"{field.path}: {error}"
        use_counts = Counter(label_files[0] for label_files in files.values())
        for name, label_files in files.items():
            if use_counts[label_files[0]] > 1:
                errors[name] = (
                    f"{fields[name].path}: {label_files[0]} matches {use_counts[label_files[0]]} images by name. Name "
                    f"this image's labels {name}_label.tif, or measure each image with a separate label directory."
                )
        return files, errors
