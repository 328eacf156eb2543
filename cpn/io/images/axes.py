"""Assignment of the letters T, Z, C, Y and X to the axes of a stored array."""

from pathlib import Path

from cpn.utils.errors import InputError

#: Without metadata, a first axis up to this length is read as channels. A longer one could also be Z or T.
_MAX_LEADING_CHANNELS = 4
_MAX_TRAILING_CHANNELS = 16
_MAX_LABEL_LAYERS = 64


def _infer_axes(shape: tuple[int, ...], as_labels: bool, expected_channels: int | None) -> str | None:
    """Infer the letters of the non-singleton axes from `shape`. Return None if they are ambiguous."""
    if len(shape) == 2:
        return "YX"
    if len(shape) != 3:
        return None
    first, middle, last = shape
    can_lead = first <= (_MAX_LABEL_LAYERS if as_labels else _MAX_LEADING_CHANNELS) or first == expected_channels
    can_trail = last <= (_MAX_LABEL_LAYERS if as_labels else _MAX_TRAILING_CHANNELS) or last == expected_channels
    if can_trail and last < middle and last < first and first > _MAX_LEADING_CHANNELS:
        return "YXC"
    if can_lead and first < middle and first < last and last > _MAX_LEADING_CHANNELS:
        return "CYX"
    return None


def _infer_stack_axes(shape: tuple[int, ...], file_axes: str, default_axes: str) -> str | None:
    """Infer the letters of the non-singleton axes of a file that the user declared as a stack along `default_axes`."""
    if "Y" in file_axes and "X" in file_axes:
        missing = [axis for axis in default_axes if axis not in file_axes]
        if file_axes.count("?") == len(missing):
            return file_axes.replace("?", "{}").format(*missing)
        if "C" in file_axes:
            return None
    if shape[-1] <= _MAX_LEADING_CHANNELS:
        return default_axes + "YXC" if len(shape) == len(default_axes) + 3 else None
    if len(shape) == len(default_axes) + 2:
        return default_axes + "YX"
    if len(shape) != len(default_axes) + 3:
        return None
    # Channels come first or just before Y, and must be the only axis that is short enough.
    short_axes = [axis for axis, length in enumerate(shape[:-2]) if length <= _MAX_LEADING_CHANNELS]
    return default_axes[: short_axes[0]] + "C" + default_axes[short_axes[0] :] + "YX" if len(short_axes) == 1 else None


def resolve_axes(
    path: Path,
    shape: tuple[int, ...],
    file_axes: str | None,
    axes_setting: str | None,
    as_labels: bool,
    channels: int | None,
    default_axes: str = "",
) -> str:
    """Return one letter per axis: Y, X, C, Z, T, or 1 for a singleton axis that is dropped.

    The order of precedence is `axes_setting`, `file_axes`, `default_axes` ("Z", "T" or "TZ"), then inference from
    `shape`.
    """
    non_singleton = [axis for axis, length in enumerate(shape) if length > 1]
    if len(non_singleton) < 2 or 0 in shape:
        raise InputError(f"{path}: its shape {shape} is not that of an image. Remove the file.")

    def insert_singleton_axes(letters: str) -> str:
        by_axis = dict(zip(non_singleton, letters, strict=True))
        return "".join(by_axis.get(axis, "1") for axis in range(len(shape)))

    if len(non_singleton) == 2:
        return insert_singleton_axes("YX")
    # Interleaved colour channels, as in PNG and in cpn's outputs, are unambiguous, so the setting does not apply.
    if axes_setting is not None and file_axes != "YXC" and len(axes_setting) in (len(shape), len(non_singleton)):
        letters = (
            axes_setting
            if len(axes_setting) == len(non_singleton)
            else "".join(axes_setting[axis] for axis in non_singleton)
        )
        if "Y" in letters and "X" in letters:
            return insert_singleton_axes(letters)
    if axes_setting is not None and not as_labels and (file_axes is None or "?" in file_axes):
        raise InputError(
            f'{path}: the setting "axes": "{axes_setting}" does not fit its shape {shape}. Use one letter per axis.'
        )
    letters = "".join(file_axes[axis] for axis in non_singleton) if file_axes else "?"
    if "?" not in letters and len(set(letters)) == len(letters) and "Y" in letters and "X" in letters:
        return insert_singleton_axes(letters)
    lengths = tuple(shape[axis] for axis in non_singleton)
    inferred = _infer_stack_axes(lengths, letters, default_axes) if default_axes else None
    inferred = inferred or _infer_axes(lengths, as_labels, channels)
    if inferred is not None and len(set(inferred)) == len(inferred):
        return insert_singleton_axes(inferred)
    example = '"CYX" or "ZYX"' if len(non_singleton) == 3 else '"ZCYX"'
    raise InputError(
        f"{path}: the file does not name the axes of its shape {shape}, so channels are indistinguishable from "
        f'Z or time. Set "axes", such as {example}; or in cpn predict, add --z stitch for a volume or --t track '
        "for a movie."
    )
