"""Discovery of the labelled images in an input directory, and their split into training, validation and test sets."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cpn.config.settings import Config
from cpn.config.types import DataSource
from cpn.data.joined_files import JoinedLabelledImages
from cpn.data.records import PlaneRecord, Record, SimulatedRecord, SyntheticRecord, list_plane_records
from cpn.io import filenames, pairing
from cpn.io.filenames import DirectoryListing, normalize_name
from cpn.io.images.stack import Image, Stack
from cpn.io.output_directory import OutputDirectory
from cpn.utils.channel_lists import Channel, InputChannels, collapse_group, to_group
from cpn.utils.errors import InputError
from cpn.utils.files import check_path

log = logging.getLogger(__name__)
#: The key under which `cpn suggest` stores the channels in its records.
CHANNELS_NOTE = "channels"
#: The number of evenly spaced files whose headers are read before a run.
MAX_HEADER_READS = 1000


@dataclass(frozen=True)
class Source:
    name: str
    role: str
    records: list[Record]
    repeats: int = 1
    draw: int | None = None


@dataclass
class InputListing:
    """The contents of an input directory."""

    sources: list[Source] = field(default_factory=list)
    #: Training rejects the directory if there are any.
    problems: list[str] = field(default_factory=list)
    #: The searched directories, and those of their files that are data or are named in a problem.
    directories: list[str] = field(default_factory=list)
    files: set[str] = field(default_factory=set)
    #: The number of files that "pattern" applies to, and the warnings from joining them.
    pattern_match_count: int = 0
    pattern_warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        """Warnings from "pattern", and about the other files in those directories."""
        return self.pattern_warnings + pairing.describe_skipped_files(self.directories, self.files)


def _collect_records(
    directory: DirectoryListing, config: Config, listing: InputListing, labels: DirectoryListing | None = None
) -> list[Record]:
    joiner, joined = None, {}
    if config.pattern is not None:
        joiner = JoinedLabelledImages(
            directory=directory, pattern=config.pattern, reduces_stacks=config.stack is not None
        )
    labelled = pairing.find_labelled_images(directory, labels, joiner)
    if joiner is not None:
        joined = joiner.joined
        listing.pattern_match_count += joiner.match_count
        listing.pattern_warnings += joiner.warnings
    listing.problems += labelled.problems
    listing.directories += labelled.directories
    listing.files |= labelled.files
    return [
        Record("labelled", joined[image].path if image in joined else image, *files, joined=joined.get(image))
        for image, *files in labelled.triples
    ]


def list_labelled_records(directory: DirectoryListing, problems: list[str], pattern: str | None = None) -> list[Record]:
    """Return the labelled images of `directory`. Problems with their file names are appended to `problems`."""
    return _collect_records(directory, Config(pattern=pattern), InputListing(problems=problems))


def _resolve_source_path(path: str, root: Path, suffixes: tuple[str, ...]) -> Path:
    """Look for a source's `path` in the input directory `root`, then in the working directory."""
    for candidate in (root / Path(path).expanduser(), Path(path).expanduser()):
        if candidate.exists() or filenames.expand_path(candidate, suffixes):
            return candidate
    raise InputError(f"{path}: nothing matches this source, in {root} or in the working directory. Correct the path.")


def _build_configured_source(spec: DataSource, index: int, root: Path, config: Config, listing: InputListing) -> Source:
    seeds = range(index * 10**6, index * 10**6 + spec.images)
    records: list[Record]
    if spec.kind == "simulated":
        records = [
            SimulatedRecord(f"simulated-{seed}", seed=seed, size=spec.size, objects=spec.objects) for seed in seeds
        ]
        return Source(f"simulated {spec.objects}", spec.role, records, spec.repeats, spec.draw)
    if spec.kind == "synthetic" or spec.path is None:
        records = [SyntheticRecord(f"synthetic-{seed}", seed=seed, size=spec.size) for seed in seeds]
        return Source("synthetic", spec.role, records, spec.repeats, spec.draw)
    path = _resolve_source_path(spec.path, root, filenames.H5_SUFFIXES)
    if spec.kind == "labelled" and path.is_dir():
        labels = DirectoryListing(_resolve_source_path(spec.labels, root, ())) if spec.labels else None
        records = _collect_records(DirectoryListing(path), config, listing, labels)
    elif spec.labels is not None:
        raise InputError(f'{path}: with "labels", "path" must be a directory of images.')
    else:
        records = [Record(spec.kind, file) for file in filenames.expand_path(path, filenames.H5_SUFFIXES)]
    if not records and not listing.problems:
        listing.problems.append(f"{path}: holds no {spec.kind} images. Correct the source, or remove it.")
    return Source(str(path), spec.role, records, spec.repeats, spec.draw)


