"""File formats by name, listing of directories and globs, and grouping of files into images by a regular expression."""

import glob
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpn.utils.errors import InputError, format_list
from cpn.utils.files import check_path

H5_SUFFIXES = (".h5", ".hdf5")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
VENDOR_SUFFIXES = (".czi", ".nd2", ".lif")
#: Unsupported vendor formats. They are listed as images, so that each is rejected with conversion advice.
UNSUPPORTED_SUFFIXES = (
    ".oib",
    ".oif",
    ".oir",
    ".vsi",
    ".ims",
    ".zvi",
    ".mrxs",
    ".dv",
    ".vms",
    ".vmu",
    ".isyntax",
    ".sldy",
)
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".svs", ".qptiff", ".ndpi", ".scn", ".bif", ".lsm", ".stk")
IMAGE_SUFFIXES = (
    *TIFF_SUFFIXES, ".png", ".jpg", ".jpeg", ".bmp", ".npy", ".zarr", *H5_SUFFIXES, *NIFTI_SUFFIXES, *VENDOR_SUFFIXES,
    *UNSUPPORTED_SUFFIXES,
)  # fmt: skip
ROI_SUFFIXES = (".zip", ".roi")
GEOJSON_SUFFIXES = (".geojson", ".json")
CONTOUR_SUFFIXES = ROI_SUFFIXES + GEOJSON_SUFFIXES
CONVERSION_ADVICE = (
    "Convert it to OME-TIFF, with Bio-Formats' `bfconvert IN OUT.ome.tif` or in Fiji with Plugins > Bio-Formats > "
    "Exporter."
)
#: Auxiliary files that Cellpose, Omnipose and ImageXpress write next to images: neither images nor labels.
AUXILIARY_FILE_PATTERN = re.compile(
    r"_((flows|dp|thumb[0-9a-f-]{36})\.tiff?|seg\.npy|(outlines|cp_output)\.png)$", re.IGNORECASE
)
#: The nuclei of the cells in NAME_label.tiff are in NAME_nuclei_label.tiff.
NUCLEI_SUFFIX = "_nuclei_label.tiff"
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")

