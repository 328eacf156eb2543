"""Selection of the channels that a model receives: user-specified, matched by name, or inferred from the pixels."""

from collections.abc import Sequence

import numpy as np

from cpn.io.images.stack import Image, Stack
from cpn.prediction.channel_features import compute_channel_features
from cpn.prediction.detectors.interface import LoadedModel
from cpn.transforms.channels import (
    ChannelSelection,
    convert_to_grey,
    format_channels,
    is_grey_as_rgb,
    is_photograph,
    resolve_channel_indices,
)
from cpn.transforms.stains import (
    ChannelFeatures,
    find_channels_for_role,
    is_histology_section,
    is_single_stain,
    is_stain_of_all_nuclei,
)
from cpn.utils.channel_lists import GROUP_SEPARATOR, InputChannels, collapse_group, flatten_channels, has_group
from cpn.utils.errors import InputError
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: Minimum `ChannelFeatures.nuclear_score` of a nuclear stain.
_MIN_NUCLEAR_SCORE = 0.3
#: The selection is ambiguous if a second channel reaches this fraction of the best nuclear score.
_AMBIGUOUS_SCORE_RATIO = 0.85
#: A channel with the name of a DNA dye is tied with the best channel from this fraction of its nuclear score.
_DYE_SCORE_RATIO = 0.5
#: Minimum `ChannelFeatures.outline_score` of a marker. In an experiment, it must outline cells in this fraction of
#: the sampled images.
_MIN_OUTLINE_SCORE = 0.24
#: An image with this many channels is a marker panel.
MIN_PANEL_CHANNELS = 6
#: An experiment shows only nuclei if more than this fraction of its sampled images does.
_MIN_NUCLEAR_SHAPE_SCORE = 0.5


def _match_training_channels(model: LoadedModel, image: Image | Stack) -> ChannelSelection | None:
    """Match the image's channels to the model's training channels by name. Return None if no name matches.

    A combined input gets those of its channels that the image has.
    """
    training_names, names = model.metadata.channel_names or [], [name.casefold() for name in image.channel_names or ()]
    expected_names = [name.casefold() for name in training_names]
    groups = [[name] if name.casefold() in names else name.split(GROUP_SEPARATOR) for name in training_names]
    marker_names = [name for group in groups for name in group]
    index_by_name = {
        name: names.index(name.casefold())
        for name in marker_names
        if names.count(name.casefold()) == 1 >= expected_names.count(name.casefold())
    }
    if not index_by_name:
        return None
    matches = [[index_by_name[name] for name in group if name in index_by_name] for group in groups]
    missing_names = [name for name in marker_names if name not in index_by_name]
    stored_indices = [
        index for index in model.metadata.channels or () if isinstance(index, int) and index < image.channel_count
    ]
    unmatched_indices = [
        index for index in stored_indices or range(image.channel_count) if index not in index_by_name.values()
    ]
    if len(unmatched_indices) == matches.count([]):
        matches = [match or [unmatched_indices.pop(0)] for match in matches]
    # Missing trailing input channels are filled in.
    inputs = [collapse_group(match) for match in matches if match]
    if not all(matches[: len(inputs)]):
        raise InputError(
            f"{image.path}: has no channel named {', '.join(missing_names)}. The model was trained on "
            f"""{", ".join(training_names)}. Select one channel for each, in that order: --set 'channels=["A","B"]'."""
        )
    if not missing_names:
        return ChannelSelection(inputs, "name")
    warning = WarningCode.CHANNEL_MISSING.create_warning(
        missing=", ".join(missing_names), expected=", ".join(training_names), channels=format_channels(image, inputs)
    )
    return ChannelSelection(inputs, "name", warning)


def _check_training_channels(
    model: LoadedModel, image: Image | Stack, indices: list[InputChannels]
) -> ImageWarning | None:
    """Return a warning if channels that were selected by position may differ from the training channels."""
    training_channel_count, training_names = model.metadata.trained_channels, model.metadata.channel_names
    if training_channel_count is not None and training_channel_count < len(indices) <= model.detector.in_channels:
        return WarningCode.MORE_CHANNELS.create_warning(count=len(indices), expected_count=training_channel_count)
    if not training_names or image.channel_count == len(training_names) == 1:
        return None
    expected, channels = ", ".join(training_names), format_channels(image, indices)
    if len(indices) < len(training_names) and not image.is_rgb:
        missing_count = len(training_names) - len(indices)
        return WarningCode.CHANNEL_MISSING.create_warning(missing=missing_count, expected=expected, channels=channels)
    if image.channel_names:
        return WarningCode.OTHER_CHANNEL_NAMES.create_warning(expected=expected, channels=channels)
    return None


def _is_built_in_cell_model(model: LoadedModel) -> bool:
    return model.is_built_in and (model.metadata.channel_roles or [])[:1] == ["cells"]


