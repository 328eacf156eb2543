"""Complete scenes of cells or nuclei. Each is a deterministic function of its random generator."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cpn.data.simulation import cells, layouts, nuclei, optics
from cpn.data.simulation.anatomy import ObjectMaps
from cpn.data.simulation.canvas import SceneCanvas, apply_lookup_table
from cpn.data.simulation.layouts import ObjectLayout
from cpn.ops.jit import jit

#: The fractions of cell scenes with a nuclear channel, of empty nucleus scenes, and of scenes with a second layer.
_NUCLEAR_CHANNEL_FRACTION, _EMPTY_NUCLEUS_FRACTION, _OVERLAP_FRACTION = 0.36, 0.02, 0.12
#: The fractions of cell scenes without objects, with vignetting, and with bright clusters if they are fluorescent.
_EMPTY_CELL_FRACTION, _VIGNETTING_FRACTION, _BRIGHT_CLUSTER_FRACTION = 0.04, 0.1, 0.3
#: The fraction of fluorescent tissues in which cells of another plane are visible.
_THICK_FRACTION = 0.45
#: A cell with less than this fraction of the typical intensity counts as unstained.
_MIN_VISIBLE_STAIN = 0.07


@dataclass(frozen=True)
class SimulatedScene:
    """An H x W x C image from 0 to 1, its H x W x L labels, and its type as "layout, modality"."""

    image: np.ndarray
    labels: np.ndarray
    scene_type: str


@dataclass(frozen=True)
class _Modality:
    """A function that renders one layer of cells, and one that forms the image from the sum of the layers."""

    render_specimen: Callable[[SceneCanvas, ObjectMaps, bool], np.ndarray]
    record_image: Callable[[SceneCanvas, np.ndarray], np.ndarray]


def _record_fluorescence(canvas: SceneCanvas, intensity: np.ndarray) -> np.ndarray:
    if canvas.draw_bernoulli(0.2):  # autofluorescence of the extracellular matrix
        intensity = intensity + canvas.draw_uniform(0.03, 0.2) * canvas.sample_gains(
            canvas.draw_log_uniform(0.2, 1), 0.5
        )
    intensity = intensity + canvas.draw_log_uniform(0.3, 1.3) * optics.render_debris(canvas)
    return optics.record_emission(canvas, intensity, canvas.draw_log_uniform(0.012, 0.28), canvas.draw_bernoulli(0.5))


def _record_holography(canvas: SceneCanvas, mass: np.ndarray) -> np.ndarray:
    mass = optics.apply_lens_blur(canvas, mass + 0.3 * optics.render_debris(canvas))
    mass -= max(canvas.draw_uniform(-0.4, 0.5), 0) * canvas.apply_blur(mass, 0.5)
    mass += canvas.draw_log_uniform(0.005, 0.05) * canvas.sample_grain(canvas.draw_log_uniform(0.4, 4))
    mass += canvas.draw_log_uniform(0.004, 0.035) * optics.sample_sensor_noise(canvas)
    return (canvas.draw_uniform(0.05, 0.25) + mass * canvas.draw_uniform(0.6, 1.1) / max(float(mass.max()), 1)).clip(
        0, 1
    )


def _record_absorption(canvas: SceneCanvas, density: np.ndarray) -> np.ndarray:
    contrast = np.exp(-canvas.draw_log_uniform(0.25, 1.3) * (density + optics.render_debris(canvas))) - 1
    return optics.record_transmission(canvas, contrast, canvas.draw_log_uniform(0.008, 0.07))


def _record_signed_contrast(canvas: SceneCanvas, contrast: np.ndarray) -> np.ndarray:
    contrast = contrast + canvas.draw_uniform(-0.6, 0.6) * optics.render_debris(canvas)
    return optics.record_transmission(canvas, contrast, canvas.draw_log_uniform(0.012, 0.15))


def _create_transmission_recorder(
    contrast: Callable[[SceneCanvas, np.ndarray], np.ndarray], min_phase: float, max_phase: float
) -> Callable[[SceneCanvas, np.ndarray], np.ndarray]:
    """Return a function that images a path length with `contrast`, at `min_phase` to `max_phase` radians per unit."""

    def record_image(canvas: SceneCanvas, path: np.ndarray) -> np.ndarray:
        phase = canvas.draw_log_uniform(min_phase, max_phase) * (
            path + canvas.draw_log_uniform(0.2, 1) * optics.render_debris(canvas)
        )
        return optics.record_transmission(canvas, contrast(canvas, phase), canvas.draw_log_uniform(0.012, 0.11))

    return record_image


_MODALITIES = {
    "cytoplasm": _Modality(cells.render_cytoplasm_stain, _record_fluorescence),
    "confluent cytoplasm": _Modality(cells.render_confluent_cytoplasm, _record_fluorescence),
    "thick colony": _Modality(cells.render_thick_colony, _record_fluorescence),
    "flat phase": _Modality(
        cells.render_flat_phase, _create_transmission_recorder(optics.apply_phase_contrast, 0.4, 1)
    ),
    "halo phase": _Modality(
        cells.render_microbe_path, _create_transmission_recorder(optics.apply_microbe_phase_contrast, 0.5, 1)
    ),
    "random contrast": _Modality(cells.render_random_contrast, _record_signed_contrast),
    "membrane": _Modality(cells.render_membrane_stain, _record_fluorescence),
    "walls": _Modality(cells.render_wall_stain, _record_fluorescence),
    "dark walls": _Modality(cells.render_wall_stain, _record_absorption),
    "dye": _Modality(cells.render_dye, _record_absorption),
    "qpi": _Modality(cells.render_dry_mass, _record_holography),
    "phase": _Modality(cells.render_phase_path, _create_transmission_recorder(optics.apply_phase_contrast, 0.3, 0.9)),
    "dic": _Modality(
        cells.render_optical_path, _create_transmission_recorder(optics.apply_interference_contrast, 0.6, 1.5)
    ),
    "brightfield": _Modality(
        cells.render_optical_path, _create_transmission_recorder(optics.apply_brightfield_defocus, 0.4, 1.3)
    ),
    "microbe stain": _Modality(cells.render_microbe_stain, _record_fluorescence),
    "microbe phase": _Modality(
        cells.render_microbe_path, _create_transmission_recorder(optics.apply_phase_contrast, 0.25, 0.8)
    ),
    "microbe dic": _Modality(
        cells.render_microbe_path, _create_transmission_recorder(optics.apply_interference_contrast, 0.6, 1.5)
    ),
    "microbe brightfield": _Modality(
        cells.render_microbe_path, _create_transmission_recorder(optics.apply_brightfield_defocus, 0.7, 3.5)
    ),
}

#: The relative frequency of each layout and modality among one-channel scenes.
_ONE_CHANNEL_WEIGHTS: dict[Callable[[SceneCanvas], ObjectLayout], dict[str, float]] = {
    layouts.generate_culture: {
        "phase": 6,
        "flat phase": 6,
        "cytoplasm": 9,
        "qpi": 5,
        "dic": 2.5,
        "brightfield": 2,
        "membrane": 0.5,
        "dye": 0.7,
        "random contrast": 1,
    },
    layouts.generate_sheet: {
        "walls": 3,
        "phase": 2,
        "flat phase": 1,
        "cytoplasm": 2,
        "membrane": 2,
        "dark walls": 1.5,
        "dye": 1.5,
        "qpi": 0.8,
        "dic": 0.4,
        "random contrast": 0.8,
    },
    layouts.generate_tumour: {"membrane": 2},
    layouts.generate_tissue: {
        "membrane": 6,
        "cytoplasm": 2,
        "phase": 0.6,
        "walls": 1,
        "dye": 0.5,
        "random contrast": 0.5,
    },
    layouts.generate_colonies: {
        "thick colony": 0.8,
        "confluent cytoplasm": 0.8,
        "cytoplasm": 0.6,
        "membrane": 0.6,
        "phase": 1,
        "qpi": 0.4,
        "brightfield": 0.3,
    },
    layouts.generate_suspension: {
        "phase": 1.3,
        "dic": 1.8,
        "brightfield": 1,
        "cytoplasm": 1.1,
        "membrane": 0.8,
        "qpi": 0.6,
        "dye": 0.4,
        "random contrast": 0.4,
    },
    layouts.generate_yeast: {
        "microbe brightfield": 1.6,
        "microbe phase": 0.6,
        "halo phase": 0.3,
        "microbe dic": 0.6,
        "microbe stain": 0.5,
        "phase": 0.4,
    },
    layouts.generate_bacteria: {
        "halo phase": 6,
        "microbe phase": 2.5,
        "microbe stain": 2,
        "microbe brightfield": 0.7,
        "membrane": 0.5,
        "microbe dic": 0.4,
    },
    layouts.generate_microcolonies: {
        "halo phase": 5.5,
        "microbe phase": 1.5,
        "microbe stain": 0.8,
        "microbe brightfield": 0.6,
    },
    layouts.generate_plant_tissue: {"walls": 5, "dark walls": 2.2, "random contrast": 0.4},
}
#: The same for scenes with a nuclear channel.
_TWO_CHANNEL_WEIGHTS: dict[Callable[[SceneCanvas], ObjectLayout], dict[str, float]] = {
    layouts.generate_culture: {
        "cytoplasm": 14,
        "thick colony": 2,
        "phase": 6,
        "flat phase": 10,
        "membrane": 1,
        "dic": 1,
        "brightfield": 1.5,
    },
    layouts.generate_sheet: {
        "cytoplasm": 4,
        "confluent cytoplasm": 3,
        "membrane": 3,
        "walls": 2,
        "phase": 1.5,
        "flat phase": 1,
    },
    layouts.generate_tissue: {
        "membrane": 11,
        "cytoplasm": 4,
        "confluent cytoplasm": 3,
        "thick colony": 1.5,
        "walls": 1,
    },
    layouts.generate_tumour: {"confluent cytoplasm": 10, "cytoplasm": 2, "membrane": 4},
    layouts.generate_colonies: {"thick colony": 6, "confluent cytoplasm": 4, "cytoplasm": 1, "phase": 0.7},
    layouts.generate_suspension: {"cytoplasm": 1.5, "thick colony": 1, "membrane": 1, "brightfield": 0.7},
}
_BRIGHT_CLUSTER_LAYOUTS = (layouts.generate_sheet, layouts.generate_tissue, layouts.generate_tumour)
_THICK_LAYOUTS = (
    layouts.generate_tissue,
    layouts.generate_tumour,
    layouts.generate_colonies,
    layouts.generate_plant_tissue,
)
_OVERLAP_LAYOUTS = (layouts.generate_culture, layouts.generate_suspension, layouts.generate_bacteria)

#: The percentages of the scenes of nuclei that have each stain, and each layout.
_NUCLEAR_STAIN_WEIGHTS = {
    "fluorescence": 38,
    "H&E": 30,
    "DAB in nuclei": 16,
    "DAB in cytoplasm": 11,
    "DAB in membranes": 5,
}
_FLUORESCENCE_LAYOUT_WEIGHTS = {
    nuclei.generate_sparse_nuclei: 38,
    nuclei.generate_dense_nuclei: 36,
    nuclei.generate_mitotic_nuclei: 12,
    nuclei.generate_nests: 7,
    nuclei.generate_glands: 7,
}
_SECTION_LAYOUT_WEIGHTS = {
    nuclei.generate_sparse_nuclei: 30,
    nuclei.generate_dense_nuclei: 17,
    nuclei.generate_nests: 25,
    nuclei.generate_stroma: 15,
    nuclei.generate_glands: 13,
}


def _create_canvas(rng: np.random.Generator, size: tuple[int, int], diameter: float) -> SceneCanvas:
    return SceneCanvas(rng, random.Random(rng.random()), (int(size[0]), int(size[1])), float(diameter))


@jit
def _mark_labels(labels: np.ndarray, is_present: np.ndarray) -> None:
    for i in range(len(labels)):
        is_present[np.uint32(labels[i])] = True


def _relabel_layers(layers: list[ObjectLayout]) -> np.ndarray:
    """Return H x W x L labels with consecutive ids from 1 over all layers. L is 1 unless objects overlap."""
    relabelled, count = [], 0
    for layer in layers:
        is_present = np.zeros(len(layer.bodies) + 1, bool)
        _mark_labels(layer.labels.ravel(), is_present)
        is_present[0] = False
        relabelled.append(
            apply_lookup_table(((count + np.cumsum(is_present)) * is_present).astype(np.int32), layer.labels)
        )
        count += int(is_present.sum())
    if len(relabelled) == 2 and not np.logical_and(*relabelled).any():
        relabelled = [relabelled[0] + relabelled[1]]
    return np.stack(relabelled, 2)


def generate_cell_scene(rng: np.random.Generator, size: tuple[int, int], diameter: float) -> SimulatedScene:
    """Generate whole cells of about `diameter` pixels in one channel, sometimes with their nuclei in a second."""
    canvas = _create_canvas(rng, size, diameter)
    with_nuclei = canvas.draw_bernoulli(_NUCLEAR_CHANNEL_FRACTION)
    weights = _TWO_CHANNEL_WEIGHTS if with_nuclei else _ONE_CHANNEL_WEIGHTS
    generate_layout = canvas.draw_choice(
        {layout: sum(modality_weights.values()) for layout, modality_weights in weights.items()}
    )
    modality_name = canvas.draw_choice(weights[generate_layout])
    modality = _MODALITIES[modality_name]
    is_empty = canvas.draw_bernoulli(_EMPTY_CELL_FRACTION)
    layers = [layouts.generate_empty_field(canvas) if is_empty else generate_layout(canvas)]
    if generate_layout in _OVERLAP_LAYOUTS and canvas.draw_bernoulli(_OVERLAP_FRACTION):
        layers.append(layouts.generate_overlapping_layer(canvas, layers[0]))

    is_fluorescent = modality.record_image is _record_fluorescence
    may_lack_stain = (
        with_nuclei and is_fluorescent and modality_name not in ("walls", "thick colony", "confluent cytoplasm")
    )
    unstained_fraction = canvas.draw_uniform(-0.5, 0.5) if may_lack_stain else 0
    specimen, dna = canvas.create_zeros(), canvas.create_zeros()
    cell_style, nucleus_style = rng.random(2).tolist()
    for layout in layers:
        anatomy = ObjectMaps(canvas, layout)
        layer_signal = modality.render_specimen(canvas.reseed_style(cell_style), anatomy, with_nuclei)
        if (
            is_fluorescent
            and generate_layout in _BRIGHT_CLUSTER_LAYOUTS
            and canvas.draw_bernoulli(_BRIGHT_CLUSTER_FRACTION)
        ):
            layer_signal = cells.add_bright_clusters(canvas, anatomy, layer_signal)
        if with_nuclei:
            unstained = anatomy.select_clustered(unstained_fraction) if layout.is_stromal is None else layout.is_stromal
            faint = anatomy.select_random(canvas.draw_uniform(-0.05, 0.12)) & ~unstained
            nucleus_gains = np.where(faint, rng.uniform(-0.2, 0.35, anatomy.object_count).clip(0), 1)
            dna += cells.render_nuclear_stain(canvas.reseed_style(nucleus_style), anatomy, nucleus_gains)
            if unstained.any():
                residual_gain = max(canvas.draw_uniform(-0.2, 0.2), 0)
                layer_signal = layer_signal * (1 - (1 - residual_gain) * anatomy.fill_objects(unstained))
                if residual_gain < _MIN_VISIBLE_STAIN:
                    anatomy.shrink_to_nuclei(unstained)
        specimen += layer_signal
    if is_fluorescent and generate_layout in _THICK_LAYOUTS and canvas.draw_bernoulli(_THICK_FRACTION):
        foreground = layers[0].labels > 0
        specimen = cells.add_adjacent_plane(canvas, specimen, foreground)
        if with_nuclei:
            dna += canvas.draw_uniform(0.2, 0.8) * (cells.add_adjacent_plane(canvas, dna, foreground) - dna)
    channels = [modality.record_image(canvas, canvas.add_fine_texture(specimen))]
    if with_nuclei:
        channels.append(
            optics.record_emission(canvas, canvas.add_fine_texture(dna), canvas.draw_log_uniform(0.015, 0.25))
        )
    image = np.stack(channels, 2)
    if is_empty:
        image = optics.degrade_empty_field(canvas, image)
    elif canvas.draw_bernoulli(_VIGNETTING_FRACTION):
        image = optics.add_vignetting(canvas, image)
    return SimulatedScene(
        image, _relabel_layers(layers), f"{generate_layout.__name__.removeprefix('generate_')}, {modality_name}"
    )


def simulate_cells(rng: np.random.Generator, size: tuple[int, int], diameter: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the H x W x C float32 image and H x W x L int32 labels of a cell scene. C and L are 1 or 2."""
    scene = generate_cell_scene(rng, size, diameter)
    return scene.image, scene.labels


