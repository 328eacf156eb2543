"""The dataset layouts that `cpn prepare` reads, and conversion of their annotations to labels."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from cpn.config.settings import Config
from cpn.data.preflight import collect_class_names
from cpn.data.records import Record
from cpn.data.splits import list_input_directory, list_labelled_records
from cpn.io import filenames
from cpn.io.annotations import coco
from cpn.io.annotations.classes import ClassLookup, get_class_id, sort_class_names
from cpn.io.annotations.contour_labels import REGION_NAME, LabelCanvas, open_contour_labels, read_object_classes
from cpn.io.annotations.labels import open_labels
from cpn.io.filenames import GEOJSON_SUFFIXES, ROI_SUFFIXES, DirectoryListing, is_contour_file
from cpn.io.images.fields import add_linked_files
from cpn.io.images.raw import MAX_DECODED_VALUES
from cpn.io.images.stack import Image, open_image
from cpn.io.output_directory import OutputDirectory
from cpn.io.pairing import LABEL_TAG, describe_skipped_files, filter_by_tag, make_image_finder, pair_contour_files
from cpn.io.prepared_files import ConvertedImage
from cpn.ops.raster import AnnotatedShape, LocalMask, ShapeLimitError, rasterize_shapes
from cpn.ops.windows import Window
from cpn.transforms.normalisation import get_read_options
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import check_path, read_text

log = logging.getLogger(__name__)
_BBBC039_SPLIT_FILES = {"training": "train", "validation": "val", "test": "test"}


def _check_size(image: Image) -> None:
    if math.prod(image.size) > MAX_DECODED_VALUES:
        raise InputError(
            f"{image.path}: labels of more than {MAX_DECODED_VALUES:,} pixels cannot be converted. Export the "
            "annotated regions separately, or train on the unconverted directory."
        )


def _relabel_sequentially(
    image: Image, labels: np.ndarray, class_lookup: ClassLookup | None, warnings: list[str]
) -> ConvertedImage:
    ids, classes = (
        class_lookup(Window.from_size(image.size), labels) if class_lookup else (np.unique(labels[labels > 0]), None)
    )
    relabelled = np.negative(labels < 0, dtype=np.int32)
    relabelled[labels > 0] = np.searchsorted(ids, labels[labels > 0]) + 1
    return ConvertedImage(image, relabelled, classes, [*image.warnings, *warnings])


@dataclass(frozen=True)
class AnnotatedImage:
    """An image whose labels are in a file that training can also read directly."""

    name: str
    record: Record
    role: str = "train"
    #: The name of the contours that mark the annotated area, if the user specified one.
    region_name: str | None = None

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The source files, starting with the image."""
        return add_linked_files(self.record.files)

    @property
    def has_shape_annotations(self) -> bool:
        return is_contour_file(self.record.labels or "")

    def _open_image(self, config: Config) -> Image:
        image = open_image(Path(self.record.image), get_read_options(config), config.in_channels)
        _check_size(image)
        return image

    def convert(self, config: Config, class_names: Sequence[str]) -> ConvertedImage:
        if self.has_shape_annotations:
            image = self._open_image(config)
            contour_labels = open_contour_labels(
                Path(str(self.record.labels)), LabelCanvas.from_image(image), self.region_name
            )
            return _relabel_sequentially(
                image, contour_labels.read(), contour_labels.make_class_lookup(class_names), contour_labels.warnings
            )
        example = self.record.open(config, class_names)
        _check_size(example.image)
        class_lookup = example.classes or self.record.open_classes(example.labels, config, class_names)
        return _relabel_sequentially(example.image, example.labels.read(), class_lookup, [])