def _find_conventional_sources(root: Path, config: Config, listing: InputListing) -> list[Source]:
    if not root.is_dir():
        check_path(root)
        raise InputError(
            f"{root}: no such input directory. Pass your data with -i DIR; docs/data.md shows the layouts."
        )
    top = DirectoryListing(root)
    challenge = top.find_subdirectory("neurips_data")
    candidates = [
        (challenge and challenge.find_subdirectory("train_labeled"), "train", config.neurips_reps),
        (top.find_subdirectory("external_data"), "train", 1),
        (top.find_subdirectory("train"), "train", 1),
        (top.find_subdirectory("val"), "val", 1),
        (top.find_subdirectory("validation_data"), "val", 1),
        (top.find_subdirectory("test"), "test", 1),
    ]
    # Images beside a `train` directory are not data, unless they have labels.
    has_top_level_data = (
        top.find_subdirectory("images")
        or top.find_subdirectory("labels", "masks")
        or pairing.filter_by_tag(top.list_files(), pairing.LABEL_TAG)
    )
    if has_top_level_data or not any(directory for directory, role, _ in candidates if role == "train"):
        candidates.insert(0, (top, "train", 1))
    listing.directories += [str(directory.path) for directory in (top, challenge) if directory]
    sources = [
        Source(str(directory.path), role, _collect_records(directory, config, listing), repeats)
        for directory, role, repeats in candidates
        if directory
    ]
    return [source for source in sources if source.records]


def list_input_directory(root: Path, config: Config) -> InputListing:
    """List the sources that `config` names, or else those of the input directory `root`."""
    listing, specs = InputListing(), list(config.data or [])
    if not specs:
        listing.sources += _find_conventional_sources(root, config, listing)
    if config.pseudo_labels is not None:
        specs.append(DataSource(kind="pseudo", path=config.pseudo_labels, draw=config.pseudo_labels_num))
    listing.sources += [
        _build_configured_source(spec, index, root, config, listing) for index, spec in enumerate(specs)
    ]
    if config.pattern is not None and not listing.pattern_match_count:
        listing.problems.insert(
            0,
            f"--pattern {config.pattern} matches none of the images in {root}. It is searched in whole paths, so a "
            "name starts after /, not at ^. Correct or remove it.",
        )
    if not listing.problems and not any(source.role == "train" for source in listing.sources):
        listing.problems.append(
            f"{root}: no labelled training images. Put them in train/images and train/labels, or convert a data set "
            "with cpn prepare; docs/data.md shows the layouts."
        )
    return listing


def find_sources(root: Path, config: Config) -> tuple[list[Source], list[str]]:
    """Return the sources and all problems with their file names. Skipped files are logged."""
    listing = list_input_directory(root, config)
    for warning in listing.warnings:
        log.warning("%s", warning)
    return listing.sources, listing.problems


def to_channels_setting(image: Image | Stack, inputs: Sequence[InputChannels]) -> list[Channel | list[Channel]]:
    """Return the value of "channels" that selects the channels `inputs` of `image`, by name if possible."""
    names = image.channel_names or ()
    has_unique_names = len({name.casefold() for name in names}) == image.channel_count
    keys: Sequence[Channel] = names if has_unique_names else range(image.channel_count)
    return [collapse_group([keys[index] for index in to_group(channels)]) for channels in inputs]


def read_suggested_channels(directories: Iterable[Path]) -> list[Channel | list[Channel]] | None:
    """Return the channels that `cpn suggest` recorded for the images still in `directories`, or None."""
    choices = {}
    for directory in dict.fromkeys(directories):
        for record in OutputDirectory(directory, "suggest").load_records().values():
            channels = record.notes.get(CHANNELS_NOTE)
            if isinstance(channels, list) and any((directory / file).exists() for file in record.files):
                choices[str(channels).casefold()] = directory, channels
    if not choices:
        return None
    (directory, channels), *others = choices.values()
    if others:
        raise InputError(
            f"{directory}: its images were annotated in different channels, {channels} and {others[0][1]}. Choose with "
            "--set channels=..., or keep them in separate directories."
        )
    return channels


@dataclass(frozen=True)
class DataSplit:
    train: list[Source]
    val: list[Record]
    test: list[Record]
    #: Whether validation takes its images from the training sources.
    held_out: bool = False

    @property
    def records(self) -> list[Record]:
        return [record for source in self.train for record in source.records] + self.val + self.test

    def describe(self) -> str:
        lines = []
        for source in self.train:
            line = f"Training on {_format_record_count(source.records)} of {source.name}"
            if source.draw:
                line += f", {source.draw} drawn per epoch"
            elif source.repeats > 1:
                line += f", {source.repeats} times"
            lines.append(line)
        return "\n".join([*lines, f"{len(self.val)} validation images, {len(self.test)} test images"])


