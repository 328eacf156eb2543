"""The settings and the metadata that a run inherits from its checkpoint."""

import itertools
import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cpn.config.model_metadata import ModelMetadata
from cpn.config.settings import Config, make_config
from cpn.data.records import Example, Record, list_plane_records
from cpn.data.splits import (
    Source,
    select_evenly_spaced,
    to_channels_setting,
)
from cpn.models.locate import resolve_model_path
from cpn.prediction.channel_selection import select_channels_by_role
from cpn.transforms.channels import resolve_channel_indices
from cpn.utils.channel_lists import GROUP_SEPARATOR, Channel, collapse_group, flatten_channels
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)
#: The number of training files opened to test whether the checkpoint's read options apply to them.
_MAX_PROBED_FILES = 16
#: Maximum ratios at which pixel sizes count as equal, and at which object diameters cause no warning.
_PIXEL_SIZE_TOLERANCE, _DIAMETER_TOLERANCE = 1.1, 2.0


def is_open_key(config: Config, key: str) -> bool:
    """Return whether `config` omits `key` or sets it to "auto"."""
    return key not in config.model_fields_set or getattr(config, key) == "auto"


def _open_records(
    config: Config, records: Sequence[Record], overrides: dict[str, Any]
) -> tuple[list[Example], list[Any]]:
    """Open `records` with `overrides` applied to `config`. Return the examples and the input channels of each."""
    config = make_config(config.dump_explicit() | overrides | {"classes": 2})
    examples = [list_plane_records(record, config)[0].open(config) for record in records]
    return examples, [
        resolve_channel_indices(example.image, config.channels, config.in_channels) for example in examples
    ]


def _select_channels_by_role(
    config: Config, roles: Sequence[str], records: Sequence[Record], overrides: dict[str, Any]
) -> list[Channel | list[Channel]] | None:
    """Return the channels that prediction selects for `roles` in most `records`, by name if they have names.

    Return None if the selection omits a channel although the network has enough inputs: the new labels may mark other
    structures.
    """
    settings: list[list[Channel | list[Channel]] | None] = []
    with suppress(InputError):
        for example in _open_records(config, records, overrides | {"channels": [0]})[0]:
            image = example.image
            selection = select_channels_by_role(roles, image) if image.channel_count > 1 else None
            if (
                selection is None
                or not selection.roles
                or len(flatten_channels(selection.inputs)) < image.channel_count <= config.in_channels
            ):
                settings.append(None)
            else:
                settings.append(to_channels_setting(image, selection.inputs))
    return max(settings, key=settings.count, default=None)


def _inherit_read_options(
    config: Config, stored: ModelMetadata, records: Sequence[Record], same_in_channels: bool
) -> tuple[dict[str, Any], list[Example]]:
    """Return those of the checkpoint's `channels`, `axes` and `stack` that apply to `records`, and the opened examples.

    Channels are matched by name, else by index, else by role. `axes` and `stack` are inherited only if the files cannot
    be read without them.
    """

    def list_candidates(key: str, *values: Any) -> list[dict[str, Any]]:
        return [{key: value} for value in values if value is not None and is_open_key(config, key)]

    groups = [collapse_group(name.split(GROUP_SEPARATOR)) for name in stored.channel_names or ()] or None
    by_name = list_candidates("channels", stored.channel_names, groups) if same_in_channels else []
    by_index = list_candidates("channels", stored.channels) if same_in_channels else []
    for axes, stack in itertools.product(
        [{}, *list_candidates("axes", stored.axes)], [{}, *list_candidates("stack", stored.stack)]
    ):
        compatible, by_role = [], []
        if stored.channel_roles and same_in_channels and is_open_key(config, "channels"):
            by_role = list_candidates(
                "channels", _select_channels_by_role(config, stored.channel_roles, records, axes | stack)
            )
        for channels in (*by_name, *by_index, *by_role, {}):
            with suppress(InputError):
                compatible.append((channels, *_open_records(config, records, axes | stack | channels)))
        if compatible:
            # Among equivalent candidates, prefer one without names: it also applies to unnamed channels.
            channels, examples, _ = next(
                candidate for candidate in reversed(compatible) if candidate[2] == compatible[0][2]
            )
            return axes | stack | channels, examples
    return {}, []