@dataclass(frozen=True, kw_only=True)
class MaskAnnotatedImage(AnnotatedImage):
    """An image whose objects are individual masks, which were created for a specific image size."""

    #: The files that contain the masks.
    mask_files: tuple[str, ...]
    #: Called with the (H, W) of the image.
    iter_shapes: Callable[[tuple[int, int]], Iterable[AnnotatedShape]]
    #: The (H, W) that the annotations specify.
    size: tuple[int, int] | None = None
    #: Whether the annotation tool displayed the image with its orientation tag applied.
    is_upright: bool = False

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return *add_linked_files([self.record.image]), *self.mask_files

    @property
    def has_shape_annotations(self) -> bool:
        return True

    def convert(self, config: Config, class_names: Sequence[str]) -> ConvertedImage:
        image = self._open_image(config)
        warnings = list(image.warnings)
        if self.is_upright and image.orientation != 1 and self.size in (None, image.apply_orientation().size):
            image = image.apply_orientation()
            warnings = [
                *image.warnings,
                f"{image.path}: is turned as its orientation tag says, as annotation tools show it.",
            ]
        # Masks are at full resolution, unless their size is that of the level that is read.
        mask_size = image.size if self.size == image.size else image.full_size
        source = f"{self.mask_files[0] if len(self.mask_files) == 1 else 'The masks'}, for {self.record.image}"
        classes: list[int] = []
        dropped_count = 0

        def iter_numbered_shapes() -> Iterator[tuple[int, AnnotatedShape]]:
            nonlocal dropped_count
            for shape in self.iter_shapes(mask_size):
                if mask_size != image.size:
                    shape = shape._replace(mask=shape.mask.resize(mask_size, image.size))
                if not shape.mask.pixels.any():
                    dropped_count += 1
                    continue
                if shape.role == "object":
                    classes.append(get_class_id(shape.class_name, class_names))
                yield len(classes), shape

        try:
            labels = rasterize_shapes(iter_numbered_shapes(), image.size)
        except ShapeLimitError as error:
            raise InputError(f"{source}: {error}") from None
        height, width = image.size
        message = f"{source}: {dropped_count} shapes lie outside the {height} x {width} image or cover no pixel"
        if dropped_count and not classes:
            raise InputError(f"{message}, and no other shape remains. Check that both belong together.")
        if dropped_count:
            warnings.append(f"{message}, and are left out.")
        has_classes = any(classes) or (class_names and not classes)
        return ConvertedImage(image, labels, np.array(classes, np.int32) if has_classes else None, warnings)


@dataclass(frozen=True)
class SourceDataset:
    """The location, layout and options of a data set, as specified by the user."""

    layout: str
    source: Path
    config: Config
    #: The location of the images, if they are not next to the annotations.
    images: Path | None = None
    #: The name of the shapes that mark the annotated area.
    region_name: str | None = None
    #: Whether the user requests a split instead of the published one.
    has_custom_split: bool = False


@dataclass(frozen=True)
class DatasetContents:
    images: list[AnnotatedImage]
    #: The class names, in the order of the data set.
    classes: list[str] = field(default_factory=list)
    #: Warnings about skipped files.
    warnings: list[str] = field(default_factory=list)


def _walk_directories(path: Path) -> Iterator[DirectoryListing]:
    """Yield `path` and all its subdirectories, except outputs of `cpn prepare`, since DST may be inside SRC."""
    seen = set()
    for directory, children, _ in os.walk(path, followlinks=True):
        children.clear()
        if (real_path := os.path.realpath(directory)) not in seen:  # symbolic links may form a cycle
            seen.add(real_path)
            directory_listing = DirectoryListing(directory)
            children += [
                name
                for name in directory_listing.subdirectories
                if not OutputDirectory(directory_listing.path / name, "prepare").load_records()
            ]
            yield directory_listing


def _infer_role(path: Path) -> str:
    words = set(re.split(r"[\W_]+", str(path).lower()))
    if "test" in words:
        return "test"
    return "val" if words & {"val", "valid", "validation"} else "train"


def _raise_on_problems(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(problems))


def _is_single_file(path: Path) -> bool:
    return path.is_file() or filenames.is_zarr(path)


def _list_files(source: Path, suffixes: tuple[str, ...]) -> list[str]:
    return (
        [str(source)]
        if _is_single_file(source)
        else [f for directory in _walk_directories(source) for f in directory.list_files(suffixes)]
    )


def _list_image_files(dataset: SourceDataset) -> list[str]:
    if dataset.images is not None:
        if not dataset.images.exists():
            check_path(dataset.images)
            raise InputError(f"{dataset.images}: no such file or directory. Check --images.")
        return _list_files(dataset.images, filenames.IMAGE_SUFFIXES)
    files = _list_files(dataset.source.parent if dataset.source.is_file() else dataset.source, filenames.IMAGE_SUFFIXES)
    return [file for file in files if Path(file).parent.name.lower() not in ("masks", "labels")]


def _build_contents(
    dataset: SourceDataset, images: list[AnnotatedImage], classes: list[str], *other_used_files: str
) -> DatasetContents:
    """Build the contents, with warnings about all unused files in the directories of `dataset`."""
    roots = [path for path in (dataset.source, dataset.images) if path and not _is_single_file(path)]
    directories = [str(directory.path) for path in roots for directory in _walk_directories(path)]
    used = {*other_used_files, *(file for image in images for file in image.sources)}
    return DatasetContents(images, classes, describe_skipped_files(directories, used))


