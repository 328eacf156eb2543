"""Lists of channels with one entry per network input. An inner list is a group of channels that are combined."""

from collections.abc import Iterable

#: A channel's zero-based index, or its name.
type Channel = int | str
#: The index of the image channel that a network input receives, or the indices of several that are combined.
type InputChannels = int | list[int]
#: Joins the names of a group. The spaces distinguish it from the plus signs in names such as CD8+ and Na+/K+-ATPase.
GROUP_SEPARATOR = " + "


def to_group[Item](entry: Item | list[Item]) -> list[Item]:
    return entry if isinstance(entry, list) else [entry]


def collapse_group[Item](group: list[Item]) -> Item | list[Item]:
    """Return the only channel of `group`, or `group` if it has several."""
    return group[0] if len(group) == 1 else group


def flatten_channels[Item](entries: Iterable[Item | list[Item]]) -> list[Item]:
    return [channel for entry in entries for channel in to_group(entry)]


def has_group(entries: Iterable[object]) -> bool:
    return any(isinstance(entry, list) for entry in entries)