def _inherit_scale(config: Config, stored: ModelMetadata, examples: Sequence[Example]) -> dict[str, Any]:
    """Return the checkpoint's `diameter` and its `rescale`, which is corrected for the pixel size as in prediction."""
    diameter = stored.diameter if stored.auto_diameter else None
    values: dict[str, Any] = {"diameter": diameter} if is_open_key(config, "diameter") else {}
    if not is_open_key(config, "rescale") or (config.rescale == "auto" and not values and config.diameter != diameter):
        return values
    rescale = stored.rescale
    sizes = [math.sqrt(math.prod(size)) for example in examples if (size := example.image.pixel_size)]
    if stored.pixel_size is not None and sizes and len(sizes) == len(examples):
        ratio = statistics.median(sizes) / stored.pixel_size
        if max(ratio, 1 / ratio) > _PIXEL_SIZE_TOLERANCE and 1 / 16 <= rescale * ratio <= 16:
            rescale = round(rescale * ratio, 4)
    return values | {"rescale": rescale}


def inherit_settings(config: Config, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the checkpoint's values for the keys that `config` omits or sets to "auto"."""
    from cpn.models import model_file  # imports torch

    checkpoint = model_file.load_model_file(resolve_model_path(str(config.checkpoint)))
    stored, in_channels = checkpoint.metadata, checkpoint.architecture.kwargs["in_channels"]
    values: dict[str, Any] = {"in_channels": in_channels} if is_open_key(config, "in_channels") else {}
    if is_open_key(config, "data_norm_method"):
        values["data_norm_method"] = stored.data_norm_method or "cstm"
    records = select_evenly_spaced(
        [record for source in sources if source.role == "train" for record in source.records], _MAX_PROBED_FILES
    )
    partial_config = make_config(config.dump_explicit() | values)
    read_options, examples = _inherit_read_options(
        partial_config, stored, records, partial_config.in_channels == in_channels
    )
    values |= read_options
    if stored.data_norm_method is not None:  # files saved by celldetection store no scale
        values |= _inherit_scale(config, stored, examples)
    return values


def inherit_metadata(stored: ModelMetadata, new: ModelMetadata, same_classes: bool) -> ModelMetadata:
    """Return `new`, the metadata of this run's settings and images, completed with the checkpoint's `stored` fields."""
    fields = {key: getattr(new, key) for key in new.model_fields_set}
    if new.channel_names is None and new.trained_channels == stored.trained_channels:
        del fields["channel_names"]
    if new.class_names is None and same_classes:
        del fields["class_names"]
    return stored.replace_fields(**fields)


def warn_if_input_differs(stored: ModelMetadata, new: ModelMetadata) -> None:
    """Warn if the channel order or the object diameter in `new` differs from that of the checkpoint, `stored`."""
    stored_names, new_names = ([name.casefold() for name in metadata.channel_names or ()] for metadata in (stored, new))
    if any(name in stored_names and stored_names.index(name) != index for index, name in enumerate(new_names)):
        log.warning(
            f"The checkpoint's channels are {stored.channel_names}, but the data's are {new.channel_names}. "
            'Set "channels" to the order of the checkpoint.'
        )
    if stored.diameter and new.diameter and not new.auto_diameter:
        factor = stored.diameter / new.diameter
        if max(factor, 1 / factor) > _DIAMETER_TOLERANCE:
            log.warning(
                f"The checkpoint was trained on objects of {stored.diameter:.0f} pixels in diameter, but the data has "
                f'{new.diameter:.0f}. It adapts faster with "rescale": {new.rescale * factor:.2g}.'
            )