def _list_directory_layout(dataset: SourceDataset) -> DatasetContents:
    inputs = list_input_directory(dataset.source, dataset.config)
    _raise_on_problems(inputs.problems)
    images = [
        AnnotatedImage(filenames.get_stem(r.image), r, source.role) for source in inputs.sources for r in source.records
    ]
    return DatasetContents(images, list(collect_class_names([image.record for image in images])), inputs.warnings)


def _list_bbbc039(dataset: SourceDataset) -> DatasetContents:
    """List BBBC039, whose published split is three lists of file names in `metadata`."""
    contents, metadata = _list_directory_layout(dataset), DirectoryListing(dataset.source).find_subdirectory("metadata")
    split_files = {filenames.get_stem(file): file for file in metadata.list_files((".txt",))} if metadata else {}
    if dataset.has_custom_split or not split_files.keys() >= _BBBC039_SPLIT_FILES.keys():
        return contents
    role_by_name = {
        filenames.get_stem(line): role
        for name, role in _BBBC039_SPLIT_FILES.items()
        for line in read_text(Path(split_files[name]), 2**22).split()
    }
    if unlisted := [image.record.image for image in contents.images if image.name not in role_by_name]:
        raise InputError(
            f"These images are in no list of {dataset.source}/metadata. Remove them:{format_list(unlisted)}"
        )
    images = [replace(image, role=role_by_name[image.name]) for image in contents.images]
    return _build_contents(dataset, images, [], *(metadata.list_files((".txt", ".csv", ".cppipe")) if metadata else ()))


def _list_cellpose(dataset: SourceDataset) -> DatasetContents:
    """List images with mask files next to them, at any directory depth."""
    images: list[AnnotatedImage] = []
    problems: list[str] = []
    for directory in _walk_directories(dataset.source):
        if 0 < len(filter_by_tag(directory.list_files(), LABEL_TAG)) < len(directory.list_files()):
            relative_path = directory.path.relative_to(dataset.source)
            prefix = "".join(f"{part}_" for part in relative_path.parts if part.lower() not in ("train", "val", "test"))
            records = list_labelled_records(directory, problems)
            images += [
                AnnotatedImage(prefix + filenames.get_stem(record.image), record, _infer_role(relative_path))
                for record in records
            ]
    _raise_on_problems(problems)
    return _build_contents(dataset, images, []) if images else _list_directory_layout(dataset)


def _iter_mask_shapes(files: tuple[str, ...], size: tuple[int, int]) -> Iterator[AnnotatedShape]:
    for file in files:
        mask = open_labels(Path(file))
        if mask.size != size:
            raise InputError(
                f"{file}: has the shape {mask.size}, but its image has {size}. Export both at the same size."
            )
        yield AnnotatedShape(LocalMask(mask.read_stored().max(2) > 0).crop_to_content())


def _list_bbbc038(dataset: SourceDataset) -> DatasetContents:
    images: list[AnnotatedImage] = []
    for directory in _walk_directories(dataset.source):
        if (image_directory := directory.find_subdirectory("images")) is None:
            continue
        if (mask_directory := directory.find_subdirectory("masks")) is None or len(image_directory.list_files()) != 1:
            raise InputError(
                f"{directory.path}: needs one file in images/, and a directory masks/. For a CSV of run lengths, use "
                "the layout kaggle."
            )
        record, files = Record("labelled", image_directory.list_files()[0]), tuple(mask_directory.list_files())
        images.append(
            MaskAnnotatedImage(
                filenames.get_stem(record.image),
                record,
                mask_files=files,
                iter_shapes=partial(_iter_mask_shapes, files),
            )
        )
    return _build_contents(dataset, images, [])


def _list_coco(dataset: SourceDataset) -> DatasetContents:
    find_image, classes = make_image_finder(_list_image_files(dataset)), []
    images: list[AnnotatedImage] = []
    for file in _list_files(dataset.source, (".json",)):
        coco_images, categories = coco.read_coco(Path(file))
        classes += categories
        role = "train" if dataset.source.is_file() else _infer_role(Path(file).relative_to(dataset.source))
        for image in coco_images:
            record, shapes = (
                Record("labelled", find_image(image.file_name, file)),
                partial(coco.iter_coco_shapes, image),
            )
            name = filenames.get_stem(record.image)
            images.append(
                MaskAnnotatedImage(
                    name, record, role, mask_files=(file,), iter_shapes=shapes, size=image.size, is_upright=True
                )
            )
        if crowd_count := sum(annotation.is_crowd for image in coco_images for annotation in image.annotations):
            log.warning('%s: %d annotations have "iscrowd": 1, and become ignored regions.', file, crowd_count)
    return _build_contents(dataset, images, list(dict.fromkeys(classes)))


