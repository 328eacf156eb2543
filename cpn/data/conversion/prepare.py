"""Writing of datasets and unlabelled patches as H5 files. A file whose sources are unchanged is not written again."""

import logging
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from cpn.config.settings import Config, make_config
from cpn.data.conversion.layouts import AnnotatedImage, DatasetContents, SourceDataset, list_contents
from cpn.data.records import SyntheticRecord
from cpn.data.splits import select_validation_indices
from cpn.distributed.parallel import parallel_map, raise_if_stopped
from cpn.io import filenames, pairing
from cpn.io.annotations.classes import CLASS_NAMES_FILE, merge_class_names, read_class_names, write_class_names
from cpn.io.filenames import is_h5, normalize_name
from cpn.io.images import h5
from cpn.io.images.fields import add_linked_files
from cpn.io.images.stack import Image, open_image
from cpn.io.manifest import OutputPlan, OutputRecord, OutputSpec
from cpn.io.migrations.datasets import classify_legacy_image, classify_legacy_patch
from cpn.io.migrations.records import adopt_legacy_files
from cpn.io.output_directory import OutputDirectory
from cpn.io.prepared_files import SOURCE_ATTRIBUTE, compute_source_hash, read_source_hash, write_image
from cpn.io.signatures import hash_value
from cpn.ops.windows import Window, iter_blocks
from cpn.transforms.normalisation import get_read_options
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import truncate_name, write_json

log = logging.getLogger(__name__)
#: The subdirectories of the output directory that can contain H5 files.
SPLIT_DIRECTORIES = ("", "train", "val", "test")
_PATCH_NAME = re.compile(r"(?P<image>[^/]*)_y(?P<top>[0-9]{1,12})_x(?P<left>[0-9]{1,12})\.h5", re.DOTALL)


@dataclass
class ConversionSummary:
    """The numbers of written, kept and removed H5 files, and the errors of the images that failed."""

    written: int = 0
    kept: int = 0
    removed: int = 0
    problems: list[str] = field(default_factory=list)


def check_output_directory(output_directory: Path, source_directories: Iterable[str | Path]) -> None:
    """Reject an `output_directory` that is one of `source_directories`."""
    if os.path.realpath(output_directory) in map(os.path.realpath, source_directories):
        raise InputError(
            f"{output_directory}: is a source directory. Choose another DST, to keep outputs separate from inputs."
        )


def list_h5_files(output_directory: Path) -> set[str]:
    """Return the relative paths of the H5 files in `output_directory` and its split directories."""
    subdirectories = [name for name in SPLIT_DIRECTORIES if (output_directory / name).is_dir()]
    return {
        os.path.join(name, f)
        for name in subdirectories
        for f in os.listdir(output_directory / name)
        if is_h5(f) and f[0] != "."
    }


def list_unrecorded_files(directory: OutputDirectory) -> set[str]:
    """Return the H5 files that no record lists: the user's files, and those written by the first release."""
    return list_h5_files(directory.path) - {
        file for record in directory.load_records().values() for file in record.files
    }


def _is_readable(path: Path) -> bool:
    try:
        with h5.open_h5_reader(path) as file:
            for dataset in file.values():
                for chunk in dataset.iter_chunks() if getattr(dataset, "chunks", None) else ():
                    dataset[chunk]
    except InputError:
        return False
    return True


def begin_conversion(directory: OutputDirectory, plan: OutputPlan) -> None:
    """Begin a job, or raise `InputError` if a modified file that would be kept is unreadable."""
    if damaged := [path for path in plan.edited if is_h5(path) and not _is_readable(path)]:
        raise InputError(
            "Nothing was written. These files were changed and can no longer be read. Delete them, or add "
            f"--overwrite:{format_list(damaged)}"
        )
    directory.begin_job(plan)


def _warn_about_other_files(
    directory: OutputDirectory, plan: OutputPlan, specs: Sequence[OutputSpec], existing: set[str]
) -> None:
    # The manifest cannot detect outdated synthetic images, since they have no source.
    expected = {file for record in plan.records.values() if record.sources for file in record.files}
    expected.update(file for spec in specs for file in spec.files)
    expected.update(file for spec in plan.pending for file in spec.obsolete)
    output_subdirectories = {os.path.dirname(file) for spec in specs for file in spec.files}
    if others := sorted(
        str(directory.path / file) for file in existing - expected if os.path.dirname(file) in output_subdirectories
    ):
        log.warning(
            "These files are not from this source. They are kept, and training reads them:%s", format_list(others)
        )