def generate_nucleus_scene(rng: np.random.Generator, size: tuple[int, int], diameter: float) -> SimulatedScene:
    """Generate nuclei of about `diameter` pixels, in fluorescence or in a stained section."""
    canvas = _create_canvas(rng, size, diameter)
    stain = canvas.draw_choice(_NUCLEAR_STAIN_WEIGHTS)
    generate_layout = canvas.draw_choice(
        _FLUORESCENCE_LAYOUT_WEIGHTS if stain == "fluorescence" else _SECTION_LAYOUT_WEIGHTS
    )
    is_empty = canvas.draw_bernoulli(_EMPTY_NUCLEUS_FRACTION)
    layers = [layouts.generate_empty_field(canvas) if is_empty else generate_layout(canvas)]
    if stain == "fluorescence":
        if canvas.draw_bernoulli(_OVERLAP_FRACTION):
            layers.append(layouts.generate_overlapping_layer(canvas, layers[0]))
        image = nuclei.render_fluorescence(canvas, layers)[..., None]
    elif is_empty and canvas.draw_bernoulli(0.6):
        image = nuclei.render_bare_glass(canvas)
    else:
        image = nuclei.render_section(canvas, layers[0], None if stain == "H&E" else stain.removeprefix("DAB in "))
    if is_empty:
        image = optics.degrade_empty_field(canvas, image)
    return SimulatedScene(
        image, _relabel_layers(layers), f"{generate_layout.__name__.removeprefix('generate_')}, {stain}"
    )


def simulate_nuclei(rng: np.random.Generator, size: tuple[int, int], diameter: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the H x W x C float32 image and H x W x L int32 labels of a nucleus scene. C is 1, or 3 for RGB."""
    scene = generate_nucleus_scene(rng, size, diameter)
    return scene.image, scene.labels