def needs_channel_features(model: LoadedModel, image: Image | Stack) -> bool:
    """Return whether channel selection may depend on pixel content. Reads no pixels."""
    has_choice = image.channel_count > 1 or _is_built_in_cell_model(model)
    return bool(model.metadata.channel_roles) and model.metadata.channels is None and has_choice


def match_stain_names(image: Image | Stack) -> dict[str, int] | None:
    """Return the channel of each role if the names of two channels are those of a DNA dye and of a cell stain."""
    names = image.channel_names or ()
    nuclear_indices, cell_indices = (find_channels_for_role(role, names) for role in ("nuclei", "cells"))
    if len(names) != 2 or [*nuclear_indices, *cell_indices] not in ([0, 1], [1, 0]) or len(cell_indices) != 1:
        return None
    is_dye = is_stain_of_all_nuclei(names[nuclear_indices[0]])
    return {"nuclei": nuclear_indices[0], "cells": cell_indices[0]} if is_dye else None


def _select_nuclear_channel(names: Sequence[str], features: Sequence[ChannelFeatures]) -> tuple[int, bool]:
    """Return the channel with the highest nuclear score, and whether that is ambiguous. `names` break ties."""
    scores = [channel_features.nuclear_score for channel_features in features]
    best, *others = sorted(range(len(scores)), key=lambda index: -scores[index])
    named_indices = find_channels_for_role("nuclei", names)
    has_dye = any(map(is_stain_of_all_nuclei, names))
    min_tied_score = (_DYE_SCORE_RATIO if has_dye else _AMBIGUOUS_SCORE_RATIO) * scores[best]
    if tied_indices := [index for index in named_indices if scores[index] >= min_tied_score]:
        return max(tied_indices, key=scores.__getitem__), False
    if has_dye and scores[best] < _MIN_NUCLEAR_SCORE:  # no channel shows nuclei
        return named_indices[0], False
    # A panel usually has several equivalent stains of all nuclei.
    has_close_runner_up = len(scores) < MIN_PANEL_CHANNELS and scores[others[0]] > _AMBIGUOUS_SCORE_RATIO * scores[best]
    is_weak = 0 < scores[best] < _MIN_NUCLEAR_SCORE and any(features[other].coverage for other in others)
    return best, has_dye or has_close_runner_up or is_weak


def _select_cell_channels(
    image: Image, nuclear_index: int | None, features: Sequence[ChannelFeatures]
) -> tuple[InputChannels, bool]:
    """Return the channels that outline cells, excluding `nuclear_index`, and whether the selection is ambiguous."""
    others = [index for index in range(image.channel_count) if index != nuclear_index]
    stained = [index for index in others if features[index].coverage] or others
    named_indices = [index for index in find_channels_for_role("cells", image.channel_names or ()) if index in stained]
    markers = [index for index in others if features[index].outline_score >= _MIN_OUTLINE_SCORE]
    # Outside a panel, a stain with the name of a cell stain labels all cells, and the other channels are readouts.
    if image.channel_count < MIN_PANEL_CHANNELS and named_indices:
        markers = [index for index in markers if index in named_indices]
    if markers and nuclear_index is not None:
        return collapse_group(markers), False
    candidates = named_indices or stained
    return max(candidates, key=lambda index: features[index].coverage), len(candidates) > 1


def _assign_roles(roles: Sequence[str], image: Image, features: Sequence[ChannelFeatures]) -> ChannelSelection:
    """Assign a channel to each role by its `features` and its name."""
    indices_by_role = {role: find_channels_for_role(role, image.channel_names or ()) for role in ("nuclei", "cells")}
    nuclear_index, is_ambiguous = _select_nuclear_channel(image.channel_names or (), features)
    indices: list[InputChannels] = [nuclear_index]
    if roles[0] == "cells":
        # An unnamed channel counts as nuclear only if it scores high enough and another channel remains for the cells.
        has_nuclei = nuclear_index in indices_by_role["nuclei"] or (
            features[nuclear_index].nuclear_score >= _MIN_NUCLEAR_SCORE
            and sum(channel_features.coverage > 0 for channel_features in features) > 1
        )
        cell_channels, is_cell_channel_ambiguous = _select_cell_channels(
            image, nuclear_index if has_nuclei else None, features
        )
        indices = [cell_channels, nuclear_index] if has_nuclei and len(roles) > 1 else [cell_channels]
        may_be_nuclei = (
            cell_channels == nuclear_index
            and nuclear_index not in indices_by_role["cells"]
            and features[nuclear_index].nuclear_score >= _MIN_NUCLEAR_SCORE
        )
        is_ambiguous = is_cell_channel_ambiguous or (is_ambiguous if has_nuclei else may_be_nuclei)
    by_name = any(indices_by_role[role] == [index] for role, index in zip(roles, indices, strict=False))
    selection = ChannelSelection(indices, "name" if by_name else "look", roles=roles[: len(indices)])
    if not is_ambiguous:
        return selection
    warning = WarningCode.CHANNEL_UNCLEAR.create_warning(role=roles[0], selection=selection.describe(image))
    return selection._replace(warning=warning)