#: The regex groups along which files are joined, with their axes, in the order in which files are listed.
AXIS_GROUPS = {"t": "T", "z": "Z", "channel": "C"}
#: ImageXpress appends a unique id to each file name.
_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
#: The prefix before the text of an axis group, such as `_z` in `well_z03`.
_AXIS_PREFIX = re.compile(r"([_\-. ]|^)(ch|[cwzt])?$", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")
#: The maximum number of missing files in a message.
_MAX_LISTED_FILES = 20

#: The text of an axis group. Numeric `t` and `z` values are parsed, so that 7 and 07 are the same plane.
AxisValue = str | float


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode normalisation."""
    return unicodedata.normalize("NFC", name).casefold()


def get_stem(path: str | Path) -> str:
    """Return the file name without its extension (`.ome.tif` and `.nii.gz` count as one). Inner dots are kept."""
    name = os.path.basename(path).rpartition(".")[0] or os.path.basename(path)
    return name[:-4] if name.lower().endswith((".ome", ".nii")) else name


def get_file_identity(path: str) -> tuple[int, int] | str:
    """Return a key that is equal for all symbolic and hard links to one file or directory."""
    with suppress(OSError):
        if (info := os.stat(path)).st_ino:  # 0 on file systems without inode numbers
            return info.st_dev, info.st_ino
    return os.path.realpath(path)


def is_h5(path: str | Path) -> bool:
    return str(path).lower().endswith(H5_SUFFIXES)


def is_contour_file(path: str | Path) -> bool:
    return str(path).lower().endswith(CONTOUR_SUFFIXES)


def is_zarr(path: Path) -> bool:
    """Return whether a directory is a Zarr store or a group inside one, regardless of its name."""
    return path.suffix.lower() == ".zarr" or any((path / name).is_file() for name in _ZARR_METADATA_FILES)


def is_plain_directory(path: Path) -> bool:
    """Return whether `path` is a directory other than a Zarr store, which is treated as one file."""
    return os.path.isdir(path) and not is_zarr(path)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


class DirectoryListing:
    """The entries of one directory. Paths are plain strings, which is much faster for 100,000 files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            with os.scandir(path) as entries:
                listed = sorted((entry.name, entry.is_dir()) for entry in entries if _is_visible(entry.name))
        except OSError as error:
            raise InputError(f"{path}: cannot list this directory ({error.strerror}). Check the path.") from None
        self.subdirectories = [name for name, is_dir in listed if is_dir and not name.lower().endswith(".zarr")]
        #: The names of all visible files. A Zarr store counts as a file.
        self.file_names = [name for name, is_dir in listed if not is_dir or name.lower().endswith(".zarr")]

    def list_files(self, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
        prefix = os.path.join(self.path, "")
        return [
            prefix + name
            for name in self.file_names
            if name.lower().endswith(suffixes) and not AUXILIARY_FILE_PATTERN.search(name)
        ]

    def find_subdirectory(self, *names: str) -> "DirectoryListing | None":
        """Return the listing of the subdirectory that has one of `names`, ignoring case."""
        matches = [name for name in self.subdirectories if name.lower() in names]
        if len(matches) > 1:
            raise InputError(
                f"{self.path}: the directories {' and '.join(matches)} have the same role. Keep one of them."
            )
        return DirectoryListing(self.path / matches[0]) if matches else None


def expand_path(pattern: str | Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Return the files that a path or glob refers to. An existing path is never interpreted as a glob."""
    path = Path(os.path.expanduser(pattern))
    if is_plain_directory(path):
        return DirectoryListing(path).list_files(suffixes)
    if os.path.exists(path):
        return [str(path)]
    matches = [name for name in expand_glob(path) if not AUXILIARY_FILE_PATTERN.search(name)]
    files = [n for n in matches if n.lower().endswith(suffixes) or (".zarr" in suffixes and _is_zarr_image(n))]
    if not files:
        check_path(path)
    zarr_stores = {name for name in files if name.lower().endswith(".zarr") or not name.lower().endswith(suffixes)}
    return [name for name in files if not _is_inside(name, zarr_stores)]


def expand_glob(pattern: Path) -> list[str]:
    return sorted(name for name in glob.glob(str(pattern), recursive=True) if _is_visible(os.path.basename(name)))


def _is_zarr_image(name: str) -> bool:
    """Return whether `name` is an image group inside a Zarr store, such as plate.zarr/A/1/0."""
    return f".zarr{os.sep}" in name.lower() and os.path.isdir(name) and is_zarr(Path(name))


def _is_inside(name: str, directories: set[str]) -> bool:
    return bool(directories) and any(str(parent) in directories for parent in Path(name).parents)


class JoinLayout(NamedTuple):
    """The arrangement of a field's files in one image."""

    #: The axes along which files are joined, a subset of TZC.
    axes: str
    #: The number of files along T, Z and C.
    shape: tuple[int, int, int]
    channel_names: tuple[str, ...]


class FileGroup(NamedTuple):
    """The files of one image, and the table columns extracted from their paths."""

    name: str
    files: tuple[str, ...]
    columns: tuple[tuple[str, str], ...]
    join: JoinLayout | None


class _MatchedFile(NamedTuple):
    path: str
    match: re.Match[str]
    #: The file's value for each axis group of the pattern.
    coordinates: tuple[AxisValue, ...]
    #: The parts of the path outside the axis groups.
    fragments: list[str]

    @property
    def base_path(self) -> str:
        """The path without the axis groups, which is equal for all consistently named files of an image."""
        joined = "\0".join(self.fragments)
        return _GUID.sub("", os.path.join(os.path.dirname(joined), get_stem(joined)))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    example = r"'(?P<well>[A-P]\d\d)_s(?P<site>\d+)_(?P<channel>w\d)'"
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"--pattern {pattern} is not a valid regular expression ({error}). Write one like {example}."
        ) from None
    if not compiled.groupindex:
        raise InputError(f"--pattern {pattern} has no named group. Write one like {example}.")
    return compiled


def _parse_axis_value(group: str, text: str) -> AxisValue:
    return float(text) if group != "channel" and _NUMBER.fullmatch(text) else text


def _make_sort_key(value: AxisValue) -> list[tuple[float, str]]:
    """Return a natural sort key, which orders w2 before w10."""
    if not isinstance(value, str):
        return [(value, "")]
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d{1,18})|(\D+)", value)]


def _search_path(compiled: re.Pattern[str], path: str) -> re.Match[str] | None:
    r"""Match the shortest suffix of `path` that fills all groups, so that `w\d` does not match a directory raw1."""
    if (full_match := compiled.search(path)) is None:
        return None
    unmatched_count, start = full_match.groups().count(None), len(path)
    while (start := path.rfind(os.sep, 0, start)) >= full_match.start():
        if (match := compiled.search(path, start + 1)) and match.groups().count(None) <= unmatched_count:
            return match
    return full_match


def _parse_path(path: str, match: re.Match[str], axis_groups: list[str]) -> _MatchedFile:
    edges = [0, *itertools.chain.from_iterable(sorted(map(match.span, axis_groups))), len(path)]
    fragments = [path[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return _MatchedFile(path, match, tuple(_parse_axis_value(group, match[group]) for group in axis_groups), fragments)


def _derive_image_name(file: _MatchedFile, columns: Iterable[tuple[str, str]]) -> str:
    base_path = "".join(_AXIS_PREFIX.sub("", fragment) for fragment in file.fragments[:-1]) + file.fragments[-1]
    name = _GUID.sub("", get_stem("_" + os.path.basename(base_path))).strip("_-. ")
    return (
        name
        or "_".join(value for _, value in columns if value)
        or os.path.basename(os.path.dirname(base_path))
        or "image"
    )


def _extract_numbers(values: list[AxisValue]) -> tuple[list[float], list[str]]:
    """Return the number in each value, as in day1 and day2, and the text around it; both empty if that differs."""
    if not any(isinstance(value, str) for value in values):
        return list(map(float, values)), []
    pieces = [re.split(r"(\d{1,15})", str(value)) for value in values]
    if any(len(parts) != 3 or parts[::2] != pieces[0][::2] for parts in pieces):
        return [], []
    return [float(parts[1]) for parts in pieces], pieces[0]


def _find_missing_values(group: str, values: list[AxisValue]) -> list[AxisValue]:
    """Return the first values of each gap in a sorted sequence of plane or frame indices: 1, 2, 4 lacks 3.

    Times such as 0, 30 and 120 minutes, and dates, are not treated as indices.
    """
    numbers, text = _extract_numbers(values)
    steps = np.diff(numbers)
    if group == "channel" or not len(steps) or not all(number.is_integer() for number in numbers) or not steps.all():
        return []
    step = steps.min() if group == "z" else 1
    dense = numbers[-1] - numbers[0] < 2 * len(numbers)
    if (steps % step).any() or (group == "t" and not (dense or ((steps == 1).mean() > 0.5 and numbers[-1] < 10**6))):
        return []
    missing = [
        n for a, b in itertools.pairwise(numbers) for n in range(int(a + step), int(b), int(step))[:_MAX_LISTED_FILES]
    ]
    return [f"{text[0]}{n:0{len(text[1])}}{text[2]}" if text else float(n) for n in missing]


def _check_spacing(group: str, values: list[AxisValue]) -> str | None:
    """Return a warning if the planes or time points are unevenly spaced, otherwise None."""
    numbers, _ = _extract_numbers(values)
    steps = np.diff(numbers)
    if group == "channel" or not len(steps) or steps.max() <= 1.5 * steps.min():
        return None
    before, after = numbers[steps.argmax() :][:2]
    return (
        f"--pattern: the values of {group} are unevenly spaced, with a gap from {before:.15g} to {after:.15g}. "
        "They are joined as neighbours, so check that no file is missing before you trust tracks or volumes."
    )


class _AxisGrid:
    """The values of each axis group over all files."""

    def __init__(self, axis_groups: list[str], files: list[_MatchedFile]) -> None:
        self.axis_groups = axis_groups
        self.texts = [{file.coordinates[i]: file.match[group] for file in files} for i, group in enumerate(axis_groups)]
        self.values, self.warnings = [], []
        for group, texts in zip(axis_groups, self.texts, strict=True):
            present = sorted(texts, key=_make_sort_key)
            missing = _find_missing_values(group, present)
            self.values.append(sorted(present + missing, key=_make_sort_key))
            if not missing and (warning := _check_spacing(group, present)):
                self.warnings.append(warning)
        self._indices = [{value: index for index, value in enumerate(values)} for values in self.values]

    def get_required_values(self, files: list[_MatchedFile]) -> list[list[AxisValue]]:
        """Return the axis values that an image requires: all channels, and its full range of planes and times."""
        required = []
        for i, group in enumerate(self.axis_groups):
            indices = [self._indices[i][file.coordinates[i]] for file in files]
            required.append(self.values[i] if group == "channel" else self.values[i][min(indices) : max(indices) + 1])
        return required

    def is_complete(self, files: list[_MatchedFile]) -> bool:
        """Return whether `files` could be the complete set of files of one image."""
        counts = [len({file.coordinates[i] for file in files}) for i in range(len(self.axis_groups))]
        is_unique = len(files) == len({file.coordinates for file in files})
        return is_unique and counts == [len(texts) for texts in self.texts]

    def get_expected_path(self, coordinates: tuple[AxisValue, ...], sibling: _MatchedFile) -> str:
        """Return the expected path of the missing file at `coordinates`."""
        texts = {}
        for group, value, known_texts in zip(self.axis_groups, coordinates, self.texts, strict=True):
            formatted = value if isinstance(value, str) else str(int(value)).zfill(len(sibling.match[group]))
            texts[sibling.match.span(group)] = known_texts.get(value, formatted)
        pieces = zip(sibling.fragments, [*(texts[span] for span in sorted(texts)), ""], strict=False)
        return _GUID.sub("*", "".join(itertools.chain.from_iterable(pieces)))


def _split_into_images(files: list[_MatchedFile], columns: list[str], grid: _AxisGrid) -> Iterable[list[_MatchedFile]]:
    """Group files into images.

    Without `columns`, the paths of an image differ only in the axis groups. With `columns`, an image consists of the
    files of one directory with equal column values; if two of them have the same coordinates, the group is split by
    base path.
    """
    groups = defaultdict(list)
    for file in files:
        base_path = os.path.dirname("\0".join(file.fragments)) if columns else file.base_path
        groups[base_path, *map(file.match.group, columns)].append(file)
    for group in groups.values():
        parts = defaultdict(list)
        if len({file.coordinates for file in group}) < len(group):
            for file in group:
                parts[file.base_path].append(file)
        if 2 * sum(map(grid.is_complete, parts.values())) > len(parts):
            yield from parts.values()
        else:
            yield group


def _check_completeness(name: str, files: list[_MatchedFile], grid: _AxisGrid) -> str | None:
    by_coordinates = defaultdict(list)
    for file in files:
        by_coordinates[file.coordinates].append(file.path)
    duplicates = [" and ".join(paths) for paths in by_coordinates.values() if len(paths) > 1]
    if duplicates:
        return (
            f"{files[0].path}: the image {name} has duplicate files. Keep one of each, or distinguish them with "
            f"another group in --pattern:{format_list(duplicates)}"
        )
    absent = (
        coordinates
        for coordinates in itertools.product(*grid.get_required_values(files))
        if coordinates not in by_coordinates
    )
    missing = [
        grid.get_expected_path(coordinates, files[0]) for coordinates in itertools.islice(absent, _MAX_LISTED_FILES)
    ]
    if missing:
        return (
            f"{files[0].path}: the image {name} has missing files. Add them, or change --pattern:{format_list(missing)}"
        )
    return None


def group_files(paths: Sequence[str], pattern: str, failed: dict[str, str], warnings: list[str]) -> list[FileGroup]:
    """Return the complete images. Those with a missing or duplicate file are added to `failed`."""
    compiled = compile_pattern(pattern)
    axis_groups = [group for group in AXIS_GROUPS if group in compiled.groupindex]
    columns = [group for group in compiled.groupindex if group not in AXIS_GROUPS]
    files, unmatched = [], []
    for path in paths:
        match = _search_path(compiled, path)
        if match and all(match[group] for group in axis_groups):
            files.append(_parse_path(path, match, axis_groups))
        else:
            unmatched.append(path)
    if not files:
        raise InputError(
            f"--pattern {pattern} matches none of the files. It is searched in whole paths, so a name starts after /, "
            f"not at ^:{format_list(unmatched, 5)}"
        )
    if unmatched:
        warnings.append(f"Files that --pattern does not match are skipped:{format_list(unmatched)}")

    grid, groups, truncated = _AxisGrid(axis_groups, files), [], []
    warnings += grid.warnings
    for image in _split_into_images(files, columns, grid) if axis_groups else ([file] for file in files):
        pairs = tuple((column, image[0].match[column] or "") for column in columns)
        if not axis_groups:
            groups.append(FileGroup(get_stem(image[0].path), (image[0].path,), pairs, None))
            continue
        name = _derive_image_name(image[0], pairs)
        if problem := _check_completeness(name, image, grid):
            failed[image[0].path] = problem
            continue
        values = grid.get_required_values(image)
        by_coordinates = {file.coordinates: file.path for file in image}
        if values != grid.values:
            first_missing = next(
                coordinates for coordinates in itertools.product(*grid.values) if coordinates not in by_coordinates
            )
            truncated.append(f"{name}, without {grid.get_expected_path(first_missing, image[0])}")
        values_by_group = dict(zip(axis_groups, values, strict=True))
        t, z, channels = (len(values_by_group.get(group, [0])) for group in AXIS_GROUPS)
        join = JoinLayout(
            "".join(map(AXIS_GROUPS.__getitem__, axis_groups)),
            (t, z, channels),
            tuple(map(str, values_by_group.get("channel", ()))),
        )
        ordered_files = tuple(by_coordinates[coordinates] for coordinates in itertools.product(*values))
        groups.append(FileGroup(name, ordered_files, pairs, join))
    if truncated:
        warnings.append(f"Images with fewer planes than others. Check that no file is missing:{format_list(truncated)}")
    return groups
