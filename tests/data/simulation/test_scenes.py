from itertools import islice

import cv2
import numpy as np
import pytest

from cpn.data.simulation.scenes import generate_cell_scene, generate_nucleus_scene, simulate_cells, simulate_nuclei

both_simulators = pytest.mark.parametrize("simulate", [simulate_cells, simulate_nuclei])


def get_areas(labels):
    """Return the areas of the complete objects and of those that the image border truncates."""
    counts = np.bincount(labels.ravel())
    is_truncated = np.zeros(len(counts), bool)
    is_truncated[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = True
    counts[0] = 0
    return counts[(counts > 0) & ~is_truncated], counts[(counts > 0) & is_truncated]


@both_simulators
def test_scene_is_a_deterministic_function_of_its_seed(simulate):
    first = [simulate(np.random.default_rng(seed), (64, 64), 20) for seed in range(25)]
    for seed in reversed(range(25)):
        image, labels = simulate(np.random.default_rng(seed), (64, 64), 20)
        assert np.array_equal(image, first[seed][0]) and np.array_equal(labels, first[seed][1])
    assert len({image.tobytes() for image, _ in first}) == 25


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("simulate", "channels"), [(simulate_cells, {1, 2}), (simulate_nuclei, {1, 3})])
def test_any_size_and_diameter_gives_a_valid_scene(simulate, channels):
    channel_counts, layer_counts = set(), set()
    for seed in range(250):
        rng = np.random.default_rng(seed)
        size = (300, 530) if seed % 125 == 0 else tuple(rng.integers(8, 110, 2))
        image, labels = simulate(rng, size, 6 * (160 / 6) ** rng.random())
        assert image.dtype == np.float32 and labels.dtype == np.int32
        assert image.shape[:2] == labels.shape[:2] == size
        assert image.min() >= 0 and image.max() <= 1 and image.std() > 0
        ids = np.concatenate([np.unique(layer[layer > 0]) for layer in labels.transpose(2, 0, 1)])
        assert sorted(ids) == list(range(1, len(ids) + 1)), "ids must be consecutive and unique across layers"
        if labels.shape[2] == 2:
            assert labels.all(2).any()
        channel_counts.add(image.shape[2])
        layer_counts.add(labels.shape[2])
    assert channel_counts == channels and layer_counts == {1, 2}


@both_simulators
@pytest.mark.parametrize("diameter", [7, 24, 50])
def test_objects_have_the_requested_diameter(simulate, diameter):
    ratios = []
    for seed in range(20):
        _, labels = simulate(np.random.default_rng(seed), (6 * diameter, 6 * diameter), diameter)
        complete_areas, _ = get_areas(labels[..., 0])
        if len(complete_areas) >= 4:
            ratios.append(2 * np.sqrt(np.median(complete_areas) / np.pi) / diameter)
    assert len(ratios) >= 10
    assert np.median(ratios) == pytest.approx(1, abs=0.08)
    assert min(ratios) > 0.7 and max(ratios) < 1.4


@both_simulators
def test_coverage_at_the_border_matches_the_centre(simulate):
    coverage = np.mean([simulate(np.random.default_rng(seed), (64, 64), 14)[1].any(2) for seed in range(150)], 0)
    border = np.concatenate([coverage[0], coverage[-1], coverage[:, 0], coverage[:, -1]])
    assert border.mean() == pytest.approx(coverage[16:-16, 16:-16].mean(), rel=0.12)


@pytest.mark.parametrize(
    ("generate_scene", "modality"), [(generate_cell_scene, "qpi"), (generate_nucleus_scene, "fluorescence")]
)
def test_labels_are_aligned_with_the_bright_objects(generate_scene, modality):
    shifts = []
    for seed in range(150):
        scene = generate_scene(np.random.default_rng(seed), (64, 64), 16)
        inside = scene.labels.any(2)
        if scene.scene_type.endswith(modality) and 0.1 < inside.mean() < 0.7:
            correlation = cv2.matchTemplate(
                scene.image[..., 0], inside[3:-3, 3:-3].astype(np.float32), cv2.TM_CCOEFF_NORMED
            )
            shifts.append(np.subtract(np.unravel_index(correlation.argmax(), correlation.shape), 3))
    assert len(shifts) >= 3
    assert np.abs(shifts).mean() < 0.15


def test_a_third_of_cell_scenes_have_a_nuclear_channel_inside_the_labels():
    scenes = [simulate_cells(np.random.default_rng(seed), (64, 64), 18) for seed in range(150)]
    stained = [(image[..., 1], labels.any(2)) for image, labels in scenes if image.shape[2] == 2]
    assert len(stained) == pytest.approx(50, abs=15)
    inside_fractions = [inside[dna >= np.percentile(dna, 98)].mean() for dna, inside in stained if inside.mean() > 0.2]
    assert np.mean(inside_fractions) > 0.97


def find_scenes(scene_type, count, size=(96, 96), diameter=16):
    """Return the first `count` cell scenes whose type starts with `scene_type` and that have objects."""
    scenes = (generate_cell_scene(np.random.default_rng(seed), size, diameter) for seed in range(1500))
    matches = list(
        islice((scene for scene in scenes if scene.scene_type.startswith(scene_type) and scene.labels.any()), count)
    )
    assert len(matches) == count
    return matches


def test_microcolonies_are_a_few_touching_dark_rods_inside_a_bright_halo():
    counts, touching, halo_contrasts, rod_contrasts = [], [], [], []
    for scene in find_scenes("microcolonies, halo phase", 35, (64, 64), 14):
        labels, image = scene.labels[..., 0], scene.image[..., 0]
        distance = cv2.distanceTransform((labels == 0).astype(np.uint8), cv2.DIST_L2, 3)
        background = np.median(image[distance > distance.max() / 2])
        counts.append(labels.max())
        touching.append(cv2.connectedComponents((labels > 0).astype(np.uint8))[0] - 1 < labels.max())
        halo_contrasts.append(image[(distance > 1) & (distance < 4)].mean() - background)
        rod_contrasts.append(np.percentile(image[labels > 0], 20) - background)
    assert min(counts) <= 3 and 3 <= np.median(counts) <= 17
    assert np.mean(touching) > 0.7
    assert np.median(halo_contrasts) > 0 > np.median(rod_contrasts)


def test_colonies_are_labelled_cell_by_cell():
    cells_per_colony = []
    for scene in find_scenes("colonies", 10):
        labels = scene.labels[..., 0]
        components = cv2.connectedComponents((labels > 0).astype(np.uint8))[1]
        largest = np.bincount(components[labels > 0]).argmax()
        cells_per_colony.append(len(np.unique(labels[components == largest])))
    assert np.median(cells_per_colony) >= 6


@pytest.mark.parametrize("generate_scene", [generate_cell_scene, generate_nucleus_scene])
def test_some_empty_fields_have_jpeg_blocks(generate_scene):
    scenes = (generate_scene(np.random.default_rng(seed), (48, 48), 8) for seed in range(600))
    boundary_ratios = []
    for scene in scenes:
        if not scene.labels.any():
            steps = np.abs(np.diff(scene.image, axis=1))
            boundary_ratios.append(steps[:, 7::8].mean() / steps.mean())
    assert len(boundary_ratios) >= 6
    assert max(boundary_ratios) > 1.3 and min(boundary_ratios) < 1.1
