"""Input file discovery for all commands, and pairing of images with label, contour and class files by name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cpn.io.filenames import (
    CONTOUR_SUFFIXES,
    IMAGE_SUFFIXES,
    NUCLEI_SUFFIX,
    DirectoryListing,
    expand_glob,
    expand_path,
    get_stem,
    is_contour_file,
    is_h5,
    is_plain_directory,
    normalize_name,
)
from cpn.io.output_directory import OutputDirectory
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import truncate_name

#: Cellpose and others remove only the last extension, so the labels of core.ome.tif are core.ome_cp_masks.tif.
_INNER_EXTENSION = r"(\.ome|\.nii)"
LABEL_TAG = re.compile(rf"{_INNER_EXTENSION}?[_\-. ](cp_masks|labels?|masks?)$")
CLASS_TAG = re.compile(rf"{_INNER_EXTENSION}?[_\-. ]class(es)?$")
IMAGE_TAG = re.compile(r"[_\-. ](img|image)$")
_CONTOUR_WORDS = "rois?|roiset|annotations?|objects|outlines|corrected|labels?|masks?"
#: Suffixes that may follow the image name in the name of a contour file. QuPath exports keep the image extension.
_CONTOUR_TAG = re.compile(rf"([_\-. ]({_CONTOUR_WORDS})|\.(ome|nii|tiff?|png|jpe?g|svs|ndpi|scn|czi|nd2|qptiff))$")
#: Contour file names that do not identify an image, such as the ImageJ defaults.
_GENERIC_NAME = re.compile(rf"{_CONTOUR_WORDS}|([0-9]{{4,5}}-){{1,2}}[0-9]{{4,5}}")
#: Suffixes that may follow the image name in the name of a prediction file.
_RESULT_TAG = re.compile(rf"({IMAGE_TAG.pattern[:-1]})?({LABEL_TAG.pattern[:-1]}|_contours)?$")
#: cpn predict can write the same objects in several formats. The first label format that exists for an image is read.
_LABEL_RESULT_SUFFIXES = ("_label.tiff", "_label.ome.zarr", "_contours.h5")
_CONTOUR_RESULT_SUFFIXES = (".geojson", "_rois.zip")
_TABLE_SUFFIXES = (".csv", ".json")
#: Metadata files that cpn and file managers store next to the data.
_IGNORED_FILES = ("class_names.json", "provenance.json", "thumbs.db", "desktop.ini")
SEG_ADVICE = (
    "Cellpose's _seg.npy files are pickles, which could run code, so they are not opened. Export the masks: in "
    'Cellpose, File > "Save masks as PNG/tif".'
)


def filter_by_tag(files: Iterable[str], *tags: re.Pattern[str]) -> list[str]:
    """Return the files whose stems end in one of `tags`."""
    return [file for file in files if any(tag.search(get_stem(file).lower()) for tag in tags)]


def get_image_key(name: str) -> str:
    """Return a key for the image name that ignores letter case and an `_img` suffix."""
    return IMAGE_TAG.sub("", normalize_name(name))


def find_seg_file(directory: str | Path, name: str) -> str | None:
    """Return Cellpose's _seg.npy file for the image `name` in `directory`, or None if it has none."""
    paths = (os.path.join(directory, f"{name}{extension}_seg.npy") for extension in ("", ".ome", ".nii"))
    return next(filter(os.path.exists, paths), None)