def run_conversion[T](
    directory: OutputDirectory,
    plan: OutputPlan,
    specs: Sequence[OutputSpec],
    write: Callable[[T], tuple[int, list[str]]],
    tasks: Sequence[T],
    workers: int | None,
) -> ConversionSummary:
    """Call `write` on each of `tasks`, which correspond to the `specs` that are pending in `plan`.

    `write` returns the number of files that it wrote, and a list of warnings.
    """
    files_before = list_h5_files(directory.path)
    names = {spec.name for spec in specs}
    pending = [spec for spec in plan.pending if spec.name in names]
    _warn_about_other_files(directory, plan, specs, files_before)
    try:
        results = parallel_map("Converting", write, tasks, workers)
    finally:
        directory.remove_partial_files(plan)  # workers are killed on a stop signal or an error
    summary, files_after = ConversionSummary(), list_h5_files(directory.path)
    for result in results:
        if isinstance(result, InputError):
            summary.problems.append(str(result))
            continue
        summary.written += result[0]
        for warning in result[1]:
            log.warning("%s", warning)
    failed = [spec for spec, result in zip(pending, results, strict=True) if isinstance(result, InputError)]
    current = {file for spec in specs for file in spec.files} - {file for spec in failed for file in spec.files}
    summary.kept = len(current & files_after) - summary.written
    summary.removed = len(set(map(os.path.basename, files_before)) - set(map(os.path.basename, files_after)))
    return summary


@dataclass(frozen=True)
class ValidationSplit:
    """The parameters for selecting validation images."""

    fraction: float = 0.0
    seed: int = 0
    group_pattern: str | None = None


@dataclass(frozen=True)
class _Converter:
    """Converts the images of one data set with shared settings."""

    directory: OutputDirectory
    config: Config
    #: All classes of the output directory, in the order of their ids.
    class_names: tuple[str, ...]
    #: All parameters other than the sources that affect a file.
    settings: str

    def compute_hash(self, image: AnnotatedImage) -> str:
        record = image.record
        synthetic_parameters = (record.seed, record.size) if isinstance(record, SyntheticRecord) else ()
        return compute_source_hash(image.sources, synthetic_parameters, self.settings)

    def write_file(self, task: tuple[AnnotatedImage, str, OutputSpec]) -> tuple[int, list[str]]:
        image, name, spec = task
        with self.directory.stage_files(spec) as staging:
            if name not in spec.files:  # only its copy from a previous split must be removed
                return 0, []
            for other in (*spec.files, *spec.obsolete):
                may_reuse = other != name and not self.directory.overwrite
                if may_reuse and read_source_hash(self.directory.path / other) == self.compute_hash(image):
                    shutil.copyfile(self.directory.path / other, staging / name)
                    return 0, []
            converted = image.convert(self.config, self.class_names)
            with h5.open_h5_writer(staging / name) as file:
                file.attrs[SOURCE_ATTRIBUTE] = self.compute_hash(image)
                write_image(file, converted.image, self.config, Window.from_size(converted.image.size))
                h5.write_plane(file, "labels", converted.labels)
                file["labels"].attrs["instances"] = True
                if converted.classes is not None:
                    file["classes"] = converted.classes
                    write_class_names(file, self.class_names)
        return 1, converted.warnings

    def find_legacy_files(self, image: AnnotatedImage, file: str, unrecorded: Sequence[str]) -> dict[str, bool]:
        """Find the `unrecorded` files that the first release created from `image`, and whether each is up to date."""
        statuses: dict[str, bool] = {}
        for other in unrecorded:
            path = self.directory.path / other
            if not any(os.path.samefile(path, source) for source in image.sources if os.path.exists(source)):
                is_current = classify_legacy_image(
                    path, self.compute_hash(image), image, self.config, self.class_names, other == file
                )
                statuses |= {} if is_current is None else {other: is_current}
        return statuses


def _assign_file_names(images: Sequence[AnnotatedImage], validation_split: ValidationSplit) -> list[str]:
    """Return the output file of each image: in train/, val/ or test/ if there is a split, otherwise at the
    top level.
    """
    roles = [image.role for image in images]
    if validation_split.fraction and "val" in roles:
        raise InputError("The source has a validation set already. Omit --val-fraction.")
    training_indices = [position for position, role in enumerate(roles) if role == "train"]
    for index in select_validation_indices(
        [images[n].name for n in training_indices],
        validation_split.fraction,
        validation_split.seed,
        validation_split.group_pattern,
    ):
        roles[training_indices[index]] = "val"
    if not validation_split.fraction and set(roles) == {"train"}:
        roles = [""] * len(roles)
    return [os.path.join(role, truncate_name(image.name) + ".h5") for role, image in zip(roles, images, strict=True)]


