"""The warnings about an image: every code, its message and its remedy.

`python -m cpn.utils.image_warnings` rewrites the table in docs/prediction.md.
"""

import re
from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

_CHECK_OVERLAY = "Check the overlay."
_PASS_DIAMETER = "Check the overlay, and pass `--diameter` if the scale is wrong."
_SELECT_CHANNELS = "Check the overlay, or select the channels with `--set channels=...`, by name or by index from 0."
_COMPARE_OVERLAYS = "Compare the overlays: the difference may be real."
_EXPECT_ERRORS = "Expect merged neighbours and wrong intensities."
_CHECK_LABELS = "Check the labels."


class WarningCode(StrEnum):
    """Something that the input leaves undetermined. The value is the entry in the `warnings` column of images.csv."""

    #: The cause, as a `str.format` template that follows the image name.
    template: str
    #: What the user should do. It ends the message, and is listed in the manual.
    remedy: str

    def __new__(cls, value: str, template: str = "", remedy: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.template, member.remedy = value, template, remedy
        return member

    EMPTY = "empty", "shows nothing but background.", "If it should show cells, check the channel."
    NO_OBJECTS = (
        "no objects",
        "is not empty, but no object was found.",
        "If there are cells, check the channel and pass `--diameter`.",
    )
    NOT_ACQUIRED = "not acquired", "the channel to segment is absent.", "Leave out this row: its count is empty."
    SATURATED = "saturated", "{percentage:.3g}% of its pixels are saturated.", _EXPECT_ERRORS
    OUT_OF_FOCUS = "out of focus", "looks out of focus.", _EXPECT_ERRORS
    DEBRIS = "debris", "has spots of over {ratio} times the usual contrast, which may be debris.", _CHECK_OVERLAY
    POLARITY_UNCLEAR = (
        "polarity unclear",
        "its objects were taken to be {polarity} background, but that is unclear.",
        _CHECK_OVERLAY,
    )
    SCALE_UNCLEAR = "scale unclear", "the size of its objects is uncertain: {cause}.", _PASS_DIAMETER
    UNLIKE_SIZES = (
        "unlike sizes in experiment",
        "the images of its experiment have objects of unlike diameters ({diameters} px), and all get the scale for "
        "{diameter:.0f} px.",
        _PASS_DIAMETER,
    )
    OBJECTS_MAY_BE_CUT = (
        "objects may be cut",
        "{count} objects are {cause}, and need {flags}.",
        "Raise `--tile` or `--overlap` to the stated value.",
    )
    CHANNEL_UNCLEAR = (
        "channel unclear",
        "it is unclear which channel shows the {role}. The model gets {selection}.",
        _SELECT_CHANNELS,
    )
    CHANNEL_EMPTY = (
        "channel empty",
        "its cell channel is empty, so the contours are inferred from the nuclei.",
        _SELECT_CHANNELS,
    )
    CHANNEL_MISSING = (
        "channel missing",
        "lacks {missing} of the model's training channels ({expected}). The model gets {channels}.",
        _SELECT_CHANNELS,
    )
    NUCLEI_TAKEN_FOR_CELLS = (
        "nuclei taken for cells",
        "channel {channel} is used for whole cells, but appears to show nuclei.",
        "List the cell channel first in `--set channels=...`, or use the model `nuclei2` for nuclei.",
    )
    OTHER_CHANNEL_NAMES = (
        "other channel names",
        "the model was trained on {expected}, and gets {channels}.",
        _SELECT_CHANNELS,
    )
    MORE_CHANNELS = (
        "more channels than in training",
        "has {count} channels, but the model was trained on {expected_count}.",
        _SELECT_CHANNELS,
    )
    NO_PIXEL_SIZE = (
        "no pixel size",
        "stitching and volume_um3 use --z-step only with a pixel size.",
        "Add `--pixel-size`.",
    )
    OTHER_PIXEL_SIZE = (
        "other pixel size",
        "its metadata state {pixel_size:.4g} microns per pixel, which is used instead of --pixel-size.",
        "Check `--pixel-size`.",
    )
    SAME_LABELS = (
        "same labels in all planes",
        "{filename} has labels for one plane, which are used for all {count} along {axis}.",
        _CHECK_LABELS,
    )
    NEW_IDS = "new ids", "its labels {cause}.", "Use the ids of the written label file."
    BACKGROUND_AS_OBJECT = "background as object", "{filename}: {detail}", _CHECK_LABELS
    OVERLAPPING_LABELS = "overlapping labels", "{filename}: {detail}", _CHECK_LABELS
    OUTLINES = "outlines", "{filename}: {detail}", _CHECK_LABELS
    NO_PARENTS = (
        "no parents",
        "{orphan_count} of its {count} objects lie in no parent.",
        "Check that `--parents` contains their cells.",
    )
    SHARED_PARENTS = (
        "shared parents",
        "{shared_count} of its {count} objects share their parent with another.",
        "If each cell has one nucleus, check the overlay for merged cells.",
    )
    SHARED_IDS = "shared ids", "{filename}: {detail}", _CHECK_LABELS
    NO_BLANK_GLASS = (
        "no blank glass",
        "shows no blank glass, so its optical densities are relative to {level:g}.",
        "Include blank glass in the image, or in another image of its experiment.",
    )
    OUTLIER_SCALE = (
        "unlike its neighbours in scale",
        "have a different scale than comparable images",
        "If they are one experiment, pass `--diameter` or `--pixel-size`.",
    )
    OUTLIER_CHANNELS = (
        "unlike its neighbours in channels",
        "were segmented in a different channel than comparable images",
        _SELECT_CHANNELS,
    )
    OUTLIER_COUNT = (
        "unlike its neighbours in count",
        "have far more or fewer objects than comparable images",
        _COMPARE_OVERLAYS,
    )
    OUTLIER_SIZE = (
        "unlike its neighbours in size",
        "have far larger or smaller objects than the experiment whose scale they share",
        _COMPARE_OVERLAYS,
    )
    FILE = "file, see log", "{detail}", "Read the terminal's message about this file."

    def create_warning(self, **values: object) -> "ImageWarning":
        """Return a warning with this code. `values` fill the template."""
        return ImageWarning(self, f"{self.template.format(**values)} {self.remedy.replace('`', '')}")


class ImageWarning(NamedTuple):
    """A warning that the result for one image may be unreliable. Create it with `WarningCode.create_warning`."""

    code: WarningCode
    #: The cause and the remedy, printed after the image name.
    text: str


def fill_manual_table(page: str) -> str:
    """Return the Markdown `page` with its table of warnings rebuilt from `WarningCode`."""
    codes_by_remedy = defaultdict(list)
    for code in WarningCode:
        codes_by_remedy[code.remedy].append(code.value)
    header = "| Warning | What to do |\n|---|---|\n"
    rows = "".join(f"| {'; '.join(codes)} | {remedy} |\n" for remedy, codes in codes_by_remedy.items())
    return re.sub(re.escape(header) + r"(\|.*\n)*", lambda _: header + rows, page)


if __name__ == "__main__":
    page_path = Path(__file__).parents[2] / "docs" / "prediction.md"
    page_path.write_text(fill_manual_table(page_path.read_text(encoding="utf-8")), encoding="utf-8")
