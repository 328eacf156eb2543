import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from result_helpers import make_store, trace_masks
from skimage.measure import regionprops
from skimage.segmentation import expand_labels

from cpn.distributed.context import Context
from cpn.io.images.stack import open_image, wrap_image_array
from cpn.measurement.compartments import assign_parent_ids
from cpn.measurement.features import BACKGROUND_MARGIN, build_object_table, measure_objects
from cpn.ops.windows import Window

SIZE = 60, 70


def measure_table(store, image, class_names=(), **options):
    return build_object_table(measure_objects(store, image, **options), image, class_names)


def make_random_objects(rng):
    """Create overlapping objects with concavities, holes and fragments, including single pixels and clipped ones."""
    contours = rng.uniform(0, 65, (14, 1, 2)) + rng.normal(size=(14, 9, 2)) * rng.choice([0.05, 2, 7], (14, 1, 1))
    return make_store(contours.clip(0, [69, 59]), SIZE)


@settings(max_examples=25)
@given(st.integers(0, 9999), st.sampled_from(["uint8", "uint16", "float32", "int32"]), st.sampled_from([17, 2048]))
def test_columns_match_scikit_image(seed, dtype, block):
    rng = np.random.default_rng(seed)
    store, pixels = (
        make_random_objects(rng),
        (rng.random((*SIZE, 2)) * (250 if dtype == "uint8" else 60000)).astype(dtype),
    )
    pixels[..., 1] //= 200
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cpn.measurement.features.BLOCK_SIZE", block)
        table = measure_table(
            store, wrap_image_array(pixels, expected_channels=2), ring_width=3, context=Context(threads=2)
        )
    labels = store.read_labels(Window.from_size(SIZE))
    rings, regions = expand_labels(labels, 3) * (labels == 0), regionprops(labels, pixels.astype(float))
    assert table["id"].tolist() == [region.label for region in regions]
    for i, region in enumerate(regions):
        expected = {
            "y": region.centroid[0],
            "x": region.centroid[1],
            "area": region.area,
            "perimeter": region.perimeter_crofton,
            "major_axis": region.axis_major_length,
            "minor_axis": region.axis_minor_length,
            "solidity": region.solidity,
            "eccentricity": region.eccentricity,
            "touches_edge": min(region.bbox) == 0 or region.bbox[2] == SIZE[0] or region.bbox[3] == SIZE[1],
            "ring_area": (rings == region.label).sum(),
        }
        if region.eccentricity > 0.01:
            assert np.sin(table["orientation"][i] - region.orientation) == pytest.approx(0, abs=1e-6)
        neighbourhood = Window(*region.bbox).expand(BACKGROUND_MARGIN).clip(SIZE).slices
        for channel in range(2):
            values = pixels[..., channel].astype(float)
            inside, ring = values[labels == region.label], values[rings == region.label]
            background = values[neighbourhood][labels[neighbourhood] == 0]
            channel_expected = {
                "mean": region.intensity_mean[channel],
                "std": region.intensity_std[channel],
                "max": region.intensity_max[channel],
                "sum": inside.sum(),
                "median": np.median(inside),
                "background": np.median(background) if len(background) else np.nan,
                "ring_sum": ring.sum(),
                "ring_mean": ring.mean() if len(ring) else np.nan,
                "ring_median": np.median(ring) if len(ring) else np.nan,
            }
            expected |= {f"{name}_channel_{channel}": value for name, value in channel_expected.items()}
        actual = {name: float(table[name][i]) for name in expected}
        assert actual == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-7, abs=1e-5, nan_ok=True)


def test_anisotropic_pixels(tmp_path):
    rows, columns = np.indices((50, 90))
    store = make_store(trace_masks([np.hypot(rows - 25, (columns - 45) / 2) < 15]), (50, 90))
    sizes = {"PhysicalSizeY": 1.0, "PhysicalSizeX": 0.5}  # which make the object a circle
    tifffile.imwrite(tmp_path / "a.ome.tif", np.zeros((50, 90), np.uint8), metadata=sizes)
    table = measure_table(store, open_image(tmp_path / "a.ome.tif"))
    assert table["perimeter_um"][0] == pytest.approx(2 * np.pi * 15, rel=0.02)
    assert table["major_axis_um"][0] == pytest.approx(table["minor_axis_um"][0], rel=0.02)


def make_square(left, top, side):
    return [[left, top], [left + side - 1, top], [left + side - 1, top + side - 1], [left, top + side - 1]]


def test_parent_must_contain_more_than_half_of_its_child():
    store = make_store(
        [make_square(2, 2, 4), make_square(18, 2, 4), make_square(17, 12, 4), make_square(30, 30, 4)], (40, 40)
    )
    parents = np.zeros((40, 40), np.int64)
    parents[:10, :20], parents[10:20, :20], parents[10:20, 20:] = 7, 2**40, 3
    assert assign_parent_ids(store, lambda window: parents[window.slices]).tolist() == [7, 0, 2**40, 0]


def test_non_finite_values_are_ignored():
    pixels = np.ones((40, 40), np.float32)
    pixels[2, 2], pixels[3, 3], pixels[30:, 30:] = np.nan, np.inf, np.nan
    table = measure_table(
        make_store([make_square(2, 2, 4), make_square(30, 30, 4)], (40, 40)), wrap_image_array(pixels)
    )
    for name, value in {"mean": 1, "median": 1, "max": 1, "std": 0, "sum": 14}.items():
        assert table[f"{name}_channel_0"].tolist() == pytest.approx([value, np.nan], nan_ok=True)


def test_an_empty_image_has_the_same_columns():
    image, options = wrap_image_array(np.zeros((9, 9), np.uint8)), {"ring_width": 2, "class_names": ["a"]}
    empty = measure_table(make_store(np.zeros((0, 4, 2)), (9, 9)), image, **options)
    assert list(empty) == list(measure_table(make_store([make_square(2, 2, 4)], (9, 9)), image, **options))
    assert not any(map(len, empty.values()))