def _assign_record_names(images: Sequence[AnnotatedImage]) -> list[str]:
    """Return the record name of each image. It includes the role only on a collision, so it is stable across splits."""
    counts = Counter(normalize_name(image.name) for image in images)
    return [truncate_name(f"{i.role}-{i.name}" if counts[normalize_name(i.name)] > 1 else i.name) for i in images]


def _plan_class_names(
    directory: OutputDirectory, classes: Sequence[str]
) -> tuple[tuple[str, ...], list[OutputSpec], dict[str, OutputRecord]]:
    """Merge `classes` into the class names of `directory`.

    Return the merged names, the output spec of class_names.json, and a record for that file if it has none.
    """
    if not classes:
        return (), [], {}
    existing: tuple[str, ...] = ()
    with suppress(InputError):  # a corrupt file is safe to ignore here: the planner does not allow replacing it
        existing = read_class_names(directory.path / CLASS_NAMES_FILE)
    names = merge_class_names(existing, classes)
    spec = OutputSpec(CLASS_NAMES_FILE, (CLASS_NAMES_FILE,), settings=hash_value(names))
    source_hashes = (read_source_hash(directory.path / file) for file in list_h5_files(directory.path))
    if existing and not directory.load_record(spec.name) and (existing == names or any(source_hashes)):
        return names, [spec], {spec.name: adopt_legacy_files(directory, spec, {spec.name: existing == names})}
    return names, [spec], {}


def _write_dataset(
    contents: DatasetContents,
    directory: OutputDirectory,
    config: Config,
    validation_split: ValidationSplit,
    layout_settings: object,
    workers: int | None,
) -> ConversionSummary:
    files = _assign_file_names(contents.images, validation_split)
    by_record = dict(zip(_assign_record_names(contents.images), zip(contents.images, files, strict=True), strict=True))
    with directory.hold_lock():
        names, class_name_specs, migrated = _plan_class_names(directory, contents.classes)
        converter = _Converter(
            directory, config, names, repr((get_read_options(config), config.classes, layout_settings))
        )
        class_indices = [names.index(class_name) for class_name in contents.classes]
        unrecorded, requested, specs = list_unrecorded_files(directory), set(files), []
        for name, (image, file) in by_record.items():
            settings = hash_value(
                (converter.settings if image.sources else converter.compute_hash(image), class_indices)
            )
            specs.append(OutputSpec(name, (file,), image.sources, settings, exclusive=True))
            candidates = {os.path.join(role, os.path.basename(file)) for role in SPLIT_DIRECTORIES} & unrecorded
            if legacy_files := converter.find_legacy_files(
                image, file, [f for f in candidates if f == file or f not in requested]
            ):
                migrated[name] = adopt_legacy_files(directory, specs[-1], legacy_files)
        plan = directory.create_plan(specs + class_name_specs, updated=migrated)
        begin_conversion(directory, plan)
        for spec in plan.pending:
            if spec.name not in by_record:
                with directory.stage_files(spec) as staging:
                    write_json(staging / CLASS_NAMES_FILE, dict(enumerate(names, 1)))
        tasks = [(*by_record[spec.name], spec) for spec in plan.pending if spec.name in by_record]
        return run_conversion(directory, plan, specs, converter.write_file, tasks, workers)


def prepare_dataset(
    dataset: SourceDataset, directory: OutputDirectory, validation_split: ValidationSplit, workers: int | None = None
) -> ConversionSummary:
    if dataset.layout == "bbbc039":
        dataset = replace(dataset, config=make_config(dataset.config.dump_explicit() | {"split_labels": True}))
    contents = list_contents(replace(dataset, has_custom_split=bool(validation_split.fraction)))
    source_directories = {os.path.dirname(file) for image in contents.images for file in image.record.files}
    check_output_directory(
        directory.path, [dataset.source if dataset.source.is_dir() else dataset.source.parent, *source_directories]
    )
    for warning in contents.warnings:
        log.warning("%s", warning)
    return _write_dataset(
        contents,
        directory,
        dataset.config,
        validation_split,
        (dataset.layout, dataset.region_name, contents.classes),
        workers,
    )


