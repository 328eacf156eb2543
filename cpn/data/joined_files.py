"""Pairing of label files with the images that the setting `pattern` joins from several files."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from cpn.io import filenames
from cpn.io.filenames import DirectoryListing, JoinLayout
from cpn.io.images.fields import FieldOfView
from cpn.io.output_directory import OutputDirectory
from cpn.io.pairing import LabelledImages
from cpn.utils.errors import format_list

#: The record note that marks an image as a complete OME-TIFF that `cpn suggest` encoded. Its value is the checksum of
#: the first source file.
EXPORT_NOTE = "export_of"


def list_exported_files(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that belong to an image with `EXPORT_NOTE`."""
    records = OutputDirectory(directory, "suggest").load_records().values()
    return {file for record in records if record.notes.get(EXPORT_NOTE) for file in record.files}


def _list_nested_images(directory: DirectoryListing) -> list[str]:
    """Return the image files in all subdirectories of `directory`."""
    children = [DirectoryListing(directory.path / name) for name in directory.subdirectories]
    return [file for child in children for file in (*child.list_files(), *_list_nested_images(child))]


def _split_into_planes(image: FieldOfView) -> list[FieldOfView]:
    """Return one field for each T and Z index of the joined files. All keep the name of `image`."""
    assert image.join is not None
    channel_count = image.join.shape[2]
    layout = JoinLayout("C" if "C" in image.join.axes else "", (1, 1, channel_count), image.join.channel_names)
    plane_files = (image.files[start : start + channel_count] for start in range(0, len(image.files), channel_count))
    return [replace(image, path=files[0], files=files, join=layout) for files in plane_files]


def _get_placeholder_path(image: FieldOfView) -> str:
    """Return the path that represents all files of `image` in pairing and in messages. Its stem is the image name."""
    return os.path.join(os.path.dirname(image.path), f"{image.name}.*")


@dataclass(kw_only=True)
class JoinedLabelledImages(LabelledImages):
    """The labelled images of `directory`, joined by `pattern` as in prediction.

    A label file is named after the joined image or after one of its files. An image file that `pattern` does not match
    is a complete image.
    """

    directory: DirectoryListing
    pattern: str
    #: Whether the setting `stack` reduces each stack to one image. If not, labels named after a file cover its plane.
    reduces_stacks: bool = False
    #: The joined image for each image path in `triples` that represents one.
    joined: dict[str, FieldOfView] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: The number of files that `pattern` matches or that `cpn suggest` has already joined.
    match_count: int = 0

    def add_files(self, images: list[str], labels: list[str], classes: list[str], contour_files: list[str]) -> None:
        compiled, exported = filenames.compile_pattern(self.pattern), list_exported_files(self.directory.path)
        image_directory = self.directory.find_subdirectory("images")
        candidates = [file for file in images if os.path.basename(file) not in exported]
        self.match_count += len(images) - len(candidates)
        candidates += _list_nested_images(image_directory) if image_directory else []
        matching = [file for file in candidates if compiled.search(os.path.abspath(file))]
        fields = self._join_files(matching) if matching else []
        self.match_count += len(matching)
        self.files.update(matching)
        unmatched = sorted(set(images) - set(matching))
        probe = LabelledImages()
        aliases = [_get_placeholder_path(image) for image in fields if image.join]
        probe.add_files([*unmatched, *matching, *aliases], labels, classes, contour_files)
        labelled_paths = {image for image, _, _ in probe.triples}
        # Unlabelled files that `pattern` does not match, such as thumbnails, are skipped as in prediction.
        paths = [file for file in unmatched if not matching or file in labelled_paths]
        for image in fields:
            paths += self._register_field(image, labelled_paths) if image.join else [image.path]
        super().add_files(sorted(paths), labels, classes, contour_files)

    def _join_files(self, files: list[str]) -> list[FieldOfView]:
        """Group `files` by their absolute paths, as prediction does. Incomplete images are added to `problems`."""
        paths, failed = {os.path.abspath(file): file for file in files}, dict[str, str]()
        groups = filenames.group_files(list(paths), self.pattern, failed, self.warnings)
        self.problems += failed.values()
        return [
            FieldOfView(paths[group.files[0]], group.name, tuple(map(paths.__getitem__, group.files)), join=group.join)
            for group in groups
        ]

    def _register_field(self, image: FieldOfView, labelled_paths: Collection[str]) -> list[str]:
        """Add `image` or its labelled planes to `joined`, and return the paths by which they pair with labels."""
        placeholder, paths = _get_placeholder_path(image), []
        is_labelled_by_file = any(file in labelled_paths for file in image.files)
        is_split = is_labelled_by_file and placeholder not in labelled_paths and not self.reduces_stacks
        for part in _split_into_planes(image) if is_split else [image]:
            aliases = [path for path in (placeholder, *part.files) if path in labelled_paths]
            if len(aliases) > 1:
                self.problems.append(
                    f"The image {image.name} has a label file for each of these. Keep one:{format_list(aliases)}"
                )
            for path in aliases if is_labelled_by_file else [placeholder]:
                if self.joined.setdefault(path, part) is not part:
                    self.problems.append(
                        f"{part.path} and {self.joined[path].path} belong to different images that --pattern both "
                        f"names {image.name}. Name each label file after one of its image's files."
                    )
                paths.append(path)
        return paths