def pair_files(
    images: Sequence[str],
    candidates: Sequence[str],
    tag: re.Pattern[str] = LABEL_TAG,
    description: str = "labels",
    get_name: Callable[[str], str] = get_stem,
) -> tuple[dict[str, str], list[str]]:
    """Match each image to one of `candidates`. Return the pairs, and messages that list unpaired and ambiguous files.

    `images` are paths, or plain names if `get_name` is `str`.
    """
    by_name, by_key, files_by_image = defaultdict(list), defaultdict(list), defaultdict(list)
    for image in images:
        by_name[normalize_name(get_name(image))].append(image)
        by_key[get_image_key(get_name(image))].append(image)
    orphans, duplicates, ambiguous = [], [], set()
    for candidate in candidates:
        key = normalize_name(get_stem(candidate))
        untagged_key = tag.sub("", key)
        matches = by_name.get(key) or by_name.get(untagged_key) or by_key.get(untagged_key) or by_key.get(key) or []
        if len(matches) > 1:  # distinguish names that differ only in case
            matches = [match for match in matches if get_stem(candidate).startswith(get_name(match))] or matches
        if len(matches) == 1:
            files_by_image[matches[0]].append(candidate)
        elif matches:
            duplicates.append(f"{candidate} matches {' and '.join(matches)}")
            ambiguous.update(matches)
        else:
            orphans.append(candidate)
    duplicates += [
        f"{image} matches {' and '.join(files)}" for image, files in files_by_image.items() if len(files) > 1
    ]
    unpaired = [image for image in images if image not in files_by_image and image not in ambiguous]
    seg_files = (find_seg_file(os.path.dirname(image), get_stem(image)) for image in unpaired if get_name is get_stem)
    problems = {
        SEG_ADVICE: list(filter(None, seg_files)),
        f"Images without {description}. Add a file of the same name for each (a suffix such as _label may follow), or "
        "remove the image:": unpaired,
        f"Files of {description} without an image. Rename each after its image, or remove it:": orphans,
        "Files with two candidates. Keep one of each:": duplicates,
    }
    pairs = {image: files_by_image[image][0] for image in images if len(files_by_image.get(image, ())) == 1}
    return pairs, [message + format_list(files) for message, files in problems.items() if files]


class ContourFilePairs(NamedTuple):
    pairs: dict[str, str]
    problems: list[str]
    #: All files whose name matches an image, including those that were not selected.
    matched_files: set[str]


def pair_contour_files(
    images: Sequence[str], files: Sequence[str], get_name: Callable[[str], str] = get_stem
) -> ContourFilePairs:
    """Match each image to one of the contour `files`. If several match, select the one that the user has corrected."""
    image_keys = {key for image in images for key in (normalize_name(get_name(image)), get_image_key(get_name(image)))}
    candidates, by_suffix = defaultdict(list), defaultdict(list)
    for file in files:
        key = normalize_name(get_stem(file))
        name = key
        while name not in image_keys and _CONTOUR_TAG.search(name):
            name = _CONTOUR_TAG.sub("", name)
        if name in image_keys:
            by_suffix[key.removeprefix(name), Path(file).suffix].append(file)
        elif len(images) == 1 and _GENERIC_NAME.fullmatch(key):
            candidates[images[0]].append(file)
    pairs, problems = {}, []
    for (suffix, _), group in by_suffix.items():
        paired = pair_files(images, group, re.compile(f"{re.escape(suffix)}$"), get_name=get_name)[0]
        if ambiguous := sorted(set(group) - set(paired.values())):
            problems.append(f"These contour files have ambiguous names. Rename them:{format_list(ambiguous)}")
        for image, file in paired.items():
            candidates[image].append(file)
    for image in filter(candidates.__contains__, images):
        try:
            pairs[image] = _select_corrected_file(image, candidates[image])
        except InputError as error:
            problems.append(str(error))
    return ContourFilePairs(
        pairs, problems, {f for group in (*by_suffix.values(), *candidates.values()) for f in group}
    )


def _select_corrected_file(image: str, files: list[str]) -> str:
    from cpn.io.annotations.contour_labels import read_contour_file

    edited = files if len(files) == 1 else [file for file in files if not read_contour_file(Path(file)).is_uncorrected]
    if len(edited) > 1:
        raise InputError(f"{image}: has several contour files, {' and '.join(edited)}. Keep one of them.")
    return (edited or files)[0]