def prepare_synthetic(
    directory: OutputDirectory,
    count: int,
    size: int,
    config: Config,
    validation_split: ValidationSplit,
    workers: int | None = None,
) -> ConversionSummary:
    # These seeds are disjoint from those of synthetic training sources, so models have not seen these images.
    first_seed = (validation_split.seed + 1) * 10**9
    records = [SyntheticRecord(f"cells_{i:04}", seed=first_seed + i, size=size) for i in range(count)]
    return _write_dataset(
        DatasetContents([AnnotatedImage(r.image, r) for r in records]), directory, config, validation_split, (), workers
    )


def _open_source(source: str, config: Config) -> Image:
    return open_image(Path(source), get_read_options(config), config.in_channels)


def _compute_patch_hash(source: str, config: Config, patch_size: int) -> str:
    return compute_source_hash([source], get_read_options(config), config.channels, patch_size)


def _iter_patches(name: str, size: tuple[int, int], patch_size: int) -> Iterator[tuple[str, Window]]:
    """Yield the file name and window of each patch. The last of a row or column is shifted back to keep its
    full size.
    """
    for block in iter_blocks(size, patch_size):
        window = Window(block.bottom - patch_size, block.right - patch_size, block.bottom, block.right).clip(size)
        yield f"{name}_y{window.top}_x{window.left}.h5", window


def _write_patches(
    directory: OutputDirectory, config: Config, patch_size: int, spec: OutputSpec
) -> tuple[int, list[str]]:
    image, requested, written_count = _open_source(spec.sources[0], config), set(spec.files), 0
    source_hash = _compute_patch_hash(spec.sources[0], config, patch_size)
    with directory.stage_files(spec) as staging:
        for name, window in _iter_patches(spec.name, image.size, patch_size):
            raise_if_stopped()
            if name in requested and ((pixels := image.read(window)) != pixels[0, 0]).any():
                with h5.open_h5_writer(staging / name) as file:
                    file.attrs[SOURCE_ATTRIBUTE] = source_hash
                    write_image(file, image, config, window)
                written_count += 1
    return written_count, []


def prepare_patches(
    source: Path, directory: OutputDirectory, patch_size: int, config: Config, workers: int | None = None
) -> ConversionSummary:
    """Split images into patches. Skip blank patches, and remove those of a previous patch size."""
    files = filenames.expand_path(source)
    if not files:
        raise InputError(f"{source}: no images found. Specify a file, a directory or a glob.")
    if collisions := pairing.find_stem_collisions(files):
        raise InputError(f"These images would get the same names. Rename them:{format_list(collisions)}")
    check_output_directory(directory.path, {os.path.dirname(file) for file in files})
    for warning in pairing.describe_skipped_files([source], [*files, directory.path]):
        log.warning("%s", warning)
    images: dict[frozenset[str], tuple[str, ...]] = {}
    for file in files:  # a multi-file image counts once
        sources = add_linked_files([file])
        images.setdefault(frozenset(map(os.path.realpath, sources) if sources[1:] else sources), sources)
    with directory.hold_lock():
        unrecorded = defaultdict(list)
        for match in filter(None, map(_PATCH_NAME.fullmatch, sorted(list_unrecorded_files(directory)))):
            unrecorded[match["image"]].append((match[0], int(match["top"]), int(match["left"])))
        specs, unreadable, migrated = [], [], {}
        settings = hash_value((get_read_options(config), patch_size))
        for sources in images.values():
            name = truncate_name(filenames.get_stem(sources[0]), 32)
            try:
                image = _open_source(sources[0], config)
            except InputError as error:
                unreadable.append(str(error))
                continue
            patches = tuple(dict.fromkeys(patch for patch, _ in _iter_patches(name, image.size, patch_size)))
            specs.append(OutputSpec(name, patches, sources, settings, exclusive=True))
            statuses = {
                file: classify_legacy_patch(
                    directory.path / file, _compute_patch_hash(sources[0], config, patch_size), image, config, top, left
                )
                for file, top, left in unrecorded[name]
            }
            if adopted := {file: is_current for file, is_current in statuses.items() if is_current is not None}:
                migrated[name] = adopt_legacy_files(directory, specs[-1], adopted)
        plan = directory.create_plan(specs, files, updated=migrated)
        begin_conversion(directory, plan)
        summary = run_conversion(
            directory, plan, specs, partial(_write_patches, directory, config, patch_size), plan.pending, workers
        )
    summary.problems += unreadable
    return summary