def select_channels_by_role(
    roles: Sequence[str], image: Image, features: Sequence[ChannelFeatures] | None = None
) -> ChannelSelection:
    """Select the channels of a plane that match `roles`, or all channels if they are the components of a
    colour image.
    """
    if index_by_role := match_stain_names(image):
        roles = roles if roles[0] == "cells" else roles[:1]
        return ChannelSelection([index_by_role[role] for role in roles], "name", roles=roles)
    if image.channel_count == 3 and not any(find_channels_for_role(role, image.channel_names or ()) for role in roles):
        if is_grey_as_rgb(image):
            return ChannelSelection([0], "all")
        if is_photograph(image) or is_single_stain(image):
            return ChannelSelection([0, 1, 2], "all")
    return _assign_roles(roles, image, features or compute_channel_features(image))


def _check_cell_channel(roles: Sequence[str] | None, image: Image, indices: list[InputChannels]) -> ImageWarning | None:
    """Return a warning if a whole-cell model receives a nuclear stain as its cell channel."""
    if not roles or roles[0] != "cells" or has_group(indices):
        return None
    named_indices = find_channels_for_role("nuclei", image.channel_names or ())
    is_nuclear = indices[0] in named_indices
    if len(indices) == 2 and not any(index in named_indices for index in indices):
        inferred = select_channels_by_role(roles, image)
        is_nuclear = inferred.indices == indices[::-1] and inferred.warning is None
    if not is_nuclear:
        return None
    return WarningCode.NUCLEI_TAKEN_FOR_CELLS.create_warning(channel=format_channels(image, indices[:1]))


def _shows_only_nuclei(image: Image, selection: ChannelSelection, features: Sequence[ChannelFeatures] | None) -> bool:
    """Return whether the selected channels are one nuclear stain, by its name or else by the shapes of its objects."""
    indices = flatten_channels(selection.inputs)
    if len(selection.roles) > 1 or (len(indices) == 3 and is_photograph(image)):
        return False
    names = [image.channel_names[index] for index in indices] if image.channel_names else []
    if find_channels_for_role("cells", names):
        return False
    if len(names) == 1 and find_channels_for_role("nuclei", names):
        return True
    if features is None and selection.reason == "all" and image.channel_count == 3:
        image, indices = convert_to_grey(image), [0]
    features = features or compute_channel_features(image)
    return max(features[index].nuclear_shape_score for index in indices) > _MIN_NUCLEAR_SHAPE_SCORE


def _reject_unsupported_image(
    image: Image, selection: ChannelSelection, features: Sequence[ChannelFeatures] | None
) -> None:
    """Raise `InputError` if the built-in model for whole cells would get an H&E section or only a nuclear stain."""
    if len(selection.inputs) == 3 and is_histology_section(image):
        cause = "is an H&E section"
    elif _shows_only_nuclei(image, selection, features):
        cause = "shows only a nuclear stain"
    else:
        return
    raise InputError(
        f"{image.path}: {cause}, in which a built-in model cannot find whole cells. Use the model nuclei2, with --ring "
        f"for the cytoplasm. To continue regardless, select a channel, as in --set channels={selection.indices[0]}."
    )


def select_channels(
    model: LoadedModel, image: Image, user_specified: bool, features: Sequence[ChannelFeatures] | None = None
) -> ChannelSelection:
    """Select the channels of a plane for `model`. `user_specified` means that the user set the model's `channels`.

    `features` are those of the image's experiment. By default they are computed from `image` when needed.
    """
    selection = _select_channels(model, image, user_specified, features)
    if _is_built_in_cell_model(model) and not user_specified:
        _reject_unsupported_image(image, selection, features)
    return selection


def _select_channels(
    model: LoadedModel, image: Image, user_specified: bool, features: Sequence[ChannelFeatures] | None
) -> ChannelSelection:
    metadata, roles = model.metadata, model.metadata.channel_roles
    if not user_specified and (selection := _match_training_channels(model, image)):
        return selection
    if not user_specified and roles and metadata.channels is None and image.channel_count > 1:
        return select_channels_by_role(roles, image, features)
    indices = resolve_channel_indices(image, metadata.channels, model.detector.in_channels)
    warning = _check_cell_channel(roles, image, indices)
    if user_specified:
        return ChannelSelection(indices, "given", warning)
    reason = "model" if metadata.channels else "all"
    return ChannelSelection(indices, reason, warning or _check_training_channels(model, image, indices))


def average_channel_features(features: Sequence[Sequence[ChannelFeatures]]) -> list[ChannelFeatures]:
    """Average each channel's features over several images. A channel that is empty in some images scores lower."""
    return [ChannelFeatures(*values) for values in np.mean(features, axis=0).tolist()]