def make_image_finder(images: Iterable[str]) -> Callable[[str, str], str]:
    """Return a function that finds an image by the name or path suffix stored in an annotation file."""
    by_name = defaultdict(list)
    for file in images:
        for key in {os.path.basename(file), get_stem(file)}:
            by_name[normalize_name(key)].append(file)

    def find_image(name: str, source: str) -> str:
        matches = by_name[normalize_name(os.path.basename(name))]
        matches = [file for file in matches if normalize_name(file).endswith(normalize_name("/" + name))] or matches
        if len(matches) != 1:
            cause = f"could be any of {', '.join(matches)}" if matches else "was not found"
            raise InputError(f'{source}: the image "{name}" {cause}. Specify the image directory with --images.')
        return matches[0]

    return find_image


def find_stem_collisions(files: Iterable[str]) -> list[str]:
    """Return the groups of files whose output names would collide, including on case-insensitive file systems."""
    groups = defaultdict(list)
    for file in files:
        groups[normalize_name(get_stem(file))].append(file)
    return [" and ".join(group) for group in groups.values() if len(group) > 1]


def _exclude_contact_sheets(directory: DirectoryListing, files: list[str]) -> list[str]:
    """Remove the contact sheets that `cpn check` wrote to `directory` from `files`."""
    sheets = OutputDirectory(directory.path, "check").list_unmodified_files()
    return [file for file in files if os.path.basename(file) not in sheets] if sheets else files


def find_nuclei_file(label_file: str | Path) -> Path | None:
    """Return the label image with the nuclei of the cells in `label_file`, or None if it has none."""
    directory, name = Path(label_file).parent, get_image_name(str(label_file))
    if not os.path.isfile(path := directory / (name + NUCLEI_SUFFIX)):
        return None
    # The file may instead be the result of an image named NAME_nuclei.
    return None if OutputDirectory(directory, "predict").load_record(get_image_name(str(path))) else path


def _exclude_nuclei_files(files: Sequence[str]) -> list[str]:
    """Remove from `files` the label images with the nuclei of other label images among them."""
    prefixes = [file.removesuffix(NUCLEI_SUFFIX) for file in files if file.endswith(NUCLEI_SUFFIX)]
    cell_files = {prefix + suffix for prefix in prefixes for suffix in _LABEL_RESULT_SUFFIXES}
    nuclei_files = {find_nuclei_file(file) for file in cell_files.intersection(files)}
    return [file for file in files if Path(file) not in nuclei_files] if nuclei_files else list(files)


def _get_skip_reason(path: str) -> str:
    if path.lower().endswith("_seg.npy"):
        return f"Not read. {SEG_ADVICE}"
    if path.lower().endswith(IMAGE_SUFFIXES):
        return "These images or labels are skipped:"
    if is_contour_file(path) and not path.lower().endswith(".json"):
        return "These contour files or archives are skipped:"
    if os.path.isdir(path):
        return "These directories are not searched:"
    return "These files have an unsupported format and are skipped. If one is an image, save it as TIFF:"


def describe_skipped_files(locations: Iterable[str | Path], used: Iterable[str | Path]) -> list[str]:
    """Return warnings that list the entries of the directories or globs in `locations` that are not in `used`."""
    paths = dict.fromkeys(Path(location).expanduser() for location in locations)
    used_paths = set(map(os.path.abspath, (*used, *paths)))
    for parent in set(map(os.path.dirname, used_paths)):
        used_paths.update(map(str, [parent, *Path(parent).parents]))
    groups = defaultdict(list)
    for path in paths:
        if is_plain_directory(path):
            directory = DirectoryListing(path)
            entries = _exclude_contact_sheets(
                directory, [os.path.join(path, n) for n in sorted(directory.file_names + directory.subdirectories)]
            )
        else:
            entries = [] if path.exists() else [m for m in expand_glob(path) if f".zarr{os.sep}" not in m.lower()]
        for entry in entries:
            if os.path.abspath(entry) not in used_paths and os.path.basename(entry).lower() not in _IGNORED_FILES:
                groups[_get_skip_reason(entry)].append(entry)
    return [reason + format_list(files) for reason, files in groups.items()]