def _list_run_length_csv(dataset: SourceDataset) -> DatasetContents:
    tables = (
        [str(dataset.source)] if dataset.source.is_file() else DirectoryListing(dataset.source).list_files((".csv",))
    )
    tables = [table for table in tables if "submission" not in filenames.get_stem(table).lower()] or tables
    if len(tables) != 1:
        raise InputError(f"{dataset.source}: holds {len(tables)} CSV files. Pass the one with the run lengths as SRC.")
    find_image = make_image_finder(_list_image_files(dataset))
    rows_by_image: dict[str, list[coco.RunLengthRow]] = defaultdict(list)
    for name, rows in coco.read_run_length_csv(Path(tables[0]), dataset.layout).items():
        rows_by_image[find_image(name, rows[0].source)] += rows  # a name may be spelt in two ways
    images: list[AnnotatedImage] = []
    for file, rows in rows_by_image.items():
        shapes = partial(coco.iter_run_length_shapes, rows, dataset.layout)
        images.append(
            MaskAnnotatedImage(
                filenames.get_stem(file), Record("labelled", file), mask_files=(tables[0],), iter_shapes=shapes
            )
        )
    return _build_contents(
        dataset, images, sorted({row.class_name for rows in rows_by_image.values() for row in rows} - {""})
    )


def _list_contour_layout(dataset: SourceDataset) -> DatasetContents:
    files = _list_files(dataset.source, ROI_SUFFIXES if dataset.layout == "imagej" else GEOJSON_SUFFIXES)
    image_files = _list_image_files(dataset)
    paired, problems, matched_files = pair_contour_files(image_files, files)
    # The user specified both files.
    if dataset.source.is_file() and dataset.images is not None and _is_single_file(dataset.images):
        paired = {image_files[0]: files[0]}
    elif unmatched := sorted(set(files) - matched_files):
        problems.append(
            "These outlines are named after no image. Rename each after its image, or pass one as SRC and its image "
            f"with --images:{format_list(unmatched)}"
        )
    if not dataset.source.is_file() and (
        unannotated := [image_file for image_file in image_files if image_file not in paired]
    ):
        problems.append(
            f"Images without outlines. Add a file of the same name for each, or remove it:{format_list(unannotated)}"
        )
    _raise_on_problems(problems)
    images = [
        AnnotatedImage(
            filenames.get_stem(image_file), Record("labelled", image_file, file), region_name=dataset.region_name
        )
        for image_file, file in paired.items()
    ]
    class_names = (
        class_name
        for file in paired.values()
        for class_name in read_object_classes(Path(file), dataset.region_name or REGION_NAME)
    )
    return _build_contents(dataset, images, sort_class_names(class_names))


LAYOUTS: dict[str, Callable[[SourceDataset], DatasetContents]] = {
    "folder": _list_directory_layout,
    "bbbc038": _list_bbbc038,
    "bbbc039": _list_bbbc039,
    "cellpose": _list_cellpose,
    "omnipose": _list_cellpose,
    "coco": _list_coco,
    "livecell": _list_coco,
    "kaggle": _list_run_length_csv,
    "sartorius": _list_run_length_csv,
    "imagej": _list_contour_layout,
    "qupath": _list_contour_layout,
}


def list_contents(dataset: SourceDataset) -> DatasetContents:
    if not dataset.source.exists():
        check_path(dataset.source)
        raise InputError(f"{dataset.source}: no such file or directory. Check SRC.")
    contents = LAYOUTS[dataset.layout](dataset)
    if not contents.images:
        raise InputError(
            f"{dataset.source}: holds nothing in the layout {dataset.layout}. docs/data.md shows each layout."
        )
    by_name = defaultdict(list)
    for image in contents.images:
        by_name[image.role, filenames.normalize_name(image.name)].append(image.record.image)
    if collisions := [" and ".join(images) for images in by_name.values() if len(images) > 1]:
        raise InputError(
            f"These images would get the same name. Rename them, or convert them separately:{format_list(collisions)}"
        )
    return contents
