"""The data in `.cpn/objects` from which a later job adds formats and changes classes, without the network.

A cache file is a sequence of NumPy arrays. It is valid only if the image's record has its checksum.
"""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cpn.distributed.context import Context
from cpn.io.images.stack import Stack
from cpn.io.manifest import OutputRecord, OutputSpec
from cpn.io.output_directory import MANIFEST_DIRECTORY
from cpn.io.signatures import compute_checksum
from cpn.measurement.object_store import (
    LabelledPlanes,
    ObjectStore,
    PlaneObjects,
    PlaneSpool,
    ResultPlane,
    SpooledPlanes,
)
from cpn.measurement.objects import Objects, SearchRegion
from cpn.measurement.preprocessing import Preprocessing
from cpn.measurement.result import Result
from cpn.prediction.network_input import restore_input
from cpn.prediction.segment import PredictionInput
from cpn.prediction.segmenter import Segmenter
from cpn.transforms.channels import ChannelSelection
from cpn.utils.image_warnings import ImageWarning, WarningCode

CacheKind = Literal["contours", "regions"]
_FORMAT_VERSION = 2
_CHUNK_SIZE = 2**14


def _get_path(directory: Path, name: str, kind: CacheKind) -> Path:
    return directory / MANIFEST_DIRECTORY / "objects" / f"{name}.{kind}"


def _create_note(path: Path, settings: str, state: str | None) -> list[Any]:
    return [_FORMAT_VERSION, settings, state, compute_checksum(path)]


def _save_arrays(directory: Path, spec: OutputSpec, kind: CacheKind, arrays: Iterable[np.ndarray]) -> dict[str, Any]:
    """Write a cache file, and return the notes for the record of `spec`."""
    path = _get_path(directory, spec.name, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for array in arrays:
            # Given a real file, NumPy raises an OSError without the errno that identifies a full disk.
            np.save(buffer := io.BytesIO(), array, allow_pickle=False)
            file.write(buffer.getbuffer())
    return {f"cached_{kind}": _create_note(path, spec.settings, spec.sources_hash)}


def _load_arrays(directory: Path, name: str, kind: CacheKind) -> Iterator[np.ndarray]:
    with _get_path(directory, name, kind).open("rb") as file:
        while file.peek(1):
            yield np.load(file, allow_pickle=False)


def is_cached(
    directory: Path, name: str, kind: CacheKind, record: OutputRecord, settings: str, state: str | None
) -> bool:
    """Return whether the cache file is intact, and has the version `settings` and `state` of a `WrittenFile`."""
    note = record.notes.get(f"cached_{kind}")
    return note is not None and note == _create_note(_get_path(directory, name, kind), settings, state)


def save_region_members(directory: Path, spec: OutputSpec, result: Result) -> dict[str, Any]:
    members = result.list_region_members()
    arrays = np.array(list(map(len, members)), np.int64), np.concatenate([np.zeros(0, np.int64), *members])
    return _save_arrays(directory, spec, "regions", arrays)


def load_region_members(directory: Path, name: str) -> Sequence[np.ndarray]:
    """Return the object rows of each row of the image's region table."""
    lengths, rows = _load_arrays(directory, name, "regions")
    return np.split(rows, lengths.cumsum())[:-1]


def _iter_plane_arrays(planes: LabelledPlanes, layer_index: int, stack: Stack) -> Iterator[np.ndarray]:
    """Yield, for each chunk of objects: (`layer_index`, t, z), their rows, and the fields of `Objects`."""
    for t, z in np.ndindex(stack.frames, stack.depth):
        plane = planes[t, z]
        for indices in np.array_split(np.arange(len(plane.rows)), len(plane.rows) // _CHUNK_SIZE + 1):
            objects = replace(plane.plane_labels.objects[indices], contours=plane.plane_labels.read_contours(indices))
            yield from (np.array([layer_index, t, z]), plane.rows[indices])
            yield from (getattr(objects, field.name) for field in fields(Objects))


def save_contours(directory: Path, spec: OutputSpec, result: Result) -> dict[str, Any]:
    """Save the contours of the objects and of their nuclei, with the preprocessing, channels and warnings.

    `result` must not have been measured yet, since measuring the restored result adds its warnings again.
    """
    assert result.network_input is not None
    selections = [item._replace(warning=None) for item in result.network_input.channel_selections]
    header = np.array(json.dumps([result.preprocessing.to_json(), selections, result.warnings, result.warning_frames]))
    layers = [result.planes] if result.nuclei is None else [result.planes, result.nuclei]
    arrays = (_iter_plane_arrays(planes, index, result.stack) for index, planes in enumerate(layers))
    return _save_arrays(directory, spec, "contours", chain([header, result.object_ids], *arrays))


def _load_planes(
    chunks: Iterable[Sequence[np.ndarray]], stack: Stack, is_stitched: bool, directory: Path, resources: ExitStack
) -> LabelledPlanes:
    """Invert `_iter_plane_arrays`. Temporary files are created in `directory`, and closed by `resources`."""
    if stack.frames * stack.depth == 1 and not is_stitched:  # the contours of a slide stay on disk
        store = resources.enter_context(closing(ObjectStore(stack.size, 0, directory)))
        for chunk in chunks:
            store.add(Objects(*chunk[2:]))
        store.suppress_duplicates(np.inf)
        return {(0, 0): ResultPlane(0, 0, store, np.arange(len(store)))}
    spool = resources.enter_context(closing(PlaneSpool(directory)))
    for (_, t, z), group in groupby(chunks, lambda chunk: chunk[0].tolist()):
        _, rows, *columns = map(np.concatenate, zip(*group, strict=True))
        spool[t, z] = PlaneObjects(Objects(*columns), rows)
    return SpooledPlanes(spool, stack.size)


def load_result(
    directory: Path, name: str, opened_input: PredictionInput, segmenter: Segmenter, context: Context
) -> Result:
    """Return the cached contours of an image as a `Result`, which the caller must close."""
    stack, arrays = opened_input.stack, _load_arrays(directory, name, "contours")
    options, header, object_ids = segmenter.options.convert_to_pixels(stack), next(arrays).item(), next(arrays)
    preprocessing, channels, warnings, warning_frames = json.loads(header)
    selections = [ChannelSelection(*values) for values in channels]
    network_input = restore_input(
        segmenter.with_options(options), stack, Preprocessing.from_json(preprocessing), selections
    )
    layers = groupby(batched(arrays, 2 + len(fields(Objects))), lambda chunk: chunk[0][0])
    with ExitStack() as resources:
        planes, *nuclei = (
            _load_planes(chunks, stack, options.z == "stitch", directory, resources) for _, chunks in layers
        )
        return Result(
            stack,
            planes,
            object_ids,
            options,
            class_names=tuple(segmenter.metadata.class_names or ()),
            network_input=network_input,
            warnings=[ImageWarning(WarningCode(code), text) for code, text in warnings],
            warning_frames={WarningCode(code): frames for code, frames in warning_frames.items()},
            parents=opened_input.parents,
            nuclei=nuclei[0] if nuclei else None,
            region_of_interest=SearchRegion(stack, options.region, opened_input.mask),
            columns=opened_input.columns,
            preprocessing=network_input.preprocessing,
            threads=context.threads,
            context=context,
            resources=resources.pop_all(),
        )