def list_images(input_path: str | Path) -> tuple[str | Path, list[str]]:
    """Return the location, which may be the `images` subdirectory, and the images of a file, directory or glob."""
    files = expand_path(input_path)
    if (
        not files
        and os.path.isdir(input_path)
        and (subdirectory := DirectoryListing(input_path).find_subdirectory("images"))
    ):
        input_path, files = subdirectory.path, subdirectory.list_files()
    if not files:
        advice = "Specify a file, a directory or a quoted glob such as 'plate/**/*.tif'."
        raise InputError(
            "\n".join([f"{input_path}: no images found. {advice}", *describe_skipped_files([input_path], ())])
        )
    return input_path, files


def _find_sibling_labels(files: Sequence[str]) -> set[str]:
    labels = set(filter_by_tag(files, LABEL_TAG, CLASS_TAG))
    images = {get_image_key(get_stem(file)) for file in files if file not in labels} if labels else set()
    return {file for file in labels if CLASS_TAG.sub("", LABEL_TAG.sub("", normalize_name(get_stem(file)))) in images}


def find_images(
    inputs: Sequence[str | Path], output: Path | None = None, results: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Return the absolute image paths in files, directories and globs, and warnings about skipped files.

    Label files next to their image, and the `results` in `output`, are inputs only if they are listed explicitly.
    """
    images, warnings = [], []
    for input_path in inputs:
        location, files = list_images(input_path)
        if not os.path.isfile(location):
            directories = {os.path.dirname(file) for file in files}
            output_directories = [
                directory
                for directory in directories
                if output and os.path.realpath(directory) == os.path.realpath(output)
            ]
            result_paths = {os.path.join(directory, name) for directory in output_directories for name in results}
            files = _exclude_nuclei_files(files)
            labels = _find_sibling_labels(files)
            files = [file for file in files if file not in labels and file not in result_paths]
            if not files:
                raise InputError(f"{input_path}: contains only results of cpn predict. Specify the images.")
            warnings += describe_skipped_files(
                [input_path, location], [*files, *result_paths, *([output] if output else [])]
            )
        images += files
    if not images:
        raise InputError("No input was specified. Specify a file, a directory or a glob.")
    unique_images: dict[tuple[str, str], str] = {}
    resolve_directory = cache(os.path.realpath)
    for image in map(os.path.abspath, images):  # a directory may be listed twice, once through a link
        unique_images.setdefault((resolve_directory(os.path.dirname(image)), os.path.basename(image)), image)
    return list(unique_images.values()), warnings


def _list_contour_files(locations: Iterable[DirectoryListing | None]) -> list[str]:
    files = {file for location in locations if location for file in location.list_files(CONTOUR_SUFFIXES)}
    return sorted(f for f in files - set(filter_by_tag(files, CLASS_TAG)) if os.path.basename(f) not in _IGNORED_FILES)


@dataclass
class LabelledImages:
    """The images of a training directory that have labels."""

    #: (image, label or contour file, class file). An H5 file may contain both image and labels.
    triples: list[tuple[str, str | None, str | None]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    #: The searched directories, and their files that are used as data or mentioned in `problems`.
    directories: list[str] = field(default_factory=list)
    files: set[str] = field(default_factory=set)

    def add_files(self, images: list[str], labels: list[str], classes: list[str], contour_files: list[str]) -> None:
        """Pair these files. A label image takes precedence over a contour file, since Cellpose saves both."""
        classes = classes + filter_by_tag(labels, CLASS_TAG)
        labels = _exclude_nuclei_files(sorted(set(labels) - set(classes)))
        labels_by_image, unpaired = pair_files(images, labels)
        if contour_files and len(labels_by_image) < len(images):
            contour_pairs, ambiguous, matched_files = pair_contour_files(
                [image for image in images if image not in labels_by_image], contour_files
            )
            labels_by_image, unpaired = pair_files([image for image in images if image not in contour_pairs], labels)
            if (
                unpaired
                and not ambiguous
                and (unmatched := set(contour_files) - pair_contour_files(images, contour_files).matched_files)
            ):
                unpaired.append(
                    "Contour files must be named after their image, as in NAME_rois.zip:"
                    + format_list(sorted(unmatched))
                )
                self.files |= unmatched
            labels_by_image, unpaired = labels_by_image | contour_pairs, ambiguous + unpaired
            self.files |= matched_files
        classes_by_image, class_problems = pair_files(images, classes, CLASS_TAG, "classes") if classes else ({}, [])
        self.problems += unpaired + class_problems
        self.files.update(images, labels, classes)
        self.triples += [
            (image, labels_by_image[image], classes_by_image.get(image)) for image in images if image in labels_by_image
        ]


def find_labelled_images(
    directory: DirectoryListing, labels: DirectoryListing | None = None, labelled: LabelledImages | None = None
) -> LabelledImages:
    """Pair the `images` and `labels` subdirectories, or images with the label or contour files next to them.

    The pairs are added to `labelled`, if it is specified.
    """
    images = directory.find_subdirectory("images") or directory
    labels = labels or directory.find_subdirectory("labels", "masks")
    class_directory = directory.find_subdirectory("classes")
    classes = class_directory.list_files(IMAGE_SUFFIXES + _TABLE_SUFFIXES) if class_directory else []
    classes += filter_by_tag((labels or images).list_files(_TABLE_SUFFIXES), CLASS_TAG)
    locations = [images, labels, directory.find_subdirectory("rois"), directory.find_subdirectory("annotations")]
    contour_files, files = _list_contour_files(locations), _exclude_contact_sheets(images, images.list_files())
    labelled = labelled or LabelledImages()
    labelled.directories += [str(location.path) for location in (directory, *locations, class_directory) if location]
    if labels is not None:
        labelled.add_files(files, _exclude_contact_sheets(labels, labels.list_files()), classes, contour_files)
        return labelled
    sibling_labels = filter_by_tag(files, LABEL_TAG, CLASS_TAG)
    image_files = sorted(set(files) - set(sibling_labels))
    with_embedded_labels = set() if any(map(is_h5, sibling_labels)) else set(filter(is_h5, image_files))
    if roi_files := [file for file in contour_files if not file.lower().endswith(".json")]:
        with_embedded_labels -= pair_contour_files(sorted(with_embedded_labels), roi_files).pairs.keys()
    labelled.add_files(
        [file for file in image_files if file not in with_embedded_labels], sibling_labels, classes, contour_files
    )
    labelled.triples += [(file, None, None) for file in sorted(with_embedded_labels)]
    labelled.files |= with_embedded_labels
    return labelled


def get_image_name(file: str) -> str:
    """Return the name of the image that a label or contour file is named after."""
    for suffix in (*_LABEL_RESULT_SUFFIXES, *_CONTOUR_RESULT_SUFFIXES):
        if file.endswith(suffix):
            return os.path.basename(file).removesuffix(suffix)
    tag = LABEL_TAG.search(get_stem(file).lower())
    return get_stem(file)[: -len(tag[0])] if tag else get_stem(file)


@dataclass(frozen=True)
class LabelFiles:
    """The label and contour files in a directory, whose images may be elsewhere."""

    #: Keyed by image name.
    labels: dict[str, str]
    contour_files: list[str]
    #: The remaining image files, or those in the `images` directory next to the labels.
    images: list[str]

    @property
    def image_names(self) -> list[str]:
        """The names of all images that have a label or contour file."""
        results = [file for file in self.contour_files if file.endswith(_CONTOUR_RESULT_SUFFIXES)]
        return list(dict.fromkeys([*self.labels, *map(get_image_name, results)])) or list(
            map(get_stem, self.contour_files)
        )

    def match_images(self, names: Collection[str]) -> dict[str, str]:
        """Return the label file, or otherwise the contour file, for each of `names` that has one."""
        matches = {
            name: file for name in names if (file := self.labels.get(name) or self.labels.get(truncate_name(name)))
        }
        unused = sorted(set(self.labels.values()) - set(matches.values()))
        matches |= pair_files([name for name in names if name not in matches], unused, _RESULT_TAG, get_name=str)[0]
        if unmatched := {truncate_name(name): name for name in names if name not in matches}:
            candidates = [
                f
                for f in self.contour_files
                if len(names) == 1 or not _GENERIC_NAME.fullmatch(normalize_name(get_stem(f)))
            ]
            contour_pairs, problems, _ = pair_contour_files(list(unmatched), candidates, str)
            if problems:
                raise InputError("\n".join(problems))
            matches |= {unmatched[name]: file for name, file in contour_pairs.items()}
        return matches


def _index_by_image_name(files: list[str]) -> dict[str, str]:
    by_name: dict[str, str] = {}
    for file in files:
        if by_name.setdefault(name := get_image_name(file), file) != file:
            raise InputError(f"{by_name[name]} and {file} are both labels of {name}. Keep one of them.")
    return by_name


def list_labels(path: Path) -> LabelFiles:
    """List the labels of a file, glob or directory. If some files have a label suffix, the others count as images."""
    directory = DirectoryListing(path) if is_plain_directory(path) else None
    subdirectory = directory.find_subdirectory("labels", "masks") if directory else None
    if directory:
        contour_files = _list_contour_files(
            [directory, subdirectory, *map(directory.find_subdirectory, ("images", "rois", "annotations"))]
        )
    else:
        contour_files = list(filter(is_contour_file, expand_path(path, CONTOUR_SUFFIXES)))
    label_directory = (subdirectory.path if subdirectory else path if directory else path.parent).absolute()
    is_label_directory = label_directory.name.lower() in ("labels", "masks")
    files = [file for file in expand_path(subdirectory.path if subdirectory else path) if not is_contour_file(file)]
    files = _exclude_nuclei_files(files)
    candidates = [file for file in files if not file.endswith((*_LABEL_RESULT_SUFFIXES[1:], "_overlay.png"))]
    candidates = sorted(set(candidates) - set(filter_by_tag(candidates, CLASS_TAG)))
    labels = _index_by_image_name(filter_by_tag(candidates, LABEL_TAG))
    for suffix in _LABEL_RESULT_SUFFIXES[1:]:
        labels = _index_by_image_name([file for file in files if file.endswith(suffix)]) | labels
    if not labels and (is_label_directory or not pair_contour_files(candidates, contour_files).matched_files):
        labels = _index_by_image_name(candidates)
    root = label_directory.parent if is_label_directory else label_directory
    if root.is_dir() and (images := DirectoryListing(root).find_subdirectory("images")):
        return LabelFiles(labels, contour_files, images.list_files())
    label_paths = set(labels.values())
    return LabelFiles(labels, contour_files, [file for file in candidates if file not in label_paths or is_h5(file)])


def list_class_files(label_directory: Path) -> list[str]:
    """List the class tables and class images for the labels in `label_directory`."""
    listing, root = DirectoryListing(label_directory), label_directory.absolute()
    root = root.parent if root.name.lower() in ("labels", "masks") else root
    class_directory = DirectoryListing(root).find_subdirectory("classes")
    suffixes = IMAGE_SUFFIXES + _TABLE_SUFFIXES
    return filter_by_tag(listing.list_files(suffixes), CLASS_TAG) + (
        class_directory.list_files(suffixes) if class_directory else []
    )


def find_annotation_files(names: Collection[str], location: str | Path) -> dict[str, str]:
    """Map each image name to its label, mask or contour file in `location`. A single file applies to all images."""
    location = Path(location).expanduser().absolute()
    if location.exists() and not is_plain_directory(location):
        return dict.fromkeys(names, str(location))
    label_files = list_labels(location)
    matches = label_files.match_images(names)
    # Masks may be named NAME or NAME_mask. However, a file that has a label file is an image.
    untagged = [file for file in label_files.images if Path(file).parent == location]
    if len(matches) < len(names) and not label_files.match_images([get_stem(file) for file in untagged]):
        matches |= pair_files([name for name in names if name not in matches], untagged, get_name=str)[0]
    return matches
