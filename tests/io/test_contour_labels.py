"""Contours are rasterised onto the pixels that were annotated."""

import numpy as np
import pytest
import tifffile
from annotation_helpers import (
    OBJECTS,
    SIZE,
    make_feature,
    make_roi,
    make_square,
    split_into_masks,
    trace_ring,
    write_geojson,
    write_rois,
)

from cpn.config.keys import ReadOptions
from cpn.io.annotations.contour_labels import LabelCanvas, open_contour_labels
from cpn.io.annotations.contours import AnnotatedContour
from cpn.io.images.stack import open_image, open_stack
from cpn.ops.windows import Window
from cpn.utils.errors import InputError


def test_slide_window_equals_crop_of_full_labels(tmp_path):
    shapes = [*(make_feature(trace_ring(mask)) for mask in OBJECTS), make_feature(make_square(2, 2, 24), "Region 1")]
    path = write_geojson(tmp_path / "a.geojson", shapes)
    labels, slide = (
        open_contour_labels(path, LabelCanvas(SIZE)),
        open_contour_labels(path, LabelCanvas((200_000, 200_000))),
    )
    for window in (Window(5, 12, 28, 40), Window(27, 30, 30, 44)):
        assert np.array_equal(slide.read(window).max(2), labels.read()[window.slices].max(2))
    assert (labels.read()[27:, 30:] == -1).all() and labels.warnings == []


@pytest.mark.parametrize("placed", ["hyperstack", "position", "qupath"])
def test_shapes_are_filtered_by_plane(tmp_path, placed):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 2, *SIZE), np.uint8), imagej=True, metadata={"axes": "ZCYX"})
    rings = [(z, trace_ring(mask)) for z, mask in enumerate(OBJECTS)]
    if placed == "qupath":
        path = write_geojson(
            tmp_path / "a.json", [make_feature(r, **({"z": z, "t": 0} if z else {})) for z, r in rings]
        )
    elif placed == "position":
        path = write_rois(tmp_path / "a.zip", [make_roi(r, position=2 * z + 2) for z, r in rings])
    else:
        path = write_rois(
            tmp_path / "a.zip", [make_roi(r, c_position=2, z_position=z + 1, t_position=1) for z, r in rings]
        )

    def read_masks(stack):
        return split_into_masks(
            open_contour_labels(
                path, LabelCanvas.from_image(open_image(tmp_path / "a.tif", ReadOptions(stack=stack)))
            ).read()
        )

    assert np.array_equal([read_masks(z)[0] for z in range(3)], OBJECTS) and len(read_masks(1)) == 1
    with pytest.raises(InputError, match="plane 3 is read"):
        read_masks(3)
    with pytest.raises(InputError, match="several planes"):
        read_masks("max")


def test_shapes_without_plane_index_are_not_repeated_in_a_stack(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, *SIZE), np.uint8), imagej=True, metadata={"axes": "ZYX"})
    planes = [LabelCanvas.from_image(open_stack(tmp_path / "a.tif").get_plane(0, z), all_planes=True) for z in range(2)]
    path = write_geojson(tmp_path / "a.geojson", [make_feature(make_square(2, 2))])
    assert [open_contour_labels(path, canvas).read().sum() for canvas in planes] == [64, 0]
    with pytest.raises(InputError, match="names no plane"):
        open_contour_labels(write_rois(tmp_path / "a.zip", [make_roi(make_square(2, 2))]), planes[0])


def test_rois_on_different_channels_share_a_plane(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((3, *SIZE), np.uint16), imagej=True, metadata={"axes": "CYX"})
    path = write_rois(
        tmp_path / "a.zip", [make_roi(trace_ring(mask), position=c + 1) for c, mask in enumerate(OBJECTS)]
    )
    assert np.array_equal(
        split_into_masks(open_contour_labels(path, LabelCanvas.from_image(open_image(tmp_path / "a.tif"))).read()),
        OBJECTS,
    )


def test_dropped_and_clipped_shapes_are_reported(tmp_path):
    shapes = [
        make_feature(make_square(2, 2)),
        make_feature(make_square(2, 2)),
        make_feature(make_square(40, 2, 9)),
        make_feature(make_square(90, 2), "far"),
    ]
    shapes += [
        make_feature(make_square(20.6, 20.6, 0.5), "speck"),
        {"geometry": {"type": "Point", "coordinates": [1, 1]}},
    ]
    labels = open_contour_labels(write_geojson(tmp_path / "a.geojson", shapes), LabelCanvas(SIZE))
    assert [mask.sum() for mask in split_into_masks(labels.read())] == [64, 36]
    for word in ("1 points or lines", "1 shapes repeat", "2 shapes lie outside", "far", "speck", "1 shapes reach"):
        assert word in " ".join(labels.warnings)
    with pytest.raises(InputError, match="all its shapes lie outside"):
        open_contour_labels(write_geojson(tmp_path / "b.geojson", shapes[3:4]), LabelCanvas(SIZE))


def test_nested_hierarchy_objects_are_read(tmp_path):
    parent = make_feature(make_square(0, 0, 44), class_name="Region*")
    parent["properties"]["childObjects"] = [make_feature(trace_ring(mask)) for mask in OBJECTS]
    labels = open_contour_labels(write_geojson(tmp_path / "a.geojson", [parent]), LabelCanvas(SIZE))
    assert np.array_equal(split_into_masks(labels.read()), OBJECTS)


def test_thousands_of_overlapping_shapes_are_rejected(tmp_path):
    path = write_geojson(tmp_path / "a.geojson", [make_feature(make_square(i / 100, 5, 400)) for i in range(3000)])
    with pytest.raises(InputError, match=r"a\.geojson: more than 64 shapes overlap"):
        open_contour_labels(path, LabelCanvas((512, 512))).read()


def test_region_name_matching():
    matches = [
        AnnotatedContour(None, name, "").has_name("region")
        for name in ("Region*", "region-1-2", "REGION 12", "regional")
    ]
    assert matches == [True, True, True, False]
    assert not AnnotatedContour(None, "region" + "1" * 190 + "x", "").has_name("region")