def _format_record_count(records: list[Record]) -> str:
    if records[0].kind == "pseudo":
        return f"{len(records)} pseudo-labelled images"
    planes = [record for record in records if isinstance(record, PlaneRecord)]
    if not planes:
        return f"{len(records)} images"
    stack_count = len({record.parent_record for record in planes})
    return (
        f"{len(records)} images ({len(planes)} planes from {stack_count} {'stack' if stack_count == 1 else 'stacks'})"
    )


def select_evenly_spaced[T](items: Sequence[T], max_count: int | None) -> list[T]:
    """Return at most `max_count` evenly spaced `items`."""
    count = min(len(items), max_count or len(items))
    return [items[i * len(items) // count] for i in range(count)]


def get_group_key(name: str, pattern: str | None) -> str:
    if pattern is None:
        return normalize_name(name)
    if (match := re.search(pattern, name)) is None:
        raise InputError(
            f'{name}: this name does not match the group pattern "{pattern}". Make the pattern fit every image.'
        )
    return (match[1] if match.groups() else match[0]) or ""


def select_validation_indices(
    names: Sequence[str], fraction: float, seed: int, pattern: str | None, folds: int | None = None, index: int = 0
) -> set[int]:
    """Return the indices of the validation `names`: fold `index` of `folds`, or else `fraction`, rounded down."""
    members: dict[str, list[int]] = defaultdict(list)
    for name_index, name in enumerate(names):
        members[get_group_key(name, pattern)].append(name_index)
    hashes = {key: hashlib.md5(f"{seed}/{key!a}".encode(), usedforsecurity=False).digest() for key in members}
    groups = [members[key] for key in sorted(members, key=hashes.__getitem__)]
    if folds is not None:
        if len(groups) < folds:
            raise InputError(f'"folds" is {folds}, but there are only {len(groups)} images or groups. Use fewer folds.')
        parts: list[list[int]] = [[] for _ in range(folds)]
        for group in sorted(groups, key=len, reverse=True):
            min(parts, key=len).extend(group)
        return set(parts[index])
    target_count = int(fraction * len(names) + 1e-9)
    selected: set[int] = set()
    for group in groups:
        if len(selected) + len(group) <= target_count:
            selected.update(group)
    if target_count and not selected and len(groups) > 1:
        selected.update(sorted(groups, key=len)[0])
    return selected


def _expand_stacks(sources: list[Source], config: Config) -> list[Source]:
    """Replace stacks with their planes. All headers are read only if a sample of the files includes a stack."""
    records = list(dict.fromkeys(record for source in sources for record in source.records))
    sampled = {record for source in sources for record in select_evenly_spaced(source.records, MAX_HEADER_READS)}
    planes = {record: list_plane_records(record, config) for record in records if record in sampled}
    if all(record_planes == [record] for record, record_planes in planes.items()):
        return sources
    planes |= {record: list_plane_records(record, config) for record in records if record not in planes}
    return [replace(source, records=[plane for r in source.records for plane in planes[r]]) for source in sources]


def _select_adjacent_planes(planes: list[Record], fraction: float) -> list[Record]:
    """Select adjacent `planes` of the only stack. Its ends are often empty, and training needs its middle."""
    count = int(fraction * len(planes) + 1e-9)
    first = (len(planes) - count) // 3
    if count:
        log.warning(
            f"There is only one stack, so its planes {first} to {first + count - 1} validate. They resemble those "
            "that train, so their score overstates that on other stacks."
        )
    return planes[first : first + count]


def _select_validation_records(labelled: list[Record], config: Config) -> list[Record]:
    """Select the validation records. The planes of a stack share its name, so they stay in the same split."""
    if config.folds is None and len(labelled) > 1 and len({record.parent_record for record in labelled}) == 1:
        return _select_adjacent_planes(labelled, config.val_fraction)
    stems = [record.parent_record.name for record in labelled]
    selected = select_validation_indices(
        stems, config.val_fraction, config.split_seed, config.group_pattern, config.folds, config.fold
    )
    return [labelled[index] for index in sorted(selected)]


def split_sources(sources: list[Source], config: Config) -> DataSplit:
    """Group `sources` by role, and hold out validation images if there are none. With `folds`, hold out that fold."""
    sources = _expand_stacks(sources, config)
    train = [source for source in sources if source.role == "train"]
    val = [record for source in sources if source.role == "val" for record in source.records]
    test = [record for source in sources if source.role == "test" for record in source.records]
    if holds_out := config.folds is not None or not val:
        labelled = dict.fromkeys(record for source in train for record in source.records if record.kind != "pseudo")
        val = _select_validation_records(list(labelled), config)
        validation_records = set(val)
        train = [
            replace(source, records=[r for r in source.records if r not in validation_records]) for source in train
        ]
    return DataSplit([source for source in train if source.records], val, test, holds_out)
